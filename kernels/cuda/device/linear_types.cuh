// The decoders of the other types whose weights are plain bit fields. kernels/scalar describes their blocks.

// `count` bits from bit `lowest` of a byte on, counted from the first word. They lie in one word.
INLINE u32 field(Row row, int byte, int lowest, int count) {
    const int bit = 8 * byte + lowest;
    return row.word(bit / 32) >> bit % 32 & ((1u << count) - 1);
}

// Moves four bits to the lowest bit of a byte each.
INLINE u32 spread(u32 four_bits) { return four_bits * 0x00204081u & 0x01010101u; }

struct Q2_K : Quantized {
    static constexpr bool HALVES = true, HALF_MINIMUMS = true;
    static constexpr int VALUES = 256, BYTES = 84;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int at) { return row.word(4 + j / 4 * 8 + at) >> j % 4 * 2 & 0x03030303u; };
        const int both = field(row, 2 * j, 0, 16);
        return {{four(t), four(4 + t)},
                from_f16(row.word(20)),
                -from_f16(row.word(20) >> 16),
                {both & 15, both >> 8 & 15},
                {both >> 4 & 15, both >> 12}};
    }
};

struct Q3_K : Quantized {
    static constexpr bool HALVES = true;
    static constexpr int VALUES = 256, BYTES = 110;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int at) {
            const u32 low = row.word(8 + j / 4 * 8 + at) >> j % 4 * 2 & 0x03030303u;
            return minus_each(low | (row.word(at) >> j & 0x01010101u) << 2, 4);
        };
        const u32 scales = nibbles(row.word(24 + j / 2 % 2), j / 4) | (row.word(26) >> j / 2 * 2 & 0x03030303u) << 4;
        const int both = scales >> j % 2 * 16;
        return {{four(t), four(4 + t)}, from_f16(row.piece(27)), 0.0f, {(both & 63) - 32, (both >> 8 & 63) - 32}};
    }
};

struct Q2_0 : Quantized {
    static constexpr int VALUES = 64, BYTES = 18;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int half) {
            const u32 pairs = __byte_perm(row.word(2 * j + half), 0, 0x4440 + t) * 0x1001;
            return minus_each((pairs | pairs << 6) & 0x03030303u, 1);
        };
        return {{four(0), four(1)}, from_f16(row.piece(4))};
    }
};

// A block that ends with 16 bytes of nibbles. FIFTH: a word of fifth bits comes before them. With a minimum,
// d and it are the first word; without, d is the odd piece and the weights are centred.
template <bool FIFTH, bool WITH_MINIMUM>
struct Legacy : Quantized {
    static constexpr bool MINIMUM = WITH_MINIMUM;
    static constexpr int VALUES = 32, WORDS = 4 + FIFTH + MINIMUM, BYTES = 4 * WORDS + (MINIMUM ? 0 : 2);
    static INLINE Group decode(Row row, int, int t) {
        const auto four = [&](int half) {
            u32 bytes = nibbles(row.word(WORDS - 4 + t), half);
            if constexpr (FIFTH) bytes |= spread(row.word(WORDS - 5) >> (16 * half + 4 * t) & 15) << 4;
            return MINIMUM ? bytes : minus_each(bytes, FIFTH ? 16 : 8);
        };
        if constexpr (MINIMUM)
            return {{four(0), four(1)}, from_f16(row.word(0)), from_f16(row.word(0) >> 16)};
        else
            return {{four(0), four(1)}, from_f16(row.piece(WORDS))};
    }
};

using Q4_0 = Legacy<false, false>;
using Q4_1 = Legacy<false, true>;
using Q5_0 = Legacy<true, false>;
using Q5_1 = Legacy<true, true>;
