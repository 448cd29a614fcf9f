"""Learning an atlas from labelled scans."""

import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import cc3d
import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas.body import Body
from atlas.maps import Atlas, AtlasError, Organ, is_steady
from atlas.registration import register, search_height
from atlas.space import SPACING_MM, Matrix, affine_of, corners_mm, grid_around, lps_image, resampled, transformed

MARGIN_MM = 20.0  # An organ of a new patient lies within this of where some training scan had it.
_LEAST_SCANS = 3
_CANDIDATES, _JUDGES = 8, 30  # So many scans are tried as the template, each on so many others, to bound the time.
_LEAST_PRESENCE = 0.6  # A fixed organ is near one place in this share of the scans that cover it.
_LEAST_CONTAINMENT = 0.85  # and this much of it lies within the margin of where the other scans had it.
_SCATTERED_SHARE = 0.3  # of the scans. A label that is in distant pieces more often is so by nature.
_MOST_SPREAD = 0.7  # of the log volume. Spleens have 0.45, and tumours over 1.
_REACH_MM = 300.0  # of the template around its body's axis
_SIDES = {"left": "right", "l": "r", "lt": "rt"}


@dataclass(frozen=True)
class _Example:
    body: Body
    points_mm: dict[int, NDArray[np.float32]]
    volume_ml: dict[int, float]
    whole: set[int]

    @classmethod
    def of(cls, scan: sitk.Image, labels: sitk.Image) -> Self:
        """Keep a few megabytes of a scan: its body, and points in each label."""
        steps = np.maximum(1, np.array(labels.GetSpacing()) ** -1 * SPACING_MM / 1.5).astype(int)[::-1]
        array = sitk.GetArrayViewFromImage(labels)[:: steps[0], :: steps[1], :: steps[2]]
        index = np.argwhere(array)
        values, affine = array[*index.T], affine_of(labels)
        points = transformed(affine, (index * steps)[:, ::-1]).astype(np.float32)
        point_ml = abs(np.linalg.det(affine)) * steps.prod() / 1000
        by_value = {int(value): points[values == value] for value in np.unique(values)}
        cut = set(values[((index == 0) | (index == np.array(array.shape) - 1)).any(1)].tolist())
        volumes = {value: float(len(found) * point_ml) for value, found in by_value.items()}
        return cls(Body.of(scan), by_value, volumes, set(by_value) - cut)


def build_atlas(cases: Iterable[tuple[sitk.Image, sitk.Image]], labels: Mapping[str, int]) -> Atlas:
    """Learn where each label can be, by registering labelled scans affinely to their mean body.

    An organ's frequency at a place is the number of scans that have it there, over the number that cover it.

    Args:
        cases: Pairs of a CT in HU and its label map. They are read one at a time.
        labels: Each label's value, by name. One that is not of steady size and place gets no limit.

    Raises:
        AtlasError: If fewer than three scans are given, or can be registered.

    Example:
        >>> atlas = build_atlas(labelled_scans, {"liver": 3, "spleen": 4})
        >>> [organ.name for organ in atlas.organs]
        ['liver', 'spleen']
    """
    examples = [_Example.of(scan, label_map) for scan, label_map in cases]
    if len(examples) < _LEAST_SCANS:
        raise AtlasError(f"An atlas needs at least {_LEAST_SCANS} labelled scans, and there are {len(examples)}.")
    template = _choose_template(examples).body.shades
    for _ in range(2):  # First to the chosen scan, then to the mean of all, which is no one's body.
        placed = _placed(examples, template)
        template, coverage = _mean_body(placed)
    named = {name: value for name, value in labels.items() if value != 0}
    found = {name: _organ_map(value, placed, template, coverage) for name, value in named.items()}
    fixed = {
        name: result
        for name, result in found.items()
        if result and is_steady(name, result[0], len(placed)) and _spread(named[name], examples) <= _MOST_SPREAD
    }
    organs = tuple(
        Organ(
            name=name,
            value=named[name],
            typical_ml=_typical_ml(named[name], examples),
            scattered=scattered,
            partner=next((named[other] for other in fixed if _are_partners(name, other)), None),
        )
        for name, (_, scattered) in fixed.items()
    )
    maps = np.array([organ_map for organ_map, _ in fixed.values()], np.uint8).reshape(-1, *template.GetSize()[::-1])
    unlimited = {name: value for name, value in named.items() if name not in fixed}
    return Atlas(template, organs, maps, unlimited, len(placed))


