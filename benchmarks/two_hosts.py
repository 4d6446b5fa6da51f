"""Runs a job on two hosts that are network namespaces of this machine, joined only by a link that `tc` slows."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence

from costmodels.errors import InputError

_ADDRESSES = ("10.0.0.1", "10.0.0.2")  # which exist only inside the namespaces
_NETWORK = "10.0.0.0/24"
_LINK = "link0"
_BURST_BYTES = 2**16  # that pass at full speed after a pause
_PROGRAMS = "ip", "tc", "taskset"
_ADVICE = (
    "A slowed link needs Linux, iproute2, util-linux and root. Without them, leave out --links, or start the benchmark "
    "with torchrun on two machines."
)


def _command(*words: str) -> None:
    try:
        subprocess.run(words, check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        raise InputError(f"`{' '.join(words)}` failed: {error.stderr.strip().rstrip('.')}. {_ADVICE}") from None


@contextlib.contextmanager
def _namespaces(bytes_a_second: float) -> Iterator[list[str]]:
    names = [f"autosolve-{os.getpid()}-{index}" for index in range(len(_ADDRESSES))]
    with contextlib.ExitStack() as stack:
        # Namespaces outlive their process, so one that is told to end must first delete them.
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: sys.exit(128 + caught)))
        for name in names:
            _command("ip", "netns", "add", name)
            stack.callback(_command, "ip", "netns", "delete", name)
        _command("ip", "link", "add", _LINK, "netns", names[0], "type", "veth", "peer", _LINK, "netns", names[1])
        for name, address in zip(names, _ADDRESSES):
            _command("ip", "-n", name, "address", "add", f"{address}/24", "dev", _LINK)
            for device in ("lo", _LINK):
                _command("ip", "-n", name, "link", "set", device, "up")
            # Linux's default, whatever this machine's is: BBR paces short bursts far below the link's rate.
            _command("ip", "-n", name, "route", "replace", _NETWORK, "dev", _LINK, "congctl", "cubic")
            shaping = "tbf", "rate", f"{8 * bytes_a_second:.0f}bit", "burst", str(2 * _BURST_BYTES), "latency", "100ms"
            _command("tc", "-n", name, "qdisc", "add", "dev", _LINK, "root", *shaping)
        yield names


def run_on_two_hosts(module: str, arguments: Sequence[str], bytes_a_second: float) -> None:
    """Runs a module as a job of one CPU rank on each host.

    Each host has cores of its own. Otherwise Linux wakes a receiver on its sender's core, and one waits for the other.
    """
    if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
        raise InputError(f"The PATH lacks {', '.join(missing)}. {_ADVICE}")
    cores = sorted(os.sched_getaffinity(0))
    common = {"MASTER_ADDR": _ADDRESSES[0], "MASTER_PORT": "29500", "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": _LINK}
    common |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with _namespaces(bytes_a_second) as names, contextlib.ExitStack() as stack:
        ranks = []
        for rank, name in enumerate(names):
            variables = os.environ | common | {"RANK": str(rank), "GROUP_RANK": str(rank)}
            own = ",".join(map(str, cores[rank :: len(names)] or cores))
            command = ["ip", "netns", "exec", name, "taskset", "-c", own, sys.executable, "-m", module, *arguments]
            ranks.append(stack.enter_context(subprocess.Popen(command, env=variables)))
            stack.callback(ranks[-1].kill)
        _wait_for(ranks, module)


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]], module: str) -> None:
    """Raises as soon as any rank fails, since the other would wait for it for half an hour."""
    while (statuses := [process.poll() for process in ranks]) != [0] * len(ranks):
        for rank, status in enumerate(statuses):
            if status:
                raise ChildProcessError(f"Rank {rank} of {module} ended with status {status}.")
        time.sleep(0.2)
