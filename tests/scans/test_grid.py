from dataclasses import replace

import numpy as np
import pytest

from nnunet_fbp.scans.grid import Grid


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(("voxels", "matches"), [(0.05, True), (0.2, False), (1, False)])
def test_grids_match_to_a_tenth_of_a_voxel_along_each_axis(axis, voxels, matches):
    grid = Grid((30, 512, 512), (0.7, 0.7, 8.0), (0.0, 0.0, 0.0), tuple(np.eye(3).ravel()))
    assert grid.matches(replace(grid, origin_mm=tuple(np.eye(3)[axis] * voxels * grid.spacing_mm))) == matches
