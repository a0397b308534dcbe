"""Rotary position embeddings: their settings in config.json, and the angles that follow."""

import math
from typing import Any

import msgspec
import numpy as np
import torch
from msgspec import UNSET, Struct, UnsetType
from numpy.typing import NDArray

from engine.errors import StartupError
from engine.kernels.interface import Rope

_TYPES = ("default", "linear", "llama3", "yarn")
_PAGE = 512  # positions of a table that are filled at once


class RopeConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The fields are those of config.json's `rope_parameters`."""

    rope_type: str = "default"
    rope_theta: float
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    attention_factor: float | None = None
    truncate: bool = True
    # Ministral 3. An unset field is not in the model's digest.
    llama_4_scaling_beta: float | UnsetType = UNSET

    @classmethod
    def read(
        cls, parameters: dict[str, Any] | None, theta: float, max_positions: int
    ) -> "RopeConfig":
        """From `rope_parameters`, or from the older `rope_scaling` with `rope_theta` beside it."""
        fields = {key: value for key, value in (parameters or {}).items() if value is not None}
        kind = fields.setdefault("rope_type", fields.pop("type", "default"))
        if kind not in _TYPES:
            raise StartupError(f"rope type {kind!r} is not supported, only {', '.join(_TYPES)}")
        if (part := fields.pop("partial_rotary_factor", 1)) != 1:
            raise StartupError(f"partial_rotary_factor = {part!r} is not supported")
        fields.pop("finetuned", None)  # a note on how the model was trained
        fields.setdefault("rope_theta", theta)
        if kind in ("llama3", "yarn") or "llama_4_scaling_beta" in fields:
            fields.setdefault("original_max_position_embeddings", max_positions)
        if kind != "default" and "factor" not in fields:
            raise StartupError(f"rope type {kind!r} needs a factor")
        try:
            rope = msgspec.convert(fields, cls)
        except msgspec.ValidationError as error:
            raise StartupError(f"these rope settings are not supported: {error}") from error
        positive = [rope.rope_theta - 1, rope.factor, rope.beta_fast, rope.beta_slow]
        positive.append(rope.high_freq_factor - rope.low_freq_factor)
        if min(positive) <= 0 or fields.get("original_max_position_embeddings", 1) <= 0:
            raise StartupError(f"the rope settings are out of range: {fields}")
        return rope

    def yarn_gain(self, mscale: float) -> float:
        return 1.0 + 0.1 * mscale * math.log(max(self.factor, 1.0))

    @property
    def amplitude(self) -> float:
        """What the cosines and sines are multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain(1.0)

    def query_gains(self, positions: int) -> list[float]:
        """What queries are multiplied by, in each stretch as long as the original context."""
        stretches = -(-positions // self.original_max_position_embeddings)
        beta = self.llama_4_scaling_beta or 0.0
        return [1 + beta * math.log1p(stretch) for stretch in range(stretches)]

    def frequencies(self, width: int) -> NDArray[np.float64]:
        """[width / 2]: each pair's angle per position."""
        half = width // 2
        plain = [self.rope_theta ** (-pair / half) for pair in range(half)]
        slowed = [self._slowed(pair, half, frequency) for pair, frequency in enumerate(plain)]
        mixed = [
            f * (1 - share + share / self.factor) for f, share in zip(plain, slowed, strict=True)
        ]
        return np.array(mixed)

    def _slowed(self, pair: int, half: int, frequency: float) -> float:
        """How far, from 0 to 1, this pair is slowed by `factor`.

        Llama 3 and YaRN spare the pairs that turned many times within the original context.
        """
        context = self.original_max_position_embeddings
        if self.rope_type == "llama3":
            turns = context * frequency / math.tau
            share = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            first, last = (
                half * math.log(context / (turns * math.tau), self.rope_theta)
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * half - 1)
            share = (pair - first) / ((last - first) or 1e-3)
        else:
            share = float(self.rope_type == "linear")
        return min(max(share, 0.0), 1.0)


class RopeTable:
    """Cosines and sines for every position, filled page by page as steps first reach them.

    A long context therefore costs neither start-up time nor memory until it is used.
    """

    def __init__(self, config: RopeConfig, width: int, positions: int, interleaved: bool) -> None:
        self._frequencies = config.frequencies(width)
        self._amplitude = config.amplitude
        self._empty = [True] * -(-positions // _PAGE)
        # [cos or sin, pages, positions of a page, pairs]
        self._pages = torch.empty(2, len(self._empty), _PAGE, width // 2).numpy()
        cos, sin = torch.from_numpy(self._pages).flatten(1, 2)
        self.rope = Rope(cos, sin, interleaved)

    def fill(self, start: int, end: int) -> None:
        for page in range(start // _PAGE, (end - 1) // _PAGE + 1):
            if self._empty[page]:
                # In float64, so that machines whose cosines differ in the last bit still agree.
                angles = np.arange(page * _PAGE, (page + 1) * _PAGE)[:, None] * self._frequencies
                self._pages[0, page] = np.cos(angles) * self._amplitude
                self._pages[1, page] = np.sin(angles) * self._amplitude
                self._empty[page] = False
