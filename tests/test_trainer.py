import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras.training import ShiftAndFlip, warm_start
from tests.training_support import BALL, SHAPE, assert_same_weights, examples, linear_classifier, trainer_of


def reference_loss(kernel, bias, centers, images, attacked, labels, alpha, bound_weight):
    """The fast recipe's loss for a linear encoder, one example at a time, in float64."""
    total = 0.0
    for clean, worst, label in zip(images, attacked, labels, strict=True):
        distances = [np.mean((x @ kernel + bias - centers[:, label]) ** 2) for x in (clean, worst)]
        margins = []
        for other in centers.T:
            slope = kernel @ (other - centers[:, label])
            corner = np.clip(clean + 0.1 * np.sign(slope), 0, 1)
            margins.append(corner @ slope + bias @ (other - centers[:, label]))
        sharpness, scale = rk.objectives.Compactness.BOUND_SHARPNESS, rk.objectives.Compactness.BOUND_SCALE
        bound = 4 / 8 * scale * np.log(np.sum(np.exp(sharpness * np.array(margins) / 4)))
        total += alpha * distances[0] + (1 - alpha) * (
            (1 - bound_weight) * distances[1] + bound_weight * bound
        )
    return total / len(images)


@pytest.mark.parametrize(("alpha", "bound_weight"), [(0.3, 0.0), (1.0, 0.0), (0.2, 0.4)])
def test_one_update_matches_a_plain_reference(alpha, bound_weight):
    classifier, (images, labels) = linear_classifier(), examples(6)
    kernel, bias, centers = (weight.astype(np.float64) for weight in classifier.get_weights())
    flat = attacked = images.reshape(6, -1).astype(np.float64)
    for _ in range(2):
        uphill = np.sign((attacked @ kernel + bias - centers.T[labels]) @ kernel.T)
        attacked = np.clip(np.clip(attacked + 0.06 * uphill, flat - 0.1, flat + 0.1), 0, 1)

    def loss(at):
        return reference_loss(at, bias, centers, flat, attacked, labels, alpha, bound_weight)

    nudges = 1e-6 * np.eye(kernel.size).reshape(-1, *kernel.shape)
    gradient = np.reshape([(loss(kernel + d) - loss(kernel - d)) / 2e-6 for d in nudges], kernel.shape)

    objective = rk.objectives.Compactness(alpha=alpha, bound_weight=bound_weight)
    history = trainer_of(classifier, objective).fit(images, labels, batch_size=6, verbose=0)
    assert history.history["loss"] == [pytest.approx(loss(kernel), rel=1e-5)]
    np.testing.assert_allclose(classifier.get_weights()[0], kernel - 0.5 * gradient, atol=1e-5)
    np.testing.assert_array_equal(classifier.get_weights()[2], centers)


class Forbidden(rk.attacks.PGD):
    def maximise(self, *args, **kwargs):
        raise AssertionError("the attack ran")


def test_alpha_one_runs_no_attack():
    trainer = trainer_of(linear_classifier(), rk.objectives.Compactness(alpha=1), Forbidden(BALL))
    history = trainer.fit(*examples(8), validation_data=examples(4), verbose=0).history
    assert set(history) == {"loss", "val_loss", "val_clean_accuracy"}


@pytest.mark.parametrize("compiled", [{"run_eagerly": True}, {"jit_compile": True}])
def test_eager_and_xla_steps_match_the_graph(compiled):
    objective = rk.objectives.Compactness(alpha=0.3, bound_weight=0.3, natural_share=0.5)
    trainers = [
        trainer_of(linear_classifier(), objective, None, rk.training.FusedAdamW(0.01), options)
        for options in ({}, compiled)
    ]
    for trainer in trainers:
        trainer.fit(*examples(8), batch_size=4, epochs=2, verbose=0)
    assert_same_weights(*(trainer.classifier for trainer in trainers))


def test_warm_starts_and_augmentation_compile_under_xla():
    trainer = trainer_of(
        linear_classifier(), compiled={"jit_compile": True}, warm_start=True, augmentation=ShiftAndFlip(1)
    )
    trainer.fit(*examples(8), verbose=0)
    assert trainer.store.variable.numpy().any(axis=1).all()


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_update_is_close_and_weights_stay_float32(precision):
    exact, half = linear_classifier(), linear_classifier()
    before = exact.get_weights()[0]
    trainer_of(exact).fit(*examples(8), verbose=0)
    trainer_of(half, precision=precision).fit(*examples(8), verbose=0)
    assert_same_weights(exact, half, tolerance=0.05 * np.abs(exact.get_weights()[0] - before).max())
    assert {weight.dtype for weight in half.weights} == {"float32"}


