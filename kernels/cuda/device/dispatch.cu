// Decides who computes each picked expert, lists the stage's own work, and posts the helpers' orders. One block does
// it, in which thread e speaks for expert e. The policy is that of `terrace_device::Dispatch`, and the same cases
// test both.

INLINE bool is_aborted(const WindowDescriptor& window) {
    return *(volatile u64*)window.mailboxes[CPU].abort >= window.id;
}

// Which of the staging buffers' places a bank's prefetch takes, as in `terrace_device::Staging`.
INLINE u32 prefetch_nth(u32 bank, u32 index) { return 2 * index + bank % 2; }

// A block's copy of some bytes, if there are any. Each thread's first chunk is loaded long before it is stored.
struct Copy {
    const uint4* from;
    u32 chunks;
    uint4 first = {};

    INLINE Copy(const void* bytes, size_t count) : from((const uint4*)bytes), chunks(bytes ? count / 16 : 0) {
        if (threadIdx.x < chunks) first = from[threadIdx.x];
    }

    INLINE void store(u64 to) const {
        if (threadIdx.x < chunks) ((uint4*)to)[threadIdx.x] = first;
        for (u32 i = blockDim.x + threadIdx.x; i < chunks; i += blockDim.x) ((uint4*)to)[i] = from[i];
    }

    // Of the bytes as a row for each of `tokens`, stores one for each of `count` pairs.
    INLINE void gather(u64 to, u32 tokens, const u32* pairs, u32 count) const {
        const u32 row_chunks = chunks / tokens;
        for (u32 nth = warp(); nth < count && chunks; nth += blockDim.x / 32) {
            const uint4* row = from + pairs[nth] / EXPERTS_USED * row_chunks;
            for (u32 first = lane(); first < row_chunks; first += 8 * 32) {
                uint4 held[8];
                UNROLL
                for (u32 i = 0; i < 8; i++) held[i] = row[min(first + 32 * i, row_chunks - 1)];
                UNROLL
                for (u32 i = 0; i < 8; i++) {
                    if (first + 32 * i < row_chunks) ((uint4*)to)[nth * row_chunks + first + 32 * i] = held[i];
                }
            }
        }
    }
};

// A bit for each expert.
struct ExpertSet {
    u32 words[MOST_DISPATCH_THREADS / 32];

    // Every thread says whether its expert is a member.
    INLINE void vote(bool is_member) {
        const u32 bits = __ballot_sync(ALL_LANES, is_member);
        if (lane() == 0) words[warp()] = bits;
    }

    INLINE bool has_own() const { return words[warp()] >> lane() & 1; }

    // The number of members: in all (x), and below the thread's expert (y).
    INLINE uint2 count() const {
        uint2 counts = {};
        UNROLL
        for (u32 word = 0; word < (EXPERTS + 31) / 32; word++) {
            counts.x += __popc(words[word]);
            counts.y += __popc(words[word] & (word < warp() ? ~0u : word == warp() ? (1u << lane()) - 1 : 0));
        }
        return counts;
    }
};

// Lists are filled in whatever order the threads arrive: a row's bits do not depend on its place.
struct Lists {
    u32 tokens[EXPERTS];
    // Where the expert's next pair goes in its owner's list.
    u32 cursors[EXPERTS];
    u8 owners[EXPERTS];
    // If the expert was prefetched: one more than its place among the staging buffers', and the copies that must land
    // before it can be read.
    u8 prefetched[EXPERTS], awaited[EXPERTS];
    u16 picks[SMALL_WINDOW_TOKENS * EXPERTS_USED];
    // The lists' lengths: by owner, by helper, and by load.
    u32 pairs[3], jobs[2], items[MOST_LOADS + 1];
    // The prefetches that were ever asked for, and those of them that are under way.
    u32 asked, copies;
    u32 pulls;
    // The picked experts that the stage has or awaits; those of them whose prefetch has landed; the misses that could
    // be pulled; the next router's picks; and those of them that would be misses.
    ExpertSet hits, landed, pullable, forecast, expected;
    u32 forecast_places[FORECAST_EXPERTS];
};

// The thread's expert, and what becomes of it.
struct Choice {
    u32 tokens, place, load;
    bool pulled, staged;
    // As in `Item`.
    u16 prefetch;
    // Where its pairs start in its owner's list, and its work items among those of its load.
    u32 first_pair, first_item, items;

    INLINE Owner owner() const {
        return !tokens || pulled || prefetch || tier_of(place) == IN_SLOT ? STAGE
               : tier_of(place) == ON_PEER                                ? PEER
                                                                          : CPU;
    }
};

