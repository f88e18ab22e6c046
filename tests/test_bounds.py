import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from roboc_keras import bounds
from roboc_keras.balls import L1, L2, Linf
from roboc_keras.forward import forward
from roboc_keras.network import keras_layers
from tests.graph_support import BOUNDED, CLASSES, SHAPE, UNBOUNDED, built, chain, images, shaken

LABELS = np.arange(5) % CLASSES


def margins(model, x, labels):
    z = np.asarray(model(x))
    return z - np.take_along_axis(z, labels[:, None], axis=1)


def box(x, epsilon):
    return np.maximum(x - epsilon, 0), np.minimum(x + epsilon, 1)


def predicted(model, x):
    return np.argmax(model(x), axis=1)


def dense(*kernels_and_biases, activation=None):
    pairs = list(zip(kernels_and_biases[::2], kernels_and_biases[1::2], strict=True))
    stack = [layers.Dense(len(bias), activation) for _, bias in pairs[:-1]]
    model = chain(
        layers.Flatten(), *stack, head=layers.Dense(len(pairs[-1][1])), shape=(len(pairs[0][0]), 1, 1)
    )
    model.set_weights([np.asarray(weight, "float32") for weight in kernels_and_biases])
    return model


@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_hold_at_points_of_the_box_and_close_on_a_single_point(name):
    model, x, rng = built(name), images(), np.random.default_rng(0)
    assert bounds.obstacle(model) is None
    np.testing.assert_allclose(
        bounds.margin_bounds(model, x, x, LABELS), margins(model, x, LABELS), atol=1e-4
    )
    for epsilon in (0.003, 0.3):
        lower, upper = box(x, epsilon)
        bound = bounds.margin_bounds(model, lower, upper, LABELS).numpy()
        inside, corners = rng.uniform(size=(50, *x.shape)), rng.integers(0, 2, (50, *x.shape))
        points = (lower + np.concatenate([inside, corners]) * (upper - lower)).reshape(-1, *SHAPE)
        reached = margins(model, points, np.tile(LABELS, 100)).reshape(100, *bound.shape)
        assert (reached <= bound + 1e-5).all()
        assert not bound[np.arange(5), LABELS].any()


@pytest.mark.parametrize("name", BOUNDED)
def test_certificates_follow_the_bounds_and_rounding_costs_few(name):
    model, x = built(name), images(60)
    labels, epsilon = predicted(model, x), np.geomspace(1e-5, 0.3, 60, dtype="float32")

    def proved_without_rounding(epsilon):
        bound = bounds.margin_bounds(model, *box(x, epsilon[:, None, None, None]), labels).numpy()
        return (bound < -1e-5).sum(axis=1) == CLASSES - 1

    proved = bounds.certified(model, x, labels, epsilon).numpy()
    assert proved.any()
    assert (proved <= proved_without_rounding(epsilon)).all()
    assert (proved >= proved_without_rounding(epsilon * 1.02 + 3e-4)).all()


@pytest.mark.parametrize("name", [*keras_layers.MONOTONE, "leaky_relu"])
def test_listed_activations_rise_and_round_less_than_allowed(name):
    function = getattr(keras.activations, name)
    x = np.concatenate([-np.geomspace(80, 1e-6, 4000), np.geomspace(1e-6, 80, 4000)]).astype("float32")
    exact = function(tf.constant(x, tf.float64)).numpy()
    assert (np.diff(exact) >= -1e-15).all()
    assert (np.abs(function(tf.constant(x)) - exact) <= 2.0**-19 * (1 + np.abs(exact))).all()


@pytest.mark.parametrize("slope", [-2.0, -0.3, 0.0, 0.4, 3.0])
def test_prelu_bounds_are_exact_for_any_slope(slope):
    prelu = layers.PReLU(keras.initializers.Constant(slope))
    model = chain(layers.Rescaling(2.0, -1.0), prelu, head=layers.Dense(2), shape=(1, 1, 1))
    model.layers[-1].set_weights([np.array([[0.0, 1.0]]), np.zeros(2)])
    for (low, high), label in itertools.product([(0, 0.25), (0.25, 1), (0, 0.75), (0.75, 1)], (0, 1)):
        points = np.linspace(low, high, 13, dtype="float32").reshape(-1, 1, 1, 1)
        bound = bounds.margin_bounds(model, points[:1], points[-1:], [label])
        np.testing.assert_allclose(
            bound[0], margins(model, points, np.full(13, label)).max(axis=0), atol=1e-6
        )


