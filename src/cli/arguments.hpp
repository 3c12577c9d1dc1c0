// The operands and options of one command.
#pragma once

#include <array>

#include "../device/device.hpp"
#include "../io/json.hpp"
#include "terminal.hpp"

namespace marvin::cli {

struct UsageError : Error {
  using Error::Error;
};

inline Index whole_number(const std::string& digits, const std::string& what, Index largest = INT64_MAX) {
  Index number = -1;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size() || number < 0 || number > largest) {
    throw UsageError(text(what, " must be a whole number from 0, not ", quote(digits)));
  }
  return number;
}

struct Arguments {
  std::shared_ptr<Terminal> terminal = std::make_shared<Terminal>();
  Options options{.console = terminal};
  Names words{};  // All that follow the command.
  Names operands{};
  Names flags{};  // Those that were given.
  Phase phase = Training;

  bool has(const std::string& flag) const { return contains(flags, flag); }
  std::string operand(std::size_t i) const { return i < operands.size() ? operands[i] : ""; }
};

inline std::pair<std::string, std::string> assignment(const std::string& written, const char* form) {
  const std::size_t equals = written.find('=');
  if (equals == std::string::npos || equals == 0) throw UsageError(text("expected ", form, ", not ", quote(written)));
  return {written.substr(0, equals), written.substr(equals + 1)};
}

struct Flag {
  const char* name;
  const char* value;  // Null if it takes none.
  const char* help;
  void (*apply)(Arguments&, const std::string&) = nullptr;
};

inline const std::vector<Flag>& all_flags() {
  static const std::vector<Flag> flags{
      {"--device", "cpu|N[,N..]", "where to run, in place of the net file's \"GPU\"",
       [](Arguments& a, const std::string& value) {
         a.options.devices.assign(value == "cpu", Device::kCpu);
         if (value == "cpu") return;
         for (const std::string& id : split(value.empty() ? "," : value)) {
           a.options.devices.push_back(static_cast<int>(whole_number(id, "--device, unless cpu,", INT32_MAX)));
         }
       }},
      {"--set", "LAYER.KEY=VALUE", "override a key of a layer, or of train or test",
       [](Arguments& a, const std::string& value) {
         if (assignment(value, "--set LAYER.KEY=VALUE").first.find('.') == std::string::npos) {
           throw UsageError("expected --set LAYER.KEY=VALUE, not " + quote(value));
         }
         a.options.overrides.push_back(value);
       }},
      {"--input", "RESPONSE=FILE", "feed a data response from a .npy or .tensor file",
       [](Arguments& a, const std::string& value) {
         const auto [response, file] = assignment(value, "--input RESPONSE=FILE");
         a.options.inputs[response] = file;
       }},
      {"--shape", "RESPONSE=N,C,..", "feed a data response with random data of this shape",
       [](Arguments& a, const std::string& value) {
         const auto [response, sizes] = assignment(value, "--shape RESPONSE=N,C,H,W");
         Shape& shape = a.options.shapes[response] = {};
         for (const std::string& size : split(sizes)) shape.push_back(whole_number(size, "each size of --shape"));
         shape.check_limits();
         if (shape.empty() || shape.count() == 0) throw UsageError("--shape " + printable(value) + " is empty");
       }},
      {"--seed", "N", "fix every random draw",
       [](Arguments& a, const std::string& value) { a.options.seed = whole_number(value, "--seed"); }},
      {"--no-fuse", nullptr, "run each layer as written, with no rewrites",
       [](Arguments& a, const std::string&) { a.options.fuse = false; }},
      {"--deterministic", nullptr, "use only GPU plans that repeat bit for bit, chosen without timing",
       [](Arguments& a, const std::string&) { a.options.deterministic = true; }},
      {"--tf32", nullptr, "in a float build, let tensor cores round the inputs of products",
       [](Arguments& a, const std::string&) { a.options.tf32 = true; }},
      {"--phase", "train|test", "what to time (default: train)",
       [](Arguments& a, const std::string& value) {
         if (value != "train" && value != "test") throw UsageError("--phase is train or test, not " + quote(value));
         a.phase = value == "train" ? Training : Testing;
       }},
      {"--resume", nullptr, "go on from the newest whole snapshot of the last run"},
      {"--json", nullptr, "print JSON"},
  };
  return flags;
}

// `allowed` names the flags that this command takes.
inline void parse(const Names& words, const Names& allowed, Arguments& arguments) {
  arguments.words = words;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (!word->starts_with("--")) {
      arguments.operands.push_back(*word);
      continue;
    }
    const std::size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    if (!contains(allowed, name)) throw UsageError("unknown option " + quote(name) + nearest_hint(name, allowed));
    const Flag& flag =
        *std::find_if(all_flags().begin(), all_flags().end(), [&](const Flag& f) { return f.name == name; });
    if (!flag.value && equals != std::string::npos) throw UsageError(name + " takes no value");
    if (flag.value && equals == std::string::npos && word + 1 == words.end())
      throw UsageError(text(name, " needs ", flag.value));
    const std::string value = !flag.value ? "" : equals != std::string::npos ? word->substr(equals + 1) : *++word;
    if (flag.apply) flag.apply(arguments, value);
    arguments.flags.push_back(name);
  }
}

}  // namespace marvin::cli
