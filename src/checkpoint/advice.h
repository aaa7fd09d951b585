#pragma once

#include <string_view>

// Advice that many messages end with.
namespace tailrace {

inline constexpr std::string_view kFormatsRun =
    "Tailrace runs safetensors and PyTorch .bin files in float16, bfloat16 or float32; 4-bit AWQ (the GEMM layout), "
    "GPTQ or compressed-tensors, in groups of a multiple of 32; MXFP4 and NVFP4; and FP8 (E4M3) or symmetric int8, by "
    "block, row or tensor";

inline constexpr std::string_view kDownloadWhole = "Download it again, and check that the disk is not full";

inline constexpr std::string_view kSaveAsSafetensors =
    "If you trust the file, load the model with transformers and call save_pretrained(), which writes safetensors";

inline constexpr std::string_view kCheckConfig = "Check that the config and the weights come from the same model";

}  // namespace tailrace
