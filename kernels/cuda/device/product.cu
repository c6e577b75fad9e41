// Matrix products, for the trunk and the experts. A block multiplies a few tiles by a few tokens, in
// one of two forms that give the same bits:
//   Narrow  up to 8 tokens; each warp takes one segment of one tile, so a small matrix fills the card.
//   Wide    up to 32 tokens; each warp takes a tile and walks along it.
// Warp w works on tile w % tiles. The results are left in shared memory, 16 * tiles for each token.

extern __shared__ uint4 product_memory[];

struct Results {
    float* values;
    u32 stride;
    INLINE float& at(u32 token, u32 row) const { return values[token * stride + row]; }
};

// Each form lays out shared memory as staged activations, then results, as the host has sized it.
struct Narrow {
    static constexpr u32 TOKENS = NARROW_TOKENS;

    static INLINE Results multiply(const Tile& tile, u32 tiles, const Tokens& tokens) {
        const u32 warps = blockDim.x / 32, together = warps / tiles, segments = tokens.segments();
        const auto area = [&](u32 warp) { return (Staged*)product_memory + warp * tokens.count; };
        const Results results = {(float*)area(warps), 16 * tiles};
        for (u32 first = 0; first < segments; first += together) {
            const u32 segment = first + warp() / tiles;
            float s[1][4] = {};
            if (tile.weights && segment < segments) {
                tokens.stage(area(warp()), segment, lane(), 32);
                __syncwarp();
                multiply_segment(s, tile, tokens, segment, area(warp()));
                __syncwarp();
            }
            // The warp's sums take the place of its activations.
            UNROLL for (int c = 0; c < 2; c++) {
                const u32 token = lane() % 4 * 2 + c;
                if (token < tokens.count) ((float2*)area(warp()))[8 * token + lane() / 4] = {s[0][c], s[0][2 + c]};
            }
            __syncthreads();
            for (u32 i = threadIdx.x; i < 16 * tiles * tokens.count; i += blockDim.x) {
                const u32 token = i / (16 * tiles), row = i % (16 * tiles);
                float sum = first ? results.values[i] : 0.0f;
                for (u32 part = 0; part < min(together, segments - first); part++) {
                    sum += ((float*)area(part * tiles + row / 16))[16 * token + row % 16];
                }
                results.values[i] = sum;
            }
            __syncthreads();
        }
        return results;
    }

    // The warps of a tile share out its bytes.
    static INLINE void warm(const Tile& tile, u32 tiles) {
        const u32 parts = blockDim.x / 32 / tiles, share = (tile.bytes / parts + 127) / 128 * 128;
        const u32 start = warp() / tiles * share;
        if (tile.weights && start < tile.bytes) prefetch(tile.weights + start, min(share, tile.bytes - start));
    }
};

struct Wide {
    static constexpr u32 TOKENS = WIDE_TOKENS;
    static constexpr int N = TOKENS / 8;

    static INLINE Results multiply(const Tile& tile, u32, const Tokens& tokens) {
        Staged* staged = (Staged*)product_memory;
        const Results results = {(float*)(staged + TOKENS), WIDE_RESULT_STRIDE};
        float sums[N][4] = {};
        for (u32 segment = 0; segment < tokens.segments(); segment++) {
            tokens.stage(staged, segment, threadIdx.x, 32 * WIDE_TILES);
            __syncthreads();
            float s[N][4] = {};
            if (tile.weights) multiply_segment(s, tile, tokens, segment, staged);
            UNROLL for (int i = 0; i < 4 * N; i++) sums[i / 4][i % 4] += s[i / 4][i % 4];
            __syncthreads();
        }
        UNROLL for (int i = 0; i < 2 * N; i++) {
            const float(&four)[4] = sums[i / 2];
            *(float2*)&results.at(i / 2 * 8 + lane() % 4 * 2 + i % 2, 16 * warp() + lane() / 4 * 2) = {four[i % 2], four[2 + i % 2]};
        }
        __syncthreads();
        return results;
    }

    static INLINE void warm(const Tile&, u32) {}
};

// With `base` added to the matrix's address.
INLINE Tile tile_of(const Weights& matrix, u64 base, u32 index) {
    const u8* weights = (const u8*)(base + matrix.at) + size_t(index) * matrix.tile_bytes;
    return {16 * index < matrix.rows ? weights : nullptr, matrix.type_id, matrix.tile_bytes};
}

// Calls `use(token, row)` for the results of a block whose first row is `first_row` of `rows`.
template <class Use>
INLINE void for_results(u32 tiles, u32 tokens, u32 first_row, u32 rows, Use use) {
    for (u32 i = threadIdx.x; i < 16 * tiles * tokens; i += blockDim.x) {
        if (first_row + i % (16 * tiles) < rows) use(i / (16 * tiles), i % (16 * tiles));
    }
}

