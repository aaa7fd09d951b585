#pragma once

#include "cluster/cluster.h"
#include "device/communicator.h"

namespace tailrace {

/// How many channels that many ranks on each node take.
constexpr int host_channels(int local_ranks) { return 2 * local_ranks; }

/// Joins ranks on CPUs over the cluster's own links, through rank 0. The cluster must outlive them.
Communicators create_host_communicators(Cluster& cluster, int local_ranks, int first_channel);

}  // namespace tailrace
