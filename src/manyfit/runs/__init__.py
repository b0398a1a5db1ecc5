"""What a run leaves behind: trials, their ranking, and the directory that keeps them.

trial      `Trial` and its `details`; `carrying` takes it to another host
framework  imports Keras to load a model, with `deferred_imports`
averaging  joins models into one; `judging` scores a mean of their outputs
results    `Results`, with `ranking`, `direction`, `summary`, `table` and `plot`
directory  the run directory, which holds `records`, `checkpoint`, `attachments`, `lineage`, `logs`
clearing   empties that directory
source     a builder as text
files      atomic writes; `encoding` has the JSON, and `spool` holds a large file's bytes
progress   the events of a run; `journal` stores them, and `overview` joins that with the results
names      the names of trials and folders; `text` has other words for people
"""

from manyfit.runs.directory import RunDirectory, open_run
from manyfit.runs.results import Results
from manyfit.runs.trial import Trial

__all__ = ["Results", "RunDirectory", "Trial", "open_run"]
