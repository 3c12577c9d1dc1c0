// Response: a named tensor of a net, as a host program reads and writes it.
#pragma once

#include <span>

#include "handover.hpp"

namespace marvin {

class Response {
 public:
  const std::string name;
  const std::vector<int> dim;
  StorageT* const dataGPU;  // Dense and channel-first, for as long as the net lives. On the CPU it is host memory.

  Response(Model& model, std::string response, const Handover::Buffers& buffers, bool is_input)
      : name(std::move(response)),
        dim(buffers.open->shape.begin(), buffers.open->shape.end()),
        dataGPU(buffers.open->data<StorageT>()),
        model_(model),
        buffers_(buffers),
        is_input_(is_input) {}

  std::size_t numel() const { return value().shape.count(); }
  std::size_t numBytes() const { return value().bytes(); }

  void set(std::span<const ComputeT> numbers) {
    if (!is_input_) fail("response ", quote(name), " cannot be set: only the outputs of data layers can");
    if (numbers.size() != numel())
      fail("response ", quote(name), " is ", value().shape, ", so it takes ", numel(), " numbers, not ",
           numbers.size());
    const Queue queue{&model_.device};
    if (!stage(numbers))
      fail("response ", quote(name), " cannot hold ", *std::find_if_not(numbers.begin(), numbers.end(), can_hold),
           ": it is not finite, or too large for this build's precision");
    launch_each(queue, grid(), UploadKernel{kCompute, staging(), DenseOrder(value()), value().out()});
    uploaded_.set(queue);
    if (buffers_.written) send(model_.device, *buffers_.written, 1);
  }

  // Waits for the device, and throws if a kernel has met bad data.
  std::vector<ComputeT> get() {
    ComputeT* staged = staging();
    launch_each({&model_.device}, grid(), DownloadKernel{value().in(), DenseOrder(value()), staged});
    model_.check_faults();  // This waits.
    return {staged, staged + numel()};
  }

 private:
  friend class Net;

  const Value& value() const { return *buffers_.open; }
  Grid grid() const { return DenseOrder::grid(value().shape); }

  static bool can_hold(ComputeT number) { return std::abs(number) <= largest_number(kStorage); }

  // Returns whether the response can hold them all. One thread would take several times as long as a large net.
  bool stage(std::span<const ComputeT> numbers) {
    constexpr Index kNumbersPerTask = 1 << 18;
    ComputeT* staged = staging();
    uploaded_.wait();
    std::atomic<bool> all_held = true;
    parallel_for(std::ssize(numbers), kNumbersPerTask, [&](Index begin, Index end) {
      int misfits = 0;  // An early exit would keep the loop from being vectorised.
      for (Index i = begin; i < end; ++i) misfits |= !can_hold(staged[i] = numbers[i]);
      if (misfits) all_held = false;
    });
    return all_held;
  }

  // The kernels that convert the numbers use this host memory directly. Allocating it costs more than a small net.
  ComputeT* staging() {
    model_.device.select();
    if (!staging_) staging_ = model_.device.allocate_pinned(value().shape.count() * Index{sizeof(ComputeT)});
    return reinterpret_cast<ComputeT*>(staging_.get());
  }

  Model& model_;
  Handover::Buffers buffers_;  // Only `open`, unless a data layer serves it too.
  bool is_input_;
  Memory staging_;
  Marker uploaded_;
};

}  // namespace marvin
