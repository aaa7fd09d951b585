#include "cluster/rendezvous.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <random>
#include <thread>

#include "base/sip_hash.h"
#include "base/text.h"
#include "cluster/message.h"

namespace tailrace {
namespace {

using Clock = std::chrono::steady_clock;

// Letters keep this form in every release: the mark, a length, and as many bytes. A handshake takes five:
//  1. The node's version of the protocol, and its challenge.
//  2. Node 0's challenge.
//  3. The node's proof, and its greeting.
//  4. Node 0's proof, which no stranger ever gets.
//  5. Once all have come, an empty one.
// In place of any of its own, node 0 may send a reason for refusing, which is longer.
constexpr std::string_view kMark = "TAILRACE";
constexpr std::size_t kHeadBytes = kMark.size() + sizeof(std::uint32_t);
constexpr std::uint32_t kMaxLetterBytes = 1 << 16;
/// Raise it with any change to what nodes send, or to how they shard a model.
constexpr std::uint32_t kProtocol = 2;
constexpr std::size_t kMaxCallers = 256;
/// While a caller is half-way through, node 0 looks for its next letter this often.
constexpr std::chrono::milliseconds kBetweenLetters(5);

Bits128 new_challenge() {
  std::random_device entropy;
  std::uniform_int_distribution<std::uint64_t> draw;
  return {draw(entropy), draw(entropy)};
}

Message as_message(const Bits128& bits) { return {reinterpret_cast<const char*>(bits.data()), sizeof bits}; }

Bits128 keyed_hash(const Bits128& key, std::string_view text) {
  return sip_hash(key, {reinterpret_cast<const std::uint8_t*>(text.data()), text.size()});
}

/// Only who knows the secret can make it, and it serves for one side of one handshake.
Message proof(const NodeOptions& nodes, std::string_view side, std::string_view challenges, std::string_view greeting) {
  return as_message(keyed_hash(keyed_hash({}, nodes.secret), concat(side, challenges, greeting)));
}

/// Takes as long wherever they differ.
bool proves(std::string_view given, std::string_view wanted) {
  return secret_hash({reinterpret_cast<const std::uint8_t*>(given.data()), given.size()}) ==
         secret_hash({reinterpret_cast<const std::uint8_t*>(wanted.data()), wanted.size()});
}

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

  /// The body of a letter that is done. The next may then be read.
  Message take() {
    filled_ = 0;
    return std::exchange(bytes_, std::string(kHeadBytes, '\0')).substr(kHeadBytes);
  }

  Socket& socket() { return socket_; }

  /// The node's and then node 0's, once both are made.
  Message challenges;

