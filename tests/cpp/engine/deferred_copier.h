#pragma once

#include <functional>
#include <memory>

#include "device/page_copier.h"
#include "engine/deferred_device.h"

namespace tailrace {

/// Returns a function that runs the device's ops up to those enqueued by now.
using MarkOps = std::function<std::function<void()>()>;

/// The CPU's copier, at the pace opposite to that of its device's ops: a transfer runs either at once, or only when it
/// is waited for, needed by another, or has been polled a few times.
std::unique_ptr<PageCopier> create_deferred_copier(std::unique_ptr<PageCopier> cpu, Pace ops_pace, DeviceProbe& probe,
                                                   MarkOps mark_ops);

}  // namespace tailrace
