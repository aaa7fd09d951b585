"""Quick runs of the quantiser."""

from tailrace.lite._job import Settings, quantize
from tailrace.lite._running import Hardware


def quantized(source, folder, device="cpu", **settings):
    settings = {"calib_samples": 16, "calib_seqlen": 64} | settings
    return quantize(Settings(model=source, work_dir=folder, **settings), Hardware.named(device, None))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}
