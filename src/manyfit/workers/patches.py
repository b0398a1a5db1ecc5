"""What a worker replaces in Python and in the frameworks, by the module that applies it."""

from manyfit.system.patching import Patch

# pin

ENVIRON_CLASS = Patch("os:environ.__class__", "A task must not change its worker's GPUs or limit.")
PUTENV = Patch("os:putenv", "A task must not change its worker's GPUs or limit.")
TF_DEVICE = Patch(
    "tensorflow:device",
    "A task may name a GPU by the caller's number, which its worker does not have.",
    requires=("tensorflow",),
)
TF_V1_DEVICE = Patch("tensorflow:compat.v1.device", TF_DEVICE.reason, requires=("tensorflow",))

# memory_limits

TF_GPU_OPTIONS = Patch(
    "tensorflow.python.eager.context:Context._compute_gpu_options",
    "The public way to limit memory would make a task's `set_memory_growth` raise.",
    requires=("tensorflow",),
)
TF_SESSION = Patch(
    "tensorflow.python.client.session:BaseSession.__init__",
    "A session with a config of its own, as an estimator's, does not ask the eager context.",
    requires=("tensorflow",),
)
TORCH_MEMORY_FRACTION = Patch(
    "torch.cuda:set_per_process_memory_fraction",
    "A task must not raise its worker's memory limit.",
    requires=("torch",),
)
TORCH_MEMORY_FRACTION_AT_ITS_SOURCE = Patch(
    "torch.cuda.memory:set_per_process_memory_fraction",
    TORCH_MEMORY_FRACTION.reason,
    requires=("torch",),
)

# gpu_check

TF_VARIABLE = Patch(
    "tensorflow.python.ops.resource_variable_ops:BaseResourceVariable.__init__",
    "A trainable variable is the first sign that a task trains with TensorFlow.",
    requires=("tensorflow",),
)
TF_START = Patch(
    "tensorflow.python.eager.context:Context.ensure_initialized",
    "It runs before TensorFlow's first operation, when the task has configured its devices.",
    requires=("tensorflow",),
)
JAX_BACKENDS = Patch(
    "jax._src.xla_bridge:backends",
    "It starts JAX's devices for the first operation, when the task has configured them.",
    requires=("jax",),
)
TORCH_PARAMETER = Patch(
    "torch.nn:Parameter.__new__",
    "A parameter is the first sign that a task trains with PyTorch.",
    requires=("torch",),
)

# repairs

TF_DISTRIBUTED_ITERATOR = Patch(
    "tensorflow.python.data.ops.multi_device_iterator_ops:OwnedMultiDeviceIterator.__init__",
    "A strategy's iterator can crash or hang the process if it is dropped before its end.",
    requires=("tensorflow",),
)

# nesting

FORKING_PICKLER = Patch(
    "multiprocessing.reduction:ForkingPickler.__init__",
    "A spawned child would find the script's definitions by running it, and has no script.",
)

# device_queue

PROXY_CALL = Patch(
    "multiprocessing.managers:BaseProxy._callmethod",
    "A replacement worker's initializer would wait for ever for an item from an empty queue.",
)
MULTIPROCESS_PROXY_CALL = Patch("multiprocess.managers:BaseProxy._callmethod", PROXY_CALL.reason)

# output_marks

SHOW_WARNING = Patch("warnings:showwarning", "The caller sums up the warnings of a run's trials.")
