"""The examples in the docstrings, on phantoms."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

from nnunet_fbp._support.files import write_json
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import scanned, torso

ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in ("nnunet_fbp", "atlas", "localizer")
    for path in sorted((ROOT / package).rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_examples_give_what_they_show(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan, labels = torso(0)
    write_volume(scan, tmp_path / "scans/phantom.nii.gz")
    write_volume(labels, tmp_path / "labels/phantom.nii.gz")
    write_json({"labels": LABELS}, tmp_path / "labels/dataset.json")
    given = {"scan": scan, "labels": labels, "labelled_scans": map(torso, range(1, 7))}
    given |= {"sharp_scan": scanned("edge-enhancing"), "soft_scan": scanned("hamming", 1)}
    given["same_scan_but_soft"] = scanned("hamming")
    result = doctest.testmod(import_module(name), extraglobs=given, verbose=False)
    assert (result.failed, result.attempted > 0) == (0, True)
