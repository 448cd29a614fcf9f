import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_fbp
from nnunet_fbp._support.files import read_csv, write_json
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, image, like, scanned, torso


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_figures_are_numpys_without_the_padding(dtype):
    rng = np.random.default_rng(0)
    hu, labels = rng.normal(-900, 60, (6, 40, 40)).astype(dtype), np.zeros((6, 40, 40), np.uint16)
    hu[:, :4] = -3024
    labels[1:5, 2:12, 10:20], labels[2:4, 20:30, 10:30], labels[3:, 33:36, 9:12] = 1, 300, 2
    rows = nnunet_fbp.measure(image(hu, (1, 1, 2)), sitk.DICOMOrient(image(labels, (1, 1, 2)), "RAI"))
    assert [(row["organ"], row["is_cut"]) for row in rows] == [
        ("label 1", True),
        ("label 2", True),
        ("label 300", False),
    ]
    for row, value in zip(rows, (1, 2, 300), strict=True):
        own = hu[(labels == value) & (hu > -2000)]
        expected = {"mean_hu": own.mean(), "sd_hu": own.std(), "median_hu": np.median(own)}
        expected |= {"perc15_hu": np.percentile(own, 15), "laa950_percent": 100 * np.mean(own < -950)}
        expected["volume_ml"] = np.sum(labels == value) / 500
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=0.01)


def test_harmonised_figures_approach_the_other_kernels_and_a_scan_that_cannot_be_says_so(run, tmp_path):
    sharp, soft = scanned("edge-enhancing"), scanned("hamming")
    tissue = sitk.BinaryErode(sitk.BinaryThreshold(soft, -200, 200), (3, 3, 0))
    for name, spacing in (("fine", soft.GetSpacing()), ("=coarse", (2, 2, 3))):
        for folder, own in (("scans", sharp), ("labels", tissue)):
            write_volume(image(array(own), spacing), tmp_path / f"{folder}/{name}.nii.gz")
    write_volume(scanned("hamming", 1), tmp_path / "other.nii.gz")
    write_json({"labels": {"background": 0, "tissue": 1, "absent": 2}}, tmp_path / "labels/dataset.json")
    assert "=coarse is not harmonised" in run("measure scans labels -o table.csv --reference other.nii.gz")
    assert "\n'=coarse" in (tmp_path / "table.csv").read_text()
    coarse, _, fine, absent = read_csv(tmp_path / "table.csv")
    assert (coarse["harmonised"], coarse["sd_hu"]) == ("False", coarse["raw_sd_hu"])
    assert (fine["harmonised"], absent["volume_ml"], absent["mean_hu"]) == ("True", "0.0", "")
    truth = nnunet_fbp.measure(soft, tissue)[0]["sd_hu"]
    assert abs(float(fine["sd_hu"]) - truth) < 0.1 * abs(float(fine["raw_sd_hu"]) - truth)

    run("measure scans labels -o table.csv")
    assert "overwrite" in run("measure scans/fine.nii.gz labels -o table.csv", status=1)
    (tmp_path / "labels/fine.nii.gz").unlink()
    assert "no label map of this name" in run("measure scans labels -o table.csv", status=1)
    assert len(read_csv(tmp_path / "table.csv")) == 2


def test_masks_of_single_organs_and_a_label_map_of_any_name_give_one_table(tmp_path):
    scan, labels = torso(0)
    write_volume(scan, tmp_path / "scans/p1.nii.gz")
    write_volume(labels, tmp_path / "other.nrrd")
    for name, value in (("liver", 3), ("spleen", 4)):
        write_volume(like((array(labels) == value).astype(np.uint8), labels), tmp_path / f"masks/p1/{name}.nii.gz")
    rows = nnunet_fbp.measure(tmp_path / "scans", tmp_path / "other.nrrd", model="starter")
    for masks in ("masks", "masks/p1"):
        assert nnunet_fbp.measure(tmp_path / "scans", tmp_path / masks) == rows[2:4]
    with pytest.raises(nnunet_fbp.FBPError, match="another grid"):
        nnunet_fbp.measure(scan, labels[1:])


def test_prediction_writes_the_table_that_measure_gives_for_its_labels(run, tmp_path):
    write_volume(torso(0)[0], tmp_path / "scans/p1.nii.gz")
    run("predict -i scans -o out -m starter --sigma 3")
    run("measure scans out -o table.csv --sigma 3")
    ours, again = (read_csv(tmp_path / name) for name in ("out/measurements.csv", "table.csv"))
    assert ours[0]["sd_hu"] != ours[0]["raw_sd_hu"]
    for key in ("case", "organ", "volume_ml", "is_cut", "mean_hu", "perc15_hu", "raw_sd_hu"):
        assert [row[key] for row in ours] == [row[key] for row in again]
