"""What hardware there is, and the environment that pins a process to its share of it.

nvml         what the driver says of each GPU; `holders` names the processes on one
gpus         which GPUs this process sees, and which the user has named
capacity     how many workers a GPU and the host admit, which `mps` can raise
planning     from the user's arguments to one `Placement` per worker
placement    a worker's share; `limits` and `defaults` put it in the frameworks' variables
frameworks   whether a framework can use a GPU, and if not, why
cuda_errors  the errors after which a process cannot use CUDA any more
utilization  how busy the devices are, for the display
"""

from manyfit.devices.gpus import Devices
from manyfit.devices.placement import CONTEXT_BYTES, Placement, failure_of
from manyfit.devices.planning import HostShare, plan

__all__ = ["CONTEXT_BYTES", "Devices", "HostShare", "Placement", "failure_of", "plan"]
