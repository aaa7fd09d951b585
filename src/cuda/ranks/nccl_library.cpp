#include "cuda/ranks/nccl_library.h"

#include "base/error.h"
#include "cuda/libraries.h"

namespace tailrace::cuda {

Nccl::Nccl(const std::vector<std::string>& folders) {
  const std::string fix = concat("Install Tailrace with the extra cuda", CUDART_VERSION / 1000,
                                 ", or put the folder of libnccl.so.2 in LD_LIBRARY_PATH.");
  const std::string path = find_library({"libnccl.so.2"}, folders);
  if (path.empty()) throw DeviceError(concat("NCCL, which joins GPUs, was not found. ", fix));
  void* library = open_library(path);
  const auto bind = [library]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(find_symbol(library, name));
  };

  Status (*get_version)(int*) = nullptr;
  bind(get_version, "ncclGetVersion");
  if (int version = 0; get_version(&version) != kSuccess || version < kOldestVersion) {
    throw DeviceError(concat(path, " is older than NCCL 2.17. ", fix));
  }
  bind(get_id, "ncclGetUniqueId");
  bind(create, "ncclCommInitRankConfig");
  bind(get_state, "ncclCommGetAsyncError");
  bind(abort, "ncclCommAbort");
  bind(begin_group, "ncclGroupStart");
  bind(end_group, "ncclGroupEnd");
  bind(all_reduce, "ncclAllReduce");
  bind(broadcast, "ncclBroadcast");
  bind(send, "ncclSend");
  bind(receive, "ncclRecv");
  bind(name_status, "ncclGetErrorString");
  bind(last_error, "ncclGetLastError");
}

std::string Nccl::explain(Status status) const {
  const char* detail = last_error(nullptr);
  return concat(name_status(status), detail == nullptr || *detail == 0 ? "" : concat(" (", detail, ")"));
}

}  // namespace tailrace::cuda
