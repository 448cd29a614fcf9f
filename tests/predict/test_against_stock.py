"""With --exact, each kind of model gives nnU-Net's own labels."""

import json
import os
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager

from nnunet_fbp import FBPError, Predictor
from nnunet_fbp.cli.predict import main
from nnunet_fbp.predict.devices.choosing import load_runner
from nnunet_fbp.predict.devices.resident import TorchRunner
from nnunet_fbp.predict.engines.conversion import Network
from tests.support.bodies import array, like, small_scan
from tests.support.models import narrowed_model, stock_model

REGIONS = {"background": 0, "whole": [1, 2], "core": 2}
MANY = {"background": 0} | {f"class {value}": value for value in range(1, 8)}
KINDS = {
    "plain": {},
    "2-D": {"patch": (16, 16), "spacing": (4.0, 4.0), "mirror_axes": (1,)},
    "mirroring": {"mirror_axes": (0, 2), "spacing": (4.0, 3.0, 3.0)},
    "cascade": {"cascade": True},
    "more classes than features": {"labels": MANY, "mirror_axes": (1,), "spacing": (4.0, 3.0, 3.0)},
    "more classes than features, in folds": {"labels": MANY, "folds": 2},
    "more classes than features, in 2-D": {"labels": MANY, "patch": (16, 16), "spacing": (4.0, 4.0)},
    "residual": {"residual": True},
    "regions": {"labels": REGIONS, "regions_order": [1, 2]},
    "two channels": {"schemes": ("CTNormalization", "ZScoreNormalization")},
    "masked z-score": {"schemes": ("ZScoreNormalization",), "masked": True},
    "folds": {"folds": 2},
    "transposed and reoriented": {"transpose": (2, 0, 1), "reader": "SimpleITKIOWithReorient"},
    "nibabel's reorientation": {"reader": "NibabelIOWithReorient"},
    "thick slices": {"spacing": (9.0, 2.0, 2.0)},
    "patch larger than the scan": {"patch": (32, 16, 48)},
}


def fbp(*arguments):
    return main([*map(str, arguments), "--disable_progress_bar"])


@pytest.mark.parametrize("kind", KINDS)
def test_exact_equals_stock(tmp_path, kind):
    model = stock_model(tmp_path / "model", **KINDS[kind])
    assert_equals_stock(tmp_path, model, len(KINDS[kind].get("schemes", "1")), is_cascade=kind == "cascade")


def edit_plans(model, change):
    plans = json.loads((model / "plans.json").read_text())
    change(plans, plans["configurations"]["base"])
    (model / "plans.json").write_text(json.dumps(plans))
    return model


def without_resampling(_, configuration):
    for kind in ("data", "seg", "probabilities"):
        configuration |= {f"resampling_fn_{kind}": "no_resampling_hack", f"resampling_fn_{kind}_kwargs": {}}


def earliest(plans, _):
    plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")


@pytest.mark.parametrize("change", [without_resampling, earliest])
def test_unusual_plans_equal_stock(tmp_path, change):
    assert_equals_stock(tmp_path, edit_plans(stock_model(tmp_path / "model"), change))


def test_a_preprocessor_of_the_models_own_is_run_or_refused_or_waived(tmp_path, monkeypatch):
    class Negating(DefaultPreprocessor):
        def run_case_npy(self, data, *others):
            return super().run_case_npy(-500 - data, *others)

    model = edit_plans(stock_model(tmp_path / "model"), lambda _, own: own.update(preprocessor_name="Negating"))
    with pytest.raises(FBPError, match="Negating, which is not installed"):
        Predictor(model)
    waived = array(Predictor(model, default_preprocessing=True).predict(small_scan()))
    monkeypatch.setattr(ConfigurationManager, "preprocessor_class", Negating)
    assert_equals_stock(tmp_path, model)
    assert np.mean(array(Predictor(model).predict(small_scan())) == waived) < 0.9


