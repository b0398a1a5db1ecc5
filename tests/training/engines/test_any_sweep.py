"""Generated sweeps whose trials have work in common, or nearly: each one matches the oracle."""

import functools
import random

import keras
import numpy as np
import pytest
from keras import layers, optimizers

import kit
from kit import X, Y

BASE = {"width": 9, "rate": 0.25, "lr": 0.05, "epochs": 2, "unused": 0}
BASE |= {"nudge": 0.0, "inner_rate": 0.0, "thawed": False}
#: Changes of a point after which it begins as before, and near misses in the head and the backbone.
ALIKE = [{"unused": 1}, {"epochs": 3}]
OTHER_HEADS = [{"width": 10}, {"width": 16}, {"rate": 0.3}, {"lr": 0.051}]
OTHER_BACKBONES = [{"nudge": 0.05}, {"inner_rate": 0.2}, {"thawed": True}]
NORMALIZATIONS = [layers.Identity, layers.LayerNormalization, layers.BatchNormalization]
OPTIMIZERS = [
    lambda lr: optimizers.SGD(lr, momentum=0.5, clipnorm=0.5),
    lambda lr: optimizers.AdamW(lr / 5, epsilon=1e-3, use_ema=True, ema_momentum=0.5),
]
CALLBACKS = [list, lambda: [keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1)]]
ROWS = np.arange(len(X))
FOLDS = [(ROWS[:49], ROWS[49:]), (ROWS[20:], ROWS[:20])]


@pytest.mark.every_backend_in_soak
@pytest.mark.parametrize(
    "seed",
    [pytest.param(n, marks=pytest.mark.soak if n else pytest.mark.oracle) for n in range(6)],
)
@pytest.mark.usefixtures("compiles")
def test_trials_share_only_what_they_have_in_common(seed):
    draw = random.Random(seed)
    normalization, optimizer = draw.choice(NORMALIZATIONS), draw.choice(OPTIMIZERS)
    callbacks, folds = draw.choice(CALLBACKS), FOLDS[: 1 + seed % 2]
    changes = [draw.choice(ALIKE), draw.choice(OTHER_HEADS), OTHER_BACKBONES[seed % 3]]

    def build(width, rate, lr, nudge, inner_rate, thawed, unused):
        inside = [layers.Dense(7, "tanh"), layers.Dropout(inner_rate), layers.Dense(8, "tanh")]
        backbone = keras.Sequential([keras.Input((6,)), *inside])
        inside[0].bias.assign(np.eye(7)[0] * nudge)
        backbone.trainable, inside[2].trainable = False, thawed
        head = [layers.Dense(width, "sigmoid"), normalization(), layers.Dropout(rate)]
        model = keras.Sequential([keras.Input((6,)), backbone, *head, layers.Dense(3, "softmax")])
        model.compile(optimizer(lr), kit.LOSS)
        return model

    points = [BASE, *(BASE | change for change in changes)]
    options = {"batch_size": 16, "tuning": {"steps_to_replay_for_xla": 2}, "seed": seed}
    options |= {"folds": folds} if len(folds) > 1 else {}
    trials = kit.here(build, X, Y, params=points, shuffle=False, callbacks=callbacks(), **options)
    for trial in trials:
        params = dict(trial.params)
        wanted = {"epochs": params.pop("epochs"), "batch_size": 16, "callbacks": callbacks()}
        own, others = (ROWS, None) if trial.fold is None else folds[trial.fold]
        if others is not None:
            wanted["validation_data"] = X[others], Y[others]
        alone = functools.partial(build, **params)
        kit.assert_matches(trial, kit.stock(trial, alone, X[own], Y[own], **wanted))
        assert "a frozen part" in trial.engine_reason
    took_over = [points.index(t.params) for t in trials if "shared with trial" in t.engine_reason]
    assert len(took_over) == len(folds)
    assert set(took_over) <= {0, 1}
