// A convolution to be computed. A matrix product is one whose window is a single cell.
#pragma once

#include <functional>

#include "../device/launch.hpp"
#include "window.hpp"

namespace marvin {

// y = x * w, all channels-last: x is [items, input, in_channels], y is [items, output, out_channels],
// and w is [out_channels, taps, in_channels / groups]. Both channel counts are whole packs.
struct Geometry {
  Index items = 1;
  Index in_channels = kLanes;
  Index out_channels = kLanes;
  Index groups = 1;
  Window window{};

  MARVIN_HOST_DEVICE Index in_rows() const { return items * window.input.positions; }
  MARVIN_HOST_DEVICE Index out_rows() const { return items * window.output.positions; }
  MARVIN_HOST_DEVICE Index group_in() const { return in_channels / groups; }
  MARVIN_HOST_DEVICE Index group_out() const { return out_channels / groups; }
  MARVIN_HOST_DEVICE Index filter_size() const { return window.taps.positions * group_in(); }
  double flops() const {
    return 2 * static_cast<double>(out_rows() * out_channels) * static_cast<double>(filter_size());
  }
};

// The one of the three tensors that is computed from the other two.
enum class Unknown : std::uint8_t { Output, Input, Filter };

// What happens to the result on its way to memory, in this order.
struct Epilogue {
  bool accumulate = false;  // Adds what was there.
  bool addend = false;
  bool bias = false;
  bool rectify = false;
  bool gate = false;  // Zero where the gate is not positive: the gradient of a ReLU.

  bool is_more_than_accumulate() const { return addend || bias || rectify || gate; }
};

struct Problem : Geometry {
  Unknown unknown = Unknown::Output;
  Epilogue epilogue{};

  MARVIN_HOST_DEVICE Index result_rows() const {
    return unknown == Unknown::Output ? out_rows() : unknown == Unknown::Input ? in_rows() : out_channels;
  }
  MARVIN_HOST_DEVICE Index result_columns() const {
    return unknown == Unknown::Output ? out_channels : unknown == Unknown::Input ? in_channels : filter_size();
  }
  Index result_count() const { return result_rows() * result_columns(); }

  // The products that make up one number of the result.
  MARVIN_HOST_DEVICE Index depth() const {
    if (unknown == Unknown::Filter) return out_rows();
    return window.taps.positions * (unknown == Unknown::Output ? group_in() : group_out());
  }

  std::string key() const {
    const Epilogue& e = epilogue;
    return text(unknown == Unknown::Output  ? "output "
                : unknown == Unknown::Input ? "input "
                                            : "filter ",
                items, 'x', in_channels, "->", out_channels, '/', groups, ' ', window,
                e.accumulate ? " accumulate" : "", e.addend ? " addend" : "", e.bias ? " bias" : "",
                e.rectify ? " rectify" : "", e.gate ? " gate" : "");
  }
};

template <class Pointer>
struct OperandsOf {
  Pointer x{};
  Pointer w{};
  Pointer y{};
  Pointer bias{};
  Pointer addend{};
  Pointer gate{};

  MARVIN_HOST_DEVICE Pointer result(Unknown unknown) const {
    return unknown == Unknown::Output ? y : unknown == Unknown::Input ? x : w;
  }
};

using Operands = OperandsOf<StorageT*>;

// Applies the epilogue to one pack of the result, after any accumulation.
MARVIN_HOST_DEVICE inline Pack finished(Pack values, Cell cell, const Epilogue& epilogue, const Operands& operands) {
  if (epilogue.addend) values += load_pack(operands.addend, cell.index);
  if (epilogue.bias) values += load_pack(operands.bias, cell.column);
  if (epilogue.rectify) MARVIN_EACH_LANE(lane) values[lane] = greater<ComputeT>(values[lane], 0);
  return epilogue.gate ? gated_by(load_pack(operands.gate, cell.index), values) : values;
}

// What the pack at `cell` of the result becomes, given the sum of its products.
MARVIN_HOST_DEVICE inline Pack completed(const Problem& p, const Operands& operands, Cell cell, Pack sum) {
  if (p.epilogue.accumulate) sum += load_pack(operands.result(p.unknown), cell.index);
  return finished(sum, cell, p.epilogue, operands);
}

// One way to compute one problem on the GPU.
struct Plan {
  std::string recipe;  // What its engine needs to build it again.
  Index workspace = 0;
  std::function<void(const Queue&, const Operands&, char* workspace)> run{};
  bool awaits_inputs = false;
};

struct Constraints {
  static constexpr Index kWorkspace = 256 << 20;

  bool deterministic = false;
  bool tf32 = false;
};

// A source of plans. Building one may take a second, so drafts are built on worker threads. They may throw.
struct Engine {
  using Draft = std::function<Plan()>;

  const char* name;
  std::vector<Draft> (*propose)(const Device&, const Problem&, Constraints);
  Plan (*restore)(const Device&, const Problem&, Constraints, const std::string& recipe);
};

}  // namespace marvin
