"""Training a small, fast student on a slow teacher's labels for a site's own scans."""

import logging
import re
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean, median

import numpy as np
import SimpleITK as sitk
from tqdm import tqdm

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, digest, write_json
from nnunet_fbp.evaluation.metrics import dice
from nnunet_fbp.model.folder import Model, checkpoint_in
from nnunet_fbp.model.labels import same_name
from nnunet_fbp.model.parts import Description
from nnunet_fbp.predict.devices.choosing import find_device
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.predict.settings import STOCK_STEP
from nnunet_fbp.scans.cases import read_labels, volume_file
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import check_new_folder
from nnunet_fbp.workflows.teaching import Lesson, held_out, lesson_of, student_labels
from nnunet_fbp.workflows.workspace import Workspace

log = logging.getLogger(__name__)

_DATASET = "Dataset001_Student"
_SPACING_MM = 3.0
_SMALL_PATCH = 64**3  # A teacher with no larger patches is itself a fit start for a student.
_LEAST_SCORED_ML = 1.0


@dataclass(frozen=True)
class Distillation:
    """What came of it.

    Attributes:
        agreement: The student's mean Dice with the teacher for each organ, on the scans that were held out.
        teacher_s: The teacher's median seconds for one of those scans in memory, and `student_s` the student's.
        left_out: How many scans were not used, as the teacher's verdict was "check".
        start: Whose weights the student started from.
    """

    agreement: dict[str, float]
    teacher_s: float
    student_s: float
    trained_on: int
    held_out: int
    left_out: int
    start: str

    def describe(self) -> Iterator[str]:
        """Yield the figures in plain words."""
        yield f"The student started from {self.start}, and learnt from {self.trained_on} scans."
        yield f"Scans left out, as they are to be checked: {self.left_out}."
        yield f"Dice with the teacher on {self.held_out} scans of other patients:"
        scores = self.agreement | ({"mean": mean(self.agreement.values())} if self.agreement else {})
        yield from (f"  {name:32}{score:.3f}" for name, score in scores.items())
        yield f"A scan takes the teacher {self.teacher_s:.1f} s and the student {self.student_s:.1f} s."


def distill(
    model: Path | str,
    scans: Path | str,
    output: Path | str,
    *,
    minutes: float,
    organs: Sequence[str] = (),
    spacing_mm: float | None = None,
    series: Sequence[str] = (),
    device: str | None = None,
    failures: Failures | None = None,
) -> Distillation:
    """Label scans with a teacher, and train a student on them. The same call goes on after an interruption.

    Args:
        model: The teacher: anything that `Predictor` takes.
        scans: A folder of at least two scans. A fifth of the patients are held out, to score the student on.
        output: A new folder, which becomes the student's model folder. Until then, OUTPUT.partial holds the work.
        minutes: The time for planning and training. The teacher's labelling and the final scoring come on top.
        organs: Teaches only these.
        spacing_mm: The student's spacing, by default that of the weights that it starts from, or 3 mm.
        series: Keeps only DICOM series that match one of these.
        device: By default a CUDA GPU if there is one.
        failures: Collects the scans that cannot be read, which are otherwise an error once the student is trained.

    Returns:
        The agreement and the times, which the student's distillation.json holds too.

    Raises:
        FBPError: If the folder is not new, or fewer than two scans have the verdict "ok".
    """
    output, noted = Path(output).absolute(), Failures() if failures is None else failures
    if not 0 < minutes < float("inf"):
        raise FBPError(f"The minutes must be above 0, not {minutes:g}.")
    check_new_folder(output)
    teacher, work = _teacher(model, organs, device), output.with_name(f"{output.name}.partial")
    description = student_labels(teacher)
    if work.exists() and not (work / "lessons").is_dir():
        raise FBPError(f"{work} is in the way, as the work is kept there. Choose another name for the student.")
    cases = find_cases(scans, channels=len(teacher.configuration.channels), series=series, exclude=work)
    (work / "lessons").mkdir(parents=True, exist_ok=True)
    lessons = list(noted.each(cases, "Labelling", lambda case: lesson_of(case, teacher, work / "lessons")).values())
    for lesson in (lesson for lesson in lessons if lesson.reasons):
        log.warning("%s is left out: %s.", lesson.name, "; ".join(lesson.reasons))
    if len(sound := [lesson for lesson in lessons if not lesson.reasons]) < 2:
        raise FBPError(f'A student needs at least two scans whose verdict is "ok", and there are {len(sound)}.')
    unseen, device = held_out(sound), find_device(device)
    start, options = _options(teacher, minutes, spacing_mm, is_gpu=device != "cpu")
    trained = _train([own for own in sound if own not in unseen], description | {"fbp": options}, work, device)
    agreement, student_s = _score(Predictor(trained, device=device), unseen)
    counts = len(sound) - len(unseen), len(unseen), len(lessons) - len(sound)
    result = Distillation(agreement, median(lesson.seconds for lesson in unseen), student_s, *counts, start)
    _deliver(trained, result, work / "student", output)
    shutil.rmtree(work)
    if failures is None:
        noted.check()
    return result