struct Dispatcher {
    const DispatchArgs& a;
    const WindowDescriptor& window;
    Lists& lists;

    INLINE u32 pairs() const { return a.route.tokens * EXPERTS_USED; }
    INLINE u64 bell() const { return window.id << 16 | window.first_exchange + a.exchange; }

    // Counts each expert's tokens. In a small window it picks them first.
    INLINE void count_picks() {
        if (!a.route.logits) {
            UNROLL_BY(8)
            for (u32 pair = threadIdx.x; pair < pairs(); pair += blockDim.x)
                atomicAdd(&lists.tokens[a.route.picks[pair].expert], 1);
            return;
        }
        for (u32 token = warp(); token < a.route.tokens; token += blockDim.x / 32) {
            const u32 picked = pick(a.route, token);
            if (lane() < EXPERTS_USED)
                atomicAdd(&lists.tokens[picked], 1), lists.picks[token * EXPERTS_USED + lane()] = picked;
        }
    }

    // Marks the next router's picks. The warps that do it are those which `count_picks` leaves idle.
    INLINE void rank_forecast() {
        static_assert(2 * FORECAST_TOKENS <= FEWEST_DISPATCH_THREADS / 32);
        const u32 token = warp() - a.route.tokens;
        if (!a.forecast_logits || token >= a.route.tokens) return;
        const u32 likely = Router{a.forecast_logits + token * EXPERTS, a.forecast_bias}.top_experts();
        if (lane() < EXPERTS_USED) atomicOr(&lists.forecast.words[likely / 32], 1u << likely % 32);
    }

    // Takes this bank's prefetches off the list, and notes how far they are. The last warp does it, which is mostly
    // idle.
    INLINE void find_prefetches() {
        if (!window.prefetching.most || warp() != blockDim.x / 32 - 1) return;
        const u32 nth = prefetch_nth(a.bank, lane() % MOST_PREFETCHES);
        Prefetch& place = a.prefetches->places[nth];
        const auto [expert, number] = __ldcg((const uint2*)&place);
        const u32 asked = __ldcg(&a.prefetches->asked);
        const u32 landed = __shfl_sync(ALL_LANES, load_acquire(&a.prefetches->landed), 0);
        if (lane() == 0) lists.asked = asked, lists.copies = asked - landed;
        if (lane() >= MOST_PREFETCHES || !expert) return;
        const u32 awaited = max(int(number - landed), 0);
        place = {0, number, window.staging + u64(nth) * window.staged_bytes,
                 clock_ns() + u64(awaited) * window.prefetching.patience_ns};
        if (!awaited || window.prefetching.patience_ns)
            lists.prefetched[expert - 1] = nth + 1, lists.awaited[expert - 1] = awaited;
    }

    // Whether the entry's copy has landed. If the window says so, it waits for that.
    INLINE bool has_landed(const TableEntry& entry) const {
        const u32* word = a.landed[tier_of(entry.next) == ON_PEER];
        const u64 began_ns = clock_ns();
        bool landed = load_acquire(word) >= entry.round;
        if (landed || !window.wait_for_copies) return landed;
        while (!landed && !is_aborted(window) && clock_ns() - began_ns < window.copy_patience_ns)
            landed = load_acquire(word) >= entry.round;
        atomicMax(&a.counters->bank_copy_wait_ns, clock_ns() - began_ns);
        return landed;
    }

    // Finds the expert's place, and votes on whether it is a hit or could be pulled.
    INLINE Choice locate(const TableEntry& entry, Staged staged, bool aborted) {
        Choice choice = {threadIdx.x < EXPERTS && !aborted ? lists.tokens[threadIdx.x] : 0, entry.now};
        if (choice.tokens && entry.round && has_landed(entry)) choice.place = entry.next;
        const u32 prefetch = choice.tokens ? lists.prefetched[threadIdx.x] : 0;
        // As a load of their own, awaited prefetches come last in the work list.
        if (prefetch && lists.awaited[threadIdx.x])
            choice.prefetch = prefetch, choice.load = 1;
        else if (prefetch)
            staged.place = IN_SLOT << 30 | (prefetch - 1) * (window.staged_bytes / PLACE_ALIGN_BYTES);
        choice.staged = tier_of(choice.place) <= IN_RAM && staged.place;
        if (choice.staged) choice.place = staged.place, choice.load = staged.load;
        lists.hits.vote(choice.tokens && (prefetch || tier_of(choice.place) == IN_SLOT));
        lists.landed.vote(prefetch && !choice.prefetch);
        lists.pullable.vote(choice.tokens && tier_of(choice.place) == IN_RAM && !a.staged && !prefetch &&
                            offset_of(choice.place) + a.blob_bytes <= window.pullable_bytes);
        return choice;
    }

