"""Start-up's checks of the installed vLLM, and that they cover all that the plugin uses."""

import ast
import dataclasses
import inspect
import logging
import os
import re
import subprocess
import sys
from array import array
from collections import Counter, OrderedDict
from pathlib import Path

import pytest
import torch
import vllm
from configs import offload
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, SupportsHMA
from vllm.v1 import kv_cache_interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler

import kvrelay
from kvrelay.vllm import _releases
from kvrelay.vllm._connector import Connector
from kvrelay.vllm._harness import layers as model
from kvrelay.vllm._harness import planning
from kvrelay.vllm._harness.engine import text
from kvrelay.vllm._internals import probes
from kvrelay.vllm._internals.relied_on import ALWAYS, SINCE
from kvrelay.vllm._log import logger

PLUGIN = Path(kvrelay.__file__).parent / "vllm"
SOURCES = {
    path.relative_to(PLUGIN): ast.parse(path.read_text())
    for path in PLUGIN.rglob("*.py")
    if not {"_harness", "_conform", "__main__.py"} & {*path.relative_to(PLUGIN).parts}
}
NOT_PROBED = {
    "only older releases have them, and those no longer change": """
        disable_eagle_block_drop kv_cache_spec layer_names model_version non_causal
        skip_reading_prefix_cache state_alignment tensorizer_config_dict""",
    "some models' layers have them, and importing those takes seconds": """
        do_kv_cache_update is_draft_layer n_groups norm num_spec uses_shuffled_layout""",
    "without them, the weights count as changed at each reset": "get_draft_model get_model",
    "they are not vLLM's": """
        __tensor_flatten__ default default_factory digest f_back f_globals f_locals hexdigest
        info warning itemsize cuda_stream origin to_dict parameters st_ctime_ns st_ino st_size
        fileno read fullmatch search argval opname co_names kind empty VAR_KEYWORD VAR_POSITIONAL
        labels from_bytes map put_nowait start wait set""",
}


def probed():
    """The dotted path of each module, class and name in the tables."""
    for table in (ALWAYS, *SINCE.values()):
        for place, entries in table.items():
            yield "vllm." + place.partition(":")[0]
            yield (path := "vllm." + place.replace(":", "."))
            yield from (f"{path}.{entry.partition('(')[0]}" for entry in entries.split())


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((it.name, it.asname or it.name.split(".")[0]) for it in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{it.name}", it.asname or it.name) for it in node.names)


def from_vllm(tree):
    return {path for path, _ in imports_of(tree) if path.split(".")[0] == "vllm"}


def attributes_of(tree):
    """The names that the code reads or sets on anything but itself and others' modules."""
    others = {name for path, name in imports_of(tree) if path.split(".")[0] != "vllm"}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                root = re.fullmatch(r"(\w+)[\w.]*", ast.unparse(owner))
                if not (root and (root[0] == "self" or root[1] in others)):
                    yield name
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(value=name), *_]
            ):
                yield name


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(body=body):
                yield from (it.name for it in body if isinstance(it, ast.FunctionDef))
                yield from (it.target.id for it in body if isinstance(it, ast.AnnAssign))
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def unprobed(trees):
    """The imports from vLLM that the tables lack, and the attributes that may be vLLM's."""
    paths = set(probed())
    shared = (
        *PLUGIN.parent.glob("_*.py"),
        PLUGIN.parent / "_native.pyi",
        *PLUGIN.parent.glob("engine/*.py"),
    )
    ours = [ast.parse(path.read_text()) for path in shared]
    kinds = (type, str, bytes, list, set, Counter, OrderedDict, array, range, Path, torch.Tensor)
    known = {
        *(path.rpartition(".")[2] for path in paths),
        *(name for tree in (*SOURCES.values(), *ours) for name in defined_in(tree)),
        *(name for kind in kinds for name in dir(kind)),
        *" ".join(NOT_PROBED.values()).split(),
    }
    imports = {path for tree in trees for path in from_vllm(tree)} - paths
    names = {name for tree in trees for name in attributes_of(tree)} - known
    return imports | {name for name in names if not name.startswith("__")}


def test_the_installed_vllm_passes():
    assert probes.failures() == []


def test_only_internals_imports_from_vllm():
    assert {path.parts[0] for path, tree in SOURCES.items() if from_vllm(tree)} == {"_internals"}


def test_each_name_that_the_plugin_uses_is_probed():
    names = sorted(unprobed(SOURCES.values()))
    assert not names, f"add {names} to _internals/relied_on.py, or to NOT_PROBED with the reason"


def test_an_unprobed_name_is_noticed():
    code = """
from vllm.v1.core.kv_cache_utils import get_block_hash, get_group_id
def read(request):
    return request.cache_salt, request.arrival_time, getattr(request, "priority", 0)
"""
    expected = {"vllm.v1.core.kv_cache_utils.get_group_id", "arrival_time", "priority"}
    assert unprobed([ast.parse(code)]) == expected


def test_each_hook_that_the_plugin_overrides_is_probed():
    """vLLM would silently stop calling a hook that it had renamed."""
    names = {path.rpartition(".")[2] for path in probed() if ".v1.base." in path}
    hooks = {name for name in vars(Connector) if not name.startswith("_")}
    assert hooks - names == set()
    if _releases.release() == "{}.{}".format(*_releases.NEWEST):
        assert hooks <= {*dir(KVConnectorBase_V1), *dir(SupportsHMA)}


