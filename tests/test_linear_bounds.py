"""Linear bounds and branching, against Keras itself and against exhaustive search."""

import math
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import roboc_keras as rk
from roboc_keras import bounds, network
from roboc_keras.bounds import intervals, parallel, verifier
from roboc_keras.bounds.linear import dual, functions, integer, lowering
from roboc_keras.bounds.linear.budget import Budget
from roboc_keras.bounds.linear.crown import Bounds
from roboc_keras.bounds.linear.reduced import reduced
from roboc_keras.bounds.linear.regions import Region
from roboc_keras.bounds.linear.rows import Rows
from roboc_keras.forward.execution import apply, execute
from roboc_keras.network import keras_layers, rule_for
from roboc_keras.network import operations as ops
from tests import random_models
from tests.graph_support import BOUNDED, built, chain, images, shaken
from tests.test_bounds import dense, predicted

BALLS = rk.Linf(0.03), rk.L2(0.2), rk.L1(0.8)
ACTIVATIONS = [
    *map(ops.Activation, keras_layers.MONOTONE),
    *map(ops.SelfGated, ("gelu", "hard_silu", "mish", "silu")),
    *(ops.Activation("elu", (alpha,)) for alpha in (0.0, 10.0)),
    *(ops.Relu(), ops.Relu(0.2), ops.Relu(1.7), ops.Relu(0.1, 6.0), ops.Relu(0.0, 2.0, 0.3)),
    ops.PRelu(tf.random.stateless_normal([500], [0, 0]) * 2),
]


def unusual_layouts():
    first = {"data_format": "channels_first"}
    inputs = keras.Input((9, 8, 2))
    x = layers.Conv2D(4, (2, 3), (2, 1), "same", groups=2, activation="silu")(inputs)
    x = layers.Add()([x, layers.GlobalAveragePooling2D()(x)])
    lines = layers.AveragePooling1D(3, 2, "same")(layers.MaxPooling1D(3, 2)(layers.Reshape((-1, 4))(x)))
    x = layers.Permute((3, 1, 2))(x)
    pools = [layers.GlobalMaxPooling2D(**first)(x), layers.GlobalAveragePooling2D(**first)(x)]
    features = layers.Concatenate()([*pools, layers.GlobalMaxPooling1D()(lines)])
    return shaken(keras.Model(inputs, layers.Dense(3)(features)))


def test_whatever_has_intervals_has_linear_bounds():
    kinds = [kind for kind in vars(ops).values() if isinstance(kind, type) and not kind.__subclasses__()]
    for operation in (object.__new__(kind) for kind in kinds if issubclass(kind, ops.Operation)):
        assert bool(rule_for(lowering.RULES, operation)) == bool(rule_for(intervals.RULES, operation))


@pytest.mark.parametrize("operation", ACTIVATIONS, ids=lambda operation: repr(operation)[:40])
def test_an_activation_lies_between_its_lines(operation):
    rng = np.random.default_rng(0)
    middle = rng.normal(size=500) * 10 ** rng.uniform(-1, 1.5, 500)
    radius = 10 ** rng.uniform(-4, 2, 500) * (rng.random(500) > 0.05)
    lower, upper = (np.float32(end).astype(float) for end in (middle - radius, middle + radius))
    z = np.linspace(lower, upper, 1001).astype(np.float32)
    function, values = functions.function_of(operation, (500,)), apply(operation, tf.constant(z)).numpy()
    lines, (least, most) = function.lines(lower, upper), function.image(lower, upper)
    assert (least <= values).all() and (values <= most).all()
    assert (values <= lines.upper_slope * z + lines.upper_offset + 1e-12).all()
    for slope in (lines.lower_slope, lines.least_slope, lines.most_slope):
        assert (slope * z + lines.lower_offset <= values + 1e-12).all()
    gap = (lines.upper_slope - lines.lower_slope) * middle + lines.upper_offset - lines.lower_offset
    assert np.quantile(gap[(radius < 0.01) & (abs(middle) < 5)], 0.9) < 2e-3


