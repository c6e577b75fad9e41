// A vision tower's steps, but for attention.

// Grid: patches.
KERNEL __launch_bounds__(128) tower_patches(const PatchesArgs a) {
    await_previous_kernel();
    const uint2 place = patch_place(blockIdx.x, a.columns);
    const u32 area = a.side * a.side;
    for (u32 at = 2 * threadIdx.x; at < 3 * area; at += 2 * 128) {
        const u32 channel = at / area, y = place.x * a.side + at % area / a.side, x = place.y * a.side + at % a.side;
        const u8* pixel = a.pixels + 3 * (size_t(y) * 2 * a.columns * a.side + x) + channel;
        const float mean = a.mean[channel], deviation = a.deviation[channel];
        store_pair(a.out, size_t(blockIdx.x) * 3 * area + at, (pixel[0] / 255.0f - mean) / deviation,
                   (pixel[3] / 255.0f - mean) / deviation);
    }
}

// Grid: patches.
KERNEL __launch_bounds__(128) tower_positions(const PositionsArgs a) {
    await_previous_kernel();
    const uint2 place = patch_place(blockIdx.x, a.columns);
    const u32 last = a.side - 1, down = 2 * a.rows - 1, across = 2 * a.columns - 1;
    const u32 top = place.x * last / down, left = place.y * last / across;
    const float below = float(place.x * last % down) / down, beside = float(place.y * last % across) / across;
    for (u32 at = threadIdx.x; at < a.width; at += 128) {
        const auto entry = [&](u32 y, u32 x) { return a.table[(min(y, last) * a.side + min(x, last)) * a.width + at]; };
        const auto line = [&](u32 y) { return (1.0f - beside) * entry(y, left) + beside * entry(y, left + 1); };
        a.out[size_t(blockIdx.x) * a.width + at] = (1.0f - below) * line(top) + below * line(top + 1);
    }
}

// Grid: tokens. A warp has one of the token's four patches.
KERNEL __launch_bounds__(128) tower_norm(const LayerNormArgs a) {
    await_previous_kernel();
    const size_t start = size_t(4 * blockIdx.x + warp()) * a.width;
    const float* row = a.input + start;
    float sum = 0.0f, squares = 0.0f;
    for (u32 at = lane(); at < a.width; at += 32) sum += row[at];
    const float mean = warp_sum(sum) / a.width;
    for (u32 at = lane(); at < a.width; at += 32) squares = fmaf(row[at] - mean, row[at] - mean, squares);
    const float scale = 1.0f / sqrtf(warp_sum(squares) / a.width + a.epsilon);
    const auto value = [&](u32 at) { return fmaf((row[at] - mean) * scale, a.weights[at], a.bias[at]); };
    for (u32 at = 2 * lane(); at < a.width; at += 64) store_pair(a.out, start + at, value(at), value(at + 1));
}

INLINE float finish(float x, u32 epilogue) {
    if (epilogue == GELU_TANH) return x * sigmoid(1.5957691f * x * fmaf(0.044715f * x, x, 1.0f));
    if (epilogue == GELU_ERF) return 0.5f * x * (1.0f + erff(0.70710678f * x));
    return x;
}

// A block takes this many values of each row at a time. The padding keeps `ldmatrix` free of bank conflicts.
constexpr u32 SLAB = 32, SLAB_STRIDE = SLAB + 8;

// Grid: (tiles of the matrix's rows; tiles of the input's rows). A warp has 64 rows of the input and 32 of the matrix.
// The next slab is on its way to registers while this one is multiplied.
KERNEL __launch_bounds__(256, 2) tower_linear(const LinearArgs a) {
    // Two slabs, each of the input and of the matrix.
    __shared__ __align__(16) u16 slabs[2][2][LINEAR_TILE][SLAB_STRIDE];
    await_previous_kernel();
    const u32 first_row = blockIdx.y * LINEAR_TILE, first_column = blockIdx.x * LINEAR_TILE;
    const u32 own_row = threadIdx.x / 4, own_start = threadIdx.x % 4 * 8, count = a.depth / SLAB;
    // Rows past the end repeat the last.
    u32 offsets[2][2];
    UNROLL
    for (u32 half = 0; half < 2; half++) {
        offsets[0][half] = min(first_row + own_row + 64 * half, a.rows - 1) * a.depth + own_start;
        offsets[1][half] = min(first_column + own_row + 64 * half, a.columns - 1) * a.depth + own_start;
    }
    uint4 fetched[2][2];
    const auto fetch = [&](u32 turn) {
        const u32 pass = PASSES == 1 ? 0 : turn / count, start = (turn - pass * count) * SLAB;
        const u16* input = a.input.values + left_plane(pass) * a.input.plane + start;
        const u16* matrix = a.matrix.values + right_plane(pass) * a.matrix.plane + start;
        UNROLL
        for (u32 half = 0; half < 2; half++) {
            fetched[0][half] = *(const uint4*)(input + offsets[0][half]);
            fetched[1][half] = *(const uint4*)(matrix + offsets[1][half]);
        }
    };

    const u32 warp_row = warp() / 4 * 64, warp_column = warp() % 4 * 32;
    float sums[4][4][4] = {};
    fetch(0);
    for (u32 turn = 0; turn < PASSES * count; turn++) {
        // The barrier of the turn before came after the last reading of this slab.
        auto& slab = slabs[turn % 2];
        UNROLL
        for (u32 i = 0; i < 4; i++) *(uint4*)&slab[i / 2][own_row + 64 * (i % 2)][own_start] = fetched[i / 2][i % 2];
        __syncthreads();
        if (turn + 1 < PASSES * count) fetch(turn + 1);
        UNROLL
        for (u32 k = 0; k < SLAB; k += 16) {
            const Fragment first = load_fragment(&slab[1][warp_column][k], SLAB_STRIDE);
            const Fragment second = load_fragment(&slab[1][warp_column + 16][k], SLAB_STRIDE);
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                const Fragment input = load_fragment(&slab[0][warp_row + 16 * i][k], SLAB_STRIDE);
                multiply(sums[i][0], sums[i][1], input, first);
                multiply(sums[i][2], sums[i][3], input, second);
            }
        }
    }

    UNROLL
    for (u32 j = 0; j < 4; j++) {
        const u32 column = first_column + warp_column + 8 * j + lane() % 4 * 2;
        if (column >= a.columns) continue;
        const float2 bias = *(const float2*)(a.bias + column);
        UNROLL
        for (u32 i = 0; i < 8; i++) {
            const u32 row = first_row + warp_row + 8 * i + lane() / 4;
            if (row >= a.rows) continue;
            const size_t at = size_t(row) * a.columns + column;
            const float x = finish(sums[i / 2][j][i % 2 * 2] + bias.x, a.epilogue);
            const float y = finish(sums[i / 2][j][i % 2 * 2 + 1] + bias.y, a.epilogue);
            if (a.floats) {
                const float2 before = a.epilogue == ADD ? *(const float2*)(a.floats + at) : float2{0.0f, 0.0f};
                *(float2*)(a.floats + at) = {before.x + x, before.y + y};
            } else {
                store_pair(a.halves, at, x, y);
            }
        }
    }
}
