"""Discovery of running pods, through the Kubernetes API. It needs only ``list`` and ``watch`` on pods."""

import asyncio
import contextlib
import os
import ssl
from collections.abc import Sequence
from typing import Any

import yaml
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig, SingleConfig
from lightkube.resources.core_v1 import Pod
from yarl import URL

from ...reports.types import MAX_NAME_LENGTH
from .listing import Discovery, ListedEngine

# A watch that says nothing for this long cannot be told from a dead connection, so the pods are listed again.
LONGEST_SILENCE = 60.0
FIRST_RETRY_WAIT = 1.0
MAX_RETRY_WAIT = 10.0
PODS_IN_A_PAGE = 250
_GONE = 410
_UNKNOWN_FORM = "the API server's answer has an unknown form ({}); check its address, and any proxy in front of it"
_STATUS_FIXES = {
    400: "check --discovery.kubernetes.selector",
    401: "check the service account's token, or the kubeconfig's user",
    403: "grant list and watch on pods in that namespace",
}


def pod_discoveries(selector: str, namespaces: Sequence[str], port: int | str) -> list[Discovery]:
    """One discovery for each namespace. Raises ``ValueError`` if there is no usable way to reach a cluster."""
    own_namespace = _connect().namespace.strip()
    return [PodDiscovery(selector, namespace, port) for namespace in dict.fromkeys(namespaces or [own_namespace])]


class PodDiscovery(Discovery):
    """Follows the running pods of one namespace that match a label selector."""

    def __init__(self, selector: str, namespace: str, port: int | str) -> None:
        super().__init__("kubernetes", f"namespace {namespace}")
        self._port = port
        # The client sends a key without a value as it stands, so the API server parses the user's own selector.
        self._query: dict[str, Any] = {
            "namespace": namespace,
            "labels": {selector: None},
            "fields": {"status.phase": "Running"},
        }
        self._pods: dict[str, ListedEngine | str | None] = {}

    async def run(self) -> None:
        wait = FIRST_RETRY_WAIT
        while True:
            try:
                # A new client reads the token and the certificates again, and shares no connection that may be dead.
                async with contextlib.AsyncExitStack() as stack:
                    client = await asyncio.to_thread(_connect)
                    stack.push_async_callback(client.close)
                    try:
                        await self._follow(client)
                    except ValueError as error:
                        raise ValueError(_UNKNOWN_FORM.format(str(error)[:300])) from None
                wait = FIRST_RETRY_WAIT
            except Exception as error:
                wait = min(2 * wait, MAX_RETRY_WAIT) if self.problem else FIRST_RETRY_WAIT
                self._failed(_explain(error))
            await asyncio.sleep(wait)

    async def _follow(self, client: AsyncClient) -> None:
        """List the pods, and watch them until they must be listed again. The client resumes a watch that ends."""
        listing = client.list(Pod, chunk_size=PODS_IN_A_PAGE, **self._query)
        self._pods = {_source(pod): self._engine(pod) async for pod in listing}
        self._publish()
        changes = client.watch(Pod, resource_version=listing.resourceVersion, **self._query)
        try:
            async with asyncio.timeout(LONGEST_SILENCE) as silence:
                async for change, pod in changes:
                    silence.reschedule(asyncio.get_running_loop().time() + LONGEST_SILENCE)
                    if change == "DELETED":
                        self._pods.pop(_source(pod), None)
                    else:
                        self._pods[_source(pod)] = self._engine(pod)
                    self._publish()
        except TimeoutError:
            return
        except Exception as error:
            if _status(error) != _GONE:  # That only means that the API server has forgotten where we were.
                raise

    def _publish(self) -> None:
        found = self._pods.values()
        engines = [each for each in found if isinstance(each, ListedEngine)]
        self._listed(engines, [each for each in found if isinstance(each, str)])

    def _engine(self, pod: Pod) -> ListedEngine | str | None:
        """A pod's engine, or why it cannot be followed. A pod that has no address yet has neither."""
        if not (pod.metadata and pod.spec and pod.status and pod.status.podIP):
            return None
        source, port = _source(pod), self._port
        if isinstance(port, str):
            containers = (*(pod.spec.initContainers or ()), *pod.spec.containers)
            numbers = {each.name: each.containerPort for container in containers for each in container.ports or ()}
            if port not in numbers:
                return f"The pod {source} has no port named {port}: check --discovery.kubernetes.port and the selector."
            if not 0 < (port := numbers[port]) < 65536:
                return f"The pod {source} has a containerPort outside 1 to 65535: mend its port named {self._port}."
        if len(source) > MAX_NAME_LENGTH:
            return f"The pod {source} cannot be a source: with its namespace, it has over {MAX_NAME_LENGTH} characters."
        url = URL.build(scheme="http", host=pod.status.podIP, port=port, path="/metrics")
        return ListedEngine(source, url, uid=pod.metadata.uid)


def _source(pod: Pod) -> str:
    assert pod.metadata is not None
    return f"{pod.metadata.namespace}/{pod.metadata.name}"


def _connect() -> AsyncClient:
    """A client for the cluster that KUBECONFIG names, else the one that we run in, else that of ~/.kube/config."""
    try:
        return AsyncClient(_config())
    except (ConfigError, OSError) as error:
        cause = "one of its certificates or keys is unusable" if isinstance(error, ssl.SSLError) else str(error)
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError):
        cause = "the kubeconfig is malformed or incomplete"  # The error itself may quote a credential.
    raise ValueError(
        f"there is no usable Kubernetes configuration ({cause}); "
        "run in a pod that mounts its service account's token, or set KUBECONFIG to one file"
    )


def _config() -> SingleConfig | None:
    path = os.environ.get("KUBECONFIG")
    return (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error. A refused watch raises the HTTP client's own error, which has the response."""
    if isinstance(error, ApiError):
        return error.status.code
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(error: Exception) -> str:
    if status := _status(error):
        said = f" ({str(error)[:300]})" if isinstance(error, ApiError) else ""
        return "; ".join(filter(None, (f"the API server answers HTTP {status}{said}", _STATUS_FIXES.get(status))))
    if isinstance(error, ValueError | ConfigError):
        return str(error)
    return f"the API server cannot be read ({str(error) or type(error).__name__})"