// Grid: (blocks of rows, through all the matrices; groups of tokens).
template <class Form>
INLINE void project(const ProjectArgs& a) {
    Weights matrix = a.matrices[0];
    u32 block = blockIdx.x, column = 0;
    UNROLL for (int next = 1; next < 3; next++) {
        const u32 blocks = (matrix.rows + 16 * a.tiles - 1) / (16 * a.tiles);
        if (block < blocks) break;
        block -= blocks, column += matrix.rows, matrix = a.matrices[next];
    }
    const Tile tile = tile_of(matrix, 0, block * a.tiles + warp() % a.tiles);
    Form::warm(tile, a.tiles);
    await_previous_kernel();
    const u32 first = blockIdx.y * Form::TOKENS, first_row = 16 * a.tiles * block;
    const Tokens tokens = {a.input, a.cols, nullptr, 1, first, min(Form::TOKENS, a.tokens - first)};
    const Results results = Form::multiply(tile, a.tiles, tokens);
    for_results(a.tiles, tokens.count, first_row, matrix.rows, [&](u32 token, u32 row) {
        float& out = a.output[size_t(first + token) * a.output_stride + column + first_row + row];
        out = a.accumulates ? fmaf(a.scale, results.at(token, row), out) : results.at(token, row);
    });
}

// Grid: (blocks of rows; any number, which share out the items). The first half of a block's tiles
// are the gate's, and the second half the same rows of up.
template <class Form>
INLINE void gate_up(const ExpertArgs& a) {
    await_previous_kernel();
    const u32 half = a.tiles / 2, mine = warp() % a.tiles, first_row = 16 * half * blockIdx.x;
    for (u32 index = a.bounds[0] + blockIdx.y; index < a.bounds[1]; index += gridDim.y) {
        const Item item = a.items[index];
        const Tile tile = tile_of(mine < half ? a.gate : a.up, item.blob, half * blockIdx.x + mine % half);
        if (!item.pulled) Form::warm(tile, a.tiles);
        const Results results = Form::multiply(tile, a.tiles, {a.input, a.down.rows, a.pairs, a.experts_used, item.first, item.count});
        for (u32 i = 4 * threadIdx.x; i < 16 * half * item.count; i += 4 * blockDim.x) {
            const u32 token = i / (16 * half), row = i % (16 * half);
            if (first_row + row >= a.gate.rows) continue;
            const float4 g = *(float4*)&results.at(token, row), u = *(float4*)&results.at(token, 16 * half + row);
            const float4 hidden = {swiglu(g.x, u.x), swiglu(g.y, u.y), swiglu(g.z, u.z), swiglu(g.w, u.w)};
            emit(a.hidden, size_t(item.first + token) * a.gate.rows + first_row + row, hidden);
        }
        __syncthreads();
    }
}

// Grid: as for `gate_up`, which runs just before it.
template <class Form>
INLINE void down(const ExpertArgs& a) {
    const u32 first_row = 16 * a.tiles * blockIdx.x, mine = a.tiles * blockIdx.x + warp() % a.tiles;
    // The items were complete two kernels ago. Loads through L2 cannot see an older layer's.
    const u32 begin = __ldcg(a.bounds) + blockIdx.y, end = __ldcg(a.bounds + 1);
    if (begin < end && !__ldcg(&a.items[begin].pulled)) Form::warm(tile_of(a.down, __ldcg(&a.items[begin].blob), mine), a.tiles);
    await_previous_kernel();
    for (u32 index = begin; index < end; index += gridDim.y) {
        const Item item = a.items[index];
        const Tokens tokens = {a.hidden, a.gate.rows, nullptr, 1, item.first, item.count};
        const Results results = Form::multiply(tile_of(a.down, item.blob, mine), a.tiles, tokens);
        for_results(a.tiles, item.count, first_row, a.down.rows, [&](u32 token, u32 row) {
            a.rows[size_t(a.pairs[item.first + token]) * a.down.rows + first_row + row] = results.at(token, row);
        });
        __syncthreads();
    }
}

#define BOTH_FORMS(NAME, ARGS)                                                                                   \
    KERNEL __launch_bounds__(32 * NARROW_WARPS, 2) NAME##_narrow(const ARGS a) { NAME<Narrow>(a); }              \
    KERNEL __launch_bounds__(32 * WIDE_TILES, 2) NAME##_wide(const ARGS a) { NAME<Wide>(a); }

BOTH_FORMS(project, ProjectArgs)
BOTH_FORMS(gate_up, ExpertArgs)
BOTH_FORMS(down, ExpertArgs)
