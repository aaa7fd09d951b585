#include "cluster/rendezvous.h"

#include <cstdint>
#include <deque>
#include <thread>

#include "base/text.h"
#include "cluster/message.h"

namespace tailrace {
namespace {

using Clock = std::chrono::steady_clock;

// A greeting and its answer keep this form in every release: the mark, a length, and as many bytes. A greeting's bytes
// start with the version, and an answer's are empty or the reason for refusing.
constexpr std::string_view kMark = "TAILRACE";
constexpr std::size_t kHeadBytes = kMark.size() + sizeof(std::uint32_t);
constexpr std::uint32_t kMaxLetterBytes = 1 << 16;
/// Raise it with any change to what nodes send, or to how they cut a model.
constexpr std::uint32_t kProtocol = 1;
constexpr std::size_t kMaxCallers = 128;

void send_letter(const Socket& socket, std::string_view body) {
  MessageWriter length;
  length.field(static_cast<std::uint32_t>(body.size()));
  const std::string letter = concat(kMark, length.finish(), body);
  // It fits in a new socket's buffer. If the other side has gone, the next read says so.
  for (std::string_view rest = letter; !rest.empty();) {
    const std::size_t sent = socket.send(rest).value_or(0);
    if (sent == 0) return;
    rest.remove_prefix(sent);
  }
}

/// A connection whose letter is still arriving.
class Caller {
 public:
  enum class State : std::uint8_t { writing, done, gone };

  explicit Caller(Socket socket) : socket_(std::move(socket)) {}

  /// Takes nothing past the letter's end.
  State read(std::chrono::milliseconds wait) {
    while (filled_ < bytes_.size()) {
      const std::optional<std::size_t> count = socket_.receive(std::span(bytes_).subspan(filled_), wait);
      if (!count) return State::gone;
      if (*count == 0) return State::writing;
      filled_ += *count;
      if (filled_ != kHeadBytes) continue;
      std::uint32_t length = 0;
      MessageReader(std::string_view(bytes_).substr(kMark.size())).field(length);
      if (!bytes_.starts_with(kMark) || length > kMaxLetterBytes) return State::gone;
      bytes_.resize(kHeadBytes + length);
    }
    return State::done;
  }

  std::string_view body() const { return std::string_view(bytes_).substr(kHeadBytes); }
  Socket& socket() { return socket_; }

