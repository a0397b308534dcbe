"""Finds what only the cycle collector would free. The services run it rarely."""

import gc
from contextlib import contextmanager


@contextmanager
def no_garbage_of(*kinds):
    """The block must leave no object of these kinds in, or behind, an unreachable cycle."""
    gc.collect()
    gc.disable()
    try:
        yield
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        left = [type(each).__name__ for each in gc.garbage if isinstance(each, kinds)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
    assert not left, f"only a collection frees {left}"
