"""Tiny models of every family on the Triton kernels, and a bounds check for the interpreter."""

from array import array

import numpy as np
import torch
from triton.runtime import interpreter

from benchmarks.gpu.shapes import TINY_LLAMA, random_checkpoint
from engine.kernels.cuda.ops import TritonKernels
from engine.kernels.cuda.trial_run import run_trial
from engine.kernels.reference import TorchKernels
from engine.parallel import Parallel
from engine.plan import Row, StepPlan
from engine.ranks.runner import Runner
from kv_cache.shares import Share

_EXPERTS = {"moe_intermediate_size": 48, "num_experts_per_tok": 4}  # all: there is no tie to tip
_DEEPSEEK = _EXPERTS | {
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
}
_INDEXER = {"index_n_heads": 8, "index_head_dim": 16, "index_topk": 8, "index_topk_pattern": "FS"}
_GEMMA = {"sliding_window": 10, "sliding_window_pattern": 2, "tie_word_embeddings": True}
TINY = {
    family: TINY_LLAMA | {"model_type": family} | own
    for family, own in {
        "llama": {},
        "mistral": {"sliding_window": 10},
        "gemma3_text": _GEMMA | {"head_dim": 32},
        "qwen2": {},
        "qwen3": {"head_dim": 32},
        "qwen3_moe": _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
        "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
        "deepseek_v3": _DEEPSEEK | {"q_lora_rank": 32, "n_group": 1, "topk_group": 1},
        "glm_moe_dsa": _DEEPSEEK | _INDEXER | {"q_lora_rank": 32, "first_k_dense_replace": 2},
    }.items()
}


def forbid_stray_accesses(monkeypatch):
    """Every load and store must fall within one of the kernel's arguments."""
    bounds = []
    call = interpreter.GridExecutor.__call__

    def noting(self, *args, **named):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.numel()]
        spans = [(t.data_ptr(), t[(-1,) * t.dim()].data_ptr()) for t in tensors]
        bounds[:] = np.array(spans, np.uint64).T
        call(self, *args, **named)

    def checked(access, mask_at):
        def check(*args):
            addresses = args[0].data[args[mask_at].data.astype(bool)]
            if addresses.size:
                inside = (bounds[0] <= addresses.min()) & (addresses.max() <= bounds[1])
                assert inside.any(), "an access outside the kernel's arguments"
            return access(*args)

        return check

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", noting)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 1))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 2))


class InThisProcess:
    """Stands in for the tuner's `TrialProcess`, so that a test's patches reach the trials."""

    def __init__(self, kernels):
        self._kernels = kernels

    def run(self, contest, choice):
        return run_trial(self._kernels, contest, choice)

    def close(self):
        pass


class Rig:
    """A device runner, or with no device the torch reference, over shuffled blocks of 8 tokens."""

    LENGTH = 48

    def __init__(
        self,
        entries,
        device,
        *,
        seqs=4,
        invariant=False,
        parallel=None,
        graph_rows=None,
        stage=None,
    ):
        parallel = parallel or Parallel.single()
        checkpoint = random_checkpoint(entries, torch.device("cpu"))
        layout = checkpoint.layout(8)
        shape = (seqs, len(layout.groups), self.LENGTH // 8)
        self.tables = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
        blocks = self.tables.size + seqs * layout.state_blocks
        self.states = np.arange(self.tables.size, blocks, dtype=np.int32).reshape(seqs, -1)
        homes = parallel.home.homes  # The sequences take them in turn.
        self.tables = self.tables * homes + np.arange(seqs)[:, None, None] % homes
        heads = layout.heads_of(parallel.rank, parallel.ranks)
        kernels = TorchKernels() if device is None else TritonKernels(device, invariant)
        self.data = torch.as_tensor(kernels.allocate(Share(layout, heads), blocks).data)
        self.runner = Runner(checkpoint, layout, kernels, parallel, self.LENGTH, stage)
        self.runner.attach(self.data, graph_rows or seqs)

    def row(self, sequence, tokens, start=0, logits=None):
        tables = [array("i", table).tobytes() for table in self.tables[sequence]]
        logits = len(tokens) if logits is None else logits
        return Row(list(tokens), start, tables, logits, self.states[sequence].tobytes())

    def run(self, *rows, **named):
        return self.runner.run(StepPlan(list(rows)), **named)
