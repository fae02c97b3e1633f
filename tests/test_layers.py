"""Imports follow the order of the layers, including imports inside functions and for type checkers."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import isostain

# From the bottom up: each may import only from itself and those before it.
LAYERS = """
    errors _shared network color mrf simulation phantom io tissue nuclei maps methods normalization slides patches torch
    features network.training evaluation report cohort cli __main__ __init__
""".split()  # noqa: SIM905
ROOT = Path(isostain.__file__).parent
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def iter_imports(path):
    """The modules of isostain that a file imports, as keys of `FILES`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for top, *parts in (name.split(".") for name in names):
            if top == "isostain":
                candidates = parts, [*parts, "__init__"], parts[:-1], [*parts[:-1], "__init__"]
                yield next(candidate for candidate in map(".".join, candidates) if candidate in FILES)


def test_modules_import_only_from_lower_layers():
    layer_index = {
        module: max(i for i, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))
        for module in FILES
    }
    pairs = [(module, imported) for module, path in FILES.items() for imported in iter_imports(path)]
    assert ("cli.fit", "io.__init__") in pairs
    assert [
        (module, imported) for module, imported in pairs if layer_index[imported] > layer_index[module]
    ] == []


def test_imports_have_no_cycle():
    TopologicalSorter({module: set(iter_imports(path)) for module, path in FILES.items()}).prepare()
