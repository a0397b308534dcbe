"""The records of csrc/recurrence.h."""

from engine.kernels.native.records import Recorder


class NativeRecurrence(Recorder):
    pass
