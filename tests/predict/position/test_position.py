"""Headers that misstate the patient's position."""

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_fbp import Predictor
from nnunet_fbp.predict.position.classifier import Turn
from nnunet_fbp.predict.position.finding import turned_grid
from nnunet_fbp.scans.grid import Grid
from tests.support.bodies import array, torso

SCAN = torso(20)[0][14:82, 22:74, 10:]
TURNS = {
    "head and feet": Turn(flip_z=True, flip_x=True),
    "front and back": Turn(flip_y=True),
    "on their side": Turn(swap=True, flip_x=True),
}


@pytest.fixture(scope="module")
def starter():
    return Predictor("starter", save_probabilities=True)


@pytest.fixture
def real(data):
    return sitk.ReadImage(data / "cohort/hcc007_phase1.nii.gz")


@pytest.fixture(params=["phantom", "real"])
def scan(request, monkeypatch):
    if request.param == "real":
        return request.getfixturevalue("real")
    # The localizer knows no phantom, and so confirms no turn of one.
    monkeypatch.setattr("nnunet_fbp.predict.position.finding._LEAST_LEAD", -np.inf)
    return SCAN


@pytest.mark.parametrize("words", TURNS)
def test_a_turned_patient_is_labelled_as_an_upright_one_on_the_scans_own_grid(starter, scan, words):
    grid = turned_grid(Grid.of(scan), TURNS[words])
    expected, result = starter.run(scan), starter.run(grid.placed(sitk.Image(scan)))
    assert words in result.reasons[0]
    assert Grid.of(result.labels) == grid
    assert np.array_equal(array(result.labels), array(expected.labels))
    assert np.array_equal(result.probabilities, expected.probabilities)
    assert result.record["true_orientation"] == Grid.of(scan).orientation
    assert result.record["boxes"].keys() == expected.record["boxes"].keys() != set()
    for name in result.record["boxes"]:
        assert middle_voxel(result, name) == pytest.approx(middle_voxel(expected, name), abs=0.1)


def middle_voxel(prediction, name):
    box = prediction.record["boxes"][name]
    return prediction.labels.TransformPhysicalPointToContinuousIndex(np.mean([box["min_mm"], box["max_mm"]], 0))


def test_a_turn_that_the_localizer_does_not_confirm_is_only_reported(starter, monkeypatch):
    monkeypatch.setattr("nnunet_fbp.predict.position.finding._LEAST_LEAD", np.inf)
    result = starter.run(turned_grid(Grid.of(SCAN), Turn(flip_y=True)).placed(sitk.Image(SCAN)))
    assert "does not seem to lie as the header says" in result.reasons[0]
    assert "true_orientation" not in result.record


def test_exact_turns_nothing_but_still_says_so(scan):
    result = Predictor("starter", exact=True, step_size=1).run(
        turned_grid(Grid.of(scan), Turn(flip_y=True)).placed(sitk.Image(scan))
    )
    assert "labelled as stored" in result.reasons[0]
    assert "true_orientation" not in result.record
