"""What a report holds of one scan, in the form that its page reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.evaluation.report.kernels import KernelView
from nnunet_fbp.evaluation.report.notes import record_notes
from nnunet_fbp.evaluation.report.places import organ_slices, place_of_reason, removed_pieces
from nnunet_fbp.evaluation.report.slices import Slices, grey_picture, label_picture
from nnunet_fbp.evaluation.runs import Run
from nnunet_fbp.predict.measurements import Densities, measure_organs
from nnunet_fbp.predict.record import reasons_of
from nnunet_fbp.preprocessing.resample import present

_MOST_KEY_SLICES = 10
_MOST_LABELS = 255
_FIGURES = "volume_ml", "is_cut", "mean_hu", "sd_hu", "laa950_percent"


@dataclass
class Card:
    """A scan with a result for each method, or the `failure` that left it without.

    Attributes:
        results: Each has the `reasons` of its verdict, `notes` that need no action, `organs`, and removed `pieces`.
        pictures: What the page decodes only when the scan is opened.
    """

    name: str
    failure: str | None = None
    results: list[Json] = field(default_factory=list)
    pictures: Json = field(default_factory=dict)
    kernel: KernelView = field(default_factory=KernelView)


@dataclass(frozen=True)
class Sources:
    """The folders of a report, and what all its scans share. `names` is by label value."""

    runs: Mapping[str, Run]
    truth: Run | None
    names: Mapping[int, str]
    reference: Profile | None

    def card(self, name: str, scan: sitk.Image | None, *, every_slice: bool) -> Card:
        """Draw a scan, whole or in its key slices, and gather what is known of it."""
        runs = list(self.runs.values())
        images = [run.labels(name, scan) for run in (*runs, *filter(None, [self.truth]))]
        slices, records = Slices.of(images, scan), [run.record(name) for run in runs]
        maps, organs = self._numbered([slices.labels(image) for image in images])
        truth, kernel = maps[-1] if self.truth else None, KernelView.of(scan, records, self.reference)
        results, views = [], [kernel.describe(record, scan) for record in records]
        for image, found, record, view in zip(images, maps, records, views, strict=False):
            places = {organs[number - 1]: own for number, own in organ_slices(found, truth).items()}
            result = _result(record, self._figures(image, record, scan), places, slices)
            results.append(result | {"notes": [*record_notes(record), *filter(None, [view.pop("note")])]})
        pairs = list(combinations(range(len(maps)), 2))
        differences = {f"{a} {b}": (maps[a] != maps[b]).sum((1, 2)) for a, b in pairs}
        most = {pair: int(counts.argmax()) for pair, counts in differences.items() if counts.any()}
        count, height, width = slices.grid.shape_zyx
        shown = list(range(count)) if every_slice else _key_slices(results, list(most.values()), count)
        hu = None if scan is None else slices.hu(scan)
        pictures = {
            "size": [width, height, count],
            "spacing_mm": slices.grid.spacing_mm,
            "slices": shown,
            "organs": organs,
            "most_different": most,
            "scan": None if hu is None else grey_picture(hu[shown]),
            "scout": None if hu is None else grey_picture(hu[::-1, round(0.55 * height), ::2]),
            "labels": [label_picture(own[shown]) for own in maps],
            "kernels": views,
        }
        return Card(name, None, results, pictures, kernel)

    def _numbered(self, maps: list[NDArray[Any]]) -> tuple[list[NDArray[np.uint8]], list[str]]:
        """Count the labels that turn up from 1, so that they fit into a picture's greys, and return their names."""
        values = sorted({int(value) for own in maps for value in present(own)} - {0})[:_MOST_LABELS]
        table = np.zeros(2**16, np.uint8)
        table[values] = range(1, len(values) + 1)
        return [table.take(own) for own in maps], [self.names.get(value, f"label {value}") for value in values]

    def _figures(self, labels: sitk.Image, record: Json, scan: sitk.Image | None) -> dict[str, Json]:
        """Return each organ's measurements: the record's, which are of the adapted scan, or else new ones."""
        if "measurements" in record:
            return dict(record["measurements"])
        found = measure_organs(labels, None, None if scan is None else Densities(scan))
        return {self.names.get(int(name.split()[1]), name): cells for name, cells in found.items()}


def _result(record: Json, figures: dict[str, Json], places: dict[str, int], slices: Slices) -> Json:
    pieces, qualities = removed_pieces(record, slices), record.get("organs", {})
    boxes = {name: slices.place([box["min_mm"], box["max_mm"]]) for name, box in record.get("boxes", {}).items()}
    sought = dict.fromkeys(figures) | {name: slices.number(box[:, 2].mean()) for name, box in boxes.items()} | places
    reasons = reasons_of(record) if record else [] if figures else ["nothing was labelled"]
    organs = {
        name: {key: figures.get(name, {}).get(key) for key in _FIGURES}
        | {"quality": qualities.get(name, {}).get("quality"), "slice": number}
        for name, number in sought.items()
        if number is not None or figures[name].get("volume_ml")
    }
    return {
        "has_verdict": bool(record),
        "reasons": [place_of_reason(text, sought, pieces, slices) for text in reasons],
        "organs": organs,
        "pieces": pieces,
        "boxes": {name: box.round(1).tolist() for name, box in boxes.items()},
    }


def _key_slices(results: list[Json], differences: list[int], count: int) -> list[int]:
    """Return the slices of the reasons, the differences and the removed pieces, and then the least sure organs'."""
    organs = sorted(
        (organ for result in results[::-1] for organ in result["organs"].values()), key=lambda own: own["quality"] or 0
    )
    urgent = [item["slice"] for result in results for item in (*result["reasons"], *result["pieces"][:2])]
    wanted = [number for number in (*urgent, *differences, *(own["slice"] for own in organs)) if number is not None]
    return sorted(list(dict.fromkeys(wanted))[:_MOST_KEY_SLICES]) or [count // 2]
