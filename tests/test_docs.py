"""Every snippet in the manual runs, and every link in it leads somewhere."""

import re
import shlex

import numpy as np
import pytest

import safeort
from safeort._api.onnxruntime.session import KEYWORDS

from support import ROOT, python, script
from support.models import X, add

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def follow(page, code, folder):
    """A guide whose snippets make up `app.py`, and which shows what that prints."""
    (folder / "app.py").write_text(code)
    (folder / "model.onnx").unlink()
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("python "):
            done = python(*shlex.split(line)[1:], cwd=folder)
            assert done.returncode == 0, done.stdout + done.stderr
    if "running on cpu" in done.stdout:
        assert [done.stdout] == blocks(page, "text")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    (tmp_path / "model.onnx").write_bytes(add(1))
    (tmp_path / "model-v2.onnx").write_bytes(add(2))
    (tmp_path / "app.py").write_text(
        "import onnxruntime; onnxruntime.InferenceSession('model.onnx')"
    )
    np.save(tmp_path / "x.npy", X)
    code = "".join(blocks(page, "python"))
    if "python app.py\n" in blocks(page, "sh"):
        follow(page, code, tmp_path)
    elif code:
        script(f"import numpy\nx = numpy.ones(4, 'f')\n{code}", prelude=False, cwd=tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("safeort "):  # .ci/run runs the others
            done = python("-m", *shlex.split(line), cwd=tmp_path)
            assert done.returncode == 0, done.stdout + done.stderr
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"[` .(](\w+)(?=[`(,)=])", (ROOT / "docs/api.md").read_text("utf-8")))
    assert set(safeort.__all__) - set(safeort.errors.__all__) - listed == set()
    assert set(KEYWORDS) - listed == set()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("quickstart", r"cuda:0 +wrong.*cuda:1 +slow.*cpu +usable.*\[0.047.* from a new worker"),
        ("frame_loop", "0 dropped, now on cpu"),
    ],
)
def test_the_examples_that_need_no_download(name, words):
    done = python(ROOT / f"docs/examples/{name}.py")
    assert done.returncode == 0 and re.search(words, done.stdout, re.S), done.stdout + done.stderr
