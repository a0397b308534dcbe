"""Merges a PEFT LoRA adapter into a checkpoint's tensors, slice by slice as they are read.

The result is what peft computes with the adapter attached: `W + scale * B @ A` for a targeted
matrix, and the adapter's own copy of any tensor that it saved whole.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from api.model.adapter_config import AdapterConfig
from engine.errors import StartupError
from engine.models.config import ModelConfig
from engine.models.files import content_digest
from engine.models.merging import LowRank, Recipe, View, merge
from engine.models.tensors import EXPERT, Slice, Tensors

_PREFIX = "base_model.model."
_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"
# These are never loaded, since only text is served.
_VISION = {"vision_tower", "visual", "multi_modal_projector", "mm_projector"}

# What follows a module's name in the adapter's file, and the part that such a tensor plays.
# An "original" is the base's tensor as it was in training, after any resizing.
_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "B bias",
    "lora_embedding_A": "embedding A",
    "lora_embedding_B": "embedding B",
    "lora_magnitude_vector": "magnitude",
    "token_adapter.trainable_tokens_delta": "tokens",
    "token_adapter.base_layer.weight": "original",
    "original_module.weight": "original",
    "modules_to_save.weight": "copy",
    "base_layer.weight": "original",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
    "e_score_correction_bias": "e_score_correction_bias",
}


class MergedTensors(Tensors):
    """`config` is the merged model's, and `tied` says whether the base's head is its embedding."""

    def __init__(
        self, files: list[Path], path: Path, adapter: AdapterConfig, config: ModelConfig, tied: bool
    ) -> None:
        super().__init__(files)
        self._path = path
        self._adapter = adapter
        self._config = config
        self._tied = tied
        self._tensors = Tensors([path])
        self._modules: dict[str, dict[str, str]] = defaultdict(dict)
        """For each module, the names of its tensors in the adapter's file, by their role."""
        self._spellings: dict[str, str] = {}
        """Each module's name in transformers, which is longer beside a vision tower."""
        self._names = [name for name in self._tensors if not _VISION & set(name.split("."))]
        self._unused = set(self._names)
        self._recipes: dict[str, Recipe] = {}
        if not self._unused:
            raise self._fault("it holds no tensor of the language model")
        for name in self._unused:
            if ending := next((end for end in _ROLES if name.endswith(f".{end}")), None):
                module = name.removeprefix(_PREFIX).removesuffix(f".{ending}")
                self._modules[module][_ROLES[ending]] = name
                stored = self._tensors.stored_name(name)
                self._spellings[module] = stored.removeprefix(_PREFIX).removesuffix(f".{ending}")

    def digest(self) -> str:
        """Covers everything that affects the merged weights, but not the base's location."""
        settings = msgspec.to_builtins(self._adapter)
        for name in ("base_model_name_or_path", "revision", "peft_version"):
            del settings[name]
        parts = [super().digest(), content_digest([self._path]), settings]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def check(self, part: Slice) -> None:
        self._recipe(part)

    def check_whole(self) -> None:
        if self._unused:
            first, *others = sorted(self._unused)
            more = f" and {len(others)} more" if others else ""
            raise self._fault(
                f"nothing in the model takes the tensor {self._tensors.stored_name(first)}{more}. "
                "The adapter is for another model, or of a kind that is not merged"
            )
        for name in self._names:
            with self._tensors.mapped() as view:
                values = view(Slice(name, ()))
                if not torch.stack(torch.aminmax(values)).isfinite().all():
                    raise self._fault(f"the tensor {name} holds NaN or infinity")

    @contextmanager
    def mapped(self) -> Iterator[View]:
        with super().mapped() as base, self._tensors.mapped() as own:

            def view(part: Slice) -> Tensor:
                recipe = self._recipe(part)
                read = own if recipe.from_adapter else base
                if not (recipe.low_rank or recipe.bias or recipe.tokens):
                    return read(part._replace(name=recipe.start.name))
                merged = merge(read(recipe.start), recipe, part, own)
                return merged.T if part.transposed else merged

            yield view

    def _recipe(self, part: Slice) -> Recipe:
        if part.name not in self._recipes:
            self._recipes[part.name] = self._plan(part.name, part.shape)
        return self._recipes[part.name]

    def _plan(self, name: str, shape: tuple[int, ...]) -> Recipe:
        module, _, parameter = name.rpartition(".")
        roles = self._roles(module)
        kinds = ("weight", "copy", "original") if parameter == "weight" else (parameter,)
        saved = [roles[kind] for kind in kinds if kind in roles]
        if saved:
            # As in peft, the first of the saved versions wins.
            start, *_ = [self._take(tensor, shape) for tensor in saved]
        else:
            start = Slice(f"{_EMBEDDING}.weight" if module == _HEAD and self._tied else name, shape)
            super().check(start)
        if parameter == "bias" and "B bias" in roles:
            scale = self._adapter.scale(self._target(module))
            return Recipe(start, bool(saved), bias=(self._take(roles["B bias"], shape), scale))
        if parameter != "weight" or len(shape) != 2:
            return Recipe(start, bool(saved))
        low_rank = self._low_rank(module, roles, *shape) or self._fused_low_rank(module, *shape)
        return Recipe(start, bool(saved), low_rank, tokens=self._tokens(module, roles, *shape))

    def _roles(self, module: str) -> dict[str, str]:
        """A module's own tensors, and those that it shares with the module that it is tied to."""
        roles = self._modules.get(module, {})
        if not self._tied or module not in (_EMBEDDING, _HEAD):
            return roles
        other = _HEAD if module == _EMBEDDING else _EMBEDDING
        theirs = self._modules.get(other, {})
        shared = {}
        if "original" in theirs:
            shared["original"] = theirs["original"]
        elif "weight" in theirs and (
            self._adapter.ensure_weight_tying
            or not any(other.endswith(name) for name in self._adapter.modules_to_save)
        ):
            shared["original"] = theirs["weight"]
        if module == _HEAD and "tokens" in theirs:
            shared["tokens"] = theirs["tokens"]
        if self._adapter.ensure_weight_tying and "embedding A" in theirs and "A" not in roles:
            raise self._fault(f"ensure_weight_tying is set, but there is no {_HEAD}.lora_A")
        return shared | roles

    def _low_rank(
        self, module: str, roles: dict[str, str], outputs: int, inputs: int
    ) -> LowRank | None:
        pair = ("embedding A", "embedding B") if module == _EMBEDDING else ("A", "B")
        if not (found := self._pair(roles, pair)):
            return None
        target = self._target(module)
        rank, scale = self._adapter.rank(target), self._adapter.scale(target)
        if module == _EMBEDDING:  # peft holds this update transposed
            if self._adapter.use_dora:
                raise self._fault("use_dora on the embedding is not supported")
            b = self._take(found[0], (rank, outputs))._replace(transposed=True)
            a = self._take(found[1], (inputs, rank))._replace(transposed=True)
            return LowRank(a, b, scale)
        a, b = self._take(found[0], (rank, inputs)), self._take(found[1], (outputs, rank))
        if not self._adapter.use_dora:
            return LowRank(a, b, scale)
        if "magnitude" not in roles:
            raise self._fault(f"use_dora is set, but {module} has no lora_magnitude_vector")
        return LowRank(a, b, scale, magnitude=self._take(roles["magnitude"], (outputs,)))

    def _fused_low_rank(self, module: str, outputs: int, inputs: int) -> LowRank | None:
        """One expert's part of an update. transformers holds all experts in one parameter."""
        match = EXPERT.fullmatch(module)
        if not match or not self._config.experts:
            return None
        experts, expert, projection = match[1], int(match[2]), match[3]
        down = projection == "down"
        target = f"{experts}.{'down_proj' if down else 'gate_up_proj'}"
        if not self._is_target_parameter(target):
            return None
        # peft wraps the module once for each parameter, and gate_up_proj's wrapper is inside.
        inside = not down and self._is_target_parameter(f"{experts}.down_proj")
        roles = self._modules.get(f"{experts}.base_layer" if inside else experts, {})
        if not (found := self._pair(roles, ("A", "B"))):
            return None
        if [int(n) for n in re.findall(r"\d+", self._adapter.peft_version)[:2]] < [0, 19]:
            raise self._fault(
                "target_parameters on experts is supported only as peft 0.19 and later save it"
            )
        if self.is_interleaved(experts):
            raise self._fault("target_parameters on gpt-oss's experts is not supported")
        count, rank = self._config.experts.count, self._adapter.rank(target)
        a = self._take(found[0], (count * rank, inputs))
        b = self._take(found[1], (outputs if down else 2 * outputs, count * rank))
        first = outputs if projection == "up" else 0
        return LowRank(
            a._replace(rows=range(expert * rank, (expert + 1) * rank)),
            b._replace(rows=range(first, first + outputs), columns=range(expert, count * rank)),
            self._adapter.scale(target),
            b_step=count,
        )

    def _tokens(
        self, module: str, roles: dict[str, str], rows: int, width: int
    ) -> tuple[Slice, list[int]] | None:
        if "tokens" not in roles:
            return None
        ids = self._adapter.trainable_token_indices
        if isinstance(ids, dict):
            owner = roles["tokens"].partition(".token_adapter.")[0]
            ids = next((own for name, own in ids.items() if owner.endswith(name)), [])
        if not ids or max(ids) >= rows or len(set(ids)) < len(ids):
            raise self._fault(f"trainable_token_indices does not fit the {rows} rows of {module}")
        return self._take(roles["tokens"], (len(ids), width)), ids

    def _pair(self, roles: dict[str, str], pair: tuple[str, str]) -> list[str]:
        found = [roles[role] for role in pair if role in roles]
        if len(found) == 1:
            raise self._fault(f"the tensor {found[0]} lacks the other half of its pair")
        return found

    def _target(self, module: str) -> str:
        """The name that peft matched rank_pattern and alpha_pattern against."""
        target = self._spellings[module]
        return f"{target}.weight" if self._is_target_parameter(f"{target}.weight") else target

    def _is_target_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{end}") for end in self._adapter.target_parameters)

    def _take(self, name: str, shape: tuple[int, ...]) -> Slice:
        whole = Slice(name, shape)
        try:
            self._tensors.check_stored(whole, "the base model with adapter_config.json")
        except StartupError as error:
            raise self._fault(str(error)) from error
        self._unused.discard(name)
        return whole

    def _fault(self, cause: str) -> StartupError:
        return StartupError(f"{self._path}: {cause}")
