// A host program for tests/test_embedding.py.
//
//   embedding features|prelu|solids ...   runs that example
//   embedding SCRIPT [SCRIPT]             makes the calls of each script on a global net; of two, on a thread each
//
// A script is calls with ';' between them. An error is printed, and the script goes on. To compare with `marvin time`:
//   embedding 'open models/alexnet/net.json data 64,3,227,227; Malloc; randInit; time'
#include "host.hpp"

#define CUDA_NUM_THREADS 512  // As programs do.

marvin::Net first_net(global_net_file(), chosen_options());

namespace {

void print(const std::string& line) { std::fputs((line + '\n').c_str(), stdout); }

class Script {
 public:
  explicit Script(marvin::Net& net) : net_(&net) {}

  void run(const std::string& calls) {
    for (const std::string& call : marvin::split(calls, ';')) {
      marvin::Names words = marvin::split(call, ' ');
      std::erase(words, "");
      words.resize(7);
      try {
        make(words[0], {words.begin() + 1, words.end()});
      } catch (const marvin::Error& error) {
        print(words[0] + " threw: " + error.what());
      }
    }
  }

 private:
  void make(const std::string& call, const marvin::Names& words) {
    if (call == "open") return open(words[0], words[1], words[2]);
    if (call == "Malloc") return void(net_->Malloc(words[0] == "Training" ? marvin::Training : marvin::Testing));
    if (call == "randInit") return net_->randInit();
    if (call == "loadWeights") return net_->loadWeights(words[0]);
    if (call == "ask") return void(net_->getResponse(words[0]));
    if (call == "forward") return net_->forward();
    if (call == "set") return net_->getResponse(words[0])->set(load(words[1]));
    if (call == "get") return save(words[1], net_->getResponse(words[0]), net_->getResponse(words[0])->get());
    if (call == "write") return write(net_->getResponse(words[0]), load(words[1]));
    if (call == "read") return read(net_->getResponse(words[0]), words[1]);
    if (call == "list") return list();
    if (call == "test") return test(words[0], words[1]);
    if (call == "activate") return activate(words[0], words[1], words[2], words[3]);
    if (call == "train") return train(words[0], marvin::split(words[1]));
    if (call == "forward_behind_a_gate") return forward_behind_a_gate();
    throw std::logic_error("there is no call " + call);
  }

  void open(const std::string& file, const std::string& input, const std::string& sizes) {
    marvin::Options options = chosen_options();
    for (const std::string& size : marvin::getStringVector(sizes)) options.shapes[input].push_back(std::stoi(size));
    net_ = &local_.emplace_back(file, options);
  }

  static std::vector<ComputeT> load(const std::string& file) {
    const marvin::Record record = marvin::read_tensor(file);
    std::vector<ComputeT> numbers;
    for (marvin::Index i = 0; i < record.shape.count(); ++i) numbers.push_back(static_cast<ComputeT>(record[i]));
    return numbers;
  }

  static void save(const std::string& file, const marvin::Response* response, const std::vector<ComputeT>& numbers) {
    const marvin::Shape shape(response->dim.begin(), response->dim.end());
    marvin::write_records(file, {marvin::Record::of("", marvin::kCompute, shape, numbers)});
  }

  // Plain cudaMemcpy, with no synchronising around it.
  void copy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) const {
    if (!net_->device().is_gpu()) return void(std::memcpy(target, source, bytes));
    marvin::checkCUDA(__LINE__, cudaMemcpy(target, source, bytes, kind));
  }

  void write(marvin::Response* response, const std::vector<ComputeT>& numbers) const {
    std::vector<StorageT> stored;
    for (const ComputeT number : numbers) stored.push_back(CPUCompute2StorageT(number));
    copy(response->dataGPU, stored.data(), stored.size() * sizeofStorageT, cudaMemcpyHostToDevice);
  }

  void read(const marvin::Response* response, const std::string& file) const {
    std::vector<StorageT> stored(marvin::numel(response->dim));
    copy(stored.data(), response->dataGPU, response->numBytes(), cudaMemcpyDeviceToHost);
    std::vector<ComputeT> numbers;
    for (const StorageT number : stored) numbers.push_back(CPUStorage2ComputeT(number));
    save(file, response, numbers);
  }

  void list() const {
    for (const marvin::LayerEntry* layer : net_->layers) print("layer " + layer->name);
    for (const marvin::Response* response : net_->responses)
      print(marvin::text("response ", response->name, ' ', response->numBytes()));
  }

  void test(const std::string& names, const std::string& files) const {
    for (const ComputeT accuracy : net_->test(marvin::getStringVector(names), marvin::getStringVector(files)))
      print(marvin::text(accuracy));
  }

  void activate(const std::string& data, const std::string& names, const std::string& channels,
                const std::string& prefix) const {
    net_->getTopActivations(data, marvin::getStringVector(names), marvin::getIntVectorVector(channels), prefix, 2, 9);
  }

  static void train(const std::string& file, const marvin::Names& calls) {
    marvin::Solver solver(file, chosen_options());
    if (marvin::contains(calls, "Malloc")) solver.Malloc(marvin::Training);
    if (marvin::contains(calls, "randInit")) solver.randInit();
    solver.train();
    solver.saveWeights(solver.path + ".marvin");
  }

  // The default stream is held up until forward() has returned. Were it to wait, the gate would give up first.
  void forward_behind_a_gate() const {
    struct Gate {
      std::promise<void> returned;
      std::future<void> opens = returned.get_future();
      bool gave_up = false;
    } gate;
    const auto hold = [](void* pointer) {
      auto* own = static_cast<Gate*>(pointer);
      own->gave_up = own->opens.wait_for(std::chrono::seconds(20)) != std::future_status::ready;
    };
    marvin::checkCUDA(__LINE__, cudaLaunchHostFunc(cudaStreamLegacy, hold, &gate));
    net_->forward();
    gate.returned.set_value();
    net_->device().wait();
    print(gate.gave_up ? "waited" : "did not wait");
  }

  marvin::Net* net_;
  std::list<marvin::Net> local_;
};

}  // namespace

int main(int argc, char** argv) {
  const std::string first = argc > 1 ? argv[1] : "";
  if (first == "features") return features_main(argc - 1, argv + 1);
  if (first == "prelu") return prelu_main(argc - 1, argv + 1);
  if (first == "solids") return solids_main(argc - 1, argv + 1);
  if (first == "embedded") return embedded_main(argc - 1, argv + 1);
  std::jthread other;
  if (argc > 2) other = std::jthread([&] { Script(second_net).run(argv[2]); });
  Script(first_net).run(first);
  return 0;
}
