// The steps between two blocks of a layer: onto the residual, and from it to the next product's input.

// The same in every thread of a block of NORM_THREADS.
INLINE float block_sum(float value) {
    __shared__ float warp_sums[NORM_THREADS / 32];
    value = warp_sum(value);
    __syncthreads();
    if (lane() == 0) warp_sums[warp()] = value;
    __syncthreads();
    return warp_sum(lane() < NORM_THREADS / 32 ? warp_sums[lane()] : 0.0f);
}

// HIDDEN values, spread over a block of NORM_THREADS. Places past the end hold zeros.
struct Hidden {
    static constexpr u32 EACH = (HIDDEN / 4 + NORM_THREADS - 1) / NORM_THREADS;
    float4 fours[EACH];

    static INLINE u32 index(u32 n) { return 4 * (n * NORM_THREADS + threadIdx.x); }

    template <class Four>
    static INLINE Hidden of(Four four) {
        Hidden hidden = {};
        UNROLL for (u32 n = 0; n < EACH; n++) {
            if (index(n) < HIDDEN) hidden.fours[n] = four(n);
        }
        return hidden;
    }

    static INLINE Hidden at(const float* values) {
        return of([&](u32 n) { return *(const float4*)(values + index(n)); });
    }

    INLINE void emit_to(const Activations& to, size_t start) const {
        UNROLL for (u32 n = 0; n < EACH; n++) {
            if (index(n) < HIDDEN) emit(to, start + index(n), fours[n]);
        }
    }

    INLINE void store(float* values) const { emit_to({nullptr, values}, 0); }

    INLINE float dot(const Hidden& other) const {
        float sum = 0.0f;
        UNROLL for (u32 n = 0; n < EACH; n++) sum = add_dot(sum, fours[n], other.fours[n]);
        return block_sum(sum);
    }

    INLINE float gain(float epsilon) const { return 1.0f / sqrtf(dot(*this) / HIDDEN + epsilon); }

    INLINE Hidden times(float gain, const Hidden& weights) const {
        return of([&](u32 n) { return fours[n] * gain * weights.fours[n]; });
    }

    INLINE Hidden normed(const Hidden& weights, float epsilon) const { return times(gain(epsilon), weights); }
};

// What `plan` decided for a token. It has ended before any kernel behind its `gate_up` starts, so this may be read early.
struct Routing {
    u32 posted[2], owners[EXPERTS_USED];
    float weights[EXPERTS_USED];

    INLINE void load(const NormArgs& a, u32 token) {
        UNROLL for (u32 helper = CPU; helper <= PEER; helper++) posted[helper] = __ldcg(&a.tally->posted[helper]);
        UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) {
            const Pick* pick = a.picks + token * EXPERTS_USED + rank;
            owners[rank] = __ldcg(&pick->owner), weights[rank] = __ldcg(&pick->weight);
        }
    }
};

// Thread 0 waits for the helpers that were given work.
INLINE void await_helpers(const NormArgs& a, const u32 (&posted)[2]) {
    if (!posted[CPU] && !posted[PEER]) return;
    UNROLL for (u32 helper = CPU; helper <= PEER; helper++) {
        if (threadIdx.x || !posted[helper]) continue;
        const u64* done = (const u64*)a.frame->links[helper].done + a.layer;
        const u64 began_ns = a.stream_waits ? a.tally->marks_ns[helper] : clock_ns();
        u32 state;
        do state = load_acquire(done); while (!state);
        if (blockIdx.x) continue;
        if (state != SERVED) a.tally->aborted = 1;
        a.tally->helper_wait_ns[helper] += (a.stream_waits ? a.tally->marks_ns[helper + 1] : clock_ns()) - began_ns;
    }
    __syncthreads();
}

// Notes the time beside a stream wait. Grid: one thread.
KERNEL mark_time(const MarkArgs a) {
    await_previous_kernel();
    *a.mark_ns = clock_ns();
}

// All rows are asked for before the first is used, since a helper's cross the link.
INLINE Hidden weighted_rows(const NormArgs& a, const Routing& routing, const float* const (&helper_rows)[2], u32 token) {
    await_helpers(a, routing.posted);
    return Hidden::of([&](u32 n) {
        float4 rows[EXPERTS_USED], sum = {};
        UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) {
            const u32 owner = routing.owners[rank];
            const float* base = owner == STAGE ? a.rows : owner == CPU ? helper_rows[CPU] : helper_rows[PEER];
            const float4* from = (const float4*)(base + size_t(token * EXPERTS_USED + rank) * HIDDEN + Hidden::index(n));
            rows[rank] = owner == STAGE ? *from : __ldcv(from);
        }
        const float4 shared = SHARED_EXPERT ? *(const float4*)(a.shared_rows + size_t(token) * HIDDEN + Hidden::index(n)) : float4{};
        UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) sum = add_scaled(sum, routing.weights[rank], rows[rank]);
        return SHARED_EXPERT ? add_scaled(sum, a.shared_weights[token], shared) : sum;
    });
}

// The token of a step's row. Rows past the window's outputs stand for token 0, and are dropped.
INLINE u32 token_of(const Frame* frame, const Output* outputs, u32 row) { return !outputs ? row : row < frame->outputs ? outputs[row].token : 0; }

