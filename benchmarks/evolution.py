"""Evolution against Ray Tune and random search: `python -m benchmarks.evolution [--help]`.

Each way is timed as a whole process. It leaves the weights of its winner, whose accuracies are
computed here, in the same manner for all.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.evolution_ways import Job
from benchmarks.races import report, timed, verdict
from benchmarks.workloads import read_idx
from manyfit.runs import lineage
from manyfit.system.process.usage import usable_cores

PEERS = ("ray", "ray-resident")
METHODS = ("esgd", "random")
TARGET = 4.0
MOST_BETWEEN = 0.1
ACCURACY_TOLERANCE = 0.005


class Outcome(NamedTuple):
    seconds: float
    validation: float
    test: float
    #: The share of the generations after the first in which the busiest worker did not train.
    between: float | None


def main(
    seeds: int = 3,
    backend: str = "jax",
    peers: Sequence[str] = PEERS,
    methods: Sequence[str] = METHODS,
    members: int = 8,
    generations: int = 10,
    rows: int = 40_000,
) -> None:
    print(f"\n{members} MLPs, {generations} generations of an epoch on {rows} rows, on {backend}")
    measured: dict[str, list[Outcome]] = {way: [] for way in ("pbt", *peers, *methods)}
    for seed in range(seeds):
        # In turns, so that a slow spell of the machine falls on all of them.
        for way, outcomes in measured.items():
            with tempfile.TemporaryDirectory() as folder:
                job = Job(members, generations, rows, seed, usable_cores(), folder)
                outcomes.append(_race(way, job, backend))
                remark = f"  ({job.remark.read_text()})" if way in PEERS else ""
            print(f"  seed {seed}, {way + ':':<14}{_text(outcomes[-1:])}{remark}", flush=True)

    print("PBT against Ray Tune's, by validation accuracy (medians)")
    runs = {way: [(o.seconds, o.validation) for o in measured[way]] for way in ("pbt", *peers)}
    report({"manyfit": runs.pop("pbt"), **runs}, dict.fromkeys(peers, TARGET), ACCURACY_TOLERANCE)
    if shares := [o.between for o in measured["pbt"] if o.between is not None]:
        share = statistics.median(shares)
        target = f"[target under {MOST_BETWEEN:.0%}: {verdict(share < MOST_BETWEEN)}]"
        print(f"  between generations: {share:.1%}  {target}")
    print(f"The methods, with {members * generations} epochs of training each (means)")
    for way in ("pbt", *methods):
        print(f"  {way:<14}{_text(measured[way])}", flush=True)


def _race(way: str, job: Job, backend: str) -> Outcome:
    command = ["benchmarks.evolution_ways", way, json.dumps(dataclasses.asdict(job))]
    if way in PEERS:
        command = ["benchmarks.offline", sys.executable, "-m", *command]
    seconds, claimed = timed(command[0], command[1:], backend)
    with np.load(job.winner) as file:
        weights = list(file.values())
    validation = _accuracy(weights, *job.load()[2])
    if abs(validation - claimed) > 0.002:
        raise SystemExit(f"{way} claims {claimed:.4f}, and its winner has {validation:.4f}.")
    images = read_idx("t10k-images-idx3-ubyte.gz", header=16).reshape(-1, 784)
    test = _accuracy(weights, images / np.float32(255), read_idx("t10k-labels-idx1-ubyte.gz", 8))
    later = lineage.read(job.directory)[1:]  # The first waits for the workers to start.
    training, whole = sum(g.training_seconds for g in later), sum(g.seconds for g in later)
    return Outcome(seconds, validation, test, 1 - training / whole if later else None)


def _accuracy(weights: list[Any], x: Any, y: Any) -> float:
    hidden, hidden_bias, output, output_bias = weights
    scores = np.maximum(x @ hidden + hidden_bias, 0) @ output + output_bias
    return float(np.mean(scores.argmax(axis=1) == y))


def _text(outcomes: Sequence[Outcome]) -> str:
    seconds, validation, test, between = zip(*outcomes, strict=True)
    text = f"{np.mean(seconds):6.1f} s  validation {np.mean(validation):.4f}"
    text += f"  test {np.mean(test):.4f}"
    text += f" ({min(test):.4f} to {max(test):.4f})" * (len(test) > 1)
    return text if None in between else f"{text}  between generations {np.mean(between):.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--seeds", type=int, help="each draws other members")
    parser.add_argument("--backend", choices=("jax", "tensorflow", "torch"))
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, help="to set beside PBT")
    parser.add_argument("--members", type=int)
    parser.add_argument("--generations", type=int)
    parser.add_argument("--rows", type=int, help="to train on; a fifth as many validate")
    main(**vars(parser.parse_args()))
