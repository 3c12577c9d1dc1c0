// Which items make up a batch, and how each is cropped and flipped. A function of the batch's number alone.
#pragma once

#include "../base/random.hpp"
#include "../convolution/window.hpp"
#include "../device/ranks.hpp"

namespace marvin {

struct Pick {
  static constexpr Index kZeros = -1;

  Index item;
  int start[kAxes];
  bool flip;
};

struct DataOrder {
  Index items = 1;
  Index batch_size = 1;
  Random random{};
  bool trains = false;
  bool shuffles = false;
  bool wraps = false;  // Batches run on across the end of the data. Otherwise they are dropped there, or padded.
  bool mirrors = false;
  int slack[kAxes] = {};   // By how much an item is larger than its crop.
  int border[kAxes] = {};  // Zeros around it, which a random crop may reach into.
  Shard shard{};
  Divisor batches = divide_up(items, batch_size);  // Of one pass in testing.

  MARVIN_HOST_DEVICE Index first_in_testing(Index batch) const { return batches.divide(batch).remainder * batch_size; }
  MARVIN_HOST_DEVICE Index real_items(Index batch) const { return lesser(batch_size, items - first_in_testing(batch)); }

  MARVIN_HOST_DEVICE Pick pick_in_testing(Index batch, Index slot) const {
    const Index position = first_in_testing(batch) + slot;
    const Index item = position < items ? position : wraps ? position % items : Pick::kZeros;
    return {item, {slack[0] / 2, slack[1] / 2, slack[2] / 2}, false};
  }

  // In training, the items that all ranks have been served before this one.
  MARVIN_HOST_DEVICE Index served(Index batch, Index slot) const {
    return shard.place_in_data(batch) * batch_size + slot;
  }

  MARVIN_HOST_DEVICE Index item(Index batch, Index slot) const {
    if (!trains) return pick_in_testing(batch, slot).item;
    const Index per_pass = wraps || items < batch_size ? items : items / batch_size * batch_size;
    const Index place = served(batch, slot);
    return shuffles ? random.fork(place / per_pass).shuffled(place % per_pass, items) : place % per_pass;
  }

  MARVIN_HOST_DEVICE Pick pick(Index batch, Index slot) const {
    if (!trains) return pick_in_testing(batch, slot);
    const Random draws = random.fork(-1 - shard.number(batch)).fork(slot);
    Pick pick{item(batch, slot), {}, mirrors && draws.below(2, kAxes) == 1};
    for (int axis = 0; axis < kAxes; ++axis) {
      const int choices = slack[axis] + 2 * border[axis] + 1;
      pick.start[axis] = static_cast<int>(draws.below(choices, axis)) - border[axis];
    }
    return pick;
  }
};

}  // namespace marvin
