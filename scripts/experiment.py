"""What the experiments of Huang et al. share. Every step is one of the product's commands, and is skipped once done."""

import argparse
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from common import parser

import nnunet_fbp
from nnunet_fbp._support.files import Json, digest, parse_json, write_json
from nnunet_fbp.evaluation.metrics import METRICS
from nnunet_fbp.evaluation.scoring import Evaluation
from nnunet_fbp.evaluation.statistics import mean_with_interval
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.folder import checkpoint_in
from nnunet_fbp.workflows.workspace import Workspace

# The reduced scale. Give --options '{}' for the product's defaults, which are the paper's scale.
REDUCED = '{"spacing_mm": [3, 3, 6], "patch_size": 32, "epochs": 4, "steps_per_epoch": 100}'


def experiment_parser(description: str | None) -> argparse.ArgumentParser:
    arguments = parser(description)
    arguments.add_argument("source", type=Path, help="the nnU-Net dataset to train on")
    arguments.add_argument("target", type=Path, help="the other site's: its labelsTs are scored, or else its labelsTr")
    arguments.add_argument(
        "--options", default=REDUCED, help='the "fbp" section for every model (default: %(default)s)'
    )
    return arguments


def train(workspace: Workspace, model: Path, fold: int) -> None:
    """Train a planned model, or finish it. Every case is trained on, and one stands in for the validation set."""
    dataset, plans, folder = model.parent.name, model.name.split("__")[1], model / f"fold_{fold}"
    if not checkpoint_in(folder):
        names = [case.name for case in Dataset.open(workspace.folder / "raw" / dataset).cases]
        splits = [{"train": names, "val": names[:1]}] * (fold + 1)
        write_json(splits, workspace.folder / "preprocessed" / dataset / "splits_final.json")
        flags = ["--c"] * any(folder.glob("checkpoint_*"))
        workspace.run("nnUNetv2_train", dataset, "3d_fullres", fold, "-tr", "FBPTrainer", "-p", plans, *flags)


@dataclass(frozen=True)
class Site:
    """An nnU-Net raw dataset."""

    folder: Path

    @property
    def test(self) -> tuple[Path, Path]:
        """The scans to score on, and their labels."""
        part = "Ts" if (self.folder / "labelsTs").is_dir() else "Tr"
        return self.folder / f"images{part}", self.folder / f"labels{part}"

    @property
    def sample(self) -> Path:
        """The scans that stand for the site without their labels: if there are any, not those that are scored."""
        return next(path for name in ("imagesTr", "imagesTs") if (path := self.folder / name).is_dir())


@dataclass(frozen=True)
class Run:
    """A trained model. Its folds see the same cases, and differ only in their seed."""

    model: Path
    seed: int


@dataclass(frozen=True)
class Experiment:
    """Models trained at one site, with equal budgets, and scored at another."""

    source: Site
    target: Site
    workspace: Workspace
    options: Json

    @classmethod
    def of(cls, args: argparse.Namespace) -> Experiment:
        source, target = Site(args.source.resolve()), Site(args.target.resolve())
        workspace = Workspace(args.work / "experiments" / source.folder.name)
        return cls(source, target, workspace, parse_json(args.options, "--options"))

    @cached_property
    def source_is_sharper(self) -> bool:
        return nnunet_fbp.compare(self.source.sample, self.target.sample).sigma_mm > 0

    def trained(self, adaptation: str, seed: int, **changes: object) -> Run:
        options = {"network": "unet"} | self.options | changes | {"adaptation": adaptation, "seed": 0}
        options |= {"target": str(self.target.sample)} if adaptation in ("fbp", "histogram") else {}
        name, plans = self.source.folder.name, f"{adaptation}{digest(options)[:6]}"
        model, raw = self.workspace.model(name, plans), self.workspace.folder / "raw" / name
        if not (model / "plans.json").exists():  # The user's dataset is left as it is.
            write_json(Dataset.open(self.source.folder).description | {"fbp": options}, raw / "dataset.json")
            for part in ("imagesTr", "labelsTr"):
                if not (raw / part).exists():
                    (raw / part).symlink_to(self.source.folder / part)
            planner = "-pl", "FBPPlanner", "-overwrite_plans_name", plans, "-npfp", 1
            self.workspace.run("nnUNetv2_plan_and_preprocess", "-d", int(name[7:10]), *planner)
        train(self.workspace, model, fold=seed)
        return Run(model, seed)

    def scored(self, run: Run, *flags: object, site: Site | None = None, scans: Path | None = None) -> list[Json]:
        """Return the scores at a site, by default the target. `scans` may be a filtered copy of its own."""
        own, labels = (site or self.target).test
        scans = scans or own
        key = digest(list(map(str, [run.model.name, run.seed, scans.resolve(), *flags])))
        output, scores = (self.workspace.folder / kind / key for kind in ("predictions", "scores"))
        if not (scores / "evaluation.json").exists():
            model = "-m", run.model, "-f", run.seed
            self.workspace.run(
                "nnUNetv2_predict_fbp", "-i", scans, "-o", output, *model, "--continue_prediction", *flags
            )
            self.workspace.run("nnunet-fbp", "evaluate", labels, output, "-o", scores, "--no-report")
        return Evaluation.load(scores).rows


def pooled(results: dict[str, list[list[Json]]]) -> Evaluation:
    """Return each method's scores as means over its seeds. An organ counts only in the scans that hold it."""
    groups = defaultdict(list)
    for method, seeds in results.items():
        for row in (row for rows in seeds for row in rows if row["state"] in ("found", "missed")):
            groups[method, row["case"], row["organ"]].append(row)
    return Evaluation(
        [
            rows[0] | {"method": method} | {m: mean_with_interval([r[m] for r in rows])["mean"] for m in METRICS}
            for (method, _, _), rows in groups.items()
        ]
    )


def means(evaluation: Evaluation, metric: str = "dice") -> dict[str, dict[str, float]]:
    """Return a metric by method and organ."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for row in evaluation.summary:
        if row["metric"] == metric:
            found[row["method"]][row["organ"]] = row["mean"]
    return found


def mean_dice(rows: list[Json]) -> float:
    return means(pooled({"": [rows]}))[""].get("all", np.nan)
