// The router: picks each token's experts, looks them up in the residency table, and hands out the work.

enum Tier : u32 { IN_FILE, IN_RAM, IN_SLOT, ON_PEER };
// The helpers come first, so that an owner is also the index of its link.
enum Owner : u32 { CPU, PEER, STAGE };

INLINE Tier tier_of(u32 place) { return Tier(place >> 30); }
INLINE u64 offset_of(u32 place) { return u64(place & 0x3fffffffu) * PLACE_ALIGN_BYTES; }

// A warp ranks the experts. Lane r returns that of rank r. They are distinct and in range whatever the
// logits hold.
INLINE u32 top_experts(const float* logits) {
    constexpr u32 EACH = (EXPERTS + 31) / 32;
    u32 keys[EACH], mine = 0;
    UNROLL for (u32 n = 0; n < EACH; n++) keys[n] = 32 * n + lane() < EXPERTS ? max(sort_key(logits[32 * n + lane()]), 1u) : 0;
    UNROLL for (u32 rank = 0; rank < EXPERTS_USED; rank++) {
        u32 best = 0, index = 0;
        UNROLL for (u32 n = 0; n < EACH; n++) {
            if (keys[n] > best) best = keys[n], index = 32 * n + lane();
        }
        const u32 winner = ~warp_max(best == warp_max(best) ? ~index : 0);
        UNROLL for (u32 n = 0; n < EACH; n++) keys[n] = 32 * n + lane() == winner ? 0 : keys[n];
        mine = lane() == rank ? winner : mine;
    }
    return mine;
}

// A warp picks and weights one token's experts, and returns them as `top_experts` does.
INLINE u32 pick(const RouteArgs& a, u32 token) {
    const float* logits = a.logits + size_t(token) * a.logit_stride;
    const u32 mine = top_experts(logits);
    const float logit = logits[mine], top = __shfl_sync(ALL_LANES, logit, 0);
    const float weight = lane() < EXPERTS_USED ? expf(logit - top) : 0.0f, total = warp_sum(weight);
    if (SHARED_EXPERT && lane() == 0) a.shared_weights[token] = sigmoid(logits[a.logit_stride - 1]);
    if (lane() < EXPERTS_USED) a.picks[token * EXPERTS_USED + lane()] = {mine, weight / total, STAGE};
    return mine;
}

// For large windows, before `plan`. Grid: tokens, eight a block.
KERNEL __launch_bounds__(256) pick_experts(const RouteArgs a) {
    await_previous_kernel();
    if (8 * blockIdx.x + warp() < a.tokens) pick(a, 8 * blockIdx.x + warp());
}

INLINE bool is_aborted(const Frame& frame) { return *(volatile u64*)frame.links[CPU].abort >= frame.window; }

INLINE bool has_landed(const RouteArgs& a, const Frame& frame, const Entry& entry) {
    const u32* word = a.landed[tier_of(entry.next) == ON_PEER] + a.layer;
    const u64 began_ns = clock_ns();
    bool landed = load_acquire(word) >= entry.round;
    if (landed || !frame.wait_for_copies) return landed;
    while (!landed && !is_aborted(frame) && clock_ns() - began_ns < a.copy_patience_ns) landed = load_acquire(word) >= entry.round;
    atomicMax(&a.tally->layer_copy_wait_ns, clock_ns() - began_ns);
    return landed;
}

// As `pull_count` on the host.
INLINE u32 pull_count(u32 misses, float share) {
    const u32 fewer = u32(float(misses) * share);
    return fewer + (float(fewer + 1) * (1.0f - share) < float(misses - fewer) * share);
}

// A block's copy of some bytes, if there are any. Each thread's first chunk is loaded long before it is stored.
struct Copy {
    const uint4* from;
    u32 chunks;
    uint4 first;

    INLINE Copy(const void* bytes, size_t count) : from((const uint4*)bytes), chunks(bytes ? count / 16 : 0) {
        if (threadIdx.x < chunks) first = from[threadIdx.x];
    }

    INLINE void store(u64 to) const {
        if (threadIdx.x < chunks) ((uint4*)to)[threadIdx.x] = first;
        for (u32 i = blockDim.x + threadIdx.x; i < chunks; i += blockDim.x) ((uint4*)to)[i] = from[i];
    }
};

