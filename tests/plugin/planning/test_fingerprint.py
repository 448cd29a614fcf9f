"""The plugin's fingerprint, against nnU-Net's own."""

import json
import sys

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunet_fbp import FBPError
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.plugin.planning import measuring
from nnunet_fbp.plugin.planning.fingerprint import FBPFingerprintExtractor
from nnunet_fbp.plugin.planning.preprocessor import class_locations

INTENSITIES = "foreground_intensity_properties_per_channel"


@pytest.mark.parametrize("reader", ["None", "SimpleITKIOWithReorient"])
def test_the_fingerprint_is_nnunets(site, reader):
    site.describe(overwrite_image_reader_writer=reader)
    for path in site.raw.glob("*Tr/secret[012]*"):
        image = sitk.ConstantPad(sitk.ReadImage(path), [3, 0, 0], [0, 5, 1])
        sitk.WriteImage(sitk.DICOMOrient(image, "SRA"), path)
    stock = DatasetFingerprintExtractor(1, 1)
    stock.num_foreground_voxels_for_intensitystats = 5e6
    found = []
    for extractor in (stock, FBPFingerprintExtractor(1)):
        extractor.run(overwrite_existing=True)
        found.append(json.loads((site.preprocessed / "dataset_fingerprint.json").read_text()))
    theirs, ours = found
    assert ours.pop(INTENSITIES)["0"] == pytest.approx(theirs.pop(INTENSITIES)["0"], abs=2)
    assert ours == theirs
    assert ours["median_relative_size_after_cropping"] < 1


@pytest.mark.parametrize(
    ("words", "names", "is_ours"),
    [("-pl FBPPlanner", "CT", True), ("-pl ExperimentPlanner", "CT", False), ("-pl FBPPlanner", "MR", False)],
)
def test_only_fbpplanners_ct_is_taken_from_nnunet(site, monkeypatch, words, names, is_ours):
    calls = []
    site.describe(channel_names={"0": names})
    monkeypatch.setattr(sys, "argv", ["nnUNetv2_plan_and_preprocess", *words.split()])
    monkeypatch.setattr(DatasetFingerprintExtractor, "run", lambda *_, **__: calls.append("stock") or {})
    extract_fingerprints([1])
    assert calls == ([] if is_ours else ["stock"])


def test_kernels_are_measured_once_until_a_scan_changes(site, monkeypatch):
    measured, measure = [], measuring.measure_scan
    monkeypatch.setattr(measuring, "measure_scan", lambda scan: measured.append(1) or measure(scan))
    before = site.plan(prepare=True)[INTENSITIES]["0"]
    assert not measured
    for path in site.raw.glob("imagesTr/*"):
        sitk.WriteImage(sitk.ReadImage(path) + 30, path)
    assert site.plan()[INTENSITIES]["0"]["median"] == pytest.approx(before["median"] + 30, abs=3)
    assert len(measured) == 5


def test_intensities_are_of_the_smoothed_scans(site):
    plain, adapted = (site.plan(adaptation=method)[INTENSITIES]["0"] for method in ("none", "fbp"))
    assert adapted["percentile_99_5"] < plain["percentile_99_5"] - 10
    assert adapted["mean"] == pytest.approx(plain["mean"], abs=15)


def test_cases_are_listed_as_nnunet_lists_them_and_a_misnamed_file_is_named(site):
    listed = get_filenames_of_train_images_and_targets(str(site.raw))
    (site.raw / "imagesTr/._secret0_0000.nii.gz").touch()
    cases = Dataset.open(site.raw).cases
    assert {c.name: {"images": list(map(str, c.paths)), "label": str(path)} for c, path in cases.items()} == listed
    (site.raw / "imagesTr/secret9.nii.gz").touch()
    with pytest.raises(FBPError, match=r"secret9\.nii\.gz must be named"):
        _ = Dataset.open(site.raw).cases


def test_locations_lie_in_their_class_and_a_small_one_has_all_of_nnunets():
    labels = np.random.default_rng(0).choice(5, (20, 30, 40), p=[0.7, 0.2, 0.01, 0, 0.09]).astype(np.uint8)
    classes = [1, 2, 3, (2, 4), (-1, 0, 1, 2, 3)]
    ours, theirs = class_locations(labels, classes), DefaultPreprocessor._sample_foreground_locations(labels[None], [2])
    assert set(map(tuple, ours[2])) == set(map(tuple, theirs[2]))
    assert [set(labels[None][*ours[key].T]) for key in classes] == [{1}, {2}, set(), {2, 4}, {0, 1, 2}]
