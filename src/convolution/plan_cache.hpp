// The plans that won, on disk, one small file each. It is only a cache: any trouble with it means timing again.
#pragma once

#include <optional>

#include "../base/environment.hpp"
#include "../io/file.hpp"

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
