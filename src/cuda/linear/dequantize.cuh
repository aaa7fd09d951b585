// From the packed layout of cuda/sizes/packed.h to tensor-core operands.
#pragma once

#include "cuda/linear/fp4.cuh"
#include "cuda/primitives.cuh"
#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

/// One output's scale and zero point in one group.
template <typename T>
class Group {
 public:
  Group() = default;

  __device__ explicit Group(uint32_t word) {
    const half2 stored = bits_as<half2>(word);
    if constexpr (kIsHalf<T>) {
      scale_ = __low2half2(stored);
      zero_ = __high2half2(stored);
      upper_zero_ = __hsub2(zero_, __float2half2_rn(1024 - 64));
    } else {
      scale_ = __float2bfloat162_rn(__low2float(stored));
      zero_ = bits_as<Pair>(__byte_perm(word, 0x43, 0x4242));
    }
  }

  /// A word's inputs 8i + 2t and 8i + 2t + 1 as pair i. A nibble set under a fixed exponent reads as a power of two
  /// plus the nibble, so one exact subtraction centres it.
  template <bool kScaled>
  __device__ __forceinline__ void unpack(uint32_t word, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      Pair value;
      if constexpr (kIsHalf<T>) {
        // fp16 has room for two nibbles in its fraction, which saves two shifts.
        const uint32_t bits = word >> (index / 2 * 8);
        value = index % 2 == 0 ? __hsub2(bits_as<Pair>(under_exponent<0x000f000f>(bits, 0x64006400)), zero_)
                               : __hsub2(bits_as<Pair>(under_exponent<0x00f000f0>(bits, 0x54005400)), upper_zero_);
      } else {
        value = __hsub2(bits_as<Pair>(under_exponent<0x000f000f>(word >> (index * 4), 0x43004300)), zero_);
      }
      pairs[index] = bits_as<uint32_t>(kScaled ? __hmul2(value, scale_) : value);
    }
  }

 private:
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;

  Pair scale_;
  Pair zero_;
  Pair upper_zero_;
};

/// The A operands of one step: [half of the lane's quad][16 inputs].
using StepOperands = uint4[2][2];

/// Reads a lane's part of a chunk in shared memory, a step at a time: `read`, or `load` and some time later `unpack`.
/// With kOneGroup the chunk has one group; otherwise the matrix says how many.
template <typename T, bool kOneGroup>
class ChunkReader {
 public:
  using Element = T;
  static constexpr int kValueBytes = kChunkNibbleBytes;
  static constexpr bool kIsOneGroup = kOneGroup;

  struct Loaded {
    uint4 nibbles;
    uint4 groups;
  };

  __device__ ChunkReader(uint32_t chunk, int group_shift) : chunk_(chunk), group_shift_(group_shift) {}

  template <bool kScaled>
  __device__ __forceinline__ void read(int step, StepOperands& operands) {
    unpack<kScaled>(step, load(step), operands);
  }

  /// From the chunk that lies `offset` bytes further on.
  __device__ __forceinline__ Loaded load(int step, uint32_t offset = 0) const {
    Loaded loaded{load_shared(chunk_ + lane_index() * 16 + offset + step * kStepBytes), {}};
    if (step == 0 || !kOneGroup) {
      const int group = kOneGroup ? 0 : step >> group_shift_;
      loaded.groups = load_shared(chunk_ + lane_index() / 4 * 16 + offset + kChunkNibbleBytes + group * kGroupBytes);
    }
    return loaded;
  }

  /// Steps must come in order.
  template <bool kScaled>
  __device__ __forceinline__ void unpack(int step, const Loaded& loaded, StepOperands& operands) {
    const uint4& words = loaded.nibbles;
    if (step == 0 || !kOneGroup) {
      group_words_ = loaded.groups;
      groups_[0] = Group<T>(group_words_.x);
      groups_[1] = Group<T>(group_words_.y);
      groups_[2] = Group<T>(group_words_.z);
      groups_[3] = Group<T>(group_words_.w);
    }
    const uint32_t of_output[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      uint32_t upper[4];
      uint32_t lower[4];
      groups_[2 * part].template unpack<kScaled>(of_output[2 * part], upper);
      groups_[2 * part + 1].template unpack<kScaled>(of_output[2 * part + 1], lower);
      operands[part][0] = {upper[0], lower[0], upper[1], lower[1]};
      operands[part][1] = {upper[2], lower[2], upper[3], lower[3]};
    }
  }

  /// The scale of the lane's output number `index` in the step last read.
  __device__ __forceinline__ float scale(int index) const {
    const uint32_t words[4] = {group_words_.x, group_words_.y, group_words_.z, group_words_.w};
    return __low2float(bits_as<half2>(words[index]));
  }

 private:
  uint32_t chunk_;
  int group_shift_;
  uint4 group_words_;
  Group<T> groups_[4];
};

/// A word of an FP8 matrix as two pairs of T, times the group's scale.
template <typename T>
class Fp8Group {
 public:
  using Element = T;

