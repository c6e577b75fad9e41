// The decoders of the types whose weights come from a codebook. The host declares the codebooks, for those
// programs that need one.

#ifdef CODEBOOKS
CODEBOOKS

// `__byte_perm` without its masking of the selector, so a selector's fourth bit spreads the byte's sign.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

// A word's low nibbles and its high ones, each replaced by its entry.
INLINE uint2 look_up(const u32 (&table)[4], u32 word) {
    const auto four = [&](u32 entries, u32 halves) {
        return permute(permute(table[0], table[1], entries), permute(table[2], table[3], entries), halves);
    };
    const u32 entries = word & 0x77777777u, halves = select_bits(0x44444444u, word >> 1, 0x32103210u);
    const u32 first = four(entries, halves), second = four(entries >> 16, halves >> 16);
    return {permute(first, second, 0x6420), permute(first, second, 0x7531)};
}

struct MXFP4 : Quantized {
    static constexpr int VALUES = 32, BYTES = 17;
    static INLINE Group decode(Row row, int, int t) {
        const u32 exponent = row.byte_piece(4);
        return {look_up(MXFP4_CODEBOOK, row.word(t)),
                __uint_as_float(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23)};
    }
};

struct NVFP4 : Quantized {
    static constexpr bool HALVES = true, LARGE_HALVES = true, ROW_SCALES = true;
    static constexpr int VALUES = 64, BYTES = 36;
    // An unsigned FP8 value in units of 2^-9. Its NaN reads as 0.
    static INLINE int half_scale(u32 byte) {
        const u32 exponent = byte >> 3 & 15, mantissa = byte & 7;
        return byte == 127 ? 0 : exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
    }
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int half) { return nibbles(row.word(1 + 4 * j + 2 * half + t % 2), t / 2); };
        const u32 both = row.word(0) >> 16 * j;
        return {look_up(MXFP4_CODEBOOK, four(0) | four(1) << 4),
                1.0f / 1024.0f,
                0.0f,
                {half_scale(both & 255), half_scale(both >> 8 & 255)}};
    }
};

struct IQ4_NL : Quantized {
    static constexpr int VALUES = 32, BYTES = 18;
    static INLINE Group decode(Row row, int, int t) {
        return {look_up(IQ4_NL_CODEBOOK, row.word(t)), from_f16(row.piece(4))};
    }
};

struct IQ4_XS : Quantized {
    static constexpr int VALUES = 256, BYTES = 136;
    static INLINE Group decode(Row row, int j, int t) {
        const int scale = (row.word(1) >> 4 * j & 15) | (row.word(0) >> (16 + 2 * j) & 3) << 4;
        return {look_up(IQ4_NL_CODEBOOK, row.word(2 + 4 * j + t)), from_f16(row.word(0)) * float(scale - 32)};
    }
};

INLINE u32 byte_of(u32 word, int index) { return permute(word, 0, 0x4440 + index); }

// Four magnitudes, none of them 0, negated by the low nibble of `signs`, or by the one above it.
INLINE u32 with_signs(u32 magnitudes, u32 signs, int nibble) {
    const u32 mask = permute((signs & 15 << 4 * nibble) * (0x10204080u >> 4 * nibble), 0, 0xba98);
    return magnitudes - (mask & 0x01010101u) ^ mask;
}

// Eight signs from the low seven bits of a word and their parity.
INLINE u32 even_signs(u32 bits) { return (bits & 127) + (__popc(bits & 127) << 7); }

INLINE int odd(u32 scale) { return 2 * scale + 1; }

// A type whose 256 weights come from a grid, with d as its odd piece.
template <int BLOCK_BYTES, const auto& CODEBOOK>
struct Grid : Quantized {
    static constexpr int VALUES = 256, BYTES = BLOCK_BYTES;
    // Scattered reads are several times quicker in shared memory, which has room for one grid of up to 8 KiB.
    static constexpr u32 GRID_WORDS = TYPE_COUNT == 1 && sizeof(CODEBOOK) <= 8192 ? sizeof(CODEBOOK) / 4 : 0;

    static INLINE u32* staged_grid() {
        __shared__ __align__(16) u32 words[GRID_WORDS ? GRID_WORDS : 1];
        return words;
    }

    static INLINE void stage_grid() {
        for (u32 i = threadIdx.x; i < GRID_WORDS / 4; i += blockDim.x)
            ((uint4*)staged_grid())[i] = ((const uint4*)CODEBOOK)[i];
        __syncthreads();
    }

    static INLINE u32 grid_word(u32 index) { return GRID_WORDS ? staged_grid()[index] : CODEBOOK[index]; }
    static INLINE float d(Row row) { return from_f16(row.piece(BYTES / 4)); }

