// How kernels see tensors: one number at a time, or in packs of eight channels.
#pragma once

#include "precision.hpp"

namespace marvin {

// Division by a number that is fixed for a whole launch. The GPU has no instruction for it.
template <class Signed>
class DivisorOf {
 public:
  struct Result {
    Signed quotient;
    Signed remainder;
  };

  DivisorOf() = default;
  DivisorOf(Index value) : value_(static_cast<Signed>(value)), inverse_(~Unsigned{0} / greater<Signed>(value_, 1)) {}

  MARVIN_HOST_DEVICE operator Signed() const { return value_; }

  // For n >= 0. The estimate is at most one too small.
  MARVIN_HOST_DEVICE Result divide(Signed n) const {
    using Wide = std::conditional_t<sizeof(Signed) == 8, __uint128_t, std::uint64_t>;
    const auto estimate = static_cast<Signed>(static_cast<Wide>(static_cast<Unsigned>(n)) * inverse_ >> 8 * sizeof n);
    const Signed rest = n - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  using Unsigned = std::make_unsigned_t<Signed>;

  Signed value_ = 1;
  Unsigned inverse_ = ~Unsigned{0};
};

using Divisor = DivisorOf<Index>;
using AxisDivisor = DivisorOf<int>;

// Eight 16-bit numbers are the widest load of one thread, and the alignment that tensor cores need.
inline constexpr int kLanes = 8;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount % 16 == 0 ? 16 : alignof(T)) Lanes {
  T lane[kCount];

  MARVIN_HOST_DEVICE T& operator[](int i) { return lane[i]; }
  MARVIN_HOST_DEVICE const T& operator[](int i) const { return lane[i]; }

  MARVIN_HOST_DEVICE Lanes& operator+=(const Lanes& other) {
    MARVIN_UNROLL
    for (int i = 0; i < kCount; ++i) lane[i] += other[i];
    return *this;
  }

  MARVIN_HOST_DEVICE Lanes operator*(T factor) const {
    Lanes product = *this;
    MARVIN_UNROLL
    for (int i = 0; i < kCount; ++i) product[i] *= factor;
    return product;
  }
};

using Pack = Lanes<ComputeT, kLanes>;

#define MARVIN_EACH_LANE(lane) \
  MARVIN_UNROLL                \
  for (int lane = 0; lane < marvin::kLanes; ++lane)  // NOLINT(bugprone-macro-parentheses): it declares a name.

// A pack as memory holds it. Copying it as 16-byte words is what makes the compiler use one wide load.
template <class T>
struct alignas(16) StoredPack {
  uint4 words[sizeof(T) * kLanes / sizeof(uint4)];

  MARVIN_HOST_DEVICE Pack unpacked() const {
    const StoredPack whole = *this;
    T lanes[kLanes];
    memcpy(static_cast<void*>(lanes), whole.words, sizeof lanes);
    Pack pack;
    MARVIN_EACH_LANE(lane) pack[lane] = static_cast<ComputeT>(lanes[lane]);
    return pack;
  }

