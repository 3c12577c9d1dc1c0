// Whether a net fits in its device's memory, and what to tell its user when it does not.
#pragma once

#include "../graph/model.hpp"

namespace marvin {

struct Footprint {
  Index arena = 0;                   // Responses, their gradients and any workspace.
  Index lasting = 0;                 // Parameters, the solver's state and the data that stays.
  std::optional<Index> workspace{};  // Its part of the arena, once plans are chosen.

  Index bytes() const { return arena + lasting; }

  // CUDA hands out large blocks in whole pages.
  void add(const Device& device, const Value& value) {
    constexpr Index kPage = 2 << 20;
    if (!value.lasting) return;
    lasting += round_up(value.bytes(), device.is_gpu() && value.bytes() > kPage / 2 ? kPage : Device::kAlignment);
  }
};

// Until plans are chosen, this stands for their workspace and for the kernels that the libraries load.
inline Index workspace_allowance(const Model& model) {
  return model.device.is_gpu() ? lesser<Index>(1 << 30, model.room() / 4) : 0;
}

// Gives the footprint of the same work for another model of the net.
using Replan = std::function<Footprint(Model&)>;

// The plan's size is no simple function of the batch, so each size is planned. 0 if none fits.
inline Index largest_batch(Model& model, Index too_large, const Footprint& known, const Replan& replan) {
  Options options = model.options;
  options.console = std::make_shared<Console>();
  const auto bytes_at = [&](Index batch) {
    try {
      Model trial(model.file.path(), options);
      trial.device = model.device;
      trial.batch_limit = batch;
      return replan(trial).bytes();
    } catch (const Error&) {  // The net file spells out shapes that depend on the batch.
      return known.lasting + divide_up(known.arena, too_large) * batch;
    }
  };
  const Index room = model.room() - greater(workspace_allowance(model), known.workspace.value_or(0));
  Index fits = 0;
  for (Index fails = too_large; fails - fits > 1;) {
    const Index batch = (fits + fails) / 2;
    (bytes_at(batch) <= room ? fits : fails) = batch;
  }
  return fits;
}

inline void require_room(Model& model, const Footprint& needed, Index batch, const Replan& replan) {
  if (needed.bytes() <= model.room()) return;
  const Index allowance = needed.workspace ? 0 : workspace_allowance(model);
  const Index fits = largest_batch(model, batch, needed, replan);
  fail(printable(model.file.path()), " does not fit on the ", model.device.name(), ": with batches of ", batch,
       " it needs ", bytes_text(needed.bytes() + allowance), model.device.is_gpu() ? ", workspace included," : "",
       " and ", bytes_text(model.room()), " are free. ",
       fits > 0 ? text("The largest batch_size that fits is ", fits) : "No smaller batch would fit");
}

}  // namespace marvin
