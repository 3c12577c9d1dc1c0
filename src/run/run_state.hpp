// All of a run but its weights: taking it from a model as records, and putting it back.
#pragma once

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

// What layers hand from one batch to the next, as an LSTM does. Each rank has its own.
inline std::map<std::string, const Value*> layer_memories(Model& model) {
  std::map<std::string, const Value*> tensors = state_tensors(model);
  tensors.erase(model.loss_scale()->name);
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("state/solver"); });
  return tensors;
}

inline std::string name_on_rank(Index rank, const std::string& key) { return text("rank", rank, '/', key); }

inline void add_memories_of_other_ranks(Model& model, std::vector<Record>& records) {
  for (const auto& [key, value] : layer_memories(model)) {
    const Record own = download(model.device, *value);
    const std::string all = model.ranks().gather_bytes(model.device, StateFile::content(own));
    for (Index rank = 1; rank < model.ranks().count; ++rank) {
      Record& record = records.emplace_back(Record{name_on_rank(rank, key), own.element, own.shape});
      all.copy(record.allocate(), own.bytes(), rank * own.bytes());
    }
  }
}

// Waits for the device, and for the other ranks.
inline std::vector<Record> state_records(Model& model, const TrainSettings& settings) {
  std::vector<Record> records{
      StateFile::text_record("solver", settings.optimizer.name()),
      StateFile::number_record("seed", static_cast<Index>(model.seed)),
      StateFile::number_record("training_batches", model.batches(Training) * model.ranks().count),
      StateFile::number_record("testing_batches", model.batches(Testing))};
  const auto progress = fetch<Progress>(model.device, *progress_of(model));
  for (const auto& [name, counter] : kSavedCounters)
    records.push_back(StateFile::number_record(name, progress.*counter));
  for (const auto& [key, value] : state_tensors(model)) records.push_back(download(model.device, *value));
  add_memories_of_other_ranks(model, records);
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

// A rank that the saved run did not have keeps the first one's.
inline void restore_own_memories(Model& model, const StateFile& state) {
  for (const auto& [key, value] : layer_memories(model)) {
    const Record* own = state.find(name_on_rank(model.ranks().rank, key));
    if (own && own->shape == value->shape) upload(model.device, *own, *value);
  }
}

// All but the seed, which is needed before the net is planned.
inline void restore_state(Model& model, const TrainSettings& settings, const StateFile& state) {
  at_place(text("cannot resume from ", quote(state.path())), [&] {
    if (state.letters("solver") != settings.optimizer.name())
      fail("its solver is ", printable(state.letters("solver")), ", and the net's is ", settings.optimizer.name());
    restore_tensors(model, state);
    restore_own_memories(model, state);
    if (const std::string missing = missing_weights(model); !missing.empty()) fail("its weights lack ", missing);
  });
  Progress progress;
  for (const auto& [name, counter] : kSavedCounters) progress.*counter = state.count(name);
  send(model.device, *progress_of(model), progress);
  // An iteration starts at a multiple of train_iter, and both that and the number of ranks may have been changed.
  const Index own_batches = divide_up(state.count("training_batches"), model.ranks().count);
  model.set_batches(Training, round_up(own_batches, settings.train_iter));
  model.set_batches(Testing, state.count("testing_batches"));
}

}  // namespace marvin
