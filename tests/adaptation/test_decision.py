import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import nnunet_fbp
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES
from nnunet_fbp.kernel.windows import WINDOWS, gaussian_approximation
from tests.support.bodies import array, image, like, rmse, scanned


@pytest.mark.parametrize("kernel", ["ram-lak", "shepp-logan", "edge-enhancing"])
def test_filter_is_the_ratio_of_the_true_windows(kernel):
    fit = nnunet_fbp.compare(scanned(kernel, 0), scanned("hamming", 1, photons=1e4))
    frequency = np.array([0, 0.1, 0.2, 0.3, 0.4])
    truth = WINDOWS["hamming"](frequency * 1.8) / WINDOWS[kernel](frequency * 1.8)
    assert np.interp(frequency, FILTER_FREQUENCIES, fit.filter.gain) == pytest.approx(truth, abs=0.08)


@pytest.mark.parametrize("kernel", WINDOWS)
def test_dose_and_thickness_are_not_mistaken_for_kernel(kernel):
    low, high = scanned(kernel, 0, photons=7.5e3), scanned(kernel, 1, thickness_mm=1.0)
    assert nnunet_fbp.compare(low, high).sigma_mm == 0
    assert np.array_equal(array(nnunet_fbp.adapt(low, high)), array(low))


def test_pixel_size_changes_sigma_little():
    sigmas = [
        nnunet_fbp.compare(*(scanned(k, pixel_mm=mm, cutoff_per_mm=0.5) for k in ("ram-lak", "hamming"))).sigma_mm
        for mm in (0.9, 0.7)
    ]
    assert sigmas == pytest.approx([gaussian_approximation("hamming", 0.5)] * 2, abs=0.08)


def test_adaptation_approaches_the_other_reconstruction_in_both_directions():
    sharp, soft = scanned("edge-enhancing"), scanned("hamming")
    assert rmse(nnunet_fbp.adapt(sharp, scanned("hamming", 1)), soft) < 0.3 * rmse(sharp, soft)
    assert rmse(nnunet_fbp.adapt(soft, scanned("edge-enhancing", 1)), sharp) < 0.6 * rmse(soft, sharp)


def test_sigma_changes_sign_with_the_direction_and_gaussian_can_be_forced():
    sharp, soft = scanned("edge-enhancing"), scanned("hamming", 1)
    assert nnunet_fbp.compare(sharp, soft).sigma_mm == pytest.approx(
        -nnunet_fbp.compare(soft, sharp).sigma_mm, abs=0.03
    )
    assert nnunet_fbp.compare(sharp, soft, gaussian=True).filter.shape == "gaussian"


def test_a_boost_that_is_not_gaussian_gets_a_radial_filter():
    soft = scanned("hamming", 1)
    values = array(scanned("hamming", padding_hu=-1000)).astype(np.float32)
    boosted = values + 2 * (values - ndimage.gaussian_filter(values, (0, 1.5, 1.5)))
    assert nnunet_fbp.compare(like(boosted, soft), soft).filter.shape == "radial"


@pytest.mark.parametrize("axes", [(2, 0, 1), (0, 2, 1)])
def test_the_acquisition_plane_is_found_on_any_array_axes(axes):
    scan, reference = scanned("ram-lak"), nnunet_fbp.profile(scanned("hamming", 1))
    expected = sitk.PermuteAxes(nnunet_fbp.adapt(scan, reference), axes)
    assert np.array_equal(array(nnunet_fbp.adapt(sitk.PermuteAxes(scan, axes), reference)), array(expected))


@pytest.mark.parametrize("protocol", [{"floor_hu": -1000}, {"padding_hu": -3024}])
def test_clipping_and_padding_do_not_change_the_kernel(protocol):
    assert nnunet_fbp.compare(scanned("shepp-logan", **protocol), scanned("shepp-logan", 1)).sigma_mm == 0


