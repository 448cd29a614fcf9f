"""How every command names its outputs, and what they may replace.

Outputs are checked here before any work is done, and are then written whole by `_support.files.replacing`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.volumes import ending_of


@dataclass(frozen=True)
class ResultFiles:
    """The files of one case's prediction. The optional ones are None unless they were asked for."""

    labels: Path
    record: Path
    probabilities: Path | None = None
    dicom_seg: Path | None = None

    @classmethod
    def of(cls, case: Case, folder: Path, *, probabilities: bool = False, dicom_seg: bool = False) -> "ResultFiles":
        """Name a case's files in a folder of results."""
        return cls(
            folder / case.file_name,
            record_path(folder, case.name),
            folder / f"{case.name}.npz" if probabilities else None,
            folder / f"{case.name}.seg.dcm" if dicom_seg and case.is_dicom else None,
        )

    @property
    def paths(self) -> list[Path]:
        """All files, with the .pkl that nnU-Net expects beside probabilities."""
        properties = self.probabilities and self.probabilities.with_suffix(".pkl")
        return [path for path in (self.labels, self.record, self.probabilities, properties, self.dicom_seg) if path]


def record_path(folder: Path, case: str) -> Path:
    """Return the file of a case's record."""
    return folder / f"{case}.json"


def output_paths(cases: Sequence[Case], output: Path, other_inputs: Sequence[Case] = ()) -> dict[Case, Path]:
    """Return where each case's image goes: into the folder `output`, or to that file if it names one."""
    if ending_of(output) and len(cases) > 1:
        raise FBPError(f"There are {len(cases)} scans, so {output} must be a folder.")
    paths = {case: output if ending_of(output) else output / case.file_name for case in cases}
    check_no_overwrite([*cases, *other_inputs], paths.values())
    return paths


def check_no_overwrite(cases: Iterable[Case], outputs: Iterable[Path]) -> None:
    """Refuse to write where an input lies."""

    def identity(path: Path) -> tuple[int, int]:
        return path.stat().st_dev, path.stat().st_ino

    inputs = {identity(path) for case in cases for path in case.paths if path.exists()}
    for output in outputs:
        if output.exists() and identity(output) in inputs:
            raise FBPError(f"The result would overwrite the input {output}. Choose another place for it.")


def check_ending(path: Path, *endings: str) -> None:
    """Refuse an output whose name does not end as its format needs."""
    if path.suffix.lower() not in endings:
        raise FBPError(f"{path} must end in {' or '.join(endings)}.")


def check_new_folder(folder: Path) -> None:
    """Refuse a folder that holds anything, for a command that fills a whole one."""
    if folder.exists() and any(folder.iterdir()):
        raise FBPError(f"{folder} is not empty. Give a new folder.")
