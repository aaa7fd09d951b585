#include "checkpoint/torch_file.h"

#include <numeric>

#include "checkpoint/torch_bytes.h"
#include "files.h"

// The Python tests read files that torch.save wrote. These reach what a model cannot.
namespace tailrace::test_files {
namespace {

using ::testing::HasSubstr;

/// Each byte is its own index.
std::string counting(std::size_t size) {
  std::string bytes(size, '\0');
  std::iota(bytes.begin(), bytes.end(), '\0');
  return bytes;
}

StoredTensor tensor_in(const std::shared_ptr<const ByteSource>& source) {
  TensorSet tensors("folder");
  add_torch_file(source, tensors);
  return tensors.take("a", DType::f32);
}

std::string file_of(std::int64_t offset, const Shape& shape, const Shape& strides, bool zip64 = false) {
  return torch_file(pickled_dict(pickled_item("a", "Half", offset, shape, strides)), counting(120), zip64);
}

std::string refusal_of(const std::string& file) {
  return refusal([&] { tensor_in(source_of(file)); });
}

TEST(TorchFile, EveryRangeOfAStridedTensorIsGathered) {
  std::string wanted;
  for (int i = 0; i < 2 * 3 * 4; ++i) {
    const std::size_t element = 5 + i / 12 + i % 4 * 7;
    wanted += counting(120).substr(2 * element, 2);
  }
  const StoredTensor tensor = tensor_in(source_of(file_of(5, {2, 3, 4}, {1, 0, 7}, true)));
  for (std::size_t first = 0; first < wanted.size(); ++first) {
    for (std::size_t count = 0; first + count <= wanted.size(); ++count) {
      std::string got(count, '?');
      tensor.source->read(tensor.offset + first, std::as_writable_bytes(std::span(got)));
      ASSERT_EQ(got, wanted.substr(first, count));
    }
  }
  EXPECT_EQ(std::string(reinterpret_cast<const char*>(tensor.source->map().data()), tensor.bytes()), wanted);
}

TEST(TorchFile, OpeningReadsNoTensor) {
  struct Watched final : ByteSource {
    std::string bytes;
    mutable std::string seen;

    const std::string& name() const override { return bytes; }
    std::uint64_t size() const override { return bytes.size(); }
    std::span<const std::byte> map() const override { throw std::logic_error("mapped"); }
    void read(std::uint64_t offset, std::span<std::byte> destination) const override {
      source_of(bytes)->read(offset, destination);
      seen += bytes.substr(offset, destination.size());
    }
  };
  const auto source = std::make_shared<Watched>();
  source->bytes = torch_file(pickled_dict(pickled_item("a", "Half", 0, {4, 8}, {1, 4})), std::string(64, '~'));
  EXPECT_EQ(tensor_in(source).shape, (Shape{4, 8}));
  EXPECT_THAT(source->seen, ::testing::Not(HasSubstr("~~")));
}

TEST(TorchFile, AViewStaysInItsStorage) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62U;
  EXPECT_EQ(tensor_in(source_of(file_of(54, {2, 3}, {3, 1}))).bytes(), 12);
  EXPECT_EQ(tensor_in(source_of(file_of(59, {}, {}))).bytes(), 2);
  EXPECT_EQ(tensor_in(source_of(file_of(kHuge, {0, 3}, {3, 1}))).bytes(), 0);
  for (const std::string& file : {file_of(55, {2, 3}, {3, 1}), file_of(60, {}, {}), file_of(0, {5}, {kHuge}),
                                  file_of(kHuge, {2, 2}, {kHuge, kHuge}), file_of(0, {kHuge, 4}, {0, 0})}) {
    EXPECT_THAT(refusal_of(file), HasSubstr("overruns its storage of 60"));
  }
  EXPECT_THAT(refusal_of(file_of(-1, {2}, {1})), HasSubstr("no valid offset"));
  EXPECT_THAT(refusal_of(file_of(9, {2}, {-1})), HasSubstr("no valid strides"));
  EXPECT_THAT(refusal_of(file_of(0, {2, 2}, {1})), HasSubstr("no valid strides"));
}

TEST(TorchFile, EveryCutIsNoticed) {
  const std::string file = file_of(0, {2}, {1}, true);
  for (std::size_t size = 1; size < file.size(); ++size) {
    EXPECT_THAT(refusal_of(file.substr(0, size)), HasSubstr("cut off")) << size;
  }
}

TEST(TorchFile, NoPickleExhaustsTheStackOrMemory) {
  EXPECT_THAT(refusal_of(torch_file(')' + std::string(300'000, '\x85') + '.', "")), HasSubstr("does not hold a dict"));
  EXPECT_THAT(refusal_of(torch_file("}q\1" + pickled("a") + "h\1s.", "")), HasSubstr("`a` is not a tensor"));
  EXPECT_THAT(refusal_of(torch_file(std::string(5'000'001, '('), "")), HasSubstr("is longer than"));
}

}  // namespace
}  // namespace tailrace::test_files
