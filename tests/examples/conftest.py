import importlib

import pytest

from tests.support.programs import ROOT


@pytest.fixture
def example(monkeypatch):
    """`example(name)` imports one, with its neighbours in reach as when it is run."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module
