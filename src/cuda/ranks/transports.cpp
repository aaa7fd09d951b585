#include "cuda/ranks/transports.h"

#include <cstdint>
#include <future>

#include "base/error.h"

namespace tailrace::cuda {
namespace {

// 8 MiB, which makes NCCL open all its channels. Small copies can also take a way that large ones do not.
constexpr int kRows = 512;
constexpr int kWidth = 4096;
constexpr int kValues = kRows * kWidth;

/// Small enough that a sum over 64 ranks is exact.
int known_value(int index) { return 1 + static_cast<int>(static_cast<std::uint32_t>(index) * 2654435761U >> 20U); }

}  // namespace

bool carries_data(Device& device, Communicator& communicator, const std::function<void()>& finish) {
  const int rank = communicator.rank();
  const int ranks = communicator.ranks();
  std::vector<int> edges;
  for (int edge = 0; edge <= ranks; ++edge) edges.push_back(kWidth * edge / ranks);
  communicator.reserve({kRows, kWidth, kRows, kWidth, ceil_div(kWidth, ranks), kValues});
  const Buffer memory = device.allocate(2 * sizeof(float) * kValues);
  const Buffer staging = device.allocate_staging(sizeof(float) * kValues);
  const Rows sent{memory.get(), DType::f32, kRows, kWidth};
  const Rows received = Rows{memory.get(), DType::f32, 2 * kRows, kWidth}.slice(kRows, kRows);
  auto* values = reinterpret_cast<float*>(staging.get());
  for (int index = 0; index < kValues; ++index) values[index] = static_cast<float>(known_value(index) * (rank + 1));
  device.upload(sent.data, values, sent.bytes());

  // A rank that finds a fault goes on, since the others wait for it in each call.
  int wrong = 0;
  const auto expect = [&](int first, int count, int first_known, int factor) {
    for (int index = 0; index < count; ++index) {
      wrong += values[first + index] == static_cast<float>(known_value(first_known + index) * factor) ? 0 : 1;
    }
  };
  const auto read = [&](const Rows& rows) {
    device.download(values, rows.data, rows.bytes());
    finish();
  };
  communicator.pass_on(sent, received);
  read(received);
  expect(0, kValues, 0, (rank + ranks - 1) % ranks + 1);

  communicator.join_columns({sent.data, DType::f32, kRows, edges[rank + 1] - edges[rank]}, edges, received);
  read(received);
  for (int other = 0; other < ranks; ++other) {
    const int width = edges[other + 1] - edges[other];
    for (int row = 0; row < kRows; ++row) expect(row * kWidth + edges[other], width, row * width, other + 1);
  }

  communicator.all_reduce(sent);
  read(sent);
  expect(0, kValues, 0, ranks * (ranks + 1) / 2);
  return wrong == 0;
}

bool carries_data(std::span<Device* const> devices, const Communicators& communicators) {
  std::vector<std::future<bool>> checks;
  checks.reserve(devices.size());
  for (std::size_t rank = 0; rank < devices.size(); ++rank) {
    checks.push_back(std::async(std::launch::async, [&device = *devices[rank], &own = *communicators.ranks[rank]] {
      try {
        const std::unique_ptr<Fence> fence = device.create_fence();
        return carries_data(device, own, [&] {
          fence->record();
          fence->wait();
        });
      } catch (const std::exception& error) {
        own.abort(error.what());
        throw;
      }
    }));
  }
  bool carries = true;
  for (std::future<bool>& check : checks) carries = check.get() && carries;
  return carries;
}

Communicators join_by_first(const std::vector<Transport>& transports) {
  std::string failures;
  for (const Transport& transport : transports) {
    try {
      Communicators joined = transport.join();
      if (!failures.empty()) {
        joined.warning =
            concat(failures, " Until then the GPUs exchange their sums ", transport.description, ", which is slower.");
      }
      return joined;
    } catch (const DeviceError& error) {
      failures += concat(failures.empty() ? "" : " ", error.what());
    }
  }
  throw DeviceError(failures);
}

}  // namespace tailrace::cuda
