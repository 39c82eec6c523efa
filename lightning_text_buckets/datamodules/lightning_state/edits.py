"""Changes Lightning's private objects.

Reading a name that Lightning has dropped raises, but writing one would do nothing. So each write is checked first.
"""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib import import_module
from typing import Any

from lightning_text_buckets.datamodules.lightning_state.namespaces import PACKAGES


def unsupported(fault: str) -> RuntimeError:
    return RuntimeError(
        f"This version of Lightning {fault}, so lightning-text-buckets cannot be exact with it. "
        "Install Lightning 2.6, or upgrade lightning-text-buckets."
    )


def write(owner: object, **values: object) -> None:
    for name, value in values.items():
        if not hasattr(owner, name):
            raise unsupported(f"has no {type(owner).__name__}.{name}")
        setattr(owner, name, value)


def write_state(saved: dict[str, Any], values: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    """Update a loop's nested state, with only such keys as the running Lightning has in ``known``."""
    for key, value in values.items():
        if key not in known:
            raise unsupported(f"keeps no {key!r} in the state of its loops")
        if isinstance(value, Mapping):
            saved[key] = dict(saved.get(key, {}))
            write_state(saved[key], value, known[key])
        else:
            saved[key] = value


def intercept(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """Send one object's calls of a method to ``wrapper``, which is given that method before their arguments."""
    if not hasattr(type(owner), method):
        raise unsupported(f"has no {type(owner).__name__}.{method}")
    original = vars(owner).get(method) or partial(_call_by_class, owner, method)
    vars(owner)[method] = partial(wrapper, original)


def _call_by_class(owner: object, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """By name, since some of Lightning's methods cannot be pickled, and a Trainer can."""
    return getattr(type(owner), method)(owner, *args, **kwargs)


def intercept_class(path: str, wrapper: Callable[..., Any]) -> None:
    """Send all calls of a method, named by its path in Lightning, to ``wrapper``, with that method first.

    This is for objects that are at work before any hook of ours could reach them.
    """
    module, owner, name = path.rsplit(".", 2)
    for package in PACKAGES:
        kind = getattr(import_module(f"{package}.{module}"), owner)
        setattr(kind, name, _wrapped(getattr(kind, name), wrapper))


def _wrapped(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(method)(lambda *args, **kwargs: wrapper(method, *args, **kwargs))
