"""The handful of ops that every model is written over, and that every back end implements.

Activations are float32 `[tokens, width]`, with heads side by side. An op accepts column slices
(`qkv[:, :n]`), never changes an argument, and returns a new tensor. Any dimensions work.
"""

from engine.kernels.interface.attention import Attention, Indexer, PagedAttention, Rope
from engine.kernels.interface.base import Graphs, Norm
from engine.kernels.interface.products import Activation, Matrix, Products, Routing
from engine.kernels.interface.recurrence import Delta, DeltaHead, Recurrence

__all__ = [
    "Activation",
    "Attention",
    "Delta",
    "DeltaHead",
    "Graphs",
    "Indexer",
    "Kernels",
    "Matrix",
    "Norm",
    "Rope",
    "Routing",
]


class Kernels(Products, PagedAttention, Recurrence):
    """All the ops. Each back end implements these three parts in a file each."""
