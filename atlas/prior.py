"""The atlas's review of a label map.

The paper multiplies by the frequency, which cuts true organs to a third. Here the factor is 0 or 1, and
holds for whole connected pieces: an organ that is anchored in its plausible region keeps every voxel.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from scipy import ndimage

from atlas.body import Body
from atlas.components import Component, find_components
from atlas.maps import Atlas, Organ
from atlas.registration import Registration, register
from atlas.space import Matrix, affine_of, transformed

_ANCHORED_SHARE = 0.25  # of a piece, in the plausible region
_USUAL_FREQUENCY = 0.3
_RIVAL_WEIGHT = 0.2  # of the main piece's
_GAP_MM = 20.0  # between an organ and a fragment of it
_OTHER_SIDE_ODDS = 3.0
_LEAST_OTHER_SIDE = 0.05
_MIXED_SHARE = 0.03
_ORGAN_SIZED = 0.5, 2.0  # times the typical volume
_LEAST_RECOGNISED = 0.2  # An organ's mean frequency over its own voxels is about twice this, or more.
_CONFIDENT = 0.9
_ENCLOSED_SHARE = 0.6

Confidence = Callable[[Component], float]


@dataclass
class Review:
    """What was changed, by label name, and what deserves a look. `removed` holds (name, ml, two corners in mm)."""

    removed: list[tuple[str, float, Matrix]] = field(default_factory=list)
    relabelled_ml: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    flags: list[str] = field(default_factory=list)

    @property
    def removed_ml(self) -> dict[str, float]:
        """The volume removed of each label."""
        totals: dict[str, float] = defaultdict(float)
        for name, volume_ml, _ in self.removed:
            totals[name] += volume_ml
        return totals


@dataclass(frozen=True)
class Prior:
    """Atlases placed on one scan. Those that could not be placed take no part."""

    body: Body
    atlases: tuple[Atlas, ...]
    registrations: tuple[Registration, ...]
    ignored: frozenset[int] = frozenset()

    @classmethod
    def of(cls, scan: sitk.Image | Body, atlases: Sequence[Atlas]) -> Self:
        """Register a scan to each atlas, such as those of an ensemble's folds."""
        body = scan if isinstance(scan, Body) else Body.of(scan)
        return cls(body, tuple(atlases), tuple(register(body, atlas.template) for atlas in atlases))

    @property
    def skip_reason(self) -> str | None:
        """Why the prior is skipped for this scan, if it is."""
        return None if self._placed() else self.registrations[0].failure

    @cached_property
    def organs(self) -> dict[int, Organ]:
        """The labels that every placed atlas limits, by value."""
        each = [{o.value: o for o in atlas.organs if o.value not in self.ignored} for atlas, _ in self._placed()]
        return {v: organ for v, organ in each[0].items() if all(v in organs for organs in each)} if each else {}

    def recognised(self, labels: sitk.Image) -> "Prior":
        """Return the prior of only those organs whose values a label map of unknown meaning uses for them.

        A value counts as the atlas's organ if its largest piece lies where that organ usually is.
        """
        pieces = find_components(sitk.GetArrayViewFromImage(labels), affine_of(labels))
        largest = {piece.value: piece for piece in sorted(pieces, key=lambda piece: piece.volume_ml)}
        shares = {v: self._at(v, largest[v].points_mm)[1].mean() for v in largest.keys() & self.organs.keys()}
        return replace(self, ignored=frozenset(v for v, share in shares.items() if share < _LEAST_RECOGNISED))

    def frequency(self, values: Collection[int]) -> NDArray[np.float64]:
        """Return how often any of these organs is in each voxel of the body's mask."""
        index = np.argwhere(sitk.GetArrayViewFromImage(self.body.mask))
        points = transformed(affine_of(self.body.mask), index[:, ::-1])
        result = np.zeros(self.body.mask.GetSize()[::-1])
        result[*index.T] = sum(self._at(value, points)[1] for value in values)
        return result

    def review(self, labels: sitk.Image) -> tuple[sitk.Image, Review]:
        """Return a label map without its strays and with sides put right, and what that changed."""
        array, review = sitk.GetArrayFromImage(labels), Review()
        self.review_array(array, affine_of(labels), review)
        result = sitk.GetImageFromArray(array)
        result.CopyInformation(labels)
        return result, review

    def review_array(
        self, labels: NDArray[Any], affine: Matrix, review: Review, confidence: Confidence = lambda _: 1.0
    ) -> None:
        """Do as `review` in place, adding to `review`. `confidence` gives a piece's mean probability."""
        organs = self.organs
        pieces = find_components(labels, affine) if organs else []
        if [piece for piece in pieces if piece.value in organs and self._mend_side(piece, labels, affine, review)]:
            pieces = find_components(labels, affine)
        strays = []
        for value, organ in organs.items():
            own = [piece for piece in pieces if piece.value == value]
            kept = self._anchored(organ, own, labels.shape, affine)
            rest = sorted((piece for piece in own if piece not in kept), key=lambda piece: piece.volume_ml)
            if rest and _is_displaced_organ(organ, rest[-1], own) and confidence(rest[-1]) >= _CONFIDENT:
                volume_ml = rest.pop().volume_ml
                flag = f"{organ.name} ({volume_ml:.0f} ml) is out of its usual place, and was kept as the only one"
                review.flags += [flag] * (flag not in review.flags)
            for piece in rest:
                review.removed.append((organ.name, piece.volume_ml, piece.corners_mm(affine)))
                labels[piece.box][piece.mask] = 0
            strays += rest
        for piece, value in [(piece, _enclosing(piece, labels)) for piece in strays]:
            labels[piece.box][piece.mask] = value

    def _placed(self) -> list[tuple[Atlas, Matrix]]:
        return [(a, r.to_template) for a, r in zip(self.atlases, self.registrations, strict=True) if not r.failure]

    def _at(self, value: int, points_mm: Matrix) -> tuple[NDArray[np.bool_], Matrix]:
        """Return whether an organ is plausible at each point in any atlas, and its mean frequency there."""
        found = np.array(
            [
                atlas.look_up([organ.value for organ in atlas.organs].index(value), transformed(matrix, points_mm))
                for atlas, matrix in self._placed()
            ]
        )
        return np.asarray(found.any(0)), (np.maximum(found, 1).mean(0) - 1) / 254

    def _mend_side(self, piece: Component, labels: NDArray[Any], affine: Matrix, review: Review) -> bool:
        """Relabel a piece that lies in its partner's place, or that part of one that spans both sides."""
        organs = self.organs
        organ = organs[piece.value]
        if organ.partner is None or organ.partner not in organs:
            return False
        own, other = (self._at(value, piece.points_mm)[1] for value in (organ.value, organ.partner))
        if np.mean((other > _USUAL_FREQUENCY) & (own < 0.01)) > _MIXED_SHARE and (own > other).any():
            wrong = piece.mask
            points = transformed(affine, (np.argwhere(wrong) + [side.start for side in piece.box])[:, ::-1])
            wrong[wrong] = self._at(organ.partner, points)[1] > self._at(organ.value, points)[1]
        elif other.mean() > max(_LEAST_OTHER_SIDE, _OTHER_SIDE_ODDS * own.mean()):
            wrong = piece.mask
        else:
            return False
        labels[piece.box][wrong] = organ.partner
        review.relabelled_ml[organ.name] += np.count_nonzero(wrong) * abs(np.linalg.det(affine)) / 1000
        return True

    def _anchored(
        self, organ: Organ, pieces: list[Component], shape: tuple[int, ...], affine: Matrix
    ) -> list[Component]:
        """Return the pieces that belong to the organ."""
        weights = {}
        for piece in pieces:
            plausible, frequency = self._at(organ.value, piece.points_mm)
            if plausible.mean() >= _ANCHORED_SHARE:
                weights[piece] = (frequency.mean() + 0.01) * piece.volume_ml
        if organ.scattered or len(weights) < 2:
            return list(weights)
        least = _RIVAL_WEIGHT * max(weights.values())
        main = [piece for piece, weight in weights.items() if weight >= min(least, _USUAL_FREQUENCY * piece.volume_ml)]
        from scipy.spatial import KDTree

        tree = KDTree(np.concatenate([piece.points_mm for piece in main]), balanced_tree=False, compact_nodes=False)
        # Where the scan ends inside an organ, its pieces may join beyond the last slice.
        head_axis = 2 - int(np.abs(affine[2, :3] / np.linalg.norm(affine[:3, :3], axis=0)).argmax())
        ends = {end for piece in main for end in _ends(piece, head_axis, shape)}
        return main + [
            piece
            for piece in weights
            if piece not in main
            and (
                ends & _ends(piece, head_axis, shape)
                or tree.query(piece.points_mm, distance_upper_bound=_GAP_MM)[0].min() <= _GAP_MM
            )
        ]