@pytest.mark.parametrize("ball", BALLS)
def test_the_maximum_over_a_region_is_what_long_ascent_reaches(ball):
    rng = np.random.default_rng(0)
    x, rows = (
        rng.random((1, 12), np.float32).round(1),
        rng.normal(size=(20, 12)) * (rng.random((20, 12)) > 0.3),
    )
    room = (np.minimum(side, ball.epsilon) for side in (x[0], 1 - x[0]))
    found, _ = Region(*room, ball.name, ball.epsilon).maximum(rows)
    best = ball.project(tf.constant(x.repeat(20, 0)), tf.constant(x + 300 * rows, tf.float32)).numpy()
    np.testing.assert_allclose(found, np.vecdot(rows, best - x), atol=2e-3)


@pytest.mark.parametrize("name", [*BOUNDED, "unusual", 0, 1, 2])
def test_every_bound_holds_at_the_worst_points_and_beats_the_one_before(name):
    if isinstance(name, int):
        x = images(2, shape=random_models.SHAPE)
        model = rk.adapt(random_models.random_model(name), x.shape[1:])
    else:
        model, x = unusual_layouts() if name == "unusual" else built(name), images(2)
    steps = network.read_logits(model)
    graph, logits = lowering.graph_of(steps, x.shape[1:]), execute(steps, tf.constant(x)).numpy()[0]
    label = logits.argmin()  # So that no bound stops at a proof.
    rivals = np.delete(np.arange(len(logits)), label)
    for ball in BALLS:
        known = Bounds(graph, x[0], ball.name, ball.epsilon, Budget())
        np.testing.assert_allclose(known.center[graph.output], logits, atol=1e-4)
        by_intervals = known.upper[graph.output][rivals] - known.lower[graph.output][label]
        known.tighten(label, None)
        by_crown, small = known.margins(label, rivals), reduced(known, label, rivals)
        objective, cases = small.margins.rows(np.arange(len(rivals))), dual.Cases.whole(small, len(rivals))
        solution = dual.optimise(small, objective, cases, 10, -np.inf, Budget())
        optimised = dual.checked(small, objective, solution.cases)

        changes = small.region.nearest(np.vstack([solution.corner, solution.changes]))
        worst = [verifier._image_with(known, c.reshape(known.center[known.start].shape)) for c in changes]
        at_worst = execute(steps, tf.constant(np.float32(worst))).numpy()
        margins = at_worst[:, rivals] - at_worst[:, [label]]
        assert (margins <= np.minimum(by_crown, optimised)).all() and (by_crown <= by_intervals + 1e-3).all()
        attained = margins.max(axis=0)
        assert (np.minimum(by_crown, optimised) - attained).sum() <= 0.9 * (
            by_intervals - attained
        ).sum() + 1e-3
        if name != "threshold":  # Bisection cannot reach a value that the function jumps over.
            np.testing.assert_allclose(small.run(changes), margins, atol=2e-3)


def test_patches_are_the_rows_of_the_jacobian():
    inputs = keras.Input((17, 15, 2))
    x = layers.Conv2D(3, (2, 3), (2, 1), "same")(layers.ZeroPadding2D(((2, 0), (1, 1)))(inputs))
    x = x + layers.DepthwiseConv2D(3, padding="same", dilation_rate=(1, 2))(x)
    model = keras.Model(inputs, layers.Conv2D(2, 2)(layers.AveragePooling2D(2, padding="same")(x)))
    graph = lowering.graph_of(network.read(model), (17, 15, 2))
    jacobian = model(np.eye(510, dtype="float32").reshape(-1, 17, 15, 2)).numpy().reshape(510, -1).T
    found = []
    rows = Rows.of_units(model.output_shape[1:], np.arange(len(jacobian)))
    graph.walk(graph.output, rows, 0, lambda _, rows, alone: found.append(rows))
    assert found[0].corners is not None
    np.testing.assert_allclose(found[0].whole().values.reshape(-1, 510), jacobian, atol=1e-6)


