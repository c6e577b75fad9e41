// What a vision tower's kernels share. The operands of products are f16, in PLANES planes: a second one has what
// rounding left over, and a product then takes three passes through the tensor cores in place of one.

constexpr u32 PASSES = PLANES == 2 ? 3 : 1;

// The planes of its left and right operand that a pass multiplies. The small terms come first.
INLINE constexpr u32 left_plane(u32 pass) { return PLANES == 2 && pass == 0; }
INLINE constexpr u32 right_plane(u32 pass) { return PLANES == 2 && pass == 1; }

// Two neighbouring values, as a word for each plane.
struct Pair {
    u32 planes[PLANES];
};

INLINE Pair to_pair(float x, float y) {
    Pair pair;
    UNROLL
    for (u32 plane = 0; plane < PLANES; plane++) {
        pair.planes[plane] = to_two_f16(x, y);
        x -= from_f16(pair.planes[plane]), y -= from_f16(pair.planes[plane] >> 16);
    }
    return pair;
}

// `index` is even. A value beyond f16's range becomes its largest number, and NaN stays.
INLINE void store_pair(const Halves& to, size_t index, float x, float y) {
    const auto bounded = [](float value) { return fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value; };
    const Pair pair = to_pair(bounded(x), bounded(y));
    UNROLL
    for (u32 plane = 0; plane < PLANES; plane++) *(u32*)(to.values + plane * to.plane + index) = pair.planes[plane];
}

// 16 rows of 16 values, as `mma_16_f16` takes them: both halves as its A, or either as its B.
struct Fragment {
    uint2 upper, lower;
};

// Loads four quarters of 8 by 8 values from shared memory. `stride` is the length of a row.
#define LOAD_QUARTERS(modifier, a, b, c, d)                                                            \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];"           \
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                                                  \
                 : "r"(u32(__cvta_generic_to_shared(corner + lane() % 16 * stride + lane() / 16 * 8))) \
                 : "memory")

INLINE Fragment load_fragment(const u16* corner, u32 stride) {
    Fragment f;
    LOAD_QUARTERS("", f.upper.x, f.lower.x, f.upper.y, f.lower.y);
    return f;
}

// The fragment whose rows are the columns in memory.
INLINE Fragment load_transposed(const u16* corner, u32 stride) {
    Fragment f;
    LOAD_QUARTERS(".trans", f.upper.x, f.upper.y, f.lower.x, f.lower.y);
    return f;
}

// Adds the products of a's rows with b's upper rows to `left`, and with its lower rows to `right`.
INLINE void multiply(float (&left)[4], float (&right)[4], const Fragment& a, const Fragment& b) {
    mma_16_f16(left, a.upper, a.lower, b.upper);
    mma_16_f16(right, a.upper, a.lower, b.lower);
}

// A patch's row (x) and column (y), in a picture with this many columns of tokens.
INLINE uint2 patch_place(u32 patch, u32 columns) {
    return {patch / 4 / columns * 2 + patch / 2 % 2, patch / 4 % columns * 2 + patch % 2};
}
