"""The constants of Ray that manyfit turns off while it connects to Ray."""

from manyfit.system.patching import Patch

UV_RUNTIME_ENV = Patch(
    "ray._private.ray_constants:RAY_ENABLE_UV_RUN_RUNTIME_ENV",
    "Under `uv run`, Ray would send the whole working directory, and install it all again.",
)
MULTI_NODE = Patch(
    "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "The Ray that manyfit starts must keep to the loopback, and Ray has read the variable for that "
    "when it was imported.",
)
