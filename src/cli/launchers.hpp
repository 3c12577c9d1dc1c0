// What torchrun, mpirun and srun tell a process about its place in a job, and what NCCL must be told in turn.
#pragma once

#include <array>
#include <map>
#include <set>

#include "../base/environment.hpp"

namespace marvin::cli {

struct Seat {
  Index rank = 0;
  Index count = 1;
  Index local_rank = 0;  // Among those on this machine.
  bool one_machine = true;
  std::string job{};  // Tells it from other jobs, if the launcher can.

  // Launchers start each other, so the innermost comes first.
  static Seat from_environment() {
    struct Launcher {
      const char *sign, *rank, *count, *local_rank, *local_count, *job;
    };
    // A batch script has Slurm's other variables too, but only srun gives it a step's.
    constexpr std::array<Launcher, 4> kLaunchers{{
        {"WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
        {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
         "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
        {"MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "SLURM_JOB_ID"},
        {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
         "SLURM_JOB_ID"},
    }};
    for (const Launcher& names : kLaunchers) {
      if (environment(names.sign).empty()) continue;
      const Index count = environment_number(names.count).value_or(1);
      if (count <= 1) break;
      const Index rank = environment_number(names.rank).value_or(count);
      if (rank >= count) fail(names.count, " is ", count, ", so ", names.rank, " must be set, from 0 to ", count - 1);
      return {rank, count, environment_number(names.local_rank).value_or(0),
              environment(names.local_count) == environment(names.count), environment(names.job)};
    }
    return {};
  }

  // `named` are those of --device. A scheduler may show each rank only its own GPU.
  int gpu(const std::vector<int>& named, int visible) const {
    if (named.empty()) return visible == 1 ? 0 : static_cast<int>(local_rank);
    if (local_rank >= std::ssize(named))
      fail("--device needs an entry for each rank on a machine, and has none for local rank ", local_rank);
    return named[local_rank];
  }

  // torchrun itself may hold MASTER_PORT.
  Index port() const {
    constexpr Index kFirstPort = 20000;
    constexpr std::size_t kPorts = 10000;
    const auto of_job = kFirstPort + static_cast<Index>(std::hash<std::string>()(job) % kPorts);
    const Index master = environment_number("MASTER_PORT").value_or(of_job);
    if (master >= UINT16_MAX) fail("MASTER_PORT must be below ", UINT16_MAX, ", as the next port is the one used");
    return master + 1;
  }

  std::map<std::string, std::string> nccl_variables(const std::vector<int>& named_gpus) const {
    std::string host = one_machine ? "localhost" : environment("MASTER_ADDR");
    if (host.empty()) fail("the ranks may be on several machines: set MASTER_ADDR to the address of rank 0's");
    std::map<std::string, std::string> variables;
    if (host == "localhost" || host == "::1" || host.starts_with("127.")) {
      host = "127.0.0.1";
      variables["NCCL_SOCKET_IFNAME"] = "lo";
    }
    const bool is_ipv6 = host.find(':') != std::string::npos;
    variables["NCCL_COMM_ID"] = text(is_ipv6 ? '[' + host + ']' : host, ':', port());
    // NCCL lets ranks share a card only if it takes them for different machines. That is for tests: it is slow.
    if (std::set(named_gpus.begin(), named_gpus.end()).size() < named_gpus.size()) {
      variables.insert({{"NCCL_HOSTID", text("marvin-rank-", rank)},
                        {"NCCL_NET", "Socket"},
                        {"NCCL_P2P_DISABLE", "1"},
                        {"NCCL_SHM_DISABLE", "1"},
                        {"NCCL_IB_DISABLE", "1"}});
    }
    return variables;
  }
};

}  // namespace marvin::cli
