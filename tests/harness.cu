// The command line as a library, so that the tests run it in their own process, with one more layer.
#include "../src/marvin.hpp"

namespace {

// Outputs its own parameter, which lets a test read the gradient of another layer's input.
struct Variable : marvin::Layer {
  marvin::Shape shape;
  marvin::ParameterSettings settings;

  void describe(marvin::Attributes& attributes) override {
    attributes.add("dim", shape, {.doc = "The shape.", .min = 1, .required = "[2, 5, 6, 7]"});
    settings.describe(attributes, "weight");
  }

  void connect(marvin::Graph& graph) override {
    out[0]->set(marvin::Format::dense(shape));
    in = {graph.parameter(*this, {"weight", *out[0], settings})};
  }

  void forward(marvin::Steps& steps) override { marvin::Convert::move(steps, in[0], out[0]); }

  void backward(marvin::Steps& steps) override {
    marvin::Convert::move(steps, steps.gradient(out[0]), steps.gradient(in[0]));
  }
};

const marvin::Register<Variable> kVariable{"Variable", {.doc = "A parameter.", .min_inputs = 0, .max_inputs = 0}};

// Ranks on the CPU, in place of NCCL's: the first has a socket to each of the others, and does the adding.
class SocketRanks : public marvin::Ranks {
 public:
  SocketRanks(int own, int all, const marvin::Names& sockets) : Ranks(own, all) {
    for (const std::string& socket : sockets) sockets_.push_back(std::stoi(socket));
  }

  void sum(const marvin::Queue& /*queue*/, void* numbers, marvin::Index length, marvin::Element element) override {
    if (element == marvin::Element::Double) return add_up(static_cast<double*>(numbers), length);
    if (element == marvin::Element::Float) return add_up(static_cast<float*>(numbers), length);
    add_up(static_cast<std::uint8_t*>(numbers), length);
  }

 private:
  template <class T>
  void add_up(T* numbers, std::size_t length) const {
    const std::size_t bytes = length * sizeof(T);
    const auto whole = [&](ssize_t moved) {
      if (std::cmp_not_equal(moved, bytes)) marvin::fail("another rank is gone");
    };
    std::vector<T> other(length);
    for (std::size_t peer = 0; rank == 0 && peer < sockets_.size(); ++peer) {
      whole(::recv(sockets_[peer], other.data(), bytes, MSG_WAITALL));
      for (std::size_t i = 0; i < length; ++i) numbers[i] += other[i];
    }
    for (const int socket : sockets_) whole(::send(socket, numbers, bytes, MSG_NOSIGNAL));
    if (rank > 0) whole(::recv(sockets_[0], numbers, bytes, MSG_WAITALL));
  }

  std::vector<int> sockets_;
};

// Parts that the command line reaches only with a GPU.
int run_part(const marvin::Names& words) {
  using namespace marvin;
  cli::Arguments arguments;
  if (words[0] == "rank") {  // RANK COUNT SOCKETS, and the words of train.
    arguments.options.ranks = std::make_shared<SocketRanks>(std::stoi(words[1]), std::stoi(words[2]), split(words[3]));
    cli::parse({words.begin() + 4, words.end()}, split("--device,--set,--seed,--resume,--deterministic"), arguments);
    return cli::train(arguments);
  }
  if (words[0] == "seat") {  // VISIBLE_GPUS [--device LIST]
    cli::parse({words.begin() + 2, words.end()}, {"--device"}, arguments);
    const cli::Seat seat = cli::Seat::from_environment();
    const int gpu = seat.gpu(arguments.options.devices, std::stoi(words[1]));
    arguments.terminal->result(text("rank=", seat.rank, " count=", seat.count, " gpu=", gpu));
    for (const auto& [name, value] : seat.nccl_variables(arguments.options.devices))
      arguments.terminal->result(text(' ', name, '=', value));
  } else if (words[0] == "watch") {  // COUNT SCRIPT: the other ranks run the script, and this one waits for a signal.
    cli::OtherRanks others;
    others.start({"/bin/sh", "-c", words[2]}, std::stoi(words[1]));
    const Ranks ranks;
    const cli::Watchdog watchdog(ranks, others);
    ::pause();
  } else if (words.size() == 4) {  // cache CONTEXT PROBLEM PLAN
    return PlanCache(words[1]).store(words[2], words[3]) ? 0 : 1;
  } else {  // cache CONTEXT PROBLEM
    arguments.terminal->result(PlanCache(words[1]).find(words[2]).value_or("none"));
  }
  return 0;
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int marvin_part(int argc, const char** argv) {
  try {
    return run_part({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}

extern "C" __attribute__((visibility("default"))) int marvin_main(int argc, const char** argv) {
  return marvin::command_line(argc, argv);
}

extern "C" __attribute__((visibility("default"))) int marvin_gpu_count() { return marvin::gpu_count(); }
