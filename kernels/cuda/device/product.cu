// Matrix products, for the trunk and the experts. A block multiplies TILES tiles by a few tokens, in
// one of two forms that give the same bits:
//   Narrow  up to 8 tokens; a warp holds one segment of one tile, so a small matrix fills the card.
//   Wide    up to 32 tokens, of quantized types; a warp takes a tile and walks along it.
// Warp w works on tile w % TILES. One program has one step (project, gate_up or down) in both forms.

// The tokens that a block multiplies: token i is row `pairs[first + i] / divisor` of the input, or
// row `first + i` if there are no pairs.
struct Tokens {
    Activations input;
    const u32* pairs;
    u32 divisor, first, count;

    INLINE size_t start(u32 token) const { return size_t(pairs ? pairs[first + token] / divisor : first + token) * COLS; }
};

// A form's `multiply` calls `before_input` once it has asked for its first weights. Afterwards, and until
// the next barrier, `four` gives a token's results for four rows.
struct Narrow {
    static constexpr u32 TOKENS = NARROW_TOKENS, TILES = NARROW_TILES, THREADS = 32 * NARROW_WARPS;
    struct Shared {
        float4 sums[TOKENS][SEGMENTS][4 * TILES];
    };

    template <class Before>
    static INLINE void multiply(Shared& shared, const Tile& tile, const Tokens& tokens, Before before_input) {
        if (tile.weights) with_type(tile.type, [&](auto type) {
            _Pragma("unroll 1") for (u32 segment = warp() / TILES; segment < SEGMENTS; segment += NARROW_WARPS / TILES) {
                const Held<decltype(type)> held(tile.weights, segment);
                before_input();
                _Pragma("unroll 1") for (u32 token = 0; token < tokens.count; token++) {
                    const float2 sums = held.times(tokens.input, tokens.start(token) + 256 * segment);
                    if (lane() % 4 == 3) ((float2*)shared.sums[token][segment])[warp() % TILES * 8 + lane() / 4] = sums;
                }
            }
        });
        before_input();
        __syncthreads();
    }

    static INLINE float4 four(const Shared& shared, u32 token, u32 row) {
        float4 sum = {};
        UNROLL for (u32 segment = 0; segment < SEGMENTS; segment++) {
            const float4 part = shared.sums[token][segment][row / 4];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        return sum;
    }
};

#if HAS_WIDE
struct Wide {
    static constexpr u32 TOKENS = WIDE_TOKENS, TILES = WIDE_TILES, THREADS = 32 * TILES, N = TOKENS / 8;
    static constexpr u32 TOKEN_THREADS = THREADS / TOKENS;
    static_assert(TOKEN_THREADS == SEGMENT_GROUPS, "a thread stages one block");
    struct Shared {
        Staged staged[2][TOKENS];
        float4 sums[TOKENS][4 * TILES + 1];
    };

    template <class Before>
    static INLINE void multiply(Shared& shared, const Tile& tile, const Tokens& tokens, Before before_input) {
        before_input();
        // Tokens and groups that are not there repeat the last; their results are dropped.
        const u32 token = threadIdx.x / TOKEN_THREADS, group = threadIdx.x % TOKEN_THREADS;
        const Block* blocks = tokens.input.blocks + tokens.start(min(token, tokens.count - 1)) / 32;
        const auto fetch = [&](u32 segment) { return blocks[min(SEGMENT_GROUPS * segment + group, COLS / 32 - 1)]; };
        float sums[N][4] = {};
        Block next = fetch(0);
        _Pragma("unroll 1") for (u32 segment = 0; segment < SEGMENTS; segment++) {
            Staged* staged = shared.staged[segment % 2];
            staged[token].blocks[group] = next;
            __syncthreads();
            next = fetch(segment + 1);
            float s[N][4] = {};
            if (tile.weights) with_type(tile.type, [&](auto type) {
                UNROLL for (int g = 0; g < SEGMENT_GROUPS; g++) {
                    if (g < groups_in(segment)) add_group<decltype(type)>(s, segment_of<decltype(type)>(tile.weights, segment), g, staged);
                }
            });
            UNROLL for (int i = 0; i < 4 * N; i++) sums[i / 4][i % 4] += s[i / 4][i % 4];
        }
        UNROLL for (int i = 0; i < 2 * N; i++) {
            float2* row = (float2*)shared.sums[i / 2 * 8 + lane() % 4 * 2 + i % 2];
            row[8 * warp() + lane() / 4] = {sums[i / 2][i % 2], sums[i / 2][2 + i % 2]};
        }
        __syncthreads();
    }

