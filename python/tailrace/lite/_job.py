"""One run of the quantiser: the checks, calibration, the layers, and trying the result."""

import dataclasses
import hashlib
import math
import os
import time
from pathlib import Path
from typing import Any

from tailrace import _core
from tailrace._engine_config import DTYPES
from tailrace._loading.hub import model_folder
from tailrace._loading.loading import engine_options
from tailrace._loading.progress import Progress, duration
from tailrace._log import logger, notice, tell
from tailrace._options import BOOLEAN, TEXT, Options, Rule, integer, one_of, option
from tailrace._version import __version__
from tailrace.lite import _comparison, _other_files
from tailrace.lite._documents import read_documents
from tailrace.lite._own_text import sample_text
from tailrace.lite._running import Hardware, loaded, pictures_of, request_for
from tailrace.lite._samples import Sampler
from tailrace.lite._work_folder import WorkFolder, read_json, write_json
from tailrace.text.prompts import TEXT_ONLY, PromptEncoder
from tailrace.text.template_config import choose_template
from tailrace.text.vocabulary import load_vocabulary
from tailrace.vision.reader import ImageReader
from tailrace.vision.tiling import tiling_for

_PATH = Rule(lambda value: isinstance(value, (str, os.PathLike)) and os.fspath(value) != "", "a path")
# For the files' headers, the index and the calibration text.
_SPARE_BYTES = 2**24
# Four bits usually cost a fifth of this or less.
_POOR_KL = 0.5
_FEW_TOKENS = 2048


@dataclasses.dataclass(kw_only=True)
class Settings(Options):
    model: str | os.PathLike[str]
    work_dir: str | os.PathLike[str] = option("./work_dir", _PATH)
    # "unrounded" only scales the weights, which shows that scaling alone changes nothing.
    format: str = option("awq", one_of("awq", "gptq", "unrounded"))
    calib_dataset: str | os.PathLike[str] | None = option(None, _PATH)
    calib_samples: int = option(64, integer(0, 2**16))
    calib_seqlen: int = option(256, integer(2))
    w_bits: int = option(4, Rule(lambda value: value == 4, "4, the only width that Tailrace writes and runs"))
    w_group_size: int = option(128, one_of(32, 64, 128))
    w_sym: bool = option(False, BOOLEAN)
    dtype: str = option("auto", one_of(*DTYPES))
    revision: str | None = option(None, TEXT)
    download_dir: str | os.PathLike[str] | None = option(None, _PATH)
    overwrite: bool = option(False, BOOLEAN)


@dataclasses.dataclass
class Outcome:
    folder: Path
    samples: list[list[int]]  # Calibrated on.
    comparison: _comparison.Comparison
    seconds: float

    def __str__(self) -> str:
        size = sum(file.stat().st_size for file in self.folder.glob("*.safetensors"))
        return f"{self.comparison}\nwritten: {self.folder}, {size / 1e6:,.0f} MB, in {duration(self.seconds)}"


def quantize(settings: Settings, hardware: Hardware) -> Outcome:
    started = time.monotonic()
    places: dict[str, Any] = {"download_dir": settings.download_dir, "revision": settings.revision}
    folder = WorkFolder(_expanded(settings.work_dir), bool(settings.overwrite))
    source = model_folder(settings.model, weights=True, other_files=_other_files.wanted_files, **places)
    job = _open(source, settings, hardware)
    hardware = hardware.settled(job.is_on_cpu)
    copied_bytes = sum((source / name).stat().st_size for name in _other_files.files_to_copy(source))
    dataset = None if settings.calib_dataset is None else _expanded(settings.calib_dataset)
    folder.check(source, dataset, job.output_bytes + copied_bytes + _SPARE_BYTES)
    given = _given_samples(job, source, settings)

    recipe = {name: getattr(settings, name) for name in ("format", "w_group_size", "w_sym", "dtype")}
    recipe |= {"calib_samples": settings.calib_samples, "calib_seqlen": settings.calib_seqlen, "tailrace": __version__}
    with folder.claimed(recipe | {"source": _fingerprint(source), "samples": _digest(given)}) as finished:
        if finished:
            del job
            comparison = _comparison.compare(source, folder.path, hardware, dtypes=(settings.dtype, "auto"))
            return Outcome(folder.path, given or [], comparison, time.monotonic() - started)
        samples = _own_samples(source, folder, settings, hardware) if given is None else given
        _quantize_layers(job, samples, folder)
        _other_files.write_other_files(
            source, folder.draft, job.family, job.kept_modules, settings.format, settings.w_group_size, settings.dtype
        )
        del job  # With its memory on the GPU.
        comparison = _try_out(source, folder, settings, hardware)
        figures = {name: getattr(comparison, name) for name in ("mean_kl", "top1_agreement")}
        folder.publish(recipe | {"calib_dataset": dataset and dataset.name} | figures)
    _other_files.tell_what_is_left(source, folder.path)
    return Outcome(folder.path, samples, comparison, time.monotonic() - started)


