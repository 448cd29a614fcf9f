"""The pipeline around a network that is right by construction, so that every error is the pipeline's."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from localizer import OrganBox
from localizer.boxes import boxes_of_labels
from nnunet_fbp import FBPError, Predictor
from nnunet_fbp._support.files import write_bytes
from nnunet_fbp.model.folder import Model
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.predict.engines.ensemble import Ensemble
from nnunet_fbp.predict.engines.loading import Engine
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.locating import box_name
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.predict.settings import Options
from nnunet_fbp.preprocessing.geometry import Geometry
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import array, like, torso
from tests.support.models import stock_model

SCAN, TRUTH = torso(20)
BOXES = boxes_of_labels(TRUTH, {name: (value,) for name, value in LABELS.items() if value})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stock_model(tmp_path_factory.mktemp("model"), spacing=(6.0, 5.0, 5.0), labels=LABELS)


def run(model, wanted=None, runner_up=None, boxes=None, atlases=(), labels=None, **options):
    """Predict with a network that reads its first and second choice off its input."""
    configuration, seen = Model.open(model).configuration, []
    configuration = replace(configuration, labels=labels or configuration.labels)

    def oracle(tile):
        seen.append(tile[2, 0, 0, 0])
        members = configuration.labels.members
        return np.array([8.0 * np.isin(tile[0], m) + 2.0 * np.isin(tile[1], m) - 4 for m in members], np.float32)

    wanted = array(TRUTH) if wanted is None else wanted
    data = np.array(
        [wanted, 0 * wanted if runner_up is None else runner_up, np.arange(wanted.size).reshape(wanted.shape)],
        np.float32,
    )

    class Given(InputScan):
        def preprocess(self, configuration):
            return data, Geometry.of(self.channels, configuration)

    settings, ensemble = Options(**{"step_size": 0.75} | options).resolve(configuration), Ensemble([Engine("", oracle)])
    loaded = LoadedModel(configuration, settings, ensemble, atlases, None if boxes is None else lambda _: boxes)
    prediction = run_pipeline(lambda: Given([SCAN]), lambda: loaded)
    record = prediction.record
    assert len(set(seen)) == len(seen) == record["tiles"]["computed"]
    return array(prediction.labels), record


def test_each_kind_of_region_saves_tiles_and_costs_nothing(model, atlas):
    ways = {"crop": False}, {}, {"atlases": [atlas]}, {"boxes": BOXES}
    results = [run(model, **way) for way in ways]
    assert all(np.array_equal(labels, array(TRUTH)) for labels, _ in results)
    uncropped, body, by_atlas, by_box = (record["tiles"]["computed"] for _, record in results)
    assert uncropped > 2 * body > 2 * max(by_atlas, by_box)
    assert [record["regions"]["liver"] for _, record in results] == [
        "the whole scan",
        "the whole body",
        "where the atlas expects it",
        "its box",
    ]


@pytest.mark.parametrize("organ", ["liver", "kidney_left"])
@pytest.mark.parametrize("fault", ["shifted", "shrunk", "elsewhere", "dropped", "unsure"])
def test_a_wrong_box_costs_no_voxel(model, fault, organ):
    corners = BOXES[organ].corners_mm
    wrong = {
        "shifted": OrganBox.around(corners + 40),
        "shrunk": OrganBox.around(corners.mean(0) + [[-5], [5]]),
        "elsewhere": OrganBox.around(np.array([[130, 200, 380], [170, 240, 420]])),
        "unsure": OrganBox.around(corners + 200, confidence=0.6),
    }
    labels, _ = run(model, boxes={organ: wrong[fault]} if fault in wrong else {}, organs=(organ,))
    assert np.array_equal(labels, array(TRUTH) * (array(TRUTH) == LABELS[organ]))


def test_a_transplant_far_from_its_box_and_its_usual_place_is_found_and_flagged(model, atlas):
    wanted, kidney = array(TRUTH), array(TRUTH) == LABELS["kidney_left"]
    wanted[kidney] = 0
    wanted[np.roll(kidney, (44, -16, -10), (0, 1, 2))] = LABELS["kidney_left"]
    labels, record = run(model, wanted, boxes=BOXES, atlases=[atlas], organs=("kidney_left",))
    assert np.array_equal(labels > 0, wanted == LABELS["kidney_left"])
    assert record["regions"]["kidney_left"].endswith("not found, so the whole body")
    assert "only one" in record["flags"][0]


def test_a_network_with_instance_norm_keeps_nnunets_tiles_but_skips_the_air(tmp_path):
    model = stock_model(tmp_path, spacing=(9.0, 8.0, 8.0))
    exact, default, sparse = (Predictor(model, **way).run(SCAN) for way in ({"exact": True}, {}, {"step_size": 0.75}))
    inside = ndimage.binary_erosion(array(SCAN) > -500, iterations=3)
    same, moved = (np.mean((array(run.labels) == array(exact.labels))[inside]) for run in (default, sparse))
    assert 1 - same < (1 - moved) / 3
    assert default.record["tiles"]["computed"] * 1.5 < exact.record["tiles"]["computed"]


def test_asking_for_one_organ_computes_few_tiles(model):
    _, record = run(model, boxes=BOXES, organs=("kidney_left",))
    assert record["tiles"]["computed"] * 20 < record["tiles"]["without_crop"]
    assert list(record["volumes_ml"]) == ["kidney_left"]


def test_a_stray_yields_to_the_runner_up_and_a_swap_is_relabelled(model, atlas):
    truth, wanted, runner_up = array(TRUTH), array(TRUTH), np.zeros_like(array(TRUTH))
    stray = truth == LABELS["lung_right"]
    stray[:64] = False
    wanted[stray], runner_up[stray] = LABELS["spleen"], LABELS["lung_right"]
    wanted[truth == LABELS["kidney_left"]] = LABELS["kidney_right"]
    labels, record = run(model, wanted, runner_up, atlases=[atlas, atlas])
    assert np.array_equal(labels, truth)
    assert record["prior"]["removed_ml"] == {"spleen": pytest.approx(stray.sum() * 0.15)}
    [piece] = record["prior"]["removed_pieces"]
    box = boxes_of_labels(like(stray.astype(np.uint8), TRUTH), {"stray": (1,)})["stray"]
    assert [piece["min_mm"], piece["max_mm"]] == pytest.approx(box.corners_mm, abs=0.01)
    assert list(record["prior"]["relabelled_ml"]) == ["kidney_right"]
    assert np.array_equal(run(model, wanted, atlases=[atlas], prior=False)[0], wanted)


def test_the_prior_works_on_regions(model, atlas):
    regions = {"background": 0, "lungs": [1, 2], "lung_right": 2} | {name: v for name, v in LABELS.items() if v > 2}
    labels = Labels.from_dataset({"labels": regions, "regions_class_order": [1, 2, 3, 4, 5, 6]})
    wanted = array(TRUTH)
    wanted[2:5, 40:44, 46:50] = LABELS["lung_right"]
    wanted[wanted == LABELS["lung_left"]] = LABELS["lung_right"]
    assert np.array_equal(run(model, wanted, atlases=[atlas], labels=labels, crop=False)[0], array(TRUTH))


def test_a_stock_model_takes_an_atlas_and_a_table_of_boxes_but_only_ones_that_fit(model, atlas, tmp_path):
    write_bytes(atlas.to_bytes(), tmp_path / "atlas.npz")
    assert Predictor(model, atlas=tmp_path / "atlas.npz", step_size=1).run(SCAN).record["prior"]["applied"]
    other = stock_model(tmp_path / "other", spacing=(6.0, 5.0, 5.0))
    with pytest.raises(FBPError, match="lung_left in the atlas but first in the model"):
        Predictor(other, atlas=tmp_path / "atlas.npz")
    assert Predictor(other).loaded.locate is None
    assert Predictor(other, boxes={"first": "liver", "second": "heart"}).loaded.locate
    with pytest.raises(FBPError, match="livr"):
        Predictor(other, boxes={"first": "livr"}).predict(SCAN)


def test_labels_find_boxes_by_their_words():
    names = "kidney_left", "bladder", "liver"
    assert [
        box_name(label, names) for label in ("Left Kidney", "kidney-L", "urinary_bladder", "liver_tumor", "kidney")
    ] == [*("kidney_left", "kidney_left", "bladder", None, None)]
