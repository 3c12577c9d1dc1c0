// Takes features from the trained LeNet, for pictures that this program draws.
//
//   ./marvin train models/lenet/net.json
//   ./compile.sh --source examples/features.cu
//   examples/features models/lenet/net.json runs/lenet.marvin ip2
#include <iostream>

#include "marvin.hpp"

int main(int argc, char** argv) try {
  if (argc != 4) throw std::runtime_error("usage: features NET WEIGHTS RESPONSE");
  constexpr int kSide = 28;

  // With a shape for its input, the net opens no data files, and takes one picture at a time.
  marvin::Net net(argv[1], {.shapes = {{"data", {1, 1, kSide, kSide}}}});
  net.Malloc(marvin::Testing);
  net.loadWeights(argv[2]);
  marvin::Response* input = net.getResponse("data");
  marvin::Response* features = net.getResponse(argv[3]);

  for (const int width : {8, 16, 24}) {
    std::vector<marvin::ComputeT> picture(input->numel());
    for (int y = 0; y < kSide; ++y) std::fill_n(&picture[y * kSide + (kSide - width) / 2], width, 0.75F);

    // On a GPU, a kernel or cudaMemcpy can use input->dataGPU and features->dataGPU in place of set and get.
    input->set(picture);
    net.forward();
    std::cout << "A bar of width " << width << ':';
    for (const marvin::ComputeT number : features->get()) std::cout << ' ' << number;
    std::cout << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
