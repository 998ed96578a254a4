"""Imports point down the layers and form no circle, and each framework stays in its own layer."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "wsseg"
LAYERS = ["cli", "labelling", "training", "evaluation", "export", "inference", "method", "models"]
LAYERS += ["nn", "ops", "data", "metrics", "checkpoint", "config", "workers", "files", "progress"]
FRAMEWORKS = {
    "hydra": {"cli"},
    "omegaconf": {"cli"},
    "lightning": {"cli", "training"},
    "pytorch_lightning": set(),
}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


# The top package only gathers the public names, and imports them on first use.
MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py"}


def imports_of(path):
    """Each imported module, wherever in the file it stands: in a function, or for type checking."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join([*base, *([node.module] if node.module else ())])
            for alias in node.names:
                yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in MODULES else module


def test_imports_point_down():
    faults = []
    for name, path in MODULES.items():
        layer = name.split(".")[1]
        for top, *rest in (each.split(".") for each in imports_of(path)):
            is_upward = top == "wsseg" and rest and LAYERS.index(rest[0]) < LAYERS.index(layer)
            if is_upward or layer not in FRAMEWORKS.get(top, {layer}):
                faults.append(f"{name} imports {'.'.join([top, *rest])}")
    assert faults == []


def test_no_imports_form_a_circle():
    graph = {name: MODULES.keys() & set(imports_of(path)) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)
