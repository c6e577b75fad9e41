// Gated DeltaNet. A state slot holds each head's matrix as [value][key], the convolution's inputs, and then the drafts.

constexpr u32 DELTA_KEYS = DELTA_KEY_HEADS * DELTA_SIZE, DELTA_VALUES = DELTA_VALUE_HEADS * DELTA_SIZE;
constexpr u32 DELTA_CHANNELS = 2 * DELTA_KEYS + DELTA_VALUES;

// Makes each token's q, k and v, and each value head's decay and beta. Grid: (a thread for each four
// channels; tokens).
KERNEL __launch_bounds__(128) prepare_delta(const DeltaArgs a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, first = 4 * grid_thread();
    const Convolution convolution(a.convolution, token, a.tokens[token]);
    const bool starts_value = first >= 2 * DELTA_KEYS && first < DELTA_CHANNELS && first % DELTA_SIZE == 0;
    const u32 head = starts_value ? (first - 2 * DELTA_KEYS) / DELTA_SIZE : 0;
    const float decay = a.decay[head], step_bias = a.step_bias[head];
    if (first < DELTA_CHANNELS) convolution.prefetch_constants(first);
    await_previous_kernel();
    if (first >= DELTA_CHANNELS) return;
    const u32 head_at = token * DELTA_VALUE_HEADS + head;
    const float beta = a.beta[head_at], alpha = a.alpha[head_at] + step_bias;
    const float4 x = convolution.apply(first);
    const float length = sqrtf(team_sum<DELTA_SIZE / 4>(add_dot(0.0f, x, x)) + 1e-6f);
    const float gain = first >= 2 * DELTA_KEYS ? 1.0f
                       : first >= DELTA_KEYS   ? 1.0f / length
                                               : 1.0f / (length * sqrtf(DELTA_SIZE));
    *(float4*)(a.convolved + size_t(token) * DELTA_CHANNELS + first) = x * gain;
    if (starts_value) {
        const float softplus = alpha > 20.0f ? alpha : log1pf(expf(alpha));
        ((float2*)a.rates)[head_at] = {expf(decay * softplus), sigmoid(beta)};
    }
}

// What a draft changes in one value's row of a matrix. Replaying it gives the bits that the draft's own step gave.
struct Draft {
    float *change, *decay;
    float4* k;

    INLINE Draft(const DeltaArgs& a, float* slot, u32 index, u32 value) {
        float* const start = slot + a.drafts_at + index * DRAFT_FLOATS;
        change = start + value, decay = start + 2 * DELTA_VALUES + value / DELTA_SIZE;
        k = (float4*)(start + DELTA_VALUES + value / DELTA_SIZE * DELTA_SIZE) + lane() % 8;
    }
};

