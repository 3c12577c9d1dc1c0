// Solver: the training loop.
#pragma once

#include "snapshot.hpp"
#include "tester.hpp"
#include "training_log.hpp"

namespace marvin {

class Solver {
 public:
  std::string path;  // The start of every output's name.

  explicit Solver(const std::string& net_file, Options options = {})
      : model_(net_file, std::move(options)), settings_(model_.file.block<TrainSettings>("train")) {
    path = settings_.path;
  }

  // Reads the data's headers and makes room for the parameters. Returns their bytes.
  std::size_t Malloc(Phase /*phase*/ = Training) {
    model_.start(settings_);
    keep_the_summed_batch();
    const std::vector<LayerEntry>& layers = model_.file.layers();
    const auto serves = [](const LayerEntry& layer) { return layer.is_data() && layer.runs_in(Testing); };
    const auto scores = [](const LayerEntry& layer) { return layer.out.empty() && layer.runs_in(Testing); };
    tests_ = settings_.test_iter > 0 && settings_.test_interval > 0 &&
             std::any_of(layers.begin(), layers.end(), serves) && std::any_of(layers.begin(), layers.end(), scores);
    GraphBuilder(model_, {.phase = Training, .every_layer = true}).build();
    // Weight files hold the parameters of both phases, so layers of the Testing phase count even with tests off.
    const auto only_tests = [](const LayerEntry& layer) {
      return layer.phase == Testing && !layer.is_data() && !layer.out.empty();
    };
    if (tests_ || std::any_of(layers.begin(), layers.end(), only_tests)) {
      const Phase data = std::any_of(layers.begin(), layers.end(), serves) ? Testing : Training;
      GraphBuilder(model_, {.phase = Testing, .data_phase = data, .losses = tests_, .every_layer = true}).build();
    }
    return model_.allocate_parameters();
  }

  void randInit() {
    for (const auto& [key, parameter] : model_.parameters) {
      if (parameter.loaded || parameter.settings.filler != ParameterSettings::Filler::Gaussian ||
          parameter.settings.filler_param != 0)
        continue;
      zero_filled_.push_back(&parameter);
    }
    fill_weights(model_);
  }

  void loadWeights(const std::string& file, bool /*diff*/ = false) {
    load_weights(model_, file);
    final_state_.clear();
  }

  // After a finished train(), the state file is written too.
  void saveWeights(const std::string& file) {
    if (final_state_.empty()) return write_records(file, weight_records(model_));
    snapshots().start_writing(file, weight_records(model_), final_state_);
    snapshots().finish_writing();
  }

  // Loads the newest whole snapshot of the last run. Returns the iteration to give to train().
  Index resume() {
    const StateFile state = snapshots().rejoin(model_.console());
    loadWeights(state.weight_file());
    adopt(state);
    return state.number("iteration");
  }

  // Takes up the state beside loaded weights, if it is whole and for that iteration.
  void resume(const std::string& weight_file, Index iteration) {
    try {
      const StateFile state(weight_file);
      if (state.number("iteration") != iteration)
        fail(quote(state.path()), " is for iteration ", state.number("iteration"));
      state.check_whole();
      adopt(state);
    } catch (const Error& error) {
      model_.notice_once(text("Going on from the weights alone, with the solver and the data afresh: ", error.what()));
    }
  }

  // Runs from iteration `first` to max_iter, writing snapshots and the log. False if the console stopped it early.
  bool train(Index first = 0) {
    check_outputs();
    begin(first);
    snapshots().supersede_earlier_runs();
    TrainingLog log(path + "_log.csv", first);
    Index iteration = first;
    for (Index next = first; !model_.console().stop_requested(); iteration = next) {
      if (iteration > settings_.schedule.max_iter) break;
      // State is taken before the test, which a resumed run repeats.
      if (iteration != first && is_due(iteration, settings_.snapshot_iter)) snapshot(iteration, log);
      if (iteration == settings_.schedule.max_iter) final_state_ = state_records(model_, settings_);
      if (tests_ && is_due(iteration, settings_.test_interval)) test(iteration, log);
      if (iteration == settings_.schedule.max_iter) break;
      next = run_from(iteration, log);
    }
    const bool finished = iteration >= settings_.schedule.max_iter;
    finished ? catch_up(log) : snapshot(iteration, log);
    if (finished && final_state_.empty()) final_state_ = state_records(model_, settings_);
    snapshots().finish_writing();
    check_progress(true);
    return finished;
  }

  Model& model() { return model_; }
  const TrainSettings& settings() const { return settings_; }

