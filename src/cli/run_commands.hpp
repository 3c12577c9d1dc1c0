// marvin train, test and extract.
#pragma once

#include "../run/solver.hpp"
#include "arguments.hpp"

namespace marvin::cli {

inline int train(Arguments& arguments) {
  if (arguments.has("--resume") && arguments.operands.size() > 1)
    throw UsageError("--resume finds its own snapshot, so it takes no WEIGHTS or ITERATION");
  Index first = arguments.operands.size() > 2 ? whole_number(arguments.operand(2), "the iteration") : 0;
  Solver solver(arguments.operand(0), arguments.options);
  solver.Malloc(Training);
  solver.randInit();
  const Names weight_files = split(arguments.operand(1));
  for (const std::string& file : weight_files) solver.loadWeights(file);
  if (arguments.operands.size() > 2 && !weight_files.empty()) solver.resume(weight_files.back(), first);
  if (arguments.has("--resume")) first = solver.resume();
  Terminal& terminal = *arguments.terminal;
  terminal.notice(text("Training on the ", solver.model().device.name(), " in ", about(kStorage).name, " with seed ",
                       solver.model().seed, '.'));
  terminal.catch_signals();
  if (!solver.train(first)) {
    terminal.notice("Interrupted. The last snapshot holds all that was learned: train with --resume to go on.");
    return 128 + terminal.signal_number();
  }
  solver.saveWeights(solver.path + ".marvin");
  terminal.notice("Wrote " + printable(solver.path + ".marvin"));
  return 0;
}

inline Names trained_weights(const Model& model) {
  if (model.parameters.empty()) return {};
  if (!model.file.has_output_path())
    fail("name a weight file: ", quote(model.file.path()), " has no train path to find one by");
  const std::string file = model.file.block<TrainSettings>("train").path + ".marvin";
  if (!file_exists(file)) fail("there is no ", quote(file), " yet: run train first, or name a weight file");
  return {file};
}

inline int test_or_extract(Arguments& arguments, bool scores) {
  TestRequest request{split(arguments.operand(2)), split(arguments.operand(3)), 0, split(arguments.operand(1)), scores};
  if (request.responses.size() != request.files.size() || (!scores && request.files.empty())) {
    throw UsageError(text(scores ? "test" : "extract", " needs a file for each response: there are ",
                          request.responses.size(), " responses and ", request.files.size(), " files"));
  }
  if (arguments.operands.size() > 4) request.save_every = whole_number(arguments.operand(4), "SAVE_EVERY");
  Model model(arguments.operand(0), arguments.options);
  const auto settings = model.file.block<RunSettings>("test");
  model.start(settings);
  Tester tester(model, settings, request);
  model.allocate_parameters();
  tester.load(request.weight_files.empty() ? trained_weights(model) : request.weight_files);
  arguments.terminal->catch_signals();
  tester.run();
  return 0;
}

inline int test(Arguments& arguments) { return test_or_extract(arguments, true); }
inline int extract(Arguments& arguments) { return test_or_extract(arguments, false); }

}  // namespace marvin::cli
