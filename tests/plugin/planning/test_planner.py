"""The planner, the preprocessor and the trainer's checks, in this process."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

import nnunet_fbp
from nnunet_fbp import FBPError, Profile
from nnunet_fbp.model.folder import Model
from nnunet_fbp.plugin.training.kernel_augmentation import KernelTransform
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import small_scan
from tests.support.models import stock_model
from tests.support.sites import trainer


def noise_hu(case):
    hu, labels = case
    return np.median(np.abs(np.diff(hu))[labels[0, ..., 1:] == 3])


def test_defaults_are_the_papers_unless_the_data_are_coarser(site, capsys):
    site.describe(fbp={})
    plan_experiments([1], "FBPPlanner")
    text = (site.preprocessed / "FBPPlans.json").read_text()
    configuration = json.loads(text)["configurations"]["3d_fullres"]
    assert (configuration["patch_size"], configuration["spacing"]) == ([64] * 3, [6.0, 1.5, 1.5])
    assert "4 of 5 training scans will be smoothed" in capsys.readouterr().out
    assert "secret" not in text
    assert "/" not in text
    assert site.plan(spacing_mm=[1, 2, 3])["configurations"]["3d_fullres"]["spacing"] == [3, 2, 1]


def test_each_sharp_scan_gets_the_targets_noise_and_no_label_changes(site):
    adapted, plain = site.plan(prepare=True), site.plan("Plain", adaptation="none", prepare=True)
    soft = noise_hu(site.case(plain, "secret4"))
    assert noise_hu(site.case(adapted, "secret4")) == pytest.approx(soft, rel=1e-3)
    for name in ("secret0", "secret3"):
        assert noise_hu(site.case(plain, name)) > 1.8 * soft
        assert noise_hu(site.case(adapted, name)) == pytest.approx(soft, rel=0.25)
        assert np.array_equal(site.case(adapted, name)[1], site.case(plain, name)[1])
    assert nnunet_fbp.compare(Profile(**adapted["fbp"]["profile"]), site.raw / "imagesTs").sigma_mm == 0


def test_stock_prediction_prepares_a_scan_as_training_does_but_never_blurs_it(site):
    adapted, plain = site.plan(), site.plan("Plain", adaptation="none", prepare=True)
    manager = PlansManager(adapted | {key: plain[key] for key in ["foreground_intensity_properties_per_channel"]})
    configuration = manager.get_configuration("3d_fullres")
    files = [str(site.raw / "imagesTr/secret0_0000.nii.gz")]
    data, _, _ = configuration.preprocessor_class(False).run_case(
        files, None, manager, configuration, str(site.raw / "dataset.json")
    )
    statistics = plain["foreground_intensity_properties_per_channel"]["0"]
    assert data[0] * statistics["std"] + statistics["mean"] == pytest.approx(site.case(plain, "secret0")[0], abs=0.1)


@pytest.mark.parametrize("method", ["gaussian", "common", "blur"])
def test_the_other_filters_smooth_too(site, method):
    plans = site.plan(adaptation=method, prepare=True)
    assert noise_hu(site.case(plans, "secret0")) < 0.6 * noise_hu(
        site.case(site.plan("Plain", adaptation="none", prepare=True), "secret0")
    )
    assert nnunet_fbp.compare(site.raw / "imagesTr", Profile(**plans["fbp"]["profile"])).sigma_mm > 0.5


def test_the_histogram_baseline_takes_on_the_targets_intensities(site):
    target = site.raw / "imagesTs/target_0000.nii.gz"
    before = site.case(site.plan(adaptation="histogram", prepare=True), "secret4")
    write_volume(sitk.ReadImage(target) + 100, target)
    after = site.case(site.plan(adaptation="histogram", prepare=True), "secret4")
    assert np.median((after[0] - before[0])[before[1][0] == 3]) == pytest.approx(100, abs=5)


def test_a_target_may_be_a_profile_and_without_one_the_kernel_is_recorded(site):
    nnunet_fbp.profile(site.raw / "imagesTs").save(site.raw / "site.json")
    assert site.plan(target="site.json") == site.plan()
    shutil.rmtree(site.raw / "imagesTs")
    recorded = Profile(**site.plan()["fbp"]["profile"])
    assert (recorded.groups != (), recorded.thickness_mm) == (True, (6, 6))
    with pytest.raises(FBPError, match="needs target scans"):
        site.plan(adaptation="fbp")


def test_kernel_augmentation_joins_nnunets_and_mirroring_does_not(site, tmp_path):
    site.plan(adaptation="augment", organ_share=1.0, prepare=True)
    loader = trainer()
    loader.initialize()
    training = loader.get_dataloaders()[0].data_loader
    kinds = [type(transform).__name__ for transform in training.transforms.transforms]
    assert "KernelTransform" in kinds
    assert "MirrorTransform" not in kinds
    assert training.oversample_foreground_percent == 1

    np.random.seed(0)
    patch, transform = (
        torch.randn(2, 4, 32, 32),
        KernelTransform(Model.open(stock_model(tmp_path, spacing=(3, 1.5, 1.5))).configuration),
    )
    results = [transform(image=patch.clone())["image"] for _ in range(30)]
    assert min(r[0].std() for r in results) < 0.8 < 1.2 < max(r[0].std() for r in results)
    assert all(torch.equal(r[1], patch[1]) and abs(r[0].mean() - patch[0].mean()) < 0.01 for r in results)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"epoch": 5}, "epoch"),
        ({"epochs": "ten"}, "epochs.*ten"),
        ({"patch_size": 50}, "patch_size"),
        ({"adaptation": "FBP"}, "adaptation"),
        ({"target": "nowhere"}, "nowhere"),
        ({"target": ""}, "target"),
    ],
)
def test_a_mistyped_option_is_named(site, options, named):
    with pytest.raises(FBPError, match=named):
        site.plan(**options)


def test_data_that_are_not_ct_are_refused_with_the_cause(site):
    write_volume(small_scan() + 1024, site.raw / "imagesTr/secret2_0000.nii.gz")
    with pytest.raises(FBPError, match=r"secret2_0000.*offset by 1024"):
        site.plan()
    site.describe(channel_names={"0": "T1"})
    with pytest.raises(FBPError, match=r"no channel .* is named CT"):
        site.plan()


@pytest.mark.parametrize("stock_first", [True, False])
def test_another_planners_files_stay_its_own_whichever_ran_first(site, stock_first):
    if not stock_first:
        site.plan(prepare=True)
        with pytest.raises(RuntimeError, match="not found in plans"):
            trainer(name="nnUNetTrainer")
    stock = site.plan(planner="ExperimentPlanner")
    kept = site.preprocessed / stock["configurations"]["3d_fullres"]["data_identifier"] / "case.b2nd"
    kept.parent.mkdir()
    kept.touch()
    if stock_first:
        site.plan(prepare=True)
    assert json.loads((site.preprocessed / "nnUNetPlans.json").read_text()) == stock
    assert "fbp" not in json.dumps(stock).lower().replace(str(site.raw).lower(), "")
    assert kept.exists()
    assert trainer().preprocessed_dataset_folder.endswith("FBPPlans_3d_fullres")
    with pytest.raises(FBPError, match="another planner"):
        site.plan("nnUNetPlans")


def test_training_never_starts_on_unadapted_or_stale_data(site):
    site.plan(planner="ExperimentPlanner")
    with pytest.raises(FBPError, match="-pl FBPPlanner"):
        trainer()
    site.plan("Other", planner="ExperimentPlanner")
    with pytest.raises(FBPError, match="not made by FBPPlanner"):
        trainer("Other")
    site.plan(adaptation="none", prepare=True)
    site.plan(adaptation="none", epochs=7)
    assert trainer().num_epochs == 7
    site.plan()
    with pytest.raises(FBPError, match="other plans"):
        trainer()


@pytest.mark.parametrize("transpose", [(0, 1, 2), (1, 0, 2)])
def test_kernel_augmentation_filters_every_slice_in_its_plane_with_dummy_2d_augmentation(site, transpose):
    stock_model(site.raw / "base", labels=LABELS, patch=(8, 32, 32), transpose=transpose)
    site.plan(base_model="base", adaptation="augment", prepare=True)
    loader = trainer()
    loader.initialize()
    transforms = loader.get_dataloaders()[0].data_loader.transforms.transforms
    kinds = [type(transform).__name__ for transform in transforms]
    assert kinds.index("KernelTransform") == kinds.index("Convert2DTo3DTransform") + 1
    patch = torch.zeros(1, 8, 32, 32)
    patch.movedim(transpose.index(0) + 1, 1)[0, 3] = torch.randn(1).abs() + 1  # One slice is flat, and the rest empty.
    assert torch.allclose(
        transforms[kinds.index("KernelTransform")]._apply_to_image(patch.clone(), sigma_mm=0.8), patch, atol=1e-4
    )


def test_the_statistics_of_every_ct_channel_follow_the_adaptation(site):
    for path in list(site.raw.glob("imagesT?/*")):
        shutil.copy(path, str(path).replace("_0000", "_0001"))
    site.describe(channel_names={"0": "CT", "1": "CT"})
    first, second = site.plan()["foreground_intensity_properties_per_channel"].values()
    assert first == second


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"fbp": {"epochz": 1}}, "epochz"),
        ({"labels": ["background"]}, "labels"),
        ({"file_ending": ".mha"}, "no training"),
    ],
)
def test_bad_input_ends_nnunets_command_with_a_message_and_no_traceback(site, change, named):
    site.describe(**change)
    command = "nnUNetv2_plan_and_preprocess -d 1 -pl FBPPlanner --clean".split()
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, named in result.stderr, "Traceback" in result.stderr) == (1, True, False)
