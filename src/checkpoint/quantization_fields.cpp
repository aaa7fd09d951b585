#include "checkpoint/quantization_fields.h"

#include <string_view>

#include "checkpoint/word_list.h"

namespace tailrace {
namespace {

constexpr std::string_view kHarmlessFields =
    // Which linears are quantised, and how. Each one's tensors tell.
    " exclude_modules block_name_to_quantize ignore ignored_layers is_checkpoint_fp8_serialized lm_head "
    "modules_in_block_to_quantize"
    " modules_to_convert modules_to_not_convert quant_block_list quantization_status scale_dtype sym targets"
    " to_quant_block_names weight_per_tensor weight_scale_method zero_point zp_dtype"
    // How the weights were chosen.
    " act_group_aware actorder amp batch_size cache_block_outputs calibration_data_device damp_auto_increment"
    " damp_percent dataset desc_act enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fallback foem "
    "gptaq"
    " gradient_accumulate_steps hessian iters low_gpu_mem_usage lr minmax_lr mock_quantization model_seqlen"
    " module_name_preceding_first_block mse nsamples observer observer_kwargs offload_to_disk offload_to_disk_path"
    " pack_impl pad_token_id seqlen static_groups tokenizer train_bs true_sequential v2 v2_alpha v2_memory_device"
    " enable_alg_ext enable_full_range enable_torch_compile failsafe hyb_act n_samples use_quant_input"
    // Which kernels another engine takes.
    " backend dequantize device disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length "
    "modules_to_fuse"
    " run_compressed runtime_format use_cuda_fp16 use_exllama use_optimized_inference"
    // How it rounds activations and its KV cache, which we keep more exact.
    " act_data_type act_dynamic act_group_size act_per_tensor act_sym static_attention_dtype"
    " static_attention_granularity static_kv_granularity kv_cache_quantized_layers kv_cache_schema_version"
    " kv_cache_deployment_supported"
    // Notes.
    " autoround_version global_compression_ratio meta model_file_base_name model_name_or_path provider"
    " producer transformers_version version ";

}  // namespace

void reject_unknown_fields(const Config& fields) {
  for (const std::string& key : fields.keys()) {
    if (fields.was_consulted(key) || fields.is_off(key) || is_among(kHarmlessFields, key)) continue;
    fields.reject(key,
                  "Tailrace does not know this field, and it may change what the weights mean. If it does not, remove "
                  "it from the file; for config.json, setting it to None in hf_overrides does the same");
  }
}

}  // namespace tailrace
