import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import roboc_keras as rk
from roboc_keras.heads import class_names, encoder, head
from roboc_keras.layers import NamedDense, OrthogonalDense
from tests.head_support import random
from tests.training_support import mirrored

IMAGES, LABELS = random(8, 4, 4, 1), np.arange(8) % 3


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, finish=None, **kwargs):
        super().__init__(**kwargs)
        self.top = OrthogonalDense(3, class_names=["a", "b", "c"])  # First, so that order cannot find it.
        self.body = keras.Sequential([layers.Flatten(), layers.Dense(8), layers.Dropout(0.5)])
        self.finish = finish or (lambda logits: logits)

    def build(self, input_shape):
        self.body.build(input_shape)
        self.top.build((None, 8))

    def call(self, images, training=False):
        return self.finish(self.top(self.body(images, training=training)))


class Doubling(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return super().call(2 * inputs, training=training)


def stack(*more, kind=keras.Sequential):
    return kind([keras.Input((4, 4, 1)), *more])


def body():
    return layers.Flatten(), layers.Dense(8)


def functional(*steps):
    images = outputs = keras.Input((4, 4, 1))
    for step in steps:
        outputs = step(outputs)
    return keras.Model(images, outputs)


SHAPES = {
    "sequential": lambda: stack(*body(), OrthogonalDense(3)),
    "no input": lambda: keras.Sequential([*body(), OrthogonalDense(3)]),
    "functional": lambda: functional(*body(), OrthogonalDense(3)),
    "nested": lambda: functional(layers.Rescaling(2), stack(functional(*body(), OrthogonalDense(3)))),
    "nested head alone": lambda: stack(*body(), keras.Sequential([OrthogonalDense(3)])),
    "ordinary": lambda: stack(*body(), layers.Dense(3, use_bias=False)),
    "subclassed": Subclassed,
    "subclassed, nested": lambda: functional(layers.Rescaling(2), Subclassed()),
    "Sequential with its own call": lambda: stack(*body(), OrthogonalDense(3), kind=Doubling),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_encoder_then_head_is_the_classifier(shape):
    classifier = SHAPES[shape]()
    model = encoder(classifier)
    features = tf.function(model)(IMAGES)
    np.testing.assert_allclose(features @ head(classifier).kernel.numpy(), classifier(IMAGES), atol=1e-5)
    shared = {id(weight) for weight in model.trainable_weights + head(classifier).trainable_weights}
    assert shared == {id(weight) for weight in classifier.trainable_weights}


def test_a_shared_head_is_cut_where_the_output_uses_it():
    top = OrthogonalDense(3)
    stack(*body(), top)
    classifier = stack(*body(), top)
    np.testing.assert_allclose(top(encoder(classifier)(IMAGES)), classifier(IMAGES), atol=1e-5)


def test_names_are_found_or_none():
    assert class_names(Subclassed()) == ("a", "b", "c")
    assert class_names(stack(*body(), NamedDense(2, ["x", "y"]), layers.Softmax())) == ("x", "y")
    assert class_names(stack(*body())) is None
    assert class_names(stack(layers.Flatten())) is None
    assert class_names(functional(*body(), lambda features: features * 2)) is None
    assert class_names(keras.Model()) is None


@pytest.mark.parametrize("last", [layers.ReLU, layers.BatchNormalization])
def test_a_layer_that_does_not_make_the_logits_is_no_head(last):
    with pytest.raises(ValueError, match="no head"):
        head(stack(*body(), OrthogonalDense(3), last()))


def test_a_subclass_that_alters_its_logits_is_refused():
    with pytest.raises(ValueError, match="unchanged"):
        encoder(Subclassed(finish=lambda logits: -logits))(IMAGES)


def test_encoder_of_a_subclass_passes_on_the_training_mode():
    model = encoder(Subclassed(finish=layers.Softmax()))
    assert np.all(model(IMAGES) != 0)
    assert np.any(model(IMAGES, training=True) == 0)


def test_encoder_of_a_subclass_trains_it_and_reloads(tmp_path):
    classifier = Subclassed()
    before = classifier(IMAGES)
    model = encoder(classifier)
    model.compile("sgd", rk.CompactnessLoss(head(classifier)))
    model.fit(IMAGES, LABELS, verbose=0)
    assert not np.allclose(classifier(IMAGES), before)
    model.save(tmp_path / "encoder.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "encoder.keras")(IMAGES), model(IMAGES))


def test_replicas_that_interleave_keep_their_own_features():
    def meet(logits):
        """Hand over to the other replica between the head and the end of the call."""
        tf.distribute.get_replica_context().merge_call(lambda strategy: None)
        return logits

    strategy = mirrored(2)
    with strategy.scope():
        classifier = Subclassed(finish=meet)
        classifier.build(IMAGES.shape)
        model = encoder(classifier)
    halves = strategy.experimental_distribute_values_from_function(
        lambda replica: tf.constant(np.split(IMAGES, 2)[replica.replica_id_in_sync_group])
    )
    features = tf.function(lambda: strategy.run(model, (halves,)).values)()
    np.testing.assert_allclose(np.concatenate(features), classifier.body(IMAGES), atol=1e-6)


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_trainer_trains_a_subclassed_model(replicas):
    keras.utils.set_random_seed(0)
    images = np.repeat(np.eye(4, dtype="float32")[LABELS], 4, axis=1).reshape(IMAGES.shape)
    attack = rk.attacks.PGD(rk.Linf(0.1), steps=2)
    with (mirrored(2) if replicas > 1 else tf.distribute.get_strategy()).scope():
        classifier = Subclassed()
        trainer = rk.AdversarialTrainer(classifier, rk.objectives.Compactness(alpha=0.3), attack)
        trainer.compile(optimizer=keras.optimizers.Adam(0.05))
    history = trainer.fit(np.tile(images, (40, 1, 1, 1)), np.tile(LABELS, 40), epochs=3, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]
    np.testing.assert_array_equal(np.argmax(classifier(attack(classifier, images, LABELS)), axis=1), LABELS)
    np.testing.assert_allclose(classifier.top.kernel, 10 * rk.centers.orthogonal(8, 3), rtol=1e-6)
