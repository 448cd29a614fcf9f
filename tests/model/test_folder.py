"""Opening models that came from anywhere."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import nnunet_fbp
from nnunet_fbp import FBPError, Predictor
from nnunet_fbp.cli.main import main
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.model.folder import STARTER
from nnunet_fbp.model.roots import results_folder
from tests.support.bodies import array, scanned, small_scan, torso
from tests.support.models import stock_model


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("NNUNET_FBP_CACHE", str(tmp_path / "cache"))
    return stock_model(tmp_path / "model")


def labels_of(model):
    return array(Predictor(model).predict(small_scan()))


def test_a_checkpoint_cannot_run_code(model, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = model / "fold_0/checkpoint_final.pth"
    torch.save(torch.load(path, weights_only=False) | {"logging": Payload()}, path)
    with pytest.raises(FBPError, match="could run code"):
        Predictor(model)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["planted.Network", "os.system", "torch.nn.modules.module.torch.os.system"])
@pytest.mark.parametrize(
    "replaced", ["torch.nn.LeakyReLU", "dynamic_network_architectures.architectures.unet.PlainConvUNet"]
)
def test_plans_cannot_import_code(model, tmp_path, monkeypatch, name, replaced):
    (tmp_path / "planted.py").write_text("from torch.nn import Module as Network")
    monkeypatch.syspath_prepend(tmp_path)
    (model / "plans.json").write_text((model / "plans.json").read_text().replace(replaced, name))
    with pytest.raises(FBPError, match="not imported"):
        labels_of(model)
    assert "planted" not in sys.modules


def test_an_absent_trainer_is_no_obstacle_unless_it_defined_the_network(model, tmp_path):
    custom = stock_model(tmp_path / "custom", trainer="nnUNetTrainerOfAnotherLab")
    assert np.array_equal(labels_of(custom), labels_of(model))
    (custom / "plans.json").write_text((custom / "plans.json").read_text().replace("[4, 8]", "[4, 6]"))
    with pytest.raises(FBPError, match="nnUNetTrainerOfAnotherLab"):
        labels_of(custom)


def test_a_trainer_that_defines_the_network_is_asked_for_it(tmp_path):
    path = stock_model(tmp_path, trainer="nnUNetTrainerBN") / "fold_0/checkpoint_final.pth"
    content = torch.load(path, weights_only=False)
    weights = content["network_weights"]
    for key in [key for key in weights if key.endswith(("norm.bias", "all_modules.1.bias"))]:
        weights |= {
            key.replace("bias", "running_mean"): weights[key],
            key.replace("bias", "running_var"): weights[key] + 1,
        }
    content["network_weights"] = dict(weights)
    torch.save(content, path)
    opened = Predictor(tmp_path).model
    assert any(isinstance(layer, torch.nn.BatchNorm3d) for layer in opened.network(opened.folds[0]).modules())


def test_a_damaged_stale_or_unwritable_cache_is_never_used(model, tmp_path, monkeypatch):
    expected, before = labels_of(model), sorted(model.rglob("*"))
    for entry in (tmp_path / "cache").iterdir():
        content = entry.read_bytes()
        entry.write_bytes(content[: len(content) // 2] + bytes(len(content) - len(content) // 2))
    assert np.array_equal(labels_of(model), expected)
    other = stock_model(tmp_path / "other", gain=-10)
    (other / "fold_0/checkpoint_final.pth").replace(model / "fold_0/checkpoint_final.pth")
    assert not np.array_equal(changed := labels_of(model), expected)
    monkeypatch.setenv("NNUNET_FBP_CACHE", str(model / "plans.json/cache"))
    assert np.array_equal(labels_of(model), changed)
    assert sorted(model.rglob("*")) == before


def test_a_run_opens_no_connection_and_a_cached_one_imports_no_torch(model, tmp_path):
    sitk.WriteImage(small_scan(), tmp_path / "scan.nii.gz")
    program = """if True:
        import sys
        seen = set()
        sys.addaudithook(lambda event, _: event.startswith(("socket.", "urllib.", "os.fork")) and seen.add(event))
        from nnunet_fbp.cli.predict import main
        assert main(["-i", "scan.nii.gz", "-o", "out", "-m", "model"]) == 0
        # Importing urllib3 binds a loopback socket, to see whether there is IPv6.
        assert seen <= {"socket.gethostname", "socket.__new__", "socket.bind"}, seen
        assert sys.modules["openvino_telemetry"] is None
        print("torch" in sys.modules)
    """
    # OpenVINO keeps quiet under CI by itself, which would hide a report.
    environment = {key: value for key, value in os.environ.items() if key != "CI"}
    runs = [
        subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True)
        for _ in "12"
    ]
    assert [run.stdout.split()[-1] for run in runs] == ["True", "False"], runs[0].stderr


def test_trained_folds_and_the_only_trainer_are_found(tmp_path, monkeypatch):
    folder = stock_model(tmp_path / "Dataset007_A/Other__Plans__3d_fullres", folds=3)
    (folder / "fold_1/checkpoint_final.pth").unlink()
    monkeypatch.setenv("nnUNet_results", str(tmp_path))
    assert results_folder("7", "3d_fullres", None, None) == folder
    assert [fold.path.parent.name for fold in Predictor(folder).model.folds] == ["fold_0", "fold_2"]
    with pytest.raises(FBPError, match="folds 0, 2"):
        Predictor(folder, folds=[1])
    with pytest.raises(FBPError, match="Other__Plans__3d_fullres"):
        results_folder("7", "2d", None, None)


def test_a_stock_model_adapts_given_a_reference_and_says_what_it_left_undone(model):
    with pytest.raises(FBPError, match="--reference"):
        Predictor(model, adapt=True)
    (model / "crossval_results_folds_0").mkdir()
    (model / "crossval_results_folds_0/postprocessing.pkl").touch()
    adapting, plain = Predictor(model, adapt=True, reference=scanned("hamming", 1)), Predictor(model)
    result, soft = adapting.run(scanned("edge-enhancing")), array(plain.predict(scanned("hamming")))
    assert result.record["adaptation"]["sigma_mm"] > 0.5
    assert "not applied" in result.record["stock_postprocessing"]
    assert np.mean(array(result.labels) != soft) < 0.5 * np.mean(
        array(plain.predict(scanned("edge-enhancing"))) != soft
    )


def test_the_starter_is_small_whole_and_names_no_path():
    assert sum(path.stat().st_size for path in STARTER.rglob("*") if path.is_file()) < 20e6
    predictor = Predictor("starter", adapt=True)
    assert len(predictor.atlases[0].organs) == len(predictor.settings.organs) == 8
    assert nnunet_fbp.compare(predictor.reference, "soft").sigma_mm < 0.4
    assert "/" not in (STARTER / "plans.json").read_text() + (STARTER / "dataset.json").read_text()


def test_the_starter_finds_real_lungs(data):
    found = array(Predictor("starter", adapt=True).predict(sitk.ReadImage(data / "pairs/ge/sharp.nii.gz")))
    truth = array(sitk.ReadImage(data / "pairs/ge/labels.nii.gz"))
    assert dice(np.isin(found, (1, 2)), np.isin(truth, (1, 2))) > 0.93


def test_an_export_runs_in_nnunet_without_the_plugin(tmp_path, capsys):
    assert main(["export", "-m", "starter", "-o", str(tmp_path / "plain")]) == 0
    assert "atlas" in capsys.readouterr().out
    assert "fbp" not in json.loads((tmp_path / "plain/plans.json").read_text())
    for folder in ("in", "out"):
        (tmp_path / folder).mkdir()
    scan = torso(0, (48, 64, 64))[0][32:52, 20:39, 30:46]
    sitk.WriteImage(scan, tmp_path / "in/case_0000.nii.gz")
    program = """if True:
        import sys, torch
        sys.meta_path[:] = [finder for finder in sys.meta_path if "nnunet_fbp.plugin" not in repr(finder)]
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
        predictor = nnUNetPredictor(device=torch.device("cpu"))
        predictor.initialize_from_trained_model_folder("plain", None)
        predictor.predict_from_files_sequential("in", "out")
        assert "nnunet_fbp._support.errors" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)
    expected = array(Predictor("starter", exact=True).predict(scan))
    assert expected.any()
    assert np.mean(array(sitk.ReadImage(Path(tmp_path, "out/case.nii.gz"))) == expected) >= 0.999
