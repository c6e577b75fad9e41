// Causal attention over a paged KV cache. Each page is one KV split: it gives a partial softmax of its own, and the
// splits are merged in ascending order. A small window spreads the splits over the card and merges them afterwards;
// a large one has a block walk all splits of its queries. Both give the same bits.

INLINE float power_of_two(float exponent) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

constexpr u32 GROUP = HEADS / KV_HEADS;

// The earliest position that a token attends to. Splits before the one that has it are never read.
INLINE u32 first_seen(u32 position) {
    return SLIDING_WINDOW ? position + 1 - min(position + 1, u32(SLIDING_WINDOW)) : 0;
}

// The softmax of the splits so far, with scores in units of log 2. Merging one split into the empty
// state copies it exactly, which is why splits may be merged at once or later.
struct Softmax {
    float top = minus_infinity(), total = 0.0f;
    float old_weight, new_weight;

    INLINE void merge(float split_top, float split_total) {
        const float merged = fmaxf(top, split_top);
        old_weight = power_of_two(top - merged), new_weight = power_of_two(split_top - merged);
        top = merged, total = weighted(total, split_total);
    }
    // The same for a split that the query may see none of. Its values are then zeros, and adding -0 changes no sum.
    INLINE void merge_if_seen(float split_top, float split_total) {
        if (split_top == minus_infinity())
            old_weight = 1.0f, new_weight = -0.0f;
        else
            merge(split_top, split_total);
    }
    INLINE float weighted(float old_value, float new_value) const {
        return fmaf(old_value, old_weight, new_value * new_weight);
    }
};

// One less than the number of positions that a token attends to, if an indexer chooses them; otherwise its position.
INLINE u32 last_rank(u32 position) {
    const u32 complete = (position + 1) / BLOCK_TOKENS;
    return SPARSE ? position - (complete - min(complete, u32(CHOSEN_BLOCKS))) * BLOCK_TOKENS : position;
}

// A query's partial result: its values, then top and total.
INLINE float* partial_of(const AttentionArgs& a, u32 token, u32 head, u32 part) {
    return a.partials + ((size_t(token) * HEADS + head) * a.parts + part) * PARTIAL_FLOATS;
}

// A tile's queries for one KV head, as the rows of a product. Rows past the tile's end repeat its last.
struct Queries {
    const AttentionArgs& a;
    const QueryTile tile;
    const u32 kv_head;

    INLINE u32 query(u32 row) const { return tile.first_query + min(row, tile.queries - 1); }
    INLINE u32 position(u32 row) const { return tile.position + query(row) / GROUP; }
    INLINE u32 token(u32 row) const { return tile.token + query(row) / GROUP; }
    INLINE u32 head(u32 row) const { return kv_head * GROUP + query(row) % GROUP; }
    INLINE const Cell* cells(u32 row) const {
        return (const Cell*)a.queries + (size_t(token(row)) * HEADS + head(row)) * KEY_SIZE;
    }
    INLINE bool sees(u32 row, u32 key_position) const {
        return key_position >= first_seen(position(row)) && key_position <= position(row);
    }

    // The splits that any of the queries sees.
    INLINE u32 first_split() const { return first_seen(position(0)) / PAGE_TOKENS; }
    INLINE u32 last_split() const { return position(tile.queries) / PAGE_TOKENS; }
    INLINE Page page(u32 split) const { return page_of(a, a.pages[tile.pages + split], kv_head); }
};

// A block of four warps takes up to 16 * M queries of one KV head. For scores a warp takes a quarter of
// a split's keys, and for values a quarter of the dimensions.
template <int M>
struct Attender : Queries {
    static constexpr int N = HEAD_SIZE / 32;
    // A split's values are loaded with its keys, where the registers hold both.
    static constexpr bool LOADS_BOTH = M == 1 && !LATENT && HEAD_SIZE * KV_BITS <= 2048;
    struct Shared {
        alignas(16) SharedRow<KEY_SIZE> queries[16 * M];
        alignas(16) SharedRow<PAGE_TOKENS> weights[16 * M];

        // Each warp's, in the padding behind a row's weights.
        INLINE float4& tops(u32 row) { return *(float4*)(weights[row] + PAGE_TOKENS); }
    };

    Shared& shared;
    Softmax softmax[2 * M];
    float values[M][N][4] = {};

    // The lane's rows are 8i + g, for i below 2M.
    INLINE u32 row(int i) const { return 8 * i + lane() / 4; }

