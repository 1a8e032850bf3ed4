"""Loading from a folder in transformers' layout. No code from it is run, and no missing weight is made up."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vqa_pipe.pipeline.core.errors import InputError, cause
from vqa_pipe.pipeline.core.hub import CONFIG, revision_of

SAFELY: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


def title(folder: Path) -> str:
    """The name by which the user knows the model."""
    return folder.parents[1].name.removeprefix("models--").replace("--", "/") if revision_of(folder) else str(folder)


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Turn whatever transformers raises into one line, and hold back its reports and progress bars."""
    from transformers.utils import logging

    with ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(f"{title(folder)} needs code from its own repository, which is never run") from None
            raise InputError(f"{title(folder)} cannot be loaded: {cause(error)[:200]}") from None


def read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    with loading(folder):
        return AutoConfig.from_pretrained(folder, **SAFELY)


def load_model(folder: Path, kind: Any = None, optional: tuple[str, ...] = ()) -> tuple[Any, list[str]]:
    """The model in fp32, and the weights that the files lack. Only the `optional` layers may lack any."""
    import torch
    from transformers import AutoModel

    with loading(folder):
        model, report = (kind or AutoModel).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **SAFELY
        )
    missing = sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked"))
    if needed := [key for key in missing if not key.startswith(optional)]:
        raise InputError(f"{title(folder)} lacks weights that its {CONFIG} calls for, such as {needed[0]}")
    return model.eval().requires_grad_(False), missing


def check_tokenizer(folder: Path, tokenizer: Any) -> None:
    """Where its files are missing, transformers makes a tokenizer of special tokens alone, and says nothing."""
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{title(folder)} lacks the files of its tokenizer")


def is_image_text(model: Any) -> bool:
    """Whether a model, or its class, puts pictures and sentences into one space."""
    return hasattr(model, "get_image_features") and hasattr(model, "get_text_features")


def model_class(config: Any) -> Any:
    """The class that `AutoModel` would choose, or None."""
    from transformers import MODEL_MAPPING

    found = MODEL_MAPPING.get(type(config), None)
    return found[0] if isinstance(found, tuple) else found
