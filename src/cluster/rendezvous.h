#pragma once

#include <map>
#include <string>
#include <vector>

#include "cluster/node_options.h"
#include "cluster/socket.h"

namespace tailrace {

/// What all nodes must have alike, by the names that a user knows.
using Handshake = std::map<std::string, std::string>;

/// Brings the nodes together and returns a socket for each: on node 0 all but its own are open, and elsewhere the first
/// alone. Each side proves that it knows the secret. Node 0 drops callers that do not, and stops listening once all
/// have come. Throws InvalidArgumentError, on both sides, if a node differs, and on a node whose secret or protocol is
/// not node 0's; and DeviceError if one is absent at the deadline.
std::vector<Socket> meet(const NodeOptions& nodes, Handshake terms, Seconds deadline,
                         const WhileWaiting& while_waiting);

}  // namespace tailrace
