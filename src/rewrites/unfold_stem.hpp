// A first convolution on very few channels would multiply mostly padding. Gathering neighbouring cells into the
// channels, and rearranging the filters to match, gives the same result from a shape that tensor cores like.
#pragma once

#include "../layers/convolution.hpp"
#include "../steps/convert.hpp"

namespace marvin {

// Packs a dense input, with the cells of a whole window as the channels of each output position.
struct Unfold : Layer {
  // Where the lanes of one pack come from, relative to the window's start. Padding lanes have -1.
  using Offsets = Lanes<int, kLanes>;

  Window window;

  explicit Unfold(const Window& gathered) : window(gathered) {}

  bool narrows_input() const override { return true; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    out[0]->set(Format::packed({input.items(), input.channels() * window.taps.positions, window.output.shape()}));
  }

  template <class T>
  static MARVIN_HOST_DEVICE void gather(Cell cell, const Window& window, Index item_size, const Offsets* all_offsets,
                                        const Point* taps, const T* x, PackOut y) {
    const Point out = window.output.point(cell.row);
    const Point start{0, {window.start(out, 0), window.start(out, 1), window.start(out, 2)}};
    Offsets offsets = all_offsets[cell.column];
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      if (start.at[axis] >= 0 && start.at[axis] + window.taps.size[axis] <= window.input.size[axis]) continue;
      MARVIN_EACH_LANE(lane) {
        if (!window.input.holds(axis, start.at[axis] + taps[cell.column * kLanes + lane].at[axis])) offsets[lane] = -1;
      }
    }
    x += out.item * item_size + window.input.row(start);
    Pack values;
    MARVIN_EACH_LANE(lane) values[lane] = offsets[lane] >= 0 ? static_cast<ComputeT>(x[offsets[lane]]) : 0;
    y.put(cell, values);
  }

  void forward(Steps& steps) override {
    const Index channels = in[0]->shape.channels();
    std::vector<Point> taps(out[0]->pitch);
    std::vector<int> offsets(out[0]->pitch, -1);
    for (Index lane = 0; lane < out[0]->shape.channels(); ++lane) {
      taps[lane] = window.taps.point(lane / channels);
      taps[lane].item = lane % channels;
      offsets[lane] = static_cast<int>(window.input.row(taps[lane]));
    }
    Value* offset_table = steps.graph.table(offsets);
    Value* tap_table = steps.graph.table(taps);
    const Index size = in[0]->shape.item_size();
    in[0]->element == kStorage
        ? steps.each<gather<StorageT>>(out[0]->packs(), window, size, offset_table, tap_table, in[0], out[0])
        : steps.each<gather<ComputeT>>(out[0]->packs(), window, size, offset_table, tap_table, in[0], out[0]);
  }
};

// An axis is unfolded by its stride, which leaves a shorter filter of stride 1, or by its whole window, which leaves
// none. Starting from the last axis, whole windows are taken while the channels stay within `most_channels`.
inline Shape cells_to_unfold(const Window& window, Index channels, Index most_channels) {
  Shape cells(kAxes);
  for (int axis = 0; axis < kAxes; ++axis) cells[axis] = lesser<int>(window.stride[axis], window.taps.size[axis]);
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Shape whole = cells.with(axis, window.taps.size[axis]);
    if (whole.count() * channels <= most_channels) cells = whole;
  }
  return cells;
}

inline void unfold_stems(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const auto* convert = producer_of<Convert>(conv.in[Linear::kData]);
    const Window window = conv.geometry.window;
    const Shape input = conv.in[Linear::kData]->shape;
    if (!convert || convert->in[0]->needs_gradient || conv.transposed || conv.group > 1 || window.is_dilated()) return;
    if (input.channels() > kLanes / 2 || input.item_size() > INT32_MAX || window.taps.positions == 1) return;

    // The libraries want many channels. Ours read the input once whatever the taps, so they want few bytes.
    // Neither matters for a small batch, which is fastest as one matrix product.
    const bool small = conv.geometry.out_rows() < 1 << 16;
    const bool direct = direct::is_available(graph.model.device) && !small;
    const Shape cells = cells_to_unfold(window, input.channels(), direct ? kLanes : 6 * kLanes);
    Shape taps(kAxes);
    Shape positions(kAxes);
    for (int axis = 0; axis < kAxes; ++axis) {
      taps[axis] = divide_up(window.taps.size[axis], cells[axis]);
      positions[axis] = window.output.size[axis] + taps[axis] - 1;
    }
    Window gathered = window;
    gathered.taps = Extent(cells);
    gathered.output = Extent(positions);
    Value* unfolded = conv.in[Linear::kData] = graph.derive(conv, {convert->in[0]}, Unfold(gathered));
    conv.geometry.in_channels = unfolded->pitch;
    conv.geometry.window = {gathered.output, window.output, Extent(taps)};

    const Format filters = Linear::filters({conv.num_output, unfolded->shape.channels(), taps});
    const auto place = [=, outer = conv.geometry.window.taps](Index filter, Index channel, Index tap) {
      Point coarse = window.taps.point(tap);
      Point fine = coarse;
      for (int axis = 0; axis < kAxes; ++axis)
        coarse.at[axis] /= static_cast<int>(cells[axis]), fine.at[axis] %= static_cast<int>(cells[axis]);
      return filters.strides()(filter, gathered.taps.row(fine) * input.channels() + channel, outer.row(coarse));
    };
    conv.in[Linear::kWeight] = graph.derive(conv, {conv.in[Linear::kWeight]}, Rearrange(filters, place));
  });
}

}  // namespace marvin