    INLINE void load_queries() {
        constexpr u32 CHUNKS = KEY_SIZE * sizeof(Cell) / 16;
        UNROLL
        for (u32 first = 0; first < 16 * M; first += 16) {
            // Eight threads copy a row, whose loads are all under way at once.
            const u32 row = first + threadIdx.x / 8;
            UNROLL
            for (u32 chunk = 0; chunk < CHUNKS; chunk += 8) {
                const u32 own = min(chunk + threadIdx.x % 8, CHUNKS - 1);
                ((uint4*)shared.queries[row])[own] = ((const uint4*)cells(row))[own];
            }
        }
        __syncthreads();
    }

    // Leaves the split's softmax weights and tops in shared memory.
    template <class Keys>
    INLINE void weigh(const Keys& keys, u32 start) {
        float scores[M][4][4] = {};
        keys.multiply(scores, shared.queries);
        const auto key = [](int cell) { return 32 * warp() + cell / 2 * 8 + lane() % 4 * 2 + cell % 2; };
        const auto score = [&](int i, int cell) -> float& { return scores[i / 2][cell / 2][i % 2 * 2 + cell % 2]; };
        UNROLL
        for (int i = 0; i < 2 * M; i++) {
            float top = minus_infinity();
            UNROLL
            for (int cell = 0; cell < 8; cell++) {
                if (!sees(row(i), start + key(cell))) score(i, cell) = minus_infinity();
                top = fmaxf(top, score(i, cell));
            }
            UNROLL
            for (int step = 1; step < 4; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
            if (lane() % 4 == 0) ((float*)&shared.tops(row(i)))[warp()] = top;
        }
        __syncthreads();
        UNROLL
        for (int i = 0; i < 2 * M; i++) {
            const float top = top_of(i);
            UNROLL
            for (int cell = 0; cell < 8; cell++)
                shared.weights[row(i)][key(cell)] = rounded(power_of_two(score(i, cell) - top));
        }
        __syncthreads();
    }

    INLINE float top_of(int i) const {
        const float4 tops = shared.tops(row(i));
        return fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
    }

    // The queries are loaded for the block's first split, while its keys are on their way. If it STARTS_EARLY, before
    // the previous kernel has ended, then the few positions that this window stores are loaded again.
    // It calls `midway` between the two products.
    template <bool STARTS_EARLY, class Midway>
    INLINE void add_split(u32 split, const Page& page, bool is_first, Midway midway) {
        const u32 start = split * PAGE_TOKENS;
        const int first_new = tile.position - start, end = position(tile.queries) + 1 - start;
        Columns<false, STARTS_EARLY> keys(page, KEY_SIZE);
        const auto weigh_split = [&](auto&... early) {
            if (STARTS_EARLY && is_first) await_previous_kernel(), (early.load(page, first_new, end), ...);
            if (is_first) load_queries();
            weigh(keys, start);
            midway();
        };
        if constexpr (LOADS_BOTH) {
            Columns<true, STARTS_EARLY> values(page, end);
            weigh_split(keys, values);
            add_values(values);
        } else if constexpr (LATENT) {
            weigh_split(keys);
            UNROLL
            for (int slice = 0; slice < LatentColumns::SLICES; slice++)
                add_values(LatentColumns{page, end, slice}, slice);
        } else {
            weigh_split(keys);
            add_values(Columns<true, false>(page, end));
        }
    }

    // Takes in a split's weighted values, in one or more slices of the warp's dimensions. The first brings the softmax
    // from shared memory, and the last frees that.
    template <class Values>
    INLINE void add_values(const Values& columns, int slice = 0) {
        float sums[M][Values::N][4] = {}, totals[M][4] = {};
        columns.multiply(sums, shared.weights);
        if (slice == 0) sum_weights(totals, shared.weights);
        UNROLL
        for (int i = 0; i < 2 * M; i++) {
            // A query that sees none of the split has only NaN weights, which stay in its own row.
            if (top_of(i) == minus_infinity()) continue;
            if (slice == 0) softmax[i].merge(top_of(i), totals[i / 2][i % 2 * 2]);
            UNROLL
            for (int cell = 0; cell < 2 * Values::N; cell++) {
                float& value = values[i / 2][slice * Values::N + cell / 2][i % 2 * 2 + cell % 2];
                value = softmax[i].weighted(value, sums[i / 2][cell / 2][i % 2 * 2 + cell % 2]);
            }
        }
        if ((slice + 1) * Values::N == N) __syncthreads();
    }

    // Stores the lane's values of its i-th query.
    INLINE void store_values(float* to, int i) const {
        const auto value = [&](int n, int c) { return values[i / 2][n][i % 2 * 2 + c]; };
        const u32 column = lane() % 4 * 2;
        UNROLL
        for (int n = 0; n < N; n++) {
            if (!LATENT) *(float2*)(to + warp() * (HEAD_SIZE / 4) + 8 * n + column) = {value(n, 0), value(n, 1)};
            UNROLL
            for (int c = 0; c < 2 && LATENT; c++) {
                float* at = to + LatentColumns::dimension(n / LatentColumns::N, column + c) + n % LatentColumns::N;
                if (LatentColumns::N % 4)
                    *at = value(n, c);
                else if (n % 4 == 0)
                    *(float4*)at = {value(n, c), value(n + 1, c), value(n + 2, c), value(n + 3, c)};
            }
        }
    }

    // Writes the state as one part, and empties it.
    INLINE void flush(u32 part) {
        UNROLL
        for (int i = 0; i < 2 * M; i++) {
            float* to = partial_of(a, token(row(i)), head(row(i)), part);
            const bool real = row(i) < tile.queries;
            if (real) store_values(to, i);
            UNROLL
            for (int cell = 0; cell < 2 * N; cell++) values[i / 2][cell / 2][i % 2 * 2 + cell % 2] = 0.0f;
            if (real && warp() == 0 && lane() % 4 == 0) *(float2*)(to + HEAD_SIZE) = {softmax[i].top, softmax[i].total};
            softmax[i] = {};
        }
    }
};

#if !SPARSE
// For small windows: each split gives a partial result, a *part*. Grid: (KV heads; any number, which share out the
// splits; tiles, of which the last may be empty).
KERNEL __launch_bounds__(128, 2) attend_splits(const AttentionArgs a) {
    using Split = Attender<SPLIT_QUERIES / 16>;
    __shared__ Split::Shared shared;
    admit_next_kernel();
    Split attender = {{a, a.tiles[blockIdx.z], blockIdx.x}, shared};
    const u32 splits = attender.tile.queries ? attender.last_split() + 1 : 0;
    const u32 first = attender.first_split() + blockIdx.y;
    // The first block always has a split, and so awaits the previous kernel for all.
    if (first >= splits) return;
    Page next = attender.page(first);
    next.prefetch_half(0), next.prefetch_half(1);
    // Only the next load is asked for: all blocks' next pages together would push each other out of L2.
    NO_UNROLL
    for (u32 split = first; split < splits; split += gridDim.y) {
        const Page page = next;
        next = split + gridDim.y < splits ? attender.page(split + gridDim.y) : Page{};
        if (!attender.LOADS_BOTH && split != first) page.prefetch_half(1);
        attender.add_split<true>(split, page, split == first, [&] {
            next.prefetch_half(0);
            if (attender.LOADS_BOTH) next.prefetch_half(1);
        });
        attender.flush(split);
    }
}

// For large windows: all splits make one part. Grid: KV heads, for each tile, the longest first.
INLINE Queries whole_queries(const AttentionArgs& a) {
    return {a, a.tiles[(gridDim.x - 1 - blockIdx.x) / KV_HEADS], blockIdx.x % KV_HEADS};
}
#endif

#if !SPARSE && !STAGES_PAGES
KERNEL __launch_bounds__(128) attend_whole(const AttentionArgs a) {
    using Whole = Attender<WHOLE_QUERIES / 16>;
    __shared__ Whole::Shared shared;
    await_previous_kernel();
    Whole attender = {whole_queries(a), shared};
    if (!attender.tile.queries) return;
    const u32 first = attender.first_split(), last = attender.last_split();
    Page next = attender.page(first);
    NO_UNROLL
    for (u32 split = first; split <= last; split++) {
        const Page page = next;
        next = attender.page(min(split + 1, last));
        attender.add_split<false>(split, page, split == first, [] {});
    }
    attender.flush(0);
}
#endif

// Divides N of a token's values, from `index` on, by their softmax's total, with any sink in it, and gates them.
template <int N>
INLINE void emit_attended(const AttentionArgs& a, u32 token, u32 index, float (&values)[N], float top, float total) {
    constexpr float LOG2_E = 1.442695041f;
    if (SINKS) total += power_of_two(a.sinks[index / HEAD_SIZE] * LOG2_E - top);
    const float* gates =
        a.q + (size_t(token) * HEADS + index / HEAD_SIZE) * QUERY_STRIDE + HEAD_SIZE + index % HEAD_SIZE;
    UNROLL
    for (int i = 0; i < N; i++) {
        values[i] *= 1.0f / total;
        if (GATED) values[i] *= sigmoid(gates[i]);
    }
    emit(a.output, size_t(token) * HEADS * HEAD_SIZE + index, values);
}

// Merges each query's parts, to the bits that `Softmax` gives in order. A maximum is exact, so all weights are worked
// out side by side, and only the sums pass from warp to warp. A warp takes 32 parts at a time, and a lane one value
// of each. Grid: (a block for each 32 values of a token; tokens).
KERNEL __launch_bounds__(32 * MERGE_WARPS) merge_splits(const AttentionArgs a) {
    __shared__ float warp_tops[MERGE_WARPS];
    // For each part, the weight of the sums before it and what it adds to the total; for each value, its sum and the
    // total.
    __shared__ float2 steps[MERGE_WARPS][32], sums[32];
    admit_next_kernel();
    const u32 token = blockIdx.y, index = 32 * blockIdx.x + lane();
    const u32 position = last_rank(a.tokens[token].position), skipped = first_seen(position) / PAGE_TOKENS;
    const u32 parts = position / PAGE_TOKENS + 1 - skipped, warps = min(blockDim.x / 32, (parts + 31) / 32);
    if (warp() >= warps) return;
    float top = minus_infinity();
    float2 sum = {};
    NO_UNROLL
    for (u32 round = 0; round < parts; round += 32 * warps) {
        const u32 first = round + 32 * warp();
        const float* partials = partial_of(a, token, index / HEAD_SIZE, skipped + first);
        await_previous_kernel();
        float2 own = {minus_infinity(), 0.0f};
        if (first + lane() < parts) own = *(const float2*)(partials + lane() * PARTIAL_FLOATS + HEAD_SIZE);
        float values[32] = {};
        UNROLL
        for (u32 i = 0; i < 32; i++) {
            if (first + i < parts) values[i] = partials[i * PARTIAL_FLOATS + index % HEAD_SIZE];
        }

        float through = own.x;
        UNROLL
        for (u32 step = 1; step < 32; step *= 2) through = fmaxf(through, __shfl_up_sync(ALL_LANES, through, step));
        if (lane() == 31) warp_tops[warp()] = through;
        const float before = __shfl_up_sync(ALL_LANES, through, 1);
        __syncthreads();
        Softmax softmax;
        for (u32 other = 0; other < warps; other++) {
            if (other == warp()) softmax.top = lane() ? fmaxf(top, before) : top;
            top = fmaxf(top, warp_tops[other]);
        }
        softmax.merge_if_seen(own.x, own.y);
        steps[warp()][lane()] = {softmax.old_weight, own.y * softmax.new_weight};
        UNROLL
        for (u32 i = 0; i < 32; i++) values[i] *= __shfl_sync(ALL_LANES, softmax.new_weight, i);
        __syncwarp();

        for (u32 active = 0; active < warps; active++) {
            if (active == warp()) {
                if (first) sum = sums[lane()];
                UNROLL
                for (u32 i = 0; i < 32; i++) {
                    const float2 step = steps[warp()][i];
                    sum = {fmaf(sum.x, step.x, values[i]), fmaf(sum.y, step.x, step.y)};
                }
                sums[lane()] = sum;
            }
            __syncthreads();
        }
    }
    float value[1] = {sum.x};
    if (warp() == warps - 1) emit_attended(a, token, index, value, top, sum.y);
}

// Finishes a large window whose attention has left one part. Grid: (a thread for each four values of a token; tokens).
KERNEL __launch_bounds__(128) merge_whole(const AttentionArgs a) {
    const u32 token = blockIdx.y, index = 4 * (blockDim.x * blockIdx.x + threadIdx.x);
    await_previous_kernel();
    if (index >= HEADS * HEAD_SIZE) return;
    const float* partial = partial_of(a, token, index / HEAD_SIZE, 0);
    const float4 sum = *(const float4*)(partial + index % HEAD_SIZE);
    float values[4] = {sum.x, sum.y, sum.z, sum.w};
    emit_attended(a, token, index, values, partial[HEAD_SIZE], partial[HEAD_SIZE + 1]);
}
