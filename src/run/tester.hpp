// One pass over a data set: scoring it, and writing responses to files.
#pragma once

#include "../graph/weights.hpp"
#include "debug.hpp"
#include "readings.hpp"

namespace marvin {

inline void refuse_overwriting(const Names& outputs, const Names& inputs) {
  std::set<std::string> read;
  std::set<std::string> written;
  for (const std::string& input : inputs) read.insert(real_path(input));
  for (const std::string& output : outputs) {
    if (read.contains(real_path(output))) fail("the output ", quote(output), " is also an input; choose another name");
    if (!written.insert(real_path(output)).second) fail("two outputs would be the same file ", quote(output));
  }
}

inline Names input_files(const Model& model) {
  Names files = model.file.files_named();
  for (const auto& [response, file] : model.options.inputs) files.push_back(file);
  return files;
}

inline void require_weights(const Model& model, const Names& weight_files) {
  const std::string missing = missing_weights(model);
  if (missing.empty()) return;
  fail("no weights were given for ", missing, weight_files.empty() ? "" : ": no record of that name and size is in ",
       printable(join(weight_files)));
}

// The real rows of one response, in one file or in one per `save_every` batches. None appears before commit().
class FeatureFiles {
 public:
  FeatureFiles(const Value& response, const Value& kept, std::string path, Index batches, Index save_every)
      : source_(response.source), kept_(kept), path_(std::move(path)), batches_(batches), save_every_(save_every) {}

  Names paths() const {
    if (save_every_ == 0) return {path_};
    Names names;
    for (Index part = 0; part < divide_up(batches_, save_every_); ++part) names.push_back(path_of(part));
    return names;
  }

  // One that a killed command left may be as large as the data set.
  void remove_drafts() const {
    std::set<std::string> names;
    for (const std::string& path : paths()) names.insert(std::filesystem::path(path).filename());
    OutputFile::remove_drafts(folder_of(path_), [&](const std::string& target) { return names.contains(target); });
  }

  void add(Index batch, const char* data) {
    const Index per_file = save_every_ > 0 ? save_every_ : batches_;
    if (batch % per_file == 0) {
      if (!files_.empty()) files_.back()->finish();
      Index rows = 0;
      for (Index next = batch; next < lesser(batches_, batch + per_file); ++next) rows += rows_in(next);
      files_.push_back(std::make_unique<TensorWriter>(save_every_ > 0 ? path_of(batch / per_file) : path_));
      files_.back()->begin("", kept_.element, kept_.shape.with(0, rows));
    }
    files_.back()->write({data, static_cast<std::size_t>(kept_.bytes() / kept_.shape.items() * rows_in(batch))});
  }

  void finish() { files_.back()->finish(); }

  void commit() {
    for (const auto& file : files_) file->commit();
  }

 private:
  std::string path_of(Index part) const { return text(path_, '_', part, path_.ends_with(".npy") ? ".npy" : ".tensor"); }

  Index rows_in(Index batch) const {
    return source_ ? real_rows(kept_.shape.items(), source_->items_in(batch), source_->batch_size)
                   : kept_.shape.items();
  }

  const Source* source_;
  const Value& kept_;
  std::string path_;
  Index batches_;
  Index save_every_;
  std::vector<std::unique_ptr<TensorWriter>> files_;
};

struct TestRequest {
  Names responses{};
  Names files{};
  Index save_every = 0;
  Names weight_files{};
  bool scores = true;
};

class Tester {
 public:
  Tester(Model& model, const RunSettings& settings, TestRequest request)
      : model_(model), settings_(settings), request_(std::move(request)) {
    if (request_.responses.size() != request_.files.size()) {
      fail("there are ", request_.responses.size(), " responses but ", request_.files.size(), " files");
    }
    goal_ = {.kept = request_.responses, .losses = request_.scores, .for_files = true};
    // With nothing to score or save, the net still runs to its ends.
    if (goal_.kept.empty() && !GraphBuilder(model, goal_).has_losses()) goal_.kept = GraphBuilder(model, goal_).ends();
    GraphBuilder(model, goal_).build();  // Declares the parameters.
  }

  void load(const Names& weight_files) {
    for (const std::string& file : request_.weight_files = weight_files) load_weights(model_, file);
  }

