// The router: picks each token's experts, and weights them.

// Sort keys, spread over a warp: a lane holds those of EACH neighbouring items. An item whose key is 0 is out of the
// running.
template <u32 EACH>
struct Candidates {
    u32 keys[EACH];

    static INLINE u32 item(u32 n) { return EACH * lane() + n; }

    // Takes the best item out, ties going to the lower index, and returns it in every lane.
    INLINE u32 take_best() {
        u32 best = 0, nth = 0;
        UNROLL
        for (u32 key : keys) best = max(best, key);
        const u32 holders = __ballot_sync(ALL_LANES, best == warp_max(best));
        UNROLL
        for (int n = EACH - 1; n >= 0; n--) nth = keys[n] == best ? n : nth;
        const bool is_first = holders << 31 - lane() == 1u << 31;
        UNROLL
        for (u32 n = 0; n < EACH; n++) keys[n] = is_first && n == nth ? 0 : keys[n];
        return __shfl_sync(ALL_LANES, item(nth), __ffs(holders) - 1);
    }
};

constexpr u32 LANE_EXPERTS = (EXPERTS + 31) / 32;

INLINE u32 candidate_key(float rank) { return max(sort_key(rank), 1u); }

// One token's router.
struct Router {
    const float *logits, *bias;

    // What an expert ranks by.
    INLINE float rank(u32 expert) const {
        return SIGMOID ? sigmoid(logits[expert]) + (bias ? bias[expert] : 0.0f) : logits[expert];
    }

    // The experts in some groups, given as a bit for each.
    static INLINE Candidates<LANE_EXPERTS> within(Candidates<LANE_EXPERTS> experts, u32 groups) {
        UNROLL
        for (u32 n = 0; n < LANE_EXPERTS; n++) {
            if (!(groups >> experts.item(n) / (EXPERTS / GROUPS) % 32 & 1)) experts.keys[n] = 0;
        }
        return experts;
    }

    // A bit for each of the groups whose two best experts rank highest.
    INLINE u32 best_groups(const Candidates<LANE_EXPERTS>& experts) const {
        Candidates<1> groups = {};
        NO_UNROLL
        for (u32 group = 0; group < GROUPS; group++) {
            auto members = within(experts, 1u << group);
            const u32 first = members.take_best(), second = members.take_best();
            if (lane() == group) groups.keys[0] = candidate_key(rank(first) + rank(second));
        }
        u32 kept = 0;
        NO_UNROLL
        for (u32 place = 0; place < GROUPS_USED; place++) kept |= 1u << groups.take_best();
        return kept;
    }

    // A warp ranks the experts. Lane r returns that of rank r. They are distinct and in range whatever the
    // logits hold.
    INLINE u32 top_experts() const {
        Candidates<LANE_EXPERTS> experts;
        UNROLL
        for (u32 n = 0; n < LANE_EXPERTS; n++)
            experts.keys[n] = experts.item(n) < EXPERTS ? candidate_key(rank(experts.item(n))) : 0;
        if (GROUPS > 1) experts = within(experts, best_groups(experts));
        u32 mine = 0;
        UNROLL
        for (u32 place = 0; place < EXPERTS_USED; place++) {
            const u32 winner = experts.take_best();
            mine = lane() == place ? winner : mine;
        }
        return mine;
    }
};

// A warp picks and weights one token's experts, and returns them as `top_experts` does.
INLINE u32 pick(const RouteArgs& a, u32 token) {
    const float* logits = a.logits + size_t(token) * EXPERTS;
    const u32 mine = Router{logits, a.bias}.top_experts();
    const float logit = logits[mine], top = __shfl_sync(ALL_LANES, logit, 0);
    const float score = lane() >= EXPERTS_USED ? 0.0f : SIGMOID ? sigmoid(logit) : expf(logit - top);
    float divisor = 1.0f;
    if (a.renormalizes) {
        // Sigmoids may all be 0.
        divisor = warp_sum(score) + 1e-20f;
    } else if (!SIGMOID) {
        float sum = 0.0f;
        NO_UNROLL
        for (u32 expert = lane(); expert < EXPERTS; expert += 32) sum += expf(logits[expert] - top);
        divisor = warp_sum(sum);
    }
    const float weight = score / divisor * a.scale * (a.expert_scales ? a.expert_scales[mine] : 1.0f);
    if (lane() < EXPERTS_USED)
        a.picks[token * EXPERTS_USED + lane()] = {mine, weight, STAGE, token * EXPERTS_USED + lane()};
    return mine;
}

// A small window's experts are picked by `dispatch` instead. Grid: tokens, eight a block.
KERNEL __launch_bounds__(256) pick_experts(const RouteArgs a) {
    await_previous_kernel();
    if (8 * blockIdx.x + warp() < a.tokens) pick(a, 8 * blockIdx.x + warp());
}
