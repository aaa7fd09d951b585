#include "ops/rig.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/half.h"
#include "cpu/cpu_device.h"
#include "cuda/cuda_device.h"
#include "ops/stored.h"

namespace tailrace::ops {
namespace {

const std::vector<std::byte>& guard_bytes() {
  static const std::vector<std::byte> bytes(1024, std::byte{0xa5});
  return bytes;
}

/// Devices are slow to create, so tests share them; they must go before the CUDA runtime does.
class SharedRigs final : public testing::Environment {
 public:
  static std::map<std::string, std::unique_ptr<Rig>>& by_name() {
    static std::map<std::string, std::unique_ptr<Rig>> rigs;
    return rigs;
  }
  void TearDown() override { by_name().clear(); }
};

[[maybe_unused]] testing::Environment* const kSharedRigs = testing::AddGlobalTestEnvironment(new SharedRigs);

Rig& shared_rig(const Target& target, int gpu = 0) {
  std::unique_ptr<Rig>& rig = SharedRigs::by_name()[target.name()];
  if (!rig) {
    rig = std::make_unique<Rig>(target.cuda ? cuda::create_device(gpu, target.path, {})
                                            : cpu::create_device(target.path, 0));
  }
  return *rig;
}

}  // namespace

void HostBatch::add(int row_count, int length, const std::vector<std::int32_t>& own_pages, int first_position) {
  const auto sequence = static_cast<std::int32_t>(sequences.size());
  sequences.push_back({.first_row = static_cast<std::int32_t>(rows.size()),
                       .rows = row_count,
                       .length = length,
                       .first_block = length == 0 ? 0 : static_cast<std::int32_t>(pages.size()) / page_columns});
  pages.insert(pages.end(), own_pages.begin(),
               own_pages.begin() + std::ptrdiff_t{page_columns} * ceil_div(length, kPageTokens));
  for (int token = length - row_count; token < length; ++token) {
    rows.push_back({.position = first_position + std::max(token, 0), .sequence = sequence});
  }
}

Needs small_needs(int rows, DType compute_type) {
  return {.rows = rows,
          .sequences = 1,
          .sample_rows = 1,
          .vocabulary = 8,
          .attention = {.layers = 1, .query_heads = 1, .kv_heads = 1, .head_dim = 64, .compute_type = compute_type},
          .matrices = {}};
}

std::vector<DType> Rig::compute_types() const {
  if (device_->activation_type(DType::f16) == device_->activation_type(DType::bf16)) return {DType::f16};
  return {DType::f16, DType::bf16};
}

void Rig::finish() {
  fence_->record();
  fence_->wait();
}

void Rig::write_bytes(std::byte* destination, const void* source, std::size_t bytes) {
  if (bytes > 0) device_->upload(destination, source, bytes);
  finish();
}

void Rig::read_bytes(void* destination, const Tensor& tensor) {
  std::vector<std::byte> guard = guard_bytes();
  if (tensor.bytes > 0) device_->download(destination, tensor.memory.get(), tensor.bytes);
  if (tensor.guarded) device_->download(guard.data(), tensor.memory.get() + tensor.bytes, guard.size());
  finish();
  EXPECT_TRUE(guard == guard_bytes()) << "wrote past the end of " << tensor.bytes << " bytes (" << tensor.rows.count
                                      << " rows of " << tensor.rows.width << ")";
}

Tensor Rig::create(const void* contents, std::size_t bytes, bool guarded) {
  const std::size_t guard_size = guarded ? guard_bytes().size() : 0;
  Tensor tensor{device_->allocate(std::max<std::size_t>(bytes + guard_size, 1)), bytes, guarded, {}};
  write_bytes(tensor.memory.get(), contents, bytes);
  write_bytes(tensor.memory.get() + bytes, guard_bytes().data(), guard_size);
  return tensor;
}

Tensor Rig::create(const Table& table, DType type, int rows, bool guarded) {
  Rows view{nullptr, type, rows < 0 ? table.rows : rows, table.width};
  std::vector<std::byte> bytes(view.bytes());
  const std::size_t distinct = std::min(table.values.size(), bytes.size() / size_of(type));
  for (std::size_t i = 0; i < distinct; ++i) store_float(bytes.data(), type, i, table.values[i]);
  for (std::size_t filled = distinct * size_of(type); filled < bytes.size(); filled *= 2) {
    std::copy_n(bytes.data(), std::min(filled, bytes.size() - filled), bytes.data() + filled);
  }
  Tensor tensor = create(bytes.data(), bytes.size(), guarded);
  view.data = tensor.memory.get();
  tensor.rows = view;
  return tensor;
}

Tensor Rig::output(int rows, int width, DType type) { return output(Table(1, width, NAN), type, rows); }

Table Rig::read(const Tensor& tensor) {
  const std::vector<std::byte> bytes = read_as<std::byte>(tensor);
  Table table(tensor.rows.count, tensor.rows.width);
  for (std::size_t i = 0; i < table.values.size(); ++i) table.values[i] = load_float(bytes.data(), tensor.rows.type, i);
  return table;
}

DeviceBatch Rig::upload(const HostBatch& batch) {
  DeviceBatch uploaded{{}, input(batch.rows), input(batch.sequences), input(batch.pages)};
  const auto first_prefill =
      std::find_if(batch.sequences.begin(), batch.sequences.end(),
                   [&](const BatchSequence& sequence) { return sequence.rows > batch.decode_width; });
  uploaded.batch.row_count = static_cast<int>(batch.rows.size());
  uploaded.batch.sequence_count = static_cast<int>(batch.sequences.size());
  uploaded.batch.decode_count = static_cast<int>(first_prefill - batch.sequences.begin());
  uploaded.batch.rows = uploaded.rows.as<BatchRow>();
  uploaded.batch.sequences = uploaded.sequences.as<BatchSequence>();
  uploaded.batch.pages = uploaded.pages.as<std::int32_t>();
  uploaded.batch.page_columns = batch.page_columns;
  uploaded.batch.decode_width = batch.decode_width;
  return uploaded;
}

DeviceRope Rig::upload_rope(RopePairing pairing, int dimensions) {
  std::vector<float> frequencies(dimensions / 2);
  for (int pair = 0; pair < dimensions / 2; ++pair) {
    frequencies[pair] = static_cast<float>(std::pow(10000.0, -2.0 * pair / dimensions));
  }
  const Tensor uploaded = input(frequencies);
  return {{pairing, dimensions, uploaded.as<float>()}, uploaded};
}

std::shared_ptr<const Matrix> Rig::load(const MatrixSource& source, DType compute_type) {
  const std::unique_ptr<WeightLoader> loader = device_->create_loader();
  std::shared_ptr<const Matrix> matrix = loader->add_matrix(source, compute_type);
  loader->load([](std::uint64_t, std::uint64_t) {});
  return matrix;
}

std::shared_ptr<const Vector> Rig::load_vector(const Table& values, DType stored_type) {
  const std::unique_ptr<WeightLoader> loader = device_->create_loader();
  std::shared_ptr<const Vector> vector = loader->add_vector(store(values, stored_type));
  loader->load([](std::uint64_t, std::uint64_t) {});
  return vector;
}

Norm Rig::load_norm(const TableNorm& norm, DType stored_type) {
  return {load_vector(norm.weights, stored_type), TableNorm::kEpsilon,
          norm.is_layer_norm() ? load_vector(norm.biases, stored_type) : nullptr};
}

Rig& oracle() { return shared_rig({false, "plain"}); }

void OpTest::SetUp() {
  const Target& target = GetParam();
  if (!target.cuda) {
    rig_ = &shared_rig(target);
    return;
  }
  static const cuda::Survey survey = cuda::survey({});
  std::string problems = survey.problem;
  for (const cuda::Gpu& gpu : survey.gpus) {
    if (gpu.problem.empty() && std::count(gpu.kernel_paths.begin(), gpu.kernel_paths.end(), target.path) > 0) {
      rig_ = &shared_rig(target, gpu.index);
      return;
    }
    problems += gpu.problem;
  }
  GTEST_SKIP() << "No GPU here runs the " << target.path << " kernels. " << problems;
}

Rig rig_with_other_threads(const Target& target) {
  return Rig(cpu::create_device(target.path, cpu::default_thread_count() == 5 ? 1 : 5));
}

std::vector<Target> all_targets() {
  std::vector<Target> targets{{true, "sm80"}, {true, "sm90"}};
  for (const std::string& path : cpu::kernel_paths()) targets.push_back({false, path});
  return targets;
}

}  // namespace tailrace::ops
