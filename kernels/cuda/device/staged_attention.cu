// Attention for a large window, where a warp's registers can hold 16 queries' results. The block stages each page in
// shared memory, piece by piece, and each warp multiplies all of it by its own queries. So a page is read once for many
// queries, and the softmax's weights never leave the registers. Every sum runs in the order of `Attender`'s.

#if STAGES_PAGES
// A piece is this many dimensions of all of a page's positions: first those of K, and then those of V.
constexpr u32 PIECE_SIZE = HEAD_SIZE % 64 ? 32 : 64, HALF_PIECES = HEAD_SIZE / PIECE_SIZE;
constexpr u32 STAGED_PIECES = 3, WHOLE_THREADS = 2 * WHOLE_QUERIES;

// Its cells as f16, in eights.
struct Piece {
    uint4 eights[PIECE_SIZE * PAGE_TOKENS / 8];
};

// The same place in shared memory, but the compiler cannot take its address apart. Constants that are added to it then
// go into the loads, where otherwise each load would get a register and a multiplication for its address.
template <class T>
INLINE T* opaque(T* place) {
    u32 address = __cvta_generic_to_shared(place);
    asm("" : "+r"(address));
    return (T*)__cvta_shared_to_generic(address);
}

// The row of a piece that is column g of the n-th product. In this order a lane gets eight neighbouring results: the
// weights that it must give to the product with V, and then values that it can quantize with three other lanes.
INLINE u32 row_of(u32 n, u32 g) { return n / 4 * 32 + g / 2 * 8 + n % 4 * 2 + g % 2; }

// A piece of K has a row for each position, and one of V for each dimension.
template <bool IS_VALUES>
struct PieceLayout {
    static constexpr u32 ROW_EIGHTS = (IS_VALUES ? PAGE_TOKENS : PIECE_SIZE) / 8, TURNS = ROW_EIGHTS > 4 ? 2 : 1;
    // A thread stages the same eight of a row, and of EACH - 1 rows further on.
    static constexpr u32 EACH = PIECE_SIZE * PAGE_TOKENS / 8 / WHOLE_THREADS, ROW_STEP = WHOLE_THREADS / ROW_EIGHTS;
    static INLINE u32 own_row() { return threadIdx.x / ROW_EIGHTS; }
    static INLINE u32 own_eight() { return threadIdx.x % ROW_EIGHTS; }
    static INLINE uint4* own_place(Piece& piece, u32 i) {
        return opaque(piece.eights + index(own_row(), own_eight())) + i * WHOLE_THREADS;
    }

    // In odd rows, neighbouring chunks of 32 cells change places, so that two rows lie in different banks.
    static INLINE u32 index(u32 row, u32 eight) { return row * ROW_EIGHTS + (eight ^ row % TURNS * 4); }

    // Starts to copy the page's piece. V reads as zero from position `valid` on, since stale cells may hold NaN. Int8
    // cells fill half of their place, and the other half gets scales: of four rows of K, or of half of V's eight.
    static INLINE void stage(Piece& to, const Page& page, u32 piece, int valid) {
        constexpr u32 ROW_CELLS = IS_VALUES ? PAGE_TOKENS : HEAD_SIZE;
        const auto valid_bytes = [&](int first, int count) {
            return 2 * (IS_VALUES ? min(max(valid - first, 0), count) : count);
        };
        const Stored* from = (IS_VALUES ? page.values() : page.keys()) + (own_row() * ROW_CELLS + 8 * own_eight());
        from += piece * PIECE_SIZE * (IS_VALUES ? PAGE_TOKENS : 1);
        UNROLL
        for (u32 i = 0; i < EACH; i++) {
            start_copy<sizeof(Eight)>(own_place(to, i), from + i * ROW_STEP * ROW_CELLS,
                                      KV_INT8 ? sizeof(Eight) : valid_bytes(8 * own_eight(), 8));
            if (!KV_INT8 || IS_VALUES && i >= 2) continue;
            const u32 first = IS_VALUES ? 8 * own_eight() + 4 * i : own_row() / 4 * 4 + i * ROW_STEP;
            start_copy<8>(&own_place(to, i)->z, (IS_VALUES ? page.value_scales() : page.key_scales()) + first,
                          valid_bytes(first, 4));
        }
    }

    // Turns the int8 cells that the thread has staged into f16.
    static INLINE void widen_own(Piece& piece) {
#if KV_INT8
        uint4 staged[EACH];
        UNROLL
        for (u32 i = 0; i < EACH; i++) staged[i] = *own_place(piece, i);
        UNROLL
        for (u32 i = 0; i < EACH; i++) {
            const uint4 scales = IS_VALUES
                                     ? uint4{staged[0].z, staged[0].w, staged[1].z, staged[1].w}
                                     : four_of(__byte_perm(staged[i].z, staged[i].w, 0x1010 + own_row() % 4 * 0x2222));
            *own_place(piece, i) = cells_of({staged[i].x, staged[i].y}, scales);
        }
#endif
    }

