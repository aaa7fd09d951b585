#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/thread_pool.h"
#include "cpu/adapters.h"
#include "cpu/drafting.h"
#include "cpu/encoder_ops.h"
#include "cpu/experts.h"
#include "cpu/grid_ops.h"
#include "cpu/residual.h"
#include "cpu/row_norm.h"
#include "cpu/sampler.h"
#include "cpu/scratch.h"
#include "device/device.h"

namespace tailrace::cpu {

/// All that the CPU's kernel paths share. Every call has done its work when it returns, and all rows are f32.
class HostDevice : public Device, protected HostDraftOps {
 public:
  HostDevice(std::string kernel_path, int threads, SummarizeLogits summarize_logits);

  std::string description() const override;
  DeviceTraits traits() const override;
  std::size_t free_bytes() const override;
  DType activation_type(DType /*compute_type*/) const override { return DType::f32; }

  Buffer allocate(std::size_t bytes) override;
  Buffer allocate_staging(std::size_t bytes) override { return allocate(bytes); }
  std::unique_ptr<Fence> create_fence() override;
  std::unique_ptr<Algebra> create_algebra() override;
  std::size_t page_bytes(const AttentionShape& shape) const override;
  std::unique_ptr<KvCache> create_cache(const AttentionShape& shape, int pages) override;
  std::unique_ptr<PageCopier> create_page_copier(std::size_t host_bytes) override;
  std::size_t workspace_bytes(const Needs& needs) const override;
  void reserve(const Needs& needs) override;

  void upload(void* device_memory, const void* host_memory, std::size_t bytes) override;
  void download(void* host_memory, const void* device_memory, std::size_t bytes) override;

  int padded_decode_count(int count) const override { return count; }
  void run_graph(std::uint64_t /*key*/, const std::function<void()>& enqueue) override { enqueue(); }

  AdapterOps& adapter_ops() override { return adapters_; }
  EncoderOps& encoder_ops() override { return encoder_ops_; }
  DraftOps& draft_ops() override { return *this; }
  ExpertOps& expert_ops() override { return experts_; }
  GridOps& grid_ops() override { return grid_ops_; }
  ResidualOps& residual_ops() override { return residual_ops_; }

  void begin_step(const Batch& batch, const SlotStep& step) override;
  void embed(const Matrix& table, int first_token, const Batch& batch, const Rows& residual) override;
  void gather_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override;
  void scatter_rows(const Rows& input, const std::int32_t* indices, const Rows& output) override;
  void normalize(const Rows& input, const Norm& norm, const Rows& output) override;
  void normalize_columns(const Rows& rows, int first_column, int columns, const Norm& norm) override;
  void fill_rows(const Vector& vector, const Rows& rows) override;
  void embed_patches(const PatchEmbedding& embedding, const ImageTile* tiles, const Rows& residual) override;
  void gate_rows(const Rows& gates, const Rows& rows) override;
  void delta_net(const Rows& qkvz, const Rows& gates, const Batch& batch, const StatePool& states,
                 const DeltaNetLayer& layer, const Rows& output) override;
  void sample(const Rows& logits, const Batch& batch, const Sampling& sampling) override;
  void accept(const Batch& batch, const SlotStep& step) override;

 protected:
  ThreadPool& pool() final { return pool_; }
  int threads() const { return pool_.threads(); }

 private:
  /// `output` may be `input`.
  virtual void normalize_row(const float* input, const RowNorm& norm, int width, float* output) const = 0;
  /// Of one page of one KV head in one layer. Unless a path has its own layout, it holds f32 keys and values.
  virtual std::size_t head_page_bytes(const AttentionShape& shape) const {
    return sizeof(float) * 2 * kPageTokens * shape.head_dim;
  }

  std::string kernel_path_;
  SummarizeLogits summarize_logits_;
  ThreadPool pool_;
  /// One for each thread.
  std::vector<Sampler> samplers_;
  Scratch patches_;
  HostEncoderOps encoder_ops_{*this, pool_};
  HostAdapters adapters_{*this, pool_};
  HostExperts experts_{*this, pool_};
  HostResidualOps residual_ops_{pool_};
  HostGridOps grid_ops_{pool_};
};

}  // namespace tailrace::cpu
