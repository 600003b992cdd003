"""Gives a Python peer the garbage collector settings that the `uvactor` command applies by default."""

import gc


def tune_garbage_collector() -> None:
    gc.freeze()
    gc.set_threshold(20_000)