  // Plans and loads both phases, and leaves the solver ready for iteration `first`.
  Program& begin(Index first) {
    report_fresh_parameters();
    training_ = std::make_unique<Program>(model_, Goal{.phase = Training}, &settings_);
    if (tests_) testing_ = std::make_unique<Program>(model_, Goal{.phase = Testing});
    Program::load(tests_ ? std::vector{training_.get(), testing_.get()} : std::vector{training_.get()});
    for (auto& readout : readouts_)
      readout = std::make_unique<Readout>(training_->graph(), std::vector<const Value*>{progress_of(model_)});
    trust_loaded_statistics();
    find_loss_scale();
    send(model_.device, *progress_of(model_), Progress{.iteration = first});
    if (const auto state = std::exchange(resumed_, std::nullopt)) restore_state(model_, settings_, *state);
    progress_ = fetch<Progress>(model_.device, *progress_of(model_));
    final_state_.clear();
    first_ = first;
    return *training_;
  }

 private:
  // Past this many, halving the loss scale is not going to help.
  static constexpr Index kMostSkipsInARow = 32;

  struct Sent {
    Index last_iteration;
    const Readout* readout;
  };

  static bool is_due(Index iteration, Index interval) { return interval > 0 && iteration % interval == 0; }

  // The rates were tuned to the sum of the gradients of all the file's GPUs.
  void keep_the_summed_batch() {
    if (model_.options.devices.size() > 1) fail("--device names several GPUs, and this build trains on one");
    const Index replicas = std::ssize(settings_.gpus);
    if (replicas <= 1) return;
    settings_.train_iter *= replicas;
    model_.notice_once(text("The net file names ", replicas, " GPUs and one device is used: train_iter is raised to ",
                            settings_.train_iter, " to keep the summed batch."));
  }

  // Made on first use, since a program may change `path`.
  Snapshots& snapshots() { return snapshots_ ? *snapshots_ : snapshots_.emplace(path); }

  void adopt(const StateFile& state) {
    model_.seed = state.number("seed");
    if (model_.options.seed.value_or(model_.seed) != model_.seed)
      model_.notice_once("--seed is ignored: a resumed run keeps its own.");
    model_.notice_once(
        text("Resuming from ", quote(state.weight_file()), " at iteration ", state.number("iteration"), '.'));
    resumed_ = state;
  }

  void check_outputs() {
    refuse_overwriting({path + ".marvin", path + ".state", snapshots().run_file(), path + "_log.csv"},
                       input_files(model_));
    const OutputFile trial(path + ".marvin");
  }

  void report_fresh_parameters() {
    const auto is_loaded = [](const auto& entry) { return entry.second.loaded; };
    const std::string missing = missing_weights(model_);
    if (!missing.empty() && std::any_of(model_.parameters.begin(), model_.parameters.end(), is_loaded)) {
      model_.notice_once("Not in the weight files, so starting from their fillers: " + missing);
    }
    for (const Parameter* parameter : zero_filled_) {
      if (!parameter->loaded)
        model_.notice_once(text(parameter->layer->place(), ": warning: a Gaussian filler of deviation 0 starts ",
                                quote(parameter->name), " as zeros"));
    }
  }

  void trust_loaded_statistics() {
    for (const auto& [key, parameter] : model_.parameters) {
      if (!parameter.statistic || !parameter.loaded || !parameter.trained) continue;
      const Value& mass = *solver_state(model_, parameter, 1);
      upload(model_.device, Record::of("", kCompute, mass.shape, std::vector<ComputeT>(mass.shape.count(), 1)), mass);
    }
  }

  // Dry passes on the first batch find the largest scale that does not overflow. The run starts well below it.
  void find_loss_scale() {
    constexpr ComputeT kStep = 16;
    const Index batch = model_.batches(Training);
    ComputeT scale = kScalesLoss ? 0x1p24 : 1;
    for (bool finite = !kScalesLoss; !finite && scale > 0x1p-16; scale /= kStep) {
      send(model_.device, *model_.loss_scale(), scale);
      send(model_.device, *progress_of(model_), Progress{.dry = 1});
      training_->run();
      finite = fetch<Progress>(model_.device, *progress_of(model_)).skipped == 0;
      model_.set_batches(Training, batch);
      model_.check_faults();
    }
    send(model_.device, *model_.loss_scale(), scale);
  }

  double rate(Index iteration) const {
    return settings_.schedule.rate(iteration, settings_.milestones.data(), std::ssize(settings_.milestones));
  }

