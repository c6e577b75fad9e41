// Matrix products, for the trunk and the experts. A block multiplies some tiles by a few tokens, in
// one of four forms that give the same bits:
//   SmallGemm  up to 8 tokens; a warp takes one segment of one tile. See small_gemm.cuh.
//   Gemv       the same for a window of one token, with nothing to look up or to keep for a next one.
//   RunGemm    a SmallGemm whose warps take several tiles, for a matrix that fills the card many times over.
//   Gemm       many tokens; a warp walks along its tiles. See gemm.cuh, and for float weights float_gemm.cuh.
// One compilation unit has one step (project, gate_up or down) in all forms.
//
// A wait for memory takes half a microsecond, and small windows are made of little else. So a kernel asks for
// all that it can at once, and as early as it may.

// A form's `multiply` gets the block's tiles from `tile_at`, and calls `before_input` as late as it can. Afterwards,
// and until the next barrier, `four` gives a token's results for four rows, and `one` for one. A block's `tiles` are a
// power of two.

// A matrix's tile, with `base` added to the matrix's address.
INLINE Tile tile_of(const Weights& matrix, u64 base, u32 index) {
    const u8* weights = (const u8*)(base + matrix.at) + size_t(index) * matrix.tile_bytes;
    return {16 * index < matrix.rows ? weights : nullptr, matrix.type_id, matrix.tile_bytes,
            (matrix.rows + 15) / 16 - index};
}

// Calls `use(token, row)` for each N of a block's rows, if they are among the first `rows`.
template <u32 N, class Use>
INLINE void for_rows(u32 block_rows, u32 tokens, u32 rows, Use use) {
    NO_UNROLL
    for (u32 i = N * threadIdx.x; i < block_rows * tokens; i += N * blockDim.x) {
        if ((i & block_rows - 1) < rows) use(i >> log_2(block_rows), i & block_rows - 1);
    }
}

// Grid: (blocks of rows, through all the matrices; groups of tokens; heads).
template <class Form, class Before>
INLINE void project(const ProjectArgs& a, const Activations& input, Before before_input) {
    __shared__ typename Form::Shared shared;
    const u32 tiles = Form::tiles(a.blocking), block_rows = 16 * tiles;
    admit_next_kernel();
    Weights matrix = a.matrices[0];
    float* output = a.outputs[0];
    const float* bias = a.biases[0];
    u32 block = blockIdx.x;
    UNROLL
    for (int next = 1; next < MOST_MATRICES; next++) {
        const u32 blocks = matrix.rows + block_rows - 1 >> log_2(block_rows);
        if (block < blocks) break;
        block -= blocks, matrix = a.matrices[next], output = a.outputs[next], bias = a.biases[next];
    }
    const u32 first = blockIdx.y * a.block_tokens, rows = matrix.rows - block_rows * block;
    const Tokens tokens = {input, nullptr, 1, first, Form::TOKENS == 1 ? 1 : min(a.block_tokens, a.tokens - first)};
    const u64 head_at = u64(own_head()) * (matrix.rows / 16) * matrix.tile_bytes;
    const auto tile_at = [&](u32 index) { return tile_of(matrix, head_at, block * tiles + index); };
    // A small GEMM's weights come to L2 while the kernel before runs.
    if (Form::TOKENS == SMALL_TOKENS && warp() < tiles && tile_at(warp()).weights)
        prefetch(tile_at(warp()).weights, matrix.tile_bytes);
    Form::multiply(shared, a.blocking, tile_at, tokens, before_input);
    for_rows<4>(block_rows, tokens.count, rows, [&](u32 token, u32 row) {
        // A vocabulary's size may be odd, so rows are stored one by one.
        float* out = output + (size_t(first + token) * max(a.branches, u32(HEADS)) + own_head()) * matrix.rows +
                     block_rows * block + row;
        float4 four = Form::four(shared, token, row);
        if (BIASED && bias) {
            const auto bias_of = [&](u32 i) { return bias[block_rows * block + min(row + i, rows - 1)]; };
            four = four + float4{bias_of(0), bias_of(1), bias_of(2), bias_of(3)};
        }
        const float values[4] = {four.x, four.y, four.z, four.w};
        UNROLL
        for (u32 i = 0; i < 4; i++)
            if (!a.branches && row + i < rows) out[i] = values[i];
        NO_UNROLL
        for (u32 branch = 0; branch < a.branches; branch++) {
            float4& x = *(float4*)(out + branch * matrix.rows);
            x = add_scaled(x, a.injections ? a.scale * a.injections[(first + token) * a.branches + branch] : a.scale,
                           four);
        }
    });
}

