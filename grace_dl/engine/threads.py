"""The few threads that a bucket's spans are shared among."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from typing import Any, Callable, Iterable, Sequence

#: More than these only wait for memory.
MOST_THREADS = 4


@lru_cache(maxsize=None)
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "grace_dl")


def mapper(threads: int) -> Callable[..., Iterable[Any]]:
    def over_threads(work: Callable[[Any], Any], items: Sequence[Any]) -> Iterable[Any]:
        if len(items) == 1:
            return map(work, items)
        # A forked child has none of its parent's threads, hence the process id.
        pool = _pool(min(threads, MOST_THREADS), os.getpid())
        # With an item for each thread, this one takes its share rather than sleep and be woken.
        own = items[:1] if len(items) <= threads else []
        futures = [pool.submit(work, item) for item in items[len(own) :]]
        try:
            results = list(map(work, own))
        finally:
            wait(futures)
        return results + [future.result() for future in futures]

    return over_threads if threads > 1 else map