// Grid: rows.
KERNEL __launch_bounds__(NORM_THREADS) add_and_norm(const NormArgs a) {
    admit_next_kernel();
    const bool is_real = !a.outputs || blockIdx.x < a.frame->outputs;
    const u32 token = token_of(a.frame, a.outputs, blockIdx.x);
    const float* const helper_rows[2] = {(const float*)a.frame->links[CPU].rows, (const float*)a.frame->links[PEER].rows};
    Hidden weights[STREAMS] = {}, x[STREAMS];
    UNROLL for (u32 s = 0; s < STREAMS; s++) {
        if (a.weights) weights[s] = Hidden::at(a.weights + s * HIDDEN);
    }
    Routing routing;
    if (a.rows) routing.load(a, token);
    await_previous_kernel();

    // Even with no outputs, the first block waits for the last layer's helpers.
    if (!is_real && a.rows && blockIdx.x == 0) await_helpers(a, routing.posted);
    if (!is_real) return;
    const size_t start = size_t(token) * STREAMS * HIDDEN;
    UNROLL for (u32 s = 0; s < STREAMS; s++) x[s] = Hidden::at(a.residual + start + s * HIDDEN);
    if (a.rows) {
        const Hidden sum = weighted_rows(a, routing, helper_rows, token);
        UNROLL for (u32 s = 0; s < STREAMS; s++) {
            const float scale = STREAMS > 1 ? a.scale * a.injections[token * STREAMS + s] : a.scale;
            x[s] = Hidden::of([&](u32 n) { return add_scaled(x[s].fours[n], scale, sum.fours[n]); });
            x[s].store((a.hands_over ? a.frame->hand_over : a.residual) + start + s * HIDDEN);
        }
    }
    if (a.hands_over) __threadfence_system();
    if (!a.weights) return;
    UNROLL for (u32 s = 0; s < STREAMS; s++) {
        const float gain = x[s].gain(a.epsilon);
        if (STREAMS > 1 && threadIdx.x == 0) a.gains[blockIdx.x * STREAMS + s] = gain;
        x[s].times(gain, weights[s]).emit_to(a.output, size_t(blockIdx.x * STREAMS + s) * HIDDEN);
    }
}

// Grid: rows.
KERNEL __launch_bounds__(128) squeeze(const SqueezeArgs a) {
    admit_next_kernel();
    await_previous_kernel();
    const float* row = a.projected + size_t(blockIdx.x) * a.stride;
    for (u32 first = 4 * threadIdx.x; first < a.rank; first += 4 * 128) {
        const auto value = [&](u32 i) { return silu(row[first + i] / STREAMS); };
        emit(a.output, size_t(blockIdx.x) * a.rank + first, {value(0), value(1), value(2), value(3)});
    }
    if (a.rank + threadIdx.x < a.stride) a.injections[blockIdx.x * STREAMS + threadIdx.x] = 2.0f * sigmoid(row[a.rank + threadIdx.x] / STREAMS);
}

// The norm is made again from its gains. Grid: (a thread for each four of HIDDEN; rows).
KERNEL __launch_bounds__(128) blend(const BlendArgs a) {
    admit_next_kernel();
    const u32 row = blockIdx.y, first = 4 * (128 * blockIdx.x + threadIdx.x), token = token_of(a.frame, a.outputs, row);
    await_previous_kernel();
    if (first >= HIDDEN) return;
    float4 sum = {};
    UNROLL for (u32 s = 0; s < STREAMS; s++) {
        const auto four = [&](const float* rows, size_t index) { return *(const float4*)(rows + (index * STREAMS + s) * HIDDEN + first); };
        const float4 normed = four(a.residual, token) * a.gains[row * STREAMS + s] * four(a.weights, 0);
        sum = add_scaled(sum, 1.0f / STREAMS, sigmoid(four(a.projected, row)) * normed);
    }
    emit(a.output, size_t(row) * HIDDEN + first, sum);
}

// From host memory. Grid: a thread for each four values.
KERNEL __launch_bounds__(128) take_side(const SideArgs a) {
    admit_next_kernel();
    const u32 first = 4 * (128 * blockIdx.x + threadIdx.x);
    const float4 x = first < a.values ? __ldcv((const float4*)(a.side + first)) : float4{};
    await_previous_kernel();
    if (first < a.values) emit(a.output, first, x);
}

// Makes a draft pass's first input, a row for each stream. Grid: tokens.
KERNEL __launch_bounds__(NORM_THREADS) join_inputs(const JoinArgs a) {
    admit_next_kernel();
    const Hidden embedding = Hidden::of([&](u32 n) { return __ldcv((const float4*)(a.side + size_t(blockIdx.x) * HIDDEN + Hidden::index(n))); });
    const Hidden normed = embedding.normed(Hidden::at(a.embedding_norm), a.epsilon);
    await_previous_kernel();
    for (u32 s = 0; s < STREAMS; s++) {
        const size_t row = size_t(blockIdx.x) * STREAMS + s;
        Hidden x = Hidden::at(a.residual + row * HIDDEN);
        if (a.output_norm) x = x.normed(Hidden::at(a.output_norm + s * HIDDEN), a.epsilon);
        normed.emit_to(a.output, 2 * row * HIDDEN);
        x.normed(Hidden::at(a.hidden_norm + s * HIDDEN), a.epsilon).emit_to(a.output, (2 * row + 1) * HIDDEN);
    }
}
