import numpy as np
import pytest
from scipy import ndimage

from nnunet_fbp.adaptation.measuring import stack_of
from nnunet_fbp.adaptation.steps import filter_scan
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.histogram import match_histogram, quantiles
from tests.support.bodies import array, image, scanned


def test_gaussian_is_in_plane_and_in_millimetres():
    values = np.random.default_rng(0).normal(0, 100, (3, 50, 70)).astype(np.float32)
    result = filter_scan(image(values, (0.5, 0.5, 2.0)), KernelFilter.gaussian(1.0))
    assert array(result) == pytest.approx(ndimage.gaussian_filter(values, (0, 2, 2)), abs=0.1)


@pytest.mark.parametrize("sigma_mm", [0.9, -0.6])
@pytest.mark.parametrize("padding_hu", [-3024, -2048, -1024, 0])
def test_padding_neither_changes_nor_bleeds(padding_hu, sigma_mm):
    y, x = np.ogrid[-32:32, -32:32]
    values = np.repeat(np.where(np.hypot(y + 0.5, x + 0.5) <= 32, 40, padding_hu)[None], 2, 0).astype(np.int16)
    assert np.array_equal(array(filter_scan(image(values, (0.8, 0.8, 3)), KernelFilter.gaussian(sigma_mm))), values)


@pytest.mark.parametrize("sigma_mm", [0.9, -0.6])
def test_mean_hu_is_kept(sigma_mm):
    scan = scanned("shepp-logan", floor_hu=-1400)
    assert array(filter_scan(scan, KernelFilter.gaussian(sigma_mm))).mean() == pytest.approx(
        array(scan).mean(), abs=0.1
    )


def test_overshoot_saturates_rather_than_wraps():
    values = np.zeros((1, 40, 40), np.int16)
    values[:, 15:25, 15:25] = 32000
    assert array(filter_scan(image(values, (0.8, 0.8, 3)), KernelFilter.gaussian(-0.8)))[0, 15, 15] == 32767


def test_histogram_matching_undoes_a_monotonic_change():
    values = np.random.default_rng(0).normal(0, 100, (4, 60, 60)).astype(np.float32)
    original, changed = image(values), image(1.5 * values + 30)
    matched = match_histogram(array(changed), quantiles(stack_of(changed)), quantiles(stack_of(original)))
    assert np.quantile(np.abs(matched - values), 0.99) < 0.1