def test_it_is_ordinary_keras(tmp_path):
    images, labels = examples(20)
    trainer = trainer_of(linear_classifier(), compiled={"metrics": ["accuracy"]})
    callbacks = [keras.callbacks.ModelCheckpoint(tmp_path / "last.keras"), keras.callbacks.EarlyStopping()]
    history = trainer.fit(
        images, np.eye(3)[labels], epochs=2, validation_split=0.25, callbacks=callbacks, verbose=0
    ).history
    assert history["val_accuracy"] == history["val_clean_accuracy"]
    assert history["loss"][1] < history["loss"][0]
    assert_same_weights(keras.saving.load_model(tmp_path / "last.keras"), trainer.classifier, tolerance=0)
    result = trainer.evaluate(images, labels, batch_size=8, return_dict=True, verbose=0)
    expected = np.mean(trainer.predict(images, verbose=0).argmax(axis=1) == labels)
    assert result["clean_accuracy"] == pytest.approx(expected)
    assert result["attacked_accuracy"] <= expected + 1e-6


def test_arrays_and_datasets_give_one_result_and_weights_count():
    images, labels = examples(6)
    from_arrays, from_dataset, weighted = (trainer_of(linear_classifier()) for _ in range(3))
    from_arrays.fit(images[:3], labels[:3], verbose=0)
    batches = tf.data.Dataset.from_tensors((images[:3], labels[:3, None].astype("uint8")))
    from_dataset.fit(batches, shuffle=False, verbose=0)
    weighted.fit(images, labels, sample_weight=np.array([2, 2, 2, 0, 0, 0]), verbose=0)
    assert_same_weights(from_arrays.classifier, from_dataset.classifier)
    assert_same_weights(from_arrays.classifier, weighted.classifier)


def test_regularizers_join_the_loss():
    plain, penalised = linear_classifier(), linear_classifier()
    kernel = penalised.layers[1].kernel
    kernel.regularizer, before = keras.regularizers.L2(0.1), kernel.numpy()
    for classifier in (plain, penalised):
        trainer_of(classifier).fit(*examples(4), verbose=0)
    np.testing.assert_allclose(plain.get_weights()[0] - kernel.numpy(), 0.5 * 0.2 * before, atol=1e-6)


def test_a_step_updates_batch_norm_twice_and_the_attack_never():
    normalisation = keras.layers.BatchNormalization(momentum=0.5)
    classifier = linear_classifier(normalisation)
    classifier.layers[1].set_weights([np.zeros((16, 8)), np.ones(8)])
    trainer = trainer_of(classifier)
    trainer.evaluate(*examples(4), verbose=0)
    np.testing.assert_array_equal(normalisation.moving_mean.numpy(), 0)
    trainer.fit(*examples(4), verbose=0)
    np.testing.assert_allclose(normalisation.moving_mean.numpy(), 0.75)


def recording(seen):
    """An objective that appends each batch's `attacked - images` to `seen`."""

    class Recording(rk.objectives.Compactness):
        def robust(self, network, images, attacked, labels):
            seen.append((attacked - images).numpy())
            return super().robust(network, images, attacked, labels)

    return Recording()


def test_epsilon_ramps_up_quadratically():
    seen = []
    trainer = trainer_of(linear_classifier(), recording(seen), compiled={"run_eagerly": True}, ramp_steps=4)
    trainer.fit(*examples(10), batch_size=2, verbose=0)
    np.testing.assert_allclose([np.abs(d).max() for d in seen], np.array([1, 4, 9, 16, 16]) / 160, atol=1e-6)


def test_attacks_carry_on_from_each_image_s_last_perturbation():
    seen, standing = [], rk.attacks.PGD(BALL, steps=1, step_size=1e-9)
    trainer = trainer_of(
        linear_classifier(), recording(seen), standing, compiled={"run_eagerly": True}, warm_start=True
    )
    images, labels = examples(200)
    trainer.fit(images, labels, batch_size=200, verbose=0)
    stored = trainer.store.read(np.arange(200)).numpy() * BALL.epsilon
    trainer.fit(images, labels, batch_size=200, shuffle=False, verbose=0)
    carried_on = np.abs(seen[1] - stored).max(axis=(1, 2, 3)) < 1e-3
    assert 0.6 < carried_on.mean() < 0.8


