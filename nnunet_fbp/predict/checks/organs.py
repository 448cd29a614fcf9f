"""What can be told of each organ's result without true labels."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from atlas import Review
from atlas.maps import is_lesion
from atlas.space import transformed
from localizer import OrganBox
from nnunet_fbp._support.files import Json
from nnunet_fbp.predict.quality import OrganResult
from nnunet_fbp.predict.survey import Survey
from nnunet_fbp.predict.tiles.crop import reaches_an_end
from nnunet_fbp.scans.scan import Gap

_LEAST_QUALITY = 0.7
_LEAST_JUDGED_ML, _LEAST_JUDGED_SHARE = 20.0, 0.25  # Less of an organ than this is nearly all border.
_VERY_SURE_BOX, _LEAST_BOX_ML = 0.9, 100.0
_LEAST_FILL, _LEAST_IN_BOX, _BOX_MARGIN_MM = 0.08, 0.5, 15.0
_MOST_RATIO = 3.0  # to the usual volume, which is 3.5 standard deviations of healthy organs
_LARGE_STRAY_ML = 100.0  # nearly a kidney


def check_quality(
    organs: Mapping[str, OrganResult], measurements: Mapping[str, Json], typical_ml: Mapping[str, float]
) -> Iterator[str]:
    """Yield the organs of which the network is unsure, and those whose volumes are far from usual."""
    for name, organ in organs.items():
        ml, is_cut, usual_ml = measurements[name]["volume_ml"], measurements[name]["is_cut"], typical_ml.get(name)
        is_enough = ml >= _LEAST_JUDGED_ML and (not is_cut or ml >= _LEAST_JUDGED_SHARE * (usual_ml or 0))
        if is_enough and organ.quality < _LEAST_QUALITY and not is_lesion(name):
            yield f"the network is unsure of {name}, whose quality is {organ.quality:.2f}"
        elif usual_ml and (ml > _MOST_RATIO * usual_ml or (ml < usual_ml / _MOST_RATIO and not is_cut)):
            yield f"{name} has {ml:.0f} ml, where {usual_ml:.0f} ml is usual"


def check_boxes(
    organs: Mapping[str, OrganResult], volumes_ml: Mapping[str, float], boxes: Mapping[str, OrganBox], survey: Survey
) -> Iterator[str]:
    """Yield the organs that are not where the localizer is sure of them."""
    for name, box in boxes.items():
        if box.confidence < _VERY_SURE_BOX or (box.volume_ml < _LEAST_BOX_ML and reaches_an_end(box, survey.body)):
            continue
        low, high = box.corners_mm + [[-_BOX_MARGIN_MM], [_BOX_MARGIN_MM]]
        if name not in organs or volumes_ml[name] < _LEAST_FILL * box.volume_ml:
            how = "is missing" if name not in organs else f"has only {volumes_ml[name]:.0f} ml"
            yield f"{name} {how}, although the localizer sees it in the scan"
        elif np.mean(((points := organs[name].points_mm) >= low).all(1) & (points <= high).all(1)) < _LEAST_IN_BOX:
            yield f"{name} lies mostly outside the place where the localizer sees it"


def check_prior(review: Review | None) -> Iterator[str]:
    """Yield what the prior kept although it is unusual, and its large changes."""
    if review:
        yield from review.flags
        for name, ml in review.removed_ml.items():
            if ml > _LARGE_STRAY_ML:
                yield f"the prior removed {ml:.0f} ml of {name}"


def check_gaps(
    gaps: Sequence[Gap], organs: Mapping[str, OrganResult], boxes: Mapping[str, OrganBox], survey: Survey
) -> Iterator[str]:
    """Yield each stretch of missing slices, with the organs that lie in it."""
    places = {name: box.corners_mm for name, box in boxes.items()} | {n: o.points_mm for n, o in organs.items()}
    to_index = np.linalg.inv(survey.grid.upright.affine)
    slices = {name: transformed(to_index, points_mm)[:, 2] for name, points_mm in places.items()}
    if gaps:
        names = [name for name, z in slices.items() if any(z.min() <= g.last and z.max() >= g.first for g in gaps)]
        where = ", through " + ", ".join(names) if names else ""
        yield f"{sum(gap.length_mm for gap in gaps):.0f} mm of slices are missing and were interpolated{where}"
