// Causal attention over the pages of the KV cache, which are its pieces.

INLINE float power_of_two(float exponent) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

constexpr u32 GROUP = HEADS / KV_HEADS;

// The softmax of the pieces so far, with scores in units of log 2. Merging one piece into the empty
// state copies it exactly, which is why pieces may be merged at once or later.
struct Softmax {
    float top = minus_infinity(), total = 0.0f;
    float old_weight, new_weight;

    INLINE void merge(float piece_top, float piece_total) {
        const float merged = fmaxf(top, piece_top);
        old_weight = power_of_two(top - merged), new_weight = power_of_two(piece_top - merged);
        top = merged, total = blend(total, piece_total);
    }
    INLINE float blend(float old_value, float new_value) const { return fmaf(old_value, old_weight, new_value * new_weight); }
};

// A query's partial result: its values, then top and total.
INLINE float* partial_of(const AttentionArgs& a, u32 token, u32 head, u32 part) {
    return a.partials + ((size_t(token) * HEADS + head) * a.parts + part) * PARTIAL_FLOATS;
}

// A block of four warps takes up to 16 * M queries of one KV head. For scores a warp takes a quarter of
// a piece's keys, and for values a quarter of the dimensions.
template <int M>
struct Attender {
    static constexpr int N = HEAD_SIZE / 32;
    struct Shared {
        alignas(16) SharedRow<HEAD_SIZE> queries[16 * M];
        alignas(16) SharedRow<PAGE_TOKENS> weights[16 * M];
        float4 tops[16 * M], totals[16 * M];
    };

    const AttentionArgs& a;
    const QueryTile tile;
    const u32 kv_head;
    Shared& shared;
    Softmax softmax[2 * M];
    float values[M][N][4] = {};

    // The lane's rows are 8i + g, for i below 2M. Rows past the tile's end repeat its last.
    INLINE u32 row(int i) const { return 8 * i + lane() / 4; }
    INLINE u32 query(u32 row) const { return tile.first_query + min(row, tile.queries - 1); }
    INLINE u32 position(u32 row) const { return tile.position + query(row) / GROUP; }
    INLINE u32 token(u32 row) const { return tile.token + query(row) / GROUP; }
    INLINE u32 head(u32 row) const { return kv_head * GROUP + query(row) % GROUP; }

    INLINE void load_queries() {
        constexpr u32 CHUNKS = HEAD_SIZE * sizeof(Cell) / 16;
        for (u32 i = threadIdx.x; i < 16 * M * CHUNKS; i += 128) {
            const Cell* from = (const Cell*)a.queries + (size_t(token(i / CHUNKS)) * HEADS + head(i / CHUNKS)) * HEAD_SIZE;
            ((uint4*)shared.queries[i / CHUNKS])[i % CHUNKS] = ((const uint4*)from)[i % CHUNKS];
        }
        __syncthreads();
    }

