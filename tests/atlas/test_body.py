import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from atlas import Body, body_mask
from atlas.registration import register
from atlas.space import transformed
from nnunet_fbp.evaluation.metrics import dice
from tests.support.bodies import array, like, torso

SCAN, LABELS = torso(20, (72, 160, 160), (3.0, 3.0, 6.0))
BODY = array(SCAN) > -950


def test_open_lungs_are_in_and_a_table_that_touches_is_out():
    values = array(SCAN)
    back = np.flatnonzero(BODY.any((0, 2)))[-1]
    values[:, back + 1 : back + 3, 10:150], values[:, back + 3 : back + 14, 10:150] = 300, -920
    values[:, back + 14 : back + 16, 10:150] = 300
    mask = array(body_mask(like(values, SCAN))) > 0
    assert mask[array(LABELS) > 0].all()
    assert not mask[:, back + 4 :].any()
    assert dice(mask, BODY) > 0.95


def test_arms_are_in_and_the_gap_to_them_is_out():
    values = array(SCAN)
    values[:, 70:90, 2:16] = 40
    mask = array(body_mask(like(values, SCAN))) > 0
    assert mask[:, 80, 8].all()
    assert not mask[:30, 80, 20].any()
    values[10:, :, :18] = -1000  # Only a hand is in view.
    assert array(body_mask(like(values, SCAN)))[:10, 80, 8].all()


def test_a_lung_cut_by_the_field_of_view_is_in():
    scan, labels = SCAN[55:105], LABELS[55:105]
    assert (array(body_mask(scan)) > 0)[array(labels) > 0].mean() > 0.99


@pytest.mark.parametrize("part", [slice(None), slice(40, None), slice(10, 55)], ids=["whole", "chest", "abdomen"])
@pytest.mark.parametrize("seed", range(3))
def test_a_known_map_is_recovered_from_any_length_of_body(part, seed):
    rng, scan = np.random.default_rng(seed), SCAN[:, :, :]
    scale, shift = rng.uniform(0.88, 1.12, 3), rng.uniform(-300, 300, 3)
    scan.SetSpacing(SCAN.GetSpacing() * scale)
    scan.SetOrigin(shift)
    body, template = Body.of(sitk.DICOMOrient(scan[:, :, part], "RSA")), Body.of(SCAN).shades
    result = register(body, template)
    point = np.array(ndimage.center_of_mass(array(LABELS)[part] > 0)[::-1]) + [0, 0, part.start or 0]
    point *= SCAN.GetSpacing()
    assert result.failure is None
    assert transformed(result.to_template, point * scale + shift) == pytest.approx(point, abs=10)
    assert np.array_equal(register(body, template).to_template, result.to_template)


@pytest.mark.parametrize("kind", ["slab", "cylinder", "blotches", "air"])
def test_what_cannot_be_placed_fails(kind):
    blotches = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=BODY.shape), 4)
    scans = {
        "slab": SCAN[:, :, 30:34],
        "cylinder": like(np.repeat(array(SCAN)[:1], 72, 0), SCAN)[:, :, :12],
        "blotches": like(np.where(blotches > 0, 40, -900).astype(np.int16), SCAN),
        "air": SCAN * 0 - 1000,
    }
    tall = like(np.concatenate([np.repeat(array(SCAN)[:1], 50, 0), array(SCAN)]), SCAN)
    assert register(Body.of(scans[kind]), Body.of(tall).shades).failure
