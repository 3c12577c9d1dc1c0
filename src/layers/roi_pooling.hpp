// ROIPooling: max-pools boxes of any size to one size.
#pragma once

#include "data_origin.hpp"
#include "pooling.hpp"

namespace marvin {

struct RoiPooling : Layer {
  struct Sizes {
    Extent input;
    Extent pooled;
    Index packs;
  };

  // A box in the cells of the features, cut into bins.
  struct Region {
    int item = 0;
    int corner[kAxes] = {0, 0, 0};
    ComputeT bin[kAxes] = {1, 1, 1};
    int limit[kAxes] = {1, 1, 1};  // Where its last bin ends.

    MARVIN_HOST_DEVICE int first(int axis, int q) const {
      return corner[axis] + static_cast<int>(std::floor(static_cast<ComputeT>(q) * bin[axis]));
    }

    MARVIN_HOST_DEVICE int end(int axis, int q) const {
      return corner[axis] + static_cast<int>(std::ceil(static_cast<ComputeT>(q + 1) * bin[axis]));
    }

    MARVIN_HOST_DEVICE bool holds(const Point& in) const {
      bool inside = in.item == item;
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis)
        inside = inside && in.at[axis] >= corner[axis] && in.at[axis] < limit[axis];
      return inside;
    }

    MARVIN_HOST_DEVICE Box cells_of(const Point& out, const Extent& input) const {
      Box box{};
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        box.first[axis] = greater(first(axis, out.at[axis]), 0);
        box.end[axis] = lesser<int>(end(axis, out.at[axis]), input.size[axis]);
      }
      return box;
    }

