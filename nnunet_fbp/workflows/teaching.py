"""A teacher's labels for a site's scans, kept so that each is made once, and the patients among them to hold out."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import digest, files_digest, read_json, write_json
from nnunet_fbp.predict.inputs import InputScan
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.scans.archives import on_disk
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.volumes import write_volume

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 20  # of the patients


@dataclass(frozen=True)
class Lesson:
    """A scan with the teacher's labels, both as files.

    Attributes:
        patient: A digest that is the same for scans of one patient.
        reasons: Why the teacher's result is to be checked.
    """

    name: str
    patient: str
    channels: list[Path]
    labels: Path
    seconds: float
    reasons: list[str]


def student_labels(teacher: Predictor) -> dict[str, object]:
    """Return the part of a student's dataset.json that names its labels, which nnU-Net wants counted from 1."""
    labels, wanted = teacher.whole.labels, teacher.settings.organs
    if not labels.has_regions:
        return {"labels": {name: value for value, name in enumerate(["background", *wanted])}}
    if wanted != labels.organs:
        raise FBPError("A model with regions is distilled whole. Leave --organs out.")
    own = {name: value for name, value in teacher.whole.dataset["labels"].items() if name != "ignore"}
    return {"labels": own, "regions_class_order": list(labels.values)}


def lesson_of(case: Case, teacher: Predictor, folder: Path) -> Lesson:
    """Label a case into a folder, unless it is there already from the same files."""
    configuration = teacher.configuration
    stem = folder / digest([teacher.fingerprint, case.name, files_digest(case.paths)])
    channels = [Path(f"{stem}_{number:04}.nii.gz") for number in range(len(case.sources))]
    labels, note = Path(f"{stem}.nii.gz"), Path(f"{stem}.json")
    if not note.exists():
        scans, start = case.read(configuration.ct_channels), time.perf_counter()
        images = [scan.image for scan in scans]
        prediction = run_pipeline(lambda: InputScan(images, None, scans[0].remarks), lambda: teacher.loaded)
        seconds, table = time.perf_counter() - start, np.arange(max(configuration.labels.values) + 1, dtype=np.uint16)
        if not configuration.labels.has_regions:
            table[[value for (value,) in teacher.settings.organs.values()]] = range(1, len(teacher.settings.organs) + 1)
        images.append(Grid.of(images[0]).image(table[sitk.GetArrayViewFromImage(prediction.labels)]))
        for image, path in zip(images, [*channels, labels], strict=True):
            write_volume(image, path)
        write_json({"patient": _patient(case), "seconds": seconds, "reasons": prediction.reasons}, note)
    return Lesson(case.name, channels=channels, labels=labels, **read_json(note))


def _patient(case: Case) -> str:
    """Go by DICOM's patient, or else by the name up to its first number, as in p12_plain and p12_venous."""
    if case.is_dicom:
        from nnunet_fbp.scans.dicom.sources import patient_of

        with on_disk(case.sources[0]) as series:
            if patient := patient_of(series.paths[0]):
                return digest(patient)
    return digest(re.sub(r"(\d+).*", r"\1", case.name))


def held_out(lessons: Sequence[Lesson]) -> list[Lesson]:
    """Return the scans of a fifth of the patients. If all seem to be of one, each scan counts as a patient."""
    patients = Counter(lesson.patient for lesson in lessons)
    keys = [lesson.patient if len(patients) > 1 else digest(lesson.name) for lesson in lessons]
    count = min(max(1, round(_HELD_OUT_SHARE * len(set(keys)))), _MOST_HELD_OUT)
    chosen = sorted(set(keys), key=lambda key: (keys.count(key) > len(keys) / 2, key))[:count]
    return [lesson for lesson, key in zip(lessons, keys, strict=True) if key in chosen]
