// The one exception type.
#pragma once

#include <stdexcept>

#include "text.hpp"

namespace marvin {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

// Runs `work`, and puts `place` in front of any error that it throws.
template <class Work>
auto at_place(const std::string& place, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(place + ": " + error.what());
  }
}

}  // namespace marvin
