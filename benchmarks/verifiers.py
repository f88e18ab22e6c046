"""Other ways to decide whether a small ReLU network is robust: Marabou, and a plain MILP on HiGHS."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import optimize, sparse


class Linear(NamedTuple):
    matrix: Any
    bias: np.ndarray


class Maximum(NamedTuple):
    """Each result is the largest of a row of `inputs`. With `relu`, 0 takes part too."""

    inputs: np.ndarray
    relu: bool


Layers = list[Linear | Maximum]
Verifier = Callable[[Layers, np.ndarray, int, float], str]


def layers_of(model: keras.Model) -> Layers:
    """For dense layers, and for convolutions and pooling without padding."""
    found: Layers = []
    for layer in model.layers:
        if isinstance(layer, keras.layers.Dense):
            found.append(Linear(sparse.csr_array(layer.kernel.numpy().T), layer.bias.numpy()))
        elif isinstance(layer, keras.layers.Conv2D):
            inputs = np.moveaxis(_windows(layer, layer.kernel_size), 2, -1)
            inputs = inputs.reshape(-1, inputs[0, 0].size)
            kernel = layer.kernel.numpy().reshape(-1, layer.filters).T
            matrix = _matrix(np.tile(kernel, (len(inputs), 1)), inputs.repeat(layer.filters, axis=0), layer)
            found.append(Linear(matrix, np.tile(layer.bias.numpy(), len(inputs))))
        elif isinstance(layer, keras.layers.MaxPooling2D | keras.layers.AveragePooling2D):
            inputs = _windows(layer, layer.pool_size).reshape(-1, np.prod(layer.pool_size))
            if isinstance(layer, keras.layers.AveragePooling2D):
                matrix = _matrix(np.full(inputs.shape, 1 / inputs.shape[1]), inputs, layer)
                found.append(Linear(matrix, np.zeros(len(inputs))))
            else:  # A ReLU before the pooling joins it, which leaves the peers far fewer units.
                relu = isinstance(found[-1], Maximum) and found[-1].inputs.shape[1] == 1
                found[len(found) - relu :] = [Maximum(inputs, relu)]
        elif not isinstance(layer, keras.layers.Flatten | keras.layers.InputLayer):
            raise ValueError(f"The peers are not set up for the layer {layer.name!r}.")
        if getattr(layer, "activation", None) is keras.activations.relu:
            found.append(Maximum(np.arange(np.prod(layer.output.shape[1:]))[:, None], relu=True))
    return found


def _windows(layer: keras.Layer, size: tuple[int, int]) -> np.ndarray:
    """The flat indices that each window reads: `(height, width, channels, *size)`."""
    shape = layer.input.shape[1:]
    windows = sliding_window_view(np.arange(np.prod(shape)).reshape(shape), size, axis=(0, 1))
    return windows[:: layer.strides[0], :: layer.strides[1]]


def _matrix(weights: np.ndarray, inputs: np.ndarray, layer: keras.Layer) -> Any:
    starts = np.arange(len(inputs) + 1) * inputs.shape[1]
    return sparse.csr_array(
        (weights.ravel(), inputs.ravel(), starts), (len(inputs), np.prod(layer.input.shape[1:]))
    )


def within(seconds: float, verifier: Verifier, *question: Any) -> str:
    """The verifier's answer, from a process that is stopped when its time is up."""

    def work() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os._exit(10 + answers.index(verifier(*question)))

    answers = ["robust", "broken", "open"]
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode == 1:
        raise RuntimeError("The peer raised the error above.")
    return dict(enumerate(answers, 10)).get(process.exitcode or 0, "open")


def marabou(layers: Layers, image: np.ndarray, label: int, epsilon: float) -> str:
    from maraboupy import Marabou, MarabouCore, MarabouNetwork, MarabouUtils

    network = MarabouNetwork.MarabouNetwork()

    def variables(count: int) -> np.ndarray:
        return np.array([network.getNewVariable() for _ in range(count)])

    values = variables(len(image))
    network.inputVars = [values]
    for variable, pixel in zip(values, image.tolist(), strict=True):
        network.setLowerBound(variable, max(pixel - epsilon, 0))
        network.setUpperBound(variable, min(pixel + epsilon, 1))
    for layer in layers:
        if isinstance(layer, Linear):
            results, matrix = variables(len(layer.bias)), layer.matrix
            for i, result in enumerate(results):
                row = slice(*matrix.indptr[i : i + 2])
                network.addEquality(
                    [*values[matrix.indices[row]], result], [*matrix.data[row], -1], -layer.bias[i]
                )
            values = results
            continue
        if layer.inputs.shape[1] > 1:
            groups, values = values[layer.inputs], variables(len(layer.inputs))
            for group, result in zip(groups, values, strict=True):
                network.addMaxConstraint(set(group), result)
        if layer.relu:
            inputs, values = values, variables(len(values))
            for before, after in zip(inputs, values, strict=True):
                network.addRelu(before, after)
    network.outputVars = [values]
    breaks = []
    for rival in np.delete(values, label):
        breaks.append([beats := MarabouUtils.Equation(MarabouCore.Equation.GE)])
        beats.addAddend(1, rival)
        beats.addAddend(-1, values[label])
        beats.setScalar(0)
    network.addDisjunctionConstraint(breaks)
    status = network.solve(verbose=False, options=Marabou.createOptions(verbosity=0))[0]
    return {"unsat": "robust", "sat": "broken"}.get(status, "open")


