"""A cache of what is slow to derive from a model. It may be missing, read-only or damaged at any time."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from nnunet_fbp._support.files import digest, write_bytes

log = logging.getLogger(__name__)

_LAYOUT = 3  # Raise this when the meaning of any entry changes.
_MOST_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 32


def file_digest(path: Path) -> str:
    """Return a fingerprint of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(key: object, produce: Callable[[], bytes]) -> bytes:
    """Return what `produce` gave for this key before, or call it. The key must name all that it depends on."""
    folder = Path(os.environ.get("NNUNET_FBP_CACHE") or user_cache_path("nnunet-fbp"))
    path = folder / f"{digest([_LAYOUT, key])}.entry"
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
        if hashlib.sha256(content).digest() == checksum:
            return content
    except OSError:
        log.debug("%s is not cached yet.", path)
    content = produce()
    try:
        write_bytes(hashlib.sha256(content).digest() + content, path)
        total = 0
        for entry in sorted(folder.glob("*.entry"), key=lambda entry: -entry.stat().st_mtime):
            total += entry.stat().st_size
            if total > _MOST_BYTES:
                entry.unlink()
    except OSError as error:
        log.warning("Each run will start slowly, as the cache cannot be written (%s). Set NNUNET_FBP_CACHE.", error)
    return content
