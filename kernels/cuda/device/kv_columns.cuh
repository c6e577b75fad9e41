// Reads a page's K or V as the right side of a product.

// Rows of this many cells, padded so that a warp's loads spread over the banks.
template <int DEPTH>
using SharedRow = Cell[DEPTH + 64 / sizeof(Cell)];

// Two stored bytes, chosen by `selector`, as f16 and times their scales.
INLINE u32 widen(u32 bytes, u32 selector, u32 scales) {
    // Under the exponent of 1024 a byte is exact, and 1152 takes away both offsets.
    u32 cells = __byte_perm(bytes, 0x64646464u, selector);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(cells) : "r"(0x64806480u));
    asm("mul.f16x2 %0, %0, %1;" : "+r"(cells) : "r"(scales));
    return cells;
}

constexpr int WORD_CELLS = 32 / KV_BITS;

// Cell n of two positions, whose stored cells are packed in words, as two f16. As int8, they have these scales.
INLINE u32 pair_cells(const u32* low, const u32* high, int n, u32 scales) {
    const u32 selector = KV_INT8 ? 0x40 + n % 4 * 0x11 : 0x5410 + n % 2 * 0x2222;
    const u32 both = __byte_perm(low[n / WORD_CELLS], high[n / WORD_CELLS], selector);
    return KV_INT8 ? widen(both, 0x4140, scales) : both;
}

// Eight stored cells, as f16. As int8, each two have their scales in a word.
#if KV_INT8
typedef uint2 Eight;
INLINE uint4 cells_of(Eight bytes, uint4 scales) {
    return {widen(bytes.x, 0x4140, scales.x), widen(bytes.x, 0x4342, scales.y), widen(bytes.y, 0x4140, scales.z),
            widen(bytes.y, 0x4342, scales.w)};
}
#else
typedef uint4 Eight;
INLINE uint4 cells_of(Eight cells, uint4) { return cells; }
#endif

INLINE uint4 four_of(u32 word) { return {word, word, word, word}; }

// A product takes the words of two rows in turn, and a load leaves one row's side by side. Behind an operation that it
// cannot see through, the compiler moves them once, and not again for each product. `threadIdx.y` is 0.
INLINE uint2 settled(uint2 words) { return {words.x ^ threadIdx.y, words.y ^ threadIdx.y}; }
INLINE uint4 settled(uint4 words) {
    const uint2 low = settled(uint2{words.x, words.y}), high = settled(uint2{words.z, words.w});
    return {low.x, low.y, high.x, high.y};
}

// 32 f16 products for each cell, of which a lane has eight neighbours.
INLINE void mma_32_f16(float (&c)[4], uint4 row, uint4 below, uint4 column) {
    mma_16_f16(c, {row.x, row.y}, {below.x, below.y}, {column.x, column.y});
    mma_16_f16(c, {row.z, row.w}, {below.z, below.w}, {column.z, column.w});
}

// A row's product with these is its sum.
constexpr u32 F16_ONES = 0x3c003c00;

// Adds up each row of a split's softmax weights, into all of the row's cells of c.
template <int M>
INLINE void sum_weights(float (&c)[M][4], const SharedRow<PAGE_TOKENS>* rows) {
    UNROLL
    for (int m = 0; m < M; m++) {
        const Cell *row = rows[16 * m + lane() / 4], *below = rows[16 * m + 8 + lane() / 4];
#if KV_F32
        for (u32 k = lane() % 4; k < PAGE_TOKENS; k += 4) c[m][0] += row[k], c[m][2] += below[k];
        c[m][0] = c[m][1] = team_sum<4>(c[m][0]), c[m][2] = c[m][3] = team_sum<4>(c[m][2]);
#else
        UNROLL
        for (u32 chunk = 0; chunk < PAGE_TOKENS / 32; chunk++) {
            const u32 k = 32 * chunk + lane() % 4 * 8;
            mma_32_f16(c[m], settled(*(const uint4*)(row + k)), settled(*(const uint4*)(below + k)), four_of(F16_ONES));
        }
#endif
    }
}

