// The whole command line, as a function, so that a program with layers of its own has it too.
#pragma once

#include <iomanip>

#include "activate_command.hpp"
#include "cut_files.hpp"
#include "doctor_command.hpp"
#include "info_command.hpp"
#include "layers_command.hpp"
#include "run_commands.hpp"
#include "time_command.hpp"

namespace marvin::cli {

struct Command {
  const char* name;
  const char* operands;
  std::size_t fewest;
  std::size_t most;
  const char* summary;
  const char* details;
  std::string flags;
  int (*run)(Arguments&);
};

inline std::vector<Command> commands() {
  const std::string running = "--device,--set,--input,--seed,--no-fuse,--deterministic,--tf32,";
  return {
      {"train", "NET [WEIGHTS[,..] [ITERATION]]", 1, 3, "train a net",
       "Weight files are loaded in order over the fillers. ITERATION is where the schedule starts.\n"
       "Writes PATH.marvin, PATH_snapshot_N.marvin and PATH_log.csv, where PATH is the train block's \"path\".\n"
       "The .state file beside each weight file lets --resume, or WEIGHTS with their ITERATION, go on exactly.",
       running + "--resume", train},
      {"test", "NET [WEIGHTS[,..] [RESPONSES FILES [SAVE_EVERY]]]", 1, 5, "score a net on its test data",
       "Without WEIGHTS, it uses those that train wrote. RESPONSES and FILES are as for extract.\n"
       "With SAVE_EVERY, each response goes to FILE_0.tensor, FILE_1.tensor, ... of that many batches each.",
       running, test},
      {"extract", "NET WEIGHTS[,..] RESPONSES FILES", 4, 4, "write responses to files",
       "RESPONSES and FILES are lists with commas. A file gets every item once, in order; one named *.npy is a NumPy "
       "array.\n"
       "Layers and data files that the responses do not need are skipped.",
       running, extract},
      {"activate", "NET WEIGHTS[,..] DATA RESPONSES CHANNELS PREFIX TOP_K MAX_ITERATIONS", 8, 8,
       "find the patches that excite channels most",
       "CHANNELS is a list per response, such as [0,1],[5]. The training data, or else the test data, is scanned "
       "once,\n"
       "or for MAX_ITERATIONS batches. PREFIX<response>_<channel>.tensor gets the TOP_K best patches of the response\n"
       "DATA, best first. A / in a response's name becomes _.",
       running, activate},
      {"info", "NET|FILE", 1, 1, "list a net's shapes, parameters, FLOPs and memory, or a file's tensors",
       "It needs no GPU, and with --shape for each data response no data files. A label's shape may be left out.\n"
       "FLOPs are the multiplications and additions of products, for one batch.",
       "--set,--shape,--no-fuse,--json", info},
      {"time", "NET", 1, 1, "time an iteration, and each step of it",
       "The weights come from the fillers. Inference runs up to the net's last response.",
       running + "--shape,--phase,--json", time},
      {"layers", "", 0, 0, "print the reference of all layers and settings",
       "This is docs/layers.md, with any layers that this program adds.", "--json", layers},
      {"doctor", "", 0, 0, "check the driver, the cards and the libraries, and say what to fix",
       "It runs a small convolution on each card against the CPU. The exit status is 1 if there is something to fix.",
       "", doctor},
  };
}

inline std::string overview() {
  std::string help = "Marvin trains and runs N-dimensional convolutional nets.\n\nUsage: marvin COMMAND ...\n\n";
  for (const Command& command : commands())
    help += text("  ", std::left, std::setw(10), command.name, command.summary, '\n');
  return help + "\nmarvin COMMAND --help says more; marvin --version names this build.\n";
}

inline std::string usage(const Command& command) {
  return text("Usage: marvin ", command.name, ' ', command.operands, " [options]");
}

inline std::string help(const Command& command) {
  std::string page = text(usage(command), "\n\nTo ", command.summary, ".\n", command.details, "\n\n");
  for (const Flag& flag : all_flags()) {
    if (!contains(split(command.flags), flag.name)) continue;
    page += text("  ", std::left, std::setw(28), text(flag.name, ' ', flag.value ? flag.value : ""), flag.help, '\n');
  }
  return page;
}

inline int dispatch(const Names& words) {
  Arguments arguments;
  const auto print = [&](const std::string& page) { return arguments.terminal->result(page), 0; };
  if (words.empty()) throw UsageError("no command was given\n\n" + overview());
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") return print(overview());
  if (words[0] == "--version") return print(version());
  Names known;
  for (const Command& command : commands()) {
    if (known.emplace_back(command.name) != words[0]) continue;
    if (contains(words, "--help") || contains(words, "-h")) return print(help(command));
    parse({words.begin() + 1, words.end()}, split(command.flags), arguments);
    const std::size_t count = arguments.operands.size();
    if (count < command.fewest || count > command.most)
      throw UsageError(text(count < command.fewest ? "too few" : "too many", " operands\n", usage(command)));
    return command.run(arguments);
  }
  throw UsageError(text("unknown command ", quote(words[0]), "; the commands are ", join(known)));
}

}  // namespace marvin::cli

namespace marvin {

// What main() does. Returns the exit status: 1 for an error, 2 for bad usage.
inline int command_line(int argc, const char* const* argv) {
  const cli::CutFileGuard guard;
  try {
    return cli::dispatch({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return dynamic_cast<const cli::UsageError*>(&error) ? 2 : 1;
  }
}

}  // namespace marvin
