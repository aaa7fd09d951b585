"""How far one checkpoint's predictions are from another's."""

import dataclasses
import functools
import math
import statistics
from pathlib import Path
from typing import Any

from tailrace import _core
from tailrace._generation_config import GenerationConfig
from tailrace._loading.progress import Progress
from tailrace._runtime.runner import Runner
from tailrace.lite._comparison_size import LENGTH, SAMPLES
from tailrace.lite._documents import read_documents
from tailrace.lite._own_text import sample_text
from tailrace.lite._running import Hardware, image_rows, loaded, raw_outputs, request_for
from tailrace.lite._samples import Sampler
from tailrace.text.prompts import Prompt
from tailrace.text.vocabulary import load_vocabulary
from tailrace.vision.sources import ImagePolicy

_QUESTION = "What is the capital of France?"
_REPLY_TOKENS = 24
# A prompt with one image at its least tile budget, and a reply.
_IMAGE_SESSION = 2048


@dataclasses.dataclass
class Comparison:
    text: str  # Where it came from.
    tokens: int
    mean_kl: float
    standard_error: float | None  # Among the samples, if there are several.
    top1_agreement: float
    replies: dict[str, str]  # The second model's, by what it was asked.

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" (standard error {self.standard_error:.4f})"
        return "\n".join(
            [
                *(f"reply to {asked}: {reply!r}" for asked, reply in self.replies.items()),
                f"compared on: {self.tokens:,} tokens of {self.text}",
                f"mean KL: {self.mean_kl:.4f}{error}",
                f"top-1 agreement: {self.top1_agreement:.1%}",
            ]
        )


def compare(
    first: Path,
    second: Path,
    hardware: Hardware,
    dataset: str | None = None,
    count: int = SAMPLES,
    length: int = LENGTH,
    dtypes: tuple[str, str] = ("auto", "auto"),
) -> Comparison:
    """KL(first || second). The two are loaded one after the other, so the device need hold only one."""
    _check_same_tokens(first, second)
    documents = None if dataset is None else read_documents(dataset)
    session = None if documents else length
    with loaded(first, hardware, count, session, dtype=dtypes[0], language_model_only=not documents) as runner:
        check_room = functools.partial(_check_room, vocabulary=runner.info.vocab_size)
        if documents:
            sampler = Sampler(runner.vocabulary, runner.encoder, runner.info.vision, check_room=check_room)
            samples = sampler.samples(documents, count, length)
        else:
            check_room(count * length)
            samples = sample_text(runner, "comparison", count, length)
        with Progress("scoring the first model", len(samples), "samples") as progress:
            expected = [_logits(runner, sample, progress, done) for done, sample in enumerate(samples, 1)]

    kls: list[list[float]] = []
    agreements = 0
    with loaded(second, hardware, 1, max(_IMAGE_SESSION, *map(len, samples)), dtype=dtypes[1]) as runner:
        replies = _replies(runner)
        with Progress("scoring the second model", len(samples), "samples") as progress:
            for done, (sample, wanted) in enumerate(zip(samples, expected, strict=True), 1):
                own_kls, own_agreements = _core.divergences(wanted, _logits(runner, sample, progress, done))
                kls.append(own_kls)
                agreements += own_agreements
    tokens = sum(map(len, kls))
    error = statistics.stdev(map(statistics.fmean, kls)) / math.sqrt(len(kls)) if len(kls) > 1 else None
    text = dataset or "fresh text that the first model sampled"
    return Comparison(text, tokens, sum(map(math.fsum, kls)) / tokens, error, agreements / tokens, replies)


def _check_same_tokens(first: Path, second: Path) -> None:
    own, other = (load_vocabulary(folder).codec.spellings() for folder in (first, second))
    # One of them may have had tokens added.
    if not (own.items() <= other.items() or other.items() <= own.items()):
        raise _core.InvalidArgumentError(
            f"{first} and {second} have different tokenizers, so their predictions cannot be compared; name two "
            "checkpoints of one model"
        )


def _check_room(tokens: int, vocabulary: int) -> None:
    needed, most = 4 * tokens * vocabulary, _core.available_memory()
    if needed > most:
        raise _core.OutOfMemoryError(
            f"the logits of {tokens:,} tokens take {needed / 1e9:.1f} GB, and this machine has room for "
            f"{most / 1e9:.1f} GB; lower --samples or --seqlen"
        )


def _logits(runner: Runner, sample: list[int], progress: Progress, done: int) -> Any:
    """Of the text after the last image: nothing is ever predicted from an image's own rows."""
    [output] = raw_outputs(runner, [request_for(sample, output_logits="all")])
    progress.update(done)
    images = image_rows(sample, runner.info.vision)
    return output.logits[images[-1].stop - 1 :].copy() if images else output.logits


def _replies(runner: Runner) -> dict[str, str]:
    prompts: dict[str, Prompt] = {repr(_QUESTION): _QUESTION}
    if runner.info.vision is not None:
        from PIL import Image

        image = {"type": "image", "image": Image.new("RGB", (64, 64), "red"), "max_dynamic_patch": 1}
        prompts["a red square"] = [{"role": "user", "content": [image, "What colour is this?"]}]
    configs = [GenerationConfig(max_new_tokens=_REPLY_TOKENS)] * len(prompts)
    batch = runner.prepare(
        list(prompts.values()), configs, stream=False, templated=True, variables={}, policy=ImagePolicy(trusted=True)
    )
    responses = sorted(batch.results(), key=lambda response: response.index)
    for response in responses:
        if response.finish_reason == "error":
            raise _core.TailraceError(f"{runner.folder} does not run: {response.error_message}")
    return {asked: response.text for asked, response in zip(prompts, responses, strict=True)}