 private:
  Socket socket_;
  std::string bytes_ = std::string(kHeadBytes, '\0');
  std::size_t filled_ = 0;
};

Message greeting(int rank, const Handshake& terms) {
  MessageWriter writer;
  writer.field<std::int32_t>(rank);
  for (const auto& [name, value] : terms) writer.list(printable(value));
  return writer.finish();
}

/// Returns the node's rank. Throws InvalidArgumentError for a node that differs, and DeviceError for nonsense.
int check_greeting(std::string_view body, const Handshake& terms, const std::vector<Socket>& joined) {
  MessageReader reader(body);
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

/// Node 0's side of the handshake.
class Door {
 public:
  Door(const NodeOptions& nodes, const Handshake& terms, std::vector<Socket>& joined)
      : nodes_(nodes), terms_(terms), joined_(joined), listener_(Socket::listen(Address::parse(nodes.address))) {}

  std::string host() const { return listener_.host(); }
  /// Empty, or a sentence on why callers were last turned away.
  const std::string& hint() const { return hint_; }

  /// Waits briefly for new callers, and answers every whole letter.
  void attend() {
    std::chrono::milliseconds wait = callers_.empty() ? kSocketWait : kBetweenLetters;
    for (std::size_t count = 0; count < kMaxCallers / 4; ++count) {
      Socket socket = listener_.accept(std::exchange(wait, {}));
      if (!socket.is_open()) break;
      callers_.emplace_back(std::move(socket));
    }
    for (Socket& node : joined_) {
      // A node says nothing before its answer, so this one has left, and may come again.
      char byte = 0;
      if (node.is_open() && node.receive({&byte, 1}, {}) != 0U) node = {};
    }
    for (auto caller = callers_.begin(); caller != callers_.end();) {
      caller = hear(*caller) ? callers_.erase(caller) : caller + 1;
    }
    // The silent go first. A node that is dropped calls again.
    while (callers_.size() > kMaxCallers) {
      const auto silent = std::ranges::find(callers_, Message(), &Caller::challenges);
      callers_.erase(silent == callers_.end() ? callers_.begin() : silent);
    }
  }

 private:
  /// Returns whether the caller has been dealt with.
  bool hear(Caller& caller) {
    const Caller::State state = caller.read({});
    if (state != Caller::State::done) return state == Caller::State::gone;
    try {
      if (caller.challenges.empty()) return !challenge(caller);
      admit(caller);
    } catch (const InvalidArgumentError& error) {
      send_letter(caller.socket(), error.what());
      throw;
    } catch (const DeviceError&) {
      // Whatever sent it is not a node.
    }
    return true;
  }

  void turn_away(Caller& caller, const std::string& reason) {
    send_letter(caller.socket(), reason);
    hint_ = concat(" A caller was turned away: ", reason);
  }

  /// False if the caller was turned away.
  bool challenge(Caller& caller) {
    const Message letter = caller.take();
    MessageReader reader(letter);
    std::uint32_t protocol = 0;
    reader.field(protocol);
    if (protocol != kProtocol) {
      turn_away(caller, concat("A node speaks version ", protocol, " of the protocol, and node 0 version ", kProtocol,
                               ". Install the same release of Tailrace on every node."));
      return false;
    }
    Bits128 theirs{};
    reader.field(theirs);
    reader.finish();
    const Message ours = as_message(new_challenge());
    caller.challenges = as_message(theirs) + ours;
    send_letter(caller.socket(), ours);
    return true;
  }

  void admit(Caller& caller) {
    const Message letter = caller.take();
    const Message said = letter.substr(std::min(letter.size(), sizeof(Bits128)));
    if (!proves(letter.substr(0, sizeof(Bits128)), proof(nodes_, "node", caller.challenges, said))) {
      turn_away(caller, "A node's TAILRACE_NODE_SECRET is not node 0's. Give every node the same.");
      return;
    }
    send_letter(caller.socket(), proof(nodes_, "lead", caller.challenges, said));
    const int rank = check_greeting(said, terms_, joined_);
    joined_[rank] = std::move(caller.socket());
  }

  const NodeOptions& nodes_;
  const Handshake& terms_;
  std::vector<Socket>& joined_;
  Socket listener_;
  std::deque<Caller> callers_;
  std::string hint_;
};

void gather(const NodeOptions& nodes, const Handshake& terms, Seconds deadline, const WhileWaiting& while_waiting,
            std::vector<Socket>& joined) {
  Door door(nodes, terms, joined);
  for (const Clock::time_point start = Clock::now();;) {
    door.attend();
    std::vector<int> absent;
    for (int rank = 1; rank < nodes.count; ++rank) {
      if (!joined[rank].is_open()) absent.push_back(rank);
    }
    if (absent.empty()) return;
    if (Clock::now() - start > deadline) {
      throw DeviceError(concat(absent.size() == 1 ? "Node " : "Nodes ", join(absent), " of ", nodes.count,
                               " did not come within ", deadline.count(), " s. Start each with its node_rank and ",
                               "dist_init_addr=", nodes.address, ", check that it can reach ", door.host(),
                               ", where node 0 listens, or raise TAILRACE_JOIN_TIMEOUT.", door.hint()));
    }
    if (while_waiting) while_waiting();
  }
}

InvalidArgumentError impostor(const NodeOptions& nodes) {
  return InvalidArgumentError(concat("Whatever listens at ", nodes.address,
                                     " does not know TAILRACE_NODE_SECRET, so it ",
                                     "is not node 0. Check dist_init_addr."));
}

Socket call(const NodeOptions& nodes, const Handshake& terms, Seconds deadline, const WhileWaiting& while_waiting) {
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
    failure = "something listens there, but it is not node 0, or still waits for another node";
    // Nothing if the other side has gone. A letter of another length than is due is a refusal.
    const auto next_letter = [&](std::size_t bytes_due) -> std::optional<Message> {
      Caller::State state = Caller::State::writing;
      while ((state = leader.read(kSocketWait)) == Caller::State::writing) go_on_waiting();
      if (state == Caller::State::gone) return {};
      Message letter = leader.take();
      if (letter.size() == bytes_due) return letter;
      if (letter.size() <= sizeof(Bits128)) throw impostor(nodes);
      throw InvalidArgumentError(printable(letter));
    };
    const Bits128 ours = new_challenge();
    MessageWriter opening;
    opening.field(kProtocol);
    opening.field(ours);
    send_letter(leader.socket(), opening.finish());
    const std::optional<Message> theirs = next_letter(sizeof(Bits128));
    if (!theirs) continue;
    const Message challenges = as_message(ours) + *theirs;
    const Message said = greeting(nodes.rank, terms);
    send_letter(leader.socket(), proof(nodes, "node", challenges, said) + said);
    const std::optional<Message> answer = next_letter(sizeof(Bits128));
    if (!answer) continue;
    if (!proves(*answer, proof(nodes, "lead", challenges, said))) throw impostor(nodes);
    if (!next_letter(0)) continue;
    return std::move(leader.socket());
  }
}

void answer_all(const std::vector<Socket>& sockets, std::string_view refusal) {
  for (const Socket& socket : sockets) {
    if (socket.is_open()) send_letter(socket, refusal);
  }
}

}  // namespace

std::vector<Socket> meet(const NodeOptions& nodes, Handshake terms, Seconds deadline,
                         const WhileWaiting& while_waiting) {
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
