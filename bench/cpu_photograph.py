"""Times SmolVLM's answer about one photograph on the CPU, in turn with transformers at the same number of threads.

Both sides go from the file to the same number of tokens, greedily. Nothing is kept from one answer for the next.
Figures are medians over the rounds.

    cpu_photograph.py PHOTO [--dtypes float32 bfloat16]
"""

import argparse
import functools
import statistics
import time
from pathlib import Path

import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tailrace import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, _core, pipeline

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image in one sentence."
# Seconds, prompt tokens and the text.
Answer = tuple[float, int, str]


def our_answer(photograph: Path, tokens: int) -> Answer:
    # A new engine has seen no tile.
    with pipeline(
        MODEL, TurbomindEngineConfig(device="cpu"), log_level="ERROR", speculative_config=SpeculativeConfig("none")
    ) as pipe:
        start = time.perf_counter()
        reply = pipe((QUESTION, str(photograph)), GenerationConfig(min_new_tokens=tokens, max_new_tokens=tokens))
        return time.perf_counter() - start, reply.input_token_len, reply.text


@torch.inference_mode()
def their_answer(processor, network, photograph: Path, tokens: int) -> Answer:
    start = time.perf_counter()
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=text, images=[[Image.open(photograph).convert("RGB")]], return_tensors="pt")
    output = network.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
    prompt_tokens = inputs.input_ids.shape[1]
    return time.perf_counter() - start, prompt_tokens, processor.decode(output[0, prompt_tokens:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", type=Path)
    parser.add_argument("--dtypes", nargs="+", choices=("float32", "bfloat16"), default=["float32", "bfloat16"])
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(_core.default_thread_count())
    words = transformers.AutoTokenizer.from_pretrained(MODEL)
    images = Idefics3ImageProcessorPil.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(images, words, image_seq_len=64, chat_template=words.chat_template)
    engines = {"tailrace": our_answer}
    for dtype in options.dtypes:
        network = transformers.Idefics3ForConditionalGeneration.from_pretrained(MODEL, dtype=dtype)
        engines[f"transformers, {dtype}"] = functools.partial(their_answer, processor, network)

    rounds = [
        [answer(options.photograph, options.tokens) for answer in engines.values()] for _ in range(options.rounds)
    ]
    ours = statistics.median(answers[0][0] for answers in rounds)
    for name, answers in zip(engines, zip(*rounds, strict=True), strict=True):
        seconds, (_, prompt_tokens, text) = statistics.median(answer[0] for answer in answers), answers[0]
        print(f"{name:24}{seconds:6.2f} s {seconds / ours:5.2f}x   {prompt_tokens} prompt tokens: {text!r}")


if __name__ == "__main__":
    main()
