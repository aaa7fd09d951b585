#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace tailrace {

using Bits128 = std::array<std::uint64_t, 2>;

/// SipHash-2-4 with 128 bits of output.
Bits128 sip_hash(const Bits128& key, std::span<const std::uint8_t> bytes);

/// Under a key drawn once for the process, so that no caller can make two inputs collide.
Bits128 secret_hash(std::span<const std::uint8_t> bytes);

}  // namespace tailrace
