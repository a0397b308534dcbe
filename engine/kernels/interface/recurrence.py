"""The ops of layers that keep a recurrent state in place of KV."""

from engine.kernels.interface.base import Backend


class Recurrence(Backend):
    pass
