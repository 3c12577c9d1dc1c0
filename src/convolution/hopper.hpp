// Hopper's warpgroup matrix instructions, which read both factors straight from shared memory.
#pragma once

#include "../device/launch.hpp"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && (DATATYPE == 0 || DATATYPE == 3)
#define MARVIN_HAS_WARPGROUPS 1
#else
#define MARVIN_HAS_WARPGROUPS 0
#endif

#if DATATYPE == 0
#define MARVIN_FACTOR_TYPES ".f16.f16"
#else
#define MARVIN_FACTOR_TYPES ".bf16.bf16"
#endif

namespace marvin::hopper {

inline constexpr int kGroupThreads = 128;

inline bool is_available(const Device& device) { return kMixedPrecision && device.properties().major == 9; }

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

// Where the instructions are missing a kernel is empty, which its launch bounds tell.
template <class Kernel>
bool is_built(Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes.maxThreadsPerBlock >= kGroupThreads;
}

template <class Kernel>
void require(Kernel kernel) {
  if (!is_built(kernel)) fail("this build has no code for sm_90a");
}

// Lets a kernel have all of a multiprocessor's shared memory, and returns that in packs.
template <class Kernel>
Index prepare(const Device& device, Kernel kernel) {
  require(kernel);
  const auto bytes = static_cast<int>(device.properties().sharedMemPerBlockOptin);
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

// Through a shuffle, so that the compiler keeps the value in a register instead of working it out again in a loop.
__device__ inline int kept(int value) { return __shfl_sync(0xffffffffU, value, threadIdx.x % 32); }

// Starts copying a pack, or zeros, to shared memory.
__device__ inline void fetch(unsigned target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target * 16), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

// Ends this thread's copies and stores, and shows them to the tensor cores. A barrier must follow.
__device__ inline void publish() { asm volatile("cp.async.wait_all;\nfence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier in one pack of shared memory, whose phase ends when its callers have arrived and the copy engine has
// delivered what they expect.
struct Arrival {
  unsigned address;

  __device__ explicit Arrival(int index) : address((pack_address(shared_memory()) + index) * 16) {}

  // publish() and a barrier must follow.
  __device__ void initialise(int callers = 1) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(callers) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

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

// Stages that one thread fills and some warps empty, in turn. Each side keeps its own place in the ring.
struct Ring {
  int first;  // Two barriers for each stage start here.
  int stages;
  int stage = 0;
  int round = 0;

  __device__ Ring(int first_barrier, int count) : first(first_barrier), stages(count) {}

  __device__ Arrival filled() const { return Arrival(first + 2 * stage); }
  __device__ Arrival emptied() const { return Arrival(first + 2 * stage + 1); }
  __device__ void await_full() const { filled().await(round); }
  __device__ void await_empty() const { emptied().await(round + 1); }  // A new barrier passes for the phase before.

  __device__ void advance() {
    if (++stage == stages) stage = 0, ++round;
  }

  // One whole warp calls this.
  __device__ void initialise(int emptying_warps) const {
    const int lane = threadIdx.x % 32;
    if (lane < 2 * stages) Arrival(first + lane).initialise(lane % 2 == 0 ? 1 : emptying_warps);
  }
};

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kBatchesLeft = 0>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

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

#define MARVIN_FOUR(i) "+f"(at[i]), "+f"(at[(i) + 1]), "+f"(at[(i) + 2]), "+f"(at[(i) + 3])
#define MARVIN_SIXTEEN(i) MARVIN_FOUR(i), MARVIN_FOUR((i) + 4), MARVIN_FOUR((i) + 8), MARVIN_FOUR((i) + 12)
#define MARVIN_PRODUCT(columns) "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" MARVIN_FACTOR_TYPES " "
#define MARVIN_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define MARVIN_FIRST_32 MARVIN_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define MARVIN_FIRST_48 MARVIN_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"

  // Adds a product over 16 terms, of operands that are both along_packs() or, if kAcross, both across_packs().
  template <int kAcross = 0>
  __device__ void add(std::uint64_t a, std::uint64_t b) {
    if constexpr (kColumns == 32) {
      asm volatile(MARVIN_PRODUCT(32) "{" MARVIN_FIRST_16 "}, %16, %17, 1, 1, 1, %18, %18;"
                   : MARVIN_SIXTEEN(0)
                   : "l"(a), "l"(b), "n"(kAcross));
    } else if constexpr (kColumns == 64) {
      asm volatile(MARVIN_PRODUCT(64) "{" MARVIN_FIRST_32 "}, %32, %33, 1, 1, 1, %34, %34;"
                   : MARVIN_SIXTEEN(0), MARVIN_SIXTEEN(16)
                   : "l"(a), "l"(b), "n"(kAcross));
    } else {
      asm volatile(MARVIN_PRODUCT(96) "{" MARVIN_FIRST_48 "}, %48, %49, 1, 1, 1, %50, %50;"
                   : MARVIN_SIXTEEN(0), MARVIN_SIXTEEN(16), MARVIN_SIXTEEN(32)
                   : "l"(a), "l"(b), "n"(kAcross));
    }
  }

#undef MARVIN_FOUR
#undef MARVIN_SIXTEEN
#undef MARVIN_PRODUCT
#undef MARVIN_FIRST_16
#undef MARVIN_FIRST_32
#undef MARVIN_FIRST_48
};

#endif

}  // namespace marvin::hopper
