"""Chosen targets, inputs of any rank, datasets, and users' own attacks."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from roboc_keras.attacks import APGD, FAB, FGSM, PGD, Attack, CleverhansFGM, Square, as_attack
from roboc_keras.balls import L1, L2, Linf
from roboc_keras.inputs import checked
from tests.attacks_support import assert_valid, exact_distances, linear, predicted, sample

SHAPE, BALL = (4, 4, 1), Linf(0.05)
MODEL = linear(SHAPE, 4)
IMAGES, LABELS = sample(MODEL, SHAPE, 12, 0.4, 0.6)


def named(attack):
    return f"{attack.ball.name}-{attack.name}"


@pytest.mark.parametrize(
    "attack",
    [PGD(Linf(0.4), 10), PGD(L2(1.5), 10, early_stop=True), APGD(L1(5), 20, "dlr"), Square(Linf(0.4), 500)],
    ids=named,
)
def test_an_attack_goes_on_past_other_classes_to_its_target(attack):
    target = np.argmin(MODEL(IMAGES), axis=1)
    wrong_already = (target + 1) % 4
    found = attack(MODEL, IMAGES, wrong_already, target=target)
    assert_valid(attack.ball, IMAGES, found)
    np.testing.assert_array_equal(predicted(MODEL, found), target)


def test_one_target_serves_all_images():
    assert set(predicted(MODEL, PGD(Linf(0.4), 10)(MODEL, IMAGES, LABELS, target=2))) == {2}


@pytest.mark.parametrize(
    ("attack", "target", "message"),
    [
        (FAB(BALL), 1, "takes no `target`"),
        (APGD(BALL, targets=2), 1, "takes no `target`"),
        (PGD(BALL), 4, "`target` must lie in 0..3"),
        (PGD(BALL), -1, "`target` must be whole"),
        (PGD(BALL), [1, 2], "one for each of 12"),
        (PGD(BALL), LABELS, "true classes"),
    ],
)
def test_bad_targets_are_refused(attack, target, message):
    with pytest.raises(ValueError, match=message):
        attack(MODEL, IMAGES, LABELS, target=target)


@pytest.mark.parametrize(
    ("shape", "attack"),
    [
        ((40,), Square(Linf(1), 1000)),
        ((20, 2), Square(L2(1), 2000)),
        ((5, 8), Square(Linf(1), 1000)),
        ((2, 3, 4, 2), Square(Linf(1), 1000)),
        ((20, 2), APGD(L1(1), 10)),
        ((40,), CleverhansFGM(L2(1))),
    ],
    ids=lambda value: str(value) if isinstance(value, tuple) else named(value),
)
def test_inputs_of_any_rank_are_broken_where_they_can_be(shape, attack):
    model = linear(shape, 2)
    inputs, labels = sample(model, shape, 16, 0.45, 0.55)
    distances = exact_distances(attack.ball, model, inputs, labels)
    ball = dataclasses.replace(attack.ball, epsilon=float(np.median(distances)))
    found = dataclasses.replace(attack, ball=ball)(model, inputs, labels)
    assert_valid(ball, inputs, found)
    assert (predicted(model, found) != labels)[distances < 0.7 * ball.epsilon].all()


@pytest.mark.parametrize("batch", [None, 1, 4, 5])
@pytest.mark.parametrize(
    "labels", [LABELS, np.eye(4)[LABELS], LABELS[:, None]], ids=["index", "hot", "column"]
)
def test_a_dataset_is_read_once_batched_or_not(labels, batch):
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, labels)).shuffle(12, seed=0)
    images, found = checked(dataset.batch(batch, drop_remainder=batch == 4) if batch else dataset)
    assert sorted(map(bytes, images)) == sorted(map(bytes, IMAGES))
    np.testing.assert_array_equal(found, predicted(MODEL, images))


def test_an_attack_takes_a_dataset_and_refuses_a_bad_one():
    dataset = tf.data.Dataset.from_tensor_slices({"image": IMAGES, "label": LABELS})
    np.testing.assert_array_equal(FGSM(BALL)(MODEL, dataset), FGSM(BALL)(MODEL, IMAGES, LABELS))
    other_size = tf.data.Dataset.from_tensors({"image": IMAGES[0, :2], "label": LABELS[0]})
    for arguments, message in [
        ((dataset.repeat(),), "for ever"),
        ((dataset.take(0),), "empty"),
        ((dataset.concatenate(other_size),), "differ in shape"),
        ((dataset, LABELS), "its own labels"),
        ((tf.data.Dataset.from_tensor_slices(IMAGES),), r"must yield \(images, labels\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            FGSM(BALL)(MODEL, *arguments)


def test_a_function_and_a_subclass_can_each_be_fgsm():
    def one_step(classifier, images, labels, ball):
        images = tf.constant(images)
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, classifier(images))
        return ball.project(images, images + tf.sign(tape.gradient(loss, images)))

    class OneStep(Attack):
        def perturb(self, classifier, examples, random):
            return one_step(classifier, examples.images, examples.labels, self.ball)

    for attack, name in [(as_attack(one_step, BALL), "one_step"), (OneStep(BALL), "onestep")]:
        np.testing.assert_allclose(
            attack(MODEL, IMAGES, LABELS), FGSM(BALL)(MODEL, IMAGES, LABELS), atol=1e-6
        )
        assert (attack.name, attack.budget) == (name, "not stated")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda classifier, images, labels: np.add(images, 0.1, out=images), "outside"),
        (lambda classifier, images, labels: images[0], "must return images of shape"),
        (lambda images: images, r"function of \(classifier, images, labels\)"),
        (PGD, r"PGD\(ball\)"),
    ],
)
def test_a_faulty_function_is_refused_and_changes_nothing(function, message):
    images = IMAGES.copy()
    with pytest.raises(ValueError, match=message):
        as_attack(function, BALL)(MODEL, images, LABELS)
    np.testing.assert_array_equal(images, IMAGES)
