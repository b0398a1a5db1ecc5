"""The other half of the corpus, and the share of all of it that is compiled."""

import pytest

from corpus import images, oracle, own_steps, sequences, tables

pytestmark = oracle.MARKS


@pytest.mark.parametrize("program", [*sequences.PROGRAMS, *own_steps.PROGRAMS])
def test_it_trains_the_model_of_keras_by_a_faster_loop(program, tmp_path, monkeypatch):
    oracle.check(program, tmp_path, monkeypatch)


@pytest.mark.parametrize("backend", oracle.ON_THE_STOCK_LOOP)
def test_nine_in_ten_programs_leave_the_stock_loop(backend):
    themes = (images, own_steps, sequences, tables)
    names = {program.__name__ for theme in themes for program in theme.PROGRAMS}
    excused = oracle.ON_THE_STOCK_LOOP[backend].keys()
    assert excused <= names
    assert len(names) >= 24
    assert len(excused) <= len(names) / 10
