"""The journal's spans, laid out in lanes on each device. The time between calls is left out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from manyfit.runs.journal import Journal

# The seconds by which bars may overlap in a lane, since a group is started one trial at a time.
_SLACK = 0.05


def timeline_of(journal: Journal, numbers: Mapping[str, int]) -> dict[str, Any]:
    """Return the run's timeline as JSON. `numbers` has each trial's index in the page."""
    devices: dict[str, list[dict[str, Any]]] = {}
    starts, seconds = [], 0.0
    for call in journal.calls:
        if not call.spans:
            continue
        start = min(call.start, *(span.start for span in call.spans))
        for span in call.spans:
            bar = {
                "trial": numbers.get(span.trial or ""),
                "lane": span.worker,
                "start": round(seconds + span.start - start, 3),
                "end": round(seconds + span.end - start, 3),
                "outcome": span.outcome,
                **({"reason": span.reason} if span.reason else {}),
            }
            for device in span.device.split(","):
                devices.setdefault(device, []).append(dict(bar))
        starts.append(seconds)
        seconds += call.end - start
    names = sorted(devices, key=lambda name: (name.rstrip("0123456789"), len(name), name))
    return {
        "seconds": seconds,
        "breaks": starts[1:],
        "devices": [_device(name, devices[name], seconds) for name in names],
    }


def _device(name: str, bars: list[dict[str, Any]], seconds: float) -> dict[str, Any]:
    """Lay out a device's bars. A worker has a lane, or several if it trains trials side by side."""
    bars.sort(key=lambda bar: (bar["start"], bar["end"]))
    ends: dict[int, list[float]] = {}
    busy = busy_until = 0.0
    for bar in bars:
        own = ends.setdefault(bar["lane"], [])
        slack = min(_SLACK, (bar["end"] - bar["start"]) / 4)
        free = next((n for n, end in enumerate(own) if end <= bar["start"] + slack), len(own))
        own[free : free + 1] = [bar["end"]]
        bar["lane"] = bar["lane"], free
        if bar["outcome"] != "ready":
            busy += max(0.0, bar["end"] - max(bar["start"], busy_until))
            busy_until = max(busy_until, bar["end"])
    lanes = {lane: number for number, lane in enumerate(sorted({bar["lane"] for bar in bars}))}
    for bar in bars:
        bar["lane"] = lanes[bar["lane"]]
    return {"name": name, "lanes": len(lanes), "busy": busy / (seconds or 1), "spans": bars}
