import json

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from localizer import Design, Localizer, LocalizerError, OrganBox, training
from localizer.augmentation import draw_sample
from localizer.boxes import boxes_of_labels, read_boxes
from localizer.decoding import longest_run
from localizer.inputs import View, channels
from localizer.model import SHIPPED
from localizer.network import TripleBranch
from localizer.training import Example, Recipe, mean_iou, train
from tests.support.bodies import array, image, torso

TINY = Design(shape_zyx=(24, 16, 24), field_mm=(480, 288, 384), most_channels=16)
ORGANS = {"liver": (3,), "lungs": (1, 2)}


def examples(seeds):
    return [Example.of(scan, boxes_of_labels(labels, ORGANS), TINY) for scan, labels in map(torso, seeds)]


def test_the_longest_run_has_walls_between_voxels():
    assert longest_run(np.array([0.9, 0, 0.25, 0.75, 1, 1, 0.5, 0])) == pytest.approx((3.0, 6.5, 2.75 / 3))
    assert longest_run(np.full(5, 0.4)) is None


def test_the_papers_network_has_the_published_shape():
    with torch.device("meta"):
        network = TripleBranch(Design.paper(), 11)
        assert network(torch.empty(1, 3, 512, 256, 256)).shape == (1, 11, 1024)
    convolutions = [
        [m for m in part if isinstance(m, torch.nn.Conv3d)] for part in (network.backbones[0], *network.branches)
    ]
    assert [(c.out_channels, c.kernel_size[0]) for c in convolutions[0]] == [
        (96, 11),
        (256, 5),
        (384, 3),
        (384, 3),
        (256, 3),
    ]
    assert [(c.out_channels, c.kernel_size) for c in convolutions[3][:4]] == [
        *((256, (9, 5, 1)), (128, (9, 5, 1)), (64, (9, 5, 1)), (32, (8, 4, 1)))
    ]


@pytest.mark.parametrize("backbone", ["alexnet", "vgg16", "resnet34"])
@pytest.mark.parametrize(
    ("stride", "collapse", "shared"), [(4, "maximum", True), (8, "convolution", False), (16, "convolution", True)]
)
def test_every_design_gives_a_curve_along_each_axis(backbone, stride, collapse, shared):
    design = Design(
        shape_zyx=(48, 16, 32), backbone=backbone, stride=stride, collapse=collapse, shared=shared, most_channels=4
    )
    assert TripleBranch(design, 2).eval()(torch.zeros(1, *design.input_shape)).shape == (1, 2, 96)


@pytest.mark.parametrize("edges", ["sobel", "log", "canny"])
def test_the_channels_are_the_papers_and_edges_lie_on_edges(edges):
    hu = np.full((12, 12, 24), -1000, np.float32)
    hu[..., 12:] = 100
    intensity, density, edge = channels(hu, Design(edges=edges))
    assert (intensity[0, 0, -1], density[0, 0, -1], density[0, 0, 0]) == pytest.approx((1100 / 2600, 1, 0), abs=1e-6)
    assert edge[6, 6, 10:14].max() > 0.2 > 10 * edge[6, 6, [2, 21]].max()


@pytest.mark.parametrize("kind", ["none", "paper", "strong"])
@pytest.mark.parametrize("seed", range(4))
def test_boxes_follow_the_augmentation(kind, seed):
    z, y, x = np.ogrid[:60, :48, :64]
    ball = ((z - 28) / 12) ** 2 + ((y - 20) / 7) ** 2 + ((x - 40) / 10) ** 2 < 1
    scan, design = image(np.where(ball, 1000, -1000).astype(np.int16), (6.0, 6.0, 6.5)), Design(least_width_mm=None)
    example = Example.of(scan, boxes_of_labels(image(ball.astype(np.uint8), scan.GetSpacing()), {"ball": (1,)}), design)
    sample = draw_sample(example.view, example.corners(["ball", "absent"]), design, kind, np.random.default_rng(seed))
    index = np.argwhere(sample.hu > 0)
    assert sample.corners[0] == pytest.approx(np.array([index.min(0), index.max(0) + 1]), abs=1.2)
    assert not sample.corners[1].any()


