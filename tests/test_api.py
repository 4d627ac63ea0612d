"""Whatever is exported is documented and typed, and its examples run."""

import doctest
import inspect
import re
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import kit
from scripts import write_api_page

PACKAGE_DIRECTORY = Path(kit.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}
for_each_public_module = pytest.mark.parametrize("module_name", write_api_page.PUBLIC_MODULES)


def list_parameters(value):
    """Return the parameters of a function or constructor of ours, apart from `self`."""
    function = value.__init__ if inspect.isclass(value) else value
    if not (inspect.isroutine(function) and write_api_page.is_own_routine(function)):
        return []
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


def test_api_page_is_current():
    assert write_api_page.API_PAGE.read_text() == write_api_page.build_page(), "run `make api-page`"


def test_api_page_covers_every_module_with_exports():
    exporting_modules = {name for name, path in SOURCES.items() if re.search(r"(?m)^__all__", path.read_text())}
    assert exporting_modules == set(write_api_page.PUBLIC_MODULES)


@for_each_public_module
def test_exports_document_every_parameter(module_name):
    module, undocumented = import_module(module_name), []
    for name, value in write_api_page.list_exports(module):
        docstring = write_api_page.get_docstring(module, name, value)
        if not write_api_page.extract_summary(docstring).endswith("."):
            undocumented.append(name)
        for parameter in list_parameters(value):
            if not re.search(rf"(?m)^ +\**{parameter.name}:|`{parameter.name}`", docstring):
                undocumented.append(f"{name}({parameter.name})")
    assert undocumented == []


@for_each_public_module
def test_exported_functions_declare_concrete_return_types(module_name):
    exports = write_api_page.list_exports(import_module(module_name))
    return_types = {
        name: inspect.signature(value).return_annotation
        for name, value in exports
        if inspect.isroutine(value) and callable(value)
    }
    assert [name for name, annotation in return_types.items() if re.search(r"\bAny\b|_empty", str(annotation))] == []


@pytest.fixture(scope="module")
def example_model():
    return kit.load("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.real
@pytest.mark.parametrize("module_name", [name for name, path in SOURCES.items() if ">>> " in path.read_text()])
def test_docstring_examples_run(module_name, example_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"kit": kit, "np": np, "pd": pd, "torch": torch, "lm": example_model}
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    results = doctest.testmod(import_module(module_name), globs=namespace, optionflags=flags, verbose=False)
    assert results.attempted > 0
    assert results.failed == 0


def test_no_module_imports_a_package_that_imports_it():
    """import-linter finds cycles between siblings, but not through a package's `__init__`."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("kit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) >= SOURCES.keys()
