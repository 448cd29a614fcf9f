"""What nnU-Net calls a case's properties, and the probabilities that are stored with them."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnunet_fbp._support.files import Json, replacing, write_bytes
from nnunet_fbp._support.floats import Floats
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.preprocessing.boxes import shape_of
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.nifti import ras_affine


def _as_read(grid: Grid, configuration: Configuration) -> Geometry:
    """Return the geometry of nnU-Net's reader, which may reorient a scan but neither transposes nor resamples it."""
    turned = Geometry.on(grid, replace(configuration, transpose=(0, 1, 2)))
    spacing_mm = tuple(grid.spacing_mm[::-1][axis] for axis in turned.axes)
    return Geometry.on(grid, replace(configuration, transpose=(0, 1, 2), spacing_mm=spacing_mm))


def stock_properties(geometry: Geometry, configuration: Configuration) -> Json:
    """Return what nnU-Net's readers and preprocessor note of a case, with which it writes labels back."""
    grid = _as_read(geometry.grid, configuration).network_grid
    return {
        "spacing": list(grid.spacing_mm[::-1]),
        "shape_before_cropping": tuple(geometry.grid.shape_zyx[axis] for axis in geometry.axes),
        "bbox_used_for_cropping": [[side.start, side.stop] for side in geometry.crop],
        "shape_after_cropping_and_before_resampling": shape_of(geometry.crop),
        "sitk_stuff": {
            "spacing": grid.spacing_mm,
            "origin": grid.origin_mm,
            "direction": grid.direction,
            "original_orientation": geometry.grid.orientation,
        },
        "nibabel_stuff": {"original_affine": ras_affine(geometry.grid), "reoriented_affine": ras_affine(grid)},
    }


def write_probabilities(probabilities: Floats, geometry: Geometry, configuration: Configuration, path: Path) -> None:
    """Write the .npz, and beside it the .pkl, that nnUNetv2_ensemble takes."""
    reader = _as_read(geometry.grid, configuration)
    turned = probabilities.transpose(0, *(axis + 1 for axis in reader.axes))
    with replacing(path) as partial:
        np.savez_compressed(partial, probabilities=np.flip(turned, tuple(axis + 1 for axis in reader.flipped)))
    write_bytes(pickle.dumps(stock_properties(geometry, configuration)), path.with_suffix(".pkl"))
