"""What every attack promises, and exact answers on linear models."""

import dataclasses
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

from roboc_keras.attacks import (
    APGD,
    FAB,
    FGSM,
    PGD,
    SLIDE,
    CarliniWagner,
    CleverhansFGM,
    CleverhansPGD,
    DeepFool,
    DensePGD,
    Square,
    base,
    compiled,
    losses,
)
from roboc_keras.balls import L1, L2, Linf
from tests.attacks_support import Faulty, assert_valid, exact_distances, lengths, linear, predicted, sample

SHAPE = (3, 4, 2)
LINF, EUCLID, SPARSE = BALLS = Linf(0.012), L2(0.05), L1(0.1)
ATTACKS = [
    FGSM(LINF),
    PGD(EUCLID, 4),
    PGD(LINF, 4, early_stop=True),
    SLIDE(SPARSE, 4),
    DensePGD(SPARSE, 4),
    *(DeepFool(ball, 4) for ball in (LINF, EUCLID)),
    CarliniWagner(EUCLID, 10, rounds=5),
    *(APGD(ball, 5, "dlr", targets=2) for ball in BALLS),
    *(FAB(ball, 3, targets=2) for ball in BALLS),
    *(Square(ball, 15) for ball in BALLS),
    CleverhansFGM(LINF),
    CleverhansPGD(EUCLID, 2),
]


def each(attacks):
    return pytest.mark.parametrize("attack", attacks, ids=lambda attack: f"{attack.ball.name}-{attack.name}")


@pytest.fixture(scope="module")
def shared_model():
    return Faulty(linear(SHAPE, 4))


@pytest.fixture
def model(shared_model):
    shared_model.mend()
    return shared_model


@pytest.fixture(scope="module")
def binary():
    return linear(SHAPE, 2)


def graph_count(model):
    return len(compiled._GRAPHS[model])


@each(ATTACKS)
def test_result_is_in_the_ball_whatever_the_gradients(attack, model):
    images, labels = sample(model, SHAPE, 11, -0.2, 1.2)
    images = images.clip(0, 1)
    one_nan = np.where(np.arange(24).reshape(SHAPE) == 5, np.nan, 1)
    for factor in (1, 0, np.nan, np.inf, one_nan):
        model.gradient_factor.assign(np.broadcast_to(np.float32(factor), SHAPE))
        assert_valid(attack.ball, images, attack(model, images, labels, batch_size=8))
    model.nan_above.assign(0.5)
    assert_valid(attack.ball, images, attack(model, images, labels, batch_size=8))


@each([attack for attack in ATTACKS if not isinstance(attack, Square)])
def test_the_finite_entries_of_a_gradient_are_followed_and_the_others_counted(attack, model):
    images, labels = sample(model, SHAPE, 11, 0.3, 0.7)
    broken = np.arange(24).reshape(SHAPE) % 5 == 0
    results, counts = [], []
    for factor in (0, np.nan, np.inf):
        model.gradient_factor.assign(np.float32(np.where(broken, factor, 1)))
        before = compiled.CompiledClassifier(model).nonfinite_gradients
        results.append(attack(model, images, labels, batch_size=8))
        counts.append(compiled.CompiledClassifier(model).nonfinite_gradients - before)
    assert counts[0] == 0 < min(counts[1:])
    np.testing.assert_allclose(results[1], results[0], atol=1e-6)
    # An infinite entry still has a sign, which a Linf step follows at no cost to the others.
    reached = [np.minimum(losses.margin(model(result), labels), 0).mean() for result in results]
    assert reached[2] >= reached[0] - 1e-4


@each(ATTACKS)
def test_zero_epsilon_changes_nothing_and_seeds_repeat_at_any_batch_size(attack, model):
    images, labels = sample(model, SHAPE, 11)
    first = attack(model, images, labels, seed=3, batch_size=8)
    again = attack(model, tf.constant(images), tf.constant(labels), seed=3, batch_size=3)
    np.testing.assert_allclose(first, again, atol=1e-4)
    still = dataclasses.replace(attack, ball=type(attack.ball)(0))
    np.testing.assert_array_equal(still(model, images, labels, batch_size=8), images)


