// NumPy's .npy format.
#pragma once

#include <algorithm>

#include "json.hpp"
#include "record.hpp"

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
