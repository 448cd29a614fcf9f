import tracemalloc

import numpy as np
import pytest

from nnunet_fbp import FBPError
from nnunet_fbp.predict.boxes import whole
from nnunet_fbp.predict.configuration import Labels
from nnunet_fbp.predict.scores import DEPTH, Coding, Part, Scores, pieces

CODING = Coding(Labels.from_dataset({"labels": {str(value): value for value in range(118)}}), DEPTH)


def test_an_unsure_network_of_many_classes_keeps_its_labels_in_little_memory():
    logits = np.random.default_rng(0).uniform(-3, 0, (118, 40, 64, 64)).astype(np.float32)
    truth = np.broadcast_to(np.arange(64) // 4 * 7, logits.shape[1:])
    np.put_along_axis(logits, truth[None], 0.1, 0)
    tracemalloc.start()
    scores = Scores(truth.shape, CODING)
    for box in pieces(whole(truth.shape)):
        heads, values = CODING.scores(logits[:, *box].copy())
        scores.add([Part(box, heads, values, np.ones(values.shape[1:], np.float32))])
    scores.finish()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(scores.labels(), truth)
    assert held < logits.nbytes / 5


def test_one_class_that_is_not_a_number_is_refused():
    logits = np.zeros((118, 2, 2, 2), np.float32)
    logits[50, 1, 1, 1] = np.nan
    with pytest.raises(FBPError, match="not finite"):
        CODING.scores(logits)
