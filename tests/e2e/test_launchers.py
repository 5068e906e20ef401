"""Real ranks under Slurm and Open MPI, and on two hosts that have only a network in common."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.launching import ROOT, run
from support.ranks import TIMEOUT, free_port
from support.runs import assert_same_run, read_lines
from vidllm.distributed import launchers
from vidllm.errors import VidllmError

AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
SLURM = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
MpiDefault=none
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def expected(train, configure):
    return train(1, configure())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.3)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.exhaustive
def test_mpirun(config_file, expected, tmp_path):
    mpirun = ["mpirun", "-n", 2, "--oversubscribe", "--bind-to", "none"]
    done = run(
        [*mpirun, "vidllm", "train", "--config", config_file, f"output_dir={tmp_path}"], env=os.environ | AS_ROOT
    )
    assert done.stdout.count("2 CPU ranks") == 1
    assert_same_run(read_lines(tmp_path / "metrics.jsonl"), expected)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A cluster of one node, on loopback."""
    if not (folder := shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin")) or not shutil.which("sbatch"):
        pytest.skip("needs Slurm")
    (state := tmp_path / "slurm").mkdir()
    names = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    (state / "slurm.conf").write_text(SLURM.format(folder=state, ports=[free_port(), free_port()], **names))
    monkeypatch.setenv("SLURM_CONF", str(state / "slurm.conf"))
    daemons = [subprocess.Popen([folder.replace("slurmctld", name), "-D"]) for name in ("slurmctld", "slurmd")]
    try:
        wait_until(lambda: any(d.poll() for d in daemons) or "idle" in subprocess.getoutput("sinfo --noheader"))
        assert [daemon.poll() for daemon in daemons] == [None, None]
        yield
    finally:
        subprocess.run(["scancel", "--me"])
        for daemon in daemons:
            daemon.kill()  # On SIGTERM, slurmd can wait forever for a controller that has gone.
            daemon.wait()


@pytest.mark.exhaustive
def test_the_slurm_script_trains_and_stops_at_its_warning_signal(slurm, train, configure, config_file, tmp_path):
    script = (ROOT / "scripts/slurm.sh").read_text()
    (tmp_path / "job.sh").write_text(script.replace("#SBATCH --gpus-per-node=8\n", ""))
    submit = ["sbatch", "--nodes=1", "--ntasks-per-node=2", f"--output={tmp_path / 'out'}", tmp_path / "job.sh"]
    metrics = tmp_path / "run/metrics.jsonl"
    run([*submit, config_file, f"output_dir={metrics.parent}", "train.steps=100000"])

    def has_ended():  # `sbatch --wait` looks ever less often.
        return not run(["squeue", "--noheader"]).stdout

    wait_until(lambda: has_ended() or (metrics.exists() and len(metrics.read_bytes().splitlines()) > 3))
    # As Slurm does when the time that the script asks for has come.
    run(["scancel", "--me", "--signal", script.partition("--signal=")[2].partition("@")[0]])
    wait_until(has_ended)
    assert "ExitCode=0:0" in run(["scontrol", "show", "job"]).stdout, (tmp_path / "out").read_text()
    said, lines = (tmp_path / "out").read_text(), read_lines(metrics)
    assert said.count("2 CPU ranks") == 1 and f"Stopped at step {len(lines)}, as SIGUSR1 asked" in said
    assert (metrics.parent / f"checkpoint-{len(lines)}").is_dir()
    assert_same_run(lines[:4], train(1, configure()))


@pytest.fixture
def two_hosts(tmp_path):
    """Return how to start a command on each. As on Debian, each host's own name means 127.0.1.1 to it."""
    spaces = [f"vidllm-{os.getpid()}-{number}" for number in (1, 2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", spaces[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        run(["ip", "netns", "add", spaces[1]])
        run(f"ip -n {spaces[0]} link add cable type veth peer name cable netns {spaces[1]}".split())
        starts = []
        for number, space in enumerate(spaces, 1):
            for command in (f"address add 10.0.0.{number}/24 dev cable", "link set cable up", "link set lo up"):
                run(f"ip -n {space} {command}".split())
            hosts = tmp_path / f"hosts{number}"
            hosts.write_text(f"127.0.0.1 localhost\n127.0.1.1 node{number}\n10.0.0.{3 - number} node{3 - number}\n")
            become = f'hostname node{number} && mount --bind {hosts} /etc/hosts && exec "$@"'
            starts.append(["ip", "netns", "exec", space, "unshare", "--mount", "--uts", "sh", "-c", become, "sh"])
        yield starts
    finally:
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space])


@pytest.mark.exhaustive
def test_two_hosts_whose_names_mean_loopback_to_themselves(two_hosts, config_file, expected, tmp_path):
    torchrun = ["torchrun", "--nnodes=2", "--nproc-per-node=1", "--master-addr=node1", "--master-port=29500"]
    job = ["-m", "vidllm", "train", "--config", config_file, f"output_dir={tmp_path / 'run'}"]
    nodes = [subprocess.Popen([*start, *torchrun, f"--node-rank={node}", *job]) for node, start in enumerate(two_hosts)]
    try:
        assert [node.wait(TIMEOUT) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_run(read_lines(tmp_path / "run/metrics.jsonl"), expected)


@pytest.fixture
def ssh_between(two_hosts, tmp_path):
    """Start an SSH server on each host, and return an environment in which `ssh` knows them."""
    if not (shutil.which("pdsh") and Path("/usr/sbin/sshd").exists()):
        pytest.skip("needs pdsh and openssh-server")
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key := tmp_path / "key"])
    options = f"-D -f /dev/null -h {key} -o AuthorizedKeysFile={key}.pub -o StrictModes=no -o PidFile=none"
    serve = f"mount -t tmpfs none /run && mkdir /run/sshd && exec /usr/sbin/sshd {options}"
    (client := tmp_path / "bin/ssh").parent.mkdir()
    trust = "-o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=error -o ConnectionAttempts=9"
    client.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F /dev/null -i {key} {trust} "$@"\n')
    client.chmod(0o755)
    servers = [subprocess.Popen([*start, "sh", "-c", serve]) for start in two_hosts]
    yield os.environ | {"PATH": f"{client.parent}:{os.environ['PATH']}"}
    for server in servers:
        server.terminate()
        server.wait()


