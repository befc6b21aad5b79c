"""Imports run one way: `offload` -> `io` -> `checkpoint`."""

import subprocess
import sys

import pytest

LIST_IMPORTS = """
import importlib, pkgutil, sys
package = importlib.import_module(sys.argv[1])
for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
    importlib.import_module(module.name)
print(*sys.modules)
"""


@pytest.mark.parametrize(
    ("package", "higher_packages"),
    [
        ("moe_core.checkpoint", {"moe_core.io", "moe_core.offload"}),
        ("moe_core.io", {"moe_core.offload"}),
    ],
    ids=["checkpoint", "io"],
)
def test_package_imports_no_higher_layer(package, higher_packages):
    command = [sys.executable, "-c", LIST_IMPORTS, package]
    modules = set(subprocess.check_output(command, text=True, timeout=120).split())
    assert "moe_core.checkpoint.index" in modules
    assert not modules & higher_packages
