// Snapshots: taking a run's state from a model and putting it back, writing it, and finding the one to resume from.
#pragma once

#include <fstream>
#include <future>

#include "../graph/weights.hpp"
#include "../steps/update.hpp"
#include "state_file.hpp"

namespace marvin {

inline constexpr std::array<std::pair<const char*, Index Progress::*>, 5> kSavedCounters{{
    {"iteration", &Progress::iteration},
    {"updates", &Progress::updates},
    {"good_in_a_row", &Progress::good_in_a_row},
    {"skipped_in_a_row", &Progress::skipped_in_a_row},
    {"skipped", &Progress::skipped},
}};

inline std::map<std::string, const Value*> state_tensors(Model& model) {
  std::map<std::string, const Value*> tensors;
  for (const auto& [key, value] : model.shared_values()) {
    if (key.starts_with("state/")) tensors[key] = &value;
  }
  tensors.erase(progress_of(model)->name);
  if (!kScalesLoss) tensors.erase(model.loss_scale()->name);
  return tensors;
}

// Waits for the device.
inline std::vector<Record> state_records(Model& model, const TrainSettings& settings) {
  std::vector<Record> records{StateFile::text_record("solver", settings.optimizer.name()),
                              StateFile::number_record("seed", static_cast<Index>(model.seed)),
                              StateFile::number_record("training_batches", model.batches(Training)),
                              StateFile::number_record("testing_batches", model.batches(Testing))};
  const auto progress = fetch<Progress>(model.device, *progress_of(model));
  for (const auto& [name, counter] : kSavedCounters)
    records.push_back(StateFile::number_record(name, progress.*counter));
  for (const auto& [key, value] : state_tensors(model)) records.push_back(download(model.device, *value));
  return records;
}

inline void restore_tensors(Model& model, const StateFile& state) {
  // A run may go on in another precision, or with its tests turned on or off.
  const auto is_optional = [&](const std::string& key) {
    return key == model.loss_scale()->name || key.starts_with(text("state/lstm/", +Testing, '/'));
  };
  std::map<std::string, const Value*> unfilled = state_tensors(model);
  for (const Record& record : state.records()) {
    if (!record.name.starts_with("state/")) continue;
    const auto entry = unfilled.extract(record.name);
    if (entry && entry.mapped()->shape == record.shape) {
      upload(model.device, record, *entry.mapped());
    } else if (!is_optional(record.name)) {
      fail("its ", quote(record.name), " is ", record.shape, ", and the net ",
           entry ? text("needs ", entry.mapped()->shape) : "has no use for it");
    }
  }
  for (const auto& [key, value] : unfilled) {
    if (!is_optional(key)) fail("it lacks ", quote(key), ", which the net needs");
  }
}

// All but the seed, which is needed before the net is planned.
inline void restore_state(Model& model, const TrainSettings& settings, const StateFile& state) {
  at_place(text("cannot resume from ", quote(state.path())), [&] {
    if (state.letters("solver") != settings.optimizer.name())
      fail("its solver is ", printable(state.letters("solver")), ", and the net's is ", settings.optimizer.name());
    if (state.number("iteration") > settings.schedule.max_iter)
      fail("it is at iteration ", state.number("iteration"), ", past the max_iter of ", settings.schedule.max_iter);
    restore_tensors(model, state);
    if (const std::string missing = missing_weights(model); !missing.empty()) fail("its weights lack ", missing);
  });
  Progress progress;
  for (const auto& [name, counter] : kSavedCounters) progress.*counter = state.number(name);
  send(model.device, *progress_of(model), progress);
  // An iteration starts at a multiple of train_iter, which may have been changed.
  model.set_batches(Training, round_up(state.number("training_batches"), settings.train_iter));
  model.set_batches(Testing, state.number("testing_batches"));
}

// The snapshots under one path. Several runs may have left some, so each state file names its run, and PATH.run names
// the current one.
class Snapshots {
 public:
  explicit Snapshots(std::string path) : path_(std::move(path)) {}

  std::string run_file() const { return path_ + ".run"; }
  std::string weight_file(Index iteration) const { return text(path_, "_snapshot_", iteration, ".marvin"); }

  // The newest whole snapshot of the current run, to which all further ones then belong.
  StateFile rejoin(Console& console) {
    std::string run;
    if (std::filesystem::is_regular_file(run_file())) std::ifstream(run_file()) >> run;
    const char* advice = ". Train without --resume, or name a snapshot and its iteration";
    if (run.empty()) fail("there is no run to resume: ", quote(run_file()), " is missing or empty", advice);
    for (const auto& [iteration, file] : newest_first()) {
      try {
        StateFile state(file);
        if (state.letters("run") != run) fail("it belongs to another run");
        state.check_whole();
        run_ = run;
        return state;
      } catch (const Error& error) {
        console.notice(text("Passing over ", quote(file), ": ", error.what()));
      }
    }
    fail("the last run of ", quote(path_), " has no whole snapshot to resume from", advice);
  }

  // From here on, no earlier run can be taken for this one. Where there is none, nothing is written before a snapshot.
  void supersede_earlier_runs() const {
    if (file_exists(run_file())) write_run_file();
  }

  // The files are written while training goes on.
  void start_writing(const std::string& file, std::vector<Record> weights, std::vector<Record> state) {
    finish_writing();
    state.insert(state.begin(), StateFile::text_record("run", run_));
    writing_ = std::async(std::launch::async, [this, file, weights = std::move(weights), state = std::move(state)] {
      if (!file_exists(run_file())) write_run_file();
      StateFile::write(file, weights, state);
    });
  }

  void finish_writing() {
    if (writing_.valid()) writing_.get();
  }

 private:
  static std::string new_run() {
    std::random_device entropy;
    return text(std::hex, entropy(), '-', entropy());
  }

  void write_run_file() const {
    OutputFile file(run_file());
    file.write(run_ + '\n');
    file.commit();
  }

  // Final weights whose state cannot be read come first, so that the reason is told.
  Index final_iteration() const {
    try {
      return StateFile(path_ + ".marvin").number("iteration");
    } catch (const Error&) {
      return INT64_MAX;
    }
  }

  std::multimap<Index, std::string, std::greater<>> newest_first() const {
    std::multimap<Index, std::string, std::greater<>> files;
    if (file_exists(path_ + ".marvin")) files.emplace(final_iteration(), path_ + ".marvin");
    for (const auto& entry : std::filesystem::directory_iterator(folder_of(run_file()))) {
      const std::string name = entry.path().filename();
      const Index iteration = std::strtoll(name.c_str() + (name.rfind('_') + 1), nullptr, 10);
      if (std::filesystem::path(weight_file(iteration)).filename() == name)
        files.emplace(iteration, weight_file(iteration));
    }
    return files;
  }

  std::string path_;
  std::string run_ = new_run();
  std::future<void> writing_;  // Last, so that its destructor waits before the others go.
};

}  // namespace marvin
