"""A real one-node Slurm in a network namespace of its own, for the length of one shell script."""

import socket
import tempfile
from pathlib import Path

from tests.support.jobs import require_namespaces, require_program

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={state}/munge.sock
StateSaveLocation={state}/saved
SlurmdSpoolDir={state}/spool
SlurmctldPidFile={state}/slurmctld.pid
SlurmdPidFile={state}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000
PartitionName=test Nodes={host} Default=YES MaxTime=INFINITE State=UP
"""
_SESSION = """\
set -eu
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, the daemons' getaddrinfo fails.
mkdir "$1/saved" "$1/spool"
mungekey -c -k "$1/key"
munged -F --force --key-file="$1/key" --socket="$1/munge.sock" --pid-file="$1/munge.pid" \
  --seed-file="$1/munge.seed" >"$1/munge.log" 2>&1 &
until [ -S "$1/munge.sock" ]; do sleep 0.1; done
slurmctld -D -c >"$1/slurmctld.log" 2>&1 &
slurmd -D -c -N "$2" >"$1/slurmd.log" 2>&1 &
trap 'kill -9 $(jobs -p)' EXIT
until [ "$(timeout 2 sinfo -h -o %t 2>/dev/null)" = idle ]; do sleep 0.2; done
bash -ec "$3"
"""


def in_slurm(jobs, script, **run):
    """Runs the bash `script`, in which srun and sbatch work. The other arguments are those of `Jobs.run`."""
    require_program("slurmctld", "slurm-wlm")
    require_program("munged", "munge")
    require_namespaces()
    host = socket.gethostname().split(".")[0]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as state:  # A socket's path must be short.
        Path(state).chmod(0o755)
        Path(state, "slurm.conf").write_text(_CONFIG.format(host=host, state=state))
        env = {**run.pop("env", {}), "SLURM_CONF": f"{state}/slurm.conf"}
        return jobs.run("unshare", "-n", "bash", "-c", _SESSION, "slurm", state, host, script, env=env, **run)
