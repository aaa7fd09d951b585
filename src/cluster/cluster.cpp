#include "cluster/cluster.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <future>

namespace tailrace {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kShortMessageBytes = 1 << 16;
/// Collectives keep the nodes within a few messages of each other.
constexpr std::size_t kMostUnread = 16;
constexpr int kBeatsInDeadline = 10;
/// For the last words to get through.
constexpr Seconds kParting(1);

struct FrameHead {
  /// A channel, or one of these two.
  static constexpr std::int64_t kHeartbeat = -1;
  /// It holds the fault, if there is one.
  static constexpr std::int64_t kFarewell = -2;

  std::int64_t kind = 0;
  std::uint64_t bytes = 0;
};

}  // namespace

/// One thread reads whatever comes, so that the other side never blocks, and one shows that this side lives.
class Cluster::Link {
 public:
  Link(Cluster& cluster, int node, Socket socket, Seconds silence)
      : cluster_(cluster), node_(node), socket_(std::move(socket)), silence_(silence) {}

  void start() {
    reader_ = std::async(std::launch::async, [this] { listen(); });
    beater_ = std::async(std::launch::async, [this] { beat(); });
  }

  /// False if the frame did not get through whole, after which none does.
  bool send(std::int64_t kind, std::string_view body) {
    MessageWriter head;
    head.field(FrameHead{kind, body.size()});
    // A short frame goes as one packet, and a long one is not copied.
    const std::string_view start = body.substr(0, kShortMessageBytes);
    const std::lock_guard lock(sending_);
    torn_ = torn_ || !write(head.finish().append(start)) || !write(body.substr(start.size()));
    return !torn_;
  }

 private:
  bool write(std::string_view bytes) const {
    for (Clock::time_point alive = Clock::now(); !bytes.empty();) {
      const std::optional<std::size_t> count = socket_.send(bytes);
      if (!count) return false;
      bytes.remove_prefix(*count);
      if (!cluster_.ended_) alive = Clock::now();
      if (Clock::now() - alive > kParting) return false;
    }
    return true;
  }

  void beat() {
    const auto has_ended = [this] {
      std::unique_lock lock(cluster_.mutex_);
      return cluster_.ending_.wait_for(lock, silence_ / kBeatsInDeadline, [this] { return cluster_.ended_.load(); });
    };
    while (!has_ended()) send(FrameHead::kHeartbeat, "");
    send(FrameHead::kFarewell, cluster_.told_);
    socket_.stop_sending();
  }

  /// False once the cluster has ended.
  bool read(std::span<char> bytes) const {
    for (Clock::time_point heard = Clock::now(); !bytes.empty() && !cluster_.ended_;) {
      const std::optional<std::size_t> count = socket_.receive(bytes);
      if (!count) {
        throw DeviceError(concat("Node ", node_, " has gone: its process ended, or the connection to it broke. See ",
                                 "its output, then start every node again."));
      }
      bytes = bytes.subspan(*count);
      if (*count > 0) heard = Clock::now();
      if (Clock::now() - heard > silence_) {
        throw DeviceError(
            concat("Node ", node_, " has been silent for ", silence_.count(), " s (TAILRACE_NODE_TIMEOUT)",
                   ": its process is stopped, or its machine or the network is down. Start every node ", "again."));
      }
    }
    return bytes.empty();
  }

  void read_frames() {
    for (FrameHead head; read({reinterpret_cast<char*>(&head), sizeof head});) {
      if (head.bytes > cluster_.most_bytes_) reject_message(concat("it claims ", head.bytes, " bytes"));
      Message body(head.bytes, '\0');
      if (!read(body)) return;
      if (head.kind == FrameHead::kFarewell) {
        if (body.empty() && node_ != 0) reject_message("only node 0 may close");
        cluster_.end(printable(body), printable(body));
      } else if (head.kind != FrameHead::kHeartbeat) {
        cluster_.deliver(node_, static_cast<std::size_t>(head.kind), std::move(body));
      }
    }
  }

  void listen() {
    try {
      read_frames();
    } catch (const std::exception& error) {
      cluster_.end(error.what(), error.what());
    }
    // Closing a socket with bytes unread would reset it, and might destroy the farewell.
    std::array<char, 4096> unread{};
    for (const Clock::time_point start = Clock::now(); Clock::now() - start < kParting;) {
      if (!socket_.receive(unread)) return;
    }
  }

