// One phase of a net, planned down to its launches, and the means to run it.
#pragma once

#include <span>

#include "../graph/build.hpp"
#include "../plan/arena.hpp"
#include "../plan/footprint.hpp"
#include "../plan/hazards.hpp"
#include "../rewrites/rewrites.hpp"
#include "../steps/update.hpp"

namespace marvin {

class Program {
 public:
  // With `training`, an iteration is train_iter batches and an update. Otherwise it is one batch.
  // It may set the model's data_budget to 0, and programs that were planned before but not loaded are then void.
  Program(Model& model, Goal goal, const TrainSettings* training = nullptr)
      : model_(model), goal_(std::move(goal)), training_(training), batches_(training ? training->train_iter : 1) {
    plan();
    if (model.data_budget == 0 || !model.device.is_gpu()) return;
    if (footprint({this}).bytes() + workspace_allowance(model) > model.room() && give_up_resident_data()) plan();
  }

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() {
    if (arena_ && model_.device.is_gpu()) cudaStreamSynchronize(cudaStreamLegacy);
  }

  static MARVIN_HOST_DEVICE void tick(Index /*i*/, Index* clock) { ++*clock; }

  Graph& graph() const { return *graph_; }
  const std::vector<Step>& steps() const { return steps_; }
  Index batches_per_iteration() const { return batches_; }

  // The data set whose end ends a test, if there is any.
  const Source* driver() const { return graph_->sources.empty() ? nullptr : &graph_->sources.front(); }

  Index arena_bytes() const { return plan_arena(steps_).bytes(); }

  // All the device memory that it needs, with the parameters and the solver's state.
  Index bytes_without_data() const {
    Index bytes = arena_bytes();
    const auto count = [&](const Value& value) {
      bytes += value.lasting && !value.name.starts_with("data/") ? value.bytes() : 0;
    };
    for (const Value& value : graph_->values) count(value);
    for (const Value* value : model_.lasting_values()) count(*value);
    return bytes;
  }

  // Programs that never run at once share an arena.
  static Index load(const std::vector<Program*>& programs) {
    Model& model = programs.front()->model_;
    model.device.select();
    const Footprint bare = footprint(programs);
    check_fit(programs, bare);  // Timing plans takes long, and memory too.
    for (Program* program : programs) choose_plans(*program->graph_, program->steps_);
    Footprint whole = footprint(programs);
    whole.workspace = whole.arena - bare.arena;
    check_fit(programs, whole);
    model.allocate();
    const Memory arena = model.device.allocate(whole.arena);
    for (Program* program : programs) program->place(arena);
    return whole.arena;
  }

  // Returns as soon as the work is sent.
  void run(Index iterations = 1) {
    prepare();
    // NCCL needs all ranks to record the same graphs, and one may stream data that another has room for.
    if (batches_ > 1 || !graph_->feeds.empty() || (training_ && model_.ranks().count > 1)) {
      for (Index i = 0; i < iterations; ++i) run_by_batch();
      return;
    }
    // Iterations in one graph overlap: the next batch is gathered while the last update runs.
    for (Index repeats = steps_.size() < 40 ? 32 : steps_.size() < 150 ? 8 : 2; iterations > 0; repeats /= 2) {
      for (; iterations >= repeats; iterations -= repeats) {
        replay(steps_, repeats);
        model_.count_batches(graph_->phase, repeats);
      }
    }
  }

  // Runs one iteration, handing each step of its last batch and update, and a way to launch it, to `visit`.
  void walk(const std::function<void(const Step&, const std::function<void()>& launch)>& visit) {
    prepare();
    run_leading_batches();
    with_feeds([&] {
      for (const Step& step : steps_) visit(step, [&] { step.launch({&model_.device}); });
    });
  }

 private:
  void plan() {
    graph_ = GraphBuilder(model_, goal_).build();
    rewrite(*graph_);
    Steps steps(*graph_);
    steps.train_iter = batches_;
    add_forward(steps, true);
    preparation_ = std::exchange(steps.list, {});
    add_forward(steps, false);
    if (training_) add_backward(steps);
    steps.begin(nullptr, "clock");
    steps.each<tick>({1}, graph_->clock());
    std::optional<Update> update;
    if (training_) update.emplace(steps, *training_);
    const std::size_t batch_steps = steps.list.size();
    if (update) update->add_steps();
    steps_ = std::move(steps.list);
    update_steps_ = steps_.size() - batch_steps;
    // NCCL's launches are not ours to let the next kernel overlap.
    for (std::size_t i = batch_steps; i < steps_.size(); ++i) steps_[i].awaits_inputs &= model_.ranks().count == 1;
  }

  // From here on, data sets stream, which leaves their room to the net. False if that frees nothing.
  bool give_up_resident_data() {
    bool frees = false;
    for (auto& [key, value] : model_.shared_values()) {
      if (key.starts_with("data/") && !value.start) frees |= std::exchange(value.lasting, false);
    }
    if (frees) model_.data_budget = 0;
    return frees;
  }

