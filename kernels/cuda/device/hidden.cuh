// A row of the hidden size, held by a whole block.

// SIZE values, spread over a block of THREADS. Places past the end hold zeros.
template <u32 SIZE, u32 THREADS>
struct BlockRow {
    static constexpr u32 EACH = (SIZE / 4 + THREADS - 1) / THREADS;
    float4 fours[EACH];

    static INLINE u32 index(u32 n) { return 4 * (n * THREADS + threadIdx.x); }

    template <class Four>
    static INLINE BlockRow of(Four four) {
        BlockRow row = {};
        UNROLL
        for (u32 n = 0; n < EACH; n++) {
            if (index(n) < SIZE) row.fours[n] = four(n);
        }
        return row;
    }

    static INLINE BlockRow at(const float* values) {
        return of([&](u32 n) { return *(const float4*)(values + index(n)); });
    }

    INLINE void emit_to(const Activations& to, size_t start) const {
        UNROLL
        for (u32 n = 0; n < EACH; n++) {
            if (index(n) < SIZE) emit(to, start + index(n), fours[n]);
        }
    }

    INLINE void store(float* values) const { emit_to({nullptr, values}, 0); }

    // Each 128 values are summed by a warp, and then those sums. So the bits do not depend on THREADS. The warps may
    // come here by different ways.
    INLINE float dot(const BlockRow& other) const {
        constexpr u32 PARTS = (SIZE + 127) / 128;
        __shared__ float parts[EACH * THREADS / 32];
        float own[EACH], sum = 0.0f;
        UNROLL
        for (u32 n = 0; n < EACH; n++) own[n] = warp_sum(add_dot(0.0f, fours[n], other.fours[n]));
        __barrier_sync(0);
        UNROLL
        for (u32 n = 0; n < EACH; n++) {
            if (lane() == 0) parts[index(n) / 128] = own[n];
        }
        __barrier_sync(0);
        UNROLL
        for (u32 first = 0; first < PARTS; first += 32) sum += first + lane() < PARTS ? parts[first + lane()] : 0.0f;
        return warp_sum(sum);
    }

    // The factor by which an RMS norm scales the row.
    INLINE float gain(float epsilon) const { return 1.0f / sqrtf(dot(*this) / SIZE + epsilon); }

    INLINE BlockRow times(float gain, const BlockRow& weights) const {
        return of([&](u32 n) { return fours[n] * gain * weights.fours[n]; });
    }

    // With the norm's weights from `first` on.
    INLINE BlockRow normed(const NormWeights& norm, u32 first) const {
        const BlockRow weights = at(norm.weights + first);
        return times(gain(norm.epsilon), weights);
    }
};

#ifdef HIDDEN
using Hidden = BlockRow<HIDDEN, NORM_THREADS>;
#endif
