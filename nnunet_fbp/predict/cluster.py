"""Prediction on a Dask cluster whose workers share a file system with the client."""

import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from nnunet_fbp._support.batch import Failure, attempt
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.predict.job import Job
from nnunet_fbp.predict.predictor import Predictor
from nnunet_fbp.predict.record import Record

_loaded: dict[str, Predictor] = {}
_one_scan_at_a_time = threading.Lock()  # One scan uses all of a worker's cores.


def run_on_cluster(
    predictor: Predictor, jobs: Sequence[Job], scheduler: str
) -> Generator[tuple[Job, Record | Failure]]:
    """Yield each job's outcome as it is done. Dask gives a dead worker's job to another."""
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError:
        raise FBPError("--scheduler needs Dask: install nnunet-fbp with the extra [cluster].") from None
    options, folds = vars(predictor.options), predictor.model.folds
    arguments = options | {key: Path(options[key]).resolve() for key in ("atlas", "localizer") if options[key]}
    arguments |= {
        "model": predictor.whole.source,
        "folds": predictor.folds if predictor.whole.description else [fold.name for fold in folds],
        "checkpoint": folds[0].path.name,
        "reference": None if options["reference"] is None else predictor.reference,  # measured once, here
        "calibration": predictor.target and predictor.target.calibration,
        "show_progress": False,
    }
    key = f"{predictor.fingerprint} {options['save_probabilities']} {options['device']}"
    with Client(scheduler) as client:
        submitted = {client.submit(_run, key, arguments, job, pure=False): job for job in jobs}
        suspects = {}
        for future in as_completed(list(submitted)):
            if isinstance(future.exception(), KilledWorker):
                suspects[submitted.pop(future)] = future
            else:
                yield submitted.pop(future), attempt(future.result)
        # Dask blames every scan that a dying worker held. Alone, each can only be blamed for itself.
        for job, failed in suspects.items():
            alone = client.submit(_run, key, arguments, job, pure=False) if len(suspects) > 1 else failed
            yield job, attempt(alone.result)


def _run(key: str, arguments: dict[str, Any], job: Job) -> Record:
    with _one_scan_at_a_time:
        if key not in _loaded:
            _loaded.clear()
            _loaded[key] = Predictor(**arguments)
        return job.run(_loaded[key].configuration, lambda: _loaded[key].loaded)
