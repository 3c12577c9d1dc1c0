// The losses and accuracies of a program, brought to the host without stopping the device.
#pragma once

#include "program.hpp"

namespace marvin {

struct Reading {
  const Meter* meter;
  Tally tally;

  double loss() const { return tally.loss / tally.count; }
  double accuracy() const { return meter->has_accuracy && tally.scored > 0 ? tally.correct / tally.scored : 0; }
};

// The groups that follow the iteration number in the original's lines.
inline std::string losses_text(const std::vector<Reading>& readings) {
  std::string line;
  for (const Reading& reading : readings) {
    line += text(" loss = ", reading.loss(), " * ", reading.meter->loss_weight);
    line += reading.meter->has_accuracy ? text("  eval = ", reading.accuracy(), "   ") : "   ";
  }
  return line;
}

// Copies of small values as they will be when the work sent so far is done.
class Readout {
 public:
  Readout(Graph& graph, const std::vector<const Value*>& others) : graph_(graph), values_(others) {
    values_.push_back(graph.model.faults());
    for (const Meter& meter : graph.meters) values_.push_back(meter.tally);
    for (const Value* value : values_) offsets_.push_back(offsets_.back() + round_up(value->bytes(), 16));
    host_ = graph.model.device.allocate_pinned(offsets_.back());
  }
  Readout(const Readout&) = delete;
  Readout& operator=(const Readout&) = delete;

  void request() {
    const Device& device = graph_.model.device;
    for (std::size_t i = 0; i < values_.size(); ++i)
      device.copy_later(host_.get() + offsets_[i], values_[i]->address(), values_[i]->bytes());
    done_.set({&device});
  }

  // Waits for the request, and throws if a kernel has reported bad data.
  std::vector<Reading> collect() const {
    done_.wait();
    std::size_t next = values_.size() - graph_.meters.size();
    graph_.model.throw_if(get<FaultRecord>(next - 1));
    std::vector<Reading> readings;
    for (const Meter& meter : graph_.meters) readings.push_back({&meter, get<Tally>(next++)});
    return readings;
  }

  // One of the others, after collect().
  template <class T>
  const T& get(std::size_t i) const {
    return *reinterpret_cast<const T*>(host_.get() + offsets_[i]);
  }

 private:
  Graph& graph_;
  std::vector<const Value*> values_;
  std::vector<Index> offsets_{0};
  Memory host_;
  Marker done_;
};

inline void clear_tallies(Graph& graph) {
  for (const Meter& meter : graph.meters) graph.model.device.zero(meter.tally->address(), sizeof(Tally));
}

}  // namespace marvin
