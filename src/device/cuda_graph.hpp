// Recording GPU work once, with exactly the dependencies that it has, to replay it with one call.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "device.hpp"

namespace marvin {

#ifdef __CUDACC__
template <class Unused>
__global__ void empty_kernel() {}
#endif

// Not a matter of the card: a new one may run code that was compiled for an old one, where await_inputs() is empty.
inline bool kernels_can_start_early() {
  cudaFuncAttributes attributes{};
#ifdef __CUDACC__
  check(cudaFuncGetAttributes(&attributes, empty_kernel<void>), "reading a kernel's attributes");
#endif
  return attributes.ptxVersion >= 90;
}

class CudaGraph {
 public:
  struct Task {
    std::function<void(const Queue&)> launch;
    std::vector<int> after;            // Earlier tasks that must end first.
    bool awaits_inputs = false;        // It is a chain of kernels that call await_inputs(), so each may start early.
    bool weights_are_settled = false;  // The last of the earlier tasks does not write them.
  };

  CudaGraph(const Device& device, const std::vector<Task>& tasks) {
    const Stream stream = make_stream();
    check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "starting a graph");
    std::vector<Nodes> ends;
    try {
      record(Queue{&device, stream.get()}, tasks, ends);
    } catch (...) {
      end_capture(stream.get());
      cudaGetLastError();
      throw;
    }
    const Graph graph = end_capture(stream.get());
    check(graph ? cudaSuccess : cudaErrorStreamCaptureInvalidated, "recording a graph");
    for (std::size_t i = 0, count = kernels_can_start_early() ? tasks.size() : 0; i < count; ++i) {
      if (tasks[i].awaits_inputs) let_start_early(graph.get(), tasks, ends, i);
    }
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph.get()), "instantiating a graph");
    executable_.reset(executable);
  }

  // One task over and over, each after the last.
  static std::vector<Task> chain(const Task& task, int repeats) {
    std::vector<Task> tasks(repeats, task);
    for (int i = 1; i < repeats; ++i) tasks[i].after.assign(1, i - 1);
    return tasks;
  }

  void launch(cudaStream_t stream = cudaStreamLegacy) const {
    check(cudaGraphLaunch(executable_.get(), stream), "launching a graph");
  }

 private:
  using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
  using Nodes = std::vector<cudaGraphNode_t>;

  // Setting the stream's dependencies before each task gives any graph shape without further streams or events.
  static void record(const Queue& queue, const std::vector<Task>& tasks, std::vector<Nodes>& ends) {
    for (const Task& task : tasks) {
      Nodes before;
      for (const int earlier : task.after) before.insert(before.end(), ends[earlier].begin(), ends[earlier].end());
      continue_after(queue.stream, before);
      task.launch({queue.device, queue.stream, task.weights_are_settled});
      ends.push_back(latest_nodes(queue.stream));
    }
    Nodes all;
    for (const Nodes& nodes : ends) all.insert(all.end(), nodes.begin(), nodes.end());
    continue_after(queue.stream, all);  // Capture ends only when every branch is joined.
  }

  static void continue_after(cudaStream_t stream, Nodes& nodes) {
    std::sort(nodes.begin(), nodes.end());
    nodes.erase(std::unique(nodes.begin(), nodes.end()), nodes.end());
    check(MARVIN_WITH_EDGES(cudaStreamUpdateCaptureDependencies, v2)(stream, nodes.data(), nullptr, nodes.size(),
                                                                     cudaStreamSetCaptureDependencies),
          "ordering a graph");
  }

  static Nodes latest_nodes(cudaStream_t stream) {
    cudaStreamCaptureStatus status{};
    const cudaGraphNode_t* nodes = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    check(MARVIN_WITH_EDGES(cudaStreamGetCaptureInfo, v3)(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
          "reading a graph");
    return {nodes, nodes + count};
  }

  static Graph end_capture(cudaStream_t stream) {
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(stream, &graph);
    return Graph(graph);
  }

  // Loosens the edges between the task's kernels, and the one from its latest predecessor.
  static void let_start_early(cudaGraph_t graph, const std::vector<Task>& tasks, const std::vector<Nodes>& ends,
                              std::size_t task) {
    const std::vector<int>& after = tasks[task].after;
    if (ends[task].size() != 1) return;
    const Nodes latest = after.empty() ? Nodes() : ends[*std::max_element(after.begin(), after.end())];
    cudaGraphNode_t node = ends[task].front();
    for (Nodes before = dependencies(node); before.size() == 1 && before != latest; before = dependencies(node)) {
      loosen(graph, before.front(), node);
      node = before.front();
    }
    if (latest.size() == 1) loosen(graph, latest.front(), node);
  }

  // At most two.
  static Nodes dependencies(cudaGraphNode_t node) {
    std::size_t count = 2;
    Nodes nodes(count);
    std::array<cudaGraphEdgeData, 2> edges{};
    check(MARVIN_WITH_EDGES(cudaGraphNodeGetDependencies, v2)(node, nodes.data(), edges.data(), &count),
          "reading a graph");
    nodes.resize(lesser(count, nodes.size()));
    return nodes;
  }

  // A programmatic edge hides the launch latency.
  static void loosen(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
    cudaGraphNodeType type{};
    if (cudaGraphNodeGetType(from, &type) != cudaSuccess || type != cudaGraphNodeTypeKernel) return;
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
    check(MARVIN_WITH_EDGES(cudaGraphRemoveDependencies, v2)(graph, &from, &to, nullptr, 1), "removing a graph's edge");
    check(MARVIN_WITH_EDGES(cudaGraphAddDependencies, v2)(graph, &from, &to, &edge, 1), "adding a graph's edge");
  }

  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace marvin
