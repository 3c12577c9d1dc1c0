// The processes that rank 0 starts for a list of GPUs, and a thread that ends a rank when the others are lost.
#pragma once

#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <csignal>
#include <map>
#include <thread>

#include "../base/environment.hpp"
#include "../device/ranks.hpp"
#include "../io/file.hpp"

namespace marvin::cli {

inline void set_environment(const std::map<std::string, std::string>& variables) {
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
}

class OtherRanks {
 public:
  // Sets the variables that torchrun would, for them and for this process as rank 0. They die with it.
  void start(Names command, Index count) {
    std::vector<char*> words(command.size() + 1);
    for (std::size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
    set_environment(
        {{"WORLD_SIZE", text(count)}, {"LOCAL_WORLD_SIZE", text(count)}, {"MASTER_PORT", text(free_port() - 1)}});
    for (Index rank = count - 1; rank >= 0; --rank) {
      set_environment({{"RANK", text(rank)}, {"LOCAL_RANK", text(rank)}});
      if (rank > 0) ranks_[spawn(words)] = rank;
    }
  }

  // Empty unless one has failed since the last call.
  std::string failure() const {
    for (const auto& [process, rank] : ranks_) {
      int status = 0;
      if (::waitpid(process, &status, WNOHANG) != process) continue;
      if (WIFSIGNALED(status)) return text("rank ", rank, " was killed by signal ", WTERMSIG(status));
      if (WEXITSTATUS(status) != 0) return text("rank ", rank, " ended with status ", WEXITSTATUS(status));
    }
    return "";
  }

  void wait() const {
    for (const auto& [process, rank] : ranks_) ::waitpid(process, nullptr, 0);
  }

 private:
  static int free_port() {
    const FileDescriptor probe(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    if (probe.number() < 0 || ::bind(probe.number(), generic, size) != 0 ||
        ::getsockname(probe.number(), generic, &size) != 0)
      fail("cannot find a port for the ranks to meet at: ", system_message());
    return ntohs(address.sin_port);
  }

  static pid_t spawn(const std::vector<char*>& words) {
    constexpr int kCannotRun = 127;
    const pid_t parent = ::getpid();
    const pid_t process = ::fork();
    if (process < 0) fail("cannot start another rank: ", system_message());
    if (process > 0) return process;
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent) ::execv(words[0], words.data());
    ::_exit(kCannotRun);
  }

  std::map<pid_t, Index> ranks_;
};

// A rank whose peer is gone waits on the GPU for ever, where no exception can reach it. So this ends the process.
class Watchdog {
 public:
  Watchdog(const Ranks& ranks, const OtherRanks& others)
      : ranks_(ranks), others_(others), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

 private:
  static constexpr Index kLooksPerSecond = 20;

  void watch(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (const std::string cause = trouble(); !cause.empty()) {
        std::fputs(
            text("error: rank ", ranks_.rank, " stops, as ", cause, ". --resume goes on from the last snapshot\n")
                .c_str(),
            stderr);
        ::_exit(1);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kLooksPerSecond));
    }
  }

  // Looks are counted, not time, so a job may be suspended.
  std::string trouble() {
    if (std::string failure = others_.failure(); !failure.empty()) return failure;
    const Ranks::Health health = ranks_.health();
    if (!health.error.empty()) return text("it has lost another rank (", health.error, ')');
    idle_looks_ = std::exchange(sums_, health.sums) == health.sums ? idle_looks_ + 1 : 0;
    if (idle_looks_ <= patience_ * kLooksPerSecond) return "";
    return text("the ranks have not all answered for ", patience_, " seconds (MARVIN_TIMEOUT)");
  }

  const Ranks& ranks_;
  const OtherRanks& others_;
  Index patience_ = environment_number("MARVIN_TIMEOUT").value_or(1800);
  Index sums_ = 0;
  Index idle_looks_ = 0;
  std::jthread thread_;  // Last, so that it starts after the others and ends before them.
};

}  // namespace marvin::cli
