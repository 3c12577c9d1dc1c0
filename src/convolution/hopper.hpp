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

// Swizzled data starts at a multiple of this many packs. The first such stretch of shared memory holds the barriers.
inline constexpr int kAlignment = 64;

// An operand's descriptor, to which its address is added. Shared memory holds it in rows of `width` packs, in groups
// of eight rows. All distances count packs.
MARVIN_HOST_DEVICE constexpr std::uint64_t descriptor(int width, unsigned leading, unsigned stride) {
  const std::uint64_t swizzle = width == 8 ? 1 : width == 4 ? 2 : width == 2 ? 3 : 0;
  return leading << 16 | std::uint64_t{stride} << 32 | swizzle << 62;
}

// The sum runs along the packs: two of them, which are neighbours unless a row has only one.
MARVIN_HOST_DEVICE constexpr std::uint64_t along_packs(int width, unsigned to_second_pack, unsigned to_next_group) {
  return descriptor(width, to_second_pack, to_next_group);
}

// The sum runs down two groups of rows, and further rows of packs lie side by side with the first.
MARVIN_HOST_DEVICE constexpr std::uint64_t across_packs(int width, unsigned to_next_beside, unsigned to_second_group) {
  return width == 1 ? descriptor(width, to_second_group, to_next_beside)
                    : descriptor(width, to_next_beside, to_second_group);
}

#ifdef __CUDACC__

// Lets a kernel have all of a multiprocessor's shared memory, and returns that in packs. Where the instructions are
// missing a kernel is empty, which its launch bounds tell.
template <class Kernel>
Index prepare(const Device& device, Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  if (attributes.maxThreadsPerBlock < kGroupThreads) fail("this build has no code for sm_90a");
  const auto bytes = static_cast<int>(device.properties().sharedMemPerBlockOptin - attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "loading a kernel");
  return bytes / Index{sizeof(uint4)};
}

#endif

#if MARVIN_HAS_WARPGROUPS

__device__ inline uint4* shared_memory() {
  extern __shared__ __align__(1024) uint4 all_packs[];
  return all_packs;
}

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

// A barrier in one pack of shared memory, whose phase ends when the copy engine has delivered the bytes expected.
struct Arrival {
  unsigned address;

  __device__ explicit Arrival(int index) : address((pack_address(shared_memory()) + index) * 16) {}

  // publish() and a barrier must follow.
  __device__ void initialise() const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address) : "memory");
  }

  __device__ void expect(int packs) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(packs * 16) : "memory");
  }

  __device__ void await(int phase) const {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(address),
        "r"(phase & 1)
        : "memory");
  }
};

__device__ inline void commit() {
  asm volatile("wgmma.fence.sync.aligned;\nwgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kBatchesLeft = 0>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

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

#if DATATYPE == 0
#define MARVIN_TYPES ".f32.f16.f16 "
#else
#define MARVIN_TYPES ".f32.bf16.bf16 "
#endif
#define MARVIN_FOUR(i) "+f"(at[i]), "+f"(at[(i) + 1]), "+f"(at[(i) + 2]), "+f"(at[(i) + 3])
#define MARVIN_SIXTEEN(i) MARVIN_FOUR(i), MARVIN_FOUR((i) + 4), MARVIN_FOUR((i) + 8), MARVIN_FOUR((i) + 12)

  // A product over 16 terms, of operands that are both along_packs() or, if kAcross, both across_packs().
  template <int kAcross = 0>
  __device__ void add(std::uint64_t a, std::uint64_t b, bool to_earlier) {
    if constexpr (kColumns == 32) {
      asm volatile(
          "{.reg .pred p; setp.ne.b32 p, %19, 0; wgmma.fence.sync.aligned;\n"
          "wgmma.mma_async.sync.aligned.m64n32k16" MARVIN_TYPES
          "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, p, 1, 1, %18, %18;}"
          : MARVIN_SIXTEEN(0)
          : "l"(a), "l"(b), "n"(kAcross), "r"(+to_earlier));
    } else {
      asm volatile(
          "{.reg .pred p; setp.ne.b32 p, %35, 0; wgmma.fence.sync.aligned;\n"
          "wgmma.mma_async.sync.aligned.m64n64k16" MARVIN_TYPES
          "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,"
          "%26,%27,%28,%29,%30,%31}, %32, %33, p, 1, 1, %34, %34;}"
          : MARVIN_SIXTEEN(0), MARVIN_SIXTEEN(16)
          : "l"(a), "l"(b), "n"(kAcross), "r"(+to_earlier));
    }
  }

#undef MARVIN_TYPES
#undef MARVIN_FOUR
#undef MARVIN_SIXTEEN
};

#endif

}  // namespace marvin::hopper
