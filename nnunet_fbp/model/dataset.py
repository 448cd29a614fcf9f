"""The labelled scans of an nnU-Net raw dataset."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import SimpleITK as sitk
from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from nnunet_fbp._support.errors import FBPError, naming
from nnunet_fbp._support.files import Json, read_json, validate
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.roots import dataset_folder, names_folder
from nnunet_fbp.scans.cases import Case, read_labels, volume_file


class _Description(BaseModel):
    """The keys of a dataset.json that must be there, and well formed."""

    model_config = ConfigDict(defer_build=True)
    labels: dict[str, int | list[int]]
    file_ending: str
    channel_names: dict[int, str] = Field(validation_alias=AliasChoices("channel_names", "modality"))


@dataclass(frozen=True)
class Dataset:
    """A dataset's folder and the content of its dataset.json."""

    folder: Path
    description: Json

    @classmethod
    def open(cls, dataset: Path | str) -> Self:
        """Open a dataset's folder, or the one in nnUNet_raw with this number or name."""
        folder = Path(dataset) if names_folder(dataset) else dataset_folder("nnUNet_raw", str(dataset))
        if not (path := folder / "dataset.json").is_file():
            raise FBPError(f"{path} does not exist.")
        validate(_Description, description := read_json(path), path)
        return cls(folder, description)

    @classmethod
    def named(cls, name: str) -> Self:
        """Open the dataset that nnU-Net's commands mean by a name, whatever the working directory holds."""
        return cls.open(dataset_folder("nnUNet_raw", name))

    @property
    def labels(self) -> Labels:
        """What the label maps' values mean."""
        try:
            return Labels.from_dataset(self.description)
        except KeyError as error:
            raise FBPError(f"{self.folder / 'dataset.json'} lacks {error}.") from None

    def with_labels(self, added: Mapping[str, int]) -> Self:
        """Return the dataset with some more labels in its description."""
        labels = sorted((self.description["labels"] | dict(added)).items(), key=lambda item: item[1])
        return replace(self, description=self.description | {"labels": dict(labels)})

    @property
    def ct_channels(self) -> list[int]:
        """The channels that are named CT."""
        names = self.description.get("channel_names") or self.description.get("modality", {})
        return [number for number, name in enumerate(names.values()) if name.casefold() == "ct"]

    @property
    def channel_count(self) -> int:
        """The number of files that make up a scan."""
        return len(next(iter(self.cases)).sources)

    @cached_property
    def cases(self) -> dict[Case, Path]:
        """Each training case, with the file of its labels."""
        if "dataset" in self.description:
            from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

            listed = get_filenames_of_train_images_and_targets(str(self.folder), self.description)
            found = {name: (files["images"], files["label"]) for name, files in listed.items()}
        else:  # nnU-Net would start twelve processes to match every name against every other.
            ending, found = self.description["file_ending"], {}
            for path in sorted((self.folder / "imagesTr").glob(f"[!.]*{ending}")):
                if not (match := re.fullmatch(r"(.+)_\d{4}", path.name.removesuffix(ending))):
                    raise FBPError(f"{path} must be named CASE_0000{ending}, with the number of its channel.")
                found.setdefault(match[1], ([], self.folder / "labelsTr" / (match[1] + ending)))[0].append(path)
        if not found:
            raise FBPError(f"{self.folder} has no training scan. Check imagesTr, and file_ending in dataset.json.")
        return {Case(name, tuple(map(volume_file, found[name][0]))): Path(found[name][1]) for name in sorted(found)}

    @property
    def paths(self) -> list[Path]:
        """The files that are read."""
        scans = (path for case in self.cases for path in case.paths)
        return [self.folder / "dataset.json", *scans, *self.cases.values()]

    def read(self, case: Case) -> tuple[list[sitk.Image], sitk.Image]:
        """Return a case's channels and its label map, all checked."""
        channels = [scan.image for scan in case.read(self.ct_channels or [0])]
        with naming(case.name):
            return channels, read_labels(self.cases[case], channels[0]).image

    def read_ct(self, case: Case) -> tuple[sitk.Image, sitk.Image]:
        """Return a case's first CT channel and its label map."""
        channels, labels = self.read(case)
        return channels[(self.ct_channels or [0])[0]], labels
