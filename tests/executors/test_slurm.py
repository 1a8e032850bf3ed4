"""`--cluster` against a real one-node SLURM on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.processes import free_port, listening, start_and_wait_for_a_part, wait_until
from tests.reference import assert_same_stores, run

pytestmark = pytest.mark.slurm
CONFIG = """
kind = "slurm"
jobs = 2
cores = 1
memory = "4GB"
walltime = "00:10:00"
host = "127.0.0.1"
"""


def queue():
    return subprocess.run(["squeue", "--noheader"], capture_output=True, text=True, check=True).stdout


@pytest.fixture(scope="module")
def slurm():
    host = socket.gethostname().partition(".")[0]
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))) or os.geteuid() != 0:
        pytest.skip("needs SLURM and MUNGE (slurm-wlm, munge), and root")
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("SLURM listens on the host name's address, which is not loopback here")
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        folder = Path(name)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={host}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
            AuthInfo=socket={folder}/munge
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/slurmd.pid
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_CPU
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0
            MailProg=/bin/true
            NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
            PartitionName=main Nodes={host} Default=YES State=UP
        """)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        munge = [
            f"--{flag}={folder}/{file}"
            for flag, file in {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}.items()
        ]
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *munge], stderr=subprocess.DEVNULL)]
        try:
            wait_until((folder / "munge").exists)
            daemons += [
                subprocess.Popen([daemon, "-D"], stderr=subprocess.DEVNULL) for daemon in ("slurmctld", "slurmd")
            ]
            wait_until(lambda: b"idle" in subprocess.run(["sinfo"], capture_output=True).stdout)
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.kill()
                daemon.wait()


def test_batch_jobs_are_private_end_with_the_command_and_give_the_local_store(
    slurm, tmp_path, monkeypatch, options, unbroken
):
    monkeypatch.chdir(tmp_path)
    Path("cluster.toml").write_text(CONFIG)
    command, _ = start_and_wait_for_a_part(options | {"cluster": "cluster.toml"}, tmp_path / "s")
    workers = [
        process
        for process in psutil.process_iter(["cmdline"])
        if str(tmp_path) in " ".join(process.info["cmdline"] or ())
    ]
    assert any(word.startswith("tls://") for worker in workers for word in worker.info["cmdline"])
    assert {host for host, _ in listening(workers)} == {"127.0.0.1"}
    command.terminate()
    _, messages = command.communicate(timeout=30)
    assert (command.returncode, "Traceback" in messages) == (3, False), messages
    wait_until(lambda: not queue(), 20)

    status, result, _ = run("extract", **options, out=tmp_path / "s", cluster="cluster.toml")
    assert (status, result["reused"] > 0, result["extracted"] > 0) == (0, True, True)
    assert_same_stores(tmp_path / "s", unbroken)
    wait_until(lambda: not queue(), 20)
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_a_job_that_is_refused_says_why(slurm, tmp_path, options):
    (tmp_path / "cluster.toml").write_text(CONFIG + '[options]\nqueue = "absent"')
    status, result, _ = run("extract", **options, out="s", cluster="cluster.toml", cwd=tmp_path)
    assert (status, (tmp_path / "s").exists()) == (2, False)
    assert "partition" in result["error"]
