"""A model without class names is scored in its own order of classes, or not at all."""

import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras.evaluation import class_order

NUMBERS = [str(number) for number in range(12)]
WORDS = ["ant", "bee", "cat", "dog"]


def reader(classes):
    """It answers with the number of the brightest pixel."""
    return keras.Sequential([keras.Input((classes, 1, 1)), keras.layers.Flatten()])


def dataset(names, labels, answers):
    images = np.eye(len(names), dtype=np.float32)[answers][..., None, None]
    test = rk.data.Split(images, np.asarray(labels))
    return rk.data.Dataset("photos", None, None, test, len(names), tuple(names))


@pytest.mark.parametrize("trained_order", [NUMBERS, sorted(NUMBERS)])
def test_accuracy_tells_text_order_from_numeric_order(trained_order):
    labels = np.arange(36) % 12
    answers = [trained_order.index(str(label)) for label in labels]
    matched = class_order.matched(dataset(NUMBERS, labels, answers), reader(12), 12)
    assert matched.test.labels.tolist() == answers and list(matched.class_names) == trained_order


def test_an_order_that_accuracy_cannot_tell_is_asked_for():
    guesses = np.random.default_rng(0).integers(12, size=120)
    with pytest.raises(ValueError, match=r"--class_names=0,1,2,3.*--class_names=0,1,10,11,2,"):
        class_order.matched(dataset(NUMBERS, np.arange(120) % 12, guesses), reader(12), 12)


def test_words_in_another_order_are_refused_with_the_order_that_fits(command):
    labels, trained_order = np.arange(40) % 4, ["cat", "ant", "bee", "dog"]
    images = dataset(WORDS, labels, [trained_order.index(WORDS[label]) for label in labels]).test.images
    np.savez("words.npz", x_test=images, y_test=labels, class_names=WORDS)
    reader(4).save("m.keras")
    flags = ("--model=m.keras", "--dataset=words.npz", "--output_dir=out")
    assert command(*flags, "--examples=4").endswith(" --class_names=cat,ant,bee,dog\n")
    command(*flags, "--class_names=cat,ant,bee,dog")
    assert rk.Report.load("out").clean_accuracy == 1


def test_a_poor_model_is_not_taken_for_one_in_another_order():
    random, classifier = np.random.default_rng(0), reader(4)
    uneven = np.repeat([0, 1, 2, 3], [300, 20, 20, 20])
    cases = [(uneven, np.full(360, 1)), (uneven, np.maximum(uneven, 1))]
    cases += [random.integers(4, size=(2, count)) for count in (8, 12, 20, 40, 100, 400) for _ in range(3)]
    for labels, answers in cases:
        matched = class_order.matched(dataset(WORDS, labels, answers), classifier, 4)
        np.testing.assert_array_equal(matched.test.labels, labels)
