// libFuzzer's targets, chosen by MARVIN_FUZZ. Any input may be refused with an Error; anything else is a finding.
#include "../src/marvin.hpp"

namespace {

using namespace marvin;

// Each target is given its input as this file, in a scratch folder that also holds the release's files.
constexpr const char* kInput = "input.state";

// As far as the list of steps: no memory is allocated, so absurd sizes cost nothing.
void plan_net() {
  for (const Phase phase : {Testing, Training}) {
    Model model(kInput, {});
    model.file.block<RunSettings>("test");
    const auto settings = model.file.block<TrainSettings>("train");
    GraphBuilder(model, {.phase = phase, .every_layer = true}).build();
    Program(model, {.phase = phase}, phase == Training ? &settings : nullptr).arena_bytes();
  }
}

// Records and .npy files, as data and as weights.
void read_tensors() {
  [[maybe_unused]] volatile double number = 0;
  for (const Record& record : read_records(kInput)) {
    for (Index i = 0; i < record.shape.count(); ++i) number = record[i];
  }
  Model model("net.json", {});
  GraphBuilder(model, {.phase = Training}).build();
  model.allocate_parameters();
  load_weights(model, kInput);
}

// The checksums are made anew, or no changed file would get past them.
void resume_run() {
  std::vector<Record> state = read_records(kInput);
  try {
    StateFile("input.marvin").check_whole();
  } catch (const Error&) {
    std::erase_if(state, [](const Record& r) { return r.name == "version" || r.name.ends_with("checksum"); });
  }
  StateFile::write("out.marvin", read_records("input.marvin"), state);
  Solver solver("net.json", {.overrides = {"train.max_iter=15"}});
  solver.Malloc(Training);
  solver.randInit();
  solver.begin(solver.resume());
}

// The line-based files: an earlier log, a cached plan and an image list.
void read_text() {
  const TrainingLog log(kInput, 10);
  ::setenv("MARVIN_CACHE", "plans", 1);
  const PlanCache cache("context");
  static const bool stored = cache.store("problem", "plan");
  if (!stored) std::abort();
  std::filesystem::copy_file(kInput, *std::filesystem::directory_iterator("plans"),
                             std::filesystem::copy_options::overwrite_existing);
  cache.find("problem");
  static const NetFile net("net.json", {});
  read_image_list(net, kInput);
}

}  // namespace

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t most);

// Most changes to the bytes of a net only break its syntax, so two in three swap a number for one at an edge.
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t most, unsigned seed) {
  static const Names edges = split("0,1,2,3,8,9,-1,0.5,1e-30,1e30,255,4096,65536,1048576,1073741824,2147483647,1e15");
  std::minstd_rand random(seed);
  std::string net(data, size);
  constexpr const char* kDigits = "0123456789";
  std::size_t start = net.find_first_of(kDigits, random() % (size + 1));
  while (start != net.npos && start > 0 && net[start - 1] != ' ' && net[start - 1] != '[')
    start = net.find_first_of(kDigits, start + 1);
  if (environment("MARVIN_FUZZ") != "nets" || start == net.npos || random() % 3 == 0)
    return LLVMFuzzerMutate(data, size, most);
  net.replace(start, net.find_first_of(",]} \n", start) - start, edges[random() % edges.size()]);
  return net.copy(data, most);
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const auto target = std::map<std::string, void (*)()>{
      {"nets", plan_net},
      {"tensors", read_tensors},
      {"state", resume_run},
      {"text", read_text}}.at(environment("MARVIN_FUZZ"));
  std::ofstream(kInput, std::ios::binary).write(data, static_cast<std::streamsize>(size));
  try {
    target();
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
