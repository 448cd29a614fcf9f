"""Predicting a folder of scans, so that no failure or interruption costs more than the scan in hand."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import SimpleITK as sitk

from nnunet_fbp.adaptation import decide, measure
from nnunet_fbp.batch import Failures, explain, progress
from nnunet_fbp.errors import FBPError
from nnunet_fbp.files import Json, read_json, remove_partials, stamp, write_json
from nnunet_fbp.kernel.profile import Profile
from nnunet_fbp.predict.predictor import Predictor, Prepared
from nnunet_fbp.predict.record import Record, read_record, record_path
from nnunet_fbp.predict.stock_files import write_probabilities
from nnunet_fbp.predict.summary import Outcome, write_summary
from nnunet_fbp.scans.cases import Case, check_no_overwrite, find_cases, read_labels, warn_once
from nnunet_fbp.scans.scan import Scan
from nnunet_fbp.scans.volumes import write_volume

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What to predict, and where to."""

    scans: Path
    output: Path
    series: tuple[str, ...] = ()
    previous_stage: Path | None = None
    resume: bool = False
    parts: int = 1
    part: int = 0
    dicom_seg: bool = False
    scheduler: str | None = None


def predict_folder(predictor: Predictor, job: Job, failures: Failures) -> dict[str, Outcome]:
    """Label every case of a job, writing labels, a record for each and one table. Return each outcome."""
    cases = _own_cases(predictor, job)
    outcomes: dict[str, Outcome] = {}
    if job.resume:
        outcomes |= {case.name: record for case in cases if (record := _finished(predictor, job, case))}
        log.info("%d of %d scans are done already.", len(outcomes), len(cases))
    missing = [case for case in cases if case.name not in outcomes]
    names = {
        path.name for case in cases for path in (*_outputs(predictor, job, case), record_path(job.output, case.name))
    }
    remove_partials(job.output, names)
    write_json(predictor.model.dataset, job.output / "dataset.json")
    write_json(predictor.model.plans, job.output / "plans.json")
    if job.scheduler:
        from nnunet_fbp.predict.cluster import predict_on_cluster

        results = predict_on_cluster(predictor, job, missing)
    else:
        results = predict_cases(predictor, job, missing)
    try:
        shown = predictor.settings.show_progress and len(missing) > 1
        for name, outcome in progress(results, "Predicting", len(missing), shown=shown):
            outcomes[name] = outcome
            if isinstance(outcome, str):
                failures.add(name, outcome)
            for flag in () if isinstance(outcome, str) else outcome["flags"]:
                warn_once(name, flag)
    finally:
        ordered = {case.name: outcomes.get(case.name) for case in cases}
        write_summary(ordered, list(predictor.organs), job.output, job.part, job.parts)
    return outcomes


def predict_cases(predictor: Predictor, job: Job, cases: Sequence[Case]) -> Iterator[tuple[str, Outcome]]:
    """Yield each case's outcome. The next scan is read and prepared while the network runs."""
    with ThreadPoolExecutor(1) as reader:
        ahead: deque[Future[tuple[Prepared, object]]] = deque()

        def begin(case: Case) -> None:
            read = reader.submit(_read, predictor, job, case)
            # The model loads beside the first reading. If it cannot, that stops the run and is not blamed on a scan.
            _ = predictor.pipeline
            ahead.append(reader.submit(lambda: _prepare(predictor, *read.result())))

        for number, case in enumerate(cases):
            for following in cases[number + len(ahead) : number + 2]:
                begin(following)
            outcome: Outcome
            try:
                outcome = _complete(predictor, job, case, *ahead.popleft().result())
            except Exception as error:
                outcome = explain(error)
            yield case.name, outcome


def describe_folder(predictor: Predictor, job: Job, failures: Failures) -> list[str]:
    """Return lines that tell what a run would do, writing nothing."""
    cases = _own_cases(predictor, job)
    number = predictor.ct_channels[0]
    measurements = failures.each(cases, "Reading", lambda case: measure(case.read(predictor.ct_channels)[number].image))
    lines = []
    for case in cases:
        action = (
            f"refused: {failures[case.name]}" if case.name in failures else f"{case.sources[0]} -> {case.file_name}"
        )
        if case in measurements and predictor.settings.adapt and predictor.reference:
            action += (
                f": {decide(measurements[case], predictor.reference, gaussian=predictor.settings.gaussian).describe()}"
            )
        lines.append(f"{case.name}: {action}")
    return lines + (["Kernels:", *Profile.of(list(measurements.values())).describe()] if measurements else [])


