"""Measures what a GPU's shortcuts cost on a real model in 4 bits: `activations="fp8"`, and the shortlisted head.

The KL is from the original model under transformers in f32, so it includes the loss of the 4-bit weights.

    tailrace quantize ORIGINAL --work-dir QUANTIZED --w-group-size 64
    card_accuracy.py ORIGINAL QUANTIZED [--tokens 2048] [--text FILE ...]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from cpu_accuracy import report_shortlist
from quantize import held_out_texts
from tailrace import GenerationConfig, Tokenizer, TurbomindEngineConfig, pipeline


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original", help="a folder or Hub id")
    parser.add_argument("quantized", help="a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--text", type=Path, nargs="+", default=[], help="default: technical prose and licences")
    options = parser.parse_args()
    # The engine's own, since transformers cuts some texts differently from the checkpoint's tokenizer.json.
    tokenizer = Tokenizer(options.quantized)
    texts = {
        name: tokenizer.decode(tokenizer.encode(text[: 16 * options.tokens])[: options.tokens])
        for name, text in held_out_texts(options.text).items()
    }
    network = AutoModelForCausalLM.from_pretrained(options.original, dtype=torch.float32).cuda()
    exact = {
        name: network(torch.tensor([tokenizer.encode(text)]).cuda()).logits[0].log_softmax(-1)
        for name, text in texts.items()
    }
    for activations in ("auto", "fp8"):
        config = TurbomindEngineConfig(device="cuda", activations=activations, cache_max_entry_count=256)
        with pipeline(options.quantized, config, log_level="ERROR") as pipe:
            for name, text in texts.items():
                reply = pipe(text, GenerationConfig(max_new_tokens=1, output_logits="all"), do_preprocess=False)
                divergence = (exact[name].exp() * (exact[name] - reply.logits.cuda().log_softmax(-1))).sum(-1)
                print(f"activations={activations}, {name}: mean KL {divergence.mean():.4f}", flush=True)
            if activations == "auto":
                report_shortlist(pipe, text)


if __name__ == "__main__":
    main()
