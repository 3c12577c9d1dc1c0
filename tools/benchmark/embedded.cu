// Times a net through the C++ interface, for commands.py. Prints the milliseconds per batch as JSON.
#include <iostream>
#include <random>

#include "marvin.hpp"

namespace {

// The first batch plans the net, and the second says how many fill the time.
template <class Batch>
double milliseconds_each(const marvin::Device& device, const Batch& batch) {
  constexpr double kMilliseconds = 300;
  const marvin::Stopwatch stopwatch(device);
  batch();
  const int count = 1 + static_cast<int>(kMilliseconds / stopwatch.milliseconds(batch));
  const auto all = [&] {
    for (int i = 0; i < count; ++i) batch();
  };
  return stopwatch.milliseconds(all) / count;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 7) throw std::runtime_error("usage: embedded DEVICE NET WEIGHTS INPUT N,C,.. RESPONSE");
  marvin::Options options{.devices = {std::string(argv[1]) == "cpu" ? marvin::Device::kCpu : std::stoi(argv[1])}};
  for (const std::string& size : marvin::getStringVector(argv[5])) options.shapes[argv[4]].push_back(std::stoi(size));
  marvin::Net net(argv[2], options);
  net.Malloc(marvin::Testing);
  net.loadWeights(argv[3]);
  marvin::Response* input = net.getResponse(argv[4]);
  marvin::Response* output = net.getResponse(argv[6]);

  // Zeros would draw less power, and so run at a higher clock.
  std::vector<marvin::ComputeT> numbers(input->numel());
  std::minstd_rand random;
  for (marvin::ComputeT& number : numbers) number = std::uniform_real_distribution<marvin::ComputeT>(-1, 1)(random);
  input->set(numbers);

  const double forward = milliseconds_each(net.device(), [&] { net.forward(); });
  const double round_trip = milliseconds_each(net.device(), [&] { input->set(numbers), net.forward(), output->get(); });
  std::cout << R"({"forward": )" << forward << R"(, "round_trip": )" << round_trip << "}\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
