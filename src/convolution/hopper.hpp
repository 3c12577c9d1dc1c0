// Hopper's warpgroup matrix instructions, which read both factors straight from shared memory.
#pragma once

#include "../device/launch.hpp"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && (DATATYPE == 0 || DATATYPE == 3)
#define MARVIN_HAS_WARPGROUPS 1
#else
#define MARVIN_HAS_WARPGROUPS 0
#endif

namespace marvin::hopper {

inline constexpr int kGroupThreads = 128;

// An operand is made of blocks of eight consecutive packs: 8 rows by 8 columns, or the transpose.
// All three numbers count packs.
MARVIN_HOST_DEVICE constexpr std::uint64_t operand(unsigned start, unsigned to_next_along_sum,
                                                   unsigned to_next_across) {
  return start | to_next_along_sum << 16 | std::uint64_t{to_next_across} << 32;
}

#if MARVIN_HAS_WARPGROUPS

__device__ inline unsigned pack_address(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared)) / 16;
}

// Starts copying a pack, or zeros, to shared memory.
__device__ inline void fetch(unsigned target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target * 16), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

// Ends this thread's copies and stores, and shows them to the tensor cores. A barrier must follow.
__device__ inline void publish() { asm volatile("cp.async.wait_all;\nfence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void sync_group(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

// A 64 by kColumns block of sums, spread over a warpgroup. Of every 8 columns a thread has 2, in rows lane / 4 and
// 8 more of its warp's 16.
template <int kColumns>
struct Sums {
  float at[kColumns / 2];

  // Keeps the compiler from moving uses of the registers across the asynchronous products.
  __device__ void pin() {
    MARVIN_UNROLL
    for (float& sum : at) asm volatile("" : "+f"(sum)::"memory");
  }

  __device__ void end() {
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin();
  }

#if DATATYPE == 0
#define MARVIN_TYPES ".f32.f16.f16 "
#else
#define MARVIN_TYPES ".f32.bf16.bf16 "
#endif
#define MARVIN_FOUR(i) "+f"(at[i]), "+f"(at[(i) + 1]), "+f"(at[(i) + 2]), "+f"(at[(i) + 3])
#define MARVIN_SIXTEEN(i) MARVIN_FOUR(i), MARVIN_FOUR((i) + 4), MARVIN_FOUR((i) + 8), MARVIN_FOUR((i) + 12)

  // Adds a product over 16 terms. A pack holds 8 terms or, if kTransposed, one term of 8 rows or columns.
  template <int kTransposed = 0>
  __device__ void add(std::uint64_t a, std::uint64_t b) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    if constexpr (kColumns == 32) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n32k16" MARVIN_TYPES
                   "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, 1, 1, 1, %18, %18;"
                   : MARVIN_SIXTEEN(0)
                   : "l"(a), "l"(b), "n"(kTransposed));
    } else {
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16" MARVIN_TYPES
                   "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,"
                   "%26,%27,%28,%29,%30,%31}, %32, %33, 1, 1, 1, %34, %34;"
                   : MARVIN_SIXTEEN(0), MARVIN_SIXTEEN(16)
                   : "l"(a), "l"(b), "n"(kTransposed));
    }
  }

#undef MARVIN_TYPES
#undef MARVIN_FOUR
#undef MARVIN_SIXTEEN
};

#endif

}  // namespace marvin::hopper
