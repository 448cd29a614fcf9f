"""Sharing array work between cores. NumPy, SciPy and SimpleITK release the interpreter's lock."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy  # noqa: F401  # loads the BLAS that is to be limited
from threadpoolctl import ThreadpoolController

A = TypeVar("A")
B = TypeVar("B")


def cpu_count() -> int:
    """Return the number of cores that this process may use, which a cluster may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_libraries = cache(ThreadpoolController)


def thread_imap(function: Callable[[A], B], items: Iterable[A], limit: int | None = None) -> Iterator[B]:
    """Yield the results in order, from a thread a core or `limit`. An error or Ctrl-C cancels what has not begun."""
    # BLAS would start a thread a core within each of these.
    with (
        _libraries().limit(limits=1, user_api="blas"),
        ThreadPoolExecutor(min(cpu_count(), limit or cpu_count())) as pool,
    ):
        yield from pool.map(function, items)


def thread_map(function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Return all results of `thread_imap`."""
    return list(thread_imap(function, items))