    // The misses rank by their tokens, and then by their numbers. One is pulled if the stage would be through with it,
    // and with those before it, sooner than the cpu-worker with it and the others.
    INLINE void choose_pulls(Choice& choice) const {
        if (!lists.pullable.has_own()) return;
        u32 rank = 0, others = 0, other_tokens = 0;
        for (u32 word = 0; word < (EXPERTS + 31) / 32; word++) {
            for (u32 bits = lists.pullable.words[word]; bits; bits &= bits - 1) {
                const u32 expert = 32 * word + __ffs(bits) - 1, tokens = lists.tokens[expert];
                const bool is_before = tokens > choice.tokens || tokens == choice.tokens && expert > threadIdx.x;
                is_before ? rank++ : (others++, other_tokens += tokens);
            }
        }
        const Costs& costs = window.costs;
        const float on_link =
            float(lists.landed.count().x) * costs.prefetched + float(lists.copies + rank + 1) * costs.link;
        choice.pulled = fmaxf(on_link, float(lists.hits.count().x + rank + 1) * costs.hit) <
                        float(others) * costs.cpu + float(other_tokens) * costs.cpu_token;
        if (choice.pulled) atomicAdd(&lists.pulls, 1);
    }

    // Takes room in the owner's lists. A helper's job goes straight to its mailbox.
    INLINE void assign(Choice& choice) {
        const u32 expert = threadIdx.x;
        if (!choice.tokens) return;
        const Owner owner = choice.owner();
        choice.first_pair = lists.cursors[expert] = atomicAdd(&lists.pairs[owner], choice.tokens);
        lists.owners[expert] = owner;
        if (owner == STAGE) {
            choice.items = (choice.tokens + a.item_tokens - 1) / a.item_tokens;
            choice.first_item = atomicAdd(&lists.items[choice.load], choice.items);
        } else {
            ((uint4*)window.mailboxes[owner].jobs)[atomicAdd(&lists.jobs[owner], 1)] = {
                expert, choice.place, choice.first_pair, choice.tokens};
        }
    }

    INLINE void count(const Choice& choice) const {
        if (threadIdx.x < EXPERTS) a.uses[threadIdx.x] = choice.tokens;
        if (!choice.tokens) return;
        Counters& counters = *a.counters;
        const bool hit = tier_of(choice.place) == IN_SLOT && !choice.staged;
        atomicAdd(hit                      ? &counters.hits
                  : choice.owner() == PEER ? &counters.peer_hits
                                           : &counters.misses,
                  choice.tokens);
        if (choice.pulled) atomicAdd(&counters.pulled_experts, 1);
        if (choice.prefetch || choice.staged && !choice.load) atomicAdd(&counters.prefetched_experts, 1);
        if (choice.owner() == CPU) atomicAdd(&counters.cpu_experts, 1), atomicAdd(&counters.cpu_pairs, choice.tokens);
        if (tier_of(choice.place) == IN_FILE) atomicAdd(&counters.file_reads, 1);
    }

    INLINE u32 items_before(u32 load) const {
        u32 sum = 0;
        for (u32 earlier = 0; earlier < load; earlier++) sum += lists.items[earlier];
        return sum;
    }

    // Writes the stage's work items: those of the hits and pulls, and then those of each load. In a small window the
    // awaited prefetches are listed as a load, but launched with the hits.
    INLINE void list_items(const Choice& choice) const {
        if (threadIdx.x <= a.loads + 1) a.bounds[threadIdx.x] = items_before(a.loads ? threadIdx.x : 2 * threadIdx.x);
        if (threadIdx.x == 0) *a.interleaved = lists.pulls ? lists.items[0] : 0;
        if (!choice.items) return;
        const u64 blob = (choice.pulled || choice.prefetch ? window.store
                          : choice.staged                  ? window.staging
                                                           : window.slots) +
                         offset_of(choice.place);
        Item* items = a.items + items_before(choice.load) + choice.first_item;
        for (u32 i = 0; i < choice.items; i++) {
            items[i] = {blob, choice.first_pair + i * a.item_tokens,
                        u16(min(a.item_tokens, choice.tokens - i * a.item_tokens)), choice.prefetch};
        }
    }

    // A gathered order's pairs, as the window numbers them. They lie behind the stage's own.
    INLINE u32* gathered_pairs() const { return a.pairs + lists.pairs[STAGE]; }
    INLINE bool is_gathered(u32 owner) const { return a.staged && owner == CPU; }

