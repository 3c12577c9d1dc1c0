// Convolutions and matrix products as steps. How each is computed is settled after all are known.
#pragma once

#include "../convolution/cpu.hpp"
#include "../convolution/tuner.hpp"
#include "steps.hpp"

namespace marvin {

using OperandValues = OperandsOf<Value*>;

struct PendingConvolution {
  Problem problem;
  OperandValues values;
  Value* workspace = nullptr;
  Tuner::Choice choice{};

  bool weights_come_from(const Accesses& step) const {
    return std::any_of(step.writes.begin(), step.writes.end(),
                       [&](Value* value) { return &value->root() == &values.w->root(); });
  }

  void run(const Queue& queue) const {
    const auto data = [](const Value* value) { return value ? value->data<StorageT>() : nullptr; };
    const Operands operands{data(values.x),      data(values.w),    data(values.y),      data(values.bias),
                            data(values.addend), data(values.gate), data(values.pooled), data(values.winners)};
    if (!queue.device->is_gpu()) return cpu::Convolver(problem, operands).run();
    choice.plan.run(queue, operands, workspace ? workspace->address() : nullptr);
  }
};

inline void add_convolution_step(Steps& steps, const Problem& problem, const OperandValues& values) {
  Value* result = values.result(problem.unknown);
  for (Value* value : {values.x, values.w, values.y, values.bias, values.addend, values.gate}) {
    if (value && value != result) steps.also_reads(value);
  }
  steps.also_writes(result);
  const auto pending = std::make_shared<PendingConvolution>(PendingConvolution{problem, values});
  Step& step = steps.add([pending](const Queue& queue) { pending->run(queue); });
  step.convolution = pending;
  step.flops = problem.flops();
}

// Computes the `unknown` one of x, w and y. The epilogue follows from the operands that are given.
inline void convolve(Steps& steps, Unknown unknown, const Geometry& geometry, const OperandValues& values,
                     Rectifier rectifier = Rectifier::None) {
  Value* result = values.result(unknown);
  Problem problem{geometry,
                  unknown,
                  {result->begun, values.addend != nullptr, values.bias != nullptr, rectifier, values.gate != nullptr}};
  result->begun = result->is_gradient;
  result->gated = values.gate != nullptr;

  // The libraries index with 32 bits, so a larger batch goes in parts.
  const Index x_item = geometry.window.input.positions * geometry.in_channels;
  const Index y_item = geometry.window.output.positions * geometry.out_channels;
  const Index most_items = greater<Index>(1, INT32_MAX / greater(x_item, y_item));
  if (geometry.items <= most_items) return add_convolution_step(steps, problem, values);
  for (Index first = 0; first < geometry.items; first += most_items) {
    problem.items = lesser(most_items, geometry.items - first);
    const auto part = [&](Value* whole, Index item_size) {
      const Index offset = first * item_size * Index{sizeof(StorageT)};
      return whole ? steps.graph.part_of(whole, Format::dense({problem.items, item_size}), offset) : nullptr;
    };
    const Index result_item = unknown == Unknown::Output ? y_item : x_item;
    add_convolution_step(steps, problem,
                         {part(values.x, x_item), values.w, part(values.y, y_item), values.bias,
                          part(values.addend, result_item), part(values.gate, result_item)});
    problem.epilogue.accumulate |= unknown == Unknown::Filter;
  }
}

// Lets the plan of the last step, if that is the convolution that makes `x`, stand in for the max pooling that is next.
inline void offer_pooling(Steps& steps, const Window& pooling, const Value* x, Value* y, Value* winners) {
  if (!steps.fuses() || steps.list.empty() || !steps.list.back().convolution || x->consumers.size() > 1) return;
  PendingConvolution& pending = *steps.list.back().convolution;
  Problem problem = pending.problem;
  problem.epilogue.pool_depth = pooling.taps.size[0];
  if (problem.unknown != Unknown::Output || pending.values.y != x || problem.epilogue.addend ||
      pooling.taps.size[0] > 2)
    return;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (pooling.input.size[axis] < (axis == 0 ? problem.epilogue.pool_depth : 2)) return;
  }
  if (text(problem.pooling()) != text(pooling)) return;
  pending.problem = problem;
  pending.values.pooled = y;
  pending.values.winners = winners;
}

// Gives each convolution its plan, and the workspace that the plan needs.
inline void choose_plans(Graph& graph, std::vector<Step>& steps) {
  std::vector<Problem> problems;
  for (const Step& step : steps) {
    if (step.convolution) problems.push_back(step.convolution->problem);
  }
  if (!graph.model.device.is_gpu() || problems.empty()) return;
  const auto choices = Tuner(graph.model.device, graph.model.options).choose(problems);
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    if (!step->convolution) continue;
    const Plan& plan = (step->convolution->choice = choices.at(step->convolution->problem.key())).plan;
    step->awaits_inputs = plan.awaits_inputs;
    if (plan.pools) step->writes = std::exchange(step[1], {}).writes;
    if (plan.workspace == 0) continue;
    step->writes.push_back(step->convolution->workspace =
                               graph.add_value(Format::array<char>(plan.workspace), "workspace"));
  }
  std::erase_if(steps, [](const Step& step) { return !step.launch; });
}

}  // namespace marvin
