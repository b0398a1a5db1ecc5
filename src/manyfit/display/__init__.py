"""Shows a run while it goes, and afterwards as a report.

choice          `watching`, which chooses between `lines` for a log and the `live` display
run_state       what the live display knows of the run; `view` makes tables of that
terminal        draws the tables in a terminal, with `patches`; `notebook` draws them in a cell
time_breakdown  where the workers' time went, printed at the end
report/         the HTML page of `manyfit report`
"""

from manyfit.display.choice import watching

__all__ = ["watching"]
