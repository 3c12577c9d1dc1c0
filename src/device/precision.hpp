// The pair of number types that -DDATATYPE picks.
#pragma once

#include <limits>
#include <tuple>

#include "../io/element.hpp"

#ifndef DATATYPE
#define DATATYPE 0
#endif

namespace marvin {

static_assert(DATATYPE >= 0 && DATATYPE <= 3, "DATATYPE is 0 (half), 1 (float), 2 (double) or 3 (bfloat16)");

// Responses, their gradients, and the weights that convolutions read.
using StorageT = std::tuple_element_t<DATATYPE, std::tuple<__half, float, double, __nv_bfloat16>>;

// Arithmetic, master weights, solver state, statistics and labels.
using ComputeT = std::conditional_t<std::is_same_v<StorageT, double>, double, float>;

inline constexpr Element kStorage = kElementOf<StorageT>;
inline constexpr Element kCompute = kElementOf<ComputeT>;
inline constexpr bool kMixedPrecision = kStorage != kCompute;

// Only half has too little range for plain gradients.
inline constexpr bool kScalesLoss = kStorage == Element::Half;

// For kStorage or kCompute.
constexpr ComputeT largest_number(Element element) {
  return element == Element::Half ? 65504 : std::numeric_limits<ComputeT>::max();
}

MARVIN_HOST_DEVICE inline ComputeT widen(StorageT value) { return static_cast<ComputeT>(value); }
MARVIN_HOST_DEVICE inline StorageT narrow(ComputeT value) { return static_cast<StorageT>(value); }

template <class T>
MARVIN_HOST_DEVICE bool is_finite(T value) {
  return value - value == 0;  // NOLINT(misc-redundant-expression): infinity and NaN both give NaN.
}

}  // namespace marvin
