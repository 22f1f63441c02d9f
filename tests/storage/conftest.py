import os
import socket
from types import SimpleNamespace

import pytest

from jaxbatch.storage import remote


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Cloud clients have hosts of their own to fall back on, which no test may reach."""

    def resolve(host, *rest, real=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return real(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("AWS_", "AZURE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))


@pytest.fixture
def clock(web, monkeypatch):
    """Retries get their usual time, on a clock that only their pauses move."""
    clock = SimpleNamespace(now=0.0)

    def pause(seconds):
        clock.now += seconds

    monkeypatch.delenv("JAXBATCH_RETRY_SECONDS")
    monkeypatch.setattr(remote, "pause", pause)
    fake = SimpleNamespace(monotonic=lambda: clock.now + 1, time=remote.time.time)
    monkeypatch.setattr(remote, "time", fake)
    return clock
