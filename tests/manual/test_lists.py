"""The manual's lists against the code."""

import ast
import re
from pathlib import Path

import manyfit

DOCS = Path(__file__).parents[2] / "docs"


def found_in(page, pattern):
    return re.findall(pattern, (DOCS / page).read_text(), re.MULTILINE)


def test_each_listed_message_is_one_that_the_code_has():
    texts = [
        node.value
        for file in Path(manyfit.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    listed = found_in("errors.md", r"^\| `([^`]+)`")
    assert listed
    assert [message for message in listed if not any(message in text for text in texts)] == []


def test_the_reference_has_every_public_name():
    promised = set(found_in("../tests/interface.txt", r"^(?!manyfit )(\w+)"))
    assert set(found_in("reference.md", r"^::: manyfit\.(?:\w+\.)*(\w+)")) == promised


def test_the_manual_names_every_public_attribute_argument_and_option():
    interface = (DOCS.parent / "tests" / "interface.txt").read_text()
    without_values = re.sub(r"\{.*\}|'\w*'|: \w+$|\*\*\w+", "", interface, flags=re.MULTILINE)
    word = r"(?<![\w-])-*[A-Za-z][\w-]*"
    manual = " ".join(file.read_text(encoding="utf-8") for file in DOCS.rglob("*.md"))
    missing = set(re.findall(word, without_values)) - set(re.findall(word, manual))
    assert missing <= {"callback", "error_callback", "func", "kwds", "chunksize"}  # Python's own.