template <class Form>
INLINE void project(const ProjectArgs& a) {
    project<Form>(a, a.input, [] { await_previous_kernel(); });
}

#if NORMS_INPUT
// A norm of one token and the float products that follow it, such as a router's. Each block works out the norm for
// itself, and leaves a part of it in `input` for later kernels.
KERNEL __launch_bounds__(32 * GEMV_WARPS) norm_and_project_gemv(const ProjectArgs a) {
    using Input = BlockRow<COLS, 32 * GEMV_WARPS>;
    __shared__ float4 normed[COLS / 4];
    const Input weights = Input::at(a.norm.weights);
    project<Gemv>(a, {nullptr, (float*)normed}, [&] {
        await_previous_kernel();
        const Input x = Input::at(a.before_norm);
        x.times(x.gain(a.norm.epsilon), weights).store((float*)normed);
        __barrier_sync(0);
    });
    // The blocks' last warps begin, since their first store the products.
    const u32 nth_warp = (GEMV_WARPS - 1 - warp()) * gridDim.x + blockIdx.x;
    for (u32 i = 32 * nth_warp + lane(); i < COLS / 4; i += grid_threads()) emit(a.input, 4 * i, normed[i]);
}
#endif

// The blob of an item whose prefetch is under way. If the copy is overdue, the warp reads the store instead.
INLINE u64 await_prefetch(const Prefetches& prefetches, const Item& item) {
    const Prefetch& place = prefetches.places[item.prefetch - 1];
    const u32 number = __ldcg(&place.number);
    const u64 blob = __ldcg(&place.blob), deadline_ns = __ldcg(&place.deadline_ns);
    while (!__all_sync(ALL_LANES, int(load_acquire(&prefetches.landed) - number) >= 0)) {
        if (__any_sync(ALL_LANES, clock_ns() > deadline_ns)) return item.blob;
        __nanosleep(500);
    }
    return blob;
}

// Calls `use(item, block of rows)` for each of this block's items. An MLP has no list: its items are the tokens in
// order. Loads go through L2, so that even before `await_previous_kernel` they cannot see an older layer's items.
template <class Form, class Use>
INLINE void for_items(const ExpertArgs& a, Use use) {
    // A GEMM has no registers to spare, and its windows seldom pull and never prefetch.
    constexpr bool IS_SMALL = Form::TOKENS <= SMALL_TOKENS;
    const auto item_at = [&](u32 index) -> Item {
        if (!a.items) return {a.blob, index * Form::TOKENS, u16(min(Form::TOKENS, a.tokens - index * Form::TOKENS))};
        const uint4 words = __ldcg((const uint4*)(a.items + index));
        return {u64(words.y) << 32 | words.x, words.z, u16(words.w), u16(words.w >> 16)};
    };
    // A block mostly starts with this item, so it is asked for together with the bounds.
    Item item = item_at(blockIdx.y);
    const u32 begin = a.items ? __ldcg(a.bounds) : 0,
              end = a.items ? __ldcg(a.bounds + 1) : (a.tokens + Form::TOKENS - 1) / Form::TOKENS;
    u32 index = begin + blockIdx.y, block = blockIdx.x;
    // Blocks start in order. So with a pull, the items take turns: the link is then busy while the hits are computed.
    if (const u32 items = IS_SMALL && a.interleaved ? __ldcg(a.interleaved) : 0; blockIdx.y < items) {
        const u32 nth = blockIdx.y * gridDim.x + blockIdx.x;
        index = nth % items, block = nth / items;
    }
    NO_UNROLL
    for (; index < end; index += gridDim.y) {
        if (index != blockIdx.y) item = item_at(index);
        if (IS_SMALL && item.prefetch) item.blob = await_prefetch(*a.prefetches, item);
        use(item, block);
        // For a GEMV, the grid has blocks for every item.
        if (Form::TOKENS == 1) break;
        __syncthreads();
    }
}

// An MLP's hidden value, as docs/numerics.md has it. The limits are comparisons, so that a NaN stays one.
INLINE float activate(float gate, float up) {
    if (ACTIVATION == CLAMPED_SWIGLU) {
        gate = gate > 7.0f ? 7.0f : gate;
        up = (up < -7.0f ? -7.0f : up > 7.0f ? 7.0f : up) + 1.0f;
    }
    const float exponent = ACTIVATION == GEGLU            ? gate * fmaf(gate * gate, 0.071354814f, 1.5957692f)
                           : ACTIVATION == CLAMPED_SWIGLU ? 1.702f * gate
                                                          : gate;
    return gate / (1.0f + expert_exp(-exponent)) * up;
}

