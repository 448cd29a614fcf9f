import json
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.image import imread

import nnunet_fbp
from localizer import Localizer, OrganBox
from localizer.boxes import boxes_of_labels, read_boxes
from nnunet_fbp.adaptation import measure
from nnunet_fbp.cli.main import main
from nnunet_fbp.files import write_json
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.predict.model import LOCALIZER_KEY, Model
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from nnunet_fbp.simulation.sites import Workspace
from tests.support.bodies import array, like, scanned, small_scan, torso
from tests.support.dicom import write_series
from tests.support.models import stock_model

TINY = '{"shape_zyx": [24, 16, 24], "most_channels": 4}'


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        assert main([*line.split(), *more]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.fixture
def sites(tmp_path):
    for name, kernel, seed in (
        ("a/0", "edge-enhancing", 0),
        ("a/1", "edge-enhancing", 1),
        ("a/2", "hamming", 0),
        ("b", "hamming", 1),
    ):
        write_volume(scanned(kernel, seed), tmp_path / f"{name}.nii.gz")


@pytest.fixture
def dataset(tmp_path):
    return Workspace(tmp_path).write_dataset("Dataset001_A", {f"case{i}": torso(i) for i in range(5)}, LABELS, {})


def is_picture(path):
    return imread(path)[..., :3].std() > 0.1


@pytest.mark.parametrize("module", ["main", "predict"])
def test_help_imports_no_heavy_library(module):
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    program += f"import nnunet_fbp.cli.{module} as m; m.main(['-h'])"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "usage:" in printed
    assert not {"numpy", "torch", "SimpleITK", "pydantic"} & set(printed.split())


def test_profile_compare_and_adapt(run, sites, tmp_path):
    assert run("profile a -o a.json").startswith("2 scans: sharper")
    forth, back = (json.loads(run(f"compare {pair} --json"))["sigma_mm"] for pair in ("a.json b.nii.gz", "b.nii.gz a"))
    assert forth == -back > 0.5
    assert "Smoothing" in run("compare a b.nii.gz --plot both.png")
    assert "same kernel" in run("compare soft soft --plot none.png")
    assert is_picture("both.png")

    lines = run("adapt a --reference b.nii.gz -o out --filter gaussian").splitlines()
    assert lines[0].split(": ")[1] == lines[1].split(": ")[1]  # one pooled fit
    assert "gaussian" in lines[0]
    assert np.array_equal(array(sitk.ReadImage("out/2.nii.gz")), array(scanned("hamming", 0)))
    run("adapt a/0.nii.gz --reference b.nii.gz -o one.nrrd")
    assert np.array_equal(
        array(sitk.ReadImage("one.nrrd")), array(nnunet_fbp.adapt(sitk.ReadImage("a/0.nii.gz"), "b.nii.gz"))
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("adapt a --reference b.nii.gz -o a", "overwrite the input"),
        ("adapt a/0.nii.gz --reference b.nii.gz -o b.nii.gz", "overwrite the input"),
        ("adapt a --reference b.nii.gz -o one.nii.gz", "must be a folder"),
        ("adapt a --reference coarse.nii.gz -o out", "shows no kernel"),
        ("profile a -o b.nii.gz", ".json"),
        ("profile missing", "does not exist"),
        ("locate a", "takes one"),
        ("demo a", "not empty"),
        ("export -m a -o out", "no model folder"),
    ],
)
def test_mistakes_get_their_cause(run, sites, tmp_path, line, cause):
    write_volume(small_scan(), tmp_path / "coarse.nii.gz")
    assert cause in run(line, status=1)


def test_series_picks_among_dicom_series_and_notes_on_reading_are_told(run, tmp_path, capsys):
    write_series(tmp_path / "dicom", [0, 3, 6, 9])
    write_series(tmp_path / "dicom", [0, 3, 9], prefix="uneven", SeriesNumber=5)
    assert run("profile dicom --series 2").startswith("1 scan")
    assert main("adapt dicom --series 5 --reference soft -o one.nii.gz".split()) == 0
    printed = capsys.readouterr()
    assert "(series 5) -> one.nii.gz" in printed.out
    assert "interpolated" in printed.err


def test_the_picture_of_a_comparison_shows_the_chosen_series(run, tmp_path, monkeypatch):
    write_series(tmp_path / "dicom", [0, 3, 6, 9])
    write_series(tmp_path / "dicom", [0, 3, 6, 9, 12], prefix="other", SeriesNumber=5)
    measurement = measure(scanned("hamming"))  # Both series have one kernel.
    for module in ("adaptation", "adapting_files"):
        monkeypatch.setattr(f"nnunet_fbp.{module}.measure", lambda *_: measurement)
    monkeypatch.setattr("nnunet_fbp.evaluation.kernel_picture.draw_comparison", draw := Mock())
    for series, slices in ((2, 4), (5, 5)):
        run(f"compare dicom soft --series {series} --plot a.png")
        assert draw.call_args.args[3][0].GetDepth() == slices


def test_too_little_air_leaves_the_skin_to_show_the_kernel(run, sites):
    little, much = (run(f"adapt a/0.nii.gz --reference b.nii.gz -o x.nii --air-voxels {n}") for n in (125, 125_000))
    assert "only the skin's edge" in little
    assert "smoothed" in much
    assert "skin" not in much


def test_a_bad_scan_is_reported_and_the_rest_are_done(run, sites, tmp_path):
    (tmp_path / "a/bad.nii").write_text("no scan")
    assert "bad.nii" in run("adapt a --reference soft -o out", status=1)
    assert "bad.nii" in run("profile a -o a.json", status=1)
    assert len(list((tmp_path / "out").iterdir())) == 3
    assert sum(group.scans for group in nnunet_fbp.profile("a.json").groups) == 3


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


def test_a_localizer_learns_from_masks_or_box_files_and_a_model_keeps_it(run, dataset, tmp_path):
    model = stock_model(tmp_path / "model", labels=LABELS, spacing=(6.0, 5.0, 5.0))
    run(f"localizer train {dataset} -o masks.safetensors -m {model} --steps 2 --design", TINY)
    for i in range(5):
        scan, labels = torso(i)
        write_volume(scan, tmp_path / f"boxed/case{i}.nii.gz")
        boxes = boxes_of_labels(labels, {name: (value,) for name, value in LABELS.items()})
        write_json({name: box.as_json() for name, box in boxes.items()}, tmp_path / f"boxed/case{i}.json")
    run("localizer train boxed -o boxes.safetensors --steps 2 --design", TINY)
    assert (tmp_path / "masks.safetensors").read_bytes() == (tmp_path / "boxes.safetensors").read_bytes()
    assert Model.open(model).folds[0].attachments[LOCALIZER_KEY] == (tmp_path / "masks.safetensors").read_bytes()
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


def test_the_demo_runs_from_nothing_to_a_table_and_a_picture(run):
    assert "with --adapt" in run("demo out --epochs 1")
    assert is_picture("out/overlay.png")
    with open("out/adapted/sharp_0.json") as record:  # noqa: PTH123
        assert json.load(record)["adaptation"]["sigma_mm"] > 0.5
