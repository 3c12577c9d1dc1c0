// Places every short-lived value in one block of memory, reusing the space of those that are dead.
#pragma once

#include <map>
#include <numeric>
#include <set>
#include <unordered_map>

#include "../steps/steps.hpp"

namespace marvin {

// Where values go when they come and leave in one order.
class Placement {
 public:
  struct Life {
    Value* value;
    std::size_t first;  // Steps.
    std::size_t last;
  };

  Placement(const std::vector<Life>& lives, std::size_t steps) {
    std::vector<std::vector<const Life*>> born(steps);
    std::vector<std::vector<Value*>> dead(steps);
    for (const Life& life : lives) born[life.first].push_back(&life);
    for (std::size_t i = 0; i < steps; ++i) {
      for (const Life* life : born[i]) {
        offsets_[life->value] = take(size_of(life->value));
        dead[life->last].push_back(life->value);
      }
      for (Value* value : dead[i]) give_back(offsets_[value], size_of(value));
    }
  }

  Index bytes() const { return bytes_; }

  void place(char* arena) const {
    for (const auto& [value, offset] : offsets_) value->start = arena + offset;
  }

 private:
  static Index size_of(const Value* value) { return round_up(value->bytes(), Device::kAlignment); }

  // The smallest gap that is large enough, or else the end.
  Index take(Index size) {
    const auto gap = by_size_.lower_bound({size, 0});
    if (gap != by_size_.end()) {
      const auto [length, offset] = *gap;
      remove_gap(offset);
      if (length > size) add_gap(offset + size, length - size);
      return offset;
    }
    Index offset = bytes_;
    if (!by_offset_.empty() && by_offset_.rbegin()->first + by_offset_.rbegin()->second == bytes_) {
      remove_gap(offset = by_offset_.rbegin()->first);
    }
    bytes_ = offset + size;
    return offset;
  }

  void give_back(Index offset, Index size) {
    if (by_offset_.contains(offset + size)) size += remove_gap(offset + size);
    if (const auto next = by_offset_.lower_bound(offset); next != by_offset_.begin()) {
      const auto [before, length] = *std::prev(next);
      if (before + length == offset) size += remove_gap(offset = before);
    }
    add_gap(offset, size);
  }

  void add_gap(Index offset, Index size) {
    by_offset_[offset] = size;
    by_size_.emplace(size, offset);
  }

  Index remove_gap(Index offset) {
    const Index size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  std::unordered_map<Value*, Index> offsets_;
  std::map<Index, Index> by_offset_;
  std::set<std::pair<Index, Index>> by_size_;
  Index bytes_ = 0;
};

// Reusing memory makes a step wait for its earlier users, which may be on a branch that could run beside it.
// So what is cheap to keep is kept for some more steps, unless that raises the peak of a large net.
inline void let_linger(std::vector<Placement::Life>& lives, std::size_t steps) {
  constexpr Index kSmallNet = 64 << 20;
  constexpr Index kLargeNet = Index{2} << 30;
  Index total = 0;
  std::vector<Index> alive(steps + 1);
  for (const auto& [value, first, last] : lives)
    alive[first] += value->bytes(), alive[last + 1] -= value->bytes(), total += value->bytes();
  std::partial_sum(alive.begin(), alive.end(), alive.begin());
  const Index ceiling = greater(kLargeNet, *std::max_element(alive.begin(), alive.end()));
  for (auto& [value, first, last] : lives) {
    const Index size = value->bytes();
    if (total <= kSmallNet || size <= 1 << 16) last = steps - 1;
    const std::size_t end = lesser(steps - 1, last + (size <= 32 << 20 ? 12 : size <= 128 << 20 ? 3 : 0));
    while (last < end && alive[last + 1] + size <= ceiling) alive[++last] += size;
  }
}

inline Placement plan_arena(const std::vector<Step>& steps) {
  std::vector<Placement::Life> lives;
  std::unordered_map<Value*, std::size_t> life_of;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    for (const auto* touched : {&steps[i].reads, &steps[i].writes}) {
      for (Value* value : *touched) {
        Value* root = &value->root();
        if (root->lasting) continue;
        const auto [known, is_new] = life_of.try_emplace(root, lives.size());
        if (is_new) lives.push_back({root, i, i});
        lives[known->second].last = i;
      }
    }
  }
  let_linger(lives, steps.size());

  // Gaps are fewest when the large values come first. In training, those are the gradients at the end.
  Placement onward(lives, steps.size());
  const std::size_t end = steps.size() - 1;
  for (auto& life : lives) life = {life.value, end - life.last, end - life.first};
  Placement backward(lives, steps.size());
  return backward.bytes() < onward.bytes() ? std::move(backward) : std::move(onward);
}

}  // namespace marvin
