#pragma once

#include <chrono>
#include <functional>
#include <string>

namespace tailrace {

using Seconds = std::chrono::duration<double>;

/// TAILRACE_NODE_SECRET, less the white space around it.
std::string secret_from_environment();

/// This process's place among those that share a model.
struct NodeOptions {
  int count = 1;
  int rank = 0;
  /// Where node 0 listens: "host:port".
  std::string address{};
  /// What the nodes prove to each other that they know. It may be empty on loopback alone.
  std::string secret = secret_from_environment();
};

struct Deadlines {
  /// For all the nodes to come.
  Seconds join{600};
  /// For a word from a node, each of which sends one many times as often.
  Seconds silence{20};
  /// For one step.
  Seconds step{120};

  /// The defaults, and what TAILRACE_JOIN_TIMEOUT, TAILRACE_NODE_TIMEOUT and TAILRACE_STEP_TIMEOUT say.
  static Deadlines from_environment(bool is_cpu);
};

/// Called on a waiting thread now and then, if not null. What it throws ends the wait and is passed on.
using WhileWaiting = std::function<void()>;

/// Throws InvalidArgumentError.
void validate(const NodeOptions& nodes);

}  // namespace tailrace
