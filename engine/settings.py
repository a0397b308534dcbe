"""The engine's options. Importing them loads no torch."""

from typing import Annotated, Literal

from pydantic import Field, field_validator
from pydantic_settings import NoDecode

from api.counts import parse_count
from engine.speculation.config import MOST_DRAFTS, SpeculativeConfig
from kv_cache.tiers.settings import TierSettings


class EngineSettings(TierSettings):
    """The options that `kvrelay serve` passes on to every node."""

    block_size: int = Field(16, ge=1, le=1024, description="Tokens in a KV block.")
    max_num_seqs: int = Field(64, ge=1, description="Sequences that a node runs at once.")
    max_num_batched_tokens: int = Field(
        512, ge=1, description="The most tokens in one step. A GPU takes more, by its memory."
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = Field(
        "auto", description="How KV is stored: `auto` is bf16, and `fp8` takes about half of that."
    )
    kv_cache_tokens: int | None = Field(
        None,
        ge=1,
        description="Size of each node's paged cache, recurrent states included. "
        "Default: from free memory.",
    )
    inbox_tokens: int | None = Field(
        None, ge=1, description="Size of each node's inbox. Default: a quarter of the paged cache."
    )
    tensor_parallel_size: int = Field(1, ge=1, description="Ranks that split each layer.")
    pipeline_parallel_size: int = Field(
        1, ge=1, description="Stages per node, each with a range of layers and its own ranks."
    )
    enable_expert_parallel: bool = Field(
        False, description="Give each rank of a stage whole experts, not a part of every one."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where to compute. Default: on NVIDIA GPUs if there are any."
    )
    gpus: str | None = Field(
        None,
        pattern=r"^\d{1,4}(,\d{1,4})*$",
        description="The GPUs to use, one for each rank, such as 2,3. Default: from the first on.",
    )
    gpu_memory_share: float = Field(
        0.9, gt=0, le=1, description="The part of a GPU's memory to use. `serve` splits it."
    )
    gpu_tuning_seconds: float = Field(
        60.0,
        ge=0,
        le=500,  # with its last trial, well within the time that the other ranks wait
        description="How long a start may spend timing the kernels that it has no timings for. "
        "0 keeps the default kernels, whatever has been timed before.",
    )
    batch_invariant: bool = Field(
        False, description="On a GPU, give up speed so that tokens never depend on the batch."
    )
    kernels: Literal[
        "auto", "amx", "avx512_bf16", "avx512", "avx2", "portable", "torch", "triton"
    ] = Field("auto", description="The kernel set. Default: the best that the device runs.")
    quantization: Literal["int8"] | None = Field(None, description="Hold the weights as int8.")
    speculation: bool = Field(
        True, description="Guess tokens ahead and verify them in one step. No token changes."
    )
    speculative_config: Annotated[SpeculativeConfig | None, NoDecode] = Field(
        None, description='Adds a draft model, `{"model": ID}`, or a head, `{"method": "mtp"}`.'
    )
    kv_load_failure_policy: Literal["recompute", "fail"] = Field(
        "recompute", description="What a failed KV load does to its request."
    )
    stall_timeout: float = Field(
        60.0, gt=0, description="Seconds of waiting work without progress that turn health red."
    )
    lease_seconds: float = Field(
        30.0, gt=0, description="How long blocks wait for a pull that another router arranges."
    )
    nixl_devices: str | None = Field(
        None,
        description="Private networks' devices, such as eth0 or mlx5_0:1, on which NIXL carries "
        "KV unencrypted; `none` encrypts all KV. "
        "Default: loopback, and the RDMA ports that have the node's address.",
    )
    require_rdma: bool = Field(False, description="Refuse to move KV over anything but RDMA.")

    @field_validator("max_num_batched_tokens", "kv_cache_tokens", "inbox_tokens", mode="before")
    @classmethod
    def _tokens(cls, given: object) -> object:
        return parse_count(given)

    @property
    def ranks(self) -> int:
        """A node's ranks, over all its stages and hosts."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def kv_dtype(self) -> str:
        """`kv_cache_dtype`, as a KV layout spells it."""
        return "bfloat16" if self.kv_cache_dtype == "auto" else "fp8"

    @property
    def rank_drafter(self) -> SpeculativeConfig | None:
        """The draft model or head that the ranks load, if any. Stages have none."""
        config, can_draft = self.speculative_config, self.pipeline_parallel_size == 1
        is_asked_for = self.speculation and config and config.runs_on_ranks
        return config if is_asked_for and can_draft else None

    @property
    def most_stream_tokens(self) -> int:
        """The most tokens, drafts included, in a step of streams. A GPU has graphs for so many."""
        seqs = self.max_num_seqs
        if not self.speculation:
            return seqs
        # In the next step, prompts may get a quarter of the budget, whatever must be redone there.
        return max(seqs, min(seqs + max(seqs, MOST_DRAFTS), self.max_num_batched_tokens * 3 // 4))
