import itertools

import numpy as np
import pytest

from roboc_keras import centers
from roboc_keras.centers import fields


def algorithm_1(doublings):
    matrix = np.array([[2 ** (-doublings / 2)]])
    for _ in range(doublings):
        matrix = np.block([[matrix, -matrix], [matrix, matrix]])
    return matrix


def generate_opt_means(width, classes):
    means = np.zeros((classes, width))
    means[0, 0] = 1
    for i in range(1, classes):
        for j in range(i):
            means[i, j] = -(1 + means[i] @ means[j] * (classes - 1)) / (means[j, j] * (classes - 1))
        if i < width:
            means[i, i] = np.sqrt(max(0, 1 - means[i] @ means[i]))
    return means.T


def cosines(matrix):
    matrix = matrix.astype(np.float32)
    return matrix.T @ matrix - np.eye(matrix.shape[1], dtype=np.float32)


@pytest.mark.parametrize("doublings", range(9))
def test_powers_of_two_follow_algorithm_1(doublings):
    width = 2**doublings
    for classes in {1, min(3, width), min(10, width), width}:
        expected = algorithm_1(doublings)[:, :classes]
        np.testing.assert_allclose(centers.orthogonal(width, classes), expected, rtol=1e-14)


def test_every_width_is_orthogonal_and_dense():
    for width in range(1, 200):
        for classes in {1, min(2, width), min(3, width), min(10, width), (width + 1) // 2, width}:
            matrix = centers.orthogonal(width, classes)
            assert matrix.shape == (width, classes)
            assert np.abs(matrix.T @ matrix - np.eye(classes)).max() < 1e-12, (width, classes)
            assert np.abs(matrix).min() * np.sqrt(width) > 0.1, (width, classes)


@pytest.mark.parametrize(
    ("width", "classes"),
    [(200, 10), (200, 200), (768, 100), (1280, 1000), (100, 100), (52, 52), (92, 44), (6, 2), (7, 1)],
)
def test_entries_have_one_size_where_hadamard_blocks_fit(width, classes):
    matrix = centers.orthogonal(width, classes)
    np.testing.assert_allclose(np.abs(matrix), width**-0.5)
    assert np.abs(cosines(matrix)).max() < 1e-5


def test_every_multiple_of_four_has_equal_entries_for_ten_classes():
    for width in range(12, 1300, 4):
        assert np.ptp(np.abs(centers.orthogonal(width, 10))) == 0, width


@pytest.mark.parametrize("width", [2**20, 3 * 2**18, 100_003])
def test_a_wide_head_builds_only_its_columns(width):
    matrix = centers.orthogonal(width, 3)  # The square matrix would take 80 GB or more.
    np.testing.assert_allclose(matrix.T @ matrix, np.eye(3), atol=1e-9)


@pytest.mark.parametrize(
    ("width", "classes", "largest"),
    [
        (16, 128, 1 / 4),
        (16, 1024, 1 / 2),
        (32, 1024, 1 / 4),
        (32, 2000, 1 / 2),
        (64, 100, 1 / 8),
        (64, 2048, 1 / 8),
        (64, 2500, 1 / 4),
        (128, 3000, 1 / 8),
        (256, 2000, 1 / 16),
        (512, 1000, 1 / 16),
        (768, 1000, 1 / 16),
        (200, 1000, 0.16),
        (255, 1000, 17 / 255),
        (24, 1000, 2 / 3),
    ],
)
def test_codes_reach_their_cosine(width, classes, largest):
    matrix = centers.orthogonal(width, classes)
    assert matrix.shape == (width, classes)
    np.testing.assert_allclose(np.abs(matrix), width**-0.5)
    assert centers.welch_bound(width, classes) <= np.abs(cosines(matrix)).max() <= largest + 1e-6


def test_codes_beat_random_signs_at_any_width():
    rng = np.random.default_rng(0)
    for width in [*range(16, 40), *rng.integers(40, 300, 20).tolist()]:
        classes = int(rng.integers(width + 1, 500))
        signs = rng.choice([-1, 1], (width, classes)) / np.sqrt(width)
        ours = np.abs(cosines(centers.orthogonal(width, classes))).max()
        assert ours < np.abs(cosines(signs)).max(), (width, classes)


@pytest.mark.parametrize(
    ("width", "classes", "largest"),
    # The best possible are cos 36°, −1/3, 1/√5, 0 and −1/9.
    [(2, 10, 0.8091), (3, 4, -0.33), (3, 12, 0.45), (8, 16, 0.01), (9, 10, -0.1)],
)
def test_narrow_heads_come_near_the_best_packing(width, classes, largest):
    matrix = centers.orthogonal(width, classes)
    np.testing.assert_allclose(np.linalg.norm(matrix, axis=0), 1)
    assert (matrix.T @ matrix)[np.triu_indices(classes, 1)].max() < largest
    assert np.all(matrix != 0)


@pytest.mark.parametrize(("width", "classes"), [(1, 2), (9, 10), (10, 10), (64, 10), (50, 37)])
def test_max_mahalanobis_is_generate_opt_means(width, classes):
    matrix = centers.max_mahalanobis(width, classes)
    np.testing.assert_allclose(matrix, generate_opt_means(width, classes), atol=1e-6)
    np.testing.assert_allclose((matrix.T @ matrix)[np.triu_indices(classes, 1)], -1 / (classes - 1))


@pytest.mark.parametrize(
    ("build", "width", "classes", "message"),
    [
        (centers.orthogonal, 0, 3, "at least one"),
        (centers.orthogonal, 1, 3, "Widen"),
        (centers.orthogonal, 8, 1025, "at most 1,024"),
        (centers.orthogonal, 31, 1025, "at most 1,024"),
        (centers.orthogonal, 10**6, 10**6, "limit"),
        (centers.max_mahalanobis, 8, 10, "2 to 9 classes"),
    ],
)
def test_impossible_sizes_are_refused(build, width, classes, message):
    with pytest.raises(ValueError, match=message):
        build(width, classes)


def test_a_generator_reaches_every_element_of_its_field():
    for prime, degree in itertools.product([2, 3, 7], [1, 2, 3]):
        assert fields.prime_power(prime**degree) == (prime, degree)
        assert sorted(fields.powers(prime, degree)) == list(range(1, prime**degree))
    assert fields.prime_power(1) is fields.prime_power(12) is None
