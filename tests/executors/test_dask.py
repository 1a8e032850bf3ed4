"""Real `dask scheduler` and `dask worker` processes, on loopback."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import torch
from dask_jobqueue.sge import SGEJob
from distributed import Client

from tests.processes import assert_gone, listening, start_and_wait_for_a_part, wait_until
from tests.reference import assert_same_stores, run
from tests.training.test_own_models import EXAMPLE
from tests.training.test_runs import command as train_command
from tests.training.worlds import SMALL, TINY, world_store
from vqa_pipe.pipeline import InputError, Stopped, extract, open_store, train, verify
from vqa_pipe.pipeline.executors.backlog import Backlog
from vqa_pipe.pipeline.executors.executor import Work
from vqa_pipe.pipeline.executors.launch import read_batch_config
from vqa_pipe.pipeline.executors.place import Place
from vqa_pipe.pipeline.training.planner import Planner
from vqa_pipe.pipeline.training.runs import Run

LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


class Cluster:
    def __init__(self, folder):
        self.file, self.workers = folder / "scheduler.json", []
        self.scheduler = self._start("scheduler", "--port=0")
        self.address = wait_until(
            lambda: (
                self.file.exists()
                and self.file.read_text().endswith("}")
                and json.loads(self.file.read_text())["address"]
            )
        )
        self.client = Client(self.address, set_as_default=False)

    def _start(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK, f"--scheduler-file={self.file}"]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)

    def add_worker(self, *arguments):
        self.workers.append(self._start("worker", "--memory-limit=0", *arguments))

    def close(self):
        self.client.close(timeout=2)
        for process in (*self.workers, self.scheduler):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("dask"))
    cluster.add_worker("--nthreads=1")
    cluster.add_worker("--nthreads=2")
    cluster.client.wait_for_workers(2)
    yield cluster
    cluster.close()


def decoders(cluster):
    children = [child for worker in cluster.workers for child in psutil.Process(worker.pid).children(recursive=True)]
    found = []
    for child in children:
        with suppress(psutil.Error):
            found += [child] * ("media.worker" in " ".join(child.cmdline()))
    return found


@pytest.mark.parametrize("way", ["scheduler", "scheduler_file", "client"])
def test_a_cluster_gives_the_local_store(tmp_path, cluster, options, unbroken, way):
    place = {"scheduler": cluster.address, "scheduler_file": cluster.file, "client": cluster.client}[way]
    assert extract(**options, out=tmp_path, **{way: place}).extracted == 120
    assert_same_stores(tmp_path, unbroken)
    assert len(cluster.client.nthreads()) == 2
    wait_until(lambda: not decoders(cluster), 10)


def test_poison_takes_no_worker_and_no_other_clip(tmp_path, cluster, options):
    shutil.copytree(options["root"], tmp_path / "v")
    (tmp_path / "v/3.gif").write_bytes(b"GIF89a" + random.Random(0).randbytes(999))
    workers = cluster.client.nthreads()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(extract, **options | {"root": tmp_path / "v"}, out=tmp_path / "s", client=cluster.client)
        wait_until(lambda: decoders(cluster))[0].send_signal(signal.SIGSEGV)
    failures = open_store(tmp_path / "s").failures
    assert "3.gif" in failures
    assert [reason.partition(": ")[2] for clip, reason in failures.items() if clip != "3.gif"] in (
        [],
        ["its decoder crashed (Segmentation fault)"],
    )
    assert running.result().extracted == 120 - len(failures)
    assert cluster.client.nthreads() == workers


def test_a_worker_that_cannot_see_the_data_is_named_first(tmp_path, cluster, options):
    with open(options["weights"]) as weights:
        root = os.open(options["root"], os.O_RDONLY)
        # These paths exist in this process alone, as a disk of the login node would.
        private = {"root": f"/proc/self/fd/{root}", "weights": f"/proc/self/fd/{weights.fileno()}"}
        for name, path in private.items():
            with pytest.raises(InputError, match=f"worker tcp://.*--{name}"):
                extract(**options | {name: path}, out=tmp_path / "s", client=cluster.client)
            assert not (tmp_path / "s").exists()
        os.close(root)


def run_each(cluster, function, items):
    work = Work(items, lambda taken: lambda _: function(*taken), name=str)
    with closing(Place(client=cluster.client).executor()) as executor:
        return [ended.result for ended in executor.run(work)]


def test_items_without_a_cost_go_to_each_worker_one_at_a_time(cluster):
    def nap(divisor):
        started = time.time()
        time.sleep(0.3 / divisor)
        return os.getpid(), started, time.time()

    results = run_each(cluster, nap, [1, 0, 1, 1, 1, 1, 1])
    spans = sorted(result for result in results if not isinstance(result, ZeroDivisionError))
    assert (len(results), len(spans)) == (7, 6)
    assert len({pid for pid, _, _ in spans}) == 2
    assert all(one[0] != other[0] or one[2] <= other[1] for one, other in pairwise(spans))


def test_workers_killed_at_random_and_then_the_scheduler(tmp_path, options, unbroken):
    cluster = Cluster(tmp_path)
    try:
        for _ in range(2):
            cluster.add_worker("--nthreads=1", "--no-nanny")
        with ThreadPoolExecutor() as pool:
            running = pool.submit(extract, **options, out=tmp_path / "s", scheduler=cluster.address)
            for seed, victim in enumerate([psutil.Process(worker.pid) for worker in cluster.workers]):
                wait_until(victim.children)  # its decoders
                time.sleep(random.Random(seed).uniform(0.2, 0.6))
                victim.kill()
                wait_until(lambda: victim.status() == psutil.STATUS_ZOMBIE)  # noqa: B023
            assert not running.done()
            cluster.add_worker("--nthreads=1", "--no-nanny")
        assert running.result().extracted == 120
        assert_same_stores(tmp_path / "s", unbroken)

        command, _ = start_and_wait_for_a_part(options | {"scheduler": cluster.address}, tmp_path / "t")
        cluster.scheduler.kill()
        _, messages = command.communicate(timeout=60)
        assert (command.returncode, "Traceback" in messages) == (3, False), messages
        assert "scheduler was lost" in messages
    finally:
        cluster.close()
    assert extract(**options, out=tmp_path / "t").reused > 0
    assert_same_stores(tmp_path / "t", unbroken)


def test_several_devices_get_private_workers_that_end_with_the_command(tmp_path, options, unbroken):
    command, children = start_and_wait_for_a_part(options | {"device": "cpu,cpu"}, tmp_path)
    assert {host for host, _ in listening([psutil.Process(command.pid), *children])} == {"127.0.0.1"}
    (address,) = {word for child in children for word in child.cmdline() if "://" in word}
    assert address.startswith("tls://127.0.0.1:")
    command.terminate()
    _, messages = command.communicate(timeout=20)
    assert (command.returncode, "Traceback" in messages) == (3, False), messages
    assert_gone(children)
    assert verify(tmp_path).ok
    extract(**options, out=tmp_path)
    assert_same_stores(tmp_path, unbroken)


@pytest.mark.gpu
def test_every_gpu_is_used_with_no_flag(tmp_path, options, unbroken):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    status, result, _ = run("extract", **options, out=tmp_path)
    places = {place.partition(",")[0] for place in result["ran_on"]}
    assert (status, len(places)) == (0, torch.cuda.device_count())
    assert "cpu" not in places
    assert_same_stores(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("device", "tasks", "expected"),
    [("auto", 9, (["cuda:0", "cuda:1", "cuda:2"], "cuda")), ("auto", 2, (["cuda:0", "cuda:1"], "cuda"))],
)
def test_each_gpu_gets_a_worker_if_there_are_tasks_for_it(monkeypatch, device, tasks, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    place = Place().for_tasks(device, tasks)
    assert (place.devices, place.task_device, place.is_here) == (*expected, False)


def test_tasks_are_few_and_shrink_toward_the_end():
    backlog = Backlog([36.0] * 72_000)
    tasks = list(iter(lambda: backlog.take(20_000, workers=300), []))
    assert [number for task in tasks for number in task] == list(range(72_000))
    assert len(tasks) <= 2000
    assert len(tasks[0]) > 3 * len(tasks[-1])


def test_a_batch_config_retires_workers_early_and_cannot_drop_tls(tmp_path):
    base = 'kind = "lsf"\njobs = 2\ncores = 8\nmemory = "16GB"\nwalltime = "02:00:00"\n'
    (tmp_path / "c.toml").write_text(base)
    arguments = read_batch_config(tmp_path / "c.toml").arguments()
    assert (arguments["walltime"], arguments["processes"]) == ("02:00", 1)
    assert arguments["worker_extra_args"][:2] == ["--lifetime=6600s", "--lifetime-stagger=150s"]
    for extra, message in [("[options]\nsecurity = false", "security"), ("walltme = 3", "walltme")]:
        (tmp_path / "c.toml").write_text(base + extra)
        with pytest.raises(InputError, match=message):
            read_batch_config(tmp_path / "c.toml")


def test_a_users_own_model_trains_on_the_workers(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLE, "mine.py")
    store, options = world_store(tmp_path / "s"), SMALL | {"model": "mine.py:Net", "task": "word", "seeds": 2}
    here, there = train(store, out="here", **options), train(store, out="there", scheduler=cluster.address, **options)
    assert [run["val_loss"] for run in there["runs"]] == pytest.approx([run["val_loss"] for run in here["runs"]], 1e-4)


def test_a_run_has_all_of_its_workers_threads(cluster, tmp_path):
    store = world_store(tmp_path / "s", 10)
    planner = Planner(store, None, "sta", "choice", "default", {"epochs": 1, "width": 8})
    job = planner.job(tmp_path / "runs", planner.tasks[0], {}, False, None)

    def threads_while_training(number):
        import dataclasses

        import torch
        from distributed import get_worker

        seen = set()
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(torch.get_num_threads())):
            dataclasses.replace(job, folder=job.folder / str(number), device="cpu")()
        return get_worker().state.nthreads, *seen

    assert set(run_each(cluster, threads_while_training, list(range(6)))) == {(1, 1), (2, 2)}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_training_stops_with_its_command(cluster, tmp_path, number):
    store, run = world_store(tmp_path / "s", 10), Run(tmp_path / "run")
    options = TINY["sta"] | {
        "store": store.url,
        "out": run.folder,
        "scheduler": cluster.address,
        "epochs": 100_000,
        "patience": 0,
    }
    with subprocess.Popen(train_command("train", **options)) as process:
        wait_until(run.history)
        process.send_signal(number)
    wait_until(lambda: not any(cluster.client.run(lambda dask_worker: dask_worker.state.executing_count).values()), 10)
    assert train(store, out=run.folder, overwrite=True, **TINY["sta"])["runs"][0]["epochs"] == 2


def test_a_run_goes_on_when_its_worker_retires(tmp_path):
    cluster, store, run = Cluster(tmp_path), world_store(tmp_path / "s", 10), Run(tmp_path / "run")
    try:
        for _ in range(2):
            cluster.add_worker("--nthreads=1", "--no-nanny")
        cluster.client.wait_for_workers(2)
        with ThreadPoolExecutor() as pool:
            options = TINY["sta"] | {"epochs": 150, "patience": 0, "overwrite": True, "scheduler": cluster.address}
            running = pool.submit(train, store, out=run.folder, **options)
            before = wait_until(run.history)
            cluster.client.retire_workers([worker for worker, keys in cluster.client.processing().items() if keys])
            assert not run.finished()
        assert running.result()["runs"][0]["epochs"] == len(run.history()) == 150
        assert run.history()[: len(before)] == before
    finally:
        cluster.close()


def test_workers_that_all_die_at_start_up_stop_the_command_and_leave_their_log(tmp_path, options, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(2, b'a broken environment'); os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(Stopped, match="all the workers") as stop:
        extract(**options, out=tmp_path / "s", device="cpu,cpu")
    log = Path(str(stop.value).rpartition(" ")[2])
    assert "a broken environment" in log.read_text()
    log.unlink()


def test_an_sge_job_asks_for_its_cores_and_memory(tmp_path):
    def header(extra):
        (tmp_path / "c.toml").write_text(
            f'kind = "sge"\njobs = 1\ncores = 8\nmemory = "16GiB"\nwalltime = "01:00:00"\n{extra}'
        )
        arguments = read_batch_config(tmp_path / "c.toml").arguments()
        del arguments["scheduler_options"]
        return [line for line in SGEJob(**arguments).job_header.splitlines() if "-pe" in line or "mem" in line]

    assert header("") == ["#$ -pe smp 8", "#$ -l mem_free=2048M"]
    assert header('parallel_environment = "shared"')[0] == "#$ -pe shared 8"
    own = '[options]\nresource_spec = "h_vmem=9G"\njob_extra_directives = ["-pe threads 8"]'
    assert header(own) == ["#$ -l h_vmem=9G", "#$ -pe threads 8"]
