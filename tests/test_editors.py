"""What an editor shows: a docstring for every public name, and the keywords of each function."""

import ast
import dataclasses
import enum
import inspect
import itertools
import re

import safeort
from safeort._api.keywords import LOAD_KEYWORDS
from safeort._api.onnxruntime import typed_keywords as typed
from safeort._api.onnxruntime.session import KEYWORDS

from support import ROOT


def attribute_docstrings():
    """Those that follow an assignment in a class, which only the source holds."""
    for path in (ROOT / "safeort").rglob("*.py"):
        for owner in ast.walk(ast.parse(path.read_text("utf-8"))):
            for node, after in itertools.pairwise(owner.body if is_class(owner) else ()):
                if isinstance(after, ast.Expr) and isinstance(node, ast.Assign | ast.AnnAssign):
                    yield owner.name, ast.unparse(getattr(node, "target", None) or node.targets[0])


def is_class(node):
    return isinstance(node, ast.ClassDef)


def test_every_public_name_has_a_docstring():
    documented, missing = set(attribute_docstrings()), []
    for module in (safeort, safeort.testing, safeort.openvino):
        for name in getattr(module, "_OURS", module.__all__):
            thing = getattr(module, name)
            if not thing.__doc__ or thing.__doc__.startswith(f"{name}("):  # a dataclass's stand-in
                missing.append(name)
            if inspect.isclass(thing) and not issubclass(thing, enum.Enum):
                missing += [f"{name}.{member}" for member in undocumented(thing, documented)]
    assert missing == []


def undocumented(cls, documented):
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for owner in (c for c in cls.__mro__ if c.__module__.startswith("safeort")):
        for member in fields | vars(owner).keys():
            if member.startswith("_") or (owner.__name__, member) in documented:
                continue
            if member in fields:  # which the class's docstring may list
                if not re.search(rf"`{member}`|^ +{member}:", cls.__doc__, re.M):
                    yield member
            elif getattr(cls, member).__doc__ in (None, "", type(getattr(cls, member)).__doc__):
                yield member


def test_the_typed_keywords_are_the_ones_that_are_taken():
    assert set(typed.SwapArguments.__annotations__) == {
        *LOAD_KEYWORDS,
        "validate",
        "same_signature",
    }
    assert {"path_or_bytes", "isolated", *typed.SessionDefaults.__annotations__} == set(KEYWORDS)
