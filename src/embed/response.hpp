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
    const ComputeT largest = kStorage == Element::Half ? 65504 : std::numeric_limits<ComputeT>::max();
    const auto bad = std::find_if_not(numbers.begin(), numbers.end(), [&](auto x) { return std::abs(x) <= largest; });
    if (bad != numbers.end())
      fail("response ", quote(name), " cannot hold ", *bad,
           ": it is not finite, or too large for this build's precision");
    const Device& device = model_.device;
    device.copy(staging(), numbers.data(), std::ssize(numbers) * sizeof(ComputeT));
    launch_each({&device}, grid(), UploadKernel{kCompute, staging(), DenseOrder(value()), value().out()});
    if (buffers_.written) send(device, *buffers_.written, 1);
  }

  // Waits for the device, and throws if a kernel has met bad data.
  std::vector<ComputeT> get() {
    std::vector<ComputeT> numbers(numel());
    launch_each({&model_.device}, grid(), DownloadKernel{value().in(), DenseOrder(value()), staging()});
    model_.device.copy(numbers.data(), staging(), std::ssize(numbers) * sizeof(ComputeT));
    model_.check_faults();
    return numbers;
  }

 private:
  friend class Net;

  const Value& value() const { return *buffers_.open; }
  Grid grid() const { return DenseOrder::grid(value().shape); }

  // The device converts the numbers. Allocating for that on each call would cost as much as a small net.
  ComputeT* staging() {
    model_.device.select();
    if (!staging_) staging_ = model_.device.allocate(value().shape.count() * Index{sizeof(ComputeT)});
    return reinterpret_cast<ComputeT*>(staging_.get());
  }

  Model& model_;
  Handover::Buffers buffers_;  // Only `open`, unless a data layer serves it too.
  bool is_input_;
  Memory staging_;
};

}  // namespace marvin
