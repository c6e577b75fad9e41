// What every kernel uses: launch overlap, conversions, and the activation format of docs/numerics.md.

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define PRAGMA(TEXT) _Pragma(#TEXT)
#define UNROLL_BY(TIMES) PRAGMA(unroll TIMES)

constexpr u32 ALL_LANES = 0xffffffffu;

// Who computes an expert. The helpers come first, so that an owner is also the index of its mailbox.
enum Owner : u32 { CPU, PEER, STAGE };

INLINE u32 lane() { return threadIdx.x % 32; }
INLINE u32 warp() { return threadIdx.x / 32; }
// The same, for a whole warp to call. The compiler then knows that its lanes agree, and needs fewer registers.
INLINE u32 uniform_warp() { return __shfl_sync(ALL_LANES, warp(), 0); }
INLINE u32 grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u32 grid_threads() { return gridDim.x * blockDim.x; }
// Of a power of two.
INLINE u32 log_2(u32 power) { return __popc(power - 1); }
INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// From sm_90 on, kernels start while earlier ones run, as far as the card has room. Until it has
// awaited the one before, a kernel may read only what is constant through the window, and write
// nothing, unless its comment gives a reason. Every kernel awaits, so that its own end stands for
// all earlier ones.
#define OVERLAPS_KERNELS (__CUDA_ARCH__ >= 900)

INLINE void await_previous_kernel() {
#if OVERLAPS_KERNELS
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Without this call, the next kernel starts only once this one has awaited the one before.
INLINE void admit_next_kernel() {
#if OVERLAPS_KERNELS
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// One thread asks for a line of device memory to be brought into L2.
INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// A whole warp asks for a range, aligned to 16 bytes.
INLINE void prefetch(const void* start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    if (lane() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#else
    for (u32 at = 128 * lane(); at < bytes; at += 128 * 32) prefetch((const u8*)start + at);
#endif
}

// A page or a recurrent state, found through its cache's page table. The table is constant through a window.
// As an offset from the table, the address is known to be in global memory, which makes for faster loads.
// `__cvta_global_to_generic` says the same, but NVRTC 13.0 never finishes compiling attention with it.
template <class T>
INLINE T* cache_element(const u64* page_table, u32 element) {
    return (T*)((u8*)page_table + (page_table[element] - (u64)page_table));
}

INLINE u64 clock_ns() {
    u64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

// Loads a word that another process writes.
INLINE u32 load_acquire(const void* word) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

// Converts the f16 in the low 16 bits.
INLINE float from_f16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((u16)bits));
    return value;
}

INLINE u16 to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

INLINE u32 to_two_f16(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 both;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
#else
    return to_f16(low) | u32(to_f16(high)) << 16;
#endif
}

// An unsigned key that sorts as the float does, with both zeros alike.
INLINE u32 sort_key(float value) {
    u32 bits = __float_as_uint(value + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE u32 warp_max(u32 value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(ALL_LANES, value);
#else
    UNROLL
    for (int step = 16; step; step /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
#endif
}

// A team is LANES neighbouring lanes. This is the mask of the calling lane's.
template <u32 LANES>
INLINE u32 team() {
    return ALL_LANES >> 32 - LANES << lane() / LANES * LANES;
}

// The sum over a team, whose lanes call it together.
template <u32 LANES>
INLINE float team_sum(float value) {
    UNROLL
    for (u32 step = LANES / 2; step; step /= 2) value += __shfl_xor_sync(team<LANES>(), value, step);
    return value;
}

INLINE float warp_sum(float value) { return team_sum<32>(value); }

INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }
INLINE float add_dot(float sum, float4 a, float4 b) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

INLINE float4 add_scaled(float4 sum, float scale, float4 a) {
    return {fmaf(scale, a.x, sum.x), fmaf(scale, a.y, sum.y), fmaf(scale, a.z, sum.z), fmaf(scale, a.w, sum.w)};
}

// These use the card's own `expf`, so they are for the trunk alone: experts must agree with the CPU.
INLINE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
INLINE float4 sigmoid(float4 x) { return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)}; }
INLINE float silu(float x) { return x * sigmoid(x); }

constexpr float ROUNDER = 12582912.0f;

// The `exp` of docs/numerics.md.
INLINE float expert_exp(float x) {
    x = fminf(fmaxf(x, -87.0f), 88.0f);
    float t = fmaf(x, 1.442695f, ROUNDER);
    float n = t - ROUNDER;
    float r = fmaf(n, 2.1219444e-4f, fmaf(n, -0.693359375f, x));
    float p = fmaf(1.0f / 720.0f, r, 1.0f / 120.0f);
    p = fmaf(p, r, 1.0f / 24.0f);
    p = fmaf(p, r, 1.0f / 6.0f);
    p = fmaf(p, r, 0.5f);
    p = fmaf(p, r, 1.0f);
    p = fmaf(p, r, 1.0f);
    return p * __uint_as_float((__float_as_uint(t) + 127) << 23);
}

// Writes N values, from `index` on, in the formats that `to` has. The 32 / N neighbouring lanes of a block
// call it together.
template <int N>
INLINE void emit(const Activations& to, size_t index, const float (&values)[N]) {
    constexpr u32 LANES = 32 / N;
    struct alignas(4 * N) Floats {
        float values[N];
    } floats;
    UNROLL
    for (int i = 0; i < N; i++) floats.values[i] = values[i];
    if (to.floats) *(Floats*)(to.floats + index) = floats;
    if (!to.blocks) return;
    u32 largest = 0;
    UNROLL
    for (float value : values) largest = max(largest, __float_as_uint(value) & 0x7fffffffu);
    if constexpr (N == 1) {
        largest = warp_max(largest);
    } else {
        UNROLL
        for (int step = 1; step < LANES; step *= 2) {
            largest = max(largest, __shfl_xor_sync(team<LANES>(), largest, step));
        }
    }
    const float amax = __uint_as_float(largest), scale = amax / 127.0f, inverse = 127.0f / amax;
    const bool usable = amax >= 1e-30f && largest < 0x7f800000u;
    struct alignas(N) Bytes {
        u8 values[N];
    } bytes;
    int sum = 0;
    UNROLL
    for (int i = 0; i < N; i++) {
        const int q = usable ? __float2int_rn(values[i] * inverse) : 0;
        bytes.values[i] = q, sum += q;
    }
    UNROLL
    for (int step = 1; step < LANES / 2; step *= 2) sum += __shfl_xor_sync(team<LANES>(), sum, step);
    const int other = __shfl_xor_sync(team<LANES>(), sum, LANES / 2);
    Block* block = to.blocks + index / 32;
    ((Bytes*)&block->q)[lane() % LANES] = bytes;
    if (lane() % LANES == 0)
        *(float4*)&block->scale = {scale, scale * float(sum + other), __int_as_float(sum), __int_as_float(other)};
}

INLINE void emit(const Activations& to, size_t index, float4 x) { emit<4>(to, index, {x.x, x.y, x.z, x.w}); }
