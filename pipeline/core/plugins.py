"""Finding the modules of a package that each add one encoder or one model, so that no list of them is kept."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any


def defined_in_modules(package: str, name: str) -> Iterator[Any]:
    """The value of `name` in each of the package's modules that has one, in alphabetical order."""
    for found in pkgutil.iter_modules(import_module(package).__path__):
        module = import_module(f"{package}.{found.name}")
        if hasattr(module, name):
            yield getattr(module, name)
