import pytest
import SimpleITK as sitk

import nnunet_fbp
from localizer import Localizer, OrganBox
from localizer.boxes import boxes_of_labels, read_boxes
from nnunet_fbp._support.files import write_json
from nnunet_fbp.model.folder import LOCALIZER_KEY, Model
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import torso
from tests.support.commands import is_picture
from tests.support.models import stock_model

TINY = '{"shape_zyx": [24, 16, 24], "most_channels": 4}'


def test_a_localizer_learns_from_masks_or_box_files_and_a_model_keeps_it(run, dataset, tmp_path):
    model = stock_model(tmp_path / "model", labels=LABELS, spacing=(6.0, 5.0, 5.0))
    run(f"localizer train {dataset} -o masks.safetensors -m {model} --steps 2 --design", TINY)
    for i in range(5):
        scan, labels = torso(i)
        write_volume(scan, tmp_path / f"boxed/case{i}.nii.gz")
        boxes = boxes_of_labels(labels, {name: (value,) for name, value in LABELS.items()})
        write_json({name: box.as_json() for name, box in boxes.items()}, tmp_path / f"boxed/case{i}.json")
    run("localizer train boxed -o boxes.safetensors --steps 2 --design", TINY)
    kept = Localizer.from_bytes(Model.open(model).folds[0].attachments[LOCALIZER_KEY], model).to_bytes()
    assert [Localizer.load(f"{name}.safetensors").to_bytes() for name in ("masks", "boxes")] == [kept] * 2
    with pytest.raises(nnunet_fbp.FBPError, match="heart"):  # which only the shipped localizer knows
        nnunet_fbp.Predictor(model, boxes={"liver": "heart"}).predict(torso(0)[0])
    assert "backbon" in run("localizer train boxed -o x --design", '{"backbon": 1}', status=1)


def test_locate_prints_a_box_file_and_writes_crops_and_a_picture(run, tmp_path):
    scan, _ = torso(0)
    write_volume(scan, tmp_path / "scan.nii.gz")
    (tmp_path / "boxes.json").write_text(run("locate scan.nii.gz --json --crop crops --plot boxes.png"))
    boxes = read_boxes(tmp_path / "boxes.json")
    assert boxes.keys() == compiled(Localizer.load())(scan).keys() != set()
    for name, box in boxes.items():
        crop = sitk.ReadImage(f"crops/{name}.nii.gz")
        assert OrganBox.of_voxels(crop, (0, 0, 0), crop.GetSize()).corners_mm == pytest.approx(box.corners_mm, abs=6.1)
        assert name in run("locate scan.nii.gz")
    assert is_picture("boxes.png")
