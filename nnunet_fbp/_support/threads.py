"""Sharing array work between cores. NumPy, SciPy and SimpleITK release the interpreter's lock."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy  # noqa: F401  # loads the BLAS that is to be limited
from threadpoolctl import ThreadpoolController

from nnunet_fbp._support.cores import cpu_count

_libraries = cache(ThreadpoolController)
_blas_lock, _blas_limit, _blas_users = threading.Lock(), ExitStack(), 0
_thread = threading.local()


@contextmanager
def _single_threaded_blas() -> Iterator[None]:
    """Keep BLAS from starting threads within ours. The limit is the process's, so the last user lifts it."""
    global _blas_users
    with _blas_lock:
        if not _blas_users:
            _blas_limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _blas_users += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_users -= 1
            if not _blas_users:
                _blas_limit.close()


def thread_imap[A, B](function: Callable[[A], B], items: Iterable[A], limit: int | None = None) -> Generator[B]:
    """Yield the results in order, from one thread for each core, or from at most `limit`.

    An error or Ctrl-C cancels the items that have not begun, also those of any call within `function`.
    """
    stops = *getattr(_thread, "stops", ()), threading.Event()

    def call(item: A) -> B:
        if any(stop.is_set() for stop in stops):
            raise KeyboardInterrupt
        _thread.stops = stops
        return function(item)

    with _single_threaded_blas(), ThreadPoolExecutor(min(cpu_count(), limit or cpu_count())) as pool:
        try:
            yield from pool.map(call, items)
        finally:
            stops[-1].set()


def thread_map[A, B](function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Return all results of `thread_imap`."""
    return list(thread_imap(function, items))
