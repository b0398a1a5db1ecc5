"""One half of the corpus. It has two files so that two processes share it."""

import pytest

from corpus import images, oracle, tables

pytestmark = oracle.MARKS


@pytest.mark.parametrize("program", [*images.PROGRAMS, *tables.PROGRAMS])
def test_it_trains_the_model_of_keras_by_a_faster_loop(program, tmp_path, monkeypatch):
    oracle.check(program, tmp_path, monkeypatch)
