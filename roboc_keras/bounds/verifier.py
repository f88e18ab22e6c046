"""Proofs beyond intervals: linear bounds with a fixed amount of work, and branching against a clock."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import forward
from roboc_keras.adapters import adapted
from roboc_keras.balls import Ball
from roboc_keras.bounds import parallel
from roboc_keras.bounds.certificates import certify, provable_steps
from roboc_keras.bounds.linear.branching import GOAL, Search
from roboc_keras.bounds.linear.budget import Budget
from roboc_keras.bounds.linear.crown import Bounds
from roboc_keras.bounds.linear.lowering import TooLarge, graph_of
from roboc_keras.bounds.linear.reduced import reduced

WORK = 3e10
"""The most that linear bounds spend on an example, in multiplications: about a second of one core."""
CASES = 40
"""Into how many cases the optimised bounds may split an example, for each wrong class."""
_BISECTIONS = 24


class Verifier:
    """Decides examples one by one, for the weights that `classifier` has now. Threads may share it.

    `images` are a few float32 images, on which the layers are checked against Keras. Raises ValueError if
    there is an `obstacle`, or if the network is `TooLarge`.
    """

    def __init__(self, classifier: keras.Model, images: np.ndarray) -> None:
        self.classifier = classifier
        self.graph = graph_of(provable_steps(classifier, images), images.shape[1:])

    @np.errstate(all="ignore")
    def proves(self, image: np.ndarray, label: int, ball: Ball, *, optimise: bool = False) -> bool:
        """Whether linear bounds prove that the class is `label` throughout the ball.

        With `optimise`, a bound that is near a proof also gets optimised slopes and a few splits.
        """
        bounds = Bounds(self.graph, image, ball.name, ball.epsilon, Budget(work=WORK))
        rivals, margins = self._rivals(bounds, label, give_up=True)
        logits = bounds.center[self.graph.output]
        if not (optimise and len(rivals) and (margins < logits[label] - logits[rivals]).all()):
            return not len(rivals)
        network = reduced(bounds, label, rivals)
        return network is not None and Search(network, lambda _: True, bounds.budget).proves(CASES)

    def proves_each(
        self, images: np.ndarray, labels: np.ndarray, balls: Mapping[int, Ball], *, optimise: bool = False
    ) -> np.ndarray:
        """`proves` for each row that `balls` names, in its order and on every core."""

        def proves(row: int) -> bool:
            return self.proves(images[row].astype(np.float32), labels[row], balls[row], optimise=optimise)

        return np.fromiter(parallel.each(proves, list(balls), ahead=16), bool)

    @np.errstate(all="ignore")
    def decide(self, image: np.ndarray, label: int, ball: Ball, seconds: float) -> tuple[bool, np.ndarray]:
        """Branch for up to `seconds`. Returns whether that gave a proof, and an image of the ball.

        It is one that the classifier gets wrong if the search found any, and otherwise `image`.
        """
        budget, found = Budget(seconds=seconds), [image]
        bounds = Bounds(self.graph, image, ball.name, ball.epsilon, Budget(seconds=seconds / 2))
        rivals, margins = self._rivals(bounds, label, give_up=False)
        if not len(rivals) or not np.isfinite(margins).all():
            return not len(rivals), image

        def breaks(changes: np.ndarray) -> bool:
            candidate = _image_with(bounds, changes.reshape(bounds.center[bounds.start].shape))
            with forward.true_float32():
                # A lone image is far slower than a pair.
                pair = ball.project(*(tf.constant(np.array([x, x], np.float32)) for x in (image, candidate)))
                if np.argmax(self.classifier(pair, training=False)[0]) != label:
                    found.append(pair[0].numpy())
            return len(found) > 1

        bounds.budget = budget
        network = reduced(bounds, label, rivals)
        return network is not None and Search(network, breaks, budget).decides(), found[-1]

    def _rivals(self, bounds: Bounds, label: int, *, give_up: bool) -> tuple[np.ndarray, np.ndarray]:
        """The classes that back-substitution cannot rule out, and the bounds on their margins."""
        logits = bounds.center[self.graph.output]
        rivals = np.delete(np.arange(len(logits)), label)
        nearest = int(rivals[logits[rivals].argmax()])
        if give_up and bounds.is_out_of_reach(label, nearest):
            return rivals, np.full(len(rivals), np.inf)
        if bounds.choose_slopes(label, nearest) < GOAL:
            rivals = rivals[bounds.margins(label, rivals) >= GOAL]
        if len(rivals):
            bounds.tighten(label, nearest if give_up else None)
        margins = bounds.margins(label, rivals)
        return rivals[margins >= GOAL], margins[margins >= GOAL]


def _image_with(bounds: Bounds, changes: np.ndarray) -> np.ndarray:
    """An image at which the node `bounds.start` has changed so. Each pixel is found by bisection."""
    if bounds.start == 0:
        return bounds.center[0] + changes

    def shortfall(image: np.ndarray) -> np.ndarray:
        return (bounds.center[bounds.start] + changes - bounds.graph.run_pixelwise(image)).reshape(
            image.shape
        )

    low, high = bounds.lower[0], bounds.upper[0]
    rises = shortfall(low) >= shortfall(high)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        is_low = (shortfall(middle) > 0) == rises
        low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
    return (low + high) / 2


def verify(
    classifier: Any,
    images: np.ndarray,
    labels: np.ndarray,
    ball: Ball,
    *,
    epsilons: np.ndarray | None = None,
    optimise: bool = True,
) -> np.ndarray:
    """As `certify`, and then with linear bounds, on every core, for the examples that intervals leave.

    Without `optimise`, the bounds are plain CROWN, which is quicker and proves less.
    """
    classifier, images, labels = adapted(classifier, images, labels)
    proved = certify(classifier, images, labels, ball, epsilons=epsilons)
    try:
        verifier = Verifier(classifier, images)
    except TooLarge:
        return proved
    left = np.flatnonzero(~proved)
    radii = np.broadcast_to(ball.epsilon if epsilons is None else epsilons, len(images))
    balls = {row: type(ball)(radii[row]) for row in left.tolist()}
    proved[left] = verifier.proves_each(images, labels, balls, optimise=optimise)
    return proved
