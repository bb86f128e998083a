import math

import numpy as np
import pytest
from scipy import stats

from model.submit.statistics import Summary, lower_by, summarize

SAMPLE, REFERENCE = [1.050, 1.052, 1.049], [1.061, 1.058, 1.060, 1.064]


def test_summary_matches_a_table_of_students_t():
    summary = summarize([1.0, 2.0, 3.0])
    reach = 4.303 / math.sqrt(3)
    assert (summary.count, summary.mean, summary.std) == (3, 2.0, 1.0)
    assert summary.interval == pytest.approx((2 - reach, 2 + reach), abs=1e-3)


def test_one_value_has_no_spread():
    assert summarize([1.5]) == Summary(1, 1.5, None, None)


@pytest.mark.parametrize("values", [[], [1.0, math.nan], [math.inf]])
def test_summary_refuses_what_has_no_mean(values):
    with pytest.raises(ValueError, match="finite"):
        summarize(values)


@pytest.mark.parametrize("margin", [0, 0.003, 0.02])
def test_two_samples_agree_with_scipys_welch(margin):
    ours = lower_by(summarize(SAMPLE), summarize(REFERENCE), margin)
    shifted = np.subtract(REFERENCE, margin)
    theirs = stats.ttest_ind(shifted, SAMPLE, equal_var=False, alternative="greater")
    assert (ours.t, ours.degrees_of_freedom, ours.p_value) == pytest.approx(
        (theirs.statistic, theirs.df, theirs.pvalue)
    )


def test_an_exact_reference_agrees_with_scipys_one_sample_test():
    ours = lower_by(summarize(SAMPLE), summarize([1.06]), 0.003)
    theirs = stats.ttest_1samp(SAMPLE, 1.057, alternative="less")
    assert (ours.degrees_of_freedom, ours.p_value) == pytest.approx((2, theirs.pvalue))


def test_no_test_without_variation():
    assert lower_by(summarize([0.5]), summarize(REFERENCE), 0.003) is None
    assert lower_by(summarize([0.1, 0.1, 0.1]), summarize([1.06]), 0.003) is None
