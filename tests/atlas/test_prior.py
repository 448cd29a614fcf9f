import io
import json

import numpy as np
import pytest

from atlas import Atlas, AtlasError, Prior, Review, build_atlas
from atlas.space import affine_of
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import array, image, like, torso
from tests.support.variants import VARIANTS, ball

SCAN, TRUTH = torso(20)
LEFT, RIGHT = LABELS["kidney_left"], LABELS["kidney_right"]


@pytest.fixture(scope="module")
def prior(atlas):
    return Prior.of(SCAN, [atlas])


def reviewed(prior, values):
    result, review = prior.review(like(values, TRUTH))
    return array(result), review


@pytest.mark.parametrize("part", [slice(None), slice(40, None), slice(8, 54)], ids=["whole", "chest", "abdomen"])
@pytest.mark.parametrize("seed", range(20, 23))
def test_true_labels_pass_untouched(atlas, seed, part):
    scan, labels = (image[:, :, part] for image in torso(seed))
    prior = Prior.of(scan, [atlas])
    assert prior.skip_reason is None
    assert np.array_equal(array(prior.review(labels)[0]), array(labels))


def test_strays_go_and_leave_no_hole_in_another_organ(prior):
    values = array(TRUTH)
    values[2:5, 40:43, 46:49], values[58:61, 45:48, 60:63] = LABELS["liver"], LEFT
    result, review = reviewed(prior, values)
    assert np.array_equal(result, array(TRUTH))
    assert review.removed_ml == pytest.approx({"liver": 27 * 0.15, "kidney_left": 27 * 0.15})


def test_an_anchored_organ_is_kept_whole_far_beyond_its_region(prior):
    values = array(TRUTH)
    values[:36, 42:46, 38:42] = LABELS["liver"]
    assert np.array_equal(reviewed(prior, values)[0], values)


def test_two_organs_that_have_each_others_names_are_swapped_and_marked(prior):
    truth = array(TRUTH)
    result, review = reviewed(prior, np.uint8([0, 1, 2, 3, 4, RIGHT, LEFT])[truth])
    assert np.array_equal(result, truth)
    assert not review.removed_ml
    assert review.flags == ["kidney_left and kidney_right lay in each other's place, and their names were swapped"]


def test_a_piece_in_its_partners_place_goes_to_the_partner(prior):
    truth = array(TRUTH)
    values = truth.copy()
    values[truth == RIGHT] = LEFT
    values[58:61, 45:48, 32:35] = LABELS["lung_left"]
    assert np.array_equal(reviewed(prior, values)[0], truth)


def with_labels(change, extra, count=8):
    """An atlas of phantoms whose labels were changed."""
    phantoms = enumerate(map(torso, range(count)))
    cases = [(scan, like(change(array(labels), seed), labels)) for seed, (scan, labels) in phantoms]
    return build_atlas(cases, LABELS | extra)


@pytest.mark.parametrize("border", [26, 32, 44, 52])
def test_the_boundary_between_lobes_that_touch_is_never_moved(border):
    def lobes(values, border):
        values[:, :, border:][values[:, :, border:] == LABELS["liver"]] = 7
        return values

    names = {name: value for name, value in LABELS.items() if name != "liver"} | {"lobe_right": 3, "lobe_left": 7}
    atlas = build_atlas(
        [(scan, like(lobes(array(labels), 38), labels)) for scan, labels in map(torso, range(4))], names
    )
    assert {organ.partner for organ in atlas.steady} >= {3, 7}
    values = lobes(array(TRUTH), border)
    assert np.array_equal(reviewed(Prior.of(SCAN, [atlas]), values)[0], values)


def with_tumours(values, seed, count=1):
    rng, liver = np.random.default_rng(seed), np.argwhere(values == LABELS["liver"])
    for centre in rng.choice(liver, count):
        values[ball(centre, rng.uniform(8, 22))] = 7
    return values


def test_tumours_get_no_limit_whatever_their_name_and_in_atlases_that_gave_them_one(monkeypatch):
    assert with_labels(with_tumours, {"class 7": 7}, 12).unlimited == {"class 7": 7}
    monkeypatch.setattr("atlas.building.is_steady", lambda *_: True)
    monkeypatch.setattr("atlas.building._MOST_SPREAD", np.inf)
    monkeypatch.setattr("atlas.building._LEAST_PRESENCE", 0)
    monkeypatch.setattr("atlas.building._LEAST_CONTAINMENT", 0)
    stored = Atlas.from_bytes(with_labels(with_tumours, {"class 7": 7}, 12).to_bytes())
    assert {organ.value for organ in stored.organs} - {organ.value for organ in stored.steady} == {7}
    values = with_tumours(array(TRUTH), 99, count=6)
    assert np.array_equal(reviewed(Prior.of(SCAN, [stored]), values)[0], values)


@pytest.mark.parametrize(("variant", "organ"), [(name, organ) for name, (_, organ) in VARIANTS.items() if organ])
def test_variants_are_kept_and_marked(prior, variant, organ):
    values = VARIANTS[variant][0](array(TRUTH))
    result, review = reviewed(prior, values)
    assert np.array_equal(result, values)
    assert any(flag.startswith(organ) for flag in review.flags)


