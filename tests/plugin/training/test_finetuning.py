"""Fine-tuning on a few scans with other labels, a schedule by the clock, and the patches of strong augmentation."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from nnunet_fbp import Predictor
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.model.checkpoint import as_attachment, read_checkpoint, write_checkpoint
from nnunet_fbp.model.folder import ATLAS_KEY, CHECKPOINT, Model
from nnunet_fbp.plugin.training.optimizer import Muon
from nnunet_fbp.plugin.training.patches import PADDING, Pool
from nnunet_fbp.plugin.training.schedule import Clock, small_split
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import array, like
from tests.support.models import stock_model
from tests.support.sites import trainer

SHORT = {"epochs": 1, "steps_per_epoch": 1, "batch_size": 2, "seed": 0, "prepare": True, "augmentation": "strong"}


@pytest.fixture
def few(site, atlas):
    """Three scans, labelled as the base labels two of its organs, but under other values and spellings."""
    base = stock_model(
        site.raw / "base", labels=LABELS, reader="SimpleITKIOWithReorient", spacing=(6.0, 3.0, 3.0), stages=3
    )
    content = read_checkpoint(path := base / "fold_0" / CHECKPOINT)
    content["init_args"][ATLAS_KEY] = as_attachment(atlas.to_bytes())
    write_checkpoint(content, path)
    for path in site.raw.glob("*Tr/secret[34]*"):
        path.unlink()
    table, predictor = np.zeros(len(LABELS), np.uint8), Predictor(base, exact=True)
    table[[LABELS["liver"], LABELS["lung_left"]]] = 1, 2
    for path in site.raw.glob("labelsTr/*"):
        found = predictor.predict(site.raw / "imagesTr" / path.name.replace(".nii", "_0000.nii"))
        write_volume(like(table[array(found)], found), path)
    site.describe(labels={"background": 0, "Liver": 1, "left lung": 2}, numTraining=3)
    return base


def trained_on(site, **options):
    site.plan(base_model="base", **SHORT | options)
    (run := trainer()).run_training()
    return run, sitk.ReadImage(site.raw / "imagesTr/secret0_0000.nii.gz")


def log_of(run):
    run.perform_actual_validation()
    return Path(run.log_file).read_text()


def test_heads_and_the_atlas_are_carried_over_by_name_and_other_organs_become_background(site, few):
    run, scan = trained_on(site, learning_rate=1e-9)
    head = "decoder.seg_layers.1.weight"
    theirs = read_checkpoint(few / "fold_0" / CHECKPOINT)["network_weights"][head]
    assert torch.allclose(run.network.state_dict()[head][1:], theirs[[LABELS["liver"], LABELS["lung_left"]]], atol=1e-5)
    found, before = (array(Predictor(model, exact=True).predict(scan)) for model in (run.output_folder_base, few))
    assert np.mean(found[before == LABELS["lung_right"]] == 0) > 0.9
    [atlas] = Model.open(run.output_folder_base).atlases
    assert (atlas.scans, {organ.name: organ.value for organ in atlas.organs}) == (6, {"Liver": 1, "left lung": 2})
    assert run.do_split() == (["secret1", "secret2"], ["secret0"])


def test_one_step_on_two_of_the_starters_organs_under_other_values_keeps_those_organs(site, data):
    for path in site.raw.glob("*Tr/*"):
        path.unlink()
    cases = []
    for number, case in enumerate(("torso_00", "torso_20", "torso_44")):
        scan, truth = (sitk.ReadImage(data / f"torso/{case}/{name}.nii.gz") for name in ("ct", "labels"))
        cases.append((scan, own := np.select([array(truth) == 4, array(truth) == 3], [1, 2]).astype(np.uint8)))
        write_volume(scan, site.raw / f"imagesTr/secret{number}_0000.nii.gz")
        write_volume(like(own, scan), site.raw / f"labelsTr/secret{number}.nii.gz")
    site.describe(labels={"background": 0, "Spleen": 1, "Liver": 2}, numTraining=3)
    site.plan(base_model="starter", **SHORT | {"augmentation": "standard"})
    (run := trainer()).run_training()
    found, truth = array(Predictor(run.output_folder_base).predict(cases[0][0])), cases[0][1]
    assert min(dice(found == value, truth == value) for value in (1, 2)) > 0.85


def test_the_bases_other_organs_can_be_kept_and_a_worse_model_is_said_to_be(site, few):
    run, scan = trained_on(site, learning_rate=1e-9, keep_base_labels=True)
    tuned, base = (Predictor(model, exact=True) for model in (run.output_folder_base, few))
    assert list(tuned.settings.organs)[:3] == ["Liver", "left lung", "lung_right"]
    assert np.mean((array(tuned.predict(scan)) == 3) == (array(base.predict(scan)) == LABELS["lung_right"])) > 0.9
    assert "/" not in json.dumps(tuned.whole.dataset)
    torch.nn.init.zeros_(run.network.decoder.seg_layers[-1].weight)
    assert "made the model worse" in log_of(run)


def test_fine_tuning_that_changes_nothing_gives_no_warning_and_keeps_the_bases_kernels(site):
    plans = site.plan(base_model="starter")["fbp"]
    assert [group["kernel"] for group in plans["profile"]["groups"]][-1] == Model.open("starter").plans["fbp"][
        "profile"
    ]["groups"][-1]["kernel"]
    stock_model(site.raw / "base", labels=LABELS, reader="SimpleITKIOWithReorient", spacing=(6.0, 3.0, 3.0), stages=3)
    log = log_of(trained_on(site, learning_rate=1e-9)[0])
    assert ("held-out cases, the fine-tuned model has" in log, "worse" in log) == (True, False)


@pytest.mark.parametrize(
    ("options", "kind", "rate"), [({"learning_rate": 0.02}, Muon, 0.02), ({"optimizer": "sgd"}, torch.optim.SGD, 0.01)]
)
def test_either_optimiser_can_be_chosen(site, options, kind, rate):
    site.plan(spacing_mm=6, **SHORT | options)
    (run := trainer()).initialize()
    assert (type(run.optimizer), run.initial_lr) == (kind, rate)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_every_fold_of_a_few_cases_has_one_to_train_on_and_one_to_validate(count):
    folds = small_split(names := list("abcd"[:count]))
    assert (len(folds), {fold["val"][0] for fold in folds}) == (5, set(names))
    assert all(
        sorted({*fold["train"], *fold["val"]}) == names and len(fold["train"]) == max(1, count - 1) for fold in folds
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_clock_ends_on_time_whatever_a_step_and_an_epoch_cost(seed):
    rng, durations = np.random.default_rng(seed), []
    step_s, overhead_s, clock = np.exp(rng.uniform(-4, 0.5)), rng.uniform(0, 3), Clock(10, 20)
    for epoch in range(20):
        clock = Clock(10, 20) if epoch == 9 else clock  # The run is continued.
        durations.append(clock.steps(durations) * step_s * rng.uniform(0.95, 1.05) + overhead_s + 15 * (epoch == 0))
    assert sum(durations) == pytest.approx(600, rel=0.02)


def test_patches_are_interpolated_linearly_and_labels_by_their_weight():
    rng = np.random.default_rng(0)
    images = [rng.normal(size=shape).astype(np.float16) for shape in ((5, 6, 7), (8, 4, 9))]
    labels = [np.digitize(image, [-0.5, 0.5]).astype(np.int16) for image in images]
    flat = (torch.from_numpy(np.concatenate([own.ravel() for own in arrays])) for arrays in (images, labels))
    pool = Pool(next(flat)[None], next(flat), np.array([0, 210]), np.array([own.shape for own in images]), [[], []])
    places = rng.uniform(-1, 6, (2, 3, 500))
    data, found = pool.sample(np.array([1, 0]), torch.tensor(places).float())
    for row, case in enumerate((1, 0)):
        arrays = (images[case], *(labels[case] == value for value in range(3)))
        image, *shares = (
            ndimage.map_coordinates(own.astype(float), places[row], order=1, mode="nearest") for own in arrays
        )
        inside = ((places[row].T >= -0.5) & (np.subtract(images[case].shape, 0.5) >= places[row].T)).all(1)
        assert data[row, 0].numpy() == pytest.approx(image, abs=1e-4)
        assert np.array_equal(found[row], np.where(inside, np.argmax(shares, 0), PADDING))
