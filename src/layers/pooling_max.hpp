// Max pooling. Forward notes where each maximum came from, so backward never reads the large input.
#pragma once

#include "../steps/convolve.hpp"
#include "epilogue.hpp"
#include "lrn.hpp"
#include "pooling_tiles.hpp"
#include "pooling_window.hpp"

namespace marvin {

template <class Tap>
struct MaxPool {
  using Winners = WinnersOf<Tap>;

  static MARVIN_HOST_DEVICE int tap_number(const Window& window, const Point& out, const Point& in) {
    const auto along = [&](int axis) { return in.at[axis] - window.start(out, axis); };
    return 1 + (along(0) * window.taps.size[1] + along(1)) * window.taps.size[2] + along(2);
  }

  // A window of a common size is unrolled, so that its loads overlap; a tap outside the input repeats the nearest
  // inside. kSide 0 takes any window. With `gates`, a maximum that is not positive passes no gradient.
  template <int kDepth, int kSide>
  static MARVIN_HOST_DEVICE void find(Cell cell, const Window& window, int packs, bool gates,
                                      const StoredPack<StorageT>* x, PackOut y, Winners* winners) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    if (box.is_empty()) {
      if (winners) winners[cell] = {};
      return y.put(cell, Pack{});
    }
    x += out.item * window.input.positions * packs + cell.column;
    const Point first{0, {box.first[0], box.first[1], box.first[2]}};
    Maximum<Tap> maximum;
    maximum.start(x[window.input.row(first) * packs], tap_number(window, out, first));
    const auto take = [&](const Point& in) {
      maximum.take(x[window.input.row(in) * packs], tap_number(window, out, in));
    };
    if constexpr (kSide == 0) {
      MARVIN_EACH_POINT(in, box, 0) take(in);
    } else {
      const auto along = [&](int axis, int step) { return lesser(box.first[axis] + step, box.end[axis] - 1); };
      MARVIN_UNROLL
      for (int i = 1; i < kDepth * kSide * kSide; ++i)
        take({0, {along(0, i / kSide / kSide), along(1, i / kSide % kSide), along(2, i % kSide)}});
    }
    y.put(cell, maximum.stored());
    if (winners) winners[cell] = maximum.winners(gates);
  }

  // Each input cell asks the windows that hold it.
  static MARVIN_HOST_DEVICE void collect(Cell cell, const Window& window, int packs, const Winners* winners, PackIn dy,
                                         PackOut dx) {
    const Point in = window.input.point(cell.row);
    const Box box = Box::covering(window, in);
    Winnings<Tap> sum;
    MARVIN_EACH_POINT(out, box, in.item) {
      const Index pack = window.output.row(out) * packs + cell.column;
      sum.add(tap_number(window, out, in), winners[pack], dy.stored(pack));
    }
    sum.put(dx, cell);
  }

  // Windows that tile the input can each write their own cells.
  static MARVIN_HOST_DEVICE void hand_out(Cell cell, const Window& window, int packs, const Winners* winners, PackIn dy,
                                          PackOut dx) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    const Winners found = winners[cell];
    const StoredPack<StorageT> values = dy.stored(cell);
    MARVIN_EACH_POINT(in, box, out.item) {
      Winnings<Tap> won;
      won.add(tap_number(window, out, in), found, values);
      won.put(dx, window.input.row(in) * packs + cell.column);
    }
  }

  static MARVIN_HOST_DEVICE Pack passed_on(Cell cell, const Winners* winners, PackIn dy) {
    const Winners found = winners[cell];
    Pack values = dy[cell];
    MARVIN_EACH_LANE(lane) values[lane] = found[lane] != 0 ? values[lane] : 0;
    return values;
  }

  template <int kDepth, int kSide>
  static void find_with(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    steps.each<find<kDepth, kSide>>(y->packs(), window, y->packs().columns, x->rectified, x, y, winners);
  }

  template <int kStride, class Read>
  static void find_in_tiles(Steps& steps, const Window& window, Read read, Value* x, Value* y, Value* winners) {
    const auto tiles = PoolTiles::of_windows(window, y->packs().columns);
    const Grid grid = tiles.grid(y->shape.items());
    const bool gates = x->rectified && std::is_same_v<Read, PlainCells>;
    winners ? steps.each<PoolTiles::find<kStride, true, Read>>(grid, tiles, read, gates, x, y, winners)
            : steps.each<PoolTiles::find<kStride, false, Read>>(grid, tiles, read, gates, x, y, winners);
  }

  static void find_fastest(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    if constexpr (sizeof(Tap) == 1) {
      if (const auto* lrn = producer_of<Lrn>(x); lrn && lrn->is_left_to_pooling)
        return find_in_tiles<2>(steps, window, NormalisedCells{lrn->norm()}, lrn->in[0], y, winners);
      if (PoolTiles::suits(window, x->packs().columns))
        return (window.stride[1] == 1 ? find_in_tiles<1, PlainCells> : find_in_tiles<2, PlainCells>)(steps, window, {},
                                                                                                     x, y, winners);
      offer_pooling(steps, window, x, y, winners);
      if (window.taps.shape() == Shape{1, 2, 2}) return find_with<1, 2>(steps, window, x, y, winners);
      if (window.taps.shape() == Shape{2, 2, 2}) return find_with<2, 2>(steps, window, x, y, winners);
    }
    find_with<0, 0>(steps, window, x, y, winners);
  }

  // Returns the winners, if backward needs them.
  static Value* forward(Steps& steps, const Window& window, Value* x, Value* y) {
    Value* winners = x->needs_gradient ? steps.scratch(Format::array<Winners>(y->packs().count())) : nullptr;
    find_fastest(steps, window, x, y, winners);
    return winners;
  }

  static void backward(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    Value* dy = steps.gradient(y);
    Value* dx = steps.gradient(x);
    const Index packs = x->packs().columns;
    bool tiles = true;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int step = window.stride[axis];
      tiles &= step == window.taps.size[axis] &&
               window.output.size[axis] * step - window.padding[axis] >= window.input.size[axis];
    }
    steps.gating(dx, [&] {
      if (tiles) return steps.each<hand_out>(y->packs(), window, packs, winners, dy, dx);
      if (PoolTiles::suits(window, packs)) {
        const auto cells = PoolTiles::of_padded_cells(window, packs);
        const Grid grid = cells.grid(x->shape.items());
        return window.stride[1] == 1 ? steps.each<PoolTiles::collect<1>>(grid, cells, winners, dy, dx)
                                     : steps.each<PoolTiles::collect<2>>(grid, cells, winners, dy, dx);
      }
      steps.each<collect>(x->packs(), window, packs, winners, dy, dx);
    });
    // The pooled gradient has the same sum, and is several times smaller.
    if (Value* bias = bias_gradient_behind(steps, x))
      steps.sums<4>(y->packs(), steps.bind<passed_on>(winners, dy), steps.bind<store_total>(bias));
  }
};

}  // namespace marvin
