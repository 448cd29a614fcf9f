"""The survey: where the body is in a scan, and where a model's organs should be in that body."""

from dataclasses import dataclass, field

import SimpleITK as sitk

from atlas import Body, Prior
from localizer import OrganBox
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.tiles.crop import CropPlan


@dataclass(frozen=True)
class Survey:
    """What a scan shows whatever the model: its coarse copy in HU, and the body in that."""

    coarse: sitk.Image
    body: Body


@dataclass(frozen=True)
class Placement:
    """A model's atlases and boxes on one body, in the millimetres of `Grid.upright`, and the crop that follows."""

    prior: Prior | None = None
    boxes: dict[str, OrganBox] = field(default_factory=dict)
    crop: CropPlan | None = None


def survey_scan(scan: InputScan, channel: int) -> Survey:
    """Find the body in a CT channel."""
    coarse = scan.coarse_copy(channel)
    return Survey(coarse, Body.of(coarse))


def place_model(survey: Survey, model: LoadedModel) -> Placement:
    """Register the model's atlases, locate its organs and plan the crop, as far as its settings ask for them."""
    settings = model.settings
    prior = Prior.of(survey.body, model.atlases) if model.atlases and (settings.prior or settings.crop) else None
    if not (settings.crop and sitk.GetArrayViewFromImage(survey.body.mask).any()):
        return Placement(prior)
    boxes = model.locate(survey.coarse) if model.locate else {}
    return Placement(prior, boxes, CropPlan.of(settings.organs, survey.body, prior, boxes))
