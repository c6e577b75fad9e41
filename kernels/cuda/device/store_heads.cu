// The first kernel of attention: it normalizes and rotates the heads, scales the queries, and stores the keys and
// values.

// With GATED, each head of Q is followed by its gates.
constexpr u32 QUERY_STRIDE = (1 + GATED) * HEAD_SIZE;
// Of K and V.
constexpr u32 STORED_HEADS = (LATENT ? 1 : 2) * KV_HEADS;

// A warp takes one head of K or V, or `warp_heads` of Q, which share their sines and cosines. Grid: (blocks of four
// warps; tokens).
KERNEL __launch_bounds__(128) store_heads(const AttentionArgs a) {
    admit_next_kernel();
    const u32 nth = 4 * blockIdx.x + warp(), token = blockIdx.y, kv_head = nth % KV_HEADS;
    const bool is_query = nth >= STORED_HEADS, is_value = !is_query && nth >= KV_HEADS;
    const Token at = a.tokens[token];
    const Page page = page_of(a, SLIDING_WINDOW ? at.sliding_page : at.page, kv_head);
    const Rope<HEAD_SIZE> rope(a.rope,
                               is_value   ? a.v_norm
                               : is_query ? a.q_norm
                                          : a.k_norm,
                               rotary_position(at), !is_value && !LATENT);
#if LATENT
    const Rope<KEY_SIZE - HEAD_SIZE> decoupled_rope(a.rope, NormWeights{}, rotary_position(at), true);
#endif
    await_previous_kernel();

    const u32 first = is_query ? (nth - STORED_HEADS) * a.warp_heads : kv_head;
    const u32 end = is_query ? min(first + a.warp_heads, u32(HEADS)) : first + 1;
    NO_UNROLL
    for (u32 head = first; head < end; head++) {
        const size_t index = size_t(token) * (is_query ? HEADS : KV_HEADS) + head;
        const float* x = is_query ? a.q + index * QUERY_STRIDE : (is_value ? a.v : a.k) + index * HEAD_SIZE;
        float rotated[KEY_SIZE / 32];
        rope.apply(rotated, [&](u32 i) { return x[i]; });
#if LATENT
        const float* decoupled = (is_query ? a.q_rope : a.k_rope) + index * DECOUPLED_SIZE;
        decoupled_rope.apply(rotated + HEAD_SIZE / 32, [&](u32 i) { return i < DECOUPLED_SIZE ? decoupled[i] : 0.0f; });
#endif
        if (!is_query) return page.store(is_value, at.position % PAGE_TOKENS, rotated);
        Cell* query = (Cell*)a.queries + index * KEY_SIZE;
        UNROLL
        for (u32 n = 0; n < KEY_SIZE / 32; n++) query[32 * n + lane()] = to_cell(rotated[n] * a.scale);
    }
}
