"""Tiny random-weight model folders, shared between test processes. Copy one before altering it."""

import hashlib
import json
import os
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED_INDEXERS = {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}
"""For a glm_moe_dsa model that can have two stages."""


def tiny_model(family="llama", **overrides) -> Path:
    """`overrides` are entries of config.json, or the writer's `seed` and `shards`."""
    package = Path(find_spec("benchmarks.random_model").origin).parent
    writer = b"".join(file.read_bytes() for file in sorted(package.glob("*.py")))
    key = hashlib.sha256(writer + json.dumps(overrides, sort_keys=True).encode()).hexdigest()
    root = Path(tempfile.gettempdir()) / f"kvrelay-test-models-{os.getuid()}"
    folder = root / f"{family}-{key[:16]}"
    if folder.is_dir():
        return folder

    from benchmarks.random_model import write_model  # a hit need not load torch

    root.mkdir(exist_ok=True)
    draft = write_model(Path(tempfile.mkdtemp(dir=root)), family, **overrides)
    try:
        draft.rename(folder)
    except OSError:
        shutil.rmtree(draft)
        if not folder.is_dir():  # otherwise another process was faster
            raise
    return folder
