"""Drives a runner without a scheduler, and asks transformers for the same logits."""

import json
import random
import re
from array import array

import numpy as np
import torch

from engine.checkpoint import Checkpoint
from engine.kernels.select import available_kernels, select_kernels
from engine.models.families import read_config
from engine.parallel import Parallel
from engine.parcels import PackingList
from engine.plan import LayerSlice, Row, StepPlan
from engine.ranks.runner import Runner
from kv_cache.keys import BlockRef
from kv_cache.memory import BlockMemory
from kv_cache.shares import Share

NATIVE_KERNELS = [name for name in available_kernels() if name != "torch"]
BF16_SETS = ("amx", "avx512_bf16")
"""They round activations to bf16, and hold weights in twelve bits."""
# Tiny models hold only a piece of their vision tower or multi-token head.
_NOT_SERVED = re.compile(r"vision_tower|visual|projector|mtp|eh_proj")


def random_tokens(count, seed=0, vocab_size=512):
    return random.Random(seed).choices(range(vocab_size), k=count)


class Bench:
    """A runner whose cache is dealt out, shuffled, to a fixed number of sequences."""

    def __init__(
        self,
        model,
        kernels="auto",
        *,
        parallel=None,
        sequences=3,
        length=128,
        block_size=16,
        threads=1,
        quantization=None,
        kv_dtype="bfloat16",
        home=None,
    ):
        """With several homes, the sequences take them in turn, unless all are given one `home`."""
        parallel = parallel or Parallel.single()
        checkpoint = Checkpoint.open(str(model), None)
        self.layout = checkpoint.layout(block_size, quantization, kv_dtype)
        groups, per_table = len(self.layout.groups), -(-length // block_size)
        blocks = list(range(sequences * (groups * per_table + self.layout.state_blocks)))
        random.Random(0).shuffle(blocks)
        heads = self.layout.heads_of(parallel.rank, parallel.ranks)
        self.memory = BlockMemory(Share(self.layout, heads), len(blocks))
        self.tables = [
            [[blocks.pop() for _ in range(per_table)] for _ in range(groups)]
            for _ in range(sequences)
        ]
        self.homes = parallel.home.homes
        self.tables = [
            (np.array(tables) * self.homes + (at if home is None else home) % self.homes).tolist()
            for at, tables in enumerate(self.tables)
        ]
        self.states = [blocks[sequence::sequences] for sequence in range(sequences)]
        ops = select_kernels(kernels, threads)
        self.runner = Runner(checkpoint, self.layout, ops, parallel, length)
        self.runner.attach(torch.from_numpy(self.memory.data), sequences)

    def row(self, sequence, tokens, start=0, logits=None):
        tables = [array("i", table).tobytes() for table in self.tables[sequence]]
        state = array("i", self.states[sequence]).tobytes()
        return Row(tokens, start, tables, len(tokens) if logits is None else logits, state)

    def run(self, *rows, **plan):
        return self.runner.run(StepPlan(list(rows), **plan))

    def logits(self, tokens, chunk=None, sequence=0):
        """The logits after every token, computed `chunk` tokens at a time."""
        chunk = chunk or len(tokens)
        starts = range(0, len(tokens), chunk)
        return torch.cat([self.run(self.row(sequence, tokens[s : s + chunk], s)) for s in starts])

    def kv(self, sequence):
        """A copy of a sequence's blocks, as bytes [groups, blocks, local heads, unit]."""
        return torch.from_numpy(self.memory.data[np.array(self.tables[sequence]) // self.homes])

    def state(self, sequence):
        """A copy of a sequence's recurrent state, as bytes [blocks, local heads, unit]."""
        return torch.from_numpy(self.memory.data[self.states[sequence]])


def reference_logits(model, tokens, dtype=torch.float32):
    """From transformers, which must find exactly the language model's tensors that it expects."""
    import transformers

    entries, _ = transformers.PreTrainedConfig.get_config_dict(model)
    kind, options = transformers.AutoModelForCausalLM, {"dtype": dtype}
    if "text_config" in entries:
        kind = transformers.AutoModelForImageTextToText
    elif entries["model_type"] == "kimi_k2":  # transformers has it only under DeepSeek's name
        options["config"] = transformers.DeepseekV3Config(**entries | {"model_type": "deepseek_v3"})
    reference, report = kind.from_pretrained(model, output_loading_info=True, **options)
    assert all(_NOT_SERVED.search(str(name)) for names in report.values() for name in names), report
    with torch.no_grad():
        return reference(input_ids=torch.tensor([tokens])).logits[0].float()


def makes_choices(model):
    """Whether it picks experts or tokens by their scores, so that rounding can tip a near tie."""
    config = read_config(json.loads((model / "config.json").read_text()))[0].normalise()
    return bool(config.experts or config.indexer)


def errors(logits, expected):
    """Per token: the root mean square of the difference, relative to the logits' spread."""
    return (logits - expected).square().mean(-1).sqrt() / expected.std(-1)


def assert_close(logits, expected, tolerance, share=1.0):
    """At least this `share` of the tokens is within the tolerance.

    Rounding can tip a near tie between experts. That moves the token by much more and, through
    its KV in later layers, the tokens that attend to it.
    """
    measured = errors(logits, expected)
    assert measured.quantile(share) < tolerance, measured


def mixed_schedule(bench, tokens):
    """The logits after every token of sequence 1, in odd chunks among other sequences' rows."""
    other, pieces, start = tokens[::-1], [], 0
    for count in [1, 14, 1, 1, 31, 1, 7, *[1] * 9, len(tokens)]:
        own = slice(start, start + count)
        logits = bench.run(
            bench.row(2, other[own], start, logits=count % 2),
            bench.row(1, tokens[own], start),
        )
        pieces.append(logits[count % 2 :])
        start += count
    return torch.cat(pieces)


def compute_in_two_ranges(bench, tokens, cut, chunk):
    """Sequence 1 gets the KV before `cut`, and passes it to sequence 2, which adds the rest.

    The blocks of all later sequences hold the hidden states and the parcels.
    """
    layout = bench.runner.layout
    refs = [
        BlockRef(b"", group, depth, layout.block_size, -1)
        for depth in range(cut // layout.block_size)
        for group in range(len(layout.groups))
    ]
    packing = PackingList(layout, refs)
    tables = [[list(map(int, table)) for table in sequence] for sequence in bench.tables]
    spare = [block for sequence in tables[3:] for table in sequence for block in table]
    for_parcels, hidden = spare[: max(packing.counts)], spare[max(packing.counts) :]
    first, second = hidden, hidden[::-1]

    def compute(layer, sequence, start, end, parcels, blocks):
        slices = []
        for at in range(start, end, chunk):
            row = bench.row(sequence, tokens[at : min(at + chunk, end)], at, logits=0)
            slices.append(LayerSlice(layer, [] if slices else parcels, row, blocks, at - start))
        bench.runner.run(StepPlan([], slices=slices))

    for layer in range(len(packing.counts)):
        compute(layer, 1, 0, cut, [], first)
        bench.runner.pack(packing.parcels(layer, tables[1], for_parcels))
        compute(layer, 2, cut, len(tokens), packing.parcels(layer, tables[2], for_parcels), second)
