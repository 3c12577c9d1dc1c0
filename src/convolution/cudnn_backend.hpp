// A small owner for the descriptors of cuDNN's backend API, and a pool of handles.
#pragma once

#include <cudnn.h>

#include <array>
#include <map>
#include <mutex>
#include <vector>

#include "../device/device.hpp"

// CUDA 12.5 is not tested, but has every call that is used, so it is let through.
#if CUDART_VERSION < 12050 || CUDNN_MAJOR != 9 || CUDNN_MINOR < 8
#error "Marvin needs CUDA 12.6 or newer, and cuDNN 9.8 or a newer cuDNN 9: ./compile.sh --fetch-toolkit gets both."
#endif

namespace marvin::cudnn {

inline void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  fail("cuDNN failed: ", cudnnGetErrorString(status), ' ', detail.data());
}

// A handle serves one thread at a time. None is ever destroyed, because cuDNN may be
// unloaded before a global net's destructor runs.
class Handle {
 public:
  explicit Handle(const Device& device) : device_(device.id()) {
    device.select();
    if (const std::lock_guard lock(pool().mutex); !pool().idle[device_].empty()) {
      handle_ = pool().idle[device_].back();
      pool().idle[device_].pop_back();
      return;
    }
    check(cudnnCreate(&handle_));
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    const std::lock_guard lock(pool().mutex);
    pool().idle[device_].push_back(handle_);
  }

  cudnnHandle_t get() const { return handle_; }

 private:
  struct Pool {
    std::mutex mutex;
    std::map<int, std::vector<cudnnHandle_t>> idle;
  };

  static Pool& pool() {
    static auto* const handles = new Pool;
    return *handles;
  }

  int device_;
  cudnnHandle_t handle_ = nullptr;
};

// Setters chain, and a descriptor keeps alive those that it refers to.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
    cudnnBackendDescriptor_t raw = nullptr;
    check(cudnnBackendCreateDescriptor(type, &raw));
    state_->owned.reset(raw);
  }

  cudnnBackendDescriptor_t raw() const { return state_->owned.get(); }

  template <class T>
  Descriptor& set(Name name, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(raw(), name, type_of<T>(), std::ssize(values), values.data()));
    return *this;
  }

  Descriptor& set(Name name, const std::vector<Descriptor>& others) {
    const std::vector<void*> raws = raws_of(others);
    check(cudnnBackendSetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(raws),
                                   static_cast<const void*>(raws.data())));
    state_->referred.insert(state_->referred.end(), others.begin(), others.end());
    return *this;
  }

  Descriptor& set(Name name, const Descriptor& other) { return set(name, std::vector<Descriptor>(1, other)); }

  template <class T>
    requires std::is_scalar_v<T>
  Descriptor& set(Name name, T value) {
    check(cudnnBackendSetAttribute(raw(), name, type_of<T>(), 1, static_cast<const void*>(&value)));
    return *this;
  }

  Descriptor& finalize() {
    check(cudnnBackendFinalize(raw()));
    return *this;
  }

  template <class T>
  std::vector<T> get(Name name, Index at_most) const {
    std::vector<T> values(at_most);
    Index count = 0;
    check(cudnnBackendGetAttribute(raw(), name, type_of<T>(), at_most, &count, values.data()));
    return {values.begin(), values.begin() + std::clamp<Index>(count, 0, at_most)};
  }

  std::string get_text(Name name) const {
    Index length = 0;
    check(cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_CHAR, 0, &length, nullptr));
    const std::vector<char> letters = get<char>(name, length);
    return {letters.begin(), letters.end()};
  }

  std::vector<Descriptor> get_descriptors(Name name, cudnnBackendDescriptorType_t type, Index at_most) const {
    std::vector<Descriptor> found;
    while (std::ssize(found) < at_most) found.emplace_back(type).state_->referred.push_back(*this);
    std::vector<void*> raws = raws_of(found);
    Index count = 0;
    check(cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, at_most, &count,
                                   static_cast<void*>(raws.data())));
    found.erase(found.begin() + lesser(count, at_most), found.end());
    return found;
  }

 private:
  struct State {
    std::vector<Descriptor> referred;
    Owned<cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor> owned;
  };

  static std::vector<void*> raws_of(const std::vector<Descriptor>& descriptors) {
    std::vector<void*> raws(descriptors.size());
    std::transform(descriptors.begin(), descriptors.end(), raws.begin(), [](const Descriptor& d) { return d.raw(); });
    return raws;
  }

  static constexpr auto type_for(const bool*) { return CUDNN_TYPE_BOOLEAN; }
  static constexpr auto type_for(const char*) { return CUDNN_TYPE_CHAR; }
  static constexpr auto type_for(const int*) { return CUDNN_TYPE_INT32; }
  static constexpr auto type_for(const Index*) { return CUDNN_TYPE_INT64; }
  static constexpr auto type_for(const float*) { return CUDNN_TYPE_FLOAT; }
  static constexpr auto type_for(const double*) { return CUDNN_TYPE_DOUBLE; }
  static constexpr auto type_for(void* const*) { return CUDNN_TYPE_VOID_PTR; }
  static constexpr auto type_for(const cudnnDataType_t*) { return CUDNN_TYPE_DATA_TYPE; }
  static constexpr auto type_for(const cudnnConvolutionMode_t*) { return CUDNN_TYPE_CONVOLUTION_MODE; }
  static constexpr auto type_for(const cudnnPointwiseMode_t*) { return CUDNN_TYPE_POINTWISE_MODE; }
  static constexpr auto type_for(const cudnnGenStatsMode_t*) { return CUDNN_TYPE_GENSTATS_MODE; }
  static constexpr auto type_for(const cudnnBackendHeurMode_t*) { return CUDNN_TYPE_HEUR_MODE; }
  static constexpr auto type_for(const cudnnBackendNumericalNote_t*) { return CUDNN_TYPE_NUMERICAL_NOTE; }
  static constexpr auto type_for(const cudnnBackendBehaviorNote_t*) { return CUDNN_TYPE_BEHAVIOR_NOTE; }

  template <class T>
  static constexpr cudnnBackendAttributeType_t type_of() {
    return type_for(static_cast<const T*>(nullptr));
  }

  std::shared_ptr<State> state_;
};

}  // namespace marvin::cudnn
