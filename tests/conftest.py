import importlib.util
import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def pytest_configure():
    import tensorflow as tf

    # Four logical CPUs stand in for GPUs. They can only be set up before TensorFlow first runs.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)

    # ART's first import writes this file, and crashes if another process does so at the same moment.
    # The main process gets here before it starts the workers.
    if importlib.util.find_spec("art") and not (Path.home() / ".art" / "config.json").exists():
        importlib.import_module("art")


@pytest.fixture(scope="session")
def shared_data():
    """Real data and published models that are too large for the repository."""
    folder = Path(os.environ.get("ROBOC_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the folder of real data and published models; set ROBOC_TEST_DATA")
    return folder


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep decoded datasets out of the user's own cache."""
    os.environ["ROBOC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
