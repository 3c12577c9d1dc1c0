// Max pooling over overlapping 3 by 3 windows. A thread takes a tile of them, so that it reads each cell once.
#pragma once

#include "../convolution/window.hpp"
#include "../device/launch.hpp"
#include "../device/maximum.hpp"

namespace marvin {

// How pooling reads its input, unless a layer before it is fused in.
struct PlainCells {
  MARVIN_HOST_DEVICE StoredPack<StorageT> operator()(PackIn x, int pack, int /*column*/) const {
    return x.stored(pack);
  }
};

struct PoolTiles {
  static constexpr int kSide = 3;
  static constexpr int kColumns = 2;
  using Winners = WinnersOf<std::uint8_t>;

  Window window;
  Extent tiles;
  int packs;

  static constexpr MARVIN_HOST_DEVICE int rows(int stride) { return stride == 1 ? 4 : 2; }

  static bool suits(const Window& w, Index packs) {
    const auto no_window_is_empty = [&](int axis) {
      return w.padding[axis] < kSide &&
             (w.output.size[axis] - 1) * w.stride[axis] - w.padding[axis] < w.input.size[axis];
    };
    return w.taps.shape() == Shape{1, kSide, kSide} && w.input.size[0] == 1 && w.padding[0] == 0 && w.stride[1] <= 2 &&
           w.stride[1] == w.stride[2] && no_window_is_empty(1) && no_window_is_empty(2) &&
           w.input.positions * packs <= INT32_MAX / 8;
  }

  static PoolTiles over(const Window& window, Index packs, Index height, Index width) {
    return {window, Extent({divide_up(height, rows(window.stride[1])), divide_up(width, kColumns)}),
            static_cast<int>(packs)};
  }
  static PoolTiles of_windows(const Window& w, Index packs) {
    return over(w, packs, w.output.size[1], w.output.size[2]);
  }
  static PoolTiles of_padded_cells(const Window& w, Index packs) {
    return over(w, packs, w.input.size[1] + w.padding[1], w.input.size[2] + w.padding[2]);
  }

  Grid grid(Index items) const { return {items * tiles.positions, packs}; }

  // The tap of a window that a cell is, counted from 1, or 0.
  static constexpr MARVIN_HOST_DEVICE int tap_at(int y, int x) {
    return y >= 0 && y < kSide && x >= 0 && x < kSide ? 1 + y * kSide + x : 0;
  }

  // A cell outside the input is read from the nearest inside, so that no load waits for a branch, and then lowered.
  template <int kStride, bool kNotesWinners, class Read>
  static MARVIN_HOST_DEVICE void find(Cell cell, const PoolTiles& self, const Read& read, bool gates, PackIn x,
                                      PackOut y, Winners* winners) {
    constexpr int kRows = rows(kStride);
    constexpr int kWidth = (kColumns - 1) * kStride + kSide;
    const Window& window = self.window;
    const Point tile = self.tiles.point(cell.row);
    const auto column = static_cast<int>(cell.column);
    const int top = tile.at[1] * kRows;
    const int left = tile.at[2] * kColumns;
    x.data += tile.item * window.input.positions * self.packs * kLanes;
    Pack lowest;
    MARVIN_EACH_LANE(lane) lowest[lane] = -static_cast<ComputeT>(INFINITY);

    Maximum<std::uint8_t> maxima[kRows * kColumns];
    MARVIN_UNROLL
    for (int i = 0; i < ((kRows - 1) * kStride + kSide) * kWidth; ++i) {
      const int down = top * kStride - window.padding[1] + i / kWidth;
      const int across = left * kStride - window.padding[2] + i % kWidth;
      const int line = lesser(greater(down, 0), window.input.size[1] - 1);
      const int place = lesser(greater(across, 0), window.input.size[2] - 1);
      StoredPack<StorageT> values = read(x, (line * window.input.size[2] + place) * self.packs + column, column);
      if (line != down || place != across) values = StoredPack<StorageT>::of(lowest);
      MARVIN_UNROLL
      for (int j = 0; j < kRows * kColumns; ++j) {
        const int tap = tap_at(i / kWidth - j / kColumns * kStride, i % kWidth - j % kColumns * kStride);
        if (tap > 0) tap == 1 ? maxima[j].start(values, tap) : maxima[j].take(values, tap);
      }
    }

    const Index first = window.output.row({tile.item, {0, top, left}}) * self.packs + column;
    MARVIN_UNROLL
    for (int j = 0; j < kRows * kColumns; ++j) {
      if (top + j / kColumns >= window.output.size[1] || left + j % kColumns >= window.output.size[2]) continue;
      const Index pack = first + (j / kColumns * window.output.size[2] + j % kColumns) * self.packs;
      PackOut{y.data}.put(pack, maxima[j].stored());
      if constexpr (kNotesWinners) winners[pack] = maxima[j].winners(gates);
    }
  }

  // Here the tiles are of cells, and each asks the windows that reach into it.
  template <int kStride>
  static MARVIN_HOST_DEVICE void collect(Cell cell, const PoolTiles& self, const Winners* winners, PackIn dy,
                                         PackOut dx) {
    constexpr int kRows = rows(kStride);
    constexpr int kBefore = (kSide - 1) / kStride;
    constexpr int kWidth = kBefore + kColumns / kStride;
    const Window& window = self.window;
    const Point tile = self.tiles.point(cell.row);
    const Index item = tile.item * window.output.positions * self.packs + cell.column;
    winners += item;
    dy.data += item * kLanes;

    Winnings<std::uint8_t> sums[kRows * kColumns];
    MARVIN_UNROLL
    for (int i = 0; i < (kBefore + kRows / kStride) * kWidth; ++i) {
      const int down = tile.at[1] * (kRows / kStride) + i / kWidth - kBefore;
      const int across = tile.at[2] * (kColumns / kStride) + i % kWidth - kBefore;
      const bool inside = window.output.holds(1, down) && window.output.holds(2, across);
      const int pack = (down * window.output.size[2] + across) * self.packs;
      const Winners found = inside ? winners[pack] : Winners{};
      const StoredPack<StorageT> values = inside ? dy.stored(pack) : StoredPack<StorageT>{};
      MARVIN_UNROLL
      for (int j = 0; j < kRows * kColumns; ++j) {
        const int tap =
            tap_at(j / kColumns - (i / kWidth - kBefore) * kStride, j % kColumns - (i % kWidth - kBefore) * kStride);
        if (tap > 0) sums[j].add(tap, found, values);
      }
    }

    const int top = tile.at[1] * kRows - window.padding[1];
    const int left = tile.at[2] * kColumns - window.padding[2];
    const Index first = window.input.row({tile.item, {0, top, left}}) * self.packs + cell.column;
    MARVIN_UNROLL
    for (int j = 0; j < kRows * kColumns; ++j) {
      if (window.input.holds(1, top + j / kColumns) && window.input.holds(2, left + j % kColumns))
        sums[j].put(dx, first + (j / kColumns * window.input.size[2] + j % kColumns) * self.packs);
    }
  }
};

}  // namespace marvin
