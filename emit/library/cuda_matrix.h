// Matrix instructions for CUDA, and the copies that feed them. helpers.py explains the format.

//: shared_address mention
$inline unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

//: copy_async u8
// Starts to copy N elements to shared memory; zeros if not `valid`. Under 4 bytes do not go in the background.
template <int N, typename T>
$inline void copy_async(T* to, const T* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    if constexpr (N * sizeof(T) == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
        return;
    } else if constexpr (N * sizeof(T) == 4) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
                     :: "r"(shared_address(to)), "l"(from), "r"(valid ? 4 : 0) : "memory");
        return;
    }
#endif
    struct alignas(N * sizeof(T)) Run { T items[N]; };
    *reinterpret_cast<Run*>(to) = valid ? *reinterpret_cast<const Run*>(from) : Run{};
}
//: copy_16_bytes u8
// Starts to copy 16 bytes to shared memory; zeros if not `valid`.
$inline void copy_16_bytes(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
#else
    struct alignas(16) Run { unsigned words[4]; };
    *static_cast<Run*>(to) = valid ? *static_cast<const Run*>(from) : Run{};
#endif
}
//: commit_copies u8
// Makes a group of the copies that this thread has started since the last.
$inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
//: await_copies u8
// Waits for all this thread's groups of copies but the last N.
template <int N>
$inline void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(N) : "memory");
#endif
}

//: load_matrices u8
// Each lane names a row of 16 bytes, and gets a word of each of the four 8-row matrices$WHICH.
$inline void $NAME(void* fragment, const void* row) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 750
#error "These kernels need sm_75 or later. For this GPU, emit them again with its architecture: --arch sm_70, say."
#endif
    unsigned r[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4$TRANS.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(row)) : "memory");
    memcpy(fragment, r, sizeof r);
}

//: load_transposed_bytes u8
// Gives $WHAT from 32 rows of 16 bytes, each of which has one term of the sum.
// ldmatrix transposes only pairs of bytes, so the lanes then exchange the even and the odd columns.
$inline void $NAME(void* fragment, const void* row) {
    unsigned pairs[4], r[4];
    $LOAD(pairs, row);
    const int lane = threadIdx.x % 32, holder = lane / 8 * 4 + lane % 4 + (lane & 4) * 4;
    const int offered = (lane & 2 ? 0x2064 : 0x6420) ^ (lane & 16 ? 0x1111 : 0);
    for (int k = 0; k < 2; ++k) {
        const unsigned x = __shfl_sync(ALL_LANES, __byte_perm(pairs[2 * k], pairs[2 * k + 1], offered), holder);
        const unsigned y =
            __shfl_sync(ALL_LANES, __byte_perm(pairs[2 * k], pairs[2 * k + 1], offered ^ 0x1111), holder ^ 16);
        r[$FIRST] = lane & 4 ? y : x;
        r[$SECOND] = lane & 4 ? x : y;
    }
    memcpy(fragment, r, sizeof r);
}

//: trade_pairs u8
// A lane has a pair of columns in each of two blocks. It trades one with its neighbour, and so has four in a row.
$inline void trade_pairs(void* items) {
    unsigned pairs[2];
    memcpy(pairs, items, sizeof pairs);
    const bool is_odd = threadIdx.x & 1;
    const unsigned taken = __shfl_xor_sync(ALL_LANES, is_odd ? pairs[0] : pairs[1], 1);
    const unsigned four[2] = {is_odd ? taken : pairs[0], is_odd ? pairs[1] : taken};
    memcpy(items, four, sizeof four);
}

//: fast_exp2 f32
// One instruction, within 2 ulp. Results below 2^-126 are 0.
$inline float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

