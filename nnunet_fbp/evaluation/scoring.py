"""Scoring folders of predictions against a folder of labels."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Self

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from nnunet_fbp._support.batch import Failures
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, read_json, write_csv, write_json
from nnunet_fbp.evaluation.metrics import METRICS, compare_masks
from nnunet_fbp.evaluation.runs import Run, description_of
from nnunet_fbp.evaluation.statistics import mean_with_interval
from nnunet_fbp.model.labels import Labels, Organs
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.outputs import Output

FILE_NAME = "evaluation.json"
_FORMAT, _VERSION = "nnunet-fbp-evaluation", 1
_MOST_CASES_IN_MEMORY = 4
_ALL = "all"
_STATES = {(True, True): "found", (False, True): "missed", (True, False): "spurious", (False, False): "absent"}


@dataclass(frozen=True)
class Evaluation:
    """One row for each method, case and organ, with where the label maps are and why any case was left out."""

    rows: list[Json]
    labels: Path = Path()
    methods: dict[str, Path] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path | str) -> Self:
        """Read what `save` wrote."""
        content = read_json(path := Path(folder, FILE_NAME))
        if (content.get("format"), content.get("version")) != (_FORMAT, _VERSION):
            raise FBPError(f"{path} is not an evaluation that this version reads.")
        rows = [{key: np.nan if value is None else value for key, value in row.items()} for row in content["cases"]]
        methods = {name: Path(place) for name, place in content["methods"].items()}
        return cls(rows, Path(content["labels"]), methods, content["failures"])

    def by_organ(self, metric: str, method: str) -> dict[str, dict[str, float]]:
        """Return one method's values by organ and case."""
        return {organ: found.get(method, {}) for (organ, name), found in self._columns.items() if name == metric}

    @cached_property
    def _columns(self) -> dict[tuple[str, str], dict[str, dict[str, float]]]:
        """The value of each case, by organ and metric and then by method."""
        columns: dict[tuple[str, str], dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
        by_case = defaultdict(list)
        for row in self.rows:
            for metric in filter(row.__contains__, METRICS):  # Version 0.1 has no errors in volume.
                columns[row["organ"], metric][row["method"]][row["case"]] = row[metric]
                by_case[metric, row["method"], row["case"]].append(row[metric])
        for (metric, method, case), values in by_case.items():
            columns[_ALL, metric][method][case] = mean_with_interval(values)["mean"]
        return columns

    @cached_property
    def summary(self) -> list[Json]:
        """Each mean with its interval, and how often the organ was missed or spurious."""
        states = Counter((row["method"], organ, row["state"]) for row in self.rows for organ in (row["organ"], _ALL))
        return [
            {"method": method, "organ": organ, "metric": metric}
            | _bounded_mean(list(cases.values()), metric)
            | {state: states[method, organ, state] for state in ("missed", "spurious")}
            for (organ, metric), methods in self._columns.items()
            for method, cases in methods.items()
        ]

    @cached_property
    def tests(self) -> list[Json]:
        """The paired difference between each two methods."""
        return [
            {"method": b, "minus": a, "organ": organ, "metric": metric}
            | mean_with_interval([methods[b].get(case, np.nan) - value for case, value in methods[a].items()])
            for (organ, metric), methods in self._columns.items()
            for a, b in combinations(methods, 2)
        ]

    def describe(self) -> Iterator[str]:
        """Yield the Dice of each organ, and the tests of the mean Dice."""
        for row in self.summary:
            if row["metric"] == "dice" and row["cases"]:
                interval = f" ({row['low']:.3f} to {row['high']:.3f})" if row["cases"] > 1 else ""
                yield f"{row['organ']:20} {row['method']:20} Dice {row['mean']:.3f}{interval}, n = {row['cases']}"
        for row in self.tests:
            if (row["organ"], row["metric"]) == (_ALL, "dice"):
                p = f", p = {row['p']:.2g}" if row["cases"] > 1 else ""
                yield f"{row['method']} minus {row['minus']}: {row['mean']:+.4f} in mean Dice{p}"

    def save(self, folder: Path | str) -> None:
        """Write the three tables as CSV, and together as JSON. What is undefined is left empty."""
        tables = {
            name: [{k: None if isinstance(v, float) and np.isnan(v) else v for k, v in row.items()} for row in rows]
            for name, rows in (("cases", self.rows), ("means", self.summary), ("tests", self.tests))
        }
        for name, rows in tables.items():
            write_csv([*(row.keys() for row in rows[:1]), *(row.values() for row in rows)], Path(folder, f"{name}.csv"))
        header = {"format": _FORMAT, "version": _VERSION, "labels": str(self.labels), "failures": self.failures}
        methods = {name: str(path) for name, path in self.methods.items()}
        write_json(header | {"methods": methods} | tables, Path(folder, FILE_NAME))


def table_outputs(folder: Path, labels: Path, predictions: Sequence[Path]) -> list[Output]:
    """Return the files of `Evaluation.save`. They are ours if they compare no other folders than these."""

    def is_ours() -> bool:
        earlier = Evaluation.load(folder)
        methods = {path.resolve() for path in earlier.methods.values()}
        return earlier.labels.resolve() == labels.resolve() and methods <= {path.resolve() for path in predictions}

    return [Output(folder / name, is_ours) for name in (FILE_NAME, "cases.csv", "means.csv", "tests.csv")]


def _bounded_mean(values: list[float], metric: str) -> dict[str, float]:
    bounds = (-np.inf, np.inf) if metric.startswith("volume") else (0, np.inf if metric == "hd95_mm" else 1)
    found = mean_with_interval(values)
    return {"cases": found["cases"]} | {key: float(np.clip(found[key], *bounds)) for key in ("mean", "low", "high")}


def evaluate(
    labels: Path | str, *predictions: Path | str, tolerance_mm: float = 2.0, organs: Sequence[str] = ()
) -> Evaluation:
    """Score each folder of predictions against labels, on the cases that all of them have.

    For a predicted mask P and a true one T, Dice is 2|P ∩ T| / (|P| + |T|). `metrics.compare_masks` has the rest.

    Args:
        labels: A folder of true label maps. Other predictions give the agreement in place of the accuracy.
        predictions: A folder for each method. Single files are matched whatever their names.
        tolerance_mm: How far apart two borders may be and still agree in the surface Dice.
        organs: Scores only these, by name or by label value.

    Returns:
        The `rows` of each case and organ, their `summary`, the paired `tests`, and the `failures` left out.

    Raises:
        FBPError: If there are no predictions or label maps, an organ is unknown, or the tolerance is negative.

    Example:
        >>> {row["dice"] for row in evaluate("labels", "labels").rows}
        {1.0}
    """
    if not (predictions and 0 <= tolerance_mm < np.inf):
        raise FBPError("Give at least one folder of predictions, and a tolerance of 0 mm or more.")
    truths, *runs = (Run(Path(os.path.abspath(path))) for path in (labels, *predictions))  # noqa: PTH100
    root = os.path.commonpath([run.path.parent for run in runs])
    methods = {str(run.path.relative_to(root)): run for run in runs if run.cases}
    if len(truths.cases) > 1 and any(run.path.is_file() for run in runs):
        raise FBPError(f"{labels} holds several label maps, so the predictions must be folders.")
    dataset, failures = description_of(truths, *runs), Failures()
    scored_organs = _chosen(Labels.from_dataset(dataset).organs if "labels" in dataset else None, organs)
    ignore = dataset.get("labels", {}).get("ignore")

    def score(case: Case) -> list[Json]:
        truth, rows = truths.labels(case.name), []
        for method, run in methods.items():
            scores = _score(run.labels(case.name, truth), truth, scored_organs, ignore, tolerance_mm)
            rows += [{"method": method, "case": case.name} | row for row in scores]
        return rows

    scored = failures.each(truths.cases.values(), "Scoring", score, _MOST_CASES_IN_MEMORY)
    rows = [row for rows in scored.values() for row in rows]
    return Evaluation(rows, truths.path, {name: run.path for name, run in methods.items()}, failures)


def _chosen(named: Organs | None, wanted: Sequence[str]) -> Organs | None:
    """Return the organs to score, or None for every value that turns up."""
    names = {str(values[0]): name for name, values in (named or {}).items() if len(values) == 1}
    known = named or {f"label {word}": (int(word),) for word in map(str, wanted) if word.isdecimal()}
    chosen = [names.get(word, word if named else f"label {word}") for word in map(str, wanted)]
    if unknown := [name for name in chosen if name not in known]:
        hint = (
            f"The labels are {', '.join(named)}" if named else "No dataset.json names the labels, so give their values"
        )
        raise FBPError(f"There is no {unknown[0]}. {hint}.")
    return {name: known[name] for name in chosen} or named


def _score(
    found: sitk.Image,
    truth: sitk.Image,
    organs: Organs | None,
    ignore: int | None,
    tolerance_mm: float,
) -> Iterator[Json]:
    arrays = [sitk.GetArrayViewFromImage(image) for image in (found, truth)]
    if ignore is not None:
        arrays = [np.where(arrays[1] == ignore, 0, array) for array in arrays]
    extents = [(i + 1, box) for array in arrays for i, box in enumerate(ndimage.find_objects(array)) if box]
    for organ, values in (
        organs or {f"label {value}": (value,) for value, _ in sorted(extents, key=lambda e: e[0])}
    ).items():
        boxes = [box for value, box in extents if value in values] or [(slice(0, 0),) * 3]
        box = tuple(
            slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*boxes, strict=True)
        )
        ours, theirs = (np.isin(array[box], values) for array in arrays)
        state = _STATES[bool(ours.any()), bool(theirs.any())]
        yield {"organ": organ, "state": state} | compare_masks(ours, theirs, truth.GetSpacing()[::-1], tolerance_mm)
