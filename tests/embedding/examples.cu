// The second source file of the host program: a global net, and the small programs, which share one compilation.
#include "host.hpp"

marvin::Net second_net(global_net_file(), chosen_options());

#define main features_main
#include "../../examples/features.cu"
#undef main
#define main prelu_main
#include "../../examples/prelu.cu"
#undef main
#define main solids_main
#include "../../examples/solids.cu"
#undef main
#define main embedded_main
#include "../../tools/benchmark/embedded.cu"
