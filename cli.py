"""The `vqa-pipe` command: it parses, calls and prints. Heavy libraries are imported inside the commands."""

import json
import logging
import re
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import click

from vqa_pipe.pipeline.errors import InputError, Stopped, cause
from vqa_pipe.pipeline.report import console

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def _echo(line: str, err: bool = False) -> None:
    """A file's name may hold anything, and must not steer the terminal."""
    click.echo(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], line), err=err)


def _finish(result: dict[str, Any], lines: Callable[[dict[str, Any]], Iterable[str]], as_json: bool) -> None:
    """Print a command's result, and exit with 1 if it is not `ok`."""
    for line in lines(result):
        _echo(line, err=as_json)
    if as_json:
        click.echo(json.dumps(result))
    if not result.get("ok", True):
        sys.exit(1)


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
dataset_option = click.option(
    "--dataset", required=True, metavar="NAME|FILE", help="A dataset's name, or a TOML manifest."
)
backbone_option = click.option(
    "--backbone", default="resnet152", show_default=True, help="Or a timm name: resnet50.a1_in1k."
)
word_vectors_option = click.option(
    "--word-vectors",
    metavar="NAME|FILE",
    help="glove.6B, glove.840B, a file, a spaCy model or none.  [default: the dataset's]",
)


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--cluster", metavar="FILE", help="Start workers as batch jobs, as this TOML file says."),
        click.option("--scheduler-file", metavar="FILE", help="Run on the Dask cluster that wrote this file."),
        click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    ):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="vqa-pipe")
def cli() -> None:
    """Turn videos, subtitles and questions into a Zarr store of features, and train on it."""


@cli.command()
@dataset_option
@click.option("--root", metavar="DIR", help="The dataset's folder.  [default: data/<dataset>]")
@click.option("--out", metavar="STORE", help="A folder or a URL.  [default: stores/<dataset>.zarr]")
@click.option("--sampling", type=click.Choice(["midpoints", "uniform"]), help="[default: the dataset's]")
@click.option("--frames", type=int, help="Steps for each clip under uniform sampling.  [default: 36]")
@backbone_option
@click.option("--weights", metavar="FILE", help="The backbone's state dict, in place of a download.")
@click.option("--precision", type=click.Choice(["auto", "fp32"]), default="auto", show_default=True)
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--cores", type=int, help="Processor cores to use.  [default: all that the job has]")
@click.option("--decoder", type=click.Choice(["pyav", "decord"]), default="pyav", show_default=True)
@word_vectors_option
@click.option("--subtitle-encoding", metavar="NAME", help="Such as cp1250.  [default: detected]")
@click.option("--subtitle-language", metavar="CODE", help="Which subtitles to take where a video has several.")
@click.option("--frames-fps", type=float, help="The rate of clips that are folders of numbered images.")
@click.option("--answers", type=click.Choice(["from-0", "from-1", "text"]), help="What `answer` is in your questions.")
@click.option("--stages", default="frames,text", show_default=True, help="Run only these.")
@click.option("--limit", type=int, help="Extract only the dataset's first N clips.")
@click.option("--max-failures", type=int, default=0, show_default=True, help="Exit with 1 if more clips fail.")
@click.option("--dry-run", is_flag=True, help="Print the stages and the work left, and change nothing.")
@click.option("--overwrite", is_flag=True, help="Allow replacing what was made with other settings or files.")
@cluster_options
@click.option("--shard", metavar="I/N", help="Do share I (from 0) of N, as one job of an array.")
@json_option
def extract(as_json: bool, **options: Any) -> None:
    """Extract frames and text into a store. Only what is missing is done.

    Example: vqa-pipe extract --dataset folder --root my-videos
    """
    from vqa_pipe.pipeline import extract

    _finish(vars(extract(**options)), console.extraction_lines, as_json)


@cli.command()
@dataset_option
@backbone_option
@word_vectors_option
@click.option("--out", metavar="DIR", help="Also copy the files here, to give as --weights and --word-vectors.")
@json_option
def download(as_json: bool, **options: Any) -> None:
    """Fetch weights and word vectors ahead of a job with no network.

    Example: vqa-pipe download --dataset tgif-qa
    """
    from vqa_pipe.pipeline import download

    _finish(download(**options), lambda paths: console.columns([item for item in paths.items() if item[1]]), as_json)


@cli.command()
@click.argument("store")
@json_option
def info(store: str, as_json: bool) -> None:
    """Show what a store holds and how it was made.

    Example: vqa-pipe info stores/pororoqa.zarr
    """
    from vqa_pipe.pipeline import open_store

    _finish(open_store(store).info(), console.info_lines, as_json)


@cli.command()
@click.argument("store")
@json_option
def verify(store: str, as_json: bool) -> None:
    """Check a store's checksums. The next extract redoes what is damaged.

    Example: vqa-pipe verify stores/pororoqa.zarr
    """
    from vqa_pipe.pipeline import verify

    result = verify(store)
    _finish(vars(result) | {"ok": result.ok}, console.verification_lines, as_json)


def _fail(status: int, message: str) -> NoReturn:
    _echo(f"vqa-pipe: {message}", err=True)
    if "--json" in sys.argv:
        click.echo(json.dumps({"ok": False, "error": message}))
    sys.exit(status)


def main() -> None:
    log = logging.getLogger("vqa_pipe")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch system's notice ends a run as Ctrl-C does
    try:
        cli(prog_name="vqa-pipe", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(2, " ".join(error.format_message().split()))
    except InputError as error:
        _fail(2, str(error))
    except Stopped as error:
        _fail(3, str(error))
    except (click.Abort, KeyboardInterrupt):
        _fail(3, "interrupted; finished work is kept, and the same command goes on from here")
    except OSError as error:
        _fail(3, f"{error.filename}: {cause(error)}" if error.filename else cause(error))


if __name__ == "__main__":
    main()
