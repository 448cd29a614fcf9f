"""The coarse pass: a quick network with all of a model's organs says where each of its parts should run."""

from collections import Counter
from dataclasses import dataclass

import SimpleITK as sitk

from atlas.space import resampled
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.predict.segment import segment
from nnunet_fbp.predict.survey import Survey
from nnunet_fbp.predict.tiles.crop import CropPlan


@dataclass(frozen=True)
class CoarsePass:
    """The coarse network's labels on the grid of the body's mask, and the tiles that they took."""

    labels: LabelMap
    tiles: Counter[str]


def coarse_pass(scan: InputScan, survey: Survey, model: LoadedModel) -> CoarsePass | None:
    """Run a model's coarse network over the body, if it has one and the scan is to be cropped."""
    if model.coarse is None or not survey.may_crop(model.settings):
        return None
    data, geometry = scan.preprocess(model.coarse.configuration)
    found = segment(data, geometry, CropPlan(survey.body, {}), model.coarse, model)
    image: sitk.Image = geometry.upright_grid.image(found.scores.labels())
    return CoarsePass(
        resampled(image, survey.body.mask, nearest=True).astype(int), Counter(coarse=found.tiles["computed"])
    )
