// The command line's console: results on standard output; notices, and a progress bar, on standard error.
#pragma once

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>

#include "../net/options.hpp"

namespace marvin::cli {

class Terminal : public Console {
 public:
  Terminal() = default;
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() override {
    erase_bar();
    std::fflush(stdout);
    for (const auto& [number, action] : replaced_) ::sigaction(number, &action, nullptr);
  }

  // From here on, Ctrl-C, SIGTERM, a closed terminal or a closed pipe asks the work to stop. Only a second Ctrl-C
  // kills it: `timeout` and job schedulers send theirs more than once.
  void catch_signals() {
    signalled_ = 0;
    struct sigaction action{};
    action.sa_handler = [](int number) { signalled_ = signalled_ == 0 ? number : signalled_.load(); };
    for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
      ::sigaction(number, nullptr, &replaced_[number]);
      if (number == SIGHUP && replaced_[number].sa_handler == SIG_IGN) continue;  // As nohup asks.
      action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
      ::sigaction(number, &action, nullptr);
    }
  }

  // For the ranks after the first, which would only repeat it.
  void mute() { muted_ = true, interactive_ = false; }

  int signal_number() const { return replaced_.empty() ? 0 : signalled_.load(); }
  bool stop_requested() override { return signal_number() != 0; }

  void result(const std::string& content) override { print(stdout, content); }
  void notice(const std::string& line) override { print(stderr, line + '\n'); }

  void progress(const std::string& task, Index done, Index total, const std::string& detail) override {
    const Clock::time_point now = Clock::now();
    if (task != task_ || done < done_at_start_) {
      if (!interactive_ && task.starts_with("Timing")) notice(task);
      task_ = task, started_ = now, done_at_start_ = done;
    }
    if (!interactive_ || (now - drawn_ < std::chrono::milliseconds(100) && !bar_.empty() && done < total)) return;
    drawn_ = now;
    constexpr Index kWidth = 20;
    const Index filled = kWidth * done / greater<Index>(total, 1);
    bar_ = text(task, " [", std::string(filled, '#'), std::string(kWidth - filled, '.'), "] ",
                100 * done / greater<Index>(total, 1), '%');
    if (done > done_at_start_) {
      const double speed =
          static_cast<double>(done - done_at_start_) / std::chrono::duration<double>(now - started_).count();
      bar_ += text("  ", fixed_text(speed, 0), " items/s  ", detail, detail.empty() ? "" : "  ",
                   clock_text(static_cast<double>(total - done) / speed), " left");
    }
    draw_bar();
    if (done == total) erase_bar(), bar_.clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static std::string clock_text(double seconds) {
    const auto whole = static_cast<Index>(seconds);
    const auto two_digits = [](Index n) { return text(n / 10, n % 10); };
    return text(whole / 3600, ':', two_digits(whole / 60 % 60), ':', two_digits(whole % 60));
  }

  void print(std::FILE* stream, const std::string& content) {
    if (muted_) return;
    erase_bar();
    std::fwrite(content.data(), 1, content.size(), stream);
    std::fflush(stream);
    mid_line_ = !content.ends_with('\n');
    draw_bar();
  }

  void draw_bar() const {
    winsize size{};
    const int columns = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 120;
    if (!bar_.empty() && !mid_line_) std::fprintf(stderr, "\r%.*s\x1b[K", columns - 1, bar_.c_str());
  }

  void erase_bar() const {
    if (!bar_.empty() && !mid_line_) std::fputs("\r\x1b[K", stderr);
  }

  static inline std::atomic<int> signalled_{0};
  std::map<int, struct sigaction> replaced_;
  bool interactive_ = ::isatty(STDERR_FILENO) != 0;
  bool muted_ = false;
  bool mid_line_ = false;
  std::string task_;
  std::string bar_;
  Index done_at_start_ = 0;
  Clock::time_point started_;
  Clock::time_point drawn_;
};

}  // namespace marvin::cli
