// RoPE, with the norm that comes before it.

INLINE uint3 rotary_position(const Token& token) { return {token.rotary[0], token.rotary[1], token.rotary[2]}; }

// A warp's norm and rotation of one head; the lane serves dimensions 32n + lane. It is made from constants alone, so
// a kernel can make it before it awaits the head.
template <u32 SIZE>
struct Rope {
    static constexpr u32 EACH = SIZE / 32;
    u32 partners[EACH];
    float own_factors[EACH], partner_factors[EACH];
    float epsilon;
    bool has_norm;

    INLINE Rope(const RopeArgs& rope, const NormWeights norm, uint3 position, bool rotates)
        : epsilon(norm.epsilon), has_norm(norm.weights) {
        // The loads have a loop of their own, so that all are under way at once.
        float2 entries[EACH];
        UNROLL
        for (u32 n = 0; n < EACH; n++) {
            const u32 i = 32 * n + lane(), pairs = rope.size / 2;
            const bool is_rotated = rotates && i < rope.size;
            partners[n] = !is_rotated ? i : rope.pairs_adjacent ? i ^ 1 : i < pairs ? i + pairs : i - pairs;
            const u32 pair = rope.pairs_adjacent ? i / 2 : min(i, partners[n]);
            entries[n] = is_rotated ? ((const float2*)rope.table)[pair] : float2{};
            own_factors[n] = has_norm ? norm.weights[i] : 1.0f;
            partner_factors[n] = has_norm ? norm.weights[partners[n]] : 1.0f;
        }
        UNROLL
        for (u32 n = 0; n < EACH; n++) {
            const u32 i = 32 * n + lane();
            float sine = 0.0f, cosine = 1.0f;
            if (partners[n] != i) {
                const auto [frequency, axis] = entries[n];
                const u32 along_axis = axis == 0.0f ? position.x : axis == 1.0f ? position.y : position.z;
                sincosf(float(along_axis) * frequency, &sine, &cosine);
                sine *= rope.gain, cosine *= rope.gain;
            }
            own_factors[n] *= cosine, partner_factors[n] *= partners[n] > i ? -sine : sine;
        }
    }

    // Fills EACH of `rotated`. `head(i)` is dimension i.
    template <class Head>
    INLINE void apply(float* rotated, Head head) const {
        float squares = 0.0f;
        UNROLL
        for (u32 n = 0; n < EACH; n++) {
            const float own = head(32 * n + lane());
            squares = fmaf(own, own, squares);
            rotated[n] = fmaf(own, own_factors[n], head(partners[n]) * partner_factors[n]);
        }
        const float gain = has_norm ? 1.0f / sqrtf(warp_sum(squares) / SIZE + epsilon) : 1.0f;
        UNROLL
        for (u32 n = 0; n < EACH; n++) rotated[n] *= gain;
    }
};
