"""Checks on what users pass. Each returns a plain value, so that a NumPy scalar never reaches a checkpoint."""

import math
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    return int(value)


def fraction(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
    return float(value)


def number_above(name: str, value: object, bound: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not bound < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above {bound:g}, got {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: T, choices: Collection[object]) -> T:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
    return value


def store_checked(owner: object, check: Callable[..., object], name: str, *args: object) -> None:
    """Replace an attribute of a frozen dataclass by its checked value."""
    object.__setattr__(owner, name, check(name, getattr(owner, name), *args))
