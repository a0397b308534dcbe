"""Tiny models in each weight format, shared between test processes like `tiny_model`'s."""

import hashlib
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tests.support.checkpoints import tiny_model


def quantized_model(format, family="llama", **overrides) -> Path:
    """`format` is one of `benchmarks.quantize.FORMATS`. Integer groups have 32 inputs."""
    source = tiny_model(family, **overrides)
    writers = (find_spec(f"benchmarks.{name}").origin for name in ("quantize", "rounding"))
    key = hashlib.sha256(b"".join(Path(writer).read_bytes() for writer in writers)).hexdigest()
    folder = source.with_name(f"{source.name}-{format}-{key[:8]}")
    if folder.is_dir():
        return folder

    from benchmarks.quantize import write_quantized  # a hit need not load torch

    draft = write_quantized(source, Path(tempfile.mkdtemp(dir=source.parent)), format, group=32)
    try:
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not folder.is_dir():  # otherwise another process was faster
            raise
    return folder
