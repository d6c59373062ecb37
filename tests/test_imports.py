"""Imports run one way, through the layers of docs/architecture.md. Those inside functions count too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

import vllm_w4a8

PACKAGE = vllm_w4a8.__name__

# Lowest first. A part may import from its own layer and from those before it.
LAYERS = [
    ("kernels", "options"),
    ("columns", "checkpoints"),
    ("vllm_internals", "activations", "sites", "staging", "moe_features", "pickles", "refusals", "cpu"),
    ("method", "expert_loading", "linear", "lora", "modular", "moe"),
    ("model_patches",),
    ("selection", "balancing", "reloading", "reload_source", "report", "startup"),
    ("config", "modelopt_config"),
    ("demo", "inspection", "quantize", "tune", "cli"),
]
LEVELS = {name: level for level, layer in enumerate(LAYERS) for name in layer}


def modules():
    """Each module's path, by its name within the package. Two of the folders are links."""
    root = Path(vllm_w4a8.__file__).parent
    paths = [*root.glob("*.py"), *(path for folder in root.iterdir() for path in folder.rglob("*.py"))]
    return {
        ".".join(p.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): p for p in paths
    }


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


def test_no_module_imports_from_a_layer_above_its_own(graph):
    upward = [
        f"{name} imports {other}"
        for name, imported in graph.items()
        for other in imported & graph.keys()
        if PACKAGE not in (name, other) and LEVELS[part(other)] > LEVELS[part(name)]
    ]
    assert not upward


def test_there_is_no_cycle(graph):
    """The package's own module is the entry point, and gives the others only its version."""
    order = graphlib.TopologicalSorter(graph | {PACKAGE: set()}).static_order()
    assert graph.keys() <= set(order)


def imported_by(graph, *parts):
    return {other for name, imported in graph.items() if part(name) in parts for other in imported}


def test_the_lowest_layers_and_the_quantizer_need_no_vllm(graph):
    found = imported_by(graph, *LAYERS[0], *LAYERS[1], "staging", "quantize")
    assert "torch" in found and not [name for name in found if name.partition(".")[0] == "vllm"]


def test_kernels_know_no_formats_and_readers_only_the_canonical_form(graph):
    assert {part(name) for name in imported_by(graph, "kernels") & graph.keys()} == {"kernels"}
    known = {name for name in imported_by(graph, "checkpoints") & graph.keys() if part(name) == "kernels"}
    assert known == {f"{PACKAGE}.kernels.weights"}


def test_the_package_does_not_import_its_tests_or_benchmarks(graph):
    assert not {"tests", "eval"} & {other.partition(".")[0] for names in graph.values() for other in names}
