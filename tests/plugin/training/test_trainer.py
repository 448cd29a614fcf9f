"""The optimiser, the strong augmentation, V-Net and fine-tuning."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import plan_experiments
from nnunetv2.run.run_training import maybe_load_checkpoint

from nnunet_fbp import FBPError, Predictor
from nnunet_fbp.model.folder import CHECKPOINT, Model
from nnunet_fbp.plugin.training.cpu import compute_in_bf16, keep_channels_last
from nnunet_fbp.plugin.training.optimizer import Muon, orthogonalised
from nnunet_fbp.plugin.training.strong_augmentation import augment
from nnunet_fbp.simulation.phantom import LABELS, make_phantom
from nnunet_fbp.workflows.export import export_model
from tests.support.bodies import array
from tests.support.models import STATISTICS, stock_model
from tests.support.sites import trainer

SHORT = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 2, "seed": 0, "prepare": True}


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    result = left.T @ orthogonalised(left @ torch.logspace(0, -2, 8).diag() @ right) @ right.T
    assert result.diag().numpy() == pytest.approx(1, abs=0.35)
    assert (result - result.diag().diag()).abs().max() < 1e-3


def test_the_optimiser_fits_a_convolution_and_resumes_exactly():
    torch.manual_seed(0)
    patches, wanted = torch.randn(4, 4, 6, 6, 6), torch.nn.Conv3d(4, 4, 3).requires_grad_(False)

    def fit(resume_at):
        torch.manual_seed(1)
        layer = torch.nn.Conv3d(4, 4, 3).to(memory_format=torch.channels_last_3d)
        optimizer = Muon(layer.parameters(), 5e-3, 0, torch.float32)
        for step in range(150):
            if step == resume_at:
                state, optimizer = optimizer.state_dict(), Muon(layer.parameters(), 1, 0, torch.float32)
                optimizer.load_state_dict(state)
            optimizer.zero_grad()
            (loss := (layer(patches) - wanted(patches)).square().mean()).backward()
            optimizer.step()
        return loss.item()

    assert fit(None) == fit(70) < 0.01


def test_the_faster_instance_norm_is_the_same_function():
    torch.manual_seed(0)
    norm, patches = torch.nn.InstanceNorm3d(3, affine=True), torch.randn(2, 3, 4, 5, 6).cumsum(0)
    torch.nn.init.normal_(norm.weight)
    expected = norm(patches)
    keep_channels_last(norm)
    assert torch.allclose(norm(patches.contiguous(memory_format=torch.channels_last_3d)), expected, atol=1e-5)


def test_variation_changes_contrast_noise_and_coverage_but_keeps_what_hu_mean(tmp_path):
    phantom, configuration = make_phantom((24, 48, 48), 0), Model.open(stock_model(tmp_path)).configuration
    mean, std, liver = STATISTICS["mean"], STATISTICS["std"], phantom.labels == LABELS["liver"]
    np.random.seed(0)
    torch.manual_seed(0)
    levels, spreads, cut = [], [], 0
    for _ in range(60):
        image, labels = (
            torch.tensor((phantom.hu - mean) / std)[None].float(),
            torch.tensor(phantom.labels)[None].short(),
        )
        augment(image[None], labels, configuration)
        image, labels = image[0].numpy(), labels[0].numpy()
        hu, padded = image * std + mean, labels == -1
        is_effusion = (phantom.hu < -200) & (hu > -600)
        assert np.mean((labels == phantom.labels) | padded | ((labels == 0) & ((hu < -899) | is_effusion))) > 0.995
        assert not image[padded].any()
        assert np.median(hu[(phantom.hu == -1000) & ~padded]) < -850
        cut += padded.any()
        if (seen := liver & (labels > 0)).any():
            levels.append(np.median(hu[seen]))
            spreads.append(hu[seen].std())
    assert 0 < cut < 25
    assert -60 < min(levels) < max(levels) - 60 < 200
    assert max(spreads) > 3 * min(spreads)


def test_a_vnet_is_planned_trained_with_strong_augmentation_and_predicts(site, tmp_path):
    site.plan(network="vnet", augmentation="strong", spacing_mm=3, **SHORT)
    run = trainer()
    run.run_training()
    predictor = Predictor(run.output_folder_base, exact=True)
    network = predictor.model.network(predictor.model.folds[0])
    assert {(5, 5, 5), (2, 2, 2), (1, 1, 1)} == {m.kernel_size for m in network.modules() if hasattr(m, "kernel_size")}
    engine, tile = predictor.loaded.networks[0].open().engines[0], torch.randn(1, 1, 16, 16, 16)
    assert engine.name == "openvino f32"
    assert engine.run(tile[0].numpy()) == pytest.approx(network(tile)[0].detach().numpy(), abs=1e-3)
    with pytest.raises(FBPError, match="V-Net"):
        export_model(predictor.model, tmp_path / "plain")


def test_fine_tuning_starts_as_the_very_model_it_was_planned_from(site):
    base = stock_model(site.raw / "base", labels=LABELS, transpose=(0, 2, 1), patch=(16, 32, 16), stages=3)
    plans = site.plan(base_model="base", learning_rate=1e-9, **SHORT)
    assert "/" not in json.dumps(plans)
    base.rename(moved := base.with_name("moved"))
    with pytest.raises(FBPError, match="-pretrained_weights"):
        trainer().run_training()
    moved.rename(base)
    run = trainer()
    run.run_training()
    written = (path for path in Path(run.output_folder_base).rglob("*") if path.is_file())
    assert not any(str(base).encode() in path.read_bytes() for path in written)
    scan = sitk.ReadImage(site.raw / "imagesTs/target_0000.nii.gz")
    before, after = (array(Predictor(model, exact=True).predict(scan)) for model in (base, run.output_folder_base))
    assert len(np.unique(before)) > 2
    assert np.mean(before == after) > 0.999
    assert Model.open(run.output_folder_base).profile.orientation == "LPS"


def test_other_labels_get_new_heads_and_other_networks_are_refused(site, tmp_path):
    names = list(LABELS)
    renamed = dict(zip([names[0], *names[:0:-1]], LABELS.values(), strict=True))
    base = stock_model(tmp_path / "base", labels=renamed, stages=3)
    site.plan(base_model=str(base), **SHORT)
    run, path = trainer(), base / "fold_0" / CHECKPOINT
    maybe_load_checkpoint(run, False, False, str(path))
    given = torch.load(path, weights_only=False)["network_weights"]
    same = {key for key, values in run.network.state_dict().items() if values.any() and values.equal(given[key])}
    assert same == {key for key in given if "seg_layers" not in key and given[key].any()}
    with pytest.raises(FBPError, match="base_model"):
        maybe_load_checkpoint(trainer(), False, False, str(stock_model(tmp_path / "other") / "fold_0" / CHECKPOINT))
    with pytest.raises(FBPError, match="spacing_mm"):
        site.plan(base_model=str(base), spacing_mm=2)
    site.describe(fbp={"base_model": str(base)})
    with pytest.raises(FBPError, match="overwrite_target_spacing"):
        plan_experiments([1], "FBPPlanner", overwrite_target_spacing=(2, 2, 2))
    for kind, cause in (
        ({"patch": (16, 16), "spacing": (2, 2)}, "2-D"),
        ({"schemes": ["CTNormalization"] * 2}, "2 ch"),
    ):
        shutil.rmtree(base)
        with pytest.raises(FBPError, match=cause):
            site.plan(base_model=str(stock_model(base, **kind)))


def test_an_orientation_that_only_the_profile_records_survives_a_reference_and_fine_tuning(site):
    base = stock_model(site.raw / "base", labels=LABELS, stages=3)
    plans, section = json.loads((base / "plans.json").read_text()), site.plan(base_model="base")["fbp"]
    section["profile"]["orientation"] = "RAS"
    (base / "plans.json").write_text(json.dumps(plans | {"fbp": section}))
    for reference in (None, "soft", site.raw / "imagesTs"):
        assert Predictor(base, adapt=True, reference=reference).configuration.orientation == "RAS"
    assert Predictor(base, model_orientation="LPI").configuration.orientation == "LPI"
    assert site.plan(base_model="base")["fbp"]["profile"]["orientation"] == "RAS"


@pytest.mark.parametrize(("kernel", "shape"), [(5, (4, 4, 4)), (3, (2, 2, 2)), (5, (8, 4, 8)), (3, (8, 8, 8))])
def test_gradients_in_bfloat16_are_right_however_small_the_feature_map(kernel, shape):
    torch.manual_seed(0)
    layer = torch.nn.Conv3d(8, 8, kernel, padding=kernel // 2).to(memory_format=torch.channels_last_3d)
    network, patches = torch.nn.Sequential(layer), torch.randn(2, 8, *shape)
    [expected] = torch.autograd.grad(network(patches).square().sum(), layer.weight)
    compute_in_bf16(network)
    [found] = torch.autograd.grad(network(patches).square().sum(), layer.weight)
    assert (found - expected).norm() < 0.02 * expected.norm()
