// Marvin's .tensor and .marvin files: records laid end to end. An .npy file serves wherever they do.
#pragma once

#include <utility>

#include "file.hpp"
#include "npy.hpp"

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
