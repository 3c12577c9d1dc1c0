// The list of launches that a net boils down to, and the calls with which layers add to it.
#pragma once

#include "binding.hpp"

namespace marvin {

struct PendingConvolution;

struct Step : Accesses {
  const Layer* layer = nullptr;  // Null for the solver's own steps.
  std::string role{};
  std::function<void(const Queue&)> launch{};
  bool awaits_inputs = false;  // Its kernels are ours.
  std::shared_ptr<PendingConvolution> convolution{};
  double flops = 0;
  bool is_collective = false;  // All ranks take part in it.

  std::string name() const { return layer ? printable(layer->entry->name) + " " + role : role; }
};

class Steps {
 public:
  Graph& graph;
  std::vector<Step> list;
  Index train_iter = 1;

  explicit Steps(Graph& owner) : graph(owner) {}

  // Whose steps come next.
  void begin(const Layer* layer, std::string role) { layer_ = layer, role_ = std::move(role); }
  bool fuses() const { return graph.model.options.fuse; }

  // Runs kFunction(Cell, arguments...) on every cell. It must be public, static and MARVIN_HOST_DEVICE.
  template <auto kFunction, class... Arguments>
  void each(Grid grid, const Arguments&... arguments) {
    add([grid, kernel = bind<kFunction>(arguments...)](const Queue& queue) { launch_each(queue, grid, *kernel); },
        true);
  }

  // Runs kFunction(Team, arguments...) on every row.
  template <auto kFunction, class... Arguments>
  void teams(Grid grid, const Arguments&... arguments) {
    add([grid, kernel = bind<kFunction>(arguments...)](const Queue& queue) { launch_teams(queue, grid, *kernel); },
        true);
  }

  // Adds up term(Cell) down each column, and hands each total to finish(Summed). Both come from bind().
  // A term that is cheap and only reads is faster with several in flight.
  template <int kInFlight = 1, class Term, class Finish>
  void sums(Grid grid, const Term& term, const Finish& finish) {
    using Total = decltype((*term)(Cell{}));
    const SumPlan plan(grid, graph.model.device);
    Value* partials = scratch(Format::array<Total>(plan.chunks * grid.columns));
    Value* arrivals = graph.lasting(Format::array<unsigned>(plan.blocks()));
    pending_.writes.insert(pending_.writes.end(), {partials, arrivals});
    add(
        [=](const Queue& queue) {
          launch_sums<kInFlight>(queue, plan, partials->data<Total>(), arrivals->data<unsigned>(), *term, *finish);
        },
        true);
  }

  template <auto kFunction, class... Arguments>
  std::shared_ptr<KernelFor<kFunction>> bind(const Arguments&... arguments) {
    const auto kernel = std::make_shared<KernelFor<kFunction>>();
    kernel->bind(Binder(graph.model, layer_, pending_), arguments...);
    return kernel;
  }

  // For the next step: what it reaches other than through its kernel's arguments.
  void also_reads(Value* value) { pending_.reads.push_back(value); }
  void also_writes(Value* value) { pending_.writes.push_back(value); }

  // Any other launch, with the values declared since the last step.
  Step& add(std::function<void(const Queue&)> launch, bool awaits_inputs = false) {
    return list.emplace_back(Step{std::exchange(pending_, {}), layer_, role_, std::move(launch), awaits_inputs});
  }

  // Lives from the first step that touches it to the last.
  Value* scratch(const Format& format) { return graph.add_value(format); }

  // Null when `value` is absent or needs none, which a kernel sees as a false view.
  Value* gradient(Value* value) {
    if (!value || !value->needs_gradient) return nullptr;
    if (!value->gradient) {
      value->gradient = graph.add_value(*value, "the gradient of " + value->name);
      value->gradient->is_gradient = true;
      value->gradient->lasting = value->parameter != nullptr;  // The update may overlap the next forward pass.
    }
    return value->gradient;
  }

  // Gives `value` a gradient that starts as `done`, which no later step reads. False if it must be added instead.
  bool hand_gradient_on(Value* done, Value* value) {
    if (!fuses() || !value || !value->needs_gradient || value->gradient || value->parameter) return false;
    gradient(value)->base = done;
    return value->gradient->begun = true;
  }

  // For a kernel that adds into scattered places of a gradient.
  Value* begun_gradient(Value* value) {
    Value* target = gradient(value);
    if (!target || std::exchange(target->begun, true)) return target;
    also_writes(target);
    add([target](const Queue& queue) { queue.device->zero(target->address(), target->bytes(), queue.stream); });
    return target;
  }

  // For steps that add to a rectified value's gradient only where that value is positive. If all its writers do,
  // its producer has no pass of its own to make.
  template <class AddSteps>
  void gating(Value* target, const AddSteps& add_steps) {
    const bool so_far = !target->begun || target->gated;
    add_steps();
    target->gated = so_far;
  }

 private:
  const Layer* layer_ = nullptr;
  std::string role_;
  Accesses pending_;
};

}  // namespace marvin