  static Footprint footprint(const std::vector<Program*>& programs) {
    Model& model = programs.front()->model_;
    Footprint total;
    for (const Program* program : programs) {
      total.arena = greater(total.arena, program->arena_bytes());
      for (const Value& value : program->graph_->values) total.add(model.device, value);
    }
    for (const Value* value : model.lasting_values()) total.add(model.device, *value);
    // Weights pass through the device on their way to a file. A run must not find that out at its first snapshot.
    Index staged = 0;
    for (const auto& [key, parameter] : model.parameters) staged = greater(staged, parameter.master.bytes());
    total.lasting += staged;
    return total;
  }

  static void check_fit(const std::vector<Program*>& programs, const Footprint& needed) {
    Model& model = programs.front()->model_;
    Index batch = 1;
    for (const Program* program : programs) {
      for (const Source& source : program->graph_->sources) batch = greater(batch, source.batch_size);
    }
    require_room(model, needed, batch, [&](Model& trial) {
      for (const Program* program : programs) GraphBuilder(trial, program->goal_).build();
      for (auto& [key, parameter] : trial.parameters) parameter.loaded = model.parameters.at(key).loaded;
      std::deque<Program> smaller;
      std::vector<Program*> all(programs.size());
      for (std::size_t i = 0; i < all.size(); ++i)
        all[i] = &smaller.emplace_back(trial, programs[i]->goal_, programs[i]->training_);
      return footprint(all);
    });
  }

  void add_forward(Steps& steps, bool constants) const {
    for (const auto& layer : graph_->layers) {
      if (constants != (!layer->out.empty() && layer->out[0] && layer->out[0]->constant)) continue;
      for (Value* output : layer->out) {
        if (constants) output->lasting = true;
      }
      steps.begin(layer.get(), constants ? "weights" : "forward");
      at_place(layer->entry->place(), [&] {
        check_narrowed_inputs(steps, *layer);
        layer->forward(steps);
      });
    }
  }

  void add_backward(Steps& steps) const {
    if (graph_->meters.empty())
      fail(printable(model_.file.path()), " has no Loss layer in the Training phase, so there is nothing to train");
    for (auto each = graph_->layers.rbegin(); each != graph_->layers.rend(); ++each) {
      Layer& layer = **each;
      const auto has_gradient = [](const Value* output) { return output && output->gradient; };
      if (!layer.out.empty() && std::none_of(layer.out.begin(), layer.out.end(), has_gradient)) continue;
      steps.begin(&layer, "backward");
      at_place(layer.entry->place(), [&] { layer.backward(steps); });
    }
  }

  void place(const Memory& arena) {
    arena_ = arena;
    for (Value& value : graph_->values) value.allocate(model_.device);
    plan_arena(steps_).place(arena.get());
    for (const Step& step : preparation_) step.set_pointers();
    for (const Step& step : steps_) {
      step.set_pointers();
      // The libraries load kernels and open connections on first use, which is not safe while a graph is recorded.
      if ((step.convolution || step.is_collective) && model_.device.is_gpu()) step.launch({&model_.device});
    }
  }

  void prepare() {
    model_.device.select();
    if (std::exchange(prepared_for_, model_.weights_version) == model_.weights_version) return;
    for (const Step& step : preparation_) step.launch({&model_.device});
  }

  void with_feeds(const std::function<void()>& run_batch) {
    const Index batch = model_.batches(graph_->phase);
    for (const auto& feed : graph_->feeds) feed->before_batch(batch);
    run_batch();
    model_.count_batches(graph_->phase, 1);
    for (const auto& feed : graph_->feeds) feed->after_batch(batch);
  }

  void run_leading_batches() {
    for (Index batch = 1; batch < batches_; ++batch)
      with_feeds([&] { replay(std::span(steps_).first(steps_.size() - update_steps_), 1); });
  }

  void run_by_batch() {
    run_leading_batches();
    with_feeds([&] { replay(steps_, 1); });
  }

  void replay(std::span<const Step> steps, Index repeats) {
    if (!model_.device.is_gpu()) {
      for (Index i = 0; i < repeats * std::ssize(steps); ++i) steps[i % steps.size()].launch({&model_.device});
      return;
    }
    auto recorded = graphs_.find({steps.size(), repeats});
    if (recorded == graphs_.end()) {
      Hazards hazards;
      std::vector<CudaGraph::Task> tasks;
      for (Index i = 0; i < repeats * std::ssize(steps); ++i) {
        const Step& step = steps[i % steps.size()];
        std::vector<int> after = hazards.add(step);
        const bool settled =
            step.convolution &&
            (after.empty() || !step.convolution->weights_come_from(steps[after.front() % steps.size()]));
        tasks.push_back({step.launch, after, step.awaits_inputs, settled});
      }
      recorded = graphs_.try_emplace({steps.size(), repeats}, model_.device, tasks).first;
    }
    recorded->second.launch();
  }

  Model& model_;
  Goal goal_;
  const TrainSettings* training_;
  std::unique_ptr<Graph> graph_;
  Index batches_;
  std::vector<Step> preparation_;  // Run again only when the weights have changed.
  std::vector<Step> steps_;
  std::size_t update_steps_ = 0;  // They come last.
  Index prepared_for_ = -1;
  Memory arena_;
  std::map<std::pair<std::size_t, Index>, CudaGraph> graphs_;
};

}  // namespace marvin