def test_nothing_is_changed_if_the_organs_contradict_the_registration(prior):
    values = array(TRUTH)[::-1].copy()
    values[2:4, 44:48, 44:48] = LABELS["spleen"]
    result, review = reviewed(prior, values)
    assert np.array_equal(result, values)
    assert "do not lie where" in review.skip_reason


def test_a_graft_that_the_network_doubts_is_a_stray(prior):
    values = VARIANTS["graft beside small kidneys"][0](array(TRUTH))
    expected = np.count_nonzero(values) - np.count_nonzero(array(TRUTH) == LEFT)
    prior.review_array(values, affine_of(TRUTH), Review(), lambda p: 0.6 if p.value == LEFT and p.volume_ml > 80 else 1)
    assert np.count_nonzero(values) == expected


def test_fragments_of_a_kidney_that_is_missing_from_its_place_are_kept(prior):
    values = array(TRUTH)
    tenth = np.count_nonzero(values == LEFT) // 10
    values[values == LEFT] = 0
    for value, columns in ((LEFT, slice(40, 44)), (RIGHT, slice(44, 48))):
        values[2:10, 40 : 40 + tenth // 32 + 1, columns] = value
    expected, review = values.copy(), Review()
    prior.review_array(values, affine_of(TRUTH), review, lambda piece: 0.6 if piece.box[0].stop <= 10 else 1)
    assert np.array_equal(values, expected)
    assert len(review.flags) == 2


def test_a_skipped_prior_changes_nothing(atlas):
    prior, values = Prior.of(SCAN[:, :, :3], [atlas]), np.ones((3, 96, 96), np.uint8)
    assert prior.skip_reason
    assert np.array_equal(array(prior.review(like(values, SCAN))[0]), values)


def test_lesions_get_no_limit_and_short_scans_do_not_thin_the_frequency():
    cases = []
    for seed in range(8):
        scan, labels = torso(seed)
        values, z, x = array(labels), 4 + 8 * seed, 30 + 30 * (seed % 2)
        values[z : z + 3, 46:49, x : x + 3] = 9
        values[2:10, 42:52, 24:33] = values[2:10, 42:52, 63:72] = 10
        part = slice(None) if seed < 4 else slice(38, None)
        cases.append((scan[:, :, part], like(values, labels)[:, :, part]))
    atlas = build_atlas(cases, LABELS | {"lesion": 9, "hips": 10})
    assert atlas.unlimited == {"lesion": 9}
    assert [organ.name for organ in atlas.organs if organ.scattered] == ["hips"]
    assert atlas.maps[[organ.name for organ in atlas.organs].index("kidney_left")].max() > 240
    values = array(TRUTH)
    values[1, 48, 48] = 9
    assert np.array_equal(reviewed(Prior.of(SCAN, [atlas]), values)[0], values)


def test_too_few_scans_are_refused():
    with pytest.raises(AtlasError, match="at least 3"):
        build_atlas([torso(0)], LABELS)


def test_the_file_holds_all_and_names_its_faults(atlas):
    copy = Atlas.from_bytes(content := atlas.to_bytes())
    assert (copy.organs, copy.template.GetOrigin()) == (atlas.organs, atlas.template.GetOrigin())
    assert np.array_equal(copy.maps, atlas.maps)
    assert np.array_equal(array(copy.template), array(atlas.template))
    with pytest.raises(AtlasError, match="damaged"):
        Atlas.from_bytes(content[:-100])
    parts = dict(np.load(io.BytesIO(content)))
    for change, named in (({"version": 2}, "version"), ({"scanz": 1}, "scanz")):
        np.savez(buffer := io.BytesIO(), **parts | {"header": json.dumps(json.loads(str(parts["header"])) | change)})
        with pytest.raises(AtlasError, match=named):
            Atlas.from_bytes(buffer.getvalue())


@pytest.mark.parametrize("seed", [20, 21, 22])
def test_legs_far_beyond_the_template_do_not_move_the_torso(atlas, seed, capfd):
    scan, _ = torso(seed)
    y, x = np.ogrid[-48:48, -48:48]
    legs = np.broadcast_to(np.where(np.hypot(y, abs(x) - 17) < 15, 30, -1000), (250, 96, 96))
    longer = image(np.concatenate([legs, array(scan)]).astype(np.int16), scan.GetSpacing())
    longer.SetOrigin(scan.TransformIndexToPhysicalPoint((0, 0, -250)))
    alone, with_legs = (Prior.of(body, [atlas]).registrations[0] for body in (scan, longer))
    centre = [*scan.TransformIndexToPhysicalPoint((48, 48, 36)), 1]
    assert with_legs.failure is None
    assert with_legs.to_template @ centre == pytest.approx(alone.to_template @ centre, abs=12)
    assert not capfd.readouterr().err


def test_torsos_joined_end_to_end_are_not_taken_for_one(atlas):
    scan, _ = torso(20)
    joined = image(np.tile(array(scan), (7, 1, 1)), scan.GetSpacing())
    assert "more than one person" in Prior.of(joined, [atlas]).skip_reason