def milp(layers: Layers, image: np.ndarray, label: int, epsilon: float) -> str:
    """Tjeng et al., 2019, with interval bounds. Units that these fix get no variable."""
    least, most = list(np.maximum(image - epsilon, 0)), list(np.minimum(image + epsilon, 1))
    lower, upper, switches = np.array(least, float), np.array(most, float), []
    room = len(image) + sum(3 * layer.inputs.size for layer in layers if isinstance(layer, Maximum))
    # Each value is a row of `terms` times the variables, plus `constants`.
    terms, constants = sparse.eye_array(len(image), room, format="csr"), np.zeros(len(image))
    constraints = []

    def variables(low: np.ndarray, high: np.ndarray) -> Any:
        least.extend(low)
        most.extend(high)
        return sparse.eye_array(len(low), room, k=len(least) - len(low), format="csr")

    for layer in layers:
        if isinstance(layer, Linear):
            middle, radius = (
                layer.matrix @ (lower + upper) / 2 + layer.bias,
                abs(layer.matrix) @ (upper - lower) / 2,
            )
            terms, constants = layer.matrix @ terms, layer.matrix @ constants + layer.bias
            lower, upper = middle - radius, middle + radius
            continue
        inputs = np.hstack([layer.inputs, np.full((len(layer.inputs), int(layer.relu)), len(lower))])
        terms = sparse.vstack([terms, sparse.csr_array((1, room))], format="csr")  # The last value is 0.
        constants, lower, upper = (np.append(x, 0) for x in (constants, lower, upper))
        floor, ceiling = lower[inputs].max(axis=1), upper[inputs].max(axis=1)
        can_win = upper[inputs] > floor[:, None]
        can_win[np.arange(len(inputs)), lower[inputs].argmax(axis=1)] = True
        contested = can_win.sum(axis=1) > 1
        groups, places = np.nonzero(can_win[contested])
        entrants = inputs[contested][groups, places]
        results = variables(floor[contested], ceiling[contested])
        switches += range(len(least), len(least) + len(groups))
        wins, slack = (
            variables(np.zeros(len(groups)), np.ones(len(groups))),
            ceiling[contested][groups] - lower[entrants],
        )
        excess = results[groups] - terms[entrants]
        members = sparse.csr_array(
            (np.ones(len(groups)), (groups, np.arange(len(groups)))), (contested.sum(), len(groups))
        )
        constraints += [
            (excess, constants[entrants], np.inf),
            (excess + sparse.diags_array(slack) @ wins, -np.inf, constants[entrants] + slack),
            (members @ wins, 1, 1),
        ]
        sources = inputs[np.arange(len(inputs)), lower[inputs].argmax(axis=1)]
        sources[contested] = len(constants) + np.arange(contested.sum())
        terms = sparse.vstack([terms, results], format="csr")[sources]
        constants, lower, upper = np.append(constants, np.zeros(contested.sum()))[sources], floor, ceiling
    for rival in np.argsort(-upper):
        if rival == label or upper[rival] < lower[label]:
            continue
        margin = terms[[rival]] - terms[[label]]
        rows = [*constraints, (margin, constants[label] - constants[rival], np.inf)]
        found = optimize.milp(
            -margin.toarray()[0, : len(least)],
            constraints=[(matrix[:, : len(least)], *ends) for matrix, *ends in rows],
            integrality=np.isin(np.arange(len(least)), switches),
            bounds=(least, most),
            options={"mip_rel_gap": np.inf},
        )
        if found.status != 2:
            return "open" if found.x is None else "broken"
    return "robust"


PEERS: dict[str, Verifier] = {"marabou": marabou, "milp": milp}
