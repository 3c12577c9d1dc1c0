// marvin train, test and extract.
#pragma once

#include "../run/solver.hpp"
#include "job.hpp"

namespace marvin::cli {

inline int train_as_one_rank(Arguments& arguments, Index first) {
  Terminal& terminal = *arguments.terminal;
  Solver solver(arguments.operand(0), arguments.options);
  Ranks& ranks = solver.model().ranks();
  solver.Malloc(Training);
  solver.randInit();
  const Names weight_files = split(arguments.operand(1));
  for (const std::string& file : weight_files) solver.loadWeights(file);
  if (arguments.operands.size() > 2 && !weight_files.empty()) solver.resume(weight_files.back(), first);
  if (arguments.has("--resume")) first = solver.resume();
  terminal.notice(text("Training on the ", solver.model().device.name(), " in ", about(kStorage).name, " with seed ",
                       solver.model().seed,
                       ranks.count > 1 ? text(", as the first of ", ranks.count, " ranks.") : "."));
  terminal.catch_signals();
  const bool finished = solver.train(first);
  if (finished) solver.saveWeights(solver.path + ".marvin");
  // The other ranks wait here until the files are written: a launcher that saw one end might kill the rest.
  const Index signal = ranks.largest(solver.model().device, terminal.signal_number());
  terminal.notice(finished
                      ? "Wrote " + printable(solver.path + ".marvin")
                      : "Interrupted. The last snapshot holds all that was learned: train with --resume to go on.");
  return finished || ranks.rank > 0 ? 0 : 128 + static_cast<int>(signal);
}

inline int train(Arguments& arguments) {
  if (arguments.has("--resume") && arguments.operands.size() > 1)
    throw UsageError("--resume finds its own snapshot, so it takes no WEIGHTS or ITERATION");
  const Index first = arguments.operands.size() > 2 ? whole_number(arguments.operand(2), "the iteration") : 0;
  const Job job(arguments);
  const Index rank = arguments.options.ranks ? arguments.options.ranks->rank : 0;
  if (rank == 0) return train_as_one_rank(arguments, first);
  arguments.terminal->mute();
  return at_place(text("rank ", rank), [&] { return train_as_one_rank(arguments, first); });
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