    // The lane's eight cells of a chunk of the n-th product.
    static INLINE uint4 cells(const Piece& from, u32 n, u32 chunk) {
        const uint4* own = opaque(from.eights + index(row_of(0, lane() / 4), chunk % TURNS * 4 + lane() % 4));
        return own[row_of(n, 0) * ROW_EIGHTS + chunk / TURNS * TURNS * 4];
    }
};

// The ring through which a tile's pages pass. All threads call its functions together.
struct PieceRing {
    const Queries& queries;
    Piece* const pieces;
    // The split that is being staged, its page, and the page after it.
    u32 split;
    Page page, next_page;
    // The places in the ring of the next piece to stage, and to use.
    u32 staged = 0, used = 0;

    INLINE PieceRing(const Queries& queries, Piece* pieces)
        : queries(queries),
          pieces(pieces),
          split(queries.first_split()),
          page(page_at(split)),
          next_page(page_at(split + 1)) {
        UNROLL
        for (u32 number = 0; number < STAGED_PIECES - 1; number++) stage(number);
    }

    INLINE Page page_at(u32 split) const { return queries.page(min(split, queries.last_split())); }
    static INLINE u32 behind(u32 place) { return place == STAGED_PIECES - 1 ? 0 : place + 1; }

    // `number` counts within a page, and is known when compiling.
    INLINE void stage(u32 number) {
        const int valid = queries.position(queries.tile.queries) + 1 - split * PAGE_TOKENS;
        if (valid > 0 && number < HALF_PIECES) PieceLayout<false>::stage(pieces[staged], page, number, valid);
        if (valid > 0 && number >= HALF_PIECES)
            PieceLayout<true>::stage(pieces[staged], page, number - HALF_PIECES, valid);
        end_copy_group();
        staged = behind(staged);
        if (number == 2 * HALF_PIECES - 1) page = next_page, next_page = page_at(++split + 1);
    }

    // Waits for the piece, and stages another in the place of the one before.
    INLINE const Piece& take(u32 number) {
        Piece& piece = pieces[used];
        await_copy_groups<STAGED_PIECES - 2>();
        number < HALF_PIECES ? PieceLayout<false>::widen_own(piece) : PieceLayout<true>::widen_own(piece);
        // Warps with and without queries come here by different ways.
        __barrier_sync(0);
        stage((number + STAGED_PIECES - 1) % (2 * HALF_PIECES));
        used = behind(used);
        return piece;
    }

    // For a warp that has no queries, and only helps to stage.
    INLINE void take_all() {
        NO_UNROLL
        for (u32 splits = queries.first_split(); splits <= queries.last_split(); splits++) {
            UNROLL
            for (u32 number = 0; number < 2 * HALF_PIECES; number++) take(number);
        }
    }
};

// A warp's 16 queries. The lane serves two of them, i = 0 and 1.
struct WarpAttender {
    static constexpr u32 KEY_CHUNKS = PAGE_TOKENS / 32;
    // The queries stay in registers, where those have room.
    static constexpr bool HOLDS_QUERIES = HEAD_SIZE <= 128;
    using Scores = float[PAGE_TOKENS / 8][4];
    using Weights = uint4[2][KEY_CHUNKS];

    const Queries& queries;
    const uint4* query_cells[2];
    uint4 held[2][HEAD_SIZE / 32];
    Softmax softmax[2];
    float values[HEAD_SIZE / 8][4] = {};

    static INLINE u32 row(int i) { return 16 * warp() + 8 * i + lane() / 4; }

    INLINE WarpAttender(const Queries& queries) : queries(queries) {
        UNROLL
        for (int i = 0; i < 2; i++) {
            query_cells[i] = (const uint4*)queries.cells(row(i)) + lane() % 4;
            UNROLL
            for (u32 chunk = 0; chunk < HEAD_SIZE / 32 && HOLDS_QUERIES; chunk++)
                held[i][chunk] = query_cells[i][4 * chunk];
        }
    }

    INLINE void score(Scores& scores, PieceRing& ring) const {
        constexpr u32 CHUNKS = PIECE_SIZE / 32;
        UNROLL
        for (u32 number = 0; number < HALF_PIECES; number++) {
            uint4 rows[2][CHUNKS];
            UNROLL
            for (u32 i = 0; i < 2 * CHUNKS; i++) {
                const u32 chunk = number * CHUNKS + i / 2;
                rows[i % 2][i / 2] = HOLDS_QUERIES ? held[i % 2][chunk] : settled(query_cells[i % 2][4 * chunk]);
            }
            const Piece& piece = ring.take(number);
            UNROLL
            for (u32 i = 0; i < CHUNKS * PAGE_TOKENS / 8; i++) {
                const u32 chunk = i / (PAGE_TOKENS / 8), n = i % (PAGE_TOKENS / 8);
                mma_32_f16(scores[n], rows[0][chunk], rows[1][chunk], PieceLayout<false>::cells(piece, n, chunk));
            }
        }
    }

