"""Keras's and the frameworks' global state: the caller's arrives, and no task's passes on."""

import pytest


@pytest.mark.every_backend
@pytest.mark.old_stack
@pytest.mark.soak
def test_tasks_start_from_the_callers_keras_state_and_never_from_each_others(run_script):
    run_script(
        """
        import warnings
        warnings.simplefilter("error", RuntimeWarning)
        import keras, numpy as np, manyfit
        import zoo  # It sets an epsilon, which the script then overrides.
        if keras.__version__ < "3":
            from tensorflow import keras
        K = keras.backend

        @keras.utils.register_keras_serializable("mine")
        class Twice(keras.layers.Layer):
            def call(self, x):
                return 2 * x

        config = keras.layers.serialize(Twice())

        def look():
            dense = keras.layers.Dense(1)
            return K.backend(), K.floatx(), K.epsilon(), dense.dtype_policy.name, dense.name

        def weights():
            model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
            return model.get_weights()[0].sum()

        def meddle():
            keras.utils.set_random_seed(1)
            K.set_floatx("float16")
            keras.mixed_precision.set_global_policy("mixed_bfloat16")
            keras.layers.Dense(1)

        K.set_epsilon(0.25)
        K.set_floatx("float64")
        keras.mixed_precision.set_global_policy("mixed_float16")
        with manyfit.Pool(1) as pool:
            pool.apply(zoo.nothing)
            assert pool.apply(look) == (K.backend(), "float64", 0.25, "mixed_float16", "dense")

            K.set_floatx("float32")
            keras.mixed_precision.set_global_policy("float32")
            draws = []
            for _ in range(2):
                pool.apply(meddle)
                assert pool.apply(look) == (K.backend(), "float32", 0.25, "float32", "dense")
                draws.append(pool.apply(lambda: (weights(), np.random.rand())))
            assert all(a != b for a, b in zip(*draws)), draws

            # The task never names the class: only the registry can bring it.
            revive = lambda: keras.layers.serialize(keras.layers.deserialize(config))
            assert pool.apply(revive) == config

            # A module that only the worker imports sets its setting once, for all tasks.
            for _ in range(2):
                found = pool.apply(lambda: __import__("late") and K.image_data_format())
                assert found == "channels_first"

            # Each task gets the caller's module-level model, and a copy of its own.
            zoo.BASE.set_weights([np.full((1, 1), 5.0)])
            assert pool.map(zoo.double_base, range(3), chunksize=1) == [10.0] * 3
            assert pool.map(lambda _: zoo.double_base(0), range(2), chunksize=1) == [10.0] * 2
            payload = manyfit.serialization.serialize(zoo.double_base)
            assert [payload.open()(0), payload.open()(0), zoo.BASE.get_weights()[0]] == [10, 10, 5]
        """,
        zoo="""
        import keras
        keras.backend.set_epsilon(0.5)
        BASE = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
        def nothing():
            pass
        def _base():
            return BASE
        def double_base(_):
            _base().set_weights([2 * _base().get_weights()[0]])
            return _base().get_weights()[0].item()
        """,
        late="import keras\nkeras.backend.set_image_data_format('channels_first')",
    )


FRAMEWORKS = {
    "jax": (
        "import jax",
        "jax.config.update('jax_default_matmul_precision', 'highest')",
        "jax.config.jax_default_matmul_precision",
        "jax.config.update('jax_default_matmul_precision', 'bfloat16')",
    ),
    "tensorflow": (
        "import tensorflow as tf",
        "tf.config.run_functions_eagerly(True); tf.random.set_seed(3); "
        "tf.config.set_soft_device_placement(False); tf.config.optimizer.set_jit(True)",
        "tf.config.functions_run_eagerly(), tf.compat.v1.get_seed(0), "
        "tf.config.get_soft_device_placement(), tf.config.optimizer.get_jit()",
        "tf.config.run_functions_eagerly(False); tf.random.set_seed(4)",
    ),
    "torch": (
        "import torch",
        "torch.use_deterministic_algorithms(True); torch.manual_seed(3)",
        "torch.are_deterministic_algorithms_enabled(), torch.initial_seed()",
        "torch.use_deterministic_algorithms(False)",
    ),
}


