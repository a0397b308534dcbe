"""The drafter that `--speculative-config` names, checked against the model that it drafts for."""

from abc import ABC, abstractmethod
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from api.model.source import ModelSource
from api.model.tokenizer_file import TOKENIZER, TokenizerFile
from engine.checkpoint import Checkpoint
from engine.errors import StartupError
from engine.kernels.interface import Kernels
from engine.kernels.reference import TorchKernels
from engine.models.families import FAMILIES
from engine.models.loader import Loader, Survey
from engine.models.mtp import Head, with_head
from engine.parallel import Parallel
from engine.speculation.config import SpeculativeConfig
from engine.topology import Topology
from kv_cache.layout import KVLayout, LayerGroup
from kv_cache.shadows import ShadowLayout

_OPTION = "--speculative-config"


class DraftCheckpoint(ABC):
    """`model` is always the layout of the model that is served."""

    name: str
    folders: tuple[str, str] | None = None
    """A draft model's `folder` and `base_folder`, from which the ranks open it."""

    @abstractmethod
    def shape(self, model: KVLayout) -> ShadowLayout:
        """The layout without the digest of a draft model's weights. It is only for sizes."""

    def layout(self, model: KVLayout) -> ShadowLayout:
        return self.shape(model)

    def is_sharded(self, ranks: int, homes: int) -> bool:
        """Whether the ranks share the drafter out as they do the model. If not, each has all."""
        return True

    @abstractmethod
    def rank_bytes(self, model: KVLayout, topology: Topology) -> list[int]: ...

    def shadow_bytes(self, model: KVLayout, topology: Topology) -> int:
        """What one rank holds for each block."""
        kv, ranks = self.shape(model).kv, topology.tensor_size
        splits_heads = topology.homes == 1 and self.is_sharded(ranks, topology.homes)
        return len(kv.heads_of(0, ranks if splits_heads else 1)) * kv.unit_bytes


class DraftModelCheckpoint(DraftCheckpoint):
    def __init__(self, served: Checkpoint, own: Checkpoint, config: SpeculativeConfig) -> None:
        self.name = f"the draft model {config.model}"
        self.checkpoint = own
        self.folders = str(own.folder), str(own.base_folder)
        self._kv_heads = served.config.kv_heads
        self._quantization = config.quantization

    def shape(self, model: KVLayout) -> ShadowLayout:
        kv = self.checkpoint.shape(model.block_size, self._quantization, model.kv_dtype)
        layers = tuple(range(len(self.checkpoint.config.windows)))
        return ShadowLayout(replace(kv, groups=(LayerGroup(layers),)), is_head=False)

    def layout(self, model: KVLayout) -> ShadowLayout:
        shape = self.shape(model)
        return replace(shape, kv=replace(shape.kv, weights=self.checkpoint.weights_digest))

    def is_sharded(self, ranks: int, homes: int) -> bool:
        """A rank's part of a bundle must hold its own shadows.

        It does with as many KV heads as the model, and in a home, which has the whole bundle.
        """
        own = self.checkpoint
        return homes > 1 or (
            own.config.kv_heads == self._kv_heads and ranks in own.parallel_sizes()
        )

    def rank_bytes(self, model: KVLayout, topology: Topology) -> list[int]:
        own, ranks = self.checkpoint, topology.tensor_size
        if not self.is_sharded(ranks, topology.homes):
            return own.rank_bytes(1, self._quantization) * ranks
        cuts = 0, len(own.config.windows)
        return own.bytes_by_rank(replace(topology, cuts=cuts), self._quantization)


