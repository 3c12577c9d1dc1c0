// marvin time: how long an iteration takes, and each step against the least that it could take.
#pragma once

#include <iomanip>

#include "../run/solver.hpp"
#include "arguments.hpp"
#include "label_shapes.hpp"

namespace marvin::cli {

struct StepTime {
  std::string name;
  std::string plan;
  double milliseconds;
  double floor;
};

// The median of several runs that are each long enough for the clock, after one that warms up.
inline double milliseconds_per_iteration(Program& program) {
  constexpr double kRunMilliseconds = 100;
  const Stopwatch stopwatch(program.graph().model.device);
  // As the commands run them: training overlaps its iterations, and inference ends one batch before the next.
  const auto run = [&](Index count) {
    for (Index sent = 0, at_once = program.graph().trains() ? count : 1; sent < count; sent += at_once)
      program.run(at_once);
  };
  const auto time = [&](Index count) {
    return stopwatch.milliseconds([&] { run(count); }) / static_cast<double>(count);
  };
  time(1);
  const Index once = divide_up(static_cast<Index>(kRunMilliseconds * 1000), static_cast<Index>(time(1) * 1000) + 1);
  const Index count = program.graph().model.device.is_gpu() ? round_up(once, 8) : once;
  time(count);
  std::array<double, 5> runs{};
  for (double& run : runs) run = time(count);
  std::sort(runs.begin(), runs.end());
  return runs[runs.size() / 2];
}

// The card's own figures: memory at its nominal rate, and dense 16-bit products at the rate of its generation.
inline double floor_milliseconds(const Device& device, const Step& step) {
  if (!device.is_gpu()) return 0;
  const cudaDeviceProp& card = device.properties();
  const int flops_per_clock = !kMixedPrecision                      ? 256
                              : card.major == 9 || card.major == 10 ? 4096
                              : card.major == 8 && card.minor == 0  ? 2048
                                                                    : 1024;
  double bytes = 0;
  for (const auto* touched : {&step.reads, &step.writes}) {
    for (const Value* value : *touched)
      bytes += value->name == "workspace" || value->name.starts_with("data/") ? 0 : static_cast<double>(value->bytes());
  }
  return greater(step.flops / (device.kilohertz() * card.multiProcessorCount * flops_per_clock),
                 bytes / device.bytes_per_millisecond());
}

// Each step alone, as a short chain of itself. That spoils the net's numbers, so it comes last.
inline std::vector<StepTime> time_steps(Program& program) {
  constexpr int kRepeats = 4;
  const Device& device = program.graph().model.device;
  const Stopwatch stopwatch(device);
  std::vector<StepTime> times;
  program.walk([&](const Step& step, const std::function<void()>& launch) {
    double milliseconds = stopwatch.milliseconds(launch);
    if (device.is_gpu()) {
      const CudaGraph graph(device, CudaGraph::chain({step.launch, {}, step.awaits_inputs, true}, kRepeats));
      graph.launch();
      milliseconds = stopwatch.milliseconds([&] { graph.launch(); }) / kRepeats;
    }
    const bool planned = step.convolution && step.convolution->choice.engine;
    times.push_back(
        {step.name(),
         planned ? step.convolution->choice.name() + (step.convolution->choice.plan.pools ? " with pool" : "") : "",
         milliseconds, floor_milliseconds(device, step)});
  });
  return times;
}

inline void report_times(const Arguments& arguments, Program& program) {
  Model& model = program.graph().model;
  const double milliseconds = milliseconds_per_iteration(program);
  model.check_faults();
  const Index items = program.batches_per_iteration() * (program.driver() ? program.driver()->batch_size : 1);
  const double speed = static_cast<double>(items) * 1000 / milliseconds;
  const Index bytes = program.bytes_without_data();
  const Index skipped = program.graph().trains() ? fetch<Progress>(model.device, *progress_of(model)).skipped : 0;
  std::string table = text(std::left, std::setw(48), "step", std::setw(18), "plan", std::right, std::setw(10), "us",
                           std::setw(10), "floor", '\n');
  Names rows;
  for (const StepTime& step : time_steps(program)) {
    table += text(std::left, std::setw(48), step.name, std::setw(18), step.plan, std::right, std::setw(10),
                  fixed_text(step.milliseconds * 1000, 1), std::setw(10), fixed_text(step.floor * 1000, 1), '\n');
    rows.push_back(text(R"({"name": )", json_string(step.name), R"(, "plan": )", json_string(step.plan), R"(, "ms": )",
                        step.milliseconds, R"(, "floor_ms": )", step.floor, '}'));
  }
  model.console().result(arguments.has("--json")
                             ? text(R"({"device": )", json_string(model.device.name()), R"(, "ms": )", milliseconds,
                                    R"(, "items_per_second": )", speed, R"(, "peak_bytes": )", bytes,
                                    R"(, "skipped_updates": )", skipped, ", \"steps\": [\n", join(rows, ",\n"), "]}\n")
                             : text(table, '\n', model.device.name(), ": ", fixed_text(milliseconds, 4),
                                    " ms per iteration, ", fixed_text(speed, 0), " items/s, ", bytes_text(bytes),
                                    " without the data set", skipped > 0 ? text(", ", skipped, " updates skipped") : "",
                                    '\n'));
}

inline int time(Arguments& arguments) {
  if (arguments.phase == Training) {
    arguments.options.overrides.insert(arguments.options.overrides.begin(), {"train.path=unused", "train.test_iter=0"});
    Solver solver(arguments.operand(0), with_label_shapes(arguments.operand(0), arguments.options, Training));
    solver.Malloc(Training);
    solver.randInit();
    report_times(arguments, solver.begin(0));
    return 0;
  }
  Model model(arguments.operand(0), arguments.options);
  model.start(model.file.block<RunSettings>("test"));
  Goal goal{.losses = false};
  goal.kept = {GraphBuilder(model, goal).last_response()};
  GraphBuilder(model, goal).build();
  model.allocate_parameters();
  fill_weights(model);
  for (auto& [key, parameter] : model.parameters) parameter.loaded = true;
  Program program(model, goal);
  Program::load({&program});
  report_times(arguments, program);
  return 0;
}

}  // namespace marvin::cli
