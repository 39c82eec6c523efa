"""A digest of what a callable does: its code, and the values that it can reach.

Pickle walks the objects; the bytes go into a hash and are never loaded. Pickle would only name a function or
a class, so the user's own are spelt out instead, and an installed library's are tied to its version.
"""

import dis
import functools
import importlib
import io
import pickle
import site
import sys
import sysconfig
import threading
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import xxhash

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LOCKS = type(threading.Lock()), type(threading.RLock())
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__firstlineno__", "__slotnames__"}
_CLASS_BOOKKEEPING |= {"_abc_impl", "__annotations__", "__dataclass_fields__", "__dataclass_params__"}


class Code(NamedTuple):
    """What is known of a callable.

    Attributes:
        digest: The same in every process, for the same code and values.
        nonce: Where some value could not be read: a string that never repeats, to put in cache keys.
    """

    digest: str
    nonce: str | None = None

    @classmethod
    def of(cls, function: Any) -> "Code":
        try:
            return cls(_digest(function, {}))
        except Exception as error:  # an object may refuse to be pickled with any error at all
            warnings.warn(
                f"The tokenizer holds a value that cannot be fingerprinted ({error}), so every run will "
                "tokenize anew. Make that value picklable, or create it in a function under functools.cache.",
                stacklevel=2,
            )
            return cls(getattr(function, "__qualname__", type(function).__qualname__), uuid.uuid4().hex)


def _digest(value: Any, seen: dict[int, tuple[int, Any]]) -> str:
    stream = io.BytesIO()
    _Walker(stream, seen).dump(value)
    return xxhash.xxh3_128_hexdigest(stream.getbuffer())


class _Walker(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, seen: dict[int, tuple[int, Any]]) -> None:
        super().__init__(stream, protocol=4)
        # No memo: it records which equal strings are one object, and that differs between processes.
        self.fast = True
        self._seen = seen

    def persistent_id(self, value: Any) -> str | None:
        """Text that stands for `value`, or None to let pickle walk it."""
        if type(value) in (str, int, float, bytes, bool, tuple, list, dict, type(None)):
            return None
        if isinstance(value, set | frozenset):  # whose order follows the hash seed
            return repr(sorted(item if type(item) is str else _digest(item, dict(self._seen)) for item in value))
        if id(value) in self._seen:  # this is what ends cycles
            return f"seen {self._seen[id(value)][0]}"
        self._seen[id(value)] = len(self._seen), value
        parts = _parts(value)
        return None if parts is None else _digest(parts, self._seen)


def _parts(value: Any) -> Any:
    """What `value` consists of, where pickle would give only its name or refuse it."""
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount
    if isinstance(value, ModuleType):
        return _library_version(value.__name__) or _source(value)
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        if version := _library_version(value.__globals__.get("__name__")):
            return version, value.__qualname__, value.__code__, captured, value.__defaults__
        reached = list(_reached(value, captured))
        return value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), captured, reached
    if isinstance(value, type):
        if version := _library_version(value.__module__):
            return version, value.__qualname__
        return value.__bases__, {key: item for key, item in vars(value).items() if key not in _CLASS_BOOKKEEPING}
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, _LOCKS):
        return "a lock"
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    return None


def _source(module: ModuleType) -> bytes:
    file = getattr(module, "__file__", None)
    return Path(file).read_bytes() if file else b""


def _reached(function: FunctionType, captured: list[Any]) -> Iterator[tuple[str, Any]]:
    """The globals that a function names, and whatever it names in the user's modules."""
    instructions = list(_instructions(function.__code__))
    names = sorted({step.argval for step in instructions if step.opcode in dis.hasname})
    found = {
        step.argval: function.__globals__[step.argval]
        for step in instructions
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__
    }
    for at, step in enumerate(instructions):
        if step.opname == "IMPORT_NAME":
            name = "." * instructions[at - 2].argval + step.argval
            found[f"import {name}"] = importlib.import_module(name, function.__globals__.get("__package__"))
    yield from found.items()
    pending, visited = [*found.values(), *captured], set()
    while pending:
        module = pending.pop()
        if isinstance(module, ModuleType) and module not in visited and not _library_version(module.__name__):
            visited.add(module)
            members = {name: vars(module)[name] for name in names if name in vars(module)}
            pending += members.values()
            yield from members.items()


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _library_version(module_name: str | None) -> str | None:
    """The name and version of an installed or standard module. None for the user's own code."""
    package = (module_name or "__main__").partition(".")[0]
    if package in sys.stdlib_module_names:
        return f"{module_name} {sys.version_info[:2]}"
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    if package in ("__main__", "__mp_main__") or not (file and file.startswith(_LIBRARY_FOLDERS)):
        return None
    return f"{module_name} {_installed_version(package)}"


@functools.cache
def _installed_version(package: str) -> str:
    from importlib import metadata

    version = getattr(sys.modules.get(package), "__version__", None)
    return str(version or [metadata.version(name) for name in metadata.packages_distributions().get(package, ())])
