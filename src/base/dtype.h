#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tailrace {

/// `other` stands for any stored type that no op reads, so that a file may hold such tensors unused.
enum class DType : std::uint8_t { f32, f16, bf16, i32, other, f8_e4m3 };

constexpr std::size_t size_of(DType type) {
  if (type == DType::other || type == DType::f8_e4m3) return 1;
  return type == DType::f16 || type == DType::bf16 ? 2 : 4;
}

constexpr bool is_float(DType type) { return type == DType::f32 || type == DType::f16 || type == DType::bf16; }

constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::f32:
      return "float32";
    case DType::f16:
      return "float16";
    case DType::bf16:
      return "bfloat16";
    case DType::i32:
      return "int32";
    case DType::f8_e4m3:
      return "float8_e4m3fn";
    case DType::other:
      break;
  }
  return "an unsupported type";
}

}  // namespace tailrace
