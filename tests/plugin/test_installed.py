"""nnU-Net's real commands, as subprocesses, with the plugin installed from a wheel."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from atlas import Atlas
from nnunet_fbp.model.folder import ATLAS_KEY, Model
from tests.support.bodies import array

ROOT = Path(__file__).parents[2]
MODEL = "results/Dataset001_Test/FBPTrainer__nnUNetPlans__3d_fullres"
TRAIN = "nnUNetv2_train 1 3d_fullres 0 -tr FBPTrainer"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python with our wheel, which borrows the libraries of this one but not its start-up hooks."""
    folder = tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "work", "build", "*.egg-info"))
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", folder / "source"], check=True, capture_output=True
    )
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    wheel = next(folder.glob("source/dist/*.whl"))
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel],
        check=True,
        capture_output=True,
    )
    libraries = Path(sysconfig.get_path("purelib"))
    lines = f"{libraries}\n{(libraries / 'distutils-precedence.pth').read_text()}"
    next(folder.glob("venv/lib/*/site-packages")).joinpath("libraries.pth").write_text(lines)
    return python


@pytest.fixture(scope="module")
def trained(python, make_dataset, tmp_path_factory):
    """A function that runs a command line in a workspace where fold 0 is trained, and that workspace."""
    workspace = make_dataset(tmp_path_factory.mktemp("workspace"), target="imagesTs")

    def run(line, succeeds=True):
        script, *arguments = line.split()
        command = [python, Path(sysconfig.get_path("scripts"), script), *arguments]
        result = subprocess.run(
            command, cwd=workspace.folder, env=workspace.environment, capture_output=True, text=True
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout + result.stderr

    assert "will be smoothed" in run("nnUNetv2_plan_and_preprocess -d 1 -pl FBPPlanner -npfp 1")
    (workspace.folder / "raw").rename(workspace.folder / "elsewhere")  # as on a cluster
    run(f"{TRAIN} --npz")
    (workspace.folder / "elsewhere").rename(workspace.folder / "raw")
    return run, workspace.folder


def test_the_hook_loads_nothing_until_nnunet_does(python, tmp_path):
    program = "import sys; print(*sys.modules)\n"
    program += "import nnunet_fbp, localizer.model as m; print(nnunet_fbp.__file__, m.SHIPPED.exists())"
    at_start, origin = subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True).splitlines()
    assert {name for name in at_start.split() if "nnunet" in name} == {
        "nnunet_fbp",
        "nnunet_fbp.plugin",
        "nnunet_fbp.plugin.discovery",
    }
    assert not {"numpy", "typing"} & set(at_start.split())
    assert origin.startswith(str(python.parents[1]))
    assert origin.endswith("True")


def test_training_validates_with_an_atlas_of_its_training_cases_only(trained):
    _, folder = trained
    model = Model.open(folder / MODEL)
    assert Atlas.from_bytes(model.folds[0].attachments[ATLAS_KEY]).scans == 4
    assert model.folds[0].mirror_axes == ()
    assert "imagesTs" not in json.dumps([model.plans, model.dataset])
    validation = folder / MODEL / "fold_0/validation"
    assert (
        len(json.loads((validation / "summary.json").read_text())["metric_per_case"])
        == len(list(validation.glob("*.npz")))
        == 1
    )
    assert json.loads(next(validation.glob("records/*.json")).read_text())["prior"]["correlation"][0] > 0.9


def test_both_predictors_agree_on_a_model_that_went_through_a_zip(trained):
    run, folder = trained
    run("nnUNetv2_export_model_to_zip -d 1 -c 3d_fullres -tr FBPTrainer -f 0 -o model.zip")
    shutil.unpack_archive(folder / "model.zip", folder / "moved/results")
    scans = "raw/Dataset001_Test/imagesTr"
    flags = "-d 1 -c 3d_fullres -tr FBPTrainer -f 0 -device cpu -npp 0 -nps 0 -step_size 1"
    run(f"nnUNetv2_predict -i {scans} -o stock {flags}")
    run(f"nnUNetv2_predict_fbp -i {scans} -o exact -m moved/{MODEL} --exact -step_size 1")
    run(f"nnUNetv2_predict_fbp -i {scans} -o adapted -m moved/{MODEL} --adapt")
    stock, exact = (array(sitk.ReadImage(folder / name / "secret0.nii.gz")) for name in ("stock", "exact"))
    assert len(np.unique(stock)) > 1
    assert np.mean(stock == exact) > 0.995  # An untrained network has many near ties.
    sharp, soft = (json.loads((folder / f"adapted/secret{i}.json").read_text()) for i in (0, 4))
    assert sharp["adaptation"]["sigma_mm"] > 0.5
    assert soft["adaptation"]["sigma_mm"] == 0
    assert sharp["prior"]["correlation"][0] > 0.9


def test_training_continues_validates_again_and_starts_from_pretrained_weights(trained):
    run, folder = trained
    first, second = (folder / MODEL / f"fold_{i}" for i in (0, 1))
    line = TRAIN.replace(" 0 ", " 1 ")
    assert "heads for 0 of" in run(f"{line} -pretrained_weights {first / 'checkpoint_final.pth'}")
    content = torch.load(second / "checkpoint_final.pth", weights_only=False)
    torch.save(content | {"current_epoch": 1}, second / "checkpoint_latest.pth")
    (second / "checkpoint_final.pth").unlink()
    printed = run(f"{line} --c")
    assert ("Epoch 0" in printed, "Epoch 1" in printed) == (False, True)
    shutil.rmtree(second / "validation")
    run(f"{line} --val")
    assert (second / "validation/summary.json").exists()
    assert len(Model.open(folder / MODEL).atlases) == 2


def test_planning_for_a_second_target_cannot_spoil_the_first_model(trained):
    run, folder = trained
    before = {path: path.read_bytes() for path in (folder / MODEL).rglob("*") if path.suffix in (".pth", ".json")}
    path = folder / "raw/Dataset001_Test/dataset.json"
    path.write_text(path.read_text().replace('"imagesTs"', '"soft"'))
    run("nnUNetv2_plan_and_preprocess -d 1 -pl FBPPlanner")
    assert "trained under other plans" in run(f"{TRAIN} --c", succeeds=False)
    assert all(path.read_bytes() == content for path, content in before.items())