@each([PGD(EUCLID, 1), APGD(LINF, 1, "dlr", 1, step_size=0.001), Square(LINF, 5)])
def test_seeds_differ(attack, model):
    images, labels = sample(model, SHAPE, 8)
    assert (attack(model, images, labels, seed=0) != attack(model, images, labels, seed=1)).any()


@each(
    [
        *(APGD(ball, 30, "dlr", targets=9) for ball in BALLS),
        *(FAB(ball, 30) for ball in BALLS),
        *(DeepFool(ball, overshoot=0.001) for ball in (LINF, EUCLID)),
        CarliniWagner(EUCLID, 200, 0.003),
        Square(LINF, 1500, restarts=3, rescaled=True),
    ]
)
def test_breaks_exactly_the_breakable_examples_of_a_linear_model(attack, model):
    images, labels = sample(model, SHAPE, 64, 0.3, 0.7)
    ratio = exact_distances(attack.ball, model.inner, images, labels) / attack.ball.epsilon
    # L1 APGD, like its reference, can settle on two pixels where the best point moves one.
    clear = np.abs(ratio - 1) > (0.05 if isinstance(attack, APGD) and attack.ball == SPARSE else 0.01)
    assert 0.15 < (ratio > 1).mean() < 0.85
    robust = predicted(model, attack(model, images, labels)) == labels
    np.testing.assert_array_equal(robust[clear], ratio[clear] > 1)


@each(
    [
        FGSM(LINF),
        FGSM(EUCLID),
        PGD(LINF, 10),
        PGD(EUCLID, 40, 0.1),
        SLIDE(SPARSE),
        PGD(SPARSE, 50, 0.1),
        *(APGD(ball, 30, "dlr", targets=9) for ball in (LINF, EUCLID)),
        *(CleverhansFGM(ball) for ball in (LINF, EUCLID)),
        CleverhansPGD(LINF, 5),
        Square(LINF, 1000, rescaled=True),
    ]
)
def test_finds_the_exact_worst_point_of_a_two_class_linear_model(attack, binary):
    images, labels = sample(binary, SHAPE, 64, 0.3, 0.7)
    robust = exact_distances(attack.ball, binary, images, labels) > attack.ball.epsilon
    assert robust.sum() > 10
    kernel = binary.get_weights()[0]
    uphill = (kernel[:, 1 - labels] - kernel[:, labels]).T
    steepest = {
        "linf": np.sign(uphill),
        "l2": uphill / np.linalg.norm(uphill, axis=1, keepdims=True),
        "l1": np.sign(uphill) * (np.abs(uphill) == np.abs(uphill).max(axis=1, keepdims=True)),
    }[attack.ball.name].reshape(images.shape)
    adversarial = attack(binary, images, labels)
    np.testing.assert_allclose(
        (adversarial - images)[robust], attack.ball.epsilon * steepest[robust], atol=2e-4
    )
    np.testing.assert_array_equal(predicted(binary, adversarial) == labels, robust)


@pytest.mark.parametrize(("shape", "classes"), [((1, 1, 1), 3), ((9, 2, 1), 1000)])
def test_odd_shapes_and_class_counts(shape, classes):
    model = linear(shape, classes)
    images, labels = sample(model, shape, 9)
    for attack in (APGD(L1(2), 5, "dlr", 9), FAB(L2(1), 3), DeepFool(Linf(0.6), 3), Square(L2(1), 30)):
        adversarial = attack(model, images, labels)
        assert_valid(attack.ball, images, adversarial)
        assert (predicted(model, adversarial) != labels).any()


@each([APGD(LINF, 20, "dlr", 3), APGD(LINF, 20), Square(LINF, 200)])
def test_nan_logits_end_the_search_as_a_success(attack, model):
    images = np.full((8, *SHAPE), 0.5, np.float32) + np.float32(0.4) * np.sign(
        model.inner.get_weights()[0][:, 0].reshape(SHAPE)
    )
    images[:, 0, 0, 0] = 0.5
    model.nan_above.assign(0.49)
    np.testing.assert_array_equal(attack(model, images, np.zeros(8)), images)
    model.nan_above.assign(0.501)
    assert np.isnan(model(attack(model, images, np.zeros(8)))).any()


