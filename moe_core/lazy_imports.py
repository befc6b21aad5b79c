"""Deferred imports, for modules that are slow to import or missing on some platforms."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


class LazyModule:
    """A proxy that imports the module `name` at the first attribute access.

    Unlike `importlib.util.LazyLoader`, it adds nothing to `sys.modules` before then, where
    `inspect.getmodule` would trigger the import.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # Introspection must not trigger the import.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


def create_lazy_getattr(package: str, exports: Mapping[str, str]) -> Callable[[str], Any]:
    """Returns a module `__getattr__` for `package`. `exports` maps each name to its module."""

    def get_attribute(name: str) -> Any:
        if name not in exports:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(exports[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    return get_attribute
