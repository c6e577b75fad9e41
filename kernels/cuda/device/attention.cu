// Causal attention over paged K and V. A page holds, for each KV head, K as [position][dimension] and
// then V as [dimension][position], so that both products read 16 bytes at a time.

#if KV_F32
typedef float Cell;
INLINE Cell to_cell(float value) { return value; }
INLINE float from_cell(Cell cell) { return cell; }
#else
typedef u16 Cell;
// Saturates, so that one large value cannot turn a masked product into NaN; a NaN stays one.
INLINE Cell to_cell(float value) { return to_f16(fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value); }
INLINE float from_cell(Cell cell) { return from_f16(cell); }
#endif

INLINE float power_of_two(float exponent) {
    float value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

constexpr u32 GROUP = HEADS / KV_HEADS;
constexpr u32 PAGE_CELLS = PAGE_TOKENS * HEAD_SIZE;

INLINE Cell* keys_of(const AttentionArgs& a, u32 page, u32 kv_head) {
    return (Cell*)a.cache + (size_t(page) * KV_HEADS + kv_head) * 2 * PAGE_CELLS;
}

// Norms and rotates Q and K, and stores Q, K and V. Grid: (heads of all three, four a block; tokens).
KERNEL __launch_bounds__(128) store_heads(const AttentionArgs a) {
    constexpr u32 ALL_HEADS = HEADS + 2 * KV_HEADS, EACH = HEAD_SIZE / 32;
    admit_next_kernel();
    const u32 head = min(4 * blockIdx.x + warp(), ALL_HEADS - 1), token = blockIdx.y;
    const bool is_q = head < HEADS, is_v = head >= HEADS + KV_HEADS;
    const Token at = a.tokens[token];
    const float* norm = is_v ? nullptr : is_q ? a.q_norm : a.k_norm;
    u32 partners[EACH];
    float own_factor[EACH], partner_factor[EACH];
    UNROLL for (u32 n = 0; n < EACH; n++) {
        const u32 i = 32 * n + lane(), pairs = a.rotary / 2;
        float sine = 0.0f, cosine = 1.0f;
        partners[n] = i;
        if (!is_v && i < a.rotary) {
            sincosf(float(at.position) * a.frequencies[a.pairs_adjacent ? i / 2 : i % pairs], &sine, &cosine);
            partners[n] = a.pairs_adjacent ? i ^ 1 : (i + pairs) % a.rotary;
        }
        own_factor[n] = cosine * (norm ? norm[i] : 1.0f);
        partner_factor[n] = (partners[n] > i ? -sine : sine) * (norm ? norm[partners[n]] : 1.0f);
    }
    await_previous_kernel();
    if (4 * blockIdx.x + warp() >= ALL_HEADS) return;

    const float* x = a.projected + (size_t(token) * ALL_HEADS + head) * HEAD_SIZE;
    float values[EACH], squares = 0.0f;
    UNROLL for (u32 n = 0; n < EACH; n++) {
        const float own = x[32 * n + lane()];
        squares = fmaf(own, own, squares);
        values[n] = fmaf(own, own_factor[n], x[partners[n]] * partner_factor[n]);
    }
    const float gain = norm ? 1.0f / sqrtf(warp_sum(squares) / HEAD_SIZE + a.epsilon) : 1.0f;
    const u32 slot = at.position % PAGE_TOKENS;
    Cell* to = is_q ? (Cell*)a.queries + (size_t(token) * HEADS + head) * HEAD_SIZE
                    : keys_of(a, at.page, (head - HEADS) % KV_HEADS) + (is_v ? PAGE_CELLS + slot : slot * HEAD_SIZE);
    UNROLL for (u32 n = 0; n < EACH; n++) to[(32 * n + lane()) * (is_v ? PAGE_TOKENS : 1)] = to_cell(values[n] * gain);
}

// Rows of this many cells, padded so that a warp's loads spread over the banks.
template <int DEPTH>
using SharedRow = Cell[DEPTH + 32];

// 8 * N rows of K or V, each DEPTH long, as the right side of a product. Cells from `valid` on read as zero.
template <int DEPTH, int N>
struct Columns {
#if KV_F32
    const Cell* cells;
    int valid;

    INLINE Columns(const Cell* cells, int valid) : cells(cells), valid(valid) {}

    template <int M>
    INLINE void multiply(float (&c)[M][N][4], const SharedRow<DEPTH>* rows) const {
        const int g = lane() / 4, t = lane() % 4;
        for (int k = 0; k < min(valid, DEPTH); k++) {
            UNROLL for (int i = 0; i < 4 * M * N; i++) {
                float& cell = c[i / 4 / N][i / 4 % N][i % 4];
                cell = fmaf(rows[i / 4 / N * 16 + i / 2 % 2 * 8 + g][k], cells[(i / 4 % N * 8 + 2 * t + i % 2) * DEPTH + k], cell);
            }
        }
    }
#else
    uint4 cells[DEPTH / 32][N];
    int valid;

    INLINE Columns(const Cell* from, int valid) : valid(valid) {
        UNROLL for (int i = 0; i < DEPTH / 32 * N; i++) {
            cells[i / N][i % N] = *(const uint4*)(from + (i % N * 8 + lane() / 4) * DEPTH + i / N * 32 + lane() % 4 * 8);
        }
    }

    // c[m][n] += rows 16m.. times columns 8n.., in the layout of mma.cuh.
    template <int M>
    INLINE void multiply(float (&c)[M][N][4], const SharedRow<DEPTH>* rows) {
        UNROLL for (int chunk = 0; chunk < DEPTH / 32; chunk++) {
            const int g = lane() / 4, k = 32 * chunk + lane() % 4 * 8;
            const auto kept = [&](int cell) { return k + cell + 1 < valid ? ~0u : k + cell < valid ? 0xffffu : 0u; };
            if (valid < DEPTH) {
                UNROLL for (uint4& v : cells[chunk]) v = {v.x & kept(0), v.y & kept(2), v.z & kept(4), v.w & kept(6)};
            }
            UNROLL for (int m = 0; m < M; m++) {
                const uint4 row = *(const uint4*)&rows[16 * m + g][k], below = *(const uint4*)&rows[16 * m + 8 + g][k];
                UNROLL for (int n = 0; n < N; n++) {
                    const uint4 column = cells[chunk][n];
                    mma_16_f16(c[m][n], {row.x, row.y}, {below.x, below.y}, {column.x, column.y});
                    mma_16_f16(c[m][n], {row.z, row.w}, {below.z, below.w}, {column.z, column.w});
                }
            }
        }
    }
#endif
};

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
    INLINE void weigh(Columns<HEAD_SIZE, 4>& keys, u32 start) {
        float scores[M][4][4] = {};
        keys.multiply(scores, shared.queries);
        const auto key = [](int cell) { return 32 * warp() + cell / 2 * 8 + lane() % 4 * 2 + cell % 2; };
        const auto score = [&](int i, int cell) -> float& { return scores[i / 2][cell / 2][i % 2 * 2 + cell % 2]; };
        UNROLL for (int i = 0; i < 2 * M; i++) {
            float top = minus_infinity();
            UNROLL for (int cell = 0; cell < 8; cell++) {
                score(i, cell) = start + key(cell) <= position(row(i)) ? score(i, cell) * a.scale : minus_infinity();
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

    INLINE const Cell* page(u32 piece) const { return keys_of(a, a.pages[tile.pages + piece], kv_head); }

    // The queries are loaded for the block's first piece, while its keys are on their way.
    INLINE void add_piece(u32 piece, const Cell* page, bool is_first) {
        const u32 start = piece * PAGE_TOKENS;
        const Cell* quarter = page + warp() * (PAGE_CELLS / 4);
        const auto load_values = [&] { return Columns<PAGE_TOKENS, N>(quarter + PAGE_CELLS, position(tile.queries) + 1 - start); };
        Columns<HEAD_SIZE, 4> keys(quarter, HEAD_SIZE);
        float sums[M][N][4] = {};
        const auto weigh_piece = [&] {
            if (is_first) load_queries();
            weigh(keys, start);
        };
        // The values are asked for early too, where the registers hold them.
        if constexpr (M == 1 && HEAD_SIZE <= 128) {
            auto early = load_values();
            weigh_piece();
            early.multiply(sums, shared.weights);
        } else {
            weigh_piece();
            load_values().multiply(sums, shared.weights);
        }
        UNROLL for (int i = 0; i < 2 * M; i++) {
            // A query before the piece has only NaN weights, which stay in its own row.
            if (position(row(i)) < start) continue;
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
    const Cell* page = blockIdx.x < pieces ? attender.page(blockIdx.x) : nullptr;
    if (page) prefetch(page + warp() * (PAGE_CELLS / 2), PAGE_CELLS / 2 * sizeof(Cell));
    await_previous_kernel();
    _Pragma("unroll 1") for (u32 piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
        attender.add_piece(piece, piece == blockIdx.x ? page : attender.page(piece), piece == blockIdx.x);
        attender.flush(piece);
    }
}

// For large windows: all pieces make one part. Grid: (KV heads; tiles, the longest first).
KERNEL __launch_bounds__(128) attend_whole(const AttentionArgs a) {
    using Whole = Attender<WHOLE_QUERIES / 16>;
    __shared__ Whole::Shared shared;
    await_previous_kernel();
    Whole attender = {a, a.tiles[gridDim.y - 1 - blockIdx.y], blockIdx.x, shared};
    const u32 last = attender.position(attender.tile.queries) / PAGE_TOKENS;
    _Pragma("unroll 1") for (u32 piece = 0; piece <= last; piece++) attender.add_piece(piece, attender.page(piece), piece == 0);
    attender.flush(0);
}

// Merges each query's parts, loading AHEAD at a time. Grid: (a thread for each four values of a token; tokens).
template <u32 AHEAD>
INLINE void merge(const AttentionArgs& a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, index = 4 * (128 * blockIdx.x + threadIdx.x);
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
            if (first + i >= parts) break;
            softmax.merge(weights[i].x, weights[i].y);
            const float4 v = values[i];
            sum = {softmax.blend(sum.x, v.x), softmax.blend(sum.y, v.y), softmax.blend(sum.z, v.z), softmax.blend(sum.w, v.w)};
        }
    }
    const float total = softmax.total;
    emit(a.output, size_t(token) * HEADS * HEAD_SIZE + index, {sum.x / total, sum.y / total, sum.z / total, sum.w / total});
}

KERNEL __launch_bounds__(128, 2) merge_pieces(const AttentionArgs a) { merge<24>(a); }
KERNEL __launch_bounds__(128) merge_whole(const AttentionArgs a) { merge<1>(a); }
