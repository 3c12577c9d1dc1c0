// Reading environment variables.
#pragma once

#include <charconv>
#include <cstdlib>
#include <optional>

#include "error.hpp"

namespace marvin {

inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Nothing if it is unset or empty.
inline std::optional<Index> environment_number(const char* name) {
  const std::string digits = environment(name);
  if (digits.empty()) return std::nullopt;
  int number = -1;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size() || number < 0)
    fail("the environment variable ", name, " must be a whole number from 0, not ", quote(digits));
  return number;
}

}  // namespace marvin
