// The form of a product for many tokens and float weights; see product.cu. Lane t runs chain t of docs/numerics.md, for
// its two rows of four tiles and for eight tokens, so that each value it loads serves eight products.

#if FLOATS
struct Gemm : WholeSums {
    static constexpr u32 TOKENS = FLOAT_GEMM_TOKENS, TILES = GEMM_TILES, THREADS = 32 * FLOAT_GEMM_WARPS;
    static constexpr u32 HELD_TILES = 4, HELD_TOKENS = 8;
    static_assert(TILES / HELD_TILES * TOKENS / HELD_TOKENS == FLOAT_GEMM_WARPS);
    struct Shared {
        TokenSums sums[TOKENS];
    };

    // Leaves the sums of a segment's four chains in all of their lanes.
    template <class W>
    static INLINE void multiply_segment(float2 (&s)[HELD_TOKENS][HELD_TILES], const u8* const (&tiles)[HELD_TILES],
                                        const float2* const (&inputs)[HELD_TOKENS], u32 segment) {
        NO_UNROLL
        for (int group = 0; group < groups_in(segment); group++) {
            UNROLL
            for (u32 step = 0; step < 4; step++) {
                const u32 start = 128 * segment + 16 * group;
                float2 w[HELD_TILES][2];
                UNROLL
                for (u32 i = 0; i < 2 * HELD_TILES; i++)
                    w[i / 2][i % 2] =
                        W::pair({tiles[i / 2] + start * 32 * W::BYTES, int(i % 2)}, 4 * step + lane() % 4);
                UNROLL
                for (u32 i = 0; i < HELD_TOKENS * HELD_TILES; i++) {
                    const float2 x = (inputs[i / HELD_TILES] + start)[4 * step], *rows = w[i % HELD_TILES];
                    float2& sums = s[i / HELD_TILES][i % HELD_TILES];
                    sums = {fmaf(rows[0].y, x.y, fmaf(rows[0].x, x.x, sums.x)),
                            fmaf(rows[1].y, x.y, fmaf(rows[1].x, x.x, sums.y))};
                }
            }
        }
        UNROLL
        for (u32 i = 0; i < HELD_TOKENS * HELD_TILES; i++) {
            float2& sums = s[i / HELD_TILES][i % HELD_TILES];
            sums = {sum_chains(sums.x), sum_chains(sums.y)};
            scale_rows<W>(tiles[i % HELD_TILES], sums.x, sums.y);
        }
    }

    template <class TileAt, class Before>
    static INLINE void multiply(Shared& shared, Blocking, TileAt tile_at, const Tokens& tokens, Before before_input) {
        const u32 first_tile = warp() % (TILES / HELD_TILES) * HELD_TILES,
                  first_token = warp() / (TILES / HELD_TILES) * HELD_TOKENS;
        // Tiles and tokens that are not there repeat others; their results are dropped.
        const Tile first = tile_at(first_tile);
        const u8* tiles[HELD_TILES];
        UNROLL
        for (u32 i = 0; i < HELD_TILES; i++)
            tiles[i] = tile_at(first_tile + i).weights ? tile_at(first_tile + i).weights : first.weights;
        before_input();
        const float2* inputs[HELD_TOKENS];
        UNROLL
        for (u32 i = 0; i < HELD_TOKENS; i++)
            inputs[i] = (const float2*)(tokens.input.floats + tokens.start(min(first_token + i, tokens.count - 1))) +
                        lane() % 4;
        NO_UNROLL
        for (u32 segment = 0; segment < SEGMENTS && first.weights && first_token < tokens.count; segment++) {
            float2 s[HELD_TOKENS][HELD_TILES] = {};
            with_type(first.type, [&](auto type) { multiply_segment<decltype(type)>(s, tiles, inputs, segment); });
            UNROLL
            for (u32 i = 0; i < HELD_TOKENS * HELD_TILES; i++) {
                const u32 token = i / HELD_TILES, tile = i % HELD_TILES;
                if (tile != lane() % 4) continue;
                float2& sums = ((float2*)shared.sums[first_token + token])[8 * (first_tile + tile) + lane() / 4];
                const float2 before = segment ? sums : float2{};
                sums = {before.x + s[token][tile].x, before.y + s[token][tile].y};
            }
        }
        __syncthreads();
    }
};
#endif
