"""The `vqa-pipe` command: it parses, calls and prints. Heavy libraries are imported inside the commands."""

import atexit
import gc
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NoReturn

import click

from vqa_pipe.pipeline.core.cores import share_cores_politely
from vqa_pipe.pipeline.core.errors import InputError, Stopped, cause, flag
from vqa_pipe.pipeline.report import lines, score_lines

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_BACKBONES = "A name such as resnet50.a1_in1k, facebook/dinov2-small or r2plus1d_18"


def _echo(line: str, err: bool = False) -> None:
    """A file's name may hold anything, and must not steer the terminal."""
    click.echo(_CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], line), err=err)


def _finish(result: Any, printed: Iterable[str], as_json: bool, ok: bool = True) -> None:
    """Print a command's lines and, with --json, its result. The exit status is 1 if it is not `ok`."""
    for line in printed:
        _echo(line, err=as_json)
    if as_json:
        click.echo(json.dumps(result, default=vars))
    if not ok:
        sys.exit(1)


def _for_each_run(result: Any, describe: Callable[[Any], Iterable[str]]) -> Iterable[str]:
    """A command that is given a folder of several runs lists their results under `runs`."""
    return (line for each in result.get("runs", [result]) for line in describe(each))


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")
device_option = click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
cores_option = click.option("--cores", type=int, help="Processor cores to use.  [default: all that the job has]")
split_option = click.option("--split", type=click.Choice(["train", "val", "test"]), default="test", show_default=True)
scored_split_option = click.option(
    "--split", type=click.Choice(["train", "val", "test"]), help="[default: test, or the last that a file answers]"
)
own_model_option = click.option(
    "--model", multiple=True, metavar="FILE.py:CLASS", help="For a run of your own model, that model again."
)
_ANSWER_FORMATS = click.Choice(["from-0", "from-1", "letter", "text"])
predicted_option = click.option("--answers", type=_ANSWER_FORMATS, help="What a file's predictions are, if in doubt.")
run_store_option = click.option("--store", metavar="STORE", help="[default: the one that the run was trained on]")
stream_option = click.option("--stream", metavar="NAME", help="[default: frames, or the only one]")
subtitle_language_option = click.option(
    "--subtitle-language", metavar="CODE", help="Which subtitles to take where a video has several."
)
frames_fps_option = click.option(
    "--frames-fps", type=float, help="The rate of clips that are folders of numbered images."
)
moved_root_option = click.option("--root", metavar="DIR", help="The dataset's folder, if it has moved.")
word_vectors_option = click.option(
    "--word-vectors",
    metavar="NAME|FILE",
    help="glove.6B, glove.840B, a file, a spaCy model or none.  [default: the dataset's]",
)
text_encoder_option = click.option(
    "--text-encoder", metavar="MODEL", help="For sentence vectors, such as sentence-transformers/all-MiniLM-L6-v2."
)
transcribe_option = click.option(
    "--transcribe", metavar="MODEL", help="For cues where there are no subtitles, such as openai/whisper-small."
)


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--cluster", metavar="FILE", help="Start workers as batch jobs, as this TOML file says."),
        click.option("--scheduler-file", metavar="FILE", help="Run on the Dask cluster that wrote this file."),
        click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    ):
        command = option(command)
    return command


class TrainingCommand(click.Command):
    """A command that also has the options that the models define. Finding those imports torch, so it is put off."""

    @cached_property
    def _model_options(self) -> list[click.Parameter]:
        from vqa_pipe.pipeline.training.recipe import MODELS, NAMED_MODELS, settings

        options: list[click.Parameter] = [
            click.Option(
                ["--model"], help=f"{', '.join(NAMED_MODELS)} or FILE.py:CLASS.  [default: the dataset's paper's]"
            )
        ]
        if self.name == "train":
            variants = "; ".join(
                f"for {name} {', '.join(spec.variants)}" for name, spec in MODELS.items() if spec.learns
            )
            options.append(
                click.Option(
                    ["--variant"], default="full", show_default=True, help=f"Which inputs and layers: {variants}."
                )
            )
        for name, kind, text in settings():
            if kind is bool:
                options.append(click.Option([f"{flag(name)}/{flag('no_' + name)}"], default=None, help=text))
            else:
                options.append(
                    click.Option([flag(name)], type=click.Choice(kind) if isinstance(kind, tuple) else kind, help=text)
                )
        return options

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        return [*super().get_params(ctx), *self._model_options]