def _ends(piece: Component, axis: int, shape: tuple[int, ...]) -> set[int]:
    return {piece.box[axis].start, piece.box[axis].stop} & {0, shape[axis]}


def _is_displaced_organ(organ: Organ, piece: Component, pieces: Sequence[Component]) -> bool:
    """Tell whether a piece is as large as the organ and its only instance, as a transplanted kidney is."""
    others_ml = max((other.volume_ml for other in pieces if other is not piece), default=0)
    return (
        _ORGAN_SIZED[0] <= piece.volume_ml / organ.typical_ml <= _ORGAN_SIZED[1] and others_ml < 0.1 * organ.typical_ml
    )


def _enclosing(piece: Component, labels: NDArray[Any]) -> int:
    """Return the label that surrounds a removed piece, so that no hole is left in another organ."""
    box = tuple(
        slice(max(side.start - 1, 0), min(side.stop + 1, n)) for side, n in zip(piece.box, labels.shape, strict=True)
    )
    if not labels[box].any():
        return 0
    mask = np.pad(piece.mask, [(a.start - b.start, b.stop - a.stop) for a, b in zip(piece.box, box, strict=True)])
    counts = np.bincount(labels[box][ndimage.binary_dilation(mask) & ~mask], minlength=1)
    return int(counts.argmax()) if counts.max() >= _ENCLOSED_SHARE * counts.sum() else 0
