// Sparse attention reads only the positions that a token sees: its chosen blocks in ascending order, and then its
// unfinished one. Their ranks in that order stand in for positions, so 128 of them are a KV split.

static_assert(!LATENT && !SLIDING_WINDOW);

// Where the positions of one split lie. A position's V is PAGE_CELLS behind its K.
struct Gathered {
    const Stored* keys[PAGE_TOKENS];
    alignas(16) u16 key_scales[PAGE_TOKENS], value_scales[PAGE_TOKENS];

    // Each thread finds one rank. Those past the token's last repeat it, and get no weight.
    INLINE void find(const AttentionArgs& a, u32 token, const Token& at, u32 kv_head, u32 split) {
        const u32 rank = min(split * PAGE_TOKENS + threadIdx.x, last_rank(at.position));
        const u32 complete = (at.position + 1) / BLOCK_TOKENS, nth = rank / BLOCK_TOKENS;
        const u32 block = complete <= CHOSEN_BLOCKS ? nth
                          : nth < CHOSEN_BLOCKS     ? a.chosen[size_t(token) * CHOSEN_BLOCKS + nth]
                                                    : complete;
        const u32 position = block * BLOCK_TOKENS + rank % BLOCK_TOKENS, offset = position % PAGE_TOKENS;
        const Page page = page_of(a, a.pages[at.pages + position / PAGE_TOKENS], kv_head);
        keys[threadIdx.x] = page.keys() + offset * HEAD_SIZE;
        if (KV_INT8) {
            key_scales[threadIdx.x] = __ldcg(page.key_scales() + offset);
            value_scales[threadIdx.x] = __ldcg(page.value_scales() + offset);
        }
        __syncthreads();
    }
};

#if KV_F32
// A warp's quarter of a split's K or V, as the right side of a product; see `Columns`.
template <bool IS_VALUES>
struct GatheredColumns {
    static constexpr int DEPTH = IS_VALUES ? PAGE_TOKENS : HEAD_SIZE, N = PAGE_CELLS / DEPTH / 32;
    const Gathered& from;

    INLINE GatheredColumns(const Gathered& from) : from(from) {}

    INLINE void multiply(float (&c)[1][N][4], const SharedRow<DEPTH>* rows) const {
        NO_UNROLL
        for (u32 k = 0; k < DEPTH; k++) {
            UNROLL
            for (int i = 0; i < 4 * N; i++) {
                const u32 column = 8 * (N * warp() + i / 4) + lane() % 4 * 2 + i % 2;
                const float stored = IS_VALUES ? from.keys[k][PAGE_CELLS + cell_index(true, 0, column)]
                                               : from.keys[column][cell_index(false, 0, k)];
                c[0][i / 4][i % 4] = fmaf(rows[i / 2 % 2 * 8 + lane() / 4][k], stored, c[0][i / 4][i % 4]);
            }
        }
    }
};
#else
// Loads COUNT neighbouring cells into words, in as few steps as can be.
template <int COUNT>
INLINE void load_cells(u32* to, const Stored* from) {
    constexpr int BYTES = COUNT * sizeof(Stored);
    static_assert((BYTES & BYTES - 1) == 0);
    if constexpr (BYTES >= 16) {
        UNROLL
        for (int i = 0; i < BYTES / 16; i++) {
            const uint4 words = __ldcg((const uint4*)from + i);
            to[4 * i] = words.x, to[4 * i + 1] = words.y, to[4 * i + 2] = words.z, to[4 * i + 3] = words.w;
        }
    } else if constexpr (BYTES == 8) {
        const uint2 words = __ldcg((const uint2*)from);
        to[0] = words.x, to[1] = words.y;
    } else {
        to[0] = BYTES == 4 ? __ldcg((const u32*)from) : BYTES == 2 ? __ldcg((const u16*)from) : __ldcg((const u8*)from);
    }
}

