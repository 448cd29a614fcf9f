"""Each organ's volume and densitometry, from any label map."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.files import Json, write_csv
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.adaptation.decision import Adaptation
from nnunet_fbp.adaptation.measuring import stack_of
from nnunet_fbp.kernel.stack import padding
from nnunet_fbp.model.labels import Organs
from nnunet_fbp.scans.grid import Grid

_PERCENTILES = {"median_hu": 50} | {f"perc{share}_hu": share for share in (5, 15, 25, 75, 95)}
_DENSITIES = "mean_hu", "sd_hu", *_PERCENTILES, "laa950_percent"
_FIRST = "case", "organ", "volume_ml", "is_cut", *_DENSITIES
_HARMONISED = "harmonised", "harmonisation", *(f"raw_{name}" for name in _DENSITIES)
_EMPHYSEMA_HU = -950
_RIM_MM = 4.0  # Labels seldom reach the very edge of the field of view.


@dataclass(frozen=True)
class Densities:
    """A scan in HU as it was read, and what adaptation made of it, if that was asked for."""

    raw: sitk.Image
    adaptation: Adaptation | None = None
    adapted: sitk.Image | None = None

    @classmethod
    def of(cls, raw: sitk.Image, adaptation: Adaptation | None) -> Self:
        """Apply an adaptation, if there is one."""
        return cls(raw, adaptation, adaptation.apply(raw) if adaptation else None)


@dataclass
class _Voxels:
    """What one label value holds. `hu` has pieces of (scan, voxel), without padding."""

    count: int = 0
    is_cut: bool = False
    hu: list[NDArray[Any]] = field(default_factory=list)


def measure_organs(labels: sitk.Image, organs: Organs | None, densities: Densities | None) -> dict[str, Json]:
    """Return each organ's cells of the table. Without `organs`, each value that turns up is one."""
    scans = [densities.raw] if densities else []
    scans += (
        [densities.adapted] if densities and densities.adapted is not None and densities.adapted is not scans[0] else []
    )
    found, voxel_ml = _gather(labels, scans), Grid.of(labels).voxel_ml
    named = {f"label {value}": (value,) for value in sorted(found)} if organs is None else organs

    def cells(values: tuple[int, ...]) -> Json:
        own = [found[value] for value in values if value in found]
        row: Json = {"volume_ml": round(sum(v.count for v in own) * voxel_ml, 2), "is_cut": any(v.is_cut for v in own)}
        pieces = [piece for voxels in own for piece in voxels.hu]
        figures = [_densitometry(hu) for hu in np.concatenate(pieces, 1)] if pieces else [{}]
        if densities and (adaptation := densities.adaptation):
            row |= {"harmonised": not adaptation.shortfalls, "harmonisation": adaptation.describe()}
            row |= {f"raw_{name}": value for name, value in figures[0].items()}
        return row | figures[-1]

    return dict(zip(named, thread_map(cells, named.values()), strict=True))


def _gather(labels: sitk.Image, scans: Sequence[sitk.Image]) -> dict[int, _Voxels]:
    """Sort the labelled voxels of some scans by their value."""
    stack, others = stack_of(labels), [stack_of(scan).slices for scan in scans]
    (rows, columns), reach = stack.slices.shape[1:], max(1, round(_RIM_MM / stack.pixel_mm[0]))

    def of_slice(number: int) -> list[tuple[int, _Voxels]]:
        plane = np.ascontiguousarray(stack.slices[number])
        places = np.flatnonzero(plane > 0)
        if not len(places):
            return []
        places = places[np.argsort(plane.take(places), kind="stable")]
        images = [np.ascontiguousarray(slices[number]) for slices in others]
        outside = padding(images[0]) if images else np.zeros(plane.shape, bool)
        rim = np.pad(outside[1:-1, 1:-1], 1, constant_values=True) if min(rows, columns) > 2 else outside | True
        rim[reach:] |= outside[:-reach]
        rim[:-reach] |= outside[reach:]
        rim[:, reach:] |= outside[:, :-reach]
        rim[:, :-reach] |= outside[:, reach:]
        values, results = plane.take(places), []
        for own in np.split(places, np.flatnonzero(values[1:] != values[:-1]) + 1):
            at_rim = bool(rim.take(own).any())
            seen = own[~outside.take(own)] if at_rim else own
            hu = [np.array([image.take(seen) for image in images])] if images and len(seen) else []
            results.append(
                (int(plane.flat[own[0]]), _Voxels(len(own), at_rim or number in (0, len(stack.slices) - 1), hu))
            )
        return results

    found: dict[int, _Voxels] = defaultdict(_Voxels)
    for value, voxels in (pair for pairs in thread_map(of_slice, range(len(stack.slices))) for pair in pairs):
        found[value].count += voxels.count
        found[value].is_cut |= voxels.is_cut
        found[value].hu += voxels.hu
    return found


def _densitometry(hu: NDArray[Any]) -> dict[str, float]:
    hu = np.sort(hu.astype(np.float32))
    at = np.array([*_PERCENTILES.values()]) / 100 * (len(hu) - 1)
    percentiles = hu[at.astype(int)] * (1 - at % 1) + hu[np.ceil(at).astype(int)] * (at % 1)
    low_percent = 100 * np.searchsorted(hu, np.float32(_EMPHYSEMA_HU)) / len(hu)
    figures = hu.mean(), hu.std(), *percentiles, low_percent
    return {name: round(float(value), 3) for name, value in zip(_DENSITIES, figures, strict=True)}


def table_rows(by_case: Mapping[str, Mapping[str, Json]]) -> list[Json]:
    """Return a row for each case and organ, with the same keys in each and None for what is undefined."""
    rows = [{"case": case, "organ": organ} | cells for case in by_case for organ, cells in by_case[case].items()]
    columns = _FIRST + _HARMONISED * any("harmonised" in row for row in rows)
    return [{column: row.get(column) for column in columns} for row in rows]


def write_measurements(rows: Iterable[Json], path: Path, stamp: str = "") -> None:
    """Write `table_rows` as CSV. A `stamp` goes into a last column."""
    rows = [row | ({"stamp": stamp} if stamp else {}) for row in rows]
    write_csv([rows[0] if rows else _FIRST, *(row.values() for row in rows)], path)


def is_unchanged_table(path: Path, stamp: str = "") -> bool:
    """Tell whether a file is such a table, with this stamp, and no one has added a column to it."""
    header, *rows = csv.reader(path.read_text("utf-8-sig", "replace").splitlines())
    last = ["stamp"] * bool(stamp and rows)
    is_known = header in ([*_FIRST, *last], [*_FIRST, *_HARMONISED, *last])
    return is_known and (not last or all(row[-1] == stamp for row in rows))
