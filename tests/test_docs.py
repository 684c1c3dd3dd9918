"""The manual's programs run as written, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.pipelines.helpers import LAYER

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
# They need a card or a cluster, or may install packages.
LEFT_OUT = ('"CUDAExecutionProvider"', "import ray", "ensure_ready_async")


def programs(name):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[name].read_text(), re.DOTALL)
    return [block for block in blocks if not any(mark in block for mark in LEFT_OUT)]


@pytest.mark.parametrize("name", sorted(filter(programs, PAGES)))
def test_the_programs_of_a_page_run(name, tmp_path):
    onnx.save(LAYER, tmp_path / "model.onnx")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text("\n".join(programs(name)))
    ended = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
