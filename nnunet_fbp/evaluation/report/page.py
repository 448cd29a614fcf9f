"""One HTML file that shows a prediction run or an evaluation, and needs no network."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_fbp._support.batch import Failure, attempt, progress
from nnunet_fbp._support.files import Json, write_bytes
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.evaluation.kernel_pictures import cohort_picture
from nnunet_fbp.evaluation.report.cards import Card, Sources
from nnunet_fbp.evaluation.report.file import report_output
from nnunet_fbp.evaluation.report.notes import outlying_volumes
from nnunet_fbp.evaluation.report.places import kind_of_reason
from nnunet_fbp.evaluation.report.slices import GREYS
from nnunet_fbp.evaluation.runs import Run, description_of
from nnunet_fbp.evaluation.scoring import FILE_NAME, Evaluation
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.terminology import colour_of
from nnunet_fbp.predict.summary import read_failures
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import check_outputs, stamp_of

log = logging.getLogger(__name__)

_MOST_SCANS_IN_MEMORY = 4
_FEW_SCANS = 20


def report(
    folder: Path | str,
    output: Path | str | None = None,
    *,
    scans: Path | str | None = None,
    series: Sequence[str] = (),
    all_slices: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write one HTML file that shows a folder of predictions, or the tables of `evaluate`.

    Args:
        folder: What to report on.
        output: By default, report.html in that folder.
        scans: Where the scans are, if they have moved or the predictions have no records.
        series: Keeps only DICOM series that match one of these.
        all_slices: Lets every scan be scrolled through. By default, of more than 20 scans only those to check can be.
        overwrite: Replaces a file that is not an earlier report of this folder.

    Returns:
        The file's path. It holds pictures of the patients, and needs no network.

    Raises:
        FBPError: If the folder holds no label map, or `output` does not end in .html or is someone's file.

    Example:
        >>> report("labels", scans="scans").name
        'report.html'
    """
    folder = Path(folder)
    target = report_output(folder, Path(output) if output else None)
    check_outputs([target], overwrite=overwrite)
    evaluation = Evaluation.load(folder) if (folder / FILE_NAME).is_file() else None
    truth = Run(evaluation.labels) if evaluation else None
    runs = {name: Run(path) for name, path in (evaluation.methods if evaluation else {"": folder}).items()}
    description = description_of(*filter(None, [truth]), *runs.values())
    by_name = Labels.from_dataset(description).by_name if "labels" in description else {}
    by_name = by_name or next(iter(runs.values())).first_record.get("labels", {})
    reference = next(filter(None, (run.reference for run in runs.values())), None)
    cases = _scan_cases(list(runs.values()), description, scans, series)
    channel = (Dataset(folder, description).ct_channels or [0])[0]
    failed = evaluation.failures if evaluation else read_failures(folder)
    names = [name for name in (truth or runs[""]).cases if name not in failed]
    if len(names) == len(cases) == 1:
        cases = dict(zip(names, cases.values(), strict=True))

    sources = Sources(runs, truth, {value: key for key, value in by_name.items()}, reference)
    whole = set(names if all_slices or len(names) <= _FEW_SCANS else _most_doubtful(names, runs, evaluation))

    def card_of(name: str) -> Card:
        drawn = partial(sources.card, name, every_slice=name in whole)
        card = attempt(lambda: drawn(cases[name].read([channel])[channel].image if name in cases else None))
        if isinstance(card, Card):
            return card
        if isinstance(bare := attempt(lambda: drawn(None)), Failure):
            return Card(name, f"it cannot be shown: {bare.message}")
        for result in bare.results:
            result["notes"].append(f"the scan is not shown: {card.message}")
        return bare

    cards = list(progress(thread_imap(card_of, names, limit=_MOST_SCANS_IN_MEMORY), "Drawing", len(names)))
    _add_cohort_results([card for card in cards if card.results], list(runs), evaluation)
    cards += [Card(name, reason) for name, reason in failed.items()]
    write_bytes(_page(folder, cards, list(runs), reference, evaluation).encode(errors="replace"), target.path)
    return target.path


