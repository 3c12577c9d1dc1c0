// The steps that end an iteration: look at all gradients, decide, and update every parameter.
#pragma once

#include "update_exchange.hpp"
#include "update_rule.hpp"

namespace marvin {

// The solver's counters, on the device.
struct Progress {
  Index iteration = 0;
  Index updates = 0;  // That the solver's state has seen: fewer than the iterations after resuming from weights alone.
  Index good_in_a_row = 0;
  Index skipped_in_a_row = 0;
  Index skipped = 0;
  Index dry = 0;  // Nonzero in a dry pass: nothing is updated.
};

inline Value* progress_of(Model& model) { return model.shared("state/progress", Format::array<Progress>(1)); }

inline Value* solver_state(Model& model, const Parameter& parameter, int which) {
  return model.shared(text("state/solver", which, '/', parameter.layer->index, '/', parameter.name), parameter.master);
}

class Update {
 public:
  // A run of one parameter's numbers. The update is one launch over a table of these, a row of threads each.
  struct Chunk {
    static constexpr Index kSize = Index{kBlockThreads} * kLanes;

    ComputeT* master;
    StorageT* copy;
    ComputeT* first;
    ComputeT* second;
    void* gradient;
    int count;
    bool wide;
    bool clears;  // The gradient is a sum that the next iteration starts again.
    ComputeT lr_mult;
    ComputeT decay;
    ComputeT share;  // Of a statistic: one over the batches that its "gradient" sums. Otherwise 0.

    MARVIN_HOST_DEVICE Pack gradients(Index pack) const {
      return trimmed(wide ? load_pack(static_cast<const ComputeT*>(gradient), pack)
                          : load_pack(static_cast<const StorageT*>(gradient), pack),
                     pack, count);
    }
  };

  struct Verdict {
    ComputeT rate;
    ComputeT correction;
    ComputeT gradient_factor;
    bool losses_are_finite;
    bool applies;
  };

  using Squares = Lanes<ComputeT, 1>;

  static MARVIN_HOST_DEVICE void add(Index i, In part, ComputeT* total) { total[i] += part[i]; }

  static MARVIN_HOST_DEVICE void plan(Index /*i*/, const Schedule& schedule, const Optimizer& optimizer,
                                      const Index* milestones, Index milestone_count, const Progress* progress,
                                      const Tally* const* tallies, Index tally_count, Verdict* verdict) {
    verdict->losses_are_finite = true;
    for (Index i = 0; i < tally_count; ++i) verdict->losses_are_finite &= is_finite(tallies[i]->loss);
    const auto t = static_cast<double>(progress->updates + 1);
    verdict->rate = static_cast<ComputeT>(schedule.rate(progress->iteration, milestones, milestone_count));
    verdict->correction = static_cast<ComputeT>(optimizer.is_adam() ? std::sqrt(1 - std::pow(optimizer.momentum2, t)) /
                                                                          (1 - std::pow(optimizer.momentum, t))
                                                                    : 1);
  }

  // A statistic adds nothing to the norm, unless it is not finite.
  static MARVIN_HOST_DEVICE Squares inspect(Index i, const Chunk* chunks) {
    const Chunk& chunk = chunks[i / kBlockThreads];
    const Index pack = i % kBlockThreads;
    const bool real = pack * kLanes < chunk.count;
    const Pack g = chunk.gradients(real ? pack : 0) * (real && chunk.share == 0);
    Squares squares{};
    MARVIN_EACH_LANE(lane) squares[0] += g[lane] * g[lane];
    return squares;
  }

  static MARVIN_HOST_DEVICE void keep(const Summed<Squares>& sum, ComputeT* total) { *total = sum.total[0]; }

