"""Fixtures for running commands."""

import pytest
from matplotlib.image import imread

from nnunet_fbp.cli.main import main
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from nnunet_fbp.workflows.workspace import Workspace
from tests.support.bodies import scanned, torso


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, and return what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        assert main([*line.split(), *more]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


@pytest.fixture
def sites(tmp_path):
    for name, kernel, seed in (
        ("a/0", "edge-enhancing", 0),
        ("a/1", "edge-enhancing", 1),
        ("a/2", "hamming", 0),
        ("b", "hamming", 1),
    ):
        write_volume(scanned(kernel, seed), tmp_path / f"{name}.nii.gz")


@pytest.fixture
def dataset(tmp_path):
    return Workspace(tmp_path).write_dataset("Dataset001_A", {f"case{i}": torso(i) for i in range(5)}, LABELS, {})


def is_picture(path):
    return imread(path)[..., :3].std() > 0.1
