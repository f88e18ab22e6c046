"""Finite fields GF(p^n). An element is the integer whose base-p digits are its polynomial's coefficients."""

import functools
import itertools
import math

import numpy as np


@functools.cache
def prime_power(order: int) -> tuple[int, int] | None:
    """`(p, n)` with `p**n == order`, or None where no field has that order."""
    if order < 2:
        return None
    prime = next((factor for factor in range(2, math.isqrt(order) + 1) if order % factor == 0), order)
    degree = round(math.log(order, prime))
    return (prime, degree) if prime**degree == order else None


@functools.cache
def powers(prime: int, degree: int) -> np.ndarray:
    """g⁰, g¹, ... for a generator g of the field's non-zero elements: `(prime**degree - 1,)`."""
    count = prime**degree - 1
    # Try each rule x^degree = polynomial, until the powers of x reach every element.
    for rule in itertools.product(range(prime), repeat=degree):
        if rule[-1] == 0:
            continue
        one = [0] * (degree - 1) + [1]
        element = one
        seen: list[list[int]] = []
        while not seen or element != one:
            seen.append(element)
            element = [(low + element[0] * r) % prime for low, r in zip([*element[1:], 0], rule, strict=True)]
        if len(seen) == count:
            return np.array(seen) @ prime ** np.arange(degree)[::-1]
    raise AssertionError("Every finite field has a generator.")


def subtract(left: np.ndarray, right: np.ndarray, prime: int, degree: int) -> np.ndarray:
    """`left - right` in the field, with broadcasting."""
    places = [prime**place for place in range(degree)]
    return functools.reduce(np.add, ((left // place - right // place) % prime * place for place in places))
