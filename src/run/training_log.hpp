// The CSV log of a training run.
#pragma once

#include <fstream>

#include "readings.hpp"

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