  MARVIN_HOST_DEVICE static StoredPack of(const Pack& pack) {
    T lanes[kLanes];
    MARVIN_EACH_LANE(lane) lanes[lane] = static_cast<T>(pack[lane]);
    StoredPack stored;
    memcpy(stored.words, lanes, sizeof lanes);
    return stored;
  }
};

template <class T>
MARVIN_HOST_DEVICE Pack load_pack(const T* data, Index pack) {
  return reinterpret_cast<const StoredPack<T>*>(data)[pack].unpacked();
}

template <class T>
MARVIN_HOST_DEVICE void store_pack(T* data, Index pack, const Pack& values) {
  reinterpret_cast<StoredPack<T>*>(data)[pack] = StoredPack<T>::of(values);
}

// Starts bringing a pack into the nearest cache, unless the tensor is absent.
MARVIN_HOST_DEVICE inline void prefetch([[maybe_unused]] const StorageT* data, [[maybe_unused]] Index pack) {
#ifdef __CUDA_ARCH__
  if (data) asm volatile("prefetch.global.L1 [%0];" ::"l"(data + pack * kLanes));
#endif
}

// Zeroes the padding lanes of the pack in `column`, for kernels that would turn a zero into something else.
MARVIN_HOST_DEVICE inline Pack trimmed(Pack pack, Index column, Index channels) {
  const auto real = static_cast<int>(channels - column * kLanes);
  MARVIN_EACH_LANE(lane) pack[lane] = lane < real ? pack[lane] : 0;
  return pack;
}

// The activations that other layers can apply in passing. NaN stays NaN.
enum class Rectifier : std::uint8_t { None, ReLU, ReLU6 };

MARVIN_HOST_DEVICE inline Pack rectified(Pack values, Rectifier rectifier) {
  if (rectifier != Rectifier::None) MARVIN_EACH_LANE(lane) values[lane] = values[lane] <= 0 ? 0 : values[lane];
  if (rectifier == Rectifier::ReLU6) MARVIN_EACH_LANE(lane) values[lane] = values[lane] >= 6 ? 6 : values[lane];
  return values;
}

// The gradient of a ReLU whose output is `gate`.
MARVIN_HOST_DEVICE inline Pack gated_by(const Pack& gate, Pack gradient) {
  MARVIN_EACH_LANE(lane) gradient[lane] = gate[lane] > 0 ? gradient[lane] : 0;
  return gradient;
}

// Where the numbers of a tensor are, whatever its layout.
struct Strides {
  Index item = 0;
  Index channel = 0;
  Index position = 0;

  MARVIN_HOST_DEVICE Index operator()(Index n, Index c, Index p) const { return n * item + c * channel + p * position; }
};

// A kernel's parameter types tell the planner what it reads and writes. An absent tensor gives a false view.

// Reads StorageT or ComputeT numbers: by offset in a dense tensor, or by item, channel and position in any.
struct In {
  const void* data = nullptr;
  Strides strides{};
  bool wide = false;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE ComputeT operator[](Index i) const {
    return wide ? static_cast<const ComputeT*>(data)[i] : widen(static_cast<const StorageT*>(data)[i]);
  }
  MARVIN_HOST_DEVICE ComputeT operator()(Index n, Index c, Index p) const { return (*this)[strides(n, c, p)]; }
};

// Writes them, each exactly once. To a gradient that another consumer has begun, it adds.
struct Out {
  void* data = nullptr;
  Strides strides{};
  bool wide = false;
  bool adds = false;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE void put(Index i, ComputeT value) const {
    if (adds) value += In{data, strides, wide}[i];
    if (wide) {
      static_cast<ComputeT*>(data)[i] = value;
    } else {
      static_cast<StorageT*>(data)[i] = narrow(value);
    }
  }
  MARVIN_HOST_DEVICE void put(Index n, Index c, Index p, ComputeT value) const { put(strides(n, c, p), value); }

  // The first `count` lanes, `step` apart, to a tensor that is not a gradient.
  MARVIN_HOST_DEVICE void put_spaced(Index first, int step, const Pack& values, int count) const {
    const auto store = [&](auto* start) {
      MARVIN_EACH_LANE(lane) {
        if (lane < count) start[lane * step] = values[lane];
      }
    };
    wide ? store(static_cast<ComputeT*>(data) + first) : store(static_cast<StorageT*>(data) + first);
  }
};

// The same for packed tensors, indexed by pack.
struct PackIn {
  const StorageT* data = nullptr;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE Pack operator[](Index pack) const { return load_pack(data, pack); }

  // Not yet converted, so that nothing waits for the load.
  MARVIN_HOST_DEVICE StoredPack<StorageT> stored(Index pack) const {
    return reinterpret_cast<const StoredPack<StorageT>*>(data)[pack];
  }
};

struct PackOut {
  StorageT* data = nullptr;
  bool adds = false;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE void put(Index pack, Pack values) const {
    if (adds) values += load_pack(data, pack);
    store_pack(data, pack, values);
  }

  MARVIN_HOST_DEVICE void put(Index pack, const StoredPack<StorageT>& stored) const {
    if (adds) return put(pack, stored.unpacked());
    reinterpret_cast<StoredPack<StorageT>*>(data)[pack] = stored;
  }
};

}  // namespace marvin
