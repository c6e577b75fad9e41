// One warp multiplies one segment of one tile by up to 8 * N tokens: the arithmetic of
// docs/numerics.md. Lane (g, t) ends with s[n][2 * r + c] for row 2g + r and token 8n + 2t + c.

constexpr int SEGMENT_GROUPS = 8;
constexpr int BLOCK_CHUNKS = sizeof(Block) / 16;

// A token's blocks for one segment, in shared memory. The padding spreads tokens over the banks.
struct Staged {
    Block blocks[SEGMENT_GROUPS];
    uint4 padding;
};
static_assert(sizeof(Staged) == STAGED_BYTES, "the host sizes shared memory");

// The tokens that a block multiplies: token i is row `pairs[first + i] / divisor` of the input, or
// row `first + i` if there are no pairs.
struct Tokens {
    Activations input;
    u32 cols;
    const u32* pairs;
    u32 divisor, first, count;

    INLINE size_t start(u32 token, u32 segment) const {
        return size_t(pairs ? pairs[first + token] / divisor : first + token) * cols + 256 * segment;
    }
    INLINE u32 segments() const { return (cols + 255) / 256; }
    INLINE u32 groups(u32 segment) const { return min(cols / 32 - SEGMENT_GROUPS * segment, SEGMENT_GROUPS); }

    // `threads` threads, of which this is `thread`, copy the segment's blocks.
    INLINE void stage(Staged* staged, u32 segment, u32 thread, u32 threads) const {
        constexpr u32 CHUNKS = SEGMENT_GROUPS * BLOCK_CHUNKS;
        if (!input.blocks) return;
        for (u32 i = thread; i < count * CHUNKS; i += threads) {
            if (i % CHUNKS >= groups(segment) * BLOCK_CHUNKS) continue;
            const uint4* from = (const uint4*)(input.blocks + start(i / CHUNKS, segment) / 32);
            ((uint4*)(staged + i / CHUNKS))[i % CHUNKS] = from[i % CHUNKS];
        }
    }
};

template <class W, int N>
INLINE void add_group(float (&s)[N][4], const u8* weights, int group, const Staged* staged, u32 last_token) {
    constexpr int GROUPS = W::VALUES / 32;
    const u8* block = weights + group / GROUPS * (16 * W::BYTES);
    const int g = lane() / 4, t = lane() % 4;
    const Group rows[2] = {W::decode({block, 0}, group % GROUPS, t), W::decode({block, 1}, group % GROUPS, t)};
    UNROLL for (int n = 0; n < N; n++) {
        // A narrow product stages only the tokens that it has. Other columns are computed and dropped.
        const auto of = [&](u32 token) -> const Block& {
            return staged[N == 1 ? min(token, last_token) : 8 * n + token].blocks[group];
        };
        const uint2 q = {of(g).q[t], of(g).q[4 + t]};
        float dots[4];
        if constexpr (W::HALVES) {
            int low[4] = {}, high[4] = {};
            mma_16_int8(low, rows[0].w.x, rows[1].w.x, q.x);
            mma_16_int8(high, rows[0].w.y, rows[1].w.y, q.y);
            UNROLL for (int i = 0; i < 4; i++) dots[i] = float(rows[i / 2].halves[0] * low[i] + rows[i / 2].halves[1] * high[i]);
        } else {
            // A dot is below 2^22, so adding it to this float's bits converts it exactly.
            const int rounder = __float_as_int(ROUNDER);
            int sums[4] = {rounder, rounder, rounder, rounder};
            mma_32_int8(sums, rows[0].w, rows[1].w, q);
            UNROLL for (int i = 0; i < 4; i++) dots[i] = __int_as_float(sums[i]) - ROUNDER;
        }
        UNROLL for (int i = 0; i < 4; i++) {
            const float2 scale_and_total = *(const float2*)&of(2 * t + i % 2).scale;
            s[n][i] = fmaf(rows[i / 2].scale * scale_and_total.x, dots[i], s[n][i]);
            if constexpr (W::MINIMUM) s[n][i] = fmaf(rows[i / 2].minimum, scale_and_total.y, s[n][i]);
        }
    }
}

// Lane t runs chain t, for two tokens at a time.
template <class W, int N>
INLINE void float_segment(float (&s)[N][4], const u8* weights, const Tokens& tokens, u32 segment) {
    const int t = lane() % 4, groups = tokens.groups(segment);
    for (u32 token = 0; token < tokens.count; token += 2) {
        const float2* x[2];
        UNROLL for (int c = 0; c < 2; c++) {
            x[c] = (const float2*)(tokens.input.floats + tokens.start(min(token + c, tokens.count - 1), segment));
        }
        float chains[4] = {};
        _Pragma("unroll 2") for (int group = 0; group < groups; group++) {
            UNROLL for (int step = 0; step < 4; step++) {
                const int pair = 16 * group + 4 * step + t;
                UNROLL for (int i = 0; i < 4; i++) {
                    const float2 w = W::pair({weights, i / 2}, pair), values = x[i % 2][pair];
                    chains[i] = fmaf(w.y, values.y, fmaf(w.x, values.x, chains[i]));
                }
            }
        }
        UNROLL for (int i = 0; i < 4; i++) {
            chains[i] += __shfl_xor_sync(ALL_LANES, chains[i], 1);
            chains[i] += __shfl_xor_sync(ALL_LANES, chains[i], 2);
            UNROLL for (int n = 0; n < N; n++) s[n][i] = token == 8 * n + 2 * t ? chains[i] : s[n][i];
        }
    }
}

template <class W, int N>
INLINE void typed_segment(float (&s)[N][4], const u8* tile, const Tokens& tokens, u32 segment, const Staged* staged) {
    const u8* weights = tile + segment * (256 / W::VALUES * 16 * W::BYTES);
    if constexpr (W::FLOAT) {
        float_segment<W>(s, weights, tokens, segment);
    } else if (W::VALUES == 256 || tokens.groups(segment) == SEGMENT_GROUPS) {
        UNROLL for (int group = 0; group < SEGMENT_GROUPS; group++) add_group<W>(s, weights, group, staged, tokens.count - 1);
    } else {
        _Pragma("unroll 1") for (int group = 0; group < tokens.groups(segment); group++) {
            add_group<W>(s, weights, group, staged, tokens.count - 1);
        }
    }
}

// 16 rows of a matrix; none if `weights` is null.
struct Tile {
    const u8* weights;
    u32 type;
    u32 bytes;
};

// `s` starts as zeros. Only the model's types are compiled in.
template <int N>
INLINE void multiply_segment(float (&s)[N][4], const Tile& tile, const Tokens& tokens, u32 segment, const Staged* staged) {
    switch (tile.type) {
#define TYPE(ID, W) case ID: return typed_segment<W>(s, tile.weights, tokens, segment, staged);
        TYPES
#undef TYPE
    }
}
