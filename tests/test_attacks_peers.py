"""Agreement with other libraries on a published model. `benchmarks.attacks` makes the larger comparison."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from roboc_keras import attacks, data, models
from roboc_keras.attacks import losses
from roboc_keras.balls import L1, L2, Linf
from tests.attacks_support import lengths, linear, predicted, sample

torch = pytest.importorskip("torch")
foolbox = pytest.importorskip("foolbox")
pyautoattack = pytest.importorskip("pyautoattack")
pytest.importorskip("art")

from benchmarks.attacks import Peers  # noqa: E402
from benchmarks.peers import from_torch, to_torch, torch_twin  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """On batches this small, more threads only spin, and starve tests that run alongside."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def peers(shared_data):
    return Peers(keras.saving.load_model(shared_data / "trades_mnist.keras"))


@pytest.fixture(scope="module")
def digits(shared_data):
    test = data.load("mnist", data_dir=shared_data / "mnist", splits=("test",)).test
    return data.as_pixels(test.images[:8]), test.labels[:8]


def assert_same_points(ball, ours, theirs, tolerance=0.02):
    """Rounding flips the odd sign or ReLU, after which a path diverges, so one example in four may differ."""
    assert np.quantile(lengths(ball, ours - theirs), 0.75, method="lower") <= tolerance * ball.epsilon


@pytest.mark.parametrize("network", [models.small_cnn, models.strided_cnn, partial(models.resnet32, depth=8)])
def test_the_twin_has_the_same_logits(network):
    model = network((17, 20, 3))
    images, _ = sample(model, (17, 20, 3), 2)
    np.testing.assert_allclose(torch_twin(model)(to_torch(images)), model(images), atol=1e-4)


@pytest.mark.parametrize("name", ["mnist", "cifar10_certified"])
def test_the_twin_takes_batch_normalization_after_a_dense_layer(name):
    model = models.pretrained(name)
    images, _ = sample(model, model.input_shape[1:], 2)
    np.testing.assert_allclose(torch_twin(model)(to_torch(images)), model(images), atol=1e-3)


def test_the_twins_take_the_colour_models(shared_data):
    jax_twin = pytest.importorskip("benchmarks.frameworks").jax_twin
    for model in (
        models.pretrained("cifar10"),
        keras.saving.load_model(shared_data / "cifar_prototype.keras"),
    ):
        images, _ = sample(model, (32, 32, 3), 2)
        np.testing.assert_allclose(torch_twin(model)(to_torch(images)), model(images), atol=1e-3)
        np.testing.assert_allclose(jax_twin(model)(images), model(images), atol=1e-3)


@pytest.mark.parametrize(
    ("attack", "peer"),
    [
        (attacks.FGSM(Linf(0.3)), foolbox.attacks.FGSM()),
        (
            attacks.PGD(Linf(0.3), 5, 0.09, False),
            foolbox.attacks.LinfPGD(rel_stepsize=0.3, steps=5, random_start=False),
        ),
        (
            attacks.DensePGD(L2(2), 5, 0.6, False),
            foolbox.attacks.L2PGD(rel_stepsize=0.3, steps=5, random_start=False),
        ),
        (
            attacks.DensePGD(L1(10), 5, 3, False),
            foolbox.attacks.L1PGD(rel_stepsize=0.3, steps=5, random_start=False),
        ),
        (attacks.DeepFool(Linf(0.3), 3), foolbox.attacks.LinfDeepFoolAttack(steps=3)),
        (attacks.DeepFool(L2(2), 3), foolbox.attacks.L2DeepFoolAttack(steps=3)),
    ],
    ids=lambda attack: getattr(attack, "name", ""),
)
def test_same_points_as_foolbox(attack, peer, peers, digits):
    theirs = peers.foolbox(attack.ball, peer)["foolbox"](*digits)
    assert_same_points(attack.ball, attack(peers.classifier, *digits), theirs)


@pytest.mark.parametrize("ball", [Linf(0.3), L2(2)], ids=lambda ball: ball.name)
def test_as_strong_as_cleverhans(ball, peers, digits):
    classifier, labels = peers.classifier, digits[1]
    assert_same_points(
        ball, *(kind(ball)(classifier, *digits) for kind in (attacks.FGSM, attacks.CleverhansFGM))
    )
    pair = attacks.PGD(ball, 4, random_start=False), attacks.CleverhansPGD(ball, 4)
    ours, theirs = (losses.margin(classifier(attack(classifier, *digits)), labels).numpy() for attack in pair)
    assert ours.mean() > theirs.mean() - 0.02


def test_slide_climbs_higher_than_foolbox(peers, digits):
    peer = foolbox.attacks.SparseL1DescentAttack(steps=50, rel_stepsize=0.05)
    found = attacks.SLIDE(L1(10))(peers.classifier, *digits), peers.foolbox(L1(10), peer)["foolbox"](*digits)
    ours, theirs = (losses.margin(peers.classifier(x), digits[1]).numpy() for x in found)
    assert ours.mean() >= theirs.mean()


