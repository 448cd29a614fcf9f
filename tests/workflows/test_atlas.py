import json

import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_fbp._support.files import write_bytes, write_json
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import array, like, torso
from tests.support.commands import is_picture
from tests.support.models import stock_model


def test_atlas_build_and_apply(run, dataset, tmp_path):
    assert "kidney_left" in run(f"atlas build {dataset} -o atlas.npz --plot atlas.png")
    assert is_picture("atlas.png")
    scan, labels = torso(20)
    spoilt = array(labels)
    spoilt[2:4, 44:48, 44:48] = LABELS["liver"]
    write_volume(scan, tmp_path / "scans/x_0000.nii.gz")
    write_volume(like(spoilt, labels), tmp_path / "labels/x.nii.gz")
    assert json.loads(run("atlas apply scans labels --atlas atlas.npz -o out"))["x"]["removed_ml"] == {"liver": 4.8}
    run("atlas apply scans/x_0000.nii.gz labels/x.nii.gz --atlas atlas.npz -o one.nii.gz")
    for path in ("out/x.nii.gz", "one.nii.gz"):
        assert np.array_equal(array(sitk.ReadImage(path)), array(labels))
    assert "no atlas" in run(f"atlas apply scans labels -m {stock_model(tmp_path / 'model')} -o out", status=1)


@pytest.mark.parametrize("is_named", [True, False])
def test_values_that_mean_other_organs_are_never_erased(run, atlas, tmp_path, is_named):
    scan, labels = torso(20)
    values = np.uint8([0, 5, 6, 3, 4, 1, 2])[array(labels)]  # Lungs and kidneys have each other's values.
    write_bytes(atlas.to_bytes(), tmp_path / "atlas.npz")
    write_volume(scan, tmp_path / "scans/x.nii.gz")
    write_volume(like(values, labels), tmp_path / "labels/x.nii.gz")
    line = "atlas apply scans labels --atlas atlas.npz -o out"
    if is_named:
        write_json({"labels": {"background": 0, "kidney_left": 1}}, tmp_path / "labels/dataset.json")
        assert "lung_left in the atlas but kidney_left" in run(line, status=1)
        assert not (tmp_path / "out").exists()
    else:
        assert "label 5 was left alone" in run(line)
        assert np.array_equal(array(sitk.ReadImage("out/x.nii.gz")), values)
