// Which earlier steps each step must wait for, judged by the bytes that they touch. All others may run beside it.
#pragma once

#include <bitset>
#include <map>
#include <set>

#include "../steps/steps.hpp"

namespace marvin {

class Hazards {
 public:
  // Steps are numbered from 0 in the order of these calls. The latest comes first in the answer.
  std::vector<int> add(const Accesses& step) {
    const auto self = static_cast<int>(awaited_.size());
    std::set<int> after;
    for (const Value* value : step.reads) {
      for (auto [range, end] = ranges_of(*value); range != end; ++range) {
        after.insert(range->second.writer);
        range->second.readers.push_back(self);
      }
    }
    for (const Value* value : step.writes) {
      const auto [first, end] = ranges_of(*value);
      for (auto range = first; range != end; ++range) {
        const Users& users = range->second;
        users.readers.empty() ? void(after.insert(users.writer))
                              : after.insert(users.readers.begin(), users.readers.end());
      }
      first->second = {self};
      ranges_.erase(std::next(first), end);
    }
    after.erase(kNobody);
    after.erase(self);
    return without_implied(after);
  }

 private:
  static constexpr int kNobody = -1;

  struct Users {
    int writer = kNobody;
    std::vector<int> readers{};  // Since that write.
  };

  // Each entry holds from its address up to the next entry's.
  using Ranges = std::map<std::uintptr_t, Users>;

  // Bit d stands for the step d places earlier. The driver runs a graph with fewer edges faster.
  using Recent = std::bitset<512>;

  std::vector<int> without_implied(const std::set<int>& after) {
    std::vector<int> direct;
    Recent awaited;
    for (auto earlier = after.rbegin(); earlier != after.rend(); ++earlier) {
      const std::size_t distance = awaited_.size() - *earlier;
      if (distance < awaited.size() && awaited[distance]) continue;
      direct.push_back(*earlier);
      awaited |= (awaited_[*earlier] | Recent(1)) << distance;
    }
    awaited_.push_back(awaited);
    return direct;
  }

  Ranges::iterator split_at(std::uintptr_t address) {
    return ranges_.try_emplace(address, std::prev(ranges_.upper_bound(address))->second).first;
  }

  std::pair<Ranges::iterator, Ranges::iterator> ranges_of(const Value& value) {
    const auto start = reinterpret_cast<std::uintptr_t>(value.address());
    return {split_at(start), split_at(start + value.bytes())};
  }

  Ranges ranges_{{0, {}}};
  std::vector<Recent> awaited_;  // By each step, directly or not.
};

}  // namespace marvin
