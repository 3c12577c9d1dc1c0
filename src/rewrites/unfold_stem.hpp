// A first convolution on very few channels would multiply mostly padding. Gathering neighbouring cells into the
// channels, and rearranging the filters to match, gives the same result from a shape that tensor cores like.
#pragma once

#include "../layers/convolution.hpp"
#include "../steps/convert.hpp"

namespace marvin {

// Packs a dense input, with the cells of a whole window as the channels of each output position.
struct Unfold : Layer {
  // Where one output channel comes from, relative to the window's start.
  struct alignas(16) Origin {
    int at[kAxes];
    int offset;  // -1 for a padding lane.
  };

  Window window;

  explicit Unfold(const Window& gathered) : window(gathered) {}

  bool narrows_input() const override { return true; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    out[0]->set(Format::packed({input.items(), input.channels() * window.taps.positions, window.output.shape()}));
  }

  static MARVIN_HOST_DEVICE void gather(Cell cell, const Window& window, Index item_size, const Origin* origins, In x,
                                        PackOut y) {
    const Point out = window.output.point(cell.row);
    const Point start{0, {window.start(out, 0), window.start(out, 1), window.start(out, 2)}};
    const Index first = out.item * item_size + window.input.row(start);
    Pack values;
    MARVIN_EACH_LANE(lane) {
      const Origin origin = origins[cell.column * kLanes + lane];
      bool inside = origin.offset >= 0;
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) inside &= window.input.holds(axis, start.at[axis] + origin.at[axis]);
      values[lane] = inside ? x[first + origin.offset] : 0;
    }
    y.put(cell, values);
  }

  void forward(Steps& steps) override {
    const Index channels = in[0]->shape.channels();
    std::vector<Origin> origins(out[0]->pitch, {{}, -1});
    for (Index lane = 0; lane < out[0]->shape.channels(); ++lane) {
      Point tap = window.taps.point(lane / channels);
      tap.item = lane % channels;
      origins[lane] = {{tap.at[0], tap.at[1], tap.at[2]}, static_cast<int>(window.input.row(tap))};
    }
    steps.each<gather>(out[0]->packs(), window, in[0]->shape.item_size(), steps.graph.table(origins), in[0], out[0]);
  }
};

// An axis is unfolded by its stride, which leaves a shorter filter of stride 1, or by its whole window, which leaves
// none. Starting from the last axis, whole windows are taken while the channels stay within `most_channels`.
inline Shape cells_to_unfold(const Window& window, Index channels) {
  constexpr Index kMostChannels = 48;
  Shape cells(kAxes);
  for (int axis = 0; axis < kAxes; ++axis) cells[axis] = lesser<int>(window.stride[axis], window.taps.size[axis]);
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Shape whole = cells.with(axis, window.taps.size[axis]);
    if (whole.count() * channels <= kMostChannels) cells = whole;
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

    const Shape cells = cells_to_unfold(window, input.channels());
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
