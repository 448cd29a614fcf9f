import json

import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_fbp
from nnunet_fbp import Calibration, FBPError
from nnunet_fbp.kernel.filtering import FILTER_FREQUENCIES
from nnunet_fbp.kernel.windows import WINDOWS
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, like, rmse, scanned
from tests.support.dicom import write_slices
from tests.support.models import stock_model


def pair(seed=0, **protocol):
    return [scanned(kernel, seed, cutoff_per_mm=0.5, **protocol) for kernel in ("edge-enhancing", "hamming")]


@pytest.fixture(scope="module")
def calibration():
    return nnunet_fbp.calibrate(*pair())


def test_the_gain_is_the_ratio_of_the_true_windows(calibration):
    frequency = np.array([0, 0.1, 0.2, 0.3, 0.4])
    truth = WINDOWS["hamming"](frequency * 2) / WINDOWS["edge-enhancing"](frequency * 2)
    assert np.interp(frequency, FILTER_FREQUENCIES, calibration.filter.gain) == pytest.approx(truth, abs=0.02)


@pytest.mark.parametrize("pixel_mm", [0.7, 0.9])
def test_it_holds_for_another_patient_dose_and_pixel_size(calibration, pixel_mm):
    sharp, soft = pair(1, photons=1e4, pixel_mm=pixel_mm)
    assert rmse(nnunet_fbp.adapt(sharp, calibration=calibration), soft) < 0.12 * rmse(sharp, soft)


@pytest.mark.parametrize("kernel", ["hamming", "shepp-logan"])
def test_a_scan_with_another_kernel_is_left_alone_with_the_reason(calibration, caplog, kernel):
    scan = scanned(kernel, 1, cutoff_per_mm=0.5)
    assert np.array_equal(array(nnunet_fbp.adapt(scan, calibration=calibration)), array(scan))
    assert "softer than the calibration's source" in caplog.text


def test_a_shift_in_hu_and_another_field_of_view_and_orientation_are_no_obstacle():
    sharp, soft = pair()
    shifted = like(array(soft) + np.int16(7), soft)
    found = nnunet_fbp.calibrate(sharp, sitk.DICOMOrient(shifted[10:-20, 15:-5, 1:], "RAS"))
    assert found.offset_hu == pytest.approx(nnunet_fbp.calibrate(sharp, soft).offset_hu + 7, abs=1)
    assert rmse(nnunet_fbp.adapt(sharp, calibration=found), shifted) < 0.12 * rmse(sharp, soft)


def test_the_soft_scan_may_come_first():
    sharp, soft = pair()
    found = nnunet_fbp.calibrate(soft, sharp)
    assert found.sigma_mm < 0
    assert rmse(nnunet_fbp.adapt(soft, calibration=found), sharp) < 0.4 * rmse(soft, sharp)


def test_what_is_not_one_acquisition_under_two_kernels_is_refused():
    sharp, soft = pair()
    elsewhere = sitk.Image(soft)
    elsewhere.SetOrigin((0, 0, 500))
    for other in (pair(1)[1], pair(photons=3.1e4)[1], elsewhere):
        with pytest.raises(FBPError, match="not one acquisition"):
            nnunet_fbp.calibrate(sharp, other)
    with pytest.raises(FBPError, match="the same"):
        nnunet_fbp.calibrate(soft, soft)


def test_the_commands_store_and_apply_it(run, tmp_path):
    for seed in (0, 1):
        for folder, scan in zip(("sharp", "soft"), pair(seed), strict=True):
            write_volume(scan, tmp_path / f"{folder}/{seed}.nii.gz")
    for _ in range(2):
        assert "smooths" in run("calibrate sharp soft -o site.json")
    assert (tmp_path / "site.json").stat().st_size < 4000
    assert Calibration.load("site.json").source.scans == 2
    run("adapt sharp --calibration site.json -o out")
    assert rmse(sitk.ReadImage("out/1.nii.gz"), pair(1)[1]) < 0.12 * rmse(*pair(1))
    run(f"predict -i sharp -o labels -m {stock_model(tmp_path / 'model')} --calibration site.json")
    records = [json.loads((tmp_path / f"{folder}/1.json").read_text()) for folder in ("out", "labels")]
    assert records[0]["adaptation"] == records[1]["adaptation"]
    assert "nnunet-fbp-calibration" in run("adapt sharp --calibration out/1.json -o other", status=1)


def test_two_series_in_one_folder_are_told_apart_and_their_names_kept(run, tmp_path):
    for name, scan in zip(("B70f", "B30f"), pair(), strict=True):
        write_slices(tmp_path / "dicom" / name, scan, range(6), ConvolutionKernel=name)
    run("calibrate dicom dicom --series B70f B30f -o site.json")
    assert "its kernel is B30f, and the calibration is for B70f" in run("adapt dicom --calibration site.json -o out")


@pytest.mark.parametrize("name", ["ge", "philips", "siemens"])
def test_one_half_of_a_real_pair_calibrates_the_other(data, name):
    sharp, soft = (sitk.ReadImage(data / f"pairs/{name}/{kind}.nii.gz") for kind in ("sharp", "soft"))
    found, scan, truth = nnunet_fbp.calibrate(sharp[:, :, :15], soft[:, :, :15]), sharp[:, :, 15:30], soft[:, :, 15:30]
    assert rmse(nnunet_fbp.adapt(scan, calibration=found), truth) < 0.17 * rmse(scan, truth)
