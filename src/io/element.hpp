// The element types of tensors, and conversion among them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstring>
#include <type_traits>

#include "../base/config.hpp"

namespace marvin {

// The first thirteen are numbered as in tensor files. No file holds BFloat16.
enum class Element : std::uint8_t {
  Half,
  Float,
  Double,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Int8,
  Int16,
  Int32,
  Int64,
  Char,
  Bool,
  BFloat16
};

struct ElementInfo {
  const char* name;
  int size;
  const char* numpy;
};

inline constexpr std::array<ElementInfo, 14> kElements{{{"half", 2, "f2"},
                                                        {"float", 4, "f4"},
                                                        {"double", 8, "f8"},
                                                        {"uint8", 1, "u1"},
                                                        {"uint16", 2, "u2"},
                                                        {"uint32", 4, "u4"},
                                                        {"uint64", 8, "u8"},
                                                        {"int8", 1, "i1"},
                                                        {"int16", 2, "i2"},
                                                        {"int32", 4, "i4"},
                                                        {"int64", 8, "i8"},
                                                        {"char", 1, "S1"},
                                                        {"bool", 1, "b1"},
                                                        {"bfloat16", 2, "none"}}};

constexpr const ElementInfo& about(Element element) { return kElements[static_cast<int>(element)]; }

template <class T>
inline constexpr Element kElementOf = std::is_same_v<T, __half>          ? Element::Half
                                      : std::is_same_v<T, __nv_bfloat16> ? Element::BFloat16
                                      : std::is_same_v<T, float>         ? Element::Float
                                                                         : Element::Double;

// Data in a mapped file is not aligned; data on the GPU always is.
template <class T>
MARVIN_HOST_DEVICE T load_unaligned(const void* data, Index i) {
#ifdef __CUDA_ARCH__
  return static_cast<const T*>(data)[i];
#else
  T value;
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(data) + i * sizeof(T), sizeof(T));
  return value;
#endif
}

template <class T>
MARVIN_HOST_DEVICE T load_as(Element element, const void* data, Index i) {
  switch (element) {
    case Element::Half: return static_cast<T>(__half2float(load_unaligned<__half>(data, i)));
    case Element::BFloat16: return static_cast<T>(__bfloat162float(load_unaligned<__nv_bfloat16>(data, i)));
    case Element::Float: return static_cast<T>(load_unaligned<float>(data, i));
    case Element::Double: return static_cast<T>(load_unaligned<double>(data, i));
    case Element::UInt16: return static_cast<T>(load_unaligned<std::uint16_t>(data, i));
    case Element::UInt32: return static_cast<T>(load_unaligned<std::uint32_t>(data, i));
    case Element::UInt64: return static_cast<T>(load_unaligned<std::uint64_t>(data, i));
    case Element::Int16: return static_cast<T>(load_unaligned<std::int16_t>(data, i));
    case Element::Int32: return static_cast<T>(load_unaligned<std::int32_t>(data, i));
    case Element::Int64: return static_cast<T>(load_unaligned<std::int64_t>(data, i));
    case Element::Int8:
    case Element::Char: return static_cast<T>(load_unaligned<std::int8_t>(data, i));
    default: return static_cast<T>(load_unaligned<std::uint8_t>(data, i));
  }
}

}  // namespace marvin
