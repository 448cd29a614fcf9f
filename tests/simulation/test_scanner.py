import numpy as np
import pytest
from scipy import ndimage

from nnunet_fbp.kernel.windows import WINDOWS
from nnunet_fbp.simulation.phantom import make_phantom
from tests.support.bodies import array, scanned


def _error_in_flat_tissue(scan):
    truth = make_phantom((6, 200, 200), 0).hu
    return (array(scan) - truth)[ndimage.minimum_filter(truth == 30, (1, 9, 9))]


@pytest.mark.parametrize("kernel", WINDOWS)
def test_every_kernel_gives_true_hu(kernel):
    assert abs(_error_in_flat_tissue(scanned(kernel)).mean()) < 3


def test_noise_halves_at_four_times_the_dose_and_grows_with_sharpness():
    noise = [_error_in_flat_tissue(scanned(k)).std() for k in ("hamming", "shepp-logan", "ram-lak", "edge-enhancing")]
    assert np.all(np.diff(noise) > 0)
    assert _error_in_flat_tissue(scanned("hamming", photons=7.5e3)).std() / noise[0] == pytest.approx(2, abs=0.1)
