// The causal convolution that both recurrent steps use. A sequence reads one slot and writes another, so the state that
// it starts from is constant through the window.

// One token's convolution of each channel. A state slot keeps the last inputs, the oldest first, and then each draft's.
struct Convolution {
    const ConvolutionArgs& a;
    // The token's index in the window and in its sequence, and its number as a draft.
    const u32 token, offset, draft;
    // The last inputs before the sequence, and the last ones after this token if they are kept. Either may be null.
    const float* const before;
    float* const after;

    INLINE Convolution(const ConvolutionArgs& a, u32 token, const Token& at)
        : a(a),
          token(token),
          offset(at.offset),
          draft(at.draft),
          before(history(a, at.state, at.accepted)),
          after(history(a, at.keep, at.draft)) {}

    static INLINE float* history(const ConvolutionArgs& a, u32 state, u32 drafts) {
        return state == NO_STATE ? nullptr
                                 : cache_element<float>(a.page_table, state) + a.history_at + drafts * a.channels;
    }

    INLINE u32 history_tokens() const { return (a.taps - 1) * a.dilation; }

    // The inputs of the token `back` before this one. Null stands for zeros.
    INLINE const float* row(u32 back) const {
        return back <= offset ? a.inputs + size_t(token - back) * a.channels
               : before       ? before + (history_tokens() + offset - back) * a.channels
                              : nullptr;
    }

    INLINE float4 inputs(u32 back, u32 first) const {
        const float* x = row(back);
        return x ? *(const float4*)(x + first) : float4{};
    }

    // Prefetches what is known before the inputs are.
    INLINE void prefetch_constants(u32 first) const {
        prefetch(a.weights + first * a.taps);
        for (u32 back = offset + 1; back <= history_tokens() && before; back++) prefetch(row(back) + first);
    }

    // Convolves four channels, through SiLU, and keeps their inputs if it is to. A draft adds only its own.
    INLINE float4 apply(u32 first) const {
        float4 sums = {};
        const auto add_tap = [&](u32 tap, float4 w) {
            const float4 x = inputs((a.taps - 1 - tap) * a.dilation, first);
            sums = {fmaf(w.x, x.x, sums.x), fmaf(w.y, x.y, sums.y), fmaf(w.z, x.z, sums.z), fmaf(w.w, x.w, sums.w)};
        };
        const float* w = a.weights + first * a.taps;
        // Lanes' weights lie far apart, so each load is slow. The usual four taps of a channel take only one.
        if (a.taps == 4) {
            const float4 *fours = (const float4*)w, c[4] = {fours[0], fours[1], fours[2], fours[3]};
            add_tap(0, {c[0].x, c[1].x, c[2].x, c[3].x}), add_tap(1, {c[0].y, c[1].y, c[2].y, c[3].y});
            add_tap(2, {c[0].z, c[1].z, c[2].z, c[3].z}), add_tap(3, {c[0].w, c[1].w, c[2].w, c[3].w});
        } else {
            for (u32 tap = 0; tap < a.taps; tap++)
                add_tap(tap, {w[tap], w[a.taps + tap], w[2 * a.taps + tap], w[3 * a.taps + tap]});
        }
        const u32 kept = after ? history_tokens() : 0;
        UNROLL_BY(3)
        for (u32 row = draft && kept ? kept - 1 : 0; row < kept; row++) {
            *(float4*)(after + row * a.channels + first) = inputs(kept - 1 - row, first);
        }
        return {silu(sums.x), silu(sums.y), silu(sums.z), silu(sums.w)};
    }
};
