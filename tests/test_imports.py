"""Which of our modules imports which, wherever in the file the import stands."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LOWERINGS = "inductor_nt.lowerings"


def modules():
    found = {}
    for package, folder in (("inductor_nt", "inductor_nt"), (LOWERINGS, "lowerings")):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            found[".".join([package, *parts]).removesuffix(".__init__")] = path
    return found


def with_parents(name):
    parts = name.split(".")
    return {".".join(parts[: count + 1]) for count in range(len(parts))}


def imports_of(name, path, ours):
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    named = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            named |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{source}.{alias.name}" for alias in node.names)
            named |= {member if member in ours else source for member in members}
    # An import also runs the packages around its module, unless they are around the importer too.
    around = {parent for module in named for parent in with_parents(module)} - with_parents(name)
    return (named | around) & ours.keys() - {name}


@pytest.fixture(scope="module")
def graph():
    ours = modules()
    return {name: imports_of(name, path, ours) for name, path in ours.items()}


def test_there_is_no_cycle(graph):
    assert "inductor_nt._plugin.activation" in graph["inductor_nt"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)


def test_the_core_does_not_import_the_lowerings(graph):
    assert [name for name in graph if LOWERINGS in graph[name] and not name.startswith(LOWERINGS)] == []
