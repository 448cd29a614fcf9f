"""The verdict, on phantoms whose labels are given, and through the command."""

import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from localizer.boxes import boxes_of_labels
from nnunet_fbp import FBPError, Predictor
from nnunet_fbp._support.files import read_csv
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support import oracle
from tests.support.bodies import array, image, like, thighs
from tests.support.dicom import write_slices
from tests.support.models import stock_model
from tests.support.oracle import SCAN, TRUTH

HU, VALUES = array(SCAN), array(TRUTH)
BOXES = boxes_of_labels(TRUTH, {name: (value,) for name, value in LABELS.items() if value})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stock_model(tmp_path_factory.mktemp("model"), spacing=(12.0, 10.0, 10.0), labels=LABELS)


def test_a_clean_scan_is_ok_and_tells_which_organs_it_cuts(model, atlas):
    _, record = oracle.run(model, boxes=BOXES, atlases=[atlas])
    assert (record["verdict"], record["reasons"]) == ("ok", [])
    assert {name for name, organ in record["organs"].items() if organ["is_cut"]} == {"lung_left", "lung_right"}
    assert min(organ["quality"] for organ in record["organs"].values()) > 0.95


def test_an_organ_at_the_edge_of_the_field_of_view_is_cut(model):
    outside = np.hypot(*np.ogrid[-48:48, -36:60]) > 33
    scan = like(np.where(outside, np.int16(-3024), HU), SCAN)
    organs = oracle.run(model, VALUES * ~outside, scan=scan)[1]["organs"]
    assert (organs["spleen"]["is_cut"], organs["liver"]["is_cut"]) == (True, False)


SPOILED = {
    "filled with 0": lambda: like(np.where(HU > -1000, HU, 0).astype(np.int16), SCAN),
    "filled with 3071": lambda: like(np.where(np.hypot(*np.ogrid[-48:48, -48:48]) > 46, np.int16(3071), HU), SCAN),
    "shifted or scaled": lambda: like(HU + 150, SCAN),
    "1 × 1 × 1 mm": lambda: image(HU, (1.0, 1.0, 1.0)),
    "5 × 5 × 2 mm": lambda: image(HU, (5.0, 5.0, 2.0)),
    "child's": lambda: image(HU, (2.5, 2.5, 3.0)),
    "missing, blank or out of order": lambda: like(HU[np.r_[:20, 50:72, 20:50]], SCAN),
    "situs inversus": lambda: like(HU[:, :, ::-1], SCAN),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_a_spoiled_scan_is_to_be_checked_and_the_cause_is_named(model, cause):
    _, record = oracle.run(model, scan=SPOILED[cause]())
    assert record["verdict"] == "check"
    assert cause in "; ".join(record["reasons"])


def test_an_intercept_that_was_applied_twice_is_refused(model):
    noisy = HU + np.random.default_rng(0).integers(-20, 20, HU.shape, np.int16)
    with pytest.raises(FBPError, match="applied twice"):
        Predictor(model).run(like(noisy - 1024, SCAN))


def test_organs_in_a_limb_get_no_volume_but_a_model_of_limbs_is_not_doubted(model):
    _, record = oracle.run(model, scan=thighs())
    assert "nothing that the model knows is in view" in record["reasons"][0]
    assert set(record["volumes_ml"].values()) == {None}
    femur = Labels.from_dataset({"labels": {"background": 0, "femur": 1}})
    _, record = oracle.run(model, (array(thighs()) > 300).astype(np.uint8), scan=thighs(), labels=femur)
    assert (record["verdict"], record["volumes_ml"]["femur"] > 0) == ("ok", True)


def test_an_organ_that_is_missing_from_its_box_or_far_too_small_is_named(model):
    _, record = oracle.run(model, VALUES * (LABELS["spleen"] != VALUES), boxes=BOXES)
    assert record["reasons"] == ["spleen is missing, although the localizer sees it in the scan"]
    liver = LABELS["liver"] == VALUES
    _, record = oracle.run(model, VALUES * (~liver | ndimage.binary_erosion(liver, iterations=7)))
    assert [reason.split(",")[1] for reason in record["reasons"]] == [" where 1600 ml is usual"]


def test_folds_that_disagree_on_an_organ_lower_its_quality_alone(model):
    rival = np.where(LABELS["spleen"] == VALUES, LABELS["liver"], 0)
    _, record = oracle.run(model, runner_up=rival, folds=(0, 0, 1))
    assert [reason.split(",")[0] for reason in record["reasons"]] == ["the network is unsure of spleen"]
    assert record["organs"]["spleen"]["quality"] == pytest.approx(0.8 * 0.88, abs=0.02)  # Dice 4/5, logits 2 apart
    assert record["organs"]["kidney_left"]["quality"] > 0.95


def test_the_table_the_record_the_report_and_the_closing_lines_say_the_same(run, tmp_path):
    write_volume(SCAN, tmp_path / "in/clean.nii.gz")
    kept = np.r_[:28, 44:72]
    write_slices(tmp_path / "in/gap", SCAN, kept)
    printed = run("predict -i in -o out -m starter --organs liver lung_left --report")
    rows = {row["case"]: row for row in read_csv(tmp_path / "out/summary.csv")}
    reason = json.loads((tmp_path / "out/gap.json").read_text())["reasons"][0]
    assert reason.startswith("102 mm of slices are missing")
    assert "liver" in reason
    assert (rows["gap"]["status"], rows["gap"]["verdict"]) == ("done", "check")
    assert all(reason in text for text in (rows["gap"]["reasons"], printed, (tmp_path / "out/report.html").read_text()))
    assert (
        Predictor("starter", organs=["liver", "lung_left"]).run(sitk.ReadImage("in/clean.nii.gz")).verdict
        == rows["clean"]["verdict"]
    )
