import json
from dataclasses import replace

import pytest

import nnunet_fbp
from nnunet_fbp import FBPError, Profile
from nnunet_fbp.adaptation.decision import Target
from nnunet_fbp.adaptation.measuring import measure_scan
from tests.support.bodies import scanned


def test_a_saved_profile_is_small_and_acts_as_its_scans(tmp_path):
    profile = nnunet_fbp.profile(scanned("hamming"))
    profile.save(tmp_path / "site.json")
    assert (tmp_path / "site.json").stat().st_size < 3000
    assert nnunet_fbp.profile(tmp_path / "site.json") == profile
    assert min(profile.groups[0].kernel.spectrum.error) > 0


def test_mixed_kernels_are_grouped_in_any_order_and_pooling_lowers_the_error():
    scans = [scanned("hamming", 0), scanned("ram-lak", 0), scanned("hamming", 1)]
    profile = nnunet_fbp.profile(scans)
    assert [group.scans for group in profile.groups] == [2, 1]
    assert nnunet_fbp.profile(scans[::-1]) == profile
    assert profile.pooled(measure_scan(scans[2])) == profile.groups[0].kernel
    alone = [sum(measure_scan(scan).kernel.spectrum.error) for scan in scans[::2]]
    assert sum(profile.groups[0].kernel.spectrum.error) < max(alone)


def test_kernel_names_part_groups_but_cannot_join_what_differs():
    a, b, c = (measure_scan(scanned(kernel, seed)) for kernel, seed in (("hamming", 0), ("hamming", 1), ("ram-lak", 0)))
    assert len(Profile.of([replace(a, kernel_name="B30f"), replace(b, kernel_name="B31f")]).groups) == 2
    assert len(Profile.of([replace(a, kernel_name="B30f"), replace(c, kernel_name="B30f")]).groups) == 2


def test_a_scan_inside_the_range_is_untouched_and_one_outside_goes_to_the_nearest_edge():
    trained = nnunet_fbp.profile([scanned("hamming"), scanned("ram-lak")])
    assert Target(trained).fit(measure_scan(scanned("shepp-logan", 1))).filter is None
    outside = scanned("edge-enhancing", 1)
    assert (
        Target(trained).fit(measure_scan(outside)).filter.sigma_mm
        == nnunet_fbp.compare(outside, scanned("ram-lak")).sigma_mm
    )


def test_a_slice_thickness_outside_the_range_is_flagged():
    trained = nnunet_fbp.profile(scanned("hamming"))
    assert Target(trained).fit(measure_scan(scanned("hamming", 1))).flags == ()
    assert "8 mm slices" in Target(trained).fit(measure_scan(scanned("hamming", 1, thickness_mm=8.0))).flags[0]


def test_the_built_in_reference_is_soft():
    assert nnunet_fbp.compare(scanned("edge-enhancing"), "soft").sigma_mm > 0.4


@pytest.mark.parametrize(
    ("change", "named"),
    [({"version": 3}, "version"), ({"grups": []}, "grups"), ({"thickness_mm": [1, "thick"]}, "thickness_mm.1")],
)
def test_a_mistyped_profile_names_the_key(tmp_path, change, named):
    (tmp_path / "p.json").write_text(json.dumps(Profile.soft().model_dump() | change))
    with pytest.raises(FBPError, match=named):
        Profile.load(tmp_path / "p.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "p.JSON").write_text(Profile.soft().model_dump_json(indent=1), encoding, newline="\r\n")
    assert nnunet_fbp.profile(tmp_path / "p.JSON") == Profile.soft()