def without_a_function(patch):
    patch.delattr(kv_cache_utils, "get_block_hash")


def without_a_class(patch):
    patch.delattr(kv_cache_interface, "MambaSpec")


def without_a_module(patch):
    patch.setitem(sys.modules, "vllm.multimodal.hasher", None)


def without_a_hook(patch):
    patch.delattr(KVConnectorBase_V1, "has_pending_push_work")


def without_a_field(patch):
    for name, member in list(vars(Scheduler).items()):
        code = inspect.unwrap(member).__code__ if inspect.isfunction(member) else None
        if code and "grammar_compile_error_reqs" in code.co_names:
            patch.setattr(Scheduler, name, lambda *_: None)


def with_another_argument_for_a_hook(patch):
    patch.setattr(KVConnectorBase_V1, "wait_for_save", lambda self, layer=None: None)


def with_another_required_argument(patch):
    patch.setattr(BlockPool, "touch", lambda self, blocks, owner: None)


def a_later_release_without_what_older_ones_lack(patch):
    patch.setattr(vllm, "__version__", "0.99.0")
    patch.delattr(kv_cache_utils, "generate_lookahead_block_hash_extra_keys", raising=False)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (without_a_function, "vllm.v1.core.kv_cache_utils.get_block_hash is missing"),
        (without_a_class, "vllm.v1.kv_cache_interface.MambaSpec is missing"),
        (without_a_module, "vllm.multimodal.hasher cannot be imported"),
        (without_a_hook, "KVConnectorBase_V1.has_pending_push_work is missing"),
        (without_a_field, "Scheduler.grammar_compile_error_reqs is missing"),
        (with_another_argument_for_a_hook, "wait_for_save takes (layer), and kvrelay expects ()"),
        (with_another_required_argument, "BlockPool.touch takes (blocks, owner)"),
        (
            a_later_release_without_what_older_ones_lack,
            "lookahead_block_hash_extra_keys is missing",
        ),
    ],
)
def test_a_changed_internal_is_refused_by_name(monkeypatch, change, named):
    change(monkeypatch)
    with pytest.raises(kvrelay.Error, match=re.escape(named)):
        _releases.check()


def test_an_engine_does_not_start_without_an_internal(start, monkeypatch):
    without_a_hook(monkeypatch)
    with pytest.raises(kvrelay.Error, match=r"cannot run in vLLM .*has_pending_push_work"):
        start(model.FULL, offload())


def test_an_optional_argument_for_a_function_that_the_plugin_calls_is_no_change(monkeypatch):
    monkeypatch.setattr(BlockPool, "touch", lambda self, blocks, owner=None: None)
    assert probes.failures() == []


@pytest.fixture
def warnings():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)


@pytest.mark.parametrize("is_later", [False, True])
def test_a_later_release_starts_with_one_warning(start, monkeypatch, warnings, is_later):
    if is_later:
        monkeypatch.setattr(_releases, "NEWEST", (0, 30))
    for _ in range(2):
        engine = start(model.FULL, offload(weights_version="1"), tp=2)
        assert engine.serve(text(100)).sources == (100, 0, 0)
    assert len(warnings) == is_later
    assert all(f"this is {vllm.__version__}" in it and "conform" in it for it in warnings)


@pytest.mark.parametrize(
    ("command", "status"),
    [(["-c", "import kvrelay.vllm"], 1), (["-m", "kvrelay.vllm", "conform", "config.json"], 2)],
)
def test_an_older_release_gets_our_message(tmp_path, command, status):
    """This `vllm` has no other name, so importing any would fail first."""
    (tmp_path / "vllm.py").write_text("__version__ = '0.30.2'")
    (tmp_path / "config.json").write_text('{"kv_connector": "TcpConnector"}')
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{PLUGIN.parents[1]}"}
    run = subprocess.run(
        [sys.executable, *command], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert run.returncode == status
    assert "and this is 0.30.2. Upgrade vLLM" in run.stderr.splitlines()[-1]


@dataclasses.dataclass(frozen=True)
class LaterAttention(model.Attention):
    """A layer of a later vLLM, whose spec has one more field."""

    rotation: int = 0

    def config(self, place, block_size, caching):
        cache = super().config(place, block_size, caching)
        spec = planning.spec_of(cache)
        given = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
        later = LaterSpec(**given, rotation=self.rotation)
        return later if spec is cache else dataclasses.replace(cache, spec=later)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterSpec(kv_cache_interface.AttentionSpec):
    rotation: int = 0


@pytest.mark.skipif(not planning.LAYERS_NAME_MANAGERS, reason="this vLLM goes by a spec's class")
def test_an_unknown_field_of_a_spec_is_refused_by_name_unless_it_is_at_its_default(start):
    assert start((LaterAttention(),), offload()).serve(text(100)).sources == (100, 0, 0)
    with pytest.raises(kvrelay.Error, match=r"unknown cache setting LaterSpec\.rotation = 3"):
        start((LaterAttention(rotation=3),), offload())
