"""Narrows a port that a framework has opened on every address of its host.

A socket cannot be bound a second time. But on Linux any user may give their own socket a packet
filter, and one that drops all that is sent to another address comes to the same.
"""

from __future__ import annotations

import ctypes
import os
import socket
import struct
import sys
import warnings

import psutil

_SO_ATTACH_FILTER = 26
# Instructions of classic BPF, and the offset at which it finds a packet's IP header.
_LOAD_BYTE, _LOAD_WORD, _SHIFT_RIGHT, _JUMP_IF_EQUAL, _RETURN = 0x30, 0x20, 0x74, 0x15, 0x06
_IP_HEADER = 2**32 - 2**20
#: By version of IP: where that header has the destination.
_DESTINATION = {4: 16, 6: 24}


def narrow(host: str, port: int) -> None:
    """Make a listening port of this process reachable only at the address `host`."""
    if sys.platform != "linux":
        return
    try:
        _filter(host, port)
    except OSError as error:  # As in a sandbox that stands in for the kernel.
        warnings.warn(
            f"The port {port} stays open on every address of {host}: {error}", stacklevel=1
        )


def _filter(host: str, port: int) -> None:
    family, *_, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    instructions = _only_to(socket.inet_pton(family, str(place[0])))
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    for each in psutil.net_connections("tcp"):
        if each.pid == os.getpid() and each.status == psutil.CONN_LISTEN and port in each.laddr:
            with socket.socket(fileno=os.dup(each.fd)) as own:
                own.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)


def _only_to(address: bytes) -> list[bytes]:
    """Return the instructions of a filter that keeps only the packets to this address."""
    version = 4 if len(address) == 4 else 6
    steps = [(_LOAD_BYTE, _IP_HEADER), (_SHIFT_RIGHT, 4), (_JUMP_IF_EQUAL, version)]
    for index, (word,) in enumerate(struct.iter_unpack("!I", address)):
        offset = _IP_HEADER + _DESTINATION[version] + 4 * index
        steps += [(_LOAD_WORD, offset), (_JUMP_IF_EQUAL, word)]
    steps += [(_RETURN, 2**32 - 1), (_RETURN, 0)]  # The bytes to keep: all, or after a miss none.
    return [
        struct.pack("HBBI", kind, 0, (len(steps) - 2 - n) * (kind == _JUMP_IF_EQUAL), operand)
        for n, (kind, operand) in enumerate(steps)
    ]