    // The block ends with a 4-bit scale for each 16 values.
    static INLINE Group with_nibble_scales(uint2 w, Row row, int j) {
        const u32 both = field(row, BYTES - 10 + j, 0, 8);
        return {w, d(row) * 0.125f, 0.0f, {odd(both & 15), odd(both >> 4)}};
    }
};

// In these five, `four(half)` is the lane's word of that half of the group.
struct IQ3_XXS : Grid<98, IQ3_XXS_CODEBOOK> {
    static INLINE Group decode(Row row, int j, int t) {
        const u32 rest = row.word(16 + j);
        const auto four = [&](int half) {
            return with_signs(grid_word(byte_of(row.word(2 * j + half), t)), even_signs(rest >> 14 * half + t / 2 * 7),
                              t % 2);
        };
        return {{four(0), four(1)}, d(row) * 0.25f * float(odd(rest >> 28))};
    }
};

struct IQ3_S : Grid<110, IQ3_S_CODEBOOK> {
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int half) {
            const u32 ninth_bits = row.word(16 + j / 4) >> 4 * half + t & 0x01010101u;
            const u32 entry = permute(row.word(2 * j + half), ninth_bits, 0xcc40 + j % 4 * 16 + t);
            return with_signs(grid_word(entry), row.word(18 + j) >> 16 * half + 4 * t, 0);
        };
        return {{four(0), four(1)}, d(row) * float(odd(row.word(26) >> 4 * j & 15))};
    }
};

struct IQ2_XXS : Grid<66, IQ2_XXS_CODEBOOK> {
    static INLINE Group decode(Row row, int j, int t) {
        const u32 entries = row.word(2 * j), rest = row.word(2 * j + 1);
        const auto four = [&](int half) {
            return with_signs(grid_word(2 * byte_of(entries, 2 * half + t / 2) + t % 2),
                              even_signs(rest >> 14 * half + t / 2 * 7), t % 2);
        };
        return {{four(0), four(1)}, d(row) * 0.125f * float(odd(rest >> 28))};
    }
};

struct IQ2_XS : Grid<74, IQ2_XS_CODEBOOK> {
    static constexpr bool HALVES = true;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int half) {
            const u32 both = permute(row.word(2 * j + half), 0, 0x4410 + t / 2 * 0x22);
            return with_signs(grid_word(2 * (both & 511) + t % 2), even_signs(both >> 9), t % 2);
        };
        return with_nibble_scales({four(0), four(1)}, row, j);
    }
};

struct IQ2_S : Grid<82, IQ2_S_CODEBOOK> {
    static constexpr bool HALVES = true;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int half) {
            const u32 top_bits = row.word(16 + j / 4) >> 4 * half + t / 2 * 2 & 0x03030303u;
            const u32 entry = permute(row.word(j), top_bits, 0xcc40 + j % 4 * 16 + 2 * half + t / 2);
            return with_signs(grid_word(2 * entry + t % 2), row.word(8 + j) >> 16 * half + 4 * t, 0);
        };
        return with_nibble_scales({four(0), four(1)}, row, j);
    }
};

// A group's word `at`, in eighths. `upper` starts with the entry's upper three bits.
INLINE u32 ternary(u32 entries, u32 upper, bool shifts_down, int at) {
    const u32 entry = (entries >> at / 2 * 8 & 255) | (upper & 7) << 8;
    return minus_each(IQ1_S_CODEBOOK[2 * entry + at % 2] << 3, shifts_down ? 9 : 7);
}

struct IQ1_S : Grid<50, IQ1_S_CODEBOOK> {
    static INLINE Group decode(Row row, int j, int t) {
        const u32 rest = field(row, 32 + 2 * j, 0, 16);
        const auto four = [&](int at) { return ternary(row.word(j), rest >> at / 2 * 3, rest >> 15, at); };
        return {{four(t), four(4 + t)}, d(row) * 0.125f * float(odd(rest >> 12 & 7))};
    }
};

struct IQ1_M : Quantized {
    static constexpr bool HALVES = true;
    static constexpr int VALUES = 256, BYTES = 56;
    static INLINE Group decode(Row row, int j, int t) {
        const auto four = [&](int at) {
            const u32 upper = field(row, 32 + 2 * j, 0, 16) >> at / 2 * 4;
            return ternary(row.word(j), upper, upper & 8, at);
        };
        u32 d = 0;
        UNROLL
        for (int part = 0; part < 4; part++) d |= field(row, 49 + 2 * part, 4, 4) << 4 * part;
        const u32 both = field(row, 48 + j / 2 * 2, j % 2 * 6, 6);
        return {{four(t), four(4 + t)}, from_f16(d) * 0.125f, 0.0f, {odd(both & 7), odd(both >> 3)}};
    }
};
#endif
