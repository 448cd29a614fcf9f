import pytest
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints

from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from nnunet_fbp.simulation.scanner import Protocol
from nnunet_fbp.simulation.sites import scan_phantom
from nnunet_fbp.workflows.workspace import Workspace
from tests.support.bodies import scanned
from tests.support.sites import Site

OPTIONS = {"epochs": 2, "steps_per_epoch": 3, "patch_size": 16, "features": 4, "spacing_mm": 3.0, "seed": 0}


@pytest.fixture(scope="session")
def make_dataset():
    """Return a function that writes four sharp training scans, a soft one and a soft target."""
    kernels = ["edge-enhancing"] * 3 + ["ram-lak", "hamming"]
    cases = {
        f"secret{i}": scan_phantom(Protocol(k, 3e4), (16, 128, 128), (1.0, 1.0, 6.0), i) for i, k in enumerate(kernels)
    }

    def make(folder, **options):
        workspace = Workspace(folder)
        raw = workspace.write_dataset("Dataset001_Test", cases, LABELS, OPTIONS | options)
        write_volume(scanned("hamming", pixel_mm=1.0), raw / "imagesTs/target_0000.nii.gz")
        return workspace

    return make


@pytest.fixture
def site(tmp_path, monkeypatch, make_dataset):
    for key, value in make_dataset(tmp_path).environment.items():
        monkeypatch.setenv(key, value)
    extract_fingerprints([1], "FBPFingerprintExtractor")
    return Site(tmp_path)
