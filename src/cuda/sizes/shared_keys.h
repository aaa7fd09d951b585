// Cascade attention: pages that several decoding sequences begin with are read once for all their queries, by the
// prefill kernels. Those leave partial results, which the decode kernel merges with each sequence's own.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cuda/sizes/limits.h"
#include "device/attention.h"
#include "device/batch.h"

namespace tailrace::cuda {

/// Some shared pages and some of their readers' queries, which one block takes for each KV head.
struct SharedTile {
  /// In `Batch::pages`.
  std::int32_t first_block = 0;
  /// Zero in an unused entry.
  std::int32_t pages = 0;
  /// Where the readers' rows start in the list. Queries are numbered row by row, and within a row head by head.
  std::int32_t first_reader = 0;
  std::int32_t first_query = 0;
  std::int32_t queries = 0;
  /// Its place among each reader's partial results.
  std::int32_t partial = 0;
};

/// What tiles do for one sequence: its first pages, in its first partial results.
struct SharedStart {
  std::int32_t pages = 0;
  std::int32_t partials = 0;
};

/// The most that a plan has.
struct SharedKeysRoom {
  int sequences = 0;
  int tiles = 0;
  /// Of partial results, and so also of the list of readers.
  int rows = 0;

  static SharedKeysRoom of(const GpuLimits& gpu, const AttentionShape& shape, int decode_rows);
  std::size_t bytes() const {
    return sizeof(SharedTile) * tiles + sizeof(SharedStart) * sequences + sizeof(std::int32_t) * rows;
  }
};

/// On the GPU these three lie one after the other.
struct SharedKeys {
  /// Padded to one of a few counts, so that few CUDA graphs serve all. Empty if nothing is worth sharing.
  std::vector<SharedTile> tiles;
  /// One for each decoding sequence.
  std::vector<SharedStart> starts;
  std::vector<std::int32_t> readers;
};

/// `batch` is in host memory, and `layers` are all the cache's. Those with a window share nothing.
SharedKeys find_shared_keys(const GpuLimits& gpu, const AttentionShape& shape, const SharedKeysRoom& room,
                            const Batch& batch, std::span<const PagedLayer> layers);

}  // namespace tailrace::cuda
