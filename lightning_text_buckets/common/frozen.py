"""Lets Lightning's loggers write the frozen dataclasses that users keep with ``save_hyperparameters()``."""

from dataclasses import FrozenInstanceError
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def loggable(cls: type[T]) -> type[T]:
    """Prepare a frozen dataclass that users pass as an argument."""
    ignore_equal_assignments(cls)  # type: ignore[arg-type]
    # OmegaConf writes the log, and refuses a union with a container. The signature and the fields keep their types.
    cls.__annotations__ = dict.fromkeys(cls.__annotations__, Any)
    return cls


@cache
def ignore_equal_assignments(cls: Any) -> None:
    """Lightning copies a dataclass by assigning each field its own value. Any other assignment is still refused."""
    assign = cls.__setattr__

    def __setattr__(self: object, name: str, value: object) -> None:
        try:
            assign(self, name, value)
        except FrozenInstanceError:
            # In lists, an array or NaN is equal to itself.
            if not hasattr(self, name) or [getattr(self, name)] != [value]:
                raise

    cls.__setattr__ = __setattr__