    static INLINE float4 four(const Shared& shared, u32 token, u32 row) { return shared.sums[token][row / 4]; }
};
#endif

// With `base` added to the matrix's address.
INLINE Tile tile_of(const Weights& matrix, u64 base, u32 index) {
    const u8* weights = (const u8*)(base + matrix.at) + size_t(index) * matrix.tile_bytes;
    return {16 * index < matrix.rows ? weights : nullptr, matrix.type_id};
}

// Calls `use(token, row)` for each four of a block's ROWS rows, if they are among the first `rows`.
template <class Form, u32 ROWS, class Use>
INLINE void for_fours(u32 tokens, u32 rows, Use use) {
    _Pragma("unroll 1") for (u32 i = 4 * threadIdx.x; i < ROWS * tokens; i += 4 * Form::THREADS) {
        if (i % ROWS < rows) use(i / ROWS, i % ROWS);
    }
}

// Grid: (blocks of rows, through all the matrices; groups of tokens).
template <class Form>
INLINE void project(const ProjectArgs& a) {
    constexpr u32 ROWS = 16 * Form::TILES;
    __shared__ typename Form::Shared shared;
    admit_next_kernel();
    Weights matrix = a.matrices[0];
    u32 block = blockIdx.x, column = 0;
    UNROLL for (int next = 1; next < MOST_MATRICES; next++) {
        const u32 blocks = (matrix.rows + ROWS - 1) / ROWS;
        if (block < blocks) break;
        block -= blocks, column += matrix.rows, matrix = a.matrices[next];
    }
    const u32 first = blockIdx.y * Form::TOKENS, rows = matrix.rows - ROWS * block;
    const Tokens tokens = {a.input, nullptr, 1, first, min(Form::TOKENS, a.tokens - first)};
    Form::multiply(shared, tile_of(matrix, 0, block * Form::TILES + warp() % Form::TILES), tokens, [] { await_previous_kernel(); });
    for_fours<Form, ROWS>(tokens.count, rows, [&](u32 token, u32 row) {
        // A vocabulary's size may be odd, so rows are stored one by one.
        float* out = a.output + size_t(first + token) * a.output_stride + column + ROWS * block + row;
        const float4 four = Form::four(shared, token, row);
        const float values[4] = {four.x, four.y, four.z, four.w};
        UNROLL for (u32 i = 0; i < 4; i++) if (!a.streams && row + i < rows) out[i] = values[i];
        _Pragma("unroll 1") for (u32 stream = 0; stream < a.streams; stream++) {
            float4& x = *(float4*)(out + stream * matrix.rows);
            x = add_scaled(x, a.streams > 1 ? a.scale * a.injections[(first + token) * a.streams + stream] : a.scale, four);
        }
    });
}

// The items of a launch. A shared expert has no list: its items are the tokens in order. Loads go through
// L2, so that even before `await_previous_kernel` they cannot see an older layer's.
template <class Form>
struct Items {
    const ExpertArgs& a;

    INLINE u32 begin() const { return a.items ? __ldcg(a.bounds) : 0; }
    INLINE u32 end() const { return a.items ? __ldcg(a.bounds + 1) : (a.tokens + Form::TOKENS - 1) / Form::TOKENS; }

