"""Python's garbage collector, set for a process of our own. A library call leaves it alone."""

import atexit
import gc


def collect_less() -> None:
    """torch and numba load many objects that all stay. Searching them is a fifth of start-up."""
    gc.set_threshold(10_000)  # low enough that tensors in a cycle are still freed soon
    atexit.register(gc.freeze)
