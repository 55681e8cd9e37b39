"""Import boundaries: benchmarks may use only tests.fakes and tests.harness, and tests use no benchmark or test file."""

import ast
import re
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[1]


def iter_imports(directory_name):
    """Yield the path and the dotted name of every import under the directory, including those inside functions."""
    for path in sorted((REPOSITORY_ROOT / directory_name).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                for alias in node.names:
                    dotted_name = f"{module}.{alias.name}" if module else alias.name
                    yield path.relative_to(REPOSITORY_ROOT), dotted_name


@pytest.mark.parametrize(
    ("directory_name", "forbidden_pattern"),
    [
        ("tests", r"benchmarks\b|(.*\.)?(test_\w+|conftest)\b"),
        ("benchmarks", r"tests\b(?!\.(fakes|harness)\b)"),
    ],
    ids=["tests", "benchmarks"],
)
def test_directory_has_no_forbidden_imports(directory_name, forbidden_pattern):
    imports = list(iter_imports(directory_name))
    violations = [f"{path} imports {name}" for path, name in imports if re.match(forbidden_pattern, name)]
    assert imports
    assert violations == []