class HeadCheckpoint(DraftCheckpoint):
    """Only a checkpoint's first head is used. It makes the later drafts too."""

    name = "the multi-token head"

    def __init__(self, served: Checkpoint) -> None:
        family, layers = served.config.family, len(served.config.windows)
        if (names := FAMILIES[family].head) is None:
            others = ", ".join(name for name, each in FAMILIES.items() if each.head)
            raise StartupError(
                f"{_OPTION}: {family} models have no multi-token head. These types can: {others}. "
                'Name a draft model instead: {"model": ID}'
            )
        self._served = served
        self._names = names = names.after(layers)
        self._config = with_head(served.config)
        self._tensors = served.tensors.renamed(f"{names.layer}.", f"model.layers.{layers}.")
        listed = list(self._tensors)  # The preview of a single file lists nothing.
        if listed and f"{names.hidden_norm}.weight" not in listed:
            raise StartupError(
                f"{_OPTION}: this checkpoint was saved without its multi-token head: it lacks the "
                f"tensor {names.hidden_norm}.weight. Fine-tuning and quantizing often drop the head"
            )
        try:
            # The survey checks every tensor.
            self.rank_bytes(served.shape(1), Topology((0, layers)))
        except StartupError as error:
            raise StartupError(f"{_OPTION}: {self.name} cannot be used: {error}") from error

    def shape(self, model: KVLayout) -> ShadowLayout:
        group = LayerGroup((len(self._served.config.windows),))
        kv = self._served.shape(model.block_size, model.quantization, model.kv_dtype)
        return ShadowLayout(replace(kv, groups=(group,), state=UNSET), is_head=True)

    def rank_bytes(self, model: KVLayout, topology: Topology) -> list[int]:
        ranks = topology.tensor_size
        places = (Parallel(rank, ranks, group=None).within(topology) for rank in range(ranks))
        return [self.load(model, TorchKernels(), place, 1, Survey)[1].bytes for place in places]

    def load(
        self,
        model: KVLayout,
        kernels: Kernels,
        parallel: Parallel,
        max_model_len: int,
        loader_type: type[Loader] = Loader,
    ) -> tuple[Head, Loader]:
        kv = self.shape(model).kv
        loader = loader_type(self._config, self._tensors, kv, kernels, parallel, max_model_len)
        return Head(loader, self._served.build_layer, self._names), loader


def open_drafter(
    config: SpeculativeConfig, served: Checkpoint, preview: bool = False
) -> DraftCheckpoint:
    """A draft model's weights are downloaded only once it has passed, and never for a `preview`."""
    if config.method == "mtp":
        if config.model and _folder_of(config) != served.folder:
            raise StartupError(
                f"{_OPTION}: a head comes from the served checkpoint, not from {config.model}. "
                'Leave "model" out'
            )
        return HeadCheckpoint(served)
    assert config.model is not None
    try:
        _check_vocabulary(config, served)
        own = Checkpoint.preview(config.model, config.revision)
        _check_layers(config.model, own, served)
        if not (preview or own.downloaded):
            own = Checkpoint.open(config.model, config.revision)
    except StartupError as error:
        raise StartupError(f"{_OPTION}: {error}") from error
    return DraftModelCheckpoint(served, own, config)


def drafter_sizes(
    draft: DraftCheckpoint | None, model: KVLayout, topology: Topology
) -> tuple[int, int]:
    """The bytes of any drafter's weights on all ranks, and of a block's shadow on one."""
    if draft is None:
        return 0, 0
    return sum(draft.rank_bytes(model, topology)), draft.shadow_bytes(model, topology)


def _folder_of(config: SpeculativeConfig) -> Path:
    return ModelSource(str(config.model), config.revision, [], StartupError).own.folder


def _check_vocabulary(config: SpeculativeConfig, served: Checkpoint) -> None:
    """Added tokens and the padding of the embedding may differ. They cost only a few drafts."""
    sources = (
        ModelSource(str(served.folder), None, [], StartupError, str(served.base_folder)),
        ModelSource(str(config.model), config.revision, [TOKENIZER], StartupError),
    )
    files = [TokenizerFile.load(source, StartupError) for source in sources]
    ours, theirs = (file.tokenizer.get_vocab(with_added_tokens=False) for file in files)
    added = {token for file in files for token in file.tokenizer.get_added_tokens_decoder()}
    if differing := [(at, text) for text, at in ours.items() ^ theirs.items() if at not in added]:
        token = min(differing)[0]
        own, other = (file.tokenizer.id_to_token(token) for file in files)
        raise StartupError(
            f"{config.model} has another vocabulary than the served model, so it cannot draft for "
            f"it: token {token} is {other!r} in it, but {own!r} in the served model"
        )


def _check_layers(name: str, own: Checkpoint, served: Checkpoint) -> None:
    if own.config.delta:
        raise StartupError(
            f"{name} has recurrent layers, which a draft model may not have. "
            'If the served model has a multi-token head, use {"method": "mtp"}'
        )
    if served.shape(1).groups[0].window:
        raise StartupError(
            "a draft model needs a served model with a layer of full attention, "
            "and all of this one's layers have a sliding window"
        )
