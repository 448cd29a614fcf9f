"""Labels for unlabelled scans: an ensemble under test-time augmentation, with its borders put on the scan's edges."""

from collections.abc import Sequence

import cc3d
import numpy as np
import SimpleITK as sitk
from common import LABELS
from scipy import ndimage

from nnunet_fbp import Predictor
from nnunet_fbp.scans.grid import Grid

ZOOMS = 0.88, 1.0, 1.12
LUNGS = LABELS["lung_left"], LABELS["lung_right"]
LARGEST_VESSEL_MM2 = 300
CLEAR_EDGE_HU = 120


def ensemble_labels(scan: sitk.Image, predictors: Sequence[Predictor]) -> sitk.Image:
    """Return the mean opinion of some models, each of which sees the body at several sizes."""
    total = 0
    for zoom in ZOOMS:
        zoomed = sitk.Image(scan)
        zoomed.SetSpacing([zoom * mm for mm in scan.GetSpacing()])
        total = total + sum(predictor.run(zoomed).probabilities for predictor in predictors)
    return Grid.of(scan).image(np.argmax(total, 0).astype(np.uint8))


def with_vessels(labels: sitk.Image) -> sitk.Image:
    """Fill the small holes of each slice's lungs. People draw a lung with its vessels."""
    array = sitk.GetArrayFromImage(labels)
    for plane in array:
        for value in LUNGS:
            holes, _ = ndimage.label(ndimage.binary_fill_holes(plane == value) & (plane != value))
            small = np.bincount(holes.ravel()) * labels.GetSpacing()[0] ** 2 < LARGEST_VESSEL_MM2
            plane[small[holes] & (holes > 0) & (plane == 0)] = value
    return Grid.of(labels).image(array)


def on_edges(scan: sitk.Image, labels: sitk.Image) -> sitk.Image:
    """Drop stray pieces, and move each border by up to 2 mm to where the HU are halfway between its two sides."""
    hu, given = sitk.GetArrayFromImage(scan).astype(np.float32), sitk.GetArrayFromImage(labels)
    per_mm = 1 / np.array(scan.GetSpacing()[::-1])
    best, result = np.zeros(hu.shape, np.float32), np.zeros_like(given)
    for value, box in enumerate(ndimage.find_objects(given), 1):
        if box is None:
            continue
        box = tuple(slice(max(side.start - 8, 0), side.stop + 8) for side in box)
        pieces = cc3d.connected_components(given[box] == value)
        sizes = np.bincount(pieces.ravel())
        sizes[0] = 0
        mask, own = (sizes >= (0.05 if value in LUNGS else 0.3) * sizes.max())[pieces], hu[box].clip(max=300)
        share = ndimage.gaussian_filter(ndimage.binary_fill_holes(mask).astype(np.float32), 1.8 * per_mm)
        inside, outside = (_local_mean(own, side, 4 * per_mm) for side in (share > 0.85, share < 0.15))
        contrast = inside - outside
        place = (ndimage.gaussian_filter(own, 0.6 * per_mm) - outside) / np.where(np.abs(contrast) > 1, contrast, 1)
        # People draw a lung up to the chest wall, beyond the halfway point. What overshoots the organ is a rib.
        evidence = np.minimum(2 * place - (0.6 if value in LUNGS else 1), 5 - 2 * place).clip(-1, 1)
        score = share - 0.5 + 0.37 * evidence * np.minimum(1, np.abs(contrast) / CLEAR_EDGE_HU)
        result[box][score > best[box]] = value
        np.maximum(best[box], score, out=best[box])
    return with_vessels(Grid.of(labels).image(result))


def _local_mean(values: np.ndarray, mask: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    total, weight = (ndimage.gaussian_filter(own * mask, sigma, truncate=3) for own in (values, np.float32(1)))
    return total / np.maximum(weight, 1e-6)


def carried(labels: sitk.Image, source: sitk.Image, target: sitk.Image) -> sitk.Image:
    """Return the labels of a contrast phase on another phase of the same visit, by deformable registration."""

    def plain(scan: sitk.Image) -> sitk.Image:  # Contrast agent cannot show above this window.
        return sitk.Clamp(sitk.Cast(scan, sitk.sitkFloat32), lowerBound=-250, upperBound=30)

    moving = sitk.Resample(plain(source), target, useNearestNeighborExtrapolator=True)
    field = sitk.Image(target.GetSize(), sitk.sitkVectorFloat64)
    field.CopyInformation(target)
    for factors, rounds in (((8, 8, 2), 60), ((4, 4, 1), 40), ((2, 2, 1), 20)):
        pair = [sitk.BinShrink(image, factors) for image in (plain(target), moving)]
        demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
        demons.SetNumberOfIterations(rounds)
        demons.SetStandardDeviations(1.5)
        field = demons.Execute(*pair, sitk.Resample(field, pair[0], useNearestNeighborExtrapolator=True))
    return sitk.Resample(labels, target, sitk.DisplacementFieldTransform(field), sitk.sitkLabelLinear)
