#include "cuda/ranks/nccl_link.h"

#include <thread>

#include "base/error.h"

namespace tailrace::cuda {
namespace {

constexpr const char* kAdvice =
    "NCCL_DEBUG=INFO shows more. In a container, give /dev/shm at least 1 GB (--shm-size); between GPUs, try "
    "NCCL_P2P_DISABLE=1; between machines, name their network in NCCL_SOCKET_IFNAME.";

}  // namespace

NcclLink::NcclLink(std::shared_ptr<const Nccl> nccl, GpuQueue& queue, std::shared_ptr<Barrier> peers)
    : nccl_(std::move(nccl)), queue_(queue), peers_(std::move(peers)) {
  queue_.set_peers(peers_, [this] { cut_if_broken(); });
}

NcclLink::~NcclLink() {
  // NCCL frees a communicator only once no CUDA graph refers to it.
  cut("The engine is closed.");
  queue_.drain();
  aborting_.wait();
  queue_.set_peers(nullptr, nullptr);
}

void NcclLink::connect(const Nccl::Id& id, int rank, int ranks) {
  const std::lock_guard lock(in_use_);
  throw_if_cut();
  queue_.select();
  Nccl::Config config;
  settle(nccl_->create(&comm_, ranks, id, rank, &config), "connecting the ranks", [this] { return state(); });
}

void NcclLink::call(const std::function<Nccl::Status(Nccl::Comm*)>& enqueue) {
  const std::lock_guard lock(in_use_);
  throw_if_cut();
  queue_.select();
  queue_.stream();  // StreamNeeded must not leave a group open.
  queue_.launch_with_peers([&] {
    nccl_->begin_group();
    const Nccl::Status added = enqueue(comm_);
    const Nccl::Status launched = nccl_->end_group();
    const bool refused = added != Nccl::kSuccess && added != Nccl::kInProgress;
    settle(refused ? added : launched, "exchanging sums", [this] { return state(); });
  });
  queue_.launcher().separate();
}

void NcclLink::finish_work() {
  const std::lock_guard lock(in_use_);
  settle(Nccl::kInProgress, "testing the links", [this] {
    const cudaError_t status = queue_.query();
    if (status != cudaErrorNotReady) {
      check(status, "testing the links");
      return Nccl::kSuccess;
    }
    cudaGetLastError();
    const Nccl::Status link = state();
    return link == Nccl::kSuccess ? Nccl::kInProgress : link;
  });
}

void NcclLink::cut(const std::string& reason) {
  const std::lock_guard lock(cut_mutex_);
  if (cut_reason_) return;
  cut_reason_ = reason;
  peers_->abort(reason);
  aborting_ = std::async(std::launch::async, [this] {
    // A call sees the cut and returns at once, unless it is stuck behind the very kernel that only the abort can end.
    if (in_use_.try_lock_for(std::chrono::seconds(1))) in_use_.unlock();
    cudaSetDevice(queue_.gpu());
    if (comm_ != nullptr) nccl_->abort(comm_);
  });
}

void NcclLink::cut_if_broken() {
  const std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock) return;
  if (const std::lock_guard cut_lock(cut_mutex_); cut_reason_) return;
  const Nccl::Status status = state();
  if (status == Nccl::kSuccess || status == Nccl::kInProgress) return;
  const std::string reason = concat("NCCL failed during a step: ", nccl_->explain(status), ". ", kAdvice);
  queue_.fail(reason);
  cut(reason);
}

Nccl::Status NcclLink::state() const {
  Nccl::Status state = Nccl::kSuccess;
  const Nccl::Status asked = nccl_->get_state(comm_, &state);
  return asked == Nccl::kSuccess ? state : asked;
}

void NcclLink::settle(Nccl::Status status, const char* action, const std::function<Nccl::Status()>& poll) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  for (; status == Nccl::kInProgress; status = poll()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw DeviceError(concat("NCCL got no answer in ", kPatience.count(), " s while ", action, ". ", kAdvice));
    }
    std::this_thread::yield();
    throw_if_cut();
  }
  throw_if_cut();
  if (status != Nccl::kSuccess)
    throw DeviceError(concat("NCCL failed while ", action, ": ", nccl_->explain(status), ". ", kAdvice));
}

void NcclLink::throw_if_cut() {
  const std::lock_guard lock(cut_mutex_);
  if (cut_reason_) throw DeviceError(*cut_reason_);
}

}  // namespace tailrace::cuda