  // Sends iterations up to the next thing that is due, then reports on those sent before, so the device never idles.
  Index run_from(Index iteration, TrainingLog& log) {
    Index next = lesser(settings_.schedule.max_iter, iteration + (settings_.debug_mode ? 1 : stride_));
    for (const Index interval : {tests_ ? settings_.test_interval : 0, settings_.snapshot_iter}) {
      if (interval > 0) next = lesser(next, round_up(iteration + 1, interval));
    }
    if (settings_.display_iter > 0) next = lesser(next, round_up(iteration, settings_.display_iter) + 1);

    const auto began = std::chrono::steady_clock::now();
    settings_.debug_mode ? print_steps(*training_) : training_->run(next - iteration);
    Readout& readout = *readouts_[sent_ && sent_->readout == readouts_[0].get()];
    readout.request();
    catch_up(log);
    sent_ = {next - 1, &readout};
    if (!model_.device.is_gpu()) catch_up(log);
    // Short enough for the progress bar and Ctrl-C, long enough for launches not to count.
    const bool quick = std::chrono::steady_clock::now() - began < std::chrono::milliseconds(100);
    if (next - iteration == stride_ || !quick) stride_ = std::clamp<Index>(quick ? stride_ * 2 : stride_ / 2, 1, 256);
    return next;
  }

  void catch_up(TrainingLog& log) {
    if (!sent_) return;
    const auto [iteration, readout] = *sent_;
    sent_.reset();
    const std::vector<Reading> readings = readout->collect();
    progress_ = readout->get<Progress>(0);
    check_progress(false);
    Console& console = model_.console();
    if (is_due(iteration, settings_.display_iter)) {
      console.result(text("Iteration ", iteration, "  learning_rate = ", rate(iteration), losses_text(readings), '\n'));
      log.add(iteration, "train", readings, rate(iteration));
    }
    const Index items = settings_.train_iter * (training_->driver() ? training_->driver()->batch_size : 1);
    console.progress("Training", (iteration + 1 - first_) * items, (settings_.schedule.max_iter - first_) * items,
                     "loss " + fixed_text(readings.back().loss(), 4));
  }

  // One overflow in half is routine. Anywhere else, or over and over, the run has diverged.
  void check_progress(bool at_the_end) {
    const Index skips = progress_.skipped_in_a_row;
    const bool nothing_learned = at_the_end && skips > 0 && skips == progress_.iteration - first_;
    if (skips < (kScalesLoss ? kMostSkipsInARow : at_the_end ? 1 : 4) && !nothing_learned) return;
    send(model_.device, *progress_of(model_), Progress{.dry = 1});
    send(model_.device, *model_.loss_scale(), ComputeT{1});
    fail("training diverged: the gradients have not been finite since iteration ", progress_.iteration - skips,
         first_step_at_fault(*training_), ". A lower base_lr or smaller inputs may help");
  }

  // Trained weights would score nonsense with the mean of 0 and variance of 1 that statistics start from.
  bool awaits_statistics() const {
    bool fine_tunes = false;
    bool unmeasured = false;
    for (const auto& [key, parameter] : model_.parameters) {
      fine_tunes |= parameter.loaded;
      unmeasured |= parameter.statistic && parameter.trained && !parameter.loaded;
    }
    return fine_tunes && unmeasured && model_.batches(Training) == 0;
  }

  void test(Index iteration, TrainingLog& log) {
    if (awaits_statistics()) {
      return model_.notice_once(text("Skipping the test at iteration ", iteration,
                                     ": the weights lack running statistics, and none are measured yet."));
    }
    catch_up(log);
    ++model_.weights_version;
    Graph& graph = testing_->graph();
    if (!test_readout_) test_readout_ = std::make_unique<Readout>(graph, std::vector<const Value*>{});
    clear_tallies(graph);
    testing_->run(settings_.test_iter);
    test_readout_->request();
    const std::vector<Reading> readings = test_readout_->collect();
    model_.console().result(text(std::string(81, ' '), "Iteration ", iteration, losses_text(readings), '\n'));
    log.add(iteration, "test", readings, rate(iteration));
  }

  void snapshot(Index iteration, TrainingLog& log) {
    catch_up(log);
    snapshots().finish_writing();
    snapshots().start_writing(snapshots().weight_file(iteration), weight_records(model_),
                              state_records(model_, settings_));
  }

  Model model_;
  TrainSettings settings_;
  bool tests_ = false;
  std::vector<const Parameter*> zero_filled_;
  std::unique_ptr<Program> training_;
  std::unique_ptr<Program> testing_;
  std::array<std::unique_ptr<Readout>, 2> readouts_;
  std::unique_ptr<Readout> test_readout_;
  std::optional<Sent> sent_;
  Progress progress_;
  Index first_ = 0;
  Index stride_ = 1;
  std::optional<StateFile> resumed_;
  std::vector<Record> final_state_;
  std::optional<Snapshots> snapshots_;
};

}  // namespace marvin
