"""Runs of any size and shape, made up without training."""

import heapq
import json
import math
import random
from pathlib import Path

from manyfit.runs import Results, Trial, journal, lineage
from manyfit.runs.names import describe
from manyfit.runs.overview import Overview

ERROR = """Traceback (most recent call last):
  File "model.py", line 9, in build
    layer = keras.layers.Dense(units)
ValueError: <b>{}</b> is no shape.
"""
#: Each would be obeyed by a page, a terminal, a spreadsheet or a plot.
MARKUP = ["<b>bold</b>", "</script><!--", "=1+1", "\x1b[2J", "[red]x", "$\\nope$", "x" * 500]


def trial(name, score, **fields):
    defaults = {"params": {}, "status": "completed", "metrics": {"val_loss": score}}
    defaults |= {"seed": 0, "repeat": 0, "directory": Path(name[:20])}
    return Trial(name=name, score=score, **defaults | fields)


def results_of(trials, mode="min"):
    return Results(trials, Path("sweep"), "val_loss", mode)


def trials_at(points, *, epochs=8, folds=1, troubled=0.0):
    """Make trials whose curves depend on the parameters. Some fail, diverge or are pruned."""
    chance, trials = random.Random(0), []
    for point in points:
        title = ",".join(f"{name}={describe(value)}" for name, value in point.items()) or "build"
        floor = 0.2 + sum(map(_cost, point.values())) / max(1, len(point))
        for fold in range(folds):
            fate = chance.choice("fdpp") if chance.random() < troubled else None
            level = math.nan if fate == "d" else floor + chance.gauss(0, 0.01)
            loss = [level + 0.8 * 0.6**e for e in range({"f": 0, "p": 2}.get(fate, epochs))]
            history = {"loss": loss, "val_loss": [v + chance.gauss(0.03, 0.008) for v in loss]}
            history["accuracy"] = [1 / (1 + v / 2) for v in loss]
            history["val_accuracy"] = [1 / (1 + v / 2) for v in history["val_loss"]]
            metrics = {name: values[-1] for name, values in history.items() if values}
            trials.append(
                trial(
                    title + f",fold={fold}" * (folds > 1),
                    metrics.get("val_loss"),
                    params=point,
                    point=title,
                    fold=fold if folds > 1 else None,
                    status={"f": "failed", "p": "stopped"}.get(fate, "completed"),
                    stop_reason="pruned" if fate == "p" else None,
                    error=ERROR.format(len(trials) % 2) if fate == "f" else None,
                    history=history if loss else {},
                    metrics=metrics,
                )
            )
    return trials


def overview_of(trials, folder, devices=("gpu:0", "gpu:0", "gpu:1", "gpu:1")):
    """Return a run whose journal has a worker on each of `devices` take the next trial."""
    chance, began, events = random.Random(0), 1.7e9, []

    def note(event, time, **fields):
        events.append({"event": event, "time": time, **fields})

    note("call", began, host="host", pid=1)
    free = [(began + 4 + worker / 4, worker) for worker in range(len(devices))]
    for now, n in free:
        note("worker", now, worker=n, device=devices[n], seconds=3.8)
    for each in trials:
        now, n = heapq.heappop(free)
        end = now + 1 + len(each.history.get("loss", ())) * chance.uniform(1, 2)
        note("started", now, trial=each.name, device=devices[n], worker=n, epochs=8)
        note("ended", end, trial=each.name, outcome=each.status)
        heapq.heappush(free, (end, n))
    note("return", max(free)[0], error=None)
    events.sort(key=lambda event: event["time"])
    (folder / journal.FILE).write_text("".join(f"{json.dumps(event)}\n" for event in events))
    return Overview(Results(trials, folder, "val_loss", "min"), journal.read(folder), {})


def evolved(folder, size=8, generations=10):
    """Writes a lineage in which the worst two copy the best two, and returns the members."""
    chance, history = random.Random(0), []
    states = [(1.0, 10 ** chance.uniform(-4, -1), ()) for _ in range(size)]
    for epoch in range(1, generations + 1):
        members = [
            lineage.Individual(
                f"member-{n}", loss * chance.uniform(0.8, 0.9) + _cost(lr) / 3, {"lr": lr}, parents
            )
            for n, (loss, lr, parents) in enumerate(states)
        ]
        history.append(lineage.Generation(epoch, members))
        states = [(member.fitness, member.params["lr"], (n,)) for n, member in enumerate(members)]
        order = sorted(range(size), key=states.__getitem__)
        for loser, winner in zip(order[-2:], order, strict=False):
            states[loser] = (states[winner][0], states[winner][1] * 1.2, (winner,))
    lineage.write(folder, history)
    return [
        trial(
            member.name,
            member.fitness,
            params=member.params,
            history={"val_loss": [generation.members[n].fitness for generation in history]},
            schedule=[(0, {"lr": 0.001}), (3, member.params)],
        )
        for n, member in enumerate(members)
    ]


def _cost(value):
    if isinstance(value, int | float) and value > 0:
        return 0.1 * (math.log10(value) - (-2.5 if value < 1 else 1.9)) ** 2
    return len(str(value)) % 5 / 40
