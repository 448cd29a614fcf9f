"""The record of what was measured and done for one scan."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np

from atlas import Prior, Review
from atlas.space import Matrix, moved
from localizer import OrganBox
from nnunet_fbp.errors import FBPError
from nnunet_fbp.files import Json, read_json

_FORMAT, _VERSION = "nnunet-fbp-record", 1
_MOST_PIECES = 20
_LEAST_PIECE_ML = 0.1


class Record(dict[str, object]):
    """The record's content, as it grows from stage to stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.flags: list[str] = []
        super().__init__(format=_FORMAT, version=_VERSION, flags=self.flags, seconds=self.seconds)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the time of a block to a stage's."""
        start = time.perf_counter()
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - start, 3)


def record_path(folder: Path, case: str) -> Path:
    """Return the file of a case's record."""
    return folder / f"{case}.json"


def read_record(folder: Path, case: str) -> Json | None:
    """Return a case's record, or None if there is no such file or it is something else, such as a scan's sidecar."""
    path = record_path(folder, case)
    try:
        content = read_json(path)
    except (FBPError, FileNotFoundError):
        return None
    if content.get("format") != _FORMAT:
        return None
    if content.get("version") != _VERSION:
        raise FBPError(f"{path} was written by another version of nnunet-fbp.")
    return content


def box_entry(corners_mm: Matrix, to_patient: Matrix, confidence: float = 1.0) -> Json:
    """Return a box as a box file holds it, after an affine map."""
    return OrganBox.around(moved(to_patient, np.array(list(product(*corners_mm.T)))), confidence).as_json()


def prior_entry(prior: Prior, review: Review | None = None, to_patient: Matrix | None = None) -> Json:
    """Return the part of a record that tells what the prior did. `to_patient` maps the review's millimetres."""
    entry: Json = {"applied": not prior.doubt, "correlation": [round(r.correlation, 3) for r in prior.registrations]}
    if prior.doubt:
        return entry | {"reason": prior.doubt}
    if review:
        for key, by_name in (("removed_ml", review.removed_ml), ("relabelled_ml", review.relabelled_ml)):
            entry[key] = {name: round(ml, 3) for name, ml in by_name.items()}
        entry["removed_pieces"] = []
        for name, ml, corners_mm in sorted(review.removed, key=lambda piece: -piece[1])[:_MOST_PIECES]:
            box = box_entry(corners_mm, np.eye(4) if to_patient is None else to_patient)
            piece = {"label": name, "volume_ml": round(ml, 3), "min_mm": box["min_mm"], "max_mm": box["max_mm"]}
            entry["removed_pieces"] += [piece] * (ml >= _LEAST_PIECE_ML)
    return entry