TRAINER = """
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

class {name}(nnUNetTrainer):
    @staticmethod
    def build_network_architecture({parameters}, enable_deep_supervision=True):
        name, kwargs, imports, *counts = {values}
        kwargs = kwargs | {{"nonlin": "torch.nn.Tanh", "nonlin_kwargs": {{}}}}
        return get_network_from_plans(name, kwargs, imports, *counts, deep_supervision=enable_deep_supervision)
"""
FROM_MANAGER = '*configuration_manager.configuration["architecture"].values(), 1, 3'
SIGNATURES = {
    "Newest": ("plans_manager, configuration_manager, inputs, outputs", FROM_MANAGER),
    "Older": ("a, b, c, d, e", "a, b, c, d, e"),
    "Oldest": ("plans_manager, dataset_json, configuration_manager, inputs", FROM_MANAGER),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_trainer_that_is_installed_later_defines_the_network(tmp_path, monkeypatch, name):
    model, (parameters, values) = stock_model(tmp_path / "model", trainer=name), SIGNATURES[name]
    (tmp_path / "trainers").mkdir()
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "trainers"))
    before = array(Predictor(model, exact=True).predict(small_scan()))
    (tmp_path / f"trainers/{name}.py").write_text(TRAINER.format(name=name, parameters=parameters, values=values))
    assert np.mean(array(Predictor(model, exact=True).predict(small_scan())) == before) < 0.999
    if name != "Oldest":  # which nnU-Net no longer runs
        assert_equals_stock(tmp_path, model)


def test_a_model_of_version_1_is_named_as_such(tmp_path):
    (tmp_path / "nnUNetTrainerV2__nnUNetPlansv2.1").mkdir()
    (tmp_path / "nnUNetTrainerV2__nnUNetPlansv2.1/plans.pkl").touch()
    with pytest.raises(FBPError, match="nnU-Net v1"):
        Predictor(tmp_path)


@pytest.mark.parametrize("number", range(9))
def test_published_plans_equal_stock(data, tmp_path, number):
    source = sorted((data / "plans").iterdir())[number]
    plans, dataset = (json.loads((source / name).read_text()) for name in ("plans.json", "dataset.json"))
    names = list(plans["configurations"])
    for name in names if os.environ.get("NNUNET_FBP_ALL_PLANS") else [names[-1 - number % 2 * (len(names) - 1)]]:
        model = narrowed_model(tmp_path / name / "model", plans, dataset, name)
        configuration = Predictor(model).configuration
        spacing = np.array((5, *configuration.spacing_mm)[-3:])[np.argsort(configuration.transpose)][::-1]
        (scan := small_scan()).SetSpacing((spacing * [1.3, 1.7, 0.94]).tolist())
        channels, is_cascade = len(configuration.channels), bool(configuration.previous_stage)
        assert_equals_stock(tmp_path / name, model, channels, is_cascade=is_cascade, scan=scan)


def assert_equals_stock(tmp_path, model, channels=1, *, is_cascade=False, scan=None):
    scan = small_scan() if scan is None else scan
    values = array(scan) + np.random.default_rng(0).integers(1, 40, array(scan).shape)
    values[:, :3] = 0  # which nnU-Net crops away
    files = [tmp_path / f"in/case_{i:04}.nii.gz" for i in range(channels)]
    for folder in ("in", "previous", "stock"):
        (tmp_path / folder).mkdir()
    for i, file in enumerate(files):
        sitk.WriteImage(sitk.DICOMOrient(like(np.roll(values, 5 * i, 0).astype(np.int16), scan), "LAS"), file)
    sitk.WriteImage(sitk.ReadImage(files[0]) > 50, tmp_path / "previous/case.nii.gz")
    previous = str(tmp_path / "previous") if is_cascade else None

    stock = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    stock.initialize_from_trained_model_folder(str(model), None)
    stock.predict_from_files_sequential([list(map(str, files))], str(tmp_path / "stock"), True, True, previous)
    extra = ["-prev_stage_predictions", previous] if previous else []
    assert (
        fbp("-i", tmp_path / "in", "-o", tmp_path / "ours", "-m", model, "--exact", "--save_probabilities", *extra) == 0
    )

    ours, theirs = (array(sitk.ReadImage(tmp_path / name / "case.nii.gz")) for name in ("ours", "stock"))
    assert np.bincount(theirs.ravel()).max() < 0.99 * theirs.size
    assert np.mean(ours == theirs) >= 0.998  # Random weights have many near ties, which rounding decides.
    ours, theirs = (np.load(tmp_path / name / "case.npz")["probabilities"] for name in ("ours", "stock"))
    assert np.abs(ours - theirs).mean() < 1e-3


