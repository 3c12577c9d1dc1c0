// Looking at the numbers that each step writes: for debug_mode, and to name the layer where a run went wrong.
#pragma once

#include "program.hpp"

namespace marvin {

struct Magnitude {
  double mean_absolute = 0;
  Index not_finite = 0;
};

inline Magnitude magnitude_of(const Device& device, const Value& value) {
  const Record numbers = download(device, value);
  Magnitude magnitude;
  for (Index i = 0, count = numbers.shape.count(); i < count; ++i) {
    is_finite(numbers[i]) ? void(magnitude.mean_absolute += std::abs(numbers[i]) / static_cast<double>(count))
                          : void(++magnitude.not_finite);
  }
  return magnitude;
}

// Runs one batch, and calls back with each response or gradient that a layer writes.
inline void inspect_steps(
    Program& program, const std::function<void(const Step&, double milliseconds, const Value&, Magnitude)>& report) {
  const Device& device = program.graph().model.device;
  const Stopwatch stopwatch(device);
  program.walk([&](const Step& step, const std::function<void()>& launch) {
    const double milliseconds = stopwatch.milliseconds(launch);
    for (const Value* value : step.writes) {
      const bool holds_numbers = value->element == kStorage || value->element == kCompute;
      if (step.layer && holds_numbers && !value->name.empty())
        report(step, milliseconds, *value, magnitude_of(device, *value));
    }
  });
}

inline void print_steps(Program& program) {
  inspect_steps(program, [&](const Step& step, double milliseconds, const Value& value, Magnitude magnitude) {
    program.graph().model.console().notice(text(step.name(), ": ", fixed_text(milliseconds, 3), " ms; ",
                                                printable(value.name), ": mean |x| ", magnitude.mean_absolute, ", ",
                                                magnitude.not_finite, " not finite"));
  });
}

// The end of a message. Empty if this batch is sound.
inline std::string first_step_at_fault(Program& program) {
  std::string found;
  inspect_steps(program, [&](const Step& step, double /*milliseconds*/, const Value& value, Magnitude magnitude) {
    if (!found.empty() || magnitude.not_finite == 0) return;
    found = text("; the first numbers that are not finite come from ", step.layer->entry->place(), ", in ",
                 quote(value.name));
  });
  return found;
}

}  // namespace marvin
