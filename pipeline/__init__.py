"""The Python interface. Its names load on first use, so that importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vqa_pipe.pipeline.errors import InputError as InputError
    from vqa_pipe.pipeline.errors import Stopped as Stopped
    from vqa_pipe.pipeline.exchange.export import export as export
    from vqa_pipe.pipeline.report.inspect import inspect as inspect
    from vqa_pipe.pipeline.report.runs import write_report as write_report
    from vqa_pipe.pipeline.run.download import download as download
    from vqa_pipe.pipeline.run.extract import extract as extract
    from vqa_pipe.pipeline.store.reader import open_store as open_store
    from vqa_pipe.pipeline.store.verify import verify as verify
    from vqa_pipe.pipeline.training.ablate import ablate as ablate
    from vqa_pipe.pipeline.training.ask import ask as ask
    from vqa_pipe.pipeline.training.dataset import QuestionDataset as QuestionDataset
    from vqa_pipe.pipeline.training.dataset import collate as collate
    from vqa_pipe.pipeline.training.ensemble import ensemble as ensemble
    from vqa_pipe.pipeline.training.evaluate import evaluate as evaluate
    from vqa_pipe.pipeline.training.evaluate import predict as predict
    from vqa_pipe.pipeline.training.train import train as train

_MODULES = {
    "InputError": "errors",
    "Stopped": "errors",
    "download": "run.download",
    "export": "exchange.export",
    "extract": "run.extract",
    "inspect": "report.inspect",
    "write_report": "report.runs",
    "ask": "training.ask",
    "open_store": "store.reader",
    "verify": "store.verify",
    "train": "training.train",
    "evaluate": "training.evaluate",
    "predict": "training.evaluate",
    "ensemble": "training.ensemble",
    "ablate": "training.ablate",
    "QuestionDataset": "training.dataset",
    "collate": "training.dataset",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
