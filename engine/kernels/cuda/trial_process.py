"""Runs the tuner's trials in a helper process, so that none of them can stop a node's start.

A kernel's fault leaves its CUDA context unusable, and a compiler may abort or hang. A context also
keeps the code and the local memory of every kernel that it has run, which the cache could use.
"""

import math
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import psutil
import torch
from msgspec import Raw, Struct
from torch import Tensor

from engine.kernels.cuda.launch import ceil_div
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.product_ops import CUBLAS
from engine.kernels.cuda.tiles import Call, Choice, ExpertTiles, Shape, Tile
from engine.kernels.cuda.timings import Outcome
from engine.kernels.cuda.trial_run import run_trial
from engine.kernels.cuda.trials import Contest, constant_types, contests
from sandbox.parent import join_parent, start_helper

_PATIENCE = 300.0
"""Seconds for one trial. FlashInfer's first has to compile its kernels with nvcc."""
_SAMPLE = 65_521
"""How many of a tensor's values are sent. It is a prime, so that a matrix's rows all differ."""


class Ended(Exception):
    """The process has ended, or was killed because it did not answer."""


class _Order(Struct):
    shape: Shape
    choice: str
    default: Raw
    """null for cuBLAS."""
    constants: Raw


class _Sample(Struct):
    """Stands for a tensor. Its own values, repeated, are valid weights, codes, scales or places."""

    shape: list[int]
    dtype: str
    values: bytes


class TrialProcess:
    """Close it before the GPU's free memory is measured."""

    def __init__(self, kernels: TritonKernels) -> None:
        self._seen = kernels.tuning.seen
        if kernels.device.type == "cuda":
            torch.cuda.empty_cache()  # The helper needs room for a context and a shape's tensors.
        setup = msgspec.json.encode([str(kernels.device), kernels.tuning.batch_invariant])
        self.process, (self._channel,) = start_helper([__name__], setup)
        self._channel.settimeout(_PATIENCE)
        self._answers = self._channel.makefile("rb")
        self._exchange(b"")  # It tells when it has opened the device.

    def run(self, contest: Contest, choice: Choice) -> Outcome | None:
        """None if memory ran out."""
        order = encode_order(contest.shape, self._seen[contest.shape], choice)
        return self._exchange(order + b"\n")

    def close(self) -> None:
        with suppress(psutil.Error):
            if self.process.poll() is None:
                for compiler in psutil.Process(self.process.pid).children(recursive=True):
                    compiler.kill()
        self.process.kill()
        self.process.wait()
        self._answers.close()
        self._channel.close()

    def _exchange(self, line: bytes) -> Outcome | None:
        try:
            with suppress(ConnectionError):
                self._channel.sendall(line)
                if answer := self._answers.readline():
                    outcome: Outcome | None = msgspec.json.decode(answer)
                    return outcome
            fate = "crashed"
        except TimeoutError:
            fate = f"did not answer within {_PATIENCE:g} s"
        self.close()
        raise Ended(fate)


def encode_order(shape: Shape, call: Call, choice: Choice) -> bytes:
    default = Raw(msgspec.json.encode(None if call.default == CUBLAS else call.default))
    constants = Raw(msgspec.json.encode(call.constants, enc_hook=_describe))
    return msgspec.json.encode(_Order(shape, str(choice), default, constants))


def decode_order(line: bytes, kernels: TritonKernels) -> tuple[Contest, Choice]:
    """These kernels forget the shape of the order before, and with it its tensors."""
    order, seen = msgspec.json.decode(line, type=_Order), kernels.tuning.seen
    seen.clear()
    tiles: Any = ExpertTiles if order.shape.op == "experts" else Tile | None
    kinds, rebuild = constant_types(order.shape.op), partial(_rebuild, kernels.device)
    seen[order.shape] = Call(
        msgspec.json.decode(order.default, type=tiles) or CUBLAS,
        msgspec.json.decode(order.constants, type=kinds, dec_hook=rebuild),
    )
    (contest,) = contests(kernels)
    return contest, {str(choice): choice for choice in contest.choices}[order.choice]


def _describe(value: Tensor | torch.dtype) -> _Sample | str:
    if isinstance(value, torch.dtype):
        return _name(value)
    values = value.flatten()[:: max(1, value.numel() // _SAMPLE)][:_SAMPLE].contiguous().cpu()
    data = values.view(torch.uint8).numpy().tobytes()
    return _Sample(list(value.shape), _name(value.dtype), data)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _rebuild(device: torch.device, kind: type, value: Any) -> Any:
    if kind is torch.dtype:
        return getattr(torch, value)
    sample = msgspec.convert(value, _Sample)
    values = torch.frombuffer(bytearray(sample.values), dtype=getattr(torch, sample.dtype))
    size = math.prod(sample.shape)
    return values.to(device).repeat(ceil_div(size, len(values)))[:size].view(sample.shape)


def _serve(kernels: TritonKernels, channel: socket.socket) -> None:
    channel.sendall(b"null\n")
    for line in channel.makefile("rb"):
        outcome = None
        with suppress(torch.OutOfMemoryError):
            outcome = run_trial(kernels, *decode_order(line, kernels))
        channel.sendall(msgspec.json.encode(outcome) + b"\n")


def main() -> None:
    setup, (channel,) = join_parent()
    name, batch_invariant = msgspec.json.decode(setup, type=tuple[str, bool])
    if (device := torch.device(name)).type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.synchronize()  # If there is no room for a context, no trial gets the blame.
    _serve(TritonKernels(device, batch_invariant), channel)


if __name__ == "__main__":
    main()
