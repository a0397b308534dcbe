"""What the tuner has found on one kind of GPU, in a file that the user's nodes share.

The file holds only outcomes, under the names of shapes and choices. The choices themselves come
from the code, so nothing in a file can make a kernel run with other sizes.
"""

import fcntl
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import torch
import triton

from engine.kernels.cuda.tiles import Shape

logger = logging.getLogger(__name__)

VERSION = 1

Outcome = float | str
"""A call's seconds, or why the choice is ruled out."""
Outcomes = dict[str, dict[str, Outcome]]
"""By shape and then by choice."""


class _File(msgspec.Struct):
    version: int
    outcomes: Outcomes


def default_path(device: torch.device, batch_invariant: bool) -> Path:
    """Another card, compiler or kernel source may round otherwise, so it has another file."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    digest = hashlib.sha256(f"{torch.__version__} {triton.__version__} {batch_invariant}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    folder = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(folder):
        folder = os.path.expanduser("~/.cache")
    name = f"v{VERSION}-{re.sub(r'[^A-Za-z0-9]+', '-', card)}-{digest.hexdigest()[:16]}.json"
    return Path(folder, "kvrelay", "tuning", name)


class Timings:
    """A file that cannot be read or written costs only time, and gets a warning."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._outcomes: Outcomes = {}
        self._obstacle: OSError | None = None
        self._warned = False

    @contextmanager
    def turn(self, deadline: float) -> Iterator[None]:
        """Wait until no other process is timing, or to the deadline, and then read the file.

        So ranks that start together time a shape once, and do not disturb each other's timings.
        """
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self.path.with_suffix(".lock").open("a"))
                _lock(lock.fileno(), deadline)
            except OSError as error:
                self._obstacle = error
            self._read()
            yield

    def of(self, shape: Shape) -> dict[str, Outcome]:
        """By choice. What is added to it is saved."""
        return self._outcomes.setdefault(str(shape), {})

    def save(self) -> None:
        """Only during a `turn`. Readers see the old file or the new one, never a part."""
        if self._obstacle is None:
            try:
                draft = self.path.with_suffix(".new")
                draft.write_bytes(msgspec.json.encode(_File(VERSION, self._outcomes)))
                draft.replace(self.path)
            except OSError as error:
                self._obstacle = error
        if self._obstacle is not None and not self._warned:
            self._warned = True
            logger.warning(
                "The kernels' timings cannot be saved, so each start repeats them: %s. "
                "Set XDG_CACHE_HOME to a folder that can be written.",
                self._obstacle,
            )

    def _read(self) -> None:
        try:
            file = msgspec.json.decode(self.path.read_bytes(), type=_File)
            if file.version != VERSION:
                raise ValueError(f"its version is {file.version}, not {VERSION}")
            self._outcomes = file.outcomes
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("Timing the kernels anew, as %s is unreadable: %s", self.path, error)


def _lock(descriptor: int, deadline: float) -> None:
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)
