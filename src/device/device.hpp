// The processor that a net runs on, and its memory.
#pragma once

#include <cuda_runtime.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>

#include "../base/error.hpp"

#if !defined(__CUDACC__) && !defined(MARVIN_CPU_ONLY)
#error "Compile marvin.hpp with nvcc, or define MARVIN_CPU_ONLY for a build that never uses a GPU."
#endif

// CUDA 13 gave the plain names to the calls that carry a graph edge's data.
#if CUDART_VERSION >= 13000
#define MARVIN_WITH_EDGES(function, version) function
#else
#define MARVIN_WITH_EDGES(function, version) function##_##version
#endif

namespace marvin {

inline void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that a program that catches the error can go on.
  fail("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

// Owns a handle of a C library. Errors in releasing it are dropped: at exit, CUDA may be gone already.
template <auto kRelease>
struct Releases {
  void operator()(auto* handle) const { kRelease(handle); }
};
template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releases<kRelease>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Memory = std::shared_ptr<char>;

// It neither waits for the default stream nor holds it up.
inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

// No driver and no card both count as none. Any other trouble is an error, never a quiet move to the CPU.
inline int gpu_count() {
#ifdef __CUDACC__
  int driver = 0;
  int count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return 0;
  check(status, "looking for GPUs (--device cpu runs without them)");
  return count;
#else
  return 0;
#endif
}

// What a process could take before the kernel kills it.
inline Index free_host_bytes() {
  std::ifstream figures("/proc/meminfo");
  Index bytes = 0;
  for (std::string name, rest; figures >> name && std::getline(figures, rest);) {
    if (name == "MemAvailable:" || name == "SwapFree:") bytes += std::stoll(rest) << 10;
  }
  return bytes > 0 ? bytes : INT64_MAX / 2;
}

// Work goes to the default stream, so it is in order with a host program's plain cudaMemcpy.
class Device {
 public:
  static constexpr int kCpu = -1;
  static constexpr Index kAlignment = 256;

  explicit Device(int id = kCpu) : id_(id) {
    if (!is_gpu()) return;
    require_gpu(id);
    at_place(text("GPU ", id, " cannot be used (choose another with --device)"), [&] {
      select();
      check(cudaGetDeviceProperties(&properties_, id), "reading its properties");
    });
  }

  static void require_gpu(int id) {
    if (const int count = gpu_count(); id >= count)
      fail("there is no GPU ", id, ": this machine has ", count, ". Choose with --device N or --device cpu");
  }

  int id() const { return id_; }
  bool is_gpu() const { return id_ != kCpu; }
  const cudaDeviceProp& properties() const { return properties_; }
  std::string name() const { return is_gpu() ? properties_.name : "CPU"; }

  // The nominal rates of a GPU.
  double kilohertz(cudaDeviceAttr clock = cudaDevAttrClockRate) const {
    int rate = 0;
    check(cudaDeviceGetAttribute(&rate, clock, id_), "reading the GPU's clocks");
    return rate;
  }
  double bytes_per_millisecond() const {
    return kilohertz(cudaDevAttrMemoryClockRate) * properties_.memoryBusWidth / 4;
  }

  // CUDA's current device belongs to the thread.
  void select() const {
    if (is_gpu()) check(cudaSetDevice(id_), "selecting the GPU");
  }

  Index free_bytes() const {
    if (!is_gpu()) return free_host_bytes();
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return static_cast<Index>(free);
  }

  // Zeroed, and rounded up so that a kernel may read a whole last pack.
  Memory allocate(Index bytes) const {
    bytes = round_up(greater<Index>(bytes, 1), kAlignment);
    void* start = nullptr;
    if (is_gpu() && cudaMalloc(&start, bytes) != cudaSuccess) {
      cudaGetLastError();
      fail("out of GPU memory: ", bytes_text(bytes), " more are needed, and ", bytes_text(free_bytes()), " are free");
    }
    if (!is_gpu()) start = std::aligned_alloc(kAlignment, bytes);
    if (!start) fail("out of memory: ", bytes_text(bytes), " more are needed");
    Memory memory(static_cast<char*>(start), is_gpu() ? +[](char* p) { cudaFree(p); } : +[](char* p) { std::free(p); });
    zero(start, bytes);
    return memory;
  }

  // Host memory that the GPU copies from and to without the host's help.
  Memory allocate_pinned(Index bytes) const {
    if (!is_gpu()) return allocate(bytes);
    void* start = nullptr;
    check(cudaMallocHost(&start, greater<Index>(bytes, 1)), "pinning " + bytes_text(bytes) + " of host memory");
    return {static_cast<char*>(start), [](char* p) { cudaFreeHost(p); }};
  }

  void zero(void* target, Index bytes, cudaStream_t stream = cudaStreamLegacy) const {
    if (is_gpu()) return check(cudaMemsetAsync(target, 0, bytes, stream), "clearing memory");
    std::memset(target, 0, bytes);
  }

  // In any direction. The host's side may be reused, or read, on return.
  void copy(void* target, const void* source, Index bytes) const {
    copy_later(target, source, bytes);
    wait();
  }

  void copy_later(void* target, const void* source, Index bytes, cudaStream_t stream = cudaStreamLegacy) const {
    if (is_gpu()) return check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying memory");
    if (bytes > 0) std::memcpy(target, source, bytes);
  }

  void wait(cudaStream_t stream = cudaStreamLegacy) const {
    if (is_gpu()) check(cudaStreamSynchronize(stream), "running the net");
  }

 private:
  int id_;
  cudaDeviceProp properties_{};
};

// Where a step is sent.
struct Queue {
  const Device* device;
  cudaStream_t stream = cudaStreamLegacy;
  bool weights_are_settled = false;  // A kernel that starts early may read them before await_inputs().
};

// A point in a stream that the host can wait for. On the CPU, work is done by the time that it is marked.
class Marker {
 public:
  void set(const Queue& queue) {
    if (!queue.device->is_gpu()) return;
    if (!event_) event_ = make_event();
    check(cudaEventRecord(event_.get(), queue.stream), "marking a stream");
  }

  void wait() const {
    if (event_) check(cudaEventSynchronize(event_.get()), "running the net");
  }

  void hold_up(cudaStream_t stream) const {
    if (event_) check(cudaStreamWaitEvent(stream, event_.get()), "ordering two streams");
  }

 private:
  Event event_;
};

// Times work that is sent to the default stream, by the clock of the processor that does it.
class Stopwatch {
 public:
  explicit Stopwatch(const Device& device) {
    if (device.is_gpu()) start_ = make_event(cudaEventDefault), stop_ = make_event(cudaEventDefault);
  }

  template <class Work>
  double milliseconds(const Work& work) const {
    const auto began = std::chrono::steady_clock::now();
    if (start_) check(cudaEventRecord(start_.get(), cudaStreamLegacy), "timing");
    work();
    if (!start_) return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began).count();
    float elapsed = 0;
    check(cudaEventRecord(stop_.get(), cudaStreamLegacy), "timing");
    check(cudaEventSynchronize(stop_.get()), "timing");
    check(cudaEventElapsedTime(&elapsed, start_.get(), stop_.get()), "timing");
    return elapsed;
  }

 private:
  Event start_;
  Event stop_;
};

}  // namespace marvin
