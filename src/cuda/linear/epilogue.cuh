// The epilogue of every GEMM and GEMV, by quads: four adjacent outputs of one row. Each option is tested once, outside
// the unrolled loops over a thread's quads.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

struct QuadPlace {
  int row;
  /// The first of the four, before gating.
  int output;
  bool exists;
};

/// x * sigmoid(argument).
__device__ __forceinline__ float times_sigmoid(float x, float argument) {
  return __fdividef(x, 1 + fast_exp2(argument * -kLog2E));
}

/// The polynomial is a minimax fit to log2 of the normal distribution's tail, which leaves an error under 6e-7.
__device__ __forceinline__ float gelu(float x) {
  const float a = fabsf(x);
  const float slope =
      -1.15104711F + a * (-0.459459752F + a * (-0.0522815064F + a * (0.00725318538F - a * 0.000495747896F)));
  return fmaxf(x, 0) - a * fast_exp2(a * slope - 1);
}

__device__ __forceinline__ float2 gate(const GateCurve& curve, float4 values) {
  const auto join = [&](float g, float u) {
    // Unlike fminf and fmaxf, these keep a NaN.
    asm("min.NaN.f32 %0, %0, %2; min.NaN.f32 %1, %1, %2; max.NaN.f32 %1, %1, %3;"
        : "+f"(g), "+f"(u)
        : "f"(curve.limit), "f"(-curve.limit));
    return __fdividef(g, 1 + fast_exp2(g * (curve.linear + curve.cubic * g * g))) * (u + curve.offset);
  };
  return {join(values.x, values.y), join(values.z, values.w)};
}

__device__ __forceinline__ bool has_output(const Epilogue& to, int output) {
  return output < to.rows.width * (to.gated ? 2 : 1);
}

template <typename Element>
__device__ __forceinline__ Element* element_at(const Rows& rows, int row, int column) {
  return static_cast<Element*>(rows.data) + static_cast<size_t>(row) * rows.width + column;
}

/// Zero past the row's end.
template <typename Element>
__device__ __forceinline__ float value_at(const Rows& rows, int row, int column) {
  return column < rows.width ? static_cast<float>(*element_at<Element>(rows, row, column)) : 0;
}

/// With whole quads it has no branch, so that a thread's loads overlap: a quad that does not exist reads the first.
template <typename T, bool kWholeQuads>
__device__ __forceinline__ float4 load_addends(const Epilogue& to, const QuadPlace& at) {
  if constexpr (kWholeQuads) {
    const size_t start = at.exists ? static_cast<size_t>(at.row) * to.addend.width + (at.output >> to.gated) : 0;
    const T* firsts = static_cast<const T*>(to.addend.data);
    const T* seconds = to.gated ? static_cast<const T*>(to.up_addend.data) : firsts + 2;
    const float2 first = unpack_pair<T>(*reinterpret_cast<const uint32_t*>(firsts + start));
    const float2 second = unpack_pair<T>(*reinterpret_cast<const uint32_t*>(seconds + start));
    return {first.x, to.gated ? second.x : first.y, to.gated ? first.y : second.x, second.y};
  } else {
    if (!at.exists) return {};
    const auto value = [&](int output) {
      return value_at<T>(to.gated && output % 2 == 1 ? to.up_addend : to.addend, at.row,
                         to.gated ? output / 2 : output);
    };
    return {value(at.output), value(at.output + 1), value(at.output + 2), value(at.output + 3)};
  }
}

/// Applies all that comes before gating and storing. Only a dense matrix has an activation or a scale.
template <typename T, bool kDense, bool kWholeQuads, int kCount, typename PlaceOf>
__device__ __forceinline__ void complete_quads(const Epilogue& to, float4 (&quads)[kCount], PlaceOf place_of) {
  const auto update = [&](auto function) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) quads[index] = function(quads[index], place_of(index));
  };
  const auto of_output = [&](const float* values, const QuadPlace& at) {
    if (!has_output(to, at.output)) return float4{};
    if (kWholeQuads) return __ldg(reinterpret_cast<const float4*>(values + at.output));
    const auto value = [&](int output) { return has_output(to, output) ? values[output] : 0; };
    return float4{value(at.output), value(at.output + 1), value(at.output + 2), value(at.output + 3)};
  };
  if (kDense && to.row_scales != nullptr) {
    update(
        [&](float4 quad, const QuadPlace& at) { return quad * __ldg(to.row_scales + min(at.row, to.rows.count - 1)); });
  }
  if (kDense && to.weight_scales != nullptr) {
    update([&](float4 quad, const QuadPlace& at) { return quad * of_output(to.weight_scales, at); });
  }
  if (to.bias != nullptr) update([&](float4 quad, const QuadPlace& at) { return quad + of_output(to.bias, at); });
  if (to.addend.data != nullptr) {
    update([&](float4 quad, const QuadPlace& at) { return quad + load_addends<T, kWholeQuads>(to, at); });
  }
  if constexpr (kDense) {
    const auto activate = [&](auto f) {
      update([&](float4 quad, const QuadPlace&) { return float4{f(quad.x), f(quad.y), f(quad.z), f(quad.w)}; });
    };
    if (to.activation == Activation::gelu) {
      activate([](float x) { return gelu(x); });
    } else if (to.activation != Activation::none) {
      // tanh(y) is 2 sigmoid(2y) - 1.
      const float linear = to.activation == Activation::quick_gelu ? 1.702F : 1.5957691216F;
      const float cubic = to.activation == Activation::quick_gelu ? 0 : 1.5957691216F * 0.044715F;
      activate([&](float x) { return times_sigmoid(x, x * (linear + cubic * x * x)); });
    }
    if (to.scale != nullptr) update([&](float4 quad, const QuadPlace& at) { return quad * of_output(to.scale, at); });
  }
}

