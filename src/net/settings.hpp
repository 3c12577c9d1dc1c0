// The "train" and "test" blocks of a net file, and the settings that every parameter has.
#pragma once

#include "attributes.hpp"

namespace marvin {

// The learning rate as a function of the iteration. Plain data: it is evaluated on the device.
struct Schedule {
  enum class Policy : std::uint8_t { Fixed, Step, Exp, Inv, Poly, Sigmoid, Multistep, Cosine };

  Policy policy = Policy::Inv;
  double base = 0.01;
  double gamma = 0.0001;
  double power = 0.75;
  Index step_size = 100000;
  Index warmup = 0;
  Index max_iter = 10000;

  // `milestones` are the values of "stepvalue".
  MARVIN_HOST_DEVICE double rate(Index iteration, const Index* milestones, Index milestone_count) const {
    Index passed = 0;
    for (Index i = 0; i < milestone_count; ++i) passed += milestones[i] <= iteration;
    const double ramp = iteration < warmup ? static_cast<double>(iteration + 1) / static_cast<double>(warmup) : 1;
    return base * ramp * decay(iteration, passed);
  }

  MARVIN_HOST_DEVICE double decay(Index iteration, Index milestones_passed) const {
    constexpr double kPi = 3.141592653589793;
    const auto i = static_cast<double>(iteration);
    const auto period = static_cast<double>(step_size);
    const double done = i / static_cast<double>(max_iter);
    switch (policy) {
      case Policy::Step: return std::pow(gamma, std::floor(i / period));
      case Policy::Exp: return std::pow(gamma, i);
      case Policy::Inv: return std::pow(1 + gamma * i, -power);
      case Policy::Poly: return std::pow(1 - done, power);
      case Policy::Sigmoid: return 1 / (1 + std::exp(-gamma * (i - period)));
      case Policy::Multistep: return std::pow(gamma, static_cast<double>(milestones_passed));
      case Policy::Cosine: return (1 + std::cos(kPi * done)) / 2;
      default: return 1;
    }
  }
};

struct Optimizer {
  enum class Kind : std::uint8_t { SGD, NAG, AdaGrad, RMSprop, AdaDelta, Adam, AdamW };
  enum class Regularizer : std::uint8_t { L2, L1 };

  Kind kind = Kind::SGD;
  Regularizer regularizer = Regularizer::L2;
  double momentum = 0.9;
  double momentum2 = 0.999;
  double delta = 1e-8;
  double rms_decay = 0.98;
  double weight_decay = 0.0005;
  double clip = 0;

  static Names names() { return {"SGD", "NAG", "AdaGrad", "RMSprop", "AdaDelta", "Adam", "AdamW"}; }
  std::string name() const { return names()[static_cast<std::size_t>(kind)]; }
  MARVIN_HOST_DEVICE bool is_adam() const { return kind == Kind::Adam || kind == Kind::AdamW; }
  bool has_second_state() const { return is_adam() || kind == Kind::AdaGrad || kind == Kind::AdaDelta; }
};

// What both blocks have.
struct RunSettings {
  std::vector<int> gpus{0};
  Index seed = -1;
  Index display_iter = 1;
  bool debug_mode = false;

  void describe(Attributes& attributes) {
    attributes.add("GPU", gpus, {.doc = "The GPUs to use. Testing takes the first.", .min = 0});
    attributes.add("seed", seed, {.doc = "Fixes every random draw; -1 draws a seed and prints it.", .min = -1});
    attributes.add("display_iter", display_iter, {.doc = "Iterations between progress lines; 0 for none."});
    attributes.add("debug_mode", debug_mode, {.doc = "Prints the time of each step and the size of its numbers."});
  }
};

struct TrainSettings : RunSettings {
  std::string path;
  Optimizer optimizer;
  Schedule schedule;
  std::vector<Index> milestones;
  Index train_iter = 1;
  Index snapshot_iter = 5000;
  Index test_iter = 100;
  Index test_interval = 500;

