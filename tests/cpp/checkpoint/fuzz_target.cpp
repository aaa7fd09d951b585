#include "checkpoint/fuzz_target.h"

#include <algorithm>
#include <stdexcept>

#include "checkpoint/safetensors.h"
#include "checkpoint/torch_bytes.h"
#include "checkpoint/torch_file.h"

namespace tailrace::test_files {
namespace {

void check_readable(const StoredTensor& tensor) {
  constexpr std::uint64_t kMostRead = 4096;
  const std::uint64_t size = tensor.source->size();
  if (tensor.offset > size || tensor.bytes() > size - tensor.offset)
    throw std::logic_error("A tensor is outside its file.");
  std::vector<std::byte> ending(std::min(tensor.bytes(), kMostRead));
  tensor.source->read(tensor.offset + tensor.bytes() - ending.size(), ending);
  if (tensor.bytes() > kMostRead) return;
  if (!std::equal(ending.begin(), ending.end(), tensor.source->map().subspan(tensor.offset).begin())) {
    throw std::logic_error("Reading and mapping disagree.");
  }
}

int read_tensor(TensorSet& tensors, const std::string& name) {
  for (const DType type : {DType::f32, DType::i32}) {
    try {
      check_readable(tensors.take(name, type));
      return 1;
    } catch (const CheckpointError&) {
      continue;
    }
  }
  return 0;
}

}  // namespace

int read_fuzzed(const std::string& input) {
  if (input.empty()) return 0;
  const int format = static_cast<unsigned char>(input[0]) % kFuzzedFormats;
  std::string file = input.substr(1);
  // With sound lengths around them, a header and a pickle can grow and shrink.
  const std::string data = "Forty-eight bytes that stand for tensors' values";
  if (format == kSafetensorsHeader) file = little_endian(file.size(), 8) + file + data;
  if (format == kTorchPickle) file = torch_file(file, data);
  TensorSet tensors("folder");
  try {
    (format < kTorchFile ? add_safetensors : add_torch_file)(source_of(file), tensors);
  } catch (const CheckpointError&) {
    return 0;
  }
  int count = 0;
  for (const char* name : {"a", "b", "c", "d"}) count += read_tensor(tensors, name);
  return count;
}

}  // namespace tailrace::test_files

/// For libFuzzer: link with clang's -fsanitize=fuzzer in place of fuzz_main.cpp.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tailrace::test_files::read_fuzzed(std::string(data, data + size));
  return 0;
}
