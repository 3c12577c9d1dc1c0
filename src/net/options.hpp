// What a caller may choose beyond the net file, and where a run's messages go.
#pragma once

#include <map>
#include <memory>
#include <optional>

#include "../base/shape.hpp"

namespace marvin {

enum Phase : std::uint8_t { Training, Testing, TrainingTesting };

// The library prints nothing by itself. The command line passes a console that does.
struct Console {
  virtual ~Console() = default;
  virtual void result(const std::string& /*text*/) {}  // For scripts to read. It brings its own line ends.
  virtual void notice(const std::string& /*line*/) {}
  virtual void progress(const std::string& /*task*/, Index /*done*/, Index /*total*/, const std::string& /*detail*/) {}
  virtual bool stop_requested() { return false; }
};

class Ranks;

struct Options {
  std::vector<int> devices{};  // GPU numbers, or Device::kCpu. Empty: as the net file says.
  std::optional<std::uint64_t> seed{};
  bool fuse = true;
  bool deterministic = false;
  bool tf32 = false;                            // Lets float convolutions round their inputs, for tensor cores.
  Names overrides{};                            // Such as "train.max_iter=500".
  std::map<std::string, std::string> inputs{};  // Data responses, and the files that feed them.
  std::map<std::string, Shape> shapes{};        // Data responses, and the shapes of random data that feeds them.
  Names labels{};                               // Those of them that get zeros instead.
  std::shared_ptr<Console> console = std::make_shared<Console>();
  std::shared_ptr<Ranks> ranks{};  // The processes that train together. Null: this one alone.
};

}  // namespace marvin
