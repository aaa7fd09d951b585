// A seeded run of damaged files through the readers. Given a folder, it writes the sound ones there for libFuzzer.
#include <algorithm>
#include <array>
#include <fstream>
#include <iostream>
#include <random>

#include "checkpoint/fuzz_target.h"
#include "checkpoint/torch_bytes.h"

namespace tailrace::test_files {
namespace {

constexpr int kTrialsASeed = 3000;

/// Each holds four tensors.
std::vector<std::string> seeds() {
  const std::string header =
      R"({"__metadata__":{"format":"pt"},"a":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},)"
      R"("b":{"dtype":"I32","shape":[8],"data_offsets":[12,44]},"c":{"dtype":"F32","shape":[],"data_offsets":[44,48]},)"
      R"("d":{"dtype":"BF16","shape":[0,9],"data_offsets":[48,48]}})";
  const std::string parameter =
      pickled_item("d", "Float", 11, {}, {})
          .insert(pickled("d").size(), "\x8c\x0ctorch._utils\x8c\x12_rebuild_parameter\x93\x94") +
      "\x88h\1\x87R";
  const std::string pickle =
      pickled_dict(pickled_item("a", "Half", 18, {2, 3}, {3, 1}) + pickled_item("b", "Int", 0, {3, 4}, {1, 3}) +
                   pickled_item("c", "BFloat16", 1, {2, 5, 3}, {2, 0, 10}) + parameter);
  const std::string data(48, 'x');
  const auto tagged = [](char format, const std::string& content) { return format + content; };
  return {tagged(kSafetensorsFile, little_endian(header.size(), 8) + header + data), tagged(kSafetensorsHeader, header),
          tagged(kTorchFile, torch_file(pickle, data)), tagged(kTorchFile, torch_file(pickle, data, true)),
          tagged(kTorchPickle, pickle)};
}

void mutate(std::string& input, std::mt19937& random) {
  constexpr std::array<std::uint64_t, 6> kEdges{0, 0xffffffff, 1ULL << 31U, 1ULL << 62U, ~0ULL >> 1U, ~0ULL};
  if (input.size() < 2) return;
  const auto anywhere = [&] { return 1 + random() % (input.size() - 1); };
  const std::size_t at = anywhere();
  const int length = 1 << (random() % 4);
  const std::uint64_t edge = kEdges[random() % kEdges.size()];
  switch (random() % 6) {
    case 0:
      input[at] = static_cast<char>(random());
      break;
    case 1:
      input[at] = static_cast<char>(input[at] + random() % 5 - 2);
      break;
    case 2:
      input.replace(at, length, little_endian(edge, length));
      break;
    case 3:
      input.insert(at, std::to_string(edge));
      break;
    case 4:
      input.erase(at, length);
      break;
    default:
      input.insert(at, input.substr(anywhere(), length));
  }
}

bool survives(const std::string& seed) {
  std::mt19937 random(1);
  int opened = 0;
  for (int trial = 0; trial < kTrialsASeed; ++trial) {
    std::string input = seed;
    for (int change = 0; change <= trial % 3; ++change) mutate(input, random);
    opened += read_fuzzed(input) > 0 ? 1 : 0;
  }
  std::cout << opened << " of " << kTrialsASeed << " damaged files opened\n";
  return read_fuzzed(seed) == 4 && opened > 0 && opened < kTrialsASeed;
}

}  // namespace
}  // namespace tailrace::test_files

int main(int argument_count, char** arguments) {
  const std::vector<std::string> seeds = tailrace::test_files::seeds();
  if (argument_count == 1) return std::all_of(seeds.begin(), seeds.end(), tailrace::test_files::survives) ? 0 : 1;
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    if (!(std::ofstream(tailrace::concat(arguments[1], "/seed", i), std::ios::binary) << seeds[i])) return 1;
  }
  return 0;
}