def _most_doubtful(names: list[str], runs: dict[str, Run], evaluation: Evaluation | None) -> list[str]:
    """Return the scans that get all their slices: those to check, and then an evaluation's worst."""

    def is_doubtful(name: str) -> bool:
        return attempt(lambda: any(run.record(name).get("reasons") for run in runs.values())) is True

    scores = evaluation.by_organ("dice", list(runs)[-1]).get("all", {}) if evaluation else {}
    worst = sorted(scores, key=lambda name: np.nan_to_num(scores[name], nan=1))[:_FEW_SCANS]
    return [*filter(is_doubtful, names), *worst]


def _scan_cases(runs: list[Run], description: Json, scans: Path | str | None, series: Sequence[str]) -> dict[str, Case]:
    channels = len(description.get("channel_names", "1"))
    if scans is None:
        known = (
            run for run in runs if "input" in run.first_record and Path(run.first_record["input"]["path"]).exists()
        )
        if (run := next(known, None)) is None:
            log.warning("The report shows labels without their scans. Say where those are with --scans.")
            return {}
        scans, series = run.first_record["input"]["path"], run.first_record["input"]["series"]
    return {case.name: case for case in find_cases(scans, channels=channels, series=series, exclude=runs[0].path)}


def _add_cohort_results(cards: list[Card], methods: list[str], evaluation: Evaluation | None) -> None:
    for number, method in enumerate(methods):
        results = {card.name: card.results[number] for card in cards}
        volumes = {
            name: {
                organ: own["volume_ml"]
                for organ, own in result["organs"].items()
                if own["volume_ml"] and not own["is_cut"]
            }
            for name, result in results.items()
        }
        for name, note in outlying_volumes(volumes):
            results[name]["notes"].append(note)
        for metric in ("dice", "hd95_mm") if evaluation else ():
            for organ, scores in evaluation.by_organ(metric, method).items() if evaluation else ():
                for name in (name for name in scores.keys() & results.keys() if np.isfinite(scores[name])):
                    row = results[name] if organ == "all" else results[name]["organs"].setdefault(organ, {})
                    row[metric] = round(scores[name], 4)


def _page(
    folder: Path, cards: list[Card], methods: list[str], reference: Profile | None, evaluation: Evaluation | None
) -> str:
    kernels = [card.kernel for card in cards if card.kernel.measurement]
    measured = [own.measurement for own in kernels if own.measurement]
    organs = {name for card in cards for result in card.results for name in result["organs"]}
    organs |= {name for card in cards for name in card.pictures.get("organs", ())}
    for reason in (reason for card in cards for result in card.results for reason in result["reasons"]):
        reason["kind"] = kind_of_reason(reason["text"], [name for name in organs if name in reason["text"]])
    environment = Environment(
        loader=PackageLoader("nnunet_fbp.evaluation.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    stamp = stamp_of("report", folder)
    index = {
        "stamp": stamp,
        "methods": methods,
        "truth": evaluation and evaluation.labels.name,
        "greys": GREYS,
        "colours": [[name, colour_of(name)] for name in sorted(organs)],
        "scans": [{"name": card.name, "failure": card.failure, "results": card.results} for card in cards],
    }
    return environment.get_template("page.html").render(
        title=folder.resolve().name,
        stamp=stamp,
        index=index,
        cards=cards,
        methods=methods,
        evaluation=evaluation,
        kernels=Counter("unknown" if own.sigma_mm is None else "unlike" if own.filter else "like" for own in kernels),
        cohort=Profile.of(measured).describe() if measured else [],
        reference=reference.describe() if reference else [],
        spectra=cohort_picture(measured, reference, [own.sigma_mm for own in kernels if own.sigma_mm is not None]),
    )