@pytest.mark.parametrize("classes", [3, 40])
def test_a_linear_network_is_bounded_exactly_and_so_are_the_gradients(classes):
    model = shaken(chain(layers.Flatten(), layers.Dense(7), head=layers.Dense(classes), shape=(3, 2, 1)))
    (lower, upper), labels = box(images(shape=(3, 2, 1)), 0.2), np.array([0, 2, 1, 2, 0])
    corners = np.array(list(itertools.product([0, 1], repeat=6)), "float32").reshape(64, 1, 3, 2, 1)

    def at_the_worst_corner(lower):
        z = tf.reshape(model(tf.reshape(lower + corners * (upper - lower), (-1, 3, 2, 1))), (64, 5, classes))
        return tf.reduce_max(z - tf.reduce_sum(z * tf.one_hot(labels, classes), 2, keepdims=True), axis=0)

    def with_gradients(function, lower):
        with tf.GradientTape() as tape:
            tape.watch(lower)
            bound = function(lower)
            loss = tf.reduce_sum(tf.reduce_logsumexp(bound, axis=1))
        return [bound, *tape.gradient(loss, [lower, *model.trainable_weights])]

    ours = tf.function(
        lambda x: with_gradients(lambda x: bounds.margin_bounds(model, x, upper, labels), x),
        [tf.TensorSpec((None, 3, 2, 1))],
        autograph=False,
    )
    for actual, expected in zip(
        ours(lower), with_gradients(at_the_worst_corner, tf.constant(lower)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_bounds_of_a_relu_network_equal_a_plain_reference():
    rng = np.random.default_rng(0)
    w1, b1, w2, b2 = (rng.normal(size=shape) for shape in [(6, 8), 8, (8, CLASSES), CLASSES])
    lower, upper = box(images(shape=(6, 1, 1)), 0.1)
    expected = np.zeros((5, CLASSES))
    for (i, y), k in itertools.product(enumerate(LABELS), range(CLASSES)):
        products = np.stack([lower[i, :, 0] * w1, upper[i, :, 0] * w1])
        hidden = np.maximum([products.min(0).sum(0) + b1, products.max(0).sum(0) + b1], 0)
        expected[i, k] = (hidden * (w2[:, k] - w2[:, y])).max(0).sum() + b2[k] - b2[y]
    model = dense(w1, b1, w2, b2, activation="relu")
    np.testing.assert_allclose(bounds.margin_bounds(model, lower, upper, LABELS), expected, atol=1e-5)
    np.testing.assert_allclose(
        bounds.margin_bounds(model, lower, upper, LABELS, dtype="bfloat16"), expected, atol=0.1
    )


def test_an_empty_batch_has_empty_bounds():
    assert bounds.margin_bounds(built("residual"), images(0), images(0), LABELS[:0]).shape == (0, CLASSES)


def test_a_thousand_classes_need_no_tensor_larger_than_the_kernel():
    model = chain(head=layers.Dense(1000))

    def gradient(x, labels):
        return tf.gradients(bounds.margin_bounds(model, x, x + 0.1, labels), model.layers[-1].kernel.value)

    traced = tf.function(gradient, autograph=False).get_concrete_function(images(), LABELS)
    sizes = [x.shape.num_elements() or 0 for op in traced.graph.get_operations() for x in op.outputs]
    assert max(sizes) == np.prod(SHAPE) * 1000
    assert np.isfinite(traced(tf.constant(images()), tf.constant(LABELS))[0]).all()


@pytest.mark.parametrize("name", UNBOUNDED)
def test_a_layer_without_a_bound_is_named_and_refused(name):
    assert "'culprit'" in bounds.obstacle(built(name))
    with pytest.raises(ValueError, match="culprit"):
        bounds.certify(built(name), images(), LABELS, Linf(0.1))


@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_one_output_is_two_classes(activation):
    model = chain(head=layers.Dense(1, activation), shape=(1, 1, 1))
    model.set_weights([np.ones((1, 1)), np.array([-0.5])])
    x, labels = np.float32([0.1, 0.45, 0.55, 0.9, 0.9]).reshape(-1, 1, 1, 1), [0, 0, 1, 1, 0]
    expected = [True, False, False, True, False]
    assert bounds.certified(model, x, labels, 0.1).numpy().tolist() == expected
    assert bounds.certify(model, x, labels, Linf(0.1)).tolist() == expected
    np.testing.assert_allclose(bounds.margin_bounds(model, *box(x[:1], 0.1), [0]), [[0, -0.3]], atol=1e-6)


def test_a_final_softmax_is_skipped():
    model = built("prelu")
    wrapped = keras.Sequential([keras.Input(SHAPE), model, layers.Softmax()])
    ends = box(images(), 0.1)
    np.testing.assert_array_equal(*(bounds.margin_bounds(m, *ends, LABELS) for m in (model, wrapped)))


@pytest.mark.parametrize("activation", [None, "relu"])
def test_no_certificate_where_rounding_alone_changes_the_class(activation):
    # In exact arithmetic z1 = x and z0 = 0.45, but adding 2²³ rounds x to a whole number.
    model = dense([[1.0]], [2.0**23], [[0.0, 1.0]], [0.45, -(2.0**23)], activation=activation)
    x = np.full((2, 1, 1, 1), 0.49, "float32")
    assert predicted(model, x)[0] == 0 and predicted(model, x + 0.02)[0] == 1
    assert not np.any(bounds.certified(model, x, [0, 1], 0.02))


def test_no_certificate_survives_a_search_among_ill_conditioned_networks():
    rng, certificates = np.random.default_rng(0), 0
    model = chain(
        *(layers.Flatten(), layers.Dense(4), layers.BatchNormalization(), layers.ReLU(), layers.Dense(3)),
        head=layers.Dense(2),
        shape=(1, 1, 1),
    )
    x = np.linspace(0, 1, 2001, dtype="float32").reshape(-1, 1, 1, 1)
    for shift in np.geomspace(1, 1e7, 15):
        shaken(model, rng)
        first, norm, last = model.layers[1], model.layers[2], model.layers[-1]
        first.bias.assign(first.bias + shift)
        norm.moving_mean.assign(norm.moving_mean + shift)
        last.bias.assign(last.bias - np.median(model(x), axis=0))
        for classes in (predicted(model, x), predicted(forward(model), x)):
            proved = np.flatnonzero(bounds.certified(model, x, classes, 0.005))
            assert all((classes[max(i - 10, 0) : i + 11] == classes[i]).all() for i in proved)
            certificates += len(proved)
    assert certificates > 10_000


@pytest.mark.parametrize("weight", [np.nan, np.inf, 3e38])
def test_no_certificate_after_an_overflow_that_a_relu_hides(weight):
    model = dense([[weight], [weight], [-weight]], [0.0], [[0.0, 1.0]], [1.0, 0.0], activation="relu")
    assert not bounds.certified(model, np.ones((1, 3, 1, 1), "float32"), [0], 0.1)[0]


def test_bad_examples_and_ties_get_no_certificate():
    model = dense([[0.0, 0.0]], [1.0, 0.0])
    x = np.array([0.5, 1.5, -0.5, np.nan, 0.5, 0.5, 0.5, 0.5, 0.5], "float32").reshape(-1, 1, 1, 1)
    labels, epsilon = [0, 0, 0, 0, 1, -1, 2, 0, 0], [0.1] * 7 + [-0.1, np.nan]
    assert bounds.certified(model, x, labels, epsilon).numpy().tolist() == [True] + [False] * 8
    assert not bounds.certified(dense([[0.0, 0.0]], [1.0, 1.0]), x[:1], [0], 0.0)[0]


def test_certify_takes_any_ball_and_batch_size_and_sees_new_weights():
    model = dense([[0.0, 1.0]], [0.5, 0.0])
    x = np.array([0.0, 0.39, 0.41, 0.59, 0.61], "float32").reshape(-1, 1, 1, 1)
    for ball, batch_size in [(Linf(0.1), 2), (L2(0.1), 5), (L1(0.1), 9)]:
        proved = bounds.certify(model, x, [0, 0, 0, 1, 1], ball, batch_size=batch_size)
        assert proved.tolist() == [True, True, False, False, True]
    model.layers[-1].bias.assign([2.0, 0.0])
    assert bounds.certify(model, x, [0] * 5, Linf(0.1)).all()


def test_certified_works_in_a_saved_model(tmp_path):
    model, x = built("residual"), images(20)
    labels = predicted(model, x)
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    signature = [tf.TensorSpec((None, *SHAPE)), tf.TensorSpec([None], tf.int64), tf.TensorSpec([None])]
    module.run = tf.function(lambda *args: bounds.certified(model, *args), signature, autograph=False)
    tf.saved_model.save(module, str(tmp_path))
    epsilon = np.geomspace(1e-5, 0.3, 20, dtype="float32")
    loaded = tf.saved_model.load(str(tmp_path))
    proved = loaded.run(x, labels, epsilon).numpy()
    assert loaded.run(x[:0], labels[:0], epsilon[:0]).shape == (0,)
    assert 0 < proved.sum() < 20
    np.testing.assert_array_equal(proved, bounds.certified(model, x, labels, epsilon))
