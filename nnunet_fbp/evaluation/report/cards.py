"""What a report shows of one scan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.files import Json
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.adaptation.profile import Measurement, Profile
from nnunet_fbp.evaluation.pictures import colour_of
from nnunet_fbp.evaluation.report.notes import record_notes
from nnunet_fbp.evaluation.report.thumbnails import Planes
from nnunet_fbp.evaluation.runs import Run
from nnunet_fbp.kernel.fit import Fit
from nnunet_fbp.kernel.measure import Kernel, NoKernel
from nnunet_fbp.predict.record import reasons_of
from nnunet_fbp.predict.scores.export import label_counts
from nnunet_fbp.scans.grid import Grid

_WHITE = 1.0, 1.0, 1.0


@dataclass
class Layer:
    """One method's result. `boxes` and `removed` hold (name, colour value, rectangles)."""

    picture: str
    volumes_ml: dict[str, float]
    whole: set[str]
    record: Json
    boxes: list[tuple[str, int, list[tuple[int, ...]]]]
    removed: list[tuple[str, int, list[tuple[int, ...]]]]
    dice: dict[str, float] = field(default_factory=dict)


@dataclass
class Card:
    """A scan with a layer for each method. One that failed has only its warnings.

    `warnings` are the reasons of the verdict, or of a failure. `notes` need no action.
    """

    name: str
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    layers: dict[str, Layer] = field(default_factory=dict)
    shape: tuple[int, int] = (0, 0)
    picture: str | None = None
    truth: str | None = None
    measurement: Measurement | None = None
    sigma_mm: float | None = None  # from the scan's kernel to the model's

    @property
    def worst_dice(self) -> float:
        """The lowest of the methods' mean Dice, or 1 without labels."""
        return min((layer.dice.get("all", 1) for layer in self.layers.values()), default=1)


def make_card(
    name: str,
    runs: Mapping[str, Run],
    truth: Run | None,
    scan: sitk.Image | None,
    names: Mapping[int, str],
    reference: Profile | None,
) -> Card:
    """Draw a scan and gather what is known of it. `names` is by label value."""
    maps = {method: run.labels(name, scan) for method, run in runs.items()}
    true_labels = truth.labels(name, scan) if truth else None
    planes = Planes.of(next(iter(maps.values())) if true_labels is None else true_labels)
    layers = {method: _layer(maps[method], run.record(name), planes, names) for method, run in runs.items()}
    card = Card(name, layers=layers, shape=planes.shape)
    records = [layer.record for layer in layers.values()]
    notes = [note for record in records for note in record_notes(record)]
    for method, layer in layers.items():
        reasons = reasons_of(layer.record) if layer.record else [] if layer.volumes_ml else ["nothing was labelled"]
        card.warnings += [f"{method}: " * (len(layers) > 1) + reason for reason in reasons]
    if true_labels is not None:
        values = names or range(1, int(sitk.GetArrayViewFromImage(true_labels).max()) + 1)
        card.truth = planes.overlay(true_labels, dict.fromkeys(values, _WHITE), filled=False)
    adapted = next((record["adaptation"] for record in records if "kernel" in record.get("adaptation", {})), None)
    card.picture = None if scan is None else planes.greys(scan)
    if scan is not None and not (adapted and adapted["kernel"]):
        card.measurement = measure_scan(scan)
    elif adapted:
        kernel = Kernel.model_validate(adapted["kernel"]) if adapted["kernel"] else NoKernel("the scan shows none")
        thickness_mm = adapted["slice_thickness_mm"]
        card.measurement = Measurement(
            kernel, adapted.get("slice_spacing_mm", thickness_mm), thickness_mm, "LPS", adapted["kernel_name"]
        )
    if card.measurement and reference:
        decision = Target(reference).fit(card.measurement)
        if isinstance(card.measurement.kernel, Kernel):
            card.sigma_mm = decision.fit.fitted.sigma_mm if isinstance(decision.fit, Fit) else 0.0
        if decision.filter and not adapted:
            notes.append(f"its kernel differs from the model's by σ = {card.sigma_mm:.2f} mm: predict with --adapt")
    if card.measurement and isinstance(card.measurement.kernel, NoKernel) and not adapted:
        notes.append(f"no kernel could be measured, as {card.measurement.kernel.reason}")
    card.notes = list(dict.fromkeys(notes))
    return card


def _layer(labels: sitk.Image, record: Json, planes: Planes, names: Mapping[int, str]) -> Layer:
    array, value_of = sitk.GetArrayViewFromImage(labels), {name: value for value, name in names.items()}
    counts, voxel_ml = label_counts(array), Grid.of(labels).voxel_ml
    found = {value: names.get(value, f"label {value}") for value in np.flatnonzero(counts).tolist()}
    cut = {value for axis in range(3) for value in np.unique(array.take([0, -1], axis)).tolist()}

    def drawn(name: str, box: Json, title: str, *, cut_only: bool) -> tuple[str, int, list[tuple[int, ...]]]:
        corners = np.array([box["min_mm"], box["max_mm"]])
        return title, value_of.get(name, 0), planes.rectangles(corners, cut_only=cut_only)

    return Layer(
        picture=planes.overlay(labels, {value: colour_of(value) for value in found}, filled=True),
        volumes_ml={name: float(counts[value] * voxel_ml) for value, name in found.items()},
        whole={name for value, name in found.items() if value not in cut},
        record=record,
        boxes=[drawn(name, box, name, cut_only=True) for name, box in record.get("boxes", {}).items()],
        removed=[
            drawn(piece["label"], piece, f"{piece['label']}, {piece['volume_ml']:.1f} ml", cut_only=False)
            for piece in record.get("prior", {}).get("removed_pieces", [])
        ],
    )
