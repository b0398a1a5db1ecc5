"""The points that a sweep tries, and who else may choose them.

spaces          grids, and random samples
asking          keeps workers busy with the points of a search that learns
  studies         an Optuna study chooses
  tuners          a KerasTuner oracle chooses
joblib_backend  scikit-learn's searches, or any other loop of joblib's, on a `Pool`
population      models that evolve
"""

from manyfit.search.spaces import grid, log_uniform, sample, uniform

__all__ = ["grid", "log_uniform", "register_joblib", "sample", "uniform"]


def register_joblib() -> None:
    """Make `joblib.parallel_config("manyfit")` run tasks on workers that are pinned to devices.

    That call also takes `devices`, `per_gpu` and `gpus_per_task` as `Pool` does, or a warm `pool`.
    """
    import joblib

    if not hasattr(joblib.parallel.ParallelBackendBase, "submit"):
        raise ImportError(f"joblib {joblib.__version__} is too old. Run `pip install -U joblib`.")
    from manyfit.search.joblib_backend import Backend

    joblib.register_parallel_backend("manyfit", Backend)
