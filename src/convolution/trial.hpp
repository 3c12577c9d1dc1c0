// Random operands on which the plans for one problem are timed, and checked against the definition.
#pragma once

#include <array>

#include "../base/random.hpp"
#include "../device/cuda_graph.hpp"
#include "reference.hpp"

namespace marvin {

struct NoiseKernel {
  Random random;
  StorageT* data;

  MARVIN_HOST_DEVICE void operator()(Index pack) const {
    const std::uint64_t bits = random.bits(pack);
    Pack values;
    MARVIN_EACH_LANE(lane) values[lane] = static_cast<std::int8_t>(bits >> 8 * lane) / ComputeT{128};
    store_pack(data, pack, values);
  }
};

// Packs spread over the result, the first and last among them. If it is pooled, they make up whole windows.
struct Samples {
  static constexpr int kCount = 64;
  using Packs = std::array<Pack, kCount>;

  Problem problem;
  Operands operands;
  Finish finish;
  Window pooling;
  Grid packs;    // After pooling.
  Index spread;  // The threads that share the products of one sample.
  Pack* found;

  MARVIN_HOST_DEVICE Index pooled_pack(Index sample) const {
    const Index count = packs.rows * packs.columns;
    const Index window = sample / pooling.taps.positions;
    return window == 0 ? 0 : window == 1 ? count - 1 : Random{}.below(count, window);
  }

  MARVIN_HOST_DEVICE Cell cell(Index sample) const {
    const Index pack = pooled_pack(sample);
    const Index row = pooling.input_row(pooling.output.point(pack / packs.columns), pooling.taps.point(sample));
    return {row, pack % packs.columns, row * packs.columns + pack % packs.columns};
  }

  MARVIN_HOST_DEVICE Pack operator()(Cell share) const {
    return reference::partial_sum(problem, operands, cell(share.column), share.row, spread);
  }

  MARVIN_HOST_DEVICE void operator()(const Summed<Pack>& sum) const {
    found[sum.column] = finish.applied(cell(sum.column), sum.total);
  }
};

struct ReadSamplesKernel {
  Samples samples;
  bool pooled;

  MARVIN_HOST_DEVICE void operator()(Index sample) const {
    samples.found[sample] = pooled ? load_pack(samples.operands.pooled, samples.pooled_pack(sample))
                                   : load_pack(samples.finish.result, samples.cell(sample));
  }
};

class Trial {
 public:
  Trial(const Device& device, const Problem& problem, Index workspace)
      : device_(device),
        problem_(problem),
        workspace_(device.allocate(workspace)),
        found_(device.allocate(sizeof expected_)) {
    const Epilogue& epilogue = problem.epilogue;
    operands_ = {.x = noise(problem.in_rows() * problem.in_channels),
                 .w = noise(problem.out_channels * problem.filter_size()),
                 .y = noise(problem.out_rows() * problem.out_channels),
                 .bias = epilogue.bias ? noise(problem.result_columns()) : nullptr,
                 .addend = epilogue.addend ? noise(problem.result_count()) : nullptr,
                 .gate = epilogue.gate ? noise(problem.result_count()) : nullptr,
                 .pooled = epilogue.pool_depth > 0 ? noise(problem.result_count() / 4 + kLanes) : nullptr};
    reset_result();
    const SumPlan plan({samples().spread, Samples::kCount}, device);
    const Memory partials = device.allocate(plan.chunks * Index{sizeof expected_});
    const Memory arrivals = device.allocate(plan.blocks() * Index{sizeof(unsigned)});
    launch_sums({&device}, plan, reinterpret_cast<Pack*>(partials.get()), reinterpret_cast<unsigned*>(arrivals.get()),
                samples(), samples());
    device.copy(expected_.data(), found_.get(), sizeof expected_);
  }

  // Replayed as a graph, so that the host's launch time does not count. One far behind `best` is not timed closely.
  double milliseconds(const Plan& plan, double best) {
    run(plan, {&device_});  // Loads the kernels, which must not happen during capture.
    const double later = plan.pools ? 0 : pooling_milliseconds();
    const double rough = timed(CudaGraph(device_, chain(plan, 1)));
    if (rough > 1.5 * best + 0.02) return rough + later;
    const int repeats = static_cast<int>(std::clamp(0.5 / rough, 1.0, 10.0));
    const CudaGraph graph(device_, chain(plan, repeats));
    return std::min({timed(graph), timed(graph), timed(graph)}) / repeats + later;
  }

