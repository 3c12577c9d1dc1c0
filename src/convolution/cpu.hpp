// Convolution on the CPU: patches of the input, a tile at a time, times the filters.
#pragma once

#include <vector>

#include "reference.hpp"

// One binary runs on any x86-64, and uses wider vectors where they exist.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define MARVIN_VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default"), optimize("O3")))
#else
#define MARVIN_VECTORISED
#endif

namespace marvin::cpu {

using Numbers = std::vector<ComputeT>;

struct Matrix {
  const ComputeT* data;
  Index row_stride;
  Index column_stride = 1;
};

template <int kRows, int kColumns>
__attribute__((always_inline)) inline void add_block(Matrix a, Matrix b, Index depth, ComputeT* c, Index c_stride) {
  ComputeT sums[kRows][kColumns] = {};
  for (Index k = 0; k < depth; ++k) {
    for (int i = 0; i < kRows; ++i) {
      const ComputeT factor = a.data[i * a.row_stride + k * a.column_stride];
      for (int j = 0; j < kColumns; ++j) sums[i][j] += factor * b.data[k * b.row_stride + j];
    }
  }
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) c[i * c_stride + j] += sums[i][j];
  }
}

// c += a * b, where the rows of b and c are contiguous.
MARVIN_VECTORISED inline void add_product(Index rows, Index columns, Index depth, Matrix a, Matrix b, ComputeT* c,
                                          Index c_stride) {
  constexpr int kTall = 8;
  constexpr int kWide = 8;
  for (Index j = 0; j < columns; j += columns - j >= kWide ? kWide : 1) {
    for (Index i = 0; i < rows; i += rows - i >= kTall ? kTall : 1) {
      const Matrix left{a.data + i * a.row_stride, a.row_stride, a.column_stride};
      const Matrix right{b.data + j, b.row_stride};
      ComputeT* block = c + i * c_stride + j;
      if (columns - j >= kWide) {
        rows - i >= kTall ? add_block<kTall, kWide>(left, right, depth, block, c_stride)
                          : add_block<1, kWide>(left, right, depth, block, c_stride);
      } else {
        rows - i >= kTall ? add_block<kTall, 1>(left, right, depth, block, c_stride)
                          : add_block<1, 1>(left, right, depth, block, c_stride);
      }
    }
  }
}

class Convolver {
 public:
  Convolver(const Problem& problem, const Operands& operands)
      : p_(problem), operands_(operands), result_(problem.result_count()) {}

