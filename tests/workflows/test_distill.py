import json
from dataclasses import replace
from pathlib import Path

import pytest

import nnunet_fbp
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.workflows import distill as module
from nnunet_fbp.workflows import teaching
from nnunet_fbp.workflows.teaching import Lesson, held_out
from tests.support.bodies import torso
from tests.support.dicom import write_series
from tests.support.models import stock_model


def test_a_student_is_trained_after_an_interruption_without_scans_to_check_and_names_no_path(tmp_path, monkeypatch):
    labels = {"background": 0, "first": 1, "second": 2}
    teacher = stock_model(tmp_path / "teacher", labels=labels, spacing=(9.0,) * 3, reader="SimpleITKIOWithReorient")
    for number, name in enumerate(["secret1_plain", "secret1_venous", "secret2", "secret3"]):
        write_volume(torso(number, (24, 32, 32))[0], tmp_path / f"scans/{name}.nii.gz")
    write_series(tmp_path / "scans/slab", [0, 3, 6, 9], PatientID="Secret")
    labelled, run = [], teaching.run_pipeline

    def judged(read, load):
        """A random network is sure of nothing, so the slab alone is to be checked."""
        labelled.append(prediction := run(read, load))
        return replace(
            prediction, record=prediction.record | {"reasons": ["odd"] * (prediction.labels.GetDepth() == 4)}
        )

    monkeypatch.setattr(teaching, "run_pipeline", judged)
    given = teacher, tmp_path / "scans", tmp_path / "student"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "_train", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        nnunet_fbp.distill(*given, minutes=0.05, organs=["second"], spacing_mm=9)
    result = nnunet_fbp.distill(*given, minutes=0.05, organs=["second"], spacing_mm=9)
    assert (len(labelled), result.left_out, result.trained_on + result.held_out) == (5, 1, 4)
    student = nnunet_fbp.Predictor(tmp_path / "student")
    assert (student.settings.organs, len(student.atlases), list(result.agreement)) == ({"second": (1,)}, 1, ["second"])
    assert json.loads((tmp_path / "student/distillation.json").read_text())["agreement"] == result.agreement
    files = [path.read_bytes() for path in (tmp_path / "student").rglob("*") if path.is_file()]
    assert not any(word in content for content in files for word in (b"ecret", str(tmp_path).encode()))
    assert not (tmp_path / "student.partial").exists()
    with pytest.raises(nnunet_fbp.FBPError, match="not empty"):
        nnunet_fbp.distill(*given, minutes=1)


@pytest.mark.parametrize("patients", ["aab", "abbbbbb", "aaaa", "abcdefghij", "aabbccddeeffgghhiijj"])
def test_whole_patients_are_held_out_and_most_scans_are_not(patients):
    lessons = [Lesson(str(number), patient, [], Path(), 0, []) for number, patient in enumerate(patients)]
    unseen = held_out(lessons)
    assert 0 < len(unseen) <= len(lessons) / 3
    if len(set(patients)) > 1:
        assert not {own.patient for own in unseen} & {own.patient for own in lessons if own not in unseen}