    // Most splits are seen whole by every query.
    INLINE void mask(Scores& scores, u32 start) const {
        if (queries.sees(0, start + PAGE_TOKENS - 1) && queries.sees(queries.tile.queries, start)) return;
        UNROLL
        for (u32 cell = 0; cell < PAGE_TOKENS / 2; cell++) {
            if (!queries.sees(row(cell / 2 % 2), start + row_of(cell / 4, lane() % 4 * 2 + cell % 2)))
                scores[cell / 4][cell % 4] = minus_infinity();
        }
    }

    // Makes query i's weights, and returns its top.
    static INLINE float weigh(uint4 (&weights)[KEY_CHUNKS], const Scores& scores, int i) {
        float top = minus_infinity();
        UNROLL
        for (u32 n = 0; n < PAGE_TOKENS / 8; n++) top = fmaxf(top, fmaxf(scores[n][2 * i], scores[n][2 * i + 1]));
        UNROLL
        for (int step = 1; step < 4; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
        // A query that sees none of the split gets weights of zero.
        const float base = top == minus_infinity() ? 0.0f : top;
        const auto two = [&](u32 n) {
            return to_two_f16(power_of_two(scores[n][2 * i] - base), power_of_two(scores[n][2 * i + 1] - base));
        };
        UNROLL
        for (u32 chunk = 0; chunk < KEY_CHUNKS; chunk++)
            weights[chunk] = {two(4 * chunk), two(4 * chunk + 1), two(4 * chunk + 2), two(4 * chunk + 3)};
        return top;
    }

    INLINE void merge_softmax(const Weights& weights, const float (&tops)[2]) {
        float totals[4] = {};
        UNROLL
        for (u32 chunk = 0; chunk < KEY_CHUNKS; chunk++)
            mma_32_f16(totals, weights[0][chunk], weights[1][chunk], four_of(F16_ONES));
        UNROLL
        for (int i = 0; i < 2; i++) softmax[i].merge_if_seen(tops[i], totals[2 * i]);
    }

    INLINE void add_split(PieceRing& ring, u32 split) {
        Scores scores = {};
        score(scores, ring);
        mask(scores, split * PAGE_TOKENS);
        Weights weights;
        UNROLL
        for (u32 number = 0; number < HALF_PIECES; number++) {
            constexpr u32 N = PIECE_SIZE / 8;
            const Piece& piece = ring.take(HALF_PIECES + number);
            // Behind the barrier, the exponentials can run beside the first products.
            if (number == 0) merge_softmax(weights, {weigh(weights[0], scores, 0), weigh(weights[1], scores, 1)});
            float sums[N][4] = {};
            UNROLL
            for (u32 i = 0; i < KEY_CHUNKS * N; i++) {
                mma_32_f16(sums[i % N], weights[0][i / N], weights[1][i / N],
                           PieceLayout<true>::cells(piece, i % N, i / N));
            }
            UNROLL
            for (u32 cell = 0; cell < 4 * N; cell++) {
                float& value = values[number * N + cell / 4][cell % 4];
                value = softmax[cell / 2 % 2].weighted(value, sums[cell / 4][cell % 4]);
            }
        }
    }

    INLINE void finish() const {
        UNROLL
        for (int i = 0; i < 2; i++) {
            if (row(i) >= queries.tile.queries) continue;
            UNROLL
            for (u32 block = 0; block < HEAD_SIZE / 32; block++) {
                float eight[8];
                UNROLL
                for (u32 cell = 0; cell < 8; cell++) eight[cell] = values[4 * block + cell / 2][2 * i + cell % 2];
                const u32 index = queries.head(row(i)) * HEAD_SIZE + 32 * block + lane() % 4 * 8;
                emit_attended(queries.a, queries.token(row(i)), index, eight, softmax[i].top, softmax[i].total);
            }
        }
    }
};

KERNEL __launch_bounds__(WHOLE_THREADS) attend_whole(const AttentionArgs a) {
    __shared__ Piece pieces[STAGED_PIECES];
    await_previous_kernel();
    const Queries queries = whole_queries(a);
    if (!queries.tile.queries) return;
    PieceRing ring(queries, pieces);
    if (16 * warp() >= queries.tile.queries) return ring.take_all();
    WarpAttender attender(queries);
    NO_UNROLL
    for (u32 split = queries.first_split(); split <= queries.last_split(); split++) attender.add_split(ring, split);
    attender.finish();
}
#endif
