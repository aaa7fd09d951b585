#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cluster/message.h"
#include "cluster/node_options.h"
#include "cluster/socket.h"

namespace tailrace {

/// The links between node 0 and each other node, and the watch on them. Once any node fails, leaves or falls silent,
/// every node has a fault, and whatever waits here throws it as a DeviceError. Safe to use from many threads.
class Cluster {
 public:
  /// Messages keep their order within a channel. Those after this one are the caller's.
  static constexpr int kSetUpChannel = 0;

  /// `sockets` are as `meet` gives them.
  Cluster(int rank, std::vector<Socket> sockets, int channels, Seconds silence);
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;
  ~Cluster();

  int rank() const { return rank_; }
  int count() const { return static_cast<int>(inboxes_.size()); }

  /// A longer message is a fault. At first only short ones pass.
  void allow_messages_of(std::size_t bytes) { most_bytes_ = std::max(most_bytes_.load(), bytes); }

  /// Node 0 may send to any node, itself included, and the others to node 0.
  void send(int node, int channel, std::string_view message);
  /// Nothing once node 0 has closed and all that it sent has been read.
  std::optional<Message> next(int node, int channel, const WhileWaiting& while_waiting = {});
  /// Like `next`, for a message that must come.
  Message receive(int node, int channel, const WhileWaiting& while_waiting = {});

  // Every node calls these two, in the same order.

  /// Returns node 0's message.
  Message broadcast(Message message, const WhileWaiting& while_waiting);
  /// Returns every node's message on node 0, and none elsewhere.
  std::vector<Message> gather(Message message, const WhileWaiting& while_waiting);

  /// `handler` is called once, on any thread, with the first fault; at once if there is one already. It must not call
  /// the cluster. A null one replaces it, and waits for a call that is under way.
  void on_fault(std::function<void(const std::string&)> handler);
  /// Throws the fault, if there is one.
  void check() const;
  /// This node cannot go on. Does nothing after a fault or `close`.
  void fail(const std::string& reason);
  /// On node 0, lets the others end cleanly. Elsewhere it is a fault, unless node 0 has closed.
  void close();

 private:
  class Link;

  void deliver(int node, std::size_t channel, Message message);
  /// Without a fault, the end is clean. `told` is the fault as the other nodes hear it.
  void end(const std::string& fault, const std::string& told);

  int rank_;
  std::atomic<std::size_t> most_bytes_;
  std::atomic<bool> ended_ = false;

  std::mutex handler_mutex_;
  std::function<void(const std::string&)> handler_;

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable ending_;
  /// By node, then channel.
  std::vector<std::vector<std::deque<Message>>> inboxes_;
  // Neither changes once `ended_` is set.
  std::string fault_;
  std::string told_;

  /// By node; null where there is none.
  std::vector<std::unique_ptr<Link>> links_;
};

}  // namespace tailrace
