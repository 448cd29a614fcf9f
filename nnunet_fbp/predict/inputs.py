"""What the pipeline is given: a scan, and a model that is ready to run."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import SimpleITK as sitk

from atlas import Atlas
from localizer import OrganBox
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.predict.engines.ensemble import Ensemble
from nnunet_fbp.predict.settings import Settings
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.inputs import network_input
from nnunet_fbp.scans.coarse import coarse_copy

Locate = Callable[[sitk.Image], dict[str, OrganBox]]


@dataclass(frozen=True)
class InputScan:
    """The checked channels of one scan, with what their reader noted and a cascade's previous labels."""

    channels: Sequence[sitk.Image]
    previous_stage: sitk.Image | None = None
    notes: tuple[str, ...] = ()
    nifti_header: object = None

    def coarse_copy(self, channel: int) -> sitk.Image:
        """Return a small copy of a channel in HU."""
        return coarse_copy(self.channels[channel])

    def preprocess(self, configuration: Configuration) -> tuple[Floats, Geometry]:
        """Return a network's input, and how it lies in the scan."""
        geometry = Geometry.of(self.channels, configuration)
        return network_input(self.channels, geometry, configuration, self.previous_stage), geometry


@dataclass(frozen=True)
class LoadedModel:
    """A model's compiled networks, with all that the stages need besides.

    Attributes:
        reference: The kernels that it expects.
        locate: Gives the boxes of its organs, if they are of use.
        fingerprint: A digest of the weights and options, for the record.
        turn: Held while the network runs, as one scan's tiles take all cores.
    """

    configuration: Configuration
    settings: Settings
    ensemble: Ensemble
    atlases: Sequence[Atlas] = ()
    locate: Locate | None = None
    reference: Profile | None = None
    fingerprint: str = ""
    has_postprocessing: bool = False
    turn: threading.Lock = field(default_factory=threading.Lock)