@pytest.mark.exhaustive
def test_deepspeeds_hostfile_launcher(two_hosts, ssh_between, config_file, expected, tmp_path):
    (tmp_path / "hostfile").write_text("node1 slots=1\nnode2 slots=1\n")
    (tmp_path / ".deepspeed_env").write_text(f"DS_ACCELERATOR=cpu\nVIDLLM_CACHE={tmp_path / 'cache'}\n")
    launcher = [*two_hosts[0], "deepspeed", "--hostfile", "hostfile", "--module", "vidllm", "train"]
    job = ["--config", config_file, "output_dir=run", "train.sequence_parallel=2"]
    done = run([*launcher, *job, "train.lr={connector: 1e-2, llm: 3e-3}"], cwd=tmp_path, env=ssh_between)
    assert_same_run(read_lines(tmp_path / "run/metrics.jsonl"), expected)
    assert "node1: step 1/4" in done.stdout and (tmp_path / "cache/index").is_dir()


@pytest.mark.parametrize(("own", "threads"), [({}, "8"), ({"OMP_NUM_THREADS": "1"}, "1")])
@pytest.mark.one_case
def test_torchrun_ranks_get_their_share_of_threads_unless_the_user_chose(own, threads):
    code = (
        "import os, psutil; os.sched_getaffinity = psutil.Process.cpu_affinity = lambda _: range(16)\n"
        "from vidllm.runtime.launch import prepare_environment\n"
        "prepare_environment(); os.write(1, os.environ['OMP_NUM_THREADS'].encode())"
    )
    torchrun = [
        "torchrun",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
        "--no-python",
        sys.executable,
        "-c",
        code,
    ]
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert run(torchrun, env=env | own).stdout == threads * 2


TASK = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "9", "SLURM_NTASKS": "20", "SLURM_LOCALID": "1"}
TASK |= {"SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_STEP_NODELIST": "gpu-[07-08,12],other"}


@pytest.mark.parametrize(
    "binding", [{"SLURM_TRES_PER_TASK": "gres/gpu:1"}, {"SLURM_GPU_BIND": "closest"}, {"SLURM_GPUS_ON_NODE": "8"}]
)
def test_gpus_that_slurm_hides_from_a_task_are_noticed(monkeypatch, binding):
    monkeypatch.setattr(os, "environ", TASK | binding)
    with pytest.raises(VidllmError, match=r"only 1 GPU .* --gpus-per-node.* --gpu-bind=none"):
        launchers.require_visible_gpus(1)
    launchers.require_visible_gpus(8)
    monkeypatch.setattr(os, "environ", TASK | {"SLURM_GPUS_ON_NODE": "4"})  # Too many tasks, which is another error.
    launchers.require_visible_gpus(4)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (TASK, ["9", "20", "1", "8", "gpu-07"]),
        (TASK | {"SLURM_STEP_NODELIST": "a,b[1-2]", "MASTER_ADDR": "head"}, ["9", "20", "1", "8", "head"]),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, ["0", "1", "0", None, "127.0.0.1"]),
        (TASK | {"RANK": "3", "WORLD_SIZE": "4", "MASTER_ADDR": "x"}, ["3", "4", "0", None, "x"]),
    ],
    ids=["srun", "own address", "batch script", "torchrun under srun"],
)
def test_slurms_variables(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    launchers.complete_rank_variables()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    assert [os.environ.get(name) for name in names] == expected


def test_mpi_ranks_on_several_machines_find_the_first_through_the_runs_folder(monkeypatch, tmp_path):
    def start(rank, job):
        sizes = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
        env = {f"OMPI_COMM_WORLD_{name}": json.dumps(value) for name, value in sizes.items()}
        monkeypatch.setattr(os, "environ", env | {"PMIX_NAMESPACE": job})
        launchers.complete_rank_variables(tmp_path)
        return os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]

    assert start(0, "a") == start(1, "a") and os.environ["MASTER_ADDR"] == socket.gethostname()
    monkeypatch.setattr(launchers, "_ADDRESS_SECONDS", 0.1)
    with pytest.raises(VidllmError, match="Set MASTER_ADDR"):
        start(1, "another job")
