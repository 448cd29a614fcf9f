"""The review of a label map against a placed atlas.

The paper multiplies by the frequency, which cuts true organs to a third. Here a connected piece is kept, removed or
given to its partner as a whole, so no boundary is ever redrawn. Nothing is changed unless the labels' own organs
confirm the registration, and a piece that could be an organ is kept wherever it lies, and marked.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from atlas.components import Component, find_components
from atlas.maps import Organ
from atlas.space import Matrix

_ANCHORED_SHARE = 0.25  # of a piece, in the plausible region
_USUAL_FREQUENCY, _RARE_FREQUENCY = 0.3, 0.02
_RIVAL_WEIGHT = 0.2  # of the main piece's
_GAP_MM = 20.0  # between an organ and a fragment of it
_NEAR_MM = 55.0  # between an organ and an accessory one
_LEAST_OTHER_SIDE = 0.05  # the partner's frequency
# Of a piece's mean probability. Networks give true organs over 0.9, and nearly all strays less.
_SURE, _FAIRLY_SURE, _UNSURE = 0.9, 0.8, 0.7
_ORGAN_SIZED, _WITNESS_SIZED = 0.15, 0.02  # of the typical volume. The first is doubled for a piece that is less sure.
_FRAGMENT_SIZED = 0.05  # A network that meets an organ in a strange place finds it in pieces, under either side's name.
_LEAST_CONFIRMING = 0.6  # of the organs
_ROUND, _COMPACT = 0.75, 0.35  # an accessory spleen's roundness, and the least of a solid organ
_SPECK_ML = 0.25  # a ball of 8 mm, which is under the size of the accessory organs that are reported
_ENCLOSED_SHARE = 0.6

Confidence = Callable[[Component], float]
LookUp = Callable[[int, Matrix], tuple[NDArray[np.bool_], Matrix]]


class Stray(NamedTuple):
    """A piece that was removed, with the two corners of its box and the outline of its largest axial section."""

    name: str
    volume_ml: float
    corners_mm: Matrix
    outline_mm: Matrix


@dataclass
class Review:
    """What was changed, by label name, and what deserves a look."""

    removed: list[Stray] = field(default_factory=list)
    relabelled_ml: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    marks: dict[str, str] = field(default_factory=dict)  # a sentence for each organ that is unusual
    skip_reason: str | None = None

    @property
    def flags(self) -> list[str]:
        """The sentences of `marks`."""
        return list(dict.fromkeys(self.marks.values()))

    @property
    def removed_ml(self) -> dict[str, float]:
        """The volume removed of each label."""
        totals: dict[str, float] = defaultdict(float)
        for name, volume_ml, *_ in self.removed:
            totals[name] += volume_ml
        return totals

    def joined(self, other: Review) -> Review:
        """Return this review with one of other labels."""
        removed, marks = self.removed + other.removed, self.marks | other.marks
        return Review(removed, self.relabelled_ml | other.relabelled_ml, marks, self.skip_reason or other.skip_reason)


class Reviewer:
    """One pass over a label map, which it changes in place. `look_up` gives a value's plausibility and frequency."""

    def __init__(
        self,
        labels: NDArray[Any],
        affine: Matrix,
        organs: Mapping[int, Organ],
        look_up: LookUp,
        confidence: Confidence,
        review: Review,
    ) -> None:
        self._labels, self._affine, self._organs, self._review = labels, affine, organs, review
        self._look_up, self._confidence = look_up, cache(confidence)
        self._places: dict[tuple[Component, int], tuple[float, float]] = {}
        self._head_axis = 2 - int(np.abs(affine[2, :3] / np.linalg.norm(affine[:3, :3], axis=0)).argmax())
        self._pieces = self._find()

    def run(self) -> None:
        """Put sides right and remove strays, if the labels confirm the registration."""
        if not self._is_confirmed():
            if not (self._review.removed or self._review.relabelled_ml):
                self._review.skip_reason = "the labelled organs do not lie where the atlas was placed"
            return
        strays, moves = [], [piece for organ in self._organs.values() for piece in self._on_wrong_side(organ)]
        for organ in self._organs.values():
            strays += self._strays(organ, [piece for piece in self._pieces[organ.value] if piece not in moves], moves)
        for piece in moves:
            organ = self._organs[piece.value]
            self._labels[piece.box][piece.mask] = organ.partner
            self._review.relabelled_ml[organ.name] += piece.volume_ml
        for piece in strays:
            name = self._organs[piece.value].name
            self._review.removed.append(
                Stray(name, piece.volume_ml, piece.corners_mm(self._affine), piece.outline_mm(self._affine))
            )
            self._labels[piece.box][piece.mask] = 0
        for piece, value in [(piece, self._enclosing(piece)) for piece in strays]:
            self._labels[piece.box][piece.mask] = value

    def _find(self) -> dict[int, list[Component]]:
        """Return each label's pieces, the largest first."""
        pieces = defaultdict(list)
        for piece in sorted(find_components(self._labels, self._affine), key=lambda piece: -piece.volume_ml):
            pieces[piece.value].append(piece)
        return pieces

    def _place(self, piece: Component, value: int | None = None) -> tuple[float, float]:
        """Return the share of a piece where its label, or another, is plausible, and that label's mean frequency."""
        key = piece, value or piece.value
        if key not in self._places:
            plausible, frequency = self._look_up(key[1], piece.points_mm)
            self._places[key] = float(plausible.mean()), float(frequency.mean())
        return self._places[key]

    def _size(self, piece: Component) -> float:
        return piece.volume_ml / self._organs[piece.value].typical_ml

    def _ends(self, piece: Component) -> set[int]:
        """Return the ends of the scan that a piece touches."""
        side = piece.box[self._head_axis]
        return {side.start, side.stop} & {0, self._labels.shape[self._head_axis]}

    def _is_confirmed(self) -> bool:
        """Tell whether most of the organs that the network is sure of lie where the atlas has them, on either side."""
        votes = []
        for organ in self._organs.values():
            large = [piece for piece in self._pieces[organ.value][:3] if self._size(piece) >= _WITNESS_SIZED]
            if sure := [piece for piece in large if self._confidence(piece) >= _FAIRLY_SURE]:
                values = self._organs.keys() & {organ.value, organ.partner}
                votes.append(any(self._place(p, value)[1] >= _LEAST_OTHER_SIDE for p in sure for value in values))
        return bool(votes) and sum(votes) >= _LEAST_CONFIRMING * len(votes)

    def _is_in_partners_place(self, piece: Component) -> bool:
        partner = self._organs[piece.value].partner
        if partner not in self._organs:
            return False
        return self._place(piece)[1] < _RARE_FREQUENCY and self._place(piece, partner)[1] > _LEAST_OTHER_SIDE

    def _on_wrong_side(self, organ: Organ) -> list[Component]:
        """Return the pieces that are the partner's. An organ that has crossed over keeps its name."""
        own = self._pieces[organ.value]
        if not (crossed := list(filter(self._is_in_partners_place, own))):
            return []
        partner = self._organs[organ.partner or 0]
        theirs = self._pieces[partner.value][:1]
        if own[0] in crossed and theirs and self._is_in_partners_place(theirs[0]):
            if self._size(own[0]) >= _WITNESS_SIZED:
                names = " and ".join(sorted([organ.name, partner.name]))
                self._review.marks[organ.name] = f"{names} lay in each other's place, and their names were swapped"
            return crossed
        at_home_ml = max((piece.volume_ml for piece in own if self._place(piece)[1] >= _RARE_FREQUENCY), default=0)

        def may_have_crossed(piece: Component) -> bool:
            """Its own place is empty, or the partner's place is taken by a whole organ that it is no part of."""
            is_taken = theirs and self._size(theirs[0]) >= 0.5 and partner.value not in self._around(piece)
            return self._is_organ_like(piece) and bool(is_taken or at_home_ml < 0.5 * piece.volume_ml)

        return [piece for piece in crossed if not may_have_crossed(piece)]

    def _is_organ_like(self, piece: Component) -> bool:
        """Tell whether a piece could be the whole organ, as a graft is, or a fragment of one that is missing."""
        if (size := self._size(piece)) >= _FRAGMENT_SIZED and self._is_one_missing(self._organs[piece.value]):
            return True
        if size < _ORGAN_SIZED:
            return False
        confidence = self._confidence(piece)
        is_solid = size >= 2 * _ORGAN_SIZED and confidence >= _FAIRLY_SURE
        return confidence >= _SURE or (is_solid and piece.roundness(self._affine) >= _COMPACT)

    def _is_one_missing(self, organ: Organ) -> bool:
        """Tell whether one of two partners is whole and in its place, while the other's place is nearly empty."""
        if organ.partner is None or organ.partner not in self._organs:
            return False
        homes = [[p for p in self._pieces[v][:3] if not self._is_displaced(p)] for v in (organ.value, organ.partner)]
        (least, _), (most, is_cut) = sorted((sum(map(self._size, own)), any(map(self._ends, own))) for own in homes)
        return least < 2 * _ORGAN_SIZED and most >= 0.5 and not is_cut

    def _strays(self, organ: Organ, pieces: list[Component], moves: list[Component]) -> list[Component]:
        """Return the pieces that are no anatomy, and mark the organ if it has unusual ones."""
        plausible = [piece for piece in pieces if self._place(piece)[0] >= _ANCHORED_SHARE]
        weights = {piece: (self._place(piece)[1] + 0.01) * piece.volume_ml for piece in plausible}
        least = 0 if organ.scattered else _RIVAL_WEIGHT * max(weights.values(), default=0)
        main = [piece for piece, weight in weights.items() if weight >= min(least, _USUAL_FREQUENCY * piece.volume_ml)]
        home = main + [piece for piece in moves if piece.value == organ.partner]
        ends, strays = {end for piece in home for end in self._ends(piece)}, []

        @cache
        def tree() -> Any:
            from scipy.spatial import KDTree

            return KDTree(np.concatenate([piece.points_mm for piece in home]), balanced_tree=False, compact_nodes=False)

        for piece in pieces:
            is_first, is_speck = piece is pieces[0], piece.volume_ml < _SPECK_ML
            if piece in main and (organ.scattered or is_speck or (is_first and not self._is_displaced(piece))):
                continue
            if self._is_organ_like(piece) and self._is_displaced(piece):
                where = "out of its usual place" if is_first else "away from the rest of it"
                self._mark(piece, f"{organ.name} has {piece.volume_ml:.0f} ml {where}, which may be a graft or ectopic")
                continue
            gap_mm = tree().query(piece.points_mm, distance_upper_bound=_NEAR_MM)[0].min() if home else np.inf
            if not is_first and not is_speck and gap_mm <= _NEAR_MM and self._is_accessory(piece):
                found = f"a round piece of {piece.volume_ml:.1f} ml beside it"
                self._mark(piece, f"{organ.name} has {found}, which may be an accessory organ")
                continue
            # Where the scan ends inside an organ, its pieces may join beyond the last slice.
            is_fragment = piece in weights and (gap_mm <= _GAP_MM or bool(ends & self._ends(piece)))
            has_a_claim = piece in weights or gap_mm <= _GAP_MM or (is_first and bool(self._ends(piece)))
            is_part = (
                piece in main or is_fragment or (has_a_claim and not is_speck and self._is_sure_part(piece, gap_mm))
            )
            is_fused = is_first and organ.partner and organ.partner in self._around(piece)  # as a crossed kidney is
            if not (is_part or is_fused or self._is_organ_like(piece)):
                strays.append(piece)
        return strays

    def _is_displaced(self, piece: Component) -> bool:
        return self._place(piece)[1] < _RARE_FREQUENCY

    def _is_sure_part(self, piece: Component, gap_mm: float) -> bool:
        """Tell whether the network is sure of a piece that is near its organ, or is all that the scan shows of it."""
        return (gap_mm <= _NEAR_MM or piece is self._pieces[piece.value][0]) and self._confidence(piece) >= _SURE

    def _is_accessory(self, piece: Component) -> bool:
        """Tell whether a piece is a ball that lies free, and not within another organ or at the scan's end."""
        is_ball = not self._ends(piece) and piece.roundness(self._affine) >= _ROUND
        return is_ball and not self._enclosing(piece) and self._confidence(piece) >= _UNSURE

    def _mark(self, piece: Component, sentence: str) -> None:
        self._review.marks.setdefault(self._organs[piece.value].name, f"{sentence} and was kept")

    def _around(self, piece: Component) -> NDArray[Any]:
        """Return the labels of the voxels that touch a piece."""
        sides = zip(piece.box, self._labels.shape, strict=True)
        box = tuple(slice(max(side.start - 1, 0), min(side.stop + 1, size)) for side, size in sides)
        if not self._labels[box].any():
            return np.zeros(1, np.uint8)
        mask = np.pad(piece.mask, [(a.start - b.start, b.stop - a.stop) for a, b in zip(piece.box, box, strict=True)])
        return np.asarray(self._labels[box][ndimage.binary_dilation(mask) & ~mask])

    def _enclosing(self, piece: Component) -> int:
        """Return the label that surrounds a piece, so that removing it leaves no hole in another organ."""
        counts = np.bincount(self._around(piece), minlength=1)
        return int(counts.argmax()) if counts.max() >= _ENCLOSED_SHARE * counts.sum() else 0
