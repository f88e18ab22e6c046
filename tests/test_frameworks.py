"""Models of other frameworks, converted files and functions, against the same model in Keras."""

import gc
import re
import sys
import threading
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import roboc_keras as rk
from roboc_keras import adapters
from roboc_keras.attacks import APGD, FGSM, PGD, CleverhansPGD, DeepFool, Square
from tests.attacks_support import exact_distances, linear, predicted, sample

torch = pytest.importorskip("torch")
nn = torch.nn

SHAPE, BALL = (4, 5, 3), rk.Linf(0.01)
KERAS = linear(SHAPE, 4)
KERNEL, BIAS = KERAS.get_weights()
IMAGES, LABELS = sample(KERAS, SHAPE, 24, 0.3, 0.7)
LOGITS = KERAS(IMAGES).numpy()
BREAKABLE = exact_distances(BALL, KERAS, IMAGES, LABELS) < BALL.epsilon


def scores(images):
    return images.reshape(len(images), -1) @ KERNEL + BIAS


class Twin(nn.Module):
    """`KERAS` for channels first, with a `view`, a change of its input, and state that any call changes."""

    def __init__(self, ending=lambda logits: logits):
        super().__init__()
        self.norm, self.dropout, self.head = nn.BatchNorm2d(3, eps=1e-12), nn.Dropout(), nn.Linear(60, 4)
        weight = KERNEL.reshape(*SHAPE, 4).transpose(3, 2, 0, 1).reshape(4, -1)
        self.head.load_state_dict({"weight": torch.tensor(weight / 2), "bias": torch.tensor(BIAS)})
        self.register_buffer("seen", torch.zeros(()))
        self.ending, self.passes = ending, []

    def forward(self, x):
        self.seen += 1
        self.passes.append("forward with a graph" if x.requires_grad else "forward")
        logits = self.head(self.dropout(self.norm(x.mul_(2))).view(len(x), -1))
        if logits.requires_grad:
            assert not self.head.weight.requires_grad
            logits.register_hook(lambda _: self.passes.append("backward"))
        return self.ending(logits)


def broken(attack, model):
    return predicted(KERAS, attack(model, IMAGES, LABELS)) != LABELS


@pytest.fixture(scope="module")
def twin():
    module = Twin()
    return module, rk.adapt(module, SHAPE)


@pytest.mark.parametrize("attack", [PGD(BALL, 3), DeepFool(BALL, 3), CleverhansPGD(BALL, 2)], ids=str)
def test_a_module_gives_the_result_of_keras_and_is_left_as_it_was(attack, twin):
    module, classifier = twin
    module.dropout.eval()
    module.head.bias.requires_grad_(False)
    module.norm.weight.grad = torch.ones(3)
    state, buffer = {name: value.clone() for name, value in module.state_dict().items()}, module.seen
    with torch.inference_mode():
        found = attack(classifier, IMAGES, LABELS)
    np.testing.assert_allclose(found, attack(KERAS, IMAGES, LABELS), atol=1e-5)
    assert [part.training for part in module.modules()] == [True, True, False, True]
    assert [weight.requires_grad for weight in module.parameters()] == [True, True, True, False]
    assert [weight.grad is None for weight in module.parameters()] == [False, True, True, True]
    assert module.norm.weight.grad.tolist() == [1, 1, 1] and module.seen is buffer
    torch.testing.assert_close(dict(module.state_dict()), state, rtol=0, atol=0)


def test_a_gradient_costs_one_pass_each_way_and_a_query_builds_no_graph(twin):
    module, classifier = twin
    for attack, expected in [(PGD(BALL, 5), ["forward with a graph", "backward"] * 5), (Square(BALL, 5), [])]:
        module.passes.clear()
        attack(classifier, IMAGES, LABELS)
        assert [name for name in module.passes if name != "forward"] == expected
        assert module.passes.count("forward") <= (14 if isinstance(attack, Square) else 4)


def test_a_bridge_does_not_keep_its_module_alive():
    module = Twin()
    FGSM(BALL)(module, IMAGES, LABELS)
    reference = weakref.ref(module)
    del module
    gc.collect()
    gc.collect()
    assert reference() is None


def test_a_jax_function_gives_the_exact_figure():
    jax = pytest.importorskip("jax")
    classifier = rk.adapt(lambda x: jax.nn.softmax(scores(x.at[0].add(0))), SHAPE)
    assert adapters.has_gradients(classifier) and 0 < BREAKABLE.mean() < 1
    np.testing.assert_array_equal(broken(APGD(BALL, 3, "margin", 3), classifier), BREAKABLE)
    assert not adapters.has_gradients(rk.adapt(lambda x: jax.numpy.array(scores(np.asarray(x))), SHAPE))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Twin().double(),
        lambda: Twin(lambda logits: {"features": logits[:, :2], "logits": logits[:, :, None, None]}),
        lambda: Twin(lambda logits: (1000 * logits).softmax(1)),
        lambda: Twin(lambda logits: logits.exp() / logits.exp().sum(1, keepdim=True)),
        lambda: Twin(lambda logits: torch.sigmoid(logits / 10)),
        lambda: lambda x: special.softmax(np.float64(x @ KERNEL + BIAS) * 20, axis=1),
        lambda: lambda x: special.expit(scores(x) / 2).tolist(),
    ],
)
def test_any_scores_become_logits(make):
    found = rk.adapt(make())(IMAGES).numpy()
    found, expected = (values - values.mean(axis=1, keepdims=True) for values in (found, LOGITS))
    np.testing.assert_allclose(found / found.std(), expected / expected.std(), atol=2e-3)


