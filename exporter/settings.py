"""The sidecar's settings. The flags of ``kvgauge serve`` give their defaults and their meaning."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yarl import URL


@dataclass(frozen=True)
class UpstreamSettings:
    """The ``--upstream``, ``--events`` and ``--discovery`` flags of ``kvgauge serve``."""

    upstream: Sequence[tuple[str, URL]]
    upstream_timeout: float
    upstream_interval: float
    upstream_max_size: int
    upstream_token_file: Sequence[tuple[str, Path]]
    upstream_ca_file: Sequence[tuple[str, Path]]
    events: Sequence[tuple[str, str]]
    events_bind: Sequence[tuple[str, str]]
    events_replay: Sequence[tuple[str, str]]
    events_max_blocks: int
    events_inspect_tokens: bool
    discovery_file: Path | None
    discovery_kubernetes_selector: str | None
    discovery_kubernetes_namespace: Sequence[str]
    discovery_kubernetes_port: int | str
    discovery_interval: float

    def check(self) -> None:
        """Raises ``ValueError`` if a flag names a missing upstream, names one twice, or lacks its partner."""
        if self.discovery_kubernetes_namespace and not self.discovery_kubernetes_selector:
            raise ValueError("--discovery.kubernetes.namespace needs --discovery.kubernetes.selector, such as app=vllm")
        names = [name for name, _ in self.upstream]
        for flag, pairs, repeatable in (
            ("--upstream", self.upstream, False),
            ("--upstream.token-file", self.upstream_token_file, False),
            ("--upstream.ca-file", self.upstream_ca_file, False),
            ("--events", self.events, True),
            ("--events.bind", self.events_bind, True),
            ("--events.replay", self.events_replay, True),
        ):
            for name, times in Counter(name for name, _ in pairs).items():
                if name not in names:
                    raise ValueError(f"{flag} names {name!r}, but there is no --upstream {name}=URL")
                if times > 1 and not repeatable:
                    raise ValueError(f"{flag} names {name!r} twice; give each upstream a name of its own")


@dataclass(frozen=True)
class Settings(UpstreamSettings):
    """All flags of ``kvgauge serve``."""

    web_listen_address: Sequence[str]
    web_telemetry_path: str
    web_config_file: Path | None
    web_shutdown_wait: float
    push_listen_address: str
    push_ttl: float
    push_expect: Sequence[str]
    push_max_sources: int
    push_max_body_size: int
    push_token_file: Path | None
    collector_layers: bool
    collector_nvml: bool