// A warp's quarter of a split's K or V, as the right side of a product; see `Columns`. A lane holds a quarter of each
// of four positions' K, or a 32nd of each of 32 positions' V.
template <bool IS_VALUES>
struct GatheredColumns {
    static constexpr int DEPTH = IS_VALUES ? PAGE_TOKENS : HEAD_SIZE, N = PAGE_CELLS / DEPTH / 32;
    static constexpr int POSITIONS = IS_VALUES ? 32 : 4, CELLS = HEAD_SIZE / POSITIONS;
    const Gathered& from;
    u32 words[POSITIONS][(CELLS + WORD_CELLS - 1) / WORD_CELLS];

    // The split's position that the lane holds as its i-th.
    static INLINE u32 position(int i) {
        return IS_VALUES ? i / 8 * 32 + lane() % 4 * 8 + i % 8 : 32 * warp() + 8 * i + lane() / 4;
    }

    INLINE GatheredColumns(const Gathered& from) : from(from) {
        UNROLL
        for (int i = 0; i < POSITIONS; i++) {
            const Stored* key = from.keys[position(i)];
            if constexpr (IS_VALUES) {
                load_cells<CELLS>(words[i], key + PAGE_CELLS + (8 * warp() + lane() / 4) * CELLS);
            } else {
                UNROLL
                for (int piece = 0; piece < CELLS / PIECE_CELLS; piece++) {
                    load_cells<PIECE_CELLS>(words[i] + piece * PIECE_CELLS / WORD_CELLS,
                                            key + (4 * piece + lane() % 4) * PIECE_CELLS);
                }
            }
        }
    }

    // Cells 2j and 2j + 1, as f16, of those that the lane gives to product n.
    INLINE u32 pair(int n, int j) const {
        if constexpr (IS_VALUES) {
            return pair_cells(words[2 * j], words[2 * j + 1], n, *(const u32*)&from.value_scales[position(2 * j)]);
        } else {
            const u32 word = words[n][2 * j / WORD_CELLS];
            return KV_INT8 ? widen(word, j % 2 ? 0x4342 : 0x4140, 0x10001u * from.key_scales[position(n)]) : word;
        }
    }

    INLINE void multiply(float (&c)[1][N][4], const SharedRow<DEPTH>* rows) const {
        UNROLL
        for (int step = 0; step < DEPTH / 16; step++) {
            const Cell* cells = &rows[lane() / 4][step / 2 * 32 + lane() % 4 * 8 + step % 2 * 4];
            const uint2 row = settled(*(const uint2*)cells),
                        below = settled(*(const uint2*)((const u8*)cells + 8 * sizeof(rows[0])));
            UNROLL
            for (int n = 0; n < N; n++) mma_16_f16(c[0][n], row, below, {pair(n, 2 * step), pair(n, 2 * step + 1)});
        }
    }
};
#endif

// A block takes up to 16 of one token's queries. Grid: (parts, which are one for each split or one for all; tiles of a
// group, for each KV head; tokens).
KERNEL __launch_bounds__(128, 2) attend_chosen(const AttentionArgs a) {
    __shared__ Attender<1>::Shared shared;
    __shared__ Gathered gathered;
    admit_next_kernel();
    const u32 token = blockIdx.z, kv_head = blockIdx.y % KV_HEADS, first = blockIdx.y / KV_HEADS * 16;
    const Token at = a.tokens[token];
    const QueryTile tile = {token, last_rank(at.position), at.pages, first, min(16u, GROUP - first)};
    Attender<1> attender = {{a, tile, kv_head}, shared};
    await_previous_kernel();
    if (blockIdx.x > tile.position / PAGE_TOKENS) return;
    attender.load_queries();
    NO_UNROLL
    for (u32 split = blockIdx.x; split <= tile.position / PAGE_TOKENS; split += gridDim.x) {
        gathered.find(a, token, at, kv_head, split);
        const GatheredColumns<false> keys(gathered);
        if (Attender<1>::LOADS_BOTH) {
            const GatheredColumns<true> values(gathered);
            attender.weigh(keys, split * PAGE_TOKENS);
            attender.add_values(values);
        } else {
            attender.weigh(keys, split * PAGE_TOKENS);
            attender.add_values(GatheredColumns<true>(gathered));
        }
    }
    attender.flush(blockIdx.x);
}
