import sys
import textwrap

import pytest
from cluster_jobs import OFFLINE, run


@pytest.fixture(scope="session")
def namespaces():
    """Only the kernel's refusal is a reason to skip. A program that is missing fails the tests."""
    apart = ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
    tried = run([*OFFLINE, *apart, "sh", "-c", "ip link add type veth && ip link add type bridge"])
    assert tried.returncode != 127, tried.stderr
    if tried.returncode:
        pytest.skip(f"this machine cannot simulate hosts: {tried.stderr.strip()[-300:]}")


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text("import os, manyfit\n" + textwrap.dedent(text))
        return [sys.executable, tmp_path / "script.py", tmp_path]

    return write
