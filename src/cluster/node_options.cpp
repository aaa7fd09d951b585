#include "cluster/node_options.h"

#include <cstdlib>

#include "base/error.h"
#include "cluster/socket.h"

namespace tailrace {
namespace {

constexpr int kMaxNodes = 64;
// A large model's prompt on a few cores takes minutes a step.
constexpr Seconds kCpuStep(1800);

void read_seconds(const char* name, Seconds& value) {
  constexpr double kLeast = 0.1;
  constexpr double kMost = 1e6;
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end != '\0' || !(seconds >= kLeast && seconds <= kMost)) {
    throw InvalidArgumentError(concat(name, " is '", text, "'. Unset it, or give seconds from 0.1 to 1000000."));
  }
  value = Seconds(seconds);
}

void check_secret(const NodeOptions& nodes) {
  constexpr std::size_t kLeastLetters = 16;
  constexpr std::string_view kFix =
      "Make one with `openssl rand -hex 32`, and give every node the same in that environment variable.";
  const Address address = Address::parse(nodes.address);
  if (nodes.secret.empty() && !address.is_loopback()) {
    throw InvalidArgumentError(concat("dist_init_addr is ", nodes.address,
                                      ", which is not on loopback, so the nodes need a ",
                                      "shared secret, and TAILRACE_NODE_SECRET is not set. ", kFix));
  }
  if (!nodes.secret.empty() && nodes.secret.size() < kLeastLetters) {
    throw InvalidArgumentError(concat("TAILRACE_NODE_SECRET has ", nodes.secret.size(),
                                      " characters, and a secret of under ", kLeastLetters, " could be guessed. ",
                                      kFix));
  }
}

}  // namespace

std::string secret_from_environment() {
  constexpr const char* kSpace = " \t\r\n";
  const char* text = std::getenv("TAILRACE_NODE_SECRET");
  std::string secret = text == nullptr ? "" : text;
  secret.erase(secret.find_last_not_of(kSpace) + 1);
  return secret.erase(0, secret.find_first_not_of(kSpace));
}

Deadlines Deadlines::from_environment(bool is_cpu) {
  Deadlines deadlines;
  if (is_cpu) deadlines.step = kCpuStep;
  read_seconds("TAILRACE_JOIN_TIMEOUT", deadlines.join);
  read_seconds("TAILRACE_NODE_TIMEOUT", deadlines.silence);
  read_seconds("TAILRACE_STEP_TIMEOUT", deadlines.step);
  return deadlines;
}

void validate(const NodeOptions& nodes) {
  if (nodes.count < 1 || nodes.count > kMaxNodes) {
    throw InvalidArgumentError(concat("nnodes is ", nodes.count, ". Set it between 1 and ", kMaxNodes, "."));
  }
  if (nodes.rank < 0 || nodes.rank >= nodes.count) {
    throw InvalidArgumentError(concat("node_rank is ", nodes.rank, ", but with nnodes=", nodes.count,
                                      " the nodes are numbered 0 to ", nodes.count - 1, "."));
  }
  if (nodes.count > 1) {
    check_secret(nodes);
  } else if (!nodes.address.empty()) {
    throw InvalidArgumentError("dist_init_addr is set, but nnodes is 1. Set nnodes too, or remove the address.");
  }
}

}  // namespace tailrace
