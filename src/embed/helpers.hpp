// The small names that programs written for the original Marvin use beside Net and Solver.
#pragma once

#include "../cli/activate_command.hpp"

namespace marvin {

[[noreturn]] inline void FatalError(int line = 0) { fail("fatal error at line ", line); }
inline void checkCUDA(int line, cudaError_t status) { check(status, text("running line ", line)); }

inline std::size_t numel(const std::vector<int>& dim) { return Shape(dim.begin(), dim.end()).count(); }

inline Names getStringVector(const std::string& list) { return split(list); }

inline std::vector<std::vector<int>> getIntVectorVector(const std::string& lists) {
  std::vector<std::vector<int>> result;
  for (const std::vector<Index>& list : cli::channel_lists(lists)) {
    if (std::any_of(list.begin(), list.end(), [](Index number) { return number > INT32_MAX; }))
      fail(quote(lists), " holds a number that is too large for an int");
    result.emplace_back(list.begin(), list.end());
  }
  return result;
}

inline std::chrono::steady_clock::time_point& last_tic() {
  thread_local std::chrono::steady_clock::time_point time;
  return time;
}

inline void tic() { last_tic() = std::chrono::steady_clock::now(); }

// Prints and returns the seconds since tic().
inline double toc() {
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - last_tic()).count();
  std::printf("Time passes %g seconds\n", seconds);
  return seconds;
}

}  // namespace marvin

// The original has all of these as macros, so programs use them outside the namespace.
using marvin::ComputeT;
using marvin::StorageT;
inline constexpr std::size_t sizeofStorageT = sizeof(StorageT);
inline constexpr std::size_t sizeofComputeT = sizeof(ComputeT);
#define CPUCompute2StorageT(x) (::marvin::narrow(x))
#define GPUCompute2StorageT(x) (::marvin::narrow(x))
#define CPUStorage2ComputeT(x) (::marvin::widen(x))
#define GPUStorage2ComputeT(x) (::marvin::widen(x))