 private:
  Socket socket_;
  std::string bytes_ = std::string(kHeadBytes, '\0');
  std::size_t filled_ = 0;
};

Message greeting(int rank, const Terms& terms) {
  MessageWriter writer;
  writer.field(kProtocol);
  writer.field<std::int32_t>(rank);
  for (const auto& [name, value] : terms) writer.list(printable(value));
  return writer.finish();
}

/// Returns the node's rank. Throws InvalidArgumentError for a node that differs, and DeviceError for nonsense.
int check_greeting(std::string_view body, const Terms& terms, const std::vector<Socket>& joined) {
  MessageReader reader(body);
  std::uint32_t protocol = 0;
  reader.field(protocol);
  if (protocol != kProtocol) {
    throw InvalidArgumentError(concat("A node speaks version ", protocol, " of the protocol, and node 0 version ",
                                      kProtocol, ". Install the same release of Tailrace on every node."));
  }
  std::int32_t rank = 0;
  reader.field(rank);
  std::vector<std::string> differences;
  for (const auto& [name, value] : terms) {
    std::string theirs;
    reader.list(theirs);
    if (theirs == printable(value)) continue;
    differences.push_back(concat(name, " is ", printable(theirs), " there and ", value, " on node 0"));
  }
  reader.finish();
  if (!differences.empty()) {
    throw InvalidArgumentError(concat("Node ", rank, " differs from node 0: ", join(differences, "; "),
                                      ". Start every node with the same model and settings."));
  }
  if (rank < 1 || rank >= std::ssize(joined)) reject_message("no such node");
  if (joined[rank].is_open()) {
    throw InvalidArgumentError(concat("Two nodes have node_rank ", rank, ". Give each its own."));
  }
  return rank;
}

/// Returns whether the caller has been dealt with.
bool hear(Caller& caller, const Terms& terms, std::vector<Socket>& joined) {
  const Caller::State state = caller.read({});
  if (state != Caller::State::done) return state == Caller::State::gone;
  try {
    const int rank = check_greeting(caller.body(), terms, joined);
    joined[rank] = std::move(caller.socket());
  } catch (const InvalidArgumentError& error) {
    send_letter(caller.socket(), error.what());
    throw;
  } catch (const DeviceError&) {
    // Whatever sent it is not a node.
  }
  return true;
}

void gather(const NodeOptions& nodes, const Terms& terms, Seconds deadline, const WhileWaiting& while_waiting,
            std::vector<Socket>& joined) {
  const Socket listener = Socket::listen(Address::parse(nodes.address));
  std::deque<Caller> callers;
  for (const Clock::time_point start = Clock::now();;) {
    if (Socket socket = listener.accept(); socket.is_open()) callers.emplace_back(std::move(socket));
    if (callers.size() > kMaxCallers) callers.pop_front();
    std::vector<int> absent;
    for (int rank = 1; rank < nodes.count; ++rank) {
      // A node says nothing before its answer, so this one has left, and may come again.
      char byte = 0;
      if (joined[rank].is_open() && joined[rank].receive({&byte, 1}, {}) != 0U) joined[rank] = {};
    }
    for (auto caller = callers.begin(); caller != callers.end();) {
      caller = hear(*caller, terms, joined) ? callers.erase(caller) : caller + 1;
    }
    for (int rank = 1; rank < nodes.count; ++rank) {
      if (!joined[rank].is_open()) absent.push_back(rank);
    }
    if (absent.empty()) return;
    if (Clock::now() - start > deadline) {
      throw DeviceError(concat(absent.size() == 1 ? "Node " : "Nodes ", join(absent), " of ", nodes.count,
                               " did not come within ", deadline.count(), " s. Start each with its node_rank and ",
                               "dist_init_addr=", nodes.address, ", check that it can reach ", listener.host(),
                               ", where node 0 listens, or raise TAILRACE_JOIN_TIMEOUT."));
    }
    if (while_waiting) while_waiting();
  }
}

Socket call(const NodeOptions& nodes, const Terms& terms, Seconds deadline, const WhileWaiting& while_waiting) {
  const Address address = Address::parse(nodes.address);
  const Clock::time_point start = Clock::now();
  std::string failure;
  const auto go_on_waiting = [&] {
    if (Clock::now() - start > deadline) {
      throw DeviceError(concat("Node ", nodes.rank, " could not join node 0 at ", nodes.address, " within ",
                               deadline.count(), " s: ", failure, ". Start every node, check the address and the ",
                               "firewall, or raise TAILRACE_JOIN_TIMEOUT."));
    }
    if (while_waiting) while_waiting();
  };
  for (;; go_on_waiting(), std::this_thread::sleep_for(4 * kSocketWait)) {
    Caller leader(Socket::connect(address, failure));
    if (!leader.socket().is_open()) continue;
    send_letter(leader.socket(), greeting(nodes.rank, terms));
    failure = "something listens there, but it is not node 0, or still waits for another node";
    Caller::State state = Caller::State::writing;
    while ((state = leader.read(kSocketWait)) == Caller::State::writing) go_on_waiting();
    if (state == Caller::State::gone) continue;
    if (!leader.body().empty()) throw InvalidArgumentError(printable(leader.body()));
    return std::move(leader.socket());
  }
}

void answer_all(const std::vector<Socket>& sockets, std::string_view refusal) {
  for (const Socket& socket : sockets) {
    if (socket.is_open()) send_letter(socket, refusal);
  }
}

}  // namespace

std::vector<Socket> meet(const NodeOptions& nodes, Terms terms, Seconds deadline, const WhileWaiting& while_waiting) {
  terms["nnodes"] = concat(nodes.count);
  std::vector<Socket> sockets(nodes.count);
  if (nodes.rank > 0) {
    sockets.front() = call(nodes, terms, deadline, while_waiting);
    return sockets;
  }
  try {
    gather(nodes, terms, deadline, while_waiting, sockets);
  } catch (const Error& error) {
    answer_all(sockets, error.what());
    throw;
  }
  answer_all(sockets, "");
  return sockets;
}

}  // namespace tailrace
