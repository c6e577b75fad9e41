// The step between two blocks of a layer: adds the experts' rows to the residual, and norms it.

// Thread 0 waits for the helpers that were given work.
INLINE void await_helpers(const NormArgs& a) {
    const u32 posted[2] = {a.tally->posted[CPU], a.tally->posted[PEER]};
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
INLINE float4 weighted_rows(const NormArgs& a, const Pick (&picks)[EXPERTS_USED], const float* const (&helper_rows)[2], u32 token, u32 index) {
    float4 rows[EXPERTS_USED], sum = {};
    UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) {
        const u32 owner = picks[rank].owner;
        const float* base = owner == STAGE ? a.rows : owner == CPU ? helper_rows[CPU] : helper_rows[PEER];
        const float4* from = (const float4*)(base + size_t(token * EXPERTS_USED + rank) * HIDDEN + index);
        rows[rank] = owner == STAGE ? *from : __ldcv(from);
    }
    UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) {
        const float w = picks[rank].weight;
        const float4 row = rows[rank];
        sum = {fmaf(w, row.x, sum.x), fmaf(w, row.y, sum.y), fmaf(w, row.z, sum.z), fmaf(w, row.w, sum.w)};
    }
    return sum;
}

// Grid: a block for each token, or for each output row that there may be.
KERNEL __launch_bounds__(NORM_THREADS) add_and_norm(const NormArgs a) {
    constexpr u32 EACH = (HIDDEN / 4 + NORM_THREADS - 1) / NORM_THREADS;
    __shared__ float warp_squares[NORM_THREADS / 32];
    const auto index = [](u32 n) { return 4 * (n * NORM_THREADS + threadIdx.x); };
    admit_next_kernel();
    const bool wanted = !a.outputs || blockIdx.x < a.frame->outputs;
    const u32 token = a.outputs && wanted ? a.outputs[blockIdx.x].token : blockIdx.x;
    const float* const helper_rows[2] = {(const float*)a.frame->links[CPU].rows, (const float*)a.frame->links[PEER].rows};
    float4 weights[EACH] = {}, x[EACH] = {};
    UNROLL for (u32 n = 0; n < EACH; n++) {
        if (a.weights && index(n) < HIDDEN) weights[n] = *(const float4*)(a.weights + index(n));
    }
    await_previous_kernel();

    float* residual = a.residual + size_t(token) * HIDDEN;
    UNROLL for (u32 n = 0; n < EACH; n++) {
        if (wanted && index(n) < HIDDEN) x[n] = *(const float4*)(residual + index(n));
    }
    if (a.rows) {
        Pick picks[EXPERTS_USED];
        UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) picks[rank] = a.picks[token * EXPERTS_USED + rank];
        await_helpers(a);
        UNROLL for (u32 n = 0; n < EACH; n++) {
            if (!wanted || index(n) >= HIDDEN) continue;
            const float4 sum = weighted_rows(a, picks, helper_rows, token, index(n));
            x[n] = {fmaf(a.scale, sum.x, x[n].x), fmaf(a.scale, sum.y, x[n].y), fmaf(a.scale, sum.z, x[n].z), fmaf(a.scale, sum.w, x[n].w)};
            *(float4*)((a.weights ? residual : a.frame->hand_over + size_t(token) * HIDDEN) + index(n)) = x[n];
        }
    }
    if (!a.weights) return __threadfence_system();
    if (!wanted) return;

    float squares = 0.0f;
    UNROLL for (float4 v : x) squares = fmaf(v.w, v.w, fmaf(v.z, v.z, fmaf(v.y, v.y, fmaf(v.x, v.x, squares))));
    squares = warp_sum(squares);
    if (lane() == 0) warp_squares[warp()] = squares;
    __syncthreads();
    const float gain = 1.0f / sqrtf(warp_sum(lane() < NORM_THREADS / 32 ? warp_squares[lane()] : 0.0f) / HIDDEN + a.epsilon);
    UNROLL for (u32 n = 0; n < EACH; n++) {
        if (index(n) >= HIDDEN) continue;
        const float4 v = x[n], w = weights[n];
        emit(a.output, size_t(blockIdx.x) * HIDDEN + index(n), {v.x * gain * w.x, v.y * gain * w.y, v.z * gain * w.z, v.w * gain * w.w});
    }
}
