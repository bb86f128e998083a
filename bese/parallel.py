"""Work on batches in several threads, with the results in order and the memory bounded."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from bese.errors import BeseError

Item = TypeVar("Item")
Result = TypeVar("Result")

_WEIGHT_PER_WORKER = 32_000_000


def worker_count(asked: int | None) -> int:
    """By default, one for each core that this process may use."""
    if asked is not None:
        if asked < 1:
            raise BeseError(f"--workers is {asked}. Give 1 or more.")
        return asked
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    work: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    weight: Callable[[Item], int] = lambda item: 0,
) -> Generator[Result, None, None]:
    """Like `map`, also in this: if `items` fails, the results before the failure come first."""
    pending: deque[tuple[Future[Result], int]] = deque()
    pool = ThreadPoolExecutor(workers)
    remaining, failure = iter(items), None
    try:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            pending.append((pool.submit(work, item), weight(item)))
            while pending and (
                pending[0][0].done()
                or len(pending) > 2 * workers
                or sum(size for _, size in pending) > workers * _WEIGHT_PER_WORKER
            ):
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
        if failure:
            raise failure
    finally:
        pool.shutdown(cancel_futures=True)