def test_a_blanket_and_a_table_do_not_change_the_kernel():
    values = array(scanned("ram-lak")).astype(np.float32)
    clutter = np.zeros_like(values)
    for z, plane in enumerate(clutter):
        plane[(35 + 8 * np.sin(np.arange(200) / 9 + z)).astype(int), np.arange(200)] = 400
    clutter[:, 165:168], clutter[:, 168:180] = 900, 60
    cluttered = like(values + ndimage.gaussian_filter(clutter, (0, 0.8, 0.8)), scanned("ram-lak"))
    assert nnunet_fbp.compare(cluttered, scanned("ram-lak", 1)).sigma_mm == 0


def test_tissue_stands_in_for_air_that_is_clipped_flat():
    scan = scanned("ram-lak", photons=1e4)
    flat = like(np.where(array(scan) < -850, -1000, array(scan)).astype(np.int16), scan)
    assert measure_scan(flat).kernel.medium == "tissue"
    expected = nnunet_fbp.compare(scan, scanned("hamming", 1)).sigma_mm
    assert nnunet_fbp.compare(flat, scanned("hamming", 1)).sigma_mm == pytest.approx(expected, abs=0.12)


def _noiseless_disc(sigma_mm):
    y, x = np.ogrid[-100:100, -100:100]
    disc = ndimage.gaussian_filter((np.hypot(y, x) < 70) * 1000.0, sigma_mm / 0.9) - 1000
    return image(np.repeat(disc[None], 24, 0).astype(np.int16), (0.9, 0.9, 3.0))


def test_the_skin_stands_in_when_there_is_no_noise():
    fit = nnunet_fbp.compare(_noiseless_disc(0.6), _noiseless_disc(1.2))
    assert fit.sigma_mm == pytest.approx((1.2**2 - 0.6**2) ** 0.5, abs=0.12)
    assert "only edges" in fit.flags[0]


def test_noise_that_is_softer_than_the_edges_is_not_sharpened():
    """Iterative reconstruction smooths the noise in air, and keeps the edges."""
    scan = scanned("edge-enhancing", padding_hu=-1000, floor_hu=-1400)
    values = array(scan).astype(np.float32)
    air = ndimage.minimum_filter(values < -700, (1, 7, 7))
    smooth = ndimage.gaussian_filter(np.where(air, values + 1000, 0), (0, 1.1, 1.1)) - 1000
    fit = nnunet_fbp.compare(like(np.where(air, smooth, values), scan), scan)
    assert fit.sigma_mm == 0


@pytest.mark.parametrize(
    ("spacing_mm", "reason"), [((2, 2, 3), "coarser"), ((0.7, 0.7, 3), "resampled"), ((0.8, 1, 3), "square")]
)
def test_a_scan_that_cannot_show_its_kernel_is_left_alone_with_the_reason(spacing_mm, reason):
    size = [round(180 / spacing_mm[0]), round(180 / spacing_mm[1]), 6]
    scan = sitk.Resample(
        scanned("ram-lak"), size, sitk.Transform(), sitk.sitkLinear, (0, 0, 0), spacing_mm, defaultPixelValue=-1024
    )
    decision = Target(nnunet_fbp.profile("soft")).fit(measure_scan(scan))
    assert reason in decision.describe()
    assert decision.apply(scan) is scan


def test_gaussian_stand_ins_order_the_textbook_kernels():
    ramp, shepp, hamming = (gaussian_approximation(name, 0.5) for name in ("ram-lak", "shepp-logan", "hamming"))
    assert ramp < 0.01
    assert shepp == pytest.approx(1 / 12**0.5, abs=0.02)  # The window is a box of 1 mm.
    assert hamming > 2 * shepp


@pytest.mark.parametrize("pair", ["ge", "philips", "siemens"])
def test_real_pairs_lose_most_of_their_difference(data, pair):
    sharp, soft = (sitk.ReadImage(data / f"pairs/{pair}/{kind}.nii.gz") for kind in ("sharp", "soft"))
    scan, truth, reference = sharp[:, :, :15], soft[:, :, :15], soft[:, :, 15:]
    assert rmse(nnunet_fbp.adapt(scan, reference), truth) < 0.4 * rmse(scan, truth)


