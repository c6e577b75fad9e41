// One warp multiplies one segment of one tile: the arithmetic of docs/numerics.md. Lane (g, t) serves
// rows 2g and 2g + 1. COLS and TYPES are compiled in.

constexpr int SEGMENT_GROUPS = 8;
constexpr u32 SEGMENTS = (COLS + 255) / 256;

INLINE int groups_in(u32 segment) { return COLS % 256 && segment == SEGMENTS - 1 ? COLS % 256 / 32 : SEGMENT_GROUPS; }

// A token's block that a short segment lacks is read as its last, and then dropped.
INLINE int clamped(int group, int groups) { return COLS % 256 ? min(group, groups - 1) : group; }

// 16 rows of a matrix; none if `weights` is null.
struct Tile {
    const u8* weights;
    u32 type;
    // The size of a tile, and how many the matrix has from this one on.
    u32 bytes, left;
};

// Calls `use` with the decoder of a type.
template <class Use>
INLINE void with_type(u32 type, Use use) {
#define TYPE(ID, W) \
    if (TYPE_COUNT == 1 || type == ID) return use(W{});
    TYPES
#undef TYPE
}

template <class W>
INLINE const u8* segment_of(const u8* tile, u32 segment) {
    return tile + segment * (256 / W::VALUES * 16 * W::BYTES);
}

// A group that a short segment lacks is read from further back, and then dropped.
template <class W>
INLINE Group decode(const u8* tile, u32 segment, u32 group, int odd_row) {
    constexpr u32 GROUPS = W::VALUES / 32, LAST_GROUPS = (COLS - 1) % 256 / 32 + 1;
    const u8* start = segment_of<W>(tile, segment);
    if (SEGMENTS == 1) group = min(group, LAST_GROUPS - 1);
    if (COLS % 256 && group >= LAST_GROUPS && segment == SEGMENTS - 1)
        start -= (SEGMENT_GROUPS - LAST_GROUPS) / GROUPS * (16 * W::BYTES);
    return W::decode({start + group / GROUPS * (16 * W::BYTES), odd_row}, group % GROUPS, lane() % 4);
}

// Every kernel begins with this.
INLINE void stage_grid() {
    with_type(0, [](auto type) {
        if constexpr (decltype(type)::GRID_WORDS > 0) decltype(type)::stage_grid();
    });
}

// Multiplies a segment's sums for the lane's two rows by the rows' scales, which end the tile.
template <class W>
INLINE void scale_rows(const u8* tile, float& even_sum, float& odd_sum) {
    if constexpr (W::ROW_SCALES) {
        const u8* scales = tile + COLS / W::VALUES * 16 * W::BYTES;
        even_sum *= __uint_as_float(Row{scales, 0}.word(0));
        odd_sum *= __uint_as_float(Row{scales, 1}.word(0));
    }
}

// What follows a block's values. Loads of the parts that a type does not use are dropped.
struct Factors {
    float2 scale_and_total;
    int2 sums;

    static INLINE Factors of(const Block& block) { return {*(const float2*)&block.scale, *(const int2*)block.sums}; }
};

// Integer sums in the layout of mma.cuh, and their exact floats.
template <class W>
struct Dots {
    // Before sm_86 a conversion is slow. Without halves a sum is below 2^22, so adding it to ROUNDER's bits makes one.
    static constexpr int START = W::HALVES || __CUDA_ARCH__ >= 860 ? 0 : 0x4b400000;
    int low[4] = {START, START, START, START}, high[4] = {};

    INLINE void add(uint2 even_row, uint2 odd_row, uint2 column) {
        if constexpr (W::HALVES) {
            mma_16_int8(low, even_row.x, odd_row.x, column.x);
            mma_16_int8(high, even_row.y, odd_row.y, column.y);
        } else {
            mma_32_int8(low, even_row, odd_row, column);
        }
    }

