"""The error that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class FBPError(ValueError):
    """Input that cannot be used. The message names the cause and what to do."""


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put the file or case that was being handled in front of an error's message."""
    try:
        yield
    except FBPError as error:
        raise FBPError(f"{subject}: {error}") from None