def _teacher(model: Path | str, organs: Sequence[str], device: str | None) -> Predictor:
    """Return a model at its best: adapted if it knows its kernel, mirrored if it may be, and on close tiles."""
    is_single = Description.find(model) is None
    best: Json = {"step_size": STOCK_STEP} if is_single else {}
    if is_single and (profile := Model.open(model).profile) and profile.groups:
        best["adapt"] = True
    teacher = Predictor(model, organs=organs, device=device, tta=True, show_progress=True, **best)
    teacher.check_previous_stage(None)
    return teacher


def _options(teacher: Predictor, minutes: float, spacing_mm: float | None, *, is_gpu: bool) -> tuple[str, Json]:
    """Return whose weights fit the student, and the options of FBPPlanner."""
    configuration, wanted = teacher.configuration, teacher.settings.organs
    options = {"adaptation": "none", "augmentation": "strong", "seed": 0, "batch_size": 8 if is_gpu else 2}
    options |= {"minutes": minutes, "epochs": int(np.clip(2 * minutes, 4, 100))}
    is_small = len(configuration.patch_size) == 3 and np.prod(configuration.patch_size) <= _SMALL_PATCH
    known = sum(bool(same_name(name, Model.open("starter").configuration.labels.organs)) for name in wanted)
    tuning = {"learning_rate": 2e-3 if is_gpu else 3e-4}
    if spacing_mm is None and is_small and teacher.model.profile and not teacher.whole.description:
        return "the teacher's weights", options | tuning | {"base_model": str(teacher.model.folder.resolve())}
    if spacing_mm is None and len(configuration.channels) == 1 and known >= len(wanted) / 2:
        return "the starter's weights", options | tuning | {"base_model": "starter"}
    return "random weights", options | {"spacing_mm": spacing_mm or _SPACING_MM}


def _train(lessons: Sequence[Lesson], description: Json, work: Path, device: str) -> Path:
    """Return the trained model's folder. Other scans or options get a training of their own."""
    workspace = Workspace(work / digest([description, [lesson.labels.name for lesson in lessons]]))
    files = {
        own.labels.name[:-7]: {"images": list(map(str, own.channels)), "label": str(own.labels)} for own in lessons
    }
    names = {str(number): "CT" if number == 0 else "other" for number in range(len(lessons[0].channels))}
    fixed = {"channel_names": names, "file_ending": ".nii.gz", "numTraining": len(files), "dataset": files}
    write_json(description | fixed, workspace.folder / "raw" / _DATASET / "dataset.json")
    model, command = (
        workspace.model(_DATASET, "FBPPlans"),
        (sys.executable, "-m", "nnunet_fbp.plugin.training.standalone"),
    )
    if not checkpoint_in(model / "fold_0"):
        with (
            ThreadPoolExecutor(1) as beside,
            tqdm(desc="Training", total=description["fbp"]["epochs"], unit="epoch") as bar,
        ):
            training = beside.submit(workspace.run, *command, device)
            while wait([training], 1).not_done:
                logs = "".join(path.read_text() for path in sorted(model.glob("fold_0/training_log_*")))
                bar.update(max(map(int, ["0", *re.findall(r"Epoch (\d+)", logs)])) - bar.n)
            training.result()
            bar.update(description["fbp"]["epochs"] - bar.n)
    return model


def _score(student: Predictor, lessons: Sequence[Lesson]) -> tuple[dict[str, float], float]:
    scores, seconds = defaultdict(list), []
    student.loaded.networks[0].open()
    for lesson in lessons:
        channels, start = [volume_file(path).read().image for path in lesson.channels], time.perf_counter()
        found = sitk.GetArrayFromImage(student.predict(channels))
        seconds.append(time.perf_counter() - start)
        taught = sitk.GetArrayFromImage(read_labels(lesson.labels).image)
        for name, values in student.settings.organs.items():
            masks = np.isin(found, values), np.isin(taught, values)
            if max(map(np.count_nonzero, masks)) * np.prod(channels[0].GetSpacing()) >= 1000 * _LEAST_SCORED_ML:
                scores[name].append(dice(*masks))
    return {name: round(mean(scores[name]), 4) for name in student.settings.organs if name in scores}, median(seconds)


def _deliver(trained: Path, result: Distillation, draft: Path, output: Path) -> None:
    shutil.copytree(
        trained, draft, ignore=shutil.ignore_patterns("*_best.*", "*.txt", "debug.json"), dirs_exist_ok=True
    )
    write_json({"format": "nnunet-fbp-distillation", "version": 1} | asdict(result), draft / "distillation.json")
    if output.exists():
        output.rmdir()
    draft.rename(output)
