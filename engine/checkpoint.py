"""A model on disk, checked: all that a node must know about it before any weight is read."""

from functools import cached_property
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from engine.errors import StartupError
from engine.kernels.reference import TorchKernels
from engine.models.adapter import MergedTensors
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder, LayerBuilder
from engine.models.families import read_config
from engine.models.files import WeightFiles
from engine.models.loader import Survey
from engine.models.preview import AssumedTensors
from engine.models.tensors import Tensors
from engine.parallel import Parallel
from engine.settings import EngineSettings
from engine.topology import Topology, cut_layers
from engine.weights.formats import read_format
from kv_cache.layout import KVLayout, group_layers


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        base_folder: Path,
        config: ModelConfig,
        max_model_len: int,
        tensors: Tensors,
        build_layer: LayerBuilder,
    ) -> None:
        self.folder = folder
        self.base_folder = base_folder
        """They differ only for an adapter. Opening the two again gives the same model."""
        self.config = config
        self.vocab_size = config.vocab_size
        self.max_model_len = max_model_len
        self.tensors = tensors
        self.build_layer = build_layer
        self.format = tensors.format.quant_method if tensors.format else None
        self.downloaded = not isinstance(tensors, AssumedTensors)

    @classmethod
    def open(
        cls, model: str, revision: str | None = None, base_folder: str | None = None
    ) -> "Checkpoint":
        """`model` is a hub id or a folder. Weights are downloaded only once config.json passes."""
        return cls._checked(WeightFiles(model, revision, base_folder), download=True)

    @classmethod
    def preview(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """Downloads no weights. Unless they are here, it gives sizes but no `layout`."""
        files = WeightFiles(model, revision)
        return cls._checked(files, download=files.are_here())

    @classmethod
    def _checked(cls, files: WeightFiles, download: bool) -> "Checkpoint":
        source, entries = files.source, files.config()
        try:
            format = read_format(entries, files.side_files())
            spelled, build_layer = read_config(entries)
            config = spelled.normalise()
            if format and source.adapter:
                raise StartupError(
                    f"an adapter cannot be merged into weights quantized as {format.quant_method}. "
                    "Name the unquantized model as its base, or merge first and quantize the result"
                )
        except StartupError as error:
            raise StartupError(f"{source.name}: {error}") from error
        tensors: Tensors
        if not download:
            tensors = AssumedTensors(files.tensor_names(), format)
        elif source.adapter is None:
            tensors = Tensors(files.weights(), format)
        else:
            tied = read_config(source.base_config())[0].tie_word_embeddings
            tensors = MergedTensors(
                files.weights(), source.adapter_weights, source.adapter, config, tied
            )
        checkpoint = cls(
            source.own.folder, files.folder, config, spelled.max_model_len(), tensors, build_layer
        )
        checkpoint.weight_bytes(ranks=1)  # the survey checks every tensor
        tensors.check_whole()
        return checkpoint

    def layout(
        self, block_size: int, quantization: str | None = None, kv_dtype: str = "bfloat16"
    ) -> KVLayout:
        return replace(self.shape(block_size, quantization, kv_dtype), weights=self.weights_digest)

    def topology(self, settings: EngineSettings, hosts: int = 1) -> Topology:
        """How a node with these settings splits the model. Raises StartupError if it cannot."""
        config, tensor_size = self.config, settings.tensor_parallel_size
        self.check_parallel(tensor_size)
        # A layer that reuses an earlier layer's top-k stays in that layer's stage.
        joined = config.indexer.shared if config.indexer else ()
        cuts = cut_layers(len(config.windows), settings.pipeline_parallel_size, joined)
        by_experts = settings.enable_expert_parallel
        if by_experts and not (config.experts and config.experts.layers):
            raise StartupError(
                f"--enable-expert-parallel needs a mixture of experts, but this {config.family} "
                "model is dense. Leave the option out"
            )
        homes = self.shape(1).homes(tensor_size, by_experts)
        topology = Topology(cuts, tensor_size, by_experts, hosts, homes)
        try:
            _ = topology.share(self.shape(settings.block_size, None, settings.kv_dtype), 0).local
        except ValueError as error:
            raise StartupError(str(error)) from error
        return topology

    def weight_bytes(self, ranks: int, quantization: str | None = None) -> int:
        """What all ranks hold together, before the kernels pad it a little, or compress bf16."""
        return sum(self.rank_bytes(ranks, quantization))

    def rank_bytes(self, ranks: int, quantization: str | None = None) -> list[int]:
        """In a node of one stage."""
        self.check_parallel(ranks)
        return self.bytes_by_rank(Topology((0, len(self.config.windows)), ranks), quantization)

    def bytes_by_rank(self, topology: Topology, quantization: str | None = None) -> list[int]:
        layout, sizes = self.shape(1, quantization), []
        for rank in range(topology.ranks):
            _, layers, tensor_rank = topology.place(rank)
            place = Parallel(tensor_rank, topology.tensor_size, group=None).within(topology)
            survey = Survey(self.config, self.tensors, layout, TorchKernels(), place, 1, layers)
            Decoder(survey, self.build_layer)
            sizes.append(survey.bytes)
        return sizes

    def parallel_sizes(self) -> list[int]:
        config = self.config
        narrowest = min(config.vocab_size, config.mlp_size)
        if config.experts is not None:
            narrowest = min(narrowest, config.experts.size)
        return [
            size
            for size in range(1, min(config.heads, narrowest) + 1)
            if config.heads % size == 0
            and (config.kv_heads % size == 0 or size % config.kv_heads == 0)
        ]

    def check_parallel(self, ranks: int) -> None:
        config = self.config
        if ranks not in (sizes := self.parallel_sizes()):
            raise StartupError(
                f"a tensor-parallel size of {ranks} cannot evenly split this model's "
                f"{config.heads} heads and {config.kv_heads} KV heads. "
                f"Sizes that work: {', '.join(map(str, sizes))}"
            )

    @cached_property
    def weights_digest(self) -> str:
        return self.tensors.digest()

    def shape(
        self, block_size: int, quantization: str | None = None, kv_dtype: str = "bfloat16"
    ) -> KVLayout:
        """The layout without the weights' digest, which reads them all. It is only for sizes."""
        config = self.config
        recurrent = config.delta.layers if config.delta else ()
        return KVLayout(
            block_size=block_size,
            kv_heads=config.kv_heads,
            planes=1 if config.latent else 2,
            width=config.head_dim,
            groups=group_layers(list(config.windows), recurrent),
            config=config.digest(),
            weights="",
            kv_dtype=kv_dtype,
            quantization=quantization,
            index_width=config.indexer.width if config.indexer else UNSET,
            state=config.delta.state(config.kv_heads) if config.delta else UNSET,
        )
