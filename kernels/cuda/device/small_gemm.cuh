// The forms of a product for a few tokens; see product.cu. A warp takes one segment of a *run* of neighbouring tiles.
// With runs of one tile a small matrix fills the card. With longer ones a segment of the tokens is loaded once for all.

// A warp's way through one segment of its run. The sums of two tokens lie TOKEN_STRIDE apart.
template <class W, u32 TOKEN_STRIDE>
struct Run {
    const u8* tile;
    float2* sums;
    u32 tiles_left;
    const u32 tile_bytes, segment;

    INLINE bool advance() {
        tile += tile_bytes, sums += 8;
        return --tiles_left;
    }

    INLINE void store(u32 token, float2 two_rows) const {
        scale_rows<W>(tile, two_rows.x, two_rows.y);
        sums[token * TOKEN_STRIDE] = two_rows;
    }

    // The first weights are asked for before the input.
    template <class Before>
    INLINE void one_token(const Tokens& tokens, Before before_input) {
        Held<W> held(tile, segment);
        before_input();
        const typename Held<W>::Input input(tokens.input, tokens.start(0) + 256 * segment, groups_in(segment));
        NO_UNROLL
        for (;; held = Held<W>(tile, segment)) {
            const float2 two_rows = held.times(input, groups_in(segment));
            if (lane() % 4 == 3) store(0, two_rows);
            if (!advance()) break;
        }
    }

    // For floats, which use neither tensor cores nor long runs.
    template <class Before>
    INLINE void one_by_one(const Tokens& tokens, Before before_input) {
        const int groups = groups_in(segment);
        const Held<W> held(tile, segment);
        before_input();
        NO_UNROLL
        for (u32 token = 0; token < tokens.count; token++) {
            const float2 two_rows = held.times({tokens.input, tokens.start(token) + 256 * segment, groups}, groups);
            if (lane() % 4 == 3) store(token, two_rows);
        }
    }

    // Up to 4 * C tokens. Registers could not hold a decoded segment as well, so the weights come after the input.
    template <int C, class Before>
    INLINE void together(const Tokens& tokens, Before before_input) {
        const u32 starts = tokens.start(min(lane() % SMALL_TOKENS, tokens.count - 1));
        before_input();
        const SeveralTokens<C> input(tokens.input, starts + 256 * segment, groups_in(segment));
        NO_UNROLL
        do {
            float2 two_rows[C] = {};
            input.template times<W>(two_rows, tile, segment);
            UNROLL
            for (int c = 0; c < C; c++) store(C * (lane() % 4) + c, two_rows[c]);
        } while (advance());
    }
};

// Warp w works on run w % runs. Only with LONG_RUNS does the `Blocking` count; otherwise each tile is a run.
template <u32 MOST_TOKENS, u32 MOST_TILES, bool LONG_RUNS>
struct Segmented {
    static constexpr u32 TOKENS = MOST_TOKENS;
    struct Shared {
        float4 sums[TOKENS][SEGMENTS][4 * MOST_TILES];
    };

    static INLINE u32 tiles(Blocking blocking) { return LONG_RUNS ? blocking.runs * blocking.run_tiles : MOST_TILES; }

    // Calls `use(run, before_input)` for each of the warp's segments. Every warp has a first.
    template <class W, class Before, class Use>
    static INLINE void for_segments(Shared& shared, Blocking blocking, u32 place, const Tile& tile, Before before_input,
                                    Use use) {
        const u32 first = uniform_warp() >> log_2(blocking.runs), step = blockDim.x / 32 >> log_2(blocking.runs);
        const u32 tiles = LONG_RUNS ? min(blocking.run_tiles, tile.left) : 1;
        u32 segment = first;
        NO_UNROLL
        do {
            float2* sums = (float2*)shared.sums[0][segment] + 8 * place + lane() / 4;
            use(Run<W, SEGMENTS * 8 * MOST_TILES>{tile.weights, sums, tiles, tile.bytes, segment}, [&] {
                if (segment == first) before_input();
            });
        } while ((segment += step) < SEGMENTS);
    }

    template <class TileAt, class Before>
    static INLINE void multiply(Shared& shared, Blocking blocking, TileAt tile_at, const Tokens& tokens,
                                Before before_input) {
        if (!LONG_RUNS) blocking = {MOST_TILES, 1};
        const u32 place = (uniform_warp() & blocking.runs - 1) * blocking.run_tiles;
        const Tile tile = tile_at(place);
        if (!tile.weights)
            before_input();
        else
            with_type(tile.type, [&](auto type) {
                using W = decltype(type);
                const auto each = [&](auto use) { for_segments<W>(shared, blocking, place, tile, before_input, use); };
                if constexpr (TOKENS > 1 && W::FLOAT) {
                    each([&](auto run, auto before) { run.one_by_one(tokens, before); });
                } else {
                    if constexpr (TOKENS > 1) {
                        if (tokens.count > 4)
                            return each([&](auto run, auto before) { run.template together<2>(tokens, before); });
                        if (tokens.count > 1)
                            return each([&](auto run, auto before) { run.template together<1>(tokens, before); });
                    }
                    each([&](auto run, auto before) { run.one_token(tokens, before); });
                }
            });
        __syncthreads();
    }

    static INLINE float4 four(const Shared& shared, u32 token, u32 row) {
        float4 sum = {};
        UNROLL
        for (u32 segment = 0; segment < SEGMENTS; segment++) {
            const float4 part = shared.sums[token][segment][row / 4];
            sum = sum + part;
        }
        return sum;
    }

    static INLINE float one(const Shared& shared, u32 token, u32 row) {
        float sum = 0.0f;
        UNROLL
        for (u32 segment = 0; segment < SEGMENTS; segment++) sum += ((const float*)shared.sums[token][segment])[row];
        return sum;
    }
};

using Gemv = Segmented<1, SMALL_TILES, false>;
using SmallGemm = Segmented<SMALL_TOKENS, SMALL_TILES, false>;
using RunGemm = Segmented<SMALL_TOKENS, RUN_GEMM_TILES, true>;
