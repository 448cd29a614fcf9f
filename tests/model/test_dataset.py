import pytest

from nnunet_fbp._support.files import read_json, write_json
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.workflows.localizer import boxed_scans


@pytest.mark.parametrize("name", ["1", "Dataset001_A"])
def test_a_folder_in_the_working_directory_does_not_shadow_a_dataset(dataset, tmp_path, monkeypatch, name):
    monkeypatch.setenv("nnUNet_raw", str(dataset.parent))
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    assert len(boxed_scans(name)) == 5
    own = read_json(dataset / "dataset.json") | {"name": "the other"}
    write_json(own, tmp_path / name / "dataset.json")
    assert Dataset.open(name).folder == Dataset.named(name).folder == dataset
    assert Dataset.open(f"./{name}").description == own
