// Norms and rotates an attention layer's heads, and stores them.

// Where things start in a projected row. With GATED, each query head is followed by its gate.
constexpr u32 QUERY_STRIDE = (1 + GATED) * HEAD_SIZE, KEYS_AT = HEADS * QUERY_STRIDE;
constexpr u32 INDEXER_AT = KEYS_AT + 2 * KV_HEADS * HEAD_SIZE;

// A warp's norm and rotation of one head; the lane serves dimensions 32n + lane. It is made from
// constants alone, so before the head is there.
template <u32 SIZE>
struct Turn {
    static constexpr u32 EACH = SIZE / 32;
    u32 partners[EACH];
    float own_factors[EACH], partner_factors[EACH];
    float epsilon;
    bool has_norm;

    INLINE Turn(const AttentionArgs& a, const float* norm, u32 position, bool rotates) : epsilon(a.epsilon), has_norm(norm) {
        UNROLL for (u32 n = 0; n < EACH; n++) {
            const u32 i = 32 * n + lane(), pairs = a.rotary / 2;
            float sine = 0.0f, cosine = 1.0f;
            partners[n] = i;
            if (rotates && i < a.rotary) {
                sincosf(float(position) * a.frequencies[a.pairs_adjacent ? i / 2 : i % pairs], &sine, &cosine);
                partners[n] = a.pairs_adjacent ? i ^ 1 : (i + pairs) % a.rotary;
            }
            own_factors[n] = cosine * (norm ? norm[i] : 1.0f);
            partner_factors[n] = (partners[n] > i ? -sine : sine) * (norm ? norm[partners[n]] : 1.0f);
        }
    }

    // `head(i)` is dimension i.
    template <class Head>
    INLINE void apply(float (&turned)[EACH], Head head) const {
        float squares = 0.0f;
        UNROLL for (u32 n = 0; n < EACH; n++) {
            const float own = head(32 * n + lane());
            squares = fmaf(own, own, squares);
            turned[n] = fmaf(own, own_factors[n], head(partners[n]) * partner_factors[n]);
        }
        const float gain = has_norm ? 1.0f / sqrtf(warp_sum(squares) / SIZE + epsilon) : 1.0f;
        UNROLL for (float& value : turned) value *= gain;
    }
};

// Grid: (heads of Q, K and V, four a block; tokens).
KERNEL __launch_bounds__(128) store_heads(const AttentionArgs a) {
    admit_next_kernel();
    const u32 head = 4 * blockIdx.x + warp(), token = blockIdx.y;
    const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
    const Token at = a.tokens[token];
    const Turn<HEAD_SIZE> turn(a, is_value ? nullptr : is_query ? a.q_norm : a.k_norm, at.position, !is_value);
    await_previous_kernel();
    if (head >= HEADS + 2 * KV_HEADS) return;

    const float* x = a.projected + size_t(token) * a.stride + (is_query ? head * QUERY_STRIDE : KEYS_AT + (head - HEADS) * HEAD_SIZE);
    float turned[HEAD_SIZE / 32];
    turn.apply(turned, [&](u32 i) { return x[i]; });
    if (!is_query) return page_of(a, at.page, (head - HEADS) % KV_HEADS).store(is_value, at.position % PAGE_TOKENS, turned);
    Cell* query = (Cell*)a.queries + (size_t(token) * HEADS + head) * HEAD_SIZE;
    UNROLL for (u32 n = 0; n < HEAD_SIZE / 32; n++) query[32 * n + lane()] = to_cell(turned[n]);
}
