// Reading a mapped file past its end raises SIGBUS, which would end the program without a word.
#pragma once

#include <array>
#include <atomic>
#include <csignal>

#include "../io/file.hpp"

namespace marvin::cli {

class CutFileGuard {
 public:
  CutFileGuard() {
    struct sigaction action{};
    action.sa_sigaction = report;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGBUS, &action, &replaced_);
  }
  CutFileGuard(const CutFileGuard&) = delete;
  CutFileGuard& operator=(const CutFileGuard&) = delete;
  ~CutFileGuard() { ::sigaction(SIGBUS, &replaced_, nullptr); }

 private:
  static void report(int number, siginfo_t* info, void* /*context*/) {
    const std::string_view name = MappedFile::name_at(info->si_addr);
    if (name.empty()) return void((std::signal(number, SIG_DFL), std::raise(number)));
    static std::atomic_flag reported;
    while (reported.test_and_set()) ::pause();  // Several threads may have been reading it.
    const std::array<std::string_view, 3> parts{"error: ", name, " was cut short or became unreadable while in use\n"};
    for (const std::string_view part : parts) {
      if (::write(STDERR_FILENO, part.data(), part.size()) < 0) break;
    }
    ::_exit(1);
  }

  struct sigaction replaced_{};
};

}  // namespace marvin::cli