@pytest.mark.every_backend
@pytest.mark.old_stack
@pytest.mark.soak
def test_a_frameworks_settings_and_the_initializers_hold_for_every_task(run_script):
    import keras

    imports, choose, look, meddle = FRAMEWORKS[keras.backend.backend()]
    run_script(f"""
        import warnings
        import keras, manyfit
        {imports}
        {choose}

        DISTRIBUTED = keras.backend.backend() == "jax"
        def distribute():
            if DISTRIBUTED:
                keras.distribution.set_distribution(keras.distribution.DataParallel())
        distribute()  # The caller's is named in a warning, and the initializer's holds.

        def prepare():
            global BASE
            distribute()
            keras.backend.set_epsilon(0.25)
            BASE = keras.layers.Dense(1)

        def look():
            return {look}

        def task():
            found = look(), keras.backend.epsilon(), BASE.name, keras.layers.Dense(1).name
            assert not DISTRIBUTED or keras.distribution.distribution() is not None
            {meddle}
            return found

        with warnings.catch_warnings(record=True) as caught, manyfit.Pool(1, prepare) as pool:
            for _ in range(2):
                found = pool.apply(task)
                assert found == (look(), 0.25, "dense", "dense_1"), found
        texts = [str(w.message).split(":")[0] for w in caught if w.category is RuntimeWarning]
        lack = "Workers lack the caller's keras setting `distribution.set_distribution`"
        assert texts == [lack] * DISTRIBUTED, texts
        """)


@pytest.mark.parametrize(
    ("ours", "theirs", "widest"),
    [
        ("jax", "tensorflow", "int64"),
        pytest.param("tensorflow", "jax", "int32", marks=pytest.mark.soak),
    ],
)
def test_a_task_on_another_backend_keeps_that_backends_defaults(run_script, ours, theirs, widest):
    run_script(
        f"""
        import os, warnings
        warnings.simplefilter("error", RuntimeWarning)
        import keras, manyfit

        def widest_integer():
            os.environ["KERAS_BACKEND"] = "{theirs}"
            import keras
            return keras.backend.backend(), keras.backend.result_type("int64", "int64")

        with manyfit.Pool(1) as pool:
            assert pool.apply(widest_integer) == ("{theirs}", "{widest}")
        """,
        backend=ours,
    )


def test_pytorchs_old_and_new_precision_switches_arrive_and_are_taken_back(run_script):
    run_script(
        """
        import operator, warnings
        import torch, manyfit
        warnings.simplefilter("error", RuntimeWarning)

        NEW = ["", "cudnn.", "cuda.matmul.", "cudnn.conv.", "cudnn.rnn.", "mkldnn.matmul."]
        SWITCHES = [f"backends.{part}fp32_precision" for part in NEW]
        SWITCHES += ["backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32"]

        def look():
            found = []
            readers = [lambda torch: torch.get_float32_matmul_precision()]
            for read in [*readers, *map(operator.attrgetter, SWITCHES)]:
                try:
                    found.append(read(torch))
                except (RuntimeError, AttributeError):  # It is ambiguous, or PyTorch is older.
                    found.append(None)
            return found

        def check():
            assert pool.apply(look) == look(), (pool.apply(look), look())

        with manyfit.Pool(1) as pool:
            if hasattr(torch.backends, "fp32_precision"):
                torch.backends.cuda.matmul.fp32_precision = "tf32"
                check()
                torch.backends.cuda.matmul.fp32_precision = "none"
                check()
                torch.backends.fp32_precision = "ieee"
                check()
                torch.backends.fp32_precision = "none"
            check()
            pool.apply(lambda: torch.set_float32_matmul_precision("medium"))
            check()
            torch.backends.cudnn.allow_tf32 = False
            check()
            torch.set_float32_matmul_precision("medium")
            check()
            torch.backends.cuda.matmul.allow_tf32 = True
            check()
            torch.backends.cudnn.allow_tf32 = True
            torch.set_float32_matmul_precision("highest")
            check()
        """
    )
