import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

import nnunet_fbp
from nnunet_fbp import Predictor
from nnunet_fbp.cli.predict import main
from nnunet_fbp.predict.tiles.grid import TileGrid
from nnunet_fbp.preprocessing.boxes import whole
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.inputs import network_input
from nnunet_fbp.preprocessing.resample import AxisMap, resample, support
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.nifti import ras_affine
from tests.support.bodies import ORIENTATIONS, array, like, small_scan
from tests.support.dicom import points_of
from tests.support.models import STATISTICS, stock_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stock_model(tmp_path_factory.mktemp("model"), reader="SimpleITKIOWithReorient", transpose=(1, 2, 0))


def test_all_48_orientations_get_the_same_labels_on_their_own_grid(model):
    predictor = Predictor(model)
    expected = array(predictor.predict(small_scan()))
    assert 0.1 < np.mean(expected > 0) < 0.9
    for code in ORIENTATIONS:
        scan = sitk.DICOMOrient(small_scan(), code)
        labels = predictor.predict(scan)
        assert Grid.of(labels) == Grid.of(scan)
        assert np.array_equal(array(sitk.DICOMOrient(labels, "LPS")), expected), code


@pytest.mark.parametrize("seed", range(4))
def test_oblique_sheared_scaled_4d_files_get_the_clean_labels_under_their_own_header(model, tmp_path, seed):
    rng, scan = np.random.default_rng(seed), small_scan()
    affine = ras_affine(Grid.of(scan))
    axes = Rotation.from_rotvec(rng.uniform(-0.2, 0.2, 3)).as_matrix() @ affine[:3, :3] + rng.normal(0, 0.01, (3, 3))
    affine[:3, :3] = axes / np.linalg.norm(axes, axis=0) * scan.GetSpacing()
    file = nib.Nifti1Image(((array(scan).T + 1024) * 2).astype(np.uint16)[..., None], affine)
    file.header.set_slope_inter(0.5, -1024)
    nib.save(file, tmp_path / "case.nii.gz")
    assert main(["-i", str(tmp_path / "case.nii.gz"), "-o", str(tmp_path / "out"), "-m", str(model)]) == 0
    result = nib.load(tmp_path / "out/case.nii.gz")
    assert np.array_equal(result.affine, nib.load(tmp_path / "case.nii.gz").affine)
    assert np.array_equal(np.asarray(result.dataobj).T, array(Predictor(model).predict(scan)))


def test_a_stock_model_takes_its_orientation_from_the_flag_or_the_reference(tmp_path):
    model, scan = stock_model(tmp_path), small_scan()
    expected, turned = array(Predictor(model).predict(scan)), sitk.DICOMOrient(scan, "RAI")

    def labels(**options):
        return array(sitk.DICOMOrient(Predictor(model, **options).predict(turned), "LPS"))

    assert not np.array_equal(labels(), expected)
    assert np.array_equal(labels(model_orientation="lps"), expected)
    assert np.array_equal(labels(reference=nnunet_fbp.profile(scan)), expected)


@pytest.mark.parametrize("code", ORIENTATIONS[::7])
def test_the_networks_grid_knows_where_its_voxels_are(model, code):
    configuration, scan = Predictor(model).configuration, sitk.DICOMOrient(small_scan(), code)
    ramp = like(points_of(scan) @ [1.0, 2.0, -3.0], scan)
    geometry = Geometry.of([ramp], configuration)
    values = network_input([ramp], geometry, configuration)[0] * STATISTICS["std"] + STATISTICS["mean"]
    expected = points_of(geometry.network_grid.image(values)) @ [1.0, 2.0, -3.0]
    assert np.median(np.abs(values - expected)) < 0.1


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_any_box_of_the_resampling_is_scipys(order, seed):
    rng = np.random.default_rng(seed)
    before, after = rng.integers(1, 25, 3) * 2, rng.integers(1, 45, 3) * 2 + 1
    values = rng.normal(size=before).astype(np.float32)
    maps = [AxisMap(a, b, order) for a, b in zip(before.tolist(), after.tolist(), strict=True)]
    box = tuple(slice(int(rng.integers(n)), int(n)) for n in after)
    expected = ndimage.zoom(values, after / before, order=order, mode="nearest", grid_mode=True)[box]
    assert resample(values[support(maps, box)], maps, box) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("seed", range(40))
def test_cores_share_the_grid_out_and_lie_in_their_tiles(seed):
    rng = np.random.default_rng(seed)
    shape, tile = rng.integers(1, 70, 3).tolist(), rng.integers(8, 24, 3).tolist()
    box = tuple(slice(start := int(rng.integers(n)), int(rng.integers(start, n)) + 1) for n in shape)
    tile_grid, owners = TileGrid.around(box, shape, tile, rng.uniform(0.4, 1)), np.zeros(shape, int)
    for number in tile_grid.tiles():
        owners[tile_grid.core(number)] += 1
        assert all(
            t.start <= c.start < c.stop <= t.stop
            for c, t in zip(tile_grid.core(number), tile_grid.box(number), strict=True)
        )
    assert (owners[whole(shape)] == 1).all()
