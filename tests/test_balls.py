import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from roboc_keras import balls
from roboc_keras.balls import L1, L2, Linf
from tests.attacks_support import assert_valid, lengths

every_ball = pytest.mark.parametrize("ball", [Linf(0.1), L2(0.7), L1(3.0)], ids=lambda ball: ball.name)
SEED = np.int32([1, 2])


def draw(seed, count=16, spread=1.0):
    random = np.random.default_rng(seed)
    images = random.uniform(-0.2, 1.2, (count, 5, 7, 3)).clip(0, 1).astype(np.float32)
    return images, (spread * random.normal(size=images.shape)).astype(np.float32)


def nearest_in_l1(image, wanted, epsilon):
    """Interpolate the threshold between the sorted knots."""
    room, size = np.where(wanted > 0, 1 - image, image), np.abs(wanted)
    knots = np.sort(np.concatenate([[0], size, np.maximum(size - room, 0)]))[::-1]
    sums = [np.clip(size - knot, 0, room).sum() for knot in knots]
    return image + np.sign(wanted) * np.clip(size - np.interp(epsilon, sums, knots), 0, room)


@every_ball
@pytest.mark.parametrize("spread", [1e-3, 0.1, 1, 100])
def test_projection_lands_in_ball_and_box_and_stays_there(ball, spread):
    images, noise = draw(0, spread=spread)
    projected = ball.project(images, images + noise).numpy()
    assert_valid(ball, images, projected)
    assert ball.contains(images, projected).numpy().all()
    np.testing.assert_allclose(ball.project(images, projected), projected, atol=1e-6)
    np.testing.assert_allclose(ball.norm(noise), lengths(ball, noise), rtol=1e-5)


@every_ball
def test_contains_rejects_far_points_and_bad_pixels(ball):
    images = np.zeros((4, 3, 3, 1), np.float32)
    candidates = images + np.float32([0.01, 0.9, -0.01, np.nan])[:, None, None, None]
    assert ball.contains(images, candidates).numpy().tolist() == [True, False, False, False]


def test_l1_projection_on_a_worked_example():
    image = np.float32([[0.8, 0.5, 0.5, 0.5]])
    projected = L1(0.7).project(image, image + np.float32([0.9, -0.5, 0.2, 0]))
    np.testing.assert_allclose(projected - image, [[0.2, -0.4, 0.1, 0]], atol=1e-6)


@pytest.mark.parametrize("epsilon", [0.0, 0.3, 5.0, 1000.0])
def test_l1_projection_matches_sorting(epsilon):
    images, noise = draw(1)
    projected = L1(epsilon).project(images, images + noise).numpy()
    for image, wanted, result in zip(np.float64(images), np.float64(noise), projected, strict=True):
        np.testing.assert_allclose(
            result.ravel(), nearest_in_l1(image.ravel(), wanted.ravel(), epsilon), atol=2e-6
        )


@pytest.mark.parametrize("epsilon", [0.01, 1.0, 4.0])
def test_l2_projection_spends_what_clipping_frees(epsilon):
    images, noise = draw(1)
    projected = L2(epsilon).project(images, images + noise).numpy()
    for image, wanted, result in zip(np.float64(images), np.float64(noise), projected, strict=True):
        low, high = 0.0, 1.0
        for _ in range(40):
            middle = (low + high) / 2
            point = np.clip(image + middle * wanted, 0, 1)
            low, high = (middle, high) if np.linalg.norm(point - image) <= epsilon else (low, middle)
        np.testing.assert_allclose(result, point, atol=1e-5)


@every_ball
@pytest.mark.parametrize("scale", [1e-8, 1e-30, 1e25])
def test_direction_is_uphill_of_length_one_at_any_scale(ball, scale):
    _, gradient = draw(2)
    direction = ball.direction(gradient).numpy()
    np.testing.assert_allclose(lengths(ball, direction), 1, rtol=1e-5)
    assert (direction * gradient >= 0).all()
    np.testing.assert_allclose(ball.direction(gradient * np.float32(scale)), direction, atol=1e-6)


@every_ball
def test_direction_treats_nan_as_zero_and_keeps_the_sign_of_infinity(ball):
    gradient = np.float32([[0, 0, 0], [np.nan] * 3, [np.nan, -2, 0], [np.inf, 0, 0]])
    np.testing.assert_allclose(
        ball.direction(gradient), [[0, 0, 0], [0, 0, 0], [0, -1, 0], [1, 0, 0]], atol=1e-6
    )


def test_l1_direction_moves_the_top_percent_of_the_pixels_that_can_move():
    gradient = np.random.default_rng(0).normal(size=(1, 784)).astype(np.float32)
    at = np.float32(np.arange(784) % 2)[None]
    free = np.where((gradient > 0) == (at == 0), gradient, 0)
    expected = np.sign(free) * (np.abs(free) >= np.quantile(np.abs(free), 0.99))
    np.testing.assert_allclose(L1(1).direction(gradient, at), expected / np.abs(expected).sum())


@pytest.mark.parametrize("kind", [Linf, L2, L1])
def test_random_start_is_seeded_and_uniform(kind):
    ball, images = kind(0.4), np.full((20_000, 1, 3, 1), 0.5, np.float32)
    start = ball.random_start(images, SEED).numpy()
    assert_valid(ball, images, start)
    np.testing.assert_array_equal(start, ball.random_start(images, SEED))
    assert (start != ball.random_start(images, SEED + 1).numpy()).any()
    # In three dimensions, half the radius holds an eighth of the volume.
    assert (lengths(ball, start - images) < 0.2).mean() == pytest.approx(1 / 8, abs=0.01)
    np.testing.assert_allclose(start.mean(axis=0), 0.5, atol=0.01)


@every_ball
def test_epsilon_can_be_a_tensor_in_a_graph(ball):
    images, noise = draw(3)
    project = tf.function(lambda eps: dataclasses.replace(ball, epsilon=eps).project(images, images + noise))
    np.testing.assert_allclose(
        project(tf.constant(0.05)), type(ball)(0.05).project(images, images + noise), atol=1e-6
    )


def test_balls_are_named_hashable_values():
    assert [balls.named(norm, 1) for norm in ("Linf", "l2", "l1")] == [Linf(1.0), L2(1.0), L1(1.0)]
    assert len({Linf(1), L2(1), L2(1.0)}) == 2
    with pytest.raises(ValueError, match="linf, l2 or l1"):
        balls.named("l3", 1)


@pytest.mark.parametrize("epsilon", [-0.1, np.nan, np.inf, "8/255", None])
def test_bad_epsilon_is_refused(epsilon):
    with pytest.raises(ValueError, match="`epsilon` must be"):
        Linf(epsilon)