/// Hopper's add to memory, which the thread does not wait for. It is predicated, as `store_if` is.
__device__ __forceinline__ void add_in_l2_if(bool wanted, void* place, float4 quad) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p red.global.add.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
      "l"(place), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w));
}

/// For an epilogue with whole quads. `place_of(index)` tells where each quad goes, and all are of the same outputs.
template <typename T, bool kDense, bool kMayAddInL2 = true, int kCount, typename PlaceOf>
__device__ __forceinline__ void store_quads(const Epilogue& to, float4 (&quads)[kCount], PlaceOf place_of) {
  complete_quads<T, kDense, true>(to, quads, place_of);
  const QuadPlace first = place_of(0);
  const auto for_each = [&]<typename Element>(Element /*type*/, int column, auto action) {
    auto* start = reinterpret_cast<std::byte*>(element_at<Element>(to.rows, first.row, column));
    const int row_bytes = to.rows.width * sizeof(Element);
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      const QuadPlace at = place_of(index);
      action(at.exists, start + int64_t{at.row - first.row} * row_bytes, quads[index]);
    }
  };
#if __CUDA_ARCH__ >= 900
  if (kMayAddInL2 && to.accumulate) return for_each(float{}, first.output, add_in_l2_if);
#endif
  if (to.accumulate) {
    // A pass of its own, since the compiler may not move a load past a store.
    for_each(float{}, first.output, [](bool exists, void* place, float4& quad) {
      quad = quad + (exists ? *static_cast<float4*>(place) : float4{});
    });
  }
  if (to.gated) {
#pragma unroll
    for (float4& quad : quads) {
      const float2 gated = gate(to.curve, quad);
      quad = {gated.x, gated.y, 0, 0};
    }
    if (to.rows.type == DType::f32) {
      for_each(float{}, first.output / 2, [](bool exists, void* place, float4 quad) {
        store_if(exists, place, bits_as<uint2>(float2{quad.x, quad.y}));
      });
    } else {
      for_each(T{}, first.output / 2,
               [](bool exists, void* place, float4 quad) { store_if(exists, place, pack_pair<T>(quad.x, quad.y)); });
    }
  } else if (to.rows.type == DType::f32) {
    for_each(float{}, first.output,
             [](bool exists, void* place, float4 quad) { store_if(exists, place, bits_as<uint4>(quad)); });
  } else {
    for_each(T{}, first.output,
             [](bool exists, void* place, float4 quad) { store_if(exists, place, pack_quad<T>(quad)); });
  }
}

/// One quad of any epilogue. Constructing it early hides the latency of loading what it adds to.
template <typename T>
class QuadStore {
 public:
  __device__ QuadStore(const Epilogue& to, int row, int output)
      : to_(to), at_{row, output, row < to.rows.count && has_output(to, output)} {
    if (!at_.exists || !to.accumulate) return;
    if (to.has_whole_quads()) {
      old_ = *reinterpret_cast<const float4*>(element_at<float>(to.rows, row, output));
    } else {
      const auto value = [&](int offset) { return value_at<float>(to.rows, row, output + offset); };
      old_ = {value(0), value(1), value(2), value(3)};
    }
  }

  __device__ bool exists() const { return at_.exists; }

  __device__ __forceinline__ void store(float4 sums) const {
    float4 quads[1] = {sums};
    complete_quads<T, true, false>(to_, quads, [&](int) { return at_; });
    float4 values = quads[0] + old_;
    if (to_.gated) {
      const float2 gated = gate(to_.curve, values);
      values = {gated.x, gated.y, 0, 0};
    }
    const int column = to_.gated ? at_.output / 2 : at_.output;
    float* wide = element_at<float>(to_.rows, at_.row, column);
    T* narrow = element_at<T>(to_.rows, at_.row, column);
    const bool is_wide = to_.rows.type == DType::f32;
    if (!to_.has_whole_quads() || (to_.gated && is_wide)) {
      const float each[4] = {values.x, values.y, values.z, values.w};
      const int count = min(to_.gated ? 2 : 4, to_.rows.width - column);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        if (index < count && is_wide) wide[index] = each[index];
        if (index < count && !is_wide) narrow[index] = static_cast<T>(each[index]);
      }
    } else if (is_wide) {
      *reinterpret_cast<float4*>(wide) = values;
    } else if (to_.gated) {
      *reinterpret_cast<uint32_t*>(narrow) = pack_pair<T>(values.x, values.y);
    } else {
      *reinterpret_cast<uint2*>(narrow) = pack_quad<T>(values);
    }
  }

 private:
  const Epilogue& to_;
  QuadPlace at_;
  float4 old_{};
};

}  // namespace tailrace::cuda
