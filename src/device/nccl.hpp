// Ranks that add up through NCCL. They find each other by NCCL's own environment variables.
#pragma once

#include <atomic>

#include "ranks.hpp"

#ifdef MARVIN_NCCL
#include <nccl.h>

namespace marvin {

class NcclRanks : public Ranks {
 public:
  using Ranks::Ranks;

  // With NCCL_COMM_ID set, every rank gets the same id, and rank 0 listens at that address.
  void connect(const Device& device) override {
    if (!device.is_gpu()) fail("ranks train on GPUs, and this one has none. WORLD_SIZE=1 makes it train alone");
    ncclUniqueId id;
    ncclComm_t communicator = nullptr;
    require(ncclGetUniqueId(&id), "finding the other ranks");
    require(ncclCommInitRank(&communicator, static_cast<int>(count), id, static_cast<int>(rank)),
            "joining the other ranks");
    communicator_ = communicator;
  }

  void sum(const Queue& queue, void* numbers, Index length, Element element) override {
    const ncclDataType_t type = element == Element::Double  ? ncclDouble
                                : element == Element::Float ? ncclFloat
                                                            : ncclUint8;
    require(ncclAllReduce(numbers, numbers, length, type, ncclSum, communicator_,
                          queue.stream == cudaStreamLegacy ? nullptr : queue.stream),
            "adding up over the ranks");
    ++sums_;
  }

  // It waits for the other ranks, so it is no way out of an error. All graphs that hold a sum must be gone.
  void disconnect() override {
    if (communicator_) ncclCommDestroy(communicator_.exchange(nullptr));
  }

  Health health() const override {
    ncclResult_t state = ncclSuccess;
    if (communicator_) ncclCommGetAsyncError(communicator_, &state);
    return {sums_, state == ncclSuccess || state == ncclInProgress ? "" : ncclGetErrorString(state)};
  }

 private:
  static void require(ncclResult_t status, const char* doing) {
    if (status == ncclSuccess) return;
    fail("NCCL failed while ", doing, ": ", ncclGetErrorString(status), ". ", ncclGetLastError(nullptr));
  }

  std::atomic<ncclComm_t> communicator_{nullptr};
  std::atomic<Index> sums_{0};
};

}  // namespace marvin

#endif

namespace marvin {

inline std::shared_ptr<Ranks> nccl_ranks([[maybe_unused]] Index rank, Index count) {
#ifdef MARVIN_NCCL
  return std::make_shared<NcclRanks>(rank, count);
#else
  fail("training on ", count, " GPUs needs NCCL, and this build has none. Install it (pip install nvidia-nccl-cu",
       CUDART_VERSION / 1000, ") and compile again, or train on one GPU with --device N");
#endif
}

}  // namespace marvin
