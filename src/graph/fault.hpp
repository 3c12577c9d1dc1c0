// How a kernel reports bad data, such as a label out of range, without the host waiting for it.
#pragma once

#include "../base/config.hpp"

namespace marvin {

// The first fault since the host last looked.
struct FaultRecord {
  int id;  // 0 for none.
  double value;
};

// As a kernel's parameter, this is given as a message, in which {} stands for the value reported.
struct Fault {
  FaultRecord* data = nullptr;
  int id = 0;

  MARVIN_HOST_DEVICE void report(double value) const {
#ifdef __CUDA_ARCH__
    if (atomicCAS(&data->id, 0, id) == 0) data->value = value;
#else
    if (__sync_bool_compare_and_swap(&data->id, 0, id)) data->value = value;
#endif
  }
};

}  // namespace marvin
