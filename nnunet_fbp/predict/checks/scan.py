"""Checks of a scan's values and header against its anatomy. They hold for any model."""

from collections.abc import Iterator

import numpy as np
import SimpleITK as sitk
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from atlas import Body
from nnunet_fbp.predict.position.finding import SMALL_WIDTH_MM
from nnunet_fbp.predict.survey import Survey

_WIDTH_MM, _WIDTH_AT_1_MM = (SMALL_WIDTH_MM, 410.0), (210.0, 360.0)  # The widest nearly fill the field of view.
_MOST_STRETCH, _MOST_STRETCH_AT_1_MM = 1.4, 1.2
_FILLED_BORDER = 0.3  # of the voxels at the slices' edges. Tissue never has one value in so many.
_LEAST_FILL_HU = -700
_MOST_AIR_HU, _LEAST_AIR_VOXELS = -925, 1000
_TISSUE_HU = -130, 110  # The median of a body without its lungs lies between fat and enhanced muscle.
_JUMP, _LEAST_JUMP_HU, _JUMP_WINDOW = 2.0, 40.0, 3  # times the usual change in so many slices on either side
_SHUFFLED = 0.93  # Slices differ from their neighbours by about 0.6 of what they do from the next but one.
_LEAST_SLICES = 8
_POSITIONS = {  # by whether z and y are flipped
    (True, False): "head and feet are swapped",
    (False, True): "front and back are swapped",
    (True, True): "head and feet are swapped, and so are front and back",
}


def fill_outside_body(survey: Survey) -> Iterator[str]:
    """Yield a value other than air that surrounds the patient. No other check of the scan can be trusted then."""
    hu = sitk.GetArrayViewFromImage(survey.coarse)
    values, counts = np.unique(np.concatenate([hu[:, [0, -1]], hu[:, :, [0, -1]]], None).round(2), return_counts=True)
    if counts.max() > _FILLED_BORDER * counts.sum() and (fill := values[counts.argmax()]) > _LEAST_FILL_HU:
        yield f"the scan is filled with {fill:g} outside the body or the field of view, where air has -1000 HU"


def check_position(survey: Survey) -> Iterator[str]:
    """Yield how the patient's position differs from the header's."""
    position = survey.position
    if position.is_mirrored:
        yield (
            "the anatomy is mirrored: either left and right are swapped in the header, "
            "or the patient has situs inversus"
        )
    elif position.turn:
        how = "the patient lies on their side" if position.turn.swap else _POSITIONS[position.turn[1:3]]
        done = "the scan was labelled as its anatomy shows" if survey.is_turned else "it was labelled as stored"
        yield f"the header misstates the position, as {how}: {done}, so check left and right"
    elif not position.is_as_stated:
        yield "the patient does not seem to lie as the header says, and the scan was labelled as stored"


def has_default_spacing(survey: Survey) -> bool:
    """Tell whether the voxels are exactly 1 mm, as a header says that has lost its spacing."""
    return np.allclose(survey.grid.spacing_mm, 1)


def check_size(survey: Survey) -> Iterator[str]:
    """Yield a size or shape of the trunk that is no adult's."""
    width_mm, stretch = survey.body.width_mm, survey.position.stretch
    spacing = f"the header's spacing of {' × '.join(f'{mm:.3g}' for mm in survey.grid.spacing_mm)} mm"
    is_default = has_default_spacing(survey)  # Less is tolerated of such a header.
    most, widths_mm = (_MOST_STRETCH_AT_1_MM, _WIDTH_AT_1_MM) if is_default else (_MOST_STRETCH, _WIDTH_MM)
    if not 1 / most <= stretch <= most:
        yield f"the body is too {'long' if stretch > 1 else 'short'} for its width, so {spacing} may be wrong"
    elif width_mm < widths_mm[0]:
        yield f"the body in view is only {width_mm:.0f} mm across: it is a child's, or {spacing} is wrong"
    elif width_mm > widths_mm[1]:
        yield f"the body is {width_mm:.0f} mm across, so {spacing} may be wrong"


def check_values(body: Body) -> Iterator[str]:
    """Yield air or tissue that does not have its HU."""
    hu, mask, seen = (sitk.GetArrayViewFromImage(image)[::2] for image in (body.hu, body.mask, body.seen))
    air = hu[(seen > 0) & (ndimage.maximum_filter(mask, (1, 3, 3)) == 0)]
    if len(air) > _LEAST_AIR_VOXELS and (air_hu := np.quantile(air, 0.25)) > _MOST_AIR_HU:
        yield f"the air around the patient has {air_hu:.0f} HU and not -1000, so the values are shifted or scaled"
    elif len(tissue := hu[(mask > 0) & (hu > -400)]) and not _TISSUE_HU[0] < np.median(tissue) < _TISSUE_HU[1]:
        yield f"the soft tissue has about {np.median(tissue):.0f} HU, so the values are shifted or scaled"


def check_continuity(survey: Survey) -> Iterator[str]:
    """Yield places where one slice does not follow from the last."""
    hu = sitk.GetArrayViewFromImage(survey.coarse)[:, ::2, ::2].clip(-1000, 300)
    if len(hu) < _LEAST_SLICES:
        return
    area = max(np.count_nonzero(hu > -500) / len(hu), 1)
    near, far = (np.abs(hu[step:] - hu[:-step]).sum((1, 2)) / area for step in (1, 2))
    # The change may rise quickly, as where the lungs begin, but then it stays high.
    beside = np.median(sliding_window_view(np.pad(near, _JUMP_WINDOW, "reflect"), _JUMP_WINDOW), 1)
    usual = np.maximum(beside[: len(near)], beside[-len(near) :])
    if np.median(near) > max(_SHUFFLED * np.median(far), _LEAST_JUMP_HU):
        yield "neighbouring slices do not resemble each other, so they may be out of order"
    elif len(jumps := np.flatnonzero(near > np.maximum(_JUMP * usual, usual + _LEAST_JUMP_HU))):
        height_mm = (jumps[0] + 1) * survey.coarse.GetSpacing()[2]
        yield (
            f"the anatomy jumps {height_mm:.0f} mm above the scan's lower end, "
            "so slices may be missing, blank or out of order"
        )
