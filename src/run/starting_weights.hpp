// What it means for training that some parameters come from files and others from their fillers.
#pragma once

#include "../graph/weights.hpp"
#include "../steps/update.hpp"

namespace marvin {

inline void report_fresh_parameters(Model& model) {
  const auto is_loaded = [](const auto& entry) { return entry.second.loaded; };
  const std::string missing = missing_weights(model);
  if (!missing.empty() && std::any_of(model.parameters.begin(), model.parameters.end(), is_loaded))
    model.notice_once("Not in the weight files, so starting from their fillers: " + missing);
  for (const auto& [key, parameter] : model.parameters) {
    const ParameterSettings& settings = parameter.settings;
    if (parameter.loaded || settings.filler != ParameterSettings::Filler::Gaussian || settings.filler_param != 0)
      continue;
    model.notice_once(text(parameter.layer->place(), ": warning: a Gaussian filler of deviation 0 starts ",
                           quote(parameter.name), " as zeros"));
  }
}

// A running statistic from a file has no start-up bias to remove.
inline void trust_loaded_statistics(Model& model) {
  for (const auto& [key, parameter] : model.parameters) {
    if (!parameter.statistic || !parameter.loaded || !parameter.trained) continue;
    const Value& mass = *solver_state(model, parameter, 1);
    upload(model.device, Record::of("", kCompute, mass.shape, std::vector<ComputeT>(mass.shape.count(), 1)), mass);
  }
}

// Trained weights would score nonsense with the mean of 0 and variance of 1 that statistics start from.
inline bool awaits_statistics(const Model& model) {
  bool fine_tunes = false;
  bool unmeasured = false;
  for (const auto& [key, parameter] : model.parameters) {
    fine_tunes |= parameter.loaded;
    unmeasured |= parameter.statistic && parameter.trained && !parameter.loaded;
  }
  return fine_tunes && unmeasured && model.batches(Training) == 0;
}

}  // namespace marvin
