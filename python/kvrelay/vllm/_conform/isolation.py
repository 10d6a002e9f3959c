"""Makes a production config safe to run beside the engines that use it.

A malformed value is left as it is, so that start-up refuses it with its own message. A handoff's
addresses are the exception: they are replaced unread, so that no live port is ever used.
"""

import copy
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvrelay
from kvrelay import Error
from kvrelay.vllm._config import HANDOFFS as _HANDOFFS
from kvrelay.vllm._conform import stand_in
from kvrelay.vllm._keys import EXTRA

Json = dict[str, Any]

MODULE_KEY, MODULE = "kv_connector_module_path", "kvrelay.vllm"
HANDOFFS = (*_HANDOFFS, "NixlPullConnector")
TIERS = ("OffloadingConnector", "SimpleCPUOffloadConnector", "StoreConnector")
_MOST_DEPTH = 16
# A busy machine must not turn a hit into a timeout.
_PATIENCE_S = 60


@dataclass(frozen=True)
class Node:
    """One connector in a config."""

    path: str
    """Its place, such as `connectors[1].connectors[0]`. It is empty for the outermost."""
    config: Json
    is_ours: bool
    is_stack: bool
    """It is the outermost of some of kvrelay's, so its extra config has the drivers' keys."""

    @property
    def kind(self) -> Any:
        return self.config.get("kv_connector")

    @property
    def extra(self) -> Json:
        extra = self.config.get(EXTRA)
        return extra if isinstance(extra, dict) else {}

    @property
    def children(self) -> list[Any]:
        children = self.extra.get("connectors") if self.is_multi else None
        return children if isinstance(children, list) else []

    @property
    def is_multi(self) -> bool:
        return self.kind == "MultiConnector" and (self.is_ours or not self.config.get(MODULE_KEY))

    def __str__(self) -> str:
        return f"{self.kind} at {self.path}" if self.path else str(self.kind)


def nodes(config: Json, path: str = "", within_ours: bool = False) -> Iterator[Node]:
    if path.count(".") > _MOST_DEPTH:
        raise Error("its MultiConnectors are nested too deep")
    is_stack = not within_ours and config.get(MODULE_KEY) == MODULE
    node = Node(path, config, within_ours or is_stack, is_stack)
    yield node
    for index, child in enumerate(node.children):
        place = f"{path}.connectors[{index}]".removeprefix(".")
        # vLLM reads the children before kvrelay does, and fails on these without naming them.
        if not (isinstance(child, dict) and isinstance(child.get("kv_connector"), str)):
            raise Error(f"{place}: it must be an object with a connector's name in `kv_connector`")
        yield from nodes(child, place, node.is_ours)


def without(config: Json, unwanted: list[Node]) -> None:
    """Removes connectors from a config, and then each MultiConnector that has lost all children."""
    gone = {id(node.config) for node in unwanted}
    for node in reversed(list(nodes(config))):
        if node.children:
            node.children[:] = [child for child in node.children if id(child) not in gone]
            if not node.children:
                gone.add(id(node.config))


def with_role(config: Json, role: str) -> Json:
    """The config of a prefiller or a decoder. A handoff that is `kv_both` stays so."""
    config = copy.deepcopy(config)
    for node in nodes(config):
        if node.config.get("kv_role") in ("kv_producer", "kv_consumer"):
            node.config["kv_role"] = role
    return config


class Isolated:
    """A copy of a config that shares no port, file or key with the original.

    `cleanup` gets the folders that the copy's stores use.
    """

    def __init__(self, config: Json, live_stores: bool, cleanup: ExitStack) -> None:
        self.config = copy.deepcopy(config)
        self.folders: list[Path] = []
        self.uses_servers = False
        self.left_out: list[tuple[str, str]] = []
        """Each part of the original that the copy lacks, and the reason."""
        self._live_stores = live_stores
        self._cleanup = cleanup
        vendors = []
        for node in list(nodes(self.config)):
            if node.is_ours and node.config.get(EXTRA) is None:
                node.config[EXTRA] = {}
            if node.is_stack:
                _isolate_stack(node.extra)
            if node.is_multi:
                continue
            if not node.is_ours:
                self._replace_sibling(node)
            elif node.kind in HANDOFFS:
                _isolate_handoff(node.extra)
            elif node.kind in TIERS:
                self._isolate_tier(node)
            elif node.kind in kvrelay.connectors():
                vendors.append(node)
                self._leave_out(
                    node, "a vendor's ports and data are unknown here. Use `kvrelay conform`"
                )
        without(self.config, vendors)
        if self.config.get("enable_kv_checksum") is True:
            del self.config["enable_kv_checksum"]
            self.left_out.append(("enable_kv_checksum", "vLLM's checksums need a GPU"))

    def _leave_out(self, node: Node, reason: str) -> None:
        self.left_out.append((str(node), reason))

    def _replace_sibling(self, node: Node) -> None:
        node.config[MODULE_KEY] = stand_in.__name__
        self._leave_out(node, "it is not kvrelay's, so a connector without KV takes its place")

    def _isolate_tier(self, node: Node) -> None:
        tiers = node.extra.get("secondary_tiers")
        for keys in [node.extra, *(tiers if isinstance(tiers, list) else ())]:
            for key in ("url", "root_dir", "disk_path"):
                if isinstance(keys, dict) and isinstance(place := keys.get(key), str) and place:
                    keys[key] = self._url_for(node, place) if key == "url" else self._folder(place)

    def _url_for(self, node: Node, url: str) -> str:
        scheme = re.match(r"([a-zA-Z0-9+.-]*)://", url)
        if scheme is None or scheme[1].lower() == "file":
            # The store refuses some of these as mistyped URLs, and no message may show a password.
            if scheme is None and re.search(":|//", url):
                return self._folder_instead(node, "its url may be a mistyped server's")
            if path := url[scheme.end() if scheme else 0 :]:
                return f"file://{self._folder(path)}"
            return url
        if self._live_stores:
            self.uses_servers = True
            return url
        reason = f"its {scheme[1]} server is written to only with --live-stores"
        return self._folder_instead(node, reason)

    def _folder_instead(self, node: Node, reason: str) -> str:
        self._leave_out(node, f"{reason}, so a temporary directory takes its place")
        return f"file://{self._folder(tempfile.gettempdir())}"

    def _folder(self, store: str) -> str:
        """A new folder in a store's directory, whose engines neither count nor delete its files.

        If the directory does not exist, the folder is in the nearest one above that does.
        """
        try:
            path = Path(store).absolute()
            parent = next(it for it in (path, *path.parents) if it.exists())
            folder = tempfile.TemporaryDirectory(prefix="kvrelay-conform-", dir=parent)
        except (OSError, ValueError) as cause:
            raise Error(f"cannot make a folder for the store in `{store}`: {cause}") from cause
        self.folders.append(Path(self._cleanup.enter_context(folder)))
        return folder.name


def _isolate_stack(extra: Json) -> None:
    # The model's name is in every key.
    names = {"model_name": f"kvrelay-conform-{uuid.uuid4().hex}", "weights_version": "none"}
    extra |= {key: name for key, name in names.items() if isinstance(extra.get(key), str | None)}
    for key in ("lookup_timeout_s", "load_timeout_s"):
        seconds = extra.get(key)
        if seconds is None or (type(seconds) in (int, float) and 0 < seconds < _PATIENCE_S):
            extra[key] = _PATIENCE_S


def _isolate_handoff(extra: Json) -> None:
    extra |= {"bind_host": "127.0.0.1", "advertised_host": "127.0.0.1", "port": 0}
    for key in ("first_rank_port", "peers"):
        extra.pop(key, None)
