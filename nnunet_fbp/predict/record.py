"""The record of what was measured and done for one scan. docs/formats.md describes each key."""

from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from atlas import Prior, Review
from atlas.review import Stray
from atlas.space import Matrix, transformed
from localizer import OrganBox
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, read_json
from nnunet_fbp.adaptation.decision import Adaptation
from nnunet_fbp.predict.checks.verdict import Verdict
from nnunet_fbp.predict.inputs import LoadedModel
from nnunet_fbp.predict.labelling import Labelling
from nnunet_fbp.predict.survey import Placement, Survey
from nnunet_fbp.scans.outputs import RECORD_FORMAT
from nnunet_fbp.scans.scan import Remarks

_VERSION = 1
_MOST_CORNERS = 40
_MOST_PIECES, _LEAST_PIECE_ML = 20, 0.1  # More or smaller ones would only clutter a report.


class Origin(TypedDict, total=False):
    """The way back to a scan's files. A scan that was given in memory has none."""

    case: str
    input: Json
    source: list[Json]
    source_digest: str


class PriorEntry(TypedDict, total=False):
    """What the prior did, or the `reason` that it was skipped."""

    applied: bool
    reason: str
    correlation: list[float]
    removed_ml: dict[str, float]
    relabelled_ml: dict[str, float]
    removed_pieces: list[Json]


class Record(Origin):
    """A record, which is a plain dictionary in Python and a JSON object on disk."""

    format: str
    version: int
    verdict: str
    reasons: list[str]
    flags: list[str]
    seconds: dict[str, float]
    fingerprint: str
    model_orientation: str
    orientation_search: NotRequired[Json]
    true_orientation: NotRequired[str]
    reference: Json | None
    typical_ml: dict[str, float]
    adaptation: Json
    adaptation_of_other_channels: NotRequired[list[Json]]
    boxes: dict[str, Json]
    regions: dict[str, str]
    engine: str
    tiles: dict[str, float]
    prior: PriorEntry
    volumes_ml: dict[str, float | None]
    measurements: dict[str, Json]
    organs: dict[str, Json]
    labels: dict[str, int]
    stock_postprocessing: NotRequired[str]
    unwritten: NotRequired[str]


def assemble_record(
    model: LoadedModel,
    remarks: Remarks,
    survey: Survey,
    placement: Placement,
    adaptations: list[Adaptation],
    labelling: Labelling,
    verdict: Verdict,
    seconds: dict[str, float],
) -> Record:
    """Return the record of a scan, from what each stage returned."""
    flags, to_patient = [*remarks.notes, *(text for found in adaptations for text in found.warnings)], survey.to_patient
    prior = PriorEntry(applied=False, reason="the model has no atlas" if model.settings.prior else "it was turned off")
    if placement.prior and model.settings.prior:
        prior = prior_entry(placement.prior, labelling.review, to_patient)
        flags += [] if labelling.has_prior else [f"the prior was skipped, as {prior['reason']}"]
    entries, orientation = [adaptation.as_json() for adaptation in adaptations], labelling.orientation
    record = Record(
        format=RECORD_FORMAT,
        version=_VERSION,
        verdict=verdict.word,
        reasons=verdict.reasons,
        flags=flags,
        seconds=seconds,
        fingerprint=model.fingerprint,
        model_orientation=orientation.code if orientation else model.configuration.orientation or "as stored",
        reference=model.reference.model_dump(mode="json") if model.reference else None,
        typical_ml=model.typical_ml,
        adaptation=entries[0] if entries else {"sigma_mm": 0.0, "filter": "none", "summary": "not asked for"},
        boxes={name: _box(box.corners_mm, to_patient, box.confidence) for name, box in placement.boxes.items()},
        regions={name: "; not found, so ".join(regions) for name, regions in labelling.searched.items()},
        engine=labelling.engine,
        tiles={"by_growth": 0, **labelling.tiles, "step_size": model.settings.step_size},
        prior=prior,
        labels=model.configuration.labels.by_name,
        volumes_ml={name: cells.get("volume_ml") for name, cells in verdict.measurements.items()},
        measurements=verdict.measurements,
        organs={
            name: {"quality": round(organ.quality, 3), "is_cut": verdict.measurements[name]["is_cut"]}
            for name, organ in verdict.organs.items()
        },
    )
    if orientation:
        record["orientation_search"] = {"is_clear": orientation.is_clear, "evidence": orientation.evidence}
    if survey.is_turned:
        record["true_orientation"] = survey.grid.orientation
    if entries[1:]:
        record["adaptation_of_other_channels"] = entries[1:]
    if model.has_postprocessing:
        record["stock_postprocessing"] = "not applied: run nnUNetv2_apply_postprocessing on these results"
    return record


def read_record(path: Path) -> Record | None:
    """Return a record, or None if there is no such file or it is something else, such as a scan's sidecar."""
    try:
        content = read_json(path)
    except FBPError, OSError:
        return None
    if content.get("format") != RECORD_FORMAT:
        return None
    if content.get("version") != _VERSION:
        raise FBPError(f"{path} was written by another version of nnunet-fbp.")
    return cast(Record, content)


def reasons_of(record: Mapping[str, Any]) -> list[str]:
    """Return why a scan is to be checked. No one can vouch for a record without a verdict."""
    return list(record.get("reasons", ["it was labelled by a version that made no checks"]))


def records_in(folder: Path) -> Iterator[tuple[str, Record]]:
    """Yield the name and the record of each case in a folder of results."""
    return ((path.stem, record) for path in sorted(folder.glob("[!.]*.json")) if (record := read_record(path)))


def prior_entry(prior: Prior, review: Review | None, to_patient: Matrix) -> PriorEntry:
    """Return the part of a record that tells what the prior did. `to_patient` maps the review's millimetres."""
    correlation = [round(registration.correlation, 3) for registration in prior.registrations]
    if review is None or review.skip_reason:
        return PriorEntry(applied=False, correlation=correlation, reason=str(review and review.skip_reason))
    largest = sorted(review.removed, key=lambda piece: -piece.volume_ml)[:_MOST_PIECES]
    return PriorEntry(
        applied=True,
        correlation=correlation,
        removed_ml={name: round(ml, 3) for name, ml in review.removed_ml.items()},
        relabelled_ml={name: round(ml, 3) for name, ml in review.relabelled_ml.items()},
        removed_pieces=[_piece(piece, to_patient) for piece in largest if piece.volume_ml >= _LEAST_PIECE_ML],
    )


def _piece(piece: Stray, to_patient: Matrix) -> Json:
    box, outline = _box(piece.corners_mm, to_patient), piece.outline_mm[:: len(piece.outline_mm) // _MOST_CORNERS + 1]
    place = {key: box[key] for key in ("min_mm", "max_mm")} | {
        "outline_mm": transformed(to_patient, outline).round(1).tolist()
    }
    return {"label": piece.name, "volume_ml": round(piece.volume_ml, 3)} | place


def _box(corners_mm: Matrix, to_patient: Matrix, confidence: float = 1.0) -> Json:
    return OrganBox.around(transformed(to_patient, np.array(list(product(*corners_mm.T)))), confidence).as_json()
