"""Every public function and class has a full docstring, and the examples run."""

import doctest
import importlib
import inspect
import re
from operator import attrgetter

import numpy as np
import pytest
from support.optional_mlx import mx

PACKAGES = ["cuda_moe", pytest.param("mlx_moe", marks=pytest.mark.mlx)]
LAZY_EXPORTS = {"cuda_moe": ["MoeConfig", "load", "patch"], "mlx_moe": []}
NEEDS_CHECKPOINT = {"ExpertStore", "MoeConfig", "load", "patch"}


def list_public_objects(package):
    """Returns the functions and classes by name, such as "hyper.enter"."""
    names = {*package.__all__, *LAZY_EXPORTS[package.__name__], "Experts.synthetic"}
    for module in ("delta", "hyper", "nn"):
        names |= {f"{module}.{name}" for name in getattr(package, module).__all__}
    names -= {"__version__", "delta", "hyper", "nn"}
    return {name: attrgetter(name)(package) for name in sorted(names)}


def list_omissions(value):
    docstring, parameters = value.__doc__ or "", inspect.signature(value).parameters
    sections = dict(re.findall(r"^(\w+):\n((?: .*\n?)+)", inspect.cleandoc(docstring), re.M))
    required = ["Args", "Raises", "Example"] if parameters else ["Example"]
    omissions = [section for section in required if section not in sections]
    if not inspect.isclass(value) and not re.search(r"\b[Rr]eturns\b", docstring):
        omissions.append("Returns")
    documented = re.findall(
        r"\w+", " ".join(re.findall(r"^    (\S.*?):", sections.get("Args", ""), re.M))
    )
    # The keywords that `**options` accepts may be listed individually.
    names = [name for name, p in parameters.items() if p.kind != p.VAR_KEYWORD]
    return omissions + [name for name in names if name not in documented]


@pytest.mark.parametrize("package_name", PACKAGES)
def test_docstrings_have_every_section_and_parameter(package_name):
    objects = list_public_objects(importlib.import_module(package_name))
    omissions = {name: list_omissions(value) for name, value in objects.items()}
    assert {name: missing for name, missing in omissions.items() if missing} == {}


@pytest.mark.parametrize("package_name", PACKAGES)
def test_examples_run(package_name):
    package = importlib.import_module(package_name)
    objects = list_public_objects(package)
    namespace = {name.rpartition(".")[2]: value for name, value in objects.items()}
    namespace |= {"mx": mx, "np": np, "torch": importlib.import_module("torch")}
    for name in objects.keys() - NEEDS_CHECKPOINT:
        test = doctest.DocTestParser().get_doctest(objects[name].__doc__, namespace, name, None, 0)
        report = []
        failed_count, example_count = doctest.DocTestRunner(verbose=False).run(
            test, out=report.append
        )
        assert example_count and not failed_count, "".join([name, *report])
