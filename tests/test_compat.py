"""Names that other libraries keep private are used in `_compat.py` alone."""

import ast
import re
from pathlib import Path

import pytest
import torch

import quadroute

PACKAGE = Path(quadroute.__file__).parent
# Those of named tuples are public, and those of torchtitan are the protocol that its adapter implements.
ALLOWED = {"_asdict", "_fields", "_make", "_replace", "_parallelized", "_spmd_distribute_state"}
INHERITED = set(dir(torch.nn.Module()))
# Numba's guide to extending it documents `cgutils`.
INNER_MODULE = re.compile(r"numba\.(core|cpython|np)(?!\.cgutils)|transformers\.core_model_loading")


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def foreign_names(tree, ours):
    """Private names that are imported, read or written, and that we did not define."""
    methods = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    for node in ast.walk(tree):
        match node:
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    path = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                    is_inner = INNER_MODULE.match(path) or any(map(is_private, path.split(".")))
                    if is_inner and not path.startswith("quadroute"):
                        yield node.lineno, path
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in methods:
                pass
            case (
                ast.Attribute(attr=name)
                | ast.keyword(arg=str(name))
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "hasattr"), args=[_, ast.Constant(name), *_]
                )
            ) if is_private(name) and (name in INHERITED or name not in ours | ALLOWED):
                yield node.lineno, name


def test_only_compat_uses_private_names_of_other_libraries():
    paths = [path for path in PACKAGE.rglob("*.py") if path.name != "_compat.py"]
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in paths}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    found = [
        f"{path}:{line} {name}" for path, tree in trees.items() for line, name in foreign_names(tree, ours)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.anything()",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from numba.core import caching",
        "config._attn_implementation = 'eager'",
        "getattr(model, '_tied_weights_keys', None)",
        "njit(_nrt=False)",
        "class Mine(Module):\n def _apply(self, fn): return super()._apply(fn)",
        "self._buffers.clear()",
    ],
)
def test_each_way_to_use_a_private_name_is_seen(source):
    tree = ast.parse(source)
    assert list(foreign_names(tree, set(defined_names(tree))))
