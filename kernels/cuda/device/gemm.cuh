// The form of a product for many tokens; see product.cu. The block stages the tokens in shared memory, a segment at a
// time. A warp decodes that segment of its tile into registers once, and multiplies it by eight tokens after eight.
// Most of the time goes to the three to five scalar operations for each row, token and group.

// Both kinds of GEMM leave each token's finished sums in their `Shared`.
template <u32 BLOCK_TILES>
struct WholeSums {
    static constexpr u32 TILES = BLOCK_TILES;
    using TokenSums = float4[4 * TILES + 1];

    static INLINE u32 tiles(Blocking) { return TILES; }

    template <class Shared>
    static INLINE float4 four(const Shared& shared, u32 token, u32 row) {
        return shared.sums[token][row / 4];
    }

    template <class Shared>
    static INLINE float one(const Shared& shared, u32 token, u32 row) {
        return ((const float*)shared.sums[token])[row];
    }
};

#if QUANTIZED
#define TYPE(ID, W) || W::MINIMUM
// Of a block's scale and total, how many the unit's types need.
constexpr u32 BLOCK_FACTORS = (false TYPES) ? 2 : 1;
#undef TYPE

// A token's blocks for one segment. The padding spreads tokens over the banks.
struct alignas(16) StagedToken {
    uint4 q[2 * SEGMENT_GROUPS];
    float factors[SEGMENT_GROUPS * BLOCK_FACTORS];
    uint4 padding;
};

// One segment of a tile, decoded: for each group, the lane's two rows.
template <class W>
struct DecodedSegment {
    const u8* const tile;
    const int groups;
    Group rows[SEGMENT_GROUPS][2];

    INLINE DecodedSegment(const u8* tile, u32 segment) : tile(tile), groups(groups_in(segment)) {
        UNROLL
        for (int i = 0; i < 2 * SEGMENT_GROUPS; i++) rows[i / 2][i % 2] = decode<W>(tile, segment, i / 2, i % 2);
        // The compiler is to settle the weights in their registers here, and not again for each eight tokens. Those
        // that need no decoding get an operation that it cannot see through.
        const u32 zero = u64(tile) % 4;
        UNROLL
        for (int i = 0; i < 2 * SEGMENT_GROUPS; i++) {
            Group& row = rows[i / 2][i % 2];
            if (W::BYTES > W::VALUES) row.w.x ^= zero, row.w.y ^= zero;
            asm volatile("" : "+r"(row.w.x), "+r"(row.w.y));
            if (W::HALVES) asm volatile("" : "+r"(row.halves[0]), "+r"(row.halves[1]));
        }
    }

    // Eight tokens are the product's columns: sums[2r + c] is for row 2g + r and token 2t + c.
    INLINE void add_times(float (&sums)[4], const StagedToken* tokens) const {
        float s[4] = {};
        Words<16> factors[2];
        uint4 two_groups;
        UNROLL
        for (int group = 0; group < SEGMENT_GROUPS; group++) {
            if (group >= groups) break;
            const int at = group * BLOCK_FACTORS;
            if (group % 2 == 0) two_groups = load_columns(&tokens[lane() % 8].q[2 * group + lane() / 8]);
            float2 scales_and_totals[2];
            UNROLL
            for (int c = 0; c < 2; c++) {
                if (at % 4 == 0) factors[c] = *(const Words<16>*)&tokens[lane() % 4 * 2 + c].factors[at];
                const u32* words = factors[c].words + at % 4;
                scales_and_totals[c] = {__uint_as_float(words[0]), __uint_as_float(words[BLOCK_FACTORS - 1])};
            }
            const uint2 column = group % 2 ? uint2{two_groups.z, two_groups.w} : uint2{two_groups.x, two_groups.y};
            add_group(s, rows[group], column, scales_and_totals);
        }
        scale_rows<W>(tile, s[0], s[2]), scale_rows<W>(tile, s[1], s[3]);
        UNROLL
        for (int i = 0; i < 4; i++) sums[i] += s[i];
    }

