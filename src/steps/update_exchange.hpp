// The steps that add up the losses and gradients of all ranks. Each waits only for its own, so backward runs on.
#pragma once

#include "steps.hpp"

namespace marvin {

class Exchange {
 public:
  explicit Exchange(Steps& steps) : steps_(steps) {}

  // Memory for a gradient in ComputeT. Neighbours share a bucket, since an all-reduce has a fixed cost.
  Value* gradient(const Format& format) {
    constexpr Index kBucketBytes = 32 << 20;
    if (buckets_.empty() || buckets_.back()->bytes() + format.bytes() > kBucketBytes)
      buckets_.push_back(steps_.graph.lasting(Format::dense({0}, kCompute)));
    Value* bucket = buckets_.back();
    const Index offset = bucket->bytes();
    bucket->shape = {round_up(offset + format.bytes(), Device::kAlignment) / about(kCompute).size};
    return steps_.graph.part_of(bucket, format, offset);
  }

  // In the order in which backward finishes them.
  void add_steps() {
    Value* turn = steps_.graph.lasting(Format::array<char>(1));
    steps_.begin(nullptr, "all-reduce");
    for (const Meter& meter : steps_.graph.meters) add_step(meter.tally, Element::Double, turn);
    for (auto bucket = buckets_.rbegin(); bucket != buckets_.rend(); ++bucket) add_step(*bucket, kCompute, turn);
  }

 private:
  // All write `turn`, which keeps them in one order on every rank.
  void add_step(Value* value, Element element, Value* turn) {
    steps_.also_writes(value);
    steps_.also_writes(turn);
    Step& step = steps_.add([ranks = &steps_.graph.model.ranks(), value, element](const Queue& queue) {
      ranks->sum(queue, value->address(), value->bytes() / about(element).size, element);
    });
    step.is_collective = true;
  }

  Steps& steps_;
  std::vector<Value*> buckets_;
};

}  // namespace marvin
