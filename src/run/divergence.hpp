// Dry passes of training, which find the starting loss scale and keep diverged weights out of every file.
#pragma once

#include "debug.hpp"
#include "run_state.hpp"

namespace marvin {

class DivergenceGuard {
 public:
  explicit DivergenceGuard(Program& training) : training_(training), model_(training.graph().model) {}

  // Well below the largest that does not overflow on the first batch with a finite loss.
  ComputeT starting_scale() {
    constexpr ComputeT kStep = 16;
    if (!kScalesLoss) return 1;
    ComputeT scale = 0x1p24;
    leaving_no_trace([&] {
      bool overflows = true;
      for (int bad_losses = 0; overflows && scale > 0x1p-16 && bad_losses < kTries;) {
        dry_pass(scale);
        if (bad_loss()) {
          ++bad_losses;
          continue;
        }
        overflows = fetch<Progress>(model_.device, *progress_of(model_)).skipped > 0;
        scale /= kStep;
        step_back();
      }
    });
    return scale;
  }

  // One overflow in half is routine, and one bad batch is survived. Over and over, the run has diverged.
  void check_skips(const Progress& progress) {
    if (progress.skipped_in_a_row >= (kScalesLoss ? 32 : kTries)) refuse_skips(progress);
  }

  [[noreturn]] void refuse_skips(const Progress& progress) {
    refuse(text("the loss or its gradients have not been finite since iteration ",
                progress.iteration - progress.skipped_in_a_row));
  }

  // The last update is the one that no batch has tried yet.
  void check_weights(Index iteration) {
    leaving_no_trace([&] {
      step_back();
      for (int i = 0; i < kTries; ++i) {
        dry_pass(1);
        if (!bad_loss()) return;
      }
      refuse(text("the loss is not finite at iteration ", iteration));
    });
  }

 private:
  static constexpr int kTries = 4;

  void leaving_no_trace(const std::function<void()>& work) {
    std::vector<const Value*> values{progress_of(model_), model_.loss_scale()};
    for (const auto& [key, memory] : layer_memories(model_)) values.push_back(memory);
    std::map<const Value*, std::vector<char>> saved;
    for (const Value* value : values) {
      saved[value].resize(value->bytes());
      model_.device.copy(saved[value].data(), value->address(), value->bytes());
    }
    const Index batch = model_.batches(Training);
    work();
    model_.set_batches(Training, batch);
    for (const auto& [value, bytes] : saved) model_.device.copy(value->address(), bytes.data(), value->bytes());
  }

  void step_back() { model_.set_batches(Training, model_.batches(Training) - training_.batches_per_iteration()); }

  void make_next_pass_dry(ComputeT scale) {
    send(model_.device, *model_.loss_scale(), scale);
    send(model_.device, *progress_of(model_), Progress{.dry = 1});
  }

  void dry_pass(ComputeT scale) {
    make_next_pass_dry(scale);
    training_.run();
    model_.check_faults();
  }

  // The first of the last pass that is not finite, or null.
  const Meter* bad_loss() const {
    for (const Meter& meter : training_.graph().meters) {
      if (!is_finite(fetch<Tally>(model_.device, *meter.tally).loss)) return &meter;
    }
    return nullptr;
  }

  // Runs the last iteration again, step by step, to name the layer.
  [[noreturn]] void refuse(const std::string& symptom) {
    step_back();
    make_next_pass_dry(1);
    std::string culprit = model_.ranks().first_text(model_.device, first_step_at_fault(training_));
    if (const Meter* meter = bad_loss(); meter && culprit.empty())
      culprit = "; the first that is not finite is that of " + meter->layer->place();
    fail("training diverged: ", symptom, culprit, ". A lower base_lr or smaller inputs may help");
  }

  Program& training_;
  Model& model_;
};

}  // namespace marvin