// A warp's quarter of a page's K or V, as the right side of a product: 8 * N rows, each DEPTH long.
// Cells from `valid` on read as zero. If it RELOADS, it reads past L1, which may be stale.
template <bool IS_VALUES, bool RELOADS>
struct Columns {
    static constexpr int DEPTH = IS_VALUES ? PAGE_TOKENS : KEY_SIZE, N = PAGE_CELLS / DEPTH / 32;
    int valid;
    const Stored* start;

    static INLINE const Stored* quarter(const Page& page) {
        return (IS_VALUES ? page.values() : page.keys()) + warp() * (PAGE_CELLS / 4);
    }

#if KV_F32
    INLINE Columns(const Page& page, int valid) : valid(valid), start(quarter(page)) {}

    INLINE void load(const Page&, int, int) {}

    template <int M>
    INLINE void multiply(float (&c)[M][N][4], const SharedRow<DEPTH>* rows) const {
        const int g = lane() / 4, t = lane() % 4;
        // Unrolled in full, this loop takes minutes to compile.
        UNROLL_BY(4)
        for (int k = 0; k < min(valid, DEPTH); k++) {
            UNROLL
            for (int i = 0; i < 4 * M * N; i++) {
                float& cell = c[i / 4 / N][i / 4 % N][i % 4];
                cell = fmaf(rows[i / 4 / N * 16 + i / 2 % 2 * 8 + g][k],
                            start[(i / 4 % N * 8 + 2 * t + i % 2) * DEPTH + k], cell);
            }
        }
    }
#else
    uint4 chunk_scales[DEPTH / 32];
    u32 row_scales[N];
    // Registers cannot hold a quarter of a larger head, so its cells are read as they are multiplied.
    static constexpr bool HELD = KEY_SIZE <= 256;
    // From 32 * chunk + 8t on, of row 8n + g.
    Eight stored[DEPTH / 32][N];

    template <class T>
    static INLINE T read(const T* from) {
        return RELOADS ? __ldcg(from) : *from;
    }

    INLINE Eight fetch(int chunk, int n) const {
        return read((const Eight*)(start + (8 * n + int(lane() / 4)) * DEPTH + 32 * chunk + 8 * int(lane() % 4)));
    }

    INLINE Columns(const Page& page, int valid) : valid(valid), start(quarter(page)) { load(page, 0, PAGE_TOKENS); }

    // The positions from `first` to before `end`, and some beside them.
    INLINE void load(const Page& page, int first, int end) {
        const int g = lane() / 4, t = lane() % 4;
        UNROLL
        for (int i = 0; i < DEPTH / 32 * N; i++) {
            const int row = i % N * 8 + g, column = i / N * 32 + 8 * t,
                      position = IS_VALUES ? column : 32 * warp() + row;
            const bool is_wanted =
                first <= 0 && end >= PAGE_TOKENS || position + (IS_VALUES ? 8 : 1) > first && position < end;
            if (HELD && is_wanted) stored[i / N][i % N] = fetch(i / N, i % N);
        }
#if KV_INT8
        if constexpr (IS_VALUES) {
            UNROLL
            for (int chunk = 0; chunk < DEPTH / 32; chunk++)
                chunk_scales[chunk] = read((const uint4*)page.value_scales() + 4 * chunk + t);
        } else {
            UNROLL
            for (int n = 0; n < N; n++) row_scales[n] = 0x10001u * read(page.key_scales() + 32 * warp() + 8 * n + g);
        }
#endif
    }

    INLINE uint4 cells(int chunk, int n) const {
        const uint4 v = cells_of(HELD ? stored[chunk][n] : fetch(chunk, n),
                                 IS_VALUES ? chunk_scales[chunk] : four_of(row_scales[n]));
        const int left = valid - 32 * chunk - int(lane() % 4 * 8);
        const auto kept = [&](int cell) { return cell + 1 < left ? ~0u : cell < left ? 0xffffu : 0u; };
        return valid >= DEPTH ? v : uint4{v.x & kept(0), v.y & kept(2), v.z & kept(4), v.w & kept(6)};
    }

