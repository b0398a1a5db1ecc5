"""Every benchmark: `python -m benchmarks`. Each module also runs alone."""

import importlib

#: The sweeps come last, since they take longer than all the rest.
MODULES = (
    *("runs", "asha", "evolution", "clusters", "memory", "large_model", "long_stream", "hdf5"),
    *("images", "pool", "packing", "ensembles", "tuners", "gpu_sweep", "sweeps"),
)

if __name__ == "__main__":
    for name in MODULES:
        importlib.import_module(f"benchmarks.{name}").main()
