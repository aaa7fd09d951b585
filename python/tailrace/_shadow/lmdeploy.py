"""Becomes the `lmdeploy.py` that lies beside the package."""

from pathlib import Path

__file__ = str(Path(__file__).parents[2] / "lmdeploy.py")
exec(compile(Path(__file__).read_bytes(), __file__, "exec"))
