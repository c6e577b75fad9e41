// Sparse attention's indexer: it leaves a mask for each token, with a bit for each block of positions.
// Its page holds the positions' keys as they were projected, and then the blocks' keys.

constexpr u32 INDEX_EACH = INDEX_SIZE / 32, PAGE_BLOCKS = PAGE_TOKENS / BLOCK_TOKENS;

INLINE float* index_key(const AttentionArgs& a, u32 page, u32 key) {
    return a.index_cache + (size_t(page) * (PAGE_TOKENS + PAGE_BLOCKS) + key) * INDEX_SIZE;
}

INLINE u32 complete_blocks(const Token& token) { return (token.position + 1) / BLOCK_TOKENS; }

// Turns the queries in place, and stores the key. Grid: (the heads and then the key, four a block; tokens).
KERNEL __launch_bounds__(128) store_index_heads(const AttentionArgs a) {
    admit_next_kernel();
    const u32 head = 4 * blockIdx.x + warp(), token = blockIdx.y;
    const Token at = a.tokens[token];
    const bool is_query = head < INDEX_HEADS;
    const Turn<INDEX_SIZE> turn(a, is_query ? a.index_q_norm : nullptr, at.position, is_query);
    await_previous_kernel();
    if (head > INDEX_HEADS) return;
    float* x = a.projected + size_t(token) * a.stride + INDEXER_AT + head * INDEX_SIZE;
    float turned[INDEX_EACH];
    turn.apply(turned, [&](u32 i) { return x[i]; });
    __syncwarp();
    float* to = is_query ? x : index_key(a, at.page, at.position % PAGE_TOKENS);
    UNROLL for (u32 n = 0; n < INDEX_EACH; n++) to[32 * n + lane()] = turned[n];
}

// A token that ends a block makes the block's key. Grid: tokens, a warp each.
KERNEL __launch_bounds__(32) pool_index_keys(const AttentionArgs a) {
    admit_next_kernel();
    const Token at = a.tokens[blockIdx.x];
    const u32 first = at.position / BLOCK_TOKENS * BLOCK_TOKENS, slot = first % PAGE_TOKENS;
    const Turn<INDEX_SIZE> turn(a, a.index_k_norm, first, true);
    await_previous_kernel();
    if (at.position != first + BLOCK_TOKENS - 1) return;
    float turned[INDEX_EACH];
    turn.apply(turned, [&](u32 i) {
        float sum = 0.0f;
        for (u32 each = 0; each < BLOCK_TOKENS; each++) sum += index_key(a, at.page, slot + each)[i];
        return sum / BLOCK_TOKENS;
    });
    UNROLL for (u32 n = 0; n < INDEX_EACH; n++) index_key(a, at.page, PAGE_TOKENS + slot / BLOCK_TOKENS)[32 * n + lane()] = turned[n];
}

// Eight lanes score a block. Grid: (any number, which share out the blocks; tokens).
KERNEL __launch_bounds__(256) score_blocks(const AttentionArgs a) {
    __shared__ float4 queries[INDEX_HEADS][INDEX_SIZE / 4];
    admit_next_kernel();
    const u32 token = blockIdx.y, part = lane() % 8;
    const Token at = a.tokens[token];
    const u32 blocks = complete_blocks(at);
    await_previous_kernel();
    if (blocks <= INDEX_BLOCKS || 32 * blockIdx.x >= blocks) return;
    for (u32 i = threadIdx.x; i < INDEX_HEADS * INDEX_SIZE; i += 256) ((float*)queries)[i] = a.projected[size_t(token) * a.stride + INDEXER_AT + i];
    __syncthreads();
    for (u32 block = 32 * blockIdx.x + threadIdx.x / 8; block < blocks; block += 32 * gridDim.x) {
        const float4* from = (const float4*)index_key(a, a.pages[at.pages + block / PAGE_BLOCKS], PAGE_TOKENS + block % PAGE_BLOCKS);
        float4 key[INDEX_EACH];
        UNROLL for (u32 n = 0; n < INDEX_EACH; n++) key[n] = from[8 * n + part];
        float score = 0.0f;
        UNROLL for (u32 head = 0; head < INDEX_HEADS; head++) {
            float sum = 0.0f;
            UNROLL for (u32 n = 0; n < INDEX_EACH; n++) sum = add_dot(sum, key[n], queries[head][8 * n + part]);
            score += fmaxf(team_sum<8>(sum), 0.0f);
        }
        if (part == 0) a.scores[size_t(token) * 32 * a.mask_words + block] = score;
    }
}

// Scores are never negative, so their bits sort as they do. Finds the lowest that is among the best
// INDEX_BLOCKS, a byte at a time, and how many blocks with just that score are.
INLINE uint2 cutoff(const u32* scores, u32 blocks) {
    __shared__ u32 counts[256];
    __shared__ uint2 found;
    uint2 so_far = {0, INDEX_BLOCKS};
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (u32 block = threadIdx.x; block < blocks; block += 256) {
            const u32 score = scores[block];
            if (u64(score ^ so_far.x) >> shift < 256) atomicAdd(&counts[score >> shift & 255], 1);
        }
        __syncthreads();
        u32 above = 0;
        for (u32 digit = threadIdx.x + 1; digit < 256; digit++) above += counts[digit];
        if (above < so_far.y && so_far.y <= above + counts[threadIdx.x]) found = {so_far.x | threadIdx.x << shift, so_far.y - above};
        __syncthreads();
        so_far = found;
    }
    return so_far;
}

// Grid: tokens.
KERNEL __launch_bounds__(256) select_blocks(const AttentionArgs a) {
    __shared__ u32 warp_ties[8];
    admit_next_kernel();
    const u32 blocks = complete_blocks(a.tokens[blockIdx.x]), words = blocks / 32 + 1;
    await_previous_kernel();
    const u32* scores = (const u32*)a.scores + size_t(blockIdx.x) * 32 * a.mask_words;
    u32* mask = a.masks + size_t(blockIdx.x) * a.mask_words;
    if (blocks <= INDEX_BLOCKS) {
        for (u32 word = threadIdx.x; word < words; word += 256) mask[word] = ~0u;
        return;
    }
    const uint2 cut = cutoff(scores, blocks);
    // Each warp takes a stretch of the words, and first counts its ties, since the earliest win.
    const u32 each = (words + 7) / 8, begin = each * warp(), end = min(begin + each, words);
    const auto ties_in = [&](u32 block) { return __ballot_sync(ALL_LANES, block < blocks && scores[block] == cut.x); };
    u32 ties = 0;
    for (u32 word = begin; word < end; word++) ties += __popc(ties_in(32 * word + lane()));
    if (lane() == 0) warp_ties[warp()] = ties;
    __syncthreads();
    ties = 0;
    for (u32 earlier = 0; earlier < warp(); earlier++) ties += warp_ties[earlier];
    for (u32 word = begin; word < end; word++) {
        const u32 block = 32 * word + lane(), tied = ties_in(block);
        const bool wins_tie = tied >> lane() & 1 && ties + __popc(tied & (1u << lane()) - 1) < cut.y;
        const u32 bits = __ballot_sync(ALL_LANES, block >= blocks || scores[block] > cut.x || wins_tie);
        if (lane() == 0) mask[word] = bits;
        ties += __popc(tied);
    }
}
