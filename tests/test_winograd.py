import numpy as np
import pytest
import tensorflow as tf

from roboc_keras.forward import winograd


@pytest.mark.parametrize("seed", range(8))
def test_winograd_gives_the_direct_convolution_and_its_gradients(seed):
    random = np.random.default_rng(seed)
    batch, height, width, inputs, outputs = random.integers(1, [4, 14, 14, 9, 9])
    x, kernel, upstream = (
        tf.constant(random.normal(size=shape), tf.float32)
        for shape in [
            (batch, height, width, inputs),
            (3, 3, inputs, outputs),
            (batch, height, width, outputs),
        ]
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        ours, direct = winograd.convolve(x, winograd.transformed(kernel)), tf.nn.conv2d(x, kernel, 1, "SAME")
    np.testing.assert_allclose(ours, direct, atol=1e-4)
    for one, other in zip(*(tape.gradient(y, [x, kernel], upstream) for y in (ours, direct)), strict=True):
        np.testing.assert_allclose(one, other, atol=5e-4)


def test_it_is_kept_for_wide_layers_that_fill_its_tiles():
    assert winograd.pays((8, 8), 128)
    assert not any(winograd.pays(*case) for case in [((8, 8), 32), ((56, 56), 128), ((2, 2), 512)])
