// The part of NCCL's binary interface that we call, as it has stood since 2.17. Declaring it spares the build NCCL.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <climits>
#include <cstddef>
#include <string>
#include <vector>

namespace tailrace::cuda {

struct Nccl {
  struct Comm;
  using Status = int;
  static constexpr Status kSuccess = 0;
  static constexpr Status kInProgress = 7;
  static constexpr int kFloat16 = 6;
  static constexpr int kFloat32 = 7;
  static constexpr int kBfloat16 = 9;
  static constexpr int kSum = 0;
  static constexpr int kOldestVersion = 21700;

  struct Id {
    std::array<char, 128> bytes;
  };

  /// Asks for calls that never block, so that a rank can give up on the others.
  struct Config {
    std::size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef;
    unsigned version = kOldestVersion;
    int blocking = 0;
    std::array<int, 3> default_limits{INT_MIN, INT_MIN, INT_MIN};
    const char* default_network = nullptr;
  };

  /// Takes a copy that the process has loaded, else one in `folders`, else the system's. Throws DeviceError.
  explicit Nccl(const std::vector<std::string>& folders);

  /// NCCL's own account of a failure.
  std::string explain(Status status) const;

  Status (*get_id)(Id*) = nullptr;
  Status (*create)(Comm**, int ranks, Id, int rank, Config*) = nullptr;
  Status (*get_state)(Comm*, Status*) = nullptr;
  Status (*abort)(Comm*) = nullptr;
  Status (*begin_group)() = nullptr;
  Status (*end_group)() = nullptr;
  Status (*all_reduce)(const void*, void*, std::size_t, int type, int operation, Comm*, cudaStream_t) = nullptr;
  Status (*broadcast)(const void*, void*, std::size_t, int type, int root, Comm*, cudaStream_t) = nullptr;
  Status (*send)(const void*, std::size_t, int type, int peer, Comm*, cudaStream_t) = nullptr;
  Status (*receive)(void*, std::size_t, int type, int peer, Comm*, cudaStream_t) = nullptr;
  const char* (*name_status)(Status) = nullptr;
  const char* (*last_error)(Comm*) = nullptr;
};

}  // namespace tailrace::cuda
