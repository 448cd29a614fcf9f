"""How sure a network is of each organ."""

from dataclasses import dataclass

import numpy as np

from atlas.space import Matrix, transformed
from nnunet_fbp.predict.inputs import LoadedNetwork
from nnunet_fbp.predict.prior import Reviewed
from nnunet_fbp.predict.segment import Segmentation
from nnunet_fbp.preprocessing.geometry import Geometry

_MOST_SAMPLES = 400_000  # of the network's grid
_MOST_PROBABILITIES = 2000  # of each label's voxels


@dataclass(frozen=True)
class OrganResult:
    """One organ that was found.

    Attributes:
        quality: From 0 to 1: its mean probability, times its Dice with the labels of single tiles and folds.
        points_mm: A sample of its voxels, in the survey's millimetres.
    """

    quality: float
    points_mm: Matrix


def assess_organs(
    reviewed: Reviewed,
    segmentation: Segmentation,
    geometry: Geometry,
    network: LoadedNetwork,
) -> dict[str, OrganResult]:
    """Return the result of each wanted organ that is in the labels."""
    labels, heads = reviewed.labels, network.configuration.labels.names
    size = max(network.configuration.labels.values) + 1
    step = max(2, round((labels.size / _MOST_SAMPLES) ** (1 / 3)))
    voxels = np.argwhere(labels[::step, ::step, ::step]) * step
    values, points_mm = labels[*voxels.T], transformed(geometry.upright_grid.affine, voxels[:, ::-1])
    pairs = [
        np.stack([vote.labels.ravel(), labels[vote.voxels].ravel()]).astype(np.intp) for vote in segmentation.votes
    ]
    voted, final = np.concatenate(pairs, 1) if pairs else np.zeros((2, 0), np.intp)
    voted, final = voted[either := (voted | final) > 0], final[either]
    results = {}
    for name, members in network.organs.items():
        is_member = np.isin(np.arange(size), members)
        if len(own := np.flatnonzero(is_member[values])):
            sample = voxels[own[:: len(own) // _MOST_PROBABILITIES + 1]]
            probability = float(segmentation.scores.probabilities_at(sample)[heads.index(name)].mean())
            a, b = is_member[voted], is_member[final]
            agreement = (2 * np.count_nonzero(a & b) + 1) / (np.count_nonzero(a) + np.count_nonzero(b) + 1)
            results[name] = OrganResult(probability * agreement, points_mm[own])
    return results
