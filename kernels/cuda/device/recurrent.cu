// The layers that carry state from token to token: Gated DeltaNet, and the n-gram layer's convolution.
// A run reads one slot and writes others, so its first state is constant through the window.

// A causal convolution of each channel. A slot keeps its last inputs, the oldest first.
struct Convolution {
    const ConvolutionArgs& a;
    const u32 token;
    const Token at;

    INLINE float* history(u32 slot) const { return a.histories + size_t(slot) * a.slot_floats; }

    // The inputs of the token `back` before this one. None stands for zeros.
    INLINE const float* row(u32 back) const {
        const float* kept = history(at.state) + ((a.taps - 1) * a.dilation + at.offset - back) * a.channels;
        return back <= at.offset ? a.inputs + size_t(token - back) * a.stride : at.state == NO_SLOT ? nullptr : kept;
    }

    INLINE float4 inputs(u32 back, u32 first) const {
        const float* x = row(back);
        return x ? float4{x[first], x[first + 1], x[first + 2], x[first + 3]} : float4{};
    }

    // What is known before the inputs are.
    INLINE void prefetch_constants(u32 first) const {
        prefetch(a.weights + first * a.taps);
        for (u32 back = at.offset + 1; back <= (a.taps - 1) * a.dilation && at.state != NO_SLOT; back++) prefetch(row(back) + first);
    }

    // Of four channels, through SiLU.
    INLINE float4 apply(u32 first) const {
        float4 sums = {};
        _Pragma("unroll 4") for (u32 tap = 0; tap < a.taps; tap++) {
            const float* w = a.weights + first * a.taps + tap;
            const float4 x = inputs((a.taps - 1 - tap) * a.dilation, first);
            sums = {fmaf(w[0], x.x, sums.x), fmaf(w[a.taps], x.y, sums.y), fmaf(w[2 * a.taps], x.z, sums.z), fmaf(w[3 * a.taps], x.w, sums.w)};
        }
        const u32 kept = at.keep == NO_SLOT ? 0 : (a.taps - 1) * a.dilation;
        _Pragma("unroll 3") for (u32 row = 0; row < kept; row++) {
            *(float4*)(history(at.keep) + row * a.channels + first) = inputs(kept - 1 - row, first);
        }
        return {silu(sums.x), silu(sums.y), silu(sums.z), silu(sums.w)};
    }
};

constexpr u32 DELTA_KEYS = DELTA_KEY_HEADS * DELTA_SIZE, DELTA_VALUES = DELTA_VALUE_HEADS * DELTA_SIZE;
constexpr u32 DELTA_CHANNELS = 2 * DELTA_KEYS + DELTA_VALUES;

// Makes each token's q, k and v, and each value head's decay and step. Grid: (a thread for each four
// channels; tokens).
KERNEL __launch_bounds__(128) prepare_delta(const DeltaArgs a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, first = 4 * (128 * blockIdx.x + threadIdx.x);
    const Convolution convolution = {a.convolution, token, a.tokens[token]};
    const bool starts_value = first >= 2 * DELTA_KEYS && first < DELTA_CHANNELS && first % DELTA_SIZE == 0;
    const u32 head = starts_value ? (first - 2 * DELTA_KEYS) / DELTA_SIZE : 0;
    const float decay = a.decay[head], step_bias = a.step_bias[head];
    if (first < DELTA_CHANNELS) convolution.prefetch_constants(first);
    await_previous_kernel();
    if (first >= DELTA_CHANNELS) return;
    const float* gates = convolution.row(0) + DELTA_CHANNELS + DELTA_VALUES + head;
    const float beta = gates[0], alpha = gates[DELTA_VALUE_HEADS] + step_bias;
    const float4 x = convolution.apply(first);
    const float length = sqrtf(team_sum<DELTA_SIZE / 4>(add_dot(0.0f, x, x)) + 1e-6f);
    const float gain = first >= 2 * DELTA_KEYS ? 1.0f : first >= DELTA_KEYS ? 1.0f / length : 1.0f / (length * sqrtf(DELTA_SIZE));
    *(float4*)(a.convolved + size_t(token) * DELTA_CHANNELS + first) = x * gain;
    if (starts_value) {
        const float softplus = alpha > 20.0f ? alpha : log1pf(expf(alpha));
        ((float2*)a.gates)[token * DELTA_VALUE_HEADS + head] = {expf(decay * softplus), sigmoid(beta)};
    }
}

