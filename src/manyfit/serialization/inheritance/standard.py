"""The settings of the standard library, and of NumPy and its neighbours."""

from __future__ import annotations

import sys
from typing import Any

from manyfit.serialization.inheritance import diagnostics
from manyfit.serialization.inheritance.pickled import Pickled
from manyfit.serialization.inheritance.settings import Library, Setting, accessors, attribute

_PLAIN = (type(None), bool, int, float, str)


def plain_items(options: Any) -> dict[str, object]:
    return {name: value for name, value in options.items() if type(value) in _PLAIN}


def _in_place(name: str) -> Setting:
    def write(module: Any, value: list[str]) -> None:
        getattr(module, name)[:] = value
        sys.path_importer_cache.clear()

    return Setting(name, lambda module: [str(entry) for entry in getattr(module, name)], write)


def _authkey(package: str) -> Library:
    return Library(
        package,
        Setting(
            "authkey",
            lambda module: bytes(module.current_process().authkey),
            lambda module, key: setattr(module.current_process(), "authkey", key),
        ),
    )


def _set_decimal_context(decimal: Any, value: tuple[int, str]) -> None:
    decimal.getcontext().prec, decimal.getcontext().rounding = value


def _pandas_options(pandas: Any) -> dict[str, object]:
    groups = pandas._config.config._global_config
    return {
        f"{group}.{name}": value
        for group in ("mode", "future", "compute", "display")
        for name, value in plain_items(groups.get(group, {})).items()
        if name != "encoding"
    }


def _set_pandas_options(pandas: Any, options: dict[str, object]) -> None:
    for name, value in options.items() - _pandas_options(pandas).items():
        pandas.set_option(name, value)


_plot_style: tuple[object, dict[str, Pickled]] = (None, {})


def _read_plot_style(matplotlib: Any) -> dict[str, Pickled]:
    global _plot_style
    style = dict(dict.items(matplotlib.rcParams))  # Its own methods would choose a backend.
    del style["backend"], style["interactive"]  # A worker has no window or cell to draw in.
    if style != _plot_style[0]:
        _plot_style = (style, {name: Pickled.of(value) for name, value in style.items()})
    return _plot_style[1]


def _write_plot_style(matplotlib: Any, style: dict[str, Pickled]) -> None:
    for name, value in style.items() - _read_plot_style(matplotlib).items():
        matplotlib.rcParams[name] = value.open()


LIBRARIES = (
    Library(
        "sys",
        _in_place("path"),
        _in_place("argv"),
        attribute("dont_write_bytecode"),
        accessors("getrecursionlimit", "setrecursionlimit"),
    ),
    Library("warnings", Setting("filters", diagnostics.read_filters, diagnostics.write_filters)),
    Library("logging", Setting("set-up", diagnostics.read_logging, diagnostics.write_logging)),
    _authkey("multiprocessing"),
    _authkey("multiprocess"),
    Library(
        "locale",
        Setting(
            "setlocale",
            lambda locale: locale.setlocale(locale.LC_ALL),
            lambda locale, value: locale.setlocale(locale.LC_ALL, value),
        ),
    ),
    Library("socket", accessors("getdefaulttimeout", "setdefaulttimeout")),
    Library("_csv", accessors("field_size_limit", "field_size_limit")),
    Library(
        "decimal",
        Setting(
            "context",
            lambda decimal: (decimal.getcontext().prec, decimal.getcontext().rounding),
            _set_decimal_context,
        ),
    ),
    Library(
        "numpy",
        Setting("seterr", lambda np: np.geterr(), lambda np, value: np.seterr(**value)),
        Setting(
            "set_printoptions",
            lambda np: plain_items(np.get_printoptions()),
            lambda np, value: np.set_printoptions(**value),
        ),
    ),
    Library("matplotlib", Setting("rcParams", _read_plot_style, _write_plot_style)),
    Library("pandas", Setting("options", _pandas_options, _set_pandas_options)),
    Library(
        "sklearn",
        Setting(
            "set_config",
            lambda sklearn: plain_items(sklearn.get_config()),
            lambda sklearn, value: sklearn.set_config(**value),
        ),
    ),
)