  TrainSettings() { display_iter = 100; }

  void describe(Attributes& attributes) {
    attributes.add("path", path, {.doc = "The start of every output's name.", .required = "\"runs/net\""});
    attributes.choose("solver", optimizer.kind, Optimizer::names(),
                      {.doc = "The update rule. AdamW applies the decay outside the moments."});
    attributes.choose("regularizer", optimizer.regularizer, {"L2", "L1"}, {.doc = "The form of weight decay."});
    attributes.add("momentum", optimizer.momentum,
                   {.doc = "Also AdaDelta's decay and Adam's first beta.", .min = 0, .max = 1});
    attributes.add("momentum2", optimizer.momentum2, {.doc = "Adam's second beta.", .min = 0, .max = 1});
    attributes.add("delta", optimizer.delta, {.doc = "Epsilon of the adaptive solvers.", .min = 1e-30});
    attributes.add("rms_decay", optimizer.rms_decay, {.doc = "RMSprop's decay.", .min = 0, .max = 1});
    attributes.add("weight_decay", optimizer.weight_decay, {.doc = "The factor of the regularizer.", .min = 0});
    attributes.add("clip_gradients", optimizer.clip,
                   {.doc = "Scales all gradients down to this L2 norm at most; 0 for no limit.", .min = 0});
    attributes.add("base_lr", schedule.base, {.doc = "The learning rate that the policy starts from.", .min = 0});
    attributes.choose("lr_policy", schedule.policy,
                      {"LR_fixed", "LR_step", "LR_exp", "LR_inv", "LR_poly", "LR_sigmoid", "LR_multistep", "LR_cosine"},
                      {.doc = "How the rate changes."});
    attributes.add("lr_gamma", schedule.gamma, {.doc = "For LR_step, LR_exp, LR_inv, LR_sigmoid and LR_multistep."});
    attributes.add("lr_power", schedule.power, {.doc = "For LR_inv and LR_poly."});
    attributes.add("lr_stepsize", schedule.step_size, {.doc = "For LR_step and LR_sigmoid.", .min = 1});
    attributes.add("stepvalue", milestones, {.doc = "The iterations at which LR_multistep steps.", .min = 0});
    attributes.add("warmup_iter", schedule.warmup, {.doc = "Iterations over which the rate rises linearly.", .min = 0});
    attributes.add("max_iter", schedule.max_iter, {.doc = "The number of updates.", .min = 0});
    attributes.add("train_iter", train_iter, {.doc = "Batches whose gradients are summed for one update.", .min = 1});
    attributes.add("snapshot_iter", snapshot_iter, {.doc = "Iterations between snapshots; 0 for none.", .min = 0});
    attributes.add("test_iter", test_iter, {.doc = "Batches in each test during training; 0 for no tests."});
    attributes.add("test_interval", test_interval, {.doc = "Iterations between those tests; 0 for none.", .min = 0});
    RunSettings::describe(attributes);
    attributes.ignore({"GPU_solver", "snapshot_prefix"});
  }
};

struct ParameterSettings {
  enum class Filler : std::uint8_t { Xavier, Gaussian, Constant, Uniform, Kaiming };

  Filler filler = Filler::Xavier;
  double filler_param = 0;
  double lr_mult = 1;
  double decay_mult = 1;

  void describe(Attributes& attributes, const std::string& prefix) {
    attributes.choose(prefix + "_filler", filler, {"Xavier", "Gaussian", "Constant", "Uniform", "Kaiming"},
                      {.doc = "How it starts."});
    attributes.add(prefix + "_filler_param", filler_param,
                   {.doc = "Gaussian's deviation, Constant's value or Uniform's bound."});
    attributes.add(prefix + "_lr_mult", lr_mult, {.doc = "Multiplies the learning rate.", .min = 0});
    attributes.add(prefix + "_decay_mult", decay_mult, {.doc = "Multiplies the weight decay.", .min = 0});
  }
};

}  // namespace marvin