def _choose_template(examples: Sequence[_Example]) -> _Example:
    """Return, of the scans that show the most, the one that the others fit best."""
    ranked = sorted(examples, key=lambda e: (-len(e.points_mm), -len(e.whole), -e.body.mask.GetDepth()))
    judges = [example.body for example in examples[:: len(examples) // _JUDGES + 1]]

    def misfit(candidate: _Example) -> float:
        return sum(search_height(body.shades, body.seen, candidate.body.shades)[0][1] for body in judges)

    return min(ranked[: min(_CANDIDATES, len(ranked) // 2)], key=misfit)


def _placed(examples: Sequence[_Example], template: sitk.Image) -> list[tuple[_Example, Matrix]]:
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda example: register(example.body, template), examples))
    placed = [(e, result.to_template) for e, result in zip(examples, results, strict=True) if not result.failure]
    if len(placed) < _LEAST_SCANS:
        raise AtlasError(f"Only {len(placed)} of {len(examples)} scans could be registered, too few for an atlas.")
    return placed


def _mean_body(placed: Sequence[tuple[_Example, Matrix]]) -> tuple[sitk.Image, list[NDArray[np.bool_]]]:
    """Return the mean of the bodies over all that two or more of them cover, and what each covers."""
    corners = np.array([transformed(matrix, corners_mm(example.body.mask)) for example, matrix in placed])
    low, high = np.sort(corners.min(1), 0)[1], np.sort(corners.max(1), 0)[-2]
    middle = np.median(corners.mean(1), 0)[:2]
    low[:2], high[:2] = np.maximum(low[:2], middle - _REACH_MM), np.minimum(high[:2], middle + _REACH_MM)
    grid = grid_around(np.array([low, high]))
    total, coverage = np.zeros(grid.GetSize()[::-1], np.float32), []
    for example, matrix in placed:
        coverage.append(resampled(example.body.seen, grid, np.linalg.inv(matrix), nearest=True) > 0)
        total += resampled(example.body.shades, grid, np.linalg.inv(matrix)) * coverage[-1]
    count = sum(coverage, np.zeros(total.shape, np.int32))
    # A tilted scan reaches into end slices with a corner only.
    share = (count > 0).mean((1, 2))
    full = np.flatnonzero(share > 0.6 * np.median(share))
    ends = slice(full[0], full[-1] + 1)
    origin = np.add(grid.GetOrigin(), [0, 0, full[0] * SPACING_MM])
    mean = (total / np.maximum(count, 1)).astype(np.float16).astype(np.float32)  # as it will be stored
    return lps_image(mean[ends], origin), [covered[ends] for covered in coverage]


def _organ_map(
    value: int, placed: Sequence[tuple[_Example, Matrix]], template: sitk.Image, coverage: Sequence[NDArray[np.bool_]]
) -> tuple[NDArray[np.uint8], bool] | None:
    """Return a label's map and whether it is scattered, or None if it has no fixed place."""
    shape = np.array(template.GetSize()[::-1])
    to_index = np.linalg.inv(affine_of(template))
    indices = [
        np.rint(transformed(to_index @ matrix, example.points_mm[value])[:, ::-1]).astype(int).clip(0, shape - 1)
        for example, matrix in placed
        if value in example.points_mm
    ]
    if len(indices) < _LEAST_SCANS:
        return None
    reach = int(MARGIN_MM / SPACING_MM) + 1
    low = np.maximum(np.min([index.min(0) for index in indices], 0) - reach, 0)
    high = np.minimum(np.max([index.max(0) for index in indices], 0) + reach + 1, shape)
    box = tuple(map(slice, low, high, strict=True))
    masks = np.zeros((len(indices), *(high - low)), bool)
    for mask, index in zip(masks, indices, strict=True):
        mask[*(index - low).T] = True
    masks |= ndimage.binary_closing(masks, np.ones((1, 2, 2, 2)))  # Points of coarse scans leave gaps.
    near = np.array([_within(mask, MARGIN_MM) for mask in masks])
    covering = np.maximum(sum(covered[box].astype(np.int32) for covered in coverage), _LEAST_SCANS)
    others = near.sum(0) > 1
    if (near.sum(0) / covering).max() < _LEAST_PRESENCE or np.mean(
        [others[m].mean() for m in masks]
    ) < _LEAST_CONTAINMENT:
        return None
    frequency = ndimage.gaussian_filter(np.minimum(masks.sum(0) / covering, 1), 1, mode="nearest")
    organ_map = np.zeros(shape, np.uint8)
    organ_map[box] = near.any(0) * np.rint(1 + 254 * frequency)
    return organ_map, bool(np.mean(list(map(_is_scattered, masks))) > _SCATTERED_SHARE)


def _within(mask: NDArray[Any], distance_mm: float) -> NDArray[np.bool_]:
    squares = np.where(mask, 0, np.inf)
    offsets = np.arange(-int(distance_mm / SPACING_MM), int(distance_mm / SPACING_MM) + 1)
    for axis in range(3):  # The squared distance is separable.
        costs = np.moveaxis((offsets * SPACING_MM)[:, None, None] ** 2, 0, axis)
        squares = ndimage.grey_erosion(squares, structure=-costs, mode="constant", cval=np.inf)
    return np.asarray(squares <= distance_mm**2)


def _is_scattered(mask: NDArray[np.bool_]) -> bool:
    sizes = np.bincount(cc3d.connected_components(ndimage.maximum_filter(mask, 3))[mask])
    return bool(sizes.max() < 0.95 * sizes.sum())


def _typical_ml(value: int, examples: Sequence[_Example]) -> float:
    seen = [example for example in examples if value in example.volume_ml]
    return round(float(np.median([e.volume_ml[value] for e in [e for e in seen if value in e.whole] or seen])), 3)


def _spread(value: int, examples: Sequence[_Example]) -> float:
    """Return a robust standard deviation of a label's log volume, in the scans that show it whole."""
    logs = np.log([example.volume_ml[value] for example in examples if value in example.whole] or [1])
    return float(1.48 * np.median(np.abs(logs - np.median(logs))))


def _are_partners(a: str, b: str) -> bool:
    """Tell whether two names differ only in their side, like kidney_left and kidney_right, or "L lung" and "R lung"."""
    first, second = (re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) for name in (a, b))
    differences = [(p, q) for p, q in zip(first, second, strict=False) if p != q]
    return len(first) == len(second) and len(differences) == 1 and tuple(sorted(differences[0])) in _SIDES.items()
