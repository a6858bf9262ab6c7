"""Two nodes on one machine."""

import contextlib
import uuid

from tests.support.jobs import require_namespaces


@contextlib.contextmanager
def joined_nodes(jobs):
    """Makes two network namespaces, at 10.77.0.1 and 10.77.0.2, and yields a command prefix for each."""
    require_namespaces()
    names = [f"rt{uuid.uuid4().hex[:8]}" for _ in range(2)]
    try:
        for name in names:
            jobs.run("ip", "netns", "add", name)
        jobs.run(*f"ip -n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}".split())
        for index, name in enumerate(names, 1):
            for command in (f"addr add 10.77.0.{index}/24 dev eth0", "link set eth0 up", "link set lo up"):
                jobs.run("ip", "-n", name, *command.split())
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            jobs.run("ip", "netns", "delete", name, check=False)
