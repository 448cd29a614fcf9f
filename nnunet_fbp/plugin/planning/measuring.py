"""What the fingerprint, the planner and the preprocessor need to know of each training scan, gathered once."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, digest, files_digest
from nnunet_fbp._support.memory import keep_freed_memory
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.adaptation.profile import Measurement
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.preprocessing.boxes import shape_of
from nnunet_fbp.preprocessing.geometry import nonzero_box
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.grid import Grid

_SAMPLED_VOXELS = 2_000_000  # of the whole dataset
_LEAST_PER_SCAN = 5_000

Sample = NDArray[Any]


@dataclass(frozen=True)
class CaseFingerprint:
    """One training scan. `kernels` is by CT channel, and `samples` holds each channel's labelled voxels."""

    grid: Grid
    cropped_zyx: tuple[int, ...]
    kernels: dict[int, Measurement]
    samples: tuple[Sample, ...]


# nnU-Net's command makes its three stages one after the other, and passes nothing between them.
_latest: dict[str, dict[Case, CaseFingerprint]] = {}


def fingerprint_cases(
    dataset: Dataset, workers: int | None = None, *, shown: bool = True
) -> dict[Case, CaseFingerprint]:
    """Return the fingerprint of every training scan. They are read again only if a file has changed."""
    files = [path for case, labels in dataset.cases.items() for path in (*case.paths, labels)]
    key = digest([str(dataset.folder), dataset.ct_channels, [case.name for case in dataset.cases], files_digest(files)])
    if key not in _latest:
        keep_freed_memory()
        found = thread_imap(lambda case: _fingerprint(dataset, case), dataset.cases, workers)
        listed = list(progress(found, "Measuring training scans", len(dataset.cases), shown=shown))
        _latest.clear()
        _latest[key] = dict(zip(dataset.cases, listed, strict=True))
    return _latest[key]


def _fingerprint(dataset: Dataset, case: Case) -> CaseFingerprint:
    channels, labels = dataset.read(case)
    arrays, mask = list(map(sitk.GetArrayViewFromImage, channels)), sitk.GetArrayViewFromImage(labels) > 0
    return CaseFingerprint(
        Grid.of(labels),
        shape_of(nonzero_box(arrays)),
        {number: measure_scan(channels[number]) for number in dataset.ct_channels},
        tuple(sample_of(array[mask], dataset) for array in arrays),
    )


def sample_of(values: NDArray[Any], dataset: Dataset) -> Sample:
    """Return evenly spread quantiles of a scan's values, from least to most. Every scan gives as many."""
    count = max(_LEAST_PER_SCAN, _SAMPLED_VOXELS // len(dataset.cases)) if values.size else 0
    return np.sort(values)[np.linspace(0, values.size - 1, count).round().astype(np.intp)]


def intensities(samples: Iterable[Sample]) -> Json:
    """Return nnU-Net's statistics of one channel."""
    values = np.concatenate(list(samples))
    if not values.size:
        raise FBPError("The training scans' label maps hold nothing but background.")
    names = "min", "percentile_00_5", "median", "percentile_99_5", "max", "mean", "std"
    figures = *np.percentile(values, [0, 0.5, 50, 99.5, 100]), values.mean(dtype=float), values.std(dtype=float)
    return dict(zip(names, map(float, figures), strict=True))