def test_one_probability_becomes_two_classes_and_nan_is_wrong():
    found = rk.adapt(lambda x: special.expit(scores(x)[:, 0] / 2))(IMAGES)
    np.testing.assert_allclose(np.diff(found)[:, 0], LOGITS[:, 0] / 2, atol=1e-4)
    classifier = rk.adapt(lambda x: np.where(x[:, :1, 0, 0] > 0.5, np.nan, special.softmax(scores(x), 1)))
    np.testing.assert_array_equal(np.isnan(classifier(IMAGES)).any(axis=1), IMAGES[:, 0, 0, 0] > 0.5)


def test_signals_reach_a_module_channels_first():
    module = nn.Sequential(nn.Conv1d(2, 3, 30), nn.Flatten())
    signals = np.random.default_rng(0).random((4, 30, 2), np.float32)
    expected = module(torch.tensor(signals).transpose(1, 2)).detach()
    np.testing.assert_allclose(rk.adapt(module)(signals), expected, atol=1e-5)


def test_without_gradients_an_attack_follows_the_surrogate_until_the_real_model_is_fooled():
    attack = APGD(BALL, 5, "margin", 3)
    for model in (scores, Twin(lambda logits: logits.detach())):
        with pytest.raises(ValueError, match="needs gradients"):
            attack(model, IMAGES, LABELS)
    # This surrogate has the right gradients, but puts every image in class 0.
    surrogate = linear(SHAPE, 4)
    surrogate.set_weights([KERNEL / 255, BIAS + np.array([99, 0, 0, 0])])
    classifier = rk.adapt(lambda x: scores(x / 255), SHAPE, (0, 255), surrogate)
    assert not adapters.has_gradients(classifier)
    np.testing.assert_allclose(adapters.surrogate_of(classifier)(IMAGES)[:, 1], LOGITS[:, 1], atol=1e-3)
    np.testing.assert_array_equal(broken(attack, classifier), BREAKABLE)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"weight": 1}, {}, "Cannot use a dict .* a PyTorch module, or"),
        (Twin, {}, "Cannot use a type"),
        ("weights.pt", {}, r"\.tflite or \.onnx"),
        (lambda x: scores(x).argmax(axis=1), {}, "predicted classes"),
        (lambda x: x.reshape(len(x), 3, -1), {}, r"not numbers \(batch, classes\)"),
        (nn.Linear(7, 2), {}, r"shape \(4, 3, 4, 5\)\. RuntimeError"),
        (nn.Flatten(), {"image_shape": (3, 8, 8)}, "looks like channels first"),
        (KERAS, {"surrogate": KERAS}, "gradients of its own"),
        (scores, {"surrogate": scores}, "`surrogate` has no gradients"),
        (scores, {"surrogate": linear(SHAPE, 3)}, "3 classes, but the model has 4"),
    ],
    ids=range(10),
)
def test_what_is_no_classifier_is_refused_in_one_line(model, options, message):
    with pytest.raises(ValueError, match=message) as error:
        rk.adapt(model, **{"image_shape": SHAPE} | options)
    assert "\n" not in str(error.value)


def test_rounded_probabilities_and_a_wrong_range_are_refused():
    with pytest.raises(ValueError, match="rounded to 0 and 1"):
        Square(BALL, 5)(lambda x: np.eye(4)[scores(x).argmax(axis=1)], IMAGES, LABELS)
    images, labels = sample(KERAS, SHAPE, 200)
    for stated in (None, "caffe"):
        with pytest.raises(ValueError, match="--preprocess=0,255"):
            adapters.require_input_range(rk.adapt(lambda x: scores(x / 255), None, stated), images, labels)
    with pytest.raises(ValueError, match="The surrogate expects"):
        adapters.require_input_range(
            rk.adapt(scores, None, None, rk.adapt(KERAS, None, (0, 255))), images, labels
        )


def test_an_error_in_the_middle_of_an_attack_is_the_models_own():
    def impatient(images):
        if len(images) == len(IMAGES):
            raise TimeoutError("no answer")
        return scores(images)

    with pytest.raises(TimeoutError, match="no answer"):
        Square(BALL, 5)(impatient, IMAGES, LABELS)


