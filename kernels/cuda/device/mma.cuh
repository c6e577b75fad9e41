// Tensor-core products of a 16-row A with an 8-column B. With g = lane / 4 and t = lane % 4, a lane
// holds A's rows g and g + 8, B's column g, and of C those rows at columns 2t and 2t + 1. sm_75 has
// only smaller shapes, which add up to the same.

// 16 int8 products for each cell; the lane holds values 4t to 4t + 3.
INLINE void mma_16_int8(int (&c)[4], u32 row, u32 row_below, u32 column) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(row), "r"(row_below), "r"(column));
#else
    UNROLL
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+r"(c[2 * half]), "+r"(c[2 * half + 1])
            : "r"(half ? row_below : row), "r"(column));
    }
#endif
}

// Two of the above in one step.
INLINE void mma_32_int8(int (&c)[4], uint2 row, uint2 row_below, uint2 column) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(row.x), "r"(row_below.x), "r"(row.y), "r"(row_below.y), "r"(column.x), "r"(column.y));
#else
    mma_16_int8(c, row.x, row_below.x, column.x);
    mma_16_int8(c, row.y, row_below.y, column.y);
#endif
}

// 16 f16 products for each cell, four from each of a row's lanes.
INLINE void mma_16_f16(float (&c)[4], uint2 row, uint2 row_below, uint2 column) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(row.x), "r"(row_below.x), "r"(row.y), "r"(row_below.y), "r"(column.x), "r"(column.y));
#else
    UNROLL
    for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(half ? row.y : row.x), "r"(half ? row_below.y : row_below.x), "r"(half ? column.y : column.x));
    }
#endif
}

// Loads four int8 B operands of 16 values from shared memory. Lane 8i + g names column g of operand i.
INLINE uint4 load_columns(const uint4* column) {
    uint4 words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(u32(__cvta_generic_to_shared(column))));
    return words;
}
