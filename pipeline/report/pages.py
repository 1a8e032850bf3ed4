"""Self-contained HTML pages. The templates escape everything, and the pages hold no script and fetch nothing."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import jinja2

from vqa_pipe.pipeline.core.atomic import write_bytes
from vqa_pipe.pipeline.core.outputs import check_out

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARK = b'<meta name="generator" content="vqa-pipe">'


class Page(TypedDict):
    out: str
    notes: list[str]


def page_path(out: str | os.PathLike[str]) -> Path:
    """Where a page may go: a new file, or an earlier page."""

    def is_page(path: Path) -> bool:
        with open(path, "rb") as file:
            return _MARK in file.read(1000)

    return check_out(out, is_page)


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    write_bytes(path, environment.get_template(template).render(values).encode(errors="replace"))


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def chart(title: str, x_label: str, draw: Callable[["Axes"], object]) -> dict[str, str]:
    """A small plot, as an image's address and its text."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(3.7, 2.5), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        draw(axes)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return {"url": data_url("image/svg+xml", image.getvalue()), "title": title}
