"""Models of several parts, and TotalSegmentator's way of running its own."""

import json
from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from scipy import ndimage

from nnunet_fbp import FBPError, Predictor, measure
from nnunet_fbp.model.parts import KNOWN
from nnunet_fbp.predict.devices.host import Ensemble
from nnunet_fbp.predict.engines.loading import Engine
from nnunet_fbp.predict.folder import predict_folder
from nnunet_fbp.predict.inputs import InputScan
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.preprocessing.inputs import network_labels
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import array, like, torso
from tests.support.models import stock_model

TOTAL = json.loads((KNOWN / "totalsegmentator.json").read_text())
SCAN, TRUTH = torso(4)
RAS = {"reader": "SimpleITKIOWithReorient"}


def described(folder, labels, parts, **more):
    content = {"format": "nnunet-fbp-parts", "version": 1, "labels": labels, "parts": parts} | more
    (folder / "parts.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """TotalSegmentator's five folders, with random weights that label little, at a spacing that is quick."""
    monkeypatch.setenv("TOTALSEG_HOME_DIR", str(tmp_path / "home"))
    folders = []
    for number, entry in enumerate(TOTAL["parts"]):
        labels = {"background": 0} | {f"other name {value}": value for value in range(1, len(entry["values"]) + 1)}
        folder = tmp_path / "home/nnunet/results" / entry["model"].replace("*", "Part")
        folders.append(stock_model(folder, labels=labels, spacing=(7.0,) * 3, transpose=(2, 0, 1), mirror_axes=(0,)))
        content = torch.load(path := folder / "fold_0/checkpoint_final.pth", weights_only=False)
        content["network_weights"]["decoder.seg_layers.0.bias"][0] += 8 * number
        torch.save(content, path)
    return folders


def test_exact_is_a_zoom_each_part_at_a_step_of_0_8_and_the_nearest_label(weights, tmp_path):
    write_volume(sitk.DICOMOrient(SCAN[:, :, 20:44], "LAI"), path := tmp_path / "ct.nii.gz")
    upright = nib.as_closest_canonical(nib.load(path))
    zoomed = ndimage.zoom(upright.get_fdata(), np.divide(upright.header.get_zooms(), 7), order=1, mode="nearest")
    merged = np.zeros(zoomed.shape, np.uint8)
    for folder, entry in zip(weights, TOTAL["parts"], strict=True):
        stock = nnUNetPredictor(0.8, use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
        stock.initialize_from_trained_model_folder(str(folder), [0])
        own = stock.predict_single_npy_array(zoomed.astype(np.int32).T[None], {"spacing": [7.0] * 3}).T
        np.copyto(merged, np.array([0, *entry["values"]], np.uint8)[own], where=own > 0)
    expected = ndimage.zoom(merged, np.divide(upright.shape, merged.shape), order=0, mode="nearest")
    found = array(sitk.DICOMOrient(Predictor("totalsegmentator", exact=True).predict(path), "RAS")).T
    assert len({np.searchsorted([25, 51, 69, 92], value, "right") for value in np.unique(expected)}) > 2
    assert np.mean(found == expected) > 0.995


def test_organs_skip_the_other_parts_and_every_output_has_the_whole_models_names(weights, tmp_path, caplog):
    write_volume(SCAN[:, :, 20:44], tmp_path / "in/ct.nii.gz")
    predictor = Predictor("totalsegmentator", organs=["spleen", "sacrum"], adapt=True, reference="soft")
    record = predict_folder(predictor, tmp_path / "in", tmp_path / "out", masks=True).records["ct"]
    assert len(predictor.loaded.networks) == 2
    assert set(np.unique(array(sitk.ReadImage(tmp_path / "out/ct.nii.gz")))) == {0, 1, 25}
    rows = measure(tmp_path / "in", tmp_path / "out")
    assert {row["organ"]: row["volume_ml"] for row in rows if row["volume_ml"]} == record["volumes_ml"]
    assert len(rows) == 117


def test_missing_weights_name_the_command_that_fetches_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TOTALSEG_WEIGHTS_PATH", str(tmp_path))
    with pytest.raises(FBPError, match="totalseg_download_weights -t total_fast"):
        Predictor("totalsegmentator-fast")


@pytest.mark.parametrize(
    ("labels", "part", "message"),
    [
        ({"first": 3, "second": 3}, {}, "one value to two labels"),
        ({"third": 1}, {}, "must match different labels"),
        ({"first": 1}, {"values": [1]}, "has 2 classes"),
        ({"first": 1}, {"model": "nowhere"}, "lacks nowhere"),
        ({"first": 1}, {"fold": 0}, "parts.0.fold"),
    ],
)
def test_a_faulty_parts_file_is_refused_with_its_fault(tmp_path, labels, part, message):
    stock_model(tmp_path / "a")
    with pytest.raises(FBPError, match=message):
        Predictor(described(tmp_path, labels, [{"model": "a"} | part]))


@pytest.mark.parametrize("blind_to", [(), ("kidney_left",), ("liver", "kidney_left", "kidney_right", "spleen")])
def test_a_coarse_pass_saves_tiles_and_loses_nothing_that_the_parts_find(tmp_path, blind_to):
    """Each network reads the true labels off its input, but the coarse one misses some organs."""
    organs = {name: value for name, value in LABELS.items() if value}
    groups = {
        "chest": [name for name in organs if "lung" in name],
        "belly": [name for name in organs if "lung" not in name],
    }
    for name, members in (*groups.items(), ("coarse", organs)):
        grid = (
            {"spacing": (12.0,) * 3} if name == "coarse" else {"spacing": SCAN.GetSpacing()[::-1], "patch": (8, 8, 8)}
        )
        stock_model(tmp_path / name, labels={own: i for i, own in enumerate(["background", *members])}, **grid, **RAS)
    folder = described(
        tmp_path, organs, [{"model": name} for name in groups], coarse=[{"model": "coarse"}], step_size=0.8
    )
    dimmed = like(np.where(np.isin(array(TRUTH), [LABELS[name] for name in blind_to]), 0, array(TRUTH)), TRUTH)

    class Given(InputScan):
        def preprocess(self, configuration):
            geometry = Geometry.of(self.channels, configuration)
            return network_labels(dimmed if configuration.patch_size[0] > 8 else TRUTH, geometry)[None].astype(
                "f4"
            ), geometry

    def oracle(network):
        values = np.array(network.configuration.labels.values)[:, None, None, None]
        ensemble = Ensemble(
            [Engine("", lambda tile: np.float32(20) * (tile == values) + (values == 0) * np.float32(10))]
        )
        return replace(network, open=lambda: ensemble)

    model = Predictor(folder).loaded
    model = replace(model, networks=list(map(oracle, model.networks)), coarse=oracle(model.coarse))
    guided, unguided = (
        run_pipeline(lambda: Given([SCAN]), lambda own=own: own)
        for own in (model, replace(model, coarse=None, locate=None))
    )
    assert np.array_equal(array(guided.labels), array(TRUTH))
    assert guided.record["tiles"]["coarse"] > 0
    assert guided.record["tiles"]["computed"] < 0.85 * unguided.record["tiles"]["computed"]
