"""What counts as a change of a builder, and what does not."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import manyfit
from manyfit.training.inspection.fingerprints import Fingerprinter
from manyfit.training.inspection.fingerprints.steering import steers

pytestmark = pytest.mark.old_stack

SCRIPT = '''
import argparse, dataclasses, enum, functools, logging, pathlib, re, threading
import keras, numpy as np

args = argparse.Namespace(units=8, epochs=1)
config = {"rate": 0.1, "name": "first"}
whole = {"gain": 1}
log, lock, built = logging.getLogger("a"), threading.Lock(), []
HERE = pathlib.Path(__file__).parent / "weights.h5"
TABLE, WORDS = np.arange(3), {"one", "two", "three"}

class Kind(enum.Enum):
    WIDE = 1

@dataclasses.dataclass
class Settings:
    depth: int = 2

class Scale(keras.layers.Layer):
    """Doubles."""

    def call(self, x):
        return 2 * x

@functools.lru_cache
def helper(gain=1):
    return gain + 3

keras.utils.set_random_seed(0)
trunk = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "relu")])
schedules = keras.optimizers.schedules
schedule = getattr(schedules, "learning_rate_schedule", schedules).ExponentialDecay(0.5, 10, 0.9)

class Job:
    def __init__(self):
        self.momentum, self.results = 0.7, None

    def optimizer(self):
        return keras.optimizers.SGD(schedule, self.momentum)

    def build(self):
        """Makes a model."""
        # A comment.
        log.info("%s", (lock, HERE, TABLE, WORDS, Kind.WIDE, Settings(), re.compile("a+")))
        built.append(1)
        widths = [args.units * n for n in range(helper(**whole))]
        self.model = keras.Sequential([trunk, Scale(), *map(keras.layers.Dense, widths)])
        self.model.add(keras.layers.Dropout(config["rate"]))
        self.model.compile(self.optimizer(), "mse")
        return self.model

build = Job().build
'''


def fingerprint(source, file="/project/script.py"):
    namespace = {"__name__": "__main__", "__file__": file}
    exec(compile(source, file, "exec", dont_inherit=True), namespace)
    fingerprinter = Fingerprinter()
    found = fingerprinter.of(namespace["build"])
    assert not fingerprinter.is_incomplete
    return found


def edited(old, new):
    assert SCRIPT.count(old) == 1
    return fingerprint(SCRIPT.replace(old, new))


@pytest.fixture(scope="module")
def original():
    return fingerprint(SCRIPT)


def test_a_cell_that_runs_again_or_a_script_that_has_moved_is_no_change(original):
    assert fingerprint("\n\n" + SCRIPT, "/elsewhere/other.py") == original


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# A comment.", "# Another,\n\n        # and longer."),
        ("Makes a model.", "Returns one."),
        ('"""Doubles."""', ""),
        ('(self.optimizer(), "mse")', '(\n self.optimizer(),\n "mse",\n)'),
        ("epochs=1", "epochs=20"),
        ('"first"', '"second"'),
        ("0.7, None", "0.7, [1]"),
        ("Lock(), []", "Lock(), [1, 1]"),
    ],
)
def test_what_the_builder_does_not_depend_on_is_no_change(original, old, new):
    assert edited(old, new) == original


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"mse"', '"mae"'),
        ("units=8", "units=8.0"),
        ('"rate": 0.1', '"rate": 0.2'),
        ('"gain": 1', '"gain": 2'),
        ("gain + 3", "gain - 3"),
        ("2 * x", "3 * x"),
        ("0.7, None", "0.8, None"),
        ("optimizers.SGD", "optimizers.Adam"),
        ("0.5, 10", "0.5, 11"),
        ("seed(0)", "seed(1)"),
        ('"relu"', '"tanh"'),
        ("arange(3)", "arange(1, 4)"),
        ('"three"', '"four"'),
        ("WIDE = 1", "WIDE = 2"),
        ("int = 2", "int = 3"),
        ("weights.h5", "others.h5"),
    ],
)
def test_all_that_it_reaches_is_a_change(original, old, new):
    assert edited(old, new) != original


@pytest.mark.parametrize(
    "use",
    [
        "lambda: vars(it)",
        "lambda: it.twice",
        "lambda: it.through_a_method()",
        "lambda: it.through_super()",
        "lambda: it.computed",
        "lambda: (lambda: it.value)()",
        "lambda: eval('it.value')",
        "(lambda held: lambda: [held.value for _ in 'a'])(it)",
        "it.through_super",
        "it.in_a_closure",
    ],
)
def test_an_attribute_that_is_read_indirectly_counts(use):
    source = f"""
