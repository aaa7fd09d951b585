#include "cluster/cluster.h"

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <future>

#include "cluster/rendezvous.h"

namespace tailrace {
namespace {

using testing::HasSubstr;

constexpr Seconds kPatience(60);

std::string failure_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

class Nodes : public testing::Test {
 protected:
  /// The port stays bound, though not listening, so that nothing but node 0 can take it.
  Nodes() {
    const int on = 1;
    setsockopt(holder_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    sockaddr_in place{};
    place.sin_family = AF_INET;
    place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof place;
    EXPECT_EQ(bind(holder_, reinterpret_cast<sockaddr*>(&place), size), 0);
    getsockname(holder_, reinterpret_cast<sockaddr*>(&place), &size);
    address = concat("127.0.0.1:", ntohs(place.sin_port));
  }
  ~Nodes() override { close(holder_); }

  std::future<std::vector<Socket>> arrive(int rank, int count = 2, Seconds deadline = kPatience,
                                          const std::string& secret = "") const {
    return std::async(std::launch::async, [=, this] {
      return meet({count, rank, address, secret}, {}, deadline, nullptr);
    });
  }

  /// Sends bytes to node 0, once it listens.
  Socket stranger(std::string_view bytes) const {
    std::string failure;
    Socket socket;
    while (!socket.is_open()) socket = Socket::connect(Address::parse(address), failure);
    if (!bytes.empty()) socket.send(bytes);
    return socket;
  }

  /// What node 0 makes of these bytes from a node that has joined.
  std::string fault_after(const std::string& bytes) const {
    auto worker = arrive(1);
    Cluster leader(0, arrive(0).get(), 2, kPatience);
    const std::vector<Socket> sockets = worker.get();
    sockets.front().send(bytes);
    std::string fault = failure_of([&] { leader.receive(1, 0); });
    sockets.front().stop_sending();
    return fault;
  }

  std::string address;

 private:
  int holder_ = socket(AF_INET, SOCK_STREAM, 0);
};

template <typename... Fields>
Message bytes_of(const Fields&... fields) {
  MessageWriter writer;
  (writer.field(fields), ...);
  return writer.finish();
}

Message frame(std::int64_t kind, std::uint64_t bytes) { return bytes_of(kind, bytes); }

Message letter(const Message& body) { return "TAILRACE" + bytes_of(static_cast<std::uint32_t>(body.size())) + body; }
Message opening() { return letter(bytes_of(2, std::uint64_t{1}, std::uint64_t{2})); }

Message read_exactly(const Socket& socket, std::size_t count) {
  Message bytes(count, '\0');
  for (std::size_t filled = 0; filled < count;) filled += socket.receive(std::span(bytes).subspan(filled)).value();
  return bytes;
}

Message read_letter(const Socket& socket) {
  std::uint32_t length = 0;
  MessageReader(read_exactly(socket, 12).substr(8)).field(length);
  return read_exactly(socket, length);
}

constexpr const char* kSecret = "a secret that the test's nodes share";

TEST_F(Nodes, AnAbsentNodeIsNamedAtTheDeadline) {
  EXPECT_THAT(failure_of([&] { arrive(0, 3, Seconds(0.1)).get(); }), HasSubstr("Nodes 1, 2 of 3 did not come"));
  EXPECT_THAT(failure_of([&] { arrive(1, 3, Seconds(0.1)).get(); }), HasSubstr("could not join node 0 at " + address));
}

TEST_F(Nodes, StrangersNeitherJoinNorHoldUpTheNodes) {
  auto leader = arrive(0);
  std::vector<Socket> strangers;
  for (const std::string& bytes : {std::string(), std::string("GET / HTTP/1.1\r\n\r\n"), "TAILRACE" + bytes_of(~0U),
                                   letter(bytes_of(2, 1, std::uint64_t{1} << 60U)), letter(bytes_of(99)), letter(""),
                                   opening(), opening() + letter("x"), opening() + letter(std::string(40, 'x'))}) {
    strangers.push_back(stranger(bytes));
  }
  while (strangers.size() < 400) strangers.push_back(stranger(""));
  Cluster worker(1, arrive(1).get(), 1, kPatience);
  worker.send(0, 0, "from the real one");
  EXPECT_EQ(Cluster(0, leader.get(), 1, kPatience).receive(1, 0), "from the real one");
}

TEST_F(Nodes, AnotherProtocolOrSecretIsTurnedAwayAndNode0WaitsOn) {
  auto leader = arrive(0, 2, kPatience, kSecret);
  EXPECT_THAT(read_letter(stranger(letter(bytes_of(99)))), HasSubstr("version 99 of the protocol"));
  for (const char* other : {"", "a secret that the test's nodes sharE"}) {
    EXPECT_THAT(failure_of([&] { arrive(1, 2, kPatience, other).get(); }), HasSubstr("SECRET is not node 0's"));
  }
  Cluster worker(1, arrive(1, 2, kPatience, kSecret).get(), 1, kPatience);
  worker.send(0, 0, "from the real one");
  EXPECT_EQ(Cluster(0, leader.get(), 1, kPatience).receive(1, 0), "from the real one");
}

TEST_F(Nodes, ANodeTrustsNoLeaderWithoutTheSecretAndItsWordsCannotBeUsedAgain) {
  Message first;
  Message second;
  {
    const Socket listener = Socket::listen(Address::parse(address));
    auto node = arrive(1, 2, kPatience, kSecret);
    const Socket link = listener.accept(std::chrono::seconds(60));
    first = read_letter(link);
    link.send(letter(std::string(16, 'c')));
    second = read_letter(link);
    link.send(letter(second.substr(0, 16)) + letter(""));  // The node's own proof.
    EXPECT_THAT(failure_of([&] { node.get(); }), HasSubstr("does not know TAILRACE_NODE_SECRET"));
  }
  EXPECT_THAT(first + second, testing::Not(HasSubstr("secret")));

  auto leader = arrive(0, 2, kPatience, kSecret);
  const Socket copier = stranger(letter(first) + letter(second));
  EXPECT_EQ(read_letter(copier).size(), 16);
  EXPECT_THAT(read_letter(copier), HasSubstr("SECRET is not node 0's"));
  arrive(1, 2, kPatience, kSecret).get();
  EXPECT_EQ(leader.get().size(), 2);
}

TEST_F(Nodes, OnlyLoopbackGoesWithoutASecret) {
  const std::string port = address.substr(address.find(':'));
  const auto refusal = [&](const std::string& host, const std::string& secret) {
    return failure_of([&] { validate(NodeOptions{2, 0, host + port, secret}); });
  };
  for (const char* host : {"127.0.0.1", "127.3.2.1", "[::1]", "localhost"}) EXPECT_EQ(refusal(host, ""), "") << host;
  for (const char* host : {"0.0.0.0", "[::]"}) {
    EXPECT_THAT(refusal(host, ""), HasSubstr("TAILRACE_NODE_SECRET is not set"));
    EXPECT_THAT(refusal(host, "short"), HasSubstr("could be guessed"));
    EXPECT_EQ(refusal(host, kSecret), "");
  }
}

TEST_F(Nodes, ARankTakenTwiceIsRefusedOnEveryNode) {
  std::array all{arrive(0, 3), arrive(1, 3), arrive(1, 3)};
  for (auto& node : all) EXPECT_THAT(failure_of([&] { node.get(); }), HasSubstr("Two nodes have node_rank 1"));
}

TEST_F(Nodes, MessagesArriveWholeAndInOrderBeforeACleanEnd) {
  auto arrival = arrive(1);
  Cluster leader(0, arrive(0).get(), 2, kPatience);
  Cluster worker(1, arrival.get(), 2, kPatience);
  Message large(9'000'001, '\0');
  for (std::size_t index = 0; index < large.size(); ++index) large[index] = static_cast<char>(index % 251);
  worker.allow_messages_of(large.size());
  leader.send(1, 1, large);
  leader.send(1, 0, "aside");
  leader.send(1, 1, "");
  EXPECT_EQ(worker.receive(0, 0), "aside");
  leader.close();
  EXPECT_TRUE(worker.receive(0, 1) == large);
  EXPECT_EQ(worker.next(0, 1), "");
  EXPECT_FALSE(worker.next(0, 1).has_value());
}

TEST_F(Nodes, OneNodesFailureReachesAllWithItsReason) {
  std::array all{arrive(0, 3), arrive(1, 3), arrive(2, 3)};
  Cluster leader(0, all[0].get(), 1, kPatience);
  Cluster first(1, all[1].get(), 1, kPatience);
  Cluster second(2, all[2].get(), 1, kPatience);
  first.fail("no\x1b[2Jroom");
  EXPECT_EQ(failure_of([&] { second.next(0, 0); }), "Node 1 failed: no [2Jroom");
  std::string heard;
  leader.on_fault([&](const std::string& fault) { heard = fault; });
  EXPECT_EQ(heard, "Node 1 failed: no [2Jroom");
}

TEST_F(Nodes, NonsenseFromANodeIsAFault) {
  EXPECT_THAT(fault_after(frame(0, ~std::uint64_t{0})), HasSubstr("it claims 18446744073709551615 bytes"));
  EXPECT_THAT(fault_after(frame(2, 0)), HasSubstr("no known kind"));
  EXPECT_THAT(fault_after(frame(-3, 0)), HasSubstr("no known kind"));
  EXPECT_THAT(fault_after(frame(-2, 0)), HasSubstr("only node 0 may close"));
  std::string flood;
  for (int count = 0; count < 100; ++count) flood += frame(1, 0);
  EXPECT_THAT(fault_after(flood), HasSubstr("nothing waits for it"));
}

}  // namespace
}  // namespace tailrace
