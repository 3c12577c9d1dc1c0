// A tensor as it lies in a file, and a cursor for reading headers that may be cut or corrupt.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "../base/shape.hpp"
#include "element.hpp"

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
