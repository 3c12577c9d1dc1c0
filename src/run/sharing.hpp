// How the ranks share out the batches of training, and those of its tests.
#pragma once

#include "readings.hpp"
#include "run_state.hpp"

namespace marvin {

// Gradients are summed over GPUs, and the rates were tuned to the sum over all that the file names.
inline void keep_the_summed_batch(Model& model, TrainSettings& settings) {
  const Index named = greater<Index>(1, std::ssize(settings.gpus));
  const Index used = model.ranks().count;
  const Index tuned = settings.train_iter * named;
  if (used < named) {
    settings.train_iter = divide_up(tuned, used);
    model.notice_once(text("The net file names ", named, " GPUs and the run has ", used, ": train_iter is raised to ",
                           settings.train_iter, " to keep the summed batch."));
  }
  if (settings.train_iter * used == tuned) return;
  model.notice_once(text("An update sums the gradients of ", settings.train_iter * used,
                         " batches, where the net file has ", tuned, ": base_lr may need to be lower."));
}

// Ranks take batches in turn. Where a batch goes on from the last, each takes a stretch of the data instead.
inline Shard shard_for(const Graph& training) {
  const Ranks& ranks = training.model.ranks();
  const bool in_stretches = ranks.count > 1 && !training.sources.empty() && !layer_memories(training.model).empty();
  const Index batches = in_stretches ? training.sources.front().items / training.sources.front().batch_size : 0;
  return {ranks.rank, ranks.count, greater<Index>(1, batches / ranks.count)};
}

// Each rank reads its own files. Different ones would make them wait for each other for ever, or drift apart unseen.
inline void require_alike_ranks(const Program& training, const TrainSettings& settings, Index first_iteration) {
  Model& model = training.graph().model;
  if (model.ranks().count == 1) return;
  const auto require = [&](const char* what, const auto&... facts) {
    const auto digests = model.ranks().gather(model.device, std::hash<std::string>()((text(facts, ' ') + ...)));
    for (std::size_t rank = 1; rank < digests.size(); ++rank) {
      if (digests[rank] != digests[0]) fail("ranks 0 and ", rank, " differ in their ", what);
    }
  };
  require("builds or settings", kVersion, DATATYPE, first_iteration, settings.schedule.max_iter, settings.schedule.base,
          settings.optimizer.name(), settings.train_iter, settings.display_iter, settings.snapshot_iter,
          settings.test_iter, settings.test_interval, settings.debug_mode);
  require("nets or starting weights", training.steps().size(), StateFile::checksum(weight_records(model)));
  for (const Source& source : training.graph().sources) require("training data", source.items, source.batch_size);
}

// Scores the next `batches` of the test data, each on one rank. Where a batch goes on from the last, on all of them.
inline std::vector<Reading> shared_test(Program& testing, Readout& readout, Index batches) {
  Model& model = testing.graph().model;
  Ranks& ranks = model.ranks();
  const bool splits = ranks.count > 1 && layer_memories(model).empty();
  const Index start = model.batches(Testing);
  const auto start_of = [&](Index rank) { return start + batches * rank / ranks.count; };
  if (splits) model.set_batches(Testing, start_of(ranks.rank));
  clear_tallies(testing.graph());
  testing.run(splits ? start_of(ranks.rank + 1) - start_of(ranks.rank) : batches);
  if (splits) {
    model.set_batches(Testing, start + batches);
    for (const Meter& meter : testing.graph().meters)
      ranks.sum({&model.device}, meter.tally->address(), sizeof(Tally) / sizeof(double), Element::Double);
  }
  readout.request();
  return readout.collect();
}

}  // namespace marvin
