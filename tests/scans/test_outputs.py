"""One rule for every command: it replaces only what it wrote itself from the same source path."""

import json
import shutil
from pathlib import Path

import pytest
import SimpleITK as sitk

from nnunet_fbp._support.files import read_csv, write_bytes
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from nnunet_fbp.workflows.workspace import Workspace
from tests.support.bodies import scanned, small_scan, torso
from tests.support.models import stock_model

STORED = Path(__file__).parents[1] / "stored/version_1"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stock_model(tmp_path_factory.mktemp("model"), spacing=(12.0, 10.0, 10.0))


@pytest.fixture(scope="module")
def sources(tmp_path_factory, atlas):
    """Two sites whose files have the same names."""
    folder = tmp_path_factory.mktemp("sources")
    write_bytes(atlas.to_bytes(), folder / "atlas.npz")
    for seed, site in enumerate("ab"):
        write_volume(scanned("hamming", seed), folder / site / "fine/ct.nii.gz")
        for name, volume in zip(("scans", "labels"), torso(seed), strict=True):
            write_volume(volume, folder / site / name / "ct.nrrd")
        Workspace(folder / site).write_dataset("Dataset001_A", {f"c{i}": torso(i) for i in range(3)}, LABELS, {})
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


COMMANDS = {
    "out/ct.nii.gz": "predict -i {0}/fine -o out -m {1} --save_probabilities --report",
    "out/ct.mha": "adapt {0}/fine --reference soft -o out/ct.mha",
    "out/ct.nrrd": "atlas apply {0}/scans {0}/labels --atlas {0}/../atlas.npz -o out",
    "out/atlas.npz": "atlas build {0}/raw/Dataset001_A -o out/atlas.npz --plot out/atlas.pdf",
    "out/site.json": "profile {0}/fine -o out/site.json",
    "out/plot.png": "compare {0}/fine soft --plot out/plot.png",
    "out/plot.jpg": "locate {0}/scans --plot out/plot.jpg",
    "out/heart.nii.gz": "locate {0}/scans --crop out",
    "out/evaluation.json": "evaluate {0}/labels {0}/labels -o out",
    "out/page.html": "report {0}/labels -o out/page.html",
    "out/boxes.safetensors": "localizer train {0}/raw/Dataset001_A -o out/boxes.safetensors --steps 1",
}


@pytest.mark.parametrize("output", COMMANDS)
def test_a_command_replaces_its_own_output_and_nothing_else(run, sources, model, tmp_path, output):
    from_a, from_b = (COMMANDS[output].format(sources / site, model) for site in "ab")
    run(from_a)
    run(from_a)
    before = contents(tmp_path)
    assert output in run(from_b, status=1)
    assert contents(tmp_path) == before
    Path(output).write_text("someone's work")
    assert output in run(from_a, status=1)
    assert Path(output).read_text() == "someone's work"
    run(from_b, "--overwrite")
    assert Path(output).read_bytes() != b"someone's work"


def test_a_scan_that_has_changed_is_labelled_again_but_corrected_labels_are_kept(run, model):
    for seed in (0, 1):
        write_volume(small_scan(seed), Path("in/ct.nii.gz"))
        run(f"predict -i in -o out -m {model}")
    labels = sitk.ReadImage("out/ct.nii.gz")
    labels[0, 0, 0] += 1
    sitk.WriteImage(labels, "out/ct.nii.gz")  # This keeps the header's text.
    run(f"predict -i in -o out -m {model} --continue_prediction")
    assert "edited since" in run(f"predict -i in -o out -m {model}", status=1)


@pytest.mark.parametrize("flags", ["", "--overwrite"])
def test_labels_never_replace_a_ct_or_an_input(run, model, tmp_path, flags):
    for path in ("study/p1.nii.gz", "study/followup/p1.nii.gz"):
        write_volume(small_scan(), Path(path))
    run("adapt study/p1.nii.gz --reference soft -o adapted")
    before = contents(tmp_path)
    for output, words in (("study/followup", "is a CT"), ("adapted", "is a CT"), ("study", "the input")):
        assert words in run(f"predict -i study -o {output} -m {model} {flags}", status=1)
    assert "the input" in run(f"adapt study/p1.nii.gz --reference soft -o study {flags}", status=1)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["ct.nii.gz", "ct.json", "ct.npz", "summary.csv", "plans.json", "report.html"])
def test_no_file_of_a_prediction_replaces_someones_own(run, model, name):
    write_volume(small_scan(), Path("in/ct.nii.gz"))
    write_bytes(b'{"mine": 1}', Path("out", name))
    assert name in run(f"predict -i in -o out -m {model} --save_probabilities --report", status=1)
    assert list(Path("out").iterdir()) == [Path("out", name)]


def test_the_table_holds_every_case_of_the_folder(run, model, tmp_path):
    for name in ("a/=one", "b/two", "c/three"):
        write_volume(small_scan(), Path(f"{name}.nii.gz"))
    Path("a/bad.nii").write_text("no scan")
    run(f"predict -i a -o out -m {model} --organs first", status=1)
    run(f"predict -i b -o out -m {model} --organs second -num_parts 2")
    rows = {row["case"]: row for row in read_csv(Path("out/summary.csv"))}
    assert {name: row["status"] for name, row in rows.items()} == {"=one": "done", "bad": "failed", "two": "done"}
    assert (rows["=one"]["second_ml"], rows["two"]["first_ml"]) == ("", "")
    assert [row["case"] for row in read_csv(Path("out/summary_part_0_of_2.csv"))] == ["two"]
    other = stock_model(tmp_path / "other", labels={"background": 0, "third": 1})
    assert "dataset.json" in run(f"predict -i c -o out -m {other}", status=1)


def test_results_of_the_first_release_are_known_by_their_records(run, tmp_path):
    out = shutil.copytree(STORED / "run", tmp_path / "out")
    shutil.copy(STORED / "model/dataset.json", out)
    write_volume(scanned("hamming"), scan := tmp_path / "scans/phantom.nii.gz")
    line = f"predict -i scans -o out -m {STORED / 'model'}"
    assert "phantom.nii.gz" in run(line, status=1)
    record = json.loads((out / "phantom.json").read_text())
    (out / "phantom.json").write_text(json.dumps(record | {"source": [{"file": str(scan)}]}))
    run(line)
    assert "verdict" in json.loads((out / "phantom.json").read_text())
