"""How every command names its outputs, and what they may replace.

There is one rule: a command replaces only what it wrote itself from the same source path. Each file therefore
carries a stamp, which is a digest of the command and its source. Outputs are checked here before any work is done,
and are then written whole by `_support.files.replacing`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_fbp._support.batch import attempt
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import digest, read_json
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.scans.cases import Case, place_of, volume_file
from nnunet_fbp.scans.volumes import ending_of, sealed, writable_ending

SLICER_ENDING = ".seg.nrrd"
RECORD_FORMAT = "nnunet-fbp-record"
_STAMP_WITHIN_BYTES = 2**16
_MOST_VOLUMES_IN_MEMORY = 2


def record_path(folder: Path, case: str) -> Path:
    """Return the file of a case's record."""
    return folder / f"{case}.json"


def is_extra(path: Path) -> bool:
    """Tell a case's folder of masks, or its file for 3D Slicer, by the record beside it. Neither is a case."""
    if not (path.name.endswith(SLICER_ENDING) or path.is_dir()):
        return False
    record = record_path(path.parent, path.name.removesuffix(SLICER_ENDING))
    if not (record.is_file() and holds(record, RECORD_FORMAT)):
        return False
    # Results may have been written beside the very folder that holds their scan.
    return not path.is_dir() or not place_of(read_json(record)["source"][0]).resolve().is_relative_to(path.resolve())


def stamp_of(command: str, *sources: Path | str) -> str:
    """Return the text by which a command knows its own output. It does not give the sources' names away."""
    return f"nnunet-fbp:{digest([command, *(str(Path(source).resolve()) for source in sources)])}"


@dataclass(frozen=True)
class Output:
    """A file that is to be written. `is_ours` tells whether what lies there now came from the same source."""

    path: Path
    is_ours: Callable[[], bool]
    is_ct: bool = False

    @classmethod
    def stamped(cls, path: Path, stamp: str) -> Output:
        """Return a file that holds its stamp as plain text."""
        return cls(path, lambda: holds(path, stamp))

    @classmethod
    def volume(cls, path: Path, stamp: str, *, is_ct: bool = False) -> Output:
        """Return a volume. It is no longer ours once someone has edited its voxels."""

        def is_ours() -> bool:
            scan = volume_file(path).read()
            return scan.stamp == sealed(stamp, scan.image)

        return cls(path, is_ours, is_ct)


def holds(path: Path, text: str) -> bool:
    """Tell whether some text is near the start or the end of a file."""
    with path.open("rb") as file:
        start = file.read(_STAMP_WITHIN_BYTES)
        file.seek(max(len(start), path.stat().st_size - _STAMP_WITHIN_BYTES))
        return text.encode() in start + file.read()


def output_paths(cases: Sequence[Case], output: Path) -> dict[Case, Path]:
    """Return where each case's image goes: into the folder `output`, or to that file if it names one."""
    if ending_of(output):
        writable_ending(output)
        if len(cases) > 1:
            raise FBPError(f"There are {len(cases)} scans, so {output} must be a folder.")
    return {case: output if ending_of(output) else output / case.file_name for case in cases}


def check_outputs(outputs: Iterable[Output], inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
    """Refuse to replace a file that is not ours. With `overwrite`, only inputs and CT scans are still refused."""

    def identity(path: Path) -> tuple[int, int]:
        return path.stat().st_dev, path.stat().st_ino

    def check(output: Output) -> None:
        if identity(output.path) in read:
            raise FBPError(f"The result would overwrite the input {output.path}. Choose another place for it.")
        if _is_so(output.is_ours):
            return
        if not output.is_ct and _is_so(lambda: bool(Case("", (volume_file(output.path),)).read())):
            raise FBPError(f"The result would overwrite {output.path}, which is a CT. Choose another place for it.")
        if not overwrite:
            raise FBPError(
                f"The result would overwrite {output.path}, which this command did not write from the same source, "
                "or which was edited since. Choose another place for it, or give --overwrite."
            )

    read = {identity(path) for path in inputs if path.exists()}
    list(thread_imap(check, [output for output in outputs if output.path.exists()], _MOST_VOLUMES_IN_MEMORY))


def _is_so(test: Callable[[], bool]) -> bool:
    """Return a test of someone's file, which is false if the file is not even of the kind tested for."""
    return attempt(test) is True


def check_ending(path: Path, *endings: str) -> None:
    """Refuse an output whose name does not end as its format needs."""
    if path.suffix.lower() not in endings:
        raise FBPError(f"{path} must end in {' or '.join(endings)}.")


def check_new_folder(folder: Path) -> None:
    """Refuse a folder that holds anything, for a command that fills a whole one."""
    if folder.exists() and any(folder.iterdir()):
        raise FBPError(f"{folder} is not empty. Give a new folder.")
