"""Scans in zip files, which are unpacked into a temporary folder whenever they are needed."""

import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json
from nnunet_fbp.scans.cases import Source
from nnunet_fbp.scans.scan import Scan

_MOST_BYTES, _MOST_FILES = 8 * 2**30, 100_000


@dataclass(frozen=True)
class Zipped:
    """A source in an archive. The paths of `inner` are written as if the archive were a folder."""

    archive: Path
    inner: Source
    members: frozenset[Path]

    @classmethod
    def of(cls, archive: Path, source: Source, folder: Path) -> Self:
        """Return a source that was found where the archive was unpacked."""
        members = (path.relative_to(folder) for path in source.paths if path.is_relative_to(folder))
        return cls(archive, source.moved(folder, archive), frozenset(members))

    @property
    def paths(self) -> tuple[Path, ...]:
        """The file that is read."""
        return (self.archive,)

    @property
    def ending(self) -> str:
        """The ending of its results."""
        return self.inner.ending

    def __str__(self) -> str:
        return str(self.inner)

    def manifest(self) -> Json:
        """Return the way back to the source, for a record."""
        return self.inner.manifest() | {"archive": str(self.archive)}

    def moved(self, old: Path, new: Path) -> Self:
        """Return the source as it is once a folder above it has moved."""
        return replace(self, archive=new / self.archive.relative_to(old), inner=self.inner.moved(old, new))

    def read(self) -> Scan:
        """Unpack the source and read it."""
        with on_disk(self) as source:
            return source.read()


@contextmanager
def on_disk(source: Source) -> Iterator[Source]:
    """Yield a source whose files can be opened."""
    if isinstance(source, Zipped):
        with unpacked(source.archive, source.members) as folder:
            yield source.inner.moved(source.archive, folder)
    else:
        yield source


@contextmanager
def unpacked(archive: Path, members: Collection[Path] | None = None) -> Iterator[Path]:
    """Yield a temporary folder, named as the archive, with some or all of its files."""
    with TemporaryDirectory() as temporary:
        (folder := Path(temporary, archive.stem.strip(".") or "archive")).mkdir()
        try:
            with zipfile.ZipFile(archive) as opened:
                # zipfile gives no more of a file than is declared, makes no links, and stays within the folder.
                items = opened.infolist()
                if len(items) > _MOST_FILES or sum(item.file_size for item in items) > _MOST_BYTES:
                    raise FBPError(f"it holds over {_MOST_FILES:,} files or {_MOST_BYTES >> 30} GiB. Unpack it first.")
                if any(item.flag_bits & 1 for item in items):
                    raise FBPError("it is locked with a password. Unpack it first.")
                opened.extractall(folder, [item for item in items if members is None or _path_of(item) in members])
        except FBPError:
            raise
        except Exception as error:  # Each of zipfile's codecs has errors of its own.
            raise FBPError(f"it cannot be unpacked ({error}).") from None
        yield folder


def _path_of(item: zipfile.ZipInfo) -> Path:
    """Return where zipfile puts a member."""
    return Path(*(part for part in item.filename.split("/") if part != ".."))
