// A vision tower's attention. Q, K and V are first laid out as f16, [part][head][patch][PADDED], with zeros past
// the head's end.

constexpr u32 PADDED = (HEAD + 15) / 16 * 16;
// The keys that a block takes at a time. The padding keeps `ldmatrix` free of bank conflicts.
constexpr u32 TILE_KEYS = 64, KEY_STRIDE = PADDED + 8;

INLINE size_t head_start(const FullAttentionArgs& a, u32 part, u32 head, u32 patch) {
    return (size_t(part * a.heads + head) * a.patches + patch) * PADDED;
}

// Grid: patches.
KERNEL __launch_bounds__(256) tower_rotate(const FullAttentionArgs a) {
    __shared__ float sines[HEAD / 2], cosines[HEAD / 2];
    await_previous_kernel();
    if (threadIdx.x < HEAD / 2) {
        const uint2 place = patch_place(blockIdx.x, a.columns);
        const float angle = float(threadIdx.x < HEAD / 4 ? place.x : place.y) * a.frequencies[threadIdx.x % (HEAD / 4)];
        sines[threadIdx.x] = sinf(angle), cosines[threadIdx.x] = cosf(angle);
    }
    __syncthreads();
    for (u32 index = 2 * threadIdx.x; index < 3 * a.heads * PADDED; index += 2 * 256) {
        // It counts the heads of all three parts.
        const u32 head = index / PADDED, first = index % PADDED;
        const float* values = a.qkv + (size_t(blockIdx.x) * 3 * a.heads + head) * HEAD;
        const auto value = [&](u32 at) {
            if (at >= HEAD) return 0.0f;
            if (head >= 2 * a.heads) return values[at];
            const float other = at < HEAD / 2 ? -values[at + HEAD / 2] : values[at - HEAD / 2];
            return values[at] * cosines[at % (HEAD / 2)] + other * sines[at % (HEAD / 2)];
        };
        store_pair(a.rotated, head_start(a, 0, head, blockIdx.x) + first, value(first), value(first + 1));
    }
}

INLINE float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

// Grid: (tiles of queries; heads). A warp has 16 queries, of which each lane holds parts of two. It takes the keys a
// tile at a time, with a running softmax. Queries and keys past the end repeat the last.
KERNEL __launch_bounds__(256, 3 - PLANES) tower_attend(const FullAttentionArgs a) {
    // The keys' planes, and then the values'.
    __shared__ __align__(16) u16 tiles[2 * PLANES][TILE_KEYS][KEY_STRIDE];
    await_previous_kernel();
    const u32 head = blockIdx.y, last = a.patches - 1, own_column = lane() % 4 * 2;
    const u32 first_query = blockIdx.x * TILE_QUERIES + 16 * warp() + lane() / 4;
    Fragment queries[PLANES][PADDED / 16];
    UNROLL
    for (u32 plane = 0; plane < PLANES; plane++) {
        UNROLL
        for (u32 k = 0; k < PADDED / 16; k++) {
            const auto words = [&](u32 query) {
                const size_t at = plane * a.rotated.plane + head_start(a, 0, head, min(query, last));
                const u32* row = (const u32*)(a.rotated.values + at + 16 * k + own_column);
                return uint2{row[0], row[4]};
            };
            queries[plane][k] = {words(first_query), words(first_query + 8)};
        }
    }

    // Scores are scaled so that powers of two give their exponentials.
    const float scale = 1.44269504f / sqrtf(float(HEAD));
    float largest[2] = {minus_infinity(), minus_infinity()}, totals[2] = {}, sums[PADDED / 8][4] = {};
    for (u32 first_key = 0; first_key < a.patches; first_key += TILE_KEYS) {
        constexpr u32 CHUNKS = PADDED / 8;
        __syncthreads();
        UNROLL
        for (u32 turn = 0; turn < 2 * PLANES * TILE_KEYS * CHUNKS / 256; turn++) {
            const u32 index = 256 * turn + threadIdx.x;
            const u32 tile = index / (TILE_KEYS * CHUNKS), key = index / CHUNKS % TILE_KEYS, start = index % CHUNKS * 8;
            const size_t at = head_start(a, 1 + tile / PLANES, head, min(first_key + key, last)) + start;
            *(uint4*)&tiles[tile][key][start] =
                *(const uint4*)(a.rotated.values + tile % PLANES * a.rotated.plane + at);
        }
        __syncthreads();

        float scores[TILE_KEYS / 8][4] = {};
        UNROLL
        for (u32 pass = 0; pass < PASSES; pass++) {
            UNROLL
            for (u32 k = 0; k < PADDED / 16; k++) {
                UNROLL
                for (u32 j = 0; j < TILE_KEYS / 16; j++) {
                    const Fragment keys = load_fragment(&tiles[right_plane(pass)][16 * j][16 * k], KEY_STRIDE);
                    multiply(scores[2 * j], scores[2 * j + 1], queries[left_plane(pass)][k], keys);
                }
            }
        }

        UNROLL
        for (u32 row = 0; row < 2; row++) {
            float best = largest[row];
            UNROLL
            for (u32 i = 0; i < TILE_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * row + i % 2];
                score = first_key + i / 2 * 8 + own_column + i % 2 > last ? minus_infinity() : score * scale;
                best = fmaxf(best, score);
            }
            best = row_max(best);
            const float shrink = exp2f(largest[row] - best);
            largest[row] = best, totals[row] *= shrink;
            UNROLL
            for (u32 i = 0; i < TILE_KEYS / 4; i++) {
                float& score = scores[i / 2][2 * row + i % 2];
                score = exp2f(score - best);
                totals[row] += score;
            }
            UNROLL
            for (u32 i = 0; i < PADDED / 4; i++) sums[i / 2][2 * row + i % 2] *= shrink;
        }

        UNROLL
        for (u32 j = 0; j < TILE_KEYS / 16; j++) {
            const auto pair = [&](u32 half, u32 row) {
                return to_pair(scores[2 * j + half][2 * row], scores[2 * j + half][2 * row + 1]);
            };
            const Pair pairs[2][2] = {{pair(0, 0), pair(1, 0)}, {pair(0, 1), pair(1, 1)}};
            UNROLL
            for (u32 pass = 0; pass < PASSES; pass++) {
                const u32 plane = left_plane(pass);
                const Fragment weights = {{pairs[0][0].planes[plane], pairs[0][1].planes[plane]},
                                          {pairs[1][0].planes[plane], pairs[1][1].planes[plane]}};
                UNROLL
                for (u32 k = 0; k < PADDED / 16; k++) {
                    const u16* corner = &tiles[PLANES + right_plane(pass)][16 * j][16 * k];
                    multiply(sums[2 * k], sums[2 * k + 1], weights, load_transposed(corner, KEY_STRIDE));
                }
            }
        }
    }

    UNROLL
    for (u32 row = 0; row < 2; row++) {
        const float inverse = 1.0f / team_sum<4>(totals[row]);
        const u32 query = first_query + 8 * row;
        UNROLL
        for (u32 i = 0; i < HEAD / 8; i++) {
            const size_t at = (size_t(query) * a.heads + head) * HEAD + 8 * i + own_column;
            if (query <= last) store_pair(a.out, at, sums[i][2 * row] * inverse, sums[i][2 * row + 1] * inverse);
        }
    }
}
