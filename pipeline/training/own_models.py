"""Finding a user's own model. Only what a command names is imported, and never what a run names."""

import inspect
import logging
import os
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import import_module, util
from pathlib import Path
from types import ModuleType

from torch import nn

from vqa_pipe.models.own import OwnRecipe
from vqa_pipe.models.spec import OwnModel, OwnModels
from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.hashing import fingerprint

log = logging.getLogger(__name__)


def is_own(model: object) -> bool:
    return isinstance(model, type) or (isinstance(model, str) and (":" in model or model.endswith(".py")))


def portable(model: OwnModel) -> OwnModel:
    """The model as a worker in another folder can find it."""
    is_file = isinstance(model, str) and model.rpartition(":")[0].endswith(".py")
    return os.path.abspath(os.path.expanduser(str(model))) if is_file else model


def own_class(model: OwnModel) -> type[nn.Module]:
    found: object = model
    if isinstance(model, str):
        place, _, name = str(portable(model)).rpartition(":")
        if not place:
            raise InputError(f"--model {model} must name a class too, as in my_model.py:Net")
        try:
            module = _run_file(place, Path(place).read_bytes()) if place.endswith(".py") else _import(place)
        except Exception as error:
            raise InputError(f"--model {model} cannot be imported: {type(error).__name__}: {cause(error)}") from error
        found = getattr(module, name, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(f"--model {model} is not a subclass of torch.nn.Module")
    return found


def _import(name: str) -> ModuleType:
    """The working folder is searched too, as under `python -m`."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return import_module(name)


@lru_cache(32)
def _run_file(path: str, source: bytes) -> ModuleType:
    """The file may import its neighbours, as a script may. It is run again when it has changed."""
    if os.path.dirname(path) not in sys.path:
        sys.path.append(os.path.dirname(path))
    spec = util.spec_from_file_location(f"own_model_{fingerprint(path, source)}", path)
    assert spec is not None
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


def identity(network: type[nn.Module]) -> dict[str, str]:
    """The fields of its `OwnRecipe`. The hash is of its file; for a class in a script or a notebook, of the class."""
    source = ""
    with suppress(OSError, TypeError, KeyError):
        source = inspect.getsource(network if network.__module__ == "__main__" else sys.modules[network.__module__])
    return {"network": network.__name__, "code": fingerprint(source)}


def class_for(recipe: OwnRecipe, given: OwnModels, run: Path) -> type[nn.Module]:
    """The one of the given models that a run was trained with."""
    models = [given] if isinstance(given, str | type) else given or ()
    named = [each for each in map(own_class, models) if each.__name__ == recipe.network]
    if same := [each for each in named if identity(each)["code"] == recipe.code]:
        return same[0]
    if len(named) != 1:
        raise InputError(f"{run} is a run of your own model: name that again, as --model FILE.py:{recipe.network}")
    log.warning("the code of %s has changed since %s was trained", recipe.network, run)
    return named[0]
