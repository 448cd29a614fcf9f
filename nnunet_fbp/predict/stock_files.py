"""The files beside a prediction that nnU-Net's other commands read."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_fbp.files import Json, replacing, write_bytes
from nnunet_fbp.predict.boxes import shape_of
from nnunet_fbp.predict.configuration import Configuration
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.resample import Floats
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.nifti import ras_affine


def _as_read(grid: Grid, configuration: Configuration) -> Frame:
    """Return the frame of nnU-Net's reader, which may reorient a scan but neither transposes nor resamples it."""
    turned = Frame.on(grid, replace(configuration, transpose=(0, 1, 2)))
    spacing_mm = tuple(grid.spacing_mm[::-1][axis] for axis in turned.axes)
    return Frame.on(grid, replace(configuration, transpose=(0, 1, 2), spacing_mm=spacing_mm))


def stock_properties(frame: Frame, configuration: Configuration) -> Json:
    """Return what nnU-Net's readers and preprocessor note of a case, with which it writes labels back."""
    grid = _as_read(frame.grid, configuration).network_grid
    return {
        "spacing": list(grid.spacing_mm[::-1]),
        "shape_before_cropping": tuple(frame.grid.shape_zyx[axis] for axis in frame.axes),
        "bbox_used_for_cropping": [[side.start, side.stop] for side in frame.crop],
        "shape_after_cropping_and_before_resampling": shape_of(frame.crop),
        "sitk_stuff": {
            "spacing": grid.spacing_mm,
            "origin": grid.origin_mm,
            "direction": grid.direction,
            "original_orientation": frame.grid.orientation,
        },
        "nibabel_stuff": {"original_affine": ras_affine(frame.grid), "reoriented_affine": ras_affine(grid)},
    }


def write_probabilities(
    probabilities: Floats, frame: Frame, configuration: Configuration, folder: Path, name: str
) -> None:
    """Write the .npz and .pkl that nnUNetv2_ensemble takes."""
    reader = _as_read(frame.grid, configuration)
    turned = np.flip(
        probabilities.transpose(0, *(axis + 1 for axis in reader.axes)), tuple(i + 1 for i in reader.flipped)
    )
    with replacing(folder / f"{name}.npz") as partial:
        np.savez_compressed(partial, probabilities=turned)
    write_bytes(pickle.dumps(stock_properties(frame, configuration)), folder / f"{name}.pkl")