  // Returns each loss over all the items.
  std::vector<Reading> run() {
    require_weights(model_, request_.weight_files);
    // Each item is read once. Copying them all first would keep the GPU waiting; streaming them does not.
    constexpr Index kQuickToCopy = 32 << 20;
    model_.data_budget = lesser(model_.data_budget, kQuickToCopy);
    program_ = std::make_unique<Program>(model_, goal_);
    Graph& graph = program_->graph();
    const Source* driver = program_->driver();
    batches_ = driver ? driver->batches() : 1;
    const std::vector<const Value*> kept = plan_files();
    Program::load({program_.get()});
    model_.set_batches(Testing, 0);
    for (const Meter& meter : graph.meters) totals_.push_back({&meter, {}});

    // While the device runs one batch, the host writes the one before.
    std::array<Readout, 2> readouts{Readout(graph, kept), Readout(graph, kept)};
    for (Index batch = 0; batch <= batches_; ++batch) {
      if (batch < batches_) {
        clear_tallies(graph);
        settings_.debug_mode ? print_steps(*program_) : program_->run();
        readouts[batch % 2].request();
      }
      if (batch > 0) finish_batch(batch - 1, readouts[(batch - 1) % 2]);
    }
    for (FeatureFiles& files : files_) files.finish();  // A full disk must stop them all.
    for (FeatureFiles& files : files_) files.commit();
    if (request_.scores) print_totals(driver ? driver->items : 1);
    return totals_;
  }

 private:
  // Runs a bad batch again, to name the first layer at fault.
  std::vector<Reading> checked_readings(Index batch, const Readout& readout) {
    try {
      std::vector<Reading> readings = readout.collect();
      for (const Reading& reading : readings) {
        if (!is_finite(reading.tally.loss)) fail(reading.meter->layer->place(), ": the loss is not finite");
      }
      return readings;
    } catch (const Error& error) {
      model_.set_batches(Testing, batch);
      const std::string culprit = first_step_at_fault(*program_);
      model_.device.zero(model_.faults()->address(), sizeof(FaultRecord));
      fail("batch ", batch, ": ", error.what(), culprit);
    }
  }

  std::vector<const Value*> plan_files() {
    const Graph& graph = program_->graph();
    std::vector<const Value*> kept;
    Names outputs;
    for (std::size_t i = 0; i < request_.files.size(); ++i) {
      const std::string& name = request_.responses[i];
      kept.push_back(graph.kept.at(name));
      const Names paths =
          files_.emplace_back(*graph.responses.at(name), *kept.back(), request_.files[i], batches_, request_.save_every)
              .paths();
      outputs.insert(outputs.end(), paths.begin(), paths.end());
    }
    Names inputs = input_files(model_);
    inputs.insert(inputs.end(), request_.weight_files.begin(), request_.weight_files.end());
    refuse_overwriting(outputs, inputs);
    for (const FeatureFiles& files : files_) files.remove_drafts();
    return kept;
  }

  void finish_batch(Index batch, const Readout& readout) {
    const std::vector<Reading> readings = checked_readings(batch, readout);
    for (std::size_t i = 0; i < readings.size(); ++i) {
      const Tally& tally = readings[i].tally;
      Tally& total = totals_[i].tally;
      total = {total.loss + tally.loss, total.count + tally.count, total.correct + tally.correct,
               total.scored + tally.scored};
    }
    for (std::size_t i = 0; i < files_.size(); ++i) files_[i].add(batch, &readout.get<char>(i));
    Console& console = model_.console();
    if (console.stop_requested()) fail("interrupted; no file was written");
    if (request_.scores && settings_.display_iter > 0 && batch % settings_.display_iter == 0) {
      console.result(text("Iteration ", batch, "  ", losses_text(readings), '\n'));
    }
    const Source* driver = program_->driver();
    if (driver)
      console.progress(request_.scores ? "Testing" : "Extracting",
                       lesser(driver->items, (batch + 1) * driver->batch_size), driver->items, "");
  }

  void print_totals(Index items) const {
    std::string line = text("Average over ", batches_, " iterations  ");
    for (const Reading& total : totals_) line += text(" eval = ", total.accuracy(), "  ");
    model_.console().result(text(line, "\nMean over ", items, " items:", losses_text(totals_), '\n'));
  }

  Model& model_;
  const RunSettings& settings_;
  TestRequest request_;
  Goal goal_;
  std::unique_ptr<Program> program_;
  Index batches_ = 0;
  std::deque<FeatureFiles> files_;
  std::vector<Reading> totals_;
};

}  // namespace marvin