// Lists are filled in whatever order the threads arrive: a row's bits do not depend on its place.
struct Lists {
    u32 tokens[EXPERTS];
    // Where the expert's next pair goes in its owner's list.
    u32 cursors[EXPERTS];
    u8 owners[EXPERTS];
    u16 picks[PLAN_PICKS_TOKENS * EXPERTS_USED];
    u32 pairs[3], jobs[2];
    u32 items[MAX_BATCHES + 1];
    // A bit for each expert: it could be pulled; the next router likes it; and it would be a miss there.
    u32 pullable[PLAN_THREADS / 32], forecast[PLAN_THREADS / 32], expected[PLAN_THREADS / 32];
    u32 forecast_places[FORECAST_EXPERTS];
};

// How many bits are set, in all and for the threads before this one.
INLINE uint2 count_bits(const u32 (&bits)[PLAN_THREADS / 32]) {
    uint2 counts = {};
    UNROLL for (u32 word = 0; word < (EXPERTS + 31) / 32; word++) {
        counts.x += __popc(bits[word]);
        counts.y += __popc(bits[word] & (word < warp() ? ~0u : word == warp() ? (1u << lane()) - 1 : 0));
    }
    return counts;
}

// One thread's expert.
struct Choice {
    u32 tokens, place, batch;
    bool pulled;

    INLINE Owner owner() const { return pulled || tier_of(place) == IN_SLOT ? STAGE : tier_of(place) == ON_PEER ? PEER : CPU; }

    INLINE void count(Tally& tally) const {
        const bool hit = tier_of(place) == IN_SLOT && !batch;
        atomicAdd(hit ? &tally.hits : owner() == PEER ? &tally.peer_hits : &tally.misses, tokens);
        if (pulled) atomicAdd(&tally.pulled_experts, 1);
        if (owner() == CPU) atomicAdd(&tally.cpu_experts, 1);
        if (tier_of(place) == IN_FILE) atomicAdd(&tally.file_reads, 1);
    }
};

INLINE void post_orders(const RouteArgs& a, const Frame& frame, const Lists& lists, const Copy& blocks, const Copy& floats) {
    UNROLL for (u32 helper = CPU; helper <= PEER; helper++) {
        if (!lists.jobs[helper]) continue;
        const Link& link = frame.links[helper];
        blocks.store(link.blocks), floats.store(link.floats);
        if (threadIdx.x < 3) ((u32*)link.counts)[threadIdx.x] = threadIdx.x == 0 ? a.tokens : threadIdx.x == 1 ? lists.jobs[helper] : lists.pairs[helper];
    }
    __syncthreads();
    if (threadIdx.x > PEER) return;
    const Link& link = frame.links[threadIdx.x];
    a.tally->posted[threadIdx.x] = lists.jobs[threadIdx.x];
    if (lists.jobs[threadIdx.x]) {
        // The barrier ordered the block's writes before this fence, which orders them before the bell.
        __threadfence_system();
        *(volatile u64*)link.bell = frame.window << 16 | a.layer;
    } else if (a.stream_waits && link.done) {
        ((volatile u64*)link.done)[a.layer] = SERVED;
    }
}

