"""Deterministic affine registration of a body to a template, whatever length of it each one covers."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas.body import Body
from atlas.space import SPACING_MM, Matrix, affine_of, corners_mm, grid_around, lps_image, resampled, transformed

_COARSE_MM = 12.0  # The search along the body need only come near enough to be refined.
_HEIGHT_SCALES = np.geomspace(0.7, 1.4, 9)
_WIDTH_SCALES = 0.75, 1.35  # as adults differ; a cut field of view would suggest more
_OTHER_BUILD = 0.62, 1.7  # times the template's width. Beyond this, a body is a child's or no torso.
_RIVAL_MM = 90.0  # A height this far from the best is another answer.
_SAMPLES = 12_000  # voxels, which is ample for twelve parameters
_LEAST_LENGTH_MM, _MOST_LENGTH_MM = 40.0, 2600.0  # A thinner slab fits at any height, and no one is taller.
_LEAST_CORRELATION = 0.7  # Real torsos reach it, and shapes that are no torso do not.
_CLOSE_RIVAL = 1.3  # times the best misfit, for another height to be refined too
_LEAST_LEAD = 0.02  # in correlation
_SCALES = 0.5, 2.0  # Beyond these, the optimiser has collapsed the body and not fitted it.
_MOSTLY_TORSO = 0.75  # of the body, near the template. Such a scan is refined whole.


@dataclass(frozen=True)
class Registration:
    """The map from a scan's millimetres to the template's. `failure` says why it is not to be trusted."""

    to_template: Matrix
    correlation: float
    failure: str | None


def register(body: Body, template: sitk.Image) -> Registration:
    """Search along the body for the height, refine all twelve parameters, and judge the result."""
    length_mm = sitk.GetArrayViewFromImage(body.mask).any((1, 2)).sum() * SPACING_MM
    if length_mm < _LEAST_LENGTH_MM:
        return Registration(np.eye(4), 0.0, f"the scan shows less than {_LEAST_LENGTH_MM:g} mm of a body")
    if length_mm > _MOST_LENGTH_MM:  # Placing one torso would hide the others in scans that were joined.
        return Registration(np.eye(4), 0.0, "the scan shows more than one person's length of body")
    shades, target = _smoothed(body.shades), _smoothed(template)
    if not _OTHER_BUILD[0] < np.sqrt(_section(shades)[1] / _section(target)[1]) < _OTHER_BUILD[1]:
        return Registration(np.eye(4), 0.0, "the body is far smaller or larger than those in the atlas")
    starts = search_height(shades, body.seen, target)
    centre, used = _section(shades)[0], _used(body)
    matrices = [
        _refined(shades, used, target, start)
        for start, misfit in starts
        if misfit <= _CLOSE_RIVAL * starts[0][1] + 0.01
    ]
    fits = sorted(
        ((_correlation(shades, used, target, matrix), matrix) for matrix in matrices), key=lambda fit: -fit[0]
    )
    correlation, matrix = fits[0]
    scales = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    failure = None
    if correlation < _LEAST_CORRELATION:
        failure = f"the body resembles the template too little (correlation {correlation:.2f})"
    elif not _SCALES[0] < scales.min() <= scales.max() < _SCALES[1]:
        failure = "the body fits the template only when stretched beyond belief"
    elif any(
        rival > correlation - _LEAST_LEAD
        and abs(transformed(other, centre) - transformed(matrix, centre))[2] > _RIVAL_MM / 2
        for rival, other in fits[1:]
    ):
        failure = "the scan fits the template at more than one height"
    return Registration(matrix, correlation, failure)


def search_height(shades: sitk.Image, seen: sitk.Image, template: sitk.Image) -> list[tuple[Matrix, float]]:
    """Return the best map of shifts and scales, and the best at another height, each with its misfit.

    With the two bodies centred and of one width, each slice is compared with each. A map along the
    body is then a straight line through that table, and all lines are tried.
    """
    (centre, area), (template_centre, template_area) = _section(shades), _section(template)
    matrix = np.diag([*[np.clip(np.sqrt(template_area / area), *_WIDTH_SCALES)] * 2, 1.0, 1.0])
    matrix[:2, 3] = (template_centre - transformed(matrix, centre))[:2]
    template_grid = grid_around(corners_mm(template), _COARSE_MM)
    corners = corners_mm(template)
    corners[:, 2] = corners_mm(shades)[:, 2]
    grid = grid_around(corners, _COARSE_MM)
    ours, known = (
        resampled(image, grid, np.linalg.inv(matrix)).reshape(grid.GetDepth(), -1) for image in (shades, seen)
    )
    theirs = resampled(template, template_grid).reshape(template_grid.GetDepth(), -1)
    energy = (known * ours**2).sum(1)[:, None] + known @ (theirs**2).T
    misfit = (energy - 2 * (known * ours) @ theirs.T) / (energy + 1)

    count, template_count = misfit.shape
    rows = np.arange(count) - (count - 1) / 2
    middles = np.arange(-count, template_count + count, 0.5)
    columns = np.rint(middles[:, None, None] + _HEIGHT_SCALES[:, None] * rows).astype(int)
    covered = (columns >= 0) & (columns < template_count)
    # A slice beyond the template's ends counts as an ordinary mismatch: neither a reward nor a bar.
    beyond = (misfit.min(1) + np.median(misfit, 1)) / 2
    cost = np.where(covered, misfit[np.arange(count), columns.clip(0, template_count - 1)], beyond).mean(-1)
    cost *= 1 + 0.5 * np.log(_HEIGHT_SCALES) ** 2
    cost[covered.sum(-1) < 0.4 * min(count, template_count)] = np.inf
    middle_mm, answers = grid.GetOrigin()[2] + (count - 1) / 2 * _COARSE_MM, []
    for _ in range(2):
        i, j = np.unravel_index(cost.argmin(), cost.shape)
        height_mm = template_grid.GetOrigin()[2] + middles[i] * _COARSE_MM
        matrix[2, 2:] = _HEIGHT_SCALES[j], height_mm - _HEIGHT_SCALES[j] * middle_mm
        answers.append((matrix.copy(), float(cost[i, j])))
        cost[np.abs(middles - middles[i]) * _COARSE_MM <= _RIVAL_MM] = np.inf
    return answers


def _smoothed(image: sitk.Image) -> sitk.Image:
    return lps_image(ndimage.gaussian_filter(sitk.GetArrayViewFromImage(image), 1, truncate=2), image.GetOrigin())


def _section(shades: sitk.Image) -> tuple[Matrix, float]:
    """Return the centre of the body, and the voxels in a typical slice of it."""
    inside = np.abs(sitk.GetArrayViewFromImage(shades)) > 0.3
    if not inside.any():
        return corners_mm(shades).mean(0), 1.0
    areas = inside.sum((1, 2))
    return transformed(affine_of(shades), np.argwhere(inside).mean(0)[::-1]), float(np.quantile(areas[areas > 0], 0.7))


def _used(body: Body) -> NDArray[np.bool_]:
    """Return the voxels that count: those in the field of view, in the body or just outside it."""
    near = ndimage.maximum_filter(sitk.GetArrayViewFromImage(body.mask), (1, 5, 5))
    return np.asarray((near > 0) & (sitk.GetArrayViewFromImage(body.seen) > 0))


def _correlation(shades: sitk.Image, used: NDArray[np.bool_], template: sitk.Image, matrix: Matrix) -> float:
    values = resampled(template, shades, matrix, outside=np.nan)
    shared = np.isfinite(values) & used
    a, b = values[shared], sitk.GetArrayViewFromImage(shades)[shared]
    return float(np.corrcoef(a, b)[0, 1]) if len(a) > 1 and a.std() > 0 and b.std() > 0 else 0.0


def _refined(shades: sitk.Image, used: NDArray[np.bool_], template: sitk.Image, start: Matrix) -> Matrix:
    # The legs of a whole-body scan would take most samples, and put the pivot far from the torso.
    heights_mm = start[2, 2] * (shades.GetOrigin()[2] + SPACING_MM * np.arange(len(used))) + start[2, 3]
    ends_mm = corners_mm(template)[:, 2]
    near = slice(*np.searchsorted(heights_mm, [ends_mm.min() - _RIVAL_MM, ends_mm.max() + _RIVAL_MM]).tolist())
    if used[near].sum() < _MOSTLY_TORSO * used.sum():
        shades, used = shades[:, :, near], used[near]
    if not used.any():
        return start
    centre = _section(shades)[0]
    shift = transformed(start, centre) - centre
    transform = sitk.AffineTransform(start[:3, :3].ravel().tolist(), shift.tolist(), centre.tolist())
    method = sitk.ImageRegistrationMethod()
    method.SetNumberOfWorkUnits(1)  # Sums then run in one order on every machine.
    method.SetMetricAsMeanSquares()
    method.SetMetricFixedMask(lps_image(used.astype(np.uint8), shades.GetOrigin()))
    method.SetMetricSamplingStrategy(method.REGULAR)
    method.SetMetricSamplingPercentage(min(1.0, _SAMPLES / used.sum()), seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(6.0, 0.3, 50, 0.6, gradientMagnitudeTolerance=1e-9)
    # Each row of the matrix is scaled by the body's reach, so that a short scan is not tilted at will.
    method.SetOptimizerScales([100.0**2] * 9 + [1.0] * 3)
    method.SetInitialTransform(transform, inPlace=True)
    try:
        method.Execute(shades, template)
    except RuntimeError:  # The bodies drifted apart. The judge will see a poor fit.
        return start
    matrix = np.eye(4)
    matrix[:3, :3] = np.reshape(transform.GetMatrix(), (3, 3))
    matrix[:3, 3] = transform.TransformPoint((0.0, 0.0, 0.0))
    return matrix
