"""What the pipeline is given: a scan, and a model that is ready to run."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self, cast

import SimpleITK as sitk

from atlas import Atlas
from localizer import OrganBox
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.labels import Labels, Organs, same_name
from nnunet_fbp.predict.anatomy import ADULT_ML
from nnunet_fbp.predict.devices.seam import Runner
from nnunet_fbp.predict.settings import Settings
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.inputs import network_input
from nnunet_fbp.scans.coarse import coarse_copy
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.scan import Remarks

Locate = Callable[[sitk.Image], dict[str, OrganBox]]


@dataclass(frozen=True)
class InputScan:
    """The checked channels of one scan, with a cascade's previous labels and their reader's remarks."""

    channels: Sequence[sitk.Image]
    previous_stage: sitk.Image | None = None
    remarks: Remarks = field(default_factory=Remarks)
    nifti_header: object = None
    has_voxels: ClassVar[bool] = True  # Validation has only the grid.

    def on_grid(self, grid: Grid) -> InputScan:
        """Return the same voxels under another header."""
        previous = None if self.previous_stage is None else grid.placed(sitk.Image(self.previous_stage))
        return replace(self, channels=[grid.placed(sitk.Image(c)) for c in self.channels], previous_stage=previous)

    def coarse_copy(self, channel: int) -> sitk.Image:
        """Return a small copy of a channel in HU."""
        return coarse_copy(self.channels[channel])

    def preprocess(self, configuration: Configuration) -> tuple[Floats, Geometry]:
        """Return a network's input, and how it lies in the scan."""
        if custom := configuration.custom_preprocessor:
            return cast(tuple[Floats, Geometry], custom(self.channels, configuration, self.previous_stage))
        geometry = Geometry.of(self.channels, configuration)
        return network_input(self.channels, geometry, configuration, self.previous_stage), geometry


@dataclass(frozen=True)
class LoadedNetwork:
    """One network of a model.

    Attributes:
        organs: Those of its organs that are wanted.
        open: Gives it on its device. It may still be loading, or be loaded only now and dropped after use.
        learnt_mirrors: Its axes along which its training mirrored the scans.
    """

    configuration: Configuration
    organs: Organs
    open: Callable[[], Runner]
    learnt_mirrors: tuple[int, ...] = ()


@dataclass(frozen=True)
class LoadedModel:
    """A model's networks, with all that the stages need besides.

    Attributes:
        configuration: The first network's, with the labels of all.
        coarse: A quick network with every organ, which says where to run the others.
        reference: The kernels that it expects.
        locate: Gives the boxes of its organs, if any of them has one.
        fingerprint: A digest of the weights and options, for the record.
        turn: Held while the network runs, as one scan's tiles take all cores.
        target: What scans are adapted to, if they are.
    """

    configuration: Configuration
    settings: Settings
    networks: Sequence[LoadedNetwork]
    atlases: Sequence[Atlas] = ()
    locate: Locate | None = None
    reference: Profile | None = None
    fingerprint: str = ""
    has_postprocessing: bool = False
    turn: threading.Lock = field(default_factory=threading.Lock)
    coarse: LoadedNetwork | None = None
    target: Target | None = None

    @classmethod
    def of(
        cls,
        configuration: Configuration,
        settings: Settings,
        runner: Runner,
        atlases: Sequence[Atlas] = (),
        locate: Locate | None = None,
    ) -> Self:
        """Return a model of one network."""
        network = LoadedNetwork(configuration, settings.organs, lambda: runner)
        return cls(configuration, settings, [network], atlases, locate)

    @property
    def labels(self) -> Labels:
        """What the values of its label maps mean."""
        return self.configuration.labels

    @cached_property
    def typical_ml(self) -> dict[str, float]:
        """The usual volume of each wanted organ that an atlas or its name tells."""
        known, volumes = {organ.value: organ.typical_ml for atlas in self.atlases for organ in atlas.steady}, {}
        for name, values in self.settings.organs.items():
            if known.keys() >= set(values):
                volumes[name] = sum(known[value] for value in values)
            elif adult := same_name(name, ADULT_ML):
                volumes[name] = ADULT_ML[adult]
        return volumes
