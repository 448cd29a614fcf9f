"""The crop and the prior, around a network that is right by construction."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from localizer import Localizer, OrganBox
from localizer.boxes import boxes_of_labels
from nnunet_fbp import FBPError, Predictor
from nnunet_fbp._support.files import write_bytes
from nnunet_fbp.model.labels import Labels, same_name
from nnunet_fbp.predict.locating import compiled
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import array, like, torso
from tests.support.models import stock_model
from tests.support.oracle import SCAN, TRUTH, run
from tests.support.variants import VARIANTS, ball

BOXES = boxes_of_labels(TRUTH, {name: (value,) for name, value in LABELS.items() if value})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stock_model(tmp_path_factory.mktemp("model"), spacing=(6.0, 5.0, 5.0), labels=LABELS)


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
    assert "kidney_left has" in record["reasons"][-1]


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
    stray = ball((60, 47, 34), 15)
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
    assert Predictor(model, atlas=tmp_path / "atlas.npz", step_size=1).run(SCAN).record["prior"]["correlation"][0] > 0.9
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
        same_name(label, names) for label in ("Left Kidney", "kidney-L", "urinary_bladder", "liver_tumor", "kidney")
    ] == [*("kidney_left", "kidney_left", "bladder", None, None)]


@pytest.mark.parametrize("seed", range(36))
def test_defaults_keep_all_that_the_plain_network_got_right(model, atlas, seed):
    """The body's size, the part of it in view, its variant, its lesions and the boxes' source are drawn at random."""
    rng, (variant, _) = np.random.default_rng(seed), list(VARIANTS.values())[seed % len(VARIANTS)]
    scale = rng.choice([1, 1, rng.uniform(0.35, 0.8), rng.uniform(0.8, 1.25)])
    scan, labels = torso(100 + seed, spacing_mm=tuple(scale * np.array([5.0, 5.0, 6.0])))
    wanted, has_lesions = variant(array(labels)), rng.random() < 0.4
    for centre in rng.choice(np.argwhere(wanted), rng.integers(1, 6) * has_lesions):
        wanted[ball(centre, rng.uniform(5, 20))] = 7
    length = rng.choice([72, rng.integers(4, 16), rng.integers(16, 72)])
    part = slice(first := int(rng.choice([72 - length, rng.integers(73 - length)])), first + int(length))
    scan, wanted = scan[:, :, part], wanted[part]
    names = Labels.from_dataset({"labels": LABELS | ({"tumour": 7} if has_lesions else {})})
    boxes = [None, shipped_boxes(), boxes_of_labels(like(array(labels)[part], scan), names.organs)][rng.integers(3)]
    assert np.array_equal(run(model, wanted, boxes=boxes, atlases=[atlas], labels=names, scan=scan)[0], wanted)


@cache
def shipped_boxes():
    locate = compiled(Localizer.load())
    return lambda scan: {name: box for name, box in locate(scan).items() if name in LABELS}


@pytest.mark.parametrize("variant", [name for name, (_, organ) in VARIANTS.items() if organ])
def test_a_variant_is_found_and_marked_when_only_its_organ_is_asked_for(model, atlas, variant):
    change, organ = VARIANTS[variant]
    wanted = change(array(TRUTH))
    labels, record = run(model, wanted, boxes=BOXES, atlases=[atlas], organs=(organ,))
    assert np.array_equal(labels > 0, wanted == LABELS[organ])
    assert any(reason.startswith(organ) for reason in record["reasons"])


def test_a_crop_that_saves_nothing_does_not_grow_beyond_the_whole_scans_tiles(tmp_path):
    model = stock_model(tmp_path, patch=(48, 40, 48), spacing=(6.0, 6.0, 6.0))  # It labels everything.
    tiles = Predictor(model, step_size=0.8).run(SCAN).record["tiles"]
    assert tiles["computed"] <= tiles["without_crop"]
