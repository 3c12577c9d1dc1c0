// Batches that are not on the device: read ahead on worker threads into pinned memory, and copied across meanwhile.
#pragma once

#include <array>
#include <future>

#include "../graph/graph.hpp"

namespace marvin {

class DataStream : public Feed {
 public:
  // The batches on their way at once. Batch b lies at items (b % kDepth) * batch_size onward of each ring.
  static constexpr Index kDepth = 3;

  // Fills one item of each ring. It is called on several threads at once.
  using Read = std::function<void(Index batch, Index slot, const std::vector<char*>& targets)>;

  DataStream(const Device& device, std::vector<Value*> rings, Index batch_size, Read read)
      : device_(device), rings_(std::move(rings)), batch_size_(batch_size), read_(std::move(read)) {}

  void before_batch(Index batch) override {
    if (device_.is_gpu() && !stream_) {
      stream_ = make_stream();
      device_.wait();  // The rings are zeroed on the default stream, which this one does not wait for.
    }
    for (Index next = batch; next < batch + kDepth; ++next) request(next);
    Slot& slot = slots_[batch % kDepth];
    slot.loading.get();
    slot.arrived.hold_up(cudaStreamLegacy);
  }

  void after_batch(Index batch) override { slots_[batch % kDepth].consumed.set({&device_}); }

 private:
  struct Slot {
    Index batch = -1;
    std::vector<Memory> pinned;
    Marker arrived;
    Marker consumed;
    std::shared_future<void> loading;  // Last, so that its destructor waits before the others go.
  };

  Index item_bytes(std::size_t ring) const { return rings_[ring] ? rings_[ring]->bytes() / (kDepth * batch_size_) : 0; }

  void request(Index batch) {
    Slot& slot = slots_[batch % kDepth];
    if (slot.batch == batch) return;
    if (slot.loading.valid()) slot.loading.wait();
    while (slot.pinned.size() < rings_.size())
      slot.pinned.push_back(device_.allocate_pinned(item_bytes(slot.pinned.size()) * batch_size_));
    slot.batch = batch;
    slot.loading = std::async(std::launch::async, [this, &slot] { load(slot); });
  }

  void load(Slot& slot) {
    device_.select();
    slot.arrived.wait();
    parallel_for(batch_size_, 1, [&](Index begin, Index end) {
      std::vector<char*> targets(rings_.size());
      for (Index item = begin; item < end; ++item) {
        for (std::size_t i = 0; i < rings_.size(); ++i)
          targets[i] = rings_[i] ? slot.pinned[i].get() + item * item_bytes(i) : nullptr;
        read_(slot.batch, item, targets);
      }
    });
    slot.consumed.hold_up(stream_.get());
    for (std::size_t i = 0; i < rings_.size(); ++i) {
      const Index bytes = item_bytes(i) * batch_size_;
      if (rings_[i])
        device_.copy_later(rings_[i]->address() + slot.batch % kDepth * bytes, slot.pinned[i].get(), bytes,
                           stream_.get());
    }
    slot.arrived.set({&device_, stream_.get()});
  }

  const Device& device_;
  std::vector<Value*> rings_;
  Index batch_size_;
  Read read_;
  Stream stream_;
  std::array<Slot, kDepth> slots_;
};

}  // namespace marvin