  void run() {
    if (p_.unknown != Unknown::Input) x_ = widened(operands_.x, p_.in_rows() * p_.in_channels);
    if (p_.unknown != Unknown::Filter) w_ = widened(operands_.w, p_.out_channels * p_.filter_size());
    if (p_.unknown != Unknown::Output) y_ = widened(operands_.y, p_.out_rows() * p_.out_channels);
    p_.unknown == Unknown::Output ? find_output() : p_.unknown == Unknown::Input ? find_input() : find_filter();
    const Finish finish = Finish::of(p_, operands_);
    const Grid packs = reference::packs_of(p_);
    parallel_for(packs.count(), kCellsPerThreadTask, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i)
        finish.store({i / packs.columns, i % packs.columns, i}, load_pack(result_.data(), i));
    });
  }

 private:
  static constexpr Index kTile = 64;

  // Output rows and a range of one group's filter weights: a piece of the matrix of patches.
  struct Tile {
    Index first_row;
    Index rows;
    Index group;
    Index first_weight;
    Index weights;
  };

  static Numbers widened(const StorageT* data, Index count) {
    Numbers wide(count);
    parallel_for(count, kCellsPerThreadTask * kLanes, [&](Index begin, Index end) {
      std::transform(data + begin, data + end, wide.begin() + begin, widen);
    });
    return wide;
  }

  static Index grain(Index work_per_turn) { return (1 << 18) / work_per_turn; }

  // Calls visit(offset in the tile, offset in x, count) for each run of channels that lies inside the input.
  template <class Visit>
  void each_run(const Tile& tile, const Visit& visit) const {
    const Index channels = p_.group_in();
    for (Index weight = 0, count = 0; weight < tile.weights; weight += count) {
      const Point tap = p_.window.taps.point((tile.first_weight + weight) / channels);
      const Index channel = (tile.first_weight + weight) % channels;
      count = lesser(channels - channel, tile.weights - weight);
      for (Index row = 0; row < tile.rows; ++row) {
        const Index in = p_.window.input_row(p_.window.output.point(tile.first_row + row), tap);
        if (in != Window::kOutside)
          visit(row * tile.weights + weight, in * p_.in_channels + tile.group * channels + channel, count);
      }
    }
  }

  Matrix gather(const Tile& tile, Numbers& patches) const {
    patches.assign(tile.rows * tile.weights, 0);
    each_run(tile, [&](Index to, Index from, Index count) { std::copy_n(&x_[from], count, &patches[to]); });
    return {patches.data(), tile.weights};
  }

  Index y_offset(const Tile& tile) const { return tile.first_row * p_.out_channels + tile.group * p_.group_out(); }

  // As the product of the filters and the transposed patches, so that the small side is what gets transposed.
  void find_output() {
    const Index size = p_.filter_size();
    parallel_for(divide_up(p_.out_rows(), kTile) * p_.groups, grain(kTile * size * p_.group_out()),
                 [&](Index begin, Index end) {
                   Numbers patches;
                   Numbers columns;
                   Numbers sums;
                   for (Index task = begin; task < end; ++task) {
                     const Index first = task / p_.groups * kTile;
                     const Tile tile{first, lesser(kTile, p_.out_rows() - first), task % p_.groups, 0, size};
                     gather(tile, patches);
                     columns.resize(patches.size());
                     for (Index k = 0; k < size; ++k) {
                       for (Index row = 0; row < tile.rows; ++row)
                         columns[k * tile.rows + row] = patches[row * size + k];
                     }
                     sums.assign(p_.group_out() * tile.rows, 0);
                     add_product(p_.group_out(), tile.rows, size, {&w_[tile.group * p_.group_out() * size], size},
                                 {columns.data(), tile.rows}, sums.data(), tile.rows);
                     for (Index row = 0; row < tile.rows; ++row) {
                       ComputeT* y = &result_[y_offset(tile) + row * p_.out_channels];
                       for (Index filter = 0, count = p_.group_out(); filter < count; ++filter)
                         y[filter] = sums[filter * tile.rows + row];
                     }
                   }
                 });
  }

  // Patches overlap within an item, so a thread takes whole items.
  void find_input() {
    const Index size = p_.filter_size();
    const Index positions = p_.window.output.positions;
    parallel_for(p_.items, greater(kTile / 2 / positions, grain(positions * size * p_.out_channels)),
                 [&](Index begin, Index end) {
                   Numbers patches;
                   for (Index first = begin * positions; first < end * positions; first += kTile) {
                     for (Index group = 0; group < p_.groups; ++group) {
                       const Tile tile{first, lesser(kTile, end * positions - first), group, 0, size};
                       patches.assign(tile.rows * size, 0);
                       add_product(tile.rows, size, p_.group_out(), {&y_[y_offset(tile)], p_.out_channels},
                                   {&w_[group * p_.group_out() * size], size}, patches.data(), size);
                       each_run(tile, [&](Index from, Index to, Index count) {
                         for (Index i = 0; i < count; ++i) result_[to + i] += patches[from + i];
                       });
                     }
                   }
                 });
  }

  // A thread takes some weights of every filter, so no two add to the same number.
  void find_filter() {
    const Index size = p_.filter_size();
    const Index width = size > 4 * kTile ? kTile : 2 * kLanes;
    const Index ranges = divide_up(size, width);
    parallel_for(ranges * p_.groups, grain(p_.out_rows() * width * p_.group_out()), [&](Index begin, Index end) {
      Numbers patches;
      for (Index task = begin; task < end; ++task) {
        const Index weight = task % ranges * width;
        for (Index first = 0; first < p_.out_rows(); first += kTile) {
          const Tile tile{first, lesser(kTile, p_.out_rows() - first), task / ranges, weight,
                          lesser(width, size - weight)};
          add_product(p_.group_out(), tile.weights, tile.rows, {&y_[y_offset(tile)], 1, p_.out_channels},
                      gather(tile, patches), &result_[tile.group * p_.group_out() * size + weight], size);
        }
      }
    });
  }

  const Problem& p_;
  const Operands& operands_;
  Numbers x_;
  Numbers w_;
  Numbers y_;
  Numbers result_;
};

}  // namespace marvin::cpu
