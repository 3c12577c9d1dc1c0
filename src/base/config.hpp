// The release, and the words that all other parts share.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define MARVIN_HOST_DEVICE __host__ __device__
#else
#define MARVIN_HOST_DEVICE
#endif

// Small loops over registers must unroll on the GPU, or their arrays move to slow memory.
#ifdef __CUDA_ARCH__
#define MARVIN_UNROLL _Pragma("unroll")
#else
#define MARVIN_UNROLL
#endif

namespace marvin {

inline constexpr const char* kVersion = "0.3.0";

// Every count and offset. A response may hold more than 2^31 elements.
using Index = std::int64_t;

// std::min and std::max cannot be called from a kernel.
template <class T>
MARVIN_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MARVIN_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

MARVIN_HOST_DEVICE constexpr Index divide_up(Index n, Index divisor) { return (n + divisor - 1) / divisor; }
MARVIN_HOST_DEVICE constexpr Index round_up(Index n, Index multiple) { return divide_up(n, multiple) * multiple; }

}  // namespace marvin