def test_infinite_slopes_at_black_pixels_stall_no_attack():
    shape = (8, 8, 1)
    model = keras.Sequential([keras.Input(shape), keras.layers.Lambda(tf.sqrt), linear(shape, 2)])
    images = sample(model.layers[1], shape, 64, -1, 1)[0].clip(0)
    labels = predicted(model, images)

    def robust(attack):
        return np.mean(predicted(model, attack(model, images, labels)) == labels)

    # Lighting the helpful black pixels alike is the step that the infinite slopes ask for.
    kernel = model.get_weights()[0]
    helps = ((kernel[:, 1 - labels] > kernel[:, labels]).T.reshape(images.shape)) & (images == 0)
    lit = images + 0.5 * helps / helps.sum(axis=(1, 2, 3), keepdims=True)
    by_hand = np.mean(predicted(model, np.float32(lit)) == labels)
    assert by_hand < 0.8
    assert max(robust(attack) for attack in (SLIDE(L1(0.5)), APGD(L1(0.5), 50))) <= by_hand + 0.1


def test_saturated_logits_stall_only_the_plain_cross_entropy():
    model = linear(SHAPE, 2)
    model.set_weights([1e4 * weights for weights in model.get_weights()])
    images, labels = sample(model, SHAPE, 16, 0.3, 0.7)
    assert (predicted(model, FGSM(Linf(0.3), loss="plain_ce")(model, images, labels)) == labels).mean() > 0.9
    assert (predicted(model, FGSM(Linf(0.3))(model, images, labels)) != labels).all()


def test_softmax_is_looked_beneath_or_refused(binary):
    images, labels = sample(binary, SHAPE, 8)
    visible = keras.Sequential(
        [keras.Input(SHAPE), binary, keras.layers.Rescaling(1e4), keras.layers.Softmax()]
    )
    np.testing.assert_array_equal(FGSM(LINF)(visible, images, labels), FGSM(LINF)(binary, images, labels))
    by_hand = keras.layers.Lambda(lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), 1, keepdims=True))
    with pytest.raises(ValueError, match="probabilities"):
        FGSM(LINF)(keras.Sequential([keras.Input(SHAPE), binary, by_hand]), images, labels)


@pytest.mark.parametrize("outputs", [1, 2])
def test_saturated_sigmoids_are_looked_beneath(binary, outputs):
    images, labels = sample(binary, SHAPE, 8)
    model = keras.Sequential([keras.Input(SHAPE), binary, keras.layers.Dense(outputs, "sigmoid")])
    model.layers[-1].kernel.assign(1e4 * np.array([[1, -1], [-1, 1]])[:, -outputs:])
    np.testing.assert_array_equal(FGSM(LINF)(model, images, labels), FGSM(LINF)(binary, images, labels))


def test_square_breaks_a_model_that_has_no_gradient(binary):
    model = keras.Sequential(
        [keras.Input(SHAPE), keras.layers.Lambda(lambda x: tf.round(x * 16) / 16), binary]
    )
    images, labels = sample(model, SHAPE, 8, 0.3, 0.7)
    for attack in (FGSM(Linf(0.3)), CleverhansFGM(Linf(0.3))):
        np.testing.assert_array_equal(attack(model, images, labels), images)
    assert (predicted(model, Square(Linf(0.3), 200)(model, images, labels)) != labels).all()


def test_a_wrapped_saved_model_of_unstated_output_shape_is_attacked_alike(binary, tmp_path):
    module = tf.Module()
    module.kernel, module.bias = map(tf.Variable, binary.get_weights())
    module.serve = tf.function(
        lambda x: tf.reshape(tf.reshape(x, (-1, 24)) @ module.kernel + module.bias, (tf.shape(x)[0], -1)),
        input_signature=[tf.TensorSpec((None, *SHAPE))],
        autograph=False,
    )
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)

    class Wrapper(keras.Model):
        def call(self, images):
            return loaded.serve(images)

    images, labels = sample(binary, SHAPE, 8)
    attack = APGD(LINF, 5, "dlr", 1)
    np.testing.assert_allclose(attack(Wrapper(), images, labels), attack(binary, images, labels), atol=1e-6)


