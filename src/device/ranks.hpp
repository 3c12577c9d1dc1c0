// The processes that train one net together, a GPU each, and the one thing that they do together: add up.
#pragma once

#include <algorithm>
#include <vector>

#include "../io/record.hpp"
#include "device.hpp"

namespace marvin {

// Which of all the ranks' training batches are this one's.
struct Shard {
  Index rank = 0;
  Index count = 1;
  Index run = 1;  // A rank reads so many batches in a row: more than one where a layer remembers the last.

  // As one rank would number it, with `count` times the train_iter.
  MARVIN_HOST_DEVICE Index number(Index batch) const { return batch * count + rank; }
  MARVIN_HOST_DEVICE Index place_in_data(Index batch) const {
    return run == 1 ? number(batch) : number(batch / run) * run + batch % run;
  }
};

// As it is, a process on its own. Every rank must make the same calls in the same order.
class Ranks {
 public:
  const Index rank;
  const Index count;

  explicit Ranks(Index own = 0, Index all = 1) : rank(own), count(all) {}
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  virtual void connect(const Device& /*device*/) {}
  virtual void disconnect() {}

  struct Health {
    Index sums = 0;       // So far. While it rises, the ranks are in step.
    std::string error{};  // Why the connection is lost.
  };

  // It may be called on another thread, while this one waits.
  virtual Health health() const { return {}; }

  // Sends work that replaces numbers on the device with their sums over the ranks: UInt8, Float or Double.
  virtual void sum(const Queue& /*queue*/, void* /*numbers*/, Index /*length*/, Element /*element*/) {}

  // Each rank's bytes, end to end. All give equally many. Unless alone, it waits for the device.
  std::string gather_bytes(const Device& device, std::string_view own) {
    if (count == 1) return std::string(own);
    std::string all(count * own.size(), '\0');
    all.replace(rank * own.size(), own.size(), own);
    if (std::ssize(all) > capacity_) buffer_ = device.allocate(capacity_ = std::ssize(all));
    device.copy(buffer_.get(), all.data(), std::ssize(all));
    sum({&device}, buffer_.get(), std::ssize(all), Element::UInt8);
    device.copy(all.data(), buffer_.get(), std::ssize(all));
    return all;
  }

  template <class T>
  std::vector<T> gather(const Device& device, const T& own) {
    std::vector<T> all(count);
    std::memcpy(static_cast<void*>(all.data()), gather_bytes(device, bytes_of(own)).data(), count * sizeof(T));
    return all;
  }

  Index largest(const Device& device, Index own) { return std::ranges::max(gather(device, own)); }
  bool any(const Device& device, bool own) { return largest(device, own) != 0; }

  // That of the first rank whose text is not empty.
  std::string first_text(const Device& device, std::string own) {
    own.resize(largest(device, std::ssize(own)) + 1);
    const std::string all = gather_bytes(device, own);
    return all.c_str() + lesser(all.find_first_not_of('\0'), all.size());
  }

 private:
  Memory buffer_;
  Index capacity_ = 0;
};

}  // namespace marvin
