"""The build's checks, the declared dependencies, and the console scripts."""

import ast
import importlib
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from moe_core.commands import COMMAND_SUMMARIES
from moe_core.version import __version__

ROOT = Path(__file__).parents[2]
PYPROJECT = (ROOT / "pyproject.toml").read_text()
PROJECT = tomllib.loads(PYPROJECT)["project"]
PACKAGES = ["cuda_moe", pytest.param("mlx_moe", marks=pytest.mark.mlx)]


def run_make(tmp_path, *variables):
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    command = ["make", "demo", f"VENV={tmp_path / 'venv'}", f"PYTHON={sys.executable}", *variables]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def assert_make_stops(result, tmp_path, message):
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode and message in line
    assert not (tmp_path / "venv").exists()


@pytest.mark.parametrize(
    ("variable", "message"),
    [("CXX=missing-c++", "missing-c++ is missing"), ("PYTHON=missing", "missing does not run")],
)
def test_make_reports_a_missing_tool(tmp_path, variable, message):
    assert_make_stops(run_make(tmp_path, variable), tmp_path, message)


def test_make_rejects_an_old_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 11, 0)")
    result = run_make(tmp_path, f"PYTHON=env PYTHONPATH={tmp_path} {sys.executable}")
    assert_make_stops(result, tmp_path, "3.12 or newer is required")


def test_every_mlx_pin_has_the_same_version():
    pins = re.findall(r'(?:mlx==|mlx-cpu==|MLX_VERSION" = ")([\d.]+)', PYPROJECT)
    assert len(pins) > 1
    assert len(set(pins)) == 1


def list_imports(package):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("extra", ["mlx", "cuda"])
def test_every_import_is_declared(extra):
    extras = PROJECT["optional-dependencies"]
    requirements = PROJECT["dependencies"] + extras[extra] + extras["adapters"]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements}
    known = {"moe_core", f"{extra}_moe", *declared, *sys.stdlib_module_names}
    for module in (*list_imports("moe_core"), *list_imports(f"{extra}_moe")):
        parts = module.split(".")
        assert {parts[0], "_".join(parts[:2])} & known, module  # cuda.bindings is cuda-bindings.


def run_script(package, missing_module, *arguments):
    code = (
        f"import sys; sys.modules[{missing_module!r}] = None;"
        f"from moe_core.entry_points import run_{package}; run_{package}()"
    )
    command = [sys.executable, "-P", "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("package", "missing_module"),
    [
        ("mlx_moe", "mlx"),
        pytest.param("mlx_moe", "mlx_lm", marks=pytest.mark.mlx),
        ("cuda_moe", "torch"),
    ],
)
def test_a_script_names_the_missing_extra(package, missing_module):
    result = run_script(package, missing_module, "generate")
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.endswith(f"pip install '.[{package.removesuffix('_moe')}]'")


def get_output(capsys, package, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        importlib.import_module(f"{package}.cli").main(list(arguments))
    assert exit_info.value.code == 0
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("package", PACKAGES)
def test_version(capsys, package):
    assert get_output(capsys, package, "--version").split()[1] == __version__
    assert sys.modules[package].__version__ == __version__


@pytest.mark.parametrize("package", PACKAGES)
def test_help_describes_each_command_and_lists_valid_values(capsys, package):
    overview = get_output(capsys, package, "--help")
    for command in re.search(r"\{(.*?)\}", overview)[1].split(","):
        assert f"{command} {COMMAND_SUMMARIES[command]}" in overview
        details = get_output(capsys, package, command, "--help")
        assert f"{package.replace('_', '-')} {command}" in details
        assert "nvfp4" in details
        assert command == "bench" or "--bits {1,2,3,4,5,6,8}" in details
