"""Real DeepSpeed ranks that stay up, so that many scenarios pay for one start."""

import concurrent.futures
import contextlib
import functools
import gc
import io
import itertools
import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import psutil

import vidllm
from vidllm.config import VideoConfig
from vidllm.errors import VidllmError
from vidllm.pipeline.workers import WorkerPool
from vidllm.runtime.console import Console

TIMEOUT = 700  # The first scenario with offload compiles DeepSpeed's extensions.
# Imported once, before the ranks fork. The first engine imports Muon, and with it seconds of torch's compiler.
PRELOADED = [
    "pytest",
    "hypothesis",
    "vidllm.training.trainer",
    "open_clip",
    "deepspeed.runtime.zero.muon.muon_optimizer",
]
PORTS = itertools.count(20000)  # Below those that the system hands out.
CLAIMS = []


def free_port():
    """A port is bound seconds after it is chosen. Its UDP twin, held meanwhile, keeps other test processes off it."""
    while True:
        claim, address = socket.socket(type=socket.SOCK_DGRAM), ("127.0.0.1", next(PORTS))
        CLAIMS.append(claim)
        with suppress(OSError), socket.create_server(address):
            claim.bind(address)
            return address[1]
        CLAIMS.pop().close()


class Ranks:
    def __init__(self, count):
        self.count, self.processes, self.pipes = count, [], []

    def run(self, function, *args, **kwargs):
        """Return what `function` gives on each rank. A VidllmError is raised here only if every rank raised it."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args, kwargs))
        replies, deadline = {}, time.monotonic() + TIMEOUT
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in replies]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"Ranks {[self.pipes.index(pipe) for pipe in waiting]} hang. The others gave {replies}."
                for pipe in ready:
                    kind, value = replies[pipe] = pipe.recv()
                    assert kind != "crash", f"Rank {self.pipes.index(pipe)} failed:\n{value}"
                    deadline = min(deadline, time.monotonic() + 30)
        except BaseException:
            self.close()
            raise
        kinds, values = zip(*(replies[pipe] for pipe in self.pipes), strict=True)
        if "error" in kinds:
            assert set(kinds) == {"error"} and len(set(values)) == 1, f"The ranks disagree: {values}"
            raise VidllmError(values[0])
        return list(values)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context, port = _context(), free_port()
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(theirs, rank, self.count, port)))
            self.processes[-1].start()
            self.pipes.append(ours)


class Job:
    """A whole job, watchdog and all, as a launcher starts it but without the time that imports take."""

    def __init__(self, count, config, patch=None):
        self.mark, self.said = uuid.uuid4().hex, Path(tempfile.mkdtemp()) / "stderr"
        configs, shared = (
            config if isinstance(config, list) else [config] * count,
            (count, free_port(), patch, self.mark, self.said),
        )
        self.processes = [_context().Process(target=_launch, args=(*own, *shared)) for own in enumerate(configs)]
        for process in self.processes:
            process.start()

    def wait(self):
        """Return each rank's exit status."""
        try:
            for process in self.processes:
                process.join(TIMEOUT)
                assert process.exitcode is not None, "The job hangs."
        finally:
            for process in self.processes:
                process.kill()
        return [process.exitcode for process in self.processes]

    def errors(self):
        return self.said.read_text()

    def leftovers(self):
        return marked(self.mark)


def marked(mark, patience=10):
    """Return the processes that inherited VIDLLM_TEST_JOB=mark and do not end."""
    everyone = psutil.process_iter(["environ"])
    return psutil.wait_procs([p for p in everyone if mark in (p.info["environ"] or {}).values()], patience)[1]


def _context():
    method = "spawn" if os.environ.get("VIDLLM_TEST_GPU") else "forkserver"  # CUDA does not survive a fork.
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(PRELOADED)
    return context


def _launch(rank, config, count, port, patch, mark, said):
    from vidllm.runtime.launch import launch

    _become(rank, count, port)
    os.environ["VIDLLM_TEST_JOB"] = mark
    os.dup2(os.open(said, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    try:
        with (patch or nullcontext)():
            launch(config)
    except VidllmError as error:
        sys.exit(str(error))


def _become(rank, count, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1")
    import cpuinfo
    import torch

    if count > (gpus := torch.cuda.device_count()) > 0:  # NCCL lets ranks share a GPU if they seem to be on two hosts.
        os.environ.update(LOCAL_RANK=str(rank % gpus), NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # It takes a second, for each new optimizer.


class LastingWorkers(WorkerPool):
    """Workers that outlive a run, since starting their decoder processes takes a third of a tiny run's time."""

    def __enter__(self):
        self.futures = []
        return self

    def start(self, work):
        self.futures.append(super().start(work))
        return self.futures[-1]

    def __exit__(self, *_):
        concurrent.futures.wait(self.futures)


@contextlib.contextmanager
def lasting_workers(in_process=False):
    """With `in_process` the threads decode, which spares a tiny run the decoders' own import of torch."""
    kept = functools.cache(LastingWorkers)

    def pool(count, backend, timeout, on_gpu=None):
        if on_gpu:
            return WorkerPool(count, backend, timeout, on_gpu)
        is_default = (backend, timeout) == ("pyav", VideoConfig().timeout)
        return kept(count, backend, None if in_process and is_default else timeout)

    with mock.patch("vidllm.pipeline.workers.WorkerPool", pool), mock.patch("vidllm.cli.inputs.WorkerPool", pool):
        yield


def _serve(pipe, rank, count, port):
    from vidllm.distributed.collectives import COLLECTIVE_TIMEOUT
    from vidllm.distributed.zero.setup import deepspeed_session

    _become(rank, count, port)
    with lasting_workers(in_process=count > 1), deepspeed_session(COLLECTIVE_TIMEOUT, None):
        while True:
            function, args, kwargs = pipe.recv()
            gc.freeze()  # Each new engine makes a full collection, which would walk all that the libraries imported.
            try:
                pipe.send(("value", function(*args, **kwargs)))
            except VidllmError as error:
                pipe.send(("error", str(error)))
            except BaseException:
                pipe.send(("crash", traceback.format_exc()))


def train(config, patch=None):
    """Run the real trainer on this rank, and return what it said. `patch` is a context manager's factory."""
    said, logger = io.StringIO(), logging.getLogger("vidllm")
    logger.handlers = [Console(said, said, speaks=True)]
    logger.setLevel(logging.INFO)
    with (patch or nullcontext)():
        vidllm.train(config)
    return said.getvalue()


def in_new_process(function, *args):
    """Return what a function gives in a process that has no process group and no launcher's variables."""
    with ProcessPoolExecutor(1, _context()) as pool:
        return pool.submit(function, *args).result(TIMEOUT)
