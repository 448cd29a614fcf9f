"""The survey: where the body is in a scan and how it lies, and where a model's organs should be in that body."""

from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from atlas import Body, Prior
from atlas.space import Matrix
from localizer import OrganBox
from nnunet_fbp.predict.inputs import InputScan, LoadedModel, LoadedNetwork
from nnunet_fbp.predict.position.finding import SMALL_WIDTH_MM, Position, find_position, turned_grid
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.settings import Settings
from nnunet_fbp.predict.tiles.crop import CropPlan
from nnunet_fbp.scans.coarse import coarse_copy
from nnunet_fbp.scans.grid import Grid

_SURE_BOX = 0.8  # A less confident box is often in the wrong place.


@dataclass(frozen=True)
class Survey:
    """What a scan shows whatever the model.

    Attributes:
        stated: The grid in the scan's header.
        grid: The grid on which it is labelled, which is another if the scan was turned.
        coarse: Its coarse copy in HU. That and the body lie in the millimetres of `grid.upright`.
    """

    stated: Grid
    grid: Grid
    coarse: sitk.Image
    body: Body
    position: Position

    @property
    def is_turned(self) -> bool:
        """Whether the header was overruled."""
        return self.grid != self.stated

    @property
    def to_patient(self) -> Matrix:
        """The 4×4 matrix from the survey's millimetres to those of the scan's own header."""
        return self.stated.affine @ np.linalg.inv(self.grid.upright.affine)

    @property
    def is_usual(self) -> bool:
        """Whether this is what the localizer knows: the trunk of an adult who lies as `grid` says."""
        is_upright = (self.position.is_as_stated or self.is_turned) and not self.position.is_mirrored
        return self.position.has_trunk and is_upright and self.body.width_mm >= SMALL_WIDTH_MM

    def may_crop(self, settings: Settings) -> bool:
        """Tell whether the scan is to be cropped. A small body takes few tiles anyway."""
        return settings.crop and self.body.width_mm >= SMALL_WIDTH_MM


@dataclass(frozen=True)
class Placement:
    """A model's atlases and boxes on one body, in the survey's millimetres."""

    prior: Prior | None = None
    boxes: dict[str, OrganBox] = field(default_factory=dict)

    @property
    def sure_boxes(self) -> dict[str, OrganBox]:
        """The boxes that can be relied on."""
        return {name: box for name, box in self.boxes.items() if box.confidence >= _SURE_BOX}


def survey_scan(scan: InputScan, channel: int, *, may_turn: bool) -> Survey:
    """Find the body in a CT channel, and how it lies."""
    coarse, stated = scan.coarse_copy(channel), Grid.of(scan.channels[channel])
    body = Body.of(coarse)
    position = find_position(coarse, body)
    if not (position.turn and may_turn):
        return Survey(stated, stated, coarse, body, position)
    grid = turned_grid(stated, position.turn)
    coarse = coarse_copy(grid.placed(sitk.Image(scan.channels[channel])))
    return Survey(stated, grid, coarse, Body.of(coarse), position)


def place_model(survey: Survey, model: LoadedModel) -> Placement:
    """Register the model's atlases and locate its organs, as far as its settings ask for them."""
    settings = model.settings
    prior = Prior.of(survey.body, model.atlases) if model.atlases and (settings.prior or settings.crop) else None
    return Placement(prior, model.locate(survey.coarse) if model.locate and survey.is_usual else {})


def plan_crop(
    network: LoadedNetwork, survey: Survey, placement: Placement, coarse: LabelMap | None, model: LoadedModel
) -> CropPlan | None:
    """Return where a network is to look first: by the labels of a `coarse` pass, or else by boxes and the atlas."""
    if not survey.may_crop(model.settings):
        return None
    if coarse is not None:
        return CropPlan.after(coarse, network.organs, network.configuration.labels.organs, survey.body)
    guides = (placement.prior, placement.sure_boxes) if survey.is_usual else (None, {})
    return CropPlan.of(network.organs, model.typical_ml, survey.body, *guides)
