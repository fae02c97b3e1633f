"""`help()` and `--help` say what the manual promises, and their examples run."""

import doctest
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

import isostain
from isostain import evaluation
from isostain.cli import app
from isostain.methods import METHODS, get_method_class
from isostain.methods.options import OPTIONS

MANUAL = (Path(__file__).parent.parent / "docs" / "reference.md").read_text(encoding="utf-8")
NAMES = [("isostain", name) for name in isostain.__all__]
NAMES += [("isostain.evaluation", name) for name in evaluation.__all__ if name.islower()]
NAMES += [
    (module, name)
    for module, names in re.findall(r"^\| \[?`(isostain\.[\w.]+)`[^|]*\|([^|]*)\|", MANUAL, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
]
MODULES = [
    item.name for item in pkgutil.walk_packages(isostain.__path__, "isostain.") if "__main__" not in item.name
]
EXAMPLES = [
    item for name in MODULES for item in doctest.DocTestFinder().find(import_module(name)) if item.examples
]


def test_every_public_name_gives_its_parameters_and_an_example():
    assert ("isostain.io", "open_slide") in NAMES
    missing = []
    for module, name in NAMES:
        member = getattr(import_module(module), name)
        if not callable(member) or (inspect.isclass(member) and issubclass(member, Exception)):
            continue
        text = inspect.getdoc(member)
        expected = (
            []
            if "Attributes\n---" in text
            else [p for p in inspect.signature(member).parameters if p[0] != "_"]
        )
        missing += [(name, word) for word in [*expected, ">>>"] if word not in text]
    assert not missing, str(missing)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_examples_run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", METHODS)
def test_the_described_options_are_the_methods_own(name):
    described = {
        option
        for methods, options in OPTIONS.items()
        if methods == "every method" or name in methods.split(", ")
        for option in options
    }
    assert described - {"preset"} == {
        field.name if field.default in (None, msgspec.NODEFAULT) else f"{field.name}={field.default}"
        for field in msgspec.structs.fields(get_method_class(name))
    }


def test_options_show_in_both_helps():
    texts = [
        isostain.Normalizer.__doc__,
        *(CliRunner().invoke(app, [item, "--help"]).output for item in ("normalize", "fit")),
    ]
    assert all("  sparsity=0.1: " in text and "  least_kept=0.4: " in text for text in texts)
