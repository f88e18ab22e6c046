"""The blocks of docs/your-model.md that hand a classifier to other libraries."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

PAGE = (Path(__file__).parents[1] / "docs" / "your-model.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"```py(?:thon)?\n(.*?)```", PAGE, re.DOTALL)


def run(marker, names):
    (block,) = (block for block in BLOCKS if marker in block)
    names = dict(names)
    exec(block, names)
    return names


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    return run("softened = ", run("encoder.fit(", {}))


def accuracy(names, images):
    return np.mean(np.argmax(names["classifier"](images), axis=1) == names["labels"])


def input_gradient(model, images, labels):
    images = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(images)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images)))
    return tape.gradient(loss, images).numpy()


@pytest.mark.parametrize(
    ("peer", "result"),
    [("cleverhans", "one_step"), *((peer, "adversarial") for peer in ("cleverhans", "foolbox", "art"))],
)
def test_a_peers_attack_stays_in_the_ball_and_lowers_accuracy(trained, peer, result):
    pytest.importorskip(peer)
    names = run({"foolbox": "import foolbox"}.get(peer, f"from {peer}."), trained)
    adversarial = np.asarray(names[result])
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert np.abs(adversarial - names["images"]).max() <= 0.1 + 1e-6
    assert accuracy(names, adversarial) < accuracy(names, names["images"]) - 0.3


def test_the_art_wrapper_returns_our_logits_and_input_gradients(trained):
    pytest.importorskip("art")
    names = run("from art.", trained)
    wrapped, softened, images, labels = (names[name] for name in ("wrapped", "softened", "images", "labels"))
    np.testing.assert_allclose(wrapped.predict(images), softened(images), atol=1e-6)
    gradient = wrapped.loss_gradient(images, np.eye(10)[labels])
    np.testing.assert_allclose(gradient, input_gradient(softened, images, labels), atol=1e-7)


def test_softening_restores_the_gradient_at_a_class_centre(trained):
    head, labels = trained["head"], np.arange(10)
    centres = head.kernel.numpy().T
    assert np.abs(input_gradient(head, centres, labels)).max() < 1e-30
    softened = keras.Sequential([head, trained["softened"].layers[-1]])
    assert np.abs(input_gradient(softened, centres, labels)).max(axis=1).min() > 1e-4
