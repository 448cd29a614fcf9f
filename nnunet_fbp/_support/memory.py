"""Telling glibc's allocator how a program that works on large arrays uses memory."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_GLIBC = ctypes.CDLL("libc.so.6") if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Reuse large blocks, in every thread. Faulting each array in anew costs a third of a training step."""
    if _GLIBC:
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 1 << 30), (_M_ARENA_MAX, 1)):
            _GLIBC.mallopt(option, value)


def return_freed_memory() -> None:
    """Give the system back what one stage has freed, as the next one's threads would not reuse it."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
