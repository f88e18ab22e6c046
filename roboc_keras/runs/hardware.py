"""Which devices a run trains on, and in what precision."""

import json
import os

import tensorflow as tf

from roboc_keras.forward.precision import bfloat16_is_faster

STRATEGIES = ("auto", "single", "mirrored", "multi_worker")


def strategy(name: str) -> tf.distribute.Strategy:
    """`auto` mirrors over the GPUs if there are several. Call this before any other TensorFlow work."""
    if name not in STRATEGIES:
        raise ValueError(f"`strategy` must be one of {', '.join(STRATEGIES)}, not {name!r}.")
    if name == "multi_worker":
        _check_cluster_description()
        return tf.distribute.MultiWorkerMirroredStrategy()
    gpus = tf.config.list_logical_devices("GPU")
    if name == "mirrored" or (name == "auto" and len(gpus) > 1):
        return tf.distribute.MirroredStrategy(gpus or tf.config.list_logical_devices("CPU"))
    return tf.distribute.get_strategy()


def fastest_precision() -> str:
    """Half precision where the hardware multiplies in it. Emulated, it is slower than float32."""
    if gpus := tf.config.get_visible_devices("GPU"):
        oldest = min(
            tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in gpus
        )
        return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
    return "bfloat16" if bfloat16_is_faster() else "float32"


def describe(strategy: tf.distribute.Strategy) -> str:
    device = "GPU" if tf.config.get_visible_devices("GPU") else f"CPU ({os.cpu_count()} cores)"
    replicas = strategy.num_replicas_in_sync
    return device if replicas == 1 else f"{device}, {replicas} replicas"


def _check_cluster_description() -> None:
    """Without it TensorFlow would quietly train alone on every machine."""
    try:
        description = json.loads(os.environ["TF_CONFIG"])
        description["cluster"][description["task"]["type"]][description["task"]["index"]]
    except LookupError, TypeError, ValueError:
        raise ValueError(
            "The multi_worker strategy needs the environment variable TF_CONFIG, such as "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None