def training_options(command: Callable[..., None]) -> Callable[..., None]:
    """What `train` and `ablate` share."""
    options = [
        click.option("--store", metavar="STORE", help="[default: the only one in stores/]"),
        click.option(
            "--streams", metavar="A,B", help="Join these streams by time.  [default: frames, or the only one]"
        ),
        click.option("--task", metavar="NAME", help="[default: each task in the store]"),
        click.option("--recipe", type=click.Choice(["default", "paper"]), default="default", show_default=True),
        click.option("--seed", type=int, default=0, show_default=True),
        click.option("--out", metavar="RUN", help="[default: a folder in runs/]"),
        click.option("--overwrite", is_flag=True, help="Replace finished runs, and runs with other settings."),
        device_option,
        cores_option,
        click.option(
            "--cache-gb",
            type=click.FloatRange(0, 1e6),
            help="Features to keep in memory.  [default: 2, or half a GPU's]",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="vqa-pipe")
def cli() -> None:
    """Turn videos, subtitles and questions into a Zarr store of features, and train on it."""


@cli.command()
@click.option("--out", metavar="DIR", default="demo", show_default=True)
@device_option
@json_option
def demo(as_json: bool, **options: Any) -> None:
    """Render two small datasets, extract them with ResNet-18, and train and evaluate both models.

    Example: vqa-pipe demo --out /tmp/demo
    """
    from vqa_pipe.pipeline.workflows.demo.tour import demo, demo_lines

    _finish(result := demo(**options), demo_lines(result), as_json)


@cli.command()
@click.argument("videos", nargs=-1, metavar="[VIDEO]...")
@click.option("--device", default="auto", help="cpu, cuda:N or a list with commas.  [default: every one]")
@cores_option
@click.option("--weights", metavar="FILE", help="ResNet-152's.  [default: the downloaded ones, or else random ones]")
@json_option
def doctor(videos: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Check that this machine's devices work, and measure them and its decoders. It needs no network.

    The decoders are timed on made-up clips, or on the videos that you name. --json makes a bug report.

    Example: vqa-pipe doctor
    """
    from vqa_pipe.pipeline.workflows.doctor.checkup import checkup_lines, doctor

    _finish(result := doctor(videos, **options), checkup_lines(result), as_json, result["ok"])


@cli.command()
@click.option("--dataset", metavar="NAME|FILE", help="A dataset's name, or a TOML manifest.")
@click.option("--root", metavar="DIR", help="The dataset's folder.  [default: data/<dataset>]")
@click.option("--out", metavar="STORE", help="A folder or a URL.  [default: stores/<dataset>.zarr]")
@click.option(
    "--stream", metavar="NAME", help="Work on this stream alone.  [default: all; the next options describe frames]"
)
@click.option("--sampling", type=click.Choice(["midpoints", "uniform", "rate"]), help="[default: the dataset's]")
@click.option("--frames", type=int, help="Take this many equal steps of each clip.  [default: 36]")
@click.option("--fps", type=float, help="Take this many frames of each second.")
@click.option("--backbone", metavar="MODEL", help=f"{_BACKBONES}, a folder, or none.  [default: resnet152]")
@click.option("--weights", metavar="PATH", help="The backbone's state dict or folder, in place of a download.")
@click.option("--window-stride", type=int, help="The step between a video model's frames.  [default: the model's]")
@click.option("--grid", type=int, metavar="N", help="Keep the last feature map, pooled to N by N.")
@click.option("--features", metavar="PATH", help="Import features from .npy files or HDF5, in place of videos.")
@click.option("--features-name", metavar="NAME", help="The model that made them, so that imports of one name can mix.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "int8"]), help="[default: auto]")
@device_option
@cores_option
@click.option("--decoder", type=click.Choice(["pyav", "decord"]), default="pyav", show_default=True)
@word_vectors_option
@text_encoder_option
@transcribe_option
@click.option("--subtitle-encoding", metavar="NAME", help="Such as cp1250.  [default: detected]")
@subtitle_language_option
@frames_fps_option
@click.option(
    "--questions", multiple=True, metavar="FILE", help="Once for each file.  [default: questions.* in the root]"
)
@click.option("--columns", metavar="PAIRS", help="Name the columns that are not recognised: video=vid,answer=gt.")
@click.option("--answers", type=_ANSWER_FORMATS, help="What your answers are.")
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

    A store goes on with its own settings wherever an option is left out.

    Example: vqa-pipe extract --dataset folder --root my-videos
    """
    from vqa_pipe.pipeline import extract

    _finish(result := extract(**options), lines.extraction_lines(result), as_json, result.ok)


@cli.command()
@click.option("--dataset", required=True, metavar="NAME|FILE", help="A dataset's name, or a TOML manifest.")
@click.option("--backbone", default="resnet152", show_default=True, metavar="MODEL", help=f"{_BACKBONES}, or none.")
@word_vectors_option
@text_encoder_option
@transcribe_option
@click.option("--out", metavar="DIR", help="Also copy them here, to give as --weights and the like.")
@json_option
def download(as_json: bool, **options: Any) -> None:
    """Fetch models and word vectors ahead of a job with no network.

    Example: vqa-pipe download --dataset tgif-qa
    """
    from vqa_pipe.pipeline import download

    _finish(paths := download(**options), lines.columns([item for item in paths.items() if item[1]]), as_json)


@cli.command()
@click.argument("path", metavar="STORE|RUN")
@click.option("--stream", metavar="NAME", help="Leave out the store's other streams.")
@json_option
def info(path: str, stream: str | None, as_json: bool) -> None:
    """Show what a store holds and how it was made, or what a run was trained on and when.

    Example: vqa-pipe info stores/pororoqa.zarr
    """
    from vqa_pipe.pipeline.workflows.info import info, info_lines

    _finish(result := info(path, stream=stream), _for_each_run(result, info_lines), as_json)


@cli.command()
@click.argument("store")
@click.argument("clips", nargs=-1, metavar="[CLIP]...")
@click.option("--stream", metavar="NAME", help="Drop this whole stream, in place of clips.")
@json_option
def remove(store: str, clips: tuple[str, ...], stream: str | None, as_json: bool) -> None:
    """Erase clips for good, from every stream, with their subtitles and questions.

    Example: vqa-pipe remove stores/folder.zarr talks/a.mp4
    """
    from vqa_pipe.pipeline import remove

    _finish(result := remove(store, clips, stream=stream), lines.removal_lines(result), as_json)


@cli.command()
@click.argument("store")
@json_option
def compact(store: str, as_json: bool) -> None:
    """Join a store's small parts, and drop the rows that nothing lists.

    Example: vqa-pipe compact stores/folder.zarr
    """
    from vqa_pipe.pipeline import compact

    _finish(result := compact(store), lines.compaction_lines(result), as_json)


@cli.command()
@click.argument("store")
@json_option
def verify(store: str, as_json: bool) -> None:
    """Check a store's checksums. The next extract redoes what is damaged.

    Example: vqa-pipe verify stores/pororoqa.zarr
    """
    from vqa_pipe.pipeline import verify

    result = verify(store)
    _finish(vars(result) | {"ok": result.ok}, lines.verification_lines(result), as_json, result.ok)


@cli.command(cls=TrainingCommand)
@click.option("--seeds", type=click.IntRange(1, 1000), help="Train this many runs, from --seed on.")
@training_options
@cluster_options
@json_option
def train(as_json: bool, **options: Any) -> None:
    """Train a model on a store. The same command goes on with a run that was cut short.

    Example: vqa-pipe train --store stores/tgif-qa.zarr --task action
    """
    from vqa_pipe.pipeline.training.train import train

    _finish(result := train(**options), score_lines.training_lines(result), as_json)


@cli.command()
@click.argument("run", metavar="RUN|FILE")
@scored_split_option
@run_store_option
@click.option("--by", multiple=True, metavar="FIELD", help="Break the score down by this field of the questions.")
@own_model_option
@predicted_option
@device_option
@json_option
def evaluate(run: str, as_json: bool, **options: Any) -> None:
    """Score runs, a file of predictions or `similarity`, beside what can be scored without looking.

    Example: vqa-pipe evaluate runs/pororoqa-mdam
    """
    from vqa_pipe.pipeline.evaluation.evaluate import evaluate

    _finish(result := evaluate(run, **options), _for_each_run(result, score_lines.evaluation_lines), as_json)


@cli.command()
@click.argument("a")
@click.argument("b")
@scored_split_option
@run_store_option
@own_model_option
@predicted_option
@device_option
@json_option
def compare(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Test whether two runs or files of predictions differ, and list the questions on which they do.

    Example: vqa-pipe compare runs/folder-transformer llm-answers.jsonl
    """
    from vqa_pipe.pipeline.evaluation.compare import compare

    _finish(result := compare(a, b, **options), _for_each_run(result, score_lines.comparison_lines), as_json)


@cli.command()
@click.argument("run")
@split_option
@click.option(
    "--format",
    type=click.Choice(["jsonl", "movieqa", "nextqa", "activitynet-qa", "tvqa"]),
    default="jsonl",
    show_default=True,
)
@click.option("--out", metavar="FILE", help="[default: predictions-<split> in the run's folder]")
@run_store_option
@own_model_option
@device_option
@json_option
def predict(run: str, as_json: bool, **options: Any) -> None:
    """Write a run's answers as JSON Lines, or in a benchmark's own format.

    Example: vqa-pipe predict runs/movieqa-mdam --format movieqa --out answers.txt
    """
    from vqa_pipe.pipeline.evaluation.predict import predict

    _finish(result := predict(run, **options), _for_each_run(result, score_lines.prediction_lines), as_json)


@cli.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--trials", type=click.IntRange(0), default=60, show_default=True, help="Sets of weights to try.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option("--out", metavar="DIR", help="[default: ensemble/ beside the runs]")
@click.option("--overwrite", is_flag=True, help="Replace the ensemble there.")
@run_store_option
@own_model_option
@device_option
@json_option
def ensemble(runs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Mix runs, with weights chosen on validation, into one that evaluate and predict take.

    Example: vqa-pipe ensemble runs/pororoqa-mdam-seeds
    """
    from vqa_pipe.pipeline.evaluation.ensemble import ensemble

    _finish(result := ensemble(runs, **options), score_lines.ensemble_lines(result), as_json)


@cli.command(cls=TrainingCommand)
@click.option("--seeds", type=click.IntRange(1, 1000), default=3, show_default=True, help="Runs for each row.")
@training_options
@cluster_options
@json_option
def ablate(as_json: bool, **options: Any) -> None:
    """Train and print a paper's ablation table. The same command trains only what is missing.

    Example: vqa-pipe ablate --store stores/pororoqa.zarr --seeds 3
    """
    from vqa_pipe.pipeline.workflows.ablate import ablate, ablation_lines

    _finish(result := ablate(**options), ablation_lines(result), as_json)


@cli.command()
@json_option
def datasets(as_json: bool) -> None:
    """List the datasets, with where to get each and the layout that it expects.

    Example: vqa-pipe datasets
    """
    from vqa_pipe.pipeline.datasets.manifest import catalogue

    _finish({"datasets": (found := catalogue())}, lines.dataset_lines(found), as_json)


@cli.command()
@click.argument("store")
@click.option("--format", type=click.Choice(["npy", "hdf5", "tgif-hdf5", "frames", "srt"]), required=True)
@stream_option
@moved_root_option
@click.option("--out", metavar="PATH", help="[default: named for the store, in this folder]")
@click.option("--overwrite", is_flag=True, help="Replace the export there.")
@json_option
def export(store: str, as_json: bool, **options: Any) -> None:
    """Write a store's features as .npy or HDF5, its frames as JPEG, or its cues as SubRip.

    Example: vqa-pipe export stores/tgif-qa.zarr --format tgif-hdf5
    """
    from vqa_pipe.pipeline import export

    _finish(result := export(store, **options), lines.export_lines(result), as_json)


@cli.command()
@click.argument("store")
@click.argument("clip", required=False)
@stream_option
@moved_root_option
@click.option("--out", metavar="FILE", help="[default: named for the store and the clip, in this folder]")
@json_option
def inspect(store: str, clip: str | None, as_json: bool, **options: Any) -> None:
    """Write an HTML page on a store, or on a clip's frames and captions.

    Example: vqa-pipe inspect stores/pororoqa.zarr Pororo_ENGLISH1_1_ep1
    """
    from vqa_pipe.pipeline import inspect

    _finish(result := inspect(store, clip, **options), lines.page_lines(result), as_json)


@cli.command()
@click.argument("runs", nargs=-1, required=True, metavar="RUN|FILE...")
@scored_split_option
@run_store_option
@own_model_option
@predicted_option
@moved_root_option
@click.option("--out", metavar="FILE", default="report.html", show_default=True)
@device_option
@json_option
def report(runs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write an HTML page on runs and files of predictions: scores, comparisons, curves and attention.

    Example: vqa-pipe report runs/
    """
    from vqa_pipe.pipeline import write_report

    _finish(result := write_report(runs, **options), lines.page_lines(result), as_json)


@cli.command()
@click.argument("run")
@click.argument("video")
@click.argument("question")
@click.option("--option", "options", multiple=True, metavar="TEXT", help="Once for each option of a multiple choice.")
@click.option("--subtitles", metavar="FILE", help="[default: those beside or inside the video]")
@transcribe_option
@subtitle_language_option
@frames_fps_option
@click.option(
    "--weights",
    multiple=True,
    metavar="PATH",
    help="Once for each file or folder that the run's streams were made with.",
)
@click.option("--word-vectors", metavar="NAME|FILE", help="The training store's, if they have moved.")
@click.option("--start", type=click.FloatRange(0), help="Ask about the video from this second on.")
@click.option("--end", type=click.FloatRange(0), help="Ask about the video up to this second.")
@own_model_option
@click.option("--backbone", metavar="MODEL", help="For similarity.  [default: google/siglip-base-patch16-224]")
@device_option
@json_option
def ask(run: str, video: str, question: str, as_json: bool, **options: Any) -> None:
    """Answer a question on a new video, and name the moments attended to. RUN may be `similarity`, which needs no run.

    Example: vqa-pipe ask similarity new.mp4 "What moves?" --option "the ball" --option "the box"
    """
    from vqa_pipe.pipeline.workflows.ask import answer_lines, ask

    _finish(result := ask(run, video, question, **options), answer_lines(result), as_json)


def _fail(status: int, message: str) -> NoReturn:
    _echo(f"vqa-pipe: {message}", err=True)
    if "--json" in sys.argv:
        click.echo(json.dumps({"ok": False, "error": message}))
    sys.exit(status)


def _exit_quickly() -> None:
    """Skip Python's last collection, which takes over half a second once torch is loaded."""
    gc.freeze()
    if "triton" in sys.modules:  # it would print a page about the objects that are left
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    # Libraries and a store's records are many lasting objects, which the collector would search again and again.
    gc.set_threshold(200_000)
    atexit.register(_exit_quickly)
    share_cores_politely()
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