    // Leaves the piece's softmax weights, tops and totals in shared memory.
    template <class Keys>
    INLINE void weigh(const Keys& keys, u32 start) {
        float scores[M][4][4] = {};
        keys.multiply(scores, shared.queries);
        const auto key = [](int cell) { return 32 * warp() + cell / 2 * 8 + lane() % 4 * 2 + cell % 2; };
        const auto score = [&](int i, int cell) -> float& { return scores[i / 2][cell / 2][i % 2 * 2 + cell % 2]; };
        UNROLL for (int i = 0; i < 2 * M; i++) {
            float top = minus_infinity();
            // The blocks of a warp's keys are in one word of the mask.
            const u32 word = (start + 32 * warp()) / BLOCK_TOKENS / 32;
            const bool has_mask = INDEX_BLOCKS && a.masks && start + 32 * warp() <= position(row(i));
            const u32 mask = has_mask ? a.masks[size_t(token(row(i))) * a.mask_words + word] : ~0u;
            UNROLL for (int cell = 0; cell < 8; cell++) {
                const bool is_seen = start + key(cell) <= position(row(i)) && mask >> (start + key(cell)) / BLOCK_TOKENS % 32 & 1;
                score(i, cell) = is_seen ? score(i, cell) * a.scale : minus_infinity();
                top = fmaxf(top, score(i, cell));
            }
            UNROLL for (int step = 1; step < 4; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
            if (lane() % 4 == 0) ((float*)&shared.tops[row(i)])[warp()] = top;
        }
        __syncthreads();
        UNROLL for (int i = 0; i < 2 * M; i++) {
            const float top = top_of(i);
            float total = 0.0f;
            UNROLL for (int cell = 0; cell < 8; cell++) {
                const Cell weight = to_cell(power_of_two(score(i, cell) - top));
                shared.weights[row(i)][key(cell)] = weight;
                total += from_cell(weight);
            }
            UNROLL for (int step = 1; step < 4; step *= 2) total += __shfl_xor_sync(ALL_LANES, total, step);
            if (lane() % 4 == 0) ((float*)&shared.totals[row(i)])[warp()] = total;
        }
        __syncthreads();
    }

    INLINE float top_of(int i) const {
        const float4 tops = shared.tops[row(i)];
        return fmaxf(fmaxf(tops.x, tops.y), fmaxf(tops.z, tops.w));
    }

    INLINE Page page(u32 piece) const { return page_of(a, a.pages[tile.pages + piece], kv_head); }

    // The queries are loaded for the block's first piece, while its keys are on their way. If it STARTS_EARLY, before
    // the previous kernel has ended, then the few positions that this window stores are loaded again.
    template <bool STARTS_EARLY>
    INLINE void add_piece(u32 piece, const Page& page, bool is_first) {
        const u32 start = piece * PAGE_TOKENS;
        const int first_new = tile.position - start, end = position(tile.queries) + 1 - start;
        Columns<false, STARTS_EARLY> keys(page, HEAD_SIZE);
        float sums[M][N][4] = {};
        const auto weigh_piece = [&](auto&... early) {
            if (STARTS_EARLY && is_first) await_previous_kernel(), (early.load(page, first_new, end), ...);
            if (is_first) load_queries();
            weigh(keys, start);
        };
        // The values are asked for early too, where the registers hold them.
        if constexpr (M == 1 && HEAD_SIZE * KV_BITS <= 2048) {
            Columns<true, STARTS_EARLY> values(page, end);
            weigh_piece(keys, values);
            values.multiply(sums, shared.weights);
        } else {
            weigh_piece(keys);
            Columns<true, false>(page, end).multiply(sums, shared.weights);
        }
        UNROLL for (int i = 0; i < 2 * M; i++) {
            // A query that sees none of the piece has only NaN weights, which stay in its own row.
            if (top_of(i) == minus_infinity()) continue;
            const float4 totals = shared.totals[row(i)];
            softmax[i].merge(top_of(i), (totals.x + totals.y) + (totals.z + totals.w));
            UNROLL for (int cell = 0; cell < 2 * N; cell++) {
                float& value = values[i / 2][cell / 2][i % 2 * 2 + cell % 2];
                value = softmax[i].blend(value, sums[i / 2][cell / 2][i % 2 * 2 + cell % 2]);
            }
        }
        __syncthreads();
    }

    // Writes the state as one part, and empties it.
    INLINE void flush(u32 part) {
        UNROLL for (int i = 0; i < 2 * M; i++) {
            float* to = partial_of(a, token(row(i)), head(row(i)), part);
            const bool real = row(i) < tile.queries;
            UNROLL for (int n = 0; n < N; n++) {
                float* pair = &values[i / 2][n][i % 2 * 2];
                if (real) *(float2*)(to + warp() * (HEAD_SIZE / 4) + 8 * n + lane() % 4 * 2) = {pair[0], pair[1]};
                pair[0] = pair[1] = 0.0f;
            }
            if (real && warp() == 0 && lane() % 4 == 0) *(float2*)(to + HEAD_SIZE) = {softmax[i].top, softmax[i].total};
            softmax[i] = {};
        }
    }
};

// For small windows: each piece is a part. Grid: (any number, which share out the pieces; KV heads;
// at least the frame's tiles).
KERNEL __launch_bounds__(128, 2) attend_pieces(const AttentionArgs a) {
    __shared__ Attender<1>::Shared shared;
    admit_next_kernel();
    Attender<1> attender = {a, a.tiles[blockIdx.z], blockIdx.y, shared};
    const u32 pieces = blockIdx.z < a.frame->tiles ? attender.position(attender.tile.queries) / PAGE_TOKENS + 1 : 0;
    constexpr u32 WARP_BYTES = PAGE_BYTES / KV_HEADS / 4;
    Page next = blockIdx.x < pieces ? attender.page(blockIdx.x) : Page{};
    if (next.start) prefetch(next.start + warp() * WARP_BYTES, WARP_BYTES);
    _Pragma("unroll 1") for (u32 piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
        const Page page = next;
        if (piece + gridDim.x < pieces) {
            next = attender.page(piece + gridDim.x);
            prefetch(next.start + warp() * WARP_BYTES, WARP_BYTES);
        }
        attender.add_piece<true>(piece, page, piece == blockIdx.x);
        attender.flush(piece);
    }
    await_previous_kernel();
}

// For large windows: all pieces make one part. Grid: (KV heads; tiles, the longest first).
KERNEL __launch_bounds__(128) attend_whole(const AttentionArgs a) {
    using Whole = Attender<WHOLE_QUERIES / 16>;
    __shared__ Whole::Shared shared;
    await_previous_kernel();
    Whole attender = {a, a.tiles[gridDim.y - 1 - blockIdx.y], blockIdx.x, shared};
    const u32 last = attender.position(attender.tile.queries) / PAGE_TOKENS;
    _Pragma("unroll 1") for (u32 piece = 0; piece <= last; piece++) attender.add_piece<false>(piece, attender.page(piece), piece == 0);
    attender.flush(0);
}

// Merges each query's parts, loading AHEAD at a time. Grid: (a thread for each four values of a token; tokens).
template <u32 AHEAD>
INLINE void merge(const AttentionArgs& a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, index = 4 * (blockDim.x * blockIdx.x + threadIdx.x);
    const u32 parts = min(a.parts, a.tokens[token].position / PAGE_TOKENS + 1);
    await_previous_kernel();
    if (index >= HEADS * HEAD_SIZE) return;
    Softmax softmax;
    float4 sum = {};
    for (u32 first = 0; first < parts; first += AHEAD) {
        float4 values[AHEAD] = {};
        float2 weights[AHEAD] = {};
        const float* partials = partial_of(a, token, index / HEAD_SIZE, first);
        UNROLL for (u32 i = 0; i < AHEAD; i++) {
            const float* partial = partials + i * PARTIAL_FLOATS;
            if (first + i < parts) values[i] = *(const float4*)(partial + index % HEAD_SIZE), weights[i] = *(const float2*)(partial + HEAD_SIZE);
        }
        // Keeps the compiler from moving each load down to its use, where they would wait one by one.
        __syncwarp(__activemask());
        UNROLL for (u32 i = 0; i < AHEAD; i++) {
            // Without a branch, the parts' exponentials overlap.
            Softmax next = softmax;
            next.merge(weights[i].x, weights[i].y);
            const float4 v = values[i], merged = {next.blend(sum.x, v.x), next.blend(sum.y, v.y), next.blend(sum.z, v.z), next.blend(sum.w, v.w)};
            const bool counts = first + i < parts && !(INDEX_BLOCKS && weights[i].x == minus_infinity());
            softmax = counts ? next : softmax, sum = counts ? merged : sum;
        }
    }
    sum = sum * (1.0f / softmax.total);
    const float* gate = a.projected + size_t(token) * a.stride + index / HEAD_SIZE * QUERY_STRIDE + HEAD_SIZE + index % HEAD_SIZE;
    emit(a.output, size_t(token) * HEADS * HEAD_SIZE + index, GATED ? sum * sigmoid(*(const float4*)gate) : sum);
}

// One multiprocessor reads only about 50 bytes a nanosecond, so its blocks are small.
KERNEL __launch_bounds__(32, 1) merge_pieces(const AttentionArgs a) { merge<24>(a); }
KERNEL __launch_bounds__(128) merge_whole(const AttentionArgs a) { merge<1>(a); }
