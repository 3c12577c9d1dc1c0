// marvin activate.
#pragma once

#include "../layers/fixed_data.hpp"
#include "../run/top_activations.hpp"
#include "arguments.hpp"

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
