"""Starting, watching and ending real processes."""

import socket
import subprocess
import time

import psutil

from benchmarks.harness import COMMAND, flags

# The command, writing a part every 50 ms, so that kills land among the writes.
HURRIED = [
    COMMAND[0],
    "-c",
    "import vqa_pipe.pipeline.extraction.parts as t, vqa_pipe.cli as c; t._PART_SECONDS = (0.05,) * 2; c.main()",
]


def start_and_wait_for_a_part(options, out):
    before = len(list(out.glob("parts-*/*/zarr.json")))
    process = subprocess.Popen([*HURRIED, "extract", *flags(**options, out=out)], stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(list(out.glob("parts-*/*/zarr.json"))) > before or process.poll() is not None, 180)
    assert process.returncode is None, process.communicate()[1]
    return process, psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    assert processes
    _, alive = psutil.wait_procs(processes, timeout=3)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def listening(processes):
    sockets = [socket for process in processes for socket in process.net_connections("tcp")]
    return {tuple(socket.laddr) for socket in sockets if socket.status == psutil.CONN_LISTEN}
