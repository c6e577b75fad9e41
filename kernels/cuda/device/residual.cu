// The kernel between two blocks of a layer. It fuses a run of these steps, each of which may be missing: the sum of the
// experts' rows, the addition onto the residual, the gathering of the outputs, and the next norm or the hand-over.

// The weighted sum of one token's experts. EXPERTS_USED is 0 where the kernel sums none.
struct ExpertSum {
    static constexpr u32 RANKS = EXPERTS_USED ? EXPERTS_USED : 1;
    const CombineArgs& a;
    const u32 token;
    const float* helper_rows[2];
    const u64* done[2];
    u32 posted[2], owners[RANKS], places[RANKS];
    float weights[RANKS];
    bool is_timed;

    // `dispatch` has ended before any kernel behind its `gate_up` starts, so its results may be read before the await.
    INLINE ExpertSum(const CombineArgs& a, const WindowDescriptor& window, u32 token) : a(a), token(token) {
        if (!EXPERTS_USED) return;
        is_timed = window.times_exchanges && grid_thread() == blockDim.x - 1;
        UNROLL
        for (u32 helper = CPU; helper <= PEER; helper++) {
            helper_rows[helper] = (const float*)window.mailboxes[helper].rows;
            done[helper] = (const u64*)window.mailboxes[helper].done + window.first_exchange + a.exchange;
            posted[helper] = __ldcg(&a.counters->posted[helper]);
        }
        UNROLL
        for (u32 rank = 0; rank < RANKS; rank++) {
            const auto [expert, weight, owner, row] = __ldcg((const uint4*)a.picks + token * RANKS + rank);
            weights[rank] = __uint_as_float(weight), owners[rank] = owner, places[rank] = row;
        }
    }

    INLINE void time_hits(u64 ended_ns) const {
        Counters& counters = *a.counters;
        const u32 hits = __ldcg(&counters.hits_to_time);
        const u64 ns = ended_ns - __ldcg(&counters.dispatched_ns);
        if (hits) atomicAdd(&counters.timed_hits, hits), atomicAdd(&counters.timed_hits_ns, ns);
    }

    // Ends the exchange, unless `await_exchange` has.
    INLINE void end_exchange() const {
        if (!EXPERTS_USED || a.has_waited) return;
        if (posted[CPU] || posted[PEER]) await_helpers();
        if (is_timed) atomicAdd(&a.counters->exchanges_ns, clock_ns());
    }

    // Thread 0 waits for the helpers that were given work.
    INLINE void await_helpers() const {
        UNROLL
        for (u32 helper = CPU; helper <= PEER; helper++) {
            if (threadIdx.x || !posted[helper]) continue;
            const u64 began_ns = a.stream_waits ? a.counters->marks_ns[helper] : clock_ns();
            if (helper == CPU && !blockIdx.x) time_hits(began_ns);
            u32 state;
            do state = load_acquire(done[helper]);
            while (!state);
            if (blockIdx.x) continue;
            if (state != SERVED) a.counters->aborted = 1;
            a.counters->helper_wait_ns[helper] +=
                (a.stream_waits ? a.counters->marks_ns[helper + 1] : clock_ns()) - began_ns;
        }
        __syncthreads();
    }

    // All rows are asked for before the first is used, since a helper's cross the link.
    INLINE Hidden sum() const {
        const float shared_gate = SHARED_EXPERT && a.shared_gates ? a.shared_gates[token] : 0.0f;
        end_exchange();
        return Hidden::of([&](u32 n) {
            float4 rows[RANKS], sum = {};
            UNROLL
            for (u32 rank = 0; rank < RANKS; rank++) {
                const u32 owner = owners[rank];
                const float* base = owner == STAGE ? a.rows : owner == CPU ? helper_rows[CPU] : helper_rows[PEER];
                const float4* from = (const float4*)(base + size_t(places[rank]) * HIDDEN + Hidden::index(n));
                rows[rank] = owner == STAGE ? *from : __ldcv(from);
            }
            const float4 shared =
                SHARED_EXPERT ? *(const float4*)(a.shared_rows + size_t(token) * HIDDEN + Hidden::index(n)) : float4{};
            const float shared_weight = a.shared_gates ? sigmoid(shared_gate) : 1.0f;
            UNROLL
            for (u32 rank = 0; rank < RANKS; rank++) sum = add_scaled(sum, weights[rank], rows[rank]);
            return SHARED_EXPERT ? add_scaled(sum, shared_weight, shared) : sum;
        });
    }
};

// Reads of one word in host memory take turns, a microsecond each. So where there are many rows, this kernel waits in
// their blocks' place. Grid: one thread.
KERNEL await_exchange(const ResidualArgs a) {
    const ExpertSum experts(a.combine, *a.window, 0);
    await_previous_kernel();
    experts.end_exchange();
}

// One token's branches of the residual.
struct Branches {
    Hidden rows[BRANCHES];

    static INLINE Branches at(const float* values, size_t token) {
        Branches branches = {};
        UNROLL
        for (u32 b = 0; b < BRANCHES; b++) {
            if (values) branches.rows[b] = Hidden::at(values + (token * BRANCHES + b) * HIDDEN);
        }
        return branches;
    }

    INLINE void store(float* values, size_t token) const {
        UNROLL
        for (u32 b = 0; b < BRANCHES; b++) rows[b].store(values + (token * BRANCHES + b) * HIDDEN);
    }

    INLINE void add(const ResidualArgs& a, u32 token, const Hidden& result) {
        UNROLL
        for (u32 b = 0; b < BRANCHES; b++) {
            const float scale = a.injections ? a.scale * a.injections[token * BRANCHES + b] : a.scale;
            rows[b] = Hidden::of([&](u32 n) { return add_scaled(rows[b].fours[n], scale, result.fours[n]) * a.gain; });
        }
    }

    INLINE void emit_normed(const Branches& weights, float epsilon, const Activations& to, size_t row) const {
        UNROLL
        for (u32 b = 0; b < BRANCHES; b++)
            rows[b].times(rows[b].gain(epsilon), weights.rows[b]).emit_to(to, (row * BRANCHES + b) * HIDDEN);
    }
};

// Grid: rows, which are the tokens or the outputs.
KERNEL __launch_bounds__(NORM_THREADS) update_residual(const ResidualArgs a) {
    admit_next_kernel();
    // A graph has a block for each output that there may be.
    const u32 row = blockIdx.x;
    const bool is_real = !a.outputs || row < a.window->outputs;
    const u32 token = !a.outputs ? row : is_real ? a.outputs[row].token : 0;
    const Branches weights = Branches::at(a.norm.weights, 0);
    const ExpertSum experts(a.combine, *a.window, token);
    await_previous_kernel();

    // Even with no outputs, the first block waits for the last layer's helpers.
    if (!is_real && row == 0) experts.end_exchange();
    if (!is_real) return;
    Branches x = Branches::at(a.residual, token);
    if (EXPERTS_USED || a.result) {
        const Hidden result = EXPERTS_USED ? experts.sum() : Hidden::at(a.result + size_t(token) * HIDDEN);
        if (!a.residual) return result.store(a.result + size_t(token) * HIDDEN);
        x.add(a, token, result);
        x.store(a.residual, token);
    }
    if (a.gathered) x.store(a.gathered, row);
    if (a.hands_over) x.store(a.window->hand_over, row), __threadfence_system();
    if (a.norm.weights) x.emit_normed(weights, a.norm.epsilon, a.normed, row);
}
