"""Attacks by name, as in `--attacks=pgd20,square`. A number after a name is its steps or queries."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from roboc_keras import attacks
from roboc_keras.attacks import Attack
from roboc_keras.balls import Ball

SUITES = ("default", "autoattack", "paper")
ATTACKS: dict[str, Callable[..., Attack]] = {
    "fgsm": attacks.FGSM,
    "pgd": partial(attacks.PGD, early_stop=True),
    "slide": partial(attacks.SLIDE, early_stop=True),
    "dense-pgd": attacks.DensePGD,
    "deepfool": attacks.DeepFool,
    "carlini-wagner": attacks.CarliniWagner,
    "apgd-ce": attacks.APGD,
    "apgd-dlr": partial(attacks.APGD, loss="dlr"),
    "apgd-t": partial(attacks.APGD, loss="dlr", targets=9),
    "fab-t": attacks.FAB,
    "square": attacks.Square,
    "cleverhans-fgm": attacks.CleverhansFGM,
    "cleverhans-pgd": attacks.CleverhansPGD,
}


Choice = str | Attack | Callable[..., Any]


def listed(choice: Choice | Sequence[Choice], ball: Ball, gradients: bool = True) -> list[Attack]:
    """The attacks that `choice` names or holds, all within `ball`. A function is a user's own attack.

    Without `gradients`, an attack that needs them is refused, and a function is taken to need none.
    """
    items = (
        choice.split(",") if isinstance(choice, str) else choice if isinstance(choice, Sequence) else [choice]
    )
    if not items or not all(isinstance(item, str) or callable(item) for item in items):
        raise ValueError(
            f"`attacks` must be a suite's name, or attacks, their names or functions, but is {choice!r}."
        )
    found = [
        _named(item, ball)
        if isinstance(item, str)
        else attacks.as_attack(item, ball, needs_gradients=gradients)
        for item in items
    ]
    for attack in found:
        if attack.ball.name != ball.name or attack.ball.epsilon > ball.epsilon:
            raise ValueError(f"{attack.name} searches {attack.ball}, which is not within {ball}.")
        if attack.needs_gradients and not gradients:
            raise ValueError(
                f"The attack {attack.name} needs gradients, and the model gives none. Use square or a suite, "
                "or give a `surrogate` (--surrogate) to transfer the attack from."
            )
    return found


def _named(text: str, ball: Ball) -> Attack:
    name, budget = re.fullmatch(r"(.*?)(\d*)", text.strip().lower(), re.DOTALL).groups()  # type: ignore[union-attr]
    if name not in ATTACKS:
        raise ValueError(
            f"There is no attack {text!r}. Give one suite ({', '.join(SUITES)}), "
            f"or a list from: {', '.join(ATTACKS)}."
        )
    attack = ATTACKS[name](ball)
    if not budget:
        return attack
    if name in ("fgsm", "cleverhans-fgm"):
        raise ValueError(f"{name} takes one step, so {text!r} makes no sense. Leave out the number.")
    setting: dict = {"queries" if name == "square" else "steps": int(budget)}
    return dataclasses.replace(attack, **setting)