    MARVIN_HOST_DEVICE Box bins_holding(const Point& in, const Extent& pooled) const {
      Box box{};
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        for (int q = 0; q < pooled.size[axis]; ++q) {
          box.first[axis] += end(axis, q) <= in.at[axis];
          box.end[axis] += first(axis, q) <= in.at[axis];
        }
      }
      return box;
    }
  };

  // The position that each maximum came from, counted from 1. Zero passes no gradient.
  struct alignas(16) Winners : Lanes<int, kLanes> {};

  Shape shape;
  ComputeT spatial_scale = 1;

  Sizes sizes{};
  Value* regions = nullptr;
  Value* winners = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add("shape", shape,
                   {.doc = "The pooled size of each spatial axis.", .min = 1, .max = 1 << 16, .required = "[2, 3]"});
    attributes.add("spatial_scale", spatial_scale,
                   {.doc = "Turns the boxes' coordinates into cells of the features.", .min = 0, .required = "0.5"});
  }

  Layout wants(std::size_t i) const override { return i == 0 ? Layout::Packed : Layout::Dense; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    const Shape& boxes = in[1]->shape;
    if (shape.rank() != input.spatial().rank()) {
      fail("\"shape\" is ", shape, ", but the input ", input, " has ", input.spatial().rank(), " spatial axes");
    }
    if (boxes.item_size() != 1 + 2 * shape.rank()) {
      fail("the boxes ", quote(in[1]->name), " are ", boxes, "; each needs ", 1 + 2 * shape.rank(),
           " values: an item, then a first and a last cell for each spatial axis");
    }
    out[0]->set(Format::packed({boxes.items(), input.channels(), shape}));
    out[0]->source = in[1]->source;
    out[0]->field.clear();
    sizes = {Extent(input.spatial()), Extent(shape), out[0]->pitch / kLanes};
  }

  static MARVIN_HOST_DEVICE void locate(Index box, const Extent& pooled, int rank, Index items, ComputeT scale,
                                        In boxes, Region* regions, Fault bad_item, Fault bad_coordinate) {
    Index next = box * (1 + 2 * rank);
    const double item = boxes[next++];
    const bool exists = item > -1 && item < static_cast<double>(items);
    if (!exists) bad_item.report(item);
    Region region{exists ? static_cast<int>(item) : 0};
    for (int axis = kAxes - rank; axis < kAxes; ++axis) {
      region.corner[axis] = cell_at(boxes[next++], scale, bad_coordinate);
      const int length = greater(cell_at(boxes[next++], scale, bad_coordinate) - region.corner[axis] + 1, 1);
      region.bin[axis] = static_cast<ComputeT>(length) / static_cast<ComputeT>(pooled.size[axis]);
      region.limit[axis] = region.end(axis, pooled.size[axis] - 1);
    }
    regions[box] = region;
  }

  static MARVIN_HOST_DEVICE int cell_at(ComputeT coordinate, ComputeT scale, Fault bad_coordinate) {
    constexpr ComputeT kFarthest = 1 << 29;  // Keeps the sums of coordinates within an int.
    const ComputeT cell = std::round(coordinate * scale);
    if (std::abs(cell) <= kFarthest) return static_cast<int>(cell);
    bad_coordinate.report(coordinate);
    return 0;
  }

  static MARVIN_HOST_DEVICE int position_number(const Extent& input, Point in) {
    in.item = 0;
    return 1 + static_cast<int>(input.row(in));
  }

  static MARVIN_HOST_DEVICE void maximum(Cell cell, const Sizes& sizes, const Region* regions, PackIn x, PackOut y,
                                         Winners* winners) {
    const Point out = sizes.pooled.point(cell.row);
    const Region region = regions[out.item];
    const Box box = region.cells_of(out, sizes.input);
    Pack best{};
    Winners found{};
    MARVIN_EACH_POINT(in, box, region.item) {
      const Pack values = x[sizes.input.row(in) * sizes.packs + cell.column];
      const int position = position_number(sizes.input, in);
      MARVIN_EACH_LANE(lane) {
        const bool wins = found[lane] == 0 || values[lane] > best[lane] || values[lane] != values[lane];
        if (wins) best[lane] = values[lane], found[lane] = position;
      }
    }
    y.put(cell, best);
    if (winners) winners[cell] = found;
  }

  // Boxes overlap, so each cell gathers from all of them: the sum is repeatable, as atomic additions would not be.
  static MARVIN_HOST_DEVICE void to_winners(Cell cell, const Sizes& sizes, Index boxes, const Region* regions,
                                            const Winners* winners, PackIn dy, PackOut dx) {
    const Point in = sizes.input.point(cell.row);
    const int position = position_number(sizes.input, in);
    Pack sum{};
    for (Index box = 0; box < boxes; ++box) {
      if (!regions[box].holds(in)) continue;
      const Box bins = regions[box].bins_holding(in, sizes.pooled);
      MARVIN_EACH_POINT(out, bins, box) {
        const Index at = sizes.pooled.row(out) * sizes.packs + cell.column;
        const Winners found = winners[at];
        const Pack values = dy[at];
        MARVIN_EACH_LANE(lane) sum[lane] += found[lane] == position ? values[lane] : 0;
      }
    }
    dx.put(cell, sum);
  }

  void forward(Steps& steps) override {
    const Index boxes = in[1]->shape.items();
    const Index items = in[0]->shape.items();
    regions = steps.scratch(Format::array<Region>(boxes));
    steps.each<locate>(
        {boxes}, sizes.pooled, shape.rank(), items, spatial_scale, in[1], regions,
        text("a box in ", Origin(in[1]).name(), " names item {}, outside the batch's 0..", items - 1),
        text("a box in ", Origin(in[1]).name(), " has the coordinate {}, which is too large or not a number"));
    if (in[0]->needs_gradient) winners = steps.scratch(Format::array<Winners>(out[0]->packs().count()));
    steps.each<maximum>(out[0]->packs(), sizes, regions, in[0], out[0], winners);
  }

  void backward(Steps& steps) override {
    Value* dx = steps.gradient(in[0]);
    if (dx)
      steps.each<to_winners>(dx->packs(), sizes, in[1]->shape.items(), regions, winners, steps.gradient(out[0]), dx);
  }
};

inline const Register<RoiPooling> kRoiPooling{
    "ROIPooling",
    {.doc = "Takes features and boxes, and max-pools each box to one size. A box is an item of the batch, then the "
            "first and last cell of each spatial axis: [item, h0, h1, w0, w1] in 2D. An empty bin gives 0.",
     .min_inputs = 2,
     .max_inputs = 2}};

}  // namespace marvin
