import json
import re
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

from roboc_keras.runs import Run, read_config
from tests.runs_support import ROOT, as_flags, read_until, start_training, tiny_job, weights_in

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--help"], "--bound_weight"),
        ([], "--dataset"),
        (["--dataset=mnist", "--alhpa=1"], "Did you mean: alpha"),
        (["--dataset=mnist", "--alpha=2"], "alpha"),
        (["--dataset=mnist", "--epsilon=8/0"], "8/255"),
        (["--dataset=mnist", "--image_size=big"], "48x64"),
        (["mnist"], "Unexpected argument"),
    ],
)
def test_help_and_wrong_flags_answer_without_tensorflow(flags, expected):
    program = "import sys; sys.modules['tensorflow'] = None; from roboc_cli.train import run; run()"
    result = subprocess.run([sys.executable, "-c", program, *flags], cwd=ROOT, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr
    assert (result.returncode, len(result.stderr.splitlines())) == ((0, 0) if flags == ["--help"] else (1, 1))


def test_a_wrong_dataset_gives_one_line_and_leaves_nothing(tmp_path):
    process = start_training("--dataset=no/such/folder", cwd=tmp_path)
    output, errors = process.communicate()
    assert (process.returncode, output, len(errors.splitlines())) == (1, "", 1)
    assert not list(tmp_path.iterdir())


@posix_only
def test_sigterm_saves_and_the_same_command_carries_on(tmp_path):
    flags = as_flags(tiny_job(tmp_path, epochs=8))
    process = start_training(*flags, cwd=tmp_path)
    assert re.search("Recipe: fast.*Device: .*Precision: ", process.stdout.readline())
    read_until(process, "Estimated time")
    read_until(process, "Epoch 2/8")
    process.send_signal(signal.SIGTERM)
    assert "Type the same command" in process.communicate()[1]

    process = start_training(*flags, cwd=tmp_path)
    output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert "Resuming in epoch" in output
    assert "Epoch 2/8" not in output
    (folder,) = (tmp_path / "runs").iterdir()
    assert output.splitlines()[-1].endswith(f"evaluate.py --model=runs/{folder.name}")
    assert read_config(folder)["finished"]


def test_importing_the_library_changes_no_global_state():
    program = """if True:
        import logging, os, warnings, keras, tensorflow as tf
        def state():
            return (dict(os.environ), list(warnings.filters), keras.config.dtype_policy().name,
                    tf.get_logger().level, list(logging.root.handlers), tf.config.optimizer.get_jit())
        before = state()
        import roboc_keras
        assert state() == before
        assert keras.saving.get_registered_object("roboc_keras>OrthogonalDense")
        tf.config.threading.set_inter_op_parallelism_threads(1)  # Fails once TensorFlow has run anything.
    """
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


# Each worker notes the images that it trains on and its final weights. All else is `train.py`.
WORKER = """if True:
    import atexit, sys
    from roboc_cli import startup, train
    startup.load_tensorflow()
    import numpy as np, tensorflow as tf
    from roboc_keras.training import AdversarialTrainer
    notes, seen, step, trainers = sys.argv.pop(1), [], AdversarialTrainer.train_step, []
    def noting_step(self, data):
        trainers.append(self)
        tf.numpy_function(lambda indices: seen.extend(indices), [data[0][1]], [])
        return step(self, data)
    AdversarialTrainer.train_step = noting_step
    train.run()
    weights = np.concatenate([weight.ravel() for weight in trainers[0].classifier.get_weights()])
    np.savez(notes, seen=seen, weights=weights)
"""


def start_workers(folder, flags):
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]
    return [
        start_training(
            *flags,
            "--strategy=multi_worker",
            f"--output_dir={folder / f'run{index}'}",
            program=["-c", WORKER, folder / f"notes{index}.npz"],
            cwd=ROOT,
            TF_CONFIG=json.dumps(
                {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
            ),
        )
        for index in (0, 1)
    ]


@posix_only
def test_two_workers_agree_share_the_images_and_survive_a_kill(tmp_path):
    flags, workers = as_flags(tiny_job(tmp_path, epochs=6)), []
    try:
        workers += start_workers(tmp_path, flags)
        read_until(workers[0], "Epoch 2/6")
        workers[1].kill()
        assert "Traceback" not in workers[0].communicate(timeout=180)[1]
        assert workers[0].returncode != 0

        workers += start_workers(tmp_path, flags)
        (chief_output, chief_errors), (other_output, _) = (w.communicate(timeout=180) for w in workers[2:])
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers[2:]] == [0, 0], chief_errors
    assert other_output == ""
    assert not (tmp_path / "run1").exists()
    assert read_config(tmp_path / "run0")["finished"]
    assert np.isfinite(weights_in(tmp_path / "run0")).all()

    chief, other = (np.load(tmp_path / f"notes{index}.npz") for index in (0, 1))
    np.testing.assert_array_equal(chief["weights"], other["weights"])
    epochs_left = 7 - int(re.search(r"Resuming in epoch (\d)", chief_output)[1])
    assert 0 < epochs_left < 6
    assert list(np.bincount([*chief["seen"], *other["seen"]])) == [epochs_left] * 198
    assert len(other["seen"]) == epochs_left * 99


def test_many_workers_need_a_cluster(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    with pytest.raises(ValueError, match="TF_CONFIG"):
        Run({"dataset": "fashion_mnist_sample"}, strategy="multi_worker")
