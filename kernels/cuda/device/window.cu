// A window's first and last kernels. They reach host memory themselves, since the copy engine may be
// busy with experts.

INLINE void copy_range(const Range& range, size_t bytes) {
    for (size_t i = grid_thread(); i < (bytes + 15) / 16; i += grid_threads())
        ((uint4*)range.to)[i] = __ldcv((const uint4*)range.from + i);
}

// Grid: any.
KERNEL __launch_bounds__(256) copy_ranges(const CopyArgs a) {
    await_previous_kernel();
    UNROLL
    for (int i = 0; i < 3; i++) copy_range(a.ranges[i], a.ranges[i].bytes);
}

// Brings the window's descriptor and lists to the card, and applies the changes to the residency table. Grid: any.
KERNEL __launch_bounds__(BEGIN_THREADS) begin_window(const BeginArgs a) {
    __shared__ uint2 lengths;
    await_previous_kernel();
    const u64 began_ns = clock_ns();
    // Reads of one word in host memory take turns, a microsecond each, so one thread reads for the block.
    if (threadIdx.x == 0) lengths = __ldcv((const uint2*)&((const WindowDescriptor*)a.lists.from)->pages);
    __syncthreads();
    const auto [pages, changes] = lengths;
    copy_range(a.lists, a.lists.bytes + 4 * pages);
    for (u32 i = grid_thread(); i < changes; i += grid_threads()) {
        const TableEntry& entry = a.changes[i];
        a.table[__ldcv(a.changed + i)] = {__ldcv(&entry.now), __ldcv(&entry.next), __ldcv(&entry.round)};
    }
    if (grid_thread() == 0) *a.counters = {}, a.counters->began_ns = began_ns;
    for (u32 row = grid_thread(); row < a.outputs; row += grid_threads()) a.best[row] = {};
}

// Takes rows from pinned host memory. Grid: a thread for each four values.
KERNEL __launch_bounds__(128) load_input(const InputArgs a) {
    admit_next_kernel();
    const u32 first = 4 * grid_thread();
    const float4 x = first < a.values ? __ldcv((const float4*)(a.rows + first)) : float4{};
    await_previous_kernel();
    if (first < a.values) emit(a.output, first, x);
}

// The same for rows that are on the card.
KERNEL __launch_bounds__(128) quantize_rows(const InputArgs a) {
    admit_next_kernel();
    const u32 first = 4 * grid_thread();
    await_previous_kernel();
    if (first < a.values) emit(a.output, first, *(const float4*)(a.rows + first));
}

// Notes the time beside a stream wait. Grid: one thread.
KERNEL mark_time(const MarkArgs a) {
    await_previous_kernel();
    *a.mark_ns = clock_ns();
}

// A logit after its division and any soft cap. The product with zero keeps one that is not finite from passing.
INLINE float finished(const ScanArgs& a, float logit) {
    logit /= a.divisor;
    return a.soft_cap ? fmaf(logit, 0.0f, a.soft_cap * tanhf(logit / a.soft_cap)) : logit;
}

// Finishes the logits, finds each row's best, and copies the rows that are wanted to the host, with their blocks'
// maxima. Grid: (a warp for each block of the vocabulary; output rows that there may be).
KERNEL __launch_bounds__(256) scan_logits(const ScanArgs a) {
    await_previous_kernel();
    const u32 row = blockIdx.y, block = grid_thread() / 32, blocks = (a.vocab + LOGIT_BLOCK - 1) / LOGIT_BLOCK;
    if (row >= a.window->outputs || block >= blocks) return;
    float* target = a.outputs[row].logits ? a.window->logits + size_t(row) * a.vocab : nullptr;
    float logits[LOGIT_BLOCK / 32], largest = 0.0f;
    const auto token = [&](u32 n) { return min(block * LOGIT_BLOCK + 32 * n + lane(), a.vocab - 1); };
    UNROLL
    for (u32 n = 0; n < LOGIT_BLOCK / 32; n++) logits[n] = a.logits[size_t(row) * a.vocab + token(n)];
    UNROLL
    for (float& logit : logits) logit = finished(a, logit);
    u32 best = 0, index = 0;
    UNROLL
    for (u32 n = 0; n < LOGIT_BLOCK / 32; n++) {
        if (target) target[token(n)] = logits[n];
        // A logit that is not finite beats all others.
        const u32 key = fabsf(logits[n]) < -minus_infinity() ? sort_key(logits[n]) : ~0u;
        if (key > best) best = key, index = token(n), largest = logits[n];
    }
    const u32 top = warp_max(best), lowest = warp_max(best == top ? ~index : 0);
    if (lowest == ~index) {
        atomicMax(&a.best[row].key, u64(top) << 32 | lowest);
        if (target) a.maxima[row * blocks + block] = largest;
    }
    if (target) __threadfence_system();
}

// Sums each row's exponentials, relative to its best. Grid: as for `scan_logits`.
KERNEL __launch_bounds__(256) weigh_logits(const ScanArgs a) {
    await_previous_kernel();
    if (blockIdx.y >= a.window->outputs) return;
    const float* logits = a.logits + size_t(blockIdx.y) * a.vocab;
    const float top = finished(a, logits[~u32(a.best[blockIdx.y].key)]);
    float mass = 0.0f;
    for (u32 i = grid_thread(); i < a.vocab; i += grid_threads()) mass += expf(finished(a, logits[i]) - top);
    mass = warp_sum(mass);
    if (lane() == 0) atomicAdd(&a.best[blockIdx.y].mass, mass);
}

// Reports to the host, the pass's stamp last. Grid: one block.
KERNEL __launch_bounds__(512) end_window(const EndArgs a) {
    await_previous_kernel();
    copy_range(a.uses, a.uses.bytes);
    for (u32 row = threadIdx.x; row < a.window->outputs; row += blockDim.x) {
        a.argmax[row] = a.best[row].key >> 32 == ~0u ? NO_TOKEN : ~u32(a.best[row].key);
        a.probabilities[row] = 1.0f / a.best[row].mass;
    }
    if (threadIdx.x < sizeof(Counters) / 8) ((u64*)a.report)[threadIdx.x] = ((const u64*)a.counters)[threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0) {
        a.report->busy_ns = clock_ns() - a.counters->began_ns;
        __threadfence_system();
        *(volatile u64*)a.finished = a.window->stamp;
    }
}
