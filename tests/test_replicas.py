"""MirroredStrategy, on the logical CPUs that conftest.py sets up."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras.runs import hardware
from tests.training_support import (
    BALL,
    assert_same_weights,
    examples,
    linear_classifier,
    mirrored,
    trainer_of,
)


def trained(strategy):
    """Nine images at batch 8: the last batch leaves all replicas but one empty."""
    with strategy.scope():
        optimizer = rk.training.FusedAdamW(0.05, epsilon=0.01, global_clipnorm=0.1)
        objective = rk.objectives.Compactness(bound_weight=0.3)
        trainer = trainer_of(linear_classifier(), objective, None, optimizer, {"metrics": ["accuracy"]})
    history = trainer.fit(
        *examples(9), batch_size=8, epochs=2, validation_data=examples(11, seed=1), verbose=0
    )
    return trainer.classifier, history.history


@pytest.fixture(scope="module")
def alone():
    return trained(tf.distribute.get_strategy())


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_replicas_give_one_update_and_one_log(alone, replicas):
    classifier, history = trained(mirrored(replicas))
    assert_same_weights(classifier, alone[0])
    assert history == {name: pytest.approx(values, rel=1e-5) for name, values in alone[1].items()}


def test_a_short_last_batch_counts_and_leaves_batch_norm_finite():
    def weights(count):
        with mirrored(2).scope():
            trainer = trainer_of(linear_classifier(keras.layers.BatchNormalization()))
        trainer.fit(*(array[:count] for array in examples(9)), batch_size=8, shuffle=False, verbose=0)
        return np.concatenate([weight.ravel() for weight in trainer.classifier.get_weights()])

    with_ninth = weights(9)
    assert np.isfinite(with_ninth).all()
    assert not np.allclose(with_ninth, weights(8))


def test_noise_differs_between_replicas_and_steps_and_repeats_between_runs():
    def draws():
        seen = {"start": [], "move": [], "mask": []}

        class Recording(rk.objectives.Compactness):
            def robust(self, network, images, attacked, labels):
                mask = network.features(images) == 0
                for name, value in (("start", attacked - images), ("move", images), ("mask", mask)):
                    tf.numpy_function(lambda x, name=name: seen[name].append(x.tobytes()), [value], [])
                return super().robust(network, images, attacked, labels)

        with mirrored(2).scope():
            trainer = trainer_of(
                linear_classifier(keras.layers.Dropout(0.5)),
                Recording(),
                rk.attacks.PGD(BALL, steps=1, step_size=1e-9),
                augmentation=rk.training.ShiftAndFlip(padding=1),
                warm_start=True,
            )
        trainer.fit(np.repeat(examples(1)[0], 16, axis=0), np.zeros(16, int), batch_size=8, verbose=0)
        copies = trainer.distribute_strategy.experimental_local_results(trainer.store.variable)
        np.testing.assert_array_equal(*(copy.numpy() for copy in copies))
        assert copies[0].numpy().any(axis=1).all()
        return {name: set(values) for name, values in seen.items()}

    first = draws()
    assert [len(values) for values in first.values()] == [4, 4, 4]
    assert draws() == first


@pytest.mark.parametrize(("gpus", "replicas"), [(0, 1), (1, 1), (2, 2)])
def test_several_gpus_are_mirrored_without_being_asked(monkeypatch, gpus, replicas):
    real = tf.config.list_logical_devices
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: real("CPU")[:gpus])
    assert hardware.strategy("auto").num_replicas_in_sync == replicas


def after_one_half_precision_step(strategy, optimizer, last_weight):
    with strategy.scope():
        trainer = trainer_of(linear_classifier(), None, None, optimizer(), precision="float16")
        trainer.optimizer.initial_scale = 1024.0
    trainer.fit(*examples(8), sample_weight=np.r_[np.ones(7), last_weight], shuffle=False, verbose=0)
    return trainer.classifier


@pytest.mark.parametrize("clipping", [{}, {"global_clipnorm": 0.1}, {"clipvalue": 0.01}])
@pytest.mark.parametrize("last_weight", [1.0, 1e6])
def test_float16_replicas_make_the_update_of_one_and_skip_an_overflow_on_any(clipping, last_weight):
    one, two = (
        after_one_half_precision_step(strategy, lambda: keras.optimizers.SGD(0.5, **clipping), last_weight)
        for strategy in (tf.distribute.get_strategy(), mirrored(2))
    )
    assert_same_weights(one, two, tolerance=1e-3)
    moved = np.abs(two.get_weights()[0] - linear_classifier().get_weights()[0]).max()
    assert moved > 0.004 if last_weight == 1 else moved == 0


def test_muon_gives_one_update_on_any_number_of_replicas():
    def trained_with_muon(strategy):
        with strategy.scope():
            keras.utils.set_random_seed(0)
            layers = [keras.Input((4, 4, 1)), keras.layers.Conv2D(4, 2), keras.layers.Flatten()]
            classifier = keras.Sequential([*layers, rk.OrthogonalDense(3)])
            trainer = trainer_of(classifier, optimizer=rk.training.Muon(), class_counts=[1, 2, 3])
        trainer.fit(*examples(16), batch_size=8, verbose=0)
        return classifier

    assert_same_weights(trained_with_muon(tf.distribute.get_strategy()), trained_with_muon(mirrored(2)), 1e-4)
