"""Pickles name a class by the module that it had when they were saved, and hyperparameters are pickles."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "lightning_text_buckets"

# For each module that is gone, the exported class that it held.
MOVED_CLASSES = {
    f"{_PACKAGE}.datamodules.fields": "Field",
    f"{_PACKAGE}.tasks.field": "Field",
    f"{_PACKAGE}.tasks.template": "Template",
}
# A tokenizer that is a function held its digest in a class of this module, and now holds the digest itself.
_CODE_DIGEST = f"{_PACKAGE}.tokens.code_digest"


class _Code:
    def __new__(cls, digest: str, nonce: str | None) -> Any:
        return digest


class _MovedClasses(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in (*MOVED_CLASSES, _CODE_DIGEST) else None

    def exec_module(self, module: ModuleType) -> None:
        if name := MOVED_CLASSES.get(module.__name__):
            setattr(module, name, getattr(import_module(_PACKAGE), name))
        else:
            vars(module)["Code"] = _Code


def find_moved_classes() -> None:
    """Let ``pickle``, which has no hook for this but the import system's, find them under their former names."""
    sys.meta_path.append(_MovedClasses())
