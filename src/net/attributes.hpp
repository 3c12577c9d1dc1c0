// The keys of a layer or a block. One list of them drives reading, checking and the reference page.
#pragma once

#include <limits>

#include "../base/shape.hpp"
#include "../io/json.hpp"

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
