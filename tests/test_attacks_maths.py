"""The attacks' parts against plain NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.optimize import brentq, linprog
from scipy.special import log_softmax

from roboc_keras.attacks import losses
from roboc_keras.attacks.apgd import checkpoint_windows
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.fab import shortest_moves
from roboc_keras.attacks.square import pattern, window_sides
from roboc_keras.balls import L1, L2, Linf
from tests.attacks_support import ORDER, lengths

LOGITS = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)
LABELS, TARGETS = np.int32([0, 1, 2, 3, 4, 0]), np.int32([1, 2, 3, 4, 0, 4])


def test_losses_match_their_formulas():
    for row, label, target, index in zip(np.float64(LOGITS), LABELS, TARGETS, range(6), strict=True):
        top, chance = np.sort(row)[::-1], np.exp(log_softmax(row))
        lead, aimed = np.delete(row, label).max() - row[label], row[target] - row[label]
        expected = {
            "margin": (lead, aimed),
            "dlr": (lead / (top[0] - top[2]), aimed / (top[0] - (top[2] + top[3]) / 2)),
            "plain_ce": (-np.log(chance[label]), np.log(chance[target])),
            "ce": (np.log(1 / chance[label] - 1), -np.log(1 / chance[target] - 1)),
        }
        for name, loss in losses.LOSSES.items():
            actual = loss(LOGITS, LABELS)[index], loss(LOGITS, LABELS, TARGETS)[index]
            np.testing.assert_allclose(actual, expected[name], rtol=1e-4)


def test_log_odds_climb_the_same_way_as_cross_entropy():
    rows = Examples(None, LABELS)
    ours, plain = (
        losses.probe(tf.identity, tf.constant(LOGITS), rows, loss)[1] for loss in ("ce", "plain_ce")
    )
    np.testing.assert_allclose(L2(1).unit(ours), L2(1).unit(plain), atol=1e-6)


def test_dlr_is_the_margin_when_classes_are_too_few():
    labels = LABELS % 2
    for logits, targets in ((LOGITS[:, :2], None), (LOGITS[:, :3], 1 - labels)):
        np.testing.assert_array_equal(
            losses.dlr(logits, labels, targets), losses.margin(logits, labels, targets)
        )


def test_nan_logits_are_fooled_and_ties_go_to_the_first_class():
    logits = np.float32([[np.nan, np.nan], [1, np.nan], [0, 0], [0, 0], [1, -np.inf]])
    assert losses.fooled(logits, [0, 0, 0, 1, 0]).numpy().tolist() == [True, True, False, True, False]


def test_apgd_checkpoints_are_the_papers():
    assert np.flatnonzero(checkpoint_windows(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]
    assert checkpoint_windows(2).tolist() == [0, 1, 1]


def shortest_length(ball, point, normal, height):
    size = len(point)
    if ball.name == "l2":

        def move(time):
            return np.clip(point + time * normal, 0, 1) - point

        return np.linalg.norm(move(brentq(lambda time: height + normal @ move(time), -1e4, 1e4)))
    # The unknowns are the move and a bound on its entries: one for all in Linf, one each in L1.
    bound = np.ones((size, 1)) if ball.name == "linf" else np.eye(size)
    extra, eye = bound.shape[1], np.eye(size)
    return linprog(
        np.r_[np.zeros(size), np.ones(extra)],
        np.block([[eye, -bound], [-eye, -bound]]),
        np.zeros(2 * size),
        [np.r_[normal, np.zeros(extra)]],
        [-height],
        [*zip(-point, 1 - point, strict=True), *[(0, None)] * extra],
    ).fun


@pytest.mark.parametrize("ball", [Linf(1), L2(1), L1(1)], ids=lambda ball: ball.name)
def test_fab_takes_the_shortest_move_to_the_plane(ball):
    random = np.random.default_rng(0)
    points = random.uniform(-0.3, 1.3, (8, 40)).clip(0, 1).astype(np.float32)
    normals = np.float32(random.normal(size=points.shape) * (random.random(points.shape) > 0.2))
    heights = np.float32([-6, -3, -0.5, 0, 0.1, 2, 6, 1000])
    moves = shortest_moves(ball, normals, [(points, heights)])[0].numpy()
    np.testing.assert_allclose((normals * moves).sum(axis=1)[:-1], -heights[:-1], atol=1e-4)
    expected = [
        shortest_length(ball, *map(np.float64, case))
        for case in zip(points[:-1], normals, heights, strict=False)
    ]
    np.testing.assert_allclose(lengths(ball, moves[:-1]), expected, rtol=1e-4, atol=1e-6)
    out_of_reach = np.where(normals[-1] == 0, points[-1], normals[-1] < 0)
    np.testing.assert_allclose(points[-1] + moves[-1], out_of_reach, atol=1e-6)


@pytest.mark.parametrize(("ball", "power"), [(L2(1), 2), (L1(1), 4)])
@pytest.mark.parametrize("side", [3, 4, 5, 9])
def test_square_pattern_is_a_bump_above_a_dip(ball, power, side):
    def unit(values):
        return values / np.linalg.norm(values.ravel(), ORDER[ball.name])

    def bump(height):
        values = np.zeros((height, side))
        for row, column in np.ndindex(values.shape):
            distance = max(abs(row - height // 2), abs(column - side // 2))
            values[row, column] = sum((ring + 1) ** -power for ring in range(distance, side // 2 + 1))
        return unit(values)

    expected = np.zeros((12, 11))
    expected[2 : 2 + side, 1 : 1 + side] = unit(np.vstack([bump(side // 2), -bump(side - side // 2)]))
    offsets = [tf.range(12.0)[None] - 2, tf.range(11.0)[None] - 1]
    np.testing.assert_allclose(pattern(ball, offsets, [tf.constant(float(side))] * 2)[0], expected, atol=1e-6)


def test_square_windows_shrink_on_schedule():
    def sides(ball, *grid):
        shape, queries = tf.TensorShape((None, *grid, 1)), (0, 10, 11, 51, 4001, 9000)
        return np.transpose([window_sides(float(query), shape, ball) for query in queries]).tolist()

    assert sides(Linf(1), 28, 28) == [[25, 25, 18, 13, 2, 1]] * 2
    assert sides(L2(1), 28, 28) == [[25, 25, 19, 13, 3, 3]] * 2
    assert sides(Linf(1), 1, 1000) == [[1] * 6, [800, 800, 400, 200, 6, 2]]
