"""One HTML file that shows a prediction run or an evaluation, and needs no network."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import SimpleITK as sitk
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.colors import to_hex

from nnunet_fbp._support.batch import Failure, attempt, progress
from nnunet_fbp._support.files import Json, write_bytes
from nnunet_fbp._support.threads import thread_imap
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.evaluation.kernel_pictures import cohort_picture
from nnunet_fbp.evaluation.pictures import colour_of
from nnunet_fbp.evaluation.report.cards import Card, make_card
from nnunet_fbp.evaluation.report.file import report_output
from nnunet_fbp.evaluation.report.notes import outlying_volumes
from nnunet_fbp.evaluation.runs import Run, description_of
from nnunet_fbp.evaluation.scoring import FILE_NAME, Evaluation
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.predict.summary import read_failures
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.outputs import check_outputs, stamp_of

log = logging.getLogger(__name__)

_MOST_SCANS_IN_MEMORY = 4


def report(
    folder: Path | str,
    output: Path | str | None = None,
    *,
    scans: Path | str | None = None,
    series: Sequence[str] = (),
    overwrite: bool = False,
) -> Path:
    """Write one HTML file that shows a folder of predictions, or the tables of `evaluate`.

    Args:
        folder: What to report on.
        output: By default, report.html in that folder.
        scans: Where the scans are, if they have moved or the predictions have no records.
        series: Keeps only DICOM series that match one of these.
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

    def card_of(name: str) -> Card:
        def drawn(scan: sitk.Image | None) -> Card:
            return make_card(name, runs, truth, scan, {value: key for key, value in by_name.items()}, reference)

        card = attempt(lambda: drawn(cases[name].read([channel])[channel].image if name in cases else None))
        if isinstance(card, Card):
            return card
        if isinstance(bare := attempt(lambda: drawn(None)), Failure):
            return Card(name, [f"it cannot be shown: {bare.message}"])
        return replace(bare, notes=[*bare.notes, f"the scan is not shown: {card.message}"])

    cards = list(progress(thread_imap(card_of, names, limit=_MOST_SCANS_IN_MEMORY), "Drawing", len(names)))
    _add_cohort_results(cards, runs, evaluation)
    cards += [Card(name, [f"failed: {reason}"]) for name, reason in failed.items()]
    cards.sort(key=lambda card: (bool(card.layers), -len(card.warnings), card.worst_dice, -len(card.notes), card.name))
    page = _page(folder, cards, list(runs), by_name, reference, evaluation)
    write_bytes(page.encode(errors="replace"), target.path)
    return target.path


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


def _add_cohort_results(cards: list[Card], runs: dict[str, Run], evaluation: Evaluation | None) -> None:
    shown = {card.name: card for card in cards if card.layers}
    for method in runs:
        layers = {name: card.layers[method] for name, card in shown.items()}
        volumes = {name: {o: layer.volumes_ml[o] for o in sorted(layer.whole)} for name, layer in layers.items()}
        prefix = f"{method}: " * (len(runs) > 1)
        for name, note in outlying_volumes(volumes):
            shown[name].notes.append(prefix + note)
        for organ, scores in evaluation.by_organ("dice", method).items() if evaluation else ():
            for name in scores.keys() & layers.keys():
                layers[name].dice[organ] = scores[name]


def _page(
    folder: Path,
    cards: list[Card],
    methods: list[str],
    labels: dict[str, int],
    reference: Profile | None,
    evaluation: Evaluation | None,
) -> str:
    measured = [card.measurement for card in cards if card.measurement]
    sigmas_mm = [card.sigma_mm for card in cards if card.sigma_mm is not None]
    found = (name for card in cards for layer in card.layers.values() for name in layer.volumes_ml)
    environment = Environment(
        loader=PackageLoader("nnunet_fbp.evaluation.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=folder.resolve().name,
        stamp=stamp_of("report", folder),
        cards=cards,
        methods=methods,
        labels=labels or {name: int(name.split()[-1]) for name in sorted(set(found))},
        colour=lambda value: to_hex(colour_of(value)),
        evaluation=evaluation,
        cohort=Profile.of(measured).describe() if measured else [],
        reference=reference.describe() if reference else [],
        kernels=cohort_picture(measured, reference, sigmas_mm),
    )