  static MARVIN_HOST_DEVICE void decide(const Summed<Squares>& sum, const ComputeT* earlier, ComputeT clip,
                                        ComputeT* scale, Progress* progress, Verdict* verdict) {
    constexpr Index kGoodStepsBeforeGrowth = 2000;
    constexpr ComputeT kLargestScale = 0x1p30;
    const ComputeT norm = std::sqrt(sum.total[0] + (earlier ? *earlier : 0)) / *scale;
    const bool finite = verdict->losses_are_finite && is_finite(norm);
    verdict->applies = finite && !progress->dry;
    verdict->gradient_factor = (clip > 0 && norm > clip ? clip / norm : 1) / *scale;
    ++progress->iteration;
    progress->updates += verdict->applies;
    progress->skipped += !finite;
    progress->skipped_in_a_row = finite ? 0 : progress->skipped_in_a_row + 1;
    if (!verdict->losses_are_finite) return;  // The scale is not at fault, and bad items must not wear it down.
    progress->good_in_a_row = finite ? (progress->good_in_a_row + 1) % kGoodStepsBeforeGrowth : 0;
    if (kScalesLoss && progress->good_in_a_row == 0)
      *scale = finite ? lesser(*scale * 2, +kLargestScale) : greater(*scale / 2, 1 / kLargestScale);
  }

  static MARVIN_HOST_DEVICE void apply(Cell cell, const UpdateRule& rule, const Chunk* chunks, const Verdict* decided) {
    const Chunk chunk = chunks[cell.row];
    const Verdict verdict = *decided;
    const Index pack = cell.column;
    if (pack * kLanes >= chunk.count) return;
    const Pack g = chunk.gradients(pack);
    Pack w = load_pack(chunk.master, pack);
    Pack first = load_pack(chunk.first, pack);
    Pack second = chunk.second ? load_pack(chunk.second, pack) : Pack{};
    if (chunk.clears) store_pack(static_cast<ComputeT*>(chunk.gradient), pack, {});
    if (!verdict.applies) return;
    w += (chunk.share > 0 ? UpdateRule::step_of_statistic(w, g * chunk.share, first)
                          : rule.step(w, g * verdict.gradient_factor, verdict.rate * chunk.lr_mult, verdict.correction,
                                      chunk.decay, first, second)) *
         -1;
    store_pack(chunk.master, pack, w);
    store_pack(chunk.first, pack, first);
    if (chunk.second) store_pack(chunk.second, pack, second);
    if (chunk.copy) store_pack(chunk.copy, pack, w);
  }

  // Adds the steps that end each batch: a parameter with several uses, batches or ranks gets their sum, in ComputeT.
  Update(Steps& steps, const TrainSettings& settings) : steps_(steps), settings_(settings), model_(steps.graph.model) {
    std::map<const Parameter*, std::vector<Value*>> gradients;
    for (const Value& use : steps.graph.values) {
      if (use.parameter && use.gradient) gradients[use.parameter].push_back(use.gradient);
    }
    const Index ranks = model_.ranks().count;
    if (ranks > 1) exchange_.emplace(steps);
    steps.begin(nullptr, "gradient sum");
    for (auto& [key, parameter] : model_.parameters) {
      const std::vector<Value*>& parts = gradients[&parameter];
      parameter.trained &= !parameter.statistic || !parts.empty();
      if (!parameter.trained) continue;
      const bool sums = parts.size() != 1 || settings.train_iter * ranks > 1;
      Value* total = exchange_ ? exchange_->gradient(parameter.master)
                     : sums    ? steps.graph.lasting(parameter.master)
                               : parts.front();
      for (std::size_t i = 0; sums && i < parts.size(); ++i) steps.each<add>({total->stored_count()}, parts[i], total);
      const bool has_second = settings.optimizer.has_second_state() && !parameter.statistic;
      targets_.push_back({&parameter, total, solver_state(model_, parameter, 1),
                          has_second ? solver_state(model_, parameter, 2) : nullptr, sums,
                          std::ssize(parts) * settings.train_iter * ranks});
    }
    if (targets_.empty())
      fail(printable(model_.file.path()),
           " has nothing to train: no layer of the Training phase has unfrozen parameters");
  }

