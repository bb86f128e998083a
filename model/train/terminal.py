"""Signals that stop a run, and output that may have nowhere to go."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO


@contextmanager
def on_stop_signals(action: Callable[[int], None], *more: int) -> Iterator[None]:
    """Within the block, stop signals call `action` with their number, and end nothing."""
    numbers = [signal.SIGINT, signal.SIGTERM, *more]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        numbers.append(signal.SIGHUP)
    handlers = {number: signal.signal(number, lambda got, _: action(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class ForgivingStream:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with suppress(OSError):  # a path may hold bytes that are no text
            self.stream.write(text.encode(errors="backslashreplace").decode())
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self.stream.flush()


def forgive_lost_output() -> None:
    """A closed terminal or pipe, or a full disk, then fails no print, nor the flush at exit."""
    for name in ("stdout", "stderr"):
        if stream := getattr(sys, name):
            setattr(sys, name, ForgivingStream(stream))
