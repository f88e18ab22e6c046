"""Users' Keras models and files, as people really write and save them."""

import re
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import roboc_keras as rk
from roboc_keras import adapters, forward, heads, provenance
from tests.graph_support import chain, images, shaken

GREY, COLOUR = (6, 6, 1), (6, 6, 3)


def with_dictionaries():
    inputs = keras.Input(COLOUR, name="image")
    features = layers.Dense(5, "relu")(layers.Flatten()(inputs))
    return keras.Model({"image": inputs}, {"features": features, "logits": layers.Dense(3)(features)})


def channels_first():
    convolution = layers.Conv2D(2, 3, activation="relu", data_format="channels_first")
    return chain(convolution, shape=(3, 6, 6))


def convolutional_head():
    return keras.Sequential([keras.Input(GREY), layers.Conv2D(2, 6), layers.Conv2D(3, 1)])


def two(probability):
    return np.hstack([1 - probability, probability])


# The model, its images' shape, and its class probabilities as its author would compute them.
MODELS = {
    "no_channels": (lambda: chain(shape=(6, 6)), GREY, lambda m, x: tf.nn.softmax(m(x[..., 0]))),
    "flat": (lambda: chain(shape=(36,)), GREY, lambda m, x: tf.nn.softmax(m(x.reshape(-1, 36)))),
    "flat_colour": (lambda: chain(shape=(108,)), COLOUR, lambda m, x: tf.nn.softmax(m(x.reshape(-1, 108)))),
    "channels_first": (channels_first, COLOUR, lambda m, x: tf.nn.softmax(m(x.transpose(0, 3, 1, 2)))),
    "sigmoid": (lambda: chain(head=layers.Dense(1, "sigmoid"), shape=GREY), GREY, lambda m, x: two(m(x))),
    "logit": (lambda: chain(head=layers.Dense(1), shape=GREY), GREY, lambda m, x: two(tf.sigmoid(m(x)))),
    "dictionaries": (with_dictionaries, COLOUR, lambda m, x: tf.nn.softmax(m({"image": x})["logits"])),
    "convolutional_head": (convolutional_head, GREY, lambda m, x: tf.nn.softmax(m(x)[:, 0, 0])),
}


@pytest.mark.parametrize("name", MODELS)
def test_an_adapted_model_keeps_its_answers_weights_head_and_certificates(name, tmp_path):
    build, shape, probabilities = MODELS[name]
    keras.utils.set_random_seed(0)
    model, x = build(), images(shape=shape)
    classifier = rk.adapt(model)
    assert classifier.input_shape[1:] == shape == rk.adapt(model, shape).input_shape[1:]
    assert rk.adapt(classifier) is classifier is rk.adapt(classifier, shape)
    expected = probabilities(shaken(model), x)
    classifier.save(tmp_path / "adapted.keras")
    loaded = adapters.load_keras(tmp_path / "adapted.keras")
    for each in (classifier, loaded, rk.with_orthogonal_head(loaded), forward.logits(loaded)):
        np.testing.assert_allclose(tf.nn.softmax(each(x)), expected, atol=1e-5)
    labels = np.argmax(expected, axis=1)
    assert rk.bounds.certify(loaded, x, labels, rk.Linf(1e-5)).all()


def test_a_classifier_is_returned_as_it_is():
    for model in (chain(), chain(head=layers.Dense(3, "softmax")), chain(shape=(3, 4, 2))):
        assert rk.adapt(model) is model is rk.adapt(model, model.input_shape[1:])


@pytest.mark.parametrize("ending", [tf.identity, tf.sigmoid, keras.activations.sigmoid])
def test_a_subclassed_model_with_one_output_in_a_dictionary(ending):
    class Detector(keras.Model):
        def __init__(self):
            super().__init__()
            self.body = chain(head=layers.Dense(1), shape=GREY)

        def call(self, x):
            return {"score": ending(self.body(x))}

    model, x = Detector(), images(shape=GREY)
    np.testing.assert_allclose(np.diff(rk.adapt(model, GREY)(x)), model.body(x), atol=1e-5)