  Fp8Group() = default;
  __device__ explicit Fp8Group(uint32_t word) {
    const float scale = __uint_as_float(word) * kExponentGap;
    scale_ = pack_pair<T>(scale, scale);
  }

  __device__ __forceinline__ uint32_t pair(uint32_t word, int index) const {
    const uint32_t bits = word << (8 * index);
    const uint32_t value = (bits & 0x80008000U) | ((bits & 0x7f007f00U) >> (kIsHalf<T> ? 1 : 4));
    return bits_as<uint32_t>(__hmul2(bits_as<Pair>(value), bits_as<Pair>(scale_)));
  }

 private:
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;
  /// E4M3's bits, moved under a wider exponent, read as this many times too small, subnormals included.
  static constexpr float kExponentGap = kIsHalf<T> ? 0x1p8F : 0x1p120F;

  uint32_t scale_;
};

/// As Fp8Group, for an int8 matrix.
template <typename T>
class Int8Group {
 public:
  using Element = T;

  __device__ explicit Int8Group(uint32_t word) {
    const float scale = __uint_as_float(word) * (kIsHalf<T> ? 256 : 1);
    scale_ = pack_pair<T>(scale, scale);
  }

  /// Under fixed exponents, one exact subtraction gives the integer: in fp16 over 256, which keeps small scales normal.
  __device__ __forceinline__ uint32_t pair(uint32_t word, int index) const {
    const uint32_t bits = index == 0 ? word >> 8 : word;
    const uint32_t above =
        kIsHalf<T> ? (bits & 0x00ff00ffU) ^ 0x44804480U : under_exponent<0x007f007f>(bits, 0x43004300);
    const uint32_t below = kIsHalf<T> ? 0x44804480U : under_exponent<0x00800080>(bits, 0x43004300);
    return bits_as<uint32_t>(__hmul2(__hsub2(bits_as<Pair>(above), bits_as<Pair>(below)), bits_as<Pair>(scale_)));
  }

 private:
  using Pair = std::conditional_t<kIsHalf<T>, half2, __nv_bfloat162>;

  uint32_t scale_;
};

/// As ChunkReader, for a matrix of 8 bits.
template <typename ByteGroup>
class ByteReader {
 public:
  using Element = typename ByteGroup::Element;
  static constexpr int kValueBytes = 2 * kChunkNibbleBytes;

  struct Loaded {
    uint4 scales;
    uint4 halves[2];
  };

  __device__ ByteReader(uint32_t chunk, int group_shift) : chunk_(chunk), group_shift_(group_shift) {}

  template <bool kScaled>
  __device__ __forceinline__ void read(int step, StepOperands& operands) const {
    unpack<kScaled>(step, load(step), operands);
  }

  __device__ __forceinline__ Loaded load(int step, uint32_t offset = 0) const {
    const uint32_t values = chunk_ + lane_index() * 16 + offset + 2 * step * kStepBytes;
    return {load_shared(chunk_ + lane_index() / 4 * 16 + offset + kValueBytes + (step >> group_shift_) * kGroupBytes),
            {load_shared(values), load_shared(values + kStepBytes)}};
  }

  template <bool kScaled>
  __device__ __forceinline__ void unpack(int /*step*/, const Loaded& loaded, StepOperands& operands) const {
    static_assert(kScaled, "In bf16, unscaled weights are too small to add up.");
    const uint4& scales = loaded.scales;
    const ByteGroup groups[4] = {ByteGroup(scales.x), ByteGroup(scales.y), ByteGroup(scales.z), ByteGroup(scales.w)};
#pragma unroll
    for (int half_step = 0; half_step < 2; ++half_step) {
      const uint4& words = loaded.halves[half_step];
      operands[0][half_step] = {groups[0].pair(words.x, 0), groups[1].pair(words.y, 0), groups[0].pair(words.x, 1),
                                groups[1].pair(words.y, 1)};
      operands[1][half_step] = {groups[2].pair(words.z, 0), groups[3].pair(words.w, 0), groups[2].pair(words.z, 1),
                                groups[3].pair(words.w, 1)};
    }
  }

 private:
  uint32_t chunk_;
  int group_shift_;
};

template <typename T>
using Fp8Reader = ByteReader<Fp8Group<T>>;
template <typename T>
using Int8Reader = ByteReader<Int8Group<T>>;

/// As ChunkReader, for MXFP4 and NVFP4. The sums then need their OutputScales.
template <typename T>
class Fp4Reader {
 public:
  using Element = T;
  static constexpr int kValueBytes = kChunkNibbleBytes;
  static constexpr bool kLacksOutputScales = true;

  struct Loaded {
    uint4 codes;
    /// For each half of the steps.
    uint4 scales[2];
  };

  __device__ Fp4Reader(uint32_t chunk, int group_shift)
      : chunk_(chunk), to_second_halves_(kChunkSteps >> group_shift == 2 ? kGroupBytes : 0) {}

