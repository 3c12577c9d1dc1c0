// The response of a data layer that has data of its own, which a host program may either read or write.
#pragma once

#include "../steps/steps.hpp"

namespace marvin {

// Shows each batch in the program's buffer. Once the buffer holds anything else, the program has written to it, and
// from then on it replaces the batch. A plain cudaMemcpy leaves no other trace.
struct Handover : Layer {
  struct Buffers {
    Value* open = nullptr;     // The program's.
    Value* shown = nullptr;    // What the net last put there.
    Value* written = nullptr;  // An int.
  };

  Buffers buffers;

  explicit Handover(const Buffers& shared) : buffers(shared) {}

  // They start as negative zeros, so that writing zeros shows too.
  static Buffers allocate(Model& model, const Value& batch) {
    const std::vector<StorageT> blank(batch.shape.count(), narrow(-ComputeT{0}));
    const auto make = [&](const char* role, const Format& format) {
      Value* value = model.shared(text("handover/", role, '/', batch.name), format);
      value->allocate(model.device);
      return value;
    };
    const Format format = Format::dense(batch.shape);
    const Buffers made{make("open", format), make("shown", format), make("written", Format::array<int>(1))};
    for (const Value* value : {made.open, made.shown})
      model.device.copy(value->address(), blank.data(), value->bytes());
    return made;
  }

  static MARVIN_HOST_DEVICE void notice(Index i, In open, In shown, int* written) {
    if (*written == 0 && (open[i] != shown[i] || std::signbit(open[i]) != std::signbit(shown[i]))) *written = 1;
  }

  static MARVIN_HOST_DEVICE void hand_over(Index i, const int* written, StorageT* open, StorageT* shown, In served,
                                           Out batch) {
    if (*written != 0) return batch.put(i, widen(open[i]));
    shown[i] = open[i] = narrow(served[i]);
  }

  bool narrows_input() const override { return true; }

  void forward(Steps& steps) override {
    const Grid grid{in[0]->shape.count()};
    steps.each<notice>(grid, buffers.open, buffers.shown, buffers.written);
    steps.each<hand_over>(grid, buffers.written, buffers.open, buffers.shown, in[0], in[0]);
  }
};

}  // namespace marvin
