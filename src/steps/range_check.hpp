// Steps that report numbers which would otherwise be stored as infinity, or reach a file as NaN.
#pragma once

#include "steps.hpp"

namespace marvin {

inline constexpr auto kInfinity = static_cast<ComputeT>(INFINITY);

// The least number that becomes infinite as StorageT.
inline constexpr ComputeT kStorageOverflows = kStorage == Element::Half ? 65520 : kInfinity;

inline constexpr const char* kOutOfRange =
    " the value {}, which is not finite or is too large for this build's precision. A data layer's \"scale\" is "
    "applied before narrowing";

struct RangeCheck {
  ComputeT limit;
  Index rows;
  Index row_size;
  Source source;

  static MARVIN_HOST_DEVICE void run(Index i, const RangeCheck& self, In x, const Index* batch, Fault fault) {
    if (std::abs(x[i]) < self.limit) return;
    if (!batch || i < real_rows(self.rows, self.source.items_in(*batch), self.source.batch_size) * self.row_size)
      fault.report(x[i]);
  }

  // For a dense value. The items that only pad the last batch may hold anything, such as 0 / 0.
  static void add(Steps& steps, Value* value, const Source* source, ComputeT limit, const std::string& complaint) {
    const RangeCheck self{limit, value->shape.items(), value->shape.item_size(), source ? *source : Source{}};
    Value* batch = source && !steps.graph.trains() ? steps.graph.clock() : nullptr;
    steps.each<run>({value->shape.count()}, self, value, batch, complaint);
  }
};

// Data stays exact through layers such as Reshape. What is narrowed straight from a data set is checked as it is
// gathered.
inline void check_narrowed_inputs(Steps& steps, const Layer& layer) {
  for (Value* input : layer.in) {
    if (kStorage != Element::Half || !layer.narrows_input()) continue;
    if (!input || input->element == kStorage || !input->producer) continue;
    if (input->source && input->producer->in.empty()) continue;
    RangeCheck::add(steps, input, input->source, kStorageOverflows, quote(input->name) + " holds" + kOutOfRange);
  }
}

}  // namespace marvin
