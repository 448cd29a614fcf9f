"""Which slice shows an organ, a difference or a reason best."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnunet_fbp._support.files import Json
from nnunet_fbp.evaluation.report.slices import Slices

_MOST_PIECES = 5


def areas(numbers: NDArray[np.uint8], mask: NDArray[np.bool_] | None = None) -> NDArray[np.intp]:
    """Return the pixels of each label in each slice, as (slice, label), perhaps only within a mask."""
    chosen = numbers > 0 if mask is None else mask & (numbers > 0)
    return np.array([np.bincount(plane[own], minlength=256) for plane, own in zip(numbers, chosen, strict=True)])


def organ_slices(found: NDArray[np.uint8], truth: NDArray[np.uint8] | None) -> dict[int, int]:
    """Return for each label the slice in which it differs most from the truth, or else is largest."""
    sizes = areas(found).astype(float)
    if truth is not None:
        sizes = areas(found, found != truth) + areas(truth, found != truth) + sizes / (1 + sizes.max())
    return {int(number): int(sizes[:, number].argmax()) for number in np.flatnonzero(sizes.any(0))}


def removed_pieces(record: Json, slices: Slices) -> list[Json]:
    """Return the largest pieces that the prior removed, each with its slice and its outline there."""
    pieces = []
    for piece in record.get("prior", {}).get("removed_pieces", [])[:_MOST_PIECES]:
        (left, front, low), (right, back, high) = piece["min_mm"], piece["max_mm"]
        frame = [[x, y, (low + high) / 2] for x, y in ((left, front), (right, front), (right, back), (left, back))]
        points = slices.place(piece.get("outline_mm", frame))  # Records of version 0.1 have only the box.
        where = {"slice": slices.number(points[:, 2].mean()), "outline": points[:, :2].round(1).tolist()}
        pieces.append({"organ": piece["label"], "ml": piece["volume_ml"]} | where)
    return pieces


def organ_in(text: str, organs: Iterable[str]) -> str | None:
    """Return the first organ that a text names."""
    matches = [
        (m.start(), -len(name), name) for name in organs if (m := re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
    ]
    return min(matches)[2] if matches else None


def place_of_reason(text: str, organs: Mapping[str, Any], pieces: list[Json], slices: Slices) -> Json:
    """Return a reason with the organ and the slice that it is about, as far as it has any. `organs` gives slices."""
    organ = organ_in(text, organs)
    number = organs[organ] if organ else None
    if text.startswith("the prior removed"):
        number = next((piece["slice"] for piece in pieces if piece["organ"] == organ), number)
    elif height := re.search(r"(\d+) mm above the scan's lower end", text):
        number = slices.number(int(height[1]) / slices.grid.spacing_mm[2])
    return {"text": text, "organ": organ, "slice": number}


def kind_of_reason(text: str, organs: Iterable[str]) -> str:
    """Return a reason without its organs and figures, so that like ones can be counted."""
    text = re.sub(r"(, through |: |, whose |, where ).*", "", text)
    while organ := organ_in(text, organs):
        text = text.replace(organ, "\0")
    text = re.sub(r"\0 has [\d.]+ ml", "\0 has an unusual volume", text)
    text = re.sub(r"[\d.]+ ml of", "a piece of", text)
    return re.sub(r"-?\d[\d.]*", "…", text).replace("\0 and \0", "two organs").replace("\0", "an organ")
