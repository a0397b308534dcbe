class BenchError(Exception):
    """A benchmark cannot run or go on. The message names the cause, and is all that is printed."""