    INLINE float dot(int i, const Group& group) const {
        // The first product is exact, so the sum is rounded once, as an integer's conversion is.
        if constexpr (W::LARGE_HALVES)
            return fmaf(float(group.halves[1]), float(high[i]), float(group.halves[0]) * float(low[i]));
        else if constexpr (W::HALVES)
            return float(group.halves[0] * low[i] + group.halves[1] * high[i]);
        else
            return START ? __int_as_float(low[i]) - ROUNDER : float(low[i]);
    }

    // Adds a group's term, from cell i, to a segment's sum. `minimums_dot` is for a type with HALF_MINIMUMS.
    INLINE float step(float sum, int i, const Group& group, float2 scale_and_total, float minimums_dot) const {
        sum = fmaf(group.scale * scale_and_total.x, dot(i, group), sum);
        if (W::HALF_MINIMUMS) sum = fmaf(group.minimum * scale_and_total.x, minimums_dot, sum);
        return W::MINIMUM ? fmaf(group.minimum, scale_and_total.y, sum) : sum;
    }

    INLINE float step(float sum, int i, const Group& group, const Factors& factors) const {
        const int minimums_dot = group.half_minimums[0] * factors.sums.x + group.half_minimums[1] * factors.sums.y;
        return step(sum, i, group, factors.scale_and_total, float(minimums_dot));
    }
};

// A segment of a tile in registers. `times` takes the same segment of a token, as an `Input`, and gives the two rows'
// sums to the lanes with t = 3.
template <class W, bool = W::FLOAT>
struct Held;

// The product's eight columns stand for the eight groups, so lane t gets groups 2t and 2t + 1.
template <class W>
struct Held<W, false> {
    struct Input {
        uint2 columns[SEGMENT_GROUPS];
        Factors factors[2];

        // `start` is the index of the token's first value in the segment.
        INLINE Input(const Activations& input, u32 start, int groups) {
            const int g = lane() / 4, t = lane() % 4;
            const Block* blocks = input.blocks + start / 32;
            const uint2 q = {blocks[clamped(g, groups)].q[t], blocks[clamped(g, groups)].q[4 + t]};
            UNROLL
            for (int c = 0; c < 2; c++) factors[c] = Factors::of(blocks[clamped(2 * t + c, groups)]);
            UNROLL
            for (int group = 0; group < SEGMENT_GROUPS; group++) columns[group] = g == group ? q : uint2{};
        }
    };

    uint2 w[SEGMENT_GROUPS][2];
    Group mine[2][2];

    INLINE Held(const u8* tile, u32 segment) {
        UNROLL
        for (int row = 0; row < 2; row++) {
            UNROLL
            for (int group = 0; group < SEGMENT_GROUPS; group++) w[group][row] = decode<W>(tile, segment, group, row).w;
            UNROLL
            for (int c = 0; c < 2; c++) mine[c][row] = decode<W>(tile, segment, lane() % 4 * 2 + c, row);
        }
    }

    INLINE float2 times(const Input& input, int groups) const {
        Dots<W> dots;
        UNROLL
        for (int group = 0; group < SEGMENT_GROUPS; group++) dots.add(w[group][0], w[group][1], input.columns[group]);
        // The sums pass from lane to lane, in the groups' order.
        float sums[2] = {};
        UNROLL
        for (int turn = 0; turn < 4; turn++) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                if (2 * turn + i % 2 < groups)
                    sums[i / 2] = dots.step(sums[i / 2], i, mine[i % 2][i / 2], input.factors[i % 2]);
                if (turn < 3 && i % 2) sums[i / 2] = __shfl_sync(ALL_LANES, sums[i / 2], turn, 4);
            }
        }
        return {sums[0], sums[1]};
    }
};

// Adds a float segment's four chains, which lie in neighbouring lanes.
INLINE float sum_chains(float chain) {
    chain += __shfl_xor_sync(ALL_LANES, chain, 1);
    return chain + __shfl_xor_sync(ALL_LANES, chain, 2);
}

