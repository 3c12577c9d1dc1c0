// The program of a Net, which may be a global, and may have others beside it on other threads.
#pragma once

#include "../run/program.hpp"

namespace marvin {

class NetProgram {
 public:
  NetProgram() = default;
  NetProgram(const NetProgram&) = delete;
  NetProgram& operator=(const NetProgram&) = delete;
  ~NetProgram() { reset(); }

  // Runs one batch, after planning for the goal if there is no program yet.
  void run(Model& model, const std::function<Goal()>& goal) {
    if (program_) return program_->run();
    const std::lock_guard lock(all().mutex);  // Nets that timed their plans at once would time each other.
    auto program = std::make_unique<Program>(model, goal());
    Program::load({program.get()});
    program->run();
    program_ = std::move(program);
    all().loaded.insert(this);
    // CUDA and cuDNN start after a global net does, and so end before it. Handlers run in reverse order, so this one
    // frees the plans and ends the data threads while all that loading has started is still there.
    std::atexit([] {
      const std::lock_guard last(all().mutex);
      while (!all().loaded.empty()) (*all().loaded.begin())->reset();
    });
  }

  void reset() {
    const std::lock_guard lock(all().mutex);
    all().loaded.erase(this);
    program_.reset();
  }

 private:
  struct All {
    std::recursive_mutex mutex;
    std::set<NetProgram*> loaded;
  };

  static All& all() {
    static auto* const programs = new All;  // Outlives global nets.
    return *programs;
  }

  std::unique_ptr<Program> program_;
};

}  // namespace marvin
