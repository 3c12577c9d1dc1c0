// LRN: each number divided by a power of the sum of squares of its neighbours across channels.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

struct LocalNorm {
  int before = 0;  // Neighbours on each side.
  int after = 0;
  ComputeT factor = 0;  // alpha / local_size
  ComputeT beta = 0;
  ComputeT k = 1;
  int packs = 1;

  static constexpr int kWidestHalo = 8;

  // A pack's channels with kHalo more on each side, indexed from -kHalo. Those beyond the tensor are zero.
  template <int kHalo>
  struct Span {
    ComputeT values[kLanes + 2 * kHalo];

    MARVIN_HOST_DEVICE ComputeT& operator[](int lane) { return values[kHalo + lane]; }

    MARVIN_HOST_DEVICE void load(PackIn x, Index index, int column, int packs) {
      constexpr int kReach = (kHalo + kLanes - 1) / kLanes;
      MARVIN_UNROLL
      for (int step = -kReach; step <= kReach; ++step) {
        const bool inside = step == 0 || (column + step >= 0 && column + step < packs);
        const Pack pack = (inside ? x.stored(index + step) : StoredPack<StorageT>{}).unpacked();
        MARVIN_EACH_LANE(lane) {
          const int at = step * kLanes + lane;
          if (at >= -kHalo && at < kLanes + kHalo) (*this)[at] = pack[lane];
        }
      }
    }
  };

  // A halo below the widest is exact, which spares its kernels the tests.
  template <int kHalo>
  MARVIN_HOST_DEVICE bool reaches(int distance) const {
    return kHalo < kWidestHalo || (distance >= -before && distance <= after);
  }

  // The loop has fixed bounds, so that the span stays in registers.
  template <int kHalo, class Channels>
  MARVIN_HOST_DEVICE ComputeT base(Channels& x, int lane) const {
    ComputeT squares = 0;
    MARVIN_UNROLL
    for (int d = -kHalo; d <= kHalo; ++d) {
      if (reaches<kHalo>(d)) squares += x[lane + d] * x[lane + d];
    }
    return k + factor * squares;
  }

  static MARVIN_HOST_DEVICE ComputeT power(ComputeT base, ComputeT exponent) {
#ifdef __CUDA_ARCH__
    if constexpr (kMixedPrecision) {  // The error is far below that of 16-bit storage, and k keeps the base normal.
      auto result = static_cast<float>(base);
      asm("lg2.approx.ftz.f32 %0, %0; mul.f32 %0, %0, %1; ex2.approx.ftz.f32 %0, %0;"
          : "+f"(result)
          : "f"(static_cast<float>(exponent)));
      return result;
    }
#endif
    return std::exp2(exponent * std::log2(base));
  }

  template <int kHalo>
  MARVIN_HOST_DEVICE Pack normalised(PackIn input, Index index, int column) const {
    Span<kHalo> x;
    x.load(input, index, column, packs);
    Pack result;
    MARVIN_EACH_LANE(lane) result[lane] = x[lane] * power(base<kHalo>(x, lane), -beta);
    return result;
  }

  template <int kHalo>
  static MARVIN_HOST_DEVICE void forward(Cell cell, const LocalNorm& self, PackIn x, PackOut y) {
    y.put(cell, self.normalised<kHalo>(x, cell, static_cast<int>(cell.column)));
  }

  template <int kHalo>
  static MARVIN_HOST_DEVICE void backward(Cell cell, const LocalNorm& self, bool gates, PackIn input,
                                          PackIn output_gradient, PackOut dx) {
    Span<2 * kHalo> x;
    Span<kHalo> dy;
    x.load(input, cell, static_cast<int>(cell.column), self.packs);
    dy.load(output_gradient, cell, static_cast<int>(cell.column), self.packs);
    Span<kHalo> pulls;  // On each neighbour, per unit of that neighbour.
    MARVIN_UNROLL
    for (int lane = -kHalo; lane < kLanes + kHalo; ++lane) {
      const ComputeT base = self.base<kHalo>(x, lane);
      const ComputeT share = dy[lane] * power(base, -self.beta - 1);
      pulls[lane] = share * x[lane];
      dy[lane] = share * base;
    }
    Pack result;
    MARVIN_EACH_LANE(lane) {
      ComputeT pull = 0;
      MARVIN_UNROLL
      for (int d = -kHalo; d <= kHalo; ++d) {
        if (self.reaches<kHalo>(-d)) pull += pulls[lane + d];
      }
      result[lane] = gates && x[lane] <= 0 ? 0 : dy[lane] - 2 * self.factor * self.beta * x[lane] * pull;
    }
    dx.put(cell, result);
  }
};

struct Lrn : Layer {
  static constexpr int kUsualSize = 5;
  static constexpr int kWidestHalo = LocalNorm::kWidestHalo;

  int mode = 0;
  int size = 5;
  double alpha = 1e-4;
  ComputeT beta = 0.75;
  ComputeT k = 1;

  bool is_left_to_pooling = false;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode, {"CrossChannel"}, {.doc = "The only one."});
    attributes.add("local_size", size, {.doc = "The channels in each sum.", .min = 1, .max = 2 * kWidestHalo});
    attributes.add("alpha", alpha, {.doc = "The factor of the mean square.", .min = 0});
    attributes.add("beta", beta, {.doc = "The exponent.", .min = 0.01});
    attributes.add("k", k, {.doc = "The constant term.", .min = 1e-5});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }
  LocalNorm norm() const {
    return {(size - 1) / 2, size / 2, static_cast<ComputeT>(alpha / size),
            beta,           k,        static_cast<int>(in[0]->packs().columns)};
  }

  template <class AddStep>
  void with_halo(const AddStep& add_step) const {
    size == kUsualSize ? add_step.template operator()<kUsualSize / 2>()
    : size == 3        ? add_step.template operator()<1>()
                       : add_step.template operator()<kWidestHalo>();
  }

  void forward(Steps& steps) override {
    if (is_left_to_pooling) return;
    with_halo([&]<int kHalo>() { steps.each<LocalNorm::forward<kHalo>>(in[0]->packs(), norm(), in[0], out[0]); });
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* dx = steps.gradient(in[0]);
    steps.gating(dx, [&] {
      with_halo([&]<int kHalo>() {
        steps.each<LocalNorm::backward<kHalo>>(dx->packs(), norm(), in[0]->rectified, in[0], dy, dx);
      });
    });
  }
};

// How a pooling reads the output of an LRN that is left to it.
struct NormalisedCells {
  LocalNorm norm;

  MARVIN_HOST_DEVICE StoredPack<StorageT> operator()(PackIn x, int pack, int column) const {
    return StoredPack<StorageT>::of(norm.normalised<Lrn::kUsualSize / 2>(x, pack, column));
  }
};

inline const Register<Lrn> kLrn{
    "LRN",
    {.doc = "Local response normalisation: x * (k + alpha * the mean square of neighbouring channels) ^ -beta."}};

}  // namespace marvin
