"""Imports run one way, through the layers of docs/architecture.md. Those inside functions count too."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest

import vllm_w4a8
from tests.support.source import modules

PACKAGE = vllm_w4a8.__name__

# Lowest first. A part may import from those before it, and not from the others in its own row.
LAYERS = [
    ("errors", "kernels", "architectures"),
    ("options", "checkpoints", "cpu"),
    ("compat", "offline"),
    ("planning", "generation"),
    ("loading", "quantize"),
    ("layers", "compare"),
    ("model_patches",),
    ("report", "config"),
    ("engine",),
    ("cli",),
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer}
# vLLM calls these, and they hand over to the part that does the work.
ENTRY_POINTS = {PACKAGE, f"{PACKAGE}.cpu"}


def nodes(tree):
    """All but what only a type checker reads."""
    yield tree
    for child in ast.iter_child_nodes(tree):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from nodes(child)


def imports_of(name, path, known):
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in nodes(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (full if (full := f"{base}.{alias.name}") in known else base for alias in node.names)


@pytest.fixture(scope="module")
def graph():
    known = modules()
    return {name: set(imports_of(name, path, known)) for name, path in known.items()}


def part(module):
    return f"{module}.".split(".")[1]


def test_every_part_has_a_layer(graph):
    assert {part(name) for name in graph} - {""} == LEVELS.keys()


def test_no_module_imports_from_a_layer_above_or_beside_its_own(graph):
    upward = [
        f"{name} imports {other}"
        for name, imported in graph.items()
        for other in imported & graph.keys()
        if name not in ENTRY_POINTS and other != PACKAGE and part(other) != part(name)
        if LEVELS[part(other)] >= LEVELS[part(name)]
    ]
    assert not upward


def test_there_is_no_cycle(graph):
    order = graphlib.TopologicalSorter(graph | dict.fromkeys(ENTRY_POINTS, ())).static_order()
    assert graph.keys() <= set(order)


def imported_by(graph, *parts):
    return {other for name, imported in graph.items() if part(name) in parts for other in imported}


def test_the_lowest_layers_and_the_quantizer_need_no_vllm(graph):
    found = imported_by(graph, "errors", "kernels", "architectures", "options", "checkpoints", "quantize")
    assert "torch" in found and not [name for name in found if name.partition(".")[0] == "vllm"]


def test_kernels_know_no_formats_and_readers_only_the_canonical_form(graph):
    assert {part(name) for name in imported_by(graph, "kernels") & graph.keys()} == {"kernels"}
    known = {name for name in imported_by(graph, "checkpoints") & graph.keys() if part(name) == "kernels"}
    assert known == {f"{PACKAGE}.kernels.{name}" for name in ("quant_types", "utils", "weights")}


def test_the_package_does_not_import_its_tests_or_benchmarks(graph):
    assert not {"tests", "eval"} & {other.partition(".")[0] for names in graph.values() for other in names}


def test_the_benchmarks_do_not_import_the_tests(pytestconfig):
    files = list((pytestconfig.rootpath / "eval").rglob("*.py"))
    found = {name: path for path in files for name in imports_of("eval.a.b", path, ())}
    assert "torch" in found and not {name: path for name, path in found.items() if name.startswith("tests")}
