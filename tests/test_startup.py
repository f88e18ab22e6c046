import os

import pytest

from roboc_cli import startup


@pytest.mark.parametrize(
    ("text", "norm"), [("Linf", "linf"), ("inf", "linf"), ("L_inf", "linf"), ("L2", "l2"), ("1", "l1")]
)
def test_norms_as_typed(text, norm):
    assert startup.norm(text) == norm


def test_numbers_as_typed():
    assert {startup.epsilon(text, "linf") for text in ("8/255", "8./255", " 8 / 255.0")} == {8 / 255}
    assert startup.epsilons("3,0.0,1e-1", "l2") == [0, 0.1, 3]
    assert [startup.preprocess(text) for text in ("0,255", "[-1, 1]", "ImageNet")] == [
        (0, 255),
        (-1, 1),
        "imagenet",
    ]


@pytest.mark.parametrize(
    "text", ["1e999999999", "nan", "-0.1", "1/0", "1/2/3", "", "0.1,", "8", "0.1,8", "0,3", "0,1"]
)
def test_a_doubtful_epsilon_is_refused(text):
    with pytest.raises(ValueError, match="--epsilon"):
        startup.epsilons(text, "linf")


@pytest.mark.parametrize("text", ["255", "1,0", "0,inf", "0,1,2", "torch"])
def test_a_doubtful_preprocess_is_refused(text):
    with pytest.raises(ValueError, match="0,255"):
        startup.preprocess(text)


def test_gpu_memory_grows_as_needed(monkeypatch):
    monkeypatch.setattr(os, "environ", {"ROBOC_DEBUG": "1"})
    startup.load_tensorflow()
    assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
