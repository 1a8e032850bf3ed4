"""The Python interface. Its names load on first use, so that importing the package costs nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vqa_pipe.pipeline.core.cores import share_cores_politely

if TYPE_CHECKING:
    from vqa_pipe.pipeline.core.errors import InputError as InputError
    from vqa_pipe.pipeline.core.errors import Stopped as Stopped
    from vqa_pipe.pipeline.evaluation.compare import compare as compare
    from vqa_pipe.pipeline.evaluation.ensemble import ensemble as ensemble
    from vqa_pipe.pipeline.evaluation.evaluate import evaluate as evaluate
    from vqa_pipe.pipeline.evaluation.predict import predict as predict
    from vqa_pipe.pipeline.extraction.extract import extract as extract
    from vqa_pipe.pipeline.report.inspect import inspect as inspect
    from vqa_pipe.pipeline.report.runs import write_report as write_report
    from vqa_pipe.pipeline.store.export import export as export
    from vqa_pipe.pipeline.store.reader import open_store as open_store
    from vqa_pipe.pipeline.store.rewrite import compact as compact
    from vqa_pipe.pipeline.store.rewrite import remove as remove
    from vqa_pipe.pipeline.store.verify import verify as verify
    from vqa_pipe.pipeline.training.dataset import QuestionDataset as QuestionDataset
    from vqa_pipe.pipeline.training.dataset import collate as collate
    from vqa_pipe.pipeline.training.train import train as train
    from vqa_pipe.pipeline.workflows.ablate import ablate as ablate
    from vqa_pipe.pipeline.workflows.ask import ask as ask
    from vqa_pipe.pipeline.workflows.doctor.checkup import doctor as doctor
    from vqa_pipe.pipeline.workflows.download import download as download
    from vqa_pipe.pipeline.workflows.info import info as info

_MODULES = {
    "InputError": "core.errors",
    "Stopped": "core.errors",
    "doctor": "workflows.doctor.checkup",
    "download": "workflows.download",
    "export": "store.export",
    "extract": "extraction.extract",
    "inspect": "report.inspect",
    "write_report": "report.runs",
    "ask": "workflows.ask",
    "open_store": "store.reader",
    "compact": "store.rewrite",
    "remove": "store.rewrite",
    "info": "workflows.info",
    "verify": "store.verify",
    "train": "training.train",
    "evaluate": "evaluation.evaluate",
    "compare": "evaluation.compare",
    "predict": "evaluation.predict",
    "ensemble": "evaluation.ensemble",
    "ablate": "workflows.ablate",
    "QuestionDataset": "training.dataset",
    "collate": "training.dataset",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    share_cores_politely()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
