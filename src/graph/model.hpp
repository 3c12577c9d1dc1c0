// All that outlives one plan of a net: the file, the device, the parameters, and the layers' state.
#pragma once

#include <array>
#include <map>
#include <random>
#include <set>

#include "../base/environment.hpp"
#include "../device/ranks.hpp"
#include "../io/tensor_file.hpp"
#include "../net/net_file.hpp"
#include "fault.hpp"
#include "parameter.hpp"

namespace marvin {

class Model {
 public:
  const Options options;
  const NetFile file;
  Device device;
  std::uint64_t seed = 0;
  std::map<std::pair<int, int>, Parameter> parameters;  // By layer, then in the order declared.
  Index weights_version = 0;
  Index data_budget = 0;         // The bytes of data sets that may stay on the GPU.
  Index batch_limit = kMaxAxis;  // Lowers every batch_size, to find one that fits.
  Shard shard;
  bool partial = false;  // Layers were left out, so a weight file may well match none of the rest.

  Model(const std::string& path, Options chosen) : options(std::move(chosen)), file(path, options) {
    // The host uses these even where no step does.
    faults();
    for (const Phase phase : {Training, Testing}) clock(phase);
  }

  Console& console() const { return *options.console; }

  Ranks& ranks() const { return *ranks_; }

  void notice_once(const std::string& line) {
    if (noticed_.insert(line).second) console().notice(line);
  }

  // The first use of CUDA, so that a global net does not make it before main.
  void start(const RunSettings& settings) {
    const bool no_gpu = options.devices.empty() && gpu_count() == 0;
    if (no_gpu) notice_once("No NVIDIA GPU found: running on the CPU.");
    const std::vector<int>& ids = options.devices.empty() ? settings.gpus : options.devices;
    device = Device(no_gpu ? Device::kCpu : ids.empty() ? 0 : ids.front());
    ranks().connect(device);
    data_budget = room() / 4;
    seed = options.seed.value_or(settings.seed >= 0 ? settings.seed : std::random_device()());
    seed = ranks().gather(device, seed).front();
  }

  // The memory that it may have: what is free and what it holds, up to the MiB of MARVIN_MEMORY.
  Index room() const {
    Index bytes = device.free_bytes();
    const auto held = [](const Value& value) { return value.memory ? value.bytes() : 0; };
    for (const auto& [key, value] : shared_) bytes += held(value);
    for (const auto& [key, parameter] : parameters) bytes += held(parameter.master) + held(parameter.copy);
    return lesser(bytes, environment_number("MARVIN_MEMORY").value_or(INT32_MAX) << 20);
  }

  // Each layer draws from its own stream, and each of its uses from a fork of that.
  Random random(const LayerEntry& layer, std::string_view use) const {
    Random stream = Random{seed}.fork(layer.index);
    for (const char letter : use) stream = stream.fork(letter);
    return stream;
  }

  Parameter& declare(const LayerEntry& layer, const ParameterSpec& spec) {
    int position = 0;
    for (auto known = parameters.find({layer.index, 0}); known != parameters.end() && known->second.layer == &layer;
         ++known) {
      ++position;
      Parameter& parameter = known->second;
      if (parameter.suffix != spec.suffix) continue;
      if (parameter.format.shape == spec.format.shape) return parameter;
      fail("its inputs share one ", quote(spec.suffix), ", but one needs ", parameter.format.shape, " and another ",
           spec.format.shape);
    }
    spec.format.shape.check_limits();
    return parameters.try_emplace({layer.index, position}, layer, spec).first->second;
  }

  // A lasting value that every plan finds again under `key`. Snapshots hold those whose key starts with "state/".
  Value* shared(const std::string& key, const Format& format) {
    Value& value = shared_.try_emplace(key, format, key).first->second;
    value.lasting = true;
    return &value;
  }
  std::map<std::string, Value>& shared_values() { return shared_; }

  // How many batches a phase has run. All data positions and random draws follow from it.
  Value* clock(Phase phase) { return shared(text("clock/", +phase), Format::array<Index>(1)); }
  Index batches(Phase phase) const { return batches_[phase]; }
  void count_batches(Phase phase, Index count) { batches_[phase] += count; }
  void set_batches(Phase phase, Index count) { send(device, *clock(phase), batches_[phase] = count); }

  Value* loss_scale() { return shared("state/loss_scale", Format::dense({1}, kCompute)); }

  Value* faults() { return shared("faults", Format::array<FaultRecord>(1)); }

  int fault_id(const std::string& message) {
    return fault_ids_.try_emplace(message, static_cast<int>(fault_ids_.size()) + 1).first->second;
  }

  void throw_if(const FaultRecord& fault) {
    for (const auto& [message, id] : fault_ids_) {
      if (id != fault.id) continue;
      device.zero(faults()->address(), sizeof fault);
      const std::size_t gap = message.rfind("{}");
      fail(message.substr(0, gap), exact_text(fault.value), message.substr(gap + 2));
    }
  }

  // Waits for the device.
  void check_faults() { throw_if(fetch<FaultRecord>(device, *faults())); }

  // Gives memory to whatever has been declared since the last call.
  void allocate() {
    for (Value* value : lasting_values()) value->allocate(device);
  }

  // Enough for filling and loading weights. Returns the bytes of the parameters.
  Index allocate_parameters() {
    Index bytes = 0;
    for (auto& [key, parameter] : parameters) {
      for (Value* value : {&parameter.master, &parameter.copy}) {
        value->allocate(device);
        bytes += value->lasting ? value->bytes() : 0;
      }
    }
    return bytes;
  }

  std::vector<Value*> lasting_values() {
    std::vector<Value*> values;
    for (auto& [key, value] : shared_) values.push_back(&value);
    for (auto& [key, parameter] : parameters) {
      values.push_back(&parameter.master);
      if (parameter.copy.lasting) values.push_back(&parameter.copy);
    }
    return values;
  }

 private:
  std::shared_ptr<Ranks> ranks_ = options.ranks ? options.ranks : std::make_shared<Ranks>();
  std::map<std::string, Value> shared_;
  std::array<Index, 2> batches_{};
  std::map<std::string, int> fault_ids_;
  std::set<std::string> noticed_;
};

}  // namespace marvin
