"""Link and feature selection, against the papers' tables and equations."""

import itertools

import numpy as np
import pytest
from sklearn.metrics import mutual_info_score

from scenewise_trainer.fitting.causality import select_strongest_links
from scenewise_trainer.fitting.genetic import build_fitness_function, evolve_mask
from scenewise_trainer.fitting.information_gain import (
    compute_information_gain,
    select_best_features,
)


def parse_table(text):
    return np.array([line.split() for line in text.strip().splitlines()], float)


# The scenery paper's tables. Rows are forest, sky, coast, mountain, prairie and river.
TABLE_2 = parse_table("""
    .370 .289 .0051 .0269 .037 .0013 .108 .075 .0849 .00332 1.611e-5 .00062
    .0441 .0481 .0321 .0269 .343 .197 .0044 .0385 .211 .011 .0070 .0371
    .0099 .233 .188 .021 .0363 .0503 .0542 .0014 .0646 .1558 .0772 .109
    .085 .405 .0132 .0497 .0799 .0698 .1115 .0102 .0162 .1076 .0392 .0133
    .2401 .1143 .2400 .0045 .0140 .0268 .2151 .1146 .0006 .0161 .0140 .0002
    .1619 .4053 .1112 .0061 .0046 .0035 .0377 .0322 .1794 .0066 .0084 .0432
""")
TABLE_3_MASKS = parse_table("""
    1 1 1 1 1 0 1 1 1 1 0 0
    1 1 1 1 1 1 0 1 1 0 0 1
    0 1 1 0 1 1 1 0 1 1 1 1
    1 1 0 1 1 1 1 0 0 1 1 0
    1 1 1 0 1 1 1 1 0 1 1 0
    1 1 1 0 0 0 1 1 1 0 0 1
""").astype(bool)
TABLE_4 = parse_table("""
    1 0 0 0 0 0 0 0 1 0 0 0
    0 1 1 0 1 1 1 1 0 0 0 1
    0 0 1 1 0 0 0 1 0 0 1 1
    1 0 0 1 0 0 1 1 0 0 0 1
    1 0 1 0 1 0 1 1 1 0 1 0
    0 0 1 1 0 0 1 1 0 0 0 1
""").astype(bool)
TABLE_5 = parse_table("""
    .370 0 0 0 0 0 0 0 .0849 0 0 0
    0 .0481 .0321 0 .343 .197 .0044 .0385 0 0 0 .0371
    0 0 .188 .021 0 0 0 .0014 0 0 .0772 .109
    .085 0 0 .0497 0 0 .1115 .0102 0 0 0 .0133
    .2401 0 .2400 0 .0140 0 .2151 .1146 .0006 0 .0140 0
    0 0 .1112 .0061 0 0 .0377 .0322 0 0 0 .0432
""")
COAST = 2
ALL_MASKS = np.array(list(itertools.product([False, True], repeat=12)))[1:]


def generate_noisy_queries(class_index):
    return np.abs(
        TABLE_2[class_index] + np.random.default_rng(class_index).normal(0, 0.15, (60, 12))
    )


def test_table_2_masked_by_table_4_is_table_5():
    assert TABLE_2.sum(axis=1) == pytest.approx(1, abs=0.002)
    assert np.array_equal(TABLE_2 * TABLE_4, TABLE_5)


def test_equation_15_holds_for_every_published_mask_except_sky():
    is_valid = [build_fitness_function(TABLE_2, i, TABLE_2[[i]])(TABLE_4) for i in range(6)]
    assert np.argwhere(np.transpose(is_valid))[:, 1].tolist() == [0, COAST, 2, 3, 4, 5]


def test_threshold_selector_drops_a_quarter_as_in_table_3():
    masks = select_strongest_links(TABLE_2, 0.25)
    assert masks.sum(axis=1).tolist() == [9] * 6
    # The paper drops more than a quarter of the mountain's and the river's links.
    assert (masks == TABLE_3_MASKS).all(axis=1).tolist() == [1, 1, 1, 0, 1, 0]
    assert (masks >= TABLE_3_MASKS).all()


def test_threshold_selector_keeps_at_least_one_link():
    assert select_strongest_links(np.array([[0.3, 0.7]]), 0.99).tolist() == [[False, True]]


def test_fitness_equals_equations_14_to_16_as_written():
    queries, masks = generate_noisy_queries(3), ALL_MASKS[::41]
    expected = []
    for mask in masks:
        products = TABLE_2[:, mask].prod(axis=1)
        nearest = [np.linalg.norm((TABLE_2 - query)[:, mask], axis=1).argmin() for query in queries]
        expected.append(np.mean(np.equal(nearest, 3)) * ((products / products.sum()).argmax() == 3))
    assert any(expected)
    assert build_fitness_function(TABLE_2, 3, queries)(masks) == pytest.approx(expected)


@pytest.mark.parametrize("class_index", range(6))
def test_genetic_algorithm_approaches_exhaustive_search(class_index):
    fitness = build_fitness_function(TABLE_2, class_index, generate_noisy_queries(class_index))
    mask, fitness_curve = evolve_mask(fitness, 12, 21, 100, np.random.default_rng(0))
    assert fitness(mask[None])[0] == fitness_curve[-1] >= fitness(ALL_MASKS).max() - 0.04
    assert (np.diff(fitness_curve) >= 0).all()


def test_genetic_algorithm_outperforms_random_search():
    target = np.random.default_rng(1).random(24) < 0.5
    rng = np.random.default_rng(0)
    assert evolve_mask(lambda masks: (masks == target).mean(axis=1), 24, 21, 100, rng)[1][-1] > 0.95


def test_genetic_algorithm_usually_finds_a_mask_where_only_sparse_ones_are_fit():
    rng = np.random.default_rng(0)
    tau = np.exp(rng.normal(size=(4, 480)) - [[0.4], [0], [0], [0]])
    fitness = build_fitness_function(tau, 0, tau[[0]])
    assert not fitness(rng.random((1000, 480)) < 0.5).any()
    masks = np.array([evolve_mask(fitness, 480, 21, 100, rng)[0] for _ in range(20)])
    assert fitness(masks).mean() > 0.5


def test_all_links_are_kept_if_every_mask_has_zero_fitness():
    assert evolve_mask(lambda masks: np.zeros(len(masks)), 12, 21, 5, np.random.default_rng(0))[
        0
    ].all()


def test_information_gain_matches_scikit_learn_on_distinct_intervals():
    rng = np.random.default_rng(0)
    intervals = rng.integers(4, size=600)
    labels = np.where(rng.random(600) < 0.8, intervals % 3, rng.integers(3, size=600))
    expected = mutual_info_score(intervals, labels) / np.log(2)
    assert compute_information_gain(intervals * 0.1, labels) == pytest.approx(expected)


def test_noise_and_constants_have_no_gain_and_are_not_selected():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    noise = rng.normal(size=(3, 200))
    features = np.column_stack([noise[0], noise[1] + 2 * labels, np.ones(200), labels])
    assert [compute_information_gain(features[:, i], labels) for i in (0, 2, 3)] == pytest.approx(
        [0, 0, 1]
    )
    assert select_best_features(features, labels, 2).tolist() == [1, 3]
    assert select_best_features(features, labels, 9).tolist() == [0, 1, 2, 3]