@pytest.mark.parametrize("ball", [Linf(0.1), L2(0.5), L1(2)], ids=lambda ball: ball.name)
def test_apgd_climbs_as_high_as_pyautoattack_from_the_same_start(ball, peers, digits):
    images, labels = digits
    start = ball.project(
        images, images + np.random.default_rng(0).normal(size=images.shape).astype(np.float32)
    ).numpy()
    peer = pyautoattack.autopgd_base.APGDAttack(
        peers.twin, 20, ball.name.title(), eps=ball.epsilon, loss="dlr"
    )
    peer.init_hyperparam(to_torch(images))
    theirs = from_torch(
        peer.attack_single_run(to_torch(images), torch.tensor(labels), x_init=to_torch(start))[0]
    )
    ours = attacks.APGD(ball, 20, "dlr")(peers.classifier, images, labels, start=start)
    clean, ours, theirs = (losses.dlr(peers.classifier(x), labels).numpy() for x in (images, ours, theirs))
    assert np.median((ours - clean) / (theirs - clean)) > 0.99


@pytest.mark.parametrize("ball", [Linf(0.5), L2(3.5), L1(60)], ids=lambda ball: ball.name)
def test_fab_breaks_what_pyautoattack_breaks(ball, peers, digits):
    images, labels = digits
    theirs = peers.autoattack(ball, "fab", n_iter=12, n_target_classes=1)["pyautoattack"](images, labels)
    ours = attacks.FAB(ball, 12, targets=1)(peers.classifier, images, labels)
    ours, theirs = (predicted(peers.classifier, x) != labels for x in (ours, theirs))
    assert ours.sum() >= theirs.sum() > 0


@pytest.mark.parametrize("ball", [Linf(0.002), L2(0.04), L1(0.3)], ids=lambda ball: ball.name)
def test_square_gains_as_much_per_query_as_pyautoattack(ball):
    model = linear((10, 10, 3), 2)
    images, labels = sample(model, (10, 10, 3), 64)
    peer = pyautoattack.square.SquareAttack(
        torch_twin(model), ball.name.title(), 300, ball.epsilon, seed=0, resc_schedule=False, device="cpu"
    )
    peer.init_hyperparam(to_torch(images))
    torch.manual_seed(0)
    theirs = from_torch(peer.attack_single_run(to_torch(images), torch.tensor(labels))[1])
    ours = attacks.Square(ball, 300)(model, images, labels)
    clean, ours, theirs = (losses.margin(model(x), labels).numpy() for x in (images, ours, theirs))
    assert np.median(ours - clean) > 0.95 * np.median(theirs - clean) > 0


def test_square_in_l1_gains_more_than_pyautoattack_on_grey_images(peers, digits):
    peer = peers.autoattack(L1(10), "square", n_queries=100)["pyautoattack"]
    found = attacks.Square(L1(10), 100)(peers.classifier, *digits), peer(*digits)
    ours, theirs = (predicted(peers.classifier, x) != digits[1] for x in found)
    assert ours.sum() > theirs.sum()


def test_carlini_wagner_waits_for_pixels_that_are_leaving_black():
    """Only a black pixel matters, and the loss barely shows it move for the first 200 steps."""
    model = linear((1, 2, 1), 2)
    model.set_weights([np.float32([[0, 1], [0, 0]]), np.float32([0.3, 0])])
    images = np.float32([0, 0.5]).reshape(1, 1, 2, 1)
    found = attacks.CarliniWagner(L2(0.5), 400, learning_rate=0.02, rounds=5)(model, images, [0])
    assert predicted(model, found) == 1


def test_the_documented_foolbox_and_art_wrappers_see_our_model():
    art = pytest.importorskip("art.estimators.classification")
    model = models.strided_cnn((6, 6, 1), classes=3)
    images, labels = sample(model, (6, 6, 1), 4)
    ours = attacks.FGSM(Linf(0.1))(model, images, labels)

    wrapped = foolbox.TensorFlowModel(model, bounds=(0, 1))
    _, clipped, _ = foolbox.attacks.FGSM()(
        wrapped, tf.constant(images), tf.constant(labels, tf.int64), epsilons=0.1
    )
    np.testing.assert_allclose(clipped, ours, atol=1e-6)

    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    wrapped = art.TensorFlowV2Classifier(model, 3, images.shape[1:], loss_object=loss, clip_values=(0, 1))
    np.testing.assert_allclose(wrapped.predict(images), model(images), atol=1e-5)
    signs = np.sign(wrapped.loss_gradient(images, np.eye(3)[labels]))
    np.testing.assert_allclose(np.clip(images + 0.1 * signs, 0, 1), ours, atol=1e-6)