  template <bool kScaled>
  __device__ __forceinline__ void read(int step, StepOperands& operands) {
    unpack<kScaled>(step, load(step), operands);
  }

  __device__ __forceinline__ Loaded load(int step, uint32_t offset = 0) const {
    Loaded loaded{load_shared(chunk_ + lane_index() * 16 + offset + step * kStepBytes), {}};
    if (step == 0) {
      const uint32_t scales = chunk_ + lane_index() / 4 * 16 + offset + kValueBytes;
      loaded.scales[0] = load_shared(scales);
      loaded.scales[1] = load_shared(scales + to_second_halves_);
    }
    return loaded;
  }

  /// Steps must come in order.
  template <bool kScaled>
  __device__ __forceinline__ void unpack(int step, const Loaded& loaded, StepOperands& operands) {
    static_assert(kScaled, "In bf16, unscaled weights are too small to add up.");
    if (step == 0) memcpy(words_, loaded.scales, sizeof words_);
    const uint32_t codes[4] = {loaded.codes.x, loaded.codes.y, loaded.codes.z, loaded.codes.w};
#pragma unroll
    for (int half_step = 0; half_step < 2; ++half_step) {
      uint32_t(&scales)[4] = scales_[half_step];
#pragma unroll
      for (int output = 0; output < 4; ++output) {
        if (step % 2 == 0) scales[output] = Fp4Bits<T>::scales(words_[half_step][output], step / 2);
      }
      const auto pair = [&](int output, int index) {
        return Fp4Bits<T>::pair(codes[output], 2 * half_step + index, scales[output], step);
      };
      operands[0][half_step] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
      operands[1][half_step] = {pair(2, 0), pair(3, 0), pair(2, 1), pair(3, 1)};
    }
  }

 private:
  uint32_t chunk_;
  int to_second_halves_;
  /// Both are [half of a step][the lane's output].
  uint32_t words_[2][4];
  uint32_t scales_[2][4];
};

/// Of a reader, or of a format of gemv_weights.cuh.
template <typename Format>
inline constexpr bool kScalesOutputs = requires {
  requires Format::kLacksOutputScales;
};

/// The lane's quad of `PackedMatrix::output_scales`, if the format has them. Constructing it early hides the latency.
template <typename Format>
class OutputScales {
 public:
  /// Of the matrix that lies `offset` bytes further on. A panel past the last repeats it.
  __device__ __forceinline__ OutputScales(const PackedMatrix& matrix, int panel, size_t offset = 0) {
    if constexpr (kScalesOutputs<Format>) {
      const auto* quads = reinterpret_cast<const float4*>(matrix.output_scales + offset / sizeof(float));
      quad_ = __ldg(quads + min(panel, matrix.panels() - 1) * kPanelQuads + lane_index() / 4);
    }
  }

  __device__ __forceinline__ float4 of(float4 sums) const { return kScalesOutputs<Format> ? sums * quad_ : sums; }

  /// To PanelSums.
  template <int kTiles>
  __device__ __forceinline__ void apply(float (&sums)[2][kTiles][4]) const {
    if constexpr (kScalesOutputs<Format>) {
      const float scales[4] = {quad_.x, quad_.y, quad_.z, quad_.w};
#pragma unroll
      for (int sum = 0; sum < 8 * kTiles; ++sum) sums[sum / 4 % 2][sum / 8][sum % 4] *= scales[sum % 8 / 2];
    }
  }

 private:
  float4 quad_{};
};

/// A warp starts copying a chunk to shared memory. `source` is the lane's first 16 bytes.
template <int kValueBytes = kChunkNibbleBytes>
__device__ __forceinline__ void copy_chunk_async(uint32_t epilogue, const std::byte* source, int chunk_bytes) {
  epilogue += lane_index() * 16;
#pragma unroll
  for (int offset = 0; offset < kValueBytes; offset += kStepBytes) copy_async(epilogue + offset, source + offset);
  if (kValueBytes + lane_index() * 16 < chunk_bytes) copy_async(epilogue + kValueBytes, source + kValueBytes);
}

/// Calls `function` with a null pointer to the type that reads the chunks of a quantised matrix.
template <typename Function>
void with_reader(const PackedMatrix& matrix, Function function) {
  with_type(matrix.compute_type, [&]<typename T>(T) {
    if (matrix.fp8) {
      function(static_cast<Fp8Reader<T>*>(nullptr));
    } else if (matrix.int8) {
      function(static_cast<Int8Reader<T>*>(nullptr));
    } else if (matrix.fp4) {
      function(static_cast<Fp4Reader<T>*>(nullptr));
    } else if (matrix.group_size == kChunkInputs) {
      function(static_cast<ChunkReader<T, true>*>(nullptr));
    } else {
      function(static_cast<ChunkReader<T, false>*>(nullptr));
    }
  });
}

}  // namespace tailrace::cuda
