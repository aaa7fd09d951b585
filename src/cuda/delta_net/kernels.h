// The gated delta net's kernels. Decoding goes token by token, and prompts go in chunks on tensor cores.
//
// In a chunk, let G_i be the sum of the logarithms of the decays up to token i, and g_ij = exp(G_i - G_j). Let L have
// k_i . k_j below its diagonal. Two lower triangular matrices need no state, so all the chunks find them at once:
//   T_ij = g_ij * inverse(I + diag(beta) L)_ij * beta_j,   P_ij = g_ij * q_i . k_j.
// One block for each head then walks the chunks in order, with S in registers:
//   D = T (V - exp(G) K S),   O = exp(G) Q S + P D,   S = exp(G_last) S + K^T (g_last D).
#pragma once

#include <vector_types.h>

#include "cuda/runtime.h"
#include "cuda/sizes/delta_net_scratch.h"

namespace tailrace::cuda {

struct DeltaNetCall {
  Rows qkvz;
  Rows gates;
  Batch batch;
  StatePool states;
  DeltaNetLayer layer;
  Rows output;
  DeltaNetScratch scratch;
  const float4* filter;
  const float* a_log;
  const float* dt_bias;
  const float4* norm;
};

/// The batch's first `sequences`, token by token. Only those that decode get their rings written.
void run_recurrently(Launcher& launcher, const DeltaNetCall& call, int sequences);
/// Folds into the prompts' matrices any tokens that they deferred while they had one row a step.
void catch_up_prompts(Launcher& launcher, const DeltaNetCall& call);
/// Fills the prompts' rows of the scratch, and leaves their filtered values in `output`.
void prepare_chunks(Launcher& launcher, const DeltaNetCall& call);
void walk_chunks_sm80(Launcher& launcher, const DeltaNetCall& call);
void walk_chunks_sm90(Launcher& launcher, const DeltaNetCall& call);
/// A prompt's last rows may take the very places in the ring that its first ones read, so this comes last.
void save_prompt_inputs(Launcher& launcher, const DeltaNetCall& call);

}  // namespace tailrace::cuda
