// One decoder for each tensor type, named as in GGUF. Each sees one row of one tiled block.

// A lane serves rows 2g and 2g + 1 of a tile. Both ask for the same 8 bytes, and the compiler loads
// them once. They are plain loads, since read-only ones would be moved behind `await_previous_kernel`.
struct Row {
    const u8* block;
    // 0 or 1, known when compiling.
    int odd;
    // The block is a copy in shared memory. Also known when compiling.
    bool is_staged = false;

    template <class T>
    INLINE T both(int words) const {
        if (!is_staged) __builtin_assume(__isGlobal(block));
        return ((const T*)(block + 64 * words))[lane() / 4];
    }

    INLINE u32 word(int index) const { return both<u64>(index) >> 32 * odd; }

    // The 2-byte piece behind `words` words, in the low 16 bits.
    INLINE u32 piece(int words) const { return both<u32>(words) >> 16 * odd; }

    // The same for a piece of 1 byte.
    INLINE u32 byte_piece(int words) const { return both<u16>(words) >> 8 * odd & 255; }
};

// What lane t of a row needs of a 32-value group.
struct Group {
    // As int8: values 4t to 4t + 3, and the same from 16 on.
    uint2 w;
    float scale;
    float minimum;
    // The integer scales of the two halves.
    int halves[2];
    // The same for the minimum.
    int half_minimums[2];
};

// Each quantized type sets VALUES and BYTES, of a block, and `decode(row, group in the block, t)`.
struct Quantized {
    static constexpr bool FLOAT = false, MINIMUM = false, HALVES = false, HALF_MINIMUMS = false, ROW_SCALES = false;
    // With the scales of the halves, the dot product would overflow 32 bits.
    static constexpr bool LARGE_HALVES = false;
    // The size of the grid that `stage_grid` copies, if the type has one.
    static constexpr u32 GRID_WORDS = 0;
};

// An f16's value times one of a word's bytes. It is exact, and needs no conversion.
INLINE float times_byte(float factor, u32 word, int index) {
    return fmaf(factor, __uint_as_float(__byte_perm(0x4b000000u, word, 0x3004 + index)), factor * -8388608.0f);
}

// Takes `offset` from each of four bytes below 128, giving int8.
INLINE u32 minus_each(u32 bytes, u32 offset) { return (bytes + (128 - offset) * 0x01010101u) ^ 0x80808080u; }

INLINE u32 nibbles(u32 word, int high) { return word >> 4 * high & 0x0f0f0f0fu; }

// The bits of `ones` where the mask has them, and otherwise those of `zeros`.
INLINE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xca;" : "=r"(bits) : "r"(mask), "r"(ones), "r"(zeros));
    return bits;
}

struct Q8_0 : Quantized {
    static constexpr int VALUES = 32, BYTES = 34;
    static INLINE Group decode(Row row, int, int t) { return {{row.word(t), row.word(4 + t)}, from_f16(row.piece(8))}; }
};

// d, dmin, and eight 6-bit scales and minimums in three words.
struct SixBitScales : Quantized {
    static constexpr bool MINIMUM = true;
    static constexpr int VALUES = 256;
    static INLINE Group scaled(uint2 w, Row row, int j) {
        const auto fields = [&](int which) {
            const u32 first = row.word(1 + which), rest = row.word(3) >> 4 * which;
            return (j & 4 ? select_bits(0x0f0f0f0fu, rest, first >> 2) : first) & 0x3f3f3f3fu;
        };
        return {w, times_byte(from_f16(row.word(0)), fields(0), j % 4),
                times_byte(-from_f16(row.word(0) >> 16), fields(1), j % 4)};
    }
};

struct Q4_K : SixBitScales {
    static constexpr int BYTES = 144;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int at) { return nibbles(row.word(4 + j / 2 * 8 + at), j % 2); };
        return scaled({four(t), four(4 + t)}, row, j);
    }
};

struct Q5_K : SixBitScales {
    static constexpr int BYTES = 176;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int at) {
            return nibbles(row.word(12 + j / 2 * 8 + at), j % 2) | (row.word(4 + at) >> j & 0x01010101u) << 4;
        };
        return scaled({four(t), four(4 + t)}, row, j);
    }
};

struct Q6_K : Quantized {
    static constexpr bool HALVES = true;
    static constexpr int VALUES = 256, BYTES = 210;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int at) {
            const u32 low = row.word(j / 4 * 16 + j % 2 * 8 + at) >> j / 2 % 2 * 4,
                      high = row.word(32 + j / 4 * 8 + at);
            const u32 placed =
                j % 4 < 3 ? (high & 0x03030303u << j % 4 * 2) * (16 >> j % 4 * 2) : high >> 2 & 0x30303030u;
            // This takes 32 from each. Its carries end in the low nibbles, which are replaced.
            return select_bits(0x0f0f0f0fu, low, placed + 0xe0e0e0e0u);
        };
        const u32 scales = row.word(48 + j / 2) >> j % 2 * 16;
        return {
            {four(t), four(4 + t)}, from_f16(row.piece(52)), 0.0f, {(signed char)scales, (signed char)(scales >> 8)}};
    }
};

// Each float type sets BYTES, of a value, and `pair(row, i)`: values 2i and 2i + 1.
struct Float {
    static constexpr bool FLOAT = true, ROW_SCALES = false;
    static constexpr int VALUES = 1;
    static constexpr u32 GRID_WORDS = 0;
};

struct F32 : Float {
    static constexpr int BYTES = 4;
    static INLINE float2 pair(Row row, int i) {
        return {__uint_as_float(row.word(2 * i)), __uint_as_float(row.word(2 * i + 1))};
    }
};

struct F16 : Float {
    static constexpr int BYTES = 2;
    static INLINE float2 pair(Row row, int i) { return {from_f16(row.word(i)), from_f16(row.word(i) >> 16)}; }
};

struct BF16 : Float {
    static constexpr int BYTES = 2;
    static INLINE float2 pair(Row row, int i) {
        return {__uint_as_float(row.word(i) << 16), __uint_as_float(row.word(i) & 0xffff0000u)};
    }
};

struct F8_E4M3 : Float {
    static constexpr bool ROW_SCALES = true;
    static constexpr int BYTES = 1;
    static INLINE float value(u32 byte) { return from_f16((byte & 128) << 8 | (byte & 127) << 7) * 256.0f; }
    static INLINE float2 pair(Row row, int i) {
        const u32 both = row.word(i / 2) >> i % 2 * 16;
        return {value(both), value(both >> 8)};
    }
};
