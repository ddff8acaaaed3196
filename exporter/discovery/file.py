"""Discovery from a file in Prometheus's ``file_sd`` format."""

import asyncio
import ipaddress
import re
from pathlib import Path
from typing import Any

import msgspec
import yaml
from yarl import URL

from ...common.files import read_text
from ...reports.types import MAX_NAME_LENGTH
from .listing import Discovery, ListedEngine

# The text is compared, and not the file's time, which says nothing when a ConfigMap's links are swapped.
POLL_INTERVAL = 1.0
# A changed file is taken only once it has stayed the same for this long, since half a YAML file can be valid.
SETTLING_TIME = 0.3

_SHAPE = 'write it like [{"targets": ["10.0.0.5:8000"]}], or [] for no engine'
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})")
_LABELS = ("source", "events", "events_replay", "__metrics_path__", "__scheme__")


class _TargetGroup(msgspec.Struct, forbid_unknown_fields=True):
    """One entry of the file: some addresses, and the labels that they share."""

    targets: list[str] | None
    labels: dict[str, Any] | None = None


class _LabelLoader(yaml.SafeLoader):
    """Reads labels as Prometheus does. YAML's own types would make 8 of 010, and 750 of 12:30."""


for _type in ("bool", "int", "float", "timestamp", "binary", "value"):
    _LabelLoader.add_constructor(f"tag:yaml.org,2002:{_type}", lambda _, node: node.value)


class FileDiscovery(Discovery):
    """Follows the engines in a file. The constructor raises ``ValueError`` if the file is unusable at the start."""

    def __init__(self, path: Path) -> None:
        super().__init__("file", str(path))
        self._path = path
        self._text: str | None = read_text(path)
        try:
            self._listed(self._parse(self._text))
        except ValueError as error:
            raise ValueError(f"cannot use {path} for --discovery.file: {error}") from None

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            try:
                await self._read_again()
            except ValueError as error:
                self._failed(str(error))

    async def _read_again(self) -> None:
        earlier, self._text = self._text, None  # A file that comes back after a failed read counts as changed.
        text = await asyncio.to_thread(read_text, self._path)
        if text != earlier:
            await asyncio.sleep(SETTLING_TIME)
            if text != await asyncio.to_thread(read_text, self._path):
                return
        self._text = text
        if text != earlier:
            self._listed(await asyncio.to_thread(self._parse, text))

    def _parse(self, text: str) -> list[ListedEngine]:
        is_json = self._path.suffix.lower() == ".json"
        try:
            groups = msgspec.convert(_load(text, is_json), list[_TargetGroup])
        except msgspec.ValidationError as error:
            raise ValueError(f"it is not a list of target groups ({error}); {_SHAPE}") from None
        # Go writes an empty list as null. In YAML, that is more likely a file that was cut off there.
        if not is_json and any(group.targets is None for group in groups):
            raise ValueError("a group has nothing after targets; write targets: [] for none")
        engines = (_engine(address, _labels(group)) for group in groups for address in group.targets or ())
        return list(dict.fromkeys(engines))


def _load(text: str, is_json: bool) -> object:
    if not text.strip():
        raise ValueError("it is empty; write [] for no engine")
    try:
        if is_json:
            return msgspec.json.decode(text)
        return yaml.load(text, _LabelLoader)
    except RecursionError:
        raise ValueError(f"it is nested too deeply; {_SHAPE}") from None
    except msgspec.DecodeError as error:
        raise ValueError(f"it is not whole, valid JSON ({error})") from None
    except yaml.MarkedYAMLError as error:
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"it is not whole, valid YAML ({error.problem}{line})") from None
    except yaml.YAMLError:
        raise ValueError("it has characters that YAML does not allow") from None


def _labels(group: _TargetGroup) -> dict[str, str]:
    """The labels that mean something here. As in Prometheus, an empty label is no label."""
    labels = {name: value for name in _LABELS if (value := (group.labels or {}).get(name)) not in (None, "")}
    for name, value in labels.items():
        if type(value) not in (str, int):
            raise ValueError(f"the label {name} must be text; put its value in quotes")
    return {name: str(value) for name, value in labels.items()}


def _engine(address: str, labels: dict[str, str]) -> ListedEngine:
    address = address.strip()
    if not (found := _ADDRESS.fullmatch(address)) or not 0 < int(found[2]) < 65536:
        shown = address.rpartition("@")[2][:80]  # What comes before may be a password.
        raise ValueError(f"the target {shown!r} is not HOST:PORT; write it like 10.0.0.5:8000 or [fd00::5]:8000")
    if (scheme := labels.get("__scheme__", "http").lower()) not in ("http", "https"):
        raise ValueError(f"the __scheme__ of {address} must be http or https")
    if len(source := labels.get("source", address)) > MAX_NAME_LENGTH:
        raise ValueError(f"the source of {address} has over {MAX_NAME_LENGTH} characters; shorten it")
    if re.search("[\ud800-\udfff]", source):  # An escape can write these, but UTF-8 cannot.
        raise ValueError(f"the source of {address} has half of a surrogate pair; write the character itself")
    try:
        if address.startswith("["):
            ipaddress.IPv6Address(found[1][1:-1])
        url = URL(f"{scheme}://{address}/{labels.get('__metrics_path__', '/metrics').removeprefix('/')}")
    except ValueError:
        raise ValueError(f"the target {address!r} does not have a valid host") from None
    return ListedEngine(source, url, *(_endpoint(name, labels.get(name), found[1]) for name in _LABELS[1:3]))


def _endpoint(label: str, text: str | None, own_host: str) -> str | None:
    """A label's ZeroMQ endpoint. A bare port or a wildcard stands for the target's own host."""
    if text is None or re.fullmatch(r"ipc://.+", text):
        return text
    address = re.sub(r"^(?:\*:|0\.0\.0\.0:|\[::\]:|(?=[0-9]+$))", f"{own_host}:", text.removeprefix("tcp://"))
    if not (found := _ADDRESS.fullmatch(address)) or not 0 < int(found[2]) < 65536:
        raise ValueError(f"the label {label} is {text[:80]!r}; write a port, or an endpoint like tcp://10.0.0.5:5557")
    return f"tcp://{address}"
