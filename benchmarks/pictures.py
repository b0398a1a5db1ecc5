"""The README's pictures, from a real sweep: `python -m benchmarks.pictures`.

It needs Chromium, Fashion-MNIST and pyte, which plays the terminal.
"""

from __future__ import annotations

import html
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pyte

import manyfit
from benchmarks.models import mlp
from benchmarks.suite import MLPS

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"
COLUMNS, LINES = 100, 40
#: The live table, once it has ended and running trials. The tallest one is kept.
MOMENT = re.compile(r"^trial .*best so far.*ended.*running.*?so far", re.DOTALL | re.MULTILINE)
STYLE = "margin:0; padding:16px; background:#1b1e23; color:#dfe3e8; font:15px/20px monospace"


def sweep(directory: str) -> None:
    x, y, validation = MLPS.load()
    manyfit.fit(
        lambda units, lr: mlp(lr, widths=(units,)),
        x,
        y,
        params=manyfit.grid(units=[32, 128], lr=[0.0001, 0.0003, 0.001, 0.003]),
        epochs=10,
        batch_size=128,
        validation_data=validation,
        directory=directory,
    )


def terminal_during_sweep(directory: Path) -> list[str]:
    screen, kept = pyte.Screen(COLUMNS, LINES), []
    stream, (ours, theirs) = pyte.ByteStream(screen), os.openpty()
    command = [sys.executable, "-m", "benchmarks.pictures", directory]
    size = {"COLUMNS": str(COLUMNS), "LINES": str(LINES), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=theirs, env=os.environ | size) as process:
        os.close(theirs)
        while data := _read(ours):
            stream.feed(data)
            if table := MOMENT.search("\n".join(line.rstrip() for line in screen.display)):
                kept = max(table[0].splitlines(), kept, key=len)
    if process.returncode or not kept:
        raise SystemExit("The sweep failed, or never showed ended trials beside running ones.")
    return kept


def _read(terminal: int) -> bytes:
    try:
        return os.read(terminal, 1 << 16)
    except OSError:  # Linux's way to say that the other end is closed.
        return b""


def photograph(page: Path, width: int, height: int) -> None:
    command = [
        *(sys.executable, "-m", "benchmarks.offline", "chromium", "--headless", "--disable-gpu"),
        "--no-sandbox",  # The wrapper's namespace makes any user root.
        *("--hide-scrollbars", f"--window-size={width},{height}"),
        *(f"--screenshot={PICTURES / page.stem}.png", page.as_uri()),
    ]
    subprocess.run(command, check=True, capture_output=True)


def main() -> None:
    PICTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        run, table, report = (Path(folder, name) for name in ("sweep", "table.html", "report.html"))
        lines = terminal_during_sweep(run)
        text = html.escape("\n".join(lines))
        table.write_text(f'<body style="{STYLE}"><div style="white-space:pre">{text}</div>')
        photograph(table, 9 * COLUMNS + 32, 20 * len(lines) + 32)
        subprocess.run([sys.executable, "-m", "manyfit", "report", run, "-o", report], check=True)
        photograph(report, 1200, 1000)


if __name__ == "__main__":
    sweep(sys.argv[1]) if sys.argv[1:] else main()
