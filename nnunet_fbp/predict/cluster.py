"""Prediction on a Dask cluster whose workers share a file system with the client."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from nnunet_fbp.batch import explain
from nnunet_fbp.errors import FBPError
from nnunet_fbp.predict.folder import Job, predict_cases
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.predict.settings import Settings
from nnunet_fbp.predict.summary import Outcome
from nnunet_fbp.scans.cases import Case

_loaded: dict[str, Predictor] = {}
_one_scan_at_a_time = threading.Lock()  # One scan uses all of a worker's cores.


def predict_on_cluster(predictor: Predictor, job: Job, cases: Sequence[Case]) -> Iterator[tuple[str, Outcome]]:
    """Yield each case's outcome as it is done. Dask gives a dead worker's case to another."""
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise FBPError("--scheduler needs Dask: install nnunet-fbp with the extra [cluster].") from None
    paths = {key: Path(path).resolve() for key in ("atlas", "localizer") if (path := getattr(predictor.settings, key))}
    settings = replace(predictor.settings, show_progress=False, **paths)  # type: ignore[arg-type]
    if settings.reference is not None:
        settings = replace(settings, reference=predictor.reference)  # measured once, here
    folds = predictor.model.folds
    arguments = {field.name: getattr(settings, field.name) for field in fields(Settings)} | {
        "model": predictor.model.folder.resolve(),
        "folds": [fold.name for fold in folds],
        "checkpoint": folds[0].path.name,
    }
    key = f"{predictor.fingerprint} {settings.save_probabilities} {settings.device}"
    with Client(job.scheduler) as client:
        names = {client.submit(_predict, key, arguments, job, case, pure=False): case.name for case in cases}
        for future in as_completed(list(names)):
            outcome: Outcome
            try:
                outcome = future.result()
            except Exception as error:
                outcome = explain(error)
            yield names.pop(future), outcome


def _predict(key: str, arguments: dict[str, Any], job: Job, case: Case) -> Outcome:
    with _one_scan_at_a_time:
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = Predictor(**arguments)
        [(_, outcome)] = predict_cases(_loaded[key], job, [case])
        return outcome