def test_without_a_store_the_attack_starts_cold_and_takes_more_steps(monkeypatch):
    steps = []

    class Counting(rk.attacks.PGD):
        def maximise(self, *args, **kwargs):
            steps.append(self.steps)
            return super().maximise(*args, **kwargs)

    trainer = trainer_of(
        linear_classifier(), attack=Counting(BALL, steps=1), compiled={"run_eagerly": True}, warm_start=True
    )
    trainer.fit(*examples(4), verbose=0)
    trainer.fit(tf.data.Dataset.from_tensors(examples(4)), shuffle=False, verbose=0)
    monkeypatch.setattr(warm_start, "MAX_BYTES", 10)
    trainer.fit(*examples(5), verbose=0)
    assert steps == [1, 7, 7]


def test_augmentation_is_a_reflected_crop_perhaps_mirrored_and_can_be_undone():
    images = np.arange(300 * 6 * 7 * 2, dtype=np.float32).reshape(300, 6, 7, 2)
    augmentation, seed = ShiftAndFlip(padding=2), tf.constant([1, 2])
    moved = augmentation(tf.constant(images), seed)
    restored = augmentation.undo(moved, seed).numpy()
    moves = set()
    for image, result in zip(images, moved.numpy(), strict=True):
        padded = np.pad(image, ((2, 2), (2, 2), (0, 0)), mode="reflect")
        (move,) = [
            (top, left, direction)
            for top in range(5)
            for left in range(5)
            for direction in (1, -1)
            if np.array_equal(padded[top : top + 6, left : left + 7][:, ::direction], result)
        ]
        moves.add(move)
    assert len(moves) >= 48
    np.testing.assert_array_equal(restored[:, 2:-2, 2:-2], images[:, 2:-2, 2:-2])


def test_a_share_of_the_batch_stands_for_all_of_it():
    images, labels = np.repeat(examples(1)[0], 7, axis=0), np.zeros(7, int)
    losses = [
        trainer_of(
            linear_classifier(), rk.objectives.Compactness(bound_weight=0.5, natural_share=x, bound_share=x)
        ).evaluate(images, labels, verbose=0)[0]
        for x in (1.0, 0.3)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_batch_out_of_range_changes_no_weight_and_no_optimizer_state(jit_compile):
    images, labels = examples(4)
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=1.0)
    trainer = trainer_of(linear_classifier(), optimizer=optimizer, compiled={"jit_compile": jit_compile})
    for _ in range(5):  # A race would be lost only now and then.
        with pytest.raises(tf.errors.InvalidArgumentError, match="Divide by 255"):
            trainer.fit(tf.data.Dataset.from_tensors((images * 255, labels)), shuffle=False, verbose=0)
    assert_same_weights(trainer.classifier, linear_classifier(), tolerance=0)
    assert int(optimizer.iterations) == 0


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_xla_lets_no_batch_out_of_range_through_any_entry(steps_per_execution):
    images, labels = examples(4)
    bad = 255 * images, labels
    compiled = {"jit_compile": True, "steps_per_execution": steps_per_execution}
    trainer = trainer_of(linear_classifier(), compiled=compiled)
    quiet = {"shuffle": False, "verbose": 0}
    for entry in (
        lambda: trainer.evaluate(*bad, verbose=0),
        lambda: trainer.test_on_batch(*bad),
        lambda: trainer.train_on_batch(*bad),
        lambda: trainer.fit((bad for _ in range(4)), **quiet),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match="Divide by 255"):
            entry()
    assert_same_weights(trainer.classifier, linear_classifier(), tolerance=0)
    np.testing.assert_allclose(trainer.predict(bad[0], verbose=0), trainer.classifier(bad[0]), rtol=1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Divide by 255"):
        trainer.fit(images, labels, validation_data=tf.data.Dataset.from_tensors(bad), **quiet)


def test_bad_input_is_refused_with_its_cause():
    images, labels = examples(4)
    trainer = trainer_of(linear_classifier())
    with pytest.raises(ValueError, match="Divide by 255"):
        trainer.fit(images * 255, labels)
    with pytest.raises(ValueError, match="without `loss`"):
        trainer.compile("adam", "mse")
    with pytest.raises(ValueError, match="with_orthogonal_head"):
        trainer_of(linear_classifier(head=keras.layers.Dense(3)))
    with pytest.raises(ValueError, match="alpha"):
        rk.objectives.Compactness(alpha=1.5)
    bounded = rk.objectives.Compactness(bound_weight=0.5)
    with pytest.raises(ValueError, match="Linf"):
        trainer_of(linear_classifier(), bounded, rk.attacks.PGD(rk.L2(1.0)))
    with pytest.raises(ValueError, match="LayerNormalization"):
        trainer_of(linear_classifier(keras.layers.LayerNormalization()), bounded)


def test_an_unbuilt_classifier_trains():
    classifier = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(8), rk.OrthogonalDense(3)])
    losses = trainer_of(classifier).fit(*examples(6), epochs=2, verbose=0).history["loss"]
    assert classifier.input_shape == (None, *SHAPE)
    assert losses[1] < losses[0]