TINY = {
    "relu": lambda: [layers.Dense(12, "relu"), layers.Dense(12, "relu")],
    "leaky": lambda: [layers.Dense(8), layers.PReLU("random_normal"), layers.Dense(8, "leaky_relu")],
    "smooth": lambda: [layers.Dense(3, "tanh"), layers.Dense(3, "silu"), layers.Dense(2, "gelu")],
    "pooled": lambda: [layers.Dense(12, "relu6"), layers.Reshape((6, 2)), layers.MaxPooling1D(3)],
    "viewed": lambda: [layers.Rescaling(-3.0, 2.0), layers.ReLU(1.0), layers.Dense(12, "relu")],
}


@pytest.mark.parametrize("name", TINY)
def test_branching_agrees_with_exhaustive_search(name):
    """The margin is shifted so that its largest value in the ball is just below, or just above, zero."""
    rng, x = np.random.default_rng(0), np.float32([0.45, 0.8]).reshape(2, 1, 1)
    model = chain(layers.Flatten(), *TINY[name](), head=layers.Dense(2), shape=x.shape)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 201, dtype="float32")] * 2), -1).reshape(-1, *x.shape)
    beyond_plain_bounds = 0
    for ball in (rk.Linf(0.4), rk.Linf(0.3), rk.L2(0.4), rk.L1(0.5)):
        model.set_weights(
            [rng.normal(0, 1.5, weight.shape) / 3 ** (weight.ndim == 1) for weight in model.weights]
        )
        margins = np.diff(model(grid[ball.contains(x[None], grid).numpy()]))
        bias, spread = model.layers[-1].bias.numpy(), max(np.ptp(margins), 0.4)
        for excess in (-0.05, 0.05):
            model.layers[-1].bias.assign(bias + [0, excess * spread - margins.max()])  # noqa: RUF005
            checker = bounds.Verifier(model, grid[:2])
            proved, image = checker.decide(x, 0, ball, 20)
            assert proved == (excess < 0) and ball.contains(x[None], image[None])
            assert proved or predicted(model, image[None]) == 1
            assert proved or not checker.proves(x, 0, ball, optimise=True)
            beyond_plain_bounds += proved and not checker.proves(x, 0, ball)
    assert beyond_plain_bounds


def test_the_integer_programme_agrees_with_exhaustive_search():
    rng, x = np.random.default_rng(1), np.full((2, 1, 1), 0.5, "float32")
    model = chain(layers.Flatten(), *TINY["relu"](), head=layers.Dense(2), shape=x.shape)
    grid = np.stack(np.meshgrid(*[np.linspace(0.1, 0.9, 201, dtype="float32")] * 2), -1).reshape(-1, *x.shape)
    for excess in (-0.02, 0.02) * 3:
        model.set_weights([rng.normal(size=weight.shape) for weight in model.weights])
        margins, last = np.diff(model(grid)), model.layers[-1]
        last.bias.assign(last.bias + np.float32([0, excess * np.ptp(margins) - margins.max()]))
        known = Bounds(lowering.graph_of(network.read(model), x.shape), x, "linf", 0.4, Budget())
        small = reduced(known, 0, np.array([1]))
        proved, changes = integer.solve(small, 0, 60)
        assert proved == (excess < 0) and (proved or predicted(model, x + changes.reshape(1, *x.shape)) == 1)
        assert not integer.solve(small, 0, 0)[0]


def test_an_error_of_the_solver_is_no_proof():
    """SciPy gives a model that HiGHS refuses the status of an infeasible one."""
    model, x = dense([[1.0]], [-0.5], [[0.0, 1.0]], [0.1, 0.0], activation="relu"), np.full((1, 1, 1), 0.5)
    known = Bounds(lowering.graph_of(network.read(model), x.shape), x, "linf", 0.4, Budget())
    small = reduced(known, 0, np.array([1]))
    small.margins.weights[:] *= 1e18
    assert not integer.solve(small, 0, 10)[0]


