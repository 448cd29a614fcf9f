"""Models that do not state their orientation."""

import json
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from nnunet_fbp import Predictor
from nnunet_fbp._support.files import read_json, write_json
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.model.folder import Model
from nnunet_fbp.predict.devices.host import Ensemble
from nnunet_fbp.predict.engines.loading import Engine
from nnunet_fbp.predict.folder import FolderResult
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.workflows.export import export_model
from tests.support.bodies import array, torso
from tests.support.models import stock_model

SCAN = torso(20)[0][14:82, 22:74, 10:]


@pytest.fixture
def real(data):
    return sitk.ReadImage(data / "cohort/hcc007_phase1.nii.gz")


@pytest.fixture(scope="module")
def unoriented(tmp_path_factory):
    """The starter, which was trained in RAS, as a stock model that does not say so."""
    export_model(Model.open("starter"), folder := tmp_path_factory.mktemp("models") / "plain")
    plans = {key: value for key, value in read_json(folder / "plans.json").items() if key != "fbp"}
    write_json(plans | {"image_reader_writer": "SimpleITKIO"}, folder / "plans.json")
    return folder


def test_a_models_orientation_is_found_for_each_scan_of_a_mixed_folder(run, unoriented, real, tmp_path):
    codes = "LPS", "RAS", "RSA"
    for code in codes:
        write_volume(sitk.DICOMOrient(real, code), tmp_path / f"in/{code}.nii.gz")
    assert "Give --model-orientation RAS" in run(f"predict -i in -o out -m {unoriented}")
    assert "--model-orientation" not in run(f"predict -i in -o known -m {unoriented} --model-orientation RAS")
    for code in codes:
        assert json.loads((tmp_path / f"out/{code}.json").read_text())["model_orientation"] == "RAS"
        found, known = (array(sitk.ReadImage(f"{folder}/{code}.nii.gz")) for folder in ("out", "known"))
        assert dice(found == 3, known == 3) == 1


@pytest.mark.parametrize("code", ["LPS", "RAS", "RAI", "PIR"])
def test_a_network_that_is_sure_in_one_orientation_alone_gets_that(tmp_path, code):
    def network(tile):
        lungs, spine, liver = (tile[0] > -1.9) & (tile[0] < -1.6), tile[0] > 0.9, abs(tile[0] - 0.49) < 0.03
        body = np.array(ndimage.center_of_mass(tile[0] > -0.1) if (tile[0] > -0.1).any() else [0] * 3)
        parts = enumerate((lungs, spine, liver))
        sides = [np.argwhere(part)[:, axis].sum() > part.sum() * body[axis] for axis, part in parts]
        return np.float32([1.0 * ~liver, liver, 0 * liver]) * (10 if sides == [True, False, True] else 1)

    predictor = Predictor(stock_model(tmp_path, patch=(48, 48, 48), spacing=(9.0, 9.0, 9.0)))
    predictor.loaded = replace(
        predictor.loaded, networks=[replace(predictor.loaded.networks[0], open=lambda: Ensemble([Engine("", network)]))]
    )
    record = predictor.run(sitk.DICOMOrient(SCAN, code)).record
    assert (record["model_orientation"], record["orientation_search"]["is_clear"]) == ("RAS", True)


def test_no_orientation_is_tried_that_the_network_learnt_to_ignore_or_with_exact(unoriented):
    predictor = Predictor(unoriented)
    predictor.loaded = replace(
        predictor.loaded, networks=[replace(predictor.loaded.networks[0], learnt_mirrors=(0, 1, 2))]
    )
    for record in (predictor.run(SCAN).record, Predictor(unoriented, exact=True).run(SCAN).record):
        assert (record["model_orientation"], "orientation_search" in record) == ("as stored", False)


@pytest.mark.parametrize("gain", [1, 10, 100, -100])
def test_a_network_that_knows_nothing_gets_the_scan_as_stored(tmp_path, gain):
    predictor = Predictor(stock_model(tmp_path, spacing=(12.0, 10.0, 10.0), gain=gain))
    for code in ("LPS", "RAI", "PIR"):
        assert predictor.run(sitk.DICOMOrient(SCAN, code)).record["model_orientation"] == code


def test_a_run_says_when_its_scans_disagreed():
    found = {"reasons": [], "orientation_search": {"is_clear": True}}
    result = FolderResult({code: found | {"model_orientation": code} for code in ("LPS", "RAS")}, {})
    assert "disagreed on the model's orientation (LPS for 1, RAS for 1)" in list(result.describe())[-1]