@pytest.mark.parametrize("field_mm", [(200, 288, 384), None], ids=["windows", "stretched"])
@pytest.mark.parametrize("code", ["LPS", "SAR"])
def test_true_curves_give_the_true_box_for_any_length_and_orientation(field_mm, code):
    values = np.full((300, 90, 110), -1000, np.int16)
    values[:, 20:80, 10:90], values[120:150, 30:50, 40:70] = 0, 1500
    scan = image(values, (3.0, 3.0, 4.0), (-50.0, 20.0, 700.0))

    def run(window):
        bright = window[0] > 0.67
        return np.concatenate([bright.any((1, 2)), bright.any((0, 2)), bright.any((0, 1))])[None] * 20.0 - 10

    design = Design(shape_zyx=(40 if field_mm else 240, 48, 64), field_mm=field_mm)
    [found] = Localizer(design, ("block",), {}).locate(sitk.DICOMOrient(scan, code), run).values()
    assert found.corners_mm == pytest.approx(OrganBox.of_voxels(scan, (40, 30, 120), (30, 20, 30)).corners_mm, abs=4)
    assert (array(found.crop(scan)) == 1500).mean() > 0.75


def test_training_learns_and_an_organ_out_of_view_gets_no_box():
    localizer = Localizer.from_bytes(train(examples(range(4)), TINY, Recipe(steps=300, learning_rate=8e-3)).to_bytes())
    assert mean_iou(localizer, examples([20, 21])) > 0.55
    assert "lungs" not in localizer.locate(torso(20)[0][:, :, :36])


def test_a_resumed_run_ends_as_an_unbroken_one_and_another_run_is_refused(tmp_path, monkeypatch):
    cases, recipe, checkpoint = examples([0]), Recipe(steps=4), tmp_path / "run.resume"
    monkeypatch.setattr(training, "_CHECK_EVERY", 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(training, "mean_iou", lambda *_: 1 / 0)
        train(cases, TINY, recipe, validation=cases, checkpoint=checkpoint)
    assert torch.load(checkpoint)["step"] == 2
    with pytest.raises(LocalizerError, match="other data or options"):
        train(examples([1]), TINY, recipe, checkpoint=checkpoint)
    assert train(cases, TINY, recipe, checkpoint=checkpoint).to_bytes() == train(cases, TINY, recipe).to_bytes()


@pytest.mark.parametrize(
    ("box", "named"),
    [
        ({"min_mm": [0, 0, 0], "maxmm": [1, 1, 1]}, "liver.maxmm"),
        ({"min_mm": [0, 0, "x"], "max_mm": [1, 1, 1]}, "liver.min_mm.2"),
        ({"min_mm": [2, 0, 0], "max_mm": [1, 1, 1]}, "below max_mm"),
    ],
)
def test_a_mistyped_box_file_names_the_key(tmp_path, box, named):
    (tmp_path / "boxes.json").write_text(json.dumps({"liver": box}))
    with pytest.raises(LocalizerError, match=named):
        read_boxes(tmp_path / "boxes.json")


def test_a_box_outside_its_scan_and_a_damaged_file_are_refused():
    with pytest.raises(LocalizerError, match="LPS"):
        Example.of(torso(0)[0], {"liver": OrganBox(min_mm=(-90, -90, 0), max_mm=(-10, -10, 50))}, TINY)
    with pytest.raises(LocalizerError, match="not a localizer"):
        Localizer.from_bytes(SHIPPED.read_bytes()[:-9])


def test_the_shipped_weights_are_small_and_box_nothing_in_air():
    assert SHIPPED.stat().st_size < 10e6
    assert len(Localizer.load().organs) == 11
    assert (
        Localizer.load().locate_in(View.of(image(np.full((40, 40, 40), -1000, np.int16), (8.0,) * 3), Design())) == {}
    )


def test_the_shipped_weights_box_a_real_chest(data):
    found = Localizer.load().locate(sitk.ReadImage(data / "pairs/ge/sharp.nii.gz"))
    truth = boxes_of_labels(sitk.ReadImage(data / "pairs/ge/labels.nii.gz"), {"lung_left": (1,), "lung_right": (2,)})
    assert min(box.iou(found[name]) for name, box in truth.items()) > 0.6
    assert not {"bladder", "femoral_head_left", "femoral_head_right"} & found.keys()


@pytest.mark.parametrize("scale", [0.45, 0.7])
def test_a_small_body_is_magnified_and_so_gets_its_boxes_to_scale(scale):
    scan = torso(0)[0]
    views = []
    for own in (0.8, scale):
        small = image(array(scan), tuple(own * mm for mm in scan.GetSpacing()))
        views.append(View.of(small, Design()))
    assert views[1].spacing_mm / views[0].spacing_mm == pytest.approx(scale / 0.8, rel=0.06)
    assert views[1].hu.shape == pytest.approx(views[0].hu.shape, rel=0.06)
