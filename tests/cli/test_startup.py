import gc
import importlib
import sys

import pytest

from lmtrain.cli.launch import preload


def test_what_the_first_imports_made_is_frozen_and_collecting_goes_on(monkeypatch):
    monkeypatch.delitem(sys.modules, "lightning", raising=False)
    before = gc.get_freeze_count()
    try:
        preload("json")
        assert gc.get_freeze_count() > before and gc.isenabled()
    finally:
        gc.unfreeze()
    with pytest.raises(ImportError):
        preload("lmtrain.missing")
    assert gc.isenabled()


def test_nothing_is_frozen_where_a_trainer_may_exist():
    importlib.import_module("lightning")
    gc.unfreeze()
    preload("json")
    assert gc.get_freeze_count() == 0
