"""The page: style, data and scripts in one file, with a policy that lets it load nothing else."""

from __future__ import annotations

import base64
import hashlib
import html
import json
from importlib import resources
from pathlib import Path

from manyfit.display.report.facts import facts_of
from manyfit.runs.overview import Overview

_OPENING = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="manyfit">
"""
_SCRIPTS = ("elements", "charts", "ranking", "curves", "parameters", "lineage", "timeline", "page")


def page_of(overview: Overview) -> str:
    facts = facts_of(overview)
    # Without a `<`, no text can end the element that holds it.
    data = json.dumps(facts, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    style = _asset("page.css")
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    policy = f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}"
    table = overview.results._repr_html_().replace(' style="text-align:left"', "")
    return f"""{_OPENING}<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(facts["name"])} - manyfit</title>
<style>{style}</style>
<main></main>
<noscript><section>{table}<p class="soft">The charts need JavaScript.</p></section></noscript>
<div id="tip" role="tooltip" hidden></div>
<script id="run" type="application/json">{data}</script>
<script>{script}</script>
</html>
"""


def is_report(path: Path) -> bool:
    """Tell whether a file is a report of manyfit's, or what a full disk has left of one."""
    with path.open("rb") as file:
        return _OPENING.encode().startswith(file.read(len(_OPENING)))


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
