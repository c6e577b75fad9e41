// Copies from global to shared memory that run beside the arithmetic. On sm_75 they are plain copies.

template <u32 BYTES>
struct alignas(BYTES) Words {
    u32 words[BYTES / 4];
};

// Copies 4, 8 or 16 bytes. Those from `valid` on, an even number, become zeros.
template <u32 BYTES>
INLINE void start_copy(void* to, const void* from, u32 valid = BYTES) {
#if __CUDA_ARCH__ >= 800
    const u32 address = __cvta_generic_to_shared(to);
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(valid) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(BYTES), "r"(valid)
                     : "memory");
#else
    Words<BYTES> copied = *(const Words<BYTES>*)from;
    UNROLL
    for (u32 i = 0; i < BYTES / 4; i++) copied.words[i] &= valid >= 4 * i + 4 ? ~0u : valid > 4 * i ? 0xffffu : 0u;
    *(Words<BYTES>*)to = copied;
#endif
}

// The thread's copies since the last call become a group, which may be empty.
INLINE void end_copy_group() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for the thread's own groups, but for the last PENDING.
template <int PENDING>
INLINE void await_copy_groups() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
