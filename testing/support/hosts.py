"""Two hosts for a test: network namespaces that reach each other and nothing else, with a Ray node on each."""

import contextlib
import functools
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from support.engines import wait_until

ADDRESSES = ("10.77.0.1", "10.77.0.2")
RAY_ADDRESS = f"{ADDRESSES[0]}:6379"
_NAMES = "CONTINUO_TEST_HOSTS"
# No usage reports, and no looking for this machine's outward address: each node is given its own.
_QUIET_RAY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def on_separate_hosts(test):
    """Runs the test again, in a pytest on the first host."""
    if _NAMES in os.environ:
        return test

    @functools.wraps(test)
    def outside(**_):
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        names = [f"continuo-{secrets.token_hex(4)}" for _ in ADDRESSES]
        with contextlib.ExitStack() as stack:
            for name in names:
                _ip("netns", "add", name)
                stack.callback(_ip, "netns", "delete", name)
            _ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "wire", "netns", names[1])
            for name, address in zip(names, ADDRESSES, strict=True):
                _ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
                for device in ("lo", "wire"):
                    _ip("-n", name, "link", "set", device, "up")
            this = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
            command = ["ip", "netns", "exec", names[0], sys.executable, "-m", "pytest", "-m", "", "--tb=short", this]
            environment = os.environ | _QUIET_RAY | {_NAMES: ",".join(names)}
            environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-9000:]

    return outside


class RayNode(contextlib.AbstractContextManager):
    """A Ray node. The first is the head. Leaving the block kills the node and all that it has started."""

    def __init__(self, index, cpus):
        self._folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        command = [sys.executable, "-m", "support.ray_node", ADDRESSES[index], RAY_ADDRESS, str(cpus), self._folder]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
        self._process = psutil.Popen([*on_host(index), *command], env=environment, stdin=subprocess.PIPE)
        wait_until(lambda: (self._folder / "ready").exists() or self._process.poll() is not None, 90)
        assert self._process.poll() is None

    def kill(self):
        if self._process.poll() is None:
            for process in [*self._process.children(recursive=True), self._process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)


def on_host(index):
    return ["ip", "netns", "exec", os.environ[_NAMES].split(",")[index]]
