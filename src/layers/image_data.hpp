// ImageData: photos that OpenCV decodes on worker threads. Without MARVIN_OPENCV it only says how to get that.
#pragma once

#include "data.hpp"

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
