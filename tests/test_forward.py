import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from roboc_keras.forward import forward, logits
from roboc_keras.forward.convolution import Convolution
from roboc_keras.forward.prelu import prelu
from tests.graph_support import (
    BOUNDED,
    CLASSES,
    SHAPE,
    UNBOUNDED,
    Subclassed,
    built,
    chain,
    images,
    pooled_prelu,
    residual,
    shaken,
)

ANY_BATCH = [tf.TensorSpec((None, *SHAPE))]


def output_and_gradients(function, model, x):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        output = function(x)
        loss = tf.reduce_sum(tf.sin(output))
    sources = [x, *(weight.value for weight in model.trainable_weights)]
    gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
    return [output, *map(tf.convert_to_tensor, gradients)]


def assert_all_close(actual, expected, tolerance=2e-4):
    for a, e in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, e, atol=tolerance * (1 + np.abs(e).max()))


@pytest.mark.parametrize("name", BOUNDED | UNBOUNDED)
def test_outputs_and_gradients_equal_those_of_keras(name):
    model = built(name)
    expected = output_and_gradients(model, model, images())
    assert_all_close(output_and_gradients(forward(model), model, images()), expected)


@pytest.mark.parametrize(("name", "xla"), [("residual", False), ("negative_prelu", False), ("prelu", True)])
def test_compiled_for_any_batch_even_an_empty_one(name, xla):
    model = built(name)
    run = tf.function(
        lambda x: output_and_gradients(forward(model), model, x), ANY_BATCH, autograph=False, jit_compile=xla
    )
    assert_all_close(run(images()), output_and_gradients(model, model, images()))
    output, to_images, *to_weights = run(images(0))
    assert (output.shape, to_images.shape) == ((0, CLASSES), (0, *SHAPE))
    assert not any(np.any(gradient) for gradient in to_weights)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["residual", "branching", "prelu", "separable", "layer_norm"])
def test_lower_precision_is_used_and_float32_comes_out(name, dtype):
    model = built(name)
    output, *gradients = output_and_gradients(forward(model, dtype=dtype), model, images())
    assert all(tensor.dtype == tf.float32 and np.isfinite(tensor).all() for tensor in [output, *gradients])
    assert not np.array_equal(output, forward(model)(images()))
    assert_all_close([output], [model(images())], tolerance=0.03)


@pytest.mark.parametrize("xla", [False, True])
def test_prelu_in_bfloat16_is_exact_for_any_slope(xla):
    x = np.random.default_rng(0).integers(-8, 9, (3, 5, 2)).astype("float32")

    @tf.function(autograph=False, jit_compile=xla)
    def run(x, slope):
        y = tf.cast(prelu(tf.cast(x, tf.bfloat16), slope), tf.float32)
        return [y, *tf.gradients(y, [x, slope])]

    for slope in (-1.5, 0.0, 0.25, 1.0, 3.0):
        factor = np.where(x < 0, slope, 1)
        assert_all_close(run(x, tf.constant(slope)), [x * factor, factor, x[x < 0].sum()], tolerance=0)


def test_pooling_gradients_pool_again_in_a_function_of_their_own():
    model = built("prelu")
    run = tf.function(lambda x: output_and_gradients(forward(model), model, x), ANY_BATCH, autograph=False)
    functions = run.get_concrete_function().graph.as_graph_def().library.function
    [gradient] = [f for f in functions if "_noinline" in f.attr]
    assert {"MaxPool", "MaxPoolGrad"} <= {node.op for node in gradient.node_def}


def test_weights_are_live_and_prepared_outside_a_loop():
    model = shaken(pooled_prelu(0.25))
    made_before = forward(model)

    @tf.function(input_signature=ANY_BATCH, autograph=False)
    def run(x):
        function = forward(model)
        start = (0, tf.zeros((tf.shape(x)[0], CLASSES)))
        return tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, function(x)), start)[1], made_before(x)

    for seed, slope in enumerate([0.25, -0.5, 2.0]):
        shaken(model, seed).layers[1].alpha.assign([[[slope]]])
        assert_all_close([*run(images()), made_before(images())], [model(images())] * 3)
    loops = run.get_concrete_function().graph.as_graph_def().library.function
    assert "ReadVariableOp" not in {node.op for loop in loops for node in loop.node_def}


def test_weights_get_gradients_when_the_tape_opens_after_forward_is_called():
    model = built("residual")
    run = tf.function(lambda x: output_and_gradients(forward(model), model, x)[2:], autograph=False)
    assert all(np.any(gradient) for gradient in run(images())[:3])


