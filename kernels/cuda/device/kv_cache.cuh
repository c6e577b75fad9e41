// The KV cache. A page holds, for each KV head, K as [position][dimension] and then V as
// [dimension][position], so that both products read whole vectors. As int8, each position's f16 scale for
// K, and then for V, follows. A page of latent attention has K and its scales alone.

#define KV_F32 (KV_BITS == 32)
#define KV_INT8 (KV_BITS == 8)
#define LATENT (DECOUPLED_SIZE > 0)
#define SPARSE (CHOSEN_BLOCKS > 0)

// A Cell is what products take; a Stored is what a page holds.
#if KV_F32
typedef float Cell;
INLINE Cell rounded(float value) { return value; }
INLINE Cell to_cell(float value) { return value; }
#else
typedef u16 Cell;
INLINE Cell rounded(float value) { return to_f16(value); }
// Saturates, so that one large value cannot turn a masked product into NaN; a NaN stays one.
INLINE Cell to_cell(float value) { return to_f16(fabsf(value) > 65504.0f ? copysignf(65504.0f, value) : value); }
#endif

#if KV_INT8
// An int8 value is stored plus 128.
typedef u8 Stored;
#else
typedef Cell Stored;
#endif

// Of K, or of V, for one head.
constexpr u32 PAGE_CELLS = PAGE_TOKENS * KEY_SIZE;

// Sparse attention loads a position's K in pieces of this many cells.
constexpr int PIECE_CELLS = HEAD_SIZE / 4 < 128 / KV_BITS ? HEAD_SIZE / 4 : 128 / KV_BITS;

// Where in a page's K or V a dimension of a position lies. Sparse attention reads single positions, perhaps over the
// link. So there each has its V in one place too, and the cells that a lane multiplies are neighbours.
INLINE u32 cell_index(bool is_value, u32 offset, u32 dimension) {
    if (!SPARSE) return is_value ? dimension * PAGE_TOKENS + offset : offset * KEY_SIZE + dimension;
    constexpr u32 N = HEAD_SIZE / 32;
    const u32 of_lane = dimension / 32 * 8 + dimension % 8;
    const u32 in_key = (of_lane / PIECE_CELLS * 4 + dimension / 8 % 4) * PIECE_CELLS + of_lane % PIECE_CELLS;
    const u32 in_value = (dimension / (8 * N) * 8 + dimension % 8) * N + dimension / 8 % N;
    return offset * HEAD_SIZE + (is_value ? in_value : in_key);
}

// One KV head's part of a page.
struct Page {
    u8* start;

    INLINE Stored* keys() const { return (Stored*)start; }
    INLINE Stored* values() const { return keys() + (LATENT ? 0 : PAGE_CELLS); }
    INLINE u16* key_scales() const { return (u16*)(values() + PAGE_CELLS); }
    INLINE u16* value_scales() const { return key_scales() + (LATENT ? 0 : PAGE_TOKENS); }

    // Four warps prefetch the half with the keys (0) or the values (1), if there is a page.
    INLINE void prefetch_half(u32 half) const {
        constexpr u32 WARP_BYTES = PAGE_BYTES / KV_HEADS / 8;
        if (start) prefetch(start + (4 * half + warp()) * WARP_BYTES, WARP_BYTES);
    }

    // A warp stores a position's K or V; the lane holds dimensions 32n + lane.
    INLINE void store(bool is_value, u32 offset, const float (&x)[KEY_SIZE / 32]) const {
        Stored* to = is_value ? values() : keys();
#if KV_INT8
        u32 largest = 0;
        UNROLL
        for (float value : x) largest = max(largest, __float_as_uint(value) & 0x7fffffffu);
        // 128 times the largest scale is still finite in f16.
        const float amax = __uint_as_float(warp_max(largest));
        const u16 scale = to_f16(amax > 64000.0f ? 504.0f : amax / 127.0f);
        if (lane() == 0) (is_value ? value_scales() : key_scales())[offset] = scale;
        const float inverse = from_f16(scale) > 0.0f ? 1.0f / from_f16(scale) : 0.0f;
        const auto stored = [&](float value) {
            return Stored(128 + min(max(__float2int_rn(value * inverse), -127), 127));
        };
#else
        const auto stored = [](float value) { return to_cell(value); };
#endif
        UNROLL
        for (u32 n = 0; n < KEY_SIZE / 32; n++) to[cell_index(is_value, offset, 32 * n + lane())] = stored(x[n]);
    }
};

INLINE Page page_of(const AttentionArgs& a, u32 page, u32 kv_head) {
    return {cache_element<u8>(a.page_table, page) + kv_head * (PAGE_BYTES / KV_HEADS)};
}
