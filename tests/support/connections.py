"""Breaks a rank's connections to torch's store, from inside that rank. Those of gloo are left alone."""

import contextlib
import os
import select
import socket
import threading

import psutil

from tests.support.jobs import until


def reset_connections(port):
    """Shuts down this process's connections to `port`, and returns how many there were."""
    count = 0
    for connection in psutil.Process().net_connections("tcp"):
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as copy:
            # The copy is asked for its peer, since the descriptor's number may have been reused.
            if copy.getpeername()[1] == port:
                copy.shutdown(socket.SHUT_RDWR)
                count += 1
    return count


class Proxy:
    """Forwards from its own `port` to a port on loopback, until the process ends."""

    def __init__(self, target):
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._silences = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def silence(self):
        """Makes the present connections carry nothing more, though they stay open. New ones work."""
        self._silences += 1

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            threading.Thread(target=self._forward, args=(client, self._silences), daemon=True).start()

    def _connect(self):
        with contextlib.suppress(ConnectionRefusedError):  # Rank 0 has yet to start the store.
            return socket.create_connection(("127.0.0.1", self._target))

    def _forward(self, client, silences):
        with client, until(self._connect) as server, contextlib.suppress(OSError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if self._silences != silences:
                    threading.Event().wait()
                data = source.recv(1 << 16)
                if not data:
                    return
                target = server if source is client else client
                target.sendall(data)
