"""The engine serves every base method without knowing any."""

import ast
from pathlib import Path

import pytest

import surefoot
from surefoot.engine.settings import Settings
from surefoot.predictors.registry import METHODS, STORED, TABLES

ROOT = Path(surefoot.__file__).parent


def test_the_engine_and_the_guard_name_no_method():
    for path in (*ROOT.glob("engine/**/*.py"), *ROOT.glob("guard/*.py")):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
        assert not texts & {*METHODS, *STORED}, path
        imports = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert not [name for name in imports if name.startswith("surefoot.predictors.methods")], path


def test_every_file_of_methods_is_listed():
    files = {path.stem for path in ROOT.glob("predictors/methods/[a-z]*.py")}
    assert files == {type(method).__module__.rpartition(".")[2] for method in METHODS.values()}


@pytest.mark.parametrize("table", TABLES)
def test_a_methods_table_is_a_setting_that_refuses_unknown_keys(table):
    assert getattr(Settings.parse({table: {}}), table) == TABLES[table]()
    with pytest.raises(surefoot.InputError, match="no_such_key"):
        Settings.parse({table: {"no_such_key": 1}})
