// The form of a product for many tokens and float weights; see product.cu. The block stages its tiles and tokens in
// shared memory, a *slice* of 32 columns at a time. Lane t runs chain t of docs/numerics.md, for its two rows of four
// tiles and for up to eight tokens, so that each value it loads serves eight products.

#if FLOATS
// A tile's slice is staged as lines of one or two pairs of columns. The padding spreads a row's lanes over the banks.
template <class W>
struct Lines {
    static constexpr u32 PAIRS = W::BYTES == 1 ? 2 : 1, BYTES = 32 * W::BYTES * PAIRS, STRIDE = BYTES + 32;
};

struct Gemm : WholeSums<FLOAT_GEMM_TILES> {
    static constexpr u32 TOKENS = GEMM_TOKENS, WARPS = GEMM_WARPS, THREADS = 32 * WARPS;
    static constexpr u32 SLICE_COLS = 32, SLICES = COLS / SLICE_COLS, SEGMENT_SLICES = 256 / SLICE_COLS;
    static_assert(TILES == 4 && THREADS == 4 * TOKENS);
    struct alignas(16) Slice {
        u8 weights[TILES][SLICE_COLS / 2 * Lines<F32>::STRIDE];
        float2 tokens[TOKENS][SLICE_COLS / 2];
    };
    struct Shared {
        union {
            Slice slices[2];
            TokenSums sums[TOKENS];
        };
    };
    template <u32 HELD_TOKENS>
    using Chains = float2[HELD_TOKENS][TILES];

    // Starts to copy a slice. Two warps take a tile, and four threads a token, whose values start at `input`.
    static INLINE void stage(Shared& shared, const Tile& tile, const float* input, u32 slice) {
        Slice& to = shared.slices[slice % 2];
        UNROLL
        for (u32 first = 0; first < SLICE_COLS; first += 16) {
            const u32 col = first + threadIdx.x % 4 * 4;
            if (slice < SLICES && input)
                start_copy<16>(to.tokens[threadIdx.x / 4] + col / 2, input + SLICE_COLS * slice + col);
        }
        if (slice < SLICES && tile.weights)
            with_type(tile.type, [&](auto type) {
                using Line = Lines<decltype(type)>;
                constexpr u32 BYTES = 16 * SLICE_COLS * decltype(type)::BYTES;
                UNROLL
                for (u32 first = 0; first < BYTES; first += 16 * THREADS / TILES) {
                    if (const u32 at = first + 16 * (warp() / TILES * 32 + lane()); at < BYTES)
                        start_copy<16>(to.weights[warp() % TILES] + at / Line::BYTES * Line::STRIDE + at % Line::BYTES,
                                       tile.weights + slice * BYTES + at);
                }
            });
        end_copy_group();
    }

    template <class W, u32 HELD_TOKENS>
    static INLINE void add_slice(Chains<HELD_TOKENS>& chains, const Slice& slice, u32 first_token) {
        using Line = Lines<W>;
        UNROLL
        for (u32 step = 0; step < SLICE_COLS / 8; step++) {
            const u32 pair = 4 * step + lane() % 4;
            float2 w[TILES][2];
            UNROLL
            for (u32 i = 0; i < 2 * TILES; i++) {
                const u8* line = slice.weights[i / 2] + pair / Line::PAIRS * Line::STRIDE;
                w[i / 2][i % 2] = W::pair({line, int(i % 2), true}, pair % Line::PAIRS);
            }
            UNROLL
            for (u32 i = 0; i < HELD_TOKENS * TILES; i++) {
                const float2 x = slice.tokens[first_token + i / TILES][pair], *rows = w[i % TILES];
                float2& sums = chains[i / TILES][i % TILES];
                sums = {fmaf(rows[0].y, x.y, fmaf(rows[0].x, x.x, sums.x)),
                        fmaf(rows[1].y, x.y, fmaf(rows[1].x, x.x, sums.y))};
            }
        }
    }

    // Adds a segment's chains to the sums of the lane's own tile, which is the t-th, and empties them.
    template <class W, u32 HELD_TOKENS>
    static INLINE void end_segment(float2 (&sums)[HELD_TOKENS], Chains<HELD_TOKENS>& chains, const u8* own_tile) {
        UNROLL
        for (u32 token = 0; token < HELD_TOKENS; token++) {
            float2 own = {};
            UNROLL
            for (u32 tile = 0; tile < TILES; tile++) {
                const float2 both = {sum_chains(chains[token][tile].x), sum_chains(chains[token][tile].y)};
                if (tile == lane() % 4) own = both;
                chains[token][tile] = {};
            }
            if (own_tile) scale_rows<W>(own_tile, own.x, own.y);
            sums[token] = {sums[token].x + own.x, sums[token].y + own.y};
        }
    }

    // Tiles and tokens that are not there are not staged; their results are dropped.
    template <u32 HELD_TOKENS, class TileAt>
    static INLINE void walk(Shared& shared, TileAt tile_at, const Tokens& tokens) {
        const u32 own = uniform_warp(), first_token = own * HELD_TOKENS;
        const Tile staged = tile_at(own % TILES), first = tile_at(0);
        const u8* own_tile = tile_at(lane() % 4).weights;
        const float* input =
            threadIdx.x / 4 < tokens.count ? tokens.input.floats + tokens.start(threadIdx.x / 4) : nullptr;
        stage(shared, staged, input, 0);
        Chains<HELD_TOKENS> chains = {};
        float2 sums[HELD_TOKENS] = {};
        NO_UNROLL
        for (u32 slice = 0; slice < SLICES; slice++) {
            await_copy_groups<0>();
            __syncthreads();
            stage(shared, staged, input, slice + 1);
            if (first_token >= tokens.count) continue;
            with_type(first.type, [&](auto type) {
                using W = decltype(type);
                add_slice<W>(chains, shared.slices[slice % 2], first_token);
                if ((slice + 1) % SEGMENT_SLICES == 0 || slice + 1 == SLICES) end_segment<W>(sums, chains, own_tile);
            });
        }
        __syncthreads();
        UNROLL
        for (u32 token = 0; token < HELD_TOKENS; token++)
            ((float2*)shared.sums[first_token + token])[8 * (lane() % 4) + lane() / 4] = sums[token];
        __syncthreads();
    }

    // With few tokens a warp holds half as many, so that all warps have work.
    template <class TileAt, class Before>
    static INLINE void multiply(Shared& shared, Blocking, TileAt tile_at, const Tokens& tokens, Before before_input) {
        before_input();
        if (2 * tokens.count > TOKENS)
            walk<TOKENS / WARPS>(shared, tile_at, tokens);
        else
            walk<TOKENS / WARPS / 2>(shared, tile_at, tokens);
    }
};
#endif
