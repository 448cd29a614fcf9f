"""Predicting a folder of scans, so that no failure or interruption costs more than the scans in hand."""

import logging
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from nnunet_fbp._support.batch import Failure, Failures, attempts, progress
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import read_json, remove_partials, write_json
from nnunet_fbp.adaptation.decision import decide
from nnunet_fbp.adaptation.measuring import measure
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.predict.cluster import run_on_cluster
from nnunet_fbp.predict.job import Job
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.predict.record import Record, read_record
from nnunet_fbp.predict.summary import write_summary
from nnunet_fbp.scans.cases import find_cases, warn_once
from nnunet_fbp.scans.outputs import ResultFiles, check_no_overwrite
from nnunet_fbp.scans.volumes import ending_of

log = logging.getLogger(__name__)

_SCANS_AT_ONCE = 2  # One is read and prepared while the other has the network.


@dataclass(frozen=True)
class FolderResult:
    """The record of each case that is done and why each other one failed, by name. A dry run has only its `plan`."""

    records: dict[str, Record]
    failures: Failures
    plan: Sequence[str] = ()


def predict_folder(
    predictor: Predictor,
    scans: Path | str,
    output: Path | str,
    *,
    series: Sequence[str] = (),
    previous_stage: Path | str | None = None,
    resume: bool = False,
    parts: int = 1,
    part: int = 0,
    dicom_seg: bool = False,
    scheduler: str | None = None,
    dry_run: bool = False,
) -> FolderResult:
    """Label every scan in a folder, as nnUNetv2_predict_fbp does.

    Args:
        predictor: The model and its options.
        scans: One scan, or a folder of volume files and DICOM series.
        output: The folder for a label map and a record of each case, and summary.csv.
        series: Keeps only DICOM series with one of these numbers, UIDs, descriptions or kernel names.
        previous_stage: For a cascade, the folder of its previous stage's label maps.
        resume: Does only the cases that are missing or whose files have changed.
        parts: The number of runs that share the cases.
        part: This run's share, from 0.
        dicom_seg: Also writes a DICOM-SEG for each DICOM series.
        scheduler: The address of a Dask scheduler to spread the cases over.
        dry_run: Only tells what would be done to each case, and writes nothing.

    Returns:
        The records and the failures. A scan that fails does not stop the others, and raises nothing.

    Raises:
        FBPError: If there is no scan, the model cannot be loaded, or a result would replace another file.

    Example:
        >>> result = predict_folder(Predictor("starter"), "scans", "results")
        >>> list(result.records), result.failures
        (['phantom'], {})
    """
    if not 0 <= part < parts:
        raise FBPError(f"-part_id must be from 0 to {parts - 1}, one less than -num_parts.")
    predictor.check_previous_stage(previous_stage)
    scans, output, jobs = Path(scans).absolute(), Path(output).absolute(), []
    for case in find_cases(scans, channels=len(predictor.configuration.channels), series=series, exclude=output):
        files = ResultFiles.of(case, output, probabilities=predictor.settings.save_probabilities, dicom_seg=dicom_seg)
        previous = Path(previous_stage, case.file_name).absolute() if previous_stage else None
        jobs.append(Job(case, files, scans, tuple(series), previous))
    _check_jobs(predictor, jobs, output)
    jobs, failures = jobs[part::parts], Failures()
    if dry_run:
        return FolderResult({}, failures, list(_describe(predictor, jobs, failures)))

    records = {job.name: record for job in jobs if resume and (record := _finished(predictor, job))}
    if resume:
        log.info("%d of %d scans are done already.", len(records), len(jobs))
    missing = [job for job in jobs if job.name not in records]
    remove_partials(output, {path.name for job in jobs for path in job.files.paths})
    write_json(predictor.model.dataset, output / "dataset.json")
    write_json(predictor.model.plans, output / "plans.json")
    outcomes = run_on_cluster(predictor, missing, scheduler) if scheduler else _run_here(predictor, missing)
    shown = predictor.settings.show_progress and len(missing) > 1
    try:
        with closing(outcomes):
            for job, record in failures.sift(progress(outcomes, "Predicting", len(missing), shown=shown)):
                records[job.name] = record
                for flag in record["flags"]:
                    warn_once(job.name, flag)
    finally:
        names, organs = [job.name for job in jobs], list(predictor.settings.organs)
        write_summary(names, records, failures, organs, output, part, parts)
    return FolderResult(records, failures)


def _run_here(predictor: Predictor, jobs: Sequence[Job]) -> Generator[tuple[Job, Record | Failure], None, None]:
    if not jobs:
        return
    with ThreadPoolExecutor(1) as loader:
        load = loader.submit(lambda: predictor.loaded).result
        with closing(attempts(jobs, lambda job: job.run(predictor.configuration, load), _SCANS_AT_ONCE)) as outcomes:
            for outcome in outcomes:
                load()  # A model that cannot be loaded stops the run, and is not blamed on a scan.
                yield outcome


def _describe(predictor: Predictor, jobs: Sequence[Job], failures: Failures) -> Iterator[str]:
    channels, reference, settings = predictor.configuration.ct_channels, predictor.reference, predictor.settings
    measured = failures.each(jobs, "Reading", lambda job: measure(job.case.read(channels)[channels[0]].image))
    for job in jobs:
        action = f"{job.case.sources[0]} -> {job.case.file_name}"
        if job not in measured:
            action = f"refused: {failures[job.name]}"
        elif settings.adapt and reference:
            action += f": {decide(measured[job], reference, gaussian=settings.gaussian).describe()}"
        yield f"{job.name}: {action}"
    if measured:
        yield from ("Kernels:", *Profile.of(list(measured.values())).describe())


def _check_jobs(predictor: Predictor, jobs: Sequence[Job], output: Path) -> None:
    if ending_of(output):
        raise FBPError(f"-o takes a folder, and {output} is the name of a file.")
    if output.resolve() == predictor.model.folder.resolve():
        raise FBPError("The results cannot go into the model's own folder.")
    cases, dataset = [job.case for job in jobs], output / "dataset.json"
    check_no_overwrite(cases, (job.files.labels for job in jobs))
    foreign = [job.files.record for job in jobs if job.files.record.exists() and not read_record(job.files.record)]
    if dataset.exists() and not (output / "plans.json").exists() and read_json(dataset) != predictor.model.dataset:
        foreign.append(dataset)
    if foreign:
        raise FBPError(f"The results would overwrite {foreign[0]}, which is not one. Choose another folder for them.")
    if predictor.configuration.orientation is None and len(cases) > 1:
        found = sorted({code for case in cases if not case.fault and (code := case.sources[0].orientation())})
        if len(found) > 1:
            raise FBPError(
                f"The scans are stored in several orientations ({', '.join(found)}), and the model does not say "
                "which it was trained on. Give it with --model-orientation."
            )


def _finished(predictor: Predictor, job: Job) -> Record | None:
    """Return a case's record if all its results are there, and are of its files as they are now."""
    if (record := read_record(job.files.record)) is None:
        return None
    if record.get("fingerprint") != predictor.fingerprint:
        raise FBPError(
            f"{job.files.record} comes from other weights or options, and --continue_prediction "
            "would mix the two. Use the earlier ones, another folder, or no --continue_prediction."
        )
    is_whole = all(path.exists() for path in job.files.paths)
    return record if is_whole and record["source_digest"] == job.origin["source_digest"] else None
