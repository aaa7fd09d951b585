#include "cuda/delta_net/delta_net.h"

#include "cuda/delta_net/kernels.h"
#include "cuda/sizes/packed.h"

namespace tailrace::cuda {

void delta_net(Launcher& launcher, const DeltaNetScratch& scratch, const Rows& qkvz, const Rows& gates,
               const Batch& batch, const StatePool& states, const DeltaNetLayer& layer, const Rows& output) {
  // A chunk costs as much as this many tokens one by one.
  constexpr int kLeastChunkRows = 24;
  const DeltaNetCall call{qkvz,
                          gates,
                          batch,
                          states,
                          layer,
                          output,
                          scratch,
                          quads_of(layer.filter),
                          values_of(layer.a_log),
                          values_of(layer.dt_bias),
                          quads_of(layer.norm)};
  const int prompts = batch.sequence_count - batch.decode_count;
  const bool takes_chunks =
      prompts > 0 && scratch.mixers.count > 0 && batch.row_count - batch.decode_count >= kLeastChunkRows * prompts;
  const int one_by_one = takes_chunks ? batch.decode_count : batch.sequence_count;
  if (one_by_one > 0) run_recurrently(launcher, call, one_by_one);
  if (takes_chunks) {
    catch_up_prompts(launcher, call);
    prepare_chunks(launcher, call);
    (launcher.limits().hopper ? walk_chunks_sm90 : walk_chunks_sm80)(launcher, call);
  }
  if (prompts > 0) save_prompt_inputs(launcher, call);
}

}  // namespace tailrace::cuda
