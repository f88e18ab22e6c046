"""Augmentation is chosen from the images, and never changes a class."""

import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras.training import ShiftAndFlip
from roboc_keras.training.safe_moves import safe_moves

WANTED = ShiftAndFlip(2)
ARROW = np.abs(np.arange(9)[:, None] - 4) == np.arange(9) // 2
SHAPES = {"left": ARROW, "right": ARROW[:, ::-1], "up": ARROW.T, "down": ARROW.T[::-1]}


def drawn(names, count=200, seed=0):
    """Each class's shape at a random place on a noisy ground."""
    random = np.random.default_rng(seed)
    images, labels = 0.4 * random.random((count, 32, 32, 3), np.float32), np.arange(count) % len(names)
    for image, label in zip(images, labels, strict=True):
        top, left = random.integers(0, 23, 2)
        image[top : top + 9, left : left + 9][SHAPES[names[label]]] = random.uniform(0.7, 1, 3)
    return images, labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("names", "flip"), [(["left", "right"], False), (["up", "down", "left"], False), (["up", "down"], True)]
)
def test_arrows_are_mirrored_only_where_that_leaves_them_as_they_are(names, flip, seed):
    assert safe_moves(WANTED, *drawn(names, seed=seed)) == ShiftAndFlip(2, flip)


def test_classes_that_differ_by_place_alone_are_neither_shifted_nor_mirrored():
    labels = np.arange(200) % 4
    images = 0.3 * np.random.default_rng(0).random((200, 32, 32, 1), np.float32)
    images[np.arange(200), :, 10 + labels] = 1
    assert safe_moves(WANTED, images, labels) == ShiftAndFlip(0, False)


def test_digits_are_not_mirrored(shared_data):
    test = rk.data.load("mnist", data_dir=shared_data / "mnist", splits=("test",)).test
    assert not safe_moves(WANTED, rk.data.as_pixels(test.images[:200]), test.labels[:200]).flip


def test_images_that_face_either_way_are_mirrored():
    train = rk.data.load("fashion_mnist_sample").train
    images, labels = rk.data.as_pixels(train.images[:500]), train.labels[:500]
    assert not safe_moves(WANTED, images, labels).flip  # Every shoe points left.
    images[::2] = images[::2, :, ::-1].copy()
    assert safe_moves(WANTED, images, labels).flip
