// JSON as people write net files: with comments, and with commas missing or to spare.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "../base/error.hpp"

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
