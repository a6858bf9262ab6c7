"""Real limits for a test's jobs: a memory cgroup that kills, and a small disk. Both need root."""

import contextlib
import os
import signal
import subprocess
import uuid
from pathlib import Path

from tests.support.jobs import require, until

MB = 1 << 20


class MemoryGroup:
    """A control group, in which the kernel kills the largest process when all together pass the limit.

    A command enters it through `prefix`. A program that is forked from a server (`preloaded`) must instead
    write "0" to the file `entrance`. Only what it allocates from then on counts.
    """

    def __init__(self, folder):
        self.folder = folder
        self.entrance = folder / "cgroup.procs"
        self.prefix = ["sh", "-c", 'echo 0 > "$0" && exec "$@"', str(self.entrance)]

    @property
    def kills(self):
        """Returns how many processes the kernel has killed in the group."""
        files = (self.folder / name for name in ("memory.events", "memory.oom_control"))
        words = next(file for file in files if file.exists()).read_text().split()
        return int(words[words.index("oom_kill") + 1])

    def _remove(self):
        for pid in self.entrance.read_text().split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


@contextlib.contextmanager
def memory_group(limit):
    """Yields a new `MemoryGroup` of `limit` bytes and no swap, inside this process's own group.

    Its processes are killed at the end, so the test's own process must stay out of it.
    """
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: name for _, controllers, name in lines}
    if "memory" in own:
        parent = Path("/sys/fs/cgroup/memory" + own["memory"])
        settings = {"memory.limit_in_bytes": limit, "memory.memsw.limit_in_bytes": limit}
    else:
        parent = Path("/sys/fs/cgroup" + own.get("", "/"))
        settings = {"memory.max": limit, "memory.swap.max": 0}
    group = MemoryGroup(parent / f"ranktrack-test-{uuid.uuid4().hex[:8]}")
    with contextlib.suppress(OSError):
        group.folder.mkdir()
    require(group.entrance.exists(), "a memory cgroup needs root, and a writable /sys/fs/cgroup")
    try:
        files = {group.folder / name: value for name, value in settings.items()}
        require(next(iter(files)).exists(), "this process's cgroup passes on no memory controller")
        for file, value in files.items():
            if file.exists():  # A kernel may keep no account of swap.
                file.write_text(str(value))
        yield group
    finally:
        until(group._remove, timeout=30)


@contextlib.contextmanager
def small_disk(folder, size, inodes=10_000):
    """Mounts a new file system of `size` bytes on the folder, and yields that folder.

    It is a tmpfs, so its files also count as memory in the writer's control group.
    """
    folder = Path(folder).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={size},nr_inodes={inodes}", "tmpfs", folder]
    is_mounted = subprocess.run(command, capture_output=True, timeout=30).returncode == 0
    require(is_mounted, "a small disk needs root and CAP_SYS_ADMIN")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True, timeout=30)
