#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

namespace tailrace {

/// The longest that any call here waits, so that its caller can watch for deadlines and interrupts.
inline constexpr std::chrono::milliseconds kSocketWait(50);

struct Address {
  std::string host;
  std::string port;

  /// Takes "host:port" or "[IPv6]:port". Throws InvalidArgumentError.
  static Address parse(const std::string& text);
  /// Whether the host is known, and only this machine can reach any of its addresses.
  bool is_loopback() const;
};

/// A TCP socket that never blocks and never raises a signal.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  /// On that address alone. Throws InvalidArgumentError.
  static Socket listen(const Address& address);
  /// One try, of a second at most for each of the host's addresses. Returns a closed socket and says why, if it fails.
  static Socket connect(const Address& address, std::string& failure);

  bool is_open() const { return descriptor_ >= 0; }
  /// The numeric host at this end.
  std::string host() const;

  /// A closed socket if nobody came.
  Socket accept(std::chrono::milliseconds wait) const;
  /// These two return the bytes moved, which may be none, or nothing once the connection has ended.
  std::optional<std::size_t> send(std::string_view bytes) const;
  std::optional<std::size_t> receive(std::span<char> bytes, std::chrono::milliseconds wait = kSocketWait) const;
  void stop_sending() const;

 private:
  explicit Socket(int descriptor);
  bool await(short events, std::chrono::milliseconds wait) const;

  int descriptor_ = -1;
};

}  // namespace tailrace
