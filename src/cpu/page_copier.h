#pragma once

#include <cstddef>
#include <memory>

#include "device/page_copier.h"

namespace tailrace::cpu {

/// Its transfers are done when they are returned.
std::unique_ptr<PageCopier> create_page_copier(std::size_t host_bytes);

}  // namespace tailrace::cpu
