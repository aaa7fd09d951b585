"""Times workloads.py's workloads on one engine: with no adapter, then with each request taking the next of several.

The adapters are random, and on all seven linears of a checkpoint from random_awq.py.

    adapters.py FOLDER [--adapters 8] [--rank 16] [--only NAME ...] [--set KEY=JSON ...]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import tailrace
from workloads import PIPELINE_DEFAULTS, Generate, read_settings, workloads


def write_adapter(folder: Path, model: Path, rank: int, seed: int) -> Path:
    config = json.loads((model / "config.json").read_text())
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = {"self_attn.q_proj": (hidden, hidden), "self_attn.o_proj": (hidden, hidden)}
    shapes |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    shapes |= {"mlp.gate_proj": (ffn, hidden), "mlp.up_proj": (ffn, hidden), "mlp.down_proj": (hidden, ffn)}
    generator = np.random.default_rng(seed)
    tensors = {}
    for name, (outputs, inputs) in shapes.items():
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            weight = (generator.standard_normal(shape, np.float32) * 0.3 * shape[1] ** -0.5).astype(np.float16)
            for layer in range(config["num_hidden_layers"]):
                tensors[f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight"] = weight
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def taking_turns(pipe: tailrace.Pipeline, names: list[str]) -> Generate:
    def generate(prompts: list[str], lengths: list[int]) -> list[tuple[int, int]]:
        configs = [tailrace.GenerationConfig(max_new_tokens=length, ignore_eos=True) for length in lengths]
        chosen = [names[index % len(names)] for index in range(len(prompts))]
        replies = pipe(prompts, configs, do_preprocess=False, adapter_name=chosen)
        return [(reply.input_token_len, reply.generate_token_len) for reply in replies]

    return generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--only", nargs="+", default=["decode_16x64", "decode_64x64", "mix"], metavar="NAME")
    parser.add_argument("--set", nargs="+", default=[], help="engine settings")
    arguments = parser.parse_args()
    settings = PIPELINE_DEFAULTS | read_settings(arguments.set)
    with tempfile.TemporaryDirectory() as scratch:
        names = [f"adapter-{number}" for number in range(arguments.adapters)]
        adapters = {
            name: write_adapter(Path(scratch, name), arguments.folder, arguments.rank, seed)
            for seed, name in enumerate(names)
        }
        config = tailrace.TurbomindEngineConfig(adapters=adapters, **settings)
        with tailrace.pipeline(arguments.folder, config, speculative_config=tailrace.SpeculativeConfig("none")) as pipe:
            plain, adapted = workloads(taking_turns(pipe, [""])), workloads(taking_turns(pipe, names))
            print("| Workload | No adapter, tokens/s | Adapters, tokens/s | Added time |\n|---|---|---|---|")
            for name in arguments.only:
                without, with_them = plain[name](), adapted[name]()
                print(f"| {name} | {without:,.0f} | {with_them:,.0f} | {without / with_them - 1:.1%} |", flush=True)


if __name__ == "__main__":
    main()
