import ast
from pathlib import Path

import surefoot

LAYERS = ["core", "data", "shifts", "models", "methods", "metrics", "posthoc", "tasks", "guard", "engine", "report"]


def test_imports_point_up_the_layers():
    root = Path(surefoot.__file__).parent
    for depth, layer in enumerate(LAYERS):
        for path in (root / layer).rglob("*.py"):
            modules = [
                node.module or "" for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)
            ]
            used = {module.split(".")[1] for module in modules if module.startswith("surefoot.")}
            assert used <= set(LAYERS[: depth + 1]), path