def test_real_sharp_kernels_come_out_sharper_than_real_soft_ones(data):
    profiles = {path.name.split(".")[0]: nnunet_fbp.profile(path) for path in data.glob("scanners/*")}
    sharp = [p for name, p in profiles.items() if name.endswith(("LUNG", "BONE", "B50s", "B60f"))]
    soft = [p for name, p in profiles.items() if name.endswith(("SOFT", "STANDARD", "B20s", "B30f"))]
    fits = [nnunet_fbp.compare(a, b) for a in sharp for b in soft]
    assert min(fit.sigma_mm for fit in fits) >= 0
    assert np.mean([fit.fitted.sigma_mm > 0.2 for fit in fits]) > 0.9


def denoised(scan, domain_mm=0.7, range_hu=30):
    planes = [array(sitk.Bilateral(scan[:, :, z], domain_mm, range_hu)) for z in range(scan.GetDepth())]
    return like(np.array(planes), scan)


@pytest.mark.parametrize("seed", range(4))
def test_no_mixture_dose_or_denoiser_is_taken_further_from_its_target(seed):
    rng = np.random.default_rng(seed)
    photons = float(rng.choice([3e4, 1e5]))

    def reconstructed(patient, share, denoiser):
        sharp, soft = (array(scanned(kernel, patient, photons)) for kernel in ("edge-enhancing", "hamming"))
        scan = like(np.rint(share * sharp + (1 - share) * soft).astype(np.int16), scanned("hamming"))
        return denoised(scan, *denoiser) if denoiser else scan

    for _ in range(6):
        ours, theirs = rng.choice([0, 0, 0.25, 0.5, 1], 2)
        scan = reconstructed(0, ours, [None, (0.7, 30), (1.2, 50)][rng.integers(3)])
        truth, reference = (reconstructed(patient, theirs, None) for patient in (0, rng.integers(2)))
        assert rmse(nnunet_fbp.adapt(scan, reference), truth) <= rmse(scan, truth) + 0.5


@pytest.mark.parametrize("name", ["pairs/ge/soft", "pairs/philips/soft", "pairs/siemens/soft", "abdomen/ct"])
def test_a_real_denoised_scan_and_its_original_are_left_as_they_are(data, name):
    scan = sitk.ReadImage(data / f"{name}.nii.gz")[:, :, 10:18]
    quiet = denoised(scan)
    assert "disagree" in nnunet_fbp.compare(quiet, scan).flags[0]
    assert nnunet_fbp.compare(quiet, scan).sigma_mm == nnunet_fbp.compare(scan, quiet).sigma_mm == 0


def test_a_small_real_difference_is_filtered(data):
    sharp, soft = (sitk.ReadImage(data / f"pairs/ge/{kind}.nii.gz") for kind in ("sharp", "soft"))
    mixture = like(np.rint(0.75 * array(sharp) + 0.25 * array(soft)).astype(np.int16), soft)
    assert rmse(nnunet_fbp.adapt(sharp, mixture), mixture) < 0.5 * rmse(sharp, mixture)


def test_a_sharp_kernel_is_known_again_when_coarse_pixels_alias_its_noise():
    fine, other = (scanned("ram-lak", seed, pixel_mm=0.45, cutoff_per_mm=0.8) for seed in (0, 1))
    assert nnunet_fbp.compare(fine[::2, ::2], other).sigma_mm == 0
    softer = scanned("hamming", 1, pixel_mm=0.45, cutoff_per_mm=0.8)
    assert nnunet_fbp.compare(fine[::2, ::2], softer[::2, ::2]).sigma_mm > 0.3


def test_clipped_undershoot_is_restored_before_smoothing():
    clipped, whole = (scanned("edge-enhancing", floor_hu=floor_hu) for floor_hu in (-1024, -1400))
    lifted = like(array(clipped) + np.int16(100), clipped)  # This is no scanner's floor, and so is left as it is.
    restored, plain, truth = (array(nnunet_fbp.adapt(scan, sigma_mm=0.9)) for scan in (clipped, lifted, whole))
    body = ndimage.binary_dilation(truth > -500, iterations=2)
    assert np.std((restored - truth)[body]) < 0.7 * np.std((plain - truth)[body])
