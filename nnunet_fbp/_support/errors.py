"""The error that users are meant to read."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import TracebackType


class FBPError(ValueError):
    """Input that cannot be used. The message names the cause and what to do."""


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put the file or case that was being handled in front of an error's message."""
    try:
        yield
    except FBPError as error:
        raise FBPError(f"{subject}: {error}") from None


@cache
def print_plainly() -> None:
    """Let an FBPError that ends one of nnU-Net's own commands show as its message, without a traceback."""
    earlier = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, FBPError):
            print(f"{Path(sys.argv[0]).name}: error: {error}", file=sys.stderr)
        else:
            earlier(kind, error, traceback)

    sys.excepthook = show
