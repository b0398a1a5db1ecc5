"""What Ctrl-C and SIGTERM do in a rank other than the caller. Launchers send them to all ranks."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable

#: Seconds for the caller to save its run. A rank that ended sooner would take the job with it.
_GRACE = 10.0


def leave_to_the_caller(stop_serving: Callable[[], None]) -> None:
    """Ignore Ctrl-C. Upon SIGTERM clear up at once, since SIGKILL follows, but end only later."""
    if threading.current_thread() is not threading.main_thread():
        return

    def on_sigterm(*_: object) -> None:
        stop_serving()
        # By a signal, since MPICH's launcher may overlook an exit.
        timer = threading.Timer(_GRACE, os.kill, [os.getpid(), signal.SIGKILL])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGINT, lambda *_: None)
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, on_sigterm)
