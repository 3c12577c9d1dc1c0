// What the two source files of the host program share.
#pragma once

#include "marvin.hpp"

// Globals are made before main, so their choices come from the environment.
inline std::string global_net_file() {
  const char* file = std::getenv("HOST_NET");
  return file ? file : "models/lenet/net.json";
}

inline marvin::Options chosen_options() {
  const char* device = std::getenv("HOST_DEVICE");
  if (!device) return {};
  return {.devices = {std::string(device) == "cpu" ? marvin::Device::kCpu : std::stoi(device)}};
}

extern marvin::Net second_net;

int features_main(int argc, char** argv);
int prelu_main(int argc, char** argv);
int solids_main(int argc, char** argv);
int embedded_main(int argc, char** argv);