def _own_cases(predictor: Predictor, job: Job) -> list[Case]:
    if not 0 <= job.part < job.parts:
        raise FBPError(f"-part_id must be from 0 to {job.parts - 1}, one less than -num_parts.")
    if job.output.resolve() == predictor.model.folder.resolve():
        raise FBPError("The results cannot go into the model's own folder.")
    cases = find_cases(job.scans, channels=len(predictor.configuration.channels), series=job.series, exclude=job.output)
    check_no_overwrite(cases, (job.output / case.file_name for case in cases))
    if path := next(_foreign_files(predictor, job, cases), None):
        raise FBPError(f"The results would overwrite {path}, which is not one. Choose another folder for them.")
    if predictor.configuration.orientation is None and len(cases) > 1:
        found = sorted({code for case in cases if not case.fault and (code := case.sources[0].orientation())})
        if len(found) > 1:
            raise FBPError(
                f"The scans are stored in several orientations ({', '.join(found)}), and the model does not say "
                "which it was trained on. Give it with --model-orientation."
            )
    return cases[job.part :: job.parts]


def _foreign_files(predictor: Predictor, job: Job, cases: Iterable[Case]) -> Iterator[Path]:
    """Yield a user's own files where results would go, such as a scan's sidecar or a dataset's description."""
    path = job.output / "dataset.json"
    if path.exists() and not path.with_name("plans.json").exists() and read_json(path) != predictor.model.dataset:
        yield path
    for case in cases:
        if (path := record_path(job.output, case.name)).exists() and not read_record(job.output, case.name):
            yield path


def _source_digest(job: Job, case: Case) -> str:
    return stamp(case.paths + ([job.previous_stage / case.file_name] if job.previous_stage else []))


def _outputs(predictor: Predictor, job: Job, case: Case) -> list[Path]:
    endings = [".npz", ".pkl"] * predictor.settings.save_probabilities + [".seg.dcm"] * (
        job.dicom_seg and case.is_dicom
    )
    return [job.output / name for name in (case.file_name, *(case.name + ending for ending in endings))]


def _finished(predictor: Predictor, job: Job, case: Case) -> Json | None:
    """Return a case's record if all its results are there. The record is written last, and vouches for them."""
    if (record := read_record(job.output, case.name)) is None:
        return None
    if record.get("fingerprint") != predictor.fingerprint:
        raise FBPError(
            f"{record_path(job.output, case.name)} comes from other weights or options, and --continue_prediction "
            "would mix the two. Use the earlier ones, another folder, or no --continue_prediction."
        )
    is_whole = all(output.exists() for output in _outputs(predictor, job, case))
    return record if is_whole and record["source_digest"] == _source_digest(job, case) else None


def _read(predictor: Predictor, job: Job, case: Case) -> tuple[list[Scan], sitk.Image | None, Record]:
    record = Record()
    with record.timing("read"):
        scans = case.read(predictor.ct_channels)
        previous = (
            read_labels(job.previous_stage / case.file_name, scans[0].image).image if job.previous_stage else None
        )
    record.update(
        case=case.name,
        input={"path": str(job.scans.absolute()), "series": job.series},
        source=[source.manifest() for source in case.sources],
        source_digest=_source_digest(job, case),
    )
    record.flags += scans[0].notes
    return scans, previous, record


def _prepare(
    predictor: Predictor, scans: list[Scan], previous: sitk.Image | None, record: Record
) -> tuple[Prepared, object]:
    return predictor.prepare([scan.image for scan in scans], previous, record), scans[0].nifti_header


def _complete(predictor: Predictor, job: Job, case: Case, prepared: Prepared, header: object) -> Json:
    prediction = predictor.complete(prepared)
    path = record_path(job.output, case.name)
    with prediction.record.timing("write"):
        path.unlink(missing_ok=True)
        write_volume(prediction.labels, job.output / case.file_name, header)
        if prediction.probabilities is not None:
            write_probabilities(
                prediction.probabilities, prediction.frame, predictor.configuration, job.output, case.name
            )
        if job.dicom_seg and case.is_dicom:
            from nnunet_fbp.scans.dicom import Series
            from nnunet_fbp.scans.dicom_seg import write_dicom_seg

            assert isinstance(case.sources[0], Series)
            names = predictor.configuration.labels.by_name
            write_dicom_seg(prediction.labels, names, case.sources[0], job.output / f"{case.name}.seg.dcm")
    write_json(prediction.record, path)
    return dict(prediction.record)
