// Gives the hits a head start on their way to the products.

// The card's memory would be idle while one block dispatches. So other blocks work out the picks for themselves, and
// each asks for its part of the hits' first bytes to be brought into L2. No result depends on it.
INLINE void warm_hits(const DispatchArgs& a, u32 part, u32 parts) {
    __shared__ u32 places[EXPERTS];
    if (threadIdx.x < EXPERTS) places[threadIdx.x] = a.table[a.bank * EXPERTS + threadIdx.x].now;
    // Each token has the same number of warps, which all rank its experts.
    const u32 tokens = min(a.route.tokens, blockDim.x / 32), token = warp() % tokens, nth = warp() / tokens,
              warps = blockDim.x / 32 / tokens;
    const u32 bytes = min(a.window->warm_bytes / (a.route.tokens * EXPERTS_USED), u32(a.blob_bytes));
    const u32 part_bytes = bytes / parts / 128 * 128;
    const u8* start = (const u8*)a.window->slots + part * part_bytes;
    __syncthreads();
    await_previous_kernel();
    if (nth >= warps || !part_bytes) return;
    const u32 mine = places[Router{a.route.logits + token * EXPERTS, a.route.bias}.top_experts()];
    for (u32 rank = nth; rank < EXPERTS_USED; rank += warps) {
        const u32 place = __shfl_sync(ALL_LANES, mine, rank);
        if (tier_of(place) == IN_SLOT) prefetch(start + offset_of(place), part_bytes);
    }
}