def test_nnunet_ensembles_our_probabilities_back_onto_the_scan(tmp_path):
    model = stock_model(tmp_path / "model", reader="SimpleITKIOWithReorient")
    sitk.WriteImage(sitk.DICOMOrient(small_scan(), "PIL"), tmp_path / "case.nii.gz")
    fbp("-i", tmp_path / "case.nii.gz", "-o", tmp_path / "ours", "-m", model, "--exact", "--save_probabilities")
    subprocess.run(["nnUNetv2_ensemble", "-i", tmp_path / "ours", "-o", tmp_path / "merged", "-np", "1"], check=True)
    ours, merged = (sitk.ReadImage(tmp_path / name / "case.nii.gz") for name in ("ours", "merged"))
    assert merged.GetOrigin() == pytest.approx(ours.GetOrigin(), abs=1e-3)
    assert np.array_equal(array(merged), array(ours))


@pytest.mark.parametrize("kind", ["plain", "2-D", "regions", *(kind for kind in KINDS if "more classes" in kind)])
def test_the_fast_path_agrees_with_the_exact_one(tmp_path, kind):
    model, scan = stock_model(tmp_path, **KINDS[kind]), small_scan()
    exact, fast = Predictor(model, exact=True), Predictor(model, crop=False, step_size=0.5, tta=True)
    assert np.mean(array(exact.predict(scan)) == array(fast.predict(scan))) > 0.99  # Random weights tie often.


def test_logits_beyond_half_precision_change_nothing(tmp_path):
    normal, huge = (Predictor(stock_model(tmp_path / str(gain), gain=gain), exact=True) for gain in (10, 1e6))
    assert np.mean(array(normal.predict(small_scan())) == array(huge.predict(small_scan()))) > 0.999


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-4), (False, 0.05)])
def test_both_engines_give_torchs_result(exact, tolerance):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv3d(1, 4, 3), torch.nn.InstanceNorm3d(4)).eval()
    tile = torch.randn(1, 1, 8, 9, 10)
    expected, network = module(tile)[0].detach().numpy(), Network(lambda: module, (1, 8, 9, 10))
    runners = {
        "openvino": load_runner([network], "cpu", full_precision=exact),
        "torch": TorchRunner([network], "cpu", (), exact),
    }
    for name, runner in runners.items():
        assert runner.name.startswith(name)
        assert runner.logits(tile[0].numpy(), ()) == pytest.approx(expected, abs=tolerance)


def test_a_processor_without_bfloat16_gives_the_labels_of_full_precision(tmp_path):
    model, scan = stock_model(tmp_path / "model"), tmp_path / "case.nii.gz"
    sitk.WriteImage(small_scan(), scan)
    command = [
        "nnUNetv2_predict_fbp",
        "-i",
        scan,
        "-o",
        tmp_path / "out",
        "-m",
        model,
        "--no-crop",
        "-step_size",
        "0.5",
    ]
    subprocess.run(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True)
    assert json.loads((tmp_path / "out/case.json").read_text())["engine"] == "openvino f32"
    expected = array(Predictor(model, exact=True).predict(small_scan()))
    assert np.mean(array(sitk.ReadImage(tmp_path / "out/case.nii.gz")) == expected) >= 0.999


def test_a_network_that_will_not_convert_runs_on_torch():
    class Unusual(torch.nn.Module):
        def forward(self, batch):
            return torch.special.airy_ai(batch.float())

    engine = load_runner([Network(Unusual, (1, 2, 2, 2))], "cpu")
    assert engine.name.startswith("torch")
    assert engine.logits(np.zeros((1, 2, 2, 2), np.float32), ()) == pytest.approx(0.355, abs=1e-3)