class Base:
    def through_super(self):
        return self.value
class Thing(Base):
    twice = property(lambda self: 2 * self.value)
    def __getattr__(self, name):
        if name != "computed":
            raise AttributeError(name)
        return self.value
    def through_a_method(self):
        return self.through_a_method() if self.other else self.value
    def through_super(self):
        return self.other or super().through_super()
    def in_a_closure(self):
        return lambda: self.value
it = Thing()
it.other, it.value = 0, VALUE
build = {use}
"""
    assert fingerprint(source.replace("VALUE", "1")) != fingerprint(source.replace("VALUE", "2"))


def function(body, **variables):
    namespace = {"__name__": "__main__", "os": os, "keras": keras, **variables}
    exec("def f(self, k, logs):\n " + body.replace("\n", "\n "), namespace)
    return namespace["f"]


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("print(k, file=open(IT, 'a'))", "nothing"),
        ("print(k, file=open(IT, 'a'))\nreturn open(IT).read()", "change"),
        ("return open(IT, 'rb')", "change"),
        ("if k == IT: raise KeyError", "doubt"),
        ("if IT and k > 1:\n print(k)\n os.kill(os.getpid(), 9)\nreturn k", "doubt"),
        ("if k or IT: os._exit(1)", "doubt"),
        ("if k == IT: raise KeyError\nreturn IT", "change"),
        ("if IT: k *= 2\nif k > 9: raise KeyError", "change"),
        ("if IT: self.add(k)\nos._exit(0)", "change"),
        ("if IT: return k\nraise KeyError", "change"),
        ("k = 1 if IT else 2\nif k: raise KeyError", "change"),
    ],
)
def test_a_variable_counts_by_how_it_is_used(body, outcome):
    fingerprinters = {value: Fingerprinter() for value in "ab"}
    one, other = (
        fingerprinter.of(function(body, IT=value))
        for value, fingerprinter in fingerprinters.items()
    )
    is_doubted = fingerprinters["a"].guards != fingerprinters["b"].guards
    assert ("change" if one != other else "doubt" if is_doubted else "nothing") == outcome


def test_the_id_of_the_calling_process_is_no_change(monkeypatch):
    def in_process(number, body):
        monkeypatch.setattr(os, "getpid", lambda: number)
        return Fingerprinter().of(function(body, IT=number))

    assert in_process(16, "os.kill(IT, 9)") == in_process(32, "os.kill(IT, 9)")
    assert in_process(16, "return IT") != in_process(32, "return IT")


@pytest.mark.parametrize(
    ("body", "acts"),
    [
        ("print(logs['loss'], self.model.optimizer.learning_rate)", False),
        ("self.lr = k\nself.count += 1\nself.seen[k] = logs", False),
        ("return [keras.callbacks.CSVLogger(k)]", False),
        ("self.model.stop_training = True", True),
        ("self.model.optimizer.learning_rate *= 0.5", True),
        ("self.model.optimizer.learning_rate.assign(k)", True),
        ("for layer in self.model.layers: layer.trainable = False", True),
        ("logs['f1'] = k", True),
        ("logs.update(f1=k)", True),
        ("return [keras.callbacks.EarlyStopping()]", True),
    ],
)
def test_callbacks_that_act_are_told_from_those_that_watch(body, acts):
    hook = function(body)
    own = type("Own", (keras.callbacks.Callback,), {"on_epoch_end": hook, "__module__": "__main__"})
    forms = hook, own(), keras.callbacks.LambdaCallback(on_epoch_end=hook)
    assert [steers(form) for form in forms] == [acts] * 3


@pytest.mark.soak
def test_a_new_process_is_no_change(original):
    Path("script.py").write_text(
        f"{SCRIPT}\nfrom {Fingerprinter.__module__} import Fingerprinter\n"
        "print(Fingerprinter().of(build))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "script.py"], env=environment, text=True)
    assert printed.strip() == original


def test_a_move_inside_manyfit_is_no_change(monkeypatch):
    before = Fingerprinter().of(manyfit.SkipTrial)
    monkeypatch.setattr(manyfit.SkipTrial, "__module__", "manyfit.training.spec.plan")
    assert Fingerprinter().of(manyfit.SkipTrial) == before
