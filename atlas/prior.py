"""Atlases placed on one scan, which tell where each organ is usual and where it is plausible."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from atlas.body import Body
from atlas.components import find_components
from atlas.maps import Atlas, Organ
from atlas.registration import Registration, register
from atlas.review import Confidence, Review, Reviewer
from atlas.space import Matrix, affine_of, transformed

_LEAST_RECOGNISED = 0.2  # An organ's mean frequency over its own voxels is about twice this, or more.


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
        each = [{o.value: o for o in atlas.steady if o.value not in self.ignored} for atlas, _ in self._placed()]
        return {v: organ for v, organ in each[0].items() if all(v in organs for organs in each)} if each else {}

    def recognised(self, labels: sitk.Image) -> Prior:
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
        review.skip_reason = review.skip_reason or self.skip_reason
        if self.organs:
            Reviewer(labels, affine, self.organs, self._at, confidence, review).run()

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