def test_inference_leaves_one_convolution_with_no_normalisation_or_dropout():
    model = chain(layers.Conv2D(3, 3), layers.Dropout(0.5), layers.BatchNormalization(), layers.ReLU())
    operations = (
        tf.function(forward(model), autograph=False).get_concrete_function(*ANY_BATCH).graph.get_operations()
    )
    on_images = [
        op.type for op in operations if op.outputs and op.outputs[0].shape.as_list() == [None, 7, 6, 3]
    ]
    assert [kind for kind in on_images if "Identity" not in kind] == ["Conv2D", "BiasAdd", "Relu"]


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize("channels", [1, 3])
def test_blockwise_input_gradient_equals_tensorflows(channels, padding):
    rng = np.random.default_rng(channels)
    for _ in range(15):
        size, taps = rng.integers(5, 14, 2).tolist(), rng.integers(1, 6, 2).tolist()
        strides = tuple(rng.choice([1, 2, 4] if channels == 1 else [1, 2], 2).tolist())
        kernel = tf.constant(rng.normal(size=(*taps, channels, 3)), tf.float32)
        x = tf.zeros((2, *size, channels))
        convolution = Convolution(strides, padding)
        upstream = tf.constant(rng.normal(size=convolution.plain(x, kernel).shape), tf.float32)
        expected = tf.nn.conv2d_transpose(upstream, kernel, x.shape, strides, padding.upper())
        assert_all_close([convolution.input_gradient(upstream, kernel, size)], [expected])


def normalised():
    frozen = layers.BatchNormalization(trainable=False)
    body = [layers.Conv2D(3, 3), layers.BatchNormalization(axis=1), frozen, layers.Flatten(), layers.Dense(5)]
    return chain(*body, layers.BatchNormalization(momentum=0.5, epsilon=1e-7))


@pytest.mark.parametrize("build", [residual, normalised])
def test_training_mode_normalises_and_updates_statistics_as_keras_does(build):
    ours, theirs = shaken(build()), build()
    theirs.set_weights(ours.get_weights())
    expected = output_and_gradients(lambda x: theirs(x, training=True), theirs, images())
    run = tf.function(lambda x: output_and_gradients(forward(ours, training=True), ours, x), autograph=False)
    assert_all_close(run(images()), expected, tolerance=1e-3)
    assert_all_close(ours.get_weights(), theirs.get_weights(), tolerance=1e-5)


def test_training_mode_in_bfloat16_is_close_to_float32():
    ours, theirs = shaken(residual()), residual()
    theirs.set_weights(ours.get_weights())
    run = forward(ours, dtype="bfloat16", training=True)
    output, *gradients = tf.function(lambda x: output_and_gradients(run, ours, x), autograph=False)(images())
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_all_close([output], [theirs(images(), training=True)], tolerance=0.03)
    assert_all_close(ours.get_weights(), theirs.get_weights(), tolerance=0.003)


def test_an_empty_batch_leaves_the_statistics_alone():
    model = shaken(residual())
    before = model.get_weights()
    step = tf.function(
        lambda x: output_and_gradients(forward(model, training=True), model, x), ANY_BATCH, autograph=False
    )
    assert not any(np.any(gradient) for gradient in step(images(0))[2:])
    assert_all_close(model.get_weights(), before, tolerance=0)


def test_statistics_are_updated_under_a_strategy():
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    with strategy.scope():
        model = chain(layers.BatchNormalization(momentum=0.5))
    x = tf.constant(images())
    tf.function(lambda: strategy.run(lambda: forward(model, training=True)(x)), autograph=False)()
    np.testing.assert_allclose(model.layers[0].moving_mean, images().mean((0, 1, 2)) / 2, rtol=1e-5)


def test_dropout_acts_only_in_training():
    model = keras.Sequential([keras.Input(SHAPE), layers.Dropout(0.5, seed=0)])
    run = tf.function(forward(model, training=True))
    first, second = run(images()).numpy(), run(images()).numpy()
    assert 0.4 < np.mean(first == 0) < 0.6 and not np.array_equal(first, second)
    np.testing.assert_array_equal(forward(model)(images()), images())


@pytest.mark.parametrize(
    "build",
    [
        lambda: chain(head=layers.Dense(CLASSES, "softmax")),
        lambda: keras.Sequential([chain(), layers.Softmax(), layers.Identity()]),
        lambda: keras.Sequential([chain(), layers.Lambda(tf.nn.softmax)]),
        lambda: chain(head=layers.Dense(CLASSES, "softmax", dtype="mixed_bfloat16")),
        lambda: Subclassed("softmax"),
    ],
)
def test_logits_lie_beneath_a_final_softmax(build):
    model = build()
    probabilities = tf.cast(model(images()), tf.float32)
    for function in (logits(model), tf.function(logits(model), autograph=False)):
        assert_all_close([tf.nn.softmax(function(images()))], [probabilities], tolerance=5e-3)
    assert_all_close([forward(model)(images())], [probabilities])


def test_two_outputs_are_refused():
    inputs = keras.Input(SHAPE)
    with pytest.raises(ValueError, match="one output, but has 2"):
        forward(keras.Model(inputs, [chain()(inputs), chain()(inputs)]))(images())