    INLINE Item operator[](u32 index) const {
        if (!a.items) return {a.blob, index * Form::TOKENS, u16(min(Form::TOKENS, a.tokens - index * Form::TOKENS))};
        const Item* from = a.items + index;
        return {__ldcg(&from->blob), __ldcg(&from->first), __ldcg(&from->count), __ldcg(&from->pulled)};
    }
};

// Asks for this block's share of a matrix.
INLINE void prefetch_share(const Weights& matrix, u64 blob) {
    const u32 bytes = matrix.rows / 16 * matrix.tile_bytes, share = bytes / gridDim.x / 16 * 16;
    prefetch((const u8*)(blob + matrix.at) + blockIdx.x * share, share);
}

// Grid: (blocks of rows; any number, which share out the items). The first half of a block's tiles
// are the gate's, and the second half the same rows of up.
template <class Form>
INLINE void gate_up(const ExpertArgs& a) {
    constexpr u32 HALF = Form::TILES / 2, ROWS = 16 * HALF;
    __shared__ typename Form::Shared shared;
    // A shared expert's weights are known before its input.
    a.items ? await_previous_kernel() : admit_next_kernel();
    const u32 mine = warp() % Form::TILES, first_row = ROWS * blockIdx.x;
    const Items<Form> items = {a};
    _Pragma("unroll 1") for (u32 index = items.begin() + blockIdx.y, end = items.end(); index < end; index += gridDim.y) {
        const Item item = items[index];
        // Memory stays busy while the first segments are multiplied, and until `down` has started.
        if (Form::TOKENS == NARROW_TOKENS && !item.pulled && warp() < 3) prefetch_share(warp() == 0 ? a.gate : warp() == 1 ? a.up : a.down, item.blob);
        const Tile tile = tile_of(mine < HALF ? a.gate : a.up, item.blob, HALF * blockIdx.x + mine % HALF);
        Form::multiply(shared, tile, {a.input, a.pairs, a.experts_used, item.first, item.count}, [&] { if (!a.items) await_previous_kernel(); });
        for_fours<Form, ROWS>(item.count, a.gate.rows - first_row, [&](u32 token, u32 row) {
            const float4 g = Form::four(shared, token, row), u = Form::four(shared, token, ROWS + row);
            const float4 hidden = {swiglu(g.x, u.x), swiglu(g.y, u.y), swiglu(g.z, u.z), swiglu(g.w, u.w)};
            emit(a.hidden, size_t(item.first + token) * a.gate.rows + first_row + row, hidden);
        });
        __syncthreads();
    }
}

// Grid: as for `gate_up`, which runs just before it.
template <class Form>
INLINE void down(const ExpertArgs& a) {
    constexpr u32 ROWS = 16 * Form::TILES;
    __shared__ typename Form::Shared shared;
    const u32 first_row = ROWS * blockIdx.x;
    admit_next_kernel();
    // `gate_up` admits this kernel only once the items are complete.
    const Items<Form> items = {a};
    _Pragma("unroll 1") for (u32 index = items.begin() + blockIdx.y, end = items.end(); index < end; index += gridDim.y) {
        const Item item = items[index];
        const Tile tile = tile_of(a.down, item.blob, Form::TILES * blockIdx.x + warp() % Form::TILES);
        Form::multiply(shared, tile, {a.hidden, nullptr, 1, item.first, item.count}, [] { await_previous_kernel(); });
        for_fours<Form, ROWS>(item.count, a.down.rows - first_row, [&](u32 token, u32 row) {
            *(float4*)(a.rows + size_t(a.pairs ? a.pairs[item.first + token] : item.first + token) * a.down.rows + first_row + row) = Form::four(shared, token, row);
        });
        __syncthreads();
    }
    await_previous_kernel();
}

#define JOIN(A, B) A##B
#define NAMED(STEP, FORM) JOIN(STEP, FORM)

KERNEL __launch_bounds__(Narrow::THREADS, NARROW_BLOCKS) NAMED(STEP, _narrow)(const ARGS a) { STEP<Narrow>(a); }
#if HAS_WIDE
KERNEL __launch_bounds__(Wide::THREADS, 2) NAMED(STEP, _wide)(const ARGS a) { STEP<Wide>(a); }
#endif