    // Puts each pair of a token and an expert in its owner's list.
    INLINE void list_pairs() {
        const auto expert_of = [&](u32 pair) {
            return pair >= pairs() ? 0 : a.route.logits ? lists.picks[pair] : a.route.picks[pair].expert;
        };
        u32 next = expert_of(threadIdx.x);
        for (u32 pair = threadIdx.x; pair < pairs(); pair += blockDim.x) {
            const u32 expert = next;
            next = expert_of(pair + blockDim.x);
            const u32 owner = lists.owners[expert], nth = atomicAdd(&lists.cursors[expert], 1);
            if (owner == STAGE) {
                a.pairs[nth] = pair;
                continue;
            }
            const u32 row = is_gathered(owner) ? nth : pair;
            ((u32*)window.mailboxes[owner].pairs)[nth] = row;
            a.route.picks[pair].owner = owner, a.route.picks[pair].row = row;
            if (is_gathered(owner)) gathered_pairs()[nth] = pair;
        }
    }

    // One thread does it, in a warp that rings no bell.
    INLINE void note_progress(bool aborted) const {
        if (threadIdx.x != 32) return;
        if (aborted) a.counters->aborted = 1;
        if (window.wait_for_copies) a.counters->copy_wait_ns += atomicExch(&a.counters->bank_copy_wait_ns, 0);
        if (a.progress) *(volatile u64*)a.progress = bell();
        if (window.times_exchanges) atomicAdd(&a.counters->exchanges_ns, -clock_ns());
        if (!lists.jobs[CPU]) return;
        // `update_residual` times the hits, from here until it starts to wait.
        a.counters->hits_to_time = lists.pulls || lists.items[1] ? 0 : lists.hits.count().x;
        a.counters->dispatched_ns = clock_ns();
    }

    INLINE void post_orders(const Copy& blocks, const Copy& floats) const {
        UNROLL
        for (u32 helper = CPU; helper <= PEER; helper++) {
            if (!lists.jobs[helper]) continue;
            const MailboxAddresses& mailbox = window.mailboxes[helper];
            const u32 count = lists.pairs[helper], word = threadIdx.x;
            if (is_gathered(helper)) {
                __syncthreads();
                blocks.gather(mailbox.blocks, a.route.tokens, gathered_pairs(), count);
                floats.gather(mailbox.floats, a.route.tokens, gathered_pairs(), count);
            } else {
                blocks.store(mailbox.blocks), floats.store(mailbox.floats);
            }
            if (word < 5)
                ((u32*)mailbox.header)[word] = word == 0   ? a.bank
                                               : word == 1 ? (is_gathered(helper) ? count : a.route.tokens)
                                               : word == 2 ? (is_gathered(helper) ? 1 : EXPERTS_USED)
                                               : word == 3 ? lists.jobs[helper]
                                                           : count;
        }
        __syncthreads();
        if (threadIdx.x > PEER) return;
        const MailboxAddresses& mailbox = window.mailboxes[threadIdx.x];
        a.counters->posted[threadIdx.x] = lists.jobs[threadIdx.x];
        if (lists.jobs[threadIdx.x]) {
            // The barrier ordered the block's writes before this fence, which orders them before the bell.
            __threadfence_system();
            *(volatile u64*)mailbox.bell = bell();
        } else if (a.stream_waits && mailbox.done) {
            ((volatile u64*)mailbox.done)[window.first_exchange + a.exchange] = SERVED;
        }
    }

    // As `terrace_device::Prefetching::count`. The ring of requests limits the copies under way.
    INLINE u32 count_prefetches(u32 misses) const {
        const Prefetching& rule = window.prefetching;
        const u32 most = min(min(misses, rule.most), MOST_PREFETCHES - lists.copies),
                  copies = lists.copies + lists.pulls;
        if (!most) return 0;
        const float exchange = fmaxf(fmaxf(float(lists.hits.count().x + lists.pulls) * rule.hit, float(copies)),
                                     float(lists.jobs[CPU]) * rule.cpu);
        const float bearable = rule.patience_ns ? rule.cpu : 0.0f;
        u32 rank = 0;
        while (rank < most && float(copies + rank + 1) - (exchange + rule.mixer) < float(misses - rank) * bearable)
            rank++;
        return rank;
    }

