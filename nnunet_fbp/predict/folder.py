"""Predicting a folder of scans, so that no failure or interruption costs more than the scans in hand."""

import logging
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from nnunet_fbp._support.batch import Failure, Failures, attempts, progress
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import remove_partials, write_bytes, write_json
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.model.terminology import segments_of
from nnunet_fbp.predict.cluster import run_on_cluster
from nnunet_fbp.predict.job import Job
from nnunet_fbp.predict.outputs import SNAP_LABELS, case_outputs, folder_outputs
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.predict.record import Record, read_record
from nnunet_fbp.predict.summary import table_paths, write_summary
from nnunet_fbp.predict.writers import WRITERS
from nnunet_fbp.predict.writing import ResultFiles
from nnunet_fbp.scans.cases import warn_once
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import check_outputs, output_paths
from nnunet_fbp.scans.segments import snap_labels
from nnunet_fbp.scans.volumes import ending_of

log = logging.getLogger(__name__)

_MOST_LISTED = 20
_SCANS_AT_ONCE = 2  # One is read and prepared while the other has the network.


@dataclass(frozen=True)
class FolderResult:
    """The record of each case that is done and why each other one failed, by name. A dry run has only its `plan`."""

    records: dict[str, Record]
    failures: Failures
    plan: Sequence[str] = ()

    @property
    def to_check(self) -> dict[str, list[str]]:
        """The reasons of each case whose verdict is "check"."""
        return {name: record["reasons"] for name, record in sorted(self.records.items()) if record["reasons"]}

    @property
    def unwritten(self) -> dict[str, str]:
        """Why a case that was labelled lacks one of the files that were asked for."""
        return {name: record["unwritten"] for name, record in self.records.items() if "unwritten" in record}

    def describe(self) -> Iterator[str]:
        """Yield the verdicts, and what the search for the model's orientation found."""
        if self.records:
            yield f"Verdicts: {len(self.records) - len(self.to_check)} ok, {len(self.to_check)} to check."
        for name, reasons in list(self.to_check.items())[:_MOST_LISTED]:
            yield f"  check {name}: {'; '.join(reasons)}."
        if len(self.to_check) > _MOST_LISTED:
            yield "  The others are in summary.csv."
        searched = [record for record in self.records.values() if "orientation_search" in record]
        found = Counter(r["model_orientation"] for r in searched if r["orientation_search"]["is_clear"])
        if len(found) == 1:
            yield f"The model's orientation was found by trial. Give --model-orientation {min(found)} to save that."
        elif found:
            counts = ", ".join(f"{code} for {count}" for code, count in found.most_common())
            yield f"The scans disagreed on the model's orientation ({counts}). Give it with --model-orientation."
        elif searched:
            yield "No scan showed the model's orientation, so they were taken as stored. See --model-orientation."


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
    rtstruct: bool = False,
    slicer: bool = False,
    masks: bool = False,
    codes: Path | str | None = None,
    scheduler: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
) -> FolderResult:
    """Label every scan in a folder, as nnUNetv2_predict_fbp does.

    Args:
        predictor: The model and its options.
        scans: One scan, or a folder of volume files and DICOM series.
        output: The folder for a label map and a record of each case, and summary.csv. For one scan it may be
            the label map's file, which gets only its record beside it.
        series: Keeps only DICOM series with one of these numbers, UIDs, descriptions or kernel names.
        previous_stage: For a cascade, the folder of its previous stage's label maps.
        resume: Does only the cases that are missing or whose files have changed.
        parts: The number of runs that share the cases.
        part: This run's share, from 0.
        dicom_seg: Also writes a DICOM-SEG for each DICOM series.
        rtstruct: Also writes an RT Structure Set for each DICOM series.
        slicer: Also writes CASE.seg.nrrd, which 3D Slicer opens with names and colours.
        masks: Also writes CASE/ORGAN.nii.gz.
        codes: A JSON file with codes and colours for the labels, in place of those that their names give.
        scheduler: The address of a Dask scheduler to spread the cases over.
        dry_run: Only tells what would be done to each case, and writes nothing.
        overwrite: Replaces files that are not earlier results of the same scans, but never an input or a CT.

    Returns:
        The records, the failures, and the cases `to_check`. A scan that fails stops no other.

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
    cases = find_cases(scans, channels=len(predictor.configuration.channels), series=series, exclude=output)
    asked = {"dicom_seg": dicom_seg, "rtstruct": rtstruct, "slicer": slicer, "masks": masks}
    writers, every = [WRITERS[name] for name in WRITERS if asked[name]], segments_of(predictor.whole.labels, codes)
    segments = [segment for segment in every if segment.name in predictor.settings.organs]
    if (dicom_seg or rtstruct) and (others := sum(not case.is_dicom for case in cases)):
        log.warning("%d scans are not DICOM series, so they get no DICOM-SEG or RT Structure Set.", others)
    for case, labels in output_paths(cases, output).items():
        files = ResultFiles.of(
            case, labels, probabilities=predictor.settings.save_probabilities, writers=writers, segments=segments
        )
        previous = Path(previous_stage, case.file_name).absolute() if previous_stage else None
        jobs.append(Job(case, files, scans, tuple(series), previous))
    inputs = [path for job in jobs for path in (*job.case.paths, job.previous_stage) if path]
    own, failures, tables = jobs[part::parts], Failures(), table_paths(output, part, parts)
    records = {job.name: record for job in own if resume and (record := _finished(predictor, job))}
    missing = [job for job in own if job.name not in records]
    is_folder = not ending_of(output)
    shared = folder_outputs(predictor.whole, output, tables, jobs) if is_folder else []
    check_outputs(chain(shared, *map(case_outputs, missing)), inputs, overwrite=overwrite)
    if dry_run:
        return FolderResult({}, failures, list(_describe(predictor, own, failures)))

    if resume:
        log.info("%d of %d scans are done already.", len(records), len(own))
    remove_partials(jobs[0].files.labels.parent, {path.name for job in own for path in job.files.paths})
    if is_folder:
        write_json(predictor.whole.dataset, output / "dataset.json")
        write_bytes(snap_labels(every), output / SNAP_LABELS)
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
        if is_folder:
            write_summary([job.name for job in own], failures, list(predictor.settings.organs), tables)
    return FolderResult(records, failures)


def _run_here(predictor: Predictor, jobs: Sequence[Job]) -> Generator[tuple[Job, Record | Failure]]:
    if not jobs:
        return
    with ThreadPoolExecutor(1) as loader:
        load = loader.submit(lambda: predictor.loaded).result
        with closing(attempts(jobs, lambda job: job.run(predictor.configuration, load), _SCANS_AT_ONCE)) as outcomes:
            for outcome in outcomes:
                for network in load().networks if isinstance(outcome[1], Failure) else ():
                    network.open()  # A model that cannot be loaded stops the run, and is not blamed on a scan.
                yield outcome


def _describe(predictor: Predictor, jobs: Sequence[Job], failures: Failures) -> Iterator[str]:
    channels = predictor.configuration.ct_channels
    measured = failures.each(jobs, "Reading", lambda job: measure_scan(job.case.read(channels)[channels[0]].image))
    for job in jobs:
        action = f"{job.case.sources[0]} -> {job.case.file_name}"
        if job not in measured:
            action = f"refused: {failures[job.name]}"
        elif predictor.target:
            action += f": {predictor.target.fit(measured[job]).describe()}"
        yield f"{job.name}: {action}"
    if measured:
        yield from ("Kernels:", *Profile.of(list(measured.values())).describe())


def _finished(predictor: Predictor, job: Job) -> Record | None:
    """Return a case's record if all its results are there, and are of its files as they are now."""
    if (record := read_record(job.files.record)) is None or "measurements" not in record:  # as in version 0.1
        return None
    if record.get("fingerprint") != predictor.fingerprint:
        raise FBPError(
            f"{job.files.record} comes from other weights or options, and --continue_prediction "
            "would mix the two. Use the earlier ones, another folder, or no --continue_prediction."
        )
    is_whole = all(path.exists() for path in job.files.paths)
    return record if is_whole and record["source_digest"] == job.origin["source_digest"] else None