def test_averaging_sees_through_a_random_model(binary):
    shake = keras.layers.Lambda(
        lambda x: x + (x - tf.stop_gradient(x)) * tf.random.normal(tf.shape(x), stddev=5)
    )
    model = keras.Sequential([keras.Input(SHAPE), shake, binary])
    images, labels = sample(binary, SHAPE, 200, 0.3, 0.7)
    single, averaged = (APGD(LINF, 3, samples=samples)(model, images, labels) for samples in (1, 100))
    exact = (exact_distances(LINF, binary, images, labels) > LINF.epsilon).mean()
    assert (predicted(binary, averaged) == labels).mean() < exact + 0.04
    assert (predicted(binary, single) == labels).mean() > exact + 0.1


def test_attacks_change_no_variable_and_read_live_weights():
    layers = [keras.layers.Flatten(), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input(SHAPE), *layers, keras.layers.Dense(2)])
    images, labels = sample(model, SHAPE, 8, 0.3, 0.7)
    before = [variable.numpy() for variable in model.variables]
    first = FGSM(LINF)(model, images, labels)
    for variable, value in zip(model.variables, before, strict=True):
        np.testing.assert_array_equal(variable, value)
    model.layers[-1].kernel.assign(-model.layers[-1].kernel)
    np.testing.assert_allclose(FGSM(LINF)(model, images, labels) - images, images - first, atol=1e-6)
    model.add(keras.layers.Rescaling(-1.0))
    np.testing.assert_array_equal(FGSM(LINF)(model, images, labels), first)


def test_new_budgets_epsilons_and_batch_sizes_cost_no_trace(model):
    images, labels = sample(model, SHAPE, 13)
    counts = []
    for ball, size in ((Linf(0.01), 3), (Linf(0.02), 7)):
        for attack in (PGD(ball, size), APGD(ball, size, "dlr", size), FAB(ball, size), Square(ball, size)):
            attack(model, images[: size + 6], labels[: size + 6], batch_size=size)
        counts.append(graph_count(model))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("count", "batch_size", "expected"), [(1, 8, [2]), (9, 8, [8, 2]), (3, 8, [3]), (2, 1, [1, 1])]
)
def test_a_lone_example_runs_as_a_pair_where_the_batch_size_allows(model, count, batch_size, expected):
    sizes = []

    def doubled(batch):
        sizes.append(len(batch["x"]))
        return {"x": 2 * batch["x"]}

    result = compiled.CompiledClassifier(model, batch_size).in_batches(doubled, {"x": np.arange(count)})
    assert sizes == expected
    np.testing.assert_array_equal(result["x"], 2 * np.arange(count))


def test_compiled_graphs_do_not_keep_a_model_alive():
    model = linear(SHAPE, 2)
    FGSM(LINF)(model, *sample(model, SHAPE, 2))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_broken_examples_cost_no_more_passes(model):
    images, labels = sample(model, SHAPE, 64, 0.3, 0.7)
    model.mend()
    survivors = (predicted(model, Square(Linf(0.02), 1000)(model, images, labels)) == labels).sum()
    assert 0 < survivors < 32
    assert 1000 * survivors < model.examples_seen.numpy() < 1000 * (1.25 * survivors + 3)


def test_pools_and_threads_give_each_example_its_own_result(model, monkeypatch):
    images, labels = sample(model, SHAPE, 21)
    attack = FAB(LINF, 3)
    expected = attack(model, images, labels)
    monkeypatch.setattr(base, "_POOL_PIXELS", 24 * 5)
    with ThreadPoolExecutor(2) as threads:
        for result in threads.map(lambda size: attack(model, images, labels, batch_size=size), (2, 4)):
            np.testing.assert_allclose(result, expected, atol=1e-5)


@each(
    [PGD(LINF, 1, 0.0), APGD(LINF, 1, "dlr", 1), APGD(SPARSE, 1, "dlr", 1), Square(LINF, 1, first_query=900)]
)
def test_a_search_carries_on_from_a_start(attack, binary):
    images, labels = sample(binary, SHAPE, 16, 0.3, 0.7)
    worst = APGD(attack.ball, 30, "dlr", 1)(binary, images, labels)
    np.testing.assert_allclose(attack(binary, images, labels, start=worst), worst, atol=1e-5)
    assert_valid(attack.ball, images, attack(binary, images, labels, start=np.ones_like(images)))


