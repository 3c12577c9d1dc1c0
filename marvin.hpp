// Marvin: N-dimensional convolutional nets on CUDA, cuBLAS and cuDNN, in one header. MIT licence.
//
// Generated from src/ by scripts/merge.py. To change Marvin itself, edit the parts there and merge again.
//
// Contents
//   base/config.hpp                       The release, and the words that all other parts share.
//   base/text.hpp                         Building messages, and matching the names that people type.
//   base/error.hpp                        The one exception type.
//   base/environment.hpp                  Reading environment variables.
//   base/shape.hpp                        Tensor shapes: items, channels, then any spatial axes.
//   io/element.hpp                        The element types of tensors, and conversion among them.
//   io/record.hpp                         A tensor as it lies in a file, and a cursor for reading headers that may be cut or corrupt.
//   device/device.hpp                     The processor that a net runs on, and its memory.
//   device/ranks.hpp                      The processes that train one net together, a GPU each, and the one thing that they do together: add up.
//   io/file.hpp                           Reading a file by mapping it, and replacing one so that it is always whole.
//   io/json.hpp                           JSON as people write net files: with comments, and with commas missing or to spare.
//   io/npy.hpp                            NumPy's .npy format.
//   io/tensor_file.hpp                    Marvin's .tensor and .marvin files: records laid end to end. An .npy file serves wherever they do.
//   net/attributes.hpp                    The keys of a layer or a block. One list of them drives reading, checking and the reference page.
//   net/options.hpp                       What a caller may choose beyond the net file, and where a run's messages go.
//   base/threads.hpp                      One pool of worker threads, for loops on the host.
//   device/precision.hpp                  The pair of number types that -DDATATYPE picks.
//   device/views.hpp                      How kernels see tensors: one number at a time, or in packs of eight channels.
//   device/launch.hpp                     The three loops that run all arithmetic, on either processor: each cell, each row by a team, and column sums.
//   graph/value.hpp                       A tensor of a running net: its shape, its layout in memory, and what the planner knows of it.
//   graph/layer.hpp                       What a layer owes the framework, and the registry of layer types.
//   net/settings.hpp                      The "train" and "test" blocks of a net file, and the settings that every parameter has.
//   net/net_file.hpp                      A net file, read and checked as far as that is possible without its data.
//   graph/fault.hpp                       How a kernel reports bad data, such as a label out of range, without the host waiting for it.
//   base/random.hpp                       Random numbers without state: each is a function of a seed and a position.
//   graph/transfer.hpp                    Moving whole tensors between files' dense records and the device's layouts.
//   graph/parameter.hpp                   A tensor that a weight file holds, and the fillers that start it.
//   graph/model.hpp                       All that outlives one plan of a net: the file, the device, the parameters, and the layers' state.
//   graph/graph.hpp                       The layers of one phase, joined by values that are each written once.
//   steps/binding.hpp                     Joining a kernel function to its arguments. Its parameter types say which values it reads and which it writes.
//   steps/steps.hpp                       The list of launches that a net boils down to, and the calls with which layers add to it.
//   layers/activation.hpp                 Activation: one function of each number.
//   layers/epilogue.hpp                   Layers that can add a tensor to their result and apply a ReLU to it on its way out.
//   layers/batch_normalization.hpp        BatchNormalization: each channel to mean 0 and variance 1, then a learned scale and shift.
//   steps/range_check.hpp                 Steps that report numbers which would otherwise be stored as infinity, or reach a file as NaN.
//   steps/convert.hpp                     The layers that the planner adds: conversions between layouts, and copies of responses that are kept.
//   layers/concat.hpp                     Concat: joins its inputs along the channels.
//   steps/rearrange.hpp                   Weights moved into another arrangement by a table, with the gradient moved back.
//   convolution/window.hpp                The geometry of a sliding window. One and two spatial axes are three with leading axes of size 1.
//   convolution/problem.hpp               A convolution to be computed. A matrix product is one whose window is a single cell.
//   convolution/reference.hpp             Convolution straight from its definition: the judge of every GPU plan, and the last resort when none exists.
//   convolution/cpu.hpp                   Convolution on the CPU: patches of the input, a tile at a time, times the filters.
//   convolution/cublas.hpp                Plans from cuBLASLt, for problems that are plain matrix products.
//   convolution/cudnn_backend.hpp         A small owner for the descriptors of cuDNN's backend API, and a pool of handles.
//   convolution/cudnn_faults.hpp          What is known to be wrong with a cuDNN: a library that does not suit this build, and engines that must not be used.
//   convolution/cudnn.hpp                 Plans from cuDNN: a problem as an operation graph, and the engines that its heuristics offer for it.
//   convolution/depthwise.hpp             The input's gradient in a depthwise convolution of stride 2, where cuDNN is six times off the speed of memory.
//   device/maximum.hpp                    The arithmetic of max pooling: which tap of a window holds the maximum, and the gradient that follows from that.
//   convolution/hopper.hpp                Hopper's warpgroup matrix instructions, which read both factors straight from shared memory.
//   convolution/patch.hpp                 The part of a tensor that a tile of 8 by 8 positions reads, laid out in shared memory for the tensor cores.
//   convolution/direct_launch.hpp         What a launch of the direct kernel is told.
//   convolution/direct_weights.hpp        Brings the direct kernel's filters into shared memory, in the order that the tensor cores read them.
//   convolution/direct_writer.hpp         From the direct kernel's sums to memory, through the epilogue and any pooling.
//   convolution/direct_kernel.hpp         Our own convolution for Hopper, for layers with few channels, where cuDNN reads the input again for every tap.
//   convolution/direct.hpp                Plans that run the direct kernel: for the output, the gradient of the input, and some transposed convolutions.
//   convolution/direct_filter_kernel.hpp  The filter gradient of a layer with few channels, on Hopper. Each block keeps a part of the gradient in registers
//   convolution/direct_filter.hpp         Plans that run the direct filter kernel, and then add up its blocks.
//   convolution/plan_cache.hpp            The plans that won, on disk, one small file each. It is only a cache: any trouble with it means timing again.
//   convolution/small.hpp                 Products so small that their time is that of a few trips to memory, on Hopper. Warps share out the terms of a tile
//   device/cuda_graph.hpp                 Recording GPU work once, with exactly the dependencies that it has, to replay it with one call.
//   convolution/trial.hpp                 Random operands on which the plans for one problem are timed, and checked against the definition.
//   convolution/unfolded.hpp              A convolution as one matrix product, with each window written out as a row. That costs a pass over a larger tensor,
//   convolution/tuner.hpp                 Choosing a plan for each problem: from the cache, or else by timing what every engine proposes.
//   steps/convolve.hpp                    Convolutions and matrix products as steps. How each is computed is settled after all are known.
//   layers/linear.hpp                     What Convolution, Deconvolution and InnerProduct share: one product, a bias, and whatever rewrites fuse into it.
//   layers/convolution.hpp                Convolution, and Deconvolution, which is its transpose.
//   steps/strided.hpp                     Copying a block of a tensor, its axes in any order, into a tensor of its own. Either may have any layout.
//   layers/data_stream.hpp                Batches that are not on the device: read ahead on worker threads into pinned memory, and copied across meanwhile.
//   layers/data_column.hpp                All the items of one output of a data layer, and where the device finds them.
//   layers/data_axes.hpp                  Which axis of a file holds the channels. People save grey images without one, and colour images with it last.
//   layers/data_order.hpp                 Which items make up a batch, and how each is cropped and flipped. A function of the batch's number alone.
//   layers/data_gather.hpp                From stored items to a batch: choosing, cropping, flipping, subtracting the mean and scaling, in one pass.
//   layers/data_settings.hpp              The keys that say how a data layer turns stored items into a batch.
//   layers/data_unfold.hpp                From channel-first items to a packed batch in which the cells of a whole window are the channels of each position.
//   layers/data.hpp                       What every layer with a data set shares. One of them only has to say what its items are.
//   layers/data_origin.hpp                Tracing labels and boxes back to their file, so that a complaint about them can name it.
//   layers/crop.hpp                       Crop, which takes the same block of every item, and ROI, which reads where each item's block starts.
//   layers/dropout.hpp                    Dropout: in training, zeroes numbers at random and scales up the rest.
//   layers/elementwise.hpp                ElementWise: arithmetic among tensors. Axes of size 1 are broadcast.
//   layers/file_data.hpp                  MemoryData and DiskData: items from tensor files. They differ only in how a pass over the data ends.
//   layers/fixed_data.hpp                 Tensor and Constant: the same exact values in every batch. They are no data set, so they never end a test.
//   layers/group_normalization.hpp        GroupNormalization: each item's groups of channels get zero mean and unit variance, then a learned scale and shift.
//   layers/image_data.hpp                 ImageData: photos that OpenCV decodes on worker threads. Without MARVIN_OPENCV it only says how to get that.
//   layers/inner_product.hpp              InnerProduct: every output from the whole item.
//   layers/softmax.hpp                    Softmax over the channels of each item and position.
//   layers/loss_rows.hpp                  What every kind of loss does alike: a team works on a row, writes its gradient and leaves a score, and the scores
//   layers/loss_settings.hpp              The keys and inputs of a Loss layer, as each family of losses sees them.
//   layers/loss_classes.hpp               The multinomial and hinge losses: one class for each item and position.
//   layers/loss_contrastive.hpp           The contrastive loss: draws similar pairs of items together, and pushes the others a margin apart.
//   layers/loss_dice.hpp                  The Dice loss: how little each class's probabilities overlap its labels, however rare the class is.
//   layers/loss_pointwise.hpp             Losses that compare each number with its own target.
//   layers/loss.hpp                       Loss: what training lowers and testing reports.
//   layers/lrn.hpp                        LRN: each number divided by a power of the sum of squares of its neighbours across channels.
//   layers/lstm_cell.hpp                  The arithmetic of an LSTM. A thread takes one unit of one stream through one time step, or through all.
//   layers/lstm_resident.hpp              A small LSTM's whole sequence in one launch, on Hopper. Streams do not depend on each other, so a block takes a few
//   layers/lstm.hpp                       LSTM: only the recurrent product is made step by step. Every other one covers all steps at once.
//   layers/permute.hpp                    Permute: puts the axes in another order.
//   layers/placeholder_data.hpp           PlaceHolderData: a batch that a host program writes, or else a data set that --input or --shape supplies.
//   layers/pooling_tiles.hpp              Max pooling over overlapping 3 by 3 windows. A thread takes a tile of them, so that it reads each cell once.
//   layers/pooling_window.hpp             The cells of a pooling window, and the windows of a cell.
//   layers/pooling_max.hpp                Max pooling. Forward notes where each maximum came from, so backward never reads the large input.
//   layers/pooling.hpp                    Pooling: the maximum or the mean of each window.
//   layers/reshape.hpp                    Reshape: the same numbers in the same order, under another shape.
//   layers/roi_pooling.hpp                ROIPooling: max-pools boxes of any size to one size.
//   layers/sequence_generation.hpp        SequenceGeneration: feeds a net the symbol that it has just found likeliest, and prints the text.
//   layers/slice.hpp                      Slice: cuts one input into consecutive parts.
//   layers/upsample.hpp                   Upsample: enlarges the spatial axes by whole factors.
//   graph/weights.hpp                     Filling, loading and saving the parameters of a net.
//   graph/build.hpp                       From a net file to the graph of one phase, with only the layers and data that are needed.
//   plan/arena.hpp                        Places every short-lived value in one block of memory, reusing the space of those that are dead.
//   plan/footprint.hpp                    Whether a net fits in its device's memory, and what to tell its user when it does not.
//   plan/hazards.hpp                      Which earlier steps each step must wait for, judged by the bytes that they touch. All others may run beside it.
//   rewrites/fuse_epilogue.hpp            A sum and a ReLU join the epilogue of the layer before them, and a Dropout that does nothing goes.
//   rewrites/fold_normalization.hpp       In testing, a BatchNormalization with running statistics becomes part of the weights and bias before it.
//   rewrites/fuse_lrn.hpp                 The usual LRN is computed by the max pooling after it, as that reads its cells.
//   rewrites/narrow_data.hpp              A batch that every reader narrows anyway is gathered as StorageT.
//   rewrites/split_concat.hpp             A convolution of two joined tensors is the sum of a convolution of each. Where its output is narrower than they
//   rewrites/split_groups.hpp             cuDNN runs two groups much slower than two convolutions, even with the copies that part and join their channels.
//   rewrites/unfold_stem.hpp              A first convolution on very few channels would multiply mostly padding. Gathering neighbouring cells into the
//   rewrites/rewrites.hpp                 The order of the rewrites. A net gives the same results, within rounding, with all of them off.
//   steps/update_exchange.hpp             The steps that add up the losses and gradients of all ranks. Each waits only for its own, so backward runs on.
//   steps/update_rule.hpp                 The arithmetic of the solvers, for one weight.
//   steps/update.hpp                      The steps that end an iteration: look at all gradients, decide, and update every parameter.
//   run/program.hpp                       One phase of a net, planned down to its launches, and the means to run it.
//   run/debug.hpp                         Looking at the numbers that each step writes: for debug_mode, and to name the layer where a run went wrong.
//   run/readings.hpp                      The losses and accuracies of a program, brought to the host without stopping the device.
//   run/tester.hpp                        One pass over a data set: scoring it, and writing responses to files.
//   run/top_activations.hpp               The patches of the data that excite chosen channels most.
//   cli/terminal.hpp                      The command line's console: results on standard output; notices, and a progress bar, on standard error.
//   cli/arguments.hpp                     The operands and options of one command.
//   cli/activate_command.hpp              marvin activate.
//   cli/cut_files.hpp                     Reading a mapped file past its end raises SIGBUS, which would end the program without a word.
//   cli/doctor_command.hpp                marvin doctor: what this build has and finds, whether it computes correctly, and what to fix.
//   cli/label_shapes.hpp                  With --shape, the labels that were left out get the shapes that their losses need.
//   cli/layers_command.hpp                marvin layers: the reference page, or the same as JSON, from the layers' own attribute lists.
//   cli/net_json.hpp                      A phase of a net as JSON, with every default and shape filled in, so that other programs need no parser of net files.
//   cli/info_command.hpp                  marvin info: a net's shapes, parameters, FLOPs and memory, or the records of a file. Nothing is allocated or run.
//   run/state_file.hpp                    The file beside a snapshot's weights that holds the rest of a run. docs/formats.md gives its records.
//   run/run_state.hpp                     All of a run but its weights: taking it from a model as records, and putting it back.
//   run/divergence.hpp                    Dry passes of training, which find the starting loss scale and keep diverged weights out of every file.
//   run/sharing.hpp                       How the ranks share out the batches of training, and those of its tests.
//   run/snapshot.hpp                      The snapshots under one path: writing them while training goes on, and finding the one to resume from.
//   run/starting_weights.hpp              What it means for training that some parameters come from files and others from their fillers.
//   run/training_log.hpp                  The CSV log of a training run.
//   run/solver.hpp                        Solver: the training loop.
//   device/nccl.hpp                       Ranks that add up through NCCL. They find each other by NCCL's own environment variables.
//   cli/launchers.hpp                     What torchrun, mpirun and srun tell a process about its place in a job, and what NCCL must be told in turn.
//   cli/other_ranks.hpp                   The processes that rank 0 starts for a list of GPUs, and a thread that ends a rank when the others are lost.
//   cli/job.hpp                           Makes this process one rank of a training job, if a launcher or a list of GPUs asks for several.
//   cli/run_commands.hpp                  marvin train, test and extract.
//   cli/time_command.hpp                  marvin time: how long an iteration takes, and each step against the least that it could take.
//   cli/command_line.hpp                  The whole command line, as a function, so that a program with layers of its own has it too.
//   embed/helpers.hpp                     The small names that programs written for the original Marvin use beside Net and Solver.
//   embed/net_program.hpp                 The program of a Net, which may be a global, and may have others beside it on other threads.
//   embed/handover.hpp                    The response of a data layer that has data of its own, which a host program may either read or write.
//   embed/response.hpp                    Response: a named tensor of a net, as a host program reads and writes it.
//   embed/net.hpp                         Net: running a net from a host program.
#pragma once

#include <cublasLt.h>
#include <cudaTypedefs.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <cudnn.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <exception>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <iomanip>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <ostream>
#include <random>
#include <set>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <unordered_map>
#include <utility>
#include <vector>

// ==== base/config.hpp ================================================================================================
// The release, and the words that all other parts share.

#ifdef __CUDACC__
#define MARVIN_HOST_DEVICE __host__ __device__
#else
#define MARVIN_HOST_DEVICE
#endif

// Small loops over registers must unroll on the GPU, or their arrays move to slow memory.
#ifdef __CUDA_ARCH__
#define MARVIN_UNROLL _Pragma("unroll")
#else
#define MARVIN_UNROLL
#endif

namespace marvin {

inline constexpr const char* kVersion = "0.3.0";

// Every count and offset. A response may hold more than 2^31 elements.
using Index = std::int64_t;

// std::min and std::max cannot be called from a kernel.
template <class T>
MARVIN_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
MARVIN_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

MARVIN_HOST_DEVICE constexpr Index divide_up(Index n, Index divisor) { return (n + divisor - 1) / divisor; }
MARVIN_HOST_DEVICE constexpr Index round_up(Index n, Index multiple) { return divide_up(n, multiple) * multiple; }

}  // namespace marvin

// ==== base/text.hpp ==================================================================================================
// Building messages, and matching the names that people type.

namespace marvin {

using Names = std::vector<std::string>;

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// The shortest digits that read back as the same number.
inline std::string exact_text(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

// The same for the number's own type, so that the float 0.9 stays 0.9.
template <class Number>
std::string exact_text(Number number, std::chars_format format) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number, format).ptr};
}

inline std::string fixed_text(double number, int decimals) {
  std::ostringstream stream;
  stream.precision(decimals);
  stream << std::fixed << number;
  return stream.str();
}

inline std::string bytes_text(Index bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 10240 ? fixed_text(mebibytes, 1) + " MiB" : fixed_text(mebibytes / 1024, 1) + " GiB";
}

// Spells out control characters, so that a name from a file cannot break a line or drive the terminal.
inline std::string printable(std::string_view name) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string result;
  for (const unsigned char c : name) {
    if (c < 0x20 || c == 0x7f) {
      result += {'\\', 'u', '0', '0', kHex[c >> 4], kHex[c & 15]};
    } else {
      result += static_cast<char>(c);
    }
  }
  return result;
}

inline std::string quote(std::string_view name) { return '"' + printable(name) + '"'; }

inline std::string join(const Names& names, std::string_view separator = ", ") {
  std::string result;
  for (const std::string& name : names) result.append(&name == names.data() ? "" : separator).append(name);
  return result;
}

// A separator at the very end adds no empty piece.
inline Names split(const std::string& list, char separator = ',') {
  Names pieces;
  std::istringstream stream(list);
  for (std::string piece; std::getline(stream, piece, separator);) pieces.push_back(piece);
  return pieces;
}

template <class Range, class T>
bool contains(const Range& range, const T& wanted) {
  return std::find(range.begin(), range.end(), wanted) != range.end();
}

inline bool same_letter(unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); }

inline bool same_letters(std::string_view a, std::string_view b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), same_letter);
}

// Case makes no difference.
inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + !same_letter(letter, b[j - 1])});
      diagonal = row[j];
      row[j] = best;
    }
  }
  return row.back();
}

// The end of a message about an unknown name.
inline std::string nearest_hint(std::string_view name, const Names& known) {
  constexpr std::size_t kLettersCompared = 64;
  const auto distance = [&](std::string_view other) {
    return edit_distance(name.substr(0, kLettersCompared), other.substr(0, kLettersCompared));
  };
  const auto nearest = std::min_element(known.begin(), known.end(),
                                        [&](const auto& a, const auto& b) { return distance(a) < distance(b); });
  return nearest == known.end() ? "" : "; the nearest is " + quote(*nearest);
}

}  // namespace marvin

// ==== base/error.hpp =================================================================================================
// The one exception type.

namespace marvin {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  throw Error(text(parts...));
}

// Runs `work`, and puts `place` in front of any error that it throws.
template <class Work>
auto at_place(const std::string& place, const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(place + ": " + error.what());
  }
}

}  // namespace marvin

// ==== base/environment.hpp ===========================================================================================
// Reading environment variables.

namespace marvin {

inline std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

// Nothing if it is unset or empty.
inline std::optional<Index> environment_number(const char* name) {
  const std::string digits = environment(name);
  if (digits.empty()) return std::nullopt;
  int number = -1;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size() || number < 0)
    fail("the environment variable ", name, " must be a whole number from 0, not ", quote(digits));
  return number;
}

}  // namespace marvin

// ==== base/shape.hpp =================================================================================================
// Tensor shapes: items, channels, then any spatial axes.

namespace marvin {

inline constexpr int kMaxRank = 8;
inline constexpr Index kMaxAxis = INT32_MAX;  // Files hold each axis in 32 bits.
inline constexpr Index kMaxElements = Index{1} << 48;

struct Shape : std::vector<Index> {
  using std::vector<Index>::vector;

  Shape(Index items, Index channels, const std::vector<Index>& spatial) : std::vector<Index>{items, channels} {
    insert(end(), spatial.begin(), spatial.end());
  }

  int rank() const { return static_cast<int>(size()); }
  Index items() const { return empty() ? 1 : front(); }
  Index channels() const { return rank() < 2 ? 1 : (*this)[1]; }
  Shape spatial() const { return from(2); }
  Index count() const { return product_from(0); }
  Index item_size() const { return product_from(1); }
  Index positions() const { return product_from(2); }

  Shape from(int axis) const { return Shape(begin() + lesser(axis, rank()), end()); }

  Shape with(int axis, Index size) const {
    Shape changed = *this;
    changed.at(axis) = size;
    return changed;
  }

  // Adds axes of size 1 at the end.
  Shape extended_to(int new_rank) const {
    Shape extended = *this;
    extended.resize(greater(rank(), new_rank), 1);
    return extended;
  }

  friend std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
    stream << '[';
    for (int axis = 0; axis < shape.rank(); ++axis) stream << (axis > 0 ? "," : "") << shape[axis];
    return stream << ']';
  }

  // After this, no product of the axes overflows.
  void check_limits() const {
    if (rank() > kMaxRank) fail("a tensor has ", rank(), " axes; the limit is ", kMaxRank);
    double elements = 1;
    for (const Index size : *this) {
      if (size < 0 || size > kMaxAxis) fail("shape ", *this, " has an axis outside 0..", kMaxAxis);
      elements *= static_cast<double>(greater<Index>(size, 1));
    }
    if (elements > kMaxElements) fail("shape ", *this, " has more than the limit of 2^48 elements");
  }

 private:
  Index product_from(int first) const {
    Index product = 1;
    for (int axis = first; axis < rank(); ++axis) product *= (*this)[axis];
    return product;
  }
};

}  // namespace marvin

// ==== io/element.hpp =================================================================================================
// The element types of tensors, and conversion among them.

namespace marvin {

// The first thirteen are numbered as in tensor files. No file holds BFloat16.
enum class Element : std::uint8_t {
  Half,
  Float,
  Double,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Int8,
  Int16,
  Int32,
  Int64,
  Char,
  Bool,
  BFloat16
};

struct ElementInfo {
  const char* name;
  int size;
  const char* numpy;
};

inline constexpr std::array<ElementInfo, 14> kElements{{{"half", 2, "f2"},
                                                        {"float", 4, "f4"},
                                                        {"double", 8, "f8"},
                                                        {"uint8", 1, "u1"},
                                                        {"uint16", 2, "u2"},
                                                        {"uint32", 4, "u4"},
                                                        {"uint64", 8, "u8"},
                                                        {"int8", 1, "i1"},
                                                        {"int16", 2, "i2"},
                                                        {"int32", 4, "i4"},
                                                        {"int64", 8, "i8"},
                                                        {"char", 1, "S1"},
                                                        {"bool", 1, "b1"},
                                                        {"bfloat16", 2, "none"}}};

constexpr const ElementInfo& about(Element element) { return kElements[static_cast<int>(element)]; }

template <class T>
inline constexpr Element kElementOf = std::is_same_v<T, __half>          ? Element::Half
                                      : std::is_same_v<T, __nv_bfloat16> ? Element::BFloat16
                                      : std::is_same_v<T, float>         ? Element::Float
                                                                         : Element::Double;

// Data in a mapped file is not aligned; data on the GPU always is.
template <class T>
MARVIN_HOST_DEVICE T load_unaligned(const void* data, Index i) {
#ifdef __CUDA_ARCH__
  return static_cast<const T*>(data)[i];
#else
  T value;
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(data) + i * sizeof(T), sizeof(T));
  return value;
#endif
}

template <class T>
MARVIN_HOST_DEVICE T load_as(Element element, const void* data, Index i) {
  switch (element) {
    case Element::Half: return static_cast<T>(__half2float(load_unaligned<__half>(data, i)));
    case Element::BFloat16: return static_cast<T>(__bfloat162float(load_unaligned<__nv_bfloat16>(data, i)));
    case Element::Float: return static_cast<T>(load_unaligned<float>(data, i));
    case Element::Double: return static_cast<T>(load_unaligned<double>(data, i));
    case Element::UInt16: return static_cast<T>(load_unaligned<std::uint16_t>(data, i));
    case Element::UInt32: return static_cast<T>(load_unaligned<std::uint32_t>(data, i));
    case Element::UInt64: return static_cast<T>(load_unaligned<std::uint64_t>(data, i));
    case Element::Int16: return static_cast<T>(load_unaligned<std::int16_t>(data, i));
    case Element::Int32: return static_cast<T>(load_unaligned<std::int32_t>(data, i));
    case Element::Int64: return static_cast<T>(load_unaligned<std::int64_t>(data, i));
    case Element::Int8:
    case Element::Char: return static_cast<T>(load_unaligned<std::int8_t>(data, i));
    default: return static_cast<T>(load_unaligned<std::uint8_t>(data, i));
  }
}

}  // namespace marvin

// ==== io/record.hpp ==================================================================================================
// A tensor as it lies in a file, and a cursor for reading headers that may be cut or corrupt.

namespace marvin {

struct Record {
  std::string name;
  Element element = Element::Float;
  Shape shape;
  const char* data = nullptr;           // Row-major, little-endian, not aligned.
  std::shared_ptr<const void> owner{};  // Keeps `data` alive.

  Index bytes() const { return shape.count() * about(element).size; }
  Index item_bytes() const { return shape.item_size() * about(element).size; }
  double operator[](Index i) const { return load_as<double>(element, data, i); }

  // Gives the record memory of its own, to be filled.
  char* allocate() {
    const auto storage = std::make_shared<std::vector<char>>(bytes());
    owner = storage;
    data = storage->data();
    return storage->data();
  }

  template <class T>
  static Record of(std::string name, Element element, Shape shape, std::vector<T> values) {
    const auto storage = std::make_shared<const std::vector<T>>(std::move(values));
    return {std::move(name), element, std::move(shape), reinterpret_cast<const char*>(storage->data()), storage};
  }
};

class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  std::string_view take(Index count, std::string_view what) {
    if (count < 0 || count > std::ssize(rest_)) {
      fail("the file is cut short or corrupt: ", what, " needs ", count, " bytes, and ", rest_.size(), " are left");
    }
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T read(std::string_view what) {
    return load_unaligned<T>(take(sizeof(T), what).data(), 0);
  }

 private:
  std::string_view rest_;
};

template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace marvin

// ==== device/device.hpp ==============================================================================================
// The processor that a net runs on, and its memory.

#if !defined(__CUDACC__) && !defined(MARVIN_CPU_ONLY)
#error "Compile marvin.hpp with nvcc, or define MARVIN_CPU_ONLY for a build that never uses a GPU."
#endif

// CUDA 13 gave the plain names to the calls that carry a graph edge's data.
#if CUDART_VERSION >= 13000
#define MARVIN_WITH_EDGES(function, version) function
#else
#define MARVIN_WITH_EDGES(function, version) function##_##version
#endif

namespace marvin {

inline void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears it, so that a program that catches the error can go on.
  fail("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

// Owns a handle of a C library. Errors in releasing it are dropped: at exit, CUDA may be gone already.
template <auto kRelease>
struct Releases {
  void operator()(auto* handle) const { kRelease(handle); }
};
template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releases<kRelease>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Memory = std::shared_ptr<char>;

// It neither waits for the default stream nor holds it up.
inline Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

inline Event make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

// No driver and no card both count as none. Any other trouble is an error, never a quiet move to the CPU.
inline int gpu_count() {
#ifdef __CUDACC__
  int driver = 0;
  int count = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary) return 0;
  check(status, "looking for GPUs (--device cpu runs without them)");
  return count;
#else
  return 0;
#endif
}

// What a process could take before the kernel kills it.
inline Index free_host_bytes() {
  std::ifstream figures("/proc/meminfo");
  Index bytes = 0;
  for (std::string name, rest; figures >> name && std::getline(figures, rest);) {
    if (name == "MemAvailable:" || name == "SwapFree:") bytes += std::stoll(rest) << 10;
  }
  return bytes > 0 ? bytes : INT64_MAX / 2;
}

// Work goes to the default stream, so it is in order with a host program's plain cudaMemcpy.
class Device {
 public:
  static constexpr int kCpu = -1;
  static constexpr Index kAlignment = 256;

  explicit Device(int id = kCpu) : id_(id) {
    if (!is_gpu()) return;
    require_gpu(id);
    at_place(text("GPU ", id, " cannot be used (choose another with --device)"), [&] {
      select();
      check(cudaGetDeviceProperties(&properties_, id), "reading its properties");
    });
  }

  static void require_gpu(int id) {
    if (const int count = gpu_count(); id >= count)
      fail("there is no GPU ", id, ": this machine has ", count, ". Choose with --device N or --device cpu");
  }

  int id() const { return id_; }
  bool is_gpu() const { return id_ != kCpu; }
  const cudaDeviceProp& properties() const { return properties_; }
  std::string name() const { return is_gpu() ? properties_.name : "CPU"; }

  // The nominal rates of a GPU.
  double kilohertz(cudaDeviceAttr clock = cudaDevAttrClockRate) const {
    int rate = 0;
    check(cudaDeviceGetAttribute(&rate, clock, id_), "reading the GPU's clocks");
    return rate;
  }
  double bytes_per_millisecond() const {
    return kilohertz(cudaDevAttrMemoryClockRate) * properties_.memoryBusWidth / 4;
  }

  // CUDA's current device belongs to the thread.
  void select() const {
    if (is_gpu()) check(cudaSetDevice(id_), "selecting the GPU");
  }

  Index free_bytes() const {
    if (!is_gpu()) return free_host_bytes();
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measuring free memory");
    return static_cast<Index>(free);
  }

  // Zeroed, and rounded up so that a kernel may read a whole last pack.
  Memory allocate(Index bytes) const {
    bytes = round_up(greater<Index>(bytes, 1), kAlignment);
    void* start = nullptr;
    if (is_gpu() && cudaMalloc(&start, bytes) != cudaSuccess) {
      cudaGetLastError();
      fail("out of GPU memory: ", bytes_text(bytes), " more are needed, and ", bytes_text(free_bytes()), " are free");
    }
    if (!is_gpu()) start = std::aligned_alloc(kAlignment, bytes);
    if (!start) fail("out of memory: ", bytes_text(bytes), " more are needed");
    Memory memory(static_cast<char*>(start), is_gpu() ? +[](char* p) { cudaFree(p); } : +[](char* p) { std::free(p); });
    zero(start, bytes);
    return memory;
  }

  // Host memory that the GPU copies from and to without the host's help.
  Memory allocate_pinned(Index bytes) const {
    if (!is_gpu()) return allocate(bytes);
    void* start = nullptr;
    check(cudaMallocHost(&start, greater<Index>(bytes, 1)), "pinning " + bytes_text(bytes) + " of host memory");
    return {static_cast<char*>(start), [](char* p) { cudaFreeHost(p); }};
  }

  void zero(void* target, Index bytes, cudaStream_t stream = cudaStreamLegacy) const {
    if (is_gpu()) return check(cudaMemsetAsync(target, 0, bytes, stream), "clearing memory");
    std::memset(target, 0, bytes);
  }

  // In any direction. The host's side may be reused, or read, on return.
  void copy(void* target, const void* source, Index bytes) const {
    copy_later(target, source, bytes);
    wait();
  }

  void copy_later(void* target, const void* source, Index bytes, cudaStream_t stream = cudaStreamLegacy) const {
    if (is_gpu()) return check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying memory");
    if (bytes > 0) std::memcpy(target, source, bytes);
  }

  void wait(cudaStream_t stream = cudaStreamLegacy) const {
    if (is_gpu()) check(cudaStreamSynchronize(stream), "running the net");
  }

 private:
  int id_;
  cudaDeviceProp properties_{};
};

// Where a step is sent.
struct Queue {
  const Device* device;
  cudaStream_t stream = cudaStreamLegacy;
  bool weights_are_settled = false;  // A kernel that starts early may read them before await_inputs().
};

// A point in a stream that the host can wait for. On the CPU, work is done by the time that it is marked.
class Marker {
 public:
  void set(const Queue& queue) {
    if (!queue.device->is_gpu()) return;
    if (!event_) event_ = make_event();
    check(cudaEventRecord(event_.get(), queue.stream), "marking a stream");
  }

  void wait() const {
    if (event_) check(cudaEventSynchronize(event_.get()), "running the net");
  }

  void hold_up(cudaStream_t stream) const {
    if (event_) check(cudaStreamWaitEvent(stream, event_.get()), "ordering two streams");
  }

 private:
  Event event_;
};

// Times work that is sent to the default stream, by the clock of the processor that does it.
class Stopwatch {
 public:
  explicit Stopwatch(const Device& device) {
    if (device.is_gpu()) start_ = make_event(cudaEventDefault), stop_ = make_event(cudaEventDefault);
  }

  template <class Work>
  double milliseconds(const Work& work) const {
    const auto began = std::chrono::steady_clock::now();
    if (start_) check(cudaEventRecord(start_.get(), cudaStreamLegacy), "timing");
    work();
    if (!start_) return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - began).count();
    float elapsed = 0;
    check(cudaEventRecord(stop_.get(), cudaStreamLegacy), "timing");
    check(cudaEventSynchronize(stop_.get()), "timing");
    check(cudaEventElapsedTime(&elapsed, start_.get(), stop_.get()), "timing");
    return elapsed;
  }

 private:
  Event start_;
  Event stop_;
};

}  // namespace marvin

// ==== device/ranks.hpp ===============================================================================================
// The processes that train one net together, a GPU each, and the one thing that they do together: add up.

namespace marvin {

// Which of all the ranks' training batches are this one's.
struct Shard {
  Index rank = 0;
  Index count = 1;
  Index run = 1;  // A rank reads so many batches in a row: more than one where a layer remembers the last.

  // As one rank would number it, with `count` times the train_iter.
  MARVIN_HOST_DEVICE Index number(Index batch) const { return batch * count + rank; }
  MARVIN_HOST_DEVICE Index place_in_data(Index batch) const {
    return run == 1 ? number(batch) : number(batch / run) * run + batch % run;
  }
};

// As it is, a process on its own. Every rank must make the same calls in the same order.
class Ranks {
 public:
  const Index rank;
  const Index count;

  explicit Ranks(Index own = 0, Index all = 1) : rank(own), count(all) {}
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  virtual void connect(const Device& /*device*/) {}
  virtual void disconnect() {}

  struct Health {
    Index sums = 0;       // So far. While it rises, the ranks are in step.
    std::string error{};  // Why the connection is lost.
  };

  // It may be called on another thread, while this one waits.
  virtual Health health() const { return {}; }

  // Sends work that replaces numbers on the device with their sums over the ranks: UInt8, Float or Double.
  virtual void sum(const Queue& /*queue*/, void* /*numbers*/, Index /*length*/, Element /*element*/) {}

  // Each rank's bytes, end to end. All give equally many. Unless alone, it waits for the device.
  std::string gather_bytes(const Device& device, std::string_view own) {
    if (count == 1) return std::string(own);
    std::string all(count * own.size(), '\0');
    all.replace(rank * own.size(), own.size(), own);
    if (std::ssize(all) > capacity_) buffer_ = device.allocate(capacity_ = std::ssize(all));
    device.copy(buffer_.get(), all.data(), std::ssize(all));
    sum({&device}, buffer_.get(), std::ssize(all), Element::UInt8);
    device.copy(all.data(), buffer_.get(), std::ssize(all));
    return all;
  }

  template <class T>
  std::vector<T> gather(const Device& device, const T& own) {
    std::vector<T> all(count);
    std::memcpy(static_cast<void*>(all.data()), gather_bytes(device, bytes_of(own)).data(), count * sizeof(T));
    return all;
  }

  Index largest(const Device& device, Index own) { return std::ranges::max(gather(device, own)); }
  bool any(const Device& device, bool own) { return largest(device, own) != 0; }

  // That of the first rank whose text is not empty.
  std::string first_text(const Device& device, std::string own) {
    own.resize(largest(device, std::ssize(own)) + 1);
    const std::string all = gather_bytes(device, own);
    return all.c_str() + lesser(all.find_first_not_of('\0'), all.size());
  }

 private:
  Memory buffer_;
  Index capacity_ = 0;
};

}  // namespace marvin

// ==== io/file.hpp ====================================================================================================
// Reading a file by mapping it, and replacing one so that it is always whole.

namespace marvin {

inline std::string system_message() { return std::generic_category().message(errno); }

class FileDescriptor {
 public:
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() { close(); }

  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0; }
  int number() const { return number_; }

 private:
  int number_;
};

class MappedFile {
 public:
  explicit MappedFile(const std::string& path) {
    // Without O_NONBLOCK, opening a pipe would wait for its writer.
    const FileDescriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (file.number() < 0 || ::fstat(file.number(), &status) != 0) {
      fail("cannot open ", quote(path), ": ", system_message());
    }
    if (!S_ISREG(status.st_mode)) fail(quote(path), S_ISDIR(status.st_mode) ? " is a folder," : " is", " not a file");
    if (status.st_size == 0) fail(quote(path), " is empty");
    size_ = status.st_size;
    start_ = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.number(), 0);
    if (start_ == MAP_FAILED) fail("cannot read ", quote(path), ": ", system_message());
    const std::lock_guard lock(all().mutex);
    all().names[start_] = {size_, quote(path)};
  }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile() {
    const std::lock_guard lock(all().mutex);
    all().names.erase(start_);
    ::munmap(start_, size_);
  }

  std::string_view bytes() const { return {static_cast<const char*>(start_), size_}; }

  // The quoted name of the file that is mapped there, if any is. No thread reads a file while it holds the lock.
  static std::string_view name_at(const void* address) {
    const std::lock_guard lock(all().mutex);
    const auto file = all().names.lower_bound(address);
    if (file == all().names.end()) return {};
    const auto& [size, name] = file->second;
    return address < static_cast<const char*>(file->first) + size ? std::string_view(name) : "";
  }

 private:
  struct All {
    std::mutex mutex;
    std::map<const void*, std::pair<std::size_t, std::string>, std::greater<>> names;
  };

  static All& all() {
    static auto* const files = new All;  // Outlives global nets.
    return *files;
  }

  void* start_ = nullptr;
  std::size_t size_ = 0;
};

inline bool file_exists(const std::string& path) { return ::access(path.c_str(), F_OK) == 0; }

inline std::string folder_of(const std::string& path) {
  const std::string folder = std::filesystem::path(path).parent_path();
  return folder.empty() ? "." : folder;
}

// Two names of one file, which need not exist yet, give the same result.
inline std::string real_path(const std::string& path) {
  std::error_code error;
  const std::string real = std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return error ? path : real;
}

// A process id would not do: containers and machines that share a folder have the same ones.
inline std::string unique_name() {
  std::random_device entropy;
  return text(std::hex, entropy(), '-', entropy());
}

// Written beside its target, which it replaces only on commit(). Dropped without that, it leaves nothing behind.
class OutputFile {
 public:
  explicit OutputFile(std::string path)
      : path_(std::move(path)), target_(real_path(path_)), draft_(draft_name(target_)), file_(create_draft()) {}
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile() { ::unlink(draft_.c_str()); }

  void write(std::string_view bytes) {
    unsent_ += bytes.size();
    while (!bytes.empty()) {
      const ssize_t written = ::write(file_.number(), bytes.data(), bytes.size());
      check(written >= 0 || errno == EINTR);
      bytes.remove_prefix(greater<ssize_t>(written, 0));
    }
    // The disk starts on it now, or finish() would wait for gigabytes. Errors show there.
    if (unsent_ >= kSentAtOnce) ::sync_file_range(file_.number(), 0, 0, SYNC_FILE_RANGE_WRITE), unsent_ = 0;
  }

  // Puts it on the disk, still under its draft's name.
  void finish() { check(file_.number() < 0 || (::fsync(file_.number()) == 0 && file_.close())); }

  void commit() {
    finish();
    check(::rename(draft_.c_str(), target_.c_str()) == 0);
    const FileDescriptor folder(::open(folder_of(target_).c_str(), O_RDONLY | O_CLOEXEC));
    ::fsync(folder.number());  // Makes the new name last. Not every file system can.
  }

  // Those that killed processes left, of the targets whose file names `is_ours` accepts.
  template <class Test>
  static void remove_drafts(const std::string& folder, const Test& is_ours) {
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
      const std::string name = entry.path().filename();
      if (!name.starts_with('.') || !name.ends_with(kDraftEnding)) continue;
      if (is_ours(entry.path().stem().stem().string().substr(1))) std::filesystem::remove(entry, error);
    }
  }

 private:
  static constexpr std::string_view kDraftEnding = ".marvin-partial";
  static constexpr std::size_t kSentAtOnce = 16 << 20;

  static std::string draft_name(const std::string& target) {
    constexpr std::size_t kKept = 200;  // A name has at most 255 bytes.
    const std::string name = std::filesystem::path(target).filename();
    return text(folder_of(target), "/.", name.substr(0, kKept), '.', unique_name(), kDraftEnding);
  }

  int create_draft() const {
    std::error_code error;
    const auto status = std::filesystem::status(target_, error);
    if (exists(status) && !is_regular_file(status)) fail("cannot write ", quote(path_), ": it is not a plain file");
    std::filesystem::create_directories(folder_of(target_), error);
    if (error) fail("cannot make the folder of ", quote(path_), ": ", error.message());
    // A private file stays private when it is replaced.
    const mode_t mode = exists(status) ? static_cast<mode_t>(status.permissions()) & 0777 : 0666;
    const int number = ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    check(number >= 0);
    return number;
  }

  void check(bool succeeded) const {
    if (!succeeded) fail("cannot write ", quote(path_), ": ", system_message());
  }

  std::string path_;
  std::string target_;
  std::string draft_;
  FileDescriptor file_;
  std::size_t unsent_ = 0;
};

}  // namespace marvin

// ==== io/json.hpp ====================================================================================================
// JSON as people write net files: with comments, and with commas missing or to spare.

namespace marvin {

struct Json {
  enum class Kind : std::uint8_t { Null, Boolean, Number, String, List, Object };

  Kind kind = Kind::Null;
  std::string key;          // Of a member of an object.
  std::string content;      // A scalar, as written. Numbers are converted by whoever knows their type.
  std::vector<Json> items;  // Of a list or an object.
  std::shared_ptr<const std::string> source;
  int line = 0;
  int column = 0;

  std::string place() const { return line > 0 ? text(*source, ':', line, ':', column) : *source; }

  // Of repeated keys the last wins.
  const Json* find(std::string_view wanted) const {
    for (auto member = items.rbegin(); kind == Kind::Object && member != items.rend(); ++member) {
      if (member->key == wanted) return &*member;
    }
    return nullptr;
  }
  Json* find(std::string_view wanted) { return const_cast<Json*>(std::as_const(*this).find(wanted)); }

  std::string described() const {
    if (kind == Kind::List) return "a list";
    if (kind == Kind::Object) return "an object";
    return kind == Kind::String ? quote(content) : content;
  }
};

// Empty unless all of `digits` is one finite number.
inline std::optional<double> parse_number(std::string_view digits) {
  const bool negative = digits.starts_with('-');
  if (negative || digits.starts_with('+')) digits.remove_prefix(1);
  const bool hexadecimal = digits.starts_with("0x");
  if (hexadecimal) digits.remove_prefix(2);
  double number = 0;
  const char* last = digits.data() + digits.size();
  const auto [end, error] =
      std::from_chars(digits.data(), last, number, hexadecimal ? std::chars_format::hex : std::chars_format::general);
  if (error != std::errc() || end != last || digits.starts_with('-') || !std::isfinite(number)) return std::nullopt;
  return negative ? -number : number;
}

inline std::string json_string(std::string_view content) {
  std::string escaped;
  for (const char c : content) escaped += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return quote(escaped);
}

class JsonParser {
 public:
  static constexpr int kMaxNesting = 64;

  JsonParser(std::string_view content, const std::string& source)
      : rest_(content), source_(std::make_shared<const std::string>(source)) {}

  Json parse() {
    if (rest_.starts_with("\xef\xbb\xbf")) rest_.remove_prefix(3);
    if (rest_.substr(0, 4).find('\0') != std::string_view::npos) {
      refuse(here(), "this is UTF-16 or binary, not UTF-8 text; save a net file as UTF-8");
    }
    Json root = value(0);
    skip_blanks(true);
    if (!rest_.empty()) refuse(here(), "unexpected " + quote(rest_.substr(0, 1)) + " after the end");
    return root;
  }

 private:
  Json here() const {
    Json json;
    json.source = source_;
    json.line = line_;
    json.column = column_;
    return json;
  }

  [[noreturn]] static void refuse(const Json& at, const std::string& cause) { fail(at.place(), ": ", cause); }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    for (const char c : taken) {
      if (c == '\n') ++line_, column_ = 0;
      if ((c & 0xc0) != 0x80) ++column_;  // A letter of several bytes is one column.
    }
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool accept(char wanted) { return rest_.starts_with(wanted) && !take(1).empty(); }

  void skip_blanks(bool commas_too = false) {
    for (;;) {
      take(rest_.find_first_not_of(commas_too ? " \t\r\n,;" : " \t\r\n"));
      if (rest_.starts_with("//")) {
        take(rest_.find_first_of("\r\n"));
      } else if (rest_.starts_with("/*")) {
        const std::size_t end = rest_.find("*/", 2);
        if (end == std::string_view::npos) refuse(here(), "this comment is never closed");
        take(end + 2);
      } else {
        return;
      }
    }
  }

  Json value(int depth) {
    skip_blanks();
    Json json = here();
    if (depth > kMaxNesting) refuse(json, text("nested deeper than the limit of ", kMaxNesting));
    if (rest_.empty()) refuse(json, "the text ends where a value should be");
    if (accept('{')) {
      json.kind = Json::Kind::Object;
      members(json, '}', depth);
    } else if (accept('[')) {
      json.kind = Json::Kind::List;
      members(json, ']', depth);
    } else if (at_string()) {
      json.kind = Json::Kind::String;
      json.content = string();
    } else {
      bare_word(json);
    }
    return json;
  }

  void members(Json& parent, char closer, int depth) {
    for (skip_blanks(true); !accept(closer); skip_blanks(true)) {
      if (rest_.empty()) {
        // The original stops reading after the layers, so files that lack the very last brace exist.
        if (depth == 0 && !parent.items.empty() && parent.items.back().key == "layers") return;
        refuse(here(), text("the text ends before the ", closer, " that closes line ", parent.line));
      }
      parent.items.push_back(parent.kind == Json::Kind::Object ? member(depth) : value(depth + 1));
    }
  }

  Json member(int depth) {
    if (!at_string()) refuse(here(), "expected a key in quotes or }, found " + quote(next_word()));
    std::string key = string();
    skip_blanks();
    if (!accept(':')) refuse(here(), "expected : after " + quote(key));
    Json json = value(depth + 1);
    json.key = std::move(key);
    return json;
  }

  std::string_view next_word() const {
    return rest_.substr(0, std::clamp<std::size_t>(rest_.find_first_of(" \t\r\n,;:/\"'{}[]"), 1, 400));
  }

  void bare_word(Json& json) {
    json.content = take(next_word().size());
    if (json.content == "true" || json.content == "false") {
      json.kind = Json::Kind::Boolean;
    } else if (parse_number(json.content)) {
      json.kind = Json::Kind::Number;
    } else if (json.content != "null") {
      refuse(json, "expected a number, true, false, text in quotes, [ or {, found " + quote(json.content));
    }
  }

  bool at_string() const { return rest_.starts_with('"') || rest_.starts_with('\''); }

  std::string string() {
    const Json start = here();
    const char closer = take(1)[0];
    std::string content;
    while (!accept(closer)) {
      if (rest_.empty() || rest_[0] == '\n') refuse(start, "this text has no closing quote");
      if (accept('\\')) {
        escape(content);
      } else {
        content += take(1);
      }
    }
    if (content.find('\0') != std::string::npos) refuse(start, "this text holds a NUL character");
    return content;
  }

  // A backslash that starts no JSON escape stays, as it does in the original.
  void escape(std::string& content) {
    constexpr std::string_view kLetters = "\"\\/bfnrt";
    constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
    if (const std::size_t letter = rest_.empty() ? kLetters.npos : kLetters.find(rest_[0]); letter != kLetters.npos) {
      take(1);
      content += kMeanings[letter];
    } else if (std::optional<unsigned> code = code_unit("u")) {
      if ((*code & 0xfc00) == 0xd800) code = 0x10000 + ((*code & 0x3ff) << 10) + (code_unit("\\u").value_or(0) & 0x3ff);
      const int tail = (*code >= 0x80) + (*code >= 0x800) + (*code >= 0x10000);
      content += static_cast<char>(tail == 0 ? *code : 0xff80U >> tail | *code >> (6 * tail));
      for (int i = tail - 1; i >= 0; --i) content += static_cast<char>(0x80 | (*code >> (6 * i) & 0x3f));
    } else {
      content += '\\';
    }
  }

  std::optional<unsigned> code_unit(std::string_view prefix) {
    if (!rest_.starts_with(prefix) || rest_.size() < prefix.size() + 4) return std::nullopt;
    const char* digits = rest_.data() + prefix.size();
    unsigned code = 0;
    if (std::from_chars(digits, digits + 4, code, 16).ptr != digits + 4) return std::nullopt;
    take(prefix.size() + 4);
    return code;
  }

  std::string_view rest_;
  std::shared_ptr<const std::string> source_;
  int line_ = 1;
  int column_ = 1;
};

}  // namespace marvin

// ==== io/npy.hpp =====================================================================================================
// NumPy's .npy format.

namespace marvin::npy {

inline constexpr std::string_view kMagic = "\x93NUMPY";

// The header is a Python dictionary: JSON, but for its tuples and its capital letters.
inline Json parse_header(std::string_view python) {
  std::string json(python);
  std::replace(json.begin(), json.end(), '(', '[');
  std::replace(json.begin(), json.end(), ')', ']');
  std::replace(json.begin(), json.end(), 'T', 't');
  std::replace(json.begin(), json.end(), 'F', 'f');
  return JsonParser(json, "npy header").parse();
}

inline Element element_named(const Json& description) {
  for (std::size_t id = 0; id <= static_cast<std::size_t>(Element::Bool); ++id) {
    if (!description.content.empty() && description.content.substr(1) == kElements[id].numpy) {
      return static_cast<Element>(id);
    }
  }
  fail("the array's type is ", description.described(), ", which is not a plain integer, float or bool");
}

inline Record in_row_major_little_endian(const Record& stored, bool column_major, bool big_endian) {
  Record result = stored;
  char* target = result.allocate();
  const Shape& shape = stored.shape;
  const int size = about(stored.element).size;
  for (Index i = 0, count = shape.count(); i < count; ++i, target += size) {
    Index source = column_major ? 0 : i;
    for (Index axis = shape.rank() - 1, rest = i; column_major && axis >= 0; rest /= shape[axis--]) {
      source = source * shape[axis] + rest % shape[axis];
    }
    std::memcpy(target, stored.data + source * size, size);
    if (big_endian) std::reverse(target, target + size);
  }
  return result;
}

inline Record parse(std::string_view bytes) {
  ByteReader reader(bytes);
  const char version = reader.take(kMagic.size() + 2, "the version")[kMagic.size()];
  const Index length =
      version == 1 ? reader.read<std::uint16_t>("the header") : reader.read<std::uint32_t>("the header");
  const Json header = parse_header(reader.take(length, "the header"));
  const Json* type = header.find("descr");
  const Json* order = header.find("fortran_order");
  const Json* shape = header.find("shape");
  if (!type || !order || !shape) fail("the npy header lacks descr, fortran_order or shape");

  Record record;
  record.element = element_named(*type);
  for (const Json& axis : shape->items) {
    record.shape.push_back(static_cast<Index>(std::clamp(parse_number(axis.content).value_or(-1), -1.0, 1e18)));
  }
  record.shape.check_limits();
  record.data = reader.take(record.bytes(), text("an array of shape ", record.shape)).data();
  const bool column_major = order->content == "true";
  const bool big_endian = type->content.starts_with('>');
  return column_major || big_endian ? in_row_major_little_endian(record, column_major, big_endian) : record;
}

inline std::string header(Element element, const Shape& shape) {
  constexpr Index kAlignment = 64;
  constexpr Index kLead = kMagic.size() + 4;
  std::string python = text("{'descr': '<", about(element).numpy, "', 'fortran_order': False, 'shape': (");
  for (const Index size : shape) python += text(size, ", ");
  python += ")}";
  python.resize(round_up(kLead + std::ssize(python) + 1, kAlignment) - kLead, ' ');
  python.back() = '\n';
  return text(kMagic, '\1', '\0', bytes_of(static_cast<std::uint16_t>(python.size())), python);
}

}  // namespace marvin::npy

// ==== io/tensor_file.hpp =============================================================================================
// Marvin's .tensor and .marvin files: records laid end to end. An .npy file serves wherever they do.

namespace marvin {

// What people most often get in place of the file that they meant to download.
inline void refuse_other_formats(std::string_view bytes) {
  bytes.remove_prefix(lesser(bytes.find_first_not_of(" \r\n\xef\xbb\xbf"), bytes.size()));
  constexpr std::array<std::pair<std::string_view, const char*>, 7> kSignatures{{
      {"<", "an HTML or XML page, not tensors; the download probably failed"},
      {"version https://git-lfs", "a Git LFS pointer, not tensors; fetch it with git lfs pull"},
      {"PK\3\4", "a zip archive (.zip, .npz or a PyTorch file), not tensors"},
      {"\x1f\x8b", "gzip-compressed; unpack it first"},
      {"\x89HDF", "an HDF5 file, not tensors"},
      {"\x80", "a Python pickle, not tensors"},
      {"{", "JSON text, not tensors"},
  }};
  for (const auto& [signature, what] : kSignatures) {
    if (bytes.starts_with(signature)) fail("this is ", what);
  }
}

inline Record parse_record(ByteReader& reader) {
  Record record;
  const int id = reader.read<std::uint8_t>("the type");
  if (id > static_cast<int>(Element::Bool)) fail("this is not a tensor: there is no element type ", id);
  record.element = static_cast<Element>(id);
  if (const Index size = reader.read<std::uint32_t>("the element size"); size != about(record.element).size) {
    fail("this is not a tensor: the element size of ", about(record.element).name, " is given as ", size);
  }
  record.name = reader.take(reader.read<std::int32_t>("the name's length"), "the name");
  const int rank = reader.read<std::int32_t>("the rank");
  if (rank < 0 || rank > kMaxRank) fail("the rank is ", rank, "; it must be 0..", kMaxRank);
  for (int axis = 0; axis < rank; ++axis) record.shape.push_back(reader.read<std::int32_t>("the shape"));
  record.shape.check_limits();
  record.data = reader.take(record.bytes(), text("tensor ", quote(record.name), " of shape ", record.shape)).data();
  return record;
}

// The records point into `bytes`.
inline std::vector<Record> parse_records(std::string_view bytes, std::size_t at_most = SIZE_MAX) {
  if (bytes.starts_with(npy::kMagic)) return {npy::parse(bytes)};
  refuse_other_formats(bytes);
  std::vector<Record> records;
  ByteReader reader(bytes);
  // Some feature files end in zero bytes.
  while (records.size() < at_most && reader.rest().find_first_not_of('\0') != std::string_view::npos) {
    records.push_back(
        at_place(text("byte ", bytes.size() - reader.rest().size()), [&] { return parse_record(reader); }));
  }
  if (records.empty()) fail("it holds only zero bytes");
  return records;
}

inline std::vector<Record> read_records(const std::string& path, std::size_t at_most = SIZE_MAX) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::vector<Record> records = at_place(quote(path), [&] { return parse_records(file->bytes(), at_most); });
  for (Record& record : records) {
    if (!record.owner) record.owner = file;
  }
  return records;
}

inline Record read_tensor(const std::string& path) { return read_records(path, 1).front(); }

// A record's header is followed by its data, which may come in pieces.
class TensorWriter : public OutputFile {
 public:
  explicit TensorWriter(const std::string& path) : OutputFile(path), npy_(path.ends_with(".npy")) {}

  void begin(const std::string& name, Element element, const Shape& shape) {
    shape.check_limits();
    if (npy_) return write(npy::header(element, shape));
    std::string header{static_cast<char>(element)};
    const auto append = [&](Index number) { header += bytes_of(static_cast<std::int32_t>(number)); };
    append(about(element).size);
    append(std::ssize(name));
    header += name;
    append(shape.rank());
    for (const Index size : shape) append(size);
    write(header);
  }

  void add(const Record& record) {
    begin(record.name, record.element, record.shape);
    write({record.data, static_cast<std::size_t>(record.bytes())});
  }

 private:
  bool npy_;
};

inline void write_records(const std::string& path, const std::vector<Record>& records) {
  if (path.ends_with(".npy") && records.size() != 1) fail(quote(path), ": an .npy file holds exactly one array");
  TensorWriter file(path);
  for (const Record& record : records) file.add(record);
  file.commit();
}

}  // namespace marvin

// ==== net/attributes.hpp =============================================================================================
// The keys of a layer or a block. One list of them drives reading, checking and the reference page.

namespace marvin {

struct Rule {
  const char* doc = "";
  double min = -std::numeric_limits<double>::infinity();
  double max = std::numeric_limits<double>::infinity();
  const char* required = nullptr;  // An example, as JSON, for a key that has no default.
  const char* alias = nullptr;     // An older spelling.
};

class Attributes {
 public:
  struct Entry {
    std::string key;
    std::string kind;
    std::string default_value;  // As JSON.
    Rule rule;
    Names choices{};
  };

  // Without an object to read, it only collects the entries.
  explicit Attributes(const Json* object = nullptr, std::string owner = "")
      : object_(object), owner_(std::move(owner)) {}

  // For bool, integers, floating point, std::string, and vectors of them.
  template <class T>
  void add(const std::string& key, T& member, const Rule& rule) {
    const Json* json = enter({key, kind_of(member), json_of(member), rule});
    if (json) read(*json, member);
  }

  // `names` are in the order of the enumerators.
  template <class Enum>
  void choose(const std::string& key, Enum& member, const Names& names, const Rule& rule) {
    const Json* json = enter({key, "choice", json_string(names[static_cast<int>(member)]), rule, names});
    if (json) member = static_cast<Enum>(choice(single(*json)));
  }

  // Keys that real files carry and that change nothing.
  void ignore(const Names& keys) { known_.insert(known_.end(), keys.begin(), keys.end()); }

  const std::vector<Entry>& entries() const { return entries_; }

  Names warnings() const {
    Names lines;
    for (const Json& member : object_->items) {
      if (contains(known_, member.key)) continue;
      lines.push_back(text(member.place(), ": warning: ", owner_, " ignores the unknown key ", quote(member.key),
                           nearest_hint(member.key, known_)));
    }
    return lines;
  }

 private:
  const Json* enter(Entry entry) {
    const auto& [key, kind, default_value, rule, choices] = entries_.emplace_back(std::move(entry));
    known_.push_back(key);
    if (rule.alias) known_.emplace_back(rule.alias);
    if (!object_) return nullptr;
    const Json* json = object_->find(key);
    if (!json && rule.alias) json = object_->find(rule.alias);
    if (!json && rule.required) {
      fail(object_->place(), ": ", owner_, " needs ", quote(key), ", for example ", rule.required,
           unknown_key_like(key));
    }
    return json;
  }

  std::string unknown_key_like(const std::string& key) const {
    for (const Json& member : object_->items) {
      if (!contains(known_, member.key) && edit_distance(member.key, key) <= 2) return "; it has " + quote(member.key);
    }
    return "";
  }

  [[noreturn]] void refuse(const Json& json, const std::string& expected) const {
    fail(json.place(), ": ", owner_, ": ", quote(entries_.back().key), " must be ", expected, ", not ",
         json.described());
  }

  // A list in place of one value means its first element.
  const Json& single(const Json& json) const {
    const Json& first = json.kind == Json::Kind::List && !json.items.empty() ? json.items.front() : json;
    if (first.kind == Json::Kind::List || first.kind == Json::Kind::Object || first.kind == Json::Kind::Null) {
      refuse(first, "a plain value (" + entries_.back().kind + ")");
    }
    return first;
  }

  int choice(const Json& json) const {
    const Names& names = entries_.back().choices;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (same_letters(names[i], json.content)) return static_cast<int>(i);
    }
    refuse(json, "one of " + join(names));
  }

  double number(const Json& json, double lowest, double highest) const {
    const std::optional<double> value = parse_number(json.content);
    if (!value) refuse(json, "a number");
    lowest = greater(lowest, entries_.back().rule.min);
    highest = lesser(highest, entries_.back().rule.max);
    if (*value < lowest) refuse(json, "at least " + exact_text(lowest));
    if (*value > highest) refuse(json, "at most " + exact_text(highest));
    return *value;
  }

  void read(const Json& json, std::string& member) const { member = single(json).content; }

  void read(const Json& json, bool& member) const {
    const std::string& word = single(json).content;
    member = word == "true" || word == "1";
    if (!member && word != "false" && word != "0") refuse(single(json), "true or false");
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  void read(const Json& json, T& member) const {
    constexpr double kExactIntegers = 0x1p53;
    const auto largest = static_cast<double>(std::numeric_limits<T>::max());
    const double limit = std::is_integral_v<T> ? lesser(largest, kExactIntegers) : largest;
    const double value = number(single(json), -limit, limit);
    if (std::is_integral_v<T> && value != std::floor(value)) refuse(single(json), "a whole number");
    member = static_cast<T>(value);
  }

  // One value in place of a list is a list of one.
  template <class T>
  void read(const Json& json, std::vector<T>& member) const {
    member.clear();
    if (json.kind != Json::Kind::List) return read(json, member.emplace_back());
    for (const Json& item : json.items) {
      if (item.kind == Json::Kind::List) refuse(item, "a flat list of values");
      read(item, member.emplace_back());
    }
    if (member.empty() && entries_.back().rule.required) refuse(json, "at least one value");
  }

  template <class T>
  static std::string kind_of(const T& member) {
    if constexpr (std::is_same_v<T, bool>)
      return "boolean";
    else if constexpr (std::is_integral_v<T>)
      return "integer";
    else if constexpr (std::is_floating_point_v<T>)
      return "number";
    else if constexpr (std::is_same_v<T, std::string>)
      return "text";
    else
      return kind_of(std::remove_cvref_t<decltype(member[0])>{}) + " list";
  }

  template <class T>
  static std::string json_of(const T& member) {
    if constexpr (std::is_same_v<T, bool>) {
      return member ? "true" : "false";
    } else if constexpr (std::is_integral_v<T>) {
      return text(member);
    } else if constexpr (std::is_floating_point_v<T>) {
      return exact_text(member, std::chars_format::general);
    } else if constexpr (std::is_same_v<T, std::string>) {
      return json_string(member);
    } else {
      Names items;
      for (const auto& item : member) items.push_back(json_of(item));
      return '[' + join(items) + ']';
    }
  }

  const Json* object_;
  std::string owner_;
  std::vector<Entry> entries_;
  Names known_;
};

}  // namespace marvin

// ==== net/options.hpp ================================================================================================
// What a caller may choose beyond the net file, and where a run's messages go.

namespace marvin {

enum Phase : std::uint8_t { Training, Testing, TrainingTesting };

// The library prints nothing by itself. The command line passes a console that does.
struct Console {
  virtual ~Console() = default;
  virtual void result(const std::string& /*text*/) {}  // For scripts to read. It brings its own line ends.
  virtual void notice(const std::string& /*line*/) {}
  virtual void progress(const std::string& /*task*/, Index /*done*/, Index /*total*/, const std::string& /*detail*/) {}
  virtual bool stop_requested() { return false; }
};

class Ranks;

struct Options {
  std::vector<int> devices{};  // GPU numbers, or Device::kCpu. Empty: as the net file says.
  std::optional<std::uint64_t> seed{};
  bool fuse = true;
  bool deterministic = false;
  bool tf32 = false;                            // Lets float convolutions round their inputs, for tensor cores.
  Names overrides{};                            // Such as "train.max_iter=500".
  std::map<std::string, std::string> inputs{};  // Data responses, and the files that feed them.
  std::map<std::string, Shape> shapes{};        // Data responses, and the shapes of random data that feeds them.
  Names labels{};                               // Those of them that get zeros instead.
  std::shared_ptr<Console> console = std::make_shared<Console>();
  std::shared_ptr<Ranks> ranks{};  // The processes that train together. Null: this one alone.
};

}  // namespace marvin

// ==== base/threads.hpp ===============================================================================================
// One pool of worker threads, for loops on the host.

namespace marvin {

class Workers {
 public:
  using Body = std::function<void(Index begin, Index end)>;

  // Never destroyed: global nets may use it after main returns.
  static Workers& shared() {
    static auto* const workers = new Workers;
    return *workers;
  }

  int count() const { return count_; }

  // The caller works too, so loops may nest and several threads may call at once.
  void run(Index count, Index grain, const Body& body) {
    Loop loop{.body = &body, .count = count, .piece = greater(grain, divide_up(count, Index{4} * count_))};
    std::unique_lock lock(mutex_);
    open_.push_back(&loop);
    changed_.notify_all();
    while (loop.next < loop.count) run_piece(loop, lock);
    changed_.wait(lock, [&] { return loop.running == 0; });
    if (loop.error) std::rethrow_exception(loop.error);
  }

 private:
  struct Loop {
    const Body* body;
    Index count;
    Index piece;
    Index next = 0;
    int running = 0;
    std::exception_ptr error{};
  };

  Workers() {
    cpu_set_t allowed;
    count_ = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
    for (int i = 1; i < count_; ++i) std::thread([this] { serve(); }).detach();
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return !open_.empty(); });
      run_piece(*open_.front(), lock);
    }
  }

  void run_piece(Loop& loop, std::unique_lock<std::mutex>& lock) {
    const Index begin = loop.next;
    const Index end = loop.next = lesser(loop.count, begin + loop.piece);
    if (end == loop.count) std::erase(open_, &loop);
    ++loop.running;
    lock.unlock();
    std::exception_ptr error;
    try {
      (*loop.body)(begin, end);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) loop.error = error;
    if (--loop.running == 0 && loop.next == loop.count) changed_.notify_all();
  }

  int count_ = 1;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Loop*> open_;
};

// Calls body(begin, end) on pieces of 0..count-1. Fewer than `grain` turns are not worth waking a thread for.
inline void parallel_for(Index count, Index grain, const Workers::Body& body) {
  if (count > grain) {
    Workers::shared().run(count, greater<Index>(grain, 1), body);
  } else if (count > 0) {
    body(0, count);
  }
}

}  // namespace marvin

// ==== device/precision.hpp ===========================================================================================
// The pair of number types that -DDATATYPE picks.

#ifndef DATATYPE
#define DATATYPE 0
#endif

namespace marvin {

static_assert(DATATYPE >= 0 && DATATYPE <= 3, "DATATYPE is 0 (half), 1 (float), 2 (double) or 3 (bfloat16)");

// Responses, their gradients, and the weights that convolutions read.
using StorageT = std::tuple_element_t<DATATYPE, std::tuple<__half, float, double, __nv_bfloat16>>;

// Arithmetic, master weights, solver state, statistics and labels.
using ComputeT = std::conditional_t<std::is_same_v<StorageT, double>, double, float>;

inline constexpr Element kStorage = kElementOf<StorageT>;
inline constexpr Element kCompute = kElementOf<ComputeT>;
inline constexpr bool kMixedPrecision = kStorage != kCompute;

// Only half has too little range for plain gradients.
inline constexpr bool kScalesLoss = kStorage == Element::Half;

// For kStorage or kCompute.
constexpr ComputeT largest_number(Element element) {
  return element == Element::Half ? 65504 : std::numeric_limits<ComputeT>::max();
}

MARVIN_HOST_DEVICE inline ComputeT widen(StorageT value) { return static_cast<ComputeT>(value); }
MARVIN_HOST_DEVICE inline StorageT narrow(ComputeT value) { return static_cast<StorageT>(value); }

template <class T>
MARVIN_HOST_DEVICE bool is_finite(T value) {
  return value - value == 0;  // NOLINT(misc-redundant-expression): infinity and NaN both give NaN.
}

}  // namespace marvin

// ==== device/views.hpp ===============================================================================================
// How kernels see tensors: one number at a time, or in packs of eight channels.

namespace marvin {

// Division by a number that is fixed for a whole launch. The GPU has no instruction for it.
template <class Signed>
class DivisorOf {
 public:
  struct Result {
    Signed quotient;
    Signed remainder;
  };

  DivisorOf() = default;
  DivisorOf(Index value) : value_(static_cast<Signed>(value)), inverse_(~Unsigned{0} / greater<Signed>(value_, 1)) {}

  MARVIN_HOST_DEVICE operator Signed() const { return value_; }

  // For n >= 0. The estimate is at most one too small.
  MARVIN_HOST_DEVICE Result divide(Signed n) const {
    using Wide = std::conditional_t<sizeof(Signed) == 8, __uint128_t, std::uint64_t>;
    const auto estimate = static_cast<Signed>(static_cast<Wide>(static_cast<Unsigned>(n)) * inverse_ >> 8 * sizeof n);
    const Signed rest = n - estimate * value_;
    return rest < value_ ? Result{estimate, rest} : Result{estimate + 1, rest - value_};
  }

 private:
  using Unsigned = std::make_unsigned_t<Signed>;

  Signed value_ = 1;
  Unsigned inverse_ = ~Unsigned{0};
};

using Divisor = DivisorOf<Index>;
using AxisDivisor = DivisorOf<int>;

// Eight 16-bit numbers are the widest load of one thread, and the alignment that tensor cores need.
inline constexpr int kLanes = 8;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount % 16 == 0 ? 16 : alignof(T)) Lanes {
  T lane[kCount];

  MARVIN_HOST_DEVICE T& operator[](int i) { return lane[i]; }
  MARVIN_HOST_DEVICE const T& operator[](int i) const { return lane[i]; }

  MARVIN_HOST_DEVICE Lanes& operator+=(const Lanes& other) {
    MARVIN_UNROLL
    for (int i = 0; i < kCount; ++i) lane[i] += other[i];
    return *this;
  }

  MARVIN_HOST_DEVICE Lanes operator*(T factor) const {
    Lanes product = *this;
    MARVIN_UNROLL
    for (int i = 0; i < kCount; ++i) product[i] *= factor;
    return product;
  }
};

using Pack = Lanes<ComputeT, kLanes>;

#define MARVIN_EACH_LANE(lane) \
  MARVIN_UNROLL                \
  for (int lane = 0; lane < marvin::kLanes; ++lane)  // NOLINT(bugprone-macro-parentheses): it declares a name.

// A pack as memory holds it. Copying it as 16-byte words is what makes the compiler use one wide load.
template <class T>
struct alignas(16) StoredPack {
  uint4 words[sizeof(T) * kLanes / sizeof(uint4)];

  MARVIN_HOST_DEVICE Pack unpacked() const {
    const StoredPack whole = *this;
    T lanes[kLanes];
    memcpy(static_cast<void*>(lanes), whole.words, sizeof lanes);
    Pack pack;
    MARVIN_EACH_LANE(lane) pack[lane] = static_cast<ComputeT>(lanes[lane]);
    return pack;
  }

  MARVIN_HOST_DEVICE static StoredPack of(const Pack& pack) {
    T lanes[kLanes];
    MARVIN_EACH_LANE(lane) lanes[lane] = static_cast<T>(pack[lane]);
    StoredPack stored;
    memcpy(stored.words, lanes, sizeof lanes);
    return stored;
  }
};

template <class T>
MARVIN_HOST_DEVICE Pack load_pack(const T* data, Index pack) {
  return reinterpret_cast<const StoredPack<T>*>(data)[pack].unpacked();
}

template <class T>
MARVIN_HOST_DEVICE void store_pack(T* data, Index pack, const Pack& values) {
  reinterpret_cast<StoredPack<T>*>(data)[pack] = StoredPack<T>::of(values);
}

// Starts bringing a pack into the nearest cache, unless the tensor is absent.
MARVIN_HOST_DEVICE inline void prefetch([[maybe_unused]] const StorageT* data, [[maybe_unused]] Index pack) {
#ifdef __CUDA_ARCH__
  if (data) asm volatile("prefetch.global.L1 [%0];" ::"l"(data + pack * kLanes));
#endif
}

// Zeroes the padding lanes of the pack in `column`, for kernels that would turn a zero into something else.
MARVIN_HOST_DEVICE inline Pack trimmed(Pack pack, Index column, Index channels) {
  const auto real = static_cast<int>(channels - column * kLanes);
  MARVIN_EACH_LANE(lane) pack[lane] = lane < real ? pack[lane] : 0;
  return pack;
}

// The activations that other layers can apply in passing. NaN stays NaN.
enum class Rectifier : std::uint8_t { None, ReLU, ReLU6 };

MARVIN_HOST_DEVICE inline Pack rectified(Pack values, Rectifier rectifier) {
  if (rectifier != Rectifier::None) MARVIN_EACH_LANE(lane) values[lane] = values[lane] <= 0 ? 0 : values[lane];
  if (rectifier == Rectifier::ReLU6) MARVIN_EACH_LANE(lane) values[lane] = values[lane] >= 6 ? 6 : values[lane];
  return values;
}

// The gradient of a ReLU whose output is `gate`.
MARVIN_HOST_DEVICE inline Pack gated_by(const Pack& gate, Pack gradient) {
  MARVIN_EACH_LANE(lane) gradient[lane] = gate[lane] > 0 ? gradient[lane] : 0;
  return gradient;
}

// Where the numbers of a tensor are, whatever its layout.
struct Strides {
  Index item = 0;
  Index channel = 0;
  Index position = 0;

  MARVIN_HOST_DEVICE Index operator()(Index n, Index c, Index p) const { return n * item + c * channel + p * position; }
};

// A kernel's parameter types tell the planner what it reads and writes. An absent tensor gives a false view.

// Reads StorageT or ComputeT numbers: by offset in a dense tensor, or by item, channel and position in any.
struct In {
  const void* data = nullptr;
  Strides strides{};
  bool wide = false;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE ComputeT operator[](Index i) const {
    return wide ? static_cast<const ComputeT*>(data)[i] : widen(static_cast<const StorageT*>(data)[i]);
  }
  MARVIN_HOST_DEVICE ComputeT operator()(Index n, Index c, Index p) const { return (*this)[strides(n, c, p)]; }
};

// Writes them, each exactly once. To a gradient that another consumer has begun, it adds.
struct Out {
  void* data = nullptr;
  Strides strides{};
  bool wide = false;
  bool adds = false;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE void put(Index i, ComputeT value) const {
    if (adds) value += In{data, strides, wide}[i];
    if (wide) {
      static_cast<ComputeT*>(data)[i] = value;
    } else {
      static_cast<StorageT*>(data)[i] = narrow(value);
    }
  }
  MARVIN_HOST_DEVICE void put(Index n, Index c, Index p, ComputeT value) const { put(strides(n, c, p), value); }

  // The first `count` lanes, `step` apart, to a tensor that is not a gradient.
  MARVIN_HOST_DEVICE void put_spaced(Index first, int step, const Pack& values, int count) const {
    const auto store = [&](auto* start) {
      MARVIN_EACH_LANE(lane) {
        if (lane < count) start[lane * step] = values[lane];
      }
    };
    wide ? store(static_cast<ComputeT*>(data) + first) : store(static_cast<StorageT*>(data) + first);
  }
};

// The same for packed tensors, indexed by pack.
struct PackIn {
  const StorageT* data = nullptr;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE Pack operator[](Index pack) const { return load_pack(data, pack); }

  // Not yet converted, so that nothing waits for the load.
  MARVIN_HOST_DEVICE StoredPack<StorageT> stored(Index pack) const {
    return reinterpret_cast<const StoredPack<StorageT>*>(data)[pack];
  }
};

struct PackOut {
  StorageT* data = nullptr;
  bool adds = false;

  MARVIN_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  MARVIN_HOST_DEVICE void put(Index pack, Pack values) const {
    if (adds) values += load_pack(data, pack);
    store_pack(data, pack, values);
  }

  MARVIN_HOST_DEVICE void put(Index pack, const StoredPack<StorageT>& stored) const {
    if (adds) return put(pack, stored.unpacked());
    reinterpret_cast<StoredPack<StorageT>*>(data)[pack] = stored;
  }
};

}  // namespace marvin

// ==== device/launch.hpp ==============================================================================================
// The three loops that run all arithmetic, on either processor: each cell, each row by a team, and column sums.

namespace marvin {

inline constexpr int kBlockThreads = 256;

// The extent of a loop. Neighbouring columns should be neighbours in memory.
struct Grid {
  Index rows;
  Index columns = 1;

  Index count() const { return rows * columns; }
};

struct Cell {
  Index row;
  Index column;
  Index index;  // row * columns + column

  MARVIN_HOST_DEVICE operator Index() const { return index; }
};

// The threads that share one row: `for (Index c = team.member; c < columns; c += team.size)`. On the CPU, one.
struct Team {
  Index row;
  int member = 0;
  int size = 1;

  // Every member must call these, and every member gets the result.
  template <class T>
  MARVIN_HOST_DEVICE T sum(T value) const {
    return combined(value, [](T a, T b) { return a + b; });
  }

  template <class T>
  MARVIN_HOST_DEVICE T max(T value) const {
    return combined(value, [](T a, T b) { return greater(a, b); });
  }

  // A team is part of a warp, or a whole block.
  template <class T, class Combine>
  MARVIN_HOST_DEVICE T combined(T value, [[maybe_unused]] Combine combine) const {
#ifdef __CUDA_ARCH__
    const int in_warp = lesser(size, 32);
    const unsigned members = 0xffffffffU >> (32 - in_warp) << (threadIdx.x % 32 - member % 32);
    for (int distance = in_warp / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(members, value, distance));
    if (size <= 32) return value;
    __shared__ T of_warp[kBlockThreads / 32];
    __syncthreads();
    if (member % 32 == 0) of_warp[member / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < kBlockThreads / 32; ++warp) value = combine(value, of_warp[warp]);
#endif
    return value;
  }
};

template <class Total>
struct Summed {
  Index column;
  Total total;
};

inline constexpr int kSumBlocksAtOnce = 4;  // On one multiprocessor.
inline constexpr Index kCellsPerThreadTask = 4096;

// How column sums are shared out: a block takes `width` columns and every `chunks`-th band of rows.
struct SumPlan {
  Grid grid;
  int width;
  Index tiles;
  Index chunks;

  SumPlan(Grid extent, const Device& device) : grid(extent) {
    constexpr Index kWidest = 16;
    constexpr Index kFewestRowsPerThread = 4;
    width = static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(lesser(grid.columns, kWidest))));
    if (grid.columns % width != 0 && grid.columns > kWidest) width /= 2;
    tiles = divide_up(grid.columns, width);
    // On the CPU the count must not depend on the machine, or neither would the rounding.
    const Index blocks = device.is_gpu() ? kSumBlocksAtOnce * device.properties().multiProcessorCount : 32;
    const Index most_useful = divide_up(grid.rows, kBlockThreads / width * kFewestRowsPerThread);
    chunks = greater<Index>(1, lesser(most_useful, blocks / tiles));
  }

  Index blocks() const { return tiles * chunks; }
};

#ifdef __CUDACC__

// Lets the next kernel in a graph start up while this one runs. It waits here until its own inputs are complete.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline Index thread_index() { return Index{blockIdx.x} * kBlockThreads + threadIdx.x; }

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    each_kernel(Index count, Divisor columns, const __grid_constant__ Kernel kernel) {
  const Index index = thread_index();
  const auto [row, column] = columns.divide(index);
  await_inputs();
  if (index < count) kernel(Cell{row, column, index});
}

template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads)
    team_kernel(Index rows, int shift, const __grid_constant__ Kernel kernel) {
  const Team team{thread_index() >> shift, static_cast<int>(threadIdx.x) & ((1 << shift) - 1), 1 << shift};
  await_inputs();
  if (team.row < rows) kernel(team);
}

// Adds up the threads of a block that have the same column. The first `width` threads get the totals.
template <class T, int kCount>
__device__ void add_across_block(Lanes<T, kCount>& total, int width) {
  constexpr int kWarps = kBlockThreads / 32;
  __shared__ Lanes<T, kCount> of_warp[kWarps][16];
  for (int distance = 16; distance >= width; distance /= 2) {
    MARVIN_UNROLL
    for (int i = 0; i < kCount; ++i) total[i] += __shfl_xor_sync(0xffffffffU, total[i], distance);
  }
  if (static_cast<int>(threadIdx.x % 32) < width) of_warp[threadIdx.x / 32][threadIdx.x % 32] = total;
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= width) return;
  for (int warp = 1; warp < kWarps; ++warp) total += of_warp[warp][threadIdx.x];
}

// Of each group of blocks, the one that ends last adds the others' sums, in a fixed order, so the result is repeatable.
// kInFlight terms are computed with no branch between them, so that their loads overlap.
template <int kInFlight, class Term, class Finish, class Total>
__global__ void __launch_bounds__(kBlockThreads, kSumBlocksAtOnce)
    sum_kernel(SumPlan plan, Total* partials, unsigned* arrivals, const __grid_constant__ Term term,
               const __grid_constant__ Finish finish) {
  const int depth = kBlockThreads / plan.width;
  const int level = static_cast<int>(threadIdx.x) / plan.width;
  const Index column = Index{blockIdx.x} * plan.width + threadIdx.x % plan.width;
  const bool inside = column < plan.grid.columns;
  await_inputs();

  // From the last row up: that end is still in the cache, and the next pass starts at the other.
  const Index step = plan.chunks * depth;
  const auto term_of = [&](Index row) { return term(Cell{row, column, row * plan.grid.columns + column}); };
  Index row = inside ? plan.grid.rows - 1 - (Index{blockIdx.y} * depth + level) : -1;
  Total total{};
  for (; row >= (kInFlight - 1) * step; row -= kInFlight * step) {
    MARVIN_UNROLL
    for (int i = 0; i < kInFlight; ++i) total += term_of(row - i * step);
  }
#pragma unroll 1
  for (; kInFlight > 1 && row >= 0; row -= step) total += term_of(row);
  add_across_block(total, plan.width);

  // Groups join groups of groups. Each thread reads just two sums, as a long loop here would idle the whole card.
  const auto chunks = static_cast<int>(plan.chunks);
  for (int round = 0, spacing = 1, own = blockIdx.y; spacing < chunks; ++round, spacing *= 2 * depth) {
    const int first = own & -(spacing * 2 * depth);
    const unsigned others = lesser(2 * depth, (chunks - first - 1) / spacing + 1) - 1;
    if (others == 0) continue;
    if (inside && level == 0) partials[own * plan.grid.columns + column] = total;
    if (threadIdx.x < 32) __threadfence(), __syncwarp();
    unsigned* arrived = &arrivals[Index{blockIdx.x} * chunks + first + round];
    if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(arrived, others) == others)) return;
    __threadfence();
    const auto partial = [&](unsigned member) {
      return inside && member <= others ? partials[(first + member * spacing) * plan.grid.columns + column] : Total{};
    };
    total = partial(level);
    total += partial(level + depth);
    add_across_block(total, plan.width);
    own = first;
  }
  if (inside && level == 0) finish(Summed<Total>{column, total});
}

inline unsigned blocks_for(Index threads) { return static_cast<unsigned>(divide_up(threads, kBlockThreads)); }
inline void check_launch() { check(cudaGetLastError(), "launching a kernel"); }

#endif

// Calls kernel(Cell) for every cell.
template <class Kernel>
void launch_each([[maybe_unused]] const Queue& queue, Grid grid, const Kernel& kernel) {
#ifdef __CUDACC__
  if (queue.device->is_gpu()) {
    each_kernel<<<blocks_for(grid.count()), kBlockThreads, 0, queue.stream>>>(grid.count(), grid.columns, kernel);
    return check_launch();
  }
#endif
  parallel_for(grid.count(), kCellsPerThreadTask, [&](Index begin, Index end) {
    for (Cell cell{begin / grid.columns, begin % grid.columns, begin}; cell.index != end; ++cell.index) {
      kernel(cell);
      if (++cell.column == grid.columns) ++cell.row, cell.column = 0;
    }
  });
}

// Calls kernel(Team) for every row, with a team whose size suits the number of columns.
template <class Kernel>
void launch_teams([[maybe_unused]] const Queue& queue, Grid grid, const Kernel& kernel) {
#ifdef __CUDACC__
  if (queue.device->is_gpu()) {
    constexpr Index kEnoughThreads = 1 << 17;
    int shift = 0;
    while (shift < 5 && (1 << shift) < grid.columns && (grid.rows << shift) < kEnoughThreads) ++shift;
    if (grid.columns >= kBlockThreads && grid.rows * kBlockThreads <= kEnoughThreads)
      shift = std::countr_zero(unsigned{kBlockThreads});
    team_kernel<<<blocks_for(grid.rows << shift), kBlockThreads, 0, queue.stream>>>(grid.rows, shift, kernel);
    return check_launch();
  }
#endif
  parallel_for(grid.rows, kCellsPerThreadTask / grid.columns, [&](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) kernel(Team{row});
  });
}

// Adds term(Cell), which returns Lanes, down each column, then calls finish(Summed).
// `partials` holds chunks * columns totals. `arrivals` holds a zero per block, and is left so.
template <int kInFlight = 1, class Term, class Finish, class Total>
void launch_sums([[maybe_unused]] const Queue& queue, const SumPlan& plan, Total* partials,
                 [[maybe_unused]] unsigned* arrivals, const Term& term, const Finish& finish) {
#ifdef __CUDACC__
  if (queue.device->is_gpu()) {
    const dim3 blocks(static_cast<unsigned>(plan.tiles), static_cast<unsigned>(plan.chunks));
    sum_kernel<kInFlight><<<blocks, kBlockThreads, 0, queue.stream>>>(plan, partials, arrivals, term, finish);
    return check_launch();
  }
#endif
  constexpr Index kRowsPerSubtotal = 256;  // Adding millions of terms to one float would lose the later ones.
  const Index rows = plan.grid.rows;
  const Index columns = plan.grid.columns;
  const Index chunk_rows = divide_up(rows, plan.chunks);
  parallel_for(plan.chunks * columns, kCellsPerThreadTask / chunk_rows, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index column = task % columns;
      const Index stop = lesser(rows, (task / columns + 1) * chunk_rows);
      partials[task] = {};
      for (Index first = task / columns * chunk_rows; first < stop; first += kRowsPerSubtotal) {
        Total subtotal{};
        for (Index row = first; row < lesser(stop, first + kRowsPerSubtotal); ++row) {
          subtotal += term(Cell{row, column, row * columns + column});
        }
        partials[task] += subtotal;
      }
    }
  });
  for (Index column = 0; column < columns; ++column) {
    for (Index chunk = 1; chunk < plan.chunks; ++chunk) partials[column] += partials[chunk * columns + column];
    finish(Summed<Total>{column, partials[column]});
  }
}

}  // namespace marvin

// ==== graph/value.hpp ================================================================================================
// A tensor of a running net: its shape, its layout in memory, and what the planner knows of it.

namespace marvin {

struct Layer;
struct Parameter;
struct Source;

enum class Layout : std::uint8_t {
  Dense,   // Channel-first, as in files.
  Packed,  // Channels-last StorageT, the channels padded with zeros to whole packs.
  Any,     // Only as a layer's wish.
};

struct Format {
  Shape shape;
  Element element = kStorage;
  Layout layout = Layout::Dense;
  Index pitch = 0;        // Packed: the channels with their padding.
  Index spare_items = 0;  // Zero filters that pad the output channels of a convolution.

  static Format dense(Shape shape, Element element = kStorage) { return {std::move(shape), element}; }
  static Format packed(const Shape& shape, Element element = kStorage) {
    return {shape, element, Layout::Packed, round_up(shape.channels(), kLanes)};
  }
  // Room for `count` of any plain type, for a kernel to take as a pointer.
  template <class T>
  static Format array(Index count) {
    return dense({count, sizeof(T)}, Element::UInt8);
  }

  bool is_packed() const { return layout == Layout::Packed; }
  Index stored_channels() const { return is_packed() ? pitch : shape.channels(); }
  Index stored_item_size() const { return stored_channels() * shape.positions(); }
  Index stored_count() const { return (shape.items() + spare_items) * stored_item_size(); }
  Index bytes() const { return stored_count() * about(element).size; }

  Strides strides() const {
    return is_packed() ? Strides{stored_item_size(), 1, pitch} : Strides{stored_item_size(), shape.positions(), 1};
  }

  // Of a packed tensor: a row per position, a column per pack.
  Grid packs() const { return {shape.items() * shape.positions(), pitch / kLanes}; }
};

// The cells of the net's input that one position of a response depends on, per spatial axis.
struct Field {
  double size = 1;
  double gap = 1;
  double offset = 0;
};

// Makes `field` cover `other` too. Where their positions do not step alike, no one extent describes both.
inline void widen_field(std::vector<Field>& field, const std::vector<Field>& other) {
  const auto step_alike = [](const Field& a, const Field& b) { return a.gap == b.gap; };
  if (!std::equal(field.begin(), field.end(), other.begin(), other.end(), step_alike)) field.clear();
  for (std::size_t axis = 0; axis < field.size(); ++axis) {
    Field& own = field[axis];
    const double end = greater(own.offset + own.size, other[axis].offset + other[axis].size);
    own.offset = lesser(own.offset, other[axis].offset);
    own.size = end - own.offset;
  }
}

struct Value : Format {
  std::string name;

  // Its place in the graph.
  Layer* producer = nullptr;
  std::vector<Layer*> consumers{};
  Parameter* parameter = nullptr;
  const Source* source = nullptr;  // The data layer whose items its rows stand for.
  std::vector<Field> field{};      // Empty where no such extent exists.
  bool constant = false;           // It changes only when weights are loaded.
  bool rectified = false;          // It ends in a fused ReLU, whose gradient its consumers may apply.
  Value* bias = nullptr;           // What its producer added to every row, whose gradient its consumer may sum.

  bool needs_gradient = false;
  Value* gradient = nullptr;

  // Of a gradient, while backward steps are made.
  bool is_gradient = false;
  bool begun = false;  // Further writers add to it.
  bool gated = false;  // It is already zero wherever the rectified value is.

  // Its memory is part of another value, or its own if it is lasting, or else part of the arena.
  Value* base = nullptr;
  Index offset = 0;
  bool lasting = false;
  std::function<void(const Device&, Value&)> initialise{};  // Otherwise it starts as zeros.
  Memory memory{};
  char* start = nullptr;

  Value(Format format = {}, std::string label = "") : Format(std::move(format)), name(std::move(label)) {}

  void set(const Format& format) { static_cast<Format&>(*this) = format; }
  Value& root() { return base ? base->root() : *this; }
  char* address() const { return base ? base->address() + offset : start; }

  template <class T>
  T* data() const {
    return reinterpret_cast<T*>(address());
  }

  In in() const { return {address(), strides(), element != kStorage}; }
  Out out() const { return {address(), strides(), element != kStorage}; }

  void allocate(const Device& device) {
    if (!lasting || start) return;
    memory = device.allocate(bytes());
    start = memory.get();
    if (initialise) std::exchange(initialise, nullptr)(device, *this);
  }
};

// For small values that the host reads or sets whole.
template <class T>
T fetch(const Device& device, const Value& value) {
  T content;
  device.copy(&content, value.address(), sizeof content);
  return content;
}

template <class T>
void send(const Device& device, const Value& value, const T& content) {
  device.copy(value.address(), &content, sizeof content);
}

}  // namespace marvin

// ==== graph/layer.hpp ================================================================================================
// What a layer owes the framework, and the registry of layer types.

namespace marvin {

class Graph;
class Steps;
struct LayerEntry;

// A layer of a net file that has several outputs becomes one of these per output. They share their parameters.
struct Layer {
  const LayerEntry* entry = nullptr;
  int share = 0;           // Which of the entry's outputs this is for.
  std::vector<Value*> in;  // The inputs, then the parameters. An optional one that is absent is null.
  std::vector<Value*> out;

  virtual ~Layer() = default;

  virtual void describe(Attributes& /*attributes*/) {}

  // The layout that input `i` is converted to before connect().
  virtual Layout wants(std::size_t /*i*/) const { return Layout::Dense; }

  // Checks the inputs, declares parameters, and sets each output's format. An output starts as a copy of in[0]'s.
  virtual void connect(Graph& /*graph*/) {}

  // Neither computes anything: they list the steps that every batch will run.
  virtual void forward(Steps& steps) = 0;
  virtual void backward(Steps& /*steps*/) {}

  // Responses that it reads as the previous batch left them, which must therefore be kept.
  virtual Names feedback() const { return {}; }

  // True if all that it does with its input is to store it as StorageT.
  virtual bool narrows_input() const { return false; }

  // True if, in testing, it needs to run only after weights are loaded.
  virtual bool rearranges_weights() const { return false; }

  // Multiplications and additions in forward, where they are worth counting.
  virtual double flops() const { return 0; }
};

struct LayerType {
  static constexpr int kAny = 1 << 20;

  enum class Outputs : std::uint8_t {
    Each,  // The inputs are shared out evenly, and each share gives one output.
    None,
    Many,  // One instance sees all inputs and all outputs.
  };

  const char* doc = "";
  int min_inputs = 1;
  int max_inputs = 1;
  Outputs outputs = Outputs::Each;
  Phase phase = TrainingTesting;
  std::unique_ptr<Layer> (*make)() = nullptr;
};

inline std::map<std::string, LayerType>& layer_types() {
  static auto* const types = new std::map<std::string, LayerType>;  // Outlives global nets.
  return *types;
}

// `inline const Register<Scale> kScale{"Scale", {.doc = "..."}};` lets net files say "type": "Scale".
template <class L>
struct Register {
  Register(const char* name, LayerType type) noexcept {
    type.make = []() -> std::unique_ptr<Layer> { return std::make_unique<L>(); };
    layer_types()[name] = type;
  }
};

// One object of the "layers" list.
struct LayerEntry {
  const Json* json = nullptr;
  const LayerType* type = nullptr;
  std::string type_name;
  std::string name;
  Names in;
  Names out;
  Phase phase = TrainingTesting;
  bool train_me = true;
  int index = 0;

  std::string owner() const { return text(type_name, " layer ", quote(name)); }
  std::string place() const { return json->place() + ": " + owner(); }
  bool runs_in(Phase current) const { return phase == current || phase == TrainingTesting; }
  bool is_data() const { return type->max_inputs == 0 && type->outputs == LayerType::Outputs::Many; }

  void describe(Attributes& attributes) {
    attributes.add("type", type_name, {.doc = "One of the types below.", .required = "\"Convolution\""});
    attributes.add("name", name, {.doc = "Starts the names of its parameters.", .required = "\"conv1\""});
    attributes.add("in", in, {.doc = "The responses that it reads."});
    attributes.add("out", out, {.doc = "The responses that it writes. One may be an input too."});
    attributes.choose("phase", phase, {"Training", "Testing", "TrainingTesting"}, {.doc = "When it runs."});
    attributes.add("train_me", train_me, {.doc = "False freezes its parameters."});
  }

  std::unique_ptr<Layer> instantiate(Attributes& attributes) const {
    std::unique_ptr<Layer> layer = type->make();
    layer->entry = this;
    layer->describe(attributes);
    return layer;
  }

  std::unique_ptr<Layer> instantiate() const {
    Attributes attributes(json, owner());
    return instantiate(attributes);
  }
};

}  // namespace marvin

// ==== net/settings.hpp ===============================================================================================
// The "train" and "test" blocks of a net file, and the settings that every parameter has.

namespace marvin {

// The learning rate as a function of the iteration. Plain data: it is evaluated on the device.
struct Schedule {
  enum class Policy : std::uint8_t { Fixed, Step, Exp, Inv, Poly, Sigmoid, Multistep, Cosine };

  Policy policy = Policy::Inv;
  double base = 0.01;
  double gamma = 0.0001;
  double power = 0.75;
  Index step_size = 100000;
  Index warmup = 0;
  Index max_iter = 10000;

  // `milestones` are the values of "stepvalue".
  MARVIN_HOST_DEVICE double rate(Index iteration, const Index* milestones, Index milestone_count) const {
    Index passed = 0;
    for (Index i = 0; i < milestone_count; ++i) passed += milestones[i] <= iteration;
    const double ramp = iteration < warmup ? static_cast<double>(iteration + 1) / static_cast<double>(warmup) : 1;
    return base * ramp * decay(iteration, passed);
  }

  MARVIN_HOST_DEVICE double decay(Index iteration, Index milestones_passed) const {
    constexpr double kPi = 3.141592653589793;
    const auto i = static_cast<double>(iteration);
    const auto period = static_cast<double>(step_size);
    const double done = i / static_cast<double>(max_iter);
    switch (policy) {
      case Policy::Step: return std::pow(gamma, std::floor(i / period));
      case Policy::Exp: return std::pow(gamma, i);
      case Policy::Inv: return std::pow(1 + gamma * i, -power);
      case Policy::Poly: return std::pow(1 - done, power);
      case Policy::Sigmoid: return 1 / (1 + std::exp(-gamma * (i - period)));
      case Policy::Multistep: return std::pow(gamma, static_cast<double>(milestones_passed));
      case Policy::Cosine: return (1 + std::cos(kPi * done)) / 2;
      default: return 1;
    }
  }
};

struct Optimizer {
  enum class Kind : std::uint8_t { SGD, NAG, AdaGrad, RMSprop, AdaDelta, Adam, AdamW };
  enum class Regularizer : std::uint8_t { L2, L1 };

  Kind kind = Kind::SGD;
  Regularizer regularizer = Regularizer::L2;
  double momentum = 0.9;
  double momentum2 = 0.999;
  double delta = 1e-8;
  double rms_decay = 0.98;
  double weight_decay = 0.0005;
  double clip = 0;

  static Names names() { return {"SGD", "NAG", "AdaGrad", "RMSprop", "AdaDelta", "Adam", "AdamW"}; }
  std::string name() const { return names()[static_cast<std::size_t>(kind)]; }
  MARVIN_HOST_DEVICE bool is_adam() const { return kind == Kind::Adam || kind == Kind::AdamW; }
  bool has_second_state() const { return is_adam() || kind == Kind::AdaGrad || kind == Kind::AdaDelta; }
};

// What both blocks have.
struct RunSettings {
  std::vector<int> gpus{0};
  Index seed = -1;
  Index display_iter = 1;
  bool debug_mode = false;

  void describe(Attributes& attributes) {
    attributes.add("GPU", gpus, {.doc = "The GPUs to use. Testing takes the first.", .min = 0});
    attributes.add("seed", seed, {.doc = "Fixes every random draw; -1 draws a seed and prints it.", .min = -1});
    attributes.add("display_iter", display_iter, {.doc = "Iterations between progress lines; 0 for none."});
    attributes.add("debug_mode", debug_mode, {.doc = "Prints the time of each step and the size of its numbers."});
  }
};

struct TrainSettings : RunSettings {
  std::string path;
  Optimizer optimizer;
  Schedule schedule;
  std::vector<Index> milestones;
  Index train_iter = 1;
  Index snapshot_iter = 5000;
  Index test_iter = 100;
  Index test_interval = 500;

  TrainSettings() { display_iter = 100; }

  void describe(Attributes& attributes) {
    attributes.add("path", path, {.doc = "The start of every output's name.", .required = "\"runs/net\""});
    attributes.choose("solver", optimizer.kind, Optimizer::names(),
                      {.doc = "The update rule. AdamW applies the decay outside the moments."});
    attributes.choose("regularizer", optimizer.regularizer, {"L2", "L1"}, {.doc = "The form of weight decay."});
    attributes.add("momentum", optimizer.momentum,
                   {.doc = "Also AdaDelta's decay and Adam's first beta.", .min = 0, .max = 1});
    attributes.add("momentum2", optimizer.momentum2, {.doc = "Adam's second beta.", .min = 0, .max = 1});
    attributes.add("delta", optimizer.delta, {.doc = "Epsilon of the adaptive solvers.", .min = 1e-30});
    attributes.add("rms_decay", optimizer.rms_decay, {.doc = "RMSprop's decay.", .min = 0, .max = 1});
    attributes.add("weight_decay", optimizer.weight_decay, {.doc = "The factor of the regularizer.", .min = 0});
    attributes.add("clip_gradients", optimizer.clip,
                   {.doc = "Scales all gradients down to this L2 norm at most; 0 for no limit.", .min = 0});
    attributes.add("base_lr", schedule.base, {.doc = "The learning rate that the policy starts from.", .min = 0});
    attributes.choose("lr_policy", schedule.policy,
                      {"LR_fixed", "LR_step", "LR_exp", "LR_inv", "LR_poly", "LR_sigmoid", "LR_multistep", "LR_cosine"},
                      {.doc = "How the rate changes."});
    attributes.add("lr_gamma", schedule.gamma, {.doc = "For LR_step, LR_exp, LR_inv, LR_sigmoid and LR_multistep."});
    attributes.add("lr_power", schedule.power, {.doc = "For LR_inv and LR_poly."});
    attributes.add("lr_stepsize", schedule.step_size, {.doc = "For LR_step and LR_sigmoid.", .min = 1});
    attributes.add("stepvalue", milestones, {.doc = "The iterations at which LR_multistep steps.", .min = 0});
    attributes.add("warmup_iter", schedule.warmup, {.doc = "Iterations over which the rate rises linearly.", .min = 0});
    attributes.add("max_iter", schedule.max_iter, {.doc = "The number of updates.", .min = 0});
    attributes.add("train_iter", train_iter, {.doc = "Batches whose gradients are summed for one update.", .min = 1});
    attributes.add("snapshot_iter", snapshot_iter, {.doc = "Iterations between snapshots; 0 for none.", .min = 0});
    attributes.add("test_iter", test_iter, {.doc = "Batches in each test during training; 0 for no tests."});
    attributes.add("test_interval", test_interval, {.doc = "Iterations between those tests; 0 for none.", .min = 0});
    RunSettings::describe(attributes);
    attributes.ignore({"GPU_solver", "snapshot_prefix"});
  }
};

struct ParameterSettings {
  enum class Filler : std::uint8_t { Xavier, Gaussian, Constant, Uniform, Kaiming };

  Filler filler = Filler::Xavier;
  double filler_param = 0;
  double lr_mult = 1;
  double decay_mult = 1;

  void describe(Attributes& attributes, const std::string& prefix) {
    attributes.choose(prefix + "_filler", filler, {"Xavier", "Gaussian", "Constant", "Uniform", "Kaiming"},
                      {.doc = "How it starts."});
    attributes.add(prefix + "_filler_param", filler_param,
                   {.doc = "Gaussian's deviation, Constant's value or Uniform's bound."});
    attributes.add(prefix + "_lr_mult", lr_mult, {.doc = "Multiplies the learning rate.", .min = 0});
    attributes.add(prefix + "_decay_mult", decay_mult, {.doc = "Multiplies the weight decay.", .min = 0});
  }
};

}  // namespace marvin

// ==== net/net_file.hpp ===============================================================================================
// A net file, read and checked as far as that is possible without its data.

namespace marvin {

class NetFile {
 public:
  static constexpr Index kMaxBytes = 64 << 20;
  static constexpr Index kMaxLayers = 100'000;

  NetFile(const std::string& path, const Options& options) : NetFile(path, MappedFile(path).bytes(), options) {}

  NetFile(std::string path, std::string_view content, const Options& options)
      : path_(std::move(path)), console_(options.console) {
    if (std::ssize(content) > kMaxBytes)
      fail(quote(path_), " is larger than a net file's limit of ", bytes_text(kMaxBytes));
    root_ = JsonParser(content, printable(path_)).parse();
    const Json* list = root_.find("layers");
    if (!list || list->kind != Json::Kind::List || list->items.empty()) {
      fail((list ? *list : root_).place(), ": a net file is an object with a list of \"layers\"");
    }
    if (std::ssize(list->items) > kMaxLayers) fail(list->place(), ": more layers than the limit of ", kMaxLayers);
    for (const char* name : {"train", "test"}) ensure_block(name);
    for (const std::string& assignment : options.overrides) override(assignment);

    Attributes top(&root_, "the net file");
    top.ignore({"train", "test", "layers", "name", "comment"});
    warn(top);
    for (const Json& json : root_.find("layers")->items) layers_.push_back(read_layer(json));
  }

  // The entries point into the parsed text.
  NetFile(const NetFile&) = delete;
  NetFile& operator=(const NetFile&) = delete;

  const std::string& path() const { return path_; }
  const std::vector<LayerEntry>& layers() const { return layers_; }
  bool has_output_path() const { return root_.find("train")->find("path") != nullptr; }

  // A block is read only by the commands that use it.
  template <class Settings>
  Settings block(const char* name) const {
    Settings settings;
    Attributes attributes(root_.find(name), text("the ", quote(name), " block"));
    settings.describe(attributes);
    warn(attributes);
    return settings;
  }

  // An input's name is relative to the working directory or, when it is not there, to the net file.
  std::string locate(const std::string& name) const {
    const std::string beside = std::filesystem::path(folder_of(path_)) / name;
    return !name.empty() && !file_exists(name) && file_exists(beside) ? beside : name;
  }

  // Every text in the layers that names an existing file, whether or not this command reads it.
  Names files_named() const {
    Names files{path_};
    const auto consider = [&](const Json& value) {
      if (value.kind == Json::Kind::String) files.push_back(locate(value.content));
    };
    for (const LayerEntry& layer : layers_) {
      for (const Json& member : layer.json->items) {
        if (!member.key.starts_with("file") && member.key != "map2char") continue;
        consider(member);
        for (const Json& item : member.items) consider(item);
      }
    }
    return files;
  }

 private:
  void warn(const Attributes& attributes) const {
    for (const std::string& line : attributes.warnings()) console_->notice(line);
  }

  void ensure_block(const char* name) {
    if (!root_.find(name))
      root_.items.push_back({Json::Kind::Object, name, "", {}, root_.source, root_.line, root_.column});
    const Json& block = *root_.find(name);
    if (block.kind != Json::Kind::Object)
      fail(block.place(), ": ", quote(name), " must be an object, not ", block.described());
  }

  // "owner.key=value", where the owner is a block or every layer of that name.
  void override(const std::string& assignment) {
    const std::string place = "--set " + printable(assignment);
    const std::size_t equals = assignment.find('=');
    const std::size_t dot = assignment.rfind('.', equals);
    if (equals == std::string::npos || dot == std::string::npos)
      fail(place, ": expected LAYER.KEY=VALUE or train.KEY=VALUE");
    const std::string owner = assignment.substr(0, dot);
    Json value = override_value(assignment.substr(equals + 1), place);
    value.key = assignment.substr(dot + 1, equals - dot - 1);

    if (owner == "train" || owner == "test") return root_.find(owner)->items.push_back(value);
    Names owners{"train", "test"};
    for (Json& layer : root_.find("layers")->items) {
      const Json* name = layer.find("name");
      if (name && owners.emplace_back(name->content) == owner) layer.items.push_back(value);
    }
    if (!contains(owners, owner)) fail(place, ": no layer is named ", quote(owner), nearest_hint(owner, owners));
  }

  // Attributes read numbers and booleans from text too, so a bare value needs no parsing.
  static Json override_value(const std::string& written, const std::string& place) {
    if (written.starts_with('[') || written.starts_with('"')) return JsonParser(written, place).parse();
    const auto source = std::make_shared<const std::string>(place);
    if (written.find(',') == std::string::npos) return {Json::Kind::String, "", written, {}, source};
    Json list{Json::Kind::List, "", "", {}, source};
    for (const std::string& piece : split(written)) list.items.push_back({Json::Kind::String, "", piece, {}, source});
    return list;
  }

  static const std::pair<const std::string, LayerType>& type_of(const Json& layer) {
    if (layer.kind != Json::Kind::Object) fail(layer.place(), ": a layer must be an object, not ", layer.described());
    const Json* type = layer.find("type");
    if (!type) fail(layer.place(), ": this layer has no \"type\"");
    Names known;
    for (const auto& entry : layer_types()) {
      if (same_letters(known.emplace_back(entry.first), type->content)) return entry;
    }
    fail(type->place(), ": unknown layer type ", type->described(), ". The known types are ", join(known));
  }

  LayerEntry read_layer(const Json& json) const {
    const auto& [type_name, type] = type_of(json);
    const Json* name = json.find("name");
    LayerEntry entry{&json, &type, type_name, name ? name->content : "", {}, {}, type.phase};
    entry.index = static_cast<int>(layers_.size());
    Attributes attributes(&json, entry.owner());
    entry.describe(attributes);
    entry.type_name = type_name;
    entry.instantiate(attributes);
    warn(attributes);
    at_place(entry.place(), [&] { check_wiring(entry); });
    return entry;
  }

  static void check_wiring(const LayerEntry& entry) {
    const LayerType& type = *entry.type;
    const bool wants_outputs = type.outputs != LayerType::Outputs::None;
    if (wants_outputs == entry.out.empty()) fail(wants_outputs ? "it needs an \"out\"" : "it takes no \"out\"");
    const Index shares = type.outputs == LayerType::Outputs::Each ? std::ssize(entry.out) : 1;
    const Index inputs = std::ssize(entry.in);
    if (inputs % shares == 0 && inputs >= type.min_inputs * shares && inputs <= type.max_inputs * shares) return;
    const std::string range = type.max_inputs == type.min_inputs   ? ""
                              : type.max_inputs == LayerType::kAny ? " or more"
                                                                   : text(" to ", type.max_inputs);
    fail("it takes ", type.min_inputs, range, " input(s)",
         type.outputs == LayerType::Outputs::Each ? " per output" : "", ", but \"in\" has ", inputs,
         " and \"out\" has ", entry.out.size());
  }

  std::string path_;
  std::shared_ptr<Console> console_;
  Json root_;
  std::vector<LayerEntry> layers_;
};

}  // namespace marvin

// ==== graph/fault.hpp ================================================================================================
// How a kernel reports bad data, such as a label out of range, without the host waiting for it.

namespace marvin {

// The first fault since the host last looked.
struct FaultRecord {
  int id;  // 0 for none.
  double value;
};

// As a kernel's parameter, this is given as a message, in which {} stands for the value reported.
struct Fault {
  FaultRecord* data = nullptr;
  int id = 0;

  MARVIN_HOST_DEVICE void report(double value) const {
#ifdef __CUDA_ARCH__
    if (atomicCAS(&data->id, 0, id) == 0) data->value = value;
#else
    if (__sync_bool_compare_and_swap(&data->id, 0, id)) data->value = value;
#endif
  }
};

}  // namespace marvin

// ==== base/random.hpp ================================================================================================
// Random numbers without state: each is a function of a seed and a position.
// So the CPU and the GPU draw the same ones, and a counter is all that a resumed run needs.

namespace marvin {

struct Random {
  std::uint64_t key = 0;

  // An independent stream, such as one layer's or one batch's.
  MARVIN_HOST_DEVICE Random fork(Index branch) const { return {bits(branch) ^ 0x5851f42d4c957f2dULL}; }

  // SplitMix64 (Steele, Lea and Flood, 2014).
  MARVIN_HOST_DEVICE std::uint64_t bits(Index position) const {
    std::uint64_t z = key + (static_cast<std::uint64_t>(position) + 1) * 0x9e3779b97f4a7c15ULL;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    return z ^ (z >> 31);
  }

  // In [0, 1).
  MARVIN_HOST_DEVICE double uniform(Index position) const {
    return static_cast<double>(bits(position) >> 11) * 0x1p-53;
  }

  MARVIN_HOST_DEVICE Index below(Index limit, Index position) const {
    return static_cast<Index>(uniform(position) * static_cast<double>(limit));
  }

  MARVIN_HOST_DEVICE double normal(Index position) const {
    constexpr double kTurn = 6.283185307179586;
    return std::sqrt(-2 * std::log(1 - uniform(2 * position))) * std::cos(kTurn * uniform(2 * position + 1));
  }

  // Where a shuffle of 0..count-1 sends `position`. A Feistel network permutes the next power of four, and is
  // applied until it lands in range.
  MARVIN_HOST_DEVICE Index shuffled(Index position, Index count) const {
    constexpr int kRounds = 6;
    int half_bits = 2;
    while ((Index{1} << (2 * half_bits)) < count) ++half_bits;
    const Index mask = (Index{1} << half_bits) - 1;
    do {
      Index left = position >> half_bits;
      Index right = position & mask;
      for (int round = 0; round < kRounds; ++round) {
        const Index mixed = left ^ static_cast<Index>(bits(right * kRounds + round) & mask);
        left = right;
        right = mixed;
      }
      position = left << half_bits | right;
    } while (position >= count);
    return position;
  }
};

}  // namespace marvin

// ==== graph/transfer.hpp =============================================================================================
// Moving whole tensors between files' dense records and the device's layouts.

namespace marvin {

// Turns the position of a number in a dense tensor into its offset in a value.
struct DenseOrder {
  Divisor channels;
  Strides strides;

  explicit DenseOrder(const Format& format) : channels(format.shape.channels()), strides(format.strides()) {}
  static Grid grid(const Shape& shape) { return {shape.items() * shape.channels(), shape.positions()}; }

  MARVIN_HOST_DEVICE Index operator()(Cell cell) const {
    const auto [item, channel] = channels.divide(cell.row);
    return strides(item, channel, cell.column);
  }
};

struct UploadKernel {
  Element element;
  const void* record;
  DenseOrder order;
  Out target;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    target.put(order(cell), load_as<ComputeT>(element, record, cell));
  }
};

struct DownloadKernel {
  In source;
  DenseOrder order;
  ComputeT* record;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const { record[cell] = source[order(cell)]; }
};

// The record has as many elements as the value, of any type and shape.
inline void upload(const Device& device, const Record& record, const Value& value) {
  Memory staged;
  if (device.is_gpu()) {
    staged = device.allocate(record.bytes());
    device.copy_later(staged.get(), record.data, record.bytes());
  }
  const void* source = staged ? staged.get() : record.data;
  launch_each({&device}, DenseOrder::grid(value.shape),
              UploadKernel{record.element, source, DenseOrder(value), value.out()});
  device.wait();
}

// Gives ComputeT numbers.
inline Record download(const Device& device, const Value& value) {
  Record record{value.name, kCompute, value.shape};
  const Memory staged = device.allocate(record.bytes());
  launch_each({&device}, DenseOrder::grid(value.shape),
              DownloadKernel{value.in(), DenseOrder(value), reinterpret_cast<ComputeT*>(staged.get())});
  device.copy(record.allocate(), staged.get(), record.bytes());
  return record;
}

}  // namespace marvin

// ==== graph/parameter.hpp ============================================================================================
// A tensor that a weight file holds, and the fillers that start it.

namespace marvin {

struct ParameterSpec {
  std::string suffix;  // The record is named "<layer>.<suffix>".
  Format format;       // As the layer's kernels read it: StorageT, or ComputeT.
  ParameterSettings settings{};
  Shape file_shape{};      // Where it is not the format's.
  bool statistic = false;  // A running average. Its "gradient" is the batch's value. Files may lack it.
  bool bare_name = false;  // The original names the record by the suffix alone.
};

struct FillKernel {
  using Filler = ParameterSettings::Filler;

  ParameterSettings settings;
  double fan_in;
  Random random;
  DenseOrder order;
  Out target;

  MARVIN_HOST_DEVICE double draw(Index i) const {
    switch (settings.filler) {
      case Filler::Xavier: return std::sqrt(3 / fan_in) * (2 * random.uniform(i) - 1);
      case Filler::Uniform: return settings.filler_param * (2 * random.uniform(i) - 1);
      case Filler::Gaussian: return settings.filler_param * random.normal(i);
      case Filler::Kaiming: return std::sqrt(2 / fan_in) * random.normal(i);
      default: return settings.filler_param;
    }
  }

  MARVIN_HOST_DEVICE void operator()(Cell cell) const { target.put(order(cell), static_cast<ComputeT>(draw(cell))); }
};

struct NarrowKernel {
  const ComputeT* master;
  StorageT* copy;

  MARVIN_HOST_DEVICE void operator()(Index pack) const { store_pack(copy, pack, load_pack(master, pack)); }
};

struct Parameter : ParameterSpec {
  const LayerEntry* layer;
  std::string name;
  Value master;  // ComputeT.
  Value copy;    // StorageT in the same layout, where kernels read that.
  bool loaded = false;
  bool trained = false;

  Parameter(const LayerEntry& entry, const ParameterSpec& spec)
      : ParameterSpec(spec), layer(&entry), name(entry.name + "." + suffix), master(format, name), copy(format, name) {
    if (file_shape.empty()) file_shape = format.shape;
    master.element = kCompute;
    master.lasting = true;
    copy.lasting = format.element != kCompute;
  }

  Value& used() { return copy.lasting ? copy : master; }
  Index packs() const { return divide_up(master.stored_count(), kLanes); }

  // A statistic that was neither loaded nor measured says nothing about the data.
  bool is_meaningful() const { return !statistic || loaded || trained; }

  void fill(const Device& device, Random random) const {
    const FillKernel kernel{settings, static_cast<double>(file_shape.item_size()), random, DenseOrder(master),
                            master.out()};
    launch_each({&device}, DenseOrder::grid(master.shape), kernel);
    refresh_copy(device);
  }

  void load(const Device& device, const Record& record) {
    upload(device, record, master);
    refresh_copy(device);
    loaded = true;
  }

  void refresh_copy(const Device& device) const {
    if (copy.lasting) launch_each({&device}, {packs()}, NarrowKernel{master.data<ComputeT>(), copy.data<StorageT>()});
  }
};

}  // namespace marvin

// ==== graph/model.hpp ================================================================================================
// All that outlives one plan of a net: the file, the device, the parameters, and the layers' state.

namespace marvin {

class Model {
 public:
  const Options options;
  const NetFile file;
  Device device;
  std::uint64_t seed = 0;
  std::map<std::pair<int, int>, Parameter> parameters;  // By layer, then in the order declared.
  Index weights_version = 0;
  Index data_budget = 0;         // The bytes of data sets that may stay on the GPU.
  Index batch_limit = kMaxAxis;  // Lowers every batch_size, to find one that fits.
  Shard shard;
  bool partial = false;  // Layers were left out, so a weight file may well match none of the rest.

  Model(const std::string& path, Options chosen) : options(std::move(chosen)), file(path, options) {
    // The host uses these even where no step does.
    faults();
    for (const Phase phase : {Training, Testing}) clock(phase);
  }

  Console& console() const { return *options.console; }

  Ranks& ranks() const { return *ranks_; }

  void notice_once(const std::string& line) {
    if (noticed_.insert(line).second) console().notice(line);
  }

  // The first use of CUDA, so that a global net does not make it before main.
  void start(const RunSettings& settings) {
    const bool no_gpu = options.devices.empty() && gpu_count() == 0;
    if (no_gpu) notice_once("No NVIDIA GPU found: running on the CPU.");
    const std::vector<int>& ids = options.devices.empty() ? settings.gpus : options.devices;
    device = Device(no_gpu ? Device::kCpu : ids.empty() ? 0 : ids.front());
    ranks().connect(device);
    data_budget = room() / 4;
    seed = options.seed.value_or(settings.seed >= 0 ? settings.seed : std::random_device()());
    seed = ranks().gather(device, seed).front();
  }

  // The memory that it may have: what is free and what it holds, up to the MiB of MARVIN_MEMORY.
  Index room() const {
    Index bytes = device.free_bytes();
    const auto held = [](const Value& value) { return value.memory ? value.bytes() : 0; };
    for (const auto& [key, value] : shared_) bytes += held(value);
    for (const auto& [key, parameter] : parameters) bytes += held(parameter.master) + held(parameter.copy);
    return lesser(bytes, environment_number("MARVIN_MEMORY").value_or(INT32_MAX) << 20);
  }

  // Each layer draws from its own stream, and each of its uses from a fork of that.
  Random random(const LayerEntry& layer, std::string_view use) const {
    Random stream = Random{seed}.fork(layer.index);
    for (const char letter : use) stream = stream.fork(letter);
    return stream;
  }

  Parameter& declare(const LayerEntry& layer, const ParameterSpec& spec) {
    int position = 0;
    for (auto known = parameters.find({layer.index, 0}); known != parameters.end() && known->second.layer == &layer;
         ++known) {
      ++position;
      Parameter& parameter = known->second;
      if (parameter.suffix != spec.suffix) continue;
      if (parameter.format.shape == spec.format.shape) return parameter;
      fail("its inputs share one ", quote(spec.suffix), ", but one needs ", parameter.format.shape, " and another ",
           spec.format.shape);
    }
    spec.format.shape.check_limits();
    return parameters.try_emplace({layer.index, position}, layer, spec).first->second;
  }

  // A lasting value that every plan finds again under `key`. Snapshots hold those whose key starts with "state/".
  Value* shared(const std::string& key, const Format& format) {
    Value& value = shared_.try_emplace(key, format, key).first->second;
    value.lasting = true;
    return &value;
  }
  std::map<std::string, Value>& shared_values() { return shared_; }

  // How many batches a phase has run. All data positions and random draws follow from it.
  Value* clock(Phase phase) { return shared(text("clock/", +phase), Format::array<Index>(1)); }
  Index batches(Phase phase) const { return batches_[phase]; }
  void count_batches(Phase phase, Index count) { batches_[phase] += count; }
  void set_batches(Phase phase, Index count) { send(device, *clock(phase), batches_[phase] = count); }

  Value* loss_scale() { return shared("state/loss_scale", Format::dense({1}, kCompute)); }

  Value* faults() { return shared("faults", Format::array<FaultRecord>(1)); }

  int fault_id(const std::string& message) {
    return fault_ids_.try_emplace(message, static_cast<int>(fault_ids_.size()) + 1).first->second;
  }

  void throw_if(const FaultRecord& fault) {
    for (const auto& [message, id] : fault_ids_) {
      if (id != fault.id) continue;
      device.zero(faults()->address(), sizeof fault);
      const std::size_t gap = message.rfind("{}");
      fail(message.substr(0, gap), exact_text(fault.value), message.substr(gap + 2));
    }
  }

  // Waits for the device.
  void check_faults() { throw_if(fetch<FaultRecord>(device, *faults())); }

  // Gives memory to whatever has been declared since the last call.
  void allocate() {
    for (Value* value : lasting_values()) value->allocate(device);
  }

  // Enough for filling and loading weights. Returns the bytes of the parameters.
  Index allocate_parameters() {
    Index bytes = 0;
    for (auto& [key, parameter] : parameters) {
      for (Value* value : {&parameter.master, &parameter.copy}) {
        value->allocate(device);
        bytes += value->lasting ? value->bytes() : 0;
      }
    }
    return bytes;
  }

  std::vector<Value*> lasting_values() {
    std::vector<Value*> values;
    for (auto& [key, value] : shared_) values.push_back(&value);
    for (auto& [key, parameter] : parameters) {
      values.push_back(&parameter.master);
      if (parameter.copy.lasting) values.push_back(&parameter.copy);
    }
    return values;
  }

 private:
  std::shared_ptr<Ranks> ranks_ = options.ranks ? options.ranks : std::make_shared<Ranks>();
  std::map<std::string, Value> shared_;
  std::array<Index, 2> batches_{};
  std::map<std::string, int> fault_ids_;
  std::set<std::string> noticed_;
};

}  // namespace marvin

// ==== graph/graph.hpp ================================================================================================
// The layers of one phase, joined by values that are each written once.

namespace marvin {

// Work on the host that a batch depends on, such as reading it from disk.
struct Feed {
  virtual ~Feed() = default;
  virtual void before_batch(Index /*batch*/) {}
  virtual void after_batch(Index /*batch*/) {}
};

// A data set, as the rest of the net sees it.
struct Source {
  const LayerEntry* layer;
  Index items;
  Index batch_size;
  Value* real_items = nullptr;  // In testing, an Index: the items of this batch that are not padding.

  MARVIN_HOST_DEVICE Index batches() const { return divide_up(items, batch_size); }
  MARVIN_HOST_DEVICE Index items_in(Index batch) const {
    return lesser(batch_size, items - batch % batches() * batch_size);
  }
};

// How many of a response's rows stand for real items, when it may have several rows per item or several items per row.
MARVIN_HOST_DEVICE inline Index real_rows(Index rows, Index real_items, Index batch_size) {
  return divide_up(rows * real_items, batch_size);
}

// What a loss has added up since the host last cleared it.
struct Tally {
  double loss = 0;
  double count = 0;
  double correct = 0;
  double scored = 0;
};

struct Meter {
  const LayerEntry* layer;
  double loss_weight;
  bool has_accuracy;
  Value* tally;
};

class Graph {
 public:
  using Layers = std::list<std::unique_ptr<Layer>>;

  Model& model;
  const Phase phase;       // How the layers behave.
  const Phase data_phase;  // Whose data layers run.
  Layers layers;
  std::deque<Value> values;
  std::map<std::string, Value*> responses;  // Each name's last value.
  std::map<std::string, Value*> kept;       // Dense copies that outlast a batch.
  std::map<std::string, Value*> served;     // The data outputs that the goal names.
  std::deque<Source> sources;
  std::vector<Meter> meters;
  std::vector<std::unique_ptr<Feed>> feeds;

  Graph(Model& owner, Phase behaviour, Phase data) : model(owner), phase(behaviour), data_phase(data) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() { feeds.clear(); }  // Their threads use the layers.

  bool trains() const { return phase == Training; }
  Value* clock() { return model.clock(phase); }

  Value* add_value(const Format& format, std::string name = "") {
    return &values.emplace_back(format, std::move(name));
  }

  Value* lasting(const Format& format) {
    Value* value = add_value(format);
    value->lasting = true;
    return value;
  }

  // Another view of memory that `whole` owns.
  Value* part_of(Value* whole, const Format& format, Index byte_offset = 0) {
    Value* part = add_value(format, whole->name);
    part->base = whole;
    part->offset = byte_offset;
    part->constant = whole->constant;
    return part;
  }

  // Constant data for kernels. `make` returns a vector of `count` T, and is called only if the net is run.
  template <class T>
  Value* table(Index count, std::function<std::vector<T>()> make) {
    Value* value = lasting(Format::array<T>(count));
    value->constant = true;
    value->initialise = [make = std::move(make)](const Device& device, Value& self) {
      device.copy(self.start, make().data(), self.bytes());
    };
    return value;
  }

  template <class T>
  Value* table(const std::vector<T>& content) {
    return table<T>(std::ssize(content), [content] { return content; });
  }

  // Each use is a value of its own, with a gradient of its own. The update adds those up in ComputeT.
  Value* parameter(const Layer& layer, const ParameterSpec& spec) {
    Parameter& parameter = model.declare(*layer.entry, spec);
    Value* use = part_of(&parameter.used(), parameter.format);
    use->parameter = &parameter;
    use->needs_gradient = trains() && layer.entry->train_me;
    use->constant = !trains();
    parameter.trained |= use->needs_gradient;
    return use;
  }

  // Connects a layer whose inputs are set, and puts it before `position`. Null in `wanted` leaves that output out.
  Layer* insert(Layers::iterator position, std::unique_ptr<Layer> layer,
                const std::vector<const std::string*>& wanted) {
    const auto outer = std::exchange(insertion_, position);
    for (std::size_t i = 0; i < layer->in.size(); ++i) layer->in[i] = in_layout(layer->in[i], layer->wants(i), *layer);
    for (const std::string* name : wanted) layer->out.push_back(name ? output_of(*layer, *name) : nullptr);
    layer->connect(*this);
    for (Value* output : layer->out) {
      if (!output) continue;
      output->shape.check_limits();
      if (output->shape.count() == 0) fail("its output ", quote(output->name), " would be empty: ", output->shape);
    }
    insertion_ = outer;
    return layers.insert(position, std::move(layer))->get();
  }

  // Adds a helper for `owner`, such as a conversion, ahead of the layer that is being connected or rewritten.
  template <class Helper>
  Value* derive(const Layer& owner, std::vector<Value*> inputs, Helper helper, std::size_t outputs = 1) {
    auto layer = std::make_unique<Helper>(std::move(helper));
    layer->entry = owner.entry;
    layer->in = std::move(inputs);
    const std::string name = layer->in.front()->name;
    return insert(insertion_, std::move(layer), std::vector(outputs, &name))->out.front();
  }

  // Calls `rewrite` on every layer of type L, in order.
  template <class L, class Rewrite>
  void rewrite_each(const Rewrite& rewrite) {
    for (insertion_ = layers.begin(); insertion_ != layers.end(); ++insertion_) {
      if (auto* layer = dynamic_cast<L*>(insertion_->get())) rewrite(*layer);
    }
    tidy();
  }

  // Moves an earlier layer to just ahead of the one that is being rewritten.
  void move_here(const Layer& layer) {
    auto position = insertion_;
    while (position->get() != &layer) --position;
    layers.splice(insertion_, layers, position);
  }

  Value* in_layout(Value* value, Layout layout, const Layer& user);  // In convert.hpp.

  // Drops layers whose outputs nothing reads, and works out again who reads what and which values need gradients.
  void tidy() {
    for (Value& value : values) value.consumers.clear();
    for (auto layer = layers.end(); layer != layers.begin();) {
      const std::vector<Value*>& out = (*--layer)->out;
      const auto is_read = [&](Value* value) {
        return value && value->producer == layer->get() && !value->consumers.empty();
      };
      if (!out.empty() && std::none_of(out.begin(), out.end(), is_read)) {
        dropped_.splice(dropped_.end(), layers, layer++);
        continue;
      }
      for (Value* input : (*layer)->in) {
        if (input) input->consumers.push_back(layer->get());  // The first in the file comes last.
      }
    }
    for (const auto& layer : layers) pass_flags_on(*layer);
  }

 private:
  Value* output_of(Layer& layer, const std::string& name) {
    Value* output = add_value({}, name);
    output->producer = &layer;
    if (layer.in.empty()) return output;
    output->set(*layer.in.front());
    output->field = layer.in.front()->field;
    for (const Value* input : layer.in) {
      if (input && !output->source) output->source = input->source;
    }
    return output;
  }

  static void pass_flags_on(const Layer& layer) {
    bool needs_gradient = false;
    bool constant = layer.rearranges_weights();
    for (const Value* input : layer.in) {
      needs_gradient |= input && input->needs_gradient;
      constant &= !input || input->constant;
    }
    for (Value* output : layer.out) {
      if (output) output->needs_gradient = needs_gradient, output->constant = constant;
    }
  }

  Layers dropped_;  // Values still point to them.
  Layers::iterator insertion_ = layers.end();
  std::map<const Value*, Value*> converted_;
};

// The layer that alone reads `value`, if there is one and it is an L.
template <class L>
L* sole_consumer(const Value* value) {
  return value->consumers.size() == 1 ? dynamic_cast<L*>(value->consumers.front()) : nullptr;
}

template <class L>
L* producer_of(const Value* value) {
  return value ? dynamic_cast<L*>(value->producer) : nullptr;
}

}  // namespace marvin

// ==== steps/binding.hpp ==============================================================================================
// Joining a kernel function to its arguments. Its parameter types say which values it reads and which it writes.

namespace marvin {

// What a step touches, and the pointers to set once memory is planned.
struct Accesses {
  std::vector<Value*> reads{};
  std::vector<Value*> writes{};
  std::vector<std::pair<void*, Value*>> pointers{};

  void set_pointers() const {
    for (const auto& [pointer, value] : pointers) {
      const char* address = value->address();
      std::memcpy(pointer, static_cast<const void*>(&address), sizeof address);
    }
  }
};

class Binder {
 public:
  Binder(Model& model, const Layer* layer, Accesses& accesses) : model_(model), layer_(layer), accesses_(accesses) {}

  template <class Parameter, class Argument>
  void operator()(Parameter& parameter, const Argument& argument) {
    if constexpr (std::is_convertible_v<Argument, Value*> && !std::is_arithmetic_v<Parameter>) {
      Value* value = argument;
      if (value) bind(parameter, *value);
    } else if constexpr (std::is_same_v<Parameter, Fault>) {
      // Not a dependency: steps may report in any order.
      parameter.id = model_.fault_id(layer_->entry->place() + ": " + argument);
      accesses_.pointers.emplace_back(&parameter.data, model_.faults());
    } else {
      parameter = static_cast<Parameter>(argument);
    }
  }

 private:
  void bind(In& view, Value& value) {
    view = {nullptr, value.strides(), value.element != kStorage};
    bind(view.data, value);
  }

  void bind(Out& view, Value& value) {
    view = {nullptr, value.strides(), value.element != kStorage, value.begun};
    bind(view.data, value);
  }

  void bind(PackIn& view, Value& value) { bind(view.data, packed(value)); }

  void bind(PackOut& view, Value& value) {
    view.adds = value.begun;
    bind(view.data, packed(value));
  }

  template <class T>
  void bind(T*& pointer, Value& value) {
    note(static_cast<void*>(&pointer), value, !std::is_const_v<T>);
  }

  void note(void* pointer, Value& value, bool writes) {
    accesses_.pointers.emplace_back(pointer, &value);
    (writes ? accesses_.writes : accesses_.reads).push_back(&value);
    if (writes) value.begun = value.is_gradient, value.gated = false;
  }

  static Value& packed(Value& value) {
    if (value.is_packed() && value.element == kStorage) return value;
    fail("a kernel takes ", quote(value.name), " in packs, so the layer's wants() must ask for Layout::Packed");
  }

  Model& model_;
  const Layer* layer_;
  Accesses& accesses_;
};

template <std::size_t kPosition, class T>
struct Slot {
  T value{};
};

// Plain data that calls kFunction(place, parameters...), where the place is the loop's Cell, Team or Summed.
template <auto kFunction, class Positions, class... Parameters>
struct Kernel;

template <auto kFunction, std::size_t... kPositions, class... Parameters>
struct Kernel<kFunction, std::index_sequence<kPositions...>, Parameters...> : Slot<kPositions, Parameters>... {
  template <class Place>
  MARVIN_HOST_DEVICE auto operator()(const Place& place) const {
    return kFunction(place, Slot<kPositions, Parameters>::value...);
  }

  template <class... Arguments>
  void bind(Binder binder, const Arguments&... arguments) {
    static_assert(sizeof...(Arguments) == sizeof...(Parameters),
                  "give a kernel an argument for each parameter but its first");
    (binder(Slot<kPositions, Parameters>::value, arguments), ...);
  }
};

template <auto kFunction, class Result, class Place, class... Parameters>
auto kernel_for(Result (*)(Place, Parameters...))
    -> Kernel<kFunction, std::index_sequence_for<Parameters...>, std::remove_cvref_t<Parameters>...>;

template <auto kFunction>
using KernelFor = decltype(kernel_for<kFunction>(kFunction));

}  // namespace marvin

// ==== steps/steps.hpp ================================================================================================
// The list of launches that a net boils down to, and the calls with which layers add to it.

namespace marvin {

struct PendingConvolution;

struct Step : Accesses {
  const Layer* layer = nullptr;  // Null for the solver's own steps.
  std::string role{};
  std::function<void(const Queue&)> launch{};
  bool awaits_inputs = false;  // Its kernels are ours.
  std::shared_ptr<PendingConvolution> convolution{};
  double flops = 0;
  bool is_collective = false;  // All ranks take part in it.

  std::string name() const { return layer ? printable(layer->entry->name) + " " + role : role; }
};

class Steps {
 public:
  Graph& graph;
  std::vector<Step> list;
  Index train_iter = 1;

  explicit Steps(Graph& owner) : graph(owner) {}

  // Whose steps come next.
  void begin(const Layer* layer, std::string role) { layer_ = layer, role_ = std::move(role); }
  bool fuses() const { return graph.model.options.fuse; }

  // Runs kFunction(Cell, arguments...) on every cell. It must be public, static and MARVIN_HOST_DEVICE.
  template <auto kFunction, class... Arguments>
  void each(Grid grid, const Arguments&... arguments) {
    add([grid, kernel = bind<kFunction>(arguments...)](const Queue& queue) { launch_each(queue, grid, *kernel); },
        true);
  }

  // Runs kFunction(Team, arguments...) on every row.
  template <auto kFunction, class... Arguments>
  void teams(Grid grid, const Arguments&... arguments) {
    add([grid, kernel = bind<kFunction>(arguments...)](const Queue& queue) { launch_teams(queue, grid, *kernel); },
        true);
  }

  // Adds up term(Cell) down each column, and hands each total to finish(Summed). Both come from bind().
  // A term that is cheap and only reads is faster with several in flight.
  template <int kInFlight = 1, class Term, class Finish>
  void sums(Grid grid, const Term& term, const Finish& finish) {
    using Total = decltype((*term)(Cell{}));
    const SumPlan plan(grid, graph.model.device);
    Value* partials = scratch(Format::array<Total>(plan.chunks * grid.columns));
    Value* arrivals = graph.lasting(Format::array<unsigned>(plan.blocks()));
    pending_.writes.insert(pending_.writes.end(), {partials, arrivals});
    add(
        [=](const Queue& queue) {
          launch_sums<kInFlight>(queue, plan, partials->data<Total>(), arrivals->data<unsigned>(), *term, *finish);
        },
        true);
  }

  template <auto kFunction, class... Arguments>
  std::shared_ptr<KernelFor<kFunction>> bind(const Arguments&... arguments) {
    const auto kernel = std::make_shared<KernelFor<kFunction>>();
    kernel->bind(Binder(graph.model, layer_, pending_), arguments...);
    return kernel;
  }

  // For the next step: what it reaches other than through its kernel's arguments.
  void also_reads(Value* value) { pending_.reads.push_back(value); }
  void also_writes(Value* value) { pending_.writes.push_back(value); }

  // Any other launch, with the values declared since the last step.
  Step& add(std::function<void(const Queue&)> launch, bool awaits_inputs = false) {
    return list.emplace_back(Step{std::exchange(pending_, {}), layer_, role_, std::move(launch), awaits_inputs});
  }

  // Lives from the first step that touches it to the last.
  Value* scratch(const Format& format) { return graph.add_value(format); }

  // Null when `value` is absent or needs none, which a kernel sees as a false view.
  Value* gradient(Value* value) {
    if (!value || !value->needs_gradient) return nullptr;
    if (!value->gradient) {
      value->gradient = graph.add_value(*value, "the gradient of " + value->name);
      value->gradient->is_gradient = true;
      value->gradient->lasting = value->parameter != nullptr;  // The update may overlap the next forward pass.
    }
    return value->gradient;
  }

  // Gives `value` a gradient that starts as `done`, which no later step reads. False if it must be added instead.
  bool hand_gradient_on(Value* done, Value* value) {
    if (!fuses() || !value || !value->needs_gradient || value->gradient || value->parameter) return false;
    gradient(value)->base = done;
    return value->gradient->begun = true;
  }

  // For a kernel that adds into scattered places of a gradient.
  Value* begun_gradient(Value* value) {
    Value* target = gradient(value);
    if (!target || std::exchange(target->begun, true)) return target;
    also_writes(target);
    add([target](const Queue& queue) { queue.device->zero(target->address(), target->bytes(), queue.stream); });
    return target;
  }

  // For steps that add to a rectified value's gradient only where that value is positive. If all its writers do,
  // its producer has no pass of its own to make.
  template <class AddSteps>
  void gating(Value* target, const AddSteps& add_steps) {
    const bool so_far = !target->begun || target->gated;
    add_steps();
    target->gated = so_far;
  }

 private:
  const Layer* layer_ = nullptr;
  std::string role_;
  Accesses pending_;
};

}  // namespace marvin

// ==== layers/activation.hpp ==========================================================================================
// Activation: one function of each number.

namespace marvin {

struct Nonlinearity {
  enum class Mode : std::uint8_t { ReLU, Sigmoid, TanH, LeakyReLU, ReLU6, GELU, SiLU, HardSwish };

  Mode mode = Mode::ReLU;
  ComputeT slope = static_cast<ComputeT>(0.01);

  static MARVIN_HOST_DEVICE ComputeT sigmoid(ComputeT x) { return 1 / (1 + std::exp(-x)); }
  static MARVIN_HOST_DEVICE ComputeT normal_below(ComputeT x) {
    return std::erfc(x * static_cast<ComputeT>(-0.7071067811865476)) / 2;
  }
  static MARVIN_HOST_DEVICE ComputeT up_to_six(ComputeT x) { return lesser<ComputeT>(greater<ComputeT>(x, 0), 6); }

  // NaN stays NaN.
  MARVIN_HOST_DEVICE Pack operator()(Pack x) const {
    switch (mode) {
      case Mode::ReLU: return rectified(x, Rectifier::ReLU);
      case Mode::Sigmoid: MARVIN_EACH_LANE(i) x[i] = sigmoid(x[i]); break;
      case Mode::TanH: MARVIN_EACH_LANE(i) x[i] = std::tanh(x[i]); break;
      case Mode::LeakyReLU: MARVIN_EACH_LANE(i) x[i] *= x[i] > 0 ? 1 : slope; break;
      case Mode::ReLU6: return rectified(x, Rectifier::ReLU6);
      case Mode::GELU: MARVIN_EACH_LANE(i) x[i] *= normal_below(x[i]); break;
      case Mode::SiLU: MARVIN_EACH_LANE(i) x[i] *= sigmoid(x[i]); break;
      case Mode::HardSwish: MARVIN_EACH_LANE(i) x[i] *= up_to_six(x[i] + 3) / 6; break;
    }
    return x;
  }

  // Where the output tells the derivative, the input need not be kept.
  MARVIN_HOST_DEVICE bool derives_from_output() const { return mode <= Mode::ReLU6; }

  // `v` is the output or the input, as derives_from_output() says.
  MARVIN_HOST_DEVICE Pack backward(const Pack& v, Pack dy) const {
    constexpr auto kNormalPeak = static_cast<ComputeT>(0.3989422804014327);
    switch (mode) {
      case Mode::ReLU: return gated_by(v, dy);
      case Mode::Sigmoid: MARVIN_EACH_LANE(i) dy[i] *= v[i] * (1 - v[i]); break;
      case Mode::TanH: MARVIN_EACH_LANE(i) dy[i] *= 1 - v[i] * v[i]; break;
      case Mode::LeakyReLU: MARVIN_EACH_LANE(i) dy[i] *= v[i] > 0 ? 1 : slope; break;
      case Mode::ReLU6: MARVIN_EACH_LANE(i) dy[i] = v[i] > 0 && v[i] < 6 ? dy[i] : 0; break;
      case Mode::GELU:
        MARVIN_EACH_LANE(i) dy[i] *= normal_below(v[i]) + v[i] * kNormalPeak * std::exp(-v[i] * v[i] / 2);
        break;
      case Mode::SiLU: MARVIN_EACH_LANE(i) dy[i] *= sigmoid(v[i]) * (1 + v[i] * (1 - sigmoid(v[i]))); break;
      case Mode::HardSwish: MARVIN_EACH_LANE(i) dy[i] *= v[i] <= -3 ? 0 : v[i] >= 3 ? 1 : (2 * v[i] + 3) / 6; break;
    }
    return dy;
  }
};

struct Activation : Layer {
  Nonlinearity function;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", function.mode,
                      {"ReLU", "Sigmoid", "TanH", "LeakyReLU", "ReLU6", "GELU", "SiLU", "HardSwish"},
                      {.doc = "The function. GELU is the exact one, by the error function."});
    attributes.add("slope", function.slope, {.doc = "LeakyReLU's factor for negative inputs.", .min = 0});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  Rectifier rectifier() const {
    using Mode = Nonlinearity::Mode;
    return function.mode == Mode::ReLU    ? Rectifier::ReLU
           : function.mode == Mode::ReLU6 ? Rectifier::ReLU6
                                          : Rectifier::None;
  }

  static MARVIN_HOST_DEVICE void apply(Cell cell, Nonlinearity function, Index channels, PackIn x, PackOut y) {
    y.put(cell, trimmed(function(x[cell]), cell.column, channels));
  }

  static MARVIN_HOST_DEVICE void pass_back(Cell cell, Nonlinearity function, PackIn v, PackIn dy, PackOut dx) {
    dx.put(cell, function.backward(v[cell], dy[cell]));
  }

  void forward(Steps& steps) override {
    steps.each<apply>(in[0]->packs(), function, in[0]->shape.channels(), in[0], out[0]);
  }

  void backward(Steps& steps) override {
    Value* known = function.derives_from_output() ? out[0] : in[0];
    steps.each<pass_back>(in[0]->packs(), function, known, steps.gradient(out[0]), steps.gradient(in[0]));
  }
};

inline const Register<Activation> kActivation{"Activation", {.doc = "Applies a function to each number."}};

}  // namespace marvin

// ==== layers/epilogue.hpp ============================================================================================
// Layers that can add a tensor to their result and apply a ReLU to it on its way out.

namespace marvin {

struct LayerWithEpilogue : Layer {
  enum Input : std::uint8_t { kData, kWeight, kBias, kAddend };

  Rectifier rectifier = Rectifier::None;

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }
};

MARVIN_HOST_DEVICE inline void store_total(const Summed<Pack>& sum, PackOut total) { total.put(sum.column, sum.total); }

// The gradient of the bias that was added to `value`, if the only consumer of that value may work it out in passing.
inline Value* bias_gradient_behind(Steps& steps, const Value* value) {
  return steps.fuses() && value->consumers.size() == 1 ? steps.gradient(value->bias) : nullptr;
}

}  // namespace marvin

// ==== layers/batch_normalization.hpp =================================================================================
// BatchNormalization: each channel to mean 0 and variance 1, then a learned scale and shift.

namespace marvin {

struct BatchNormalization : LayerWithEpilogue {
  enum class Mode : std::uint8_t { PerActivation, Spatial };
  static constexpr int kMean = kAddend + 1;
  static constexpr int kVariance = kMean + 1;

  Mode mode = Mode::PerActivation;
  ComputeT epsilon = static_cast<ComputeT>(1e-5);
  ParameterSettings scale_settings{.filler = ParameterSettings::Filler::Constant, .filler_param = 1};
  ParameterSettings shift_settings{.filler = ParameterSettings::Filler::Constant, .filler_param = 0.001};

  Grid grid{};                // A column for each pack of statistics.
  bool uses_running = false;  // Otherwise the batch's own statistics.
  Value* forms = nullptr;
  Value* masks = nullptr;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode, {"PerActivation", "Spatial"},
                      {.doc = "Statistics for each channel and position, or, as is usual, for each channel."});
    attributes.add("epsilon", epsilon, {.doc = "Added to the variance.", .min = 1e-20});
    scale_settings.describe(attributes, "weight");
    shift_settings.describe(attributes, "bias");
  }

  void connect(Graph& graph) override {
    const Shape& input = in[kData]->shape;
    const Shape shape = mode == Mode::Spatial ? Shape{1, input.channels()} : input.with(0, 1);
    const Format format = Format::packed(shape, kCompute);
    const Shape in_file = shape.extended_to(input.rank());
    const ParameterSettings zeros{.filler = ParameterSettings::Filler::Constant};
    const ParameterSettings ones{.filler = ParameterSettings::Filler::Constant, .filler_param = 1};
    in = {in[kData],
          graph.parameter(*this, {"weight", format, scale_settings, in_file}),
          graph.parameter(*this, {"bias", format, shift_settings, in_file}),
          nullptr,
          graph.parameter(*this, {"running_mean", format, zeros, in_file, true}),
          graph.parameter(*this, {"running_var", format, ones, in_file, true})};
    grid = {in[kData]->packs().count() / format.packs().count(), format.packs().count()};
    uses_running = !in[kMean]->needs_gradient && in[kMean]->parameter->is_meaningful() &&
                   in[kVariance]->parameter->is_meaningful();
  }

  // y = x * scale + shift.
  struct Form {
    StoredPack<ComputeT> scale;
    StoredPack<ComputeT> shift;
    StoredPack<ComputeT> mean;
    StoredPack<ComputeT> inverse_deviation;
    uint4 spacer{};  // Neighbouring threads read neighbouring forms, which must not share cache banks.

    static MARVIN_HOST_DEVICE Form of(Pack scale, Pack shift, const Pack& mean, const Pack& variance,
                                      ComputeT epsilon) {
      Pack inverse;
      MARVIN_EACH_LANE(i) {
        inverse[i] = 1 / std::sqrt(variance[i] + epsilon);
        scale[i] *= inverse[i];
        shift[i] -= mean[i] * scale[i];
      }
      using Stored = StoredPack<ComputeT>;
      return {Stored::of(scale), Stored::of(shift), Stored::of(mean), Stored::of(inverse)};
    }
  };

  // dx = dy * Form::scale + x * of_x + constant.
  struct Correction {
    StoredPack<ComputeT> of_x;
    StoredPack<ComputeT> constant;
    uint4 spacer{};
  };

  // A thread takes neighbouring rows of one column, so that it reads that column's form once.
  struct Rows {
    static constexpr int kCount = 2;

    Grid all;

    Grid grid() const { return {divide_up(all.rows, kCount), all.columns}; }
    MARVIN_HOST_DEVICE bool has(Cell cell, int i) const { return cell.row * kCount + i < all.rows; }
    MARVIN_HOST_DEVICE Index pack(Cell cell, int i) const {
      return (cell.row * kCount + (has(cell, i) ? i : 0)) * all.columns + cell.column;
    }
  };

  using TwoSums = Lanes<ComputeT, 2 * kLanes>;

  static MARVIN_HOST_DEVICE void form_of_running(Index column, ComputeT epsilon, const ComputeT* scale,
                                                 const ComputeT* shift, const ComputeT* mean, const ComputeT* variance,
                                                 Form* forms) {
    forms[column] = Form::of(load_pack(scale, column), load_pack(shift, column), load_pack(mean, column),
                             load_pack(variance, column), epsilon);
  }

  // Measured from the first row, so that a large mean does not cancel the variance away.
  static MARVIN_HOST_DEVICE TwoSums moments(Cell cell, PackIn x) {
    const Pack values = x[cell];
    const Pack origin = x[cell.column];
    TwoSums sums;
    MARVIN_EACH_LANE(i) sums[i] = values[i] - origin[i], sums[kLanes + i] = sums[i] * sums[i];
    return sums;
  }

  static MARVIN_HOST_DEVICE void form_of_batch(const Summed<TwoSums>& sum, ComputeT rows, ComputeT epsilon, PackIn x,
                                               const ComputeT* scale, const ComputeT* shift, Form* forms,
                                               ComputeT* batch_mean, ComputeT* batch_variance) {
    Pack mean = x[sum.column];
    Pack variance;
    MARVIN_EACH_LANE(i) {
      const ComputeT offset = sum.total[i] / rows;
      mean[i] += offset;
      variance[i] = greater<ComputeT>(sum.total[kLanes + i] / rows - offset * offset, 0);
    }
    forms[sum.column] = Form::of(load_pack(scale, sum.column), load_pack(shift, sum.column), mean, variance, epsilon);
    if (!batch_mean) return;
    store_pack(batch_mean, sum.column, mean);
    store_pack(batch_variance, sum.column, variance * (rows / greater<ComputeT>(rows - 1, 1)));
  }

  // How backward knows where a fused ReLU passed, without reading the output. After a sum it needs a bit per number.
  enum class Gate : std::uint8_t { None, Recomputed, Masks };

  static MARVIN_HOST_DEVICE bool passes(ComputeT value, Rectifier rectifier) {
    return value > 0 && value < (rectifier == Rectifier::ReLU6 ? 6 : static_cast<ComputeT>(INFINITY));
  }

  static MARVIN_HOST_DEVICE void normalise(Cell cell, Rows rows, const Form* forms, PackIn x, PackIn addend,
                                           Rectifier rectifier, PackOut y, std::uint8_t* masks) {
    StoredPack<StorageT> inputs[Rows::kCount];
    StoredPack<StorageT> addends[Rows::kCount] = {};
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      inputs[row] = x.stored(rows.pack(cell, row));
      if (addend) addends[row] = addend.stored(rows.pack(cell, row));
    }
    const Pack scale = forms[cell.column].scale.unpacked();
    const Pack shift = forms[cell.column].shift.unpacked();
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      Pack values = inputs[row].unpacked();
      const Pack added = addends[row].unpacked();
      unsigned mask = 0;
      MARVIN_EACH_LANE(i) {
        values[i] = values[i] * scale[i] + shift[i] + added[i];
        mask |= static_cast<unsigned>(passes(values[i], rectifier)) << i;
      }
      values = rectified(values, rectifier);
      if (!rows.has(cell, row)) return;
      y.put(rows.pack(cell, row), values);
      if (masks) masks[rows.pack(cell, row)] = static_cast<std::uint8_t>(mask);
    }
  }

  template <Gate kGate>
  static MARVIN_HOST_DEVICE Pack gated(Pack gradient, const Pack& x, const Form& form, Rectifier rectifier,
                                       unsigned mask) {
    if constexpr (kGate == Gate::Masks) MARVIN_EACH_LANE(i) gradient[i] = mask >> i & 1 ? gradient[i] : 0;
    if constexpr (kGate == Gate::Recomputed) {
      const Pack scale = form.scale.unpacked();
      const Pack shift = form.shift.unpacked();
      MARVIN_EACH_LANE(i) gradient[i] = passes(x[i] * scale[i] + shift[i], rectifier) ? gradient[i] : 0;
    }
    return gradient;
  }

  template <Gate kGate>
  static MARVIN_HOST_DEVICE TwoSums gradient_moments(Cell cell, const Form* forms, PackIn x, PackIn dy,
                                                     Rectifier rectifier, const std::uint8_t* masks) {
    const Pack values = x[cell];
    const Pack g =
        gated<kGate>(dy[cell], values, forms[cell.column], rectifier, kGate == Gate::Masks ? masks[cell] : 0);
    const Pack mean = forms[cell.column].mean.unpacked();
    TwoSums sums;
    MARVIN_EACH_LANE(i) sums[i] = g[i], sums[kLanes + i] = g[i] * (values[i] - mean[i]);
    return sums;
  }

  // `share` is one over the rows, or 0 where the statistics do not depend on the batch.
  static MARVIN_HOST_DEVICE void correction_of(const Summed<TwoSums>& sum, ComputeT share, const Form* forms,
                                               Correction* corrections, ComputeT* scale_gradient,
                                               ComputeT* shift_gradient) {
    const Form& form = forms[sum.column];
    const Pack scale = form.scale.unpacked();
    const Pack mean = form.mean.unpacked();
    const Pack inverse = form.inverse_deviation.unpacked();
    Pack of_scale;
    Pack of_shift;
    Pack of_x;
    Pack constant;
    MARVIN_EACH_LANE(i) {
      of_shift[i] = sum.total[i];
      of_scale[i] = sum.total[kLanes + i] * inverse[i];
      of_x[i] = -scale[i] * of_scale[i] * inverse[i] * share;
      constant[i] = -scale[i] * of_shift[i] * share - of_x[i] * mean[i];
    }
    corrections[sum.column] = {StoredPack<ComputeT>::of(of_x), StoredPack<ComputeT>::of(constant)};
    if (scale_gradient)
      store_pack(scale_gradient, sum.column, of_scale), store_pack(shift_gradient, sum.column, of_shift);
  }

  template <Gate kGate>
  static MARVIN_HOST_DEVICE void pass_back(Cell cell, Rows rows, const Form* forms, const Correction* corrections,
                                           PackIn x, PackIn dy, Rectifier rectifier, const std::uint8_t* masks,
                                           PackOut dx, PackOut addend_gradient) {
    StoredPack<StorageT> inputs[Rows::kCount];
    Pack gradients[Rows::kCount];
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      const Index pack = rows.pack(cell, row);
      inputs[row] = x.stored(pack);
      gradients[row] = gated<kGate>(dy[pack], inputs[row].unpacked(), forms[cell.column], rectifier,
                                    kGate == Gate::Masks ? masks[pack] : 0);
    }
    const Pack scale = forms[cell.column].scale.unpacked();
    const Pack of_x = corrections[cell.column].of_x.unpacked();
    const Pack constant = corrections[cell.column].constant.unpacked();
    MARVIN_UNROLL
    for (int row = 0; row < Rows::kCount; ++row) {
      Pack values = inputs[row].unpacked();
      MARVIN_EACH_LANE(i) values[i] = gradients[row][i] * scale[i] + values[i] * of_x[i] + constant[i];
      if (!rows.has(cell, row)) return;
      if (dx) dx.put(rows.pack(cell, row), values);
      if (addend_gradient) addend_gradient.put(rows.pack(cell, row), gradients[row]);
    }
  }

  void forward(Steps& steps) override {
    forms = steps.scratch(Format::array<Form>(grid.columns));
    if (uses_running) {
      steps.each<form_of_running>({grid.columns}, epsilon, in[kWeight], in[kBias], in[kMean], in[kVariance], forms);
    } else {
      if (!in[kMean]->needs_gradient) {
        steps.graph.model.notice_once(
            "The weights hold no running statistics, so BatchNormalization uses each batch's own: "
            "an item's result depends on the rest of its batch.");
      }
      steps.sums<4>(grid, steps.bind<moments>(in[kData]),
                    steps.bind<form_of_batch>(grid.rows, epsilon, in[kData], in[kWeight], in[kBias], forms,
                                              steps.gradient(in[kMean]), steps.gradient(in[kVariance])));
    }
    if (rectifier != Rectifier::None && in[kAddend] && out[0]->needs_gradient)
      masks = steps.scratch(Format::array<std::uint8_t>(grid.count()));
    steps.each<normalise>(Rows{grid}.grid(), Rows{grid}, forms, in[kData], in[kAddend], rectifier, out[0], masks);
  }

  // A choice of gate at run time would keep the loads from overlapping.
  void backward(Steps& steps) override {
    if (rectifier == Rectifier::None) return backward_with<Gate::None>(steps);
    masks ? backward_with<Gate::Masks>(steps) : backward_with<Gate::Recomputed>(steps);
  }

  template <Gate kGate>
  void backward_with(Steps& steps) {
    Value* dy = steps.gradient(out[0]);
    Value* corrections = steps.scratch(Format::array<Correction>(grid.columns));
    steps.sums<2>(grid, steps.bind<gradient_moments<kGate>>(forms, in[kData], dy, rectifier, masks),
                  steps.bind<correction_of>(uses_running ? 0 : 1 / static_cast<double>(grid.rows), forms, corrections,
                                            steps.gradient(in[kWeight]), steps.gradient(in[kBias])));
    steps.each<pass_back<kGate>>(Rows{grid}.grid(), Rows{grid}, forms, corrections, in[kData], dy, rectifier, masks,
                                 steps.gradient(in[kData]), steps.gradient(in[kAddend]));
  }
};

inline const Register<BatchNormalization> kBatchNormalization{
    "BatchNormalization",
    {.doc = "Normalises by the batch's statistics in training, and by their running averages (momentum 0.1) in testing "
            "or when "
            "frozen. Weights that lack `running_mean` and `running_var` always use the batch's."}};

}  // namespace marvin

// ==== steps/range_check.hpp ==========================================================================================
// Steps that report numbers which would otherwise be stored as infinity, or reach a file as NaN.

namespace marvin {

inline constexpr auto kInfinity = static_cast<ComputeT>(INFINITY);

// The least number that becomes infinite as StorageT.
inline constexpr ComputeT kStorageOverflows = kStorage == Element::Half ? 65520 : kInfinity;

inline constexpr const char* kOutOfRange =
    " the value {}, which is not finite or is too large for this build's precision. A data layer's \"scale\" is "
    "applied before narrowing";

struct RangeCheck {
  ComputeT limit;
  Index rows;
  Index row_size;
  Source source;

  static MARVIN_HOST_DEVICE void run(Index i, const RangeCheck& self, In x, const Index* batch, Fault fault) {
    if (std::abs(x[i]) < self.limit) return;
    if (!batch || i < real_rows(self.rows, self.source.items_in(*batch), self.source.batch_size) * self.row_size)
      fault.report(x[i]);
  }

  // For a dense value. The items that only pad the last batch may hold anything, such as 0 / 0.
  static void add(Steps& steps, Value* value, const Source* source, ComputeT limit, const std::string& complaint) {
    const RangeCheck self{limit, value->shape.items(), value->shape.item_size(), source ? *source : Source{}};
    Value* batch = source && !steps.graph.trains() ? steps.graph.clock() : nullptr;
    steps.each<run>({value->shape.count()}, self, value, batch, complaint);
  }
};

// Data stays exact through layers such as Reshape. What is narrowed straight from a data set is checked as it is
// gathered.
inline void check_narrowed_inputs(Steps& steps, const Layer& layer) {
  for (Value* input : layer.in) {
    if (kStorage != Element::Half || !layer.narrows_input()) continue;
    if (!input || input->element == kStorage || !input->producer) continue;
    if (input->source && input->producer->in.empty()) continue;
    RangeCheck::add(steps, input, input->source, kStorageOverflows, quote(input->name) + " holds" + kOutOfRange);
  }
}

}  // namespace marvin

// ==== steps/convert.hpp ==============================================================================================
// The layers that the planner adds: conversions between layouts, and copies of responses that are kept.

namespace marvin {

// Turns a dense value into a packed one or the reverse. Each direction is the other's gradient.
struct Convert : Layer {
  Format target;  // It may have another shape with the same elements.

  explicit Convert(Format format) : target(std::move(format)) {}

  // A thread takes one pack. Neighbours take neighbouring positions, which suits the dense side.
  struct Place {
    Divisor packs;
    Index channels;
    Index positions;

    struct Found {
      Index pack;
      Index dense;
      Index lanes;
    };

    MARVIN_HOST_DEVICE Found operator()(Cell cell) const {
      const auto [item, column] = packs.divide(cell.row);
      return {(item * positions + cell.column) * packs + column,
              (item * channels + column * kLanes) * positions + cell.column, channels - column * kLanes};
    }
  };

  static MARVIN_HOST_DEVICE void pack(Cell cell, const Place& place, In dense, PackOut packed) {
    const auto at = place(cell);
    Pack values;
    MARVIN_EACH_LANE(lane) values[lane] = lane < at.lanes ? dense[at.dense + lane * place.positions] : 0;
    packed.put(at.pack, values);
  }

  static MARVIN_HOST_DEVICE void unpack(Cell cell, const Place& place, PackIn packed, Out dense) {
    const auto at = place(cell);
    const Pack values = packed[at.pack];
    MARVIN_EACH_LANE(lane) {
      if (lane < at.lanes) dense.put(at.dense + lane * place.positions, values[lane]);
    }
  }

  static MARVIN_HOST_DEVICE void copy(Index i, In from, Out to) { to.put(i, from[i]); }

  // Any pair of layouts but packed to packed.
  static void move(Steps& steps, Value* from, Value* to) {
    if (!from->is_packed() && !to->is_packed()) return steps.each<copy>({from->shape.count()}, from, to);
    const Value& packed = from->is_packed() ? *from : *to;
    const Place place{packed.pitch / kLanes, packed.shape.channels(), packed.shape.positions()};
    const Grid grid{packed.shape.items() * place.packs, place.positions};
    if (to->is_packed()) return steps.each<pack>(grid, place, from, to);
    steps.each<unpack>(grid, place, from, to);
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool narrows_input() const override { return target.is_packed(); }
  void connect(Graph& /*graph*/) override { out[0]->set(target); }
  void forward(Steps& steps) override { move(steps, in[0], out[0]); }
  void backward(Steps& steps) override { move(steps, steps.gradient(out[0]), steps.gradient(in[0])); }
};

inline Value* Graph::in_layout(Value* value, Layout layout, const Layer& user) {
  if (!value || layout == Layout::Any || layout == value->layout) return value;
  Value*& converted = converted_[value];
  const Format format = layout == Layout::Packed ? Format::packed(value->shape) : Format::dense(value->shape);
  if (!converted) converted = derive(user, {value}, Convert(format));
  return converted;
}

// As one more reader of a response, it is all that stops rewrites from fusing that response away.
struct Keep : Layer {
  Value* copy;
  bool checks;

  Keep(Value* target, bool must_be_finite) : copy(target), checks(must_be_finite) {}

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  // A response that already has the copy's form is simply made there.
  void forward(Steps& steps) override {
    Value& response = *in[0];
    const bool moves = steps.fuses() && !checks && !response.is_packed() && response.element == copy->element &&
                       !response.lasting && !response.base;
    moves ? void(response.base = copy) : Convert::move(steps, in[0], copy);
    if (!checks) return;
    RangeCheck::add(steps, copy, in[0]->source, kInfinity,
                    text("response ", quote(in[0]->name), " holds {}, which is not a finite number"));
  }
};

}  // namespace marvin

// ==== layers/concat.hpp ==============================================================================================
// Concat: joins its inputs along the channels.

namespace marvin {

struct Concat : Layer {
  static constexpr int kAtOnce = 4;

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool narrows_input() const override { return out[0]->element == kStorage; }

  void connect(Graph& graph) override {
    Index channels = 0;
    bool whole_packs = true;
    bool exact = true;
    for (const Value* input : in) {
      if (input->shape.with(1, 0) != in[0]->shape.with(1, 0)) {
        fail(quote(in[0]->name), " is ", in[0]->shape, " and ", quote(input->name), " is ", input->shape,
             "; they may differ only in axis 1");
      }
      whole_packs &= channels % kLanes == 0;
      channels += input->shape.channels();
      exact &= !input->is_packed() && input->element == kCompute;
      widen_field(out[0]->field, input->field);
    }
    const Shape shape = in[0]->shape.with(1, channels);
    out[0]->set(whole_packs && !exact ? Format::packed(shape) : Format::dense(shape, exact ? kCompute : kStorage));
    for (Value*& input : in) input = graph.in_layout(input, out[0]->layout, *this);
  }

  // The columns of the output at which up to kAtOnce inputs start, and at which the last of them ends.
  struct Bounds {
    Index at[kAtOnce + 1];
    Index packs;
  };

  static MARVIN_HOST_DEVICE void join_packs(Cell cell, const Bounds& bounds, PackIn a, PackIn b, PackIn c, PackIn d,
                                            PackOut y) {
    const Index column = bounds.at[0] + cell.column;
    const int which = (column >= bounds.at[1]) + (column >= bounds.at[2]) + (column >= bounds.at[3]);
    const PackIn x{which == 0 ? a.data : which == 1 ? b.data : which == 2 ? c.data : d.data};
    y.put(cell.row * bounds.packs + column,
          x[cell.row * (bounds.at[which + 1] - bounds.at[which]) + column - bounds.at[which]]);
  }

  static MARVIN_HOST_DEVICE Pack split_packs(Cell cell, Index first, Index packs, PackIn dy, PackIn gate, PackOut dx) {
    Pack values = dy[cell.row * packs + first + cell.column];
    if (gate) values = gated_by(gate[cell], values);
    dx.put(cell, values);
    return values;
  }

  static MARVIN_HOST_DEVICE void join(Cell cell, Index first, In x, Out y) {
    y.put(cell.row * y.strides.item + first + cell.column, x[cell]);
  }
  static MARVIN_HOST_DEVICE void split(Cell cell, Index first, In dy, Out dx) {
    dx.put(cell, dy[cell.row * dy.strides.item + first + cell.column]);
  }

  Grid grid_of(const Value* input) const {
    return out[0]->is_packed() ? input->packs() : Grid{input->shape.items(), input->shape.item_size()};
  }

  void forward(Steps& steps) override {
    Index first = 0;
    for (std::size_t i = 0; i < in.size() && !out[0]->is_packed(); first += grid_of(in[i++]).columns)
      steps.each<join>(grid_of(in[i]), first, in[i], out[0]);
    for (std::size_t i = 0; i < in.size() && out[0]->is_packed(); i += kAtOnce) {
      std::array<Value*, kAtOnce> parts{};
      Bounds bounds{{first}, out[0]->packs().columns};
      for (std::size_t j = 0; j < kAtOnce; ++j) {
        if (i + j < in.size()) parts[j] = in[i + j], first += parts[j]->packs().columns;
        bounds.at[j + 1] = first;
      }
      steps.each<join_packs>({out[0]->packs().rows, first - bounds.at[0]}, bounds, parts[0], parts[1], parts[2],
                             parts[3], out[0]);
    }
  }

  // The same pass applies the gradient of the input's ReLU, and sums that of its bias.
  static void split_off(Steps& steps, Value* input, Index first, Value* dy) {
    Value* dx = steps.gradient(input);
    Value* gate = input->rectified ? input : nullptr;
    Value* bias = bias_gradient_behind(steps, input);
    const Index packs = dy->packs().columns;
    steps.gating(dx, [&] {
      if (!bias) return steps.each<split_packs>(dx->packs(), first, packs, dy, gate, dx);
      steps.sums(dx->packs(), steps.bind<split_packs>(first, packs, dy, gate, dx), steps.bind<store_total>(bias));
    });
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Index first = 0;
    for (Value* input : in) {
      if (input->needs_gradient && out[0]->is_packed()) {
        split_off(steps, input, first, dy);
      } else if (input->needs_gradient) {
        steps.each<split>(grid_of(input), first, dy, steps.gradient(input));
      }
      first += grid_of(input).columns;
    }
  }
};

inline const Register<Concat> kConcat{
    "Concat", {.doc = "Joins its inputs along axis 1.", .min_inputs = 2, .max_inputs = LayerType::kAny}};

}  // namespace marvin

// ==== steps/rearrange.hpp ============================================================================================
// Weights moved into another arrangement by a table, with the gradient moved back.

namespace marvin {

struct Rearrange : Layer {
  using Mapping = std::function<Index(Index filter, Index channel, Index tap)>;

  static constexpr Index kNowhere = -1;

  Format target;
  Mapping offset_in_target;  // No two weights may go to one place. The places that none goes to are zero.

  Rearrange(Format format, Mapping mapping) : target(std::move(format)), offset_in_target(std::move(mapping)) {}

  static MARVIN_HOST_DEVICE void take(Index i, const int* sources, In from, Out to) {
    to.put(i, sources[i] < 0 ? 0 : from[sources[i]]);
  }

  void move(Steps& steps, Value* from, Value* to, bool is_forward) const {
    const Index count = to->stored_count();
    if (greater(count, from->stored_count()) > INT32_MAX) fail("it has more than 2^31 weights to rearrange");
    Value* table = steps.graph.table<int>(count, [=, original = Format(*in[0]), mapping = offset_in_target] {
      std::vector<int> sources(count, -1);
      const Shape& shape = original.shape;
      const Strides strides = original.strides();
      for (Index row = 0, taps = shape.positions(); row < shape.items() * shape.channels(); ++row) {
        const Index filter = row / shape.channels();
        const Index channel = row % shape.channels();
        for (Index tap = 0; tap < taps; ++tap) {
          const Index before = strides(filter, channel, tap);
          const Index after = mapping(filter, channel, tap);
          if (after != kNowhere) sources[is_forward ? after : before] = static_cast<int>(is_forward ? before : after);
        }
      }
      return sources;
    });
    steps.each<take>({count}, table, from, to);
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool rearranges_weights() const override { return true; }
  void connect(Graph& /*graph*/) override { out[0]->set(target); }
  void forward(Steps& steps) override { move(steps, in[0], out[0], true); }
  void backward(Steps& steps) override { move(steps, steps.gradient(out[0]), steps.gradient(in[0]), false); }
};

}  // namespace marvin

// ==== convolution/window.hpp =========================================================================================
// The geometry of a sliding window. One and two spatial axes are three with leading axes of size 1.

namespace marvin {

inline constexpr int kAxes = 3;

struct Point {
  Index item;
  int at[kAxes];
};

// The spatial size of a packed tensor, whose rows are its points in order.
struct Extent {
  AxisDivisor size[kAxes];
  Divisor positions;

  Extent() = default;
  explicit Extent(const Shape& spatial) : positions(spatial.count()) {
    if (spatial.rank() > kAxes || spatial.count() > kMaxAxis) {
      fail("the spatial size ", spatial, " is beyond the limits of ", kAxes, " axes and 2^31 positions");
    }
    std::copy(spatial.begin(), spatial.end(), size + kAxes - spatial.rank());
  }

  MARVIN_HOST_DEVICE Point point(Index row) const {
    const auto [item, position] = positions.divide(row);
    const auto [line, x] = size[2].divide(static_cast<int>(position));
    const auto [z, y] = size[1].divide(line);
    return {item, {z, y, x}};
  }

  MARVIN_HOST_DEVICE Index row(const Point& point) const {
    return point.item * positions + ((point.at[0] * size[1] + point.at[1]) * size[2] + point.at[2]);
  }

  MARVIN_HOST_DEVICE bool holds(int axis, int coordinate) const {
    return static_cast<unsigned>(coordinate) < static_cast<unsigned>(size[axis]);
  }

  Shape shape(int rank = kAxes) const { return Shape(size + kAxes - rank, size + kAxes); }
};

struct Window {
  static constexpr Index kOutside = -1;

  Extent input;
  Extent output;
  Extent taps;
  AxisDivisor stride[kAxes] = {1, 1, 1};
  int padding[kAxes] = {0, 0, 0};
  int dilation[kAxes] = {1, 1, 1};

  MARVIN_HOST_DEVICE int start(const Point& out, int axis) const { return out.at[axis] * stride[axis] - padding[axis]; }

  // The input row that a tap of an output point reads.
  MARVIN_HOST_DEVICE Index input_row(const Point& out, const Point& tap) const {
    int at[kAxes];
    bool inside = true;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      at[axis] = start(out, axis) + tap.at[axis] * dilation[axis];
      inside &= input.holds(axis, at[axis]);
    }
    return inside ? input.row({out.item, {at[0], at[1], at[2]}}) : kOutside;
  }

  // The output row that reads an input point through a tap.
  MARVIN_HOST_DEVICE Index output_row(const Point& in, const Point& tap) const {
    int at[kAxes];
    bool inside = true;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int reach = in.at[axis] + padding[axis] - tap.at[axis] * dilation[axis];
      const auto [steps, rest] = stride[axis].divide(greater(reach, 0));
      at[axis] = steps;
      inside &= reach >= 0 && rest == 0 && output.holds(axis, steps);
    }
    return inside ? output.row({in.item, {at[0], at[1], at[2]}}) : kOutside;
  }

  bool has_unit_stride() const { return stride[0] == 1 && stride[1] == 1 && stride[2] == 1; }
  bool is_dilated() const { return dilation[0] > 1 || dilation[1] > 1 || dilation[2] > 1; }
  bool is_pointwise() const { return taps.positions == 1 && has_unit_stride() && input.positions == output.positions; }

  friend std::ostream& operator<<(std::ostream& stream, const Window& w) {
    return stream << w.input.shape() << w.output.shape() << " window" << w.taps.shape() << " stride"
                  << Shape(w.stride, w.stride + kAxes) << " padding" << Shape(w.padding, w.padding + kAxes)
                  << " dilation" << Shape(w.dilation, w.dilation + kAxes);
  }
};

// A window as a net file gives it.
struct WindowSettings {
  static constexpr double kLargest = 1 << 20;

  enum class Sizing : std::uint8_t { RoundDown, RoundUp, Transposed };

  Shape size{};
  Shape stride{1};
  Shape padding{0};
  Shape dilation{1};

  // For a transposed window, `given` is the output's size and the input's is worked out.
  Window over(const Shape& given, Sizing sizing) const {
    const int rank = given.rank();
    if (rank < 1 || rank > kAxes) fail("its input has ", rank, " spatial axes; it needs 1, 2 or 3");
    Window window;
    Shape taps;
    Shape found;
    for (int axis = 0, slot = kAxes - rank; axis < rank; ++axis, ++slot) {
      const auto along = [&](const Shape& list, const char* key) {
        if (list.rank() != 1 && list.rank() != rank) {
          fail(quote(key), " is ", list, ", but the input has ", rank, " spatial axes: ", given);
        }
        return static_cast<int>(list[list.rank() == 1 ? 0 : axis]);
      };
      taps.push_back(along(size, "window"));
      const Index step = window.stride[slot] = along(stride, "stride");
      const Index border = window.padding[slot] = along(padding, "padding");
      const Index span = (taps.back() - 1) * (window.dilation[slot] = along(dilation, "upscale")) + 1;
      // Rounding up lets a window overhang by less than a stride.
      const Index room = given[axis] + 2 * border - span + (sizing == Sizing::RoundUp ? step - 1 : 0);
      found.push_back(sizing == Sizing::Transposed ? (given[axis] - 1) * step + span - 2 * border
                      : room < 0                   ? 0
                                                   : room / step + 1);
      if (found.back() < 1)
        fail("the window ", size, " with padding ", padding, " does not fit the input's size ", given);
    }
    found.check_limits();
    window.taps = Extent(taps);
    window.input = Extent(sizing == Sizing::Transposed ? found : given);
    window.output = Extent(sizing == Sizing::Transposed ? given : found);
    return window;
  }
};

}  // namespace marvin

// ==== convolution/problem.hpp ========================================================================================
// A convolution to be computed. A matrix product is one whose window is a single cell.

namespace marvin {

// y = x * w, all channels-last: x is [items, input, in_channels], y is [items, output, out_channels],
// and w is [out_channels, taps, in_channels / groups]. Both channel counts are whole packs.
struct Geometry {
  Index items = 1;
  Index in_channels = kLanes;
  Index out_channels = kLanes;
  Index groups = 1;
  Window window{};

  MARVIN_HOST_DEVICE Index in_rows() const { return items * window.input.positions; }
  MARVIN_HOST_DEVICE Index out_rows() const { return items * window.output.positions; }
  MARVIN_HOST_DEVICE Index group_in() const { return in_channels / groups; }
  MARVIN_HOST_DEVICE Index group_out() const { return out_channels / groups; }
  MARVIN_HOST_DEVICE Index filter_size() const { return window.taps.positions * group_in(); }
  double flops() const {
    return 2 * static_cast<double>(out_rows() * out_channels) * static_cast<double>(filter_size());
  }
};

// The one of the three tensors that is computed from the other two.
enum class Unknown : std::uint8_t { Output, Input, Filter };

// What happens to the result on its way to memory, in this order.
struct Epilogue {
  bool accumulate = false;  // Adds what was there.
  bool addend = false;
  bool bias = false;
  Rectifier rectifier = Rectifier::None;
  bool gate = false;  // Zero where the gate is not positive: the gradient of a ReLU.

  // If not 0, only the maxima of windows of this depth by 2 by 2 cells are needed. A plan may ignore that.
  int pool_depth = 0;

  bool rectifies() const { return rectifier != Rectifier::None; }
  bool is_more_than_accumulate() const { return addend || bias || rectifies() || gate; }
};

struct Problem : Geometry {
  Unknown unknown = Unknown::Output;
  Epilogue epilogue{};

  MARVIN_HOST_DEVICE Index result_rows() const {
    return unknown == Unknown::Output ? out_rows() : unknown == Unknown::Input ? in_rows() : out_channels;
  }
  MARVIN_HOST_DEVICE Index result_columns() const {
    return unknown == Unknown::Output ? out_channels : unknown == Unknown::Input ? in_channels : filter_size();
  }
  Index result_count() const { return result_rows() * result_columns(); }

  // The products that make up one number of the result.
  MARVIN_HOST_DEVICE Index depth() const {
    if (unknown == Unknown::Filter) return out_rows();
    return window.taps.positions * (unknown == Unknown::Output ? group_in() : group_out());
  }

  // What the epilogue's pooling does.
  Window pooling() const {
    const Shape taps{epilogue.pool_depth, 2, 2};
    return WindowSettings{taps, taps}.over(window.output.shape(), WindowSettings::Sizing::RoundDown);
  }

  std::string key() const {
    const Epilogue& e = epilogue;
    return text(unknown == Unknown::Output  ? "output "
                : unknown == Unknown::Input ? "input "
                                            : "filter ",
                items, 'x', in_channels, "->", out_channels, '/', groups, ' ', window,
                e.accumulate ? " accumulate" : "", e.addend ? " addend" : "", e.bias ? " bias" : "",
                e.rectifies() ? " rectify" : "", e.rectifier == Rectifier::ReLU6 ? " to 6" : "", e.gate ? " gate" : "",
                e.pool_depth > 0 ? text(" pool ", e.pool_depth) : "");
  }
};

template <class Pointer>
struct OperandsOf {
  Pointer x{};
  Pointer w{};
  Pointer y{};
  Pointer bias{};
  Pointer addend{};
  Pointer gate{};
  Pointer pooled{};
  Pointer winners{};  // Of the pooling, if backward needs them.

  MARVIN_HOST_DEVICE Pointer result(Unknown unknown) const {
    return unknown == Unknown::Output ? y : unknown == Unknown::Input ? x : w;
  }
};

using Operands = OperandsOf<StorageT*>;

// An epilogue with its operands. Those that it does not use are null.
struct Finish {
  StorageT* result = nullptr;
  const StorageT* earlier = nullptr;
  const StorageT* addend = nullptr;
  const StorageT* bias = nullptr;
  const StorageT* gate = nullptr;
  Rectifier rectifier = Rectifier::None;

  static Finish of(const Problem& p, const Operands& operands) {
    const auto used = [](bool is_used, const StorageT* operand) { return is_used ? operand : nullptr; };
    const Epilogue& e = p.epilogue;
    return {operands.result(p.unknown),      used(e.accumulate, operands.result(p.unknown)),
            used(e.addend, operands.addend), used(e.bias, operands.bias),
            used(e.gate, operands.gate),     e.rectifier};
  }

  // Turns sums of products into the result's `packs`, which lie in `columns`. Several at once overlap their loads.
  template <class Offset, int kCount>
  MARVIN_HOST_DEVICE void apply(Pack (&sums)[kCount], const Offset (&packs)[kCount],
                                const Offset (&columns)[kCount]) const {
    const auto for_each = [&](bool used, const auto& change) {
      if (!used) return;
      MARVIN_UNROLL
      for (int i = 0; i < kCount; ++i) change(i);
    };
    const auto with = [&](const StorageT* operand, const Offset* places, const auto& change) {
      StoredPack<StorageT> loaded[kCount];
      if (!operand) return;
      for_each(true, [&](int i) { loaded[i] = PackIn{operand}.stored(places[i]); });
      for_each(true, [&](int i) { change(sums[i], loaded[i].unpacked()); });
    };
    const auto add = [](Pack& sum, const Pack& more) { sum += more; };
    with(earlier, packs, add);
    with(addend, packs, add);
    with(bias, columns, add);
    for_each(rectifier == Rectifier::ReLU, [&](int i) { sums[i] = rectified(sums[i], Rectifier::ReLU); });
    for_each(rectifier == Rectifier::ReLU6, [&](int i) { sums[i] = rectified(sums[i], Rectifier::ReLU6); });
    with(gate, packs, [](Pack& sum, const Pack& output) { sum = gated_by(output, sum); });
  }

  MARVIN_HOST_DEVICE void prefetch(Cell cell) const {
    for (const StorageT* operand : {earlier, addend, gate}) marvin::prefetch(operand, cell.index);
    marvin::prefetch(bias, cell.column);
  }

  MARVIN_HOST_DEVICE Pack applied(Cell cell, const Pack& sum) const {
    Pack sums[] = {sum};
    apply<Index, 1>(sums, {cell.index}, {cell.column});
    return sums[0];
  }

  MARVIN_HOST_DEVICE void store(Cell cell, const Pack& sum) const { store_pack(result, cell, applied(cell, sum)); }
};

// One way to compute one problem on the GPU.
struct Plan {
  std::string recipe{};  // What its engine needs to build it again.
  Index workspace = 0;
  std::function<void(const Queue&, const Operands&, char* workspace)> run{};
  bool awaits_inputs = false;
  bool pools = false;  // It writes the pooled result instead of the whole.
};

struct Constraints {
  static constexpr Index kWorkspace = 256 << 20;

  bool deterministic = false;
  bool tf32 = false;
};

// A source of plans. Building one may take a second, so drafts are built on worker threads. They may throw.
struct Engine {
  using Draft = std::function<Plan()>;

  const char* name;
  std::vector<Draft> (*propose)(const Device&, const Problem&, Constraints);
  Plan (*restore)(const Device&, const Problem&, Constraints, const std::string& recipe);
  bool also_unfused = false;  // A library's best kernel may lack the epilogue, and win even with a second pass.
};

// An engine whose plans are quick to build, so that a plan's place among the drafts is its whole recipe.
template <std::vector<Engine::Draft> (*kDrafts)(const Device&, const Problem&)>
struct Enumerated {
  static std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints /*constraints*/) {
    std::vector<Engine::Draft> drafts = kDrafts(device, problem);
    for (std::size_t i = 0; i < drafts.size(); ++i) {
      drafts[i] = [i, draft = drafts[i]] {
        Plan plan = draft();
        plan.recipe = text(i);
        return plan;
      };
    }
    return drafts;
  }

  static Plan restore(const Device& device, const Problem& problem, Constraints constraints,
                      const std::string& recipe) {
    const std::vector<Engine::Draft> drafts = propose(device, problem, constraints);
    for (std::size_t i = 0; i < drafts.size(); ++i) {
      if (recipe == text(i)) return drafts[i]();
    }
    fail("there is no such plan");
  }

  static constexpr Engine named(const char* name) { return {name, propose, restore}; }
};

}  // namespace marvin

// ==== convolution/reference.hpp ======================================================================================
// Convolution straight from its definition: the judge of every GPU plan, and the last resort when none exists.

namespace marvin::reference {

// The k-th of the products that make up the result at (row, column).
MARVIN_HOST_DEVICE inline ComputeT product(const Problem& p, const Operands& operands, Index row, Index column,
                                           Index k) {
  const Window& window = p.window;
  if (p.unknown == Unknown::Input) {
    const Index tap = k / p.group_out();
    const Index filter = column / p.group_in() * p.group_out() + k % p.group_out();
    const Index out = window.output_row(window.input.point(row), window.taps.point(tap));
    if (out == Window::kOutside) return 0;
    return widen(operands.y[out * p.out_channels + filter]) *
           widen(operands.w[filter * p.filter_size() + tap * p.group_in() + column % p.group_in()]);
  }
  const bool forward = p.unknown == Unknown::Output;
  const Index out = forward ? row : k;
  const Index filter = forward ? column : row;
  const Index weight = forward ? k : column;
  const Index in = window.input_row(window.output.point(out), window.taps.point(weight / p.group_in()));
  if (in == Window::kOutside) return 0;
  return widen(operands.x[in * p.in_channels + filter / p.group_out() * p.group_in() + weight % p.group_in()]) *
         widen(forward ? operands.w[filter * p.filter_size() + weight] : operands.y[out * p.out_channels + filter]);
}

// Of the pack at `cell`, the products first, first + step, and so on.
MARVIN_HOST_DEVICE inline Pack partial_sum(const Problem& p, const Operands& operands, Cell cell, Index first,
                                           Index step) {
  Pack sum{};
  for (int lane = 0; lane < kLanes; ++lane) {
    // A filter's packs run on across its rows, whose length need not be a whole number of them.
    const Index element = cell.index * kLanes + lane;
    for (Index k = first; k < p.depth(); k += step) {
      sum[lane] += product(p, operands, element / p.result_columns(), element % p.result_columns(), k);
    }
  }
  return sum;
}

inline Grid packs_of(const Problem& p) {
  if (p.unknown == Unknown::Filter) return {p.result_count() / kLanes};
  return {p.result_rows(), p.result_columns() / kLanes};
}

struct WholeKernel {
  Problem problem;
  Operands operands;
  Finish finish;
  Index columns;

  MARVIN_HOST_DEVICE void operator()(Team team) const {
    const Cell cell{team.row / columns, team.row % columns, team.row};
    Pack sum = partial_sum(problem, operands, cell, team.member, team.size);
    MARVIN_EACH_LANE(lane) sum[lane] = team.sum(sum[lane]);
    if (team.member == 0) finish.store(cell, sum);
  }
};

inline Plan restore(const Device& /*device*/, const Problem& problem, Constraints /*constraints*/,
                    const std::string& recipe) {
  return {recipe, 0, [problem](const Queue& queue, const Operands& operands, char* /*workspace*/) {
            const Grid packs = packs_of(problem);
            launch_teams(queue, {packs.count(), problem.depth()},
                         WholeKernel{problem, operands, Finish::of(problem, operands), packs.columns});
          }};
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints constraints) {
  return {[&device, problem, constraints] { return restore(device, problem, constraints, ""); }};
}

inline constexpr Engine kEngine{"reference", propose, restore};

}  // namespace marvin::reference

// ==== convolution/cpu.hpp ============================================================================================
// Convolution on the CPU: patches of the input, a tile at a time, times the filters.

// One binary runs on any x86-64, and uses wider vectors where they exist.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define MARVIN_VECTORISED __attribute__((target_clones("arch=x86-64-v3", "default"), optimize("O3")))
#else
#define MARVIN_VECTORISED
#endif

namespace marvin::cpu {

using Numbers = std::vector<ComputeT>;

struct Matrix {
  const ComputeT* data;
  Index row_stride;
  Index column_stride = 1;
};

template <int kRows, int kColumns>
__attribute__((always_inline)) inline void add_block(Matrix a, Matrix b, Index depth, ComputeT* c, Index c_stride) {
  ComputeT sums[kRows][kColumns] = {};
  for (Index k = 0; k < depth; ++k) {
    for (int i = 0; i < kRows; ++i) {
      const ComputeT factor = a.data[i * a.row_stride + k * a.column_stride];
      for (int j = 0; j < kColumns; ++j) sums[i][j] += factor * b.data[k * b.row_stride + j];
    }
  }
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) c[i * c_stride + j] += sums[i][j];
  }
}

// c += a * b, where the rows of b and c are contiguous.
MARVIN_VECTORISED inline void add_product(Index rows, Index columns, Index depth, Matrix a, Matrix b, ComputeT* c,
                                          Index c_stride) {
  constexpr int kTall = 8;
  constexpr int kWide = 8;
  for (Index j = 0; j < columns; j += columns - j >= kWide ? kWide : 1) {
    for (Index i = 0; i < rows; i += rows - i >= kTall ? kTall : 1) {
      const Matrix left{a.data + i * a.row_stride, a.row_stride, a.column_stride};
      const Matrix right{b.data + j, b.row_stride};
      ComputeT* block = c + i * c_stride + j;
      if (columns - j >= kWide) {
        rows - i >= kTall ? add_block<kTall, kWide>(left, right, depth, block, c_stride)
                          : add_block<1, kWide>(left, right, depth, block, c_stride);
      } else {
        rows - i >= kTall ? add_block<kTall, 1>(left, right, depth, block, c_stride)
                          : add_block<1, 1>(left, right, depth, block, c_stride);
      }
    }
  }
}

class Convolver {
 public:
  Convolver(const Problem& problem, const Operands& operands)
      : p_(problem), operands_(operands), result_(problem.result_count()) {}

  void run() {
    if (p_.unknown != Unknown::Input) x_ = widened(operands_.x, p_.in_rows() * p_.in_channels);
    if (p_.unknown != Unknown::Filter) w_ = widened(operands_.w, p_.out_channels * p_.filter_size());
    if (p_.unknown != Unknown::Output) y_ = widened(operands_.y, p_.out_rows() * p_.out_channels);
    p_.unknown == Unknown::Output ? find_output() : p_.unknown == Unknown::Input ? find_input() : find_filter();
    const Finish finish = Finish::of(p_, operands_);
    const Grid packs = reference::packs_of(p_);
    parallel_for(packs.count(), kCellsPerThreadTask, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i)
        finish.store({i / packs.columns, i % packs.columns, i}, load_pack(result_.data(), i));
    });
  }

 private:
  static constexpr Index kTile = 64;

  // Output rows and a range of one group's filter weights: a piece of the matrix of patches.
  struct Tile {
    Index first_row;
    Index rows;
    Index group;
    Index first_weight;
    Index weights;
  };

  static Numbers widened(const StorageT* data, Index count) {
    Numbers wide(count);
    parallel_for(count, kCellsPerThreadTask * kLanes, [&](Index begin, Index end) {
      std::transform(data + begin, data + end, wide.begin() + begin, widen);
    });
    return wide;
  }

  static Index grain(Index work_per_turn) { return (1 << 18) / work_per_turn; }

  // Calls visit(offset in the tile, offset in x, count) for each run of channels that lies inside the input.
  template <class Visit>
  void each_run(const Tile& tile, const Visit& visit) const {
    const Index channels = p_.group_in();
    for (Index weight = 0, count = 0; weight < tile.weights; weight += count) {
      const Point tap = p_.window.taps.point((tile.first_weight + weight) / channels);
      const Index channel = (tile.first_weight + weight) % channels;
      count = lesser(channels - channel, tile.weights - weight);
      for (Index row = 0; row < tile.rows; ++row) {
        const Index in = p_.window.input_row(p_.window.output.point(tile.first_row + row), tap);
        if (in != Window::kOutside)
          visit(row * tile.weights + weight, in * p_.in_channels + tile.group * channels + channel, count);
      }
    }
  }

  Matrix gather(const Tile& tile, Numbers& patches) const {
    patches.assign(tile.rows * tile.weights, 0);
    each_run(tile, [&](Index to, Index from, Index count) { std::copy_n(&x_[from], count, &patches[to]); });
    return {patches.data(), tile.weights};
  }

  Index y_offset(const Tile& tile) const { return tile.first_row * p_.out_channels + tile.group * p_.group_out(); }

  // As the product of the filters and the transposed patches, so that the small side is what gets transposed.
  void find_output() {
    const Index size = p_.filter_size();
    parallel_for(divide_up(p_.out_rows(), kTile) * p_.groups, grain(kTile * size * p_.group_out()),
                 [&](Index begin, Index end) {
                   Numbers patches;
                   Numbers columns;
                   Numbers sums;
                   for (Index task = begin; task < end; ++task) {
                     const Index first = task / p_.groups * kTile;
                     const Tile tile{first, lesser(kTile, p_.out_rows() - first), task % p_.groups, 0, size};
                     gather(tile, patches);
                     columns.resize(patches.size());
                     for (Index k = 0; k < size; ++k) {
                       for (Index row = 0; row < tile.rows; ++row)
                         columns[k * tile.rows + row] = patches[row * size + k];
                     }
                     sums.assign(p_.group_out() * tile.rows, 0);
                     add_product(p_.group_out(), tile.rows, size, {&w_[tile.group * p_.group_out() * size], size},
                                 {columns.data(), tile.rows}, sums.data(), tile.rows);
                     for (Index row = 0; row < tile.rows; ++row) {
                       ComputeT* y = &result_[y_offset(tile) + row * p_.out_channels];
                       for (Index filter = 0, count = p_.group_out(); filter < count; ++filter)
                         y[filter] = sums[filter * tile.rows + row];
                     }
                   }
                 });
  }

  // Patches overlap within an item, so a thread takes whole items.
  void find_input() {
    const Index size = p_.filter_size();
    const Index positions = p_.window.output.positions;
    parallel_for(p_.items, greater(kTile / 2 / positions, grain(positions * size * p_.out_channels)),
                 [&](Index begin, Index end) {
                   Numbers patches;
                   for (Index first = begin * positions; first < end * positions; first += kTile) {
                     for (Index group = 0; group < p_.groups; ++group) {
                       const Tile tile{first, lesser(kTile, end * positions - first), group, 0, size};
                       patches.assign(tile.rows * size, 0);
                       add_product(tile.rows, size, p_.group_out(), {&y_[y_offset(tile)], p_.out_channels},
                                   {&w_[group * p_.group_out() * size], size}, patches.data(), size);
                       each_run(tile, [&](Index from, Index to, Index count) {
                         for (Index i = 0; i < count; ++i) result_[to + i] += patches[from + i];
                       });
                     }
                   }
                 });
  }

  // A thread takes some weights of every filter, so no two add to the same number.
  void find_filter() {
    const Index size = p_.filter_size();
    const Index width = size > 4 * kTile ? kTile : 2 * kLanes;
    const Index ranges = divide_up(size, width);
    parallel_for(ranges * p_.groups, grain(p_.out_rows() * width * p_.group_out()), [&](Index begin, Index end) {
      Numbers patches;
      for (Index task = begin; task < end; ++task) {
        const Index weight = task % ranges * width;
        for (Index first = 0; first < p_.out_rows(); first += kTile) {
          const Tile tile{first, lesser(kTile, p_.out_rows() - first), task / ranges, weight,
                          lesser(width, size - weight)};
          add_product(p_.group_out(), tile.weights, tile.rows, {&y_[y_offset(tile)], 1, p_.out_channels},
                      gather(tile, patches), &result_[tile.group * p_.group_out() * size + weight], size);
        }
      }
    });
  }

  const Problem& p_;
  const Operands& operands_;
  Numbers x_;
  Numbers w_;
  Numbers y_;
  Numbers result_;
};

}  // namespace marvin::cpu

// ==== convolution/cublas.hpp =========================================================================================
// Plans from cuBLASLt, for problems that are plain matrix products.

namespace marvin::cublas {

inline void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLASLt failed: ", cublasLtGetStatusString(status));
}

// Threads may share it. It is never destroyed, because cuBLASLt may be unloaded before a global net is.
inline cublasLtHandle_t handle_of(const Device& device) {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, cublasLtHandle_t>;
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = (*handles)[device.id()];
  device.select();
  if (!handle) check(cublasLtCreate(&handle));
  return handle;
}

constexpr cudaDataType_t data_type(Element element) {
  return element == Element::Half       ? CUDA_R_16F
         : element == Element::BFloat16 ? CUDA_R_16BF
         : element == Element::Float    ? CUDA_R_32F
                                        : CUDA_R_64F;
}

// cuBLAS is column-major, so it sees every tensor transposed: y' = w x', x' = w' y', and w' = x' y.
class Product {
 public:
  Product(const Device& device, const Problem& problem, Constraints constraints)
      : p_(problem),
        handle_(handle_of(device)),
        x_(layout(p_.in_channels, p_.in_rows())),
        w_(layout(p_.in_channels, p_.out_channels)),
        y_(layout(p_.out_channels, p_.out_rows())) {
    const cublasComputeType_t arithmetic = kCompute == Element::Double ? CUBLAS_COMPUTE_64F
                                           : kStorage == Element::Float && constraints.tf32
                                               ? CUBLAS_COMPUTE_32F_FAST_TF32
                                               : CUBLAS_COMPUTE_32F;
    cublasLtMatmulDesc_t operation = nullptr;
    check(cublasLtMatmulDescCreate(&operation, arithmetic, data_type(kCompute)));
    operation_.reset(operation);
    set(CUBLASLT_MATMUL_DESC_TRANSA, p_.unknown == Unknown::Output ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, p_.unknown == Unknown::Filter ? CUBLAS_OP_T : CUBLAS_OP_N);
    const bool rectify = p_.epilogue.rectifies();
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, p_.epilogue.bias
                                           ? (rectify ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS)
                                           : (rectify ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT));
  }

  // Each as its bytes.
  Names algorithms() const {
    constexpr int kConsidered = 8;
    cublasLtMatmulPreference_t raw = nullptr;
    check(cublasLtMatmulPreferenceCreate(&raw));
    const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(raw);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
      check(cublasLtMatmulPreferenceSetAttribute(raw, name, &value, sizeof value));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{32} << 20);
    // The other schemes add partial sums in 16 bits, or in no fixed order.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto name : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(name, std::uint32_t{16});
    }
    std::array<cublasLtMatmulHeuristicResult_t, kConsidered> found{};
    int count = 0;
    const auto [a, b, c] = in_order<cublasLtMatrixLayout_t>(x_.get(), w_.get(), y_.get());
    check(
        cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), a, b, c, c, raw, kConsidered, found.data(), &count));
    Names recipes;
    for (int i = 0; i < count; ++i) {
      if (found[i].state == CUBLAS_STATUS_SUCCESS) recipes.emplace_back(bytes_of(found[i]));
    }
    return recipes;
  }

  void run(const cublasLtMatmulHeuristicResult_t& algorithm, const Queue& queue, const Operands& operands,
           void* workspace) {
    const ComputeT alpha = 1;
    const ComputeT beta = p_.epilogue.accumulate || p_.epilogue.addend;
    if (p_.epilogue.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, static_cast<const void*>(operands.bias));
    const auto [a_layout, b_layout, c_layout] = in_order<cublasLtMatrixLayout_t>(x_.get(), w_.get(), y_.get());
    const auto [a, b, c] = in_order(operands.x, operands.w, operands.y);
    check(cublasLtMatmul(handle_, operation_.get(), &alpha, a, a_layout, b, b_layout, &beta,
                         p_.epilogue.addend ? operands.addend : c, c_layout, c, c_layout, &algorithm.algo, workspace,
                         algorithm.workspaceSize, queue.stream));
  }

 private:
  using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  static MatrixLayout layout(Index rows, Index columns) {
    cublasLtMatrixLayout_t raw = nullptr;
    check(cublasLtMatrixLayoutCreate(&raw, data_type(kStorage), rows, columns, rows));
    return MatrixLayout(raw);
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t name, T value) {
    check(cublasLtMatmulDescSetAttribute(operation_.get(), name, static_cast<const void*>(&value), sizeof value));
  }

  // The left factor, the right factor, the result.
  template <class T>
  std::array<T, 3> in_order(T x, T w, T y) const {
    if (p_.unknown == Unknown::Output) return {w, x, y};
    return p_.unknown == Unknown::Input ? std::array{w, y, x} : std::array{x, y, w};
  }

  Problem p_;
  cublasLtHandle_t handle_;
  MatrixLayout x_;
  MatrixLayout w_;
  MatrixLayout y_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
};

// cuBLASLt lets the bytes of an algorithm be stored, for the same version of the library.
inline Plan restore(const Device& device, const Problem& problem, Constraints constraints, const std::string& recipe) {
  const auto algorithm = ByteReader(recipe).read<cublasLtMatmulHeuristicResult_t>("the algorithm");
  const auto product = std::make_shared<Product>(device, problem, constraints);
  return {recipe, static_cast<Index>(algorithm.workspaceSize),
          [=](const Queue& queue, const Operands& operands, char* workspace) {
            product->run(algorithm, queue, operands, workspace);
          }};
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints constraints) {
  const Epilogue& epilogue = problem.epilogue;
  if (!problem.window.is_pointwise() || problem.groups > 1 || epilogue.gate || epilogue.rectifier == Rectifier::ReLU6 ||
      (epilogue.accumulate && epilogue.addend))
    return {};
  std::vector<Engine::Draft> drafts;
  for (const std::string& recipe : Product(device, problem, constraints).algorithms()) {
    drafts.emplace_back(
        [&device, problem, constraints, recipe] { return restore(device, problem, constraints, recipe); });
  }
  return drafts;
}

inline constexpr Engine kEngine{.name = "cublas", .propose = propose, .restore = restore, .also_unfused = true};

}  // namespace marvin::cublas

// ==== convolution/cudnn_backend.hpp ==================================================================================
// A small owner for the descriptors of cuDNN's backend API, and a pool of handles.

// CUDA 12.5 is not tested, but has every call that is used, so it is let through.
#if CUDART_VERSION < 12050 || CUDNN_MAJOR != 9 || CUDNN_MINOR < 8
#error "Marvin needs CUDA 12.6 or newer, and cuDNN 9.8 or a newer cuDNN 9: ./compile.sh --fetch-toolkit gets both."
#endif

namespace marvin::cudnn {

inline void check(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  fail("cuDNN failed: ", cudnnGetErrorString(status), ' ', detail.data());
}

// A handle serves one thread at a time. None is ever destroyed, because cuDNN may be
// unloaded before a global net's destructor runs.
class Handle {
 public:
  explicit Handle(const Device& device) : device_(device.id()) {
    device.select();
    if (const std::lock_guard lock(pool().mutex); !pool().idle[device_].empty()) {
      handle_ = pool().idle[device_].back();
      pool().idle[device_].pop_back();
      return;
    }
    check(cudnnCreate(&handle_));
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    const std::lock_guard lock(pool().mutex);
    pool().idle[device_].push_back(handle_);
  }

  cudnnHandle_t get() const { return handle_; }

 private:
  struct Pool {
    std::mutex mutex;
    std::map<int, std::vector<cudnnHandle_t>> idle;
  };

  static Pool& pool() {
    static auto* const handles = new Pool;
    return *handles;
  }

  int device_;
  cudnnHandle_t handle_ = nullptr;
};

// Setters chain, and a descriptor keeps alive those that it refers to.
class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) : state_(std::make_shared<State>()) {
    cudnnBackendDescriptor_t raw = nullptr;
    check(cudnnBackendCreateDescriptor(type, &raw));
    state_->owned.reset(raw);
  }

  cudnnBackendDescriptor_t raw() const { return state_->owned.get(); }

  template <class T>
  Descriptor& set(Name name, const std::vector<T>& values) {
    check(cudnnBackendSetAttribute(raw(), name, type_of<T>(), std::ssize(values), values.data()));
    return *this;
  }

  Descriptor& set(Name name, const std::vector<Descriptor>& others) {
    const std::vector<void*> raws = raws_of(others);
    check(cudnnBackendSetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(raws),
                                   static_cast<const void*>(raws.data())));
    state_->referred.insert(state_->referred.end(), others.begin(), others.end());
    return *this;
  }

  Descriptor& set(Name name, const Descriptor& other) { return set(name, std::vector<Descriptor>(1, other)); }

  template <class T>
    requires std::is_scalar_v<T>
  Descriptor& set(Name name, T value) {
    check(cudnnBackendSetAttribute(raw(), name, type_of<T>(), 1, static_cast<const void*>(&value)));
    return *this;
  }

  Descriptor& finalize() {
    check(cudnnBackendFinalize(raw()));
    return *this;
  }

  template <class T>
  std::vector<T> get(Name name, Index at_most) const {
    std::vector<T> values(at_most);
    Index count = 0;
    check(cudnnBackendGetAttribute(raw(), name, type_of<T>(), at_most, &count, values.data()));
    return {values.begin(), values.begin() + std::clamp<Index>(count, 0, at_most)};
  }

  std::string get_text(Name name) const {
    Index length = 0;
    check(cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_CHAR, 0, &length, nullptr));
    const std::vector<char> letters = get<char>(name, length);
    return {letters.begin(), letters.end()};
  }

  std::vector<Descriptor> get_descriptors(Name name, cudnnBackendDescriptorType_t type, Index at_most) const {
    std::vector<Descriptor> found;
    while (std::ssize(found) < at_most) found.emplace_back(type).state_->referred.push_back(*this);
    std::vector<void*> raws = raws_of(found);
    Index count = 0;
    check(cudnnBackendGetAttribute(raw(), name, CUDNN_TYPE_BACKEND_DESCRIPTOR, at_most, &count,
                                   static_cast<void*>(raws.data())));
    found.erase(found.begin() + lesser(count, at_most), found.end());
    return found;
  }

 private:
  struct State {
    std::vector<Descriptor> referred;
    Owned<cudnnBackendDescriptor_t, cudnnBackendDestroyDescriptor> owned;
  };

  static std::vector<void*> raws_of(const std::vector<Descriptor>& descriptors) {
    std::vector<void*> raws(descriptors.size());
    std::transform(descriptors.begin(), descriptors.end(), raws.begin(), [](const Descriptor& d) { return d.raw(); });
    return raws;
  }

  static constexpr auto type_for(const bool*) { return CUDNN_TYPE_BOOLEAN; }
  static constexpr auto type_for(const char*) { return CUDNN_TYPE_CHAR; }
  static constexpr auto type_for(const int*) { return CUDNN_TYPE_INT32; }
  static constexpr auto type_for(const Index*) { return CUDNN_TYPE_INT64; }
  static constexpr auto type_for(const float*) { return CUDNN_TYPE_FLOAT; }
  static constexpr auto type_for(const double*) { return CUDNN_TYPE_DOUBLE; }
  static constexpr auto type_for(void* const*) { return CUDNN_TYPE_VOID_PTR; }
  static constexpr auto type_for(const cudnnDataType_t*) { return CUDNN_TYPE_DATA_TYPE; }
  static constexpr auto type_for(const cudnnConvolutionMode_t*) { return CUDNN_TYPE_CONVOLUTION_MODE; }
  static constexpr auto type_for(const cudnnPointwiseMode_t*) { return CUDNN_TYPE_POINTWISE_MODE; }
  static constexpr auto type_for(const cudnnGenStatsMode_t*) { return CUDNN_TYPE_GENSTATS_MODE; }
  static constexpr auto type_for(const cudnnBackendHeurMode_t*) { return CUDNN_TYPE_HEUR_MODE; }
  static constexpr auto type_for(const cudnnBackendNumericalNote_t*) { return CUDNN_TYPE_NUMERICAL_NOTE; }
  static constexpr auto type_for(const cudnnBackendBehaviorNote_t*) { return CUDNN_TYPE_BEHAVIOR_NOTE; }

  template <class T>
  static constexpr cudnnBackendAttributeType_t type_of() {
    return type_for(static_cast<const T*>(nullptr));
  }

  std::shared_ptr<State> state_;
};

}  // namespace marvin::cudnn

// ==== convolution/cudnn_faults.hpp ===================================================================================
// What is known to be wrong with a cuDNN: a library that does not suit this build, and engines that must not be used.

namespace marvin::cudnn {

// cuDNN, cuBLAS and NCCL all write 9.8.1 as 90801.
inline std::string version_text(Index number) {
  return text(number / 10000, '.', number / 100 % 100, '.', number % 100);
}

inline Index loaded_version() { return static_cast<Index>(cudnnGetVersion()); }

// A later cuDNN 9 runs what an earlier one built, but not the other way round.
inline void check_library() {
  const std::string loaded = "the loaded cuDNN " + version_text(loaded_version());
  if (loaded_version() / 100 < CUDNN_VERSION / 100) {
    fail(loaded, " is older than the header ", version_text(CUDNN_VERSION),
         " that this was built with: build again with ./compile.sh");
  }
  if (const std::size_t cuda = cudnnGetCudartVersion() / 1000; cuda != CUDART_VERSION / 1000) {
    fail(loaded, " is for CUDA ", cuda, ", but this was built with CUDA ", CUDART_VERSION / 1000,
         ": install nvidia-cudnn-cu", CUDART_VERSION / 1000, " with pip, and build again");
  }
}

// An engine that cuDNN offers for a problem.
struct Offer {
  Index version;
  int architecture;  // 90 for sm_90.
  Unknown unknown;
  Index engine;  // Graphs with a fused epilogue number theirs differently.
  bool fused = false;
  bool volume = false;
  bool tensor_cores = false;
  Element storage = kStorage;
};

// These fail only on some shapes or now and then, so the tuner's sampled check could miss them. The engines and
// versions are those of PyTorch's errata: see its pull requests 167024, 171747, 189207 and 190112.
constexpr bool is_faulty(const Offer& offer) {
  const auto in = [&](Index first, Index fixed) { return offer.version >= first && offer.version < fixed; };
  const auto is = [&](Unknown unknown, Index engine) {
    return !offer.fused && offer.unknown == unknown && offer.engine == engine;
  };
  const bool narrow = offer.storage == Element::Half || offer.storage == Element::BFloat16;
  // Which fused engine holds the same kernel is not published, so there the epilogue becomes a second pass.
  const bool wrong_forward =
      in(90800, 91500) && (is(Unknown::Output, 23) || (narrow && offer.fused && offer.unknown == Unknown::Output));
  const bool wrong_tf32 = in(91002, 91600) && offer.storage == Element::Float && offer.tensor_cores;
  const bool unrepeatable = offer.architecture == 86 && in(92301, 92400) && is(Unknown::Output, 5);
  const bool out_of_bounds = offer.architecture == 120 && offer.version >= 92300 &&
                             (is(Unknown::Output, 58) || is(Unknown::Input, 63) || is(Unknown::Filter, 63));
  return (offer.volume && (wrong_forward || wrong_tf32 || is(Unknown::Input, 23))) || unrepeatable || out_of_bounds;
}

}  // namespace marvin::cudnn

// ==== convolution/cudnn.hpp ==========================================================================================
// Plans from cuDNN: a problem as an operation graph, and the engines that its heuristics offer for it.

namespace marvin::cudnn {

constexpr cudnnDataType_t data_type(Element element) {
  return element == Element::Half       ? CUDNN_DATA_HALF
         : element == Element::BFloat16 ? CUDNN_DATA_BFLOAT16
         : element == Element::Float    ? CUDNN_DATA_FLOAT
                                        : CUDNN_DATA_DOUBLE;
}

// NOLINTNEXTLINE(performance-enum-size): cuDNN takes 64-bit identifiers.
enum Uid : Index { kX = 1, kW, kY, kBias, kAddend, kGate, kFirstVirtual };

inline Descriptor properties_of(const Device& device) {
  return Descriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR).set(CUDNN_ATTR_DEVICEPROP_DEVICE_ID, device.id()).finalize();
}

class OperationGraph {
 public:
  explicit OperationGraph(const Problem& problem) : p_(problem), rank_(is_flat(problem.window) ? 2 : 3) {
    const Epilogue& epilogue = p_.epilogue;
    const Uid result = p_.unknown == Unknown::Output ? kY : p_.unknown == Unknown::Input ? kX : kW;
    // Alone, accumulation is the convolution's own beta. In a chain, that must stay 0.
    const bool chained = epilogue.is_more_than_accumulate();
    remaining_ =
        chained ? epilogue.accumulate + epilogue.addend + epilogue.bias + epilogue.rectifies() + epilogue.gate : 0;
    Descriptor latest = next_tensor(result);
    add_convolution(latest, epilogue.accumulate && !chained);
    const auto then = [&](cudnnPointwiseMode_t mode, const Descriptor* other) {
      --remaining_;
      const Descriptor next = next_tensor(result);
      add_pointwise(mode, latest, other, next);
      latest = next;
    };
    const auto with = [&](cudnnPointwiseMode_t mode, const Descriptor& other) { then(mode, &other); };
    if (chained && (epilogue.accumulate || epilogue.addend))
      with(CUDNN_POINTWISE_ADD, tensor(kAddend, shape_of(result)));
    if (epilogue.bias) with(CUDNN_POINTWISE_ADD, tensor(kBias, Shape{1, p_.result_columns()}.extended_to(rank_ + 2)));
    if (epilogue.rectifies()) then(CUDNN_POINTWISE_RELU_FWD, nullptr);
    if (epilogue.gate) with(CUDNN_POINTWISE_RELU_BWD, tensor(kGate, shape_of(result)));
  }

  // Best first, without those whose arithmetic is not what was asked for.
  std::vector<Descriptor> configurations(const Device& device, Constraints constraints) const {
    constexpr Index kConsidered = 48;
    Descriptor graph(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_).finalize();
    std::vector<Descriptor> found;
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      Descriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
      heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, properties_of(device));
      heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph).set(CUDNN_ATTR_ENGINEHEUR_MODE, mode).finalize();
      found =
          heuristics.get_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, kConsidered);
      std::erase_if(found,
                    [&](const Descriptor& configuration) { return !is_allowed(configuration, device, constraints); });
      if (!found.empty()) break;
    }
    return found;
  }

  static Descriptor engine_of(const Descriptor& configuration) {
    return configuration.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  }

 private:
  static bool is_flat(const Window& window) {
    return window.input.size[0] == 1 && window.output.size[0] == 1 && window.taps.size[0] == 1 &&
           window.padding[0] == 0;
  }

  bool is_allowed(const Descriptor& configuration, const Device& device, Constraints constraints) const {
    const Descriptor engine = engine_of(configuration);
    const auto notes =
        engine.get<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
    const Offer offer{.version = loaded_version(),
                      .architecture = device.properties().major * 10 + device.properties().minor,
                      .unknown = p_.unknown,
                      .engine = engine.get<Index>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, 1).at(0),
                      .fused = operations_.size() > 1,
                      .volume = rank_ == 3,
                      .tensor_cores = contains(notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE)};
    const bool rounds_floats = kStorage == Element::Float && !constraints.tf32;
    return !is_faulty(offer) && !contains(notes, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
           !contains(notes, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) &&
           !(rounds_floats && offer.tensor_cores) &&
           !(constraints.deterministic && contains(notes, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC));
  }

  Shape shape_of(Uid uid) const {
    if (uid == kW) return {p_.out_channels, p_.group_in(), p_.window.taps.shape(rank_)};
    if (uid == kX) return {p_.items, p_.in_channels, p_.window.input.shape(rank_)};
    return {p_.items, p_.out_channels, p_.window.output.shape(rank_)};
  }

  static Descriptor tensor(Index uid, const Shape& shape) {
    Shape strides(shape.size(), 1);
    strides[0] = shape.item_size();
    for (int axis = 2; axis < shape.rank(); ++axis) strides[axis] = shape.from(axis + 1).count() * shape.channels();
    return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .set(CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(uid >= kFirstVirtual ? kCompute : kStorage))
        .set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape)
        .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
        .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, uid)
        .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Index{16})
        .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, uid >= kFirstVirtual)
        .finalize();
  }

  // Only the last tensor of the chain reaches memory.
  Descriptor next_tensor(Uid result) const {
    return tensor(remaining_ == 0 ? result : kFirstVirtual + remaining_, shape_of(result));
  }

  void add_convolution(const Descriptor& result, bool accumulate) {
    struct Names {
      cudnnBackendDescriptorType_t type;
      Descriptor::Name alpha, beta, convolution, x, w, y;
    };
#define MARVIN_NAMES(type, prefix, x, w, y) \
  Names { type, prefix##_ALPHA, prefix##_BETA, prefix##_CONV_DESC, prefix##_##x, prefix##_##w, prefix##_##y }
    constexpr std::array<Names, 3> kNames{MARVIN_NAMES(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
                                                       CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD, X, W, Y),
                                          MARVIN_NAMES(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
                                                       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA, DX, W, DY),
                                          MARVIN_NAMES(CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
                                                       CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER, X, DW, DY)};
#undef MARVIN_NAMES
    const Window& window = p_.window;
    const auto axes = [&](const auto& values) { return Shape(values + kAxes - rank_, values + kAxes); };
    Descriptor convolution(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
    convolution.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, data_type(kCompute))
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Index{rank_})
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, axes(window.padding))
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, axes(window.padding))
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, axes(window.dilation))
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, axes(window.stride))
        .finalize();
    const Names& names = kNames[static_cast<int>(p_.unknown)];
    const auto operand = [&](Unknown role, Uid uid) {
      return p_.unknown == role ? result : tensor(uid, shape_of(uid));
    };
    operations_.push_back(Descriptor(names.type)
                              .set(names.convolution, convolution)
                              .set(names.x, operand(Unknown::Input, kX))
                              .set(names.w, operand(Unknown::Filter, kW))
                              .set(names.y, operand(Unknown::Output, kY))
                              .set(names.alpha, ComputeT{1})
                              .set(names.beta, static_cast<ComputeT>(accumulate))
                              .finalize());
  }

  void add_pointwise(cudnnPointwiseMode_t mode, const Descriptor& from, const Descriptor* other, const Descriptor& to) {
    Descriptor pointwise(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    pointwise.set(CUDNN_ATTR_POINTWISE_MODE, mode).set(CUDNN_ATTR_POINTWISE_MATH_PREC, data_type(kCompute));
    if (mode == CUDNN_POINTWISE_RELU_FWD && p_.epilogue.rectifier == Rectifier::ReLU6)
      pointwise.set(CUDNN_ATTR_POINTWISE_RELU_UPPER_CLIP, 6.0);
    pointwise.finalize();
    Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, pointwise);
    if (mode == CUDNN_POINTWISE_RELU_BWD) {
      operation.set(CUDNN_ATTR_OPERATION_POINTWISE_DYDESC, from).set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, *other);
      operation.set(CUDNN_ATTR_OPERATION_POINTWISE_DXDESC, to);
    } else {
      operation.set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, from).set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, to);
      if (other) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, *other);
    }
    operations_.push_back(operation.finalize());
  }

  const Problem& p_;
  int rank_;
  int remaining_ = 0;
  std::vector<Descriptor> operations_;
};

inline void execute(const Descriptor& plan, const Problem& problem, const Queue& queue, const Operands& operands,
                    void* workspace) {
  std::vector<Index> uids{kX, kW, kY};
  std::vector<void*> pointers{operands.x, operands.w, operands.y};
  const auto bind = [&](bool used, Uid uid, void* pointer) {
    if (used) uids.push_back(uid), pointers.push_back(pointer);
  };
  const Epilogue& epilogue = problem.epilogue;
  bind(epilogue.bias, kBias, operands.bias);
  bind(epilogue.addend, kAddend, operands.addend);
  bind(epilogue.accumulate && epilogue.is_more_than_accumulate(), kAddend, operands.result(problem.unknown));
  bind(epilogue.gate, kGate, operands.gate);
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, uids).set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers);
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace).finalize();
  const Handle handle(*queue.device);
  check(cudnnSetStream(handle.get(), queue.stream));
  const cudnnStatus_t status = cudnnBackendExecute(handle.get(), plan.raw(), pack.raw());
  cudnnSetStream(handle.get(), cudaStreamLegacy);  // The handle outlives the stream.
  check(status);
}

inline Plan finalized(Descriptor plan, const Device& device, const Problem& problem, std::string recipe) {
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, properties_of(device)).finalize();
  if (recipe.empty()) recipe = plan.get_text(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION);
  return {recipe, plan.get<Index>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 1).at(0),
          [plan, problem](const Queue& queue, const Operands& operands, char* workspace) {
            execute(plan, problem, queue, operands, workspace);
          }};
}

inline bool compiles_at_run_time(const Descriptor& configuration) {
  return contains(OperationGraph::engine_of(configuration)
                      .get<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_BEHAVIOR_NOTE_TYPE_COUNT),
                  CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
}

// A plan that had to be compiled is saved whole. For any other, its rank among the configurations is enough.
inline Plan build(const Device& device, const Problem& problem, const Descriptor& configuration, Index rank) {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
  return finalized(plan, device, problem, compiles_at_run_time(configuration) ? "" : text(rank));
}

inline Plan restore(const Device& device, const Problem& problem, Constraints constraints, const std::string& recipe) {
  if (const std::optional<double> rank = parse_number(recipe)) {
    const std::vector<Descriptor> configurations = OperationGraph(problem).configurations(device, constraints);
    if (*rank < 0 || *rank >= static_cast<double>(configurations.size())) fail("cuDNN no longer offers this plan");
    return build(device, problem, configurations[static_cast<Index>(*rank)], static_cast<Index>(*rank));
  }
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, std::vector<char>(recipe.begin(), recipe.end()));
  return finalized(plan, device, problem, recipe);
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& problem, Constraints constraints) {
  if (problem.epilogue.accumulate && problem.epilogue.addend) return {};
  // Compiling takes up to a second a plan, which a tiny problem would never win back.
  const bool tiny = problem.flops() < 1e7;
  int precompiled = tiny ? 4 : 14;
  int compiled = tiny ? 0 : 3;
  std::vector<Engine::Draft> drafts;
  const std::vector<Descriptor> configurations = OperationGraph(problem).configurations(device, constraints);
  for (Index rank = 0; rank < std::ssize(configurations); ++rank) {
    if ((compiles_at_run_time(configurations[rank]) ? compiled : precompiled)-- <= 0) continue;
    drafts.emplace_back(
        [&device, problem, chosen = configurations[rank], rank] { return build(device, problem, chosen, rank); });
  }
  return drafts;
}

inline constexpr Engine kEngine{.name = "cudnn", .propose = propose, .restore = restore, .also_unfused = true};

}  // namespace marvin::cudnn

// ==== convolution/depthwise.hpp ======================================================================================
// The input's gradient in a depthwise convolution of stride 2, where cuDNN is six times off the speed of memory.

namespace marvin::depthwise {

inline constexpr int kDown = 1;    // The axis of a strip: the cells that one thread computes.
inline constexpr int kStride = 2;  // Along it.
inline constexpr int kStrip = 4;   // Its windows overlap in registers, and those of its neighbours in the cache.

// From [channel, tap] to [tap, channel].
struct TransposeKernel {
  const StorageT* filters;
  StorageT* by_tap;
  Index taps;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    Pack weights;
    MARVIN_EACH_LANE(lane) weights[lane] = widen(filters[(cell.column * kLanes + lane) * taps + cell.row]);
    store_pack(by_tap, cell, weights);
  }
};

// kTaps lie along the strip. Strips start in the padding, so that in all of them the same taps meet the same cells.
template <int kTaps>
struct StripKernel {
  static constexpr int kLead = (kTaps - 1) / kStride;
  static constexpr int kSources = kLead + kStrip / kStride;

  Window across;  // With a single tap along the strip.
  Extent strips;
  int padding;
  int packs;
  PackIn dy{};
  PackIn by_tap{};
  Finish finish{};

  explicit StripKernel(const Problem& problem)
      : across(problem.window), padding(across.padding[kDown]), packs(static_cast<int>(problem.in_channels / kLanes)) {
    across.taps = Extent(across.taps.shape().with(kDown, 1));
    across.padding[kDown] = 0;
    strips = Extent(across.input.shape().with(kDown, divide_up(across.input.size[kDown] + padding, kStrip)));
  }

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    Point top = strips.point(cell.row);
    const int start = top.at[kDown] * kStrip;
    const int width = across.taps.size[2];
    top.at[kDown] = 0;

    Pack sums[kStrip]{};
    for (int deep = 0; deep < across.taps.size[0]; ++deep) {
      for (int right = 0; right < width; ++right) {
        const Index row = across.output_row(top, {0, {deep, 0, right}});
        if (row == Window::kOutside) continue;
        add_column(sums, static_cast<int>(row * packs + cell.column), start / kStride - kLead,
                   (deep * kTaps * width + right) * packs + static_cast<int>(cell.column));
      }
    }

    MARVIN_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      top.at[kDown] = start + i - padding;
      const Index row = across.input.row(top);
      if (across.input.holds(kDown, top.at[kDown]))
        finish.store({row, cell.column, row * packs + cell.column}, sums[i]);
    }
  }

  // Adds the products of one column of the filter.
  MARVIN_HOST_DEVICE void add_column(Pack (&sums)[kStrip], int top, int first_line, int first_weight) const {
    StoredPack<StorageT> loaded[kSources]{};
    MARVIN_UNROLL
    for (int i = 0; i < kSources; ++i) {
      const int line = first_line + i;
      if (across.output.holds(kDown, line)) loaded[i] = dy.stored(top + line * across.output.size[2] * packs);
    }
    MARVIN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      const Pack weights = by_tap[first_weight + tap * across.taps.size[2] * packs];
      MARVIN_UNROLL
      for (int i = tap % kStride; i < kStrip; i += kStride) {
        const Pack values = loaded[kLead + (i - tap) / kStride].unpacked();
        MARVIN_EACH_LANE(lane) sums[i][lane] += values[lane] * weights[lane];
      }
    }
  }
};

template <int kTaps>
Plan build(const Problem& problem) {
  const Index taps = problem.window.taps.positions;
  const auto run = [problem, taps](const Queue& queue, const Operands& operands, char* workspace) {
    auto* by_tap = reinterpret_cast<StorageT*>(workspace);
    StripKernel<kTaps> kernel(problem);
    kernel.dy = {operands.y};
    kernel.by_tap = {by_tap};
    kernel.finish = Finish::of(problem, operands);
    launch_each(queue, {taps, kernel.packs}, TransposeKernel{operands.w, by_tap, taps});
    launch_each(queue, {problem.items * kernel.strips.positions, kernel.packs}, kernel);
  };
  return {.workspace = problem.in_channels * taps * Index{sizeof(StorageT)}, .run = run, .awaits_inputs = true};
}

inline std::vector<Engine::Draft> drafts(const Device& /*device*/, const Problem& p) {
  const int taps = p.window.taps.size[kDown];
  const bool suits = p.unknown == Unknown::Input && p.group_in() == 1 && p.group_out() == 1 &&
                     p.window.stride[kDown] == kStride && !p.window.is_dilated() && (taps == 3 || taps == 5) &&
                     greater(p.in_rows(), p.out_rows()) * p.in_channels <= INT32_MAX;
  if (!suits) return {};
  return {[=] { return taps == 3 ? build<3>(p) : build<5>(p); }};
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("depthwise");

}  // namespace marvin::depthwise

// ==== device/maximum.hpp =============================================================================================
// The arithmetic of max pooling: which tap of a window holds the maximum, and the gradient that follows from that.

namespace marvin {

// Taps are counted from 1. Zero passes no gradient.
template <class Tap>
struct alignas(sizeof(Tap) * kLanes) WinnersOf : Lanes<Tap, kLanes> {};

// The largest of the packs seen so far, lane by lane, and the tap of each. The first wins a tie; NaN wins always.
template <class Tap>
struct Maximum {
  Pack best;
  Lanes<int, kLanes> taps;

  MARVIN_HOST_DEVICE void start(const StoredPack<StorageT>& first, int tap) {
    best = first.unpacked();
    MARVIN_EACH_LANE(lane) taps[lane] = tap;
  }

  MARVIN_HOST_DEVICE void take(const StoredPack<StorageT>& stored, int tap) {
    const Pack values = stored.unpacked();
    MARVIN_EACH_LANE(lane) {
      if (values[lane] > best[lane] || values[lane] != values[lane]) best[lane] = values[lane], taps[lane] = tap;
    }
  }

  MARVIN_HOST_DEVICE StoredPack<StorageT> stored() const { return StoredPack<StorageT>::of(best); }

  // With `gates`, a maximum that is not positive passes no gradient.
  MARVIN_HOST_DEVICE WinnersOf<Tap> winners(bool gates) const {
    WinnersOf<Tap> found;
    MARVIN_EACH_LANE(lane) found[lane] = static_cast<Tap>(gates && best[lane] <= 0 ? 0 : taps[lane]);
    return found;
  }
};

// The sum of the gradients of the windows that a cell has won, lane by lane.
template <class Tap>
struct Winnings {
  Pack sum{};

  MARVIN_HOST_DEVICE void add(int tap, const WinnersOf<Tap>& stored_winners, const StoredPack<StorageT>& stored) {
    const WinnersOf<Tap> winners = stored_winners;
    const Pack dy = stored.unpacked();
    MARVIN_EACH_LANE(lane) sum[lane] += winners[lane] == static_cast<Tap>(tap) ? dy[lane] : 0;
  }

  MARVIN_HOST_DEVICE void put(PackOut dx, Index pack) const { dx.put(pack, sum); }
};

#if __CUDA_ARCH__ >= 800 && DATATYPE == 0
// Two lanes to an instruction, without conversions: overlapping windows are otherwise bound by arithmetic.
template <>
struct Maximum<std::uint8_t> {
  static constexpr unsigned kBothHalves = 0x10001;

  __half2 best[kLanes / 2];
  unsigned taps[kLanes / 2];

  __device__ void start(const StoredPack<StorageT> first, int tap) {
    memcpy(static_cast<void*>(best), &first, sizeof best);
    for (unsigned& pair : taps) pair = tap * kBothHalves;
  }

  __device__ void take(const StoredPack<StorageT> stored, int tap) {
    __half2 pairs[kLanes / 2];
    memcpy(static_cast<void*>(pairs), &stored, sizeof pairs);
    MARVIN_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const unsigned wins = __hgt2_mask(pairs[i], best[i]);
      taps[i] = (tap * kBothHalves & wins) | (taps[i] & ~wins);
      best[i] = __hmax2_nan(pairs[i], best[i]);
    }
  }

  __device__ StoredPack<StorageT> stored() const {
    StoredPack<StorageT> pack;
    memcpy(&pack, best, sizeof pack);
    return pack;
  }

  __device__ WinnersOf<std::uint8_t> winners(bool gates) const {
    const auto pair = [&](int i) { return gates ? taps[i] & ~__hle2_mask(best[i], __half2{0, 0}) : taps[i]; };
    return __builtin_bit_cast(WinnersOf<std::uint8_t>,
                              uint2{__byte_perm(pair(0), pair(1), 0x6420), __byte_perm(pair(2), pair(3), 0x6420)});
  }
};

// The tap numbers are compared as the last bits of halves.
template <>
struct Winnings<std::uint8_t> {
  __half2 sum[kLanes / 2] = {};

  __device__ void add(int tap, const WinnersOf<std::uint8_t>& winners, const StoredPack<StorageT> stored) {
    const auto as_pair = [](unsigned bits) { return __builtin_bit_cast(__half2_raw, bits); };
    constexpr unsigned kOne = 0x3c;
    const uint2 words = *reinterpret_cast<const uint2*>(&winners);
    const __half2 wanted = as_pair(__byte_perm(tap, kOne, 0x4040));
    __half2 dy[kLanes / 2];
    memcpy(static_cast<void*>(dy), &stored, sizeof dy);
    MARVIN_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      const __half2 found = as_pair(__byte_perm(i < 2 ? words.x : words.y, kOne, i % 2 == 0 ? 0x4140 : 0x4342));
      sum[i] = __hfma2(__heq2(found, wanted), dy[i], sum[i]);
    }
  }

  __device__ void put(PackOut dx, Index pack) const {
    StoredPack<StorageT> stored;
    memcpy(&stored, sum, sizeof stored);
    dx.put(pack, stored);
  }
};
#endif

}  // namespace marvin

// ==== convolution/hopper.hpp =========================================================================================
// Hopper's warpgroup matrix instructions, which read both factors straight from shared memory.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && (DATATYPE == 0 || DATATYPE == 3)
#define MARVIN_HAS_WARPGROUPS 1
#else
#define MARVIN_HAS_WARPGROUPS 0
#endif

#if DATATYPE == 0
#define MARVIN_FACTOR_TYPES ".f16.f16"
#else
#define MARVIN_FACTOR_TYPES ".bf16.bf16"
#endif

namespace marvin::hopper {

inline constexpr int kGroupThreads = 128;

inline bool is_available(const Device& device) { return kMixedPrecision && device.properties().major == 9; }

// Swizzled data starts at a multiple of this many packs. The first such stretch of shared memory holds the barriers.
inline constexpr int kAlignment = 64;

// An operand's descriptor, to which its address is added. Shared memory holds it in rows of `width` packs, in groups
// of eight rows. All distances count packs.
MARVIN_HOST_DEVICE constexpr std::uint64_t descriptor(int width, unsigned leading, unsigned stride) {
  const std::uint64_t swizzle = width == 8 ? 1 : width == 4 ? 2 : width == 2 ? 3 : 0;
  return leading << 16 | std::uint64_t{stride} << 32 | swizzle << 62;
}

// The sum runs along the packs: two of them, which are neighbours unless a row has only one.
MARVIN_HOST_DEVICE constexpr std::uint64_t along_packs(int width, unsigned to_second_pack, unsigned to_next_group) {
  return descriptor(width, to_second_pack, to_next_group);
}

// The sum runs down two groups of rows, and further rows of packs lie side by side with the first.
MARVIN_HOST_DEVICE constexpr std::uint64_t across_packs(int width, unsigned to_next_beside, unsigned to_second_group) {
  return width == 1 ? descriptor(width, to_second_group, to_next_beside)
                    : descriptor(width, to_next_beside, to_second_group);
}

#ifdef __CUDACC__

// Where the instructions are missing a kernel is empty, which its launch bounds tell.
template <class Kernel>
bool is_built(Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  return attributes.maxThreadsPerBlock >= kGroupThreads;
}

template <class Kernel>
void require(Kernel kernel) {
  if (!is_built(kernel)) fail("this build has no code for sm_90a");
}

// Lets a kernel have all of a multiprocessor's shared memory, and returns that in packs.
template <class Kernel>
Index prepare(const Device& device, Kernel kernel) {
  require(kernel);
  const auto bytes = static_cast<int>(device.properties().sharedMemPerBlockOptin);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "loading a kernel");
  return bytes / Index{sizeof(uint4)};
}

#endif

#if MARVIN_HAS_WARPGROUPS

__device__ inline uint4* shared_memory() {
  extern __shared__ __align__(1024) uint4 all_packs[];
  return all_packs;
}

__device__ inline unsigned pack_address(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared)) / 16;
}

// Through a shuffle, so that the compiler keeps the value in a register instead of working it out again in a loop.
__device__ inline int kept(int value) { return __shfl_sync(0xffffffffU, value, threadIdx.x % 32); }

// Starts copying a pack, or zeros, to shared memory.
__device__ inline void fetch(unsigned target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target * 16), "l"(source), "r"(real ? 16 : 0)
               : "memory");
}

// Ends this thread's copies and stores, and shows them to the tensor cores. A barrier must follow.
__device__ inline void publish() { asm volatile("cp.async.wait_all;\nfence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier in one pack of shared memory, whose phase ends when its callers have arrived and the copy engine has
// delivered what they expect.
struct Arrival {
  unsigned address;

  __device__ explicit Arrival(int index) : address((pack_address(shared_memory()) + index) * 16) {}

  // publish() and a barrier must follow.
  __device__ void initialise(int callers = 1) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(callers) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }

  __device__ void expect(int packs) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(packs * 16) : "memory");
  }

  __device__ void await(int phase) const {
    asm volatile(
        "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN;}" ::"r"(address),
        "r"(phase & 1)
        : "memory");
  }
};

// Stages that one thread fills and some warps empty, in turn. Each side keeps its own place in the ring.
struct Ring {
  int first;  // Two barriers for each stage start here.
  int stages;
  int stage = 0;
  int round = 0;

  __device__ Ring(int first_barrier, int count) : first(first_barrier), stages(count) {}

  __device__ Arrival filled() const { return Arrival(first + 2 * stage); }
  __device__ Arrival emptied() const { return Arrival(first + 2 * stage + 1); }
  __device__ void await_full() const { filled().await(round); }
  __device__ void await_empty() const { emptied().await(round + 1); }  // A new barrier passes for the phase before.

  __device__ void advance() {
    if (++stage == stages) stage = 0, ++round;
  }

  // One whole warp calls this.
  __device__ void initialise(int emptying_warps) const {
    const int lane = threadIdx.x % 32;
    if (lane < 2 * stages) Arrival(first + lane).initialise(lane % 2 == 0 ? 1 : emptying_warps);
  }
};

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kBatchesLeft = 0>
__device__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kBatchesLeft) : "memory");
}

// A 64 by kColumns block of sums, spread over a warpgroup. Of every 8 columns a thread has 2, in rows lane / 4 and
// 8 more of its warp's 16.
template <int kColumns>
struct Sums {
  float at[kColumns / 2];

  // Keeps the compiler from moving uses of the registers across the asynchronous products.
  __device__ void pin() {
    MARVIN_UNROLL
    for (float& sum : at) asm volatile("" : "+f"(sum)::"memory");
  }

#define MARVIN_FOUR(i) "+f"(at[i]), "+f"(at[(i) + 1]), "+f"(at[(i) + 2]), "+f"(at[(i) + 3])
#define MARVIN_SIXTEEN(i) MARVIN_FOUR(i), MARVIN_FOUR((i) + 4), MARVIN_FOUR((i) + 8), MARVIN_FOUR((i) + 12)
#define MARVIN_PRODUCT(columns) "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32" MARVIN_FACTOR_TYPES " "
#define MARVIN_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define MARVIN_FIRST_32 MARVIN_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define MARVIN_FIRST_48 MARVIN_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"

  // Adds a product over 16 terms, of operands that are both along_packs() or, if kAcross, both across_packs().
  template <int kAcross = 0>
  __device__ void add(std::uint64_t a, std::uint64_t b) {
    if constexpr (kColumns == 32) {
      asm volatile(MARVIN_PRODUCT(32) "{" MARVIN_FIRST_16 "}, %16, %17, 1, 1, 1, %18, %18;"
                   : MARVIN_SIXTEEN(0)
                   : "l"(a), "l"(b), "n"(kAcross));
    } else if constexpr (kColumns == 64) {
      asm volatile(MARVIN_PRODUCT(64) "{" MARVIN_FIRST_32 "}, %32, %33, 1, 1, 1, %34, %34;"
                   : MARVIN_SIXTEEN(0), MARVIN_SIXTEEN(16)
                   : "l"(a), "l"(b), "n"(kAcross));
    } else {
      asm volatile(MARVIN_PRODUCT(96) "{" MARVIN_FIRST_48 "}, %48, %49, 1, 1, 1, %50, %50;"
                   : MARVIN_SIXTEEN(0), MARVIN_SIXTEEN(16), MARVIN_SIXTEEN(32)
                   : "l"(a), "l"(b), "n"(kAcross));
    }
  }

#undef MARVIN_FOUR
#undef MARVIN_SIXTEEN
#undef MARVIN_PRODUCT
#undef MARVIN_FIRST_16
#undef MARVIN_FIRST_32
#undef MARVIN_FIRST_48
};

#endif

}  // namespace marvin::hopper

// ==== convolution/patch.hpp ==========================================================================================
// The part of a tensor that a tile of 8 by 8 positions reads, laid out in shared memory for the tensor cores.
// It is fetched once, and each tap of a filter is then only another starting address.

namespace marvin::direct {

inline constexpr int kSide = 8;

// With three taps in depth, one product serves three slices of the output at once. A product of 96 columns keeps the
// tensor cores busy, where three of 32 wait for shared memory.
inline constexpr int kStacked = 3;

inline bool suits(const Device& device, const Geometry& g) {
  return hopper::is_available(device) && g.groups == 1 && g.window.has_unit_stride() && !g.window.is_dilated() &&
         g.out_rows() >= kSide * kSide && g.window.taps.positions * greater(g.in_channels, g.out_channels) <= 1 << 14 &&
         greater(g.in_rows() * g.in_channels, g.out_rows() * g.out_channels) <= INT32_MAX;
}

// Where no position has neighbours, all can be lined up to fill whole tiles.
inline Problem in_whole_tiles(Problem p) {
  if (!p.window.is_pointwise() || p.out_rows() % kSide != 0 || p.epilogue.pool_depth > 0) return p;
  const Extent lines({p.out_rows() / kSide, kSide});
  p.window = {lines, lines, Extent()};
  p.items = 1;
  return p;
}

struct Corner {
  int item;
  int z;
  int y;
  int x;
};

// Tiles of `depth` by 8 by 8 positions.
struct Tiling {
  AxisDivisor along[kAxes];
  int depth = 1;
  int count = 0;

  Tiling() = default;
  Tiling(const Shape& size, Index items, Index slices)
      : along{divide_up(size[0], slices), divide_up(size[1], kSide), divide_up(size[2], kSide)},
        depth(static_cast<int>(slices)),
        count(static_cast<int>(items) * along[0] * along[1] * along[2]) {}

  MARVIN_HOST_DEVICE Corner corner(int tile) const {
    const auto [line, x] = along[2].divide(tile);
    const auto [slab, y] = along[1].divide(line);
    const auto [item, z] = along[0].divide(slab);
    return {item, z * depth, y * kSide, x * kSide};
  }
};

// Planes of cells, each cell with `width` of its packs, and zeros beyond the last. Addresses and sizes count packs.
struct Patch {
  CUtensorMap map{};
  Extent source;
  Index channels = 0;
  Extent cells;
  int lead[kAxes] = {};  // How far before its tile it starts.
  int width = 1;
  int planes = 0;
  int plane = 0;
  bool by_lines = false;  // The copy engine's time goes by rows, so cells of one pack are fetched a line at a time.

  Patch() = default;
  Patch(const Extent& tensor, Index all_channels, Index fetched_packs, const Shape& reach)
      : source(tensor),
        channels(all_channels),
        cells({reach[0], reach[1] + kSide - 1, reach[2] + kSide - 1}),
        width(fetched_packs <= 8            ? std::bit_ceil<unsigned>(fetched_packs)
              : (fetched_packs - 1) % 8 < 4 ? 4
                                            : 8),
        planes(static_cast<int>(divide_up(fetched_packs, width))),
        plane(static_cast<int>(round_up(cells.positions, 8) * width)),
        by_lines(channels == kLanes && width == 1 && cells.size[2] * kLanes <= 256) {}

  int size() const { return static_cast<int>(round_up(Index{plane} * planes, hopper::kAlignment)); }
  int count() const { return static_cast<int>(cells.positions) * planes * width; }
  int line() const { return cells.size[2] * width; }
  int slice() const { return cells.size[1] * line(); }
  unsigned start(Index pack, const Point& tap) const {
    return static_cast<unsigned>(pack / width * plane + cells.row(tap) * width + pack % width);
  }

  // Describes the tensor to the copy engine, which fills what lies outside it with zeros.
  void point_at(StorageT* tensor, Index items) {
    constexpr int kRank = kAxes + 2;
    void* encode = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault),
          "asking the driver for tensor maps");
    Shape sizes{channels, source.size[2], source.size[1], source.size[0], items};
    Shape box{Index{width} * kLanes, cells.size[2], cells.size[1], cells.size[0], 1};
    if (by_lines) sizes[0] *= std::exchange(sizes[1], 1), box[0] *= std::exchange(box[1], 1);
    const std::vector<cuuint64_t> tensor_sizes(sizes.begin(), sizes.end());
    const std::vector<cuuint32_t> box_sizes(box.begin(), box.end());
    const std::vector<cuuint32_t> steps(kRank, 1);
    std::vector<cuuint64_t> strides(kRank);
    std::inclusive_scan(tensor_sizes.begin(), tensor_sizes.end(), strides.begin(), std::multiplies(), sizeof(StorageT));
    const auto swizzle =
        static_cast<CUtensorMapSwizzle>(std::countr_zero(static_cast<unsigned>(width)));  // None, 32, 64 or 128 bytes.
    if (!encode || reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(encode)(
                       &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, tensor, tensor_sizes.data(), strides.data(),
                       box_sizes.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
      fail("the copy engine cannot fetch patches of ", box);
    }
  }

#if MARVIN_HAS_WARPGROUPS
  __device__ void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

  // One thread calls this.
  __device__ void fetch(const Corner& tile, int first_channel, unsigned buffer, hopper::Arrival arrival) const {
    const int x = tile.x - lead[2];
#pragma unroll 1
    for (int i = 0; i < planes; ++i) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5, "
          "%6}], [%7];"
          :
          : "r"((buffer + i * plane) * 16), "l"(&map), "r"(by_lines ? x * kLanes : first_channel + i * width * kLanes),
            "r"(by_lines ? 0 : x), "r"(tile.y - lead[1]), "r"(tile.z - lead[0]), "r"(tile.item), "r"(arrival.address)
          : "memory");
    }
  }
#endif
};

}  // namespace marvin::direct

// ==== convolution/direct_launch.hpp ==================================================================================
// What a launch of the direct kernel is told.

namespace marvin::direct {

inline constexpr int kMostGroups = 4;
inline constexpr int kMostBuffers = 4;
inline constexpr int kThreadsPerGroup = hopper::kGroupThreads + 32;

// The result, pooled or not. Distances count packs.
struct Target {
  int size[kAxes];
  unsigned item;
  unsigned stride[kAxes];

  // `pitch` is the packs of one cell. A transposed convolution writes `spread` cells for each position.
  static Target of(const Extent& extent, Index pitch, const Shape& spread) {
    Target target{};
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      target.size[axis] = extent.size[axis];
      target.stride[axis] = static_cast<unsigned>(pitch * spread[axis]);
      pitch *= extent.size[axis] * spread[axis];
    }
    target.item = static_cast<unsigned>(pitch);
    return target;
  }
};

struct Launch {
  static constexpr int kMostSteps = 224;

  Patch patch;
  int patch_size;
  int patch_count;
  std::uint64_t patch_layout;

  Tiling tiling;
  AxisDivisor turns_per_tile;
  int groups;   // Any further ones only help to fetch the filters.
  int buffers;  // Of each.

  // The sum runs over taps, and the packs of each. A step takes two packs.
  const StorageT* filters;
  bool weights_are_settled;
  bool mirrored;
  int in_channels;
  int out_channels;
  int taps;
  AxisDivisor packs_per_tap;  // Even, or 1.
  int steps;
  int filter_packs;
  unsigned patch_operands[kMostSteps];

  Finish finish;
  Target target;
  int packs;          // Made for each position.
  AxisDivisor pitch;  // Of a cell of the result.
  Window spread;      // The cells that a transposed convolution makes for each position.
  int pool_depth;
  WinnersOf<std::uint8_t>* winners;
};

}  // namespace marvin::direct

// ==== convolution/direct_weights.hpp =================================================================================
// Brings the direct kernel's filters into shared memory, in the order that the tensor cores read them.

namespace marvin::direct {

#if MARVIN_HAS_WARPGROUPS

// The column of the product that makes a channel. In this order each thread ends up with whole packs.
__device__ inline int column_of(int channel) {
  return (channel & ~31) + channel % 8 / 2 * 8 + channel / 8 % 4 * 2 + channel % 2;
}

// For every eight packs of the sum, a swizzled row for each column, with zeros beyond the last pack and the last
// channel. Stacked slices come oldest first, and the oldest takes the last tap in depth.
template <int kColumns, int kSlices>
__device__ void fetch_filters(const Launch& launch, uint4* filters) {
  constexpr unsigned kWidth = kColumns * kSlices;
  const int size = launch.in_channels * launch.taps;
  const int taps_per_slice = launch.taps / kSlices;
  const auto place = [](unsigned k, unsigned column) { return (k / 8 * kWidth + column) * 8 + ((k ^ column) % 8); };
  struct Source {
    int tap;
    int summed;  // The pack's first channel.
    int made;
    bool real;
  };
  const auto source = [&](unsigned k, unsigned channel, int summed_channels, int made_channels) {
    const auto [tap, pack] = launch.packs_per_tap.divide(k);
    const int made = blockIdx.y * kColumns + channel % kColumns;
    return Source{static_cast<int>(kSlices - 1 - channel / kColumns) * taps_per_slice + tap, pack * kLanes, made,
                  tap < taps_per_slice && pack * kLanes < summed_channels && made < made_channels};
  };

  const unsigned count = launch.filter_packs;
#pragma unroll 2
  for (unsigned i = threadIdx.x; !launch.mirrored && i < count; i += blockDim.x) {
    const unsigned k = i / (8 * kWidth) * 8 + i % 8;
    const unsigned channel = i / 8 % kWidth;
    const Source from = source(k, channel, launch.in_channels, launch.out_channels);
    const int offset = from.real ? from.made * size + from.tap * launch.in_channels + from.summed : 0;
    hopper::fetch(hopper::pack_address(filters) + place(k, column_of(channel)), launch.filters + offset, from.real);
  }

  // Mirrored, a stored pack runs across eight columns, so it is dealt out number by number.
  constexpr int kInFlight = 5;
#pragma unroll 1
  for (unsigned first = threadIdx.x; launch.mirrored && first < count; first += kInFlight * blockDim.x) {
    const unsigned term = threadIdx.x % kLanes;
    uint4 loaded[kInFlight];
    MARVIN_UNROLL
    for (unsigned j = 0, i = first; j < kInFlight; ++j, i += blockDim.x) {
      const Source from = source(i / kWidth, i % kWidth - term, launch.out_channels, launch.in_channels);
      const int offset = (from.summed + term) * size + (launch.taps - 1 - from.tap) * launch.in_channels + from.made;
      loaded[j] = from.real ? *reinterpret_cast<const uint4*>(launch.filters + offset) : uint4{};
    }
    __syncwarp();  // Keeps the compiler from putting off loads.
    MARVIN_UNROLL
    for (unsigned j = 0, i = first; j < kInFlight; ++j, i += blockDim.x) {
      if (i >= count) break;
      StorageT numbers[kLanes];
      memcpy(static_cast<void*>(numbers), &loaded[j], sizeof numbers);
      const unsigned column = column_of(i % kWidth - term);
      MARVIN_EACH_LANE(lane) {
        reinterpret_cast<StorageT*>(filters + place(i / kWidth, column + lane % 2) + lane / 2 * 64)[term] =
            numbers[lane];
      }
    }
  }
}

#endif

}  // namespace marvin::direct

// ==== convolution/direct_writer.hpp ==================================================================================
// From the direct kernel's sums to memory, through the epilogue and any pooling.

namespace marvin::direct {

#if MARVIN_HAS_WARPGROUPS

// Where the result of one turn goes.
struct alignas(16) Destination {
  unsigned first;
  int lines;  // From there to the result's end. None if the turn completes no slice.
  int cells;
  int slice;  // Of a pooling window.

  // `corner` is before pooling.
  static __device__ Destination of(const Launch& launch, const Corner& corner, bool completes) {
    const Target& target = launch.target;
    const int deep = launch.pool_depth > 1;
    const int wide = launch.pool_depth > 0;
    const Corner at{corner.item, corner.z >> deep, corner.y >> wide, corner.x >> wide};
    return {at.item * target.item + at.z * target.stride[0] + at.y * target.stride[1] + at.x * target.stride[2],
            completes && at.z < target.size[0] ? target.size[1] - at.y : 0, target.size[2] - at.x, corner.z & deep};
  }

  // Only the lane that hands the stage back reads it, so that its arrival alone orders the read and the next write.
  __device__ Destination read_by_warp() const {
    const Destination own = threadIdx.x % 32 == 0 ? *this : Destination{};
    const auto shared = [](auto value) { return __shfl_sync(0xffffffffU, value, 0); };
    return {shared(own.first), shared(own.lines), shared(own.cells), shared(own.slice)};
  }
};

// A thread has one pack of every 32 columns, at two positions of a slice, one above the other.
template <int kColumns>
class Writer {
 public:
  __device__ Writer(const Launch& launch, int thread) : launch_(launch) {
    const int pools = launch.pool_depth > 0;
    const int x = thread % 32 / 4;
    y_ = hopper::kept(thread / 32 * 2 >> pools);
    MARVIN_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const int made = (blockIdx.y * kColumns + block * 32) / kLanes + thread % 4;
      const auto [cell, column] = launch.pitch.divide(made < launch.packs ? made : 0);
      const auto cells_on = static_cast<int>(launch.spread.input.row(launch.spread.taps.point(cell)));
      x_[block] = hopper::kept(made < launch.packs && (x & pools) == 0 ? x >> pools : INT32_MAX);
      offsets_[block] = hopper::kept(y_ * launch.target.stride[1] + (x >> pools) * launch.target.stride[2] +
                                     cells_on * launch.pitch + column);
      columns_[block] = column;
    }
  }

  __device__ void load_bias() {
    MARVIN_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      bias_[block] = launch_.finish.bias ? load_pack(launch_.finish.bias, columns_[block]) : Pack{};
  }

  __device__ void restart(float* sums) const {
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) MARVIN_EACH_LANE(lane) sums[sum_of(i, lane)] = bias_[i / 2][lane];
  }

  __device__ void prefetch(const Destination& to) const {
    const Finish& finish = launch_.finish;
    const StorageT* operand = finish.gate ? finish.gate : finish.addend ? finish.addend : finish.earlier;
    MARVIN_UNROLL
    for (int i = 0; operand && i < kPacks; ++i) marvin::prefetch(operand, pack(to, i));
  }

  __device__ void write(const Destination& to, const float* sums) {
    Pack values[kPacks];
    unsigned packs[kPacks];
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      MARVIN_EACH_LANE(lane) values[i][lane] = sums[sum_of(i, lane)];
      packs[i] = pack(to, i);
    }
    Finish finish = launch_.finish;
    finish.bias = nullptr;  // The sums started from it.
    finish.apply(values, packs, packs);
    if (launch_.pool_depth > 0) return pool(to, values);
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if (is_inside(to, i)) store_pack(finish.result, packs[i], values[i]);
    }
  }

 private:
  static constexpr int kBlocks = kColumns / 32;
  static constexpr int kPacks = 2 * kBlocks;

  static constexpr __device__ int sum_of(int i, int lane) { return i / 2 * 16 + lane / 2 * 4 + i % 2 * 2 + lane % 2; }
  __device__ bool is_inside(const Destination& to, int i) const {
    return y_ + i % 2 < to.lines && x_[i / 2] < to.cells;
  }
  __device__ unsigned pack(const Destination& to, int i) const {
    return is_inside(to, i) ? to.first + offsets_[i / 2] + i % 2 * launch_.target.stride[1] : 0;
  }

  // The other half of a window is with the thread four lanes on.
  __device__ void pool(const Destination& to, const Pack* values) {
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      Maximum<std::uint8_t>& maximum = maxima_[i / 2];
      StoredPack<StorageT> stored = StoredPack<StorageT>::of(values[i]);
      const int tap = 1 + to.slice * 4 + i % 2 * 2;
      i % 2 == 0 && to.slice == 0 ? maximum.start(stored, tap) : maximum.take(stored, tap);
      for (unsigned* word : {&stored.words->x, &stored.words->y, &stored.words->z, &stored.words->w})
        *word = __shfl_down_sync(0xffffffffU, *word, 4);
      maximum.take(stored, tap + 1);
    }
    MARVIN_UNROLL
    for (int i = 0; i < kPacks; i += 2) {
      if (to.slice < launch_.pool_depth - 1 || !is_inside(to, i)) continue;
      PackOut{launch_.finish.result}.put(pack(to, i), maxima_[i / 2].stored());
      if (launch_.winners)
        launch_.winners[pack(to, i)] = maxima_[i / 2].winners(launch_.finish.rectifier != Rectifier::None);
    }
  }

  const Launch& launch_;
  int y_;
  int x_[kBlocks];  // Beyond any result if the thread has nothing to write.
  int columns_[kBlocks];
  unsigned offsets_[kBlocks];
  Pack bias_[kBlocks];
  Maximum<std::uint8_t> maxima_[kBlocks];
};

#endif

}  // namespace marvin::direct

// ==== convolution/direct_kernel.hpp ==================================================================================
// Our own convolution for Hopper, for layers with few channels, where cuDNN reads the input again for every tap.
// The filters stay in shared memory. Each warpgroup works through tiles of its own, a slice to a turn, and has a
// further warp that fetches its patches and works out its addresses.

namespace marvin::direct {

#if MARVIN_HAS_WARPGROUPS

template <int kCount, int kWidth>
__device__ void add_steps(hopper::Sums<kWidth>& sums, const Launch& launch, unsigned patch, unsigned filters,
                          int first) {
  constexpr std::uint64_t kFilterLayout = hopper::along_packs(8, 0, 64);
  filters += first / 4U * kWidth * 8 + first % 4U * 2;
  hopper::begin_products();
  MARVIN_UNROLL
  for (int i = 0; i < kCount; ++i) {
    sums.add(launch.patch_layout >> 32 << 32 | (patch + launch.patch_operands[first + i]),
             kFilterLayout | (filters + i / 4 * kWidth * 8 + i % 4 * 2));
  }
  hopper::commit();
}

#endif

#ifdef __CUDACC__

template <int kColumns, int kSlices>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kMostGroups* kThreadsPerGroup : 32, 1)
    convolve_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  constexpr int kWidth = kColumns * kSlices;
  const int warp = __shfl_sync(0xffffffffU, threadIdx.x / 32, 0);
  const int first_fetcher = blockDim.x / kThreadsPerGroup * 4;
  const int group = warp < first_fetcher ? warp / 4 : warp - first_fetcher;
  const unsigned filters = hopper::pack_address(hopper::shared_memory()) + hopper::kAlignment;
  const unsigned patches = filters + launch.filter_packs + group * launch.buffers * launch.patch_size;
  auto* destinations =
      reinterpret_cast<Destination*>(hopper::shared_memory()) + (2 * kMostGroups + group) * kMostBuffers;
  hopper::Ring ring(2 * kMostBuffers * group, launch.buffers);
  const int first_tile = group < launch.groups ? group * gridDim.x + blockIdx.x : launch.tiling.count;
  const int workers = launch.groups * gridDim.x;

  if (warp >= first_fetcher) ring.initialise(4), launch.patch.prefetch_map();
  Writer<kColumns> writer(launch, threadIdx.x % hopper::kGroupThreads);
  if (!launch.weights_are_settled) await_inputs();
  fetch_filters<kColumns, kSlices>(launch, hopper::shared_memory() + hopper::kAlignment);
  hopper::publish();
  __syncthreads();

  if (warp >= first_fetcher) {
    for (int tile = first_tile; threadIdx.x % 32 == 0 && tile < launch.tiling.count; tile += workers) {
      Corner corner = launch.tiling.corner(tile);
      for (int turn = 0; turn < launch.turns_per_tile; ++turn, ++corner.z, ring.advance()) {
        const Corner oldest{corner.item, corner.z - (kSlices - 1), corner.y, corner.x};
        const Destination destination = Destination::of(launch, oldest, turn >= kSlices - 1);
        ring.await_empty();
        destinations[ring.stage] = destination;
        ring.filled().expect(launch.patch_count);
        if (ring.round == 0) await_inputs();
        launch.patch.fetch(corner, 0, patches + ring.stage * launch.patch_size, ring.filled());
      }
    }
    return;
  }

  int turns = (launch.tiling.count - first_tile + workers - 1) / workers * launch.turns_per_tile;
  await_inputs();
  writer.load_bias();
  hopper::Sums<kWidth> sums{};
  for (; turns > 0; --turns, ring.advance()) {
    constexpr int kOlder = (kWidth - kColumns) / 2;
    MARVIN_UNROLL
    for (int i = 0; i < kOlder; ++i) sums.at[i] = sums.at[i + kColumns / 2];
    writer.restart(sums.at + kOlder);
    const unsigned patch = patches + ring.stage * launch.patch_size;
    ring.await_full();
    sums.pin();
    int step = 0;
#pragma unroll 1
    for (; step + 8 <= launch.steps; step += 8) add_steps<8>(sums, launch, patch, filters, step);
    if (launch.steps & 4) add_steps<4>(sums, launch, patch, filters, launch.steps & -8);
    if (launch.steps & 2) add_steps<2>(sums, launch, patch, filters, launch.steps & -4);
    if (launch.steps & 1) add_steps<1>(sums, launch, patch, filters, launch.steps & -2);
    const Destination destination = destinations[ring.stage].read_by_warp();
    writer.prefetch(destination);
    hopper::await_products();
    sums.pin();
    __syncwarp();
    if (threadIdx.x % 32 == 0) ring.emptied().arrive();
    if (destination.lines > 0) writer.write(destination, sums.at);
  }
#endif
}

#endif

}  // namespace marvin::direct

// ==== convolution/direct.hpp =========================================================================================
// Plans that run the direct kernel: for the output, the gradient of the input, and some transposed convolutions.

namespace marvin::direct {

#ifdef __CUDACC__

struct Variant {
  Index columns;  // That a block makes.
  Index slices;   // Of the output, that one product adds to.
  Index depth;    // Of a tile.
};

inline const Extent& result_extent(const Problem& p) {
  return p.unknown == Unknown::Input ? p.window.input : p.window.output;
}

// A transposed convolution whose windows tile its result is a pointwise one that makes a whole window at once.
inline Problem without_spread(Problem p) {
  const Window& w = p.window;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (p.unknown != Unknown::Input || w.is_dilated() || w.stride[axis] != w.taps.size[axis] || w.padding[axis] != 0 ||
        w.input.size[axis] != w.output.size[axis] * w.stride[axis])
      return p;
  }
  p.in_channels *= w.taps.positions;
  p.window = {w.output, w.output, Extent()};
  return p;
}

// The gradient of the input is the same sum, with the roles swapped and the filters mirrored.
inline void set_up_products(Launch& launch, const Problem& p, Index slices) {
  const Window& window = p.window;
  launch.mirrored = p.unknown == Unknown::Input;
  const Index packs = (launch.mirrored ? p.out_channels : p.in_channels) / kLanes;
  const Extent taps(window.taps.shape().with(0, window.taps.size[0] / slices));
  Patch& patch = launch.patch = {launch.mirrored ? window.output : window.input, packs * kLanes, packs, taps.shape()};
  for (int axis = 0; axis < kAxes; ++axis)
    patch.lead[axis] = launch.mirrored ? window.taps.size[axis] - 1 - window.padding[axis] : window.padding[axis];
  launch.patch_size = patch.size();
  launch.patch_count = patch.count();
  launch.patch_layout = hopper::along_packs(patch.width, 0, patch.line());

  launch.in_channels = static_cast<int>(p.in_channels);
  launch.out_channels = static_cast<int>(p.out_channels);
  launch.taps = static_cast<int>(window.taps.positions);
  launch.packs_per_tap = packs == 1 ? 1 : round_up(packs, 2);
  const Index terms = launch.packs_per_tap * taps.positions;
  if (terms > Index{2} * Launch::kMostSteps) fail("the filters are too large");
  launch.steps = static_cast<int>(divide_up(terms, 2));
  const auto start = [&](Index k) {
    return patch.start(k % launch.packs_per_tap, taps.point(k / launch.packs_per_tap));
  };
  for (Index k = 0; k < terms; k += 2) {
    launch.patch_operands[k / 2] =
        start(k) | static_cast<unsigned>(hopper::along_packs(1, start(lesser(k + 1, terms - 1)) - start(k), 0));
  }
}

inline void set_up_result(Launch& launch, const Problem& given, const Problem& p) {
  launch.packs = static_cast<int>(p.result_columns() / kLanes);
  launch.pitch = given.result_columns() / kLanes;
  if (launch.packs > launch.pitch) launch.spread = given.window;
  launch.pool_depth = p.epilogue.pool_depth;
  const Extent extent = launch.pool_depth > 0 ? p.pooling().output : result_extent(p);
  launch.target = Target::of(extent, launch.pitch, launch.spread.taps.shape());
}

inline Plan build(const Device& device, const Problem& given, const Problem& p, Variant variant) {
  const auto kernel = variant.slices > 1      ? convolve_tiles<32, kStacked>
                      : variant.columns == 32 ? convolve_tiles<32, 1>
                                              : convolve_tiles<64, 1>;
  Launch launch{};
  set_up_products(launch, p, variant.slices);
  set_up_result(launch, given, p);
  launch.tiling = {result_extent(p).shape(), p.items, variant.depth};
  launch.turns_per_tile = variant.depth + variant.slices - 1;

  dim3 blocks(1, divide_up(p.result_columns(), variant.columns));
  blocks.x = std::clamp<Index>(device.properties().multiProcessorCount / blocks.y, 1, launch.tiling.count);
  launch.filter_packs = static_cast<int>(round_up(launch.steps, 4) * 2 * variant.columns * variant.slices);
  const Index filter_packs = hopper::kAlignment + launch.filter_packs;
  // The lines of a product overlap in a patch of single packs. compute-sanitizer takes them to lie end to end.
  const Index spare = launch.patch.width == 1 ? 2 * kSide * kSide : 0;
  const Index room = (hopper::prepare(device, kernel) - filter_packs - spare) / launch.patch_size;
  if (room < 1) fail("the filters do not fit in shared memory");
  const Index tiles = divide_up(launch.tiling.count, blocks.x);
  launch.groups = static_cast<int>(std::min<Index>({kMostGroups, room, tiles}));
  const Index turns = divide_up(tiles, launch.groups) * launch.turns_per_tile;
  launch.buffers = static_cast<int>(std::min<Index>({kMostBuffers, room / launch.groups, turns}));
  const Index packs = filter_packs + Index{launch.groups} * launch.buffers * launch.patch_size + spare;
  const int threads = std::clamp(launch.filter_packs / 1024, launch.groups, kMostGroups) * kThreadsPerGroup;

  const auto run = [=](const Queue& queue, const Operands& operands, char* /*workspace*/) {
    Launch bound = launch;
    bound.patch.point_at(launch.mirrored ? operands.y : operands.x, p.items);
    bound.filters = operands.w;
    bound.finish = Finish::of(p, operands);
    if (launch.pool_depth > 0) bound.finish.result = operands.pooled;
    bound.winners = reinterpret_cast<WinnersOf<std::uint8_t>*>(operands.winners);
    bound.weights_are_settled = queue.weights_are_settled;
    kernel<<<blocks, threads, packs * sizeof(uint4), queue.stream>>>(bound);
    check_launch();
  };
  return {.run = run, .awaits_inputs = true, .pools = launch.pool_depth > 0};
}

#endif

inline std::vector<Engine::Draft> drafts([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& given) {
  std::vector<Engine::Draft> found;
#ifdef __CUDACC__
  const Problem p = given.window.is_pointwise() ? in_whole_tiles(given) : without_spread(given);
  if (!suits(device, p) || p.unknown == Unknown::Filter) return found;
  const auto offer = [&](Variant variant) {
    found.emplace_back([=, &device] { return build(device, given, p, variant); });
  };
  const Index least = greater(p.epilogue.pool_depth, 1);
  offer({32, 1, least});
  if (p.result_columns() > 32) offer({64, 1, least});
  // Deep tiles waste fewer turns on starting up, and shallow ones share the work out better.
  const Index slices = result_extent(p).size[0];
  for (Index parts = 1; p.window.taps.size[0] == kStacked && parts <= 8 && parts * 3 <= slices; parts *= 2)
    offer({32, kStacked, round_up(divide_up(slices, parts), least)});
#endif
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("direct");

}  // namespace marvin::direct

// ==== convolution/direct_filter_kernel.hpp ===========================================================================
// The filter gradient of a layer with few channels, on Hopper. Each block keeps a part of the gradient in registers
// while it goes through its tiles, and a second kernel adds up the blocks.

namespace marvin::direct_filter {

using direct::kSide;

inline constexpr int kSlotRows = 64;

// The 64 rows of one product: evenly spaced units, each the channels of one plane under one tap.
struct Slot {
  unsigned operand;
  short first_unit;
  short units;
};

struct Slots {
  static constexpr int kMost = 80;
  static constexpr int kSpare = 16;  // The last block may work on more than there are.

  int count = 0;
  Slot at[kMost];
};

struct Launch {
  direct::Patch x;
  direct::Patch y;
  int x_size;
  int x_line;
  int x_slice;
  int stage_size;
  int stage_count;
  direct::Tiling tiling;
  Slots slots;
  int stages;       // Tiles in shared memory at once.
  float* partials;  // [block][slot][row][column]
};

#ifdef __CUDACC__

// As many as have room for their sums in registers.
MARVIN_HOST_DEVICE constexpr int most_groups(int sums_per_row) {
  return sums_per_row <= 96 ? 5 : sums_per_row <= 128 ? 4 : 3;
}

// One more warp, the last, keeps the stages filled.
template <int kColumns, int kSlices, int kSlotsPerGroup>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS
                                      ? most_groups(kColumns * kSlices * kSlotsPerGroup) * hopper::kGroupThreads + 32
                                      : 32) correlate_tiles([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  const int group = __shfl_sync(0xffffffffU, threadIdx.x / hopper::kGroupThreads, 0);
  const int groups = blockDim.x / hopper::kGroupThreads;
  const int thread = threadIdx.x % hopper::kGroupThreads;
  const unsigned first_stage = hopper::pack_address(hopper::shared_memory()) + hopper::kAlignment;
  hopper::Ring ring(0, launch.stages);
  if (group == groups) ring.initialise(4 * groups), launch.x.prefetch_map(), launch.y.prefetch_map();
  hopper::publish();
  __syncthreads();
  await_inputs();

  if (group == groups) {
    for (int tile = blockIdx.x; thread == 0 && tile < launch.tiling.count; tile += gridDim.x, ring.advance()) {
      const direct::Corner corner = launch.tiling.corner(tile);
      const unsigned x = first_stage + ring.stage * launch.stage_size;
      ring.await_empty();
      ring.filled().expect(launch.stage_count);
      launch.x.fetch(corner, 0, x, ring.filled());
      launch.y.fetch(corner, blockIdx.z * kColumns, x + launch.x_size, ring.filled());
    }
    return;
  }

  constexpr int kLine = kSide * kColumns / kLanes;
  constexpr int kWidth = kColumns * kSlices;
  const int first_slot = (blockIdx.y * groups + group) * kSlotsPerGroup;
  std::uint64_t slots[kSlotsPerGroup];
  MARVIN_UNROLL
  for (int i = 0; i < kSlotsPerGroup; ++i) {
    const unsigned slot = launch.slots.at[first_slot + i].operand;
    slots[i] = hopper::across_packs(launch.x.width, slot >> 16, launch.x_line) | (slot & 0xffff);
  }
  hopper::Sums<kWidth> sums[kSlotsPerGroup] = {};
  for (auto& slot : sums) slot.pin();
  hopper::Arrival last = ring.emptied();
  for (int tile = blockIdx.x; tile < launch.tiling.count; tile += gridDim.x, ring.advance()) {
    unsigned x = first_stage + ring.stage * launch.stage_size;
    std::uint64_t y = hopper::across_packs(kColumns / kLanes, kSide * kLine, kLine) | (x + launch.x_size);
    ring.await_full();
    int slice = 0;
#pragma unroll 1
    do {
      hopper::begin_products();
      MARVIN_UNROLL
      for (int line = 0; line < kSide; line += 2) {
        MARVIN_UNROLL
        for (int i = 0; i < kSlotsPerGroup; ++i)
          sums[i].template add<1>(slots[i] + (x + line * launch.x_line), y + line * kLine);
      }
      hopper::commit();
      x += launch.x_slice, y += kSide * kLine;
    } while (++slice < launch.tiling.depth);
    // These products run on while the stage before them is filled again.
    hopper::await_products<1>();
    if (tile != blockIdx.x && thread % 32 == 0) last.arrive();
    last = ring.emptied();
  }
  hopper::await_products();
  for (auto& slot : sums) slot.pin();

  const int columns = gridDim.z * kWidth;
  MARVIN_UNROLL
  for (int i = 0; i < kSlotsPerGroup; ++i) {
    if (first_slot + i >= launch.slots.count) continue;
    const int first_row =
        (blockIdx.x * launch.slots.count + first_slot + i) * kSlotRows + thread / 32 * 16 + thread % 32 / 4;
    float* first = launch.partials + Index{first_row} * columns + blockIdx.z * kWidth + thread % 4 * 2;
    MARVIN_UNROLL
    for (int pair = 0; pair < kWidth / 4; ++pair)
      *reinterpret_cast<float2*>(first + pair % 2 * 8 * columns + pair / 2 * 8) = {sums[i].at[2 * pair],
                                                                                   sums[i].at[2 * pair + 1]};
  }
#endif
}

#endif

}  // namespace marvin::direct_filter

// ==== convolution/direct_filter.hpp ==================================================================================
// Plans that run the direct filter kernel, and then add up its blocks.

namespace marvin::direct_filter {

#ifdef __CUDACC__

struct Variant {
  int columns;  // The filters that a block takes.
  int slices;   // Of the output's gradient, that one product takes.
  int slots_per_group;
  int groups;  // At most. Fewer spread the slots over more blocks, which leaves fewer sums to add up.
  int depth;   // Of a tile.
  void (*kernel)(Launch);
};

// The sums over the blocks, of four neighbouring filters at a time.
struct AddBlocks {
  static constexpr int kFilters = 4;
  using Part = Lanes<float, kFilters>;

  Slots slots;
  AxisDivisor parts_per_row;
  AxisDivisor parts_per_slice;
  AxisDivisor slices;
  AxisDivisor taps_per_slice;
  AxisDivisor unit_channels;
  int in_channels;
  int out_channels;
  const Part* partials = nullptr;
  Out w{};

  MARVIN_HOST_DEVICE Part operator()(Cell cell) const { return partials[cell]; }

  MARVIN_HOST_DEVICE void operator()(const Summed<Part>& sum) const {
    const auto [row, part] = parts_per_row.divide(static_cast<int>(sum.column));
    const auto [slices_before, part_in_slice] = parts_per_slice.divide(part);
    const auto [block, slice] = slices.divide(slices_before);
    const auto [unit, in_unit] = unit_channels.divide(row % kSlotRows);
    const Slot slot = slots.at[row / kSlotRows];
    const auto [plane, tap] = taps_per_slice.divide(slot.first_unit + unit);
    const int filter = (block * parts_per_slice + part_in_slice) * kFilters;
    const int channel = plane * unit_channels + in_unit;
    if (unit >= slot.units || channel >= in_channels || filter >= out_channels) return;
    // The first slice of the gradient meets the last tap in depth.
    const int weight = ((slices - 1 - slice) * taps_per_slice + tap) * in_channels + channel;
    for (int i = 0; i < kFilters; ++i)
      w.put((filter + i) * slices * taps_per_slice * in_channels + weight, sum.total[i]);
  }
};

inline Slots slots_for(const direct::Patch& x, const Extent& taps) {
  const auto start = [&](Index unit) {
    return x.start(unit / taps.positions * x.width, taps.point(unit % taps.positions));
  };
  const Index units = x.planes * taps.positions;
  Slots slots{};
  for (Index unit = 0, taken = 0; unit < units; unit += taken) {
    const unsigned spacing = unit + 1 < units ? start(unit + 1) - start(unit) : 0;
    for (taken = 1; taken < kSlotRows / kLanes / x.width && unit + taken < units;) {
      if (start(unit + taken) - start(unit + taken - 1) != spacing) break;
      ++taken;
    }
    // Rows beyond the units are computed too and thrown away. They must not stray far from the patch.
    if (taken * x.width < kSlotRows / kLanes && spacing > 2U * x.line()) taken = 1;
    if (slots.count + Slots::kSpare >= Slots::kMost) fail("the filters do not fit in registers");
    slots.at[slots.count++] = {start(unit) | (taken > 1 ? spacing : 0) << 16, static_cast<short>(unit),
                               static_cast<short>(taken)};
  }
  return slots;
}

// With stacked slices, the tiles run through the depth of x, and each meets three slices of y.
inline Plan build(const Device& device, const Problem& p, Variant variant) {
  const Window& window = p.window;
  const bool stacked = variant.slices > 1;
  const Extent taps(window.taps.shape().with(0, window.taps.size[0] / variant.slices));
  direct::Patch x(window.input, p.in_channels, p.in_channels / kLanes,
                  taps.shape().with(0, taps.size[0] + variant.depth - 1));
  direct::Patch y(window.output, p.out_channels, variant.columns / kLanes, {variant.depth + variant.slices - 1, 1, 1});
  std::copy_n(window.padding, kAxes, x.lead);
  if (stacked) y.lead[0] = variant.slices - 1 - std::exchange(x.lead[0], 0);
  const direct::Tiling tiling(window.output.shape().with(0, (stacked ? window.input : window.output).size[0]), p.items,
                              variant.depth);
  const Slots slots = slots_for(x, taps);

  const Index all_groups = divide_up(slots.count, variant.slots_per_group);
  dim3 blocks(1, divide_up(all_groups, variant.groups), divide_up(p.out_channels, variant.columns));
  blocks.x = std::clamp<Index>(device.properties().multiProcessorCount / (blocks.y * blocks.z), 1, tiling.count);
  const Index threads = divide_up(all_groups, blocks.y) * hopper::kGroupThreads + 32;
  const int spare = hopper::kAlignment + 2 * kLanes * x.line();
  const int stage_size = x.size() + y.size();
  const auto room = static_cast<int>((hopper::prepare(device, variant.kernel) - spare) / stage_size);
  if (room < 3) fail("the patches do not fit in shared memory");
  const int stages = std::min({16, room, static_cast<int>(divide_up(tiling.count, blocks.x))});
  const Launch launch{x,      y,     x.size(), x.line(), x.slice(), stage_size, x.count() + y.count(),
                      tiling, slots, stages,   nullptr};

  const Index parts_per_slice = variant.columns / AddBlocks::kFilters;
  const AddBlocks add{slots,
                      blocks.z * variant.slices * parts_per_slice,
                      parts_per_slice,
                      variant.slices,
                      Index{taps.positions},
                      x.width * kLanes,
                      static_cast<int>(p.in_channels),
                      static_cast<int>(p.out_channels)};
  SumPlan sums({blocks.x, Index{add.parts_per_row} * slots.count * kSlotRows}, device);
  sums.chunks = 1;  // So it needs no partial sums of its own.
  const auto run = [=](const Queue& queue, const Operands& operands, char* workspace) {
    Launch bound = launch;
    bound.x.point_at(operands.x, p.items);
    bound.y.point_at(operands.y, p.items);
    bound.partials = reinterpret_cast<float*>(workspace);
    variant.kernel<<<blocks, threads, (spare + stages * stage_size) * sizeof(uint4), queue.stream>>>(bound);
    check_launch();
    AddBlocks last = add;
    last.partials = reinterpret_cast<const AddBlocks::Part*>(workspace);
    last.w = {operands.w, {}, false, p.epilogue.accumulate};
    launch_sums<4>(queue, sums, static_cast<AddBlocks::Part*>(nullptr), nullptr, last, last);
  };
  return {.workspace = sums.grid.count() * Index{sizeof(AddBlocks::Part)}, .run = run, .awaits_inputs = true};
}

template <int kColumns, int kSlices, int kSlotsPerGroup>
Variant variant(int depth, int groups = most_groups(kColumns * kSlices * kSlotsPerGroup)) {
  return {kColumns, kSlices, kSlotsPerGroup, groups, depth, correlate_tiles<kColumns, kSlices, kSlotsPerGroup>};
}

#endif

inline std::vector<Engine::Draft> drafts([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& given) {
  std::vector<Engine::Draft> found;
#ifdef __CUDACC__
  const Problem p = direct::in_whole_tiles(given);
  if (!direct::suits(device, p) || p.unknown != Unknown::Filter) return found;
  const int depth = lesser<int>(2, p.window.output.size[0]);
  std::vector variants{variant<32, 1, 4>(1), variant<32, 1, 1>(depth), variant<32, 1, 1>(depth, 2)};
  if (p.out_channels > 32)
    variants.insert(variants.end(), {variant<64, 1, 3>(1), variant<64, 1, 1>(1), variant<64, 1, 1>(1, 2)});
  for (int deep = 1; p.window.taps.size[0] == direct::kStacked && deep <= 4; deep *= 2)
    variants.push_back(variant<32, direct::kStacked, 1>(deep));
  for (const Variant& chosen : variants) found.emplace_back([=, &device] { return build(device, p, chosen); });
#endif
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("direct_filter");

}  // namespace marvin::direct_filter

// ==== convolution/plan_cache.hpp =====================================================================================
// The plans that won, on disk, one small file each. It is only a cache: any trouble with it means timing again.

namespace marvin {

class PlanCache {
 public:
  // `context` names all that a plan depends on besides its problem: the card, the libraries, the precision.
  explicit PlanCache(std::string context) : context_(std::move(context)) {
    if (!environment("HOME").empty()) folder_ = environment("HOME") + "/.cache/marvin";
    if (!environment("XDG_CACHE_HOME").empty()) folder_ = environment("XDG_CACHE_HOME") + "/marvin";
    if (!environment("MARVIN_CACHE").empty()) folder_ = environment("MARVIN_CACHE");
  }

  std::optional<std::string> find(const std::string& problem) const {
    if (folder_.empty() || !file_exists(path(problem))) return std::nullopt;
    try {
      const MappedFile file(path(problem));
      const std::string plan(file.bytes().substr(lesser(header(problem, "").size(), file.bytes().size())));
      return file.bytes().starts_with(header(problem, plan)) ? std::optional(plan) : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // False if it could not be written.
  bool store(const std::string& problem, const std::string& plan) const {
    if (folder_.empty()) return false;
    try {
      OutputFile file(path(problem));
      file.write(header(problem, plan) + plan);
      file.commit();
      return true;
    } catch (const Error&) {
      return false;
    }
  }

 private:
  static std::string digest(const std::string& content) {
    return text(std::hex, std::hash<std::string>()(content) | std::size_t{1} << 63);  // Always 16 digits.
  }

  std::string path(const std::string& problem) const { return text(folder_, '/', digest(context_ + problem), ".plan"); }

  std::string header(const std::string& problem, const std::string& plan) const {
    return text(context_, '\n', problem, '\n', digest(plan), '\n');
  }

  std::string context_;
  std::string folder_;
};

}  // namespace marvin

// ==== convolution/small.hpp ==========================================================================================
// Products so small that their time is that of a few trips to memory, on Hopper. Warps share out the terms of a tile
// and load them straight into the tensor cores' registers, all at once; then they add up their sums.

namespace marvin::small {

struct Launch {
  Window window;
  int rows;
  int columns;
  AxisDivisor packs_per_tap;
  int terms;  // In packs.
  const uint4* data;
  const StorageT* filters;
  Finish finish;
  bool weights_are_settled;
};

#if MARVIN_HAS_WARPGROUPS

// Of a 16 by 8 tile, over 32 terms. The order of the terms is free, so a thread's are one whole pack.
__device__ inline void add_product(float (&sums)[4], const uint4& upper, const uint4& lower, const uint4& filter) {
  const auto add = [&](unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32" MARVIN_FACTOR_TYPES
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  };
  add(upper.x, lower.x, upper.y, lower.y, filter.x, filter.y);
  add(upper.z, lower.z, upper.w, lower.w, filter.z, filter.w);
}

// For the gradient of the input, the terms run down the columns of the filters.
template <bool kMirrored>
__device__ uint4 load_filter(const Launch& launch, int column, int pack) {
  if (column >= launch.columns || pack >= launch.terms) return {};
  if (!kMirrored) return reinterpret_cast<const uint4*>(launch.filters)[column * launch.terms + pack];
  const auto* first =
      reinterpret_cast<const unsigned short*>(launch.filters) + (pack * kLanes * launch.columns + column);
  const auto pair = [&](int lane) {
    return __byte_perm(first[lane * launch.columns], first[(lane + 1) * launch.columns], 0x5410);
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

#endif

#ifdef __CUDACC__

MARVIN_HOST_DEVICE constexpr int most_warps(int side) { return 256 / side; }

// A tile is kSide square. The blocks of a cluster, along z, share its terms too.
template <int kSide, bool kMirrored>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? most_warps(kSide) * 32 : 32, 1)
    multiply([[maybe_unused]] const __grid_constant__ Launch launch) {
#if MARVIN_HAS_WARPGROUPS
  constexpr int kEighths = kSide / 8;
  constexpr int kInFlight = 64 / kSide;
  __shared__ __align__(16) float of_warp[most_warps(kSide)][kSide][kSide + 8];
  const Window& window = launch.window;
  const int warp = threadIdx.x / 32;
  const int warps = blockDim.x / 32;
  const int line = threadIdx.x % 32 / 4;
  const int step = 4 * warps * gridDim.z;

  // The first cell of each row's window. A row beyond the last gets one from which no tap reaches the input.
  int starts[kEighths][kAxes];
  int offsets[kEighths];
  MARVIN_UNROLL
  for (int i = 0; i < kEighths; ++i) {
    const int row = blockIdx.y * kSide + i * 8 + line;
    const Point out = window.output.point(row);
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) starts[i][axis] = window.start(out, axis);
    offsets[i] = static_cast<int>(window.input.row({out.item, {starts[i][0], starts[i][1], starts[i][2]}})) *
                 launch.packs_per_tap;
    if (row >= launch.rows) starts[i][0] = window.input.size[0];
  }

  // The pack of the result that this thread adds up in the end, if any.
  const int packs = launch.columns / kLanes;
  Cell result{blockIdx.y * kSide + threadIdx.x / kEighths, blockIdx.x * kEighths + threadIdx.x % kEighths, 0};
  result.index = result.row * packs + result.column;
  const bool adds = threadIdx.x < kSide * kEighths && result.row < launch.rows && result.column < packs;

  if (!launch.weights_are_settled) await_inputs();
  float sums[kEighths / 2][kEighths][4] = {};
  int first = (blockIdx.z * warps + warp) * 4;
  do {
    uint4 filters[kInFlight][kEighths];
    const uint4* sources[kInFlight][kEighths];
    MARVIN_UNROLL
    for (int round = 0; round < kInFlight; ++round) {
      const int term = first + round * step + threadIdx.x % 4;
      const auto [tap, pack] = launch.packs_per_tap.divide(term);
      const auto [tap_line, x] = window.taps.size[2].divide(tap);
      const auto [z, y] = window.taps.size[1].divide(tap_line);
      const int reach[] = {z * window.dilation[0], y * window.dilation[1], x * window.dilation[2]};
      const int offset =
          static_cast<int>(window.input.row({0, {reach[0], reach[1], reach[2]}})) * launch.packs_per_tap + pack;
      MARVIN_UNROLL
      for (int i = 0; i < kEighths; ++i) {
        filters[round][i] = load_filter<kMirrored>(launch, blockIdx.x * kSide + i * 8 + line, term);
        bool inside = term < launch.terms;
        MARVIN_UNROLL
        for (int axis = 0; axis < kAxes; ++axis) inside &= window.input.holds(axis, starts[i][axis] + reach[axis]);
        sources[round][i] = inside ? launch.data + (offsets[i] + offset) : nullptr;
      }
    }
    await_inputs();
    uint4 data[kInFlight][kEighths];
    MARVIN_UNROLL
    for (int i = 0; i < kInFlight * kEighths; ++i) {
      const uint4* source = sources[i / kEighths][i % kEighths];
      data[i / kEighths][i % kEighths] = source ? *source : uint4{};
    }
    if (adds) launch.finish.prefetch(result);
    __syncwarp();  // Keeps the compiler from putting off loads to save registers.
    MARVIN_UNROLL
    for (int round = 0; round < kInFlight; ++round) {
      MARVIN_UNROLL
      for (int i = 0; i < kEighths / 2 * kEighths; ++i) {
        const int row = i / kEighths;
        add_product(sums[row][i % kEighths], data[round][2 * row], data[round][2 * row + 1],
                    filters[round][i % kEighths]);
      }
    }
  } while ((first += kInFlight * step) < launch.terms);

  MARVIN_UNROLL
  for (int i = 0; i < kEighths * kEighths; ++i) {
    const int row = i / kEighths;
    const float* pair = &sums[row / 2][i % kEighths][row % 2 * 2];
    *reinterpret_cast<float2*>(&of_warp[warp][row * 8 + line][i % kEighths * 8 + threadIdx.x % 4 * 2]) = {pair[0],
                                                                                                          pair[1]};
  }
  __syncthreads();

  const auto sum_of = [&](int of) {
    return reinterpret_cast<Pack*>(of_warp[of][threadIdx.x / kEighths]) + threadIdx.x % kEighths;
  };
  Pack total{};
#pragma unroll 4
  for (int of = 0; adds && of < warps; ++of) total += *sum_of(of);
  if (gridDim.z > 1) {
    if (adds) *sum_of(0) = total;
    __cluster_barrier_arrive(), __cluster_barrier_wait();
#pragma unroll 7
    for (unsigned block = 1; adds && blockIdx.z == 0 && block < gridDim.z; ++block)
      total += *static_cast<Pack*>(__cluster_map_shared_rank(sum_of(0), block));
    __syncthreads();
    __cluster_barrier_arrive_relaxed();
  }
  if (adds && blockIdx.z == 0) launch.finish.store(result, total);
  if (gridDim.z > 1) __cluster_barrier_wait();  // No block may leave while its sums are being read.
#endif
}

inline Plan build(const Problem& p, Index side, Index warps, Index cluster) {
  const bool mirrored = p.unknown == Unknown::Input;
  const auto kernel = mirrored ? multiply<16, true> : side == 16 ? multiply<16, false> : multiply<32, false>;
  hopper::require(kernel);
  const auto run = [=](const Queue& queue, const Operands& operands, char* /*workspace*/) {
    const Launch launch{p.window,
                        static_cast<int>(p.result_rows()),
                        static_cast<int>(p.result_columns()),
                        (mirrored ? p.out_channels : p.in_channels) / kLanes,
                        static_cast<int>(p.depth() / kLanes),
                        reinterpret_cast<const uint4*>(mirrored ? operands.y : operands.x),
                        operands.w,
                        Finish::of(p, operands),
                        queue.weights_are_settled};
    cudaLaunchAttribute clustered{};
    clustered.id = cudaLaunchAttributeClusterDimension;
    clustered.val.clusterDim = {1, 1, static_cast<unsigned>(cluster)};
    const dim3 blocks(divide_up(launch.columns, side), divide_up(launch.rows, side), cluster);
    const cudaLaunchConfig_t configuration{blocks, dim3(warps * 32), 0, queue.stream, &clustered, cluster > 1};
    check(cudaLaunchKernelEx(&configuration, kernel, launch), "launching a kernel");
  };
  return {.run = run, .awaits_inputs = true};
}

#endif

inline std::vector<Engine::Draft> drafts([[maybe_unused]] const Device& device, [[maybe_unused]] const Problem& p) {
  std::vector<Engine::Draft> found;
#ifdef __CUDACC__
  const bool mirrored = p.unknown == Unknown::Input && p.window.is_pointwise();
  if (!hopper::is_available(device) || p.groups > 1 || (p.unknown != Unknown::Output && !mirrored) || p.flops() > 1e9 ||
      p.in_rows() * p.in_channels > INT32_MAX)
    return found;
  const Index multiprocessors = device.properties().multiProcessorCount;
  for (int side = 16; side <= (mirrored ? 16 : 32); side *= 2) {
    const Index tiles = divide_up(p.result_rows(), side) * divide_up(p.result_columns(), side);
    for (Index warps = 4; warps <= most_warps(side) && tiles <= 16 * multiprocessors; warps *= 2) {
      for (Index cluster = 1; cluster <= 8; cluster *= 2) {
        const bool idles = warps * cluster > 4 && warps * cluster * 4 * kLanes > 2 * p.depth();
        if (idles || (cluster > 1 && tiles * cluster > 3 * multiprocessors)) continue;
        found.emplace_back([=] { return build(p, side, warps, cluster); });
      }
    }
  }
#endif
  return found;
}

inline constexpr Engine kEngine = Enumerated<drafts>::named("small");

}  // namespace marvin::small

// ==== device/cuda_graph.hpp ==========================================================================================
// Recording GPU work once, with exactly the dependencies that it has, to replay it with one call.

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

// ==== convolution/trial.hpp ==========================================================================================
// Random operands on which the plans for one problem are timed, and checked against the definition.

namespace marvin {

struct NoiseKernel {
  Random random;
  StorageT* data;

  MARVIN_HOST_DEVICE void operator()(Index pack) const {
    const std::uint64_t bits = random.bits(pack);
    Pack values;
    MARVIN_EACH_LANE(lane) values[lane] = static_cast<std::int8_t>(bits >> 8 * lane) / ComputeT{128};
    store_pack(data, pack, values);
  }
};

// Packs spread over the result, the first and last among them. If it is pooled, they make up whole windows.
struct Samples {
  static constexpr int kCount = 64;
  using Packs = std::array<Pack, kCount>;

  Problem problem;
  Operands operands;
  Finish finish;
  Window pooling;
  Grid packs;    // After pooling.
  Index spread;  // The threads that share the products of one sample.
  Pack* found;

  MARVIN_HOST_DEVICE Index pooled_pack(Index sample) const {
    const Index count = packs.rows * packs.columns;
    const Index window = sample / pooling.taps.positions;
    return window == 0 ? 0 : window == 1 ? count - 1 : Random{}.below(count, window);
  }

  MARVIN_HOST_DEVICE Cell cell(Index sample) const {
    const Index pack = pooled_pack(sample);
    const Index row = pooling.input_row(pooling.output.point(pack / packs.columns), pooling.taps.point(sample));
    return {row, pack % packs.columns, row * packs.columns + pack % packs.columns};
  }

  MARVIN_HOST_DEVICE Pack operator()(Cell share) const {
    return reference::partial_sum(problem, operands, cell(share.column), share.row, spread);
  }

  MARVIN_HOST_DEVICE void operator()(const Summed<Pack>& sum) const {
    found[sum.column] = finish.applied(cell(sum.column), sum.total);
  }
};

struct ReadSamplesKernel {
  Samples samples;
  bool pooled;

  MARVIN_HOST_DEVICE void operator()(Index sample) const {
    samples.found[sample] = pooled ? load_pack(samples.operands.pooled, samples.pooled_pack(sample))
                                   : load_pack(samples.finish.result, samples.cell(sample));
  }
};

class Trial {
 public:
  Trial(const Device& device, const Problem& problem, Index workspace)
      : device_(device),
        problem_(problem),
        workspace_(device.allocate(workspace)),
        found_(device.allocate(sizeof expected_)) {
    const Epilogue& epilogue = problem.epilogue;
    operands_ = {.x = noise(problem.in_rows() * problem.in_channels),
                 .w = noise(problem.out_channels * problem.filter_size()),
                 .y = noise(problem.out_rows() * problem.out_channels),
                 .bias = epilogue.bias ? noise(problem.result_columns()) : nullptr,
                 .addend = epilogue.addend ? noise(problem.result_count()) : nullptr,
                 .gate = epilogue.gate ? noise(problem.result_count()) : nullptr,
                 .pooled = epilogue.pool_depth > 0 ? noise(problem.result_count() / 4 + kLanes) : nullptr};
    reset_result();
    const SumPlan plan({samples().spread, Samples::kCount}, device);
    const Memory partials = device.allocate(plan.chunks * Index{sizeof expected_});
    const Memory arrivals = device.allocate(plan.blocks() * Index{sizeof(unsigned)});
    launch_sums({&device}, plan, reinterpret_cast<Pack*>(partials.get()), reinterpret_cast<unsigned*>(arrivals.get()),
                samples(), samples());
    device.copy(expected_.data(), found_.get(), sizeof expected_);
  }

  // Replayed as a graph, so that the host's launch time does not count. One far behind `best` is not timed closely.
  double milliseconds(const Plan& plan, double best) {
    run(plan, {&device_});  // Loads the kernels, which must not happen during capture.
    const double later = plan.pools ? 0 : pooling_milliseconds();
    const double rough = timed(CudaGraph(device_, chain(plan, 1)));
    if (rough > 1.5 * best + 0.02) return rough + later;
    const int repeats = static_cast<int>(std::clamp(0.5 / rough, 1.0, 10.0));
    const CudaGraph graph(device_, chain(plan, repeats));
    return std::min({timed(graph), timed(graph), timed(graph)}) / repeats + later;
  }

  bool is_right(const Plan& plan, Constraints constraints) {
    if (problem_.epilogue.rectifies() && !passes_nan_on(plan)) return false;
    const Samples::Packs actual = sampled_result(plan, operands_);
    double error = 0;
    double size = 0;
    const int window = plan.pools ? 4 * problem_.epilogue.pool_depth : 1;
    for (int i = 0; i < Samples::kCount * kLanes; ++i) {
      double wanted = expected_[i / kLanes][i % kLanes];
      for (int tap = 0; tap < window; ++tap)
        wanted = greater<double>(wanted, expected_[i / kLanes / window * window + tap][i % kLanes]);
      error += std::pow(actual[i / kLanes][i % kLanes] - wanted, 2);
      size += wanted * wanted;
    }
    // A few roundings of the result. Floats also get the error of long sums and of Winograd's transforms.
    const double tolerance = kStorage == Element::BFloat16                   ? 1e-2
                             : kStorage == Element::Half || constraints.tf32 ? 1.5e-3
                             : kStorage == Element::Float                    ? 3e-5
                                                                             : 1e-12;
    return std::sqrt(error) <= tolerance * std::sqrt(size);
  }

 private:
  // What a plan that does not pool leaves to the next step: a launch, and a pass over the result.
  double pooling_milliseconds() const {
    if (problem_.epilogue.pool_depth == 0) return 0;
    return 0.002 +
           1.25 * static_cast<double>(problem_.result_count() * sizeof(StorageT)) / device_.bytes_per_millisecond();
  }

  Samples::Packs sampled_result(const Plan& plan, const Operands& operands) {
    reset_result();
    plan.run({&device_}, operands, workspace_.get());
    launch_each({&device_}, {Samples::kCount}, ReadSamplesKernel{samples(), plan.pools});
    Samples::Packs actual;
    device_.copy(actual.data(), found_.get(), sizeof actual);
    return actual;
  }

  // A ReLU that turned NaN into 0 would hide an overflow in the layers before it.
  bool passes_nan_on(const Plan& plan) {
    const Index bytes = problem_.out_channels * problem_.filter_size() * Index{sizeof(StorageT)};
    if (!poison_) {
      poison_ = device_.allocate(bytes);
      check(cudaMemsetAsync(poison_.get(), 0xff, bytes, cudaStreamLegacy), "filling memory");
    }
    Operands poisoned = operands_;
    poisoned.w = reinterpret_cast<StorageT*>(poison_.get());
    const Samples::Packs actual = sampled_result(plan, poisoned);
    return std::any_of(actual.begin(), actual.end(), [](const Pack& pack) { return std::isnan(pack[0]); });
  }

  StorageT* noise(Index count) {
    auto* data =
        reinterpret_cast<StorageT*>(memory_.emplace_back(device_.allocate(count * Index{sizeof(StorageT)})).get());
    launch_each({&device_}, {count / kLanes}, NoiseKernel{Random{}.fork(std::ssize(memory_)), data});
    return data;
  }

  void reset_result() {
    launch_each({&device_}, {problem_.result_count() / kLanes},
                NoiseKernel{Random{}, operands_.result(problem_.unknown)});
  }

  Samples samples() const {
    const Window pooling = problem_.epilogue.pool_depth > 0 ? problem_.pooling() : Window{};
    Grid packs = reference::packs_of(problem_);
    packs.rows = packs.rows / pooling.input.positions * pooling.output.positions;
    return {problem_,
            operands_,
            Finish::of(problem_, operands_),
            pooling,
            packs,
            lesser<Index>(problem_.depth(), 4096),
            reinterpret_cast<Pack*>(found_.get())};
  }

  void run(const Plan& plan, const Queue& queue) const { plan.run(queue, operands_, workspace_.get()); }

  std::vector<CudaGraph::Task> chain(const Plan& plan, int repeats) const {
    return CudaGraph::chain({[&](const Queue& queue) { run(plan, queue); }, {}, plan.awaits_inputs, true}, repeats);
  }

  double timed(const CudaGraph& graph) {
    return stopwatch_.milliseconds([&] { graph.launch(); });
  }

  const Device& device_;
  const Problem& problem_;
  Memory workspace_;
  Memory found_;
  Memory poison_;
  std::vector<Memory> memory_;
  Operands operands_;
  Samples::Packs expected_{};
  Stopwatch stopwatch_{device_};
};

}  // namespace marvin

// ==== convolution/unfolded.hpp =======================================================================================
// A convolution as one matrix product, with each window written out as a row. That costs a pass over a larger tensor,
// and wins where cuDNN has no good kernel: in float, or with large filters on few positions.

namespace marvin::unfolded {

// A row for each tap of each output position.
struct UnfoldKernel {
  Window window;
  Index packs;
  PackIn x;
  PackOut rows;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    const Point tap = window.taps.point(cell.row);
    const Index row = window.input_row(window.output.point(tap.item), tap);
    rows.put(cell, row == Window::kOutside ? StoredPack<StorageT>{} : x.stored(row * packs + cell.column));
  }
};

// Adds up the rows that came from one input position.
struct FoldKernel {
  Window window;
  Index packs;
  PackIn rows;
  Finish finish;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const {
    const Point in = window.input.point(cell.row);
    const Index taps = window.taps.positions;
    Pack sum{};
    for (Index tap = 0; tap < taps; ++tap) {
      const Index row = window.output_row(in, window.taps.point(tap));
      if (row != Window::kOutside) sum += rows[(row * taps + tap) * packs + cell.column];
    }
    finish.store(cell, sum);
  }
};

inline Problem as_product(Problem p) {
  p.items = p.out_rows();
  p.in_channels = p.filter_size();
  p.window = {};
  if (p.unknown == Unknown::Input) p.epilogue = {};
  return p;
}

inline Index bytes_of_rows(const Problem& p) { return p.out_rows() * p.filter_size() * Index{sizeof(StorageT)}; }

inline Plan around(const Plan& product, const Problem& p) {
  const Index size = round_up(bytes_of_rows(p), Device::kAlignment);
  const auto run = [=](const Queue& queue, const Operands& operands, char* workspace) {
    const Index packs = p.in_channels / kLanes;
    Operands inner = operands;
    inner.x = reinterpret_cast<StorageT*>(workspace);
    if (p.unknown != Unknown::Input)
      launch_each(queue, {p.out_rows() * p.window.taps.positions, packs},
                  UnfoldKernel{p.window, packs, {operands.x}, {inner.x}});
    product.run(queue, inner, workspace + size);
    if (p.unknown == Unknown::Input)
      launch_each(queue, {p.in_rows(), packs}, FoldKernel{p.window, packs, {inner.x}, Finish::of(p, operands)});
  };
  return {product.recipe, size + product.workspace, run};
}

inline Plan restore(const Device& device, const Problem& problem, Constraints constraints, const std::string& recipe) {
  return around(cublas::restore(device, as_product(problem), constraints, recipe), problem);
}

inline std::vector<Engine::Draft> propose(const Device& device, const Problem& p, Constraints constraints) {
  // In 16 bits, the extra pass is won back only by very many filters.
  constexpr Index kFewestFilters = kMixedPrecision ? 1024 : 64;
  if (p.groups > 1 || p.window.is_pointwise() || p.out_channels < kFewestFilters ||
      bytes_of_rows(p) > Constraints::kWorkspace)
    return {};
  std::vector<Engine::Draft> drafts = cublas::propose(device, as_product(p), constraints);
  for (Engine::Draft& draft : drafts) draft = [p, product = draft] { return around(product(), p); };
  return drafts;
}

inline constexpr Engine kEngine{.name = "unfolded", .propose = propose, .restore = restore, .also_unfused = true};

}  // namespace marvin::unfolded

// ==== convolution/tuner.hpp ==========================================================================================
// Choosing a plan for each problem: from the cache, or else by timing what every engine proposes.

namespace marvin {

struct EpilogueKernel {
  Finish finish;

  MARVIN_HOST_DEVICE void operator()(Cell cell) const { finish.store(cell, load_pack(finish.result, cell)); }
};

class Tuner {
 public:
  struct Choice {
    const Engine* engine = nullptr;
    bool fused = true;  // Otherwise the epilogue is a second pass.
    Plan plan{};

    std::string name() const { return text(engine->name, fused ? "" : "+epilogue"); }
  };

  Tuner(const Device& device, const Options& options)
      : device_(device),
        console_(*options.console),
        constraints_{options.deterministic, options.tf32},
        cache_(context()) {
    cudnn::check_library();
  }

  // The answers are keyed by Problem::key().
  std::map<std::string, Choice> choose(const std::vector<Problem>& problems) {
    std::map<std::string, Contest> contests;
    for (const Problem& problem : problems) contests.try_emplace(problem.key(), Contest{problem});
    std::vector<Contest*> open;
    for (auto& [key, contest] : contests) open.push_back(&contest);
    in_parallel(open, [&](Contest* contest) { restore(*contest); });
    std::erase_if(open, [](const Contest* contest) { return contest->winner.engine != nullptr; });

    constexpr Index kBuiltAtOnce = 16;  // Enough to keep the threads busy, few enough to show progress.
    for (Index first = 0, count = std::ssize(open); first < count; first += kBuiltAtOnce) {
      console_.progress("Timing GPU plans (once)", first, count, "");
      const std::vector<Contest*> round(open.begin() + first, open.begin() + lesser(count, first + kBuiltAtOnce));
      in_parallel(round, [&](Contest* contest) { propose(*contest); });
      std::vector<Candidate*> candidates;
      for (Contest* contest : round) {
        for (Candidate& candidate : contest->candidates) candidates.push_back(&candidate);
      }
      in_parallel(candidates, [&](Candidate* candidate) { attempt([&] { candidate->plan = candidate->draft(); }); });
      for (Contest* contest : round) decide(*contest);
    }
    if (!open.empty()) console_.progress("Timing GPU plans (once)", std::ssize(open), std::ssize(open), "");

    std::map<std::string, Choice> choices;
    for (auto& [key, contest] : contests) choices[key] = with_epilogue(contest.problem, contest.winner);
    return choices;
  }

 private:
  static constexpr std::array kEngines{&cublas::kEngine,        &cudnn::kEngine,    &direct::kEngine,
                                       &direct_filter::kEngine, &small::kEngine,    &depthwise::kEngine,
                                       &unfolded::kEngine,      &reference::kEngine};

  struct Candidate : Choice {
    Engine::Draft draft;
    double milliseconds = 0;
  };

  struct Contest {
    Problem problem;
    std::vector<Candidate> candidates{};
    Choice winner{};
  };

  std::string context() const {
    const cudaDeviceProp& card = device_.properties();
    return text("marvin ", kVersion, ", ", card.name, " with ", card.multiProcessorCount, " SMs, CUDA ", CUDART_VERSION,
                ", cuDNN ", cudnnGetVersion(), ", cuBLASLt ", cublasLtGetVersion(), ", ", about(kStorage).name,
                constraints_.tf32 ? ", tf32" : "", constraints_.deterministic ? ", deterministic" : "",
                preferred_.empty() ? "" : ", only ", preferred_);
  }

  template <class Item, class Work>
  void in_parallel(const std::vector<Item>& items, const Work& work) const {
    // The costs differ a hundredfold, so each thread takes the next item when it is free.
    std::atomic<std::size_t> next{0};
    parallel_for(std::ssize(items), 1, [&](Index /*begin*/, Index /*end*/) {
      device_.select();
      for (std::size_t i = next++; i < items.size(); i = next++) work(items[i]);
    });
  }

  // The libraries say that they cannot do something by failing.
  template <class Work>
  bool attempt(const Work& work) const {
    try {
      work();
      return true;
    } catch (const Error&) {
      cudaGetLastError();
      return false;
    }
  }

  static Problem part_for_engine(Problem problem, bool fused) {
    if (!fused) problem.epilogue = {.accumulate = problem.epilogue.accumulate};
    return problem;
  }

  static Choice with_epilogue(const Problem& problem, Choice choice) {
    if (choice.fused) return choice;
    choice.plan.run = [problem, bare = choice.plan.run](const Queue& queue, const Operands& operands, char* workspace) {
      bare(queue, operands, workspace);
      Finish rest = Finish::of(problem, operands);
      rest.earlier = nullptr;
      launch_each(queue, reference::packs_of(problem), EpilogueKernel{rest});
    };
    return choice;
  }

  void restore(Contest& contest) const {
    const std::optional<std::string> stored = cache_.find(contest.problem.key());
    for (const Engine* engine : kEngines) {
      for (const bool fused : {true, false}) {
        const std::string heading = Choice{engine, fused}.name() + '\n';
        if (!stored || !stored->starts_with(heading)) continue;
        attempt([&] {
          const Problem part = part_for_engine(contest.problem, fused);
          contest.winner = {engine, fused,
                            engine->restore(device_, part, constraints_, stored->substr(heading.size()))};
        });
      }
    }
  }

  void propose(Contest& contest) const {
    for (const bool fused : {true, false}) {
      for (const Engine* engine : kEngines) {
        if (engine == &reference::kEngine || (!fused && !engine->also_unfused)) continue;
        attempt([&] {
          for (Engine::Draft& draft : engine->propose(device_, part_for_engine(contest.problem, fused), constraints_)) {
            contest.candidates.push_back({{engine, fused}, std::move(draft)});
          }
        });
      }
      if (!contest.problem.epilogue.is_more_than_accumulate()) break;
    }
  }

  // The fastest that is right. A repeatable run must not depend on timing, so it takes the first proposed.
  void decide(Contest& contest) const {
    const Problem& problem = contest.problem;
    std::vector<Candidate> candidates = std::move(contest.candidates);
    std::erase_if(candidates,
                  [](const Candidate& c) { return !c.plan.run || c.plan.workspace > Constraints::kWorkspace; });
    const auto is_other = [&](const Candidate& candidate) { return !candidate.name().starts_with(preferred_); };
    if (!std::all_of(candidates.begin(), candidates.end(), is_other)) std::erase_if(candidates, is_other);
    Index workspace = 0;
    for (const Candidate& candidate : candidates) workspace = greater(workspace, candidate.plan.workspace);
    Trial trial(device_, problem, workspace);

    double best = std::numeric_limits<double>::infinity();
    std::multimap<double, const Candidate*> ranking;
    for (Candidate& candidate : candidates) {
      const auto time = [&] {
        candidate.milliseconds = trial.milliseconds(with_epilogue(problem, candidate).plan, best);
      };
      if (!constraints_.deterministic && !attempt(time)) continue;
      best = lesser(best, candidate.milliseconds);
      ranking.emplace(candidate.milliseconds, &candidate);
    }
    device_.wait();  // An error that has killed the context is not one plan's to swallow.

    contest.winner = {&reference::kEngine, true, reference::restore(device_, problem, constraints_, "")};
    for (const auto& [milliseconds, candidate] : ranking) {
      bool right = false;
      attempt([&, candidate = candidate] {
        right = trial.is_right(with_epilogue(problem, *candidate).plan, constraints_);
      });
      if (!right) {
        if (logs_) console_.notice(text(problem.key(), ": ", candidate->name(), " gave a wrong result"));
        continue;
      }
      contest.winner = static_cast<const Choice&>(*candidate);
      cache_.store(problem.key(), contest.winner.name() + '\n' + contest.winner.plan.recipe);
      break;
    }
    if (logs_) log(problem, ranking);
  }

  // The best time of each engine.
  void log(const Problem& problem, const std::multimap<double, const Candidate*>& ranking) const {
    std::string line = problem.key() + ':';
    std::set<std::string> seen;
    for (const auto& [milliseconds, candidate] : ranking) {
      if (seen.insert(candidate->name()).second)
        line += text(' ', candidate->name(), '=', fixed_text(milliseconds * 1000, 1));
    }
    console_.notice(line + " us");
  }

  const Device& device_;
  Console& console_;
  Constraints constraints_;
  std::string preferred_ = environment("MARVIN_ENGINE");
  bool logs_ = !environment("MARVIN_LOG_PLANS").empty();
  PlanCache cache_;
};

}  // namespace marvin

// ==== steps/convolve.hpp =============================================================================================
// Convolutions and matrix products as steps. How each is computed is settled after all are known.

namespace marvin {

using OperandValues = OperandsOf<Value*>;

struct PendingConvolution {
  Problem problem;
  OperandValues values;
  Value* workspace = nullptr;
  Tuner::Choice choice{};

  bool weights_come_from(const Accesses& step) const {
    return std::any_of(step.writes.begin(), step.writes.end(),
                       [&](Value* value) { return &value->root() == &values.w->root(); });
  }

  void run(const Queue& queue) const {
    const auto data = [](const Value* value) { return value ? value->data<StorageT>() : nullptr; };
    const Operands operands{data(values.x),      data(values.w),    data(values.y),      data(values.bias),
                            data(values.addend), data(values.gate), data(values.pooled), data(values.winners)};
    if (!queue.device->is_gpu()) return cpu::Convolver(problem, operands).run();
    choice.plan.run(queue, operands, workspace ? workspace->address() : nullptr);
  }
};

inline void add_convolution_step(Steps& steps, const Problem& problem, const OperandValues& values) {
  Value* result = values.result(problem.unknown);
  for (Value* value : {values.x, values.w, values.y, values.bias, values.addend, values.gate}) {
    if (value && value != result) steps.also_reads(value);
  }
  steps.also_writes(result);
  const auto pending = std::make_shared<PendingConvolution>(PendingConvolution{problem, values});
  Step& step = steps.add([pending](const Queue& queue) { pending->run(queue); });
  step.convolution = pending;
  step.flops = problem.flops();
}

// Computes the `unknown` one of x, w and y. The epilogue follows from the operands that are given.
inline void convolve(Steps& steps, Unknown unknown, const Geometry& geometry, const OperandValues& values,
                     Rectifier rectifier = Rectifier::None) {
  Value* result = values.result(unknown);
  Problem problem{geometry,
                  unknown,
                  {result->begun, values.addend != nullptr, values.bias != nullptr, rectifier, values.gate != nullptr}};
  result->begun = result->is_gradient;
  result->gated = values.gate != nullptr;

  // The libraries index with 32 bits, so a larger batch goes in parts.
  const Index x_item = geometry.window.input.positions * geometry.in_channels;
  const Index y_item = geometry.window.output.positions * geometry.out_channels;
  const Index most_items = greater<Index>(1, INT32_MAX / greater(x_item, y_item));
  if (geometry.items <= most_items) return add_convolution_step(steps, problem, values);
  for (Index first = 0; first < geometry.items; first += most_items) {
    problem.items = lesser(most_items, geometry.items - first);
    const auto part = [&](Value* whole, Index item_size) {
      const Index offset = first * item_size * Index{sizeof(StorageT)};
      return whole ? steps.graph.part_of(whole, Format::dense({problem.items, item_size}), offset) : nullptr;
    };
    const Index result_item = unknown == Unknown::Output ? y_item : x_item;
    add_convolution_step(steps, problem,
                         {part(values.x, x_item), values.w, part(values.y, y_item), values.bias,
                          part(values.addend, result_item), part(values.gate, result_item)});
    problem.epilogue.accumulate |= unknown == Unknown::Filter;
  }
}

// Lets the plan of the last step, if that is the convolution that makes `x`, stand in for the max pooling that is next.
inline void offer_pooling(Steps& steps, const Window& pooling, const Value* x, Value* y, Value* winners) {
  if (!steps.fuses() || steps.list.empty() || !steps.list.back().convolution || x->consumers.size() > 1) return;
  PendingConvolution& pending = *steps.list.back().convolution;
  Problem problem = pending.problem;
  problem.epilogue.pool_depth = pooling.taps.size[0];
  if (problem.unknown != Unknown::Output || pending.values.y != x || problem.epilogue.addend ||
      pooling.taps.size[0] > 2)
    return;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (pooling.input.size[axis] < (axis == 0 ? problem.epilogue.pool_depth : 2)) return;
  }
  if (text(problem.pooling()) != text(pooling)) return;
  pending.problem = problem;
  pending.values.pooled = y;
  pending.values.winners = winners;
}

// Gives each convolution its plan, and the workspace that the plan needs.
inline void choose_plans(Graph& graph, std::vector<Step>& steps) {
  std::vector<Problem> problems;
  for (const Step& step : steps) {
    if (step.convolution) problems.push_back(step.convolution->problem);
  }
  if (!graph.model.device.is_gpu() || problems.empty()) return;
  const auto choices = Tuner(graph.model.device, graph.model.options).choose(problems);
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    if (!step->convolution) continue;
    const Plan& plan = (step->convolution->choice = choices.at(step->convolution->problem.key())).plan;
    step->awaits_inputs = plan.awaits_inputs;
    if (plan.pools) step->writes = std::exchange(step[1], {}).writes;
    if (plan.workspace == 0) continue;
    step->writes.push_back(step->convolution->workspace =
                               graph.add_value(Format::array<char>(plan.workspace), "workspace"));
  }
  std::erase_if(steps, [](const Step& step) { return !step.launch; });
}

}  // namespace marvin

// ==== layers/linear.hpp ==============================================================================================
// What Convolution, Deconvolution and InnerProduct share: one product, a bias, and whatever rewrites fuse into it.

namespace marvin {

struct Linear : LayerWithEpilogue {
  Index num_output = 0;
  bool bias_term = true;
  ParameterSettings weight_settings;
  ParameterSettings bias_settings{.filler = ParameterSettings::Filler::Constant, .lr_mult = 2};

  Geometry geometry;
  bool transposed = false;  // The layer's input is the geometry's y.
  double useful_flops = 0;  // Without padding.

  void describe(Attributes& attributes) override {
    attributes.add("num_output", num_output, {.doc = "Output channels.", .min = 1, .max = kMaxAxis, .required = "4"});
    attributes.add("bias_term", bias_term, {.doc = "Whether a bias is added."});
    weight_settings.describe(attributes, "weight");
    bias_settings.describe(attributes, "bias");
  }

  double flops() const override { return useful_flops; }

  // Filters come in whole packs, as the channels that they make do.
  static Format filters(const Shape& shape) {
    Format format = Format::packed(shape);
    format.spare_items = round_up(shape.items(), kLanes) - shape.items();
    return format;
  }

  void declare(Graph& graph, const Format& weight, const Shape& weight_in_file, const Shape& bias_in_file) {
    in.resize(kAddend + 1);
    in[kWeight] = graph.parameter(*this, {"weight", weight, weight_settings, weight_in_file});
    if (bias_term)
      in[kBias] = graph.parameter(*this, {"bias", Format::packed({1, num_output}), bias_settings, bias_in_file});
    useful_flops = 2 * static_cast<double>(geometry.out_rows()) * static_cast<double>(weight_in_file.count());
  }

  OperandValues operands(Value* input, Value* weight, Value* output) const {
    return transposed ? OperandValues{output, weight, input} : OperandValues{input, weight, output};
  }

  void forward(Steps& steps) override {
    OperandValues values = operands(in[kData], in[kWeight], out[0]);
    values.bias = out[0]->bias = in[kBias];
    values.addend = in[kAddend];
    convolve(steps, transposed ? Unknown::Input : Unknown::Output, geometry, values, rectifier);
  }

  // Applies the ReLU's gradient in place, where `gate` is given, and passes the result on to an addend and a bias.
  static MARVIN_HOST_DEVICE Pack prepare(Cell cell, PackIn dy, PackIn gate, StorageT* gated, PackOut addend) {
    Pack values = dy[cell];
    if (gate) store_pack(gated, cell, values = gated_by(gate[cell], values));
    if (addend) addend.put(cell, values);
    return values;
  }

  static MARVIN_HOST_DEVICE Pack read(Cell cell, PackIn dy) { return dy[cell]; }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* gate = rectifier != Rectifier::None && !dy->gated ? out[0] : nullptr;
    Value* gated = gate ? dy : nullptr;
    Value* addend = steps.hand_gradient_on(dy, in[kAddend]) ? nullptr : steps.gradient(in[kAddend]);
    Value* bias = steps.gradient(in[kBias]);
    const bool sums_bias = bias && !bias->begun;
    if (gate && sums_bias) {
      steps.sums(dy->packs(), steps.bind<prepare>(dy, gate, gated, addend), steps.bind<store_total>(bias));
    } else {
      if (gate || addend) steps.each<prepare>(dy->packs(), dy, gate, gated, addend);
      if (sums_bias) steps.sums<4>(dy->packs(), steps.bind<read>(dy), steps.bind<store_total>(bias));
    }

    if (Value* dx = steps.gradient(in[kData])) {
      steps.begin(this, "input gradient");
      OperandValues values = operands(dx, in[kWeight], dy);
      // The first consumer is the last to add to the gradient, so it can gate the whole sum.
      const bool gates_cheaply = geometry.groups == 1 && (transposed || geometry.window.has_unit_stride());
      if (in[kData]->rectified && in[kData]->consumers.back() == this && gates_cheaply) values.gate = in[kData];
      convolve(steps, transposed ? Unknown::Output : Unknown::Input, geometry, values);
    }
    if (Value* dw = steps.gradient(in[kWeight])) {
      steps.begin(this, "weight gradient");
      convolve(steps, Unknown::Filter, geometry, operands(in[kData], dw, dy));
    }
  }
};

}  // namespace marvin

// ==== layers/convolution.hpp =========================================================================================
// Convolution, and Deconvolution, which is its transpose.

namespace marvin {

// How a window widens the extent of the input that each position depends on.
inline std::vector<Field> field_through(const Window& window, std::vector<Field> field) {
  for (int axis = 0, slot = kAxes - static_cast<int>(field.size()); slot >= 0 && slot < kAxes; ++axis, ++slot) {
    Field& f = field[axis];
    f = {f.size + (window.taps.size[slot] - 1) * window.dilation[slot] * f.gap, f.gap * window.stride[slot],
         f.offset - window.padding[slot] * f.gap};
  }
  return field;
}

struct Convolution : Linear {
  WindowSettings window;
  Index group = 1;

  void describe(Attributes& attributes) override {
    constexpr double kMax = WindowSettings::kLargest;
    attributes.add("window", window.size,
                   {.doc = "The filter's size per spatial axis.", .min = 1, .max = kMax, .required = "[3, 3]"});
    attributes.add("stride", window.stride, {.doc = "The step between windows.", .min = 1, .max = kMax});
    attributes.add("padding", window.padding, {.doc = "Zeros on both sides of each axis.", .min = 0, .max = kMax});
    attributes.add("upscale", window.dilation,
                   {.doc = "Dilation: the step between taps.", .min = 1, .max = kMax, .alias = "dilation"});
    attributes.add("group", group,
                   {.doc = "Independent groups of channels; as many as channels is depthwise.", .min = 1});
    Linear::describe(attributes);
    attributes.ignore({"fwdAlgo", "bwdDataAlgo", "bwdFilterAlgo"});
  }

  void connect(Graph& graph) override {
    using Sizing = WindowSettings::Sizing;
    const Shape& input = in[kData]->shape;
    if (input.channels() % group != 0 || num_output % group != 0) {
      fail("\"group\" is ", group, ", which must divide both the ", input.channels(), " input channels and the ",
           num_output, " outputs");
    }
    const int rank = input.spatial().rank();
    const Window slide = window.over(input.spatial(), transposed ? Sizing::Transposed : Sizing::RoundDown);
    const Index x_channels = transposed ? num_output : input.channels();
    const Index y_channels = transposed ? input.channels() : num_output;
    geometry = {input.items(), round_up(x_channels, kLanes), round_up(y_channels, kLanes), 1, slide};
    out[0]->set(Format::packed({input.items(), num_output, (transposed ? slide.input : slide.output).shape(rank)}));
    out[0]->field = transposed ? std::vector<Field>{} : field_through(slide, in[kData]->field);

    const Shape shape{y_channels, x_channels / group, slide.taps.shape(rank)};
    Format format = filters(shape);
    if (group > 1) format.pitch = shape.channels();
    declare(graph, format, shape, Shape{1, num_output}.extended_to(shape.rank()));
    geometry.groups = group;
    // Padding lanes would fall into the last group.
    if (group > 1 && (x_channels % kLanes != 0 || y_channels % kLanes != 0)) run_as_one_group(graph);
  }

  // The filters are laid along a diagonal, with zeros between the groups.
  void run_as_one_group(Graph& graph) {
    const Shape grouped = in[kWeight]->shape;
    const Format whole = filters(grouped.with(1, grouped.channels() * group));
    const auto place = [strides = whole.strides(), outputs = grouped.items() / group, inputs = grouped.channels()](
                           Index filter, Index channel, Index tap) {
      return strides(filter, filter / outputs * inputs + channel, tap);
    };
    in[kWeight] = graph.derive(*this, {in[kWeight]}, Rearrange(whole, place));
    geometry.groups = 1;
  }
};

struct Deconvolution : Convolution {
  Deconvolution() { transposed = true; }
};

inline const Register<Convolution> kConvolution{
    "Convolution",
    {.doc = "Cross-correlates 1, 2 or 3 spatial axes with learned filters. The output size rounds down."}};

inline const Register<Deconvolution> kDeconvolution{
    "Deconvolution",
    {.doc = "The transpose of Convolution. The output size is (input - 1) * stride + window - 2 * padding."}};

}  // namespace marvin

// ==== steps/strided.hpp ==============================================================================================
// Copying a block of a tensor, its axes in any order, into a tensor of its own. Either may have any layout.

namespace marvin {

// How far apart neighbours along each axis are in memory.
inline Shape axis_strides(const Format& format) {
  const Strides strides = format.strides();
  Shape result{strides.item, strides.channel};
  for (int axis = 2; axis < format.shape.rank(); ++axis) {
    result.push_back(strides.position * format.shape.from(axis + 1).count());
  }
  return result;
}

// The cells of its grid are the numbers of the part, in the order of memory. It finds each one in the whole.
struct StridedCopy {
  static constexpr Index kPadding = -1;

  Grid grid{};
  Index origin = 0;
  Index item_stride = 0;

  // The other axes that rows run over, innermost first.
  int axes = 0;
  Divisor size[kMaxRank];
  Index stride[kMaxRank] = {};

  // The channels of a packed part are the columns.
  Index channels = 1;
  Index channel_stride = 0;

  StridedCopy() = default;

  // The part begins at `start`, and its axis i is axis order[i] of the whole. They default to zeros and 0, 1, 2...
  StridedCopy(const Format& whole, const Format& part, const Shape& start = {}, const Shape& order = {}) {
    const Shape strides = axis_strides(whole);
    origin = std::inner_product(start.begin(), start.end(), strides.begin(), Index{0});
    const auto stride_of = [&](int axis) { return strides[order.empty() ? axis : order[axis]]; };
    item_stride = stride_of(0);
    for (int axis = part.shape.rank() - 1; axis > (part.is_packed() ? 1 : 0); --axis, ++axes) {
      size[axes] = part.shape[axis];
      stride[axes] = stride_of(axis);
    }
    if (part.is_packed()) channels = part.shape.channels(), channel_stride = stride_of(1);
    const Index columns = part.is_packed() ? part.pitch : 1;
    grid = {part.stored_count() / columns, columns};
  }

  // `shifts`, where given, moves the block of each item by its own offset.
  MARVIN_HOST_DEVICE Index in_whole(Cell cell, const Index* shifts) const {
    if (cell.column >= channels) return kPadding;
    Index offset = origin + cell.column * channel_stride;
    Index rest = cell.row;
    for (int axis = 0; axis < axes; ++axis) {
      const auto [outer, coordinate] = size[axis].divide(rest);
      offset += coordinate * stride[axis];
      rest = outer;
    }
    return offset + rest * item_stride + (shifts ? shifts[rest] : 0);
  }

  static MARVIN_HOST_DEVICE void take(Cell cell, const StridedCopy& self, const Index* shifts, In whole, Out part) {
    const Index at = self.in_whole(cell, shifts);
    part.put(cell, at == kPadding ? 0 : whole[at]);
  }

  // No two cells share a place in the whole, so they can scatter.
  static MARVIN_HOST_DEVICE void give(Cell cell, const StridedCopy& self, const Index* shifts, In part, Out whole) {
    const Index at = self.in_whole(cell, shifts);
    if (at != kPadding) whole.put(at, part[cell]);
  }
};

// A layer each of whose outputs is such a block of its first input.
struct StridedLayer : Layer {
  Value* shifts = nullptr;

  virtual StridedCopy copy(std::size_t output) const = 0;

  Layout wants(std::size_t i) const override { return i == 0 ? Layout::Any : Layout::Dense; }

  // For a block whose axes keep their order. It keeps the input's layout and element type too.
  void connect_block(Value& block, const Shape& shape, const Shape& start) const {
    block.set(in[0]->is_packed() ? Format::packed(shape) : Format::dense(shape, in[0]->element));
    for (std::size_t axis = 0; axis < block.field.size(); ++axis) {
      block.field[axis].offset += static_cast<double>(start[axis + 2]) * block.field[axis].gap;
    }
  }

  void forward(Steps& steps) override {
    for (std::size_t i = 0; i < out.size(); ++i) {
      steps.each<StridedCopy::take>(copy(i).grid, copy(i), shifts, in[0], out[i]);
    }
  }

  void backward(Steps& steps) override {
    Value* dx = steps.begun_gradient(in[0]);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (dx && out[i]->gradient) steps.each<StridedCopy::give>(copy(i).grid, copy(i), shifts, out[i]->gradient, dx);
    }
  }
};

}  // namespace marvin

// ==== layers/data_stream.hpp =========================================================================================
// Batches that are not on the device: read ahead on worker threads into pinned memory, and copied across meanwhile.

namespace marvin {

class DataStream : public Feed {
 public:
  // The batches on their way at once. Batch b lies at items (b % kDepth) * batch_size onward of each ring.
  static constexpr Index kDepth = 3;

  // Fills one item of each ring. It is called on several threads at once.
  using Read = std::function<void(Index batch, Index slot, const std::vector<char*>& targets)>;

  DataStream(const Device& device, std::vector<Value*> rings, Index batch_size, Read read)
      : device_(device), rings_(std::move(rings)), batch_size_(batch_size), read_(std::move(read)) {}

  void before_batch(Index batch) override {
    if (device_.is_gpu() && !stream_) {
      stream_ = make_stream();
      device_.wait();  // The rings are zeroed on the default stream, which this one does not wait for.
    }
    for (Index next = batch; next < batch + kDepth; ++next) request(next);
    Slot& slot = slots_[batch % kDepth];
    slot.loading.get();
    slot.arrived.hold_up(cudaStreamLegacy);
  }

  void after_batch(Index batch) override { slots_[batch % kDepth].consumed.set({&device_}); }

 private:
  struct Slot {
    Index batch = -1;
    std::vector<Memory> pinned;
    Marker arrived;
    Marker consumed;
    std::shared_future<void> loading;  // Last, so that its destructor waits before the others go.
  };

  Index item_bytes(std::size_t ring) const { return rings_[ring] ? rings_[ring]->bytes() / (kDepth * batch_size_) : 0; }

  void request(Index batch) {
    Slot& slot = slots_[batch % kDepth];
    if (slot.batch == batch) return;
    if (slot.loading.valid()) slot.loading.wait();
    while (slot.pinned.size() < rings_.size())
      slot.pinned.push_back(device_.allocate_pinned(item_bytes(slot.pinned.size()) * batch_size_));
    slot.batch = batch;
    slot.loading = std::async(std::launch::async, [this, &slot] { load(slot); });
  }

  void load(Slot& slot) {
    device_.select();
    slot.arrived.wait();
    parallel_for(batch_size_, 1, [&](Index begin, Index end) {
      std::vector<char*> targets(rings_.size());
      for (Index item = begin; item < end; ++item) {
        for (std::size_t i = 0; i < rings_.size(); ++i)
          targets[i] = rings_[i] ? slot.pinned[i].get() + item * item_bytes(i) : nullptr;
        read_(slot.batch, item, targets);
      }
    });
    slot.consumed.hold_up(stream_.get());
    for (std::size_t i = 0; i < rings_.size(); ++i) {
      const Index bytes = item_bytes(i) * batch_size_;
      if (rings_[i])
        device_.copy_later(rings_[i]->address() + slot.batch % kDepth * bytes, slot.pinned[i].get(), bytes,
                           stream_.get());
    }
    slot.arrived.set({&device_, stream_.get()});
  }

  const Device& device_;
  std::vector<Value*> rings_;
  Index batch_size_;
  Read read_;
  Stream stream_;
  std::array<Slot, kDepth> slots_;
};

}  // namespace marvin

// ==== layers/data_column.hpp =========================================================================================
// All the items of one output of a data layer, and where the device finds them.

namespace marvin {

struct Column {
  enum class Content : std::uint8_t { Real, Noise, Zeros };

  Record items;        // Real ones without data come from the layer's read().
  std::string file{};  // For messages.
  Record mean{};       // Of one item, if it has data.
  Content content = Content::Real;

  static Column at(const std::string& path) { return {read_tensor(path), path}; }

  // For --shape: a few batches of bytes, as images are stored.
  static Column made_up(const Shape& batch, Content content) {
    constexpr Index kBatches = 4;
    return {{"", Element::UInt8, batch.with(0, kBatches * batch.items())}, "--shape", {}, content};
  }

  bool is_real() const { return content == Content::Real; }
  std::string key() const { return "data/" + real_path(file); }

  // Null on the CPU, which reads a file where it is mapped.
  Value* store_whole(Graph& graph) const {
    if (!is_real()) return store_made_up(graph);
    if (!graph.model.device.is_gpu()) return nullptr;
    Value* store = graph.model.shared(key(), Format::dense(items.shape, items.element));
    store->initialise = [record = items](const Device& device, Value& self) {
      device.copy(self.start, record.data, record.bytes());
    };
    return store;
  }

  Value* store_ring(Graph& graph, Index batch_size) const {
    return graph.lasting(Format::dense(items.shape.with(0, DataStream::kDepth * batch_size), items.element));
  }

 private:
  Value* store_made_up(Graph& graph) const {
    Value* store = graph.table<std::uint8_t>(items.bytes(), [count = items.bytes(), noisy = content == Content::Noise] {
      std::vector<std::uint8_t> bytes(count);
      for (Index i = 0; noisy && i < count; ++i) bytes[i] = static_cast<std::uint8_t>(Random{}.bits(i));
      return bytes;
    });
    store->name = "data/made up";
    return store;
  }
};

// A lasting ComputeT copy of a record.
inline void fill_from(const Record& record, Value& value) {
  value.set(Format::dense(record.shape, kCompute));
  value.lasting = true;
  value.initialise = [record](const Device& device, Value& self) { upload(device, record, self); };
}

}  // namespace marvin

// ==== layers/data_axes.hpp ===========================================================================================
// Which axis of a file holds the channels. People save grey images without one, and colour images with it last.

namespace marvin {

// The first crop or window that a data layer's output meets with its axes as they are, or null.
inline const Json* first_window(const Graph& graph, const LayerEntry& source, std::string response) {
  if (const Json* crop = source.json->find("size_crop"); crop && crop->items.size() > 1) return crop;
  for (const LayerEntry& entry : std::span(graph.model.file.layers()).subspan(source.index + 1)) {
    if (!entry.runs_in(graph.phase) || !contains(entry.in, response)) continue;
    if (const Json* window = entry.json->find("window")) return window;
    const auto has = [&](const char* key) { return entry.json->find(key) != nullptr; };
    if (entry.out.empty() || has("shape") || has("order") || has("num_output")) break;
    response = entry.out.front();
  }
  return nullptr;
}

// A .tensor file is channels-first by definition.
inline bool axes_are_in_doubt(const Column& column) { return column.file.ends_with(".npy"); }

inline void refuse_channels_last(const Column& column, const Json& window) {
  constexpr Index kMostColours = 4;
  const Shape& shape = column.items.shape;
  const Json& along_last_axis = window.items.empty() ? window : window.items.back();
  if (!axes_are_in_doubt(column) || shape.rank() < 4 || shape.back() > kMostColours) return;
  if (lesser(shape[1], shape[2]) <= kMostColours || parse_number(along_last_axis.content) == 1) return;
  fail(quote(column.file), " is ", shape, ", which looks channels-last. The axes must be [items, channels, spatial...]",
       ": save np.moveaxis(array, -1, 1). If it does have ", shape[1], " channels, give it as a .tensor file");
}

// Makes [N, H, W] into [N, 1, H, W] where the net slides a window over both axes.
inline void find_channels(Graph& graph, const LayerEntry& source, const std::string& response, Column& column) {
  Shape& shape = column.items.shape;
  if (!column.is_real() || shape.rank() < 3 || shape.channels() == 1) return;
  const Json* window = first_window(graph, source, response);
  if (!window) return;
  refuse_channels_last(column, *window);
  bool is_grey = std::ssize(window->items) == shape.rank() - 1;
  if (axes_are_in_doubt(column) && window->kind != Json::Kind::List && shape.rank() == 3) {
    is_grey = shape[1] == shape[2];
    graph.model.notice_once(text(window->place(), ": ", quote(column.file), " is ", shape, ", taken as ",
                                 is_grey ? "grey images" : text("sequences of ", shape[1], " channels"),
                                 ". A window of ", is_grey ? "[K] means sequences" : "[K, K] means grey images"));
  }
  if (is_grey) shape.insert(shape.begin() + 1, 1);
}

// A label map of [N, H, W] or [N, H, W, 1] must be cropped and flipped with its images.
inline void match_label_map(Shape& shape, const Shape& images) {
  const Shape size = images.spatial();
  if (size.rank() < 2 || contains(size, 1)) return;
  if (shape.from(1).extended_to(kMaxRank) == size.extended_to(kMaxRank)) shape = {shape.items(), 1, size};
}

}  // namespace marvin

// ==== layers/data_order.hpp ==========================================================================================
// Which items make up a batch, and how each is cropped and flipped. A function of the batch's number alone.

namespace marvin {

struct Pick {
  static constexpr Index kZeros = -1;

  Index item;
  int start[kAxes];
  bool flip;
};

struct DataOrder {
  Index items = 1;
  Index batch_size = 1;
  Random random{};
  bool trains = false;
  bool shuffles = false;
  bool wraps = false;  // Batches run on across the end of the data. Otherwise they are dropped there, or padded.
  bool mirrors = false;
  int slack[kAxes] = {};   // By how much an item is larger than its crop.
  int border[kAxes] = {};  // Zeros around it, which a random crop may reach into.
  Shard shard{};
  Divisor batches = divide_up(items, batch_size);  // Of one pass in testing.

  MARVIN_HOST_DEVICE Index first_in_testing(Index batch) const { return batches.divide(batch).remainder * batch_size; }
  MARVIN_HOST_DEVICE Index real_items(Index batch) const { return lesser(batch_size, items - first_in_testing(batch)); }

  MARVIN_HOST_DEVICE Pick pick_in_testing(Index batch, Index slot) const {
    const Index position = first_in_testing(batch) + slot;
    const Index item = position < items ? position : wraps ? position % items : Pick::kZeros;
    return {item, {slack[0] / 2, slack[1] / 2, slack[2] / 2}, false};
  }

  // In training, the items that all ranks have been served before this one.
  MARVIN_HOST_DEVICE Index served(Index batch, Index slot) const {
    return shard.place_in_data(batch) * batch_size + slot;
  }

  MARVIN_HOST_DEVICE Index item(Index batch, Index slot) const {
    if (!trains) return pick_in_testing(batch, slot).item;
    const Index per_pass = wraps || items < batch_size ? items : items / batch_size * batch_size;
    const Index place = served(batch, slot);
    return shuffles ? random.fork(place / per_pass).shuffled(place % per_pass, items) : place % per_pass;
  }

  MARVIN_HOST_DEVICE Pick pick(Index batch, Index slot) const {
    if (!trains) return pick_in_testing(batch, slot);
    const Random draws = random.fork(-1 - shard.number(batch)).fork(slot);
    Pick pick{item(batch, slot), {}, mirrors && draws.below(2, kAxes) == 1};
    for (int axis = 0; axis < kAxes; ++axis) {
      const int choices = slack[axis] + 2 * border[axis] + 1;
      pick.start[axis] = static_cast<int>(draws.below(choices, axis)) - border[axis];
    }
    return pick;
  }
};

}  // namespace marvin

// ==== layers/data_gather.hpp =========================================================================================
// From stored items to a batch: choosing, cropping, flipping, subtracting the mean and scaling, in one pass.

namespace marvin {

struct Gather {
  Element element = Element::Float;
  Index stored_size = 1;  // Of one item, before and after cropping.
  Index size = 1;
  bool reshapes = false;  // It crops or flips.
  Extent stored{};
  Extent cropped{};
  int flip_axis = kAxes - 1;
  bool mean_is_cropped = true;
  ComputeT scale = 1;
  ComputeT mean = 0;
  bool is_checked = true;
  bool will_narrow = false;  // Some layer takes the batch as StorageT.

  // A batch is copied by lines: rows of the crop, or else whole items. A thread takes kLanes numbers of one, `spacing`
  // apart, so that its neighbours read and write next to it.
  Index width = 1;
  AxisDivisor spacing{};
  Divisor threads_per_line{};

  // Returns the threads that an item takes.
  Index share_out() {
    width = reshapes ? Index{cropped.size[kAxes - 1]} : size;
    spacing = lesser<Index>(32, divide_up(width, kLanes));
    threads_per_line = divide_up(width, Index{spacing} * kLanes) * spacing;
    return size / width * threads_per_line;
  }

  // Where a thread's numbers lie in the stored item: lanes `first_lane` up to `end_lane` are inside it.
  struct Run {
    Index start;
    int step;
    int first_lane;
    int end_lane;

    MARVIN_HOST_DEVICE bool has(int lane) const { return lane >= first_lane && lane < end_lane; }
  };

  // The lanes that it takes to cover a distance.
  MARVIN_HOST_DEVICE int lanes_within(Index distance) const {
    return spacing.divide(static_cast<int>(lesser<Index>(greater<Index>(distance, 0), kLanes * spacing)) + spacing - 1)
        .quotient;
  }

  MARVIN_HOST_DEVICE Run source(const Pick& pick, Index offset, int lanes) const {
    if (pick.item == Pick::kZeros) return {};
    if (!reshapes) return {offset, spacing, 0, lanes};
    Point point = cropped.point(offset);  // Its "item" is the channel.
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      point.at[axis] = pick.start[axis] +
                       (pick.flip && axis == flip_axis ? cropped.size[axis] - 1 - point.at[axis] : point.at[axis]);
    }
    if (!stored.holds(0, point.at[0]) || !stored.holds(1, point.at[1])) return {};
    const bool backward = pick.flip && flip_axis == kAxes - 1;
    const int from_edge = backward ? stored.size[2] - 1 - point.at[2] : point.at[2];
    return {stored.row(point), backward ? -spacing : +spacing, lanes_within(-from_edge),
            lesser(lanes, lanes_within(stored.size[2] - from_edge))};
  }

  // With the type known for the whole loop, the loads overlap.
  MARVIN_HOST_DEVICE Pack load(const char* items, Index first, const Run& run) const {
    Pack values;
    const auto load_all = [&](Element type) {
      MARVIN_EACH_LANE(lane) {
        values[lane] = run.has(lane) ? load_as<ComputeT>(type, items, first + run.start + lane * run.step) : 0;
      }
    };
    element == Element::UInt8   ? load_all(Element::UInt8)
    : element == Element::Float ? load_all(Element::Float)
                                : load_all(element);
    return values;
  }

  // The lanes that it does not have become zeros.
  template <class Has>
  MARVIN_HOST_DEVICE Pack scaled(Pack values, const Has& has, Fault bad_value) const {
    const ComputeT limit = will_narrow ? +kStorageOverflows : +kInfinity;
    bool fits = true;
    MARVIN_EACH_LANE(lane) {
      values[lane] = has(lane) ? values[lane] * scale - mean : 0;
      fits &= std::abs(values[lane]) < limit;
    }
    if (fits || !is_checked) return values;
    ComputeT bad = 0;
    MARVIN_EACH_LANE(lane) bad = std::abs(values[lane]) < limit ? bad : values[lane];
    bad_value.report(bad);
    return values;
  }

  static MARVIN_HOST_DEVICE void run(Cell cell, const Gather& self, const Pick* picks, const char* items,
                                     const char* mapped, In mean_file, Out batch, Fault bad_value) {
    const Pick pick = picks[cell.row];
    const auto [line, thread] = self.threads_per_line.divide(cell.column);
    const auto [piece, member] = self.spacing.divide(static_cast<int>(thread));
    const Index x = Index{piece} * self.spacing * kLanes + member;
    const Index offset = line * self.width + x;
    const int lanes = self.lanes_within(self.width - x);
    const Run run = self.source(pick, offset, lanes);
    Pack values = self.load(items ? items : mapped, pick.item * self.stored_size, run);
    if (mean_file) {
      MARVIN_EACH_LANE(lane) {
        if (run.has(lane))
          values[lane] -= mean_file[self.mean_is_cropped ? offset + lane * self.spacing : run.start + lane * run.step];
      }
    }
    values = self.scaled(values, [&](int lane) { return run.has(lane); }, bad_value);
    batch.put_spaced(cell.row * self.size + offset, self.spacing, values, lanes);
  }
};

}  // namespace marvin

// ==== layers/data_settings.hpp =======================================================================================
// The keys that say how a data layer turns stored items into a batch.

namespace marvin {

struct DataSettings {
  Names mean_files;
  std::vector<ComputeT> scales;
  std::vector<ComputeT> means;
  Shape crop;
  Shape crop_padding{0};
  bool mirrors = false;

  void describe(Attributes& attributes) {
    attributes.add("file_mean", mean_files,
                   {.doc = "Per output, a file with one item, of the full or the cropped size, to subtract."});
    attributes.add("scale", scales, {.doc = "Per output, a factor that follows."});
    attributes.add("mean", means, {.doc = "Per output, a number to subtract last."});
    attributes.add("size_crop", crop,
                   {.doc = "Crops the outputs that have the first one's spatial size: at random in training, "
                           "centrally in testing.",
                    .min = 1,
                    .max = WindowSettings::kLargest});
    attributes.add("crop_padding", crop_padding,
                   {.doc = "Zeros around each item that a random crop may reach into.",
                    .min = 0,
                    .max = WindowSettings::kLargest});
    attributes.add("mirror", mirrors, {.doc = "In training, flips half of those items along the second spatial axis."});
  }

  // Made-up items already have the size that the net sees.
  Shape cropped(const Column& column) const {
    Shape spatial = column.items.shape.spatial();
    if (crop.empty() || !column.is_real()) return spatial;
    Shape size = crop.rank() == 1 ? Shape(spatial.size(), crop[0]) : crop;
    if (size.rank() != spatial.rank() || !std::equal(size.begin(), size.end(), spatial.begin(), std::less_equal())) {
      fail("\"size_crop\" is ", crop, ", but the items of ", quote(column.file), " have the spatial size ", spatial);
    }
    return size;
  }

  void set_up_crop(Gather& gather, DataOrder& order, const Shape& stored, const Shape& wanted) const {
    gather.reshapes = !stored.empty() && (wanted != stored || (order.trains && (mirrors || crop_padding != Shape{0})));
    if (!gather.reshapes) return;
    const int rank = stored.rank();
    if (crop_padding.rank() != 1 && crop_padding.rank() != rank)
      fail("\"crop_padding\" is ", crop_padding, ", for ", rank, " spatial axes");
    gather.stored = Extent(stored);
    gather.cropped = Extent(wanted);
    gather.flip_axis = kAxes - rank + lesser(1, rank - 1);
    for (int axis = 0; axis < rank; ++axis) {
      order.slack[kAxes - rank + axis] = static_cast<int>(stored[axis] - wanted[axis]);
      order.border[kAxes - rank + axis] = static_cast<int>(crop_padding[axis % crop_padding.rank()]);
    }
  }

  // Returns the item to subtract from this output, or null.
  Value* set_up_values(Graph& graph, Gather& gather, const Column& column, std::size_t output) const {
    if (column.content == Column::Content::Noise) gather.scale = ComputeT{1} / 128, gather.mean = 1;
    if (!column.is_real()) return nullptr;
    if (output < scales.size()) gather.scale = scales[output];
    if (output < means.size()) gather.mean = means[output];
    const bool in_file = output < mean_files.size() && !mean_files[output].empty();
    Column mean = in_file ? Column::at(graph.model.file.locate(mean_files[output])) : Column{column.mean};
    if (!mean.items.data) return nullptr;
    const Index count = mean.items.shape.count();
    gather.mean_is_cropped = count == gather.size;
    if (count != gather.size && count != gather.stored_size) {
      fail("the mean ", quote(mean.file), " is ", mean.items.shape, ", but an item of ", quote(column.file), " is ",
           column.items.shape.from(1));
    }
    mean.items.shape = {count};
    Value* value = graph.add_value({});
    fill_from(mean.items, *value);
    return value;
  }
};

}  // namespace marvin

// ==== layers/data_unfold.hpp =========================================================================================
// From channel-first items to a packed batch in which the cells of a whole window are the channels of each position.
// It can crop, flip and scale on the way, as Gather does, which saves a batch a trip through memory.

namespace marvin {

class Unfolding {
 public:
  static constexpr int kMostTaps = 31;  // Of all axes together: each has a bit.

  // Where the lanes of one pack come from, relative to the window's start.
  struct Sources {
    Lanes<int, kLanes> taps;       // A bit for each axis. A padding lane has one that is never inside.
    Lanes<int, kLanes> stored[2];  // Plain and flipped.
    Lanes<int, kLanes> cropped;
    uint4 spacer;  // Neighbouring threads read neighbouring sources, which must not share cache banks.
  };

  Unfolding() = default;
  Unfolding(const Window& window, const Gather& gather, const DataOrder& order)
      : window_(window), gather_(gather), order_(order) {
    if (!gather.reshapes) gather_.stored = gather_.cropped = window.input;
  }

  static bool can_read(const Gather& gather) {
    return gather.stored_size <= INT32_MAX / 2 &&
           (gather.element == Element::UInt8 || gather.element == kCompute || gather.element == kStorage);
  }

  // The items are `picks`, or else those that `clock` gives in testing, or else all in order.
  void add_step(Steps& steps, Value* picks, Value* clock, Value* items, const char* mapped, Value* mean, Value* batch,
                const std::string& complaint) {
    const Shape size = window_.output.shape();
    const Index wanted = std::clamp<Index>(batch->packs().count() >> 17, 1, kMostLines);
    lines_ = static_cast<int>(round_up(divide_up(size[1], divide_up(size[1], wanted)), kAtOnce));
    strips_ = Extent(size.with(1, divide_up(size[1], lines_)));
    packs_ = static_cast<int>(batch->packs().columns);
    const Grid grid{batch->shape.items() * strips_.positions, packs_};
    Value* table = steps.graph.table(sources());
    const auto add = [&]<class T>() {
      steps.each<run<T>>(grid, *this, table, picks, clock, items, mapped, mean, batch, complaint);
    };
    gather_.element == Element::UInt8 ? add.operator()<std::uint8_t>()
    : gather_.element == kCompute     ? add.operator()<ComputeT>()
                                      : add.operator()<StorageT>();
  }

  // A thread takes one pack of several lines.
  template <class T>
  static MARVIN_HOST_DEVICE void run(Cell cell, const Unfolding& self, const Sources* table, const Pick* picks,
                                     const Index* clock, const char* items, const char* mapped, const ComputeT* mean,
                                     PackOut batch, Fault bad_value) {
    const Gather& gather = self.gather_;
    Point out = self.strips_.point(cell.row);
    out.at[1] *= self.lines_;
    Pick pick = picks   ? picks[out.item]
                : clock ? self.order_.pick_in_testing(*clock, out.item)
                        : Pick{out.item, {}, false};
    if (!gather.reshapes) pick = {pick.item, {}, false};
    const Sources& sources = table[cell.column];
    const Lanes<int, kLanes> taps = sources.taps;
    const Lanes<int, kLanes> offsets = sources.stored[pick.flip];
    items = (items ? items : mapped) + greater<Index>(pick.item, 0) * gather.stored_size * Index{sizeof(T)};

    const Reach deep = self.reach(pick, out, 0, 0);
    const Reach across = self.reach(pick, out, 2, self.window_.taps.size[0] + self.window_.taps.size[1]);
    const int end = lesser<int>(out.at[1] + self.lines_, self.window_.output.size[1]);
    for (Index pack = self.window_.output.row(out) * self.packs_ + cell.column; out.at[1] < end; out.at[1] += kAtOnce) {
      Pack values[kAtOnce];
      Reach down[kAtOnce]{};
      const auto has = [&](int line, int lane) { return (taps[lane] & ~down[line].taps) == 0; };
      const auto start = [&](int line) {
        return static_cast<int>(gather.stored.row({0, {deep.stored, down[line].stored, across.stored}}));
      };
      MARVIN_UNROLL
      for (int line = 0; line < kAtOnce; ++line) {
        down[line] = self.reach(pick, {0, {0, out.at[1] + line, 0}}, 1, self.window_.taps.size[0]);
        down[line].taps = pick.item == Pick::kZeros ? 0 : deep.taps | down[line].taps | across.taps;
        MARVIN_EACH_LANE(lane) {
          const unsigned at = has(line, lane) ? start(line) + offsets[lane] : 0;
          values[line][lane] = static_cast<ComputeT>(load_unaligned<T>(items, at));
        }
      }
      if (mean) {
        const Lanes<int, kLanes> mean_offsets = gather.mean_is_cropped ? sources.cropped : offsets;
        MARVIN_UNROLL
        for (int line = 0; line < kAtOnce; ++line) {
          const auto cropped =
              static_cast<int>(gather.cropped.row({0, {deep.cropped, down[line].cropped, across.cropped}}));
          const int first = gather.mean_is_cropped ? cropped : start(line);
          MARVIN_EACH_LANE(lane) {
            values[line][lane] -= mean[has(line, lane) ? static_cast<unsigned>(first + mean_offsets[lane]) : 0U];
          }
        }
      }
      MARVIN_UNROLL
      for (int line = 0; line < kAtOnce; ++line) {
        if (out.at[1] + line >= end) break;
        const Pack result = gather.scaled(values[line], [&](int lane) { return has(line, lane); }, bad_value);
        store_pack(batch.data, pack, result);
        pack += self.window_.output.size[2] * self.packs_;
      }
    }
  }

 private:
  static constexpr int kMostLines = 16;
  static constexpr int kAtOnce = 2;  // Lines whose loads overlap.

  // Along one axis: where a window starts, and the bits of its taps that are inside both the crop and the item.
  struct Reach {
    int cropped;
    int stored;
    unsigned taps;
  };

  MARVIN_HOST_DEVICE Reach reach(const Pick& pick, const Point& out, int axis, int first_bit) const {
    const int start = window_.start(out, axis);
    const int size = gather_.cropped.size[axis];
    const bool flips = pick.flip && axis == gather_.flip_axis;
    const int item_start = flips ? pick.start[axis] + size - gather_.stored.size[axis] : -pick.start[axis];
    const auto taps_before = [&](int place) {
      return (1U << lesser<int>(greater(place - start, 0), window_.taps.size[axis])) - 1;
    };
    const unsigned inside =
        taps_before(lesser(size, item_start + gather_.stored.size[axis])) & ~taps_before(greater(item_start, 0));
    return {start, pick.start[axis] + (flips ? size - 1 - start : start), inside << first_bit};
  }

  std::vector<Sources> sources() const {
    const Extent& taps = window_.taps;
    const Index channels = gather_.size / window_.input.positions;
    std::vector<Sources> table(packs_);
    for (Index i = 0; i < Index{packs_} * kLanes; ++i) {
      Sources& pack = table[i / kLanes];
      const auto lane = static_cast<int>(i % kLanes);
      pack.taps[lane] = INT32_MIN;
      if (i >= channels * taps.positions) continue;
      Point tap = taps.point(i / channels);
      tap.item = i % channels;
      pack.taps[lane] =
          1 << tap.at[0] | 1 << (taps.size[0] + tap.at[1]) | 1 << (taps.size[0] + taps.size[1] + tap.at[2]);
      pack.cropped[lane] = static_cast<int>(gather_.cropped.row(tap));
      pack.stored[0][lane] = static_cast<int>(gather_.stored.row(tap));
      tap.at[gather_.flip_axis] *= -1;
      pack.stored[1][lane] = static_cast<int>(gather_.stored.row(tap));
    }
    return table;
  }

  Window window_;
  Gather gather_;
  DataOrder order_;
  int lines_ = 1;
  int packs_ = 1;
  Extent strips_;
};

}  // namespace marvin

// ==== layers/data.hpp ================================================================================================
// What every layer with a data set shares. One of them only has to say what its items are.

namespace marvin {

// How a layer without inputs registers.
constexpr LayerType data_layer_type(const char* doc, Phase phase) noexcept {
  return {.doc = doc, .min_inputs = 0, .max_inputs = 0, .outputs = LayerType::Outputs::Many, .phase = phase};
}

struct DataLayer : Layer {
  Index batch_size = 64;
  bool shuffles = true;
  bool streams = false;
  bool wraps = false;
  DataSettings settings;

  // One of each per output.
  std::vector<Column> columns;
  std::vector<Gather> gathers;
  std::vector<Value*> stores;
  std::vector<Value*> mean_values;
  std::map<std::size_t, Window> unfolded;  // The outputs that a rewrite has packed by windows.

  DataOrder order;
  Source* source = nullptr;
  bool streaming = false;

  // Called only for the outputs that the command needs and that the caller has not replaced.
  virtual Column open(Model& model, std::size_t output) = 0;

  // Writes one item of each column that has no data of its own, where its target is not null.
  // It is called on several threads at once. `random` differs each time that the item is served.
  virtual void read(Index /*item*/, Random /*random*/, const std::vector<char*>& /*targets*/) const {}

  void describe(Attributes& attributes) override {
    attributes.add("batch_size", batch_size, {.doc = "Items in a batch.", .min = 1, .max = kMaxAxis});
    attributes.add("random", shuffles, {.doc = "Shuffles for each pass of training. Testing is always in order."});
    settings.describe(attributes);
    attributes.add("stream", streams, {.doc = "Reads batches from the host even if the data would fit on the GPU."});
  }

  static Column open_file(const Model& model, const std::string& name) { return Column::at(model.file.locate(name)); }

  void connect(Graph& graph) override {
    open_columns(graph);
    const Index items = leading().items.shape.items();
    order = {items, batch_size, graph.model.random(*entry, "order"), graph.trains(), shuffles, wraps, settings.mirrors};
    if (graph.trains()) order.shard = graph.model.shard;
    source = &graph.sources.emplace_back(Source{entry, items, batch_size});
    if (!graph.trains()) source->real_items = graph.add_value(Format::array<Index>(1));
    if (graph.trains() && !shuffles && !wraps && items > batch_size && items % batch_size != 0) {
      graph.model.notice_once(text(entry->place(), ": warning: without shuffling, the last ", items % batch_size,
                                   " items are left over and never trained on"));
    }
    gathers.resize(out.size());
    mean_values.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (out[i]) connect_output(graph, i);
    }
    store_columns(graph);
  }

  const Column& leading() const { return columns[std::find_if(out.begin(), out.end(), std::identity()) - out.begin()]; }

  // What --shape says of the first output that it names, or null. It replaces the files of all outputs.
  const Shape* given_shape(const Options& options) const {
    for (const std::string& name : entry->out) {
      if (options.shapes.contains(name)) return &options.shapes.at(name);
    }
    return nullptr;
  }

  Column column_for(Model& model, std::size_t output) {
    const Options& options = model.options;
    const std::string& name = entry->out[output];
    if (options.inputs.contains(name)) return Column::at(options.inputs.at(name));
    if (!given_shape(options)) return open(model, output);
    // Zero is a valid label, flag and index, whatever the net.
    const Shape shape = options.shapes.contains(name) ? options.shapes.at(name).with(0, batch_size) : Shape{batch_size};
    const bool is_image = output == 0 && shape.item_size() > 1 && !contains(options.labels, name);
    return Column::made_up(shape, is_image ? Column::Content::Noise : Column::Content::Zeros);
  }

  void open_columns(Graph& graph) {
    Model& model = graph.model;
    if (const Shape* given = given_shape(model.options)) batch_size = given->items();
    batch_size = lesser(batch_size, model.batch_limit);
    columns.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      columns[i] = column_for(model, i);
      Shape& shape = columns[i].items.shape;
      if (shape.empty() || shape.count() == 0) fail(quote(columns[i].file), " holds no items: its shape is ", shape);
      if (&columns[i] != &leading()) match_label_map(shape, leading().items.shape);
      find_channels(graph, *entry, entry->out[i], columns[i]);
      shape = shape.extended_to(greater(2, shape.item_size() == 1 ? leading().items.shape.rank() : 0));
      if (shape.items() == leading().items.shape.items()) continue;
      fail(quote(columns[i].file), " has ", shape.items(), " items, but ", quote(leading().file), " has ",
           leading().items.shape.items());
    }
  }

  void connect_output(Graph& graph, std::size_t i) {
    const Record& items = columns[i].items;
    const Shape stored = items.shape.spatial();
    const bool is_image = stored == leading().items.shape.spatial() && (i == 0 || stored.count() > 1);
    const Shape shape(batch_size, items.shape.channels(), is_image ? settings.cropped(columns[i]) : stored);
    gathers[i] = {items.element, items.shape.item_size(), shape.item_size()};
    if (is_image) settings.set_up_crop(gathers[i], order, stored, shape.spatial());
    mean_values[i] = settings.set_up_values(graph, gathers[i], columns[i], i);
    out[i]->set(Format::dense(shape, kCompute));  // Exact, in case they are labels.
    out[i]->source = source;
    out[i]->field.resize(stored.size());
  }

  // Data stays on the GPU, in its file's type, while all of it takes at most a quarter of the card.
  bool must_stream(Model& model) const {
    Index bytes = 0;
    const auto& shared = model.shared_values();
    for (auto held = shared.lower_bound("data/"); held != shared.end() && held->first.starts_with("data/"); ++held)
      bytes += held->second.bytes();
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      if (!columns[i].items.data) return true;
      if (!shared.contains(columns[i].key())) bytes += columns[i].items.bytes();
    }
    return streams || (model.device.is_gpu() && bytes > model.data_budget);
  }

  void store_columns(Graph& graph) {
    streaming = !given_shape(graph.model.options) && must_stream(graph.model);
    stores.resize(out.size());
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (out[i]) stores[i] = streaming ? columns[i].store_ring(graph, batch_size) : columns[i].store_whole(graph);
    }
    if (!streaming) return;
    graph.feeds.push_back(std::make_unique<DataStream>(graph.model.device, stores, batch_size,
                                                       std::bind_front(&DataLayer::stream_item, this)));
  }

  void stream_item(Index batch, Index slot, std::vector<char*> targets) const {
    const Index item = order.item(batch, slot);
    if (item == Pick::kZeros) return;
    for (std::size_t i = 0; i < targets.size(); ++i) {
      const Record& items = columns[i].items;
      if (targets[i] && items.data)
        std::memcpy(std::exchange(targets[i], nullptr), items.data + item * items.item_bytes(), items.item_bytes());
    }
    read(item, order.random.fork(order.trains ? order.served(batch, slot) : item), targets);
  }

  static MARVIN_HOST_DEVICE void choose(Index slot, const DataOrder& order, bool streaming, const Index* batch,
                                        Pick* picks, Index* real_items) {
    Pick pick = order.pick(*batch, slot);
    if (streaming && pick.item != Pick::kZeros) pick.item = *batch % DataStream::kDepth * order.batch_size + slot;
    picks[slot] = pick;
    if (real_items && slot == 0) *real_items = order.real_items(*batch);
  }

  // In testing, unfolding can tell its own items, which spares a tiny net a launch.
  bool needs_picks(const Graph& graph) const {
    const auto used =
        std::count_if(out.begin(), out.end(), [](const Value* value) { return value && !value->consumers.empty(); });
    return graph.trains() || streaming || !graph.meters.empty() || used > std::ssize(unfolded);
  }

  void forward(Steps& steps) override {
    Value* picks = needs_picks(steps.graph) ? steps.scratch(Format::array<Pick>(batch_size)) : nullptr;
    if (picks) steps.each<choose>({batch_size}, order, streaming, steps.graph.clock(), picks, source->real_items);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i] || out[i]->consumers.empty()) continue;
      Gather gather = gathers[i];
      gather.will_narrow =
          unfolded.contains(i) || std::any_of(out[i]->consumers.begin(), out[i]->consumers.end(),
                                              [](const Layer* layer) { return layer->narrows_input(); });
      const char* mapped = stores[i] ? nullptr : columns[i].items.data;
      const std::string complaint = quote(columns[i].file) + " gives" + kOutOfRange;
      if (unfolded.contains(i)) {
        Unfolding(unfolded.at(i), gather, order)
            .add_step(steps, picks, picks ? nullptr : steps.graph.clock(), stores[i], mapped, mean_values[i], out[i],
                      complaint);
        continue;
      }
      const Index threads = gather.share_out();
      steps.each<Gather::run>({batch_size, threads}, gather, picks, stores[i], mapped, mean_values[i], out[i],
                              complaint);
    }
  }
};

}  // namespace marvin

// ==== layers/data_origin.hpp =========================================================================================
// Tracing labels and boxes back to their file, so that a complaint about them can name it.

namespace marvin {

class Origin {
 public:
  explicit Origin(const Value* value) : value_(value), layer_(producer_of<DataLayer>(value)) {
    if (layer_ && !layer_->source) layer_ = nullptr;
    if (layer_) output_ = std::find(layer_->out.begin(), layer_->out.end(), value) - layer_->out.begin();
  }

  std::string name() const { return quote(value_->name) + (layer_ ? " (from " + quote(column().file) + ')' : ""); }

  // Calls visit(item, number) on the whole file, as it will be served, if it has just one number an item.
  template <class Visit>
  void for_each_label(const Visit& visit) const {
    if (!layer_ || !column().items.data || column().items.shape.item_size() != 1 || layer_->mean_values[output_])
      return;
    const Record& items = column().items;
    const Gather& gather = layer_->gathers[output_];
    for (Index i = 0; i < items.shape.items(); ++i)
      visit(i, static_cast<ComputeT>(items[i]) * gather.scale - gather.mean);
  }

 private:
  const Column& column() const { return layer_->columns[output_]; }

  const Value* value_;
  const DataLayer* layer_;
  std::size_t output_ = 0;
};

}  // namespace marvin

// ==== layers/crop.hpp ================================================================================================
// Crop, which takes the same block of every item, and ROI, which reads where each item's block starts.

namespace marvin {

struct Cropping : StridedLayer {
  Shape shape;

  void describe(Attributes& attributes) override {
    attributes.add("shape", shape,
                   {.doc = "The size of every axis but the batch, channels included. 0 keeps the whole axis.",
                    .min = 0,
                    .required = "[0, 4, 4]"});
  }

  void require_item_axes(const char* key, const Shape& list) const {
    if (list.rank() == in[0]->shape.rank() - 1) return;
    fail(quote(key), " is ", list, ", but the input ", in[0]->shape, " has ", in[0]->shape.rank() - 1,
         " axes besides the batch");
  }

  Shape block_shape() const {
    require_item_axes("shape", shape);
    Shape block = in[0]->shape;
    for (int axis = 1; axis < block.rank(); ++axis) {
      if (shape[axis - 1] > block[axis])
        fail("\"shape\" ", shape, " is larger than an item of the input ", in[0]->shape);
      if (shape[axis - 1] > 0) block[axis] = shape[axis - 1];
    }
    return block;
  }
};

struct Crop : Cropping {
  Shape start;
  Shape corner{0};  // With the batch axis.

  void describe(Attributes& attributes) override {
    Cropping::describe(attributes);
    attributes.add("start", start, {.doc = "The first cell along each of those axes. Centred by default.", .min = 0});
  }

  void connect(Graph& /*graph*/) override {
    const Shape block = block_shape();
    if (!start.empty()) require_item_axes("start", start);
    for (int axis = 1; axis < block.rank(); ++axis) {
      const Index room = in[0]->shape[axis] - block[axis];
      corner.push_back(start.empty() ? room / 2 : start[axis - 1]);
      if (corner.back() <= room) continue;
      fail("a block of ", block.from(1), " with \"start\" ", start, " reaches outside the input ", in[0]->shape);
    }
    connect_block(*out[0], block, corner);
  }

  StridedCopy copy(std::size_t /*output*/) const override { return {*in[0], *out[0], corner}; }
};

struct Roi : Cropping {
  struct Axis {
    Index room;
    Index stride;
  };

  void connect(Graph& /*graph*/) override {
    const Shape block = block_shape();
    const Index needed = block.items() * shape.rank();
    // A fixed table of starts may have been written for a larger batch.
    if (in[1]->source ? in[1]->shape.count() != needed : in[1]->shape.count() < needed) {
      fail("the starts ", quote(in[1]->name), " are ", in[1]->shape, "; the input ", in[0]->shape, " needs ",
           shape.rank(), " values for each item");
    }
    out[0]->field.clear();
    connect_block(*out[0], block, {});
  }

  static MARVIN_HOST_DEVICE void locate(Index item, const Axis* axes, int rank, In starts, Index* shifts,
                                        Fault outside) {
    Index shift = 0;
    for (int axis = 0; axis < rank; ++axis) {
      const double start = starts[item * rank + axis];
      if (start > -1 && start < static_cast<double>(axes[axis].room + 1)) {
        shift += static_cast<Index>(start) * axes[axis].stride;
      } else {
        outside.report(start);
      }
    }
    shifts[item] = shift;
  }

  StridedCopy copy(std::size_t /*output*/) const override { return {*in[0], *out[0]}; }

  void forward(Steps& steps) override {
    const Shape& input = in[0]->shape;
    const Shape strides = axis_strides(*in[0]);
    std::vector<Axis> axes;
    for (int axis = 1; axis < input.rank(); ++axis) axes.push_back({input[axis] - out[0]->shape[axis], strides[axis]});
    shifts = steps.scratch(Format::array<Index>(input.items()));
    steps.each<locate>({input.items()}, steps.graph.table(axes), shape.rank(), in[1], shifts,
                       text("the start {} in ", Origin(in[1]).name(), " puts a block of ", out[0]->shape.from(1),
                            " outside an item of ", input.from(1)));
    Cropping::forward(steps);
  }
};

inline const Register<Crop> kCrop{"Crop", {.doc = "Takes the same block of every item."}};

inline const Register<Roi> kRoi{
    "ROI",
    {.doc = "Takes features and starts, and crops each item at its own start: a zero-based coordinate for every axis "
            "but the batch.",
     .min_inputs = 2,
     .max_inputs = 2}};

}  // namespace marvin

// ==== layers/dropout.hpp =============================================================================================
// Dropout: in training, zeroes numbers at random and scales up the rest.

namespace marvin {

struct Dropout : Layer {
  double rate = 0.5;

  void describe(Attributes& attributes) override {
    attributes.add("dropout_rate", rate,
                   {.doc = "The chance of a zero.", .min = 0, .max = 0.999, .alias = "dropout_ratio"});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  // The mask is never stored: it is drawn again, from the same batch number.
  struct Mask {
    static constexpr int kBits = 16;

    Random random;
    unsigned threshold;
    ComputeT scale;
    Shard shard;

    MARVIN_HOST_DEVICE Pack apply(Pack values, Index batch, Index pack) const {
      const Random stream = random.fork(shard.number(batch));
      const std::uint64_t bits[] = {stream.bits(2 * pack), stream.bits(2 * pack + 1)};
      MARVIN_EACH_LANE(lane) {
        const auto draw = static_cast<std::uint16_t>(bits[lane / 4] >> kBits * (lane % 4));
        values[lane] = draw < threshold ? 0 : values[lane] * scale;
      }
      return values;
    }
  };

  Mask mask(Graph& graph) const {
    const double used = graph.trains() ? rate : 0;
    return {graph.model.random(*entry, text(share)), static_cast<unsigned>(std::lround(used * (1 << Mask::kBits))),
            static_cast<ComputeT>(1 / (1 - used)), graph.model.shard};
  }

  static MARVIN_HOST_DEVICE void drop(Cell cell, Mask mask, const Index* batch, PackIn from, PackOut to) {
    to.put(cell, mask.apply(from[cell], *batch, cell));
  }

  // After a ReLU, the output is positive exactly where both let the gradient through.
  static MARVIN_HOST_DEVICE void pass_where_positive(Cell cell, ComputeT scale, PackIn y, PackIn dy, PackOut dx) {
    dx.put(cell, gated_by(y[cell], dy[cell]) * scale);
  }

  void forward(Steps& steps) override {
    steps.each<drop>(in[0]->packs(), mask(steps.graph), steps.graph.clock(), in[0], out[0]);
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* dx = steps.gradient(in[0]);
    if (!in[0]->rectified) return steps.each<drop>(dx->packs(), mask(steps.graph), steps.graph.clock(), dy, dx);
    steps.gating(dx, [&] { steps.each<pass_where_positive>(dx->packs(), mask(steps.graph).scale, out[0], dy, dx); });
  }
};

inline const Register<Dropout> kDropout{
    "Dropout",
    {.doc = "In training, zeroes each number at random and divides the rest by 1 - rate. In testing, nothing."}};

}  // namespace marvin

// ==== layers/elementwise.hpp =========================================================================================
// ElementWise: arithmetic among tensors. Axes of size 1 are broadcast.

namespace marvin {

struct Operation {
  enum class Mode : std::uint8_t { Sum, Equal, Multiply, Min, Max, Subtract, Divide };

  Mode mode = Mode::Sum;
  ComputeT factors[2] = {1, 1};

  // `a` and `b` have been multiplied by their factors.
  MARVIN_HOST_DEVICE ComputeT operator()(ComputeT a, ComputeT b) const {
    switch (mode) {
      case Mode::Equal: return a == b;
      case Mode::Multiply: return a * b;
      case Mode::Min: return b < a || b != b ? b : a;
      case Mode::Max: return b > a || b != b ? b : a;
      case Mode::Subtract: return a - b;
      case Mode::Divide: return a / b;
      default: return a + b;
    }
  }

  // By operand 0 or 1. In a tie the first gets the gradient.
  MARVIN_HOST_DEVICE ComputeT slope(int operand, ComputeT a, ComputeT b) const {
    switch (mode) {
      case Mode::Multiply: return operand == 0 ? b : a;
      case Mode::Min: return (b < a) == (operand == 1);
      case Mode::Max: return (b > a) == (operand == 1);
      case Mode::Subtract: return operand == 0 ? 1 : -1;
      case Mode::Divide: return operand == 0 ? 1 / b : -a / b / b;
      default: return 1;
    }
  }

  bool is_linear() const { return mode == Mode::Sum || mode == Mode::Subtract; }
};

// How the elements of a dense result map to those of its two operands.
struct Broadcast {
  int rank = 0;
  Divisor sizes[kMaxRank];
  Index strides[2][kMaxRank] = {};  // 0 along an axis that is broadcast.

  Broadcast() = default;
  Broadcast(const Shape& result, const Shape& a, const Shape& b) : rank(result.rank()) {
    for (int axis = 0; axis < rank; ++axis) {
      sizes[axis] = result[axis];
      strides[0][axis] = axis < a.rank() && a[axis] > 1 ? a.from(axis + 1).count() : 0;
      strides[1][axis] = axis < b.rank() && b[axis] > 1 ? b.from(axis + 1).count() : 0;
    }
  }

  struct Place {
    Index result = 0;
    Index operands[2] = {0, 0};
    Index item = 0;
  };

  // The `repeat`-th place that element `own` of an operand reaches. With operand -1, place `own` of the result.
  MARVIN_HOST_DEVICE Place place(int operand, Index own, Index repeat) const {
    Place found;
    Index stride = 1;
    for (int axis = rank - 1; axis >= 0; stride *= sizes[axis--]) {
      Index& rest = operand >= 0 && strides[operand][axis] == 0 ? repeat : own;
      const auto [outer, at] = sizes[axis].divide(rest);
      rest = outer;
      found = {found.result + at * stride,
               {found.operands[0] + at * strides[0][axis], found.operands[1] + at * strides[1][axis]},
               at};
    }
    return found;
  }
};

// Two operands, and optionally a tensor of further factors for each item.
struct Binary : Layer {
  struct ItemFactors {
    Index first[2] = {-1, -1};  // Where each operand's start, if it has any.

    MARVIN_HOST_DEVICE ComputeT of(int operand, const In& all, Index item) const {
      return first[operand] < 0 ? 1 : all[first[operand] + item];
    }
  };

  Operation operation;
  ItemFactors item_factors;

  Binary() = default;
  Binary(Operation chosen, ItemFactors starts) : operation(chosen), item_factors(starts) {}

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  void connect(Graph& graph) override {
    in.resize(3);
    const int rank = greater(in[0]->shape.rank(), in[1]->shape.rank());
    const Shape a = in[0]->shape.extended_to(rank);
    const Shape b = in[1]->shape.extended_to(rank);
    Shape shape(rank);
    for (int axis = 0; axis < rank; ++axis) {
      shape[axis] = greater(a[axis], b[axis]);
      if (a[axis] == b[axis] || lesser(a[axis], b[axis]) == 1) continue;
      fail(quote(in[0]->name), " is ", in[0]->shape, " and ", quote(in[1]->name), " is ", in[1]->shape,
           "; each axis must be equal, or 1");
    }
    const bool packed =
        a == b && !in[2] && operation.mode != Operation::Mode::Equal && (in[0]->is_packed() || in[1]->is_packed());
    for (Value*& input : in) input = graph.in_layout(input, packed ? Layout::Packed : Layout::Dense, *this);
    out[0]->set(packed ? Format::packed(shape)
                       : Format::dense(shape, in[0]->element == in[1]->element ? in[0]->element : kStorage));
    widen_field(out[0]->field, in[1]->field);
  }

  static MARVIN_HOST_DEVICE void combine_packs(Cell cell, const Operation& operation, Index channels, PackIn a,
                                               PackIn b, PackOut y) {
    Pack values = a[cell] * operation.factors[0];
    const Pack others = b[cell] * operation.factors[1];
    MARVIN_EACH_LANE(lane) values[lane] = operation(values[lane], others[lane]);
    y.put(cell, trimmed(values, cell.column, channels));
  }

  // The operands are absent where the slope does not depend on them, so that they need not be kept.
  static MARVIN_HOST_DEVICE void pass_packs_back(Cell cell, const Operation& operation, int operand, Index channels,
                                                 PackIn a, PackIn b, PackIn dy, PackOut dx) {
    Pack values = dy[cell] * operation.factors[operand];
    const Pack first = a ? a[cell] : Pack{};
    const Pack second = b ? b[cell] : Pack{};
    MARVIN_EACH_LANE(lane) values[lane] *= operation.slope(operand, first[lane], second[lane]);
    dx.put(cell, trimmed(values, cell.column, channels));
  }

  static MARVIN_HOST_DEVICE void combine(Index i, const Operation& operation, const Broadcast& map,
                                         const ItemFactors& items, In a, In b, In factors, Out y) {
    const auto at = map.place(-1, i, 0);
    y.put(i, operation(a[at.operands[0]] * operation.factors[0] * items.of(0, factors, at.item),
                       b[at.operands[1]] * operation.factors[1] * items.of(1, factors, at.item)));
  }

  static MARVIN_HOST_DEVICE void pass_back(Team team, const Operation& operation, int operand, Index repeats,
                                           const Broadcast& map, const ItemFactors& items, In a, In b, In factors,
                                           In dy, Out dx) {
    ComputeT sum = 0;
    for (Index repeat = team.member; repeat < repeats; repeat += team.size) {
      const auto at = map.place(operand, team.row, repeat);
      const ComputeT slope = operation.slope(operand, a ? a[at.operands[0]] : 0, b ? b[at.operands[1]] : 0);
      sum += dy[at.result] * slope * items.of(operand, factors, at.item);
    }
    sum = team.sum(sum);
    if (team.member == 0) dx.put(team.row, sum * operation.factors[operand]);
  }

  Broadcast broadcast() const { return {out[0]->shape, in[0]->shape, in[1]->shape}; }

  void forward(Steps& steps) override {
    if (out[0]->is_packed())
      return steps.each<combine_packs>(out[0]->packs(), operation, out[0]->shape.channels(), in[0], in[1], out[0]);
    steps.each<combine>({out[0]->shape.count()}, operation, broadcast(), item_factors, in[0], in[1], in[2], out[0]);
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* a = operation.is_linear() ? nullptr : in[0];
    Value* b = operation.is_linear() ? nullptr : in[1];
    for (int operand = 0; operand < 2 && operation.mode != Operation::Mode::Equal; ++operand) {
      Value* dx = steps.gradient(in[operand]);
      if (!dx) continue;
      const Index repeats = dy->shape.count() / dx->shape.count();
      dy->is_packed() ? steps.each<pass_packs_back>(dy->packs(), operation, operand, dy->shape.channels(), a, b, dy, dx)
                      : steps.teams<pass_back>({dx->shape.count(), repeats}, operation, operand, repeats, broadcast(),
                                               item_factors, a, b, in[2], dy, dx);
    }
  }
};

// More than two operands are a chain of pairs, of which this is the last.
struct ElementWise : Binary {
  using Mode = Operation::Mode;

  std::vector<ComputeT> coefficients;
  bool last_in_is_coeff = false;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", operation.mode,
                      {"ElementWise_SUM", "ElementWise_EQL", "ElementWise_MUL", "ElementWise_MIN", "ElementWise_MAX",
                       "ElementWise_SUB", "ElementWise_DIV"},
                      {.doc = "Applied from left to right. EQL gives 1 where all inputs are equal.",
                       .required = "\"ElementWise_SUM\""});
    attributes.add("coeff", coefficients, {.doc = "SUM and SUB: a factor for each operand."});
    attributes.add("last_in_is_coeff", last_in_is_coeff,
                   {.doc = "SUM and SUB: the last input holds a further factor for each operand and item."});
  }

  void connect(Graph& graph) override {
    std::vector<Value*> operands = in;
    Value* factors = operation.is_linear() && last_in_is_coeff ? operands.back() : nullptr;
    if (factors) operands.pop_back();
    const Index count = std::ssize(operands);
    Index items = 1;
    for (const Value* operand : operands) items = greater(items, operand->shape.items());
    if (!operation.is_linear() || coefficients.empty()) coefficients.assign(count, 1);
    if (std::ssize(coefficients) < count || coefficients.size() > in.size())
      fail("\"coeff\" has ", coefficients.size(), " values for ", count, " operands");
    if (factors && factors->shape.count() != count * items) {
      fail(quote(factors->name), " is ", factors->shape, ", but must hold a factor for each of ", count,
           " operands and ", items, " items");
    }
    if (count == 1) operands.push_back(operands[0]), coefficients = {coefficients[0], 0};

    const Mode mode = operation.mode;
    Value* so_far = operands[0];
    for (Index i = 1;; ++i) {
      operation = {mode, {i == 1 ? coefficients[0] : 1, coefficients[i]}};
      if (factors) item_factors = {{i == 1 ? 0 : -1, i < count ? i * items : -1}};
      in = {so_far, operands[i], factors};
      if (mode == Mode::Equal && i > 1) {
        in[1] = graph.derive(*this, {operands[0], operands[i]}, Binary(operation, {}));
        operation.mode = Mode::Multiply;
      }
      if (i + 1 == std::ssize(operands)) break;
      so_far = graph.derive(*this, in, Binary(operation, item_factors));
    }
    out[0]->field = in[0]->field;
    Binary::connect(graph);
  }
};

inline const Register<ElementWise> kElementWise{
    "ElementWise",
    {.doc = "Combines its inputs number by number. An axis of size 1 is repeated to match the others.",
     .min_inputs = 2,
     .max_inputs = LayerType::kAny}};

}  // namespace marvin

// ==== layers/file_data.hpp ===========================================================================================
// MemoryData and DiskData: items from tensor files. They differ only in how a pass over the data ends.

namespace marvin {

struct MemoryData : DataLayer {
  Names files;
  std::string label_file;

  void describe(Attributes& attributes) override {
    attributes.add(
        "file_data", files,
        {.doc = "A .tensor or .npy file for each output.", .required = R"(["images.tensor", "labels.tensor"])"});
    attributes.add("file_label", label_file, {.doc = "One more file, for the last output."});
    DataLayer::describe(attributes);
  }

  Column open(Model& model, std::size_t output) override {
    const std::size_t count = files.size() + !label_file.empty();
    if (count != out.size()) fail("it names ", count, " files for ", out.size(), " outputs");
    return open_file(model, output < files.size() ? files[output] : label_file);
  }
};

struct DiskData : MemoryData {
  DiskData() { wraps = true; }

  // Labels get the rank of the data.
  Column open(Model& model, std::size_t output) override {
    Column column = MemoryData::open(model, output);
    if (output < files.size() || !out[0]) return column;
    if (Shape& shape = column.items.shape; !shape.empty()) shape = shape.extended_to(columns[0].items.shape.rank());
    return column;
  }
};

inline const Register<MemoryData> kMemoryData{
    "MemoryData", data_layer_type("Serves batches from files of any element type, as (x - file_mean) * scale - mean. "
                                  "A pass of training serves as many whole batches as there are.",
                                  Training)};

inline const Register<DiskData> kDiskData{
    "DiskData", data_layer_type("As MemoryData, but batches run on across the end of the data, so no item is left "
                                "over. Both stream files that are too large for the GPU, or for memory.",
                                Training)};

}  // namespace marvin

// ==== layers/fixed_data.hpp ==========================================================================================
// Tensor and Constant: the same exact values in every batch. They are no data set, so they never end a test.

namespace marvin {

struct FixedData : Layer {
  virtual Record content(const Model& model, std::size_t output) const = 0;

  void connect(Graph& graph) override {
    const Options& options = graph.model.options;
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      const std::string& name = entry->out[i];
      if (options.inputs.contains(name)) {
        fill_from(read_tensor(options.inputs.at(name)), *out[i]);
      } else if (options.shapes.contains(name)) {
        out[i]->set(Format::dense(options.shapes.at(name), kCompute));
        out[i]->lasting = true;
      } else {
        fill_from(content(graph.model, i), *out[i]);
      }
      out[i]->shape = out[i]->shape.extended_to(2);
    }
  }

  void forward(Steps& /*steps*/) override {}
};

struct TensorData : FixedData {
  Names files;

  void describe(Attributes& attributes) override {
    attributes.add("files", files, {.doc = "A .tensor or .npy file for each output.", .required = R"(["a.tensor"])"});
  }

  Record content(const Model& model, std::size_t output) const override {
    if (files.size() != out.size()) fail("it names ", files.size(), " files for ", out.size(), " outputs");
    return read_tensor(model.file.locate(files[output]));
  }
};

struct ConstantData : FixedData {
  std::vector<ComputeT> numbers;

  void describe(Attributes& attributes) override {
    attributes.add("data", numbers, {.doc = "The numbers.", .required = "[0, 9, 9]"});
  }

  Record content(const Model& /*model*/, std::size_t /*output*/) const override {
    if (out.size() != 1) fail("it takes one output, but \"out\" has ", out.size());
    return Record::of("", kCompute, {std::ssize(numbers), 1, 1}, numbers);
  }
};

inline const Register<TensorData> kTensor{
    "Tensor", data_layer_type("Outputs each file's whole tensor in every batch.", TrainingTesting)};

inline const Register<ConstantData> kConstant{
    "Constant", data_layer_type("Outputs a list of numbers, as [length, 1, 1], in every batch.", TrainingTesting)};

inline bool is_data_set(const LayerEntry& entry) {
  return entry.is_data() && dynamic_cast<FixedData*>(entry.type->make().get()) == nullptr;
}

inline bool has_data(const NetFile& file, Phase phase) {
  return std::any_of(file.layers().begin(), file.layers().end(),
                     [&](const LayerEntry& entry) { return entry.runs_in(phase) && is_data_set(entry); });
}

}  // namespace marvin

// ==== layers/group_normalization.hpp =================================================================================
// GroupNormalization: each item's groups of channels get zero mean and unit variance, then a learned scale and shift.

namespace marvin {

// Both directions add up two terms per item and channel, combine those by group, and then make one more pass.
struct GroupNormalization : Layer {
  enum Input : std::uint8_t { kData, kWeight, kBias };

  // The small tables have an entry per item and pack. Their padding lanes hold anything.
  using Sums = Lanes<ComputeT, 2 * kLanes>;

  struct alignas(16) Statistics {
    Pack mean;
    Pack inverse_deviation;
    Pack gain;  // That times the weight.
  };

  // What the statistics add to the input's gradient: slope * (x - mean) + offset.
  struct alignas(16) Correction {
    Pack slope;
    Pack offset;
  };

  struct Sizes {
    Divisor positions;
    Divisor packs;
    Divisor groups;
    Index items;
    Index channels;
    Index group_size;

    struct Slot {
      Index channel;
      Index entry;
      int lane;
    };

    MARVIN_HOST_DEVICE Slot slot(Index item, Index channel) const {
      return {channel, item * packs + channel / kLanes, static_cast<int>(channel % kLanes)};
    }

    // A team works on one group of one item.
    MARVIN_HOST_DEVICE Slot slot_in(const Team& team, Index member) const {
      const auto [item, group] = groups.divide(team.row);
      return slot(item, group * group_size + member);
    }

    MARVIN_HOST_DEVICE Index entry_of(Cell pack) const {
      return positions.divide(pack.row).quotient * packs + pack.column;
    }

    MARVIN_HOST_DEVICE Index pack_of(Index entry, Index position) const {
      const auto [item, column] = packs.divide(entry);
      return (item * positions + position) * packs + column;
    }
  };

  Index group = 0;
  ComputeT epsilon = 1e-5;
  ParameterSettings weight_settings{.filler = ParameterSettings::Filler::Constant, .filler_param = 1};
  ParameterSettings bias_settings{.filler = ParameterSettings::Filler::Constant};

  Sizes sizes{};
  Value* statistics = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add("group", group,
                   {.doc = "The number of groups. 0 is one per channel: instance normalisation.", .min = 0});
    attributes.add("epsilon", epsilon, {.doc = "Added to the variance.", .min = 1e-30});
    weight_settings.describe(attributes, "weight");
    bias_settings.describe(attributes, "bias");
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& graph) override {
    const Shape shape = in[kData]->shape;
    const Index channels = shape.channels();
    const Index groups = group > 0 ? group : channels;
    if (channels % groups != 0) fail("\"group\" is ", group, ", which must divide the ", channels, " input channels");
    out[0]->set(Format::packed(shape));
    out[0]->field.clear();  // Every position depends on the whole item.
    sizes = {shape.positions(), out[0]->pitch / kLanes, groups, shape.items(), channels, channels / groups};

    const Format format = Format::packed({1, channels}, kCompute);
    const Shape in_file = format.shape.extended_to(shape.rank());
    in.push_back(graph.parameter(*this, {"weight", format, weight_settings, in_file}));
    in.push_back(graph.parameter(*this, {"bias", format, bias_settings, in_file}));
  }

  Index entries() const { return sizes.items * sizes.packs; }
  Grid by_position() const { return {sizes.positions, entries()}; }
  Grid by_group() const { return {sizes.items * sizes.groups, sizes.group_size}; }

  static MARVIN_HOST_DEVICE void keep(const Summed<Sums>& sum, Sums* sums) { sums[sum.column] = sum.total; }

  // Squares are taken about a rough mean. About zero, a large mean would cancel the variance's digits.
  static MARVIN_HOST_DEVICE void guess_mean(Index entry, const Sizes& sizes, PackIn x, ComputeT* guesses) {
    constexpr int kSamples = 16;
    constexpr double kGoldenRatio = 0.6180339887498949;  // Its multiples fall in step with no axis.
    Pack sum{};
    MARVIN_UNROLL
    for (int sample = 1; sample <= kSamples; ++sample) {
      const auto position = static_cast<Index>(sample * kGoldenRatio * static_cast<double>(sizes.positions));
      sum += x[sizes.pack_of(entry, sizes.positions.divide(position).remainder)];
    }
    store_pack(guesses, entry, sum * (ComputeT{1} / kSamples));
  }

  static MARVIN_HOST_DEVICE Sums moments(Cell cell, const Sizes& sizes, PackIn x, const ComputeT* guesses) {
    const Pack values = x[sizes.pack_of(cell.column, cell.row)];
    const Pack guess = load_pack(guesses, cell.column);
    Sums terms;
    MARVIN_EACH_LANE(lane) {
      terms[lane] = values[lane] - guess[lane];
      terms[kLanes + lane] = terms[lane] * terms[lane];
    }
    return terms;
  }

  static MARVIN_HOST_DEVICE void measure(Team team, const Sizes& sizes, ComputeT epsilon, const ComputeT* guesses,
                                         const Sums* sums, In weight, Statistics* statistics) {
    const auto positions = static_cast<double>(sizes.positions);
    const auto channels = static_cast<double>(sizes.group_size);
    double mean = 0;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      mean += guesses[entry * kLanes + lane] + sums[entry][lane] / positions;
    }
    mean = team.sum(mean) / channels;
    double variance = 0;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      const double miss = guesses[entry * kLanes + lane] - mean;
      variance += (sums[entry][kLanes + lane] + 2 * miss * sums[entry][lane]) / positions + miss * miss;
    }
    const auto inverse = static_cast<ComputeT>(1 / std::sqrt(greater(team.sum(variance) / channels, 0.0) + epsilon));
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      statistics[entry].mean[lane] = static_cast<ComputeT>(mean);
      statistics[entry].inverse_deviation[lane] = inverse;
      statistics[entry].gain[lane] = inverse * weight[channel];
    }
  }

  static MARVIN_HOST_DEVICE void normalise(Cell cell, const Sizes& sizes, const Statistics* statistics,
                                           const ComputeT* bias, PackIn x, PackOut y) {
    const Statistics own = statistics[sizes.entry_of(cell)];
    const Pack values = x[cell];
    Pack result = load_pack(bias, cell.column);
    MARVIN_EACH_LANE(lane) result[lane] += (values[lane] - own.mean[lane]) * own.gain[lane];
    y.put(cell, trimmed(result, cell.column, sizes.channels));
  }

  void forward(Steps& steps) override {
    Value* guesses = steps.scratch(Format::array<Pack>(entries()));
    Value* sums = steps.scratch(Format::array<Sums>(entries()));
    statistics = steps.scratch(Format::array<Statistics>(entries()));
    steps.each<guess_mean>({entries()}, sizes, in[kData], guesses);
    add_up<moments>(steps, sums, in[kData], guesses);
    steps.teams<measure>(by_group(), sizes, epsilon, guesses, sums, in[kWeight], statistics);
    steps.each<normalise>(out[0]->packs(), sizes, statistics, in[kBias], in[kData], out[0]);
  }

  template <auto kTerms, class... Values>
  void add_up(Steps& steps, Value* sums, Values*... values) const {
    steps.sums(by_position(), steps.bind<kTerms>(sizes, values...), steps.bind<keep>(sums));
  }

  static MARVIN_HOST_DEVICE Sums gradient_moments(Cell cell, const Sizes& sizes, const Statistics* statistics, PackIn x,
                                                  PackIn dy) {
    const Index pack = sizes.pack_of(cell.column, cell.row);
    const Statistics own = statistics[cell.column];
    const Pack values = x[pack];
    const Pack gradients = dy[pack];
    Sums terms;
    MARVIN_EACH_LANE(lane) {
      terms[lane] = gradients[lane];
      terms[kLanes + lane] = gradients[lane] * (values[lane] - own.mean[lane]) * own.inverse_deviation[lane];
    }
    return terms;
  }

  static MARVIN_HOST_DEVICE void to_parameters(Team team, const Sizes& sizes, const Sums* sums, Out weight, Out bias) {
    ComputeT of_weight = 0;
    ComputeT of_bias = 0;
    for (Index item = team.member; team.row < sizes.channels && item < sizes.items; item += team.size) {
      const auto [channel, entry, lane] = sizes.slot(item, team.row);
      of_bias += sums[entry][lane];
      of_weight += sums[entry][kLanes + lane];
    }
    of_weight = team.sum(of_weight);
    of_bias = team.sum(of_bias);
    if (team.member == 0) weight.put(team.row, of_weight), bias.put(team.row, of_bias);
  }

  static MARVIN_HOST_DEVICE void correct(Team team, const Sizes& sizes, const Statistics* statistics, const Sums* sums,
                                         Correction* corrections) {
    ComputeT offset = 0;
    ComputeT slope = 0;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      offset -= statistics[entry].gain[lane] * sums[entry][lane];
      slope -= statistics[entry].gain[lane] * sums[entry][kLanes + lane] * statistics[entry].inverse_deviation[lane];
    }
    const auto count = static_cast<ComputeT>(sizes.group_size * sizes.positions);
    offset = team.sum(offset) / count;
    slope = team.sum(slope) / count;
    for (Index i = team.member; i < sizes.group_size; i += team.size) {
      const auto [channel, entry, lane] = sizes.slot_in(team, i);
      corrections[entry].slope[lane] = slope;
      corrections[entry].offset[lane] = offset;
    }
  }

  static MARVIN_HOST_DEVICE void pass_back(Cell cell, const Sizes& sizes, const Statistics* statistics,
                                           const Correction* corrections, PackIn x, PackIn dy, PackOut dx) {
    const Statistics own = statistics[sizes.entry_of(cell)];
    const Correction correction = corrections[sizes.entry_of(cell)];
    const Pack values = x[cell];
    Pack result = dy[cell];
    MARVIN_EACH_LANE(lane) {
      result[lane] = result[lane] * own.gain[lane] + (values[lane] - own.mean[lane]) * correction.slope[lane] +
                     correction.offset[lane];
    }
    dx.put(cell, trimmed(result, cell.column, sizes.channels));
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* sums = steps.scratch(Format::array<Sums>(entries()));
    add_up<gradient_moments>(steps, sums, statistics, in[kData], dy);
    if (Value* weight = steps.gradient(in[kWeight])) {
      steps.teams<to_parameters>({weight->pitch, sizes.items}, sizes, sums, weight, steps.gradient(in[kBias]));
    }
    if (Value* dx = steps.gradient(in[kData])) {
      Value* corrections = steps.scratch(Format::array<Correction>(entries()));
      steps.teams<correct>(by_group(), sizes, statistics, sums, corrections);
      steps.each<pass_back>(dx->packs(), sizes, statistics, corrections, in[kData], dy, dx);
    }
  }
};

inline const Register<GroupNormalization> kGroupNormalization{
    "GroupNormalization",
    {.doc = "Normalises groups of channels within each item, then scales and shifts each channel. It does not depend "
            "on the batch, so it suits batches of one or two."}};

}  // namespace marvin

// ==== layers/image_data.hpp ==========================================================================================
// ImageData: photos that OpenCV decodes on worker threads. Without MARVIN_OPENCV it only says how to get that.

#ifdef MARVIN_OPENCV
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#endif

namespace marvin {

#ifdef MARVIN_OPENCV
inline constexpr bool kHasOpenCv = true;
#else
inline constexpr bool kHasOpenCv = false;
#endif

// A path per line. Older lists put several on one line, which is assumed only where the line names no file.
inline Names read_image_list(const NetFile& net, const std::string& list) {
  const auto locate = [&](const std::string& name) {
    const std::string found = net.locate(name);
    return file_exists(found) ? found : (std::filesystem::path(folder_of(list)) / name).string();
  };
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  std::string content(MappedFile(list).bytes());
  if (content.starts_with(kByteOrderMark)) content.erase(0, kByteOrderMark.size());
  Names paths;
  Index number = 0;
  for (std::string line : split(content, '\n')) {
    ++number;
    line.erase(line.find_last_not_of(" \t\r") + 1);
    line.erase(0, line.find_first_not_of(" \t"));
    if (line.empty()) continue;
    if (file_exists(paths.emplace_back(locate(line)))) continue;
    paths.pop_back();
    std::istringstream words(line);
    for (std::string word; words >> word;) {
      if (!file_exists(paths.emplace_back(locate(word))))
        fail(printable(list), ':', number, ": there is no image ", quote(line));
    }
  }
  return paths;
}

struct ImageData : DataLayer {
  static constexpr int kColours = 3;

  std::string list_file;
  std::string label_file;
  Shape size;
  std::vector<ComputeT> colour_means{0};
  Names paths;

  ImageData() { wraps = true; }

  void describe(Attributes& attributes) override {
    attributes.add("file_list", list_file, {.doc = "A text file with a path per line.", .required = "\"list.txt\""});
    attributes.add("file_label", label_file, {.doc = "A file with an item per path, for the second output."});
    attributes.add("image_output", size,
                   {.doc = "The height and width that images are resized to.",
                    .min = 1,
                    .max = 1 << 14,
                    .required = "[227, 227]"});
    attributes.add("mean_value", colour_means,
                   {.doc = "Subtracted where there is no file_mean: one number, or one each for blue, green and red."});
    DataLayer::describe(attributes);
  }

  Column open(Model& model, std::size_t output) override {
    if (!kHasOpenCv) fail("this build cannot decode images; build with ./compile.sh --opencv");
    if (out.size() != (label_file.empty() ? 1 : 2))
      fail(R"(it has an output for the images, and a second if it has a "file_label"; "out" has )", out.size());
    if (output == 1) return open_file(model, label_file);
    if (size.rank() == 1) size.push_back(size[0]);
    if (size.rank() != 2) fail("\"image_output\" is ", size, "; it must be a height and a width");
    const std::string list = model.file.locate(list_file);
    paths = read_image_list(model.file, list);
    return {{"", Element::UInt8, {std::ssize(paths), kColours, size}}, list, mean_image()};
  }

  Record mean_image() const {
    if (colour_means.size() != 1 && colour_means.size() != kColours)
      fail("\"mean_value\" has ", colour_means.size(), " numbers; it takes 1 or 3");
    std::vector<ComputeT> pixels;
    for (int colour = 0; colour < kColours; ++colour)
      pixels.insert(pixels.end(), size.count(), colour_means[colour % colour_means.size()]);
    return Record::of("", kCompute, {1, kColours, size}, std::move(pixels));
  }

#ifdef MARVIN_OPENCV
  // IMREAD_COLOR turns grey and CMYK into BGR, and applies the EXIF orientation.
  static cv::Mat decode(const std::string& path) {
    try {
      if (cv::Mat image = cv::imread(path, cv::IMREAD_COLOR); !image.empty()) return image;
    } catch (const cv::Exception& error) {
      fail("OpenCV cannot decode ", quote(path), ": ", error.err);
    }
    fail("OpenCV cannot decode ", quote(path));
  }

  void read(Index item, Random /*random*/, const std::vector<char*>& targets) const override {
    if (!targets[0]) return;
    const cv::Size wanted(static_cast<int>(size[1]), static_cast<int>(size[0]));
    cv::Mat resized;
    cv::resize(at_place(entry->place(), [&] { return decode(paths[item]); }), resized, wanted, 0, 0, cv::INTER_LINEAR);
    std::array<cv::Mat, kColours> planes;
    for (int colour = 0; colour < kColours; ++colour)
      planes[colour] = cv::Mat(wanted, CV_8UC1, targets[0] + colour * size.count());
    cv::split(resized, planes.data());
  }
#endif
};

inline const Register<ImageData> kImageData{
    "ImageData",
    data_layer_type("Serves image files as planes of blue, green and red in 0..255, resized bilinearly, in "
                    "the order of DiskData. It needs a build by `./compile.sh --opencv`.",
                    Training)};

}  // namespace marvin

// ==== layers/inner_product.hpp =======================================================================================
// InnerProduct: every output from the whole item.

namespace marvin {

struct InnerProduct : Linear {
  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  void connect(Graph& graph) override {
    const Shape input = in[kData]->shape;
    // The weights take the order of the packed input, unless that would be mostly padding.
    const bool flatten = input.channels() <= kLanes / 2 && input.positions() > 1;
    in[kData] = graph.in_layout(in[kData], flatten ? Layout::Dense : Layout::Packed, *this);
    if (flatten)
      in[kData] = graph.derive(*this, {in[kData]}, Convert(Format::packed({input.items(), input.item_size()})));

    out[0]->set(Format::packed(Shape{input.items(), num_output}.extended_to(input.rank())));
    for (std::size_t axis = 0; axis < out[0]->field.size(); ++axis) {
      Field& field = out[0]->field[axis];
      field = {field.size + static_cast<double>(input[axis + 2] - 1) * field.gap, 0, field.offset};
    }
    geometry = {input.items(), in[kData]->stored_item_size(), out[0]->pitch};
    const Shape& item = in[kData]->shape;
    declare(graph, filters({num_output, item.channels(), item.positions()}), {num_output, input.item_size()},
            {num_output});
  }
};

inline const Register<InnerProduct> kInnerProduct{
    "InnerProduct", {.doc = "Multiplies the flattened item by a learned matrix. The output keeps the input's rank."}};

}  // namespace marvin

// ==== layers/softmax.hpp =============================================================================================
// Softmax over the channels of each item and position.

namespace marvin {

// The rows of a loop in which a team works through the channels of one item and position, in any layout.
struct ChannelRows {
  Divisor positions;
  Index channels;

  explicit ChannelRows(const Shape& shape) : positions(shape.positions()), channels(shape.channels()) {}
  ChannelRows() = default;

  static Grid grid(const Shape& shape) { return {shape.items() * shape.positions(), shape.channels()}; }
};

// The channels of one item and position.
struct Channels {
  Team team;
  Index item;
  Index position;
  Index count;

  MARVIN_HOST_DEVICE Channels(Team members, const ChannelRows& rows) : team(members), count(rows.channels) {
    const auto [n, p] = rows.positions.divide(team.row);
    item = n;
    position = p;
  }

  MARVIN_HOST_DEVICE ComputeT read(const In& tensor, Index channel) const { return tensor(item, channel, position); }
  MARVIN_HOST_DEVICE void put(const Out& tensor, Index channel, ComputeT value) const {
    tensor.put(item, channel, position, value);
  }

  // A packed tensor has the padded channel count as its position's stride; a dense one has 1.
  MARVIN_HOST_DEVICE void clear_padding(const Out& tensor) const {
    for (Index c = count + team.member; c < tensor.strides.position; c += team.size) put(tensor, c, 0);
  }
};

// This member's share of the channels.
#define MARVIN_EACH_CHANNEL(c, channels) \
  for (Index c = (channels).team.member; (c) < (channels).count; (c) += (channels).team.size)

struct Normaliser {
  ComputeT largest;
  ComputeT sum = 0;

  MARVIN_HOST_DEVICE Normaliser(const Channels& channels, const In& x) : largest(channels.read(x, 0)) {
    MARVIN_EACH_CHANNEL(c, channels) largest = greater(largest, channels.read(x, c));
    largest = channels.team.max(largest);
    MARVIN_EACH_CHANNEL(c, channels) sum += std::exp(channels.read(x, c) - largest);
    sum = channels.team.sum(sum);
  }

  MARVIN_HOST_DEVICE ComputeT probability(ComputeT x) const { return std::exp(x - largest) / sum; }
  MARVIN_HOST_DEVICE ComputeT log_probability(ComputeT x) const { return x - largest - std::log(sum); }
};

struct Softmax : Layer {
  void describe(Attributes& attributes) override { attributes.ignore({"stable_gradient"}); }
  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  void connect(Graph& /*graph*/) override { out[0]->set(Format::dense(in[0]->shape)); }

  static MARVIN_HOST_DEVICE void normalise(Team team, const ChannelRows& rows, In x, Out y) {
    const Channels channels(team, rows);
    const Normaliser normaliser(channels, x);
    MARVIN_EACH_CHANNEL(c, channels) channels.put(y, c, normaliser.probability(channels.read(x, c)));
  }

  static MARVIN_HOST_DEVICE void pass_back(Team team, const ChannelRows& rows, In y, In dy, Out dx) {
    const Channels channels(team, rows);
    ComputeT dot = 0;
    MARVIN_EACH_CHANNEL(c, channels) dot += channels.read(y, c) * channels.read(dy, c);
    dot = team.sum(dot);
    MARVIN_EACH_CHANNEL(c, channels) channels.put(dx, c, channels.read(y, c) * (channels.read(dy, c) - dot));
    channels.clear_padding(dx);
  }

  // A few classes at many positions, as in segmentation, are one pack for each thread.
  static MARVIN_HOST_DEVICE void normalise_pack(Cell cell, int classes, Index positions, PackIn x, Out y) {
    Pack values = x[cell];
    ComputeT largest = values[0];
    ComputeT sum = 0;
    MARVIN_EACH_LANE(c) largest = c < classes ? greater(largest, values[c]) : largest;
    MARVIN_EACH_LANE(c) sum += values[c] = c < classes ? std::exp(values[c] - largest) : 0;
    y.put_spaced(cell.row * classes * positions + cell.column, static_cast<int>(positions), values * (1 / sum),
                 classes);
  }

  void forward(Steps& steps) override {
    const Shape& shape = in[0]->shape;
    if (in[0]->pitch == kLanes && shape.item_size() <= INT32_MAX)
      return steps.each<normalise_pack>({shape.items(), shape.positions()}, shape.channels(), shape.positions(), in[0],
                                        out[0]);
    steps.teams<normalise>(ChannelRows::grid(in[0]->shape), ChannelRows(in[0]->shape), in[0], out[0]);
  }

  void backward(Steps& steps) override {
    steps.teams<pass_back>(ChannelRows::grid(in[0]->shape), ChannelRows(in[0]->shape), out[0], steps.gradient(out[0]),
                           steps.gradient(in[0]));
  }
};

inline const Register<Softmax> kSoftmax{
    "Softmax",
    {.doc = "Turns the channels of each item and position into probabilities. Followed by a multinomial Loss, "
            "the two are computed as one stable step."}};

}  // namespace marvin

// ==== layers/loss_rows.hpp ===========================================================================================
// What every kind of loss does alike: a team works on a row, writes its gradient and leaves a score, and the scores
// of the real rows are added to the layer's tally.

namespace marvin {

// What one number adds to a loss, and the derivative of that.
struct LossTerm {
  ComputeT loss;
  ComputeT slope;
};

struct alignas(4 * sizeof(ComputeT)) RowScore {
  ComputeT loss;
  ComputeT count;  // What the loss is the mean over.
  ComputeT correct = 0;
  ComputeT scored = 0;  // What the accuracy is the mean over.
};

struct Scoring {
  using Sums = Lanes<double, 4>;

  Index rows_per_item;
  Index items;
  Index batch_size;
  Index period;  // The tally starts again every so many batches; with 0, only when the host clears it.

  static MARVIN_HOST_DEVICE Sums of_row(Index row, const Scoring& self, const RowScore* scores,
                                        const Index* real_items) {
    if (real_items && row >= real_rows(self.items, *real_items, self.batch_size) * self.rows_per_item) return {};
    const RowScore score = scores[row];
    return {{score.loss, score.count, score.correct, score.scored}};
  }

  static MARVIN_HOST_DEVICE void add_up(Summed<Sums> sum, const Scoring& self, const Index* batch, Tally* tally) {
    const bool restarts = self.period > 0 && *batch % self.period == 0;
    if (!restarts) sum.total += {{tally->loss, tally->count, tally->correct, tally->scored}};
    *tally = {sum.total[0], sum.total[1], sum.total[2], sum.total[3]};
  }

  static void add_to(Value* tally, Steps& steps, Value* scores, const Value& prediction) {
    const Index rows = scores->shape.items();
    const Source* source = prediction.source;
    const Scoring self{rows / prediction.shape.items(), prediction.shape.items(), source ? source->batch_size : 1,
                       steps.graph.trains() ? steps.train_iter : 0};
    steps.sums({rows}, steps.bind<of_row>(self, scores, source ? source->real_items : nullptr),
               steps.bind<add_up>(self, steps.graph.clock(), tally));
  }
};

// The factor of a loss's gradient: its weight over its count, times the loss scale.
MARVIN_HOST_DEVICE inline ComputeT scaled(ComputeT factor, const ComputeT* loss_scale) {
  return loss_scale ? factor * *loss_scale : factor;
}

}  // namespace marvin

// ==== layers/loss_settings.hpp =======================================================================================
// The keys and inputs of a Loss layer, as each family of losses sees them.

namespace marvin {

// Picks out the labels that take no part in a loss.
struct IgnoredLabel {
  bool exists = false;
  ComputeT value = 0;

  MARVIN_HOST_DEVICE bool operator()(ComputeT label) const { return exists && label == value; }
};

MARVIN_HOST_DEVICE inline bool is_class(ComputeT label, Index classes) {
  return label >= 0 && label < static_cast<ComputeT>(classes) && label == std::floor(label);
}

struct LossSettings : Layer {
  enum class Mode : std::uint8_t {
    StableSoftmax,
    Multinomial,
    HingeL1,
    HingeL2,
    SmoothL1,
    Euclidean,
    SigmoidCrossEntropy,
    Contrastive,
    Dice
  };

  Mode mode = Mode::StableSoftmax;
  double loss_weight = 1;
  std::vector<ComputeT> class_weights;
  std::vector<int> ignore_label;
  ComputeT label_smoothing = 0;
  Index top_k = 1;
  ComputeT margin = 1;

  bool from_logits = false;  // The Softmax before a multinomial loss has been taken into it.

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode,
                      {"MultinomialLogistic_StableSoftmax", "MultinomialLogistic", "HingeL1", "HingeL2", "SmoothL1",
                       "EuclideanSSE", "SigmoidCrossEntropy", "Contrastive", "Dice"},
                      {.doc = "The kind of loss.", .required = "\"EuclideanSSE\""});
    attributes.add("loss_weight", loss_weight, {.doc = "Multiplies the gradient, but not the reported loss."});
    attributes.add("loss_weights", class_weights, {.doc = "Multinomial and hinge: a weight for each class."});
    attributes.add("ignore_label", ignore_label,
                   {.doc = "Multinomial, hinge, sigmoid and Dice: one label, such as 255, that gives no loss and no "
                           "gradient. The mean is still over the full count."});
    attributes.add(
        "label_smoothing", label_smoothing,
        {.doc = "Multinomial: the share of the target that is spread over all classes.", .min = 0, .max = 1});
    attributes.add("top_k", top_k,
                   {.doc = "Multinomial and hinge: a label among this many best classes counts as correct.", .min = 1});
    attributes.add("margin", margin, {.doc = "Contrastive: the distance that dissimilar pairs are pushed to."});
    attributes.ignore({"stable_gradient"});
  }

  bool is_multinomial() const { return mode <= Mode::Multinomial; }
  bool has_accuracy() const { return mode <= Mode::HingeL2; }

  void check_keys() const {
    const bool has_labels = has_accuracy() || mode == Mode::SigmoidCrossEntropy || mode == Mode::Dice;
    if (ignore_label.size() > 1) fail("\"ignore_label\" takes one label, not ", ignore_label.size());
    if (!ignore_label.empty() && !has_labels) fail("\"ignore_label\" needs a multinomial, hinge, sigmoid or Dice mode");
    if (label_smoothing > 0 && !is_multinomial()) fail("\"label_smoothing\" needs a multinomial mode");
    if (top_k > 1 && !has_accuracy()) fail("\"top_k\" needs a multinomial or hinge mode");
  }

  void require_label_map() const {
    const Shape& shape = in[0]->shape;
    if (in[1]->shape.count() == shape.items() * shape.positions() && in[1]->shape.items() == shape.items()) return;
    fail("the labels ", quote(in[1]->name), " are ", in[1]->shape, "; the prediction ", shape,
         " needs one class number for each item and position");
  }

  void require_same_shape(const Value* other) const {
    if (!other || other->shape.extended_to(kMaxRank) == in[0]->shape.extended_to(kMaxRank)) return;
    fail(quote(other->name), " is ", other->shape, ", but the prediction ", quote(in[0]->name), " is ", in[0]->shape);
  }

  std::string bad_label(Index classes, const std::string& label = "{}") const {
    return text("label ", label, " in ", Origin(in[1]).name(), " is not a whole number in 0..", classes - 1,
                "; classes count from 0");
  }

  // Before the run, which might not reach a rare bad label for hours. Label maps are too large for that.
  void check_label_file(Index classes) const {
    Origin(in[1]).for_each_label([&](Index item, ComputeT label) {
      if (!is_class(label, classes) && !ignored()(label))
        fail("item ", item, ": ", bad_label(classes, exact_text(label)));
    });
  }

  IgnoredLabel ignored() const {
    return ignore_label.empty() ? IgnoredLabel{} : IgnoredLabel{true, static_cast<ComputeT>(ignore_label.front())};
  }

  // The gradient's factor, for a mean over `count` terms.
  ComputeT factor(Index count) const { return static_cast<ComputeT>(loss_weight / static_cast<double>(count)); }
  static Value* loss_scale(Steps& steps) { return steps.graph.trains() ? steps.graph.model.loss_scale() : nullptr; }
};

}  // namespace marvin

// ==== layers/loss_classes.hpp ========================================================================================
// The multinomial and hinge losses: one class for each item and position.

namespace marvin {

struct ClassLoss {
  using Mode = LossSettings::Mode;

  static constexpr ComputeT kTiny = std::numeric_limits<ComputeT>::min();

  ChannelRows rows{};
  Mode mode = Mode::Multinomial;
  bool from_logits = false;  // Otherwise from probabilities.
  IgnoredLabel ignores{};
  ComputeT smoothing = 0;
  Index top_k = 1;
  bool weights_repeat = false;  // The third input has one item.
  ComputeT factor = 1;

  MARVIN_HOST_DEVICE LossTerm term(ComputeT x, bool is_label, const Normaliser& normaliser) const {
    if (mode == Mode::HingeL1 || mode == Mode::HingeL2) {
      const ComputeT sign = is_label ? -1 : 1;
      const ComputeT excess = 1 + sign * x;
      if (excess <= 0) return {0, 0};
      return mode == Mode::HingeL1 ? LossTerm{excess, sign} : LossTerm{excess * excess, 2 * sign * excess};
    }
    const ComputeT target = (is_label ? 1 - smoothing : 0) + smoothing / static_cast<ComputeT>(rows.channels);
    if (from_logits)
      return {target > 0 ? -target * normaliser.log_probability(x) : 0, normaliser.probability(x) - target};
    return {target > 0 ? -target * std::log(greater(x, +kTiny)) : 0, x > kTiny ? -target / x : 0};
  }

  static MARVIN_HOST_DEVICE void row(Team team, const ClassLoss& self, In x, In labels, In weights,
                                     const ComputeT* class_weights, const ComputeT* loss_scale, Out dx,
                                     RowScore* scores, Fault bad_label) {
    const Channels channels(team, self.rows);
    const ComputeT given = labels[team.row];
    const bool in_range = is_class(given, channels.count);
    const bool ignored = self.ignores(given);
    if (!in_range && !ignored) bad_label.report(given);
    const Index label = in_range ? static_cast<Index>(given) : 0;
    ComputeT weight = ignored ? 0 : class_weights ? class_weights[label] : 1;
    if (weights)
      weight *= weights[((self.weights_repeat ? 0 : channels.item) * channels.count + label) * self.rows.positions +
                        channels.position];

    const Normaliser normaliser(channels, x);
    const ComputeT of_label = channels.read(x, label);
    const ComputeT factor = scaled(self.factor, loss_scale) * weight;
    ComputeT loss = 0;
    int rivals = 0;
    MARVIN_EACH_CHANNEL(c, channels) {
      const ComputeT value = channels.read(x, c);
      const LossTerm term = self.term(value, c == label, normaliser);
      rivals += c != label && !(value < of_label);  // A tie or a NaN is no win.
      loss += term.loss;
      if (dx) channels.put(dx, c, factor * term.slope);
    }
    if (dx) channels.clear_padding(dx);
    loss = team.sum(loss);
    const bool correct = team.sum(rivals) < self.top_k && is_finite(of_label);
    if (team.member == 0) scores[team.row] = {weight * loss, 1, correct ? weight : 0, static_cast<ComputeT>(!ignored)};
  }

  static void connect(LossSettings& loss) {
    const Shape& shape = loss.in[0]->shape;
    const Value* weights = loss.in[2];
    loss.require_label_map();
    if (weights && weights->shape.count() != shape.count() && weights->shape.count() != shape.item_size()) {
      fail("the weights ", quote(weights->name), " are ", weights->shape, "; they must match the prediction ", shape,
           " or one item of it");
    }
    if (!loss.class_weights.empty() && std::ssize(loss.class_weights) != shape.channels()) {
      fail("\"loss_weights\" has ", loss.class_weights.size(), " values for ", shape.channels(), " classes");
    }
    if (loss.top_k > shape.channels())
      fail("\"top_k\" is ", loss.top_k, ", but there are ", shape.channels(), " classes");
    if (const auto* softmax = producer_of<Softmax>(loss.in[0]); softmax && loss.is_multinomial()) {
      loss.from_logits = true;
      loss.in[0] = softmax->in[0];
    }
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Shape& shape = in[0]->shape;
    loss.check_label_file(shape.channels());
    const Grid grid = ChannelRows::grid(shape);
    const ClassLoss self{.rows = ChannelRows(shape),
                         .mode = loss.mode,
                         .from_logits = loss.from_logits,
                         .ignores = loss.ignored(),
                         .smoothing = loss.label_smoothing,
                         .top_k = loss.top_k,
                         .weights_repeat = in[2] && in[2]->shape.count() != shape.count(),
                         .factor = loss.factor(grid.rows)};
    Value* class_weights = loss.class_weights.empty() ? nullptr : steps.graph.table(loss.class_weights);
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    steps.teams<row>(grid, self, in[0], in[1], in[2], class_weights, LossSettings::loss_scale(steps),
                     steps.gradient(in[0]), scores, loss.bad_label(shape.channels()));
    return scores;
  }
};

}  // namespace marvin

// ==== layers/loss_contrastive.hpp ====================================================================================
// The contrastive loss: draws similar pairs of items together, and pushes the others a margin apart.

namespace marvin {

struct ContrastiveLoss {
  Index item_size = 0;
  ComputeT margin = 1;
  ComputeT factor = 1;

  static MARVIN_HOST_DEVICE void pair(Team team, const ContrastiveLoss& self, In a, In b, In similarity,
                                      const ComputeT* loss_scale, Out da, Out db, RowScore* scores) {
    constexpr auto kGuard = static_cast<ComputeT>(1e-4);  // The original's, against dividing by a distance of zero.
    const Index first = team.row * self.item_size + team.member;
    const Index end = (team.row + 1) * self.item_size;
    ComputeT squared = 0;
    for (Index i = first; i < end; i += team.size) squared += (a[i] - b[i]) * (a[i] - b[i]);
    squared = team.sum(squared);

    const ComputeT distance = std::sqrt(squared);
    const ComputeT shortfall = greater<ComputeT>(self.margin - distance, 0);
    const ComputeT y = similarity[team.row];
    if (team.member == 0) scores[team.row] = {(y * squared + (1 - y) * shortfall * shortfall) / 2, 1};

    const ComputeT pull = scaled(self.factor, loss_scale) * (y - (1 - y) * shortfall / (distance + kGuard));
    for (Index i = first; i < end; i += team.size) {
      if (da) da.put(i, pull * (a[i] - b[i]));
      if (db) db.put(i, pull * (b[i] - a[i]));
    }
  }

  static void connect(LossSettings& loss) {
    const Value* similarity = loss.in[2];
    if (!similarity) fail("Contrastive takes 3 inputs: two embeddings and their similarity");
    loss.require_same_shape(loss.in[1]);
    if (similarity->shape.count() == loss.in[0]->shape.items()) return;
    fail("the similarities ", quote(similarity->name), " are ", similarity->shape, "; the embeddings ",
         loss.in[0]->shape, " need one for each item");
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Grid grid{in[0]->shape.items(), in[0]->shape.item_size()};
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    steps.teams<pair>(grid, ContrastiveLoss{grid.columns, loss.margin, loss.factor(grid.rows)}, in[0], in[1], in[2],
                      LossSettings::loss_scale(steps), steps.gradient(in[0]), steps.gradient(in[1]), scores);
    return scores;
  }
};

}  // namespace marvin

// ==== layers/loss_dice.hpp ===========================================================================================
// The Dice loss: how little each class's probabilities overlap its labels, however rare the class is.

namespace marvin {

// For each item and class, with t the indicator of that class: 1 - (2 * sum(p * t) + 1) / (sum(p) + sum(t) + 1).
struct DiceLoss {
  using Sums = Lanes<ComputeT, 2>;  // Of p * t, and of p + t.

  // The gradient of one item and class, where t is 1 and where it is 0.
  struct Slopes {
    ComputeT inside;
    ComputeT outside;
  };

  ChannelRows rows{};
  Divisor channels{};
  Index first_class = 0;  // A single channel is the probability of label 1.
  IgnoredLabel ignores{};

  MARVIN_HOST_DEVICE bool is_inside(ComputeT label, Index channel) const {
    return label == static_cast<ComputeT>(first_class + channel);
  }

  // A row is a position, and a column is an item and class.
  static MARVIN_HOST_DEVICE Sums overlap(Cell cell, const DiceLoss& self, In x, In labels, Fault bad_label) {
    const auto [item, channel] = self.channels.divide(cell.column);
    const ComputeT label = labels[item * self.rows.positions + cell.row];
    if (self.ignores(label)) return {};
    if (!is_class(label, self.first_class + self.channels)) bad_label.report(label);
    const ComputeT p = x(item, channel, cell.row);
    return self.is_inside(label, channel) ? Sums{{p, p + 1}} : Sums{{0, p}};
  }

  static MARVIN_HOST_DEVICE void finish(const Summed<Sums>& sum, ComputeT factor, const ComputeT* loss_scale,
                                        RowScore* scores, Slopes* slopes) {
    const ComputeT size = sum.total[1] + 1;
    const ComputeT dice = (2 * sum.total[0] + 1) / size;
    const ComputeT unit = scaled(factor, loss_scale) / size;
    scores[sum.column] = {1 - dice, 1};
    slopes[sum.column] = {unit * (dice - 2), unit * dice};
  }

  static MARVIN_HOST_DEVICE void pass_back(Team team, const DiceLoss& self, const Slopes* slopes, In labels, Out dx) {
    const Channels channels(team, self.rows);
    const ComputeT label = labels[team.row];
    MARVIN_EACH_CHANNEL(c, channels) {
      const Slopes own = slopes[channels.item * channels.count + c];
      channels.put(dx, c, self.ignores(label) ? 0 : self.is_inside(label, c) ? own.inside : own.outside);
    }
    channels.clear_padding(dx);
  }

  static void connect(LossSettings& loss) {
    if (loss.in[2] || !loss.class_weights.empty()) fail("Dice takes probabilities and labels, and no weights");
    loss.require_label_map();
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Shape& shape = in[0]->shape;
    const Grid grid{shape.positions(), shape.items() * shape.channels()};
    const DiceLoss self{ChannelRows(shape), shape.channels(), shape.channels() == 1 ? 1 : 0, loss.ignored()};
    Value* scores = steps.scratch(Format::array<RowScore>(grid.columns));
    Value* slopes = steps.scratch(Format::array<Slopes>(grid.columns));
    steps.sums(grid, steps.bind<overlap>(self, in[0], in[1], loss.bad_label(self.first_class + shape.channels())),
               steps.bind<finish>(loss.factor(grid.columns), LossSettings::loss_scale(steps), scores, slopes));
    if (Value* dx = steps.gradient(in[0])) steps.teams<pass_back>(ChannelRows::grid(shape), self, slopes, in[1], dx);
    return scores;
  }
};

}  // namespace marvin

// ==== layers/loss_pointwise.hpp ======================================================================================
// Losses that compare each number with its own target.

namespace marvin {

struct PointwiseLoss {
  using Mode = LossSettings::Mode;

  ChannelRows rows{};
  Mode mode = Mode::Euclidean;
  IgnoredLabel ignores{};
  ComputeT factor = 1;

  MARVIN_HOST_DEVICE LossTerm term(ComputeT x, ComputeT target, ComputeT weight) const {
    if (weight == 0 || ignores(target)) return {0, 0};
    if (mode == Mode::SigmoidCrossEntropy) {
      const ComputeT decay = std::exp(-std::abs(x));  // Unlike exp(-x), it cannot overflow.
      const ComputeT probability = (x < 0 ? decay : 1) / (1 + decay);
      return {weight * ((x < 0 ? 0 : x) - x * target + std::log1p(decay)), weight * (probability - target)};
    }
    // The weight multiplies the difference. The loss is the one that has the original's gradient.
    const ComputeT v = weight * (x - target);
    if (mode == Mode::SmoothL1 && std::abs(v) >= 1) return {(2 * std::abs(v) - 1) / (2 * weight), v / std::abs(v)};
    return {v * v / (2 * weight), v};
  }

  static MARVIN_HOST_DEVICE void row(Team team, const PointwiseLoss& self, In x, In target, In weights,
                                     const ComputeT* loss_scale, Out dx, RowScore* scores) {
    const Channels channels(team, self.rows);
    ComputeT loss = 0;
    MARVIN_EACH_CHANNEL(c, channels) {
      const LossTerm term =
          self.term(channels.read(x, c), channels.read(target, c), weights ? channels.read(weights, c) : 1);
      loss += term.loss;
      if (dx) channels.put(dx, c, scaled(self.factor, loss_scale) * term.slope);
    }
    if (dx) channels.clear_padding(dx);
    loss = team.sum(loss);
    if (team.member == 0) scores[team.row] = {loss, static_cast<ComputeT>(channels.count)};
  }

  static void connect(LossSettings& loss) {
    loss.require_same_shape(loss.in[1]);
    loss.require_same_shape(loss.in[2]);
  }

  static Value* score(const LossSettings& loss, Steps& steps) {
    const auto& in = loss.in;
    const Shape& shape = in[0]->shape;
    const Grid grid = ChannelRows::grid(shape);
    Value* scores = steps.scratch(Format::array<RowScore>(grid.rows));
    steps.teams<row>(grid, PointwiseLoss{ChannelRows(shape), loss.mode, loss.ignored(), loss.factor(shape.count())},
                     in[0], in[1], in[2], LossSettings::loss_scale(steps), steps.gradient(in[0]), scores);
    return scores;
  }
};

}  // namespace marvin

// ==== layers/loss.hpp ================================================================================================
// Loss: what training lowers and testing reports.

namespace marvin {

struct Loss : LossSettings {
  struct Family {
    Layout prediction;
    Layout others;
    void (*connect)(LossSettings& loss);
    Value* (*score)(const LossSettings& loss, Steps& steps);  // Writes the gradients too. Returns the RowScores.
  };

  Value* tally = nullptr;

  Family family() const {
    if (has_accuracy()) return {Layout::Any, Layout::Dense, ClassLoss::connect, ClassLoss::score};
    if (mode == Mode::Dice) return {Layout::Any, Layout::Dense, DiceLoss::connect, DiceLoss::score};
    if (mode == Mode::Contrastive)
      return {Layout::Dense, Layout::Dense, ContrastiveLoss::connect, ContrastiveLoss::score};
    return {Layout::Any, Layout::Any, PointwiseLoss::connect, PointwiseLoss::score};
  }

  Layout wants(std::size_t i) const override { return i == 0 ? family().prediction : family().others; }

  void connect(Graph& graph) override {
    in.resize(3);
    check_keys();
    family().connect(*this);
    tally = graph.model.shared(text("tally/", +graph.phase, '/', entry->index), Format::array<Tally>(1));
    graph.meters.push_back({entry, loss_weight, has_accuracy(), tally});
  }

  // The same steps give the loss and its gradient, so in training they wait until backward.
  void forward(Steps& steps) override {
    if (!steps.graph.trains()) backward(steps);
  }

  void backward(Steps& steps) override {
    Value* scores = family().score(*this, steps);
    steps.begin(this, "tally");
    Scoring::add_to(tally, steps, scores, *in[0]);
  }
};

inline const Register<Loss> kLoss{
    "Loss",
    {.doc = "Takes a prediction, its labels or targets, and optional weights. Contrastive takes two embeddings and "
            "their similarity, 1 or 0. Dice takes probabilities and a label map; a single channel is the probability "
            "of label 1. Hinge and sigmoid modes take raw scores. Every loss is a mean over the batch.",
     .min_inputs = 2,
     .max_inputs = 3,
     .outputs = LayerType::Outputs::None}};

}  // namespace marvin

// ==== layers/lrn.hpp =================================================================================================
// LRN: each number divided by a power of the sum of squares of its neighbours across channels.

namespace marvin {

struct LocalNorm {
  int before = 0;  // Neighbours on each side.
  int after = 0;
  ComputeT factor = 0;  // alpha / local_size
  ComputeT beta = 0;
  ComputeT k = 1;
  int packs = 1;

  static constexpr int kWidestHalo = 8;

  // A pack's channels with kHalo more on each side, indexed from -kHalo. Those beyond the tensor are zero.
  template <int kHalo>
  struct Span {
    ComputeT values[kLanes + 2 * kHalo];

    MARVIN_HOST_DEVICE ComputeT& operator[](int lane) { return values[kHalo + lane]; }

    MARVIN_HOST_DEVICE void load(PackIn x, Index index, int column, int packs) {
      constexpr int kReach = (kHalo + kLanes - 1) / kLanes;
      MARVIN_UNROLL
      for (int step = -kReach; step <= kReach; ++step) {
        const bool inside = step == 0 || (column + step >= 0 && column + step < packs);
        const Pack pack = (inside ? x.stored(index + step) : StoredPack<StorageT>{}).unpacked();
        MARVIN_EACH_LANE(lane) {
          const int at = step * kLanes + lane;
          if (at >= -kHalo && at < kLanes + kHalo) (*this)[at] = pack[lane];
        }
      }
    }
  };

  // A halo below the widest is exact, which spares its kernels the tests.
  template <int kHalo>
  MARVIN_HOST_DEVICE bool reaches(int distance) const {
    return kHalo < kWidestHalo || (distance >= -before && distance <= after);
  }

  // The loop has fixed bounds, so that the span stays in registers.
  template <int kHalo, class Channels>
  MARVIN_HOST_DEVICE ComputeT base(Channels& x, int lane) const {
    ComputeT squares = 0;
    MARVIN_UNROLL
    for (int d = -kHalo; d <= kHalo; ++d) {
      if (reaches<kHalo>(d)) squares += x[lane + d] * x[lane + d];
    }
    return k + factor * squares;
  }

  static MARVIN_HOST_DEVICE ComputeT power(ComputeT base, ComputeT exponent) {
#ifdef __CUDA_ARCH__
    if constexpr (kMixedPrecision) {  // The error is far below that of 16-bit storage, and k keeps the base normal.
      auto result = static_cast<float>(base);
      asm("lg2.approx.ftz.f32 %0, %0; mul.f32 %0, %0, %1; ex2.approx.ftz.f32 %0, %0;"
          : "+f"(result)
          : "f"(static_cast<float>(exponent)));
      return result;
    }
#endif
    return std::exp2(exponent * std::log2(base));
  }

  template <int kHalo>
  MARVIN_HOST_DEVICE Pack normalised(PackIn input, Index index, int column) const {
    Span<kHalo> x;
    x.load(input, index, column, packs);
    Pack result;
    MARVIN_EACH_LANE(lane) result[lane] = x[lane] * power(base<kHalo>(x, lane), -beta);
    return result;
  }

  template <int kHalo>
  static MARVIN_HOST_DEVICE void forward(Cell cell, const LocalNorm& self, PackIn x, PackOut y) {
    y.put(cell, self.normalised<kHalo>(x, cell, static_cast<int>(cell.column)));
  }

  template <int kHalo>
  static MARVIN_HOST_DEVICE void backward(Cell cell, const LocalNorm& self, bool gates, PackIn input,
                                          PackIn output_gradient, PackOut dx) {
    Span<2 * kHalo> x;
    Span<kHalo> dy;
    x.load(input, cell, static_cast<int>(cell.column), self.packs);
    dy.load(output_gradient, cell, static_cast<int>(cell.column), self.packs);
    Span<kHalo> pulls;  // On each neighbour, per unit of that neighbour.
    MARVIN_UNROLL
    for (int lane = -kHalo; lane < kLanes + kHalo; ++lane) {
      const ComputeT base = self.base<kHalo>(x, lane);
      const ComputeT share = dy[lane] * power(base, -self.beta - 1);
      pulls[lane] = share * x[lane];
      dy[lane] = share * base;
    }
    Pack result;
    MARVIN_EACH_LANE(lane) {
      ComputeT pull = 0;
      MARVIN_UNROLL
      for (int d = -kHalo; d <= kHalo; ++d) {
        if (self.reaches<kHalo>(-d)) pull += pulls[lane + d];
      }
      result[lane] = gates && x[lane] <= 0 ? 0 : dy[lane] - 2 * self.factor * self.beta * x[lane] * pull;
    }
    dx.put(cell, result);
  }
};

struct Lrn : Layer {
  static constexpr int kUsualSize = 5;
  static constexpr int kWidestHalo = LocalNorm::kWidestHalo;

  int mode = 0;
  int size = 5;
  double alpha = 1e-4;
  ComputeT beta = 0.75;
  ComputeT k = 1;

  bool is_left_to_pooling = false;

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode, {"CrossChannel"}, {.doc = "The only one."});
    attributes.add("local_size", size, {.doc = "The channels in each sum.", .min = 1, .max = 2 * kWidestHalo});
    attributes.add("alpha", alpha, {.doc = "The factor of the mean square.", .min = 0});
    attributes.add("beta", beta, {.doc = "The exponent.", .min = 0.01});
    attributes.add("k", k, {.doc = "The constant term.", .min = 1e-5});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }
  LocalNorm norm() const {
    return {(size - 1) / 2, size / 2, static_cast<ComputeT>(alpha / size),
            beta,           k,        static_cast<int>(in[0]->packs().columns)};
  }

  template <class AddStep>
  void with_halo(const AddStep& add_step) const {
    size == kUsualSize ? add_step.template operator()<kUsualSize / 2>()
    : size == 3        ? add_step.template operator()<1>()
                       : add_step.template operator()<kWidestHalo>();
  }

  void forward(Steps& steps) override {
    if (is_left_to_pooling) return;
    with_halo([&]<int kHalo>() { steps.each<LocalNorm::forward<kHalo>>(in[0]->packs(), norm(), in[0], out[0]); });
  }

  void backward(Steps& steps) override {
    Value* dy = steps.gradient(out[0]);
    Value* dx = steps.gradient(in[0]);
    steps.gating(dx, [&] {
      with_halo([&]<int kHalo>() {
        steps.each<LocalNorm::backward<kHalo>>(dx->packs(), norm(), in[0]->rectified, in[0], dy, dx);
      });
    });
  }
};

// How a pooling reads the output of an LRN that is left to it.
struct NormalisedCells {
  LocalNorm norm;

  MARVIN_HOST_DEVICE StoredPack<StorageT> operator()(PackIn x, int pack, int column) const {
    return StoredPack<StorageT>::of(norm.normalised<Lrn::kUsualSize / 2>(x, pack, column));
  }
};

inline const Register<Lrn> kLrn{
    "LRN",
    {.doc = "Local response normalisation: x * (k + alpha * the mean square of neighbouring channels) ^ -beta."}};

}  // namespace marvin

// ==== layers/lstm_cell.hpp ===========================================================================================
// The arithmetic of an LSTM. A thread takes one unit of one stream through one time step, or through all.

namespace marvin {

// Rows are numbered t * streams + n. Grids have a column for each stored channel, so that padding gets its zeros.
struct LstmCell {
  enum Gate : std::uint8_t { kInput, kForget, kOutput, kCandidate, kGates };

  // What one batch hands to the next. Batch b reads slot b % 2 and writes the other, so it can be run again.
  struct State {
    ComputeT h;
    ComputeT c;
  };

  using Gates = Lanes<ComputeT, kGates>;

  Index length = 1;
  Index streams = 1;
  Index units = 1;

  // The time steps of one launch.
  struct Span {
    Index first;
    Index end;
  };

  MARVIN_HOST_DEVICE Index pitch() const { return round_up(units, kLanes); }
  MARVIN_HOST_DEVICE Index gate_pitch() const { return round_up(kGates * units, kLanes); }
  MARVIN_HOST_DEVICE Index gate_at(Index row, int gate, Index unit) const {
    return row * gate_pitch() + gate * units + unit;
  }

  // The recurrent product of a single step, which the launch before has made.
  struct MadeProduct {
    const LstmCell& lstm;
    Cell cell;
    const StorageT* result;

    MARVIN_HOST_DEVICE Gates to_gates(ComputeT /*recalled*/) const {
      return lstm.gates_of(cell.row, cell.column, result);
    }
    MARVIN_HOST_DEVICE ComputeT from_gates(const Gates& /*gradients*/) const {
      return cell.column < lstm.units ? widen(result[cell.row * lstm.pitch() + cell.column]) : 0;
    }
  };

  MARVIN_HOST_DEVICE Gates gates_of(Index row, Index unit, const StorageT* sums) const {
    Gates gates{};
    MARVIN_UNROLL
    for (int gate = 0; sums && unit < units && gate < kGates; ++gate)
      gates[gate] = widen(sums[gate_at(row, gate, unit)]);
    return gates;
  }

  MARVIN_HOST_DEVICE Index slot(Index batch, Cell cell) const {
    return (batch % 2 * streams + cell.row) * units + cell.column;
  }

  static MARVIN_HOST_DEVICE ComputeT sigmoid(ComputeT x) { return 1 / (1 + std::exp(-x)); }

  // `recalled` is each step's h of the step before, times its flag. `memory` is each step's c of the step before, and
  // then the last c.
  static MARVIN_HOST_DEVICE void resume(Cell cell, const LstmCell& self, const Index* batch, const State* carried,
                                        In flags, Out recalled, ComputeT* memory) {
    if (cell.column >= self.units) return recalled.put(cell.row, cell.column, 0, 0);
    const State state = carried[self.slot(*batch, cell)];
    recalled.put(cell.row, cell.column, 0, flags[cell.row] * state.h);
    memory[cell.row * self.units + cell.column] = state.c;
  }

  // `factor` is what a Product is made from. Threads beyond the units only take part in the products.
  template <class Product>
  static MARVIN_HOST_DEVICE void forward(Cell cell, const LstmCell& self, Span span, const StorageT* factor,
                                         const StorageT* from_input, const StorageT* from_static, In flags,
                                         Gates* saved, ComputeT* memory, StorageT* recalled, StorageT* output,
                                         const Index* batch, State* carried) {
    const Product product{self, cell, factor};
    const Index unit = cell.column;
    const bool real = unit < self.units;
    const Gates fixed = self.gates_of(cell.row, unit, from_static);
    Index row = span.first * self.streams + cell.row;
    ComputeT flag = real ? flags[row] : 0;
    ComputeT past = real ? widen(recalled[row * self.pitch() + unit]) : 0;
    ComputeT c = real ? memory[row * self.units + unit] : 0;
    for (Index t = span.first; t < span.end; ++t, row += self.streams) {
      const Index next = row + self.streams;
      const bool is_last = t + 1 == self.length;
      StorageT given[kGates] = {};  // On their way while the product is made.
      MARVIN_UNROLL
      for (int gate = 0; real && gate < kGates; ++gate) given[gate] = from_input[self.gate_at(row, gate, unit)];
      const ComputeT next_flag = real && !is_last ? flags[next] : 0;
      Gates gates = product.to_gates(past);
      ComputeT h = 0;
      if (real) {
        MARVIN_UNROLL
        for (int gate = 0; gate < kGates; ++gate) {
          const ComputeT sum = widen(given[gate]) + gates[gate] + fixed[gate];
          gates[gate] = gate == kCandidate ? std::tanh(sum) : sigmoid(sum);
        }
        c = flag * gates[kForget] * c + gates[kInput] * gates[kCandidate];
        h = gates[kOutput] * std::tanh(c);
        memory[next * self.units + unit] = c;
        if (saved) saved[row * self.units + unit] = gates;
        if (is_last) carried[self.slot(*batch + 1, cell)] = {h, c};
      }
      flag = next_flag;
      past = flag * h;
      if (unit >= self.pitch()) continue;
      output[row * self.pitch() + unit] = narrow(h);
      if (!is_last) recalled[next * self.pitch() + unit] = narrow(past);
    }
  }

  // `d_memory` comes from the step after the span. `d_sums` gets the gradient before the gates' activations.
  template <class Product>
  static MARVIN_HOST_DEVICE void backward(Cell cell, const LstmCell& self, Span span, const StorageT* factor, In flags,
                                          const Gates* saved, const ComputeT* memory, const StorageT* d_output,
                                          ComputeT* d_memory, StorageT* d_sums) {
    const Product product{self, cell, factor};
    const Index unit = cell.column;
    const bool real = unit < self.units;
    const bool goes_on = real && span.end < self.length;
    Index row = span.end * self.streams + cell.row;
    ComputeT next_flag = goes_on ? flags[row] : 0;
    ComputeT passed_back = goes_on ? d_memory[cell.row * self.units + unit] : 0;
    ComputeT c = real ? memory[row * self.units + unit] : 0;
    Gates d_gates{};
    for (Index t = span.end - 1; t >= span.first; --t) {
      row -= self.streams;
      const Gates gates = real ? saved[row * self.units + unit] : Gates{};
      const ComputeT c_before = real ? memory[row * self.units + unit] : 0;
      const StorageT d_h = real ? d_output[row * self.pitch() + unit] : StorageT{};
      const ComputeT flag = real ? flags[row] : 0;
      const ComputeT d_recalled = t + 1 < self.length ? product.from_gates(d_gates) : 0;
      for (Index channel = kGates * self.units; unit == self.units && channel < self.gate_pitch(); ++channel)
        d_sums[self.gate_at(row, 0, channel)] = StorageT{};
      if (!real) continue;

      const ComputeT squashed = std::tanh(c);
      const ComputeT dh = widen(d_h) + next_flag * d_recalled;
      const ComputeT dc = dh * gates[kOutput] * (1 - squashed * squashed) + passed_back;
      d_gates = {{dc * gates[kCandidate], dc * flag * c_before, dh * squashed, dc * gates[kInput]}};
      MARVIN_UNROLL
      for (int gate = 0; gate < kGates; ++gate) {
        const ComputeT y = gates[gate];
        d_gates[gate] *= gate == kCandidate ? 1 - y * y : y * (1 - y);
        d_sums[self.gate_at(row, gate, unit)] = narrow(d_gates[gate]);
      }
      passed_back = dc * flag * gates[kForget];
      next_flag = flag;
      c = c_before;
    }
    if (real) d_memory[cell.row * self.units + unit] = passed_back;
  }
};

}  // namespace marvin

// ==== layers/lstm_resident.hpp =======================================================================================
// A small LSTM's whole sequence in one launch, on Hopper. Streams do not depend on each other, so a block takes a few
// of them through all steps, with the recurrent weights in its registers.

namespace marvin::resident {

inline constexpr int kUnits = 128;  // At most.
inline constexpr int kStreams = 4;  // Of a block, at most. It has a thread for each of their units.
inline constexpr int kThreads = kStreams * kUnits;

// The weights are a square for each gate, and a warp keeps 32 rows of one. Every thread must take part in a product.
template <bool kTransposed>
class Product {
 public:
  using Gates = LstmCell::Gates;

  MARVIN_HOST_DEVICE Product([[maybe_unused]] const LstmCell& lstm, Cell /*cell*/,
                             [[maybe_unused]] const StorageT* weights) {
#if MARVIN_HAS_WARPGROUPS
    const auto units = static_cast<int>(lstm.units);
    const auto pitch = static_cast<int>(lstm.pitch());
    const StorageT* square = weights + gate() * units * pitch;
    MARVIN_UNROLL
    for (int i = 0; i < kLines * kParts; ++i) {
      const int row = row_of(i / kParts);
      const int first = first_term(i % kParts);
      uint4& pack = weights_[i / kParts][i % kParts] = {};
      if constexpr (kTransposed) {
        StorageT terms[kLanes];
        MARVIN_EACH_LANE(lane)
        terms[lane] = row < units && first + lane < units ? square[(first + lane) * pitch + row] : StorageT{};
        memcpy(&pack, terms, sizeof pack);
      } else if (row < units && first < units) {
        pack = *reinterpret_cast<const uint4*>(square + row * pitch + first);
      }
    }
#endif
  }

  MARVIN_HOST_DEVICE Gates to_gates(ComputeT recalled) const { return multiplied({{recalled}}); }

  MARVIN_HOST_DEVICE ComputeT from_gates(const Gates& gradients) const {
    const Gates parts = multiplied(gradients);
    return parts[0] + parts[1] + parts[2] + parts[3];
  }

 private:
  static constexpr int kLines = 4;  // The rows that a thread has terms of, eight apart.
  static constexpr int kParts = kUnits / 32;

  // Each square times its gate's vector. Forward, all take the first.
  MARVIN_HOST_DEVICE Gates multiplied(Gates own) const {
#if MARVIN_HAS_WARPGROUPS
    // The spare numbers keep the streams in different banks.
    __shared__ __align__(16) StorageT vectors[LstmCell::kGates][kStreams][kUnits + 32];
    __shared__ float results[LstmCell::kGates][kStreams][kUnits + 8];
    const int stream = threadIdx.x / kUnits;
    const int unit = threadIdx.x % kUnits;
    MARVIN_UNROLL
    for (int g = 0; g < (kTransposed ? LstmCell::kGates : 1); ++g) vectors[g][stream][unit] = narrow(own[g]);
    __syncthreads();

    float sums[kLines / 2][4] = {};
    const StorageT* vector = vectors[kTransposed ? gate() : 0][threadIdx.x / 4 % kStreams];
    MARVIN_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const uint4 terms = *reinterpret_cast<const uint4*>(vector + first_term(part));
      MARVIN_UNROLL
      for (int i = 0; i < kLines / 2; ++i)
        small::add_product(sums[i], weights_[2 * i][part], weights_[2 * i + 1][part], terms);
    }
    const int first_stream = threadIdx.x % 4 * 2;
    MARVIN_UNROLL
    for (int i = 0; i < 2 * kLines; ++i) {
      if (first_stream < kStreams) results[gate()][first_stream + i % 2][row_of(i / 2)] = sums[i / 4][i % 4];
    }
    __syncthreads();

    MARVIN_UNROLL
    for (int g = 0; g < LstmCell::kGates; ++g) own[g] = results[g][stream][unit];
#endif
    return own;
  }

#if MARVIN_HAS_WARPGROUPS
  static __device__ int gate() { return threadIdx.x / kUnits; }
  static __device__ int row_of(int line) { return threadIdx.x % kUnits / 32 * 32 + line * 8 + threadIdx.x % 32 / 4; }
  static __device__ int first_term(int part) { return part * 32 + threadIdx.x % 4 * kLanes; }

  uint4 weights_[kLines][kParts];
#endif
};

#ifdef __CUDACC__
template <class Kernel>
__global__ void __launch_bounds__(MARVIN_HAS_WARPGROUPS ? kThreads : 32, 1)
    run_streams([[maybe_unused]] Index streams, [[maybe_unused]] int per_block,
                [[maybe_unused]] const __grid_constant__ Kernel kernel) {
#if MARVIN_HAS_WARPGROUPS
  const int slot = threadIdx.x / kUnits;
  const Index stream = Index{blockIdx.x} * per_block + slot;
  await_inputs();
  kernel(Cell{stream, slot < per_block && stream < streams ? threadIdx.x % kUnits : INT32_MAX, 0});
#endif
}
#endif

// A launch of `kernel`, a pass of LstmCell with a Product, over all streams. Empty if this GPU or build has none.
template <class Kernel>
std::function<void(const Queue&, const Kernel&)> launcher([[maybe_unused]] const Device& device,
                                                          [[maybe_unused]] const LstmCell& lstm) {
#if defined(__CUDACC__) && (DATATYPE == 0 || DATATYPE == 3)
  if (hopper::is_available(device) && lstm.units <= kUnits && hopper::is_built(run_streams<Kernel>)) {
    const Index streams = lstm.streams;
    const auto per_block =
        static_cast<int>(lesser<Index>(divide_up(streams, device.properties().multiProcessorCount), kStreams));
    return [=](const Queue& queue, const Kernel& kernel) {
      run_streams<<<divide_up(streams, per_block), kThreads, 0, queue.stream>>>(streams, per_block, kernel);
      check_launch();
    };
  }
#endif
  return {};
}

}  // namespace marvin::resident

// ==== layers/lstm.hpp ================================================================================================
// LSTM: only the recurrent product is made step by step. Every other one covers all steps at once.

namespace marvin {

struct Lstm : Layer {
  enum Input : std::uint8_t { kData, kFlags, kStatic, kWeight, kBias, kStaticWeight, kRecurrentWeight };

  LstmCell cell;
  ParameterSettings weight_settings;
  ParameterSettings bias_settings{.filler = ParameterSettings::Filler::Constant, .lr_mult = 2};

  Value* carried = nullptr;
  Value* recalled = nullptr;
  Value* memory = nullptr;
  Value* saved = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add(
        "num_output", cell.units,
        {.doc = "Hidden units.", .min = 1, .max = double{kMaxAxis} / double{LstmCell::kGates}, .required = "4"});
    weight_settings.describe(attributes, "weight");
    bias_settings.describe(attributes, "bias");
    attributes.ignore({"debug_mode"});
  }

  Index rows() const { return cell.length * cell.streams; }
  Index gate_count() const { return LstmCell::kGates * cell.units; }
  Grid step_grid() const { return {cell.streams, out[0]->pitch}; }

  double flops() const override {
    const auto inputs = static_cast<double>(in[kData]->shape.count() + out[0]->shape.count() +
                                            (in[kStatic] ? in[kStatic]->shape.count() : 0));
    return 2 * inputs * static_cast<double>(gate_count());
  }

  void connect(Graph& graph) override {
    in.resize(kRecurrentWeight + 1);
    cell.length = in[kData]->shape.items();
    cell.streams = in[kData]->shape.channels();
    check_inputs();
    const auto as_rows = [&](Value* value, Index count) {
      return graph.derive(*this, {value}, Convert(Format::packed({count, value->shape.count() / count})));
    };
    const auto matrix = [&](const char* name, Index columns) {
      return graph.parameter(*this, {.suffix = name,
                                     .format = Linear::filters({gate_count(), columns}),
                                     .settings = weight_settings,
                                     .bare_name = true});
    };
    in[kData] = as_rows(in[kData], rows());
    in[kWeight] = matrix("x_transform.weight", in[kData]->shape.channels());
    in[kBias] = graph.parameter(*this, {.suffix = "x_transform.bias",
                                        .format = Format::packed({1, gate_count()}),
                                        .settings = bias_settings,
                                        .file_shape = {gate_count()},
                                        .bare_name = true});
    if (in[kStatic]) {
      in[kStatic] = as_rows(in[kStatic], cell.streams);
      in[kStaticWeight] = matrix("W_xc_x_static.weight", in[kStatic]->shape.channels());
    }
    in[kRecurrentWeight] = matrix("transform.weight", cell.units);
    out[0]->set(Format::packed({rows(), cell.units, 1}));
    out[0]->field.clear();
    carried = graph.model.shared(text("state/lstm/", +graph.phase, '/', entry->index, '/', share),
                                 Format::dense({2, cell.streams, cell.units, 2}, kCompute));
  }

  void check_inputs() const {
    const std::string sequence = text(quote(in[kData]->name), " is ", in[kData]->shape, ": ", cell.length, " steps of ",
                                      cell.streams, " streams");
    if (in[kFlags]->shape.count() != rows()) {
      fail("the flags ", quote(in[kFlags]->name), " are ", in[kFlags]->shape, ", but need one number per step and ",
           "stream, and ", sequence);
    }
    if (in[kStatic] && in[kStatic]->shape.items() != cell.streams) {
      fail("the static input ", quote(in[kStatic]->name), " is ", in[kStatic]->shape, ", but needs an item per ",
           "stream, and ", sequence);
    }
  }

  // The rows of one time step.
  Value* at_step(Steps& steps, Value* whole, Index t) const {
    const Format part = Format::packed(whole->shape.with(0, cell.streams));
    return steps.graph.part_of(whole, part, t * part.bytes());
  }

  static void multiply(Steps& steps, Unknown unknown, const OperandValues& values) {
    if (values.result(unknown))
      convolve(steps, unknown, {values.x->shape.items(), values.x->pitch, values.y->pitch}, values);
  }

  Value* gate_sums(Steps& steps, Index count) const { return steps.scratch(Format::packed({count, gate_count()})); }

  // False if the pass must go step by step.
  template <auto kPass, class... Arguments>
  bool add_whole_pass(Steps& steps, const Arguments&... arguments) const {
    const auto launch = resident::launcher<KernelFor<kPass>>(steps.graph.model.device, cell);
    if (!steps.fuses() || !launch) return false;
    const auto kernel = steps.bind<kPass>(cell, LstmCell::Span{0, cell.length}, in[kRecurrentWeight], arguments...);
    steps.add([=](const Queue& queue) { launch(queue, *kernel); }, true);
    return true;
  }

  template <class... Arguments>
  void recur_forward(Steps& steps, const Arguments&... arguments) const {
    if (add_whole_pass<LstmCell::forward<resident::Product<false>>>(steps, arguments...)) return;
    Value* from_past = gate_sums(steps, cell.streams);
    for (Index t = 0; t < cell.length; ++t) {
      multiply(steps, Unknown::Output, {at_step(steps, recalled, t), in[kRecurrentWeight], from_past});
      steps.each<LstmCell::forward<LstmCell::MadeProduct>>(step_grid(), cell, LstmCell::Span{t, t + 1}, from_past,
                                                           arguments...);
    }
  }

  template <class... Arguments>
  void recur_backward(Steps& steps, Value* d_sums, const Arguments&... arguments) const {
    if (add_whole_pass<LstmCell::backward<resident::Product<true>>>(steps, arguments..., d_sums)) return;
    Value* d_recalled = steps.scratch(Format::packed({cell.streams, cell.units}));
    for (Index t = cell.length - 1; t >= 0; --t) {
      steps.each<LstmCell::backward<LstmCell::MadeProduct>>(step_grid(), cell, LstmCell::Span{t, t + 1}, d_recalled,
                                                            arguments..., d_sums);
      if (t > 0) multiply(steps, Unknown::Input, {d_recalled, in[kRecurrentWeight], at_step(steps, d_sums, t)});
    }
  }

  void forward(Steps& steps) override {
    Value* from_input = gate_sums(steps, rows());
    Value* from_static = in[kStatic] ? gate_sums(steps, cell.streams) : nullptr;
    Value* clock = steps.graph.clock();
    recalled = steps.scratch(*out[0]);
    memory = steps.scratch(Format::dense({rows() + cell.streams, cell.units}, kCompute));
    if (out[0]->needs_gradient) saved = steps.scratch(Format::dense({rows(), gate_count()}, kCompute));

    multiply(steps, Unknown::Output, {in[kData], in[kWeight], from_input, in[kBias]});
    multiply(steps, Unknown::Output, {in[kStatic], in[kStaticWeight], from_static});
    steps.each<LstmCell::resume>(step_grid(), cell, clock, carried, in[kFlags], recalled, memory);
    recur_forward(steps, from_input, from_static, in[kFlags], saved, memory, recalled, out[0], clock, carried);
  }

  static MARVIN_HOST_DEVICE Pack term(Cell cell, PackIn values) { return values[cell]; }

  static void add_up_rows(Steps& steps, Value* values, Index count, Value* total) {
    const Grid grid{count, values->packs().count() / count};
    if (total) steps.sums(grid, steps.bind<term>(values), steps.bind<store_total>(total));
  }

  void backward(Steps& steps) override {
    Value* d_sums = gate_sums(steps, rows());
    Value* d_memory = steps.scratch(Format::dense({cell.streams, cell.units}, kCompute));
    recur_backward(steps, d_sums, in[kFlags], saved, memory, steps.gradient(out[0]), d_memory);
    Value* d_static_sums =
        steps.gradient(in[kStatic]) || steps.gradient(in[kStaticWeight]) ? gate_sums(steps, cell.streams) : nullptr;
    add_up_rows(steps, d_sums, cell.length, d_static_sums);

    steps.begin(this, "input gradient");
    multiply(steps, Unknown::Input, {steps.gradient(in[kData]), in[kWeight], d_sums});
    multiply(steps, Unknown::Input, {steps.gradient(in[kStatic]), in[kStaticWeight], d_static_sums});
    steps.begin(this, "weight gradient");
    add_up_rows(steps, d_sums, rows(), steps.gradient(in[kBias]));
    multiply(steps, Unknown::Filter, {in[kData], steps.gradient(in[kWeight]), d_sums});
    multiply(steps, Unknown::Filter, {recalled, steps.gradient(in[kRecurrentWeight]), d_sums});
    multiply(steps, Unknown::Filter, {in[kStatic], steps.gradient(in[kStaticWeight]), d_static_sums});
  }
};

inline const Register<Lstm> kLstm{
    "LSTM",
    {.doc = "Takes T steps of N streams as [T, N, ...]; flags [T, N, 1], where 0 starts a sequence and 1 continues it, "
            "also from the batch before; and an optional static input [N, ...]. The output is [T*N, num_output, 1]. "
            "Gradients stop at the start of a batch, and the flags get none.",
     .min_inputs = 2,
     .max_inputs = 3}};

}  // namespace marvin

// ==== layers/permute.hpp =============================================================================================
// Permute: puts the axes in another order.

namespace marvin {

struct Permute : StridedLayer {
  Shape order;

  void describe(Attributes& attributes) override {
    attributes.add("order", order,
                   {.doc = "For each axis of the output, the input's axis. 0 is the batch.",
                    .min = 0,
                    .required = "[0, 2, 3, 1]"});
  }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    Shape unchanged = input;
    std::iota(unchanged.begin(), unchanged.end(), 0);
    if (!std::is_permutation(order.begin(), order.end(), unchanged.begin(), unchanged.end())) {
      fail("\"order\" is ", order, "; for the input ", input, " it must hold each of 0..", input.rank() - 1, " once");
    }
    Shape shape;
    for (const Index axis : order) shape.push_back(input[axis]);
    out[0]->set(Format::dense(shape, in[0]->element));
    if (order != unchanged) out[0]->field.clear();
    if (order[0] != 0) out[0]->source = nullptr;
  }

  StridedCopy copy(std::size_t /*output*/) const override { return {*in[0], *out[0], {}, order}; }
};

inline const Register<Permute> kPermute{"Permute", {.doc = "Puts the axes in another order."}};

}  // namespace marvin

// ==== layers/placeholder_data.hpp ====================================================================================
// PlaceHolderData: a batch that a host program writes, or else a data set that --input or --shape supplies.

namespace marvin {

struct PlaceHolderData : DataLayer {
  Shape shape;
  std::string mean_file;

  // The memory that a host program writes. It outlasts every plan.
  static std::string key(Phase phase, const std::string& response) { return text("input/", +phase, '/', response); }

  void describe(Attributes& attributes) override {
    attributes.add("dim", shape,
                   {.doc = "The shape of a batch.", .min = 1, .max = kMaxAxis, .required = "[1, 3, 227, 227]"});
    attributes.add("file_mean", mean_file, {.doc = "For a host program. It is neither opened nor subtracted."});
  }

  Column open(Model& /*model*/, std::size_t output) override {
    fail("--input gives no file for its output ", quote(entry->out[output]));
  }

  void connect(Graph& graph) override {
    const Options& options = graph.model.options;
    const auto is_input = [&](const std::string& name) { return options.inputs.contains(name); };
    batch_size = shape.items();
    if (given_shape(options) || std::any_of(entry->out.begin(), entry->out.end(), is_input))
      return DataLayer::connect(graph);
    shape.check_limits();
    shape = shape.extended_to(2);
    for (std::size_t i = 0; i < out.size(); ++i) {
      if (!out[i]) continue;
      out[i]->set(Format::dense(i == 0 ? shape : Shape{batch_size}.extended_to(shape.rank())));
      out[i]->base = graph.model.shared(key(graph.data_phase, out[i]->name), *out[i]);
      out[i]->field.resize(shape.spatial().size());
    }
  }

  void forward(Steps& steps) override {
    if (source) DataLayer::forward(steps);
  }
};

inline const Register<PlaceHolderData> kPlaceHolderData{
    "PlaceHolderData",
    data_layer_type("A batch for a host program to write; zeros until then. Further outputs hold a number per item. "
                    "With --input it serves that file in batches of dim[0].",
                    Testing)};

}  // namespace marvin

// ==== layers/pooling_tiles.hpp =======================================================================================
// Max pooling over overlapping 3 by 3 windows. A thread takes a tile of them, so that it reads each cell once.

namespace marvin {

// How pooling reads its input, unless a layer before it is fused in.
struct PlainCells {
  MARVIN_HOST_DEVICE StoredPack<StorageT> operator()(PackIn x, int pack, int /*column*/) const {
    return x.stored(pack);
  }
};

struct PoolTiles {
  static constexpr int kSide = 3;
  static constexpr int kColumns = 2;
  using Winners = WinnersOf<std::uint8_t>;

  Window window;
  Extent tiles;
  int packs;

  static constexpr MARVIN_HOST_DEVICE int rows(int stride) { return stride == 1 ? 4 : 2; }

  static bool suits(const Window& w, Index packs) {
    const auto no_window_is_empty = [&](int axis) {
      return w.padding[axis] < kSide &&
             (w.output.size[axis] - 1) * w.stride[axis] - w.padding[axis] < w.input.size[axis];
    };
    return w.taps.shape() == Shape{1, kSide, kSide} && w.input.size[0] == 1 && w.padding[0] == 0 && w.stride[1] <= 2 &&
           w.stride[1] == w.stride[2] && no_window_is_empty(1) && no_window_is_empty(2) &&
           w.input.positions * packs <= INT32_MAX / 8;
  }

  static PoolTiles over(const Window& window, Index packs, Index height, Index width) {
    return {window, Extent({divide_up(height, rows(window.stride[1])), divide_up(width, kColumns)}),
            static_cast<int>(packs)};
  }
  static PoolTiles of_windows(const Window& w, Index packs) {
    return over(w, packs, w.output.size[1], w.output.size[2]);
  }
  static PoolTiles of_padded_cells(const Window& w, Index packs) {
    return over(w, packs, w.input.size[1] + w.padding[1], w.input.size[2] + w.padding[2]);
  }

  Grid grid(Index items) const { return {items * tiles.positions, packs}; }

  // The tap of a window that a cell is, counted from 1, or 0.
  static constexpr MARVIN_HOST_DEVICE int tap_at(int y, int x) {
    return y >= 0 && y < kSide && x >= 0 && x < kSide ? 1 + y * kSide + x : 0;
  }

  // A cell outside the input is read from the nearest inside, so that no load waits for a branch, and then lowered.
  template <int kStride, bool kNotesWinners, class Read>
  static MARVIN_HOST_DEVICE void find(Cell cell, const PoolTiles& self, const Read& read, bool gates, PackIn x,
                                      PackOut y, Winners* winners) {
    constexpr int kRows = rows(kStride);
    constexpr int kWidth = (kColumns - 1) * kStride + kSide;
    const Window& window = self.window;
    const Point tile = self.tiles.point(cell.row);
    const auto column = static_cast<int>(cell.column);
    const int top = tile.at[1] * kRows;
    const int left = tile.at[2] * kColumns;
    x.data += tile.item * window.input.positions * self.packs * kLanes;
    Pack lowest;
    MARVIN_EACH_LANE(lane) lowest[lane] = -static_cast<ComputeT>(INFINITY);

    Maximum<std::uint8_t> maxima[kRows * kColumns];
    MARVIN_UNROLL
    for (int i = 0; i < ((kRows - 1) * kStride + kSide) * kWidth; ++i) {
      const int down = top * kStride - window.padding[1] + i / kWidth;
      const int across = left * kStride - window.padding[2] + i % kWidth;
      const int line = lesser(greater(down, 0), window.input.size[1] - 1);
      const int place = lesser(greater(across, 0), window.input.size[2] - 1);
      StoredPack<StorageT> values = read(x, (line * window.input.size[2] + place) * self.packs + column, column);
      if (line != down || place != across) values = StoredPack<StorageT>::of(lowest);
      MARVIN_UNROLL
      for (int j = 0; j < kRows * kColumns; ++j) {
        const int tap = tap_at(i / kWidth - j / kColumns * kStride, i % kWidth - j % kColumns * kStride);
        if (tap > 0) tap == 1 ? maxima[j].start(values, tap) : maxima[j].take(values, tap);
      }
    }

    const Index first = window.output.row({tile.item, {0, top, left}}) * self.packs + column;
    MARVIN_UNROLL
    for (int j = 0; j < kRows * kColumns; ++j) {
      if (top + j / kColumns >= window.output.size[1] || left + j % kColumns >= window.output.size[2]) continue;
      const Index pack = first + (j / kColumns * window.output.size[2] + j % kColumns) * self.packs;
      PackOut{y.data}.put(pack, maxima[j].stored());
      if constexpr (kNotesWinners) winners[pack] = maxima[j].winners(gates);
    }
  }

  // Here the tiles are of cells, and each asks the windows that reach into it.
  template <int kStride>
  static MARVIN_HOST_DEVICE void collect(Cell cell, const PoolTiles& self, const Winners* winners, PackIn dy,
                                         PackOut dx) {
    constexpr int kRows = rows(kStride);
    constexpr int kBefore = (kSide - 1) / kStride;
    constexpr int kWidth = kBefore + kColumns / kStride;
    const Window& window = self.window;
    const Point tile = self.tiles.point(cell.row);
    const Index item = tile.item * window.output.positions * self.packs + cell.column;
    winners += item;
    dy.data += item * kLanes;

    Winnings<std::uint8_t> sums[kRows * kColumns];
    MARVIN_UNROLL
    for (int i = 0; i < (kBefore + kRows / kStride) * kWidth; ++i) {
      const int down = tile.at[1] * (kRows / kStride) + i / kWidth - kBefore;
      const int across = tile.at[2] * (kColumns / kStride) + i % kWidth - kBefore;
      const bool inside = window.output.holds(1, down) && window.output.holds(2, across);
      const int pack = (down * window.output.size[2] + across) * self.packs;
      const Winners found = inside ? winners[pack] : Winners{};
      const StoredPack<StorageT> values = inside ? dy.stored(pack) : StoredPack<StorageT>{};
      MARVIN_UNROLL
      for (int j = 0; j < kRows * kColumns; ++j) {
        const int tap =
            tap_at(j / kColumns - (i / kWidth - kBefore) * kStride, j % kColumns - (i % kWidth - kBefore) * kStride);
        if (tap > 0) sums[j].add(tap, found, values);
      }
    }

    const int top = tile.at[1] * kRows - window.padding[1];
    const int left = tile.at[2] * kColumns - window.padding[2];
    const Index first = window.input.row({tile.item, {0, top, left}}) * self.packs + cell.column;
    MARVIN_UNROLL
    for (int j = 0; j < kRows * kColumns; ++j) {
      if (window.input.holds(1, top + j / kColumns) && window.input.holds(2, left + j % kColumns))
        sums[j].put(dx, first + (j / kColumns * window.input.size[2] + j % kColumns) * self.packs);
    }
  }
};

}  // namespace marvin

// ==== layers/pooling_window.hpp ======================================================================================
// The cells of a pooling window, and the windows of a cell.

namespace marvin {

// A box of coordinates, from `first` up to but not including `end`.
struct Box {
  int first[kAxes];
  int end[kAxes];

  MARVIN_HOST_DEVICE bool is_empty() const { return first[0] >= end[0] || first[1] >= end[1] || first[2] >= end[2]; }

  // The real cells of one window.
  static MARVIN_HOST_DEVICE Box read_by(const Window& window, const Point& out) {
    Box box{};
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      box.first[axis] = greater(window.start(out, axis), 0);
      box.end[axis] = lesser<int>(window.start(out, axis) + window.taps.size[axis], window.input.size[axis]);
    }
    return box;
  }

  // The windows that hold one cell.
  static MARVIN_HOST_DEVICE Box covering(const Window& window, const Point& in) {
    Box box{};
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const AxisDivisor& stride = window.stride[axis];
      const int padded = in.at[axis] + window.padding[axis];
      box.first[axis] = stride.divide(greater(padded - window.taps.size[axis] + stride, 0)).quotient;
      box.end[axis] = lesser<int>(stride.divide(padded).quotient + 1, window.output.size[axis]);
    }
    return box;
  }
};

#define MARVIN_EACH_POINT(point, box, item)                                                \
  for (Point point{item, {(box).first[0]}}; (point).at[0] < (box).end[0]; ++(point).at[0]) \
    for ((point).at[1] = (box).first[1]; (point).at[1] < (box).end[1]; ++(point).at[1])    \
      for ((point).at[2] = (box).first[2]; (point).at[2] < (box).end[2]; ++(point).at[2])

}  // namespace marvin

// ==== layers/pooling_max.hpp =========================================================================================
// Max pooling. Forward notes where each maximum came from, so backward never reads the large input.

namespace marvin {

template <class Tap>
struct MaxPool {
  using Winners = WinnersOf<Tap>;

  static MARVIN_HOST_DEVICE int tap_number(const Window& window, const Point& out, const Point& in) {
    const auto along = [&](int axis) { return in.at[axis] - window.start(out, axis); };
    return 1 + (along(0) * window.taps.size[1] + along(1)) * window.taps.size[2] + along(2);
  }

  // A window of a common size is unrolled, so that its loads overlap; a tap outside the input repeats the nearest
  // inside. kSide 0 takes any window. With `gates`, a maximum that is not positive passes no gradient.
  template <int kDepth, int kSide>
  static MARVIN_HOST_DEVICE void find(Cell cell, const Window& window, int packs, bool gates,
                                      const StoredPack<StorageT>* x, PackOut y, Winners* winners) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    if (box.is_empty()) {
      if (winners) winners[cell] = {};
      return y.put(cell, Pack{});
    }
    x += out.item * window.input.positions * packs + cell.column;
    const Point first{0, {box.first[0], box.first[1], box.first[2]}};
    Maximum<Tap> maximum;
    maximum.start(x[window.input.row(first) * packs], tap_number(window, out, first));
    const auto take = [&](const Point& in) {
      maximum.take(x[window.input.row(in) * packs], tap_number(window, out, in));
    };
    if constexpr (kSide == 0) {
      MARVIN_EACH_POINT(in, box, 0) take(in);
    } else {
      const auto along = [&](int axis, int step) { return lesser(box.first[axis] + step, box.end[axis] - 1); };
      MARVIN_UNROLL
      for (int i = 1; i < kDepth * kSide * kSide; ++i)
        take({0, {along(0, i / kSide / kSide), along(1, i / kSide % kSide), along(2, i % kSide)}});
    }
    y.put(cell, maximum.stored());
    if (winners) winners[cell] = maximum.winners(gates);
  }

  // Each input cell asks the windows that hold it.
  static MARVIN_HOST_DEVICE void collect(Cell cell, const Window& window, int packs, const Winners* winners, PackIn dy,
                                         PackOut dx) {
    const Point in = window.input.point(cell.row);
    const Box box = Box::covering(window, in);
    Winnings<Tap> sum;
    MARVIN_EACH_POINT(out, box, in.item) {
      const Index pack = window.output.row(out) * packs + cell.column;
      sum.add(tap_number(window, out, in), winners[pack], dy.stored(pack));
    }
    sum.put(dx, cell);
  }

  // Windows that tile the input can each write their own cells.
  static MARVIN_HOST_DEVICE void hand_out(Cell cell, const Window& window, int packs, const Winners* winners, PackIn dy,
                                          PackOut dx) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    const Winners found = winners[cell];
    const StoredPack<StorageT> values = dy.stored(cell);
    MARVIN_EACH_POINT(in, box, out.item) {
      Winnings<Tap> won;
      won.add(tap_number(window, out, in), found, values);
      won.put(dx, window.input.row(in) * packs + cell.column);
    }
  }

  static MARVIN_HOST_DEVICE Pack passed_on(Cell cell, const Winners* winners, PackIn dy) {
    const Winners found = winners[cell];
    Pack values = dy[cell];
    MARVIN_EACH_LANE(lane) values[lane] = found[lane] != 0 ? values[lane] : 0;
    return values;
  }

  template <int kDepth, int kSide>
  static void find_with(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    steps.each<find<kDepth, kSide>>(y->packs(), window, y->packs().columns, x->rectified, x, y, winners);
  }

  template <int kStride, class Read>
  static void find_in_tiles(Steps& steps, const Window& window, Read read, Value* x, Value* y, Value* winners) {
    const auto tiles = PoolTiles::of_windows(window, y->packs().columns);
    const Grid grid = tiles.grid(y->shape.items());
    const bool gates = x->rectified && std::is_same_v<Read, PlainCells>;
    winners ? steps.each<PoolTiles::find<kStride, true, Read>>(grid, tiles, read, gates, x, y, winners)
            : steps.each<PoolTiles::find<kStride, false, Read>>(grid, tiles, read, gates, x, y, winners);
  }

  static void find_fastest(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    if constexpr (sizeof(Tap) == 1) {
      if (const auto* lrn = producer_of<Lrn>(x); lrn && lrn->is_left_to_pooling)
        return find_in_tiles<2>(steps, window, NormalisedCells{lrn->norm()}, lrn->in[0], y, winners);
      if (PoolTiles::suits(window, x->packs().columns))
        return (window.stride[1] == 1 ? find_in_tiles<1, PlainCells> : find_in_tiles<2, PlainCells>)(steps, window, {},
                                                                                                     x, y, winners);
      offer_pooling(steps, window, x, y, winners);
      if (window.taps.shape() == Shape{1, 2, 2}) return find_with<1, 2>(steps, window, x, y, winners);
      if (window.taps.shape() == Shape{2, 2, 2}) return find_with<2, 2>(steps, window, x, y, winners);
    }
    find_with<0, 0>(steps, window, x, y, winners);
  }

  // Returns the winners, if backward needs them.
  static Value* forward(Steps& steps, const Window& window, Value* x, Value* y) {
    Value* winners = x->needs_gradient ? steps.scratch(Format::array<Winners>(y->packs().count())) : nullptr;
    find_fastest(steps, window, x, y, winners);
    return winners;
  }

  static void backward(Steps& steps, const Window& window, Value* x, Value* y, Value* winners) {
    Value* dy = steps.gradient(y);
    Value* dx = steps.gradient(x);
    const Index packs = x->packs().columns;
    bool tiles = true;
    for (int axis = 0; axis < kAxes; ++axis) {
      const int step = window.stride[axis];
      tiles &= step == window.taps.size[axis] &&
               window.output.size[axis] * step - window.padding[axis] >= window.input.size[axis];
    }
    steps.gating(dx, [&] {
      if (tiles) return steps.each<hand_out>(y->packs(), window, packs, winners, dy, dx);
      if (PoolTiles::suits(window, packs)) {
        const auto cells = PoolTiles::of_padded_cells(window, packs);
        const Grid grid = cells.grid(x->shape.items());
        return window.stride[1] == 1 ? steps.each<PoolTiles::collect<1>>(grid, cells, winners, dy, dx)
                                     : steps.each<PoolTiles::collect<2>>(grid, cells, winners, dy, dx);
      }
      steps.each<collect>(x->packs(), window, packs, winners, dy, dx);
    });
    // The pooled gradient has the same sum, and is several times smaller.
    if (Value* bias = bias_gradient_behind(steps, x))
      steps.sums<4>(y->packs(), steps.bind<passed_on>(winners, dy), steps.bind<store_total>(bias));
  }
};

}  // namespace marvin

// ==== layers/pooling.hpp =============================================================================================
// Pooling: the maximum or the mean of each window.

namespace marvin {

struct Pooling : Layer {
  enum class Mode : std::uint8_t { Max, AverageInclude, AverageExclude };
  enum class Rounding : std::uint8_t { Up, Down };

  Mode mode = Mode::Max;
  Rounding rounding = Rounding::Up;
  bool global = false;
  WindowSettings settings{.stride = {}};

  Window window;
  Value* winners = nullptr;

  void describe(Attributes& attributes) override {
    constexpr double kMax = WindowSettings::kLargest;
    attributes.choose("mode", mode, {"max", "average_include", "average_exclude"},
                      {.doc = "The averages differ in whether padding counts."});
    attributes.add("global", global, {.doc = "One window over the whole input.", .alias = "global_pooling"});
    attributes.add("window", settings.size,
                   {.doc = "The size per spatial axis, unless global.",
                    .min = 1,
                    .max = kMax,
                    .required = global ? nullptr : "[2, 2]"});
    attributes.add("stride", settings.stride,
                   {.doc = "The step between windows; the window by default.", .min = 1, .max = kMax});
    attributes.add("padding", settings.padding, {.doc = "Cells on both sides of each axis.", .min = 0, .max = kMax});
    attributes.choose("rounding", rounding, {"ceil", "floor"},
                      {.doc = "Of the output size. PyTorch's default is floor."});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& /*graph*/) override {
    using Sizing = WindowSettings::Sizing;
    const Shape& input = in[0]->shape;
    if (global) settings = {.size = input.spatial()};
    if (settings.stride.empty()) settings.stride = settings.size;
    window = settings.over(input.spatial(), rounding == Rounding::Up ? Sizing::RoundUp : Sizing::RoundDown);
    out[0]->set(Format::packed({input.items(), input.channels(), window.output.shape(input.rank() - 2)}));
    out[0]->field = field_through(window, in[0]->field);
  }

  // Padding may count. The overhang that rounding up adds never does.
  static MARVIN_HOST_DEVICE ComputeT share_of_one_cell(const Window& window, const Point& out, Mode mode) {
    int cells = 1;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int border = mode == Mode::AverageInclude ? window.padding[axis] : 0;
      const int start = window.start(out, axis);
      cells *= greater(
          0, lesser(start + window.taps.size[axis], window.input.size[axis] + border) - greater(start, -border));
    }
    return 1 / static_cast<ComputeT>(greater(cells, 1));
  }

  static MARVIN_HOST_DEVICE void average(Cell cell, const Window& window, Index packs, Mode mode, PackIn x, PackOut y) {
    const Point out = window.output.point(cell.row);
    const Box box = Box::read_by(window, out);
    Pack sum{};
    MARVIN_EACH_POINT(in, box, out.item) sum += x[window.input.row(in) * packs + cell.column];
    y.put(cell, sum * share_of_one_cell(window, out, mode));
  }

  static MARVIN_HOST_DEVICE void spread(Cell cell, const Window& window, Index packs, Mode mode, PackIn dy,
                                        PackOut dx) {
    const Point in = window.input.point(cell.row);
    const Box box = Box::covering(window, in);
    Pack sum{};
    MARVIN_EACH_POINT(out, box, in.item) {
      sum += dy[window.output.row(out) * packs + cell.column] * share_of_one_cell(window, out, mode);
    }
    dx.put(cell, sum);
  }

  // A column for each item and pack, so that many threads share one window.
  static MARVIN_HOST_DEVICE Pack of_item(Cell cell, Divisor packs, Index positions, PackIn x) {
    const auto [item, column] = packs.divide(cell.column);
    return x[(item * positions + cell.row) * packs + column];
  }

  static MARVIN_HOST_DEVICE void store_mean(const Summed<Pack>& sum, ComputeT share, PackOut y) {
    y.put(sum.column, sum.total * share);
  }

  static MARVIN_HOST_DEVICE void spread_evenly(Cell cell, Divisor positions, Index packs, ComputeT share, PackIn dy,
                                               PackOut dx) {
    dx.put(cell, dy[positions.divide(cell.row).quotient * packs + cell.column] * share);
  }

  bool is_global_mean() const {
    return mode != Mode::Max && window.output.positions == 1 && window.taps.shape() == window.input.shape() &&
           Shape(window.padding, window.padding + kAxes) == Shape{0, 0, 0};
  }

  bool has_few_taps() const { return window.taps.positions <= UINT8_MAX; }

  void forward(Steps& steps) override {
    if (is_global_mean()) {
      const Index positions = window.input.positions;
      steps.sums<4>({positions, out[0]->packs().count()}, steps.bind<of_item>(in[0]->packs().columns, positions, in[0]),
                    steps.bind<store_mean>(1 / static_cast<double>(positions), out[0]));
    } else if (mode != Mode::Max) {
      steps.each<average>(out[0]->packs(), window, out[0]->packs().columns, mode, in[0], out[0]);
    } else {
      winners = has_few_taps() ? MaxPool<std::uint8_t>::forward(steps, window, in[0], out[0])
                               : MaxPool<int>::forward(steps, window, in[0], out[0]);
    }
  }

  void backward(Steps& steps) override {
    if (is_global_mean()) {
      steps.each<spread_evenly>(in[0]->packs(), window.input.positions, in[0]->packs().columns,
                                1 / static_cast<double>(window.input.positions), steps.gradient(out[0]),
                                steps.gradient(in[0]));
    } else if (mode != Mode::Max) {
      steps.each<spread>(in[0]->packs(), window, in[0]->packs().columns, mode, steps.gradient(out[0]),
                         steps.gradient(in[0]));
    } else {
      (has_few_taps() ? MaxPool<std::uint8_t>::backward : MaxPool<int>::backward)(steps, window, in[0], out[0],
                                                                                  winners);
    }
  }
};

inline const Register<Pooling> kPooling{
    "Pooling",
    {.doc = "The maximum or mean of each window, over 1, 2 or 3 spatial axes. A window with no real cell gives 0."}};

}  // namespace marvin

// ==== layers/reshape.hpp =============================================================================================
// Reshape: the same numbers in the same order, under another shape.

namespace marvin {

struct Reshape : Layer {
  static constexpr Index kInferred = -1;

  Shape shape;

  void describe(Attributes& attributes) override {
    attributes.add("shape", shape,
                   {.doc = "Every axis, the batch included. 0 copies the input's size; one -1 takes what is left.",
                    .min = kInferred,
                    .max = kMaxAxis,
                    .required = "[0, -1, 1, 1]"});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }

  Shape resolved(const Shape& input) const {
    if (std::count(shape.begin(), shape.end(), kInferred) > 1) fail("\"shape\" ", shape, " has more than one -1");
    Shape sizes = shape;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] == 0 && axis >= input.rank()) {
        fail("\"shape\" ", shape, " copies axis ", axis, ", which the input ", input, " does not have");
      }
      sizes[axis] = shape[axis] == 0 ? input[axis] : std::abs(shape[axis]);
    }
    sizes.check_limits();
    const auto inferred = std::find(shape.begin(), shape.end(), kInferred);
    if (inferred != shape.end()) sizes[inferred - shape.begin()] = input.count() / sizes.count();
    if (sizes.count() != input.count()) {
      fail("\"shape\" ", shape, " does not fit the ", input.count(), " elements of the input ", input);
    }
    return sizes;
  }

  void connect(Graph& /*graph*/) override {
    out[0]->set(Format::dense(resolved(in[0]->shape), in[0]->element));
    if (out[0]->shape != in[0]->shape) out[0]->field.clear();
  }

  void forward(Steps& steps) override { Convert::move(steps, in[0], out[0]); }
  void backward(Steps& steps) override { Convert::move(steps, steps.gradient(out[0]), steps.gradient(in[0])); }
};

inline const Register<Reshape> kReshape{"Reshape", {.doc = "Changes the shape, and keeps the order of the numbers."}};

}  // namespace marvin

// ==== layers/roi_pooling.hpp =========================================================================================
// ROIPooling: max-pools boxes of any size to one size.

namespace marvin {

struct RoiPooling : Layer {
  struct Sizes {
    Extent input;
    Extent pooled;
    Index packs;
  };

  // A box in the cells of the features, cut into bins.
  struct Region {
    int item = 0;
    int corner[kAxes] = {0, 0, 0};
    ComputeT bin[kAxes] = {1, 1, 1};
    int limit[kAxes] = {1, 1, 1};  // Where its last bin ends.

    MARVIN_HOST_DEVICE int first(int axis, int q) const {
      return corner[axis] + static_cast<int>(std::floor(static_cast<ComputeT>(q) * bin[axis]));
    }

    MARVIN_HOST_DEVICE int end(int axis, int q) const {
      return corner[axis] + static_cast<int>(std::ceil(static_cast<ComputeT>(q + 1) * bin[axis]));
    }

    MARVIN_HOST_DEVICE bool holds(const Point& in) const {
      bool inside = in.item == item;
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis)
        inside = inside && in.at[axis] >= corner[axis] && in.at[axis] < limit[axis];
      return inside;
    }

    MARVIN_HOST_DEVICE Box cells_of(const Point& out, const Extent& input) const {
      Box box{};
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        box.first[axis] = greater(first(axis, out.at[axis]), 0);
        box.end[axis] = lesser<int>(end(axis, out.at[axis]), input.size[axis]);
      }
      return box;
    }

    MARVIN_HOST_DEVICE Box bins_holding(const Point& in, const Extent& pooled) const {
      Box box{};
      MARVIN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        for (int q = 0; q < pooled.size[axis]; ++q) {
          box.first[axis] += end(axis, q) <= in.at[axis];
          box.end[axis] += first(axis, q) <= in.at[axis];
        }
      }
      return box;
    }
  };

  // The position that each maximum came from, counted from 1. Zero passes no gradient.
  struct alignas(16) Winners : Lanes<int, kLanes> {};

  Shape shape;
  ComputeT spatial_scale = 1;

  Sizes sizes{};
  Value* regions = nullptr;
  Value* winners = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add("shape", shape,
                   {.doc = "The pooled size of each spatial axis.", .min = 1, .max = 1 << 16, .required = "[2, 3]"});
    attributes.add("spatial_scale", spatial_scale,
                   {.doc = "Turns the boxes' coordinates into cells of the features.", .min = 0, .required = "0.5"});
  }

  Layout wants(std::size_t i) const override { return i == 0 ? Layout::Packed : Layout::Dense; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    const Shape& boxes = in[1]->shape;
    if (shape.rank() != input.spatial().rank()) {
      fail("\"shape\" is ", shape, ", but the input ", input, " has ", input.spatial().rank(), " spatial axes");
    }
    if (boxes.item_size() != 1 + 2 * shape.rank()) {
      fail("the boxes ", quote(in[1]->name), " are ", boxes, "; each needs ", 1 + 2 * shape.rank(),
           " values: an item, then a first and a last cell for each spatial axis");
    }
    out[0]->set(Format::packed({boxes.items(), input.channels(), shape}));
    out[0]->source = in[1]->source;
    out[0]->field.clear();
    sizes = {Extent(input.spatial()), Extent(shape), out[0]->pitch / kLanes};
  }

  static MARVIN_HOST_DEVICE void locate(Index box, const Extent& pooled, int rank, Index items, ComputeT scale,
                                        In boxes, Region* regions, Fault bad_item, Fault bad_coordinate) {
    Index next = box * (1 + 2 * rank);
    const double item = boxes[next++];
    const bool exists = item > -1 && item < static_cast<double>(items);
    if (!exists) bad_item.report(item);
    Region region{exists ? static_cast<int>(item) : 0};
    for (int axis = kAxes - rank; axis < kAxes; ++axis) {
      region.corner[axis] = cell_at(boxes[next++], scale, bad_coordinate);
      const int length = greater(cell_at(boxes[next++], scale, bad_coordinate) - region.corner[axis] + 1, 1);
      region.bin[axis] = static_cast<ComputeT>(length) / static_cast<ComputeT>(pooled.size[axis]);
      region.limit[axis] = region.end(axis, pooled.size[axis] - 1);
    }
    regions[box] = region;
  }

  static MARVIN_HOST_DEVICE int cell_at(ComputeT coordinate, ComputeT scale, Fault bad_coordinate) {
    constexpr ComputeT kFarthest = 1 << 29;  // Keeps the sums of coordinates within an int.
    const ComputeT cell = std::round(coordinate * scale);
    if (std::abs(cell) <= kFarthest) return static_cast<int>(cell);
    bad_coordinate.report(coordinate);
    return 0;
  }

  static MARVIN_HOST_DEVICE int position_number(const Extent& input, Point in) {
    in.item = 0;
    return 1 + static_cast<int>(input.row(in));
  }

  static MARVIN_HOST_DEVICE void maximum(Cell cell, const Sizes& sizes, const Region* regions, PackIn x, PackOut y,
                                         Winners* winners) {
    const Point out = sizes.pooled.point(cell.row);
    const Region region = regions[out.item];
    const Box box = region.cells_of(out, sizes.input);
    Pack best{};
    Winners found{};
    MARVIN_EACH_POINT(in, box, region.item) {
      const Pack values = x[sizes.input.row(in) * sizes.packs + cell.column];
      const int position = position_number(sizes.input, in);
      MARVIN_EACH_LANE(lane) {
        const bool wins = found[lane] == 0 || values[lane] > best[lane] || values[lane] != values[lane];
        if (wins) best[lane] = values[lane], found[lane] = position;
      }
    }
    y.put(cell, best);
    if (winners) winners[cell] = found;
  }

  // Boxes overlap, so each cell gathers from all of them: the sum is repeatable, as atomic additions would not be.
  static MARVIN_HOST_DEVICE void to_winners(Cell cell, const Sizes& sizes, Index boxes, const Region* regions,
                                            const Winners* winners, PackIn dy, PackOut dx) {
    const Point in = sizes.input.point(cell.row);
    const int position = position_number(sizes.input, in);
    Pack sum{};
    for (Index box = 0; box < boxes; ++box) {
      if (!regions[box].holds(in)) continue;
      const Box bins = regions[box].bins_holding(in, sizes.pooled);
      MARVIN_EACH_POINT(out, bins, box) {
        const Index at = sizes.pooled.row(out) * sizes.packs + cell.column;
        const Winners found = winners[at];
        const Pack values = dy[at];
        MARVIN_EACH_LANE(lane) sum[lane] += found[lane] == position ? values[lane] : 0;
      }
    }
    dx.put(cell, sum);
  }

  void forward(Steps& steps) override {
    const Index boxes = in[1]->shape.items();
    const Index items = in[0]->shape.items();
    regions = steps.scratch(Format::array<Region>(boxes));
    steps.each<locate>(
        {boxes}, sizes.pooled, shape.rank(), items, spatial_scale, in[1], regions,
        text("a box in ", Origin(in[1]).name(), " names item {}, outside the batch's 0..", items - 1),
        text("a box in ", Origin(in[1]).name(), " has the coordinate {}, which is too large or not a number"));
    if (in[0]->needs_gradient) winners = steps.scratch(Format::array<Winners>(out[0]->packs().count()));
    steps.each<maximum>(out[0]->packs(), sizes, regions, in[0], out[0], winners);
  }

  void backward(Steps& steps) override {
    Value* dx = steps.gradient(in[0]);
    if (dx)
      steps.each<to_winners>(dx->packs(), sizes, in[1]->shape.items(), regions, winners, steps.gradient(out[0]), dx);
  }
};

inline const Register<RoiPooling> kRoiPooling{
    "ROIPooling",
    {.doc = "Takes features and boxes, and max-pools each box to one size. A box is an item of the batch, then the "
            "first and last cell of each spatial axis: [item, h0, h1, w0, w1] in 2D. An empty bin gives 0.",
     .min_inputs = 2,
     .max_inputs = 2}};

}  // namespace marvin

// ==== layers/sequence_generation.hpp =================================================================================
// SequenceGeneration: feeds a net the symbol that it has just found likeliest, and prints the text.

namespace marvin {

struct SequenceGeneration : Layer {
  struct Printer : Feed {
    Model& model;
    const SequenceGeneration& layer;

    Printer(Model& owner, const SequenceGeneration& generation) : model(owner), layer(generation) {}

    void after_batch(Index batch) override {
      const auto letter = static_cast<char>(static_cast<int>(layer.letters[fetch<Index>(model.device, *layer.chosen)]));
      model.console().result(text(letter, (batch + 1) % layer.length == 0 ? "\n" : ""));
    }
  };

  std::string letters_file;
  Index length = 1;
  Index first_symbol = 0;
  std::string result;

  Record letters;
  Source* source = nullptr;
  Value* chosen = nullptr;

  void describe(Attributes& attributes) override {
    attributes.add("map2char", letters_file,
                   {.doc = "A file with the character of each symbol.", .required = "\"map2char.tensor\""});
    attributes.add("length", length, {.doc = "The symbols to generate.", .min = 1, .required = "1000"});
    attributes.add("seed", first_symbol, {.doc = "The number of the first symbol.", .min = 0, .required = "0"});
    attributes.add("result", result, {.doc = "The response that scores the next symbol.", .required = "\"prob\""});
    attributes.ignore({"temperature", "random"});
  }

  Names feedback() const override { return {result}; }

  void connect(Graph& graph) override {
    const Options& options = graph.model.options;
    if (out.size() != 2) fail("it takes two outputs, the symbol and the flag, but \"out\" has ", out.size());
    if (options.inputs.contains(entry->out[0]) || options.inputs.contains(entry->out[1]))
      fail("its outputs come from the net, so --input cannot replace them");
    if (options.shapes.contains(entry->out[0])) {
      letters.shape = options.shapes.at(entry->out[0]);
    } else {
      letters = read_tensor(graph.model.file.locate(letters_file));
      if (about(letters.element).size != 1)
        fail(quote(letters_file), " holds ", about(letters.element).name, " numbers, not characters");
      graph.feeds.push_back(std::make_unique<Printer>(graph.model, *this));
    }
    const Index symbols = letters.shape.count();
    if (first_symbol >= symbols) fail("\"seed\" is ", first_symbol, ", but there are only ", symbols, " symbols");
    source = &graph.sources.emplace_back(Source{entry, length, 1, graph.add_value(Format::array<Index>(1))});
    chosen = graph.lasting(Format::array<Index>(1));
    for (const int i : {0, 1}) {
      if (!out[i]) continue;
      out[i]->set(Format::dense({1, 1, i == 0 ? symbols : 1}));
      out[i]->source = source;
    }
  }

  // The lowest number among equals.
  static MARVIN_HOST_DEVICE Index likeliest(const Team& team, In scores, Index symbols) {
    Index best = 0;
    for (Index i = team.member; i < symbols; i += team.size) best = scores[i] > scores[best] ? i : best;
    const ComputeT score = scores[best];
    return -team.max(score == team.max(score) ? -best : 1 - symbols);
  }

  static MARVIN_HOST_DEVICE void choose(Team team, Index symbols, Index first, Index length, const Index* batch,
                                        In scores, Out one_hot, Out flag, Index* chosen, Index* real_items) {
    const bool continues = *batch % length != 0;
    const Index symbol = continues ? likeliest(team, scores, symbols) : first;
    for (Index i = team.member; one_hot && i < symbols; i += team.size) one_hot.put(i, i == symbol);
    if (team.member != 0) return;
    if (flag) flag.put(0, continues);
    *chosen = symbol;
    *real_items = 1;
  }

  void forward(Steps& steps) override {
    Value* scores = steps.graph.kept.at(result);
    const Index symbols = letters.shape.count();
    if (scores->shape.count() < symbols)
      fail("the result ", quote(result), " is ", scores->shape, ", too few scores for ", symbols, " symbols");
    steps.teams<choose>({1, symbols}, symbols, first_symbol, length, steps.graph.clock(), scores, out[0], out[1],
                        chosen, source->real_items);
  }
};

inline const Register<SequenceGeneration> kSequenceGeneration{
    "SequenceGeneration",
    data_layer_type("Generates text greedily and prints it. Its outputs suit an LSTM: the last symbol, one-hot as "
                    "[1, 1, symbols], and a flag that is 0 at the first step.",
                    TrainingTesting)};

}  // namespace marvin

// ==== layers/slice.hpp ===============================================================================================
// Slice: cuts one input into consecutive parts.

namespace marvin {

struct Slice : StridedLayer {
  int axis = 1;
  Shape sizes;
  std::vector<Shape> starts;

  void describe(Attributes& attributes) override {
    attributes.add("axis", axis, {.doc = "The axis to cut: 0 is the batch, 1 the channels.", .min = 0});
    attributes.add("sizes", sizes,
                   {.doc = "Each output's size along it. Equal parts by default.", .min = 1, .max = kMaxAxis});
  }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    const Index parts = std::ssize(out);
    if (axis >= input.rank()) fail("\"axis\" is ", axis, ", but the input ", input, " has ", input.rank(), " axes");
    if (sizes.empty() && input[axis] % parts != 0) {
      fail("axis ", axis, " of the input ", input, " has no ", parts, " equal parts; give \"sizes\"");
    }
    if (sizes.empty()) sizes.assign(parts, input[axis] / parts);
    if (sizes.rank() != parts) fail("\"sizes\" is ", sizes, ", but it has ", parts, " outputs");
    if (std::accumulate(sizes.begin(), sizes.end(), Index{0}) != input[axis]) {
      fail("\"sizes\" ", sizes, " must add up to ", input[axis], ", the size of axis ", axis, " of the input ", input);
    }
    Shape start;
    start.resize(input.rank());
    for (Index i = 0; i < parts; start[axis] += sizes[i++]) {
      connect_block(*out[i], input.with(axis, sizes[i]), starts.emplace_back(start));
      if (axis == 0 && parts > 1) out[i]->source = nullptr, out[i]->field.clear();  // Its rows are not the batch's.
    }
  }

  StridedCopy copy(std::size_t output) const override { return {*in[0], *out[output], starts[output]}; }
};

inline const Register<Slice> kSlice{
    "Slice",
    {.doc = "Cuts its input along one axis, into one part for each output.", .outputs = LayerType::Outputs::Many}};

}  // namespace marvin

// ==== layers/upsample.hpp ============================================================================================
// Upsample: enlarges the spatial axes by whole factors.

namespace marvin {

struct Upsample : Layer {
  enum class Mode : std::uint8_t { Nearest, Linear };

  Mode mode = Mode::Nearest;
  Shape scale{2};
  Window window;  // Slides over the large tensor: each window holds the cells that one small cell contributes to.

  void describe(Attributes& attributes) override {
    attributes.choose("mode", mode, {"nearest", "linear"},
                      {.doc = "Linear interpolates between cell centres, as PyTorch's align_corners=False does."});
    attributes.add("scale", scale,
                   {.doc = "A whole factor for each spatial axis, or one for all.", .min = 1, .max = 512});
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    const Shape spatial = input.spatial();
    if (scale.rank() != 1 && scale.rank() != spatial.rank()) {
      fail("\"scale\" is ", scale, ", but the input has ", spatial.rank(), " spatial axes: ", spatial);
    }
    WindowSettings settings{.stride = scale, .padding = {}};
    for (const Index factor : scale) {
      settings.padding.push_back(mode == Mode::Linear ? factor / 2 : 0);
      settings.size.push_back(factor + 2 * settings.padding.back());
    }
    window = settings.over(spatial, WindowSettings::Sizing::Transposed);
    out[0]->set(Format::packed({input.items(), input.channels(), window.input.shape(spatial.rank())}));
    out[0]->field.clear();
  }

  // Falls linearly with the distance between the cells' centres. Beyond the outermost centres it stays 1.
  static MARVIN_HOST_DEVICE ComputeT weight(const Window& window, const Point& small, const Point& large) {
    ComputeT product = 1;
    ComputeT peak = 1;
    MARVIN_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const int factor = window.stride[axis];
      const int half_cells = 2 * (large.at[axis] - small.at[axis] * factor) + 1 - factor;
      const bool outermost = small.at[axis] == (half_cells < 0 ? 0 : window.output.size[axis] - 1);
      product *= static_cast<ComputeT>(2 * factor - (outermost ? 0 : greater(half_cells, -half_cells)));
      peak *= static_cast<ComputeT>(2 * factor);
    }
    return product * (1 / peak);
  }

  static MARVIN_HOST_DEVICE void enlarge(Cell cell, const Window& window, Index packs, Mode mode, PackIn x, PackOut y) {
    const Point large = window.input.point(cell.row);
    const Box box = Box::covering(window, large);
    Pack sum{};
    MARVIN_EACH_POINT(small, box, large.item) {
      sum +=
          x[window.output.row(small) * packs + cell.column] * (mode == Mode::Linear ? weight(window, small, large) : 1);
    }
    y.put(cell, sum);
  }

  static MARVIN_HOST_DEVICE void collect(Cell cell, const Window& window, Index packs, Mode mode, PackIn dy,
                                         PackOut dx) {
    const Point small = window.output.point(cell.row);
    const Box box = Box::read_by(window, small);
    Pack sum{};
    MARVIN_EACH_POINT(large, box, small.item) {
      sum +=
          dy[window.input.row(large) * packs + cell.column] * (mode == Mode::Linear ? weight(window, small, large) : 1);
    }
    dx.put(cell, sum);
  }

  void forward(Steps& steps) override {
    steps.each<enlarge>(out[0]->packs(), window, out[0]->packs().columns, mode, in[0], out[0]);
  }

  void backward(Steps& steps) override {
    steps.each<collect>(in[0]->packs(), window, in[0]->packs().columns, mode, steps.gradient(out[0]),
                        steps.gradient(in[0]));
  }
};

inline const Register<Upsample> kUpsample{"Upsample", {.doc = "Enlarges 1, 2 or 3 spatial axes by whole factors."}};

}  // namespace marvin

// ==== graph/weights.hpp ==============================================================================================
// Filling, loading and saving the parameters of a net.

namespace marvin {

inline void fill_weights(Model& model) {
  for (const auto& [key, parameter] : model.parameters) {
    parameter.fill(model.device, model.random(*parameter.layer, parameter.suffix));
  }
  ++model.weights_version;
}

// Layers of one type and name, and LSTMs in the original's files, give their records the same names. When a file has
// one for each, the k-th belongs to the k-th layer. Otherwise the last that fits wins.
class RecordFinder {
 public:
  RecordFinder(const Model& model, const std::vector<Record>& records) {
    for (const Record& record : records) by_name_[record.name].push_back(&record);
    for (const LayerEntry& layer : model.file.layers()) {
      namesakes_[{layer.type, layer.name}].push_back(&layer);
      of_type_[layer.type].push_back(&layer);
    }
    for (const auto& [key, parameter] : model.parameters) with_suffix_[parameter.suffix].push_back(parameter.layer);
  }

  // A record of the wrong size is returned only when there is no other.
  const Record* find(const Parameter& parameter) {
    const LayerEntry* layer = parameter.layer;
    const bool bare = parameter.bare_name && by_name_[parameter.name].empty();
    const std::vector<const Record*>& records = by_name_[bare ? parameter.suffix : parameter.name];
    const Layers* owners = bare ? &of_type_[layer->type] : &namesakes_[{layer->type, layer->name}];
    if (bare && owners->size() != records.size()) owners = &with_suffix_[parameter.suffix];
    const auto fits = [&](const Record* record) { return record->shape.count() == parameter.file_shape.count(); };
    if (owners->size() == records.size()) {
      const Record* own = records[std::lower_bound(owners->begin(), owners->end(), layer) - owners->begin()];
      if (fits(own)) return own;
    }
    const auto last = std::find_if(records.rbegin(), records.rend(), fits);
    return last != records.rend() ? *last : records.empty() ? nullptr : records.back();
  }

 private:
  using Layers = std::vector<const LayerEntry*>;

  std::map<std::string, std::vector<const Record*>> by_name_;
  std::map<std::pair<const LayerType*, std::string>, Layers> namesakes_;
  std::map<const LayerType*, Layers> of_type_;
  std::map<std::string, Layers> with_suffix_;
};

inline void check_weight_range(const Parameter& parameter, const Record& record) {
  const double largest = largest_number(parameter.format.element);
  parallel_for(record.shape.count(), 1 << 18, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      if (std::abs(record[i]) <= largest) continue;
      fail(quote(record.name), " holds ", record[i],
           is_finite(record[i]) ? ", which is too large for this build's precision" : ", which is not a finite number");
    }
  });
}

// Records are matched by name and element count, whatever their shape. A file that is refused changes nothing.
inline void load_weights(Model& model, const std::string& path) {
  const std::vector<Record> records = read_records(path);
  RecordFinder finder(model, records);
  std::vector<std::pair<Parameter*, const Record*>> matches;
  Names misfits;
  for (auto& [key, parameter] : model.parameters) {
    const Record* record = finder.find(parameter);
    if (!record) continue;
    if (record->shape.count() != parameter.file_shape.count()) {
      misfits.push_back(text(quote(record->name), " is ", record->shape, ", and the net needs ", parameter.file_shape));
      continue;
    }
    at_place(quote(path), [&, &parameter = parameter] { check_weight_range(parameter, *record); });
    matches.emplace_back(&parameter, record);
    // Axes of size 1 say nothing about the order of the numbers.
    std::array<Shape, 2> shapes{record->shape, parameter.file_shape};
    for (Shape& shape : shapes) std::erase(shape, 1);
    if (shapes[0] == shapes[1]) continue;
    model.notice_once(text(quote(path), ": warning: ", quote(record->name), " is ", record->shape,
                           "; loaded in order as ", parameter.file_shape));
  }
  if (matches.empty() && !model.parameters.empty() && !model.partial) {
    fail(quote(path), ": none of its ", records.size(), " tensors matches the net. ",
         misfits.empty() ? text("It starts with ", quote(records.front().name), ", and the net with ",
                                quote(model.parameters.begin()->second.name))
                         : misfits.front());
  }
  for (const std::string& misfit : misfits) model.notice_once(text(quote(path), ": warning: ", misfit, "; skipped"));
  for (const auto& [parameter, record] : matches) parameter->load(model.device, *record);
  ++model.weights_version;
}

// The parameters that no file has supplied, for a message. Empty if there are none.
inline std::string missing_weights(const Model& model) {
  constexpr std::size_t kShown = 8;
  Names missing;
  for (const auto& [key, parameter] : model.parameters) {
    if (!parameter.loaded && !parameter.statistic)
      missing.push_back(text(quote(parameter.name), ' ', parameter.file_shape));
  }
  const std::string more = missing.size() > kShown ? text(" and ", missing.size() - kShown, " more") : "";
  missing.resize(lesser(missing.size(), kShown));
  return join(missing) + more;
}

inline std::vector<Record> weight_records(const Model& model) {
  std::set<const LayerEntry*> with_bare_names;
  for (const auto& [key, parameter] : model.parameters) {
    if (parameter.bare_name) with_bare_names.insert(parameter.layer);
  }
  std::vector<Record> records;
  for (const auto& [key, parameter] : model.parameters) {
    const bool never_measured = parameter.statistic && !parameter.loaded && model.batches(Training) == 0;
    if (!parameter.is_meaningful() || never_measured) continue;
    Record& record = records.emplace_back(download(model.device, parameter.master));
    record.name = parameter.bare_name && with_bare_names.size() == 1 ? parameter.suffix : parameter.name;
    record.shape = parameter.file_shape;
    at_place("training diverged", [&, &parameter = parameter] { check_weight_range(parameter, record); });
  }
  return records;
}

}  // namespace marvin

// ==== graph/build.hpp ================================================================================================
// From a net file to the graph of one phase, with only the layers and data that are needed.

namespace marvin {

struct Goal {
  Phase phase = Testing;
  Phase data_phase = phase;
  Names kept{};
  Names served{};  // Outputs of data layers that a host program uses, whether or not a layer does.
  bool losses = true;
  bool every_layer = false;              // Declares all parameters and responses, needed or not.
  bool for_files = false;                // Kept responses stay exact, and must be finite. Otherwise they are StorageT.
  std::function<void(Graph&)> finish{};  // Has the last word on the graph.
};

class GraphBuilder {
 public:
  GraphBuilder(Model& model, Goal goal) : model_(model), goal_(std::move(goal)) {
    for (const LayerEntry& entry : model.file.layers()) {
      if (entry.runs_in(entry.is_data() ? goal_.data_phase : goal_.phase)) share_out(entry);
    }
    check_names();
    drop_losses_without_labels();
  }

  // The responses that no layer reads, unless they come straight from data.
  Names ends() const {
    std::set<std::string> read;
    Names found;
    for (auto use = uses_.rbegin(); use != uses_.rend(); ++use) {
      if (use->out.empty() && !goal_.losses) continue;
      for (const std::string& name : use->out) {
        if (read.insert(name).second && !use->entry->is_data()) found.push_back(name);
      }
      read.insert(use->in.begin(), use->in.end());
    }
    return found;
  }

  std::string last_response() const {
    const auto last = std::find_if(uses_.rbegin(), uses_.rend(), [](const Use& use) { return !use.out.empty(); });
    if (last == uses_.rend()) fail(printable(model_.file.path()), " has no layers in this phase");
    return last->out.back();
  }

  bool has_losses() const {
    return std::any_of(uses_.begin(), uses_.end(),
                       [&](const Use& use) { return use.out.empty() && !skipped_.contains(use.entry); });
  }

  std::unique_ptr<Graph> build() {
    mark_needed();
    auto graph = std::make_unique<Graph>(model_, goal_.phase, goal_.data_phase);
    for (const Use& use : uses_) {
      if (use.needed) at_place(use.entry->place(), [&] { connect(*graph, use); });
      model_.partial |= !use.needed && !use.out.empty() && !use.entry->is_data();
    }
    for (const std::string& name : goal_.kept) keep(*graph, name);
    if (goal_.finish) goal_.finish(*graph);
    return graph;
  }

 private:
  // One output of a layer with its share of the inputs, or the whole layer.
  struct Use {
    const LayerEntry* entry;
    Names in;
    Names out;
    int share = 0;
    bool needed = false;
    Names unread{};
  };

  void share_out(const LayerEntry& entry) {
    if (entry.type->outputs != LayerType::Outputs::Each) return uses_.push_back({&entry, entry.in, entry.out});
    const Index inputs = std::ssize(entry.in) / std::ssize(entry.out);
    for (int share = 0; share < std::ssize(entry.out); ++share) {
      const auto first = entry.in.begin() + share * inputs;
      uses_.push_back({&entry, {first, first + inputs}, {entry.out[share]}, share});
    }
  }

  void check_names() const {
    const char* phase = goal_.data_phase == Training ? "Training" : "Testing";
    Names all;
    Names from_data;
    for (const Use& use : uses_) {
      all.insert(all.end(), use.out.begin(), use.out.end());
      if (use.entry->is_data()) from_data.insert(from_data.end(), use.out.begin(), use.out.end());
    }
    const auto require = [&](const std::string& name, const Names& known, const char* kind) {
      if (contains(known, name)) return;
      fail(printable(model_.file.path()), " has no ", kind, quote(name), " in the ", phase, " phase",
           nearest_hint(name, known));
    };
    for (const std::string& name : goal_.kept) require(name, all, "response ");
    for (const auto& [name, file] : model_.options.inputs) require(name, from_data, "data response ");
    for (const auto& [name, shape] : model_.options.shapes) require(name, from_data, "data response ");
  }

  // The labels that a net file names do not describe other items given as inputs.
  void drop_losses_without_labels() {
    const auto is_input = [&](const std::string& name) { return model_.options.inputs.contains(name); };
    std::set<std::string> stale;
    const auto is_stale = [&](const std::string& name) { return stale.contains(name); };
    for (const Use& use : uses_) {
      const bool replaced = use.entry->is_data() && std::any_of(use.out.begin(), use.out.end(), is_input);
      const bool tainted = std::any_of(use.in.begin(), use.in.end(), is_stale);
      for (const std::string& name : use.out) {
        stale.erase(name);
        if (tainted || (replaced && !is_input(name))) stale.insert(name);
      }
      if (!tainted || !use.out.empty() || !goal_.losses) continue;
      if (goal_.phase == Training) fail(use.entry->place(), " reads data that --input does not replace");
      model_.notice_once(text("Skipping ", use.entry->owner(), ": it reads data that --input does not replace."));
      skipped_.insert(use.entry);
    }
  }

  bool is_served(const Use& use, const std::string& name) const {
    return use.entry->is_data() && contains(goal_.served, name);
  }

  void mark_needed() {
    for (const Use& use : uses_) {
      if (!use.entry->is_data()) continue;
      for (const std::string& name : use.entry->instantiate()->feedback()) goal_.kept.push_back(name);
    }
    check_names();
    std::set<std::string> wanted(goal_.kept.begin(), goal_.kept.end());
    for (auto use = uses_.rbegin(); use != uses_.rend(); ++use) {
      for (const std::string& name : use->out) {
        if (wanted.erase(name) == 0 && !is_served(*use, name)) use->unread.push_back(name);
      }
      use->needed = use->out.empty()
                        ? goal_.losses && !skipped_.contains(use->entry)
                        : use->unread.size() < use->out.size() || (goal_.every_layer && !use->entry->is_data());
      if (use->needed) wanted.insert(use->in.begin(), use->in.end());
    }
  }

  void connect(Graph& graph, const Use& use) const {
    std::unique_ptr<Layer> layer = use.entry->instantiate();
    layer->share = use.share;
    for (const std::string& name : use.in) {
      const auto input = graph.responses.find(name);
      if (input == graph.responses.end()) refuse_input(use, name);
      layer->in.push_back(input->second);
    }
    std::vector<const std::string*> outputs;
    for (const std::string& name : use.out) {
      outputs.push_back(use.entry->is_data() && contains(use.unread, name) ? nullptr : &name);
    }
    for (Value* output : graph.insert(graph.layers.end(), std::move(layer), outputs)->out) {
      if (output) graph.responses[output->name] = output;
      if (output && is_served(use, output->name)) graph.served[output->name] = output;
    }
  }

  [[noreturn]] void refuse_input(const Use& use, const std::string& name) const {
    Names known;
    for (const Use& earlier : std::span(uses_.data(), &use))
      known.insert(known.end(), earlier.out.begin(), earlier.out.end());
    fail("no earlier layer of the ", goal_.data_phase == Training ? "Training" : "Testing",
         " phase produces its input ", quote(name), nearest_hint(name, known));
  }

  void keep(Graph& graph, const std::string& name) const {
    if (graph.kept.contains(name)) return;
    Value* value = graph.responses.at(name);
    const Element in_files = value->element == Element::BFloat16 ? kCompute : value->element;
    const Format format = Format::dense(value->shape, goal_.for_files ? in_files : kStorage);
    Value* copy = model_.shared(text("kept/", +goal_.phase, about(format.element).name, format.shape, name), format);
    auto layer = std::make_unique<Keep>(graph.kept[name] = copy, goal_.for_files);
    layer->entry = value->producer->entry;
    layer->in = {value};
    graph.insert(graph.layers.end(), std::move(layer), {});
  }

  Model& model_;
  Goal goal_;
  std::vector<Use> uses_;
  std::set<const LayerEntry*> skipped_;
};

}  // namespace marvin

// ==== plan/arena.hpp =================================================================================================
// Places every short-lived value in one block of memory, reusing the space of those that are dead.

namespace marvin {

// Where values go when they come and leave in one order.
class Placement {
 public:
  struct Life {
    Value* value;
    std::size_t first;  // Steps.
    std::size_t last;
  };

  Placement(const std::vector<Life>& lives, std::size_t steps) {
    std::vector<std::vector<const Life*>> born(steps);
    std::vector<std::vector<Value*>> dead(steps);
    for (const Life& life : lives) born[life.first].push_back(&life);
    for (std::size_t i = 0; i < steps; ++i) {
      for (const Life* life : born[i]) {
        offsets_[life->value] = take(size_of(life->value));
        dead[life->last].push_back(life->value);
      }
      for (Value* value : dead[i]) give_back(offsets_[value], size_of(value));
    }
  }

  Index bytes() const { return bytes_; }

  void place(char* arena) const {
    for (const auto& [value, offset] : offsets_) value->start = arena + offset;
  }

 private:
  static Index size_of(const Value* value) { return round_up(value->bytes(), Device::kAlignment); }

  // The smallest gap that is large enough, or else the end.
  Index take(Index size) {
    const auto gap = by_size_.lower_bound({size, 0});
    if (gap != by_size_.end()) {
      const auto [length, offset] = *gap;
      remove_gap(offset);
      if (length > size) add_gap(offset + size, length - size);
      return offset;
    }
    Index offset = bytes_;
    if (!by_offset_.empty() && by_offset_.rbegin()->first + by_offset_.rbegin()->second == bytes_) {
      remove_gap(offset = by_offset_.rbegin()->first);
    }
    bytes_ = offset + size;
    return offset;
  }

  void give_back(Index offset, Index size) {
    if (by_offset_.contains(offset + size)) size += remove_gap(offset + size);
    if (const auto next = by_offset_.lower_bound(offset); next != by_offset_.begin()) {
      const auto [before, length] = *std::prev(next);
      if (before + length == offset) size += remove_gap(offset = before);
    }
    add_gap(offset, size);
  }

  void add_gap(Index offset, Index size) {
    by_offset_[offset] = size;
    by_size_.emplace(size, offset);
  }

  Index remove_gap(Index offset) {
    const Index size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  std::unordered_map<Value*, Index> offsets_;
  std::map<Index, Index> by_offset_;
  std::set<std::pair<Index, Index>> by_size_;
  Index bytes_ = 0;
};

// Reusing memory makes a step wait for its earlier users, which may be on a branch that could run beside it.
// So what is cheap to keep is kept for some more steps, unless that raises the peak of a large net.
inline void let_linger(std::vector<Placement::Life>& lives, std::size_t steps) {
  constexpr Index kSmallNet = 64 << 20;
  constexpr Index kLargeNet = Index{2} << 30;
  Index total = 0;
  std::vector<Index> alive(steps + 1);
  for (const auto& [value, first, last] : lives)
    alive[first] += value->bytes(), alive[last + 1] -= value->bytes(), total += value->bytes();
  std::partial_sum(alive.begin(), alive.end(), alive.begin());
  const Index ceiling = greater(kLargeNet, *std::max_element(alive.begin(), alive.end()));
  for (auto& [value, first, last] : lives) {
    const Index size = value->bytes();
    if (total <= kSmallNet || size <= 1 << 16) last = steps - 1;
    const std::size_t end = lesser(steps - 1, last + (size <= 32 << 20 ? 12 : size <= 128 << 20 ? 3 : 0));
    while (last < end && alive[last + 1] + size <= ceiling) alive[++last] += size;
  }
}

inline Placement plan_arena(const std::vector<Step>& steps) {
  std::vector<Placement::Life> lives;
  std::unordered_map<Value*, std::size_t> life_of;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    for (const auto* touched : {&steps[i].reads, &steps[i].writes}) {
      for (Value* value : *touched) {
        Value* root = &value->root();
        if (root->lasting) continue;
        const auto [known, is_new] = life_of.try_emplace(root, lives.size());
        if (is_new) lives.push_back({root, i, i});
        lives[known->second].last = i;
      }
    }
  }
  let_linger(lives, steps.size());

  // Gaps are fewest when the large values come first. In training, those are the gradients at the end.
  Placement onward(lives, steps.size());
  const std::size_t end = steps.size() - 1;
  for (auto& life : lives) life = {life.value, end - life.last, end - life.first};
  Placement backward(lives, steps.size());
  return backward.bytes() < onward.bytes() ? std::move(backward) : std::move(onward);
}

}  // namespace marvin

// ==== plan/footprint.hpp =============================================================================================
// Whether a net fits in its device's memory, and what to tell its user when it does not.

namespace marvin {

struct Footprint {
  Index arena = 0;                   // Responses, their gradients and any workspace.
  Index lasting = 0;                 // Parameters, the solver's state and the data that stays.
  std::optional<Index> workspace{};  // Its part of the arena, once plans are chosen.

  Index bytes() const { return arena + lasting; }

  // CUDA hands out large blocks in whole pages.
  void add(const Device& device, const Value& value) {
    constexpr Index kPage = 2 << 20;
    if (!value.lasting) return;
    lasting += round_up(value.bytes(), device.is_gpu() && value.bytes() > kPage / 2 ? kPage : Device::kAlignment);
  }
};

// Until plans are chosen, this stands for their workspace and for the kernels that the libraries load.
inline Index workspace_allowance(const Model& model) {
  return model.device.is_gpu() ? lesser<Index>(1 << 30, model.room() / 4) : 0;
}

// Gives the footprint of the same work for another model of the net.
using Replan = std::function<Footprint(Model&)>;

// The plan's size is no simple function of the batch, so each size is planned. 0 if none fits.
inline Index largest_batch(Model& model, Index too_large, const Footprint& known, const Replan& replan) {
  Options options = model.options;
  options.console = std::make_shared<Console>();
  const auto bytes_at = [&](Index batch) {
    try {
      Model trial(model.file.path(), options);
      trial.device = model.device;
      trial.batch_limit = batch;
      return replan(trial).bytes();
    } catch (const Error&) {  // The net file spells out shapes that depend on the batch.
      return known.lasting + divide_up(known.arena, too_large) * batch;
    }
  };
  const Index room = model.room() - greater(workspace_allowance(model), known.workspace.value_or(0));
  Index fits = 0;
  for (Index fails = too_large; fails - fits > 1;) {
    const Index batch = (fits + fails) / 2;
    (bytes_at(batch) <= room ? fits : fails) = batch;
  }
  return fits;
}

inline void require_room(Model& model, const Footprint& needed, Index batch, const Replan& replan) {
  if (needed.bytes() <= model.room()) return;
  const Index allowance = needed.workspace ? 0 : workspace_allowance(model);
  const Index fits = largest_batch(model, batch, needed, replan);
  fail(printable(model.file.path()), " does not fit on the ", model.device.name(), ": with batches of ", batch,
       " it needs ", bytes_text(needed.bytes() + allowance), model.device.is_gpu() ? ", workspace included," : "",
       " and ", bytes_text(model.room()), " are free. ",
       fits > 0 ? text("The largest batch_size that fits is ", fits) : "No smaller batch would fit");
}

}  // namespace marvin

// ==== plan/hazards.hpp ===============================================================================================
// Which earlier steps each step must wait for, judged by the bytes that they touch. All others may run beside it.

namespace marvin {

class Hazards {
 public:
  // Steps are numbered from 0 in the order of these calls. The latest comes first in the answer.
  std::vector<int> add(const Accesses& step) {
    const auto self = static_cast<int>(awaited_.size());
    std::set<int> after;
    for (const Value* value : step.reads) {
      for (auto [range, end] = ranges_of(*value); range != end; ++range) {
        after.insert(range->second.writer);
        range->second.readers.push_back(self);
      }
    }
    for (const Value* value : step.writes) {
      const auto [first, end] = ranges_of(*value);
      for (auto range = first; range != end; ++range) {
        const Users& users = range->second;
        users.readers.empty() ? void(after.insert(users.writer))
                              : after.insert(users.readers.begin(), users.readers.end());
      }
      first->second = {self};
      ranges_.erase(std::next(first), end);
    }
    after.erase(kNobody);
    after.erase(self);
    return without_implied(after);
  }

 private:
  static constexpr int kNobody = -1;

  struct Users {
    int writer = kNobody;
    std::vector<int> readers{};  // Since that write.
  };

  // Each entry holds from its address up to the next entry's.
  using Ranges = std::map<std::uintptr_t, Users>;

  // Bit d stands for the step d places earlier. The driver runs a graph with fewer edges faster.
  using Recent = std::bitset<512>;

  std::vector<int> without_implied(const std::set<int>& after) {
    std::vector<int> direct;
    Recent awaited;
    for (auto earlier = after.rbegin(); earlier != after.rend(); ++earlier) {
      const std::size_t distance = awaited_.size() - *earlier;
      if (distance < awaited.size() && awaited[distance]) continue;
      direct.push_back(*earlier);
      awaited |= (awaited_[*earlier] | Recent(1)) << distance;
    }
    awaited_.push_back(awaited);
    return direct;
  }

  Ranges::iterator split_at(std::uintptr_t address) {
    return ranges_.try_emplace(address, std::prev(ranges_.upper_bound(address))->second).first;
  }

  std::pair<Ranges::iterator, Ranges::iterator> ranges_of(const Value& value) {
    const auto start = reinterpret_cast<std::uintptr_t>(value.address());
    return {split_at(start), split_at(start + value.bytes())};
  }

  Ranges ranges_{{0, {}}};
  std::vector<Recent> awaited_;  // By each step, directly or not.
};

}  // namespace marvin

// ==== rewrites/fuse_epilogue.hpp =====================================================================================
// A sum and a ReLU join the epilogue of the layer before them, and a Dropout that does nothing goes.

namespace marvin {

// The readers of a layer's output read its input instead, and the next tidy() drops the layer.
inline void bypass(Layer& layer, Value* input) {
  for (Layer* consumer : layer.out[0]->consumers)
    std::replace(consumer->in.begin(), consumer->in.end(), layer.out[0], input);
  std::erase(input->consumers, &layer);
  input->consumers.insert(input->consumers.end(), layer.out[0]->consumers.begin(), layer.out[0]->consumers.end());
  layer.out[0]->consumers.clear();
}

inline void drop_idle_dropout(Graph& graph) {
  graph.rewrite_each<Dropout>([&](Dropout& dropout) {
    if (!graph.trains() || dropout.rate == 0) bypass(dropout, dropout.in[0]);
  });
}

// The producer moves down to the sum, by which point the other operand exists.
inline void fuse_residual(Graph& graph) {
  graph.rewrite_each<ElementWise>([&](ElementWise& sum) {
    const Operation& operation = sum.operation;
    if (operation.mode != Operation::Mode::Sum || operation.factors[0] != 1 || operation.factors[1] != 1) return;
    for (int own = 0; own < 2 && sum.out[0]->is_packed() && sum.in[0]->shape == sum.in[1]->shape; ++own) {
      auto* producer = producer_of<LayerWithEpilogue>(sum.in[own]);
      if (!producer || sum.in[own]->consumers.size() != 1 || producer->in[LayerWithEpilogue::kAddend]) continue;
      Value* addend = sum.in[1 - own];
      if (addend == producer->in[LayerWithEpilogue::kData]) continue;  // One kernel would write its gradient twice.
      producer->in[LayerWithEpilogue::kAddend] = addend;
      graph.move_here(*producer);
      return bypass(sum, sum.in[own]);
    }
  });
}

inline void fuse_relu(Graph& graph) {
  graph.rewrite_each<LayerWithEpilogue>([](LayerWithEpilogue& layer) {
    auto* activation = sole_consumer<Activation>(layer.out[0]);
    if (!activation || activation->rectifier() == Rectifier::None) return;
    // A Linear's gradient is gated by the sign of its output alone. Others keep a mask of their own.
    const bool by_sign = dynamic_cast<Linear*>(&layer) && layer.out[0]->needs_gradient;
    if (by_sign && activation->rectifier() != Rectifier::ReLU) return;
    layer.rectifier = activation->rectifier();
    layer.out[0]->rectified = by_sign;
    bypass(*activation, layer.out[0]);
  });
}

}  // namespace marvin

// ==== rewrites/fold_normalization.hpp ================================================================================
// In testing, a BatchNormalization with running statistics becomes part of the weights and bias before it.

namespace marvin {

// Takes the layer's forms, then its weight or its bias, which may be absent.
struct Fold : Layer {
  using Form = BatchNormalization::Form;

  Format target;
  bool is_bias;

  Fold(Format format, bool bias) : target(std::move(format)), is_bias(bias) {}

  static MARVIN_HOST_DEVICE void fold(Cell cell, const Form* forms, bool is_bias, In from, Out to) {
    const Form& form = forms[cell.row / kLanes];
    const auto of_filter = [&](const StoredPack<ComputeT>& pack) {
      return load_unaligned<ComputeT>(&pack, cell.row % kLanes);
    };
    to.put(cell, (from ? from[cell] : 0) * of_filter(form.scale) + (is_bias ? of_filter(form.shift) : 0));
  }

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool rearranges_weights() const override { return true; }
  void connect(Graph& /*graph*/) override { out[0]->set(target); }

  void forward(Steps& steps) override {
    const Index filters = in[0]->shape.items() * kLanes;
    steps.each<fold>({filters, target.stored_count() / filters}, in[0], is_bias, in[1], out[0]);
  }
};

struct RunningForms : Layer {
  ComputeT epsilon;

  explicit RunningForms(ComputeT added) : epsilon(added) {}

  Layout wants(std::size_t /*i*/) const override { return Layout::Any; }
  bool rearranges_weights() const override { return true; }
  void connect(Graph& /*graph*/) override { out[0]->set(Format::array<Fold::Form>(in[0]->packs().count())); }

  void forward(Steps& steps) override {
    steps.each<BatchNormalization::form_of_running>({in[0]->packs().count()}, epsilon, in[0], in[1], in[2], in[3],
                                                    out[0]);
  }
};

inline void fold_normalization(Graph& graph) {
  using Norm = BatchNormalization;
  graph.rewrite_each<Linear>([&](Linear& linear) {
    Norm* norm = sole_consumer<Norm>(linear.out[0]);
    if (graph.trains() || !norm || !norm->uses_running || linear.transposed ||
        norm->grid.columns != linear.out[0]->packs().columns)
      return;
    Value* forms = graph.derive(
        linear, {norm->in[Norm::kWeight], norm->in[Norm::kBias], norm->in[Norm::kMean], norm->in[Norm::kVariance]},
        RunningForms(norm->epsilon));
    Value*& weight = linear.in[Linear::kWeight];
    Value*& bias = linear.in[Linear::kBias];
    weight = graph.derive(linear, {forms, weight}, Fold(*weight, false));
    bias = graph.derive(linear, {forms, bias}, Fold(Format::packed({1, linear.num_output}), true));
    bypass(*norm, linear.out[0]);
  });
}

}  // namespace marvin

// ==== rewrites/fuse_lrn.hpp ==========================================================================================
// The usual LRN is computed by the max pooling after it, as that reads its cells.

namespace marvin {

inline void fuse_lrn(Graph& graph) {
  graph.rewrite_each<Lrn>([](Lrn& lrn) {
    auto* pooling = sole_consumer<Pooling>(lrn.out[0]);
    lrn.is_left_to_pooling = pooling && pooling->mode == Pooling::Mode::Max && lrn.size == Lrn::kUsualSize &&
                             pooling->window.stride[1] == 2 && PoolTiles::suits(pooling->window, lrn.norm().packs);
  });
}

}  // namespace marvin

// ==== rewrites/narrow_data.hpp =======================================================================================
// A batch that every reader narrows anyway is gathered as StorageT.

namespace marvin {

inline void narrow_data(Graph& graph) {
  graph.rewrite_each<DataLayer>([](DataLayer& data) {
    for (Value* output : data.out) {
      const auto narrows = [](const Layer* consumer) { return consumer->narrows_input(); };
      if (output && std::all_of(output->consumers.begin(), output->consumers.end(), narrows))
        output->element = kStorage;
    }
  });
}

}  // namespace marvin

// ==== rewrites/split_concat.hpp ======================================================================================
// A convolution of two joined tensors is the sum of a convolution of each. Where its output is narrower than they
// are, as after a U-Net's skip, passing that sum on is cheaper than joining them.

namespace marvin {

// Takes its weights as an input.
struct PartialConvolution : Linear {
  Format target;

  PartialConvolution(const Geometry& part, Format format) : target(std::move(format)) { geometry = part; }

  void connect(Graph& /*graph*/) override { out[0]->set(target); }
};

inline void split_concat(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const Value* joined = conv.in[Linear::kData];
    const auto* concat = producer_of<Concat>(joined);
    if (!concat || concat->in.size() != 2 || joined->consumers.size() != 1 || conv.transposed || conv.group > 1) return;
    Value* first = concat->in[0];
    Value* second = concat->in[1];
    if (lesser(first->pitch, second->pitch) < conv.out[0]->pitch ||
        conv.out[0]->shape.positions() > joined->shape.positions())
      return;

    Value* weight = conv.in[Linear::kWeight];
    const auto weights_of = [&](const Value* part, Index start) {
      const Format format = Linear::filters(weight->shape.with(1, part->shape.channels()));
      const auto place = [start, strides = format.strides(), end = start + part->shape.channels()](
                             Index filter, Index channel, Index tap) {
        return channel >= start && channel < end ? strides(filter, channel - start, tap) : Rearrange::kNowhere;
      };
      return graph.derive(conv, {weight}, Rearrange(format, place));
    };
    conv.geometry.in_channels = first->pitch;
    conv.in[Linear::kAddend] = graph.derive(conv, {first, weights_of(first, 0), nullptr, nullptr},
                                            PartialConvolution(conv.geometry, *conv.out[0]));
    conv.geometry.in_channels = second->pitch;
    conv.in[Linear::kData] = second;
    conv.in[Linear::kWeight] = weights_of(second, first->shape.channels());
  });
}

}  // namespace marvin

// ==== rewrites/split_groups.hpp ======================================================================================
// cuDNN runs two groups much slower than two convolutions, even with the copies that part and join their channels.

namespace marvin {

// The two halves of the channels.
struct Halves : Layer {
  Layout wants(std::size_t /*i*/) const override { return Layout::Packed; }

  void connect(Graph& /*graph*/) override {
    for (Value* half : out) half->set(Format::packed(in[0]->shape.with(1, in[0]->shape.channels() / 2)));
  }

  static MARVIN_HOST_DEVICE void part(Cell cell, Index packs, PackIn x, PackOut first, PackOut second) {
    const Index pack = cell.index + cell.row * packs;
    const StoredPack<StorageT> halves[] = {x.stored(pack), x.stored(pack + packs)};
    first.put(cell, halves[0]), second.put(cell, halves[1]);
  }

  static MARVIN_HOST_DEVICE void join(Cell cell, Index packs, PackIn first, PackIn second, PackOut x) {
    const Index pack = cell.index + cell.row * packs;
    const StoredPack<StorageT> halves[] = {first.stored(cell), second.stored(cell)};
    x.put(pack, halves[0]), x.put(pack + packs, halves[1]);
  }

  void forward(Steps& steps) override {
    steps.each<part>(out[0]->packs(), out[0]->packs().columns, in[0], out[0], out[1]);
  }

  void backward(Steps& steps) override {
    steps.each<join>(out[0]->packs(), out[0]->packs().columns, steps.gradient(out[0]), steps.gradient(out[1]),
                     steps.gradient(in[0]));
  }
};

inline std::vector<Value*> halves_of(Graph& graph, const Layer& owner, Value* whole) {
  const auto* concat = producer_of<Concat>(whole);
  if (concat && concat->in.size() == 2 && concat->in[0]->shape == concat->in[1]->shape && whole->is_packed())
    return concat->in;
  return graph.derive(owner, {whole}, Halves(), 2)->producer->out;
}

inline Value* convolve_group(Graph& graph, const Convolution& conv, Value* input, Index group) {
  const Index outputs = conv.num_output / 2;
  const auto own = [=](Index output) { return output / outputs == group; };
  Value* weight = conv.in[Linear::kWeight];
  const Format filters = Linear::filters(weight->shape.with(0, outputs));
  const auto place = [=, strides = filters.strides()](Index filter, Index channel, Index tap) {
    return own(filter) ? strides(filter % outputs, channel, tap) : Rearrange::kNowhere;
  };
  const auto place_bias = [=](Index /*item*/, Index output, Index /*tap*/) {
    return own(output) ? output % outputs : Rearrange::kNowhere;
  };
  weight = graph.derive(conv, {weight}, Rearrange(filters, place));
  Value* bias = conv.in[Linear::kBias];
  if (bias) bias = graph.derive(conv, {bias}, Rearrange(Format::packed({1, outputs}), place_bias));

  PartialConvolution part({conv.geometry.items, input->pitch, outputs, 1, conv.geometry.window},
                          Format::packed(conv.out[0]->shape.with(1, outputs)));
  part.rectifier = conv.rectifier;
  Value* output = graph.derive(conv, {input, weight, bias, nullptr}, std::move(part));
  output->rectified = conv.out[0]->rectified;
  return output;
}

inline void split_groups(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const Geometry& g = conv.geometry;
    if (g.groups != 2 || conv.transposed || conv.in[Linear::kAddend]) return;
    if (g.group_in() % kLanes != 0 || g.group_out() % kLanes != 0) return;
    const std::vector<Value*> halves = halves_of(graph, conv, conv.in[Linear::kData]);
    const std::vector outputs{convolve_group(graph, conv, halves[0], 0), convolve_group(graph, conv, halves[1], 1)};
    bypass(conv, graph.derive(conv, outputs, Concat()));
  });
}

}  // namespace marvin

// ==== rewrites/unfold_stem.hpp =======================================================================================
// A first convolution on very few channels would multiply mostly padding. Gathering neighbouring cells into the
// channels, and rearranging the filters to match, gives the same result from a shape that tensor cores like.

namespace marvin {

// Packs a dense input, with the cells of a whole window as the channels of each output position.
struct Unfold : Layer {
  Window window;

  explicit Unfold(const Window& gathered) : window(gathered) {}

  bool narrows_input() const override { return true; }

  void connect(Graph& /*graph*/) override {
    const Shape& input = in[0]->shape;
    out[0]->set(Format::packed({input.items(), input.channels() * window.taps.positions, window.output.shape()}));
  }

  void forward(Steps& steps) override {
    const Index size = in[0]->shape.item_size();
    Unfolding(window, {.element = in[0]->element, .stored_size = size, .size = size, .is_checked = false}, {})
        .add_step(steps, nullptr, nullptr, in[0], nullptr, nullptr, out[0], "");
  }
};

// An axis is unfolded by its stride, which leaves a shorter filter of stride 1, or by its whole window, which leaves
// none. Starting from the last axis, whole windows are taken while the channels stay within `most_channels`.
inline Shape cells_to_unfold(const Window& window, Index channels, Index most_channels) {
  Shape cells(kAxes);
  for (int axis = 0; axis < kAxes; ++axis) cells[axis] = lesser<int>(window.stride[axis], window.taps.size[axis]);
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Shape whole = cells.with(axis, window.taps.size[axis]);
    if (whole.count() * channels <= most_channels) cells = whole;
  }
  return cells;
}

inline void unfold_stems(Graph& graph) {
  graph.rewrite_each<Convolution>([&](Convolution& conv) {
    const auto* convert = producer_of<Convert>(conv.in[Linear::kData]);
    const Window window = conv.geometry.window;
    const Shape input = conv.in[Linear::kData]->shape;
    if (!convert || convert->in[0]->needs_gradient || conv.transposed || conv.group > 1 || window.is_dilated()) return;
    if (input.channels() > kLanes / 2 || input.item_size() > INT32_MAX / 2 || window.taps.positions == 1) return;

    // Our kernels read the input once whatever the taps, so they want few bytes. The libraries want many channels, and
    // without tensor cores a plain product is worth an input three times the size of the output.
    const Index most_channels = hopper::is_available(graph.model.device)
                                    ? kLanes
                                    : greater<Index>(6 * kLanes, kMixedPrecision ? 0 : 3 * conv.num_output);
    const Shape cells = cells_to_unfold(window, input.channels(), most_channels);
    if (cells[0] + cells[1] + cells[2] > Unfolding::kMostTaps) return;
    Shape taps(kAxes);
    Shape positions(kAxes);
    for (int axis = 0; axis < kAxes; ++axis) {
      taps[axis] = divide_up(window.taps.size[axis], cells[axis]);
      positions[axis] = window.output.size[axis] + taps[axis] - 1;
    }
    Window gathered = window;
    gathered.taps = Extent(cells);
    gathered.output = Extent(positions);
    Value* unfolded = conv.in[Linear::kData] = graph.derive(conv, {convert->in[0]}, Unfold(gathered));
    conv.geometry.in_channels = unfolded->pitch;
    conv.geometry.window = {gathered.output, window.output, Extent(taps)};

    const Format filters = Linear::filters({conv.num_output, unfolded->shape.channels(), taps});
    const auto place = [=, outer = conv.geometry.window.taps](Index filter, Index channel, Index tap) {
      Point coarse = window.taps.point(tap);
      Point fine = coarse;
      for (int axis = 0; axis < kAxes; ++axis)
        coarse.at[axis] /= static_cast<int>(cells[axis]), fine.at[axis] %= static_cast<int>(cells[axis]);
      return filters.strides()(filter, gathered.taps.row(fine) * input.channels() + channel, outer.row(coarse));
    };
    conv.in[Linear::kWeight] = graph.derive(conv, {conv.in[Linear::kWeight]}, Rearrange(filters, place));
  });
}

// A batch that is only read to be unfolded is gathered that way.
inline void unfold_data(Graph& graph) {
  graph.rewrite_each<DataLayer>([](DataLayer& data) {
    for (std::size_t i = 0; i < data.gathers.size(); ++i) {  // A batch that the host writes has none.
      auto* unfold = data.out[i] ? sole_consumer<Unfold>(data.out[i]) : nullptr;
      if (!unfold || !Unfolding::can_read(data.gathers[i])) continue;
      data.unfolded[i] = unfold->window;
      data.out[i]->set(*unfold->out[0]);
      bypass(*unfold, data.out[i]);
    }
  });
}

}  // namespace marvin

// ==== rewrites/rewrites.hpp ==========================================================================================
// The order of the rewrites. A net gives the same results, within rounding, with all of them off.

namespace marvin {

inline void rewrite(Graph& graph) {
  graph.tidy();
  if (!graph.model.options.fuse) return;
  drop_idle_dropout(graph);
  fold_normalization(graph);
  split_concat(graph);
  fuse_residual(graph);
  fuse_relu(graph);
  fuse_lrn(graph);
  split_groups(graph);
  unfold_stems(graph);
  unfold_data(graph);
  narrow_data(graph);
}

}  // namespace marvin

// ==== steps/update_exchange.hpp ======================================================================================
// The steps that add up the losses and gradients of all ranks. Each waits only for its own, so backward runs on.

namespace marvin {

class Exchange {
 public:
  explicit Exchange(Steps& steps) : steps_(steps) {}

  // Memory for a gradient in ComputeT. Neighbours share a bucket, since an all-reduce has a fixed cost.
  Value* gradient(const Format& format) {
    constexpr Index kBucketBytes = 32 << 20;
    if (buckets_.empty() || buckets_.back()->bytes() + format.bytes() > kBucketBytes)
      buckets_.push_back(steps_.graph.lasting(Format::dense({0}, kCompute)));
    Value* bucket = buckets_.back();
    const Index offset = bucket->bytes();
    bucket->shape = {round_up(offset + format.bytes(), Device::kAlignment) / about(kCompute).size};
    return steps_.graph.part_of(bucket, format, offset);
  }

  // In the order in which backward finishes them.
  void add_steps() {
    Value* turn = steps_.graph.lasting(Format::array<char>(1));
    steps_.begin(nullptr, "all-reduce");
    for (const Meter& meter : steps_.graph.meters) add_step(meter.tally, Element::Double, turn);
    for (auto bucket = buckets_.rbegin(); bucket != buckets_.rend(); ++bucket) add_step(*bucket, kCompute, turn);
  }

 private:
  // All write `turn`, which keeps them in one order on every rank.
  void add_step(Value* value, Element element, Value* turn) {
    steps_.also_writes(value);
    steps_.also_writes(turn);
    Step& step = steps_.add([ranks = &steps_.graph.model.ranks(), value, element](const Queue& queue) {
      ranks->sum(queue, value->address(), value->bytes() / about(element).size, element);
    });
    step.is_collective = true;
  }

  Steps& steps_;
  std::vector<Value*> buckets_;
};

}  // namespace marvin

// ==== steps/update_rule.hpp ==========================================================================================
// The arithmetic of the solvers, for one weight.

namespace marvin {

// An Optimizer in the type that the update computes in.
struct UpdateRule {
  using Kind = Optimizer::Kind;

  Kind kind = Kind::SGD;
  bool l1 = false;
  ComputeT momentum = 0;
  ComputeT second_momentum = 0;
  ComputeT delta = 0;

  UpdateRule() = default;
  explicit UpdateRule(const Optimizer& optimizer)
      : kind(optimizer.kind),
        l1(optimizer.regularizer == Optimizer::Regularizer::L1),
        momentum(static_cast<ComputeT>(optimizer.momentum)),
        second_momentum(static_cast<ComputeT>(kind == Kind::RMSprop ? optimizer.rms_decay : optimizer.momentum2)),
        delta(static_cast<ComputeT>(optimizer.delta)) {}

  static MARVIN_HOST_DEVICE ComputeT blend(ComputeT& average, ComputeT decay, ComputeT value) {
    return average = decay * average + (1 - decay) * value;
  }

  MARVIN_HOST_DEVICE ComputeT penalty(ComputeT w) const { return l1 ? static_cast<ComputeT>((w > 0) - (w < 0)) : w; }

  // What to subtract from each weight. `correction` removes the start-up bias of Adam's moments.
  MARVIN_HOST_DEVICE Pack step(const Pack& w, Pack g, ComputeT rate, ComputeT correction, ComputeT decay, Pack& first,
                               Pack& second) const {
    if (kind != Kind::AdamW) MARVIN_EACH_LANE(i) g[i] += decay * penalty(w[i]);
    Pack u;
    switch (kind) {
      case Kind::SGD: MARVIN_EACH_LANE(i) u[i] = first[i] = momentum * first[i] + rate * g[i]; break;
      case Kind::NAG:
        MARVIN_EACH_LANE(i) u[i] = momentum * (first[i] = momentum * first[i] + rate * g[i]) + rate * g[i];
        break;
      case Kind::AdaGrad:
        MARVIN_EACH_LANE(i) {
          u[i] = first[i] = momentum * first[i] + rate * g[i] / (std::sqrt(second[i] += g[i] * g[i]) + delta);
        }
        break;
      case Kind::RMSprop:
        MARVIN_EACH_LANE(i) u[i] = rate * g[i] / (std::sqrt(blend(first[i], second_momentum, g[i] * g[i])) + delta);
        break;
      case Kind::AdaDelta:
        MARVIN_EACH_LANE(i) {
          const ComputeT scaled =
              g[i] * std::sqrt((second[i] + delta) / (blend(first[i], momentum, g[i] * g[i]) + delta));
          blend(second[i], momentum, scaled * scaled);
          u[i] = rate * scaled;
        }
        break;
      default:
        MARVIN_EACH_LANE(i) {
          u[i] = rate * correction * blend(first[i], momentum, g[i]) /
                 (std::sqrt(blend(second[i], second_momentum, g[i] * g[i])) + delta);
          if (kind == Kind::AdamW) u[i] += rate * decay * penalty(w[i]);
        }
    }
    return u;
  }

  // Moves a running statistic toward the batch's. `mass` is the weight of all that it has seen, which is short of 1
  // at the start; dividing by it removes the bias toward the first value.
  static MARVIN_HOST_DEVICE Pack step_of_statistic(const Pack& running, const Pack& batch, Pack& mass) {
    constexpr auto kKept = static_cast<ComputeT>(0.9);
    Pack u;
    MARVIN_EACH_LANE(i) u[i] = (running[i] - batch[i]) * (1 - kKept) / blend(mass[i], kKept, 1);
    return u;
  }
};

}  // namespace marvin

// ==== steps/update.hpp ===============================================================================================
// The steps that end an iteration: look at all gradients, decide, and update every parameter.

namespace marvin {

// The solver's counters, on the device.
struct Progress {
  Index iteration = 0;
  Index updates = 0;  // That the solver's state has seen: fewer than the iterations after resuming from weights alone.
  Index good_in_a_row = 0;
  Index skipped_in_a_row = 0;
  Index skipped = 0;
  Index dry = 0;  // Nonzero in a dry pass: nothing is updated.
};

inline Value* progress_of(Model& model) { return model.shared("state/progress", Format::array<Progress>(1)); }

inline Value* solver_state(Model& model, const Parameter& parameter, int which) {
  return model.shared(text("state/solver", which, '/', parameter.layer->index, '/', parameter.name), parameter.master);
}

class Update {
 public:
  // A run of one parameter's numbers. The update is one launch over a table of these, a row of threads each.
  struct Chunk {
    static constexpr Index kSize = Index{kBlockThreads} * kLanes;

    ComputeT* master;
    StorageT* copy;
    ComputeT* first;
    ComputeT* second;
    void* gradient;
    int count;
    bool wide;
    bool clears;  // The gradient is a sum that the next iteration starts again.
    ComputeT lr_mult;
    ComputeT decay;
    ComputeT share;  // Of a statistic: one over the batches that its "gradient" sums. Otherwise 0.

    MARVIN_HOST_DEVICE Pack gradients(Index pack) const {
      return trimmed(wide ? load_pack(static_cast<const ComputeT*>(gradient), pack)
                          : load_pack(static_cast<const StorageT*>(gradient), pack),
                     pack, count);
    }
  };

  struct Verdict {
    ComputeT rate;
    ComputeT correction;
    ComputeT gradient_factor;
    bool losses_are_finite;
    bool applies;
  };

  using Squares = Lanes<ComputeT, 1>;

  static MARVIN_HOST_DEVICE void add(Index i, In part, ComputeT* total) { total[i] += part[i]; }

  static MARVIN_HOST_DEVICE void plan(Index /*i*/, const Schedule& schedule, const Optimizer& optimizer,
                                      const Index* milestones, Index milestone_count, const Progress* progress,
                                      const Tally* const* tallies, Index tally_count, Verdict* verdict) {
    verdict->losses_are_finite = true;
    for (Index i = 0; i < tally_count; ++i) verdict->losses_are_finite &= is_finite(tallies[i]->loss);
    const auto t = static_cast<double>(progress->updates + 1);
    verdict->rate = static_cast<ComputeT>(schedule.rate(progress->iteration, milestones, milestone_count));
    verdict->correction = static_cast<ComputeT>(optimizer.is_adam() ? std::sqrt(1 - std::pow(optimizer.momentum2, t)) /
                                                                          (1 - std::pow(optimizer.momentum, t))
                                                                    : 1);
  }

  // A statistic adds nothing to the norm, unless it is not finite.
  static MARVIN_HOST_DEVICE Squares inspect(Index i, const Chunk* chunks) {
    const Chunk& chunk = chunks[i / kBlockThreads];
    const Index pack = i % kBlockThreads;
    const bool real = pack * kLanes < chunk.count;
    const Pack g = chunk.gradients(real ? pack : 0) * (real && chunk.share == 0);
    Squares squares{};
    MARVIN_EACH_LANE(lane) squares[0] += g[lane] * g[lane];
    return squares;
  }

  static MARVIN_HOST_DEVICE void keep(const Summed<Squares>& sum, ComputeT* total) { *total = sum.total[0]; }

  static MARVIN_HOST_DEVICE void decide(const Summed<Squares>& sum, const ComputeT* earlier, ComputeT clip,
                                        ComputeT* scale, Progress* progress, Verdict* verdict) {
    constexpr Index kGoodStepsBeforeGrowth = 2000;
    constexpr ComputeT kLargestScale = 0x1p30;
    const ComputeT norm = std::sqrt(sum.total[0] + (earlier ? *earlier : 0)) / *scale;
    const bool finite = verdict->losses_are_finite && is_finite(norm);
    verdict->applies = finite && !progress->dry;
    verdict->gradient_factor = (clip > 0 && norm > clip ? clip / norm : 1) / *scale;
    ++progress->iteration;
    progress->updates += verdict->applies;
    progress->skipped += !finite;
    progress->skipped_in_a_row = finite ? 0 : progress->skipped_in_a_row + 1;
    if (!verdict->losses_are_finite) return;  // The scale is not at fault, and bad items must not wear it down.
    progress->good_in_a_row = finite ? (progress->good_in_a_row + 1) % kGoodStepsBeforeGrowth : 0;
    if (kScalesLoss && progress->good_in_a_row == 0)
      *scale = finite ? lesser(*scale * 2, +kLargestScale) : greater(*scale / 2, 1 / kLargestScale);
  }

  static MARVIN_HOST_DEVICE void apply(Cell cell, const UpdateRule& rule, const Chunk* chunks, const Verdict* decided) {
    const Chunk chunk = chunks[cell.row];
    const Verdict verdict = *decided;
    const Index pack = cell.column;
    if (pack * kLanes >= chunk.count) return;
    const Pack g = chunk.gradients(pack);
    Pack w = load_pack(chunk.master, pack);
    Pack first = load_pack(chunk.first, pack);
    Pack second = chunk.second ? load_pack(chunk.second, pack) : Pack{};
    if (chunk.clears) store_pack(static_cast<ComputeT*>(chunk.gradient), pack, {});
    if (!verdict.applies) return;
    w += (chunk.share > 0 ? UpdateRule::step_of_statistic(w, g * chunk.share, first)
                          : rule.step(w, g * verdict.gradient_factor, verdict.rate * chunk.lr_mult, verdict.correction,
                                      chunk.decay, first, second)) *
         -1;
    store_pack(chunk.master, pack, w);
    store_pack(chunk.first, pack, first);
    if (chunk.second) store_pack(chunk.second, pack, second);
    if (chunk.copy) store_pack(chunk.copy, pack, w);
  }

  // Adds the steps that end each batch: a parameter with several uses, batches or ranks gets their sum, in ComputeT.
  Update(Steps& steps, const TrainSettings& settings) : steps_(steps), settings_(settings), model_(steps.graph.model) {
    std::map<const Parameter*, std::vector<Value*>> gradients;
    for (const Value& use : steps.graph.values) {
      if (use.parameter && use.gradient) gradients[use.parameter].push_back(use.gradient);
    }
    const Index ranks = model_.ranks().count;
    if (ranks > 1) exchange_.emplace(steps);
    steps.begin(nullptr, "gradient sum");
    for (auto& [key, parameter] : model_.parameters) {
      const std::vector<Value*>& parts = gradients[&parameter];
      parameter.trained &= !parameter.statistic || !parts.empty();
      if (!parameter.trained) continue;
      const bool sums = parts.size() != 1 || settings.train_iter * ranks > 1;
      Value* total = exchange_ ? exchange_->gradient(parameter.master)
                     : sums    ? steps.graph.lasting(parameter.master)
                               : parts.front();
      for (std::size_t i = 0; sums && i < parts.size(); ++i) steps.each<add>({total->stored_count()}, parts[i], total);
      const bool has_second = settings.optimizer.has_second_state() && !parameter.statistic;
      targets_.push_back({&parameter, total, solver_state(model_, parameter, 1),
                          has_second ? solver_state(model_, parameter, 2) : nullptr, sums,
                          std::ssize(parts) * settings.train_iter * ranks});
    }
    if (targets_.empty())
      fail(printable(model_.file.path()),
           " has nothing to train: no layer of the Training phase has unfrozen parameters");
  }

  // Adds the steps that end an iteration.
  void add_steps() {
    Graph& graph = steps_.graph;
    Value* verdict = graph.lasting(Format::array<Verdict>(1));
    Value* planned = settings_.milestones.empty() ? nullptr : graph.table(settings_.milestones);
    if (exchange_) exchange_->add_steps();
    steps_.begin(nullptr, "learning rate");
    for (const Meter& meter : graph.meters) steps_.also_reads(meter.tally);
    steps_.each<plan>({1}, settings_.schedule, settings_.optimizer, planned, std::ssize(settings_.milestones),
                      progress_of(model_), table_of_tallies(), std::ssize(graph.meters), verdict);

    add_check(verdict);

    // A very large parameter gets a launch of its own, so that the next batch can start on the layers before it.
    constexpr Index kLarge = 8 << 20;
    steps_.begin(nullptr, "update");
    std::vector<std::vector<Target>> launches(1);
    for (const Target& target : targets_)
      (target.gradient->stored_count() < kLarge ? launches.front() : launches.emplace_back()).push_back(target);
    for (const std::vector<Target>& targets : launches) {
      if (targets.empty()) continue;
      for (const Target& target : targets) {
        target.sums ? steps_.also_writes(target.gradient) : steps_.also_reads(target.gradient);
        for (Value* value : {&target.parameter->master, target.first, target.second,
                             target.parameter->copy.lasting ? &target.parameter->copy : nullptr}) {
          if (value) steps_.also_writes(value);
        }
      }
      Value* table = table_of(targets);
      steps_.each<apply>({table->shape.items(), kBlockThreads}, UpdateRule(settings_.optimizer), table, verdict);
    }
  }

 private:
  struct Target {
    Parameter* parameter;
    Value* gradient;
    Value* first;
    Value* second;
    bool sums;
    Index batches;

    Chunk chunk(Index start, double weight_decay) const {
      const ParameterSettings& own = parameter->settings;
      return {parameter->master.data<ComputeT>() + start,
              parameter->copy.lasting ? parameter->copy.data<StorageT>() + start : nullptr,
              first->data<ComputeT>() + start,
              second ? second->data<ComputeT>() + start : nullptr,
              gradient->address() + start * about(gradient->element).size,
              static_cast<int>(lesser(Chunk::kSize, gradient->stored_count() - start)),
              gradient->element != kStorage,
              sums,
              static_cast<ComputeT>(own.lr_mult),
              static_cast<ComputeT>(own.decay_mult * weight_decay),
              parameter->statistic ? 1 / static_cast<ComputeT>(batches) : 0};
    }
  };

  // The first layer's gradients come last, so the others are looked at while they are computed.
  void add_check(Value* verdict) {
    const auto layer = [](const Target& target) { return target.parameter->layer->index; };
    const auto first = layer(std::ranges::min(targets_, {}, layer));
    std::vector<Target> early;
    std::vector<Target> late;
    for (const Target& target : targets_) (layer(target) == first ? late : early).push_back(target);
    const auto add_squares = [&](const std::vector<Target>& targets, const auto& finish) {
      Value* table = table_of(targets);
      for (const Target& target : targets) steps_.also_reads(target.gradient);
      steps_.sums<4>({table->shape.items() * kBlockThreads}, steps_.bind<inspect>(table), finish);
    };
    steps_.begin(nullptr, "gradient check");
    Value* so_far = early.empty() ? nullptr : steps_.scratch(Format::array<ComputeT>(1));
    if (so_far) add_squares(early, steps_.bind<keep>(so_far));
    add_squares(
        late, steps_.bind<decide>(so_far, settings_.optimizer.clip, model_.loss_scale(), progress_of(model_), verdict));
  }

  // Lasting values get their memory in the order that they were made, so the table finds all its addresses set.
  Value* table_of(const std::vector<Target>& targets) const {
    Index count = 0;
    for (const Target& target : targets) count += divide_up(target.gradient->stored_count(), Chunk::kSize);
    return steps_.graph.table<Chunk>(count, [targets, decay = settings_.optimizer.weight_decay] {
      std::vector<Chunk> chunks;
      for (const Target& target : targets) {
        for (Index start = 0; start < target.gradient->stored_count(); start += Chunk::kSize)
          chunks.push_back(target.chunk(start, decay));
      }
      return chunks;
    });
  }

  Value* table_of_tallies() const {
    return steps_.graph.table<const Tally*>(std::ssize(steps_.graph.meters), [meters = steps_.graph.meters] {
      std::vector<const Tally*> tallies(meters.size());
      for (std::size_t i = 0; i < meters.size(); ++i) tallies[i] = meters[i].tally->data<Tally>();
      return tallies;
    });
  }

  Steps& steps_;
  const TrainSettings& settings_;
  Model& model_;
  std::vector<Target> targets_;
  std::optional<Exchange> exchange_;
};

}  // namespace marvin

// ==== run/program.hpp ================================================================================================
// One phase of a net, planned down to its launches, and the means to run it.

namespace marvin {

class Program {
 public:
  // With `training`, an iteration is train_iter batches and an update. Otherwise it is one batch.
  // It may set the model's data_budget to 0, and programs that were planned before but not loaded are then void.
  Program(Model& model, Goal goal, const TrainSettings* training = nullptr)
      : model_(model), goal_(std::move(goal)), training_(training), batches_(training ? training->train_iter : 1) {
    plan();
    if (model.data_budget == 0 || !model.device.is_gpu()) return;
    if (footprint({this}).bytes() + workspace_allowance(model) > model.room() && give_up_resident_data()) plan();
  }

  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() {
    if (arena_ && model_.device.is_gpu()) cudaStreamSynchronize(cudaStreamLegacy);
  }

  static MARVIN_HOST_DEVICE void tick(Index /*i*/, Index* clock) { ++*clock; }

  Graph& graph() const { return *graph_; }
  const std::vector<Step>& steps() const { return steps_; }
  Index batches_per_iteration() const { return batches_; }

  // The data set whose end ends a test, if there is any.
  const Source* driver() const { return graph_->sources.empty() ? nullptr : &graph_->sources.front(); }

  Index arena_bytes() const { return plan_arena(steps_).bytes(); }

  // All the device memory that it needs, with the parameters and the solver's state.
  Index bytes_without_data() const {
    Index bytes = arena_bytes();
    const auto count = [&](const Value& value) {
      bytes += value.lasting && !value.name.starts_with("data/") ? value.bytes() : 0;
    };
    for (const Value& value : graph_->values) count(value);
    for (const Value* value : model_.lasting_values()) count(*value);
    return bytes;
  }

  // Programs that never run at once share an arena.
  static Index load(const std::vector<Program*>& programs) {
    Model& model = programs.front()->model_;
    model.device.select();
    const Footprint bare = footprint(programs);
    check_fit(programs, bare);  // Timing plans takes long, and memory too.
    for (Program* program : programs) choose_plans(*program->graph_, program->steps_);
    Footprint whole = footprint(programs);
    whole.workspace = whole.arena - bare.arena;
    check_fit(programs, whole);
    model.allocate();
    const Memory arena = model.device.allocate(whole.arena);
    for (Program* program : programs) program->place(arena);
    return whole.arena;
  }

  // Returns as soon as the work is sent.
  void run(Index iterations = 1) {
    prepare();
    // NCCL needs all ranks to record the same graphs, and one may stream data that another has room for.
    if (batches_ > 1 || !graph_->feeds.empty() || (training_ && model_.ranks().count > 1)) {
      for (Index i = 0; i < iterations; ++i) run_by_batch();
      return;
    }
    // Iterations in one graph overlap: the next batch is gathered while the last update runs.
    for (Index repeats = steps_.size() < 40 ? 32 : steps_.size() < 150 ? 8 : 2; iterations > 0; repeats /= 2) {
      for (; iterations >= repeats; iterations -= repeats) {
        replay(steps_, repeats);
        model_.count_batches(graph_->phase, repeats);
      }
    }
  }

  // Runs one iteration, handing each step of its last batch and update, and a way to launch it, to `visit`.
  void walk(const std::function<void(const Step&, const std::function<void()>& launch)>& visit) {
    prepare();
    run_leading_batches();
    with_feeds([&] {
      for (const Step& step : steps_) visit(step, [&] { step.launch({&model_.device}); });
    });
  }

 private:
  void plan() {
    graph_ = GraphBuilder(model_, goal_).build();
    rewrite(*graph_);
    Steps steps(*graph_);
    steps.train_iter = batches_;
    add_forward(steps, true);
    preparation_ = std::exchange(steps.list, {});
    add_forward(steps, false);
    if (training_) add_backward(steps);
    steps.begin(nullptr, "clock");
    steps.each<tick>({1}, graph_->clock());
    std::optional<Update> update;
    if (training_) update.emplace(steps, *training_);
    const std::size_t batch_steps = steps.list.size();
    if (update) update->add_steps();
    steps_ = std::move(steps.list);
    update_steps_ = steps_.size() - batch_steps;
    // NCCL's launches are not ours to let the next kernel overlap.
    for (std::size_t i = batch_steps; i < steps_.size(); ++i) steps_[i].awaits_inputs &= model_.ranks().count == 1;
  }

  // From here on, data sets stream, which leaves their room to the net. False if that frees nothing.
  bool give_up_resident_data() {
    bool frees = false;
    for (auto& [key, value] : model_.shared_values()) {
      if (key.starts_with("data/") && !value.start) frees |= std::exchange(value.lasting, false);
    }
    if (frees) model_.data_budget = 0;
    return frees;
  }

  static Footprint footprint(const std::vector<Program*>& programs) {
    Model& model = programs.front()->model_;
    Footprint total;
    for (const Program* program : programs) {
      total.arena = greater(total.arena, program->arena_bytes());
      for (const Value& value : program->graph_->values) total.add(model.device, value);
    }
    for (const Value* value : model.lasting_values()) total.add(model.device, *value);
    // Weights pass through the device on their way to a file. A run must not find that out at its first snapshot.
    Index staged = 0;
    for (const auto& [key, parameter] : model.parameters) staged = greater(staged, parameter.master.bytes());
    total.lasting += staged;
    return total;
  }

  static void check_fit(const std::vector<Program*>& programs, const Footprint& needed) {
    Model& model = programs.front()->model_;
    Index batch = 1;
    for (const Program* program : programs) {
      for (const Source& source : program->graph_->sources) batch = greater(batch, source.batch_size);
    }
    require_room(model, needed, batch, [&](Model& trial) {
      for (const Program* program : programs) GraphBuilder(trial, program->goal_).build();
      for (auto& [key, parameter] : trial.parameters) parameter.loaded = model.parameters.at(key).loaded;
      std::deque<Program> smaller;
      std::vector<Program*> all(programs.size());
      for (std::size_t i = 0; i < all.size(); ++i)
        all[i] = &smaller.emplace_back(trial, programs[i]->goal_, programs[i]->training_);
      return footprint(all);
    });
  }

  void add_forward(Steps& steps, bool constants) const {
    for (const auto& layer : graph_->layers) {
      if (constants != (!layer->out.empty() && layer->out[0] && layer->out[0]->constant)) continue;
      for (Value* output : layer->out) {
        if (constants) output->lasting = true;
      }
      steps.begin(layer.get(), constants ? "weights" : "forward");
      at_place(layer->entry->place(), [&] {
        check_narrowed_inputs(steps, *layer);
        layer->forward(steps);
      });
    }
  }

  void add_backward(Steps& steps) const {
    if (graph_->meters.empty())
      fail(printable(model_.file.path()), " has no Loss layer in the Training phase, so there is nothing to train");
    for (auto each = graph_->layers.rbegin(); each != graph_->layers.rend(); ++each) {
      Layer& layer = **each;
      const auto has_gradient = [](const Value* output) { return output && output->gradient; };
      if (!layer.out.empty() && std::none_of(layer.out.begin(), layer.out.end(), has_gradient)) continue;
      steps.begin(&layer, "backward");
      at_place(layer.entry->place(), [&] { layer.backward(steps); });
    }
  }

  void place(const Memory& arena) {
    arena_ = arena;
    for (Value& value : graph_->values) value.allocate(model_.device);
    plan_arena(steps_).place(arena.get());
    for (const Step& step : preparation_) step.set_pointers();
    for (const Step& step : steps_) {
      step.set_pointers();
      // The libraries load kernels and open connections on first use, which is not safe while a graph is recorded.
      if ((step.convolution || step.is_collective) && model_.device.is_gpu()) step.launch({&model_.device});
    }
  }

  void prepare() {
    model_.device.select();
    if (std::exchange(prepared_for_, model_.weights_version) == model_.weights_version) return;
    for (const Step& step : preparation_) step.launch({&model_.device});
  }

  void with_feeds(const std::function<void()>& run_batch) {
    const Index batch = model_.batches(graph_->phase);
    for (const auto& feed : graph_->feeds) feed->before_batch(batch);
    run_batch();
    model_.count_batches(graph_->phase, 1);
    for (const auto& feed : graph_->feeds) feed->after_batch(batch);
  }

  void run_leading_batches() {
    for (Index batch = 1; batch < batches_; ++batch)
      with_feeds([&] { replay(std::span(steps_).first(steps_.size() - update_steps_), 1); });
  }

  void run_by_batch() {
    run_leading_batches();
    with_feeds([&] { replay(steps_, 1); });
  }

  void replay(std::span<const Step> steps, Index repeats) {
    if (!model_.device.is_gpu()) {
      for (Index i = 0; i < repeats * std::ssize(steps); ++i) steps[i % steps.size()].launch({&model_.device});
      return;
    }
    auto recorded = graphs_.find({steps.size(), repeats});
    if (recorded == graphs_.end()) {
      Hazards hazards;
      std::vector<CudaGraph::Task> tasks;
      for (Index i = 0; i < repeats * std::ssize(steps); ++i) {
        const Step& step = steps[i % steps.size()];
        std::vector<int> after = hazards.add(step);
        const bool settled =
            step.convolution &&
            (after.empty() || !step.convolution->weights_come_from(steps[after.front() % steps.size()]));
        tasks.push_back({step.launch, after, step.awaits_inputs, settled});
      }
      recorded = graphs_.try_emplace({steps.size(), repeats}, model_.device, tasks).first;
    }
    recorded->second.launch();
  }

  Model& model_;
  Goal goal_;
  const TrainSettings* training_;
  std::unique_ptr<Graph> graph_;
  Index batches_;
  std::vector<Step> preparation_;  // Run again only when the weights have changed.
  std::vector<Step> steps_;
  std::size_t update_steps_ = 0;  // They come last.
  Index prepared_for_ = -1;
  Memory arena_;
  std::map<std::pair<std::size_t, Index>, CudaGraph> graphs_;
};

}  // namespace marvin

// ==== run/debug.hpp ==================================================================================================
// Looking at the numbers that each step writes: for debug_mode, and to name the layer where a run went wrong.

namespace marvin {

struct Magnitude {
  double mean_absolute = 0;
  Index not_finite = 0;
};

inline Magnitude magnitude_of(const Device& device, const Value& value) {
  const Record numbers = download(device, value);
  Magnitude magnitude;
  for (Index i = 0, count = numbers.shape.count(); i < count; ++i) {
    is_finite(numbers[i]) ? void(magnitude.mean_absolute += std::abs(numbers[i]) / static_cast<double>(count))
                          : void(++magnitude.not_finite);
  }
  return magnitude;
}

// Runs one batch, and calls back with each response or gradient that a layer writes.
inline void inspect_steps(
    Program& program, const std::function<void(const Step&, double milliseconds, const Value&, Magnitude)>& report) {
  const Device& device = program.graph().model.device;
  const Stopwatch stopwatch(device);
  program.walk([&](const Step& step, const std::function<void()>& launch) {
    const double milliseconds = stopwatch.milliseconds(launch);
    for (const Value* value : step.writes) {
      const bool holds_numbers = value->element == kStorage || value->element == kCompute;
      if (step.layer && holds_numbers && !value->name.empty())
        report(step, milliseconds, *value, magnitude_of(device, *value));
    }
  });
}

inline void print_steps(Program& program) {
  inspect_steps(program, [&](const Step& step, double milliseconds, const Value& value, Magnitude magnitude) {
    program.graph().model.console().notice(text(step.name(), ": ", fixed_text(milliseconds, 3), " ms; ",
                                                printable(value.name), ": mean |x| ", magnitude.mean_absolute, ", ",
                                                magnitude.not_finite, " not finite"));
  });
}

// The end of a message. Empty if this batch is sound.
inline std::string first_step_at_fault(Program& program) {
  std::string found;
  inspect_steps(program, [&](const Step& step, double /*milliseconds*/, const Value& value, Magnitude magnitude) {
    if (!found.empty() || magnitude.not_finite == 0) return;
    found = text("; the first numbers that are not finite come from ", step.layer->entry->place(), ", in ",
                 quote(value.name));
  });
  return found;
}

}  // namespace marvin

// ==== run/readings.hpp ===============================================================================================
// The losses and accuracies of a program, brought to the host without stopping the device.

namespace marvin {

struct Reading {
  const Meter* meter;
  Tally tally;

  double loss() const { return tally.loss / tally.count; }
  double accuracy() const { return meter->has_accuracy && tally.scored > 0 ? tally.correct / tally.scored : 0; }
};

// The groups that follow the iteration number in the original's lines.
inline std::string losses_text(const std::vector<Reading>& readings) {
  std::string line;
  for (const Reading& reading : readings) {
    line += text(" loss = ", reading.loss(), " * ", reading.meter->loss_weight);
    line += reading.meter->has_accuracy ? text("  eval = ", reading.accuracy(), "   ") : "   ";
  }
  return line;
}

// Copies of small values as they will be when the work sent so far is done.
class Readout {
 public:
  Readout(Graph& graph, const std::vector<const Value*>& others) : graph_(graph), values_(others) {
    values_.push_back(graph.model.faults());
    for (const Meter& meter : graph.meters) values_.push_back(meter.tally);
    for (const Value* value : values_) offsets_.push_back(offsets_.back() + round_up(value->bytes(), 16));
    host_ = graph.model.device.allocate_pinned(offsets_.back());
  }
  Readout(const Readout&) = delete;
  Readout& operator=(const Readout&) = delete;

  void request() {
    const Device& device = graph_.model.device;
    for (std::size_t i = 0; i < values_.size(); ++i)
      device.copy_later(host_.get() + offsets_[i], values_[i]->address(), values_[i]->bytes());
    done_.set({&device});
  }

  // Waits for the request, and throws if a kernel has reported bad data.
  std::vector<Reading> collect() const {
    done_.wait();
    std::size_t next = values_.size() - graph_.meters.size();
    graph_.model.throw_if(get<FaultRecord>(next - 1));
    std::vector<Reading> readings;
    for (const Meter& meter : graph_.meters) readings.push_back({&meter, get<Tally>(next++)});
    return readings;
  }

  // One of the others, after collect().
  template <class T>
  const T& get(std::size_t i) const {
    return *reinterpret_cast<const T*>(host_.get() + offsets_[i]);
  }

 private:
  Graph& graph_;
  std::vector<const Value*> values_;
  std::vector<Index> offsets_{0};
  Memory host_;
  Marker done_;
};

inline void clear_tallies(Graph& graph) {
  for (const Meter& meter : graph.meters) graph.model.device.zero(meter.tally->address(), sizeof(Tally));
}

}  // namespace marvin

// ==== run/tester.hpp =================================================================================================
// One pass over a data set: scoring it, and writing responses to files.

namespace marvin {

inline void refuse_overwriting(const Names& outputs, const Names& inputs) {
  std::set<std::string> read;
  std::set<std::string> written;
  for (const std::string& input : inputs) read.insert(real_path(input));
  for (const std::string& output : outputs) {
    if (read.contains(real_path(output))) fail("the output ", quote(output), " is also an input; choose another name");
    if (!written.insert(real_path(output)).second) fail("two outputs would be the same file ", quote(output));
  }
}

inline Names input_files(const Model& model) {
  Names files = model.file.files_named();
  for (const auto& [response, file] : model.options.inputs) files.push_back(file);
  return files;
}

inline void require_weights(const Model& model, const Names& weight_files) {
  const std::string missing = missing_weights(model);
  if (missing.empty()) return;
  fail("no weights were given for ", missing, weight_files.empty() ? "" : ": no record of that name and size is in ",
       printable(join(weight_files)));
}

// The real rows of one response, in one file or in one per `save_every` batches. None appears before commit().
class FeatureFiles {
 public:
  FeatureFiles(const Value& response, const Value& kept, std::string path, Index batches, Index save_every)
      : source_(response.source), kept_(kept), path_(std::move(path)), batches_(batches), save_every_(save_every) {}

  Names paths() const {
    if (save_every_ == 0) return {path_};
    Names names;
    for (Index part = 0; part < divide_up(batches_, save_every_); ++part) names.push_back(path_of(part));
    return names;
  }

  // One that a killed command left may be as large as the data set.
  void remove_drafts() const {
    std::set<std::string> names;
    for (const std::string& path : paths()) names.insert(std::filesystem::path(path).filename());
    OutputFile::remove_drafts(folder_of(path_), [&](const std::string& target) { return names.contains(target); });
  }

  void add(Index batch, const char* data) {
    const Index per_file = save_every_ > 0 ? save_every_ : batches_;
    if (batch % per_file == 0) {
      if (!files_.empty()) files_.back()->finish();
      Index rows = 0;
      for (Index next = batch; next < lesser(batches_, batch + per_file); ++next) rows += rows_in(next);
      files_.push_back(std::make_unique<TensorWriter>(save_every_ > 0 ? path_of(batch / per_file) : path_));
      files_.back()->begin("", kept_.element, kept_.shape.with(0, rows));
    }
    files_.back()->write({data, static_cast<std::size_t>(kept_.bytes() / kept_.shape.items() * rows_in(batch))});
  }

  void finish() { files_.back()->finish(); }

  void commit() {
    for (const auto& file : files_) file->commit();
  }

 private:
  std::string path_of(Index part) const { return text(path_, '_', part, path_.ends_with(".npy") ? ".npy" : ".tensor"); }

  Index rows_in(Index batch) const {
    return source_ ? real_rows(kept_.shape.items(), source_->items_in(batch), source_->batch_size)
                   : kept_.shape.items();
  }

  const Source* source_;
  const Value& kept_;
  std::string path_;
  Index batches_;
  Index save_every_;
  std::vector<std::unique_ptr<TensorWriter>> files_;
};

struct TestRequest {
  Names responses{};
  Names files{};
  Index save_every = 0;
  Names weight_files{};
  bool scores = true;
};

class Tester {
 public:
  Tester(Model& model, const RunSettings& settings, TestRequest request)
      : model_(model), settings_(settings), request_(std::move(request)) {
    if (request_.responses.size() != request_.files.size()) {
      fail("there are ", request_.responses.size(), " responses but ", request_.files.size(), " files");
    }
    goal_ = {.kept = request_.responses, .losses = request_.scores, .for_files = true};
    // With nothing to score or save, the net still runs to its ends.
    if (goal_.kept.empty() && !GraphBuilder(model, goal_).has_losses()) goal_.kept = GraphBuilder(model, goal_).ends();
    GraphBuilder(model, goal_).build();  // Declares the parameters.
  }

  void load(const Names& weight_files) {
    for (const std::string& file : request_.weight_files = weight_files) load_weights(model_, file);
  }

  // Returns each loss over all the items.
  std::vector<Reading> run() {
    require_weights(model_, request_.weight_files);
    // Each item is read once. Copying them all first would keep the GPU waiting; streaming them does not.
    constexpr Index kQuickToCopy = 32 << 20;
    model_.data_budget = lesser(model_.data_budget, kQuickToCopy);
    program_ = std::make_unique<Program>(model_, goal_);
    Graph& graph = program_->graph();
    const Source* driver = program_->driver();
    batches_ = driver ? driver->batches() : 1;
    const std::vector<const Value*> kept = plan_files();
    Program::load({program_.get()});
    model_.set_batches(Testing, 0);
    for (const Meter& meter : graph.meters) totals_.push_back({&meter, {}});

    // While the device runs one batch, the host writes the one before.
    std::array<Readout, 2> readouts{Readout(graph, kept), Readout(graph, kept)};
    for (Index batch = 0; batch <= batches_; ++batch) {
      if (batch < batches_) {
        clear_tallies(graph);
        settings_.debug_mode ? print_steps(*program_) : program_->run();
        readouts[batch % 2].request();
      }
      if (batch > 0) finish_batch(batch - 1, readouts[(batch - 1) % 2]);
    }
    for (FeatureFiles& files : files_) files.finish();  // A full disk must stop them all.
    for (FeatureFiles& files : files_) files.commit();
    if (request_.scores) print_totals(driver ? driver->items : 1);
    return totals_;
  }

 private:
  // Runs a bad batch again, to name the first layer at fault.
  std::vector<Reading> checked_readings(Index batch, const Readout& readout) {
    try {
      std::vector<Reading> readings = readout.collect();
      for (const Reading& reading : readings) {
        if (!is_finite(reading.tally.loss)) fail(reading.meter->layer->place(), ": the loss is not finite");
      }
      return readings;
    } catch (const Error& error) {
      model_.set_batches(Testing, batch);
      const std::string culprit = first_step_at_fault(*program_);
      model_.device.zero(model_.faults()->address(), sizeof(FaultRecord));
      fail("batch ", batch, ": ", error.what(), culprit);
    }
  }

  std::vector<const Value*> plan_files() {
    const Graph& graph = program_->graph();
    std::vector<const Value*> kept;
    Names outputs;
    for (std::size_t i = 0; i < request_.files.size(); ++i) {
      const std::string& name = request_.responses[i];
      kept.push_back(graph.kept.at(name));
      const Names paths =
          files_.emplace_back(*graph.responses.at(name), *kept.back(), request_.files[i], batches_, request_.save_every)
              .paths();
      outputs.insert(outputs.end(), paths.begin(), paths.end());
    }
    Names inputs = input_files(model_);
    inputs.insert(inputs.end(), request_.weight_files.begin(), request_.weight_files.end());
    refuse_overwriting(outputs, inputs);
    for (const FeatureFiles& files : files_) files.remove_drafts();
    return kept;
  }

  void finish_batch(Index batch, const Readout& readout) {
    const std::vector<Reading> readings = checked_readings(batch, readout);
    for (std::size_t i = 0; i < readings.size(); ++i) {
      const Tally& tally = readings[i].tally;
      Tally& total = totals_[i].tally;
      total = {total.loss + tally.loss, total.count + tally.count, total.correct + tally.correct,
               total.scored + tally.scored};
    }
    for (std::size_t i = 0; i < files_.size(); ++i) files_[i].add(batch, &readout.get<char>(i));
    Console& console = model_.console();
    if (console.stop_requested()) fail("interrupted; no file was written");
    if (request_.scores && settings_.display_iter > 0 && batch % settings_.display_iter == 0) {
      console.result(text("Iteration ", batch, "  ", losses_text(readings), '\n'));
    }
    const Source* driver = program_->driver();
    if (driver)
      console.progress(request_.scores ? "Testing" : "Extracting",
                       lesser(driver->items, (batch + 1) * driver->batch_size), driver->items, "");
  }

  void print_totals(Index items) const {
    std::string line = text("Average over ", batches_, " iterations  ");
    for (const Reading& total : totals_) line += text(" eval = ", total.accuracy(), "  ");
    model_.console().result(text(line, "\nMean over ", items, " items:", losses_text(totals_), '\n'));
  }

  Model& model_;
  const RunSettings& settings_;
  TestRequest request_;
  Goal goal_;
  std::unique_ptr<Program> program_;
  Index batches_ = 0;
  std::deque<FeatureFiles> files_;
  std::vector<Reading> totals_;
};

}  // namespace marvin

// ==== run/top_activations.hpp ========================================================================================
// The patches of the data that excite chosen channels most.

namespace marvin {

// Which cells of the data each position of a response depends on.
class Patches {
 public:
  using Number = std::conditional_t<kStorage == Element::BFloat16, ComputeT, StorageT>;

  Patches(const Value& data, const Value& response) : data_(data.shape), positions_(response.shape.spatial()) {
    const std::size_t rank = positions_.size();
    for (const Value* value : {&data, &response}) {
      if (value->field.empty() || value->field.size() != value->shape.spatial().size())
        fail("the positions of ", quote(value->name), " do not stand for patches of the net's input");
    }
    bool follows =
        data.field.size() == rank && data.source == response.source && data_.items() == response.shape.items();
    for (std::size_t axis = 0; follows && axis < rank; ++axis) {
      const Field& cell = data.field[axis];
      const Field& field = response.field[axis];
      follows = cell.gap > 0 && field.size >= cell.size;
      fields_.push_back(
          {(field.size - cell.size) / cell.gap + 1, field.gap / cell.gap, (field.offset - cell.offset) / cell.gap});
    }
    if (!follows) fail(quote(response.name), " is not computed from patches of ", quote(data.name));
    for (const Field& field : fields_) shape_.push_back(static_cast<Index>(field.size));
    shape_.check_limits();
  }

  // Cells outside the data are 0.
  Record cut(const Record& batch, Index item, Index position) const {
    std::vector<Number> cells(shape_.count());
    for (Index i = 0; i < std::ssize(cells); ++i) {
      const Index offset = source(position, i);
      cells[i] = static_cast<Number>(static_cast<ComputeT>(offset < 0 ? 0 : batch[item * data_.item_size() + offset]));
    }
    return Record::of("", kElementOf<Number>, shape_, std::move(cells));
  }

 private:
  Index source(Index position, Index cell) const {
    Index offset = 0;
    Index stride = 1;
    for (int axis = positions_.rank() - 1; axis >= 0; --axis) {
      const Field& field = fields_[axis];
      const double start = field.offset + field.gap * static_cast<double>(position % positions_[axis]);
      const Index at = static_cast<Index>(std::floor(start)) + cell % shape_[axis + 1];
      if (at < 0 || at >= data_[axis + 2]) return -1;
      offset += at * stride;
      stride *= data_[axis + 2];
      position /= positions_[axis];
      cell /= shape_[axis + 1];
    }
    return offset + cell * stride;
  }

  Shape data_;
  Shape positions_;
  Shape shape_{data_.channels()};
  std::vector<Field> fields_;
};

// The best patches so far for one channel.
class Ranking {
 public:
  Ranking(const Value& data, const Value& response, Index channel, Index top)
      : patches_(data, response), channel_(channel), top_(top), name_(text(printable(response.name), '_', channel)) {
    if (channel >= response.shape.channels())
      fail("there is no channel ", channel, " in ", quote(response.name), ", which is ", response.shape);
  }

  // A response's name may hold slashes, which must not lead to another folder.
  std::string file(const std::string& prefix) const {
    std::string name = name_;
    std::replace(name.begin(), name.end(), '/', '_');
    return prefix + name + ".tensor";
  }

  void add(const Record& data, const Record& response, Index items) {
    const Index positions = response.shape.positions();
    for (Index item = 0; item < items; ++item) {
      for (Index position = 0; position < positions; ++position) {
        const double score = response[(item * response.shape.channels() + channel_) * positions + position];
        if (std::ssize(best_) == top_ && score <= best_.rbegin()->first) continue;
        if (std::ssize(best_) == top_) best_.erase(std::prev(best_.end()));
        best_.emplace(score, Hit{item, position, {}});
      }
    }
    for (auto& [score, hit] : best_) {
      if (!hit.patch.data) hit.patch = patches_.cut(data, hit.item, hit.position);
    }
  }

  void save(const std::string& prefix, Console& console) const {
    std::string line = name_ + ':';
    std::vector<Record> records;
    for (const auto& [score, hit] : best_) {
      line += text(' ', score);
      records.push_back(hit.patch);
    }
    write_records(file(prefix), records);
    console.result(line + '\n');
  }

 private:
  struct Hit {
    Index item;
    Index position;
    Record patch;  // Cut only if the hit outlasts its batch. An initializer here crashes nvcc 12.9 with g++ 14.
  };

  Patches patches_;
  Index channel_;
  Index top_;
  std::string name_;
  std::multimap<double, Hit, std::greater<>> best_;
};

struct ActivationRequest {
  Names weight_files;
  std::string data;
  Names responses;
  std::vector<std::vector<Index>> channels;  // A list per response.
  std::string prefix;
  Index top = 1;
  Index most_batches = 1;
};

// Scans the data of `data_phase` once, in order, with every layer behaving as in testing.
inline void save_top_activations(Model& model, Phase data_phase, const ActivationRequest& request) {
  Goal goal{.data_phase = data_phase, .kept = request.responses, .losses = false, .for_files = true};
  goal.kept.push_back(request.data);
  const std::unique_ptr<Graph> written = GraphBuilder(model, goal).build();
  std::vector<std::pair<std::size_t, Ranking>> rankings;
  Names outputs;
  for (std::size_t i = 0; i < request.responses.size(); ++i) {
    for (const Index channel : request.channels[i]) {
      rankings.emplace_back(i, Ranking(*written->responses.at(request.data),
                                       *written->responses.at(request.responses[i]), channel, request.top));
      outputs.push_back(rankings.back().second.file(request.prefix));
    }
  }
  Names inputs = input_files(model);
  inputs.insert(inputs.end(), request.weight_files.begin(), request.weight_files.end());
  refuse_overwriting(outputs, inputs);
  model.allocate_parameters();
  for (const std::string& file : request.weight_files) load_weights(model, file);
  require_weights(model, request.weight_files);
  for (const std::string& output : outputs) const OutputFile trial(output);

  Program program(model, goal);
  Program::load({&program});
  model.set_batches(Testing, 0);
  std::vector<const Value*> kept;
  for (const std::string& name : goal.kept) kept.push_back(program.graph().kept.at(name));
  Readout readout(program.graph(), kept);
  const auto record = [&](std::size_t i) {
    return Record{"", kept[i]->element, kept[i]->shape, &readout.get<char>(i)};
  };
  const Source* source = written->responses.at(request.data)->source;
  const Index batches = lesser(request.most_batches, source ? source->batches() : 1);
  const Index rows = kept.back()->shape.items();
  for (Index batch = 0; batch < batches; ++batch) {
    program.run();
    readout.request();
    readout.collect();
    const Index items = source ? real_rows(rows, source->items_in(batch), source->batch_size) : rows;
    for (auto& [response, ranking] : rankings) ranking.add(record(kept.size() - 1), record(response), items);
    model.console().progress("Scanning", (batch + 1) * rows, batches * rows, "");
  }
  for (const auto& [response, ranking] : rankings) ranking.save(request.prefix, model.console());
}

}  // namespace marvin

// ==== cli/terminal.hpp ===============================================================================================
// The command line's console: results on standard output; notices, and a progress bar, on standard error.

namespace marvin::cli {

class Terminal : public Console {
 public:
  Terminal() = default;
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal() override {
    erase_bar();
    std::fflush(stdout);
    for (const auto& [number, action] : replaced_) ::sigaction(number, &action, nullptr);
  }

  // From here on, Ctrl-C, SIGTERM, a closed terminal or a closed pipe asks the work to stop. Only a second Ctrl-C
  // kills it: `timeout` and job schedulers send theirs more than once.
  void catch_signals() {
    signalled_ = 0;
    struct sigaction action{};
    action.sa_handler = [](int number) { signalled_ = signalled_ == 0 ? number : signalled_.load(); };
    for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
      ::sigaction(number, nullptr, &replaced_[number]);
      if (number == SIGHUP && replaced_[number].sa_handler == SIG_IGN) continue;  // As nohup asks.
      action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
      ::sigaction(number, &action, nullptr);
    }
  }

  // For the ranks after the first, which would only repeat it.
  void mute() { muted_ = true, interactive_ = false; }

  int signal_number() const { return replaced_.empty() ? 0 : signalled_.load(); }
  bool stop_requested() override { return signal_number() != 0; }

  void result(const std::string& content) override { print(stdout, content); }
  void notice(const std::string& line) override { print(stderr, line + '\n'); }

  void progress(const std::string& task, Index done, Index total, const std::string& detail) override {
    const Clock::time_point now = Clock::now();
    if (task != task_ || done < done_at_start_) {
      if (!interactive_ && task.starts_with("Timing")) notice(task);
      task_ = task, started_ = now, done_at_start_ = done;
    }
    if (!interactive_ || (now - drawn_ < std::chrono::milliseconds(100) && !bar_.empty() && done < total)) return;
    drawn_ = now;
    constexpr Index kWidth = 20;
    const Index filled = kWidth * done / greater<Index>(total, 1);
    bar_ = text(task, " [", std::string(filled, '#'), std::string(kWidth - filled, '.'), "] ",
                100 * done / greater<Index>(total, 1), '%');
    if (done > done_at_start_) {
      const double speed =
          static_cast<double>(done - done_at_start_) / std::chrono::duration<double>(now - started_).count();
      bar_ += text("  ", fixed_text(speed, 0), " items/s  ", detail, detail.empty() ? "" : "  ",
                   clock_text(static_cast<double>(total - done) / speed), " left");
    }
    draw_bar();
    if (done == total) erase_bar(), bar_.clear();
  }

 private:
  using Clock = std::chrono::steady_clock;

  static std::string clock_text(double seconds) {
    const auto whole = static_cast<Index>(seconds);
    const auto two_digits = [](Index n) { return text(n / 10, n % 10); };
    return text(whole / 3600, ':', two_digits(whole / 60 % 60), ':', two_digits(whole % 60));
  }

  void print(std::FILE* stream, const std::string& content) {
    if (muted_) return;
    erase_bar();
    std::fwrite(content.data(), 1, content.size(), stream);
    std::fflush(stream);
    mid_line_ = !content.ends_with('\n');
    draw_bar();
  }

  void draw_bar() const {
    winsize size{};
    const int columns = ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 120;
    if (!bar_.empty() && !mid_line_) std::fprintf(stderr, "\r%.*s\x1b[K", columns - 1, bar_.c_str());
  }

  void erase_bar() const {
    if (!bar_.empty() && !mid_line_) std::fputs("\r\x1b[K", stderr);
  }

  static inline std::atomic<int> signalled_{0};
  std::map<int, struct sigaction> replaced_;
  bool interactive_ = ::isatty(STDERR_FILENO) != 0;
  bool muted_ = false;
  bool mid_line_ = false;
  std::string task_;
  std::string bar_;
  Index done_at_start_ = 0;
  Clock::time_point started_;
  Clock::time_point drawn_;
};

}  // namespace marvin::cli

// ==== cli/arguments.hpp ==============================================================================================
// The operands and options of one command.

namespace marvin::cli {

struct UsageError : Error {
  using Error::Error;
};

inline Index whole_number(const std::string& digits, const std::string& what, Index largest = INT64_MAX) {
  Index number = -1;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size() || number < 0 || number > largest) {
    throw UsageError(text(what, " must be a whole number from 0, not ", quote(digits)));
  }
  return number;
}

struct Arguments {
  std::shared_ptr<Terminal> terminal = std::make_shared<Terminal>();
  Options options{.console = terminal};
  Names words{};  // All that follow the command.
  Names operands{};
  Names flags{};  // Those that were given.
  Phase phase = Training;

  bool has(const std::string& flag) const { return contains(flags, flag); }
  std::string operand(std::size_t i) const { return i < operands.size() ? operands[i] : ""; }
};

inline std::pair<std::string, std::string> assignment(const std::string& written, const char* form) {
  const std::size_t equals = written.find('=');
  if (equals == std::string::npos || equals == 0) throw UsageError(text("expected ", form, ", not ", quote(written)));
  return {written.substr(0, equals), written.substr(equals + 1)};
}

struct Flag {
  const char* name;
  const char* value;  // Null if it takes none.
  const char* help;
  void (*apply)(Arguments&, const std::string&) = nullptr;
};

inline const std::vector<Flag>& all_flags() {
  static const std::vector<Flag> flags{
      {"--device", "cpu|N[,N..]", "where to run, in place of the net file's \"GPU\"",
       [](Arguments& a, const std::string& value) {
         a.options.devices.assign(value == "cpu", Device::kCpu);
         if (value == "cpu") return;
         for (const std::string& id : split(value.empty() ? "," : value)) {
           a.options.devices.push_back(static_cast<int>(whole_number(id, "--device, unless cpu,", INT32_MAX)));
         }
       }},
      {"--set", "LAYER.KEY=VALUE", "override a key of a layer, or of train or test",
       [](Arguments& a, const std::string& value) {
         if (assignment(value, "--set LAYER.KEY=VALUE").first.find('.') == std::string::npos) {
           throw UsageError("expected --set LAYER.KEY=VALUE, not " + quote(value));
         }
         a.options.overrides.push_back(value);
       }},
      {"--input", "RESPONSE=FILE", "feed a data response from a .npy or .tensor file",
       [](Arguments& a, const std::string& value) {
         const auto [response, file] = assignment(value, "--input RESPONSE=FILE");
         a.options.inputs[response] = file;
       }},
      {"--shape", "RESPONSE=N,C,..", "feed a data response with random data of this shape",
       [](Arguments& a, const std::string& value) {
         const auto [response, sizes] = assignment(value, "--shape RESPONSE=N,C,H,W");
         Shape& shape = a.options.shapes[response] = {};
         for (const std::string& size : split(sizes)) shape.push_back(whole_number(size, "each size of --shape"));
         shape.check_limits();
         if (shape.empty() || shape.count() == 0) throw UsageError("--shape " + printable(value) + " is empty");
       }},
      {"--seed", "N", "fix every random draw",
       [](Arguments& a, const std::string& value) { a.options.seed = whole_number(value, "--seed"); }},
      {"--no-fuse", nullptr, "run each layer as written, with no rewrites",
       [](Arguments& a, const std::string&) { a.options.fuse = false; }},
      {"--deterministic", nullptr, "use only GPU plans that repeat bit for bit, chosen without timing",
       [](Arguments& a, const std::string&) { a.options.deterministic = true; }},
      {"--tf32", nullptr, "in a float build, let tensor cores round the inputs of products",
       [](Arguments& a, const std::string&) { a.options.tf32 = true; }},
      {"--phase", "train|test", "what to time (default: train)",
       [](Arguments& a, const std::string& value) {
         if (value != "train" && value != "test") throw UsageError("--phase is train or test, not " + quote(value));
         a.phase = value == "train" ? Training : Testing;
       }},
      {"--resume", nullptr, "go on from the newest whole snapshot of the last run"},
      {"--json", nullptr, "print JSON"},
  };
  return flags;
}

// `allowed` names the flags that this command takes.
inline void parse(const Names& words, const Names& allowed, Arguments& arguments) {
  arguments.words = words;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (!word->starts_with("--")) {
      arguments.operands.push_back(*word);
      continue;
    }
    const std::size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    if (!contains(allowed, name)) throw UsageError("unknown option " + quote(name) + nearest_hint(name, allowed));
    const Flag& flag =
        *std::find_if(all_flags().begin(), all_flags().end(), [&](const Flag& f) { return f.name == name; });
    if (!flag.value && equals != std::string::npos) throw UsageError(name + " takes no value");
    if (flag.value && equals == std::string::npos && word + 1 == words.end())
      throw UsageError(text(name, " needs ", flag.value));
    const std::string value = !flag.value ? "" : equals != std::string::npos ? word->substr(equals + 1) : *++word;
    if (flag.apply) flag.apply(arguments, value);
    arguments.flags.push_back(name);
  }
}

}  // namespace marvin::cli

// ==== cli/activate_command.hpp =======================================================================================
// marvin activate.

namespace marvin::cli {

// "[0,1,2],[0,5]". The commas between lists, and brackets around them all, are optional.
inline std::vector<std::vector<Index>> channel_lists(std::string written) {
  std::erase_if(written, [](unsigned char c) { return std::isspace(c); });
  if (written.starts_with("[[") && written.ends_with("]]")) written = written.substr(1, written.size() - 2);
  std::vector<std::vector<Index>> lists;
  for (std::string rest = written; !rest.empty(); rest.erase(0, rest.starts_with(','))) {
    const std::size_t end = rest.find(']');
    if (!rest.starts_with('[') || end == std::string::npos)
      throw UsageError("CHANNELS is a list in brackets per response, such as [0,1],[5], not " + quote(written));
    lists.emplace_back();
    for (const std::string& number : split(rest.substr(1, end - 1)))
      lists.back().push_back(whole_number(number, "each of CHANNELS"));
    rest.erase(0, end + 1);
  }
  return lists;
}

inline int activate(Arguments& arguments) {
  const ActivationRequest request{split(arguments.operand(1)),
                                  arguments.operand(2),
                                  split(arguments.operand(3)),
                                  channel_lists(arguments.operand(4)),
                                  arguments.operand(5),
                                  whole_number(arguments.operand(6), "TOP_K"),
                                  whole_number(arguments.operand(7), "MAX_ITERATIONS")};
  if (request.responses.empty() || request.responses.size() != request.channels.size()) {
    throw UsageError(text("activate needs a list of channels for each response: there are ", request.responses.size(),
                          " responses and ", request.channels.size(), " lists"));
  }
  if (request.top == 0 || request.most_batches == 0) throw UsageError("TOP_K and MAX_ITERATIONS must be at least 1");
  Model model(arguments.operand(0), arguments.options);
  model.start(model.file.block<RunSettings>("test"));
  save_top_activations(model, has_data(model.file, Training) ? Training : Testing, request);
  return 0;
}

}  // namespace marvin::cli

// ==== cli/cut_files.hpp ==============================================================================================
// Reading a mapped file past its end raises SIGBUS, which would end the program without a word.

namespace marvin::cli {

class CutFileGuard {
 public:
  CutFileGuard() {
    struct sigaction action{};
    action.sa_sigaction = report;
    action.sa_flags = SA_SIGINFO;
    ::sigaction(SIGBUS, &action, &replaced_);
  }
  CutFileGuard(const CutFileGuard&) = delete;
  CutFileGuard& operator=(const CutFileGuard&) = delete;
  ~CutFileGuard() { ::sigaction(SIGBUS, &replaced_, nullptr); }

 private:
  static void report(int number, siginfo_t* info, void* /*context*/) {
    const std::string_view name = MappedFile::name_at(info->si_addr);
    if (name.empty()) return void((std::signal(number, SIG_DFL), std::raise(number)));
    static std::atomic_flag reported;
    while (reported.test_and_set()) ::pause();  // Several threads may have been reading it.
    const std::array<std::string_view, 3> parts{"error: ", name, " was cut short or became unreadable while in use\n"};
    for (const std::string_view part : parts) {
      if (::write(STDERR_FILENO, part.data(), part.size()) < 0) break;
    }
    ::_exit(1);
  }

  struct sigaction replaced_{};
};

}  // namespace marvin::cli

// ==== cli/doctor_command.hpp =========================================================================================
// marvin doctor: what this build has and finds, whether it computes correctly, and what to fix.

#ifdef MARVIN_NCCL
#include <nccl.h>
#endif

namespace marvin::cli {

inline std::string cuda_version_text(int number) { return text(number / 1000, '.', number % 1000 / 10); }

inline std::string version() {
  return text("marvin ", kVersion, " (StorageT=", about(kStorage).name, " ComputeT=", about(kCompute).name, ", CUDA ",
              cuda_version_text(CUDART_VERSION), ", cuDNN ", cudnnGetVersion(), ")\n");
}

// The first plan that builds. If none does, the last one's error says why.
inline Plan first_plan(const Engine& engine, const Device& device, const Problem& problem) {
  std::string reason = "it offers no plan";
  for (const Engine::Draft& draft : engine.propose(device, problem, {})) {
    try {
      return draft();
    } catch (const Error& error) {
      reason = error.what();
    }
  }
  fail(reason);
}

// On -1, 0 and 1, whose sums are exact in every precision.
inline void compare_with_cpu(const Engine& engine, const Device& device, Index window) {
  const Problem problem{
      {2, 16, 16, 1, WindowSettings{.size = {window}}.over({8, 8, 8}, WindowSettings::Sizing::RoundDown)}};
  const Index inputs = problem.in_rows() * problem.in_channels;
  const Index given = inputs + problem.out_channels * problem.filter_size();
  const Index count = given + problem.result_count();
  const Index bytes = count * Index{sizeof(StorageT)};
  const auto operands = [&](const Memory& memory) {
    auto* numbers = reinterpret_cast<StorageT*>(memory.get());
    return Operands{.x = numbers, .w = numbers + inputs, .y = numbers + given};
  };
  const Memory expected = Device().allocate(bytes);
  const Memory found = Device().allocate(bytes);
  const Memory there = device.allocate(bytes);
  for (Index i = 0; i < given; ++i) operands(expected).x[i] = narrow(static_cast<ComputeT>(Random{}.below(3, i) - 1));
  device.copy(there.get(), expected.get(), bytes);
  const Plan plan = first_plan(engine, device, problem);
  const Memory workspace = device.allocate(plan.workspace);
  plan.run({&device}, operands(there), workspace.get());
  device.copy(found.get(), there.get(), bytes);

  const Operands on_host = operands(expected);
  cpu::Convolver(problem, on_host).run();
  const auto agree = [](StorageT a, StorageT b) { return std::abs(widen(a) - widen(b)) < 0.01; };
  if (!std::equal(on_host.y, on_host.y + problem.result_count(), operands(found).y, agree))
    fail("its result differs from the CPU's");
}

class Doctor {
 public:
  explicit Doctor(Console& console) : console_(console) {}

  int run() {
    console_.result(version() + '\n');
    list_libraries();
    examine(cudnn::check_library);
    examine([&] { check_driver(); });
    try_engine(reference::kEngine, Device(), 3, "The compiler is at fault: build with another");
    int count = 0;
    examine([&] { count = gpu_count(); });
    for (int id = 0; id < count; ++id) examine([&] { try_card(Device(id)); });
    if (count == 0) line("GPU", "none, so commands run on the CPU. " + why_no_gpu());
    console_.result(faults_.empty() ? "\nNothing to fix.\n" : "\nTo fix:\n- " + join(faults_, "\n- ") + '\n');
    return faults_.empty() ? 0 : 1;
  }

 private:
  static int driver_version() {
    int version = 0;
    check(cudaDriverGetVersion(&version), "asking for the driver's version");
    return version;
  }

  static std::string why_no_gpu() {
#ifdef __CUDACC__
    return driver_version() == 0 ? "To use a card, install NVIDIA's driver; in Docker, pass --gpus all."
                                 : "If there is a card, see that nvidia-smi and CUDA_VISIBLE_DEVICES show it.";
#else
    return "To use a card, build without --cpu-only.";
#endif
  }

  void line(const std::string& subject, const std::string& finding) {
    console_.result(text(std::left, std::setw(10), subject, finding, '\n'));
  }

  void library(const char* name, Index built, Index loaded, const char* function) {
    Dl_info found{};
    ::dladdr(::dlsym(RTLD_DEFAULT, function), &found);
    line(name, text("built with ", cudnn::version_text(built), ", loaded ", cudnn::version_text(loaded),
                    found.dli_fname ? " from " + printable(found.dli_fname) : ""));
  }

  void list_libraries() {
    line("CUDA", "built with " + cuda_version_text(CUDART_VERSION));
    library("cuBLASLt", CUBLAS_VERSION, static_cast<Index>(cublasLtGetVersion()), "cublasLtGetVersion");
    library("cuDNN", CUDNN_VERSION, cudnn::loaded_version(), "cudnnGetVersion");
#ifdef MARVIN_NCCL
    int nccl = 0;
    ncclGetVersion(&nccl);
    library("NCCL", NCCL_VERSION_CODE, nccl, "ncclGetVersion");
#else
    line("NCCL", "not built in, so training takes one GPU");
#endif
  }

  void check_driver() {
    const int driver = driver_version();
    line("Driver", driver == 0 ? "none" : "for CUDA " + cuda_version_text(driver));
    if (driver > 0 && driver / 1000 < CUDART_VERSION / 1000) {
      fail("the driver is for CUDA ", cuda_version_text(driver), ", but this was built with CUDA ",
           cuda_version_text(CUDART_VERSION),
           ": update the driver, or point CUDA_HOME at an older toolkit and build again");
    }
  }

  void try_card(const Device& device) {
    const cudaDeviceProp& card = device.properties();
    const std::string architecture = text(card.major, card.minor);
    line(text("GPU ", device.id()), text(card.name, ", sm_", architecture, ", ", bytes_text(device.free_bytes()),
                                         " of ", bytes_text(static_cast<Index>(card.totalGlobalMem)), " free"));
    try_engine(reference::kEngine, device, 3, "Build for this card: ./compile.sh --arch " + architecture);
    const std::string fix = "Build with libraries that belong together: ./compile.sh --fetch-toolkit";
    try_engine(cudnn::kEngine, device, 3, fix);
    try_engine(cublas::kEngine, device, 1, fix);
  }

  void try_engine(const Engine& engine, const Device& device, Index window, const std::string& fix) {
    const std::string what = text("a convolution by the ", engine.name, " engine on the ", device.name());
    try {
      compare_with_cpu(engine, device, window);
      line("Checked", what);
    } catch (const Error& error) {
      faults_.push_back(text(what, " failed: ", error.what(), ". ", fix));
    }
  }

  void examine(const std::function<void()>& work) {
    try {
      work();
    } catch (const Error& error) {
      faults_.emplace_back(error.what());
    }
  }

  Console& console_;
  Names faults_;
};

inline int doctor(Arguments& arguments) { return Doctor(*arguments.terminal).run(); }

}  // namespace marvin::cli

// ==== cli/label_shapes.hpp ===========================================================================================
// With --shape, the labels that were left out get the shapes that their losses need.

namespace marvin::cli {

// For an input of a loss after the prediction. Empty where that input is a second prediction.
inline Shape shape_for_loss(const LayerEntry& loss, std::size_t input, const Shape& prediction) {
  const Json* mode = loss.json->find("mode");
  const auto is = [&](const char* name) { return mode && same_letters(mode->content, name); };
  if (is("Contrastive")) return input == 1 ? Shape{} : Shape{prediction.items(), 1};
  const bool pointwise = is("SmoothL1") || is("EuclideanSSE") || is("SigmoidCrossEntropy");
  return pointwise || input > 1 ? prediction : prediction.with(1, 1);
}

// Follows a response back from `reader` to the data sets, through layers that keep the number of labels.
inline void shape_label(const NetFile& file, Phase phase, const LayerEntry& reader, const std::string& name,
                        const Shape& needed, Options& options) {
  const auto writes = [&](const LayerEntry& entry) { return entry.runs_in(phase) && contains(entry.out, name); };
  const auto writer = std::find_if(file.layers().rend() - reader.index, file.layers().rend(), writes);
  if (writer == file.layers().rend()) return;
  if (writer->type_name == "Reshape" || writer->type_name == "ElementWise") {
    for (const std::string& input : writer->in) shape_label(file, phase, *writer, input, needed, options);
  }
  if (!is_data_set(*writer) || options.inputs.contains(name)) return;
  Index batch_size = needed.items();
  for (const std::string& sibling : writer->out) {
    if (options.shapes.contains(sibling)) batch_size = options.shapes.at(sibling).items();
  }
  const Shape shape = batch_size == needed.items() ? needed : Shape{batch_size, divide_up(needed.count(), batch_size)};
  const bool was_left_out = options.shapes.try_emplace(name, shape).second;
  if (was_left_out || needed.channels() == 1) options.labels.push_back(name);
}

inline Options with_label_shapes(const std::string& net_file, Options options, Phase phase) {
  if (options.shapes.empty()) return options;
  Options quiet = options;
  quiet.console = std::make_shared<Console>();
  Model model(net_file, quiet);
  Goal goal{.phase = phase, .losses = false};
  std::vector<const LayerEntry*> losses;
  for (const LayerEntry& entry : model.file.layers()) {
    if (!entry.runs_in(phase) || !entry.out.empty() || entry.in.empty()) continue;
    losses.push_back(&entry);
    goal.kept.push_back(entry.in.front());
  }
  const std::unique_ptr<Graph> graph = GraphBuilder(model, goal).build();
  for (const LayerEntry* loss : losses) {
    for (std::size_t i = 1; i < loss->in.size(); ++i) {
      const Shape needed = shape_for_loss(*loss, i, graph->responses.at(loss->in.front())->shape);
      if (!needed.empty()) shape_label(model.file, phase, *loss, loss->in[i], needed, options);
    }
  }
  return options;
}

}  // namespace marvin::cli

// ==== cli/layers_command.hpp =========================================================================================
// marvin layers: the reference page, or the same as JSON, from the layers' own attribute lists.

namespace marvin::cli {

template <class Described>
std::vector<Attributes::Entry> entries_of(Described&& described) {
  Attributes attributes;
  described.describe(attributes);
  return attributes.entries();
}

inline std::string attribute_table(const std::vector<Attributes::Entry>& entries) {
  if (entries.empty()) return "";
  std::string table = "\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n";
  for (const auto& [key, kind, default_value, rule, choices] : entries) {
    table += text("| `", key, rule.alias ? text("` or `", rule.alias) : "", "` | ",
                  choices.empty() ? kind : '`' + join(choices, "`, `") + '`', " | ",
                  rule.required ? "required" : '`' + default_value + '`', " | ", rule.doc, " |\n");
  }
  return table;
}

inline std::string reference_page() {
  std::string page = text(
      "# Layers and settings\n\n`marvin layers` prints this page from the code. [net-files.md](net-files.md) gives the "
      "syntax and the "
      "rules that all layers share.\n\n## The train block\n",
      attribute_table(entries_of(TrainSettings())), "\n## The test block\n", attribute_table(entries_of(RunSettings())),
      "\n## Every layer\n", attribute_table(entries_of(LayerEntry())));
  for (const auto& [name, type] : layer_types()) {
    const char* phase = type.phase == Training  ? " Its default phase is Training."
                        : type.phase == Testing ? " Its default phase is Testing."
                                                : "";
    page += text("\n## ", name, "\n\n", type.doc, phase, '\n', attribute_table(entries_of(*type.make())));
  }
  return page;
}

inline std::string registry_json() {
  constexpr std::array<const char*, 3> kOutputs{"each", "none", "many"};
  Names types;
  for (const auto& [name, type] : layer_types()) {
    Names attributes;
    for (auto [key, kind, default_value, rule, choices] : entries_of(*type.make())) {
      for (std::string& choice : choices) choice = json_string(choice);
      attributes.push_back(text(R"({"key": )", json_string(key), R"(, "kind": )", json_string(kind), R"(, "default": )",
                                rule.required ? "null" : default_value, R"(, "required": )",
                                rule.required ? "true" : "false", R"(, "example": )",
                                rule.required ? rule.required : "null", R"(, "choices": [)", join(choices),
                                R"(], "doc": )", json_string(rule.doc), '}'));
    }
    types.push_back(text(R"({"type": )", json_string(name), R"(, "doc": )", json_string(type.doc), R"(, "inputs": [)",
                         type.min_inputs, ", ", type.max_inputs, R"(], "outputs": ")",
                         kOutputs[static_cast<int>(type.outputs)], "\", \"attributes\": [\n  ",
                         join(attributes, ",\n  "), "]}"));
  }
  return '[' + join(types, ",\n") + "]\n";
}

inline int layers(Arguments& arguments) {
  arguments.terminal->result(arguments.has("--json") ? registry_json() : reference_page());
  return 0;
}

}  // namespace marvin::cli

// ==== cli/net_json.hpp ===============================================================================================
// A phase of a net as JSON, with every default and shape filled in, so that other programs need no parser of net files.

namespace marvin::cli {

// False for the helpers that the planner adds.
inline bool is_in_net_file(const Layer& layer) {
  const std::unique_ptr<Layer> fresh = layer.entry->type->make();
  const Layer& plain = *fresh;
  return typeid(layer) == typeid(plain);
}

inline std::string layer_json(const Layer& layer, const Model& model) {
  const LayerEntry& entry = *layer.entry;
  const std::size_t shares = entry.type->outputs == LayerType::Outputs::Each ? entry.out.size() : 1;
  const std::size_t each = entry.in.size() / shares;
  Names inputs;
  for (std::size_t i = 0; i < each; ++i) inputs.push_back(json_string(entry.in[layer.share * each + i]));
  Names outputs;
  for (const Value* output : layer.out) {
    outputs.push_back(output ? text(R"({"name": )", json_string(output->name), R"(, "shape": )", output->shape, '}')
                             : "null");
  }
  Names settings;
  for (const Attributes::Entry& setting : entries_of(*entry.instantiate()))
    settings.push_back(text(json_string(setting.key), ": ", setting.default_value));
  Names parameters;
  for (auto own = model.parameters.lower_bound({entry.index, 0});
       own != model.parameters.end() && own->first.first == entry.index; ++own) {
    parameters.push_back(text(json_string(own->second.suffix), ": ", own->second.file_shape));
  }
  return text(R"({"index": )", entry.index, R"(, "type": )", json_string(entry.type_name), R"(, "name": )",
              json_string(entry.name), R"(, "train_me": )", entry.train_me ? "true" : "false", R"(, "in": [)",
              join(inputs), R"(], "out": [)", join(outputs), R"(], "settings": {)", join(settings),
              R"(}, "parameters": {)", join(parameters), "}}");
}

inline std::string layers_json(const Graph& graph) {
  Names layers;
  for (const auto& layer : graph.layers) {
    if (is_in_net_file(*layer)) layers.push_back(layer_json(*layer, graph.model));
  }
  return "[\n  " + join(layers, ",\n  ") + ']';
}

}  // namespace marvin::cli

// ==== cli/info_command.hpp ===========================================================================================
// marvin info: a net's shapes, parameters, FLOPs and memory, or the records of a file. Nothing is allocated or run.

namespace marvin::cli {

// Columns from `first_number` on are aligned to the right. One huge cell does not widen every row.
inline std::string aligned(const std::vector<Names>& rows, std::size_t first_number) {
  constexpr std::size_t kWidest = 100;
  std::vector<std::size_t> widths(rows.front().size());
  for (const Names& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = greater(widths[i], lesser(row[i].size(), kWidest));
  }
  std::string table;
  for (Names row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      row[i].insert(i < first_number ? row[i].size() : 0, widths[i] - lesser(row[i].size(), kWidest), ' ');
    table += join(row, "  ") + '\n';
  }
  return table;
}

inline std::string records_page(const std::string& path) {
  std::vector<Names> rows{{"record", "type", "shape", "numbers"}};
  Index numbers = 0;
  for (const Record& record : read_records(path)) {
    rows.push_back({record.name.empty() ? "(unnamed)" : printable(record.name), about(record.element).name,
                    text(record.shape), text(record.shape.count())});
    numbers += record.shape.count();
  }
  return text(aligned(rows, 3), "\nrecords: ", rows.size() - 1, "\nnumbers: ", numbers, '\n');
}

// Tensors start with a type's number and its size in four bytes, and no text holds a zero byte.
inline bool holds_tensors(const std::string& path) {
  if (path.ends_with(".json")) return false;  // It may be UTF-16.
  const MappedFile file(path);
  return file.bytes().substr(0, 16).find('\0') != std::string_view::npos || path.ends_with(".tensor") ||
         path.ends_with(".marvin") || path.ends_with(".npy");
}

class NetSummary {
 public:
  NetSummary(const std::string& path, Options options) : path_(path), options_(std::move(options)) {
    const NetFile file(path, options_);
    options_.console = std::make_shared<Console>();  // The file's warnings have been given.
    options_.overrides.insert(options_.overrides.begin(), "train.path=unused");
    const bool trains = has_data(file, Training);
    if (trains) add_phase(file, Training);
    if (!trains || has_data(file, Testing)) add_phase(file, Testing);
  }

  std::string page() const {
    Index parameters = 0;
    for (const auto& [layer, count] : parameters_) parameters += count;
    return text(aligned(rows_, 3), "\nparameters: ", parameters, '\n', totals_);
  }

  std::string json() const { return '{' + join(phases_, ",\n") + "}\n"; }

 private:
  // A shape for a response that only the other phase has is no mistake.
  Options options_for(const NetFile& file, Phase phase) const {
    Options options = options_;
    std::erase_if(options.shapes, [&](const auto& given) {
      std::array<bool, 2> served{};
      for (const LayerEntry& entry : file.layers()) {
        if (entry.is_data() && contains(entry.out, given.first)) served[entry.runs_in(phase)] = true;
      }
      return served[false] && !served[true];
    });
    return with_label_shapes(path_, options, phase);
  }

  void add_phase(const NetFile& file, Phase phase) {
    const char* name = phase == Training ? "training" : "testing";
    const Options options = options_for(file, phase);
    Model model(path_, options);
    const std::unique_ptr<Graph> graph = GraphBuilder(model, {.phase = phase, .every_layer = true}).build();
    const double flops = add_layers(*graph);
    phases_.push_back(text(quote(name), ": ", layers_json(*graph)));
    const auto learns = [](const auto& entry) { return entry.second.trained && !entry.second.statistic; };
    if (phase == Training &&
        (graph->meters.empty() || std::none_of(model.parameters.begin(), model.parameters.end(), learns)))
      return;
    totals_ += text(name, ": ", fixed_text(flops, 0), " FLOPs in a forward pass, ", bytes_text(memory(options, phase)),
                    " of memory without the data set and the libraries' workspace\n");
  }

  // Lists the layers that the other phase has not, and returns the FLOPs of all.
  double add_layers(const Graph& graph) {
    std::map<int, Index> counts;
    for (const auto& [key, parameter] : graph.model.parameters)
      counts[parameter.layer->index] += parameter.statistic ? 0 : parameter.file_shape.count();
    double flops = 0;
    for (const auto& owned : graph.layers) {
      const Layer& layer = *owned;
      const LayerEntry& entry = *layer.entry;
      if (!is_in_net_file(layer)) continue;
      flops += layer.flops();
      if (!listed_.emplace(entry.index, layer.share).second) continue;
      Names outputs;
      for (const Value* output : layer.out) {
        if (output) outputs.push_back(text(printable(output->name), ' ', output->shape));
      }
      const bool is_first = parameters_.emplace(entry.index, counts[entry.index]).second;
      rows_.push_back({printable(entry.name), entry.type_name, join(outputs), text(is_first ? counts[entry.index] : 0),
                       fixed_text(layer.flops(), 0)});
    }
    return flops;
  }

  Index memory(const Options& options, Phase phase) const {
    Model model(path_, options);
    Goal goal{.phase = phase};
    if (phase == Training) {
      auto settings = model.file.block<TrainSettings>("train");
      return Program(model, goal, &settings).bytes_without_data();
    }
    if (!GraphBuilder(model, goal).has_losses()) goal.kept = GraphBuilder(model, goal).ends();
    GraphBuilder(model, goal).build();
    for (auto& [key, parameter] : model.parameters) parameter.loaded = true;
    return Program(model, goal).bytes_without_data();
  }

  std::string path_;
  Options options_;
  std::vector<Names> rows_{{"layer", "type", "output", "parameters", "FLOPs"}};
  std::set<std::pair<int, int>> listed_;
  std::map<int, Index> parameters_;  // By layer.
  std::string totals_;
  Names phases_;
};

inline int info(Arguments& arguments) {
  const std::string path = arguments.operand(0);
  try {
    arguments.terminal->result(arguments.has("--json") ? NetSummary(path, arguments.options).json()
                               : holds_tensors(path)   ? records_page(path)
                                                       : NetSummary(path, arguments.options).page());
  } catch (const Error& error) {
    if (std::string_view(error.what()).find(": cannot open ") == std::string_view::npos) throw;
    fail(error.what(), ". With --shape RESPONSE=N,C,.. no data files are needed");
  }
  return 0;
}

}  // namespace marvin::cli

// ==== run/state_file.hpp =============================================================================================
// The file beside a snapshot's weights that holds the rest of a run. docs/formats.md gives its records.

namespace marvin {

class StateFile {
 public:
  static constexpr Index kFormatVersion = 1;

  static std::string beside(std::string_view weight_file) {
    constexpr std::string_view kSuffix = ".marvin";
    if (weight_file.ends_with(kSuffix)) weight_file.remove_suffix(kSuffix.size());
    return text(weight_file, ".state");
  }

  static std::string waiting(const std::string& weight_file) { return real_path(beside(weight_file)) + ".next"; }

  static Record number_record(std::string name, Index number) {
    return Record::of(std::move(name), Element::Int64, {1}, std::vector{number});
  }

  static Record text_record(std::string name, std::string_view letters) {
    return Record::of(std::move(name), Element::Char, {std::ssize(letters)},
                      std::vector(letters.begin(), letters.end()));
  }

  // Two files cannot be replaced at once. So the new state waits under another name until its weights are in place,
  // and whenever the process dies, recover() finds a pair that belongs together.
  static void write(const std::string& weight_file, const std::vector<Record>& weights, std::vector<Record> state) {
    state.insert(state.begin(), number_record("version", kFormatVersion));
    state.push_back(number_record("weights_checksum", checksum(weights)));
    state.push_back(number_record("checksum", checksum(state)));
    TensorWriter weight_writer(weight_file);
    TensorWriter state_writer(waiting(weight_file));
    for (const Record& record : weights) weight_writer.add(record);
    for (const Record& record : state) state_writer.add(record);
    weight_writer.finish();
    state_writer.commit();
    weight_writer.commit();
    put_in_place(weight_file);
  }

  static void recover(const std::string& weight_file) {
    if (!file_exists(waiting(weight_file))) return;
    try {
      StateFile(weight_file, waiting(weight_file)).check_whole();
      put_in_place(weight_file);
    } catch (const Error&) {
      return;  // Its weights never came, so the earlier pair stands.
    }
  }

  // Reads the records' headers only.
  explicit StateFile(const std::string& weight_file) : StateFile(weight_file, beside(weight_file)) {}

  void check_whole() const {
    if (number("checksum") != checksum(std::span(records_).first(records_.size() - 1)))
      fail(quote(path()), " is corrupt: its checksum is wrong");
    if (number("weights_checksum") != checksum(read_records(weight_file_)))
      fail(quote(weight_file_), " is not the weight file that ", quote(path()), " was written with");
  }

  const std::string& weight_file() const { return weight_file_; }
  const std::string& path() const { return path_; }
  const std::vector<Record>& records() const { return records_; }

  Index number(std::string_view name) const {
    return ByteReader(letters(name)).read<Index>(text(quote(name), " of ", quote(path())));
  }

  // Small enough for the run to go on counting.
  Index count(std::string_view name) const {
    const Index found = number(name);
    if (found < 0 || found > kMaxElements) fail(quote(path()), " is corrupt: its ", quote(name), " is ", found);
    return found;
  }

  std::string_view letters(std::string_view name) const {
    if (const Record* record = find(name)) return content(*record);
    fail(quote(path()), " is cut short or corrupt: it has no ", quote(name));
  }

  const Record* find(std::string_view name) const {
    const auto record = std::ranges::find(records_, name, &Record::name);
    return record == records_.end() ? nullptr : &*record;
  }

  static std::string_view content(const Record& record) {
    return {record.data, static_cast<std::size_t>(record.bytes())};
  }

  // 64-bit FNV-1a.
  static Index checksum(std::span<const Record> records) {
    std::uint64_t hash = 0xcbf29ce484222325ULL;
    for (const Record& record : records) {
      for (const std::string_view bytes : {std::string_view(record.name), content(record)}) {
        for (const char byte : bytes) hash = (hash ^ static_cast<std::uint8_t>(byte)) * 0x100000001b3ULL;
      }
    }
    return static_cast<Index>(hash);
  }

 private:
  StateFile(std::string weight_file, std::string path)
      : weight_file_(std::move(weight_file)), path_(std::move(path)), records_(read_records(path_)) {
    if (const Index version = number("version"); version != kFormatVersion)
      fail(quote(path_), " is of version ", version, ", and this build reads version ", kFormatVersion);
  }

  static void put_in_place(const std::string& weight_file) {
    if (::rename(waiting(weight_file).c_str(), real_path(beside(weight_file)).c_str()) != 0)
      fail("cannot write ", quote(beside(weight_file)), ": ", system_message());
  }

  std::string weight_file_;
  std::string path_;
  std::vector<Record> records_;
};

}  // namespace marvin

// ==== run/run_state.hpp ==============================================================================================
// All of a run but its weights: taking it from a model as records, and putting it back.

namespace marvin {

inline constexpr std::array<std::pair<const char*, Index Progress::*>, 5> kSavedCounters{{
    {"iteration", &Progress::iteration},
    {"updates", &Progress::updates},
    {"good_in_a_row", &Progress::good_in_a_row},
    {"skipped_in_a_row", &Progress::skipped_in_a_row},
    {"skipped", &Progress::skipped},
}};

inline std::map<std::string, const Value*> state_tensors(Model& model) {
  std::map<std::string, const Value*> tensors;
  for (const auto& [key, value] : model.shared_values()) {
    if (key.starts_with("state/")) tensors[key] = &value;
  }
  tensors.erase(progress_of(model)->name);
  if (!kScalesLoss) tensors.erase(model.loss_scale()->name);
  return tensors;
}

// What layers hand from one batch to the next, as an LSTM does. Each rank has its own.
inline std::map<std::string, const Value*> layer_memories(Model& model) {
  std::map<std::string, const Value*> tensors = state_tensors(model);
  tensors.erase(model.loss_scale()->name);
  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("state/solver"); });
  return tensors;
}

inline std::string name_on_rank(Index rank, const std::string& key) { return text("rank", rank, '/', key); }

inline void add_memories_of_other_ranks(Model& model, std::vector<Record>& records) {
  for (const auto& [key, value] : layer_memories(model)) {
    const Record own = download(model.device, *value);
    const std::string all = model.ranks().gather_bytes(model.device, StateFile::content(own));
    for (Index rank = 1; rank < model.ranks().count; ++rank) {
      Record& record = records.emplace_back(Record{name_on_rank(rank, key), own.element, own.shape});
      all.copy(record.allocate(), own.bytes(), rank * own.bytes());
    }
  }
}

// Waits for the device, and for the other ranks.
inline std::vector<Record> state_records(Model& model, const TrainSettings& settings) {
  std::vector<Record> records{
      StateFile::text_record("solver", settings.optimizer.name()),
      StateFile::number_record("seed", static_cast<Index>(model.seed)),
      StateFile::number_record("training_batches", model.batches(Training) * model.ranks().count),
      StateFile::number_record("testing_batches", model.batches(Testing))};
  const auto progress = fetch<Progress>(model.device, *progress_of(model));
  for (const auto& [name, counter] : kSavedCounters)
    records.push_back(StateFile::number_record(name, progress.*counter));
  for (const auto& [key, value] : state_tensors(model)) records.push_back(download(model.device, *value));
  add_memories_of_other_ranks(model, records);
  return records;
}

inline void restore_tensors(Model& model, const StateFile& state) {
  // A run may go on in another precision, or with its tests turned on or off.
  const auto is_optional = [&](const std::string& key) {
    return key == model.loss_scale()->name || key.starts_with(text("state/lstm/", +Testing, '/'));
  };
  std::map<std::string, const Value*> unfilled = state_tensors(model);
  for (const Record& record : state.records()) {
    if (!record.name.starts_with("state/")) continue;
    const auto entry = unfilled.extract(record.name);
    if (entry && entry.mapped()->shape == record.shape) {
      upload(model.device, record, *entry.mapped());
    } else if (!is_optional(record.name)) {
      fail("its ", quote(record.name), " is ", record.shape, ", and the net ",
           entry ? text("needs ", entry.mapped()->shape) : "has no use for it");
    }
  }
  for (const auto& [key, value] : unfilled) {
    if (!is_optional(key)) fail("it lacks ", quote(key), ", which the net needs");
  }
}

// A rank that the saved run did not have keeps the first one's.
inline void restore_own_memories(Model& model, const StateFile& state) {
  for (const auto& [key, value] : layer_memories(model)) {
    const Record* own = state.find(name_on_rank(model.ranks().rank, key));
    if (own && own->shape == value->shape) upload(model.device, *own, *value);
  }
}

// All but the seed, which is needed before the net is planned.
inline void restore_state(Model& model, const TrainSettings& settings, const StateFile& state) {
  at_place(text("cannot resume from ", quote(state.path())), [&] {
    if (state.letters("solver") != settings.optimizer.name())
      fail("its solver is ", printable(state.letters("solver")), ", and the net's is ", settings.optimizer.name());
    restore_tensors(model, state);
    restore_own_memories(model, state);
    if (const std::string missing = missing_weights(model); !missing.empty()) fail("its weights lack ", missing);
  });
  Progress progress;
  for (const auto& [name, counter] : kSavedCounters) progress.*counter = state.count(name);
  send(model.device, *progress_of(model), progress);
  // An iteration starts at a multiple of train_iter, and both that and the number of ranks may have been changed.
  const Index own_batches = divide_up(state.count("training_batches"), model.ranks().count);
  model.set_batches(Training, round_up(own_batches, settings.train_iter));
  model.set_batches(Testing, state.count("testing_batches"));
}

}  // namespace marvin

// ==== run/divergence.hpp =============================================================================================
// Dry passes of training, which find the starting loss scale and keep diverged weights out of every file.

namespace marvin {

class DivergenceGuard {
 public:
  explicit DivergenceGuard(Program& training) : training_(training), model_(training.graph().model) {}

  // Well below the largest that does not overflow on the first batch with a finite loss.
  ComputeT starting_scale() {
    constexpr ComputeT kStep = 16;
    if (!kScalesLoss) return 1;
    ComputeT scale = 0x1p24;
    leaving_no_trace([&] {
      bool overflows = true;
      for (int bad_losses = 0; overflows && scale > 0x1p-16 && bad_losses < kTries;) {
        dry_pass(scale);
        if (bad_loss()) {
          ++bad_losses;
          continue;
        }
        overflows = fetch<Progress>(model_.device, *progress_of(model_)).skipped > 0;
        scale /= kStep;
        step_back();
      }
    });
    return scale;
  }

  // One overflow in half is routine, and one bad batch is survived. Over and over, the run has diverged.
  void check_skips(const Progress& progress) {
    if (progress.skipped_in_a_row >= (kScalesLoss ? 32 : kTries)) refuse_skips(progress);
  }

  [[noreturn]] void refuse_skips(const Progress& progress) {
    refuse(text("the loss or its gradients have not been finite since iteration ",
                progress.iteration - progress.skipped_in_a_row));
  }

  // The last update is the one that no batch has tried yet.
  void check_weights(Index iteration) {
    leaving_no_trace([&] {
      step_back();
      for (int i = 0; i < kTries; ++i) {
        dry_pass(1);
        if (!bad_loss()) return;
      }
      refuse(text("the loss is not finite at iteration ", iteration));
    });
  }

 private:
  static constexpr int kTries = 4;

  void leaving_no_trace(const std::function<void()>& work) {
    std::vector<const Value*> values{progress_of(model_), model_.loss_scale()};
    for (const auto& [key, memory] : layer_memories(model_)) values.push_back(memory);
    std::map<const Value*, std::vector<char>> saved;
    for (const Value* value : values) {
      saved[value].resize(value->bytes());
      model_.device.copy(saved[value].data(), value->address(), value->bytes());
    }
    const Index batch = model_.batches(Training);
    work();
    model_.set_batches(Training, batch);
    for (const auto& [value, bytes] : saved) model_.device.copy(value->address(), bytes.data(), value->bytes());
  }

  void step_back() { model_.set_batches(Training, model_.batches(Training) - training_.batches_per_iteration()); }

  void make_next_pass_dry(ComputeT scale) {
    send(model_.device, *model_.loss_scale(), scale);
    send(model_.device, *progress_of(model_), Progress{.dry = 1});
  }

  void dry_pass(ComputeT scale) {
    make_next_pass_dry(scale);
    training_.run();
    model_.check_faults();
  }

  // The first of the last pass that is not finite, or null.
  const Meter* bad_loss() const {
    for (const Meter& meter : training_.graph().meters) {
      if (!is_finite(fetch<Tally>(model_.device, *meter.tally).loss)) return &meter;
    }
    return nullptr;
  }

  // Runs the last iteration again, step by step, to name the layer.
  [[noreturn]] void refuse(const std::string& symptom) {
    step_back();
    make_next_pass_dry(1);
    std::string culprit = model_.ranks().first_text(model_.device, first_step_at_fault(training_));
    if (const Meter* meter = bad_loss(); meter && culprit.empty())
      culprit = "; the first that is not finite is that of " + meter->layer->place();
    fail("training diverged: ", symptom, culprit, ". A lower base_lr or smaller inputs may help");
  }

  Program& training_;
  Model& model_;
};

}  // namespace marvin

// ==== run/sharing.hpp ================================================================================================
// How the ranks share out the batches of training, and those of its tests.

namespace marvin {

// Gradients are summed over GPUs, and the rates were tuned to the sum over all that the file names.
inline void keep_the_summed_batch(Model& model, TrainSettings& settings) {
  const Index named = greater<Index>(1, std::ssize(settings.gpus));
  const Index used = model.ranks().count;
  const Index tuned = settings.train_iter * named;
  if (used < named) {
    settings.train_iter = divide_up(tuned, used);
    model.notice_once(text("The net file names ", named, " GPUs and the run has ", used, ": train_iter is raised to ",
                           settings.train_iter, " to keep the summed batch."));
  }
  if (settings.train_iter * used == tuned) return;
  model.notice_once(text("An update sums the gradients of ", settings.train_iter * used,
                         " batches, where the net file has ", tuned, ": base_lr may need to be lower."));
}

// Ranks take batches in turn. Where a batch goes on from the last, each takes a stretch of the data instead.
inline Shard shard_for(const Graph& training) {
  const Ranks& ranks = training.model.ranks();
  const bool in_stretches = ranks.count > 1 && !training.sources.empty() && !layer_memories(training.model).empty();
  const Index batches = in_stretches ? training.sources.front().items / training.sources.front().batch_size : 0;
  return {ranks.rank, ranks.count, greater<Index>(1, batches / ranks.count)};
}

// Each rank reads its own files. Different ones would make them wait for each other for ever, or drift apart unseen.
inline void require_alike_ranks(const Program& training, const TrainSettings& settings, Index first_iteration) {
  Model& model = training.graph().model;
  if (model.ranks().count == 1) return;
  const auto require = [&](const char* what, const auto&... facts) {
    const auto digests = model.ranks().gather(model.device, std::hash<std::string>()((text(facts, ' ') + ...)));
    for (std::size_t rank = 1; rank < digests.size(); ++rank) {
      if (digests[rank] != digests[0]) fail("ranks 0 and ", rank, " differ in their ", what);
    }
  };
  require("builds or settings", kVersion, DATATYPE, first_iteration, settings.schedule.max_iter, settings.schedule.base,
          settings.optimizer.name(), settings.train_iter, settings.display_iter, settings.snapshot_iter,
          settings.test_iter, settings.test_interval, settings.debug_mode);
  require("nets or starting weights", training.steps().size(), StateFile::checksum(weight_records(model)));
  for (const Source& source : training.graph().sources) require("training data", source.items, source.batch_size);
}

// Scores the next `batches` of the test data, each on one rank. Where a batch goes on from the last, on all of them.
inline std::vector<Reading> shared_test(Program& testing, Readout& readout, Index batches) {
  Model& model = testing.graph().model;
  Ranks& ranks = model.ranks();
  const bool splits = ranks.count > 1 && layer_memories(model).empty();
  const Index start = model.batches(Testing);
  const auto start_of = [&](Index rank) { return start + batches * rank / ranks.count; };
  if (splits) model.set_batches(Testing, start_of(ranks.rank));
  clear_tallies(testing.graph());
  testing.run(splits ? start_of(ranks.rank + 1) - start_of(ranks.rank) : batches);
  if (splits) {
    model.set_batches(Testing, start + batches);
    for (const Meter& meter : testing.graph().meters)
      ranks.sum({&model.device}, meter.tally->address(), sizeof(Tally) / sizeof(double), Element::Double);
  }
  readout.request();
  return readout.collect();
}

}  // namespace marvin

// ==== run/snapshot.hpp ===============================================================================================
// The snapshots under one path: writing them while training goes on, and finding the one to resume from.

namespace marvin {

// Several runs may have left some, so each state file names its run, and PATH.run names the current one.
class Snapshots {
 public:
  explicit Snapshots(std::string path) : path_(std::move(path)) {}

  // All that a run writes, besides its numbered snapshots.
  Names outputs() const { return {path_ + ".marvin", path_ + ".state", run_file(), log_file()}; }

  std::string log_file() const { return path_ + "_log.csv"; }
  std::string weight_file(Index iteration) const { return text(path_, "_snapshot_", iteration, ".marvin"); }

  // The newest whole snapshot of the current run, to which all further ones then belong.
  StateFile rejoin(Console& console) {
    std::string run;
    if (std::filesystem::is_regular_file(run_file())) std::ifstream(run_file()) >> run;
    const char* advice = ". Train without --resume, or name a snapshot and its iteration";
    if (run.empty()) fail("there is no run to resume: ", quote(run_file()), " is missing or empty", advice);
    StateFile::recover(path_ + ".marvin");  // Its place in the order depends on its state.
    for (const auto& [iteration, file] : newest_first()) {
      try {
        StateFile::recover(file);
        StateFile state(file);
        if (state.letters("run") != run) fail("it belongs to another run");
        state.check_whole();
        run_ = run;
        return state;
      } catch (const Error& error) {
        console.notice(text("Passing over ", quote(file), ": ", error.what()));
      }
    }
    fail("the last run of ", quote(path_), " has no whole snapshot to resume from", advice);
  }

  // From here on, no earlier run can be taken for this one. Where there is none, nothing is written before a snapshot.
  // One that was killed may have left drafts as large as its snapshots.
  void supersede_earlier_runs() const {
    if (file_exists(run_file())) write_run_file();
    OutputFile::remove_drafts(folder_of(run_file()), [&](const std::string& name) { return is_output(name); });
  }

  // The files are written while training goes on.
  void start_writing(const std::string& file, std::vector<Record> weights, std::vector<Record> state) {
    finish_writing();
    state.insert(state.begin(), StateFile::text_record("run", run_));
    writing_ = std::async(std::launch::async, [this, file, weights = std::move(weights), state = std::move(state)] {
      if (!file_exists(run_file())) write_run_file();
      StateFile::write(file, weights, state);
    });
  }

  void finish_writing() {
    if (writing_.valid()) writing_.get();
  }

  // Throws if the last ones could not be written, so that a run does not go on for hours with nowhere to save.
  void check_writing() {
    if (writing_.valid() && writing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) writing_.get();
  }

 private:
  std::string run_file() const { return path_ + ".run"; }

  static Index iteration_in(const std::string& name) {
    return std::strtoll(name.c_str() + (name.rfind('_') + 1), nullptr, 10);
  }

  static bool is_named(const std::string& file, const std::string& name) {
    return std::filesystem::path(file).filename() == name;
  }

  // By the whole name, since a run whose path only starts like this one may be writing beside it.
  bool is_output(const std::string& name) const {
    const std::string snapshot = weight_file(iteration_in(name));
    Names files = outputs();
    files.insert(files.end(), {snapshot, StateFile::waiting(snapshot), StateFile::waiting(path_ + ".marvin")});
    return std::ranges::any_of(files, [&](const std::string& file) { return is_named(file, name); });
  }

  void write_run_file() const {
    OutputFile file(run_file());
    file.write(run_ + '\n');
    file.commit();
  }

  // Final weights whose state cannot be read come first, so that the reason is told.
  Index final_iteration() const {
    try {
      return StateFile(path_ + ".marvin").number("iteration");
    } catch (const Error&) {
      return INT64_MAX;
    }
  }

  std::multimap<Index, std::string, std::greater<>> newest_first() const {
    std::multimap<Index, std::string, std::greater<>> files;
    if (file_exists(path_ + ".marvin")) files.emplace(final_iteration(), path_ + ".marvin");
    for (const auto& entry : std::filesystem::directory_iterator(folder_of(run_file()))) {
      const std::string name = entry.path().filename();
      const Index iteration = iteration_in(name);
      if (is_named(weight_file(iteration), name)) files.emplace(iteration, weight_file(iteration));
    }
    return files;
  }

  std::string path_;
  std::string run_ = unique_name();
  std::future<void> writing_;  // Last, so that its destructor waits before the others go.
};

}  // namespace marvin

// ==== run/starting_weights.hpp =======================================================================================
// What it means for training that some parameters come from files and others from their fillers.

namespace marvin {

inline void report_fresh_parameters(Model& model) {
  const auto is_loaded = [](const auto& entry) { return entry.second.loaded; };
  const std::string missing = missing_weights(model);
  if (!missing.empty() && std::any_of(model.parameters.begin(), model.parameters.end(), is_loaded))
    model.notice_once("Not in the weight files, so starting from their fillers: " + missing);
  for (const auto& [key, parameter] : model.parameters) {
    const ParameterSettings& settings = parameter.settings;
    if (parameter.loaded || settings.filler != ParameterSettings::Filler::Gaussian || settings.filler_param != 0)
      continue;
    model.notice_once(text(parameter.layer->place(), ": warning: a Gaussian filler of deviation 0 starts ",
                           quote(parameter.name), " as zeros"));
  }
}

// A running statistic from a file has no start-up bias to remove.
inline void trust_loaded_statistics(Model& model) {
  for (const auto& [key, parameter] : model.parameters) {
    if (!parameter.statistic || !parameter.loaded || !parameter.trained) continue;
    const Value& mass = *solver_state(model, parameter, 1);
    upload(model.device, Record::of("", kCompute, mass.shape, std::vector<ComputeT>(mass.shape.count(), 1)), mass);
  }
}

// Trained weights would score nonsense with the mean of 0 and variance of 1 that statistics start from.
inline bool awaits_statistics(const Model& model) {
  bool fine_tunes = false;
  bool unmeasured = false;
  for (const auto& [key, parameter] : model.parameters) {
    fine_tunes |= parameter.loaded;
    unmeasured |= parameter.statistic && parameter.trained && !parameter.loaded;
  }
  return fine_tunes && unmeasured && model.batches(Training) == 0;
}

}  // namespace marvin

// ==== run/training_log.hpp ===========================================================================================
// The CSV log of a training run.

namespace marvin {

class TrainingLog {
 public:
  // A run that goes on from an iteration keeps the rows before it.
  TrainingLog(std::string path, Index first_iteration) : path_(std::move(path)) {
    std::ifstream earlier(path_);
    for (std::string row; first_iteration > 0 && std::getline(earlier, row) && !earlier.eof();) {
      const std::optional<double> iteration = parse_number(row.substr(0, row.find(',')));
      if (iteration && *iteration < static_cast<double>(first_iteration)) start_ += row + '\n';
    }
  }

  // The file is replaced only when there is a first row for it.
  void add(Index iteration, const char* phase, const std::vector<Reading>& readings, double rate) {
    std::string rows;
    for (const Reading& reading : readings) {
      rows += text(iteration, ',', phase, ',', cell(reading.meter->layer->name), ',', exact_text(reading.loss()), ',',
                   reading.meter->has_accuracy ? exact_text(reading.accuracy()) : "", ',', exact_text(rate), '\n');
    }
    if (file_.is_open()) return append(rows);
    OutputFile fresh(path_);
    fresh.write(start_ + rows);
    fresh.commit();
    bytes_ = start_.size() + rows.size();
    file_.open(path_, std::ios::app);
  }

 private:
  // A full disk must not leave half a number at the end.
  void append(const std::string& rows) {
    if (file_ << rows << std::flush) return void(bytes_ += rows.size());
    const std::string cause = system_message();
    file_.close();
    std::error_code ignored;
    std::filesystem::resize_file(path_, bytes_, ignored);
    fail("cannot write ", quote(path_), ": ", cause);
  }

  // A spreadsheet must not take a name for a formula.
  static std::string cell(const std::string& name) {
    std::string content = name.find_first_of("=+-@") == 0 ? "'" : "";
    for (const char c : printable(name)) content += c == '"' ? "\"\"" : std::string{c};
    return content.find_first_of(",\"") == std::string::npos ? content : '"' + content + '"';
  }

  std::string path_;
  std::string start_ = "iteration,phase,layer,loss,accuracy,learning_rate\n";
  std::ofstream file_;
  std::size_t bytes_ = 0;
};

}  // namespace marvin

// ==== run/solver.hpp =================================================================================================
// Solver: the training loop.

namespace marvin {

class Solver {
 public:
  std::string path;  // The start of every output's name.

  explicit Solver(const std::string& net_file, Options options = {})
      : model_(net_file, std::move(options)), settings_(model_.file.block<TrainSettings>("train")) {
    path = settings_.path;
  }

  // Reads the data's headers and makes room for the parameters. Returns their bytes.
  std::size_t Malloc(Phase /*phase*/ = Training) {
    if (model_.options.devices.size() > 1) fail("one process drives one GPU; only marvin train takes several");
    model_.start(settings_);
    keep_the_summed_batch(model_, settings_);
    const std::vector<LayerEntry>& layers = model_.file.layers();
    const auto serves = [](const LayerEntry& layer) { return layer.is_data() && layer.runs_in(Testing); };
    const auto scores = [](const LayerEntry& layer) { return layer.out.empty() && layer.runs_in(Testing); };
    tests_ = settings_.test_iter > 0 && settings_.test_interval > 0 &&
             std::any_of(layers.begin(), layers.end(), serves) && std::any_of(layers.begin(), layers.end(), scores);
    model_.shard = shard_for(*GraphBuilder(model_, {.phase = Training, .every_layer = true}).build());
    // Weight files hold the parameters of both phases, so layers of the Testing phase count even with tests off.
    const auto only_tests = [](const LayerEntry& layer) {
      return layer.phase == Testing && !layer.is_data() && !layer.out.empty();
    };
    if (tests_ || std::any_of(layers.begin(), layers.end(), only_tests)) {
      const Phase data = std::any_of(layers.begin(), layers.end(), serves) ? Testing : Training;
      GraphBuilder(model_, {.phase = Testing, .data_phase = data, .losses = tests_, .every_layer = true}).build();
    }
    allocated_ = true;
    return model_.allocate_parameters();
  }

  // loadWeights and train call it if nothing has yet.
  void randInit() {
    if (!allocated_) fail("call Malloc before randInit, loadWeights or train");
    fill_weights(model_);
  }

  void loadWeights(const std::string& file, bool /*diff*/ = false) {
    if (model_.weights_version == 0) randInit();
    load_weights(model_, file);
    final_state_.clear();
  }

  // After a finished train(), the state file is written too.
  void saveWeights(const std::string& file) {
    if (!writes()) return;
    if (final_state_.empty()) return write_records(file, weight_records(model_));
    snapshots().start_writing(file, weight_records(model_), final_state_);
    snapshots().finish_writing();
  }

  // Loads the newest whole snapshot of the last run. Returns the iteration to give to train().
  Index resume() {
    const StateFile state = snapshots().rejoin(model_.console());
    loadWeights(state.weight_file());
    adopt(state);
    return state.count("iteration");
  }

  // Takes up the state beside loaded weights, if it is whole and for that iteration.
  void resume(const std::string& weight_file, Index iteration) {
    try {
      StateFile::recover(weight_file);
      const StateFile state(weight_file);
      if (state.count("iteration") != iteration)
        fail(quote(state.path()), " is for iteration ", state.count("iteration"));
      state.check_whole();
      adopt(state);
    } catch (const Error& error) {
      model_.notice_once(text("Going on from the weights alone, with the solver and the data afresh: ", error.what()));
    }
  }

  // Runs from iteration `first` to max_iter, writing snapshots and the log. False if the console stopped it early.
  bool train(Index first = 0) {
    if (model_.weights_version == 0) randInit();
    if (writes()) try_outputs();
    begin(first);
    if (writes()) snapshots().supersede_earlier_runs(), log_.emplace(snapshots().log_file(), first);
    Index iteration = first;
    for (; iteration < settings_.schedule.max_iter; iteration = run_from(iteration)) {
      if (model_.ranks().any(model_.device, model_.console().stop_requested())) {
        snapshot(iteration);
        snapshots().finish_writing();
        return false;
      }
      // State is taken before the test, which a resumed run repeats.
      if (snapshot_is_due(iteration)) snapshot(iteration);
      test_if_due(iteration);
    }
    finish(iteration);
    return true;
  }

  Model& model() { return model_; }
  const TrainSettings& settings() const { return settings_; }

  // Plans and loads both phases, and leaves the solver ready for iteration `first`.
  Program& begin(Index first) {
    if (first > settings_.schedule.max_iter) {
      fail("cannot go on from iteration ", first, resumed_ ? " of " + quote(resumed_->path()) : "",
           ", which is past the max_iter of ", settings_.schedule.max_iter);
    }
    report_fresh_parameters(model_);
    training_.reset(), testing_.reset(), sent_.reset();  // Those of an earlier train().
    for (Index budget = -1; std::exchange(budget, model_.data_budget) != model_.data_budget;) {
      training_ = std::make_unique<Program>(model_, Goal{.phase = Training}, &settings_);
      if (tests_) testing_ = std::make_unique<Program>(model_, Goal{.phase = Testing});
    }
    require_alike_ranks(*training_, settings_, first);
    Program::load(tests_ ? std::vector{training_.get(), testing_.get()} : std::vector{training_.get()});
    for (auto& readout : readouts_)
      readout = std::make_unique<Readout>(training_->graph(), std::vector<const Value*>{progress_of(model_)});
    if (tests_) test_readout_ = std::make_unique<Readout>(testing_->graph(), std::vector<const Value*>{});
    trust_loaded_statistics(model_);
    send(model_.device, *model_.loss_scale(), guard().starting_scale());
    send(model_.device, *progress_of(model_), Progress{.iteration = first});
    if (const auto state = std::exchange(resumed_, std::nullopt)) restore_state(model_, settings_, *state);
    progress_ = fetch<Progress>(model_.device, *progress_of(model_));
    final_state_.clear();
    first_ = first;
    return *training_;
  }

 private:
  struct Sent {
    Index last_iteration;
    const Readout* readout;
  };

  static bool is_due(Index iteration, Index interval) { return interval > 0 && iteration % interval == 0; }
  bool snapshot_is_due(Index iteration) const {
    return iteration != first_ && is_due(iteration, settings_.snapshot_iter);
  }
  bool writes() const { return model_.ranks().rank == 0; }
  DivergenceGuard guard() const { return DivergenceGuard(*training_); }

  // Made on first use, since a program may change `path`.
  Snapshots& snapshots() { return snapshots_ ? *snapshots_ : snapshots_.emplace(path); }

  void adopt(const StateFile& state) {
    model_.seed = state.number("seed");
    if (model_.options.seed.value_or(model_.seed) != model_.seed)
      model_.notice_once("--seed is ignored: a resumed run keeps its own.");
    model_.notice_once(
        text("Resuming from ", quote(state.weight_file()), " at iteration ", state.count("iteration"), '.'));
    resumed_ = state;
  }

  void try_outputs() {
    const Names outputs = snapshots().outputs();
    refuse_overwriting(outputs, input_files(model_));
    for (const std::string& output : outputs) OutputFile(output).write("\n");
  }

  double rate(Index iteration) const {
    return settings_.schedule.rate(iteration, settings_.milestones.data(), std::ssize(settings_.milestones));
  }

  // Sends iterations up to the next thing that is due, then reports on those sent before, so the device never idles.
  Index run_from(Index iteration) {
    Index next = lesser(settings_.schedule.max_iter, iteration + (settings_.debug_mode ? 1 : stride_));
    for (const Index interval : {tests_ ? settings_.test_interval : 0, settings_.snapshot_iter}) {
      if (interval > 0) next = lesser(next, round_up(iteration + 1, interval));
    }
    if (settings_.display_iter > 0) next = lesser(next, round_up(iteration, settings_.display_iter) + 1);

    const auto began = std::chrono::steady_clock::now();
    settings_.debug_mode ? print_steps(*training_) : training_->run(next - iteration);
    Readout& readout = *readouts_[sent_ && sent_->readout == readouts_[0].get()];
    readout.request();
    catch_up();
    sent_ = {next - 1, &readout};
    if (!model_.device.is_gpu() || model_.ranks().count > 1) catch_up();  // Ranks wait anyway, to agree.
    // Short enough for the progress bar and Ctrl-C, long enough for launches not to count.
    const bool slow =
        model_.ranks().any(model_.device, std::chrono::steady_clock::now() - began > std::chrono::milliseconds(100));
    if (next - iteration == stride_ || slow) stride_ = std::clamp<Index>(slow ? stride_ / 2 : stride_ * 2, 1, 256);
    return next;
  }

  void catch_up() {
    if (!sent_) return;
    const auto [iteration, readout] = *sent_;
    sent_.reset();
    const std::vector<Reading> readings = readout->collect();
    progress_ = readout->get<Progress>(0);
    guard().check_skips(progress_);
    snapshots().check_writing();
    Console& console = model_.console();
    if (is_due(iteration, settings_.display_iter)) {
      console.result(text("Iteration ", iteration, "  learning_rate = ", rate(iteration), losses_text(readings), '\n'));
      if (log_) log_->add(iteration, "train", readings, rate(iteration));
    }
    const Index items =
        model_.ranks().count * settings_.train_iter * (training_->driver() ? training_->driver()->batch_size : 1);
    console.progress("Training", (iteration + 1 - first_) * items, (settings_.schedule.max_iter - first_) * items,
                     "loss " + fixed_text(readings.back().loss(), 4));
  }

  void test_if_due(Index iteration) {
    if (!tests_ || !is_due(iteration, settings_.test_interval)) return;
    if (awaits_statistics(model_)) {
      return model_.notice_once(text("Skipping the test at iteration ", iteration,
                                     ": the weights lack running statistics, and none are measured yet."));
    }
    catch_up();
    ++model_.weights_version;
    const std::vector<Reading> readings = shared_test(*testing_, *test_readout_, settings_.test_iter);
    model_.console().result(text(std::string(81, ' '), "Iteration ", iteration, losses_text(readings), '\n'));
    if (log_) log_->add(iteration, "test", readings, rate(iteration));
  }

  // Throws if the weights that go with it have diverged.
  std::vector<Record> sound_state(Index iteration) {
    catch_up();
    if (iteration != first_) guard().check_weights(iteration);
    return state_records(model_, settings_);
  }

  void snapshot(Index iteration) {
    snapshots().finish_writing();  // The host holds one copy of the run at a time.
    std::vector<Record> state = sound_state(iteration);
    if (writes())
      snapshots().start_writing(snapshots().weight_file(iteration), weight_records(model_), std::move(state));
  }

  void finish(Index iteration) {
    catch_up();
    if (iteration != first_ && progress_.skipped_in_a_row == iteration - first_) guard().refuse_skips(progress_);
    if (snapshot_is_due(iteration)) snapshot(iteration);
    final_state_ = sound_state(iteration);
    if (iteration == settings_.schedule.max_iter) test_if_due(iteration);
    snapshots().finish_writing();
    if (progress_.skipped > 0)
      model_.notice_once(text(progress_.skipped, " of ", iteration, " updates overflowed and were skipped."));
  }

  Model model_;
  TrainSettings settings_;
  bool allocated_ = false;
  bool tests_ = false;
  std::unique_ptr<Program> training_;
  std::unique_ptr<Program> testing_;
  std::array<std::unique_ptr<Readout>, 2> readouts_;
  std::unique_ptr<Readout> test_readout_;
  std::optional<Sent> sent_;
  Progress progress_;
  Index first_ = 0;
  Index stride_ = 1;
  std::optional<StateFile> resumed_;
  std::vector<Record> final_state_;
  std::optional<TrainingLog> log_;
  std::optional<Snapshots> snapshots_;
};

}  // namespace marvin

// ==== device/nccl.hpp ================================================================================================
// Ranks that add up through NCCL. They find each other by NCCL's own environment variables.

#ifdef MARVIN_NCCL
#include <nccl.h>

namespace marvin {

class NcclRanks : public Ranks {
 public:
  using Ranks::Ranks;

  // With NCCL_COMM_ID set, every rank gets the same id, and rank 0 listens at that address.
  void connect(const Device& device) override {
    if (!device.is_gpu()) fail("ranks train on GPUs, and this one has none. WORLD_SIZE=1 makes it train alone");
    ncclUniqueId id;
    ncclComm_t communicator = nullptr;
    require(ncclGetUniqueId(&id), "finding the other ranks");
    require(ncclCommInitRank(&communicator, static_cast<int>(count), id, static_cast<int>(rank)),
            "joining the other ranks");
    communicator_ = communicator;
  }

  void sum(const Queue& queue, void* numbers, Index length, Element element) override {
    const ncclDataType_t type = element == Element::Double  ? ncclDouble
                                : element == Element::Float ? ncclFloat
                                                            : ncclUint8;
    require(ncclAllReduce(numbers, numbers, length, type, ncclSum, communicator_,
                          queue.stream == cudaStreamLegacy ? nullptr : queue.stream),
            "adding up over the ranks");
    ++sums_;
  }

  // It waits for the other ranks, so it is no way out of an error. All graphs that hold a sum must be gone.
  void disconnect() override {
    if (communicator_) ncclCommDestroy(communicator_.exchange(nullptr));
  }

  Health health() const override {
    ncclResult_t state = ncclSuccess;
    if (communicator_) ncclCommGetAsyncError(communicator_, &state);
    return {sums_, state == ncclSuccess || state == ncclInProgress ? "" : ncclGetErrorString(state)};
  }

 private:
  static void require(ncclResult_t status, const char* doing) {
    if (status == ncclSuccess) return;
    fail("NCCL failed while ", doing, ": ", ncclGetErrorString(status), ". ", ncclGetLastError(nullptr));
  }

  std::atomic<ncclComm_t> communicator_{nullptr};
  std::atomic<Index> sums_{0};
};

}  // namespace marvin

#endif

namespace marvin {

inline std::shared_ptr<Ranks> nccl_ranks([[maybe_unused]] Index rank, Index count) {
#ifdef MARVIN_NCCL
  return std::make_shared<NcclRanks>(rank, count);
#else
  fail("training on ", count, " GPUs needs NCCL, and this build has none. Install it (pip install nvidia-nccl-cu",
       CUDART_VERSION / 1000, ") and compile again, or train on one GPU with --device N");
#endif
}

}  // namespace marvin

// ==== cli/launchers.hpp ==============================================================================================
// What torchrun, mpirun and srun tell a process about its place in a job, and what NCCL must be told in turn.

namespace marvin::cli {

struct Seat {
  Index rank = 0;
  Index count = 1;
  Index local_rank = 0;  // Among those on this machine.
  bool one_machine = true;
  std::string job{};  // Tells it from other jobs, if the launcher can.

  // Launchers start each other, so the innermost comes first.
  static Seat from_environment() {
    struct Launcher {
      const char *sign, *rank, *count, *local_rank, *local_count, *job;
    };
    // A batch script has Slurm's other variables too, but only srun gives it a step's.
    constexpr std::array<Launcher, 4> kLaunchers{{
        {"WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
        {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
         "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE"},
        {"MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "SLURM_JOB_ID"},
        {"SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE",
         "SLURM_JOB_ID"},
    }};
    for (const Launcher& names : kLaunchers) {
      if (environment(names.sign).empty()) continue;
      const Index count = environment_number(names.count).value_or(1);
      if (count <= 1) break;
      const Index rank = environment_number(names.rank).value_or(count);
      if (rank >= count) fail(names.count, " is ", count, ", so ", names.rank, " must be set, from 0 to ", count - 1);
      return {rank, count, environment_number(names.local_rank).value_or(0),
              environment(names.local_count) == environment(names.count), environment(names.job)};
    }
    return {};
  }

  // `named` are those of --device. A scheduler may show each rank only its own GPU.
  int gpu(const std::vector<int>& named, int visible) const {
    if (named.empty()) return visible == 1 ? 0 : static_cast<int>(local_rank);
    if (local_rank >= std::ssize(named))
      fail("--device needs an entry for each rank on a machine, and has none for local rank ", local_rank);
    return named[local_rank];
  }

  // torchrun itself may hold MASTER_PORT.
  Index port() const {
    constexpr Index kFirstPort = 20000;
    constexpr std::size_t kPorts = 10000;
    const auto of_job = kFirstPort + static_cast<Index>(std::hash<std::string>()(job) % kPorts);
    const Index master = environment_number("MASTER_PORT").value_or(of_job);
    if (master >= UINT16_MAX) fail("MASTER_PORT must be below ", UINT16_MAX, ", as the next port is the one used");
    return master + 1;
  }

  std::map<std::string, std::string> nccl_variables(const std::vector<int>& named_gpus) const {
    std::string host = one_machine ? "localhost" : environment("MASTER_ADDR");
    if (host.empty()) fail("the ranks may be on several machines: set MASTER_ADDR to the address of rank 0's");
    std::map<std::string, std::string> variables;
    if (host == "localhost" || host == "::1" || host.starts_with("127.")) {
      host = "127.0.0.1";
      variables["NCCL_SOCKET_IFNAME"] = "lo";
    }
    const bool is_ipv6 = host.find(':') != std::string::npos;
    variables["NCCL_COMM_ID"] = text(is_ipv6 ? '[' + host + ']' : host, ':', port());
    // NCCL lets ranks share a card only if it takes them for different machines. That is for tests: it is slow.
    if (std::set(named_gpus.begin(), named_gpus.end()).size() < named_gpus.size()) {
      variables.insert({{"NCCL_HOSTID", text("marvin-rank-", rank)},
                        {"NCCL_NET", "Socket"},
                        {"NCCL_P2P_DISABLE", "1"},
                        {"NCCL_SHM_DISABLE", "1"},
                        {"NCCL_IB_DISABLE", "1"}});
    }
    return variables;
  }
};

}  // namespace marvin::cli

// ==== cli/other_ranks.hpp ============================================================================================
// The processes that rank 0 starts for a list of GPUs, and a thread that ends a rank when the others are lost.

namespace marvin::cli {

inline void set_environment(const std::map<std::string, std::string>& variables) {
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
}

class OtherRanks {
 public:
  // Sets the variables that torchrun would, for them and for this process as rank 0. They die with it.
  void start(Names command, Index count) {
    std::vector<char*> words(command.size() + 1);
    for (std::size_t i = 0; i < command.size(); ++i) words[i] = command[i].data();
    set_environment(
        {{"WORLD_SIZE", text(count)}, {"LOCAL_WORLD_SIZE", text(count)}, {"MASTER_PORT", text(free_port() - 1)}});
    for (Index rank = count - 1; rank >= 0; --rank) {
      set_environment({{"RANK", text(rank)}, {"LOCAL_RANK", text(rank)}});
      if (rank > 0) ranks_[spawn(words)] = rank;
    }
  }

  // Empty unless one has failed since the last call.
  std::string failure() const {
    for (const auto& [process, rank] : ranks_) {
      int status = 0;
      if (::waitpid(process, &status, WNOHANG) != process) continue;
      if (WIFSIGNALED(status)) return text("rank ", rank, " was killed by signal ", WTERMSIG(status));
      if (WEXITSTATUS(status) != 0) return text("rank ", rank, " ended with status ", WEXITSTATUS(status));
    }
    return "";
  }

  void wait() const {
    for (const auto& [process, rank] : ranks_) ::waitpid(process, nullptr, 0);
  }

 private:
  static int free_port() {
    const FileDescriptor probe(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    if (probe.number() < 0 || ::bind(probe.number(), generic, size) != 0 ||
        ::getsockname(probe.number(), generic, &size) != 0)
      fail("cannot find a port for the ranks to meet at: ", system_message());
    return ntohs(address.sin_port);
  }

  static pid_t spawn(const std::vector<char*>& words) {
    constexpr int kCannotRun = 127;
    const pid_t parent = ::getpid();
    const pid_t process = ::fork();
    if (process < 0) fail("cannot start another rank: ", system_message());
    if (process > 0) return process;
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && ::getppid() == parent) ::execv(words[0], words.data());
    ::_exit(kCannotRun);
  }

  std::map<pid_t, Index> ranks_;
};

// A rank whose peer is gone waits on the GPU for ever, where no exception can reach it. So this ends the process.
class Watchdog {
 public:
  Watchdog(const Ranks& ranks, const OtherRanks& others)
      : ranks_(ranks), others_(others), thread_([this](const std::stop_token& stop) { watch(stop); }) {}

 private:
  static constexpr Index kLooksPerSecond = 20;

  void watch(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (const std::string cause = trouble(); !cause.empty()) {
        std::fputs(
            text("error: rank ", ranks_.rank, " stops, as ", cause, ". --resume goes on from the last snapshot\n")
                .c_str(),
            stderr);
        ::_exit(1);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(1000 / kLooksPerSecond));
    }
  }

  // Looks are counted, not time, so a job may be suspended.
  std::string trouble() {
    if (std::string failure = others_.failure(); !failure.empty()) return failure;
    const Ranks::Health health = ranks_.health();
    if (!health.error.empty()) return text("it has lost another rank (", health.error, ')');
    idle_looks_ = std::exchange(sums_, health.sums) == health.sums ? idle_looks_ + 1 : 0;
    if (idle_looks_ <= patience_ * kLooksPerSecond) return "";
    return text("the ranks have not all answered for ", patience_, " seconds (MARVIN_TIMEOUT)");
  }

  const Ranks& ranks_;
  const OtherRanks& others_;
  Index patience_ = environment_number("MARVIN_TIMEOUT").value_or(1800);
  Index sums_ = 0;
  Index idle_looks_ = 0;
  std::jthread thread_;  // Last, so that it starts after the others and ends before them.
};

}  // namespace marvin::cli

// ==== cli/job.hpp ====================================================================================================
// Makes this process one rank of a training job, if a launcher or a list of GPUs asks for several.

namespace marvin::cli {

class Job {
 public:
  // Leaves the options with this rank's one GPU.
  explicit Job(Arguments& arguments) {
    Options& options = arguments.options;
    if (Seat::from_environment().count == 1) start_other_ranks(arguments);
    const Seat seat = Seat::from_environment();
    if (seat.count == 1) return;
    ranks_ = options.ranks = nccl_ranks(seat.rank, seat.count);
    set_environment(seat.nccl_variables(options.devices));
    options.devices.assign(1, seat.gpu(options.devices, gpu_count()));
    watchdog_.emplace(*ranks_, others_);
  }
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // After an error the connections stay open until it is printed: closing them would get this process killed first.
  ~Job() {
    watchdog_.reset();
    if (!ranks_ || std::uncaught_exceptions() > 0) return;
    ranks_->disconnect();
    others_.wait();
  }

 private:
  // A machine with one GPU or none trains any net file by itself, with the same summed batch.
  static std::vector<int> gpus_of_file(const Arguments& arguments) {
    Options quiet = arguments.options;
    quiet.console = std::make_shared<Console>();
    const std::vector<int> gpus = NetFile(arguments.operand(0), quiet).block<TrainSettings>("train").gpus;
    const bool alone = gpus.size() < 2 || (gpu_count() < 2 && std::ranges::max(gpus) >= gpu_count());
    return alone ? std::vector<int>() : gpus;
  }

  void start_other_ranks(Arguments& arguments) {
    std::vector<int>& gpus = arguments.options.devices;
    if (gpus.empty()) gpus = gpus_of_file(arguments);
    if (gpus.size() < 2) return;
    nccl_ranks(0, std::ssize(gpus));  // What would fail in every rank is said once.
    Device::require_gpu(std::ranges::max(gpus));
    Names ids;
    for (const int id : gpus) ids.push_back(text(id));
    Names command{std::filesystem::read_symlink("/proc/self/exe"), "train"};
    command.insert(command.end(), arguments.words.begin(), arguments.words.end());
    command.push_back("--device=" + join(ids, ","));
    others_.start(command, std::ssize(gpus));
  }

  std::shared_ptr<Ranks> ranks_;
  OtherRanks others_;
  std::optional<Watchdog> watchdog_;
};

}  // namespace marvin::cli

// ==== cli/run_commands.hpp ===========================================================================================
// marvin train, test and extract.

namespace marvin::cli {

inline int train_as_one_rank(Arguments& arguments, Index first) {
  Terminal& terminal = *arguments.terminal;
  Solver solver(arguments.operand(0), arguments.options);
  Ranks& ranks = solver.model().ranks();
  solver.Malloc(Training);
  solver.randInit();
  const Names weight_files = split(arguments.operand(1));
  for (const std::string& file : weight_files) solver.loadWeights(file);
  if (arguments.operands.size() > 2 && !weight_files.empty()) solver.resume(weight_files.back(), first);
  if (arguments.has("--resume")) first = solver.resume();
  terminal.notice(text("Training on the ", solver.model().device.name(), " in ", about(kStorage).name, " with seed ",
                       solver.model().seed,
                       ranks.count > 1 ? text(", as the first of ", ranks.count, " ranks.") : "."));
  terminal.catch_signals();
  const bool finished = solver.train(first);
  if (finished) solver.saveWeights(solver.path + ".marvin");
  // The other ranks wait here until the files are written: a launcher that saw one end might kill the rest.
  const Index signal = ranks.largest(solver.model().device, terminal.signal_number());
  terminal.notice(finished
                      ? "Wrote " + printable(solver.path + ".marvin")
                      : "Interrupted. The last snapshot holds all that was learned: train with --resume to go on.");
  return finished || ranks.rank > 0 ? 0 : 128 + static_cast<int>(signal);
}

inline int train(Arguments& arguments) {
  if (arguments.has("--resume") && arguments.operands.size() > 1)
    throw UsageError("--resume finds its own snapshot, so it takes no WEIGHTS or ITERATION");
  const Index first = arguments.operands.size() > 2 ? whole_number(arguments.operand(2), "the iteration") : 0;
  const Job job(arguments);
  const Index rank = arguments.options.ranks ? arguments.options.ranks->rank : 0;
  if (rank == 0) return train_as_one_rank(arguments, first);
  arguments.terminal->mute();
  return at_place(text("rank ", rank), [&] { return train_as_one_rank(arguments, first); });
}

inline Names trained_weights(const Model& model) {
  if (model.parameters.empty()) return {};
  if (!model.file.has_output_path())
    fail("name a weight file: ", quote(model.file.path()), " has no train path to find one by");
  const std::string file = model.file.block<TrainSettings>("train").path + ".marvin";
  if (!file_exists(file)) fail("there is no ", quote(file), " yet: run train first, or name a weight file");
  return {file};
}

inline int test_or_extract(Arguments& arguments, bool scores) {
  TestRequest request{split(arguments.operand(2)), split(arguments.operand(3)), 0, split(arguments.operand(1)), scores};
  if (request.responses.size() != request.files.size() || (!scores && request.files.empty())) {
    throw UsageError(text(scores ? "test" : "extract", " needs a file for each response: there are ",
                          request.responses.size(), " responses and ", request.files.size(), " files"));
  }
  if (arguments.operands.size() > 4) request.save_every = whole_number(arguments.operand(4), "SAVE_EVERY");
  Model model(arguments.operand(0), arguments.options);
  const auto settings = model.file.block<RunSettings>("test");
  model.start(settings);
  Tester tester(model, settings, request);
  model.allocate_parameters();
  tester.load(request.weight_files.empty() ? trained_weights(model) : request.weight_files);
  arguments.terminal->catch_signals();
  tester.run();
  return 0;
}

inline int test(Arguments& arguments) { return test_or_extract(arguments, true); }
inline int extract(Arguments& arguments) { return test_or_extract(arguments, false); }

}  // namespace marvin::cli

// ==== cli/time_command.hpp ===========================================================================================
// marvin time: how long an iteration takes, and each step against the least that it could take.

namespace marvin::cli {

struct StepTime {
  std::string name;
  std::string plan;
  double milliseconds;
  double floor;
};

// The median of several runs that are each long enough for the clock, after one that warms up.
inline double milliseconds_per_iteration(Program& program) {
  constexpr double kRunMilliseconds = 100;
  const Stopwatch stopwatch(program.graph().model.device);
  // As the commands run them: training overlaps its iterations, and inference ends one batch before the next.
  const auto run = [&](Index count) {
    for (Index sent = 0, at_once = program.graph().trains() ? count : 1; sent < count; sent += at_once)
      program.run(at_once);
  };
  const auto time = [&](Index count) {
    return stopwatch.milliseconds([&] { run(count); }) / static_cast<double>(count);
  };
  time(1);
  const Index once = divide_up(static_cast<Index>(kRunMilliseconds * 1000), static_cast<Index>(time(1) * 1000) + 1);
  const Index count = program.graph().model.device.is_gpu() ? round_up(once, 8) : once;
  time(count);
  std::array<double, 5> runs{};
  for (double& run : runs) run = time(count);
  std::sort(runs.begin(), runs.end());
  return runs[runs.size() / 2];
}

// The card's own figures: memory at its nominal rate, and dense 16-bit products at the rate of its generation.
inline double floor_milliseconds(const Device& device, const Step& step) {
  if (!device.is_gpu()) return 0;
  const cudaDeviceProp& card = device.properties();
  const int flops_per_clock = !kMixedPrecision                      ? 256
                              : card.major == 9 || card.major == 10 ? 4096
                              : card.major == 8 && card.minor == 0  ? 2048
                                                                    : 1024;
  double bytes = 0;
  for (const auto* touched : {&step.reads, &step.writes}) {
    for (const Value* value : *touched)
      bytes += value->name == "workspace" || value->name.starts_with("data/") ? 0 : static_cast<double>(value->bytes());
  }
  return greater(step.flops / (device.kilohertz() * card.multiProcessorCount * flops_per_clock),
                 bytes / device.bytes_per_millisecond());
}

// Each step alone, as a short chain of itself. That spoils the net's numbers, so it comes last.
inline std::vector<StepTime> time_steps(Program& program) {
  constexpr int kRepeats = 4;
  const Device& device = program.graph().model.device;
  const Stopwatch stopwatch(device);
  std::vector<StepTime> times;
  program.walk([&](const Step& step, const std::function<void()>& launch) {
    double milliseconds = stopwatch.milliseconds(launch);
    if (device.is_gpu()) {
      const CudaGraph graph(device, CudaGraph::chain({step.launch, {}, step.awaits_inputs, true}, kRepeats));
      graph.launch();
      milliseconds = stopwatch.milliseconds([&] { graph.launch(); }) / kRepeats;
    }
    const bool planned = step.convolution && step.convolution->choice.engine;
    times.push_back(
        {step.name(),
         planned ? step.convolution->choice.name() + (step.convolution->choice.plan.pools ? " with pool" : "") : "",
         milliseconds, floor_milliseconds(device, step)});
  });
  return times;
}

inline void report_times(const Arguments& arguments, Program& program) {
  Model& model = program.graph().model;
  const double milliseconds = milliseconds_per_iteration(program);
  model.check_faults();
  const Index items = program.batches_per_iteration() * (program.driver() ? program.driver()->batch_size : 1);
  const double speed = static_cast<double>(items) * 1000 / milliseconds;
  const Index bytes = program.bytes_without_data();
  const Index skipped = program.graph().trains() ? fetch<Progress>(model.device, *progress_of(model)).skipped : 0;
  std::string table = text(std::left, std::setw(48), "step", std::setw(18), "plan", std::right, std::setw(10), "us",
                           std::setw(10), "floor", '\n');
  Names rows;
  for (const StepTime& step : time_steps(program)) {
    table += text(std::left, std::setw(48), step.name, std::setw(18), step.plan, std::right, std::setw(10),
                  fixed_text(step.milliseconds * 1000, 1), std::setw(10), fixed_text(step.floor * 1000, 1), '\n');
    rows.push_back(text(R"({"name": )", json_string(step.name), R"(, "plan": )", json_string(step.plan), R"(, "ms": )",
                        step.milliseconds, R"(, "floor_ms": )", step.floor, '}'));
  }
  model.console().result(arguments.has("--json")
                             ? text(R"({"device": )", json_string(model.device.name()), R"(, "ms": )", milliseconds,
                                    R"(, "items_per_second": )", speed, R"(, "peak_bytes": )", bytes,
                                    R"(, "skipped_updates": )", skipped, ", \"steps\": [\n", join(rows, ",\n"), "]}\n")
                             : text(table, '\n', model.device.name(), ": ", fixed_text(milliseconds, 4),
                                    " ms per iteration, ", fixed_text(speed, 0), " items/s, ", bytes_text(bytes),
                                    " without the data set", skipped > 0 ? text(", ", skipped, " updates skipped") : "",
                                    '\n'));
}

inline int time(Arguments& arguments) {
  if (arguments.phase == Training) {
    arguments.options.overrides.insert(arguments.options.overrides.begin(), {"train.path=unused", "train.test_iter=0"});
    Solver solver(arguments.operand(0), with_label_shapes(arguments.operand(0), arguments.options, Training));
    solver.Malloc(Training);
    solver.randInit();
    report_times(arguments, solver.begin(0));
    return 0;
  }
  Model model(arguments.operand(0), arguments.options);
  model.start(model.file.block<RunSettings>("test"));
  Goal goal{.losses = false};
  goal.kept = {GraphBuilder(model, goal).last_response()};
  GraphBuilder(model, goal).build();
  model.allocate_parameters();
  fill_weights(model);
  for (auto& [key, parameter] : model.parameters) parameter.loaded = true;
  Program program(model, goal);
  Program::load({&program});
  report_times(arguments, program);
  return 0;
}

}  // namespace marvin::cli

// ==== cli/command_line.hpp ===========================================================================================
// The whole command line, as a function, so that a program with layers of its own has it too.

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

// ==== embed/helpers.hpp ==============================================================================================
// The small names that programs written for the original Marvin use beside Net and Solver.

namespace marvin {

[[noreturn]] inline void FatalError(int line = 0) { fail("fatal error at line ", line); }
inline void checkCUDA(int line, cudaError_t status) { check(status, text("running line ", line)); }

inline std::size_t numel(const std::vector<int>& dim) { return Shape(dim.begin(), dim.end()).count(); }

inline Names getStringVector(const std::string& list) { return split(list); }

inline std::vector<std::vector<int>> getIntVectorVector(const std::string& lists) {
  std::vector<std::vector<int>> result;
  for (const std::vector<Index>& list : cli::channel_lists(lists)) {
    if (std::any_of(list.begin(), list.end(), [](Index number) { return number > INT32_MAX; }))
      fail(quote(lists), " holds a number that is too large for an int");
    result.emplace_back(list.begin(), list.end());
  }
  return result;
}

inline std::chrono::steady_clock::time_point& last_tic() {
  thread_local std::chrono::steady_clock::time_point time;
  return time;
}

inline void tic() { last_tic() = std::chrono::steady_clock::now(); }

// Prints and returns the seconds since tic().
inline double toc() {
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - last_tic()).count();
  std::printf("Time passes %g seconds\n", seconds);
  return seconds;
}

}  // namespace marvin

// The original has all of these as macros, so programs use them outside the namespace.
using marvin::ComputeT;
using marvin::StorageT;
inline constexpr std::size_t sizeofStorageT = sizeof(StorageT);
inline constexpr std::size_t sizeofComputeT = sizeof(ComputeT);
#define CPUCompute2StorageT(x) (::marvin::narrow(x))
#define GPUCompute2StorageT(x) (::marvin::narrow(x))
#define CPUStorage2ComputeT(x) (::marvin::widen(x))
#define GPUStorage2ComputeT(x) (::marvin::widen(x))

// ==== embed/net_program.hpp ==========================================================================================
// The program of a Net, which may be a global, and may have others beside it on other threads.

namespace marvin {

class NetProgram {
 public:
  NetProgram() = default;
  NetProgram(const NetProgram&) = delete;
  NetProgram& operator=(const NetProgram&) = delete;
  ~NetProgram() { reset(); }

  // Runs one batch, after planning for the goal if there is no program yet.
  void run(Model& model, const std::function<Goal()>& goal) {
    if (program_) return program_->run();
    const std::lock_guard lock(all().mutex);  // Nets that timed their plans at once would time each other.
    auto program = std::make_unique<Program>(model, goal());
    Program::load({program.get()});
    program->run();
    program_ = std::move(program);
    all().loaded.insert(this);
    // CUDA and cuDNN start after a global net does, and so end before it. Handlers run in reverse order, so this one
    // frees the plans and ends the data threads while all that loading has started is still there.
    std::atexit([] {
      const std::lock_guard last(all().mutex);
      while (!all().loaded.empty()) (*all().loaded.begin())->reset();
    });
  }

  void reset() {
    const std::lock_guard lock(all().mutex);
    all().loaded.erase(this);
    program_.reset();
  }

 private:
  struct All {
    std::recursive_mutex mutex;
    std::set<NetProgram*> loaded;
  };

  static All& all() {
    static auto* const programs = new All;  // Outlives global nets.
    return *programs;
  }

  std::unique_ptr<Program> program_;
};

}  // namespace marvin

// ==== embed/handover.hpp =============================================================================================
// The response of a data layer that has data of its own, which a host program may either read or write.

namespace marvin {

// Shows each batch in the program's buffer. Once the buffer holds anything else, the program has written to it, and
// from then on it replaces the batch. A plain cudaMemcpy leaves no other trace.
struct Handover : Layer {
  struct Buffers {
    Value* open = nullptr;     // The program's.
    Value* shown = nullptr;    // What the net last put there.
    Value* written = nullptr;  // An int.
  };

  Buffers buffers;

  explicit Handover(const Buffers& shared) : buffers(shared) {}

  // They start as negative zeros, so that writing zeros shows too.
  static Buffers allocate(Model& model, const Value& batch) {
    const std::vector<StorageT> blank(batch.shape.count(), narrow(-ComputeT{0}));
    const auto make = [&](const char* role, const Format& format) {
      Value* value = model.shared(text("handover/", role, '/', batch.name), format);
      value->allocate(model.device);
      return value;
    };
    const Format format = Format::dense(batch.shape);
    const Buffers made{make("open", format), make("shown", format), make("written", Format::array<int>(1))};
    for (const Value* value : {made.open, made.shown})
      model.device.copy(value->address(), blank.data(), value->bytes());
    return made;
  }

  static MARVIN_HOST_DEVICE void notice(Index i, In open, In shown, int* written) {
    if (*written == 0 && (open[i] != shown[i] || std::signbit(open[i]) != std::signbit(shown[i]))) *written = 1;
  }

  static MARVIN_HOST_DEVICE void hand_over(Index i, const int* written, StorageT* open, StorageT* shown, In served,
                                           Out batch) {
    if (*written != 0) return batch.put(i, widen(open[i]));
    shown[i] = open[i] = narrow(served[i]);
  }

  bool narrows_input() const override { return true; }

  void forward(Steps& steps) override {
    const Grid grid{in[0]->shape.count()};
    steps.each<notice>(grid, buffers.open, buffers.shown, buffers.written);
    steps.each<hand_over>(grid, buffers.written, buffers.open, buffers.shown, in[0], in[0]);
  }
};

}  // namespace marvin

// ==== embed/response.hpp =============================================================================================
// Response: a named tensor of a net, as a host program reads and writes it.

namespace marvin {

class Response {
 public:
  const std::string name;
  const std::vector<int> dim;
  StorageT* const dataGPU;  // Dense and channel-first, for as long as the net lives. On the CPU it is host memory.

  Response(Model& model, std::string response, const Handover::Buffers& buffers, bool is_input)
      : name(std::move(response)),
        dim(buffers.open->shape.begin(), buffers.open->shape.end()),
        dataGPU(buffers.open->data<StorageT>()),
        model_(model),
        buffers_(buffers),
        is_input_(is_input) {}

  std::size_t numel() const { return value().shape.count(); }
  std::size_t numBytes() const { return value().bytes(); }

  void set(std::span<const ComputeT> numbers) {
    if (!is_input_) fail("response ", quote(name), " cannot be set: only the outputs of data layers can");
    if (numbers.size() != numel())
      fail("response ", quote(name), " is ", value().shape, ", so it takes ", numel(), " numbers, not ",
           numbers.size());
    const Queue queue{&model_.device};
    if (!stage(numbers))
      fail("response ", quote(name), " cannot hold ", *std::find_if_not(numbers.begin(), numbers.end(), can_hold),
           ": it is not finite, or too large for this build's precision");
    launch_each(queue, grid(), UploadKernel{kCompute, staging(), DenseOrder(value()), value().out()});
    uploaded_.set(queue);
    if (buffers_.written) send(model_.device, *buffers_.written, 1);
  }

  // Waits for the device, and throws if a kernel has met bad data.
  std::vector<ComputeT> get() {
    ComputeT* staged = staging();
    launch_each({&model_.device}, grid(), DownloadKernel{value().in(), DenseOrder(value()), staged});
    model_.check_faults();  // This waits.
    return {staged, staged + numel()};
  }

 private:
  friend class Net;

  const Value& value() const { return *buffers_.open; }
  Grid grid() const { return DenseOrder::grid(value().shape); }

  static bool can_hold(ComputeT number) { return std::abs(number) <= largest_number(kStorage); }

  // Returns whether the response can hold them all. One thread would take several times as long as a large net.
  bool stage(std::span<const ComputeT> numbers) {
    constexpr Index kNumbersPerTask = 1 << 18;
    ComputeT* staged = staging();
    uploaded_.wait();
    std::atomic<bool> all_held = true;
    parallel_for(std::ssize(numbers), kNumbersPerTask, [&](Index begin, Index end) {
      int misfits = 0;  // An early exit would keep the loop from being vectorised.
      for (Index i = begin; i < end; ++i) misfits |= !can_hold(staged[i] = numbers[i]);
      if (misfits) all_held = false;
    });
    return all_held;
  }

  // The kernels that convert the numbers use this host memory directly. Allocating it costs more than a small net.
  ComputeT* staging() {
    model_.device.select();
    if (!staging_) staging_ = model_.device.allocate_pinned(value().shape.count() * Index{sizeof(ComputeT)});
    return reinterpret_cast<ComputeT*>(staging_.get());
  }

  Model& model_;
  Handover::Buffers buffers_;  // Only `open`, unless a data layer serves it too.
  bool is_input_;
  Memory staging_;
  Marker uploaded_;
};

}  // namespace marvin

// ==== embed/net.hpp ==================================================================================================
// Net: running a net from a host program.

namespace marvin {

class Net {
 public:
  // Serves as a Response*. A response costs memory and fusion, so it is asked for only when this is used.
  struct ListedResponse {
    Net* net;
    std::string name;

    operator Response*() const { return net->getResponse(name); }
    Response* operator->() const { return *this; }
  };

  // Those of the phase, in the file's order, after Malloc().
  std::vector<const LayerEntry*> layers;
  std::vector<ListedResponse> responses;

  // Reads the file, and does not touch CUDA.
  explicit Net(const std::string& net_file, Options options = {})
      : model_(net_file, std::move(options)), settings_(model_.file.block<RunSettings>("test")) {}

  // Starts the device, checks the shapes and makes room for the parameters. Returns their bytes.
  std::size_t Malloc(Phase phase = Testing) {
    if (allocated_) fail("Malloc was already called for ", quote(model_.file.path()));
    if (phase == TrainingTesting) fail("Malloc takes Training or Testing");
    model_.start(settings_);
    GraphBuilder(model_, {.phase = phase, .losses = false, .every_layer = true}).build();
    const Index bytes = model_.allocate_parameters();
    phase_ = phase;
    allocated_ = true;
    list_layers();
    for (const auto& [name, shape] : model_.options.shapes) getResponse(name);
    // A batch that feeds on the one before cannot be run again, so nothing can be left until it is asked for.
    const auto feeds_back = [](const LayerEntry* layer) { return !layer->instantiate()->feedback().empty(); };
    if (std::any_of(layers.begin(), layers.end(), feeds_back)) {
      for (const ListedResponse& response : responses) getResponse(response.name);
    }
    return bytes;
  }

  void randInit() {
    begin("randInit");
    fill_weights(model_);
    for (auto& [key, parameter] : model_.parameters) parameter.loaded = !parameter.statistic;
    program_.reset();
  }

  void loadWeights(const std::string& file, bool /*diff*/ = false) {
    begin("loadWeights");
    model_.partial = false;  // Malloc declared every parameter.
    load_weights(model_, file);
    weight_files_.push_back(file);
    program_.reset();  // What can be folded depends on which statistics there are.
  }

  // The first call for a name plans the net anew and, after forward(), runs the last batch again.
  Response* getResponse(const std::string& name) {
    if (const auto known = asked_.find(name); known != asked_.end()) return &known->second;
    begin("getResponse");
    Response* response = &asked_.try_emplace(name, open(name)).first->second;
    const Index batches = model_.batches(phase_);
    try {
      program_.reset();
      if (has_run_) model_.set_batches(phase_, batches - 1), forward();
    } catch (...) {
      asked_.erase(name);
      model_.set_batches(phase_, batches);
      throw;
    }
    return response;
  }

  // Sends one batch to the default stream, and does not wait for it.
  void forward() {
    begin("forward");
    program_.run(model_, [this] { return whole_goal(); });
    has_run_ = true;
  }

  // As `marvin test`. Returns the accuracy of each loss.
  std::vector<ComputeT> test(const Names& names = {}, const Names& files = {}, int batches_per_file = 0) {
    begin("test");
    if (batches_per_file < 0) fail("test cannot save every ", batches_per_file, " batches");
    has_run_ = false;
    Tester tester(model_, settings_, {names, files, batches_per_file, weight_files_});
    std::vector<ComputeT> accuracies;
    for (const Reading& reading : tester.run()) accuracies.push_back(static_cast<ComputeT>(reading.accuracy()));
    return accuracies;
  }

  // As `marvin activate`.
  void getTopActivations(const std::string& data, const Names& names, const std::vector<std::vector<int>>& channels,
                         const std::string& prefix, int top, int most_batches) {
    begin("getTopActivations");
    if (names.size() != channels.size() || top < 1 || most_batches < 1)
      fail("getTopActivations needs a list of channels for each response, and at least one patch and one batch");
    ActivationRequest request{{}, data, names, {}, prefix, top, most_batches};
    for (const std::vector<int>& list : channels) request.channels.emplace_back(list.begin(), list.end());
    has_run_ = false;
    save_top_activations(model_, has_data(model_.file, Training) ? Training : Testing, request);
  }

  const Device& device() const { return model_.device; }

 private:
  void begin(const char* call) const {
    if (!allocated_) fail("call Malloc before ", call);
    model_.device.select();
  }

  void list_layers() {
    std::set<std::string> seen;
    for (const LayerEntry& layer : model_.file.layers()) {
      if (!layer.runs_in(phase_)) continue;
      layers.push_back(&layer);
      for (const std::string& name : layer.out) {
        if (seen.insert(name).second) responses.push_back({this, name});
      }
    }
  }

  Goal empty_goal() const { return {.phase = phase_, .losses = false}; }

  // A data layer's output goes by its name even where a later layer works on it in place.
  Response open(const std::string& name) {
    Goal goal = empty_goal();
    const auto serves = [&](const LayerEntry* layer) { return layer->is_data() && contains(layer->out, name); };
    const bool is_input = std::any_of(layers.begin(), layers.end(), serves);
    (is_input ? goal.served : goal.kept) = {name};
    const std::unique_ptr<Graph> graph = GraphBuilder(model_, goal).build();
    Value* value = is_input ? graph->served.at(name) : graph->kept.at(name);
    const bool is_given = model_.options.shapes.contains(name);
    if (is_input && !is_given && !value->base) return {model_, name, Handover::allocate(model_, *value), true};
    if (is_given) value = model_.shared("given/" + name, Format::dense(value->shape));
    value->root().allocate(model_.device);
    return {model_, name, {&value->root()}, is_input};
  }

  // Only the layers that the responses asked for need.
  Goal whole_goal() {
    Goal goal = empty_goal();
    for (const auto& [name, response] : asked_) (response.is_input_ ? goal.served : goal.kept).push_back(name);
    // A layer with state must see every batch, or it would be behind when it is asked for.
    const auto is_state = [](const auto& entry) { return entry.first.starts_with("state/"); };
    if (goal.kept.empty() || std::any_of(model_.shared_values().begin(), model_.shared_values().end(), is_state)) {
      for (const std::string& end : GraphBuilder(model_, goal).ends()) goal.kept.push_back(end);
    }
    const std::unique_ptr<Graph> needed = GraphBuilder(model_, goal).build();
    for (const Value& value : needed->values) {
      const Parameter* parameter = value.parameter;
      if (parameter && !parameter->loaded && !parameter->statistic)
        fail("neither loadWeights nor randInit has supplied ", quote(parameter->name), ' ', parameter->file_shape);
    }
    goal.finish = [this](Graph& graph) {
      for (const auto& [name, batch] : graph.served) attach(graph, *batch, asked_.at(name).buffers_);
    };
    return goal;
  }

  // Joins the output of a data layer to the program's buffer.
  static void attach(Graph& graph, Value& batch, const Handover::Buffers& buffers) {
    Layer& data = *batch.producer;
    if (buffers.written) {
      auto handover = std::make_unique<Handover>(buffers);
      handover->entry = data.entry;
      handover->in = {&batch};
      const auto is_data = [&](const auto& layer) { return layer.get() == &data; };
      graph.insert(std::next(std::find_if(graph.layers.begin(), graph.layers.end(), is_data)), std::move(handover), {});
      return;
    }
    batch.element = kStorage;
    batch.base = buffers.open;
    batch.lasting = false;
    std::replace(data.out.begin(), data.out.end(), &batch, static_cast<Value*>(nullptr));
  }

  Model model_;
  RunSettings settings_;
  Phase phase_ = Testing;
  bool allocated_ = false;
  Names weight_files_;
  std::map<std::string, Response> asked_;
  bool has_run_ = false;
  NetProgram program_;
};

}  // namespace marvin

// ==== marvin.hpp =====================================================================================================

// The layers register themselves, so each only has to be included.

// Running them.