// A bias for each row of gate, of up and of down.
INLINE const float* biases_of(const ExpertArgs& a, const Item& item) { return (const float*)(item.blob + a.biases_at); }

// Grid: (blocks of rows; any number, which share out the items). The first half of a block's tiles
// are the gate's, and the second half the same rows of up.
template <class Form>
INLINE void gate_up(const ExpertArgs& a) {
    __shared__ typename Form::Shared shared;
    const u32 half = Form::tiles(a.blocking) / 2, block_rows = 16 * half;
    // A shared expert runs beside the routed ones. Their `gate_up` admits it, by when its input is complete; the
    // fence drops what L1 may have kept of an earlier one.
    a.beside_routed ? (admit_next_kernel(), __threadfence()) : await_previous_kernel();
    for_items<Form>(a, [&](const Item& item, u32 block) {
        const u32 first_row = block_rows * block;
        const auto tile_at = [&](u32 index) {
            return tile_of(index < half ? a.gate : a.up, item.blob, half * block + (index & half - 1));
        };
        const Tokens single = {a.input, nullptr, 1, 0, 1},
                     listed = {a.input, a.pairs, a.experts_used, item.first, item.count};
        Form::multiply(shared, a.blocking, tile_at, Form::TOKENS == 1 ? single : listed, [] {});
        // A small GEMM's block has threads to spare.
        constexpr u32 N = Form::TOKENS <= SMALL_TOKENS ? 1 : 4;
        for_rows<N>(block_rows, item.count, a.gate.rows - first_row, [&](u32 token, u32 row) {
            float hidden[N];
            UNROLL
            for (u32 i = 0; i < N; i++) {
                float gate = Form::one(shared, token, row + i), up = Form::one(shared, token, block_rows + row + i);
                const float* bias = biases_of(a, item) + first_row + row + i;
                if (BIASED) gate += bias[0], up += bias[a.gate.rows];
                hidden[i] = activate(gate, up);
            }
            emit(a.hidden, size_t(item.first + token) * a.gate.rows + first_row + row, hidden);
        });
    });
    if (a.beside_routed) await_previous_kernel();
}

// Grid: as for `gate_up`.
template <class Form>
INLINE void down(const ExpertArgs& a) {
    __shared__ typename Form::Shared shared;
    __shared__ u32 targets[Form::TOKENS];
    const u32 tiles = Form::tiles(a.blocking);
    admit_next_kernel();
    // `gate_up` admits this kernel only once the items are complete.
    for_items<Form>(a, [&](const Item& item, u32 block) {
        const u32 first_row = 16 * tiles * block;
        const u32 target =
            a.pairs && threadIdx.x < item.count ? __ldcg(a.pairs + item.first + threadIdx.x) : item.first + threadIdx.x;
        const auto tile_at = [&](u32 index) { return tile_of(a.down, item.blob, tiles * block + index); };
        Form::multiply(shared, a.blocking, tile_at, {a.hidden, nullptr, 1, item.first, item.count}, [&] {
            if (threadIdx.x < item.count) targets[threadIdx.x] = target;
            await_previous_kernel();
        });
        for_rows<4>(16 * tiles, item.count, a.down.rows - first_row, [&](u32 token, u32 row) {
            float4 four = Form::four(shared, token, row);
            if (BIASED) four = four + *(const float4*)(biases_of(a, item) + 2 * a.gate.rows + first_row + row);
            *(float4*)(a.rows + size_t(targets[token]) * a.down.rows + first_row + row) = four;
        });
    });
    await_previous_kernel();
}

#define JOIN(A, B) A##B
#define NAMED(STEP, FORM) JOIN(STEP, FORM)

KERNEL __launch_bounds__(32 * GEMV_WARPS, GEMV_BLOCKS) NAMED(STEP, _gemv)(const ARGS a) { stage_grid(), STEP<Gemv>(a); }
KERNEL __launch_bounds__(32 * SMALL_WARPS, SMALL_BLOCKS) NAMED(STEP, _small_gemm)(const ARGS a) {
    stage_grid(), STEP<SmallGemm>(a);
}
#if QUANTIZED
KERNEL __launch_bounds__(32 * RUN_GEMM_WARPS, RUN_GEMM_BLOCKS) NAMED(STEP, _run_gemm)(const ARGS a) {
    stage_grid(), STEP<RunGemm>(a);
}
#endif
#if QUANTIZED || FLOATS
KERNEL __launch_bounds__(Gemm::THREADS, GEMM_BLOCKS) NAMED(STEP, _gemm)(const ARGS a) { stage_grid(), STEP<Gemm>(a); }
#endif
