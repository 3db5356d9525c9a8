"""The shape of the source."""

import ast
import collections
import graphlib

from support import ROOT

FILES = sorted((ROOT / "safeort").rglob("*.py"))


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_import_closes_a_circle():
    """Imports inside functions count, and so do those for the type checker."""
    modules, graph = set(map(module_of, FILES)), collections.defaultdict(set)
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                parent = getattr(node, "module", None)
                name = f"{parent}.{alias.name}" if parent else alias.name
                graph[module_of(path)] |= {name if name in modules else parent} & modules
    assert len(graph) > 100
    graphlib.TopologicalSorter(graph).prepare()


def test_no_folder_is_crowded():
    sizes = collections.Counter(path.parent for path in FILES if path.name != "__init__.py")
    assert {folder: size for folder, size in sizes.items() if size > 16} == {}