  bool is_right(const Plan& plan, Constraints constraints) {
    if (problem_.epilogue.rectifies() && !passes_nan_on(plan)) return false;
    const Samples::Packs actual = sampled_result(plan, operands_);
    double error = 0;
    double size = 0;
    const int window = plan.pools ? 4 * problem_.epilogue.pool_depth : 1;
    for (int i = 0; i < Samples::kCount * kLanes; ++i) {
      double wanted = expected_[i / kLanes][i % kLanes];
      for (int tap = 0; tap < window; ++tap)
        wanted = greater<double>(wanted, expected_[i / kLanes / window * window + tap][i % kLanes]);
      error += std::pow(actual[i / kLanes][i % kLanes] - wanted, 2);
      size += wanted * wanted;
    }
    // A few roundings of the result. Floats also get the error of long sums and of Winograd's transforms.
    const double tolerance = kStorage == Element::BFloat16                   ? 1e-2
                             : kStorage == Element::Half || constraints.tf32 ? 1.5e-3
                             : kStorage == Element::Float                    ? 3e-5
                                                                             : 1e-12;
    return std::sqrt(error) <= tolerance * std::sqrt(size);
  }

 private:
  // What a plan that does not pool leaves to the next step: a launch, and a pass over the result.
  double pooling_milliseconds() const {
    if (problem_.epilogue.pool_depth == 0) return 0;
    return 0.002 +
           1.25 * static_cast<double>(problem_.result_count() * sizeof(StorageT)) / device_.bytes_per_millisecond();
  }

  Samples::Packs sampled_result(const Plan& plan, const Operands& operands) {
    reset_result();
    plan.run({&device_}, operands, workspace_.get());
    launch_each({&device_}, {Samples::kCount}, ReadSamplesKernel{samples(), plan.pools});
    Samples::Packs actual;
    device_.copy(actual.data(), found_.get(), sizeof actual);
    return actual;
  }

  // A ReLU that turned NaN into 0 would hide an overflow in the layers before it.
  bool passes_nan_on(const Plan& plan) {
    const Index bytes = problem_.out_channels * problem_.filter_size() * Index{sizeof(StorageT)};
    if (!poison_) {
      poison_ = device_.allocate(bytes);
      check(cudaMemsetAsync(poison_.get(), 0xff, bytes, cudaStreamLegacy), "filling memory");
    }
    Operands poisoned = operands_;
    poisoned.w = reinterpret_cast<StorageT*>(poison_.get());
    const Samples::Packs actual = sampled_result(plan, poisoned);
    return std::any_of(actual.begin(), actual.end(), [](const Pack& pack) { return std::isnan(pack[0]); });
  }

  StorageT* noise(Index count) {
    auto* data =
        reinterpret_cast<StorageT*>(memory_.emplace_back(device_.allocate(count * Index{sizeof(StorageT)})).get());
    launch_each({&device_}, {count / kLanes}, NoiseKernel{Random{}.fork(std::ssize(memory_)), data});
    return data;
  }

  void reset_result() {
    launch_each({&device_}, {problem_.result_count() / kLanes},
                NoiseKernel{Random{}, operands_.result(problem_.unknown)});
  }

  Samples samples() const {
    const Window pooling = problem_.epilogue.pool_depth > 0 ? problem_.pooling() : Window{};
    Grid packs = reference::packs_of(problem_);
    packs.rows = packs.rows / pooling.input.positions * pooling.output.positions;
    return {problem_,
            operands_,
            Finish::of(problem_, operands_),
            pooling,
            packs,
            lesser<Index>(problem_.depth(), 4096),
            reinterpret_cast<Pack*>(found_.get())};
  }

  void run(const Plan& plan, const Queue& queue) const { plan.run(queue, operands_, workspace_.get()); }

  std::vector<CudaGraph::Task> chain(const Plan& plan, int repeats) const {
    return CudaGraph::chain({[&](const Queue& queue) { run(plan, queue); }, {}, plan.awaits_inputs, true}, repeats);
  }

  double timed(const CudaGraph& graph) {
    return stopwatch_.milliseconds([&] { graph.launch(); });
  }

  const Device& device_;
  const Problem& problem_;
  Memory workspace_;
  Memory found_;
  Memory poison_;
  std::vector<Memory> memory_;
  Operands operands_;
  Samples::Packs expected_{};
  Stopwatch stopwatch_{device_};
};

}  // namespace marvin