// Lane t runs chain t.
template <class W>
struct Held<W, true> {
    struct Input {
        const float2* values;

        INLINE Input(const Activations& input, u32 start, int) : values((const float2*)(input.floats + start)) {}
    };

    float2 w[32][2];

    INLINE Held(const u8* tile, u32 segment) {
        UNROLL
        for (int i = 0; i < 64; i++)
            w[i / 2][i % 2] = W::pair({segment_of<W>(tile, segment), i % 2}, pair(i / 2, groups_in(segment)));
    }

    static INLINE int pair(int step, int groups) {
        return 4 * (COLS % 256 ? min(step, 4 * groups - 1) : step) + lane() % 4;
    }

    INLINE float2 times(const Input& input, int groups) const {
        float sums[2] = {};
        UNROLL
        for (int step = 0; step < 32; step++) {
            const float2 x = input.values[pair(step, groups)];
            UNROLL
            for (int row = 0; row < 2; row++) {
                sums[row] =
                    step < 4 * groups ? fmaf(w[step][row].y, x.y, fmaf(w[step][row].x, x.x, sums[row])) : sums[row];
            }
        }
        return {sum_chains(sums[0]), sum_chains(sums[1])};
    }
};

// One segment of 4 * C tokens, which are the product's columns. With four tokens, each has two columns, so that one
// load of activations serves an even group and an odd one.
template <int C>
struct SeveralTokens {
    uint2 columns[SEGMENT_GROUPS * C / 2];
    Factors factors[SEGMENT_GROUPS][C];

    // Lane i of `starts` has the index of token i's first value in the segment.
    INLINE SeveralTokens(const Activations& input, u32 starts, int groups) {
        const int g = lane() / 4, t = lane() % 4;
        const auto blocks_of = [&](int token) { return input.blocks + __shfl_sync(ALL_LANES, starts, token) / 32; };
        const Block *in_column = blocks_of(g * C / 2), *own[2] = {blocks_of(C * t), blocks_of(C * t + C - 1)};
        UNROLL
        for (int i = 0; i < SEGMENT_GROUPS * C / 2; i++) {
            const Block& column = in_column[clamped(C == 2 ? i : 2 * i + g % 2, groups)];
            columns[i] = {column.q[t], column.q[4 + t]};
        }
        UNROLL
        for (int i = 0; i < SEGMENT_GROUPS * C; i++)
            factors[i / C][i % C] = Factors::of(own[i % C][clamped(i / C, groups)]);
    }

    // Times a quantized segment: sums[c] gets the two rows' sums for token C * t + c.
    template <class W>
    INLINE void times(float2 (&sums)[C], const u8* tile, u32 segment) const {
        UNROLL
        for (int group = 0; group < SEGMENT_GROUPS; group++) {
            const Group even = decode<W>(tile, segment, group, 0), odd = decode<W>(tile, segment, group, 1);
            Dots<W> dots;
            dots.add(even.w, odd.w, columns[group * C / 2]);
            UNROLL
            for (int c = 0; c < C; c++) {
                const int cell = C == 2 ? c : group % 2;
                if (group < groups_in(segment))
                    sums[c] = {dots.step(sums[c].x, cell, even, factors[group][c]),
                               dots.step(sums[c].y, 2 + cell, odd, factors[group][c])};
            }
        }
    }
};

// With several HEADS, each part of an input's row has a matrix of its own, and the grid has a layer for each.
INLINE u32 own_head() { return HEADS > 1 ? blockIdx.z : 0; }

// The tokens that a block multiplies: token i is row `pairs[first + i] / divisor` of the input, or
// row `first + i` if there are no pairs.
struct Tokens {
    Activations input;
    const u32* pairs;
    u32 divisor, first, count;

    INLINE u32 start(u32 token) const {
        return ((pairs ? pairs[first + token] / divisor : first + token) * HEADS + own_head()) * COLS;
    }
};
