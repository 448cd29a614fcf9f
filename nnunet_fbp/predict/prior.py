"""The atlas prior on a network's scores."""

from dataclasses import dataclass

import numpy as np

from atlas import Prior, Review
from nnunet_fbp.predict.position.finding import Position
from nnunet_fbp.predict.scores.base import Scores
from nnunet_fbp.predict.scores.block import LabelMap
from nnunet_fbp.preprocessing.geometry import Geometry

_MOST_REVIEWS = 3  # A runner-up may be a stray too.


@dataclass(frozen=True)
class Reviewed:
    """The labels on the network's grid, and what the prior changed, if there is one."""

    labels: LabelMap
    review: Review | None = None


def apply_prior(scores: Scores, geometry: Geometry, prior: Prior | None, position: Position) -> Reviewed:
    """Multiply the scores by the prior in place, and return their labels."""
    labels = scores.labels()
    if prior is None:
        return Reviewed(labels)
    if position.is_mirrored:  # The network may have named the sides by the anatomy, and rightly so.
        return Reviewed(labels, Review(skip_reason="left and right may be swapped"))
    review, affine, before = Review(), geometry.upright_grid.affine, np.empty_like(labels)
    for _ in range(_MOST_REVIEWS):
        np.copyto(before, labels)
        prior.review_array(labels, affine, review, lambda piece: scores.confidence(piece.box, piece.mask, piece.value))
        if not scores.revise(before, labels):
            break
    return Reviewed(labels, review)
