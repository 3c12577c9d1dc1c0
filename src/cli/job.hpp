// Makes this process one rank of a training job, if a launcher or a list of GPUs asks for several.
#pragma once

#include "../device/nccl.hpp"
#include "../net/net_file.hpp"
#include "../net/settings.hpp"
#include "arguments.hpp"
#include "launchers.hpp"
#include "other_ranks.hpp"

namespace marvin::cli {

class Job {
 public:
  // Leaves the options with this rank's one GPU.
  explicit Job(Arguments& arguments) {
    Options& options = arguments.options;
    if (Seat::from_environment().count == 1) start_other_ranks(arguments);
    const Seat seat = Seat::from_environment();
    if (seat.count == 1) return;
    ranks_ = options.ranks = nccl_ranks(seat.rank, seat.count);
    set_environment(seat.nccl_variables(options.devices));
    options.devices.assign(1, seat.gpu(options.devices, gpu_count()));
    watchdog_.emplace(*ranks_, others_);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // After an error the connections stay open until it is printed: closing them would get this process killed first.
  ~Job() {
    watchdog_.reset();
    if (!ranks_ || std::uncaught_exceptions() > 0) return;
    ranks_->disconnect();
    others_.wait();
  }

 private:
  // A machine with one GPU or none trains any net file by itself, with the same summed batch.
  static std::vector<int> gpus_of_file(const Arguments& arguments) {
    Options quiet = arguments.options;
    quiet.console = std::make_shared<Console>();
    const std::vector<int> gpus = NetFile(arguments.operand(0), quiet).block<TrainSettings>("train").gpus;
    const bool alone = gpus.size() < 2 || (gpu_count() < 2 && std::ranges::max(gpus) >= gpu_count());
    return alone ? std::vector<int>() : gpus;
  }

  void start_other_ranks(Arguments& arguments) {
    std::vector<int>& gpus = arguments.options.devices;
    if (gpus.empty()) gpus = gpus_of_file(arguments);
    if (gpus.size() < 2) return;
    nccl_ranks(0, std::ssize(gpus));  // What would fail in every rank is said once.
    Device::require_gpu(std::ranges::max(gpus));
    Names ids;
    for (const int id : gpus) ids.push_back(text(id));
    Names command{std::filesystem::read_symlink("/proc/self/exe"), "train"};
    command.insert(command.end(), arguments.words.begin(), arguments.words.end());
    command.push_back("--device=" + join(ids, ","));
    others_.start(command, std::ssize(gpus));
  }

  std::shared_ptr<Ranks> ranks_;
  OtherRanks others_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace marvin::cli
