// Activation: one function of each number.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

struct Nonlinearity {
  enum class Mode : std::uint8_t { ReLU, Sigmoid, TanH, LeakyReLU, ReLU6, GELU, SiLU, HardSwish };

  Mode mode = Mode::ReLU;
  ComputeT slope = static_cast<ComputeT>(0.01);

  static MARVIN_HOST_DEVICE ComputeT sigmoid(ComputeT x) { return 1 / (1 + std::exp(-x)); }
  static MARVIN_HOST_DEVICE ComputeT normal_below(ComputeT x) {
    return std::erfc(x * static_cast<ComputeT>(-0.7071067811865476)) / 2;
  }
  static MARVIN_HOST_DEVICE ComputeT up_to_six(ComputeT x) { return lesser<ComputeT>(greater<ComputeT>(x, 0), 6); }

  // NaN stays NaN.
  MARVIN_HOST_DEVICE Pack operator()(Pack x) const {
    switch (mode) {
      case Mode::ReLU: return rectified(x, Rectifier::ReLU);
      case Mode::Sigmoid: MARVIN_EACH_LANE(i) x[i] = sigmoid(x[i]); break;
      case Mode::TanH: MARVIN_EACH_LANE(i) x[i] = std::tanh(x[i]); break;
      case Mode::LeakyReLU: MARVIN_EACH_LANE(i) x[i] *= x[i] > 0 ? 1 : slope; break;
      case Mode::ReLU6: return rectified(x, Rectifier::ReLU6);
      case Mode::GELU: MARVIN_EACH_LANE(i) x[i] *= normal_below(x[i]); break;
      case Mode::SiLU: MARVIN_EACH_LANE(i) x[i] *= sigmoid(x[i]); break;
      case Mode::HardSwish: MARVIN_EACH_LANE(i) x[i] *= up_to_six(x[i] + 3) / 6; break;
    }
    return x;
  }

  // Where the output tells the derivative, the input need not be kept.
  MARVIN_HOST_DEVICE bool derives_from_output() const { return mode <= Mode::ReLU6; }

  // `v` is the output or the input, as derives_from_output() says.
  MARVIN_HOST_DEVICE Pack backward(const Pack& v, Pack dy) const {
    constexpr auto kNormalPeak = static_cast<ComputeT>(0.3989422804014327);
    switch (mode) {
      case Mode::ReLU: return gated_by(v, dy);
      case Mode::Sigmoid: MARVIN_EACH_LANE(i) dy[i] *= v[i] * (1 - v[i]); break;
      case Mode::TanH: MARVIN_EACH_LANE(i) dy[i] *= 1 - v[i] * v[i]; break;
      case Mode::LeakyReLU: MARVIN_EACH_LANE(i) dy[i] *= v[i] > 0 ? 1 : slope; break;
      case Mode::ReLU6: MARVIN_EACH_LANE(i) dy[i] = v[i] > 0 && v[i] < 6 ? dy[i] : 0; break;
      case Mode::GELU:
        MARVIN_EACH_LANE(i) dy[i] *= normal_below(v[i]) + v[i] * kNormalPeak * std::exp(-v[i] * v[i] / 2);
        break;
      case Mode::SiLU: MARVIN_EACH_LANE(i) dy[i] *= sigmoid(v[i]) * (1 + v[i] * (1 - sigmoid(v[i]))); break;
      case Mode::HardSwish: MARVIN_EACH_LANE(i) dy[i] *= v[i] <= -3 ? 0 : v[i] >= 3 ? 1 : (2 * v[i] + 3) / 6; break;
    }
    return dy;
  }
};

struct Activation : Layer {
  Nonlinearity function;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", function.mode,
                      {"ReLU", "Sigmoid", "TanH", "LeakyReLU", "ReLU6", "GELU", "SiLU", "HardSwish"},
                      {.doc = "The function. GELU is the exact one, by the error function."});
    attributes.add("slope", function.slope, {.doc = "LeakyReLU's factor for negative inputs.", .min = 0});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  Rectifier rectifier() const {
    using Mode = Nonlinearity::Mode;
    return function.mode == Mode::ReLU    ? Rectifier::ReLU
           : function.mode == Mode::ReLU6 ? Rectifier::ReLU6
                                          : Rectifier::None;
  }

  static MARVIN_HOST_DEVICE void apply(Cell cell, Nonlinearity function, Index channels, PackIn x, PackOut y) {
    y.put(cell, trimmed(function(x[cell]), cell.column, channels));
  }

  static MARVIN_HOST_DEVICE void pass_back(Cell cell, Nonlinearity function, PackIn v, PackIn dy, PackOut dx) {
    dx.put(cell, function.backward(v[cell], dy[cell]));
  }

  void forward(Steps& steps) override {
    steps.each<apply>(in[0]->packs(), function, in[0]->shape.channels(), in[0], out[0]);
  }

  void backward(Steps& steps) override {
    Value* known = function.derives_from_output() ? out[0] : in[0];
    steps.each<pass_back>(in[0]->packs(), function, known, steps.gradient(out[0]), steps.gradient(in[0]));
  }
};

inline const Register<Activation> kActivation{"Activation", {.doc = "Applies a function to each number."}};

}  // namespace marvin