def test_on_one_thread_a_function_that_may_run_a_graph_is_called_outside_ours(monkeypatch):
    expected, threads = Square(BALL, 5)(scores, IMAGES, LABELS), set()
    monkeypatch.setenv("TF_NUM_INTEROP_THREADS", "1")

    def through_keras(images):
        threads.add(threading.current_thread())
        return KERAS(images)

    np.testing.assert_allclose(Square(BALL, 5)(through_keras, IMAGES, LABELS), expected)
    assert threads == {threading.current_thread()}


def test_a_python_file_runs_only_when_a_function_of_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_mine.py").write_text("SCALE = 3")
    path = tmp_path / "json.py"
    path.write_text(
        "from neighbour_of_mine import SCALE\n"
        "def build(): return lambda x: SCALE * x[:, 0, 0]\n"
        "def fails(): return 1 / 0\n"
    )
    np.testing.assert_allclose(adapters.adapt(f"{path}:build")(IMAGES), 3 * IMAGES[:, 0, 0])
    assert hasattr(sys.modules["json"], "dumps")
    for name, message in [("", ":build"), (":other", "no `other`"), (":fails", "line 3 with ZeroDivision")]:
        with pytest.raises(ValueError, match=message):
            adapters.adapt(f"{path}{name}")


def test_an_h5_file_loads_unless_it_holds_code_or_only_weights(tmp_path):
    KERAS.save(tmp_path / "model.h5")
    classifier = adapters.adapt(tmp_path / "model.h5")
    np.testing.assert_array_equal(classifier(IMAGES), LOGITS)
    assert rk.bounds.obstacle(classifier) is None
    KERAS.save_weights(tmp_path / "only.weights.h5")
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 2 * x)]).save(tmp_path / "code.h5")
    for name, message in [("only.weights.h5", "weights alone"), ("code.h5", "Python code")]:
        with pytest.raises(ValueError, match=message):
            adapters.adapt(tmp_path / name)


@pytest.mark.parametrize(("suffix", "package"), [("tflite", "ai_edge_litert"), ("onnx", "onnxruntime")])
def test_a_damaged_file_is_refused(suffix, package, tmp_path):
    pytest.importorskip(package)
    (path := tmp_path / f"model.{suffix}").write_bytes(b"not a model" * 9)
    with pytest.raises(ValueError, match="Cannot load"):
        rk.adapt(path)


def test_the_logits_beneath_a_quantised_softmax_are_found(tmp_path):
    pytest.importorskip("ai_edge_litert")
    function = tf.function(
        lambda x: tf.nn.softmax(9 * (tf.reshape(x, (1, -1)) @ KERNEL + BIAS)), autograph=False
    )
    concrete = function.get_concrete_function(tf.TensorSpec((1, *SHAPE)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], function)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in IMAGES)
    converter.inference_input_type = tf.uint8
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    np.testing.assert_allclose(rk.adapt(tmp_path / "model.tflite")(IMAGES) / 9, LOGITS, atol=0.1)


def test_an_onnx_file_with_bytes_channels_first_a_fixed_batch_and_a_softmax(tmp_path):
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        main (uint8[5, 3, 4, 5] pixels) => (float[5, 60] features, float[5, 4] probabilities) {
            floats = Cast<to = 1>(pixels)
            features = Flatten(floats)
            logits = Gemm(features, kernel, bias)
            probabilities = Softmax(logits)
        }"""
    )
    kernel = KERNEL.reshape(*SHAPE, 4).transpose(2, 0, 1, 3).reshape(60, 4)
    for name, values in {"kernel": kernel, "bias": 255 * BIAS}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, tmp_path / "model.onnx")
    found = rk.adapt(tmp_path / "model.onnx")(IMAGES) / 255
    np.testing.assert_allclose(found, scores(np.round(255 * IMAGES) / 255), atol=1e-4)


def run_manual(heading):
    page = (Path(__file__).parents[1] / "docs" / "other-frameworks.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(rf"^## {heading}\n.*?^```py\n(.*?)^```", page, re.M | re.S)[1], names)
    return names


def test_the_manuals_module_is_evaluated():
    report = run_manual("PyTorch")["report"]
    assert report.robust_accuracy <= report.clean_accuracy and report.certified_accuracy is None


def test_the_manuals_conversions_are_scored_by_their_own_runtimes(tmp_path, monkeypatch):
    for package in ("ai_edge_litert", "onnxruntime", "tf2onnx"):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    names = run_manual("TFLite and ONNX")
    images, expected = names["images"], names["model"](names["images"]).numpy()
    errors = {
        name: np.abs(rk.adapt(name)(images) - expected).max() / np.ptp(expected)
        for name in ("float.tflite", "float.onnx", "int8.tflite")
    }
    assert max(errors["float.tflite"], errors["float.onnx"]) < 1e-4 < errors["int8.tflite"] < 0.1
    assert 0 < names["report"].robust_accuracy <= names["report"].clean_accuracy