  // Adds the steps that end an iteration.
  void add_steps() {
    Graph& graph = steps_.graph;
    Value* verdict = graph.lasting(Format::array<Verdict>(1));
    Value* planned = settings_.milestones.empty() ? nullptr : graph.table(settings_.milestones);
    if (exchange_) exchange_->add_steps();
    steps_.begin(nullptr, "learning rate");
    for (const Meter& meter : graph.meters) steps_.also_reads(meter.tally);
    steps_.each<plan>({1}, settings_.schedule, settings_.optimizer, planned, std::ssize(settings_.milestones),
                      progress_of(model_), table_of_tallies(), std::ssize(graph.meters), verdict);

    add_check(verdict);

    // A very large parameter gets a launch of its own, so that the next batch can start on the layers before it.
    constexpr Index kLarge = 8 << 20;
    steps_.begin(nullptr, "update");
    std::vector<std::vector<Target>> launches(1);
    for (const Target& target : targets_)
      (target.gradient->stored_count() < kLarge ? launches.front() : launches.emplace_back()).push_back(target);
    for (const std::vector<Target>& targets : launches) {
      if (targets.empty()) continue;
      for (const Target& target : targets) {
        target.sums ? steps_.also_writes(target.gradient) : steps_.also_reads(target.gradient);
        for (Value* value : {&target.parameter->master, target.first, target.second,
                             target.parameter->copy.lasting ? &target.parameter->copy : nullptr}) {
          if (value) steps_.also_writes(value);
        }
      }
      Value* table = table_of(targets);
      steps_.each<apply>({table->shape.items(), kBlockThreads}, UpdateRule(settings_.optimizer), table, verdict);
    }
  }

 private:
  struct Target {
    Parameter* parameter;
    Value* gradient;
    Value* first;
    Value* second;
    bool sums;
    Index batches;

    Chunk chunk(Index start, double weight_decay) const {
      const ParameterSettings& own = parameter->settings;
      return {parameter->master.data<ComputeT>() + start,
              parameter->copy.lasting ? parameter->copy.data<StorageT>() + start : nullptr,
              first->data<ComputeT>() + start,
              second ? second->data<ComputeT>() + start : nullptr,
              gradient->address() + start * about(gradient->element).size,
              static_cast<int>(lesser(Chunk::kSize, gradient->stored_count() - start)),
              gradient->element != kStorage,
              sums,
              static_cast<ComputeT>(own.lr_mult),
              static_cast<ComputeT>(own.decay_mult * weight_decay),
              parameter->statistic ? 1 / static_cast<ComputeT>(batches) : 0};
    }
  };

  // The first layer's gradients come last, so the others are looked at while they are computed.
  void add_check(Value* verdict) {
    const auto layer = [](const Target& target) { return target.parameter->layer->index; };
    const auto first = layer(std::ranges::min(targets_, {}, layer));
    std::vector<Target> early;
    std::vector<Target> late;
    for (const Target& target : targets_) (layer(target) == first ? late : early).push_back(target);
    const auto add_squares = [&](const std::vector<Target>& targets, const auto& finish) {
      Value* table = table_of(targets);
      for (const Target& target : targets) steps_.also_reads(target.gradient);
      steps_.sums<4>({table->shape.items() * kBlockThreads}, steps_.bind<inspect>(table), finish);
    };
    steps_.begin(nullptr, "gradient check");
    Value* so_far = early.empty() ? nullptr : steps_.scratch(Format::array<ComputeT>(1));
    if (so_far) add_squares(early, steps_.bind<keep>(so_far));
    add_squares(
        late, steps_.bind<decide>(so_far, settings_.optimizer.clip, model_.loss_scale(), progress_of(model_), verdict));
  }

  // Lasting values get their memory in the order that they were made, so the table finds all its addresses set.
  Value* table_of(const std::vector<Target>& targets) const {
    Index count = 0;
    for (const Target& target : targets) count += divide_up(target.gradient->stored_count(), Chunk::kSize);
    return steps_.graph.table<Chunk>(count, [targets, decay = settings_.optimizer.weight_decay] {
      std::vector<Chunk> chunks;
      for (const Target& target : targets) {
        for (Index start = 0; start < target.gradient->stored_count(); start += Chunk::kSize)
          chunks.push_back(target.chunk(start, decay));
      }
      return chunks;
    });
  }

  Value* table_of_tallies() const {
    return steps_.graph.table<const Tally*>(std::ssize(steps_.graph.meters), [meters = steps_.graph.meters] {
      std::vector<const Tally*> tallies(meters.size());
      for (std::size_t i = 0; i < meters.size(); ++i) tallies[i] = meters[i].tally->data<Tally>();
      return tallies;
    });
  }

  Steps& steps_;
  const TrainSettings& settings_;
  Model& model_;
  std::vector<Target> targets_;
  std::optional<Exchange> exchange_;
};

}  // namespace marvin
