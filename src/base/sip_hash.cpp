#include "base/sip_hash.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>

namespace tailrace {
namespace {

struct SipState {
  std::uint64_t v0;
  std::uint64_t v1;
  std::uint64_t v2;
  std::uint64_t v3;

  void mix(int rounds) {
    for (; rounds > 0; --rounds) {
      v0 += v1;
      v2 += v3;
      v1 = std::rotl(v1, 13) ^ v0;
      v3 = std::rotl(v3, 16) ^ v2;
      v2 += v1;
      v0 = std::rotl(v0, 32) + v3;
      v1 = std::rotl(v1, 17) ^ v2;
      v3 = std::rotl(v3, 21) ^ v0;
      v2 = std::rotl(v2, 32);
    }
  }

  void absorb(std::uint64_t word) {
    v3 ^= word;
    mix(2);
    v0 ^= word;
  }

  std::uint64_t squeeze() {
    mix(4);
    return v0 ^ v1 ^ v2 ^ v3;
  }
};

}  // namespace

Bits128 sip_hash(const Bits128& key, std::span<const std::uint8_t> bytes) {
  SipState state{key[0] ^ 0x736f6d6570736575ULL, key[1] ^ 0x646f72616e646f6dULL ^ 0xeeU, key[0] ^ 0x6c7967656e657261ULL,
                 key[1] ^ 0x7465646279746573ULL};
  std::array<std::uint8_t, sizeof(std::uint64_t)> last{};
  last.back() = static_cast<std::uint8_t>(bytes.size());
  for (std::uint64_t word = 0; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    state.absorb(word);
  }
  std::copy(bytes.begin(), bytes.end(), last.begin());
  state.absorb(std::bit_cast<std::uint64_t>(last));
  state.v2 ^= 0xeeU;
  const std::uint64_t low = state.squeeze();
  state.v1 ^= 0xddU;
  return {low, state.squeeze()};
}

Bits128 secret_hash(std::span<const std::uint8_t> bytes) {
  static const Bits128 kKey = [] {
    std::random_device entropy;
    std::uniform_int_distribution<std::uint64_t> draw;
    return Bits128{draw(entropy), draw(entropy)};
  }();
  return sip_hash(kKey, bytes);
}

}  // namespace tailrace
