import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vqa_pipe.pipeline import compare

CHECKOUT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_tutorials_commands_do_what_it_says(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (CHECKOUT / "docs/tutorial.md").read_text(), re.S))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", "-ec", script.replace("path/to/vqa-pipe", f"'{CHECKOUT}'")]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in tmp_path.glob("*.html")} == {"store.html", "clip.html", "report.html"}
    result = compare(tmp_path / "runs/seeing", tmp_path / "runs/blind")
    assert result["score_a"] > 0.9 and result["interval"][0] > 0.2


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, f"{page.name}: {target}#{anchor}"
