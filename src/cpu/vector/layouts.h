#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "device/batch.h"

// How the operands of integer GEMMs lie in memory.
//
// A register tile is some rows by a block of columns: two vectors of them. A step takes four bytes of each row (four
// 8-bit numbers, or a pair of 16-bit ones) and of each column. The columns lie step by step. The rows lie in units of
// eight steps, as [units, the tile's rows, kUnitBytes].
namespace tailrace::cpu {

inline constexpr std::size_t kStepBytes = 4;
inline constexpr std::size_t kUnitSteps = 8;
inline constexpr std::size_t kUnitBytes = kUnitSteps * kStepBytes;
inline constexpr int kUnitShorts = kUnitBytes / sizeof(std::int16_t);
inline constexpr std::size_t kLineBytes = 64;

/// GEMMs with 4-bit weights go through this many inputs at a time, so that a tile's rows stay in the first cache.
inline constexpr int kChunkInputs = 4096;

/// A block of a 4-bit matrix, group after group. A group has one vector for each step, in which byte i of lane c holds
/// input i of the step: of output c in its low nibble, and of output `lanes` + c in its high one. Then comes a word
/// for each output: its scale as a float, whose last byte gives way to the zero point. With `fp4` there
/// is one vector instead, whose lane c holds the same two outputs' scales in bf16.
///
/// Change kNibbleLayoutVersion with any of this, or with how a head is rounded: packed weights are kept on disk.
struct NibbleLayout {
  int lanes = 0;
  int group_size = 0;
  bool fp4 = false;

  constexpr std::size_t vector_bytes() const { return kStepBytes * lanes; }
  constexpr std::size_t nibble_bytes() const { return vector_bytes() * (group_size / kStepBytes); }
  constexpr std::size_t group_bytes() const { return nibble_bytes() + (fp4 ? 1 : 2) * vector_bytes(); }
  /// Of a block's first `inputs`.
  constexpr std::size_t bytes(int inputs) const { return group_bytes() * (inputs / group_size); }
};
inline constexpr int kLargestGroup = 128;
inline constexpr int kNibbleLayoutVersion = 2;
inline constexpr std::int32_t kZeroPointBits = 0xff;

/// One page of one KV head, in 16-bit integers with a scale for each key and each value. Keys are blocks of tokens,
/// whose steps are pairs of dimensions. Values are blocks of dimensions, whose steps are pairs of tokens.
///
/// A quantised page has narrower integers in the same order. With 4 bits, a byte holds two of one token's: in its high
/// half, a key's from the next step, or a value's from the second half of the same step.
struct PageLayout {
  /// Whole blocks on every instruction set.
  static constexpr int kHeadPadding = 32;

  constexpr explicit PageLayout(int head_dim) : width(round_up(head_dim, kHeadPadding)) {}

  static constexpr std::size_t kKeyScales = 0;
  static constexpr std::size_t kValueScales = sizeof(float) * kPageTokens;
  static constexpr std::size_t kKeys = 2 * kValueScales;
  constexpr std::size_t values() const { return kKeys + sizeof(std::int16_t) * kPageTokens * width; }
  constexpr std::size_t bytes(int bits = 16) const { return kKeys + width * 2 * kPageTokens * bits / 8; }

  /// The head's size, padded.
  std::size_t width;
};

}  // namespace tailrace::cpu