    // c[m][n] += rows 16m.. times columns 8n.., in the layout of mma.cuh.
    template <int M>
    INLINE void multiply(float (&c)[M][N][4], const SharedRow<DEPTH>* rows) const {
        UNROLL
        for (int chunk = 0; chunk < DEPTH / 32; chunk++) {
            const int g = lane() / 4, k = 32 * chunk + lane() % 4 * 8;
            uint4 columns[N];
            UNROLL
            for (int n = 0; n < N; n++) columns[n] = cells(chunk, n);
            UNROLL
            for (int m = 0; m < M; m++) {
                const uint4 row = settled(*(const uint4*)&rows[16 * m + g][k]),
                            below = settled(*(const uint4*)&rows[16 * m + 8 + g][k]);
                UNROLL
                for (int n = 0; n < N; n++) mma_32_f16(c[m][n], row, below, columns[n]);
            }
        }
    }
#endif
};

// One of the SLICES of a warp's quarter of latent attention's values, which are the first HEAD_SIZE cells of the keys.
// A lane reads N neighbouring dimensions of a position at once, so column g of product n is the slice's dimension N * g
// + n. Positions from `valid` on read as zero.
struct LatentColumns {
    static constexpr int N = HEAD_SIZE % 256 ? HEAD_SIZE / 32 : 8, SLICES = HEAD_SIZE / 32 / N;
    Page page;
    int valid, slice;

    // The first of a column's dimensions.
    static INLINE u32 dimension(int slice, int column) { return ((SLICES * warp() + slice) * 8 + column) * N; }

    INLINE const Stored* cells(int position, int column) const {
        return page.keys() + position * KEY_SIZE + dimension(slice, column);
    }

#if KV_F32
    template <int M>
    INLINE void multiply(float (&c)[M][N][4], const SharedRow<PAGE_TOKENS>* rows) const {
        const int g = lane() / 4, t = lane() % 4;
        NO_UNROLL
        for (int k = 0; k < min(valid, int(PAGE_TOKENS)); k++) {
            UNROLL
            for (int i = 0; i < 4 * M * N; i++) {
                float& cell = c[i / 4 / N][i / 4 % N][i % 4];
                cell = fmaf(rows[i / 4 / N * 16 + i / 2 % 2 * 8 + g][k], cells(k, 2 * t + i % 2)[i / 4 % N], cell);
            }
        }
    }
#else
    // The lane's N cells of one position, packed in words, and their f16 scale if they are int8.
    struct Run {
        static constexpr int BYTES = N * sizeof(Stored);
        u32 words[(BYTES + 3) / 4], scale;
    };

    INLINE Run run(int position) const {
        Run run = {};
        if (position >= valid) return run;
        const Stored* from = cells(position, lane() / 4);
        constexpr bool IS_VECTOR = Run::BYTES == 8 || Run::BYTES == 16;
        if (IS_VECTOR) {
            const auto vector = *(const Words<IS_VECTOR ? Run::BYTES : 4>*)from;
            UNROLL
            for (int i = 0; i < sizeof(vector) / 4; i++) run.words[i] = vector.words[i];
        } else {
            UNROLL
            for (int n = 0; n < N; n++) run.words[n / WORD_CELLS] |= u32(from[n]) << n % WORD_CELLS * KV_BITS;
        }
        if (KV_INT8) run.scale = page.key_scales()[position];
        return run;
    }

    static INLINE u32 pair(const Run& low, const Run& high, int n) {
        return pair_cells(low.words, high.words, n, low.scale | high.scale << 16);
    }

    template <int M>
    INLINE void multiply(float (&c)[M][N][4], const SharedRow<PAGE_TOKENS>* rows) const {
        const int g = lane() / 4;
        UNROLL_BY(4)
        for (int first = 0; first < PAGE_TOKENS; first += 16) {
            const int k = first + lane() % 4 * 4;
            const Run runs[4] = {run(k), run(k + 1), run(k + 2), run(k + 3)};
            UNROLL
            for (int m = 0; m < M; m++) {
                const uint2 row = settled(*(const uint2*)&rows[16 * m + g][k]),
                            below = settled(*(const uint2*)&rows[16 * m + 8 + g][k]);
                UNROLL
                for (int n = 0; n < N; n++)
                    mma_16_f16(c[m][n], row, below, {pair(runs[0], runs[1], n), pair(runs[2], runs[3], n)});
            }
        }
    }
#endif
};