//: mma f16
// d (16 x 8) += a (16 x 16) * b (16 x 8), on the tensor cores. Each lane holds a fragment of each.
$inline void mma_f16(float* d, const __half* a_items, const __half* b_items) {
    unsigned a[4], b[2];
    memcpy(a, a_items, sizeof a);
    memcpy(b, b_items, sizeof b);
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    for (int k = 0; k < 2; ++k)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
#endif
}
//: mma bf16 f32
// d (16 x 8) += a (16 x $K) * b ($K x 8), on the tensor cores. Each lane holds a fragment of each.
$inline void $NAME(float* d, const $T* a_items, const $T* b_items) {
#if __CUDA_ARCH__ >= 800
    unsigned a[4], b[2];
    memcpy(a, a_items, sizeof a);
    memcpy(b, b_items, sizeof b);
    asm volatile("mma.sync.aligned.m16n8k$K.row.col.f32.$A.$B.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else  // Turing has no such instruction, so each lane fetches its two rows and two columns from their holders.
    constexpr int PER_WORD = 4 / sizeof($T);
    const int lane = threadIdx.x % 32;
    #pragma unroll 1
    for (int holder = 0; holder < 4; ++holder) {
        #pragma unroll
        for (int k = 0; k < 2 * PER_WORD; ++k) {
            float rows[2], columns[2];
            for (int i = 0; i < 2; ++i) {
                rows[i] = __shfl_sync(ALL_LANES, float(a_items[k + (k / PER_WORD + i) * PER_WORD]), holder, 4);
                columns[i] = __shfl_sync(ALL_LANES, float(b_items[k]), lane % 4 * 8 + i * 4 + holder);
            }
            for (int i = 0; i < 4; ++i) d[i] = fmaf(rows[i / 2], columns[i % 2], d[i]);
        }
    }
#endif
}
//: mma i8 u8
// d (16 x 8) += a (16 x 32) * b (32 x 8), on the tensor cores. Each lane holds a fragment of each.
$inline void $NAME(int* d, const $T* a_items, const $RIGHT* b_items) {
    unsigned a[4], b[2];
    memcpy(a, a_items, sizeof a);
    memcpy(b, b_items, sizeof b);
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.$A.$B.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
    for (int i = 0; i < 4; ++i)
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.$A.$B.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                     : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]));
#endif
}
//: widen_pair f8e4m3 f8e5m2
$inline void $NAME(__half* to, const $T* from) {
#if FP8_INSTRUCTIONS
    unsigned short narrow;
    memcpy(&narrow, from, 2);
    const auto wide = __nv_cvt_fp8x2_to_halfraw2(narrow, __NV_$FORMAT);
    memcpy(to, &wide, 4);
#else
    for (int i = 0; i < 2; ++i) to[i] = $WIDEN(from[i]);
#endif
}
//: mma f8e4m3 f8e5m2
// d (16 x 8) += a (16 x 32) * b (32 x 8), on the tensor cores. Each lane holds a fragment of each.
$inline void $NAME(float* d, const $T* a_items, const $RIGHT* b_items) {
#if __CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200  // on those between, ptxas would go through halves, and more slowly
    unsigned a[4], b[2];
    memcpy(a, a_items, sizeof a);
    memcpy(b, b_items, sizeof b);
    float c[4] = {};  // the instruction keeps fewer digits than a float has, so it sums only its own 32 terms
    asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.$A.$B.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    for (int i = 0; i < 4; ++i) d[i] += c[i];
#else  // A half holds any 8-bit float.
    for (int k = 0; k < 2; ++k) {
        __half a[8], b[4];
        for (int i = 0; i < 4; ++i) $WIDEN_A(&a[2 * i], &a_items[8 * k + i % 2 * 4 + i / 2 * 2]);
        for (int i = 0; i < 2; ++i) $WIDEN_B(&b[2 * i], &b_items[4 * k + 2 * i]);
        $HALVES(d, a, b);
    }
#endif
}

//: swizzle i32
// The place of an element in a shared tile. Rows permute their 16-byte chunks, so that 8 rows use all the banks.
$inline int swizzle(int row, int column, int columns, int chunk) {
    const int chunks = columns / chunk, phases = chunks % 8 ? chunks & -chunks : 8;
    int place = row * columns + (column ^ (row & 7) / (8 / phases) * chunk);
    asm("" : "+r"(place));  // with its bits hidden, what is added to it stays an immediate and takes no register
    return place;
}
