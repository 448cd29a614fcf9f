"""The pipeline around a network that is right by construction, so that every error is the pipeline's."""

from dataclasses import replace

import numpy as np

from nnunet_fbp.model.folder import Model
from nnunet_fbp.predict.devices.host import Ensemble
from nnunet_fbp.predict.engines.loading import Engine
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.pipeline import run_pipeline
from nnunet_fbp.predict.settings import Options
from nnunet_fbp.preprocessing.geometry import Geometry
from tests.support.bodies import array, torso

SCAN, TRUTH = torso(20)


def run(model, wanted=None, runner_up=None, boxes=None, atlases=(), labels=None, scan=SCAN, folds=(0,), **options):
    """Predict with a network that reads its first and second choice off its input. A fold of 1 swaps the two."""
    configuration, seen = Model.open(model).configuration, []
    grid = {"spacing_mm": scan.GetSpacing()[::-1], "orientation": "LPS"}
    configuration = replace(configuration, labels=labels or configuration.labels, **grid)

    def oracle(tile, fold):
        seen.append((fold, tile[2, 0, 0, 0]))
        first, second = (np.where(tile[1] > 0, tile[1], tile[0]), tile[0]) if fold == 1 else tile[:2]
        members = configuration.labels.members
        return np.array([8.0 * np.isin(first, m) + 2.0 * np.isin(second, m) - 4 for m in members], np.float32)

    wanted = array(TRUTH) if wanted is None else wanted
    runner_up = 0 * wanted if runner_up is None else runner_up
    data = np.array([wanted, runner_up, np.arange(wanted.size).reshape(wanted.shape)], np.float32)

    class Given(InputScan):
        def preprocess(self, configuration):
            return data, Geometry.of(self.channels, configuration)

    settings = replace(Options(**{"step_size": 0.75} | options).resolve(configuration), turn=False)
    ensemble = Ensemble([Engine("", lambda tile, fold=fold: oracle(tile, fold)) for fold in folds])
    locate = boxes if boxes is None or callable(boxes) else lambda _: boxes
    prediction = run_pipeline(
        lambda: Given([scan]), lambda: LoadedModel.of(configuration, settings, ensemble, atlases, locate)
    )
    assert len(seen) == len(folds) * prediction.record["tiles"]["computed"]
    return array(prediction.labels), prediction.record