def _expanded(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))


def _open(source: Path, settings: Settings, hardware: Hardware) -> _core.QuantizationJob:
    options = engine_options(hardware.config(dtype=settings.dtype))
    job = _core.QuantizationJob(str(source), options, settings.format, int(settings.w_group_size), bool(settings.w_sym))
    if settings.calib_seqlen > job.context_limit:
        raise _core.InvalidArgumentError(
            f"--calib-seqlen is {settings.calib_seqlen}, but the model takes {job.context_limit} tokens; lower it"
        )
    if settings.calib_dataset is not None and settings.calib_samples == 0:
        raise _core.InvalidArgumentError("--calib-samples is 0, so --calib-dataset would go unused; remove one of them")
    tell(job.notices, job.warnings)
    if settings.w_group_size != 128:
        notice(f"Tailrace runs groups of {settings.w_group_size}, but LMDeploy's TurboMind needs groups of 128")
    return job


def _given_samples(job: _core.QuantizationJob, source: Path, settings: Settings) -> list[list[int]] | None:
    """None if the model is to sample its own."""
    vocabulary = load_vocabulary(source)  # A broken tokenizer is better found now than after the last layer.
    if settings.calib_dataset is None:
        job.check_room(settings.calib_samples * settings.calib_seqlen)
        return None if settings.calib_samples else []
    documents, vision = read_documents(settings.calib_dataset), job.vision
    longest = job.context_limit
    images = vision and ImageReader(tiling_for(job.family, job.variant, vision, source, longest), longest)
    encoder = PromptEncoder(vocabulary, choose_template(None, job.family, vocabulary, job.variant), images or TEXT_ONLY)
    sampler = Sampler(vocabulary, encoder, vision, lambda sample: job.check(request_for(sample)), job.check_room)
    samples = sampler.samples(documents, settings.calib_samples, settings.calib_seqlen)
    tokens = sum(map(len, samples))
    notice(f"calibrating on {tokens:,} tokens of {settings.calib_dataset}, in {len(samples)} samples")
    if tokens < _FEW_TOKENS:
        logger.warning("so few tokens calibrate poorly; give more, or leave --calib-dataset out")
    return samples


def _fingerprint(source: Path) -> list[list[Any]]:
    files = sorted(file for file in source.iterdir() if file.name.endswith((".safetensors", ".bin", "config.json")))
    return [[str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns] for file in files if file.is_file()]


def _digest(samples: list[list[int]] | None) -> str:
    digest = hashlib.sha256(repr(samples).encode())
    for sample in samples or ():
        for _, picture in pictures_of(sample):
            digest.update(picture.tobytes())
    return digest.hexdigest()


def _own_samples(source: Path, folder: WorkFolder, settings: Settings, hardware: Hardware) -> list[list[int]]:
    path, count, length = folder.unfinished / "samples.json", settings.calib_samples, settings.calib_seqlen
    samples: list[list[int]] | None = read_json(path)
    if samples is None:
        with loaded(source, hardware, count, length, dtype=settings.dtype, language_model_only=True) as runner:
            samples = sample_text(runner, "calibration", count, length)
        write_json(path, samples, indent=None)
    return samples


def _quantize_layers(job: _core.QuantizationJob, samples: list[list[int]], folder: WorkFolder) -> None:
    if finished := len(list(folder.draft.glob("*.safetensors"))):
        notice(f"resuming after layer {min(finished, job.layers)} of {job.layers}")
    with Progress("quantising", job.layers, "layers") as progress:

        def layer_done(layers: int, resumed: bool) -> None:
            (progress.skip_to if resumed else progress.update)(layers)

        job.run([request_for(sample) for sample in samples], str(folder.draft), layer_done)


def _try_out(source: Path, folder: WorkFolder, settings: Settings, hardware: Hardware) -> _comparison.Comparison:
    """The result is loaded as a user would load it, with no type named."""
    try:
        comparison = _comparison.compare(source, folder.draft, hardware, dtypes=(settings.dtype, "auto"))
    except _core.TailraceError as error:
        overflow = " If float16 overflows in this model, add --dtype bfloat16." * (settings.dtype != "bfloat16")
        raise type(error)(f"the result failed its check, and stays in {folder.draft}: {error}{overflow}") from error
    kl, failed = comparison.mean_kl, f"the result failed its check, and stays in {folder.draft}"
    if not math.isfinite(kl):
        raise _core.TailraceError(f"{failed}: its predictions, or the original's, are not finite; try --dtype bfloat16")
    if kl > _POOR_KL:
        advice = "try a smaller --w-group-size, or more --calib-samples"
        earlier = folder.earlier_record()
        if earlier is not None and not (isinstance(known := earlier.get("mean_kl"), float) and kl <= known):
            raise _core.TailraceError(
                f"{failed}: its mean KL is {kl:.2f}, too poor to replace the earlier result; {advice}, or name another "
                "--work-dir"
            )
        logger.warning("the result is far from the original; %s", advice)
    return comparison