  Cluster& cluster_;
  int node_;
  Socket socket_;
  Seconds silence_;
  std::mutex sending_;
  bool torn_ = false;
  std::future<void> reader_;
  std::future<void> beater_;
};

Cluster::Cluster(int rank, std::vector<Socket> sockets, int channels, Seconds silence)
    : rank_(rank),
      most_bytes_(kShortMessageBytes),
      inboxes_(sockets.size(), std::vector<std::deque<Message>>(channels)),
      links_(sockets.size()) {
  try {
    for (int node = 0; node < count(); ++node) {
      if (!sockets[node].is_open()) continue;
      links_[node] = std::make_unique<Link>(*this, node, std::move(sockets[node]), silence);
      links_[node]->start();
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

Cluster::~Cluster() { close(); }

void Cluster::send(int node, int channel, std::string_view message) {
  if (node == rank_) {
    deliver(node, channel, Message(message));
    return;
  }
  if (!ended_ && links_[node]->send(channel, message)) return;
  // The link's reader is about to learn why.
  std::unique_lock lock(mutex_);
  ending_.wait(lock, [this] { return ended_.load(); });
  throw DeviceError(fault_.empty() ? "Node 0 has closed." : fault_);
}

void Cluster::deliver(int node, std::size_t channel, Message message) {
  const std::lock_guard lock(mutex_);
  if (channel >= inboxes_[node].size()) reject_message("it is of no known kind");
  if (inboxes_[node][channel].size() >= kMostUnread) reject_message("nothing waits for it");
  inboxes_[node][channel].push_back(std::move(message));
  arrived_.notify_all();
}

std::optional<Message> Cluster::next(int node, int channel, const WhileWaiting& while_waiting) {
  std::deque<Message>& inbox = inboxes_[node][channel];
  std::unique_lock lock(mutex_);
  while (!arrived_.wait_for(lock, kSocketWait, [&] { return ended_ || !inbox.empty(); })) {
    lock.unlock();
    if (while_waiting) while_waiting();
    lock.lock();
  }
  check();
  if (inbox.empty()) return {};
  Message message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

Message Cluster::receive(int node, int channel, const WhileWaiting& while_waiting) {
  std::optional<Message> message = next(node, channel, while_waiting);
  if (!message) throw DeviceError("Node 0 has closed.");
  return std::move(*message);
}

Message Cluster::broadcast(Message message, const WhileWaiting& while_waiting) {
  if (rank_ > 0) return receive(0, kSetUpChannel, while_waiting);
  for (int node = 1; node < count(); ++node) send(node, kSetUpChannel, message);
  return message;
}

std::vector<Message> Cluster::gather(Message message, const WhileWaiting& while_waiting) {
  std::vector<Message> messages;
  if (rank_ > 0) {
    send(0, kSetUpChannel, message);
    return messages;
  }
  messages.push_back(std::move(message));
  for (int node = 1; node < count(); ++node) messages.push_back(receive(node, kSetUpChannel, while_waiting));
  return messages;
}

void Cluster::on_fault(std::function<void(const std::string&)> handler) {
  const std::lock_guard lock(handler_mutex_);
  handler_ = std::move(handler);
  if (handler_ && !fault_.empty()) handler_(fault_);
}

void Cluster::check() const {
  if (ended_ && !fault_.empty()) throw DeviceError(fault_);
}

void Cluster::fail(const std::string& reason) { end(reason, concat("Node ", rank_, " failed: ", reason)); }

void Cluster::close() {
  const std::string fault = rank_ == 0 ? "" : concat("Node ", rank_, " was stopped. Start every node again.");
  end(fault, fault);
}

void Cluster::end(const std::string& fault, const std::string& told) {
  if (ended_) return;
  const std::lock_guard handling(handler_mutex_);
  {
    const std::lock_guard lock(mutex_);
    if (ended_) return;
    fault_ = fault;
    told_ = printable(told);
    ended_ = true;
  }
  arrived_.notify_all();
  ending_.notify_all();
  if (handler_ && !fault.empty()) handler_(fault);
}

}  // namespace tailrace