@pytest.mark.parametrize("activation", [None, "relu"])
def test_no_proof_where_rounding_alone_changes_the_class(activation):
    model = dense([[1.0]], [2.0**23], [[0.0, 1.0]], [0.45, -(2.0**23)], activation=activation)
    x = np.full((2, 1, 1, 1), 0.49, "float32")
    assert not bounds.verify(model, x, [0, 1], rk.Linf(0.02)).any()
    assert not bounds.Verifier(model, x).decide(x[0], 1, rk.Linf(0.02), 0.05)[0]


def test_no_proof_survives_a_search_among_ill_conditioned_networks():
    rng, proofs = np.random.default_rng(0), 0
    body = (
        layers.Flatten(),
        layers.Dense(4),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Dense(3, "relu"),
    )
    model = chain(*body, head=layers.Dense(2), shape=(1, 1, 1))
    x = np.linspace(0, 1, 2001, dtype="float32").reshape(-1, 1, 1, 1)
    for shift in np.geomspace(1, 1e7, 8):
        shaken(model, rng)
        first, norm, last = model.layers[1], model.layers[2], model.layers[-1]
        first.bias.assign(first.bias + shift)
        norm.moving_mean.assign(norm.moving_mean + shift)
        last.bias.assign(last.bias - np.median(model(x), axis=0))
        checker = bounds.Verifier.__new__(bounds.Verifier)
        checker.graph, classes = lowering.graph_of(network.read(model), (1, 1, 1)), predicted(model, x)
        changes = np.flatnonzero(np.diff(classes))
        for i in {*rng.integers(2001, size=8), *np.clip([*changes[:4] - 9, *changes[:4] + 10], 0, 2000)}:
            if checker.proves(x[i], classes[i], rk.Linf(0.005), optimise=True):
                assert (classes[max(i - 10, 0) : i + 11] == classes[i]).all()
                proofs += 1
    assert proofs > 10


@pytest.mark.parametrize("weight", [np.nan, np.inf, 3e38])
def test_no_proof_after_an_overflow_that_a_relu_hides(weight):
    model = dense([[weight], [weight], [-weight]], [0.0], [[0.0, 1.0]], [1.0, 0.0], activation="relu")
    x = np.ones((1, 3, 1, 1), "float32")
    assert not bounds.verify(model, x, [0], rk.Linf(0.1))[0]
    assert not bounds.Verifier(model, x).decide(x[0], 0, rk.Linf(0.1), 1)[0]


def test_verify_takes_a_radius_for_each_example_and_a_thousand_classes():
    keras.utils.set_random_seed(0)
    model = chain(
        layers.Conv2D(4, 3, activation="relu"),
        layers.Conv2D(4, 3, activation="relu"),
        head=layers.Dense(1000),
    )
    x = images(1).repeat(12, axis=0)
    labels, radii, ball = predicted(model, x), np.geomspace(1e-4, 0.03, 12), rk.Linf(1)
    loose, tight = (
        prove(model, x, labels, ball, epsilons=radii) for prove in (bounds.certify, bounds.verify)
    )
    assert 0 < loose.sum() < tight.sum() < 12 and tight[: tight.sum()].all()
    for wrong in (radii[1:], -radii, radii * np.nan):
        with pytest.raises(ValueError, match="one for each example"):
            bounds.verify(model, x, labels, ball, epsilons=wrong)


def test_threads_keep_the_order_and_stop_when_abandoned(monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 3)
    together = threading.Barrier(3, timeout=30)

    def work(item):
        together.wait() if item < 3 else None
        while item == 4:
            Budget().spend(math.pi)
        return item

    results = parallel.each(work, range(100), ahead=2)
    assert [next(results) for _ in range(4)] == [0, 1, 2, 3]
    results.close()
