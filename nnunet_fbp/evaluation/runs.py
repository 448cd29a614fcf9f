"""Folders of label maps, read back with whatever prediction left beside them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, read_json, validate
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.predict.record import read_record
from nnunet_fbp.scans.cases import Case, read_labels
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import record_path


@dataclass(frozen=True)
class Run:
    """A folder of label maps, or one file. Only those of nnUNetv2_predict_fbp have records."""

    path: Path

    @cached_property
    def cases(self) -> dict[str, Case]:
        """The label maps by name."""
        if cases := {case.name: case for case in find_cases(self.path) if not case.is_dicom}:
            return cases
        raise FBPError(f"{self.path} holds no label map: no NIfTI, NRRD or MetaImage file.")

    def case(self, name: str) -> Case:
        """Return a label map's case. A single file stands for any name."""
        if self.path.is_file():
            return next(iter(self.cases.values()))
        if name not in self.cases:
            raise FBPError(f"{self.path.name} has no prediction of this name.")
        return self.cases[name]

    def labels(self, name: str, like: sitk.Image | None = None) -> sitk.Image:
        """Read a label map, which must be on the grid of `like`."""
        return read_labels(self.case(name).sources[0], like).image

    @property
    def folder(self) -> Path:
        """Where the records are."""
        return self.path.parent if self.path.is_file() else self.path

    def record(self, name: str) -> Json:
        """Return a case's record, or an empty one."""
        return dict(read_record(record_path(self.folder, self.case(name).name)) or {})

    @cached_property
    def first_record(self) -> Json:
        """Any one record, for what all of a run's share."""
        return next(filter(None, map(self.record, self.cases)), {})

    @property
    def reference(self) -> Profile | None:
        """The kernels that the model expects."""
        content = self.first_record.get("reference")
        return validate(Profile, content, self.folder) if content else None


def description_of(*runs: Run) -> Json:
    """Return the first dataset.json in or just above some folders, or nothing."""
    paths = [run.folder / "dataset.json" for run in runs]
    paths.insert(1, runs[0].folder.parent / "dataset.json")
    return next((read_json(path) for path in paths if path.is_file()), {})