// Eight lanes hold ROWS values' rows of a matrix, and step them through a sequence. Grid: (eight threads for each ROWS
// values; at least the window's sequences).
template <u32 ROWS>
INLINE void step_rows(const DeltaArgs& a) {
    constexpr u32 EACH = DELTA_SIZE / 32;
    admit_next_kernel();
    const u32 first = grid_thread() / 8 * ROWS, head = first / DELTA_SIZE, part = lane() % 8;
    const Sequence sequence = blockIdx.y < a.window->sequences ? a.sequences[blockIdx.y] : Sequence{};
    const u32 last = sequence.token + max(sequence.tokens, 1u) - 1;
    const auto slot_of = [&](u32 state) {
        return state == NO_STATE ? nullptr : cache_element<float>(a.convolution.page_table, state);
    };
    const Token& at = a.tokens[last];
    float *const before = slot_of(sequence.tokens ? at.state : NO_STATE), *const after = slot_of(at.keep);
    const u32 kept_token = last - at.draft;
    // Added to a token's index in the window, this gives the position after that token. It may wrap round.
    const u32 to_next_position = at.position + 1 - last;
    // The lane's i-th four cells, which are in row i / EACH.
    const auto cells = [&](float* slot, u32 i) { return (float4*)(slot + first * DELTA_SIZE) + 8 * i + part; };
    float4 state[ROWS * EACH] = {};
    if (before) {
        UNROLL
        for (u32 i = 0; i < ROWS * EACH; i++) state[i] = *cells(before, i);
        for (u32 index = 0; index < at.accepted; index++) {
            const Draft draft(a, before, index, first);
            UNROLL
            for (u32 i = 0; i < ROWS * EACH; i++)
                state[i] = add_scaled(state[i] * *draft.decay, draft.change[i / EACH], draft.k[i % EACH * 8]);
        }
    }
    await_previous_kernel();
    if (!sequence.tokens) return;

    struct Step {
        float4 q[EACH], k[EACH];
        float2 decay_and_beta;
        float v[ROWS];
    };
    const auto step_of = [&](u32 token) {
        const float* row = a.convolved + size_t(token) * DELTA_CHANNELS;
        const u32 key_head = DELTA_GROUPED ? head / (DELTA_VALUE_HEADS / DELTA_KEY_HEADS) : head % DELTA_KEY_HEADS;
        const float4* q = (const float4*)(row + key_head * DELTA_SIZE) + part;
        Step step = {{}, {}, ((const float2*)a.rates)[token * DELTA_VALUE_HEADS + head]};
        UNROLL
        for (u32 n = 0; n < EACH; n++) step.q[n] = q[8 * n], step.k[n] = q[DELTA_KEYS / 4 + 8 * n];
        UNROLL
        for (u32 r = 0; r < ROWS; r++) step.v[r] = row[2 * DELTA_KEYS + first + r];
        return step;
    };
    // All lanes take each step together, so a team's sum needs no mask of its own.
    const auto sum_of_eight = [](float value) {
        UNROLL
        for (u32 step = 4; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
        return value;
    };
    Step next = step_of(sequence.token);
    UNROLL_BY(2)
    for (u32 token = sequence.token; token <= last; token++) {
        const Step step = next;
        next = step_of(min(token + 1, last));
        float changes[ROWS], results[ROWS];
        UNROLL
        for (u32 r = 0; r < ROWS; r++) {
            float4* row = state + r * EACH;
            float known = 0.0f, result = 0.0f;
            UNROLL
            for (u32 n = 0; n < EACH; n++) {
                row[n] = row[n] * step.decay_and_beta.x;
                known += add_dot(0.0f, step.k[n], row[n]);
            }
            changes[r] = (step.v[r] - sum_of_eight(known)) * step.decay_and_beta.y;
            UNROLL
            for (u32 n = 0; n < EACH; n++) {
                row[n] = add_scaled(row[n], changes[r], step.k[n]);
                result += add_dot(0.0f, step.q[n], row[n]);
            }
            results[r] = sum_of_eight(result);
        }
        UNROLL
        for (u32 r = 0; r < ROWS; r++) {
            if (part == 0) a.results[size_t(token) * DELTA_VALUES + first + r] = results[r];
        }
        // Before the sequence's end, only a page's last token can have a snapshot.
        if (token < kept_token && (token + to_next_position) % PAGE_TOKENS) continue;
        float* const slot = token < kept_token ? slot_of(a.tokens[token].keep) : after;
        if (!slot) continue;
        if (token <= kept_token) {
            UNROLL
            for (u32 i = 0; i < ROWS * EACH; i++) *cells(slot, i) = state[i];
            continue;
        }
        const Draft draft(a, after, token - kept_token - 1, first);
        UNROLL
        for (u32 r = 0; r < ROWS; r++) {
            if (part == 0) draft.change[r] = changes[r];
        }
        if (first % DELTA_SIZE) continue;
        if (part == 0) *draft.decay = step.decay_and_beta.x;
        UNROLL
        for (u32 n = 0; n < EACH; n++) draft.k[8 * n] = step.k[n];
    }
}

// A small window mostly waits for its state, so it spreads over more threads. In a large one, rows share their loads.
KERNEL __launch_bounds__(DELTA_THREADS) step_delta(const DeltaArgs a) { step_rows<1>(a); }
KERNEL __launch_bounds__(DELTA_THREADS) step_delta_prompt(const DeltaArgs a) { step_rows<DELTA_ROWS>(a); }

// Norms and gates each head's result. Grid: (a thread for each four values; tokens).
KERNEL __launch_bounds__(128) gate_delta(const DeltaArgs a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, first = 4 * grid_thread();
    const float4 weights = *(const float4*)(a.norm.weights + first % DELTA_SIZE);
    await_previous_kernel();
    if (first >= DELTA_VALUES) return;
    const float4 x = *(const float4*)(a.results + size_t(token) * DELTA_VALUES + first);
    const float* z = a.gate + size_t(token) * DELTA_VALUES + first;
    const auto gate = [&](int i) { return a.sigmoid_gate ? sigmoid(z[i]) : silu(z[i]); };
    const float4 gates = {gate(0), gate(1), gate(2), gate(3)};
    const float gain = 1.0f / sqrtf(team_sum<DELTA_SIZE / 4>(add_dot(0.0f, x, x)) / DELTA_SIZE + a.norm.epsilon);
    emit(a.output, size_t(token) * DELTA_VALUES + first, x * gain * weights * gates);
}