def test_what_cannot_be_adapted_is_refused_with_the_cause():
    inputs = keras.Input(GREY)
    rivals = {name: chain(shape=GREY)(inputs) for name in ("colour", "size")}
    for model, options, message in [
        (keras.Model(inputs, rivals), {}, "colour, size"),
        (keras.Model([inputs, keras.Input((2,))], rivals["size"]), {}, "2 inputs"),
        (chain(shape=(35,)), {}, "image_shape"),
        (chain(shape=(35,)), {"image_shape": GREY}, r"takes images of shape \(35,\)"),
        (chain(shape=GREY), {"image_shape": (6, 0, 1)}, "height, width, channels"),
        (chain(shape=GREY), {"preprocess": "imagenet"}, "3 channels"),
        (chain(shape=GREY), {"preprocess": "torch"}, "must be a range"),
        (chain(head=layers.Dense(1, "softmax")), {}, "softmax of one output"),
        ("model.pt", {}, "a PyTorch module, or"),
    ]:
        with pytest.raises(ValueError, match=message):
            rk.adapt(model, **options)


@pytest.mark.parametrize(("preprocess", "mode"), [("imagenet", "torch"), ("caffe", "caffe"), ((-1, 1), "tf")])
def test_preprocessing_equals_that_of_keras_applications(preprocess, mode):
    model, x = channels_first(), images(shape=COLOUR)
    converted = keras.applications.imagenet_utils.preprocess_input(255 * x, mode=mode)
    classifier = rk.adapt(model, preprocess=preprocess)
    np.testing.assert_allclose(classifier(x), model(converted.transpose(0, 3, 1, 2)), atol=1e-3)
    assert rk.bounds.obstacle(classifier) is None


def test_provenance_gives_the_range_and_the_names_and_is_carried_over():
    model, x = chain(head=layers.Dense(1), shape=GREY), images(shape=GREY)
    provenance.attach(model, provenance.Provenance(input_range=(0, 255), class_names=("no", "yes")))
    classifier = rk.adapt(model)
    np.testing.assert_allclose(np.diff(classifier(x)), model(255 * x), rtol=1e-4)
    assert heads.class_names(classifier) == ("no", "yes")
    assert rk.adapt(classifier) is classifier


