// marvin doctor: what this build has and finds, whether it computes correctly, and what to fix.
#pragma once

#include <dlfcn.h>

#include <iomanip>

#include "../convolution/cpu.hpp"
#include "../convolution/tuner.hpp"
#include "arguments.hpp"

#ifdef MARVIN_NCCL
#include <nccl.h>
#endif

namespace marvin::cli {

inline std::string cuda_version_text(int number) { return text(number / 1000, '.', number % 1000 / 10); }

inline std::string version() {
  return text("marvin ", kVersion, " (StorageT=", about(kStorage).name, " ComputeT=", about(kCompute).name, ", CUDA ",
              cuda_version_text(CUDART_VERSION), ", cuDNN ", cudnnGetVersion(), ")\n");
}

// The first plan that builds. If none does, the last one's error says why.
inline Plan first_plan(const Engine& engine, const Device& device, const Problem& problem) {
  std::string reason = "it offers no plan";
  for (const Engine::Draft& draft : engine.propose(device, problem, {})) {
    try {
      return draft();
    } catch (const Error& error) {
      reason = error.what();
    }
  }
  fail(reason);
}

// On -1, 0 and 1, whose sums are exact in every precision.
inline void compare_with_cpu(const Engine& engine, const Device& device, Index window) {
  const Problem problem{
      {2, 16, 16, 1, WindowSettings{.size = {window}}.over({8, 8, 8}, WindowSettings::Sizing::RoundDown)}};
  const Index inputs = problem.in_rows() * problem.in_channels;
  const Index given = inputs + problem.out_channels * problem.filter_size();
  const Index count = given + problem.result_count();
  const Index bytes = count * Index{sizeof(StorageT)};
  const auto operands = [&](const Memory& memory) {
    auto* numbers = reinterpret_cast<StorageT*>(memory.get());
    return Operands{.x = numbers, .w = numbers + inputs, .y = numbers + given};
  };
  const Memory expected = Device().allocate(bytes);
  const Memory found = Device().allocate(bytes);
  const Memory there = device.allocate(bytes);
  for (Index i = 0; i < given; ++i) operands(expected).x[i] = narrow(static_cast<ComputeT>(Random{}.below(3, i) - 1));
  device.copy(there.get(), expected.get(), bytes);
  const Plan plan = first_plan(engine, device, problem);
  const Memory workspace = device.allocate(plan.workspace);
  plan.run({&device}, operands(there), workspace.get());
  device.copy(found.get(), there.get(), bytes);

  const Operands on_host = operands(expected);
  cpu::Convolver(problem, on_host).run();
  const auto agree = [](StorageT a, StorageT b) { return std::abs(widen(a) - widen(b)) < 0.01; };
  if (!std::equal(on_host.y, on_host.y + problem.result_count(), operands(found).y, agree))
    fail("its result differs from the CPU's");
}

class Doctor {
 public:
  explicit Doctor(Console& console) : console_(console) {}

  int run() {
    console_.result(version() + '\n');
    list_libraries();
    examine(cudnn::check_library);
    examine([&] { check_driver(); });
    try_engine(reference::kEngine, Device(), 3, "The compiler is at fault: build with another");
    int count = 0;
    examine([&] { count = gpu_count(); });
    for (int id = 0; id < count; ++id) examine([&] { try_card(Device(id)); });
    if (count == 0) line("GPU", "none, so commands run on the CPU. " + why_no_gpu());
    console_.result(faults_.empty() ? "\nNothing to fix.\n" : "\nTo fix:\n- " + join(faults_, "\n- ") + '\n');
    return faults_.empty() ? 0 : 1;
  }

 private:
  static int driver_version() {
    int version = 0;
    check(cudaDriverGetVersion(&version), "asking for the driver's version");
    return version;
  }

  static std::string why_no_gpu() {
#ifdef __CUDACC__
    return driver_version() == 0 ? "To use a card, install NVIDIA's driver; in Docker, pass --gpus all."
                                 : "If there is a card, see that nvidia-smi and CUDA_VISIBLE_DEVICES show it.";
#else
    return "To use a card, build without --cpu-only.";
#endif
  }

  void line(const std::string& subject, const std::string& finding) {
    console_.result(text(std::left, std::setw(10), subject, finding, '\n'));
  }

  void library(const char* name, Index built, Index loaded, const char* function) {
    Dl_info found{};
    ::dladdr(::dlsym(RTLD_DEFAULT, function), &found);
    line(name, text("built with ", cudnn::version_text(built), ", loaded ", cudnn::version_text(loaded),
                    found.dli_fname ? " from " + printable(found.dli_fname) : ""));
  }

  void list_libraries() {
    line("CUDA", "built with " + cuda_version_text(CUDART_VERSION));
    library("cuBLASLt", CUBLAS_VERSION, static_cast<Index>(cublasLtGetVersion()), "cublasLtGetVersion");
    library("cuDNN", CUDNN_VERSION, cudnn::loaded_version(), "cudnnGetVersion");
#ifdef MARVIN_NCCL
    int nccl = 0;
    ncclGetVersion(&nccl);
    library("NCCL", NCCL_VERSION_CODE, nccl, "ncclGetVersion");
#else
    line("NCCL", "not built in, so training takes one GPU");
#endif
  }

  void check_driver() {
    const int driver = driver_version();
    line("Driver", driver == 0 ? "none" : "for CUDA " + cuda_version_text(driver));
    if (driver > 0 && driver / 1000 < CUDART_VERSION / 1000) {
      fail("the driver is for CUDA ", cuda_version_text(driver), ", but this was built with CUDA ",
           cuda_version_text(CUDART_VERSION),
           ": update the driver, or point CUDA_HOME at an older toolkit and build again");
    }
  }

  void try_card(const Device& device) {
    const cudaDeviceProp& card = device.properties();
    const std::string architecture = text(card.major, card.minor);
    line(text("GPU ", device.id()), text(card.name, ", sm_", architecture, ", ", bytes_text(device.free_bytes()),
                                         " of ", bytes_text(static_cast<Index>(card.totalGlobalMem)), " free"));
    try_engine(reference::kEngine, device, 3, "Build for this card: ./compile.sh --arch " + architecture);
    const std::string fix = "Build with libraries that belong together: ./compile.sh --fetch-toolkit";
    try_engine(cudnn::kEngine, device, 3, fix);
    try_engine(cublas::kEngine, device, 1, fix);
  }

  void try_engine(const Engine& engine, const Device& device, Index window, const std::string& fix) {
    const std::string what = text("a convolution by the ", engine.name, " engine on the ", device.name());
    try {
      compare_with_cpu(engine, device, window);
      line("Checked", what);
    } catch (const Error& error) {
      faults_.push_back(text(what, " failed: ", error.what(), ". ", fix));
    }
  }

  void examine(const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      faults_.emplace_back(error.what());
    }
  }

  Console& console_;
  Names faults_;
};

inline int doctor(Arguments& arguments) { return Doctor(*arguments.terminal).run(); }

}  // namespace marvin::cli
