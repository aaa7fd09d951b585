#include "cuda/attention/heads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 128;

/// A block takes one row.
template <typename T, int kHeadSize>
__global__ void __launch_bounds__(kThreads) write_cache_kernel(const __grid_constant__ AttentionCall call) {
  using Head = Heads<T, kHeadSize>;
  const Head heads{call};
  let_next_kernel_start();
  const int row = call.batch.decode_count + blockIdx.x;
  const BatchSequence sequence = call.batch.sequences[call.batch.rows[row].sequence];
  const int place = sequence.length - sequence.rows + row - sequence.first_row;
  const int page = sequence.length == 0 ? 0 : call.batch.pages[sequence.first_page + place / kPageTokens];
  wait_for_inputs();
  if (sequence.length == 0) return;

  const int vector = threadIdx.x % Head::kVectors;
  for (int kv_head = threadIdx.x / Head::kVectors; kv_head < call.shape.kv_heads;
       kv_head += kThreads / Head::kVectors) {
    const uint4 value = heads.load(row, heads.value_head(kv_head), vector);
    const uint4 key = heads.load_turned(row, heads.key_head(kv_head), vector);
    uint4* keys = reinterpret_cast<uint4*>(heads.keys(page, kv_head)) + vector;
    uint4* values = keys + kPageTokens * Head::kVectors;
    keys[place % kPageTokens * Head::kVectors] = key;
    values[place % kPageTokens * Head::kVectors] = value;
    if (place != sequence.length - 1) continue;
    // Whole pages are multiplied, and a stale NaN would survive its weight of zero.
    for (int unused = place % kPageTokens + 1; unused < kPageTokens; ++unused) values[unused * Head::kVectors] = {};
  }
}

}  // namespace

void write_prefill_cache(Launcher& launcher, const AttentionCall& call) {
  with_heads(call.shape.compute_type, call.shape.head_size, [&]<typename T, typename HeadSize>(T, HeadSize) {
    launcher.launch(write_cache_kernel<T, HeadSize::value>,
                    {dim3(call.batch.row_count - call.batch.decode_count), kThreads}, call);
  });
}

}  // namespace tailrace::cuda
