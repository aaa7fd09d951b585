#pragma once

#ifdef __CUDACC__
#define TAILRACE_HOST_DEVICE __host__ __device__
#else
#define TAILRACE_HOST_DEVICE
#endif

namespace tailrace {

template <typename Integer, typename Divisor>
TAILRACE_HOST_DEVICE constexpr Integer ceil_div(Integer value, Divisor divisor) {
  return (value + static_cast<Integer>(divisor) - 1) / static_cast<Integer>(divisor);
}

template <typename Integer, typename Multiple>
TAILRACE_HOST_DEVICE constexpr Integer round_up(Integer value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<Integer>(multiple);
}

}  // namespace tailrace
