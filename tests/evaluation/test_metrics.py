import numpy as np
import pytest
from scipy import stats

from nnunet_fbp.evaluation.metrics import compare_masks
from nnunet_fbp.evaluation.statistics import mean_with_interval


def test_metrics_of_shifted_cubes_are_the_analytic_ones():
    a, b = np.zeros((2, 20, 20, 20), bool)
    a[2:12, 2:12, 2:12], b[5:15, 2:12, 2:12] = True, True
    expected = {"dice": 0.7, "jaccard": 7 / 13, "sensitivity": 0.7, "hd95_mm": 6, "surface_dice": 1}
    expected |= {"volume_error_ml": 0, "volume_error_percent": 0}
    assert compare_masks(a, b, (2.0, 1.0, 1.0), tolerance_mm=6) == pytest.approx(expected)
    assert compare_masks(a, b, (2.0, 1.0, 1.0), tolerance_mm=0)["surface_dice"] == pytest.approx(7 * 36 / 488)


def test_an_absent_organ_has_no_score_and_a_missed_one_zero():
    empty, full = np.zeros((3, 3, 3), bool), np.ones((3, 3, 3), bool)
    assert np.isnan(list(compare_masks(empty, empty, (1, 1, 1), 2).values())).all()
    assert list(compare_masks(empty, full, (1, 1, 1), 2).values()) == pytest.approx(
        [0, 0, 0, np.nan, 0, -0.027, -100], nan_ok=True
    )


def test_intervals_and_p_values_are_scipys():
    a, b = np.random.default_rng(0).normal(size=(2, 9))
    expected, found = stats.ttest_rel(a, b), mean_with_interval([*(a - b), np.nan])
    assert (found["p"], found["low"], found["high"]) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