def test_an_averaging_optimizer_leaves_its_average_in_the_classifier_that_is_saved(tmp_path):
    optimizer = keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5)
    plain, averaged = (trainer_of(linear_classifier(), optimizer=choice) for choice in (None, optimizer))
    for trainer in (plain, averaged):
        trainer.fit(*examples(8), batch_size=4, shuffle=False, verbose=0)
    averaged.save(tmp_path / "model.keras")
    assert_same_weights(keras.saving.load_model(tmp_path / "model.keras"), averaged.classifier, tolerance=0)
    assert not np.allclose(plain.classifier.get_weights()[0], averaged.classifier.get_weights()[0])


def test_noise_moves_the_ball_that_the_attack_searches():
    seen = []
    trainer = trainer_of(
        linear_classifier(), recording(seen), rk.attacks.FGSM(BALL), compiled={"run_eagerly": True}, noise=2.0
    )
    trainer.fit(np.full((64, *SHAPE), 0.5), np.arange(64) % 3, batch_size=64, verbose=0)
    assert 0.28 < np.abs(seen[0]).max() <= 0.3 + 1e-6
    assert np.var(seen[0]) == pytest.approx(0.1**2 + 0.2**2 / 3, rel=0.15)


def test_class_counts_and_the_cross_entropy_term_match_a_plain_reference():
    classifier, (images, labels) = linear_classifier(), examples(6)
    kernel, bias, centers = classifier.get_weights()
    features, priors = images.reshape(6, -1) @ kernel + bias, np.array([0.1, 0.5, 2.4])
    distances = np.mean((features - centers.T[labels]) ** 2, axis=1) / priors[labels]
    odds = priors * np.exp(6 / 4 * features @ centers)
    entropies = -np.log(odds[np.arange(6), labels] / odds.sum(axis=1))
    objective = rk.objectives.Compactness(alpha=1, cross_entropy_weight=0.7)
    history = trainer_of(classifier, objective, class_counts=[10, 50, 240]).fit(images, labels, verbose=0)
    assert history.history["loss"] == [pytest.approx(np.mean(distances + 0.7 * 4 / 8 * entropies), rel=1e-5)]
    with pytest.raises(ValueError, match="2 `class_counts` for 3 classes"):
        trainer_of(classifier, class_counts=[1, 2]).fit(images, labels, verbose=0)


@pytest.mark.parametrize("bound_weight", [0.0, 1.0])
def test_with_class_counts_a_blind_classifier_learns_no_favourite(bound_weight):
    labels = np.repeat([0, 1, 2], [90, 9, 1])
    classifier = linear_classifier(head=keras.layers.Dense(3))
    objective = rk.objectives.CrossEntropy(bound_weight=bound_weight)
    trainer = trainer_of(classifier, objective, rk.attacks.PGD(rk.Linf(0), 1), class_counts=[90, 9, 1])
    trainer.fit(np.zeros((100, *SHAPE)), labels, batch_size=100, epochs=5, verbose=0)
    assert np.ptp(classifier(np.zeros((1, *SHAPE)))) < 1e-4


def test_signals_train_with_warm_starts_but_take_no_augmentation():
    images, labels = examples(8)
    signals, flat = images.reshape(8, 16), linear_classifier()
    classifier = keras.Sequential([keras.Input((16,)), *flat.layers[1:]])
    trainer, before = trainer_of(classifier, warm_start=True), classifier.get_weights()[0]
    trainer.fit(signals, labels, verbose=0)
    assert np.any(trainer.store.read(np.arange(8))) and np.any(classifier.get_weights()[0] != before)
    with pytest.raises(ValueError, match="needs images"):
        trainer_of(classifier, augmentation=rk.training.ShiftAndFlip()).fit(signals, labels)


def test_only_keras_models_are_trained():
    def scores(images):
        return images.reshape(len(images), -1)[:, :3] - 0.5

    for model in (scores, rk.adapt(scores, (4, 4, 1))):
        with pytest.raises(ValueError, match="Training needs a Keras model"):
            trainer_of(model)
