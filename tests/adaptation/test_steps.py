import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_fbp
from nnunet_fbp import FBPError, Profile
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.adaptation.steps import filter_scan
from nnunet_fbp.kernel.filtering import KernelFilter
from nnunet_fbp.kernel.thickness import slice_weights
from tests.support.bodies import array, like, scanned
from tests.support.dicom import write_slices


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_thin_slices_become_the_mean_of_those_in_a_thick_one(axes):
    thin = scanned("hamming", thickness_mm=1.0, padding_hu=-3024)
    result = nnunet_fbp.adapt(sitk.PermuteAxes(thin, axes), scanned("hamming"), sigma_mm=0, match=["thickness"])
    values, thick = array(thin), array(sitk.DICOMOrient(result, "LPS"))
    assert np.abs(thick[2] - values[1:4].mean(0)).max() < 0.51
    assert np.abs(thick[0] - values[:2].mean(0)).max() < 0.51


@pytest.mark.parametrize(("thickness", "spacing"), [(1.0, 0.5), (2.0, 0.7), (1.25, 1.25)])
def test_overlapping_slices_end_with_the_variance_of_the_wanted_thickness(thickness, spacing):
    weights = slice_weights(thickness, spacing, 5)
    variance = weights @ ((np.arange(len(weights)) - len(weights) // 2) * spacing) ** 2
    assert (12 * variance + thickness**2) ** 0.5 == pytest.approx(5, abs=0.4 * spacing)


def test_dicoms_thickness_counts_and_not_its_spacing(tmp_path):
    scan = scanned("hamming", thickness_mm=1.0)
    write_slices(tmp_path, scan, range(6), SliceThickness=3)
    assert nnunet_fbp.profile(tmp_path).slice_thickness_mm == 3
    result = nnunet_fbp.adapt(tmp_path, scanned("hamming"), sigma_mm=0, match=["thickness"])
    assert np.array_equal(array(result), array(scan))


@pytest.mark.parametrize(("own", "wanted"), [(1e5, 1e4), (1e4, 2e4)])
def test_noise_goes_to_the_references_level_and_the_same_way_each_time(own, wanted):
    scan, reference = scanned("shepp-logan", photons=own), scanned("shepp-logan", 1, photons=wanted)
    result = nnunet_fbp.adapt(scan, reference, match=["noise"])
    before, after, target = (measure_scan(image).kernel.noise_hu for image in (scan, result, reference))
    assert abs(after - target) < 0.1 * target < abs(before - target)
    assert np.array_equal(array(result), array(nnunet_fbp.adapt(scan, reference, match=["noise"])))
    assert np.array_equal(array(nnunet_fbp.adapt(scan, reference)), array(scan))


@pytest.mark.parametrize("what", ["thickness", "noise"])
def test_a_profile_that_does_not_know_the_value_is_refused(what):
    with pytest.raises(FBPError, match=f"match the {what}"):
        nnunet_fbp.adapt(scanned("hamming"), Profile.soft(), match=[what])


def test_a_sigma_given_by_hand_is_used_even_where_no_kernel_shows():
    scan = like(array(scanned("hamming")), scanned("hamming"))
    scan.SetSpacing((2, 2, 3))
    expected = filter_scan(scan, KernelFilter.gaussian(1.5))
    assert np.array_equal(array(nnunet_fbp.adapt(scan, sigma_mm=1.5)), array(expected))
    assert not np.array_equal(array(expected), array(scan))
    for options in ({}, {"sigma_mm": np.nan}, {"sigma_mm": 1, "calibration": "file"}):
        with pytest.raises(FBPError, match="sigma"):
            nnunet_fbp.adapt(scan, **options)
