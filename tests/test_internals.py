"""Each private name that we use still means what we take it to, and nothing else in the library uses one."""

import ast
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context

import roboc_keras as rk
from roboc_keras.internals import keras as of_keras
from roboc_keras.internals import tensorflow as of_tensorflow
from roboc_keras.internals import tfds as of_tfds

PRIVATE_MODULE = re.compile(r"keras\.src|tensorflow\.(python|core)|tensorflow_datasets\.core")


def small():
    return keras.Sequential([keras.Input((3,)), layers.Dense(2), keras.Sequential([layers.ReLU()])])


def test_the_graph_of_a_model_is_within_reach():
    model = small()
    dense, inner = model.layers
    assert {model, dense, inner, *inner.layers} <= set(of_keras.all_layers(model))
    functional = of_keras.functional_of(model)
    assert type(functional) is of_keras.Functional and of_keras.functional_of(functional) is functional
    assert of_keras.functional_of(keras.Sequential([layers.ReLU()])) is None
    first, second = of_keras.nodes_in_order(functional)
    assert (first.operation, second.operation) == (dense, inner)
    assert second.input_tensors == first.outputs and second.arguments.args == (first.outputs[0],)
    assert of_keras.node_of(model.outputs[0]) is second and of_keras.node_of(tf.zeros(1)) is None


def test_masks_and_logits_travel_with_tensors():
    inputs, x = keras.Input((4, 3)), tf.ones((2, 3))
    assert of_keras.has_mask(layers.Masking()(inputs)) and not of_keras.has_mask(inputs)
    for squash in (keras.activations.softmax, keras.activations.sigmoid, tf.identity):
        np.testing.assert_array_equal(of_keras.attached_logits(squash(x)), x)


def test_expressions_have_the_names_that_the_importer_knows():
    x, k = keras.Input((3,)), keras.ops
    results = [x + x, x - 1, x * 2, k.divide(x, 2), k.true_divide(x, 2), k.flip(x, 1), k.relu(x)]
    results += [k.sigmoid(x), k.softmax(x), layers.Add()([x, x])]
    assert [of_keras.operation_name(of_keras.node_of(y).operation) for y in results] == [
        *("Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Flip", "Relu", "Sigmoid", "Softmax", None)
    ]


def test_an_optimizer_s_state_and_clipping_are_within_reach():
    variables = [keras.Variable(np.zeros(size, "float32")) for size in (1, 2)]
    adam = keras.optimizers.Adam(beta_1=0.5, beta_2=0.75, clipvalue=4.0)
    adam.apply([tf.ones(1), tf.fill([2], 3.0)], variables)
    assert of_keras.variable_index(adam, variables[1]) == 1
    assert [moment.numpy()[0] for moment in of_keras.adam_moments(adam, variables[1])] == [1.5, 2.25]
    assert of_keras.clip_gradients(adam, [tf.constant(9.0)])[0] == 4


@pytest.mark.parametrize("method", ["fit", "evaluate"])
def test_keras_calls_each_hook(method):
    called = set()

    class Hooked(of_keras.ModelWithHooks):
        def call(self, x):
            return x * self.factor

        def wrap_step(self, step):
            return lambda data: called.add("step") or step(data)

        def epoch_logs(self, last_logs):
            return called.add("logs") or last_logs

        def batch_to_build_on(self, dataset):
            return called.add("build") or dataset.element_spec

    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        model = Hooked()
        model.factor = model.add_weight(shape=())
        model.compile("sgd", "mse", jit_compile=False)
    getattr(model, method)(np.ones((2, 1), "float32"), np.ones((2, 1), "float32"), verbose=0)
    assert called == {"step", "logs", "build"}


def test_tensorflow_describes_its_operations_and_saved_models():
    assert of_tensorflow.operation_definition("RandomUniform").is_stateful
    assert of_tensorflow.operation_definition("NoSuchOperation") is None
    assert "meta_graphs" in of_tensorflow.SavedModel.DESCRIPTOR.fields_by_name


def test_a_function_that_is_never_inlined_is_still_called_in_the_optimised_graph():
    inner = of_tensorflow.never_inlined(lambda x: tf.sin(x), [tf.TensorSpec([2])])
    usual = tf.function(lambda x: tf.cos(x), autograph=False)
    with context.collect_graphs(optimized=True) as graphs:
        tf.function(lambda x: usual(inner(x)), autograph=False)(tf.ones(2))
    per_graph = [{node.op for node in graph.node} for graph in graphs]
    [outer] = [kinds for kinds in per_graph if "Cos" in kinds]
    assert "PartitionedCall" in outer and "Sin" not in outer


def test_tracing_within_a_graph_is_told_from_tracing_the_graph_itself():
    seen = []

    @tf.function(autograph=False)
    def run():
        outer = tf.compat.v1.get_default_graph()
        seen.append(of_tensorflow.is_tracing_within(outer))
        tf.while_loop(
            lambda i: i < 1, lambda i: seen.append(of_tensorflow.is_tracing_within(outer)) or [1], [0]
        )

    run.get_concrete_function()
    assert seen == [False, True]


def test_tensorflow_datasets_stores_and_finds_examples_as_we_expect(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.DatasetInfo, "initialize_from_bucket", lambda _: None)  # Stay offline.

    with tfds.core.registered.skip_registration():

        class Counting(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict({"key": np.int64})
                )

            def _split_generators(self, _):
                return {"test": self._generate_examples()}

            def _generate_examples(self):
                return ((key, {"key": key}) for key in range(9))

    assert Path(Counting().data_dir_root) == of_tfds.default_data_dir()
    Counting(data_dir=tmp_path).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    stored = of_tfds.prepared_builder("counting", tmp_path).as_dataset("test")
    assert [int(example["key"]) for example in stored] == of_tfds.storage_order("test", 9)


def private_names_in(path, attributes, methods):
    """Private imports, overrides of `methods`, and uses of `attributes` that the file does not define."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    dotted = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = defined | {node.attr for node in dotted if isinstance(node.ctx, ast.Store)}
    used = {node.attr for node in dotted} | {node.value for node in nodes if isinstance(node, ast.Constant)}
    private = {name for name in used | defined if re.match("_[a-z]", str(name))}
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return [
        *filter(PRIVATE_MODULE.search, imports),
        *(private & defined & methods),
        *(name for name in private - own if name in attributes or name.startswith("_keras_")),
    ]


def test_no_other_module_uses_a_private_name():
    model, adam = small(), keras.optimizers.Adam()
    adam.build(model.weights)
    attributes = {*dir(model), *dir(of_keras.functional_of(model)), *dir(model.layers[0]), *dir(adam)}
    methods = {*dir(keras.Model), *dir(keras.Optimizer)}
    root = Path(rk.__file__).parent
    found = {
        path.relative_to(root).as_posix(): names
        for path in root.rglob("*.py")
        if (names := private_names_in(path, attributes, methods))
    }
    assert set(found) == {"internals/keras.py", "internals/tensorflow.py", "internals/tfds.py"}, found
