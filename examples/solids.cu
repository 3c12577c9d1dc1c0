// The whole command line, with one more data source: voxel grids of balls and cubes, made as they are needed.
//
//   ./compile.sh --source examples/solids.cu && examples/solids train examples/solids.json
#include "marvin.hpp"

namespace marvin {

struct Solids : DataLayer {
  Index items = 1024;
  Index side = 12;

  void describe(Attributes& attributes) override {
    attributes.add("items", items, {.doc = "Items in one pass.", .min = 1, .max = kMaxAxis});
    attributes.add("side", side, {.doc = "Voxels along each axis.", .min = 4, .max = 256});
    DataLayer::describe(attributes);  // batch_size, scale, mirror and the rest.
  }

  // The type and shape of all the items of one output.
  Column open(Model& /*model*/, std::size_t output) override {
    if (out.size() != 2) fail("it takes two outputs, the voxels and the label");
    return {{"", Element::UInt8, output == 0 ? Shape{items, 1, side, side, side} : Shape{items}}, "the solids"};
  }

  // Runs on worker threads, batches ahead of the net. The target of an output that nothing reads is null.
  void read(Index item, Random random, const std::vector<char*>& targets) const override {
    const bool is_cube = item % 2 == 1;
    if (targets[1]) *targets[1] = is_cube ? 1 : 0;
    const double radius = (0.2 + 0.15 * random.uniform(0)) * side;
    const auto offset = [&](Index at, int axis) { return std::abs(at - (0.35 + 0.2 * random.uniform(axis)) * side); };
    for (Index i = 0; targets[0] && i < side * side * side; ++i) {
      const double x = offset(i % side, 1), y = offset(i / side % side, 2), z = offset(i / side / side, 3);
      targets[0][i] = (is_cube ? std::max({x, y, z}) : std::hypot(x, y, z)) < radius ? 1 : 0;
    }
  }
};

const Register<Solids> kSolids{"Solids", data_layer_type("Serves balls (label 0) and cubes (1).", TrainingTesting)};

}  // namespace marvin

int main(int argc, char** argv) { return marvin::command_line(argc, argv); }
