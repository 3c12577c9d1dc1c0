// Tensor shapes: items, channels, then any spatial axes.
#pragma once

#include <ostream>
#include <vector>

#include "error.hpp"

namespace marvin {

inline constexpr int kMaxRank = 8;
inline constexpr Index kMaxAxis = INT32_MAX;  // Files hold each axis in 32 bits.
inline constexpr Index kMaxElements = Index{1} << 48;

struct Shape : std::vector<Index> {
  using std::vector<Index>::vector;

  Shape(Index items, Index channels, const std::vector<Index>& spatial) : std::vector<Index>{items, channels} {
    insert(end(), spatial.begin(), spatial.end());
  }

  int rank() const { return static_cast<int>(size()); }
  Index items() const { return empty() ? 1 : front(); }
  Index channels() const { return rank() < 2 ? 1 : (*this)[1]; }
  Shape spatial() const { return from(2); }
  Index count() const { return product_from(0); }
  Index item_size() const { return product_from(1); }
  Index positions() const { return product_from(2); }

  Shape from(int axis) const { return Shape(begin() + lesser(axis, rank()), end()); }

  Shape with(int axis, Index size) const {
    Shape changed = *this;
    changed.at(axis) = size;
    return changed;
  }

  // Adds axes of size 1 at the end.
  Shape extended_to(int new_rank) const {
    Shape extended = *this;
    extended.resize(greater(rank(), new_rank), 1);
    return extended;
  }

  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    stream << '[';
    for (int axis = 0; axis < shape.rank(); ++axis) stream << (axis > 0 ? "," : "") << shape[axis];
    return stream << ']';
  }

  // After this, no product of the axes overflows.
  void check_limits() const {
    if (rank() > kMaxRank) fail("a tensor has ", rank(), " axes; the limit is ", kMaxRank);
    double elements = 1;
    for (const Index size : *this) {
      if (size < 0 || size > kMaxAxis) fail("shape ", *this, " has an axis outside 0..", kMaxAxis);
      elements *= static_cast<double>(greater<Index>(size, 1));
    }
    if (elements > kMaxElements) fail("shape ", *this, " has more than the limit of 2^48 elements");
  }

 private:
  Index product_from(int first) const {
    Index product = 1;
    for (int axis = first; axis < rank(); ++axis) product *= (*this)[axis];
    return product;
  }
};

}  // namespace marvin
