import json

import numpy as np
import pytest
from nnunetv2.evaluation.evaluate_predictions import compute_metrics
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO

import nnunet_fbp
from nnunet_fbp._support.files import write_json
from nnunet_fbp.cli.main import main
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, image, like, torso


def test_dice_is_nnunets_and_methods_are_compared_on_the_same_cases(tmp_path, capsys):
    for i in range(4):
        _, labels = torso(i, (24, 32, 32))
        truth = array(labels)
        truth[:2] = 7
        write_volume(like(truth, labels), tmp_path / f"labels/c{i}.nii.gz")
        for method, shift in (("good", 1), ("poor", 3))[: 1 if i == 3 else 2]:
            found = np.roll(array(labels), shift, 2)
            write_volume(like(found * (found != 4), labels), tmp_path / f"{method}/c{i}.nii.gz")
    organs = {"lungs": (1, 2), "liver": 3, "spleen": 4, "none": 9}
    write_json(
        {"labels": {"background": 0, "ignore": 7} | organs, "regions_class_order": [1, 3, 4, 9]},
        tmp_path / "dataset.json",
    )

    assert (
        main(["evaluate", *(str(tmp_path / name) for name in ("labels", "good", "poor")), "-o", str(tmp_path / "out")])
        == 1
    )
    assert "c3: poor has no prediction" in capsys.readouterr().err
    result = json.loads((tmp_path / "out/evaluation.json").read_text())
    files = (str(tmp_path / name / "c0.nii.gz") for name in ("labels", "good"))
    stock = compute_metrics(*files, SimpleITKIO(), list(organs.values()), ignore_label=7)["metrics"]
    rows = [row for row in result["cases"] if (row["method"], row["case"]) == ("good", "c0")]
    assert [row["dice"] for row in rows] == pytest.approx([*(stock[key]["Dice"] for key in ((1, 2), 3, 4)), None])
    assert [row["state"] for row in rows] == ["found", "found", "missed", "absent"]
    [test] = [row for row in result["tests"] if (row["organ"], row["metric"]) == ("all", "dice")]
    assert (test["method"], test["cases"]) == ("poor", 3)
    assert test["high"] < 0 < test["p"] < 0.05
    assert len((tmp_path / "out/cases.csv").read_text().splitlines()) == 1 + 2 * 3 * 4


def test_organs_may_be_chosen_and_the_error_in_volume_is_signed(tmp_path):
    truth = np.zeros((10, 10, 10), np.uint8)
    truth[:5], truth[8:] = 1, 2
    for name, values in (("truth", truth), ("found", np.where(np.arange(10)[:, None, None] == 0, 0, truth))):
        write_volume(image(values.astype(np.uint8), (2, 2, 2)), tmp_path / f"{name}/a.nii.gz")
    [row] = nnunet_fbp.evaluate(tmp_path / "truth", tmp_path / "found", organs=["1"]).rows
    assert (row["volume_error_ml"], row["volume_error_percent"]) == pytest.approx((-0.8, -20))
    with pytest.raises(nnunet_fbp.FBPError, match="liver"):
        nnunet_fbp.evaluate(tmp_path / "truth", tmp_path / "found", organs=["liver"])
