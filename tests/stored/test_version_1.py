"""Files that release 48c48c3 wrote from phantoms. Every later version must open them, so never write them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_fbp
from atlas import Atlas, Prior
from localizer import Localizer
from nnunet_fbp.evaluation.scoring import Evaluation
from nnunet_fbp.model.folder import LOCALIZER_KEY, Model
from nnunet_fbp.predict.folder import predict_folder
from nnunet_fbp.predict.record import read_record
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from nnunet_fbp.simulation.scanner import Protocol
from nnunet_fbp.simulation.sites import scan_phantom
from tests.support.bodies import array, like, scanned, torso

STORED = Path(__file__).parent / "version_1"


@pytest.fixture(scope="module")
def scan():
    return scan_phantom(Protocol("edge-enhancing", 3e4), (16, 128, 128), (1.0, 1.0, 6.0), 7)[0]


def stored(name):
    return json.loads((STORED / name).read_text())


def test_a_profile_opens_whole_and_means_its_kernel():
    profile = nnunet_fbp.profile(STORED / "profile.json")
    assert stored("profile.json").items() <= profile.model_dump(mode="json").items()
    assert nnunet_fbp.compare(scanned("hamming", 1, pixel_mm=1.0), profile).sigma_mm == 0


def test_a_model_opens_whole_and_gives_its_labels(scan):
    model = Model.open(STORED / "model")
    assert model.plugin_plans.as_json() == stored("model/plans.json")["fbp"]
    assert model.atlases[0].scans == 4
    assert model.folds[0].attachments[LOCALIZER_KEY] == (STORED / "localizer.safetensors").read_bytes()
    expected = array(sitk.ReadImage(STORED / "exact/phantom.nii.gz"))
    assert len(np.unique(expected)) > 1
    assert np.mean(array(nnunet_fbp.Predictor(model.folder, adapt=True, exact=True).predict(scan)) == expected) > 0.995


def test_an_atlas_opens_and_removes_a_stray():
    atlas, (body, labels) = Atlas.load(STORED / "atlas.npz"), torso(20)
    assert {organ.name: organ.value for organ in atlas.organs} == {k: v for k, v in LABELS.items() if v}
    values = array(labels)
    values[2:4, 44:48, 44:48] = LABELS["liver"]
    assert np.array_equal(array(Prior.of(body, [atlas]).review(like(values, labels))[0]), array(labels))


def test_a_localizer_opens_whole_and_runs():
    localizer = Localizer.load(STORED / "localizer.safetensors")
    assert set(localizer.organs) == LABELS.keys() - {"background"}
    assert localizer.locate(torso(0)[0]).keys() <= set(localizer.organs)
    assert localizer.network.state_dict().keys() == localizer.weights.keys()


def test_a_run_is_read_and_reported_and_every_key_of_its_record_is_still_written(scan, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    write_volume(scan, tmp_path / "scans/phantom.nii.gz")
    assert read_record(run / "phantom.json") == stored("run/phantom.json")
    assert "smoothed with a" in nnunet_fbp.report(run, scans=tmp_path / "scans").read_text()
    predictor = nnunet_fbp.Predictor(STORED / "model", adapt=True)
    [record] = predict_folder(predictor, tmp_path / "scans", tmp_path / "new").records.values()
    for key, value in stored("run/phantom.json").items():
        assert type(record[key]) is type(value), key


def test_an_evaluation_opens_and_gives_its_means():
    means = [row["mean"] for row in stored("evaluation/evaluation.json")["means"]]
    expected = [np.nan if mean is None else mean for mean in means]
    assert [row["mean"] for row in Evaluation.load(STORED / "evaluation").summary] == pytest.approx(
        expected, nan_ok=True
    )
