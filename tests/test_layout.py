import ast
import subprocess
import sys
from pathlib import Path

import cervscan

LAYERS = [
    "common",
    "slides",
    "model",
    "engines",
    "export",
    "screening",
    "results",
    "batch",
    "datasets",
    "evaluation",
    "training",
    "review",
    "api",
    "cli",
]


def test_a_package_imports_only_those_before_it():
    root, checked = Path(cervscan.__file__).parent, 0
    for path in root.rglob("*.py"):
        if (layer := path.relative_to(root).parts[0].removesuffix(".py")).startswith("_"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("cervscan."):
                assert LAYERS.index(node.module.split(".")[1]) <= LAYERS.index(layer), path
                checked += 1
    assert checked > 100


def test_the_command_line_starts_without_numpy():
    script = "import sys, cervscan.cli.main; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