// A slot holds each head's matrix as [value][key]. Eight lanes hold one value's row, and step it through
// a run. Grid: (values, 16 a block; at least the frame's runs).
KERNEL __launch_bounds__(128) step_delta(const DeltaArgs a) {
    constexpr u32 EACH = DELTA_SIZE / 32;
    admit_next_kernel();
    const u32 value = 16 * blockIdx.x + threadIdx.x / 8, head = value / DELTA_SIZE, part = lane() % 8;
    const Run run = blockIdx.y < a.frame->runs ? a.runs[blockIdx.y] : Run{};
    const auto row_in = [&](u32 slot) { return (float4*)(a.states + size_t(slot) * a.convolution.slot_floats + value * DELTA_SIZE) + part; };
    const u32 slot = run.tokens ? a.tokens[run.token].state : NO_SLOT;
    float4 state[EACH] = {};
    UNROLL for (u32 n = 0; n < EACH; n++) {
        if (slot != NO_SLOT) state[n] = row_in(slot)[8 * n];
    }
    await_previous_kernel();
    if (!run.tokens) return;

    struct Step {
        float4 q[EACH], k[EACH];
        float2 decay_and_beta;
        float v;
        u32 keep;
    };
    const auto step_of = [&](u32 token) {
        const float* row = a.convolved + size_t(token) * DELTA_CHANNELS;
        const float4* q = (const float4*)(row + head % DELTA_KEY_HEADS * DELTA_SIZE) + part;
        Step step = {{}, {}, ((const float2*)a.gates)[token * DELTA_VALUE_HEADS + head], row[2 * DELTA_KEYS + value], a.tokens[token].keep};
        UNROLL for (u32 n = 0; n < EACH; n++) step.q[n] = q[8 * n], step.k[n] = q[DELTA_KEYS / 4 + 8 * n];
        return step;
    };
    const u32 last = run.token + run.tokens - 1;
    Step next = step_of(run.token);
    _Pragma("unroll 2") for (u32 token = run.token; token <= last; token++) {
        const Step step = next;
        next = step_of(min(token + 1, last));
        float known = 0.0f, result = 0.0f;
        UNROLL for (u32 n = 0; n < EACH; n++) {
            state[n] = state[n] * step.decay_and_beta.x;
            known += add_dot(0.0f, step.k[n], state[n]);
        }
        const float change = (step.v - team_sum<8>(known)) * step.decay_and_beta.y;
        UNROLL for (u32 n = 0; n < EACH; n++) {
            state[n] = add_scaled(state[n], change, step.k[n]);
            result += add_dot(0.0f, step.q[n], state[n]);
            if (step.keep != NO_SLOT) row_in(step.keep)[8 * n] = state[n];
        }
        result = team_sum<8>(result);
        if (part == 0) a.results[size_t(token) * DELTA_VALUES + value] = result;
    }
}

// Norms and gates each head's result. Grid: (a thread for each four values; tokens).
KERNEL __launch_bounds__(128) gate_delta(const DeltaArgs a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, first = 4 * (128 * blockIdx.x + threadIdx.x);
    const float4 weights = *(const float4*)(a.norm + first % DELTA_SIZE);
    await_previous_kernel();
    if (first >= DELTA_VALUES) return;
    const float4 x = *(const float4*)(a.results + size_t(token) * DELTA_VALUES + first);
    const float* z = a.convolution.inputs + size_t(token) * a.convolution.stride + DELTA_CHANNELS + first;
    const auto gate = [&](int i) { return a.sigmoid_gate ? sigmoid(z[i]) : silu(z[i]); };
    const float4 gates = {gate(0), gate(1), gate(2), gate(3)};
    const float gain = 1.0f / sqrtf(team_sum<DELTA_SIZE / 4>(add_dot(0.0f, x, x)) / DELTA_SIZE + a.epsilon);
    emit(a.output, size_t(token) * DELTA_VALUES + first, x * gain * weights * gates);
}

// Adds the gated value to one stream, and leaves its norm in the key's place for the convolution.
// Grid: (tokens; streams).
KERNEL __launch_bounds__(NORM_THREADS) gate_ngrams(const RecallArgs a) {
    admit_next_kernel();
    const u32 start = blockIdx.y * HIDDEN;
    await_previous_kernel();
    float* row = a.convolution.inputs + size_t(blockIdx.x) * a.convolution.stride;
    float* residual = a.residual + size_t(blockIdx.x) * STREAMS * HIDDEN + start;
    Hidden x = Hidden::at(residual), value = Hidden::at(row + STREAMS * HIDDEN);
    const Hidden key = Hidden::at(row + start).normed(Hidden::at(a.key_norm + start), a.epsilon);
    const float match = key.dot(x.normed(Hidden::at(a.query_norm + start), a.epsilon)) / sqrtf(HIDDEN);
    const float gate = sigmoid(match == 0.0f ? 0.0f : copysignf(sqrtf(fmaxf(fabsf(match), 1e-6f)), match));
    UNROLL for (u32 n = 0; n < Hidden::EACH; n++) value.fours[n] = value.fours[n] * gate, x.fours[n] = add_scaled(x.fours[n], 1.0f, value.fours[n]);
    x.store(residual);
    value.normed(Hidden::at(a.convolution_norm + start), a.epsilon).store(row + start);
}

// Grid: (a thread for each four of a token's residual; tokens).
KERNEL __launch_bounds__(128) convolve_ngrams(const RecallArgs a) {
    admit_next_kernel();
    const u32 token = blockIdx.y, first = 4 * (128 * blockIdx.x + threadIdx.x);
    const Convolution convolution = {a.convolution, token, a.tokens[token]};
    if (first < STREAMS * HIDDEN) convolution.prefetch_constants(first);
    await_previous_kernel();
    if (first >= STREAMS * HIDDEN) return;
    float4& x = *(float4*)(a.residual + size_t(token) * STREAMS * HIDDEN + first);
    x = add_scaled(x, 1.0f, convolution.apply(first));
}
