#include "checkpoint/safetensors.h"

#include "checkpoint/torch_bytes.h"
#include "files.h"

namespace tailrace {
namespace {

using test_files::refusal;
using test_files::source_of;
using test_files::with_length;
using ::testing::HasSubstr;

TensorSet parse_safetensors(const std::string& content) {
  TensorSet tensors("folder");
  add_safetensors(source_of(content), tensors);
  return tensors;
}

/// 24 bytes of data, of which `a` takes the first 12.
std::string file_with_b(const std::string& type, const std::string& shape, const std::string& range) {
  return with_length(concat(R"({"__metadata__": {"format": "pt"}, "b": {"dtype": ")", type, R"(", "shape": )", shape,
                            R"(, "data_offsets": )", range,
                            R"(}, "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}})")) +
         std::string(24, 'x');
}

std::string sound_file() { return file_with_b("I32", "[3]", "[12, 24]"); }

TEST(Safetensors, LocatesTensors) {
  const std::string file = sound_file();
  TensorSet tensors = parse_safetensors(file);
  const StoredTensor& a = tensors.take_floats("a", {{2, "rows"}, {3, "columns"}});
  EXPECT_EQ(a.type, DType::bf16);
  EXPECT_EQ(a.offset, file.size() - 24);
  EXPECT_THAT(refusal([&] { tensors.reject_leftovers("model"); }), HasSubstr("`b` has no place"));
  EXPECT_EQ(tensors.take("b", DType::i32).offset, file.size() - 12);
  EXPECT_NO_THROW(tensors.reject_leftovers("model"));
}

TEST(Safetensors, AnUnknownTypeMattersOnlyWhenTaken) {
  TensorSet tensors = parse_safetensors(file_with_b("F4", "[24]", "[12, 24]"));
  EXPECT_THAT(refusal([&] { tensors.take("b", DType::f32); }), HasSubstr("has type F4"));
}

TEST(Safetensors, RefusesImpossibleRanges) {
  for (const auto& [shape, range, complaint] : {
           std::array{"[3]", "[8, 20]", "overlaps"},
           {"[2]", "[16, 24]", "follows a gap"},
           {"[2]", "[12, 20]", "its tensors end at"},
           {"[4]", "[12, 28]", "cut off"},
           {"[4]", "[12, 24]", "does not match its 12 bytes"},
           {"[4611686018427387907]", "[12, 24]", "does not match its 12 bytes"},
           {"[-3]", "[12, 24]", "`b.shape` is [-3]"},
           {"[3]", "[24, 12]", "in order"},
           {"[3]", "[12]", "a start and an end"},
           {"[3]", "[18446744073709551603, 18446744073709551615]", "`b.data_offsets`"},
       }) {
    const std::string file = file_with_b("I32", shape, range);
    EXPECT_THAT(refusal([&] { parse_safetensors(file); }), HasSubstr(complaint)) << shape << range;
  }
}

TEST(Safetensors, RefusesOtherFiles) {
  EXPECT_THAT(refusal([] { parse_safetensors(""); }), HasSubstr("is empty"));
  EXPECT_THAT(refusal([] { parse_safetensors(std::string(64, '\0')); }), HasSubstr("not a safetensors file"));
  EXPECT_THAT(refusal([] { parse_safetensors(std::string(64, '\xFF')); }), HasSubstr("not a safetensors file"));
}

TEST(Safetensors, RefusesATensorInTwoShards) {
  TensorSet tensors = parse_safetensors(sound_file());
  EXPECT_THAT(refusal([&] { add_safetensors(source_of(sound_file(), "second"), tensors); }),
              HasSubstr("second: tensor `a` is also in shard"));
}

TEST(Safetensors, EveryCutIsNoticed) {
  const std::string file = sound_file();
  for (std::size_t size = 1; size < file.size(); ++size) {
    EXPECT_THAT(refusal([&] { parse_safetensors(file.substr(0, size)); }), HasSubstr("cut off")) << size;
  }
}

}  // namespace
}  // namespace tailrace