def test_targets_are_taken_in_order_of_the_clean_logits(model):
    images, labels = sample(model, SHAPE, 16, 0.3, 0.7)
    kernel, ranked = model.inner.get_weights()[0], np.argsort(-model(images).numpy(), axis=1)
    for skip in range(3):
        adversarial = APGD(Linf(1e-4), 2, "margin", 1, skip)(model, images, labels)
        uphill = (kernel[:, ranked[:, skip + 1]] - kernel[:, labels]).T
        np.testing.assert_array_equal(np.sign(adversarial - images).reshape(16, -1), np.sign(uphill))


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("ball", BALLS, ids=lambda ball: ball.name)
def test_maximise_in_a_graph_scales_with_radius_and_takes_an_empty_batch(ball, jit):
    slope = tf.Variable(np.linspace(-1, 2, 24, dtype=np.float32).reshape(SHAPE))
    signature = [tf.TensorSpec((None, *SHAPE)), tf.TensorSpec(())]

    @tf.function(input_signature=signature, autograph=False, jit_compile=jit)
    def maximise(images, radius):
        return PGD(ball, 30, ball.epsilon).maximise(
            lambda x: 1e-8 * tf.reduce_sum(x * slope, (1, 2, 3)),
            images,
            seed=tf.constant([0, 1]),
            radius=radius,
        )

    images = np.full((2, *SHAPE), 0.5, np.float32)
    expected = images + 0.5 * ball.epsilon * ball.direction(slope[None]).numpy()
    np.testing.assert_allclose(maximise(images, 0.5), expected, atol=1e-5)
    assert maximise(images[:0], 0.5).shape == (0, *SHAPE)


def test_maximise_projects_its_start_and_passes_no_gradient_to_the_weights():
    weight, images = tf.Variable(1.0), tf.fill((1, 1, 2, 1), 0.5)
    with tf.GradientTape() as tape:
        end = PGD(L2(0.1), 1, 0.02).maximise(
            lambda x: -weight * x[:, 0, 0, 0], images, seed=None, start=tf.reshape([1.0, 0.5], images.shape)
        )
    np.testing.assert_allclose(end.numpy().ravel(), [0.58, 0.5], atol=1e-6)
    assert tape.gradient(end, weight) is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PGD(0.3), "such as"),
        (lambda: PGD(LINF, steps=0), "`steps`"),
        (lambda: PGD(LINF, steps=2.5), "`steps`"),
        (lambda: PGD(LINF, step_size=-1), "`step_size`"),
        (lambda: APGD(LINF, loss="hinge"), "`loss`"),
        (lambda: APGD(LINF, skip_targets=1), "`targets`"),
        (lambda: Square(LINF, queries=0), "`queries`"),
        (lambda: SLIDE(LINF), "works in l1"),
        (lambda: DeepFool(SPARSE), "works in linf and l2"),
        (lambda: CarliniWagner(LINF), "works in l2"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_bad_calls_are_refused(binary):
    images, labels = sample(binary, SHAPE, 4)
    for options in ({"seed": -1}, {"batch_size": 0}, {"start": images[:2]}):
        with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
            PGD(LINF)(binary, images, labels, **options)
    with pytest.raises(ValueError, match="Leave out `start`"):
        FAB(LINF)(binary, images, labels, start=images)
    with pytest.raises(ValueError, match="Divide by 255"):
        PGD(LINF)(binary, 255 * images, labels)


@pytest.mark.parametrize("early_stop", [False, True])
def test_default_steps_in_l2_fall_evenly_and_given_ones_do_not(early_stop):
    """The gradient is constant, so an image moves by the sum of its steps."""
    ball = L2(0.1)
    model = keras.Sequential([keras.Input((2, 2, 1)), keras.layers.Flatten(), keras.layers.Dense(2)])
    model.set_weights([np.array([[0, 1]] * 4, np.float32), np.array([99, 0], np.float32)])
    images, labels = np.full((1, 2, 2, 1), 0.5, np.float32), [0]
    assert PGD(ball, 4).schedule == pytest.approx((0.1, 0.025))
    assert PGD(ball, 50).schedule == pytest.approx((0.05, 0.001))

    class Short(PGD):
        _default_schedule = (0.03, 0.01)

    for attack, travelled in [(Short(ball, 3), 0.06), (Short(ball, 3, 0.03), 0.09)]:
        attack = dataclasses.replace(attack, random_start=False, early_stop=early_stop)
        assert lengths(ball, attack(model, images, labels) - images) == pytest.approx([travelled], abs=1e-6)
