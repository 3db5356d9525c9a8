"""For MkDocs: the README is the site's first page, and the docstrings make another."""

from pathlib import Path

import griffe
from mkdocs.structure.files import File

import safeort.openvino

ROOT = Path(__file__).parents[1]

griffe.stdlib_decorators["safeort._api.handle.shadowable"] = {"property"}


def on_files(files, config):
    def generate(name, content):
        files.append(File.generated(config, name, content=content))

    examples = sorted(path.name for path in (ROOT / "docs/examples").glob("*.py"))
    readme = (ROOT / "README.md").read_text("utf-8")
    readme = readme.replace("](docs/examples)", "](examples/index.md)").replace("](docs/", "](")
    generate("index.md", readme.replace("](LICENSE)", "](LICENSE.txt)"))
    ours = [name for name in safeort.__all__ if name not in safeort.errors.__all__]
    ours += ["errors", "testing", *(f"openvino.{name}" for name in safeort.openvino._OURS)]
    generate("docstrings.md", "# Docstrings\n\n" + "".join(f"::: safeort.{n}\n" for n in ours))
    generate("LICENSE.txt", (ROOT / "LICENSE").read_text("utf-8"))
    generate("examples/index.md", "# Examples\n\n" + "".join(f"- [{n}]({n})\n" for n in examples))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../README.md", "](index.md")