    // Asks the host to prefetch the highest of the forecast's misses, and lists the others to announce. Returns whether
    // there are any of those.
    INLINE bool share_forecast(const TableEntry& coming) {
        if (!a.forecast_logits) return false;
        const uint2 misses = lists.expected.count();
        const u32 index = misses.x - 1 - misses.y, prefetches = count_prefetches(misses.x);
        if (lists.expected.has_own() && index < prefetches) {
            const u32 number = lists.asked + index;
            ((volatile u64*)a.prefetch_requests)[number % MOST_PREFETCHES] =
                u64(a.forecast_bank * MOST_PREFETCHES + index) << 32 | coming.now;
            a.prefetches->places[prefetch_nth(a.forecast_bank, index)] = {threadIdx.x + 1, number + 1};
            if (index == 0) a.prefetches->asked = lists.asked + prefetches;
            atomicAdd(&a.counters->prefetches, 1);
        } else if (lists.expected.has_own() && misses.y < FORECAST_EXPERTS) {
            lists.forecast_places[misses.y] = coming.now;
        }
        return misses.x > prefetches;
    }

    INLINE void post_forecast() const {
        if (threadIdx.x >= FORECAST_EXPERTS) return;
        ((volatile u64*)window.mailboxes[CPU].forecast)[threadIdx.x] =
            (window.id << 16 | a.forecast_bank) << 32 | lists.forecast_places[threadIdx.x];
    }
};

// Names a bank in one pass, between the card and its host.
INLINE u32 tag_of(const WindowDescriptor& window, u32 bank) { return u32(window.stamp) << TAG_BANK_BITS | bank; }

// Tells the host how many tokens each expert got in a large window. Grid: as for `dispatch`.
KERNEL __launch_bounds__(MOST_DISPATCH_THREADS) report_routing(const DispatchArgs a) {
    __shared__ Lists lists;
    if (threadIdx.x < EXPERTS) lists.tokens[threadIdx.x] = 0;
    __syncthreads();
    await_previous_kernel();
    Dispatcher{a, *a.window, lists}.count_picks();
    __syncthreads();
    if (threadIdx.x < EXPERTS) a.reported_uses[threadIdx.x] = lists.tokens[threadIdx.x];
    __syncthreads();
    if (threadIdx.x == 0) __threadfence_system(), *(volatile u32*)a.routed = tag_of(*a.window, a.bank);
}

// Grid: blocks with a thread for each expert at least. The first dispatches, and any others run `warm_hits`.
KERNEL __launch_bounds__(MOST_DISPATCH_THREADS) dispatch(const DispatchArgs a) {
    __shared__ Lists lists;
    __shared__ WindowDescriptor window;
    admit_next_kernel();
    if (blockIdx.x) return warm_hits(a, blockIdx.x - 1, gridDim.x - 1);
    for (u32 i = threadIdx.x; i < sizeof(Lists) / 4; i += blockDim.x) ((u32*)&lists)[i] = 0;
    for (u32 i = threadIdx.x; i < sizeof(WindowDescriptor) / 4; i += blockDim.x)
        ((u32*)&window)[i] = ((const u32*)a.window)[i];
    const auto entry_in = [&](u32 bank) {
        return threadIdx.x < EXPERTS ? a.table[bank * EXPERTS + threadIdx.x] : TableEntry{};
    };
    const TableEntry entry = entry_in(a.bank), coming = a.forecast_logits ? entry_in(a.forecast_bank) : TableEntry{};
    // The host has written it before this launch.
    const auto [staged_place, load] =
        a.staged && threadIdx.x < EXPERTS ? __ldcv((const uint2*)a.staged + threadIdx.x) : uint2{};
    const bool cut_short = __syncthreads_or(threadIdx.x == 0 && a.watches_abort && is_aborted(*a.window));
    await_previous_kernel();
    const bool aborted = cut_short || a.counters->aborted;
    const Copy blocks(a.input.blocks, a.input_values / 32 * sizeof(Block)),
        floats(a.input.floats, a.input_values * sizeof(float));

    Dispatcher dispatcher = {a, window, lists};
    dispatcher.find_prefetches();
    dispatcher.count_picks();
    dispatcher.rank_forecast();
    __syncthreads();

    Choice choice = dispatcher.locate(entry, {staged_place, load}, aborted);
    lists.expected.vote(lists.forecast.has_own() && tier_of(coming.now) == IN_RAM && !coming.round);
    __syncthreads();

    dispatcher.choose_pulls(choice);
    dispatcher.assign(choice);
    dispatcher.count(choice);
    __syncthreads();

    const bool has_forecast = dispatcher.share_forecast(coming);
    dispatcher.list_items(choice);
    if (!aborted) dispatcher.list_pairs();
    dispatcher.note_progress(aborted);
    dispatcher.post_orders(blocks, floats);
    __syncwarp();
    if (has_forecast) dispatcher.post_forecast();
}