    static INLINE void add_group(float (&s)[4], const Group (&rows)[2], uint2 column, const float2 (&factors)[2]) {
        Dots<W> dots;
        dots.add(rows[0].w, rows[1].w, column);
        // The minimums of the halves are multiplied as if they were weights.
        Dots<Quantized> minimums;
        const auto as_weights = [](const Group& row) {
            return uint2{row.half_minimums[0] * 0x01010101u, row.half_minimums[1] * 0x01010101u};
        };
        if (W::HALF_MINIMUMS) minimums.add(as_weights(rows[0]), as_weights(rows[1]), column);
        UNROLL
        for (int i = 0; i < 4; i++)
            s[i] = dots.step(s[i], i, rows[i / 2], factors[i % 2], minimums.dot(i, rows[i / 2]));
    }
};

struct Gemm : WholeSums<GEMM_WARPS> {
    static constexpr u32 TOKENS = GEMM_TOKENS, THREADS = 32 * TILES;
    static_assert(THREADS == 4 * TOKENS);
    struct Shared {
        union {
            StagedToken staged[2][TOKENS];
            TokenSums sums[TOKENS];
        };
    };

    // Starts to copy a segment of the tokens. Four threads take a token, whose blocks begin at byte `start`. Tokens
    // and groups that are not there are not copied, and their results are dropped.
    static INLINE void stage(Shared& shared, const Tokens& tokens, u32 start, u32 segment) {
        if (segment < SEGMENTS && threadIdx.x / 4 < tokens.count) {
            constexpr u32 BLOCK = sizeof(Block);
            const u32 part = threadIdx.x % 4;
            const Block* from = tokens.input.blocks + SEGMENT_GROUPS * segment;
            StagedToken& to = shared.staged[segment % 2][threadIdx.x / 4];
            UNROLL
            for (u32 first = 0; first < SEGMENT_GROUPS; first += 2) {
                if (first + part / 2 < groups_in(segment))
                    start_copy<16>(to.q + 2 * first + part,
                                   (const u8*)(from + first) + (start + part / 2 * BLOCK + part % 2 * 16));
            }
            UNROLL
            for (u32 first = 0; first < SEGMENT_GROUPS; first += 4) {
                if (first + part < groups_in(segment))
                    start_copy<4 * BLOCK_FACTORS>(to.factors + (first + part) * BLOCK_FACTORS,
                                                  (const u8*)&from[first].scale + (start + part * BLOCK));
            }
        }
        end_copy_group();
    }

    template <class TileAt, class Before>
    static INLINE void multiply(Shared& shared, Blocking, TileAt tile_at, const Tokens& tokens, Before before_input) {
        const Tile tile = tile_at(uniform_warp());
        before_input();
        const u32 start = tokens.start(min(threadIdx.x / 4, tokens.count - 1)) / 32 * sizeof(Block);
        stage(shared, tokens, start, 0);
        float sums[TOKENS / 8][4] = {};
        NO_UNROLL
        for (u32 segment = 0; segment < SEGMENTS; segment++) {
            // Warps with other types, or with no tile, come to this barrier by other paths.
            const auto await_tokens = [&] {
                await_copy_groups<0>();
                __barrier_sync(0);
                stage(shared, tokens, start, segment + 1);
            };
            if (!tile.weights) {
                await_tokens();
                continue;
            }
            with_type(tile.type, [&](auto type) {
                // Before the barrier, a warp's wait for its weights overlaps the others' last products.
                const DecodedSegment<decltype(type)> decoded(tile.weights, segment);
                await_tokens();
                u32 n = 0;
                UNROLL
                do decoded.add_times(sums[n], shared.staged[segment % 2] + 8 * n);
                while (++n < TOKENS / 8 && 8 * n < tokens.count);
            });
        }
        __syncthreads();
        UNROLL
        for (int i = 0; i < TOKENS / 4; i++) {
            float2* row = (float2*)shared.sums[i / 2 * 8 + lane() % 4 * 2 + i % 2];
            row[8 * warp() + lane() / 4] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
        }
        __syncthreads();
    }
};
#endif