// One block, with a thread for each expert at least.
KERNEL __launch_bounds__(PLAN_THREADS) plan(const RouteArgs a) {
    __shared__ Lists lists;
    __shared__ Frame frame;
    admit_next_kernel();
    const u32 expert = threadIdx.x, pairs = a.tokens * EXPERTS_USED;
    for (u32 i = threadIdx.x; i < sizeof(Lists) / 4; i += blockDim.x) ((u32*)&lists)[i] = 0;
    for (u32 i = threadIdx.x; i < sizeof(Frame) / 4; i += blockDim.x) ((u32*)&frame)[i] = ((const u32*)a.frame)[i];
    const Entry entry = expert < EXPERTS ? a.table[a.layer * EXPERTS + expert] : Entry{};
    const bool forecasts = a.logit_stride > EXPERTS + SHARED_EXPERT && a.frame->forecasts;
    const Entry coming = expert < EXPERTS && forecasts ? a.table[(a.layer + 1) * EXPERTS + expert] : Entry{};
    const bool cut_short = __syncthreads_or(threadIdx.x == 0 && a.watches_abort && is_aborted(*a.frame));
    await_previous_kernel();
    const bool aborted = cut_short || a.tally->aborted;
    const size_t values = size_t(a.tokens) * HIDDEN;
    const Copy blocks(a.input.blocks, values / 32 * sizeof(Block)), floats(a.input.floats, values * sizeof(float));

    if (a.picked) {
        for (u32 pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(&lists.tokens[a.picks[pair].expert], 1);
    } else {
        for (u32 row = warp(); row < (forecasts ? 2 : 1) * a.tokens; row += blockDim.x / 32) {
            if (row < a.tokens) {
                const u32 picked = pick(a, row);
                if (lane() < EXPERTS_USED) atomicAdd(&lists.tokens[picked], 1), lists.picks[row * EXPERTS_USED + lane()] = picked;
            } else {
                const u32 likely = top_experts(a.logits + (row - a.tokens) * a.logit_stride + EXPERTS);
                if (lane() < EXPERTS_USED) atomicOr(&lists.forecast[likely / 32], 1u << likely % 32);
            }
        }
    }
    __syncthreads();

    Choice choice = {expert < EXPERTS && !aborted ? lists.tokens[expert] : 0, entry.now, entry.batch, false};
    if (choice.tokens && entry.round && has_landed(a, frame, entry)) choice.place = entry.next, choice.batch = 0;
    const bool pullable = choice.tokens && tier_of(choice.place) == IN_RAM && offset_of(choice.place) + a.blob_bytes <= frame.pullable_bytes;
    const bool expected = lists.forecast[warp()] >> lane() & 1 && tier_of(coming.now) == IN_RAM && !coming.round;
    const u32 pullable_bits = __ballot_sync(ALL_LANES, pullable), expected_bits = __ballot_sync(ALL_LANES, expected);
    if (lane() == 0) lists.pullable[warp()] = pullable_bits, lists.expected[warp()] = expected_bits;
    __syncthreads();

    // The cpu-worker warms a forecast from its lowest expert up, so the highest are pulled.
    const uint2 misses = count_bits(lists.pullable), coming_misses = count_bits(lists.expected);
    choice.pulled = pullable && misses.x - misses.y <= pull_count(misses.x, frame.pull_share);
    if (expected && coming_misses.y < FORECAST_EXPERTS) lists.forecast_places[coming_misses.y] = coming.now;
    const Owner owner = choice.tokens ? choice.owner() : STAGE;
    const u32 items = owner == STAGE ? (choice.tokens + a.item_tokens - 1) / a.item_tokens : 0;
    u32 first = 0, first_item = 0;
    if (choice.tokens) {
        first = lists.cursors[expert] = atomicAdd(&lists.pairs[owner], choice.tokens);
        lists.owners[expert] = owner;
        if (owner == STAGE) first_item = atomicAdd(&lists.items[choice.batch], items);
        else ((uint4*)frame.links[owner].jobs)[atomicAdd(&lists.jobs[owner], 1)] = {expert, choice.place, first, choice.tokens};
        choice.count(*a.tally);
    }
    if (expert < EXPERTS) a.uses[a.layer * EXPERTS + expert] = choice.tokens;
    __syncthreads();

    const auto items_before = [&](u32 batch) {
        u32 sum = 0;
        for (u32 earlier = 0; earlier < batch; earlier++) sum += lists.items[earlier];
        return sum;
    };
    if (threadIdx.x <= a.batches + 1) a.bounds[threadIdx.x] = items_before(threadIdx.x);
    const u64 blob = (choice.pulled ? frame.store : choice.batch ? frame.staging : frame.slots) + offset_of(choice.place);
    if (items) first_item += items_before(choice.batch);
    for (u32 i = 0; i < items; i++) {
        a.items[first_item + i] = {blob, first + i * a.item_tokens, min(a.item_tokens, choice.tokens - i * a.item_tokens)};
    }
    for (u32 pair = threadIdx.x; pair < pairs && !aborted; pair += blockDim.x) {
        const u32 picked = a.picked ? a.picks[pair].expert : lists.picks[pair], its_owner = lists.owners[picked];
        (its_owner == STAGE ? a.pairs : (u32*)frame.links[its_owner].pairs)[atomicAdd(&lists.cursors[picked], 1)] = pair;
        a.picks[pair].owner = its_owner;
    }
    if (threadIdx.x == 32) {
        if (aborted) a.tally->aborted = 1;
        if (frame.wait_for_copies) a.tally->copy_wait_ns += atomicExch(&a.tally->layer_copy_wait_ns, 0);
        if (a.progress) *(volatile u64*)a.progress = frame.window << 16 | a.layer;
    }
    post_orders(a, frame, lists, blocks, floats);
    __syncwarp();
    if (coming_misses.x && threadIdx.x < FORECAST_EXPERTS) {
        ((volatile u64*)frame.links[CPU].forecast)[threadIdx.x] = (frame.window << 16 | a.layer + 1) << 32 | lists.forecast_places[threadIdx.x];
    }
}
