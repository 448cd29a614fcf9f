"""Sharing array work between cores. NumPy, SciPy and SimpleITK release the interpreter's lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def cpu_count() -> int:
    """Return the number of cores that this process may use, which a cluster may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_imap(function: Callable[[A], B], items: Iterable[A], most: int | None = None) -> Iterator[B]:
    """Yield the results in order, from one thread a core. An error or Ctrl-C cancels what has not begun."""
    with ThreadPoolExecutor(max(1, min(cpu_count(), most or cpu_count()))) as pool:
        yield from pool.map(function, items)


def thread_map(function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Return all results of `thread_imap`."""
    return list(thread_imap(function, items))
