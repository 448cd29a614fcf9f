import tracemalloc

import numpy as np
import pytest
from scipy import ndimage, special

from nnunet_fbp import FBPError
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.predict.scores.accumulator import BlockScores, TilePart, keys_of, pieces
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.preprocessing.boxes import whole, within


def compression(classes):
    return Compression(Labels.from_dataset({"labels": {str(value): value for value in range(classes)}}))


def mean_of(tiles, shape):
    """Return the scores of (box, logits, weight) tiles, and the bytes that they hold."""
    tracemalloc.start()
    scores = BlockScores(shape, compression(len(tiles[0][1])))
    for box, logits, weight in tiles:
        for piece in pieces(box):
            sparse, share = (
                scores.compression.compress(logits[:, *within(piece, box)].copy()),
                weight[within(piece, box)],
            )
            sparse.planes[:] *= share
            scores.add([TilePart(piece, sparse, share)])
        scores.settle(keys_of(box))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return scores, held


def test_an_unsure_network_of_many_classes_keeps_its_labels_in_little_memory():
    logits = np.random.default_rng(0).uniform(-3, 0, (118, 40, 64, 64)).astype(np.float32)
    truth = np.broadcast_to(np.arange(64) // 4 * 7, logits.shape[1:])
    np.put_along_axis(logits, truth[None], 0.1, 0)
    scores, held = mean_of([(whole(truth.shape), logits, np.ones_like(logits[0]))], truth.shape)
    assert np.array_equal(scores.labels(), truth)
    assert held < logits.nbytes / 5


@pytest.mark.parametrize("winner", [0, 2])
def test_a_block_of_one_sure_class_takes_no_memory_and_the_rest_is_background(winner):
    logits = (
        np.random.default_rng(0)
        .uniform(-19 if winner else -9, -11 if winner else -6, (3, 64, 64, 64))
        .astype(np.float32)
    )
    logits[winner] = 0
    scores, held = mean_of([(whole(logits.shape[1:]), logits, np.ones_like(logits[0]))], (64, 64, 70))
    assert held < 50_000
    assert (scores.labels()[..., :64] == winner).all()
    assert not scores.labels()[..., 64:].any()
    assert scores.confidence(whole((8, 8, 8)), np.ones((8, 8, 8), bool), winner) > 0.999


@pytest.mark.parametrize("sharpness", [3, 30, 300])
def test_overlapping_tiles_give_the_mean_logits_labels_however_sure_the_network_is(sharpness):
    rng, shape = np.random.default_rng(0), (40, 70, 100)

    def field():
        values = ndimage.gaussian_filter(rng.standard_normal((4, *shape)), (0, 8, 8, 8)).astype(np.float32)
        return values * np.float32(sharpness / values.std())

    shared, total, weights, tiles = field(), np.zeros((4, *shape)), np.zeros(shape), []
    for start in (0, 20, 40):
        box = (*whole(shape[:2]), slice(start, start + 60))
        logits, weight = (shared + field() / 4)[:, *box], rng.uniform(0.1, 1, (40, 70, 60)).astype(np.float32)
        tiles.append((box, logits, weight))
        total[:, *box] += logits * weight
        weights[box] += weight
    scores, _ = mean_of(tiles, shape)
    assert np.mean(scores.labels() == total.argmax(0)) > 0.999
    found = scores.compression.probabilities(scores.read(whole(shape), range(4)))
    assert np.abs(found - special.softmax(total / weights, 0)).mean() < 1e-3


def test_sure_tiles_that_disagree_are_weighed_and_an_erased_label_gives_way_to_a_near_runner_up():
    box, ramp = whole((4, 4, 20)), np.broadcast_to(np.linspace(0.05, 0.95, 20, dtype=np.float32), (4, 4, 20))
    sure = [np.where(np.arange(3) == winner, 0, -20)[:, None, None, None] + 0 * ramp for winner in (1, 2)]
    scores, _ = mean_of([(box, sure[0], ramp), (box, sure[1], 1 - ramp)], ramp.shape)
    before = scores.labels()
    assert before[0, 0].tolist() == [2] * 10 + [1] * 10
    after = before * (before == 2)
    scores.revise(before, after)
    assert after[0, 0].tolist() == [2] * 15 + [0] * 5


def test_one_class_that_is_not_a_number_is_refused():
    logits = np.zeros((118, 2, 2, 2), np.float32)
    logits[50, 1, 1, 1] = np.nan
    with pytest.raises(FBPError, match="not finite"):
        compression(118).compress(logits)