def nearest_mean(convert, counts=(40, 40, 40)):
    """A model of images after `convert`, with uint8 images of three brightnesses and their labels."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(3), counts)
    centres = np.array([0.2, 0.5, 0.8])[:, None, None, None] + rng.uniform(-0.02, 0.02, (3, *COLOUR))
    x = np.uint8(255 * (centres[labels] + rng.uniform(-0.15, 0.15, (len(labels), *COLOUR))))
    means = convert(centres).reshape(3, -1)
    model = chain(head=layers.Dense(3), shape=COLOUR)
    model.set_weights([means.T / means.var() / 20, -(means**2).sum(axis=1) / means.var() / 40])
    return model, x, labels


@pytest.mark.parametrize("counts", [(40, 40, 40), (3000, 12, 12)])
@pytest.mark.parametrize(("low", "high"), [(0, 255), (-1, 1)])
def test_the_range_that_works_is_named_however_large_one_class_is(low, high, counts):
    model, x, labels = nearest_mean(lambda x: low + (high - low) * x, counts)
    for classifier in (model, rk.adapt(model, preprocess=(5, 6))):
        with pytest.raises(ValueError, match=f"--preprocess={low},{high}, or"):
            adapters.require_input_range(classifier, x, labels)
    for stated in ((low, high), (0, 1)):
        adapters.require_input_range(rk.adapt(model, preprocess=stated), x, labels)


def test_standardisation_by_channel_is_found_and_can_be_given():
    tint, labels = np.array([[0.05, 0.4, 0.8], [0.3, 0.1, 0.1]]), np.arange(120) % 3
    noise = np.random.default_rng(0).uniform(0, 0.1, (120, *COLOUR))
    x = np.float32(tint[0] + tint[1] * (np.eye(3)[labels, None, None] + noise))
    model = keras.Sequential([keras.Input(COLOUR), layers.GlobalAveragePooling2D(), layers.Dense(3)])
    model.set_weights([np.eye(3), np.full(3, 0.1)])
    with pytest.raises(ValueError, match=r"--preprocess=mean=0.16\d*,0.43\d*,0.83\d*,std=") as error:
        adapters.require_input_range(model, x, labels)
    classifier = rk.adapt(model, preprocess=re.search(r"--preprocess=(\S+), or", str(error.value))[1])
    np.testing.assert_allclose(classifier(x), model((x - x.mean((0, 1, 2))) / x.std((0, 1, 2))), atol=0.06)
    adapters.require_input_range(classifier, x, labels)
    np.testing.assert_allclose(
        rk.adapt(model, preprocess="mean=0.5,std=0.25")(x), model(4 * x - 2), atol=1e-5
    )
    for wrong in ("mean=0.5", "mean=0.5,0.5,std=1", "mean=0.5,std=0", "mean=nan,std=1", "mean=a,std=1"):
        with pytest.raises(ValueError, match="must be like"):
            rk.adapt(model, preprocess=wrong)


def test_ranges_that_do_about_equally_well_are_all_named():
    model, x, labels = nearest_mean(lambda x: 4 * x - 2)
    with pytest.raises(ValueError, match=r"about as much with .*mean=0\.5"):
        adapters.require_input_range(model, x, labels)


def test_right_untrained_and_mislabelled_models_pass_the_range_check():
    model, x, labels = nearest_mean(lambda x: x)
    for each in (labels, None, np.random.default_rng(0).permutation(labels)):
        adapters.require_input_range(model, x, each)
    for seed in range(3):
        keras.utils.set_random_seed(seed)
        adapters.require_input_range(chain(head=layers.Dense(2), shape=COLOUR), x, labels // 2)


def test_export_given_images_stops_at_a_wrong_range(tmp_path):
    model, x, labels = nearest_mean(lambda x: 255 * x)
    for given in (labels, None):
        with pytest.raises(ValueError, match="--preprocess=0,255"):
            rk.export(model, tmp_path / "served", images=x, labels=given)
    assert not (tmp_path / "served").exists()


@pytest.fixture
def saved(tmp_path):
    body = [layers.Normalization(axis=(1, 2, 3), mean=0.5, variance=1.0), layers.Flatten(), layers.Dense(64)]
    keras.Sequential([keras.Input((10, 11, 1)), *body, rk.OrthogonalDense(7)]).save(tmp_path / "m.keras")
    return tmp_path / "m.keras"


def rewritten(path, edit):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_name("new.keras"), "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, edit(name, old.read(name)))
    return path.with_name("new.keras")


def test_a_file_opens_under_the_home_folder_and_when_compressed(saved, monkeypatch):
    monkeypatch.setenv("HOME", str(saved.parent))
    assert adapters.load_keras("~/m.keras").output_shape == (None, 7)
    assert adapters.load_keras(rewritten(saved, lambda _, content: content)).output_shape == (None, 7)
    with pytest.raises(FileNotFoundError, match="no model at"):
        adapters.load_keras("~/other.keras")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"units": 64', b'"units": 200000000', "more weights than it holds"),
        (b'"units": 64', b'"units": 500000', "more weights than it holds"),
        (b'"units": 7', b'"units": 2000000', "more weights than it holds"),
        (b"10, 11, 1]", b"100000, 110000, 1]", "over the limit"),
        (b'"layers"', b'"layer"', "damaged"),
        (b'"keras_version"', None, "unpacks to"),
    ],
    ids=range(6),
)
def test_a_file_that_claims_too_much_is_refused_before_it_is_allocated(saved, old, new, message):
    new = new or b" " * (80 << 20) + old
    path = rewritten(saved, lambda name, content: content.replace(old, new) if "json" in name else content)
    with pytest.raises(ValueError, match=message):
        adapters.load_keras(path)


def test_a_flipped_bit_anywhere_gives_one_line_or_the_same_weights(saved):
    good, weights = saved.read_bytes(), adapters.load_keras(saved).get_weights()
    for place in [*np.linspace(0, len(good) - 1, 12, dtype=int), good.rfind(b"PK\x01\x02") + 10]:
        saved.write_bytes(good[:place] + bytes([good[place] ^ 0x40]) + good[place + 1 :])
        try:
            np.testing.assert_equal(adapters.load_keras(saved).get_weights(), weights)
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {saved}: it ") and "\n" not in str(error)
