"""The GPU's path, run by torch on the CPU and held to the OpenVINO path."""

import numpy as np
import pytest
import torch

from nnunet_fbp import Predictor
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.predict import predictor as module
from nnunet_fbp.predict.devices.resident import TorchRunner
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.scores.resident import ResidentScores
from nnunet_fbp.preprocessing.boxes import whole
from tests.support.bodies import array, torso
from tests.support.models import stock_model

MANY = {"background": 0} | {f"class {value}": value for value in range(1, 30)}
REGIONS = {"background": 0, "whole": [1, 2], "core": [2]}
SCAN = torso(3)[0][:, :, 20:44]


def on_torch(monkeypatch):
    def load(folds, device, mirror_axes, full_precision):
        return TorchRunner(folds, "cpu", mirror_axes, full_precision=True)

    monkeypatch.setattr(module, "load_runner", load)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"folds": 2, "mirror_axes": (0, 2)}, {"exact": True, "save_probabilities": True}),
        ({"labels": MANY}, {"exact": True}),
        ({"labels": REGIONS, "regions_order": [1, 2]}, {"exact": True}),
        ({"patch": (32, 32), "spacing": (9.0, 9.0), "mirror_axes": (1,)}, {"exact": True}),
        ({"patch": (32, 16, 64), "transpose": (1, 0, 2)}, {"exact": True}),
    ],
    ids=["folds and mirrors", "many classes", "regions", "2-D", "padded"],
)
def test_torch_gives_the_labels_of_openvino(tmp_path, monkeypatch, model, options):
    folder = stock_model(tmp_path, **{"spacing": (9.0,) * 3, "reader": "SimpleITKIOWithReorient"} | model)
    expected = Predictor(folder, device="cpu", **options).run(SCAN)
    on_torch(monkeypatch)
    found = Predictor(folder, **options).run(SCAN)
    assert (expected.record["engine"][:8], found.record["engine"]) == ("openvino", "torch cpu float32")
    assert len(np.unique(array(expected.labels))) > 2
    assert np.mean(array(found.labels) == array(expected.labels)) > 0.9995
    assert found.record["tiles"] == expected.record["tiles"]
    if expected.probabilities is not None:
        assert np.abs(found.probabilities - expected.probabilities).max() < 1e-3


def test_keeping_each_voxels_best_classes_gives_the_labels_and_the_prior_of_openvino(monkeypatch):
    scan = torso(3)[0]
    expected = Predictor("starter", device="cpu").run(scan)
    on_torch(monkeypatch)
    monkeypatch.setattr("nnunet_fbp.predict.scores.resident._MOST_DENSE", 4)
    found = Predictor("starter").run(scan)
    a, b = array(found.labels), array(expected.labels)
    assert (np.mean(b > 0) > 0.02, np.mean((a == b)[(a | b) > 0]) > 0.98) == (True, True)
    assert found.record["tiles"] == expected.record["tiles"]


def test_running_out_of_memory_halves_the_batch_and_loses_no_tile(tmp_path, monkeypatch):
    folder = stock_model(tmp_path, spacing=(9.0,) * 3)
    on_torch(monkeypatch)
    expected, run, add, sizes = Predictor(folder, exact=True).predict(SCAN), TorchRunner.run, ResidentScores.add, []

    def cramped_run(self, batch, sample=None):
        if len(batch) > 8:
            raise torch.OutOfMemoryError
        return run(self, batch, sample)

    def cramped_add(self, *arguments):
        sizes.append(None)
        if len(sizes) == 3:
            raise torch.OutOfMemoryError
        add(self, *arguments)

    monkeypatch.setattr(TorchRunner, "run", cramped_run)
    monkeypatch.setattr(ResidentScores, "add", cramped_add)
    predictor = Predictor(folder, exact=True)
    found = predictor.run(SCAN)
    assert predictor.loaded.networks[0].open().batch_size == 4
    assert len(sizes) == found.record["tiles"]["computed"] + 1
    assert np.mean(array(found.labels) == array(expected)) > 0.9999


@pytest.mark.parametrize("count", [5, 118])
def test_an_erased_label_goes_to_its_runner_up_and_memory_does_not_grow_with_the_classes(count):
    labels = Labels.from_dataset({"labels": {str(value): value for value in range(count)}})
    scores, logits = ResidentScores((4, 4, 4), Compression(labels), torch.device("cpu")), torch.zeros(count, 4, 4, 4)
    logits[count - 1], logits[2] = 9, 5
    scores.add(whole((4, 4, 4)), logits, torch.ones(4, 4, 4))
    before, after = scores.labels(), scores.labels()
    after[0], after[1] = 0, 3
    assert scores.revise(before, after)
    assert scores.labels()[:, 0, 0].tolist() == after[:, 0, 0].tolist() == [2, 3, count - 1, count - 1]
    assert len(scores._values) <= 5
