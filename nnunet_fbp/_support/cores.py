"""How many cores this process may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from math import ceil
from pathlib import Path

from nnunet_fbp._support.errors import FBPError

_OWN = "NNUNET_FBP_THREADS"
_LIBRARIES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"


def cpu_count() -> int:
    """Return the number of threads to run: what the user asked for, or what a cluster or a container allows."""
    if asked := os.environ.get(_OWN):
        if not asked.isdecimal() or int(asked) < 1:
            raise FBPError(f"--threads and {_OWN} take a whole number from 1 up, not {asked}.")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *quotas()])


@cache
def quotas(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> tuple[int, ...]:
    """Return the CPU quota, in cores, of each of Linux's control groups that holds this process and has one."""
    found = []
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # versions 1 and 2
        for group in (path := Path(name.lstrip("/")), *path.parents):
            with suppress(OSError, ValueError):  # No quota is "max" or -1, or has no file.
                text = " ".join((groups / controllers / group / file).read_text() for file in files)
                quota, period = map(int, text.split())
                found += [ceil(quota / period)] * (quota > 0)
    return tuple(found)


@contextmanager
def limited_threads(asked: int | None) -> Iterator[None]:
    """Hold our own pools, and the libraries that are imported meanwhile, to `asked` threads or to a quota."""
    before = {name: os.environ.get(name) for name in (_OWN, *_LIBRARIES)}
    try:
        if asked is not None:
            os.environ[_OWN] = str(asked)
        if _OWN in os.environ or quotas():
            os.environ.update(dict.fromkeys(_LIBRARIES, str(cpu_count())))
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
