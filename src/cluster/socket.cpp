#include "cluster/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <memory>
#include <system_error>

#include "base/error.h"

namespace tailrace {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr std::chrono::milliseconds kConnectWait(1000);

using Resolved = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

Resolved resolve(const Address& address, std::string& failure) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  if (const int status = getaddrinfo(address.host.c_str(), address.port.c_str(), &hints, &found); status != 0) {
    failure = gai_strerror(status);
  }
  return {found, freeaddrinfo};
}

std::string reason(int error) { return std::generic_category().message(error); }

void switch_on(int descriptor, int level, int option) {
  const int on = 1;
  setsockopt(descriptor, level, option, &on, sizeof on);
}

std::optional<std::size_t> moved(ssize_t count) {
  if (count > 0) return static_cast<std::size_t>(count);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
  return {};
}

}  // namespace

Address Address::parse(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  Address address{text.substr(0, colon), colon == std::string::npos ? "" : text.substr(colon + 1)};
  if (address.host.starts_with('[') && address.host.ends_with(']')) {
    address.host = address.host.substr(1, address.host.size() - 2);
  }
  std::uint16_t port = 0;
  const char* end = address.port.data() + address.port.size();
  if (std::from_chars(address.port.data(), end, port).ptr != end || port == 0 || address.host.empty() ||
      address.host.find('/') != std::string::npos) {
    throw InvalidArgumentError(concat("dist_init_addr is '", text, "'. Set it, on every node, to node 0's address and ",
                                      "a free port from 1 to 65535, such as 10.0.0.1:29500."));
  }
  return address;
}

bool Address::is_loopback() const {
  std::string failure;
  const Resolved resolved = resolve(*this, failure);
  for (const addrinfo* each = resolved.get(); each != nullptr; each = each->ai_next) {
    std::array<char, NI_MAXHOST> numbers{};
    getnameinfo(each->ai_addr, each->ai_addrlen, numbers.data(), numbers.size(), nullptr, 0, NI_NUMERICHOST);
    const std::string_view name = numbers.data();
    if (!name.starts_with("127.") && !name.starts_with("::ffff:127.") && name != "::1") return false;
  }
  return resolved != nullptr;
}

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (is_open()) switch_on(descriptor_, IPPROTO_TCP, TCP_NODELAY);
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (is_open()) ::close(descriptor_);
}

Socket Socket::listen(const Address& address) {
  std::string failure;
  const Resolved resolved = resolve(address, failure);
  for (const addrinfo* each = resolved.get(); each != nullptr; each = each->ai_next) {
    Socket socket(::socket(each->ai_family, SOCK_STREAM | kFlags, 0));
    if (socket.is_open()) {
      switch_on(socket.descriptor_, SOL_SOCKET, SO_REUSEADDR);
      if (::bind(socket.descriptor_, each->ai_addr, each->ai_addrlen) == 0 &&
          ::listen(socket.descriptor_, SOMAXCONN) == 0) {
        return socket;
      }
    }
    const int error = errno;
    failure = reason(error);
    // The other nodes would reach whoever holds the first address.
    if (error == EADDRINUSE) break;
  }
  throw InvalidArgumentError(concat("Node 0 cannot listen on ", address.host, " port ", address.port, ": ", failure,
                                    ". Set dist_init_addr to an address of this machine and a free port, and give ",
                                    "each node its own node_rank."));
}

Socket Socket::connect(const Address& address, std::string& failure) {
  const Resolved resolved = resolve(address, failure);
  for (const addrinfo* each = resolved.get(); each != nullptr; each = each->ai_next) {
    Socket socket(::socket(each->ai_family, SOCK_STREAM | kFlags, 0));
    int error = socket.is_open() && ::connect(socket.descriptor_, each->ai_addr, each->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      error = ETIMEDOUT;
      socklen_t size = sizeof error;
      if (socket.await(POLLOUT, kConnectWait)) getsockopt(socket.descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
    }
    if (error == 0) return socket;
    failure = reason(error);
  }
  return {};
}

std::string Socket::host() const {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  std::array<char, NI_MAXHOST> name{};
  if (getsockname(descriptor_, address, &size) == 0) {
    getnameinfo(address, size, name.data(), name.size(), nullptr, 0, NI_NUMERICHOST);
  }
  return name.data();
}

Socket Socket::accept(std::chrono::milliseconds wait) const {
  return Socket(await(POLLIN, wait) ? ::accept4(descriptor_, nullptr, nullptr, kFlags) : -1);
}

std::optional<std::size_t> Socket::send(std::string_view bytes) const {
  if (!await(POLLOUT, kSocketWait)) return 0;
  return moved(::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL));
}

std::optional<std::size_t> Socket::receive(std::span<char> bytes, std::chrono::milliseconds wait) const {
  if (!await(POLLIN, wait)) return 0;
  return moved(::recv(descriptor_, bytes.data(), bytes.size(), 0));
}

void Socket::stop_sending() const { ::shutdown(descriptor_, SHUT_WR); }

bool Socket::await(short events, std::chrono::milliseconds wait) const {
  pollfd watched{descriptor_, events, 0};
  return ::poll(&watched, 1, static_cast<int>(wait.count())) > 0;
}

}  // namespace tailrace
