"""The worker's end of a session with its caller."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from manyfit.serialization import serialize
from manyfit.workers.messages import Say

if TYPE_CHECKING:
    from manyfit.workers.channel import Channel


class Port:
    """Sends and receives objects, until the `serve` function that was given the port returns."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sending = threading.Lock()

    def send(self, obj: object) -> None:
        message = Say(payloads=[serialize(obj, share_large=False)])
        with self._sending:
            self._channel.send(message)

    def receive(self) -> Any:
        """Wait for the next object that the caller sends."""
        (payload,) = self._channel.receive().payloads
        return payload.open()

    def poll(self) -> bool:
        """Return whether the caller has sent something that was not yet received."""
        return self._channel.readable()
