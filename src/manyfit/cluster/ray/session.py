"""Connects this process to Ray: as the script has, to `RAY_ADDRESS`, or to one of its own."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import shutil
import site
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from manyfit.cluster.ray.patches import MULTI_NODE, UV_RUNTIME_ENV
from manyfit.system.patching import Patch

#: Seconds. A head on the cluster's own network answers far sooner.
_CONNECT_TIMEOUT = 5.0
# HTTP/2's preface with no settings. A server of it, as Ray's head is, answers with its own.
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
_SETTINGS_FRAME = b"\4"
# Only the agents' packets pass through the store, and a local Ray has no use even for those.
_OBJECT_STORE_BYTES = 128 * 2**20
_QUIETLY: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}

_lock = threading.Lock()


def session() -> Any:
    """Return the module `ray`, connected until the process ends."""
    import ray

    with _lock:
        address = os.environ.get("RAY_ADDRESS") or "local"
        if ray.util.client.ray.is_connected() or ("://" in address and not ray.is_initialized()):
            raise ValueError(
                "manyfit does not run through Ray Client (ray://). Run the script on a node of the "
                "cluster, as `ray job submit` does."
            )
        if ray.is_initialized():
            pass
        elif address == "local":
            _start_own(ray)
        else:
            _join(ray, address)
    return ray


def _join(ray: Any, address: str) -> None:
    try:
        # Ray resolves the address: "auto" may be a dead cluster, and "localhost" another address.
        _check_reachable(ray._private.services.canonicalize_bootstrap_address(address))
        with _turned_off(UV_RUNTIME_ENV):
            ray.init(address=address, **_QUIETLY)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). It takes the HOST:PORT "
            "that `ray start --head` prints. Without it, manyfit starts a Ray on this machine."
        ) from None


def _check_reachable(address: str) -> None:
    """Raise soon if no Ray listens at the address. Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT) as link:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return
        link.sendall(_HTTP2_PREFACE)
        with link.makefile("rb") as answer:
            if answer.read(4)[3:] != _SETTINGS_FRAME:
                raise ConnectionError("something else listens there, perhaps the dashboard")


def _start_own(ray: Any) -> None:
    """Start a Ray that listens on the loopback, needs a secret, and contacts nobody."""
    # Whatever its settings say, Ray asks the clouds' metadata addresses who it is, unless it finds
    # this file in its home folder.
    home = Path(tempfile.mkdtemp(prefix="manyfit-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    for_ray = {
        **dict.fromkeys(("HOME", "USERPROFILE"), str(home)),
        "PYTHONUSERBASE": site.getuserbase(),
        "VIRTUAL_ENV": "",  # If the temporary folder lies in it, Ray's start never ends.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps to the loopback.
    }
    if "RAY_AUTH_MODE" not in os.environ:
        # These variables stay set, since this process shows the secret whenever it connects.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
    with _variables(for_ray), _turned_off(UV_RUNTIME_ENV, MULTI_NODE):
        ray._config.initialize("")  # Ray has read its variables when it was imported.
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _node_ip_address="127.0.0.1",
            **_QUIETLY,
        )


@contextlib.contextmanager
def _turned_off(*constants: Patch) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for constant in constants:
            with contextlib.suppress(AttributeError):  # A later Ray may have dropped it.
                stack.enter_context(constant.applied(lambda _: False))
        yield


@contextlib.contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
