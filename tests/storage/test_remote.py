import base64
import json
import logging
import os
import pickle
import socket
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.cancellation import CancellableThread, Cancelled
from jaxbatch.errors import SourceError
from jaxbatch.storage import remote, remote_listing
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file, find_files
from jaxbatch.storage.urls import shown
from tests.helpers import read_all, write_files
from tests.servers import WebServer

DATA = np.random.default_rng(0).bytes(600_000)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Cloud clients have hosts of their own to fall back on, which no test may reach."""

    def resolve(host, *rest, real=socket.getaddrinfo, **options):
        assert host == "127.0.0.1"
        return real(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def url(web):
    os.utime(write_files(web.folder, {"a.x": DATA}) / "a.x", (0, 0))
    return f"{web.url}/a.x"


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "cut", "short", "shifted"])
def test_passing_faults_are_retried(web, url, fault):
    web.faults.append(fault)
    file = find_file(url)
    web.faults.extend([fault, None, fault] if fault == "short" else [fault] * 2)
    assert file.read(10, 9000) == DATA[10:9000]
    assert not web.faults


def test_a_server_that_hangs_is_retried(web, url):
    aiohttp = pytest.importorskip("aiohttp")
    file = find_file(url, {"timeout": aiohttp.ClientTimeout(sock_read=0.2)})
    web.delay, asked = 1, len(web.requests)
    with pytest.raises(SourceError, match=r"tries \(\w*Timeout"):
        file.read()
    assert len(web.requests) > asked + 1


def test_a_page_of_links_that_fails_is_not_taken_for_empty(web):
    write_files(web.folder, {"a/1.x": b"1", "b/2.x": b"2"})
    web.faults.extend([None, 503])
    assert len(find_files(web.url + "/")) == 2


def test_an_outage_stops_the_run_and_it_can_be_resumed(web, url):
    source = jb.FileBlocks(url, block_size=2**17, cache_bytes=0, cache_dir=False)
    loader = jb.Loader(source, 2, order="sequential", on_error="mask")
    web.down = 503
    with pytest.raises(SourceError, match=r"a\.x' cannot be read after \d+ tries \(status 503\)"):
        list(loader)
    web.down = None
    assert b"".join(np.asarray(b["block"]).tobytes() for b in loader)[: len(DATA)] == DATA


def test_a_server_that_is_gone(web, url):
    with WebServer(web.folder) as server:
        file = find_file(f"{server.url}/a.x")
    with pytest.raises(SourceError, match=r"tries \(\w*Connect"):
        file.read()


def test_a_refusal_is_not_retried(web, url):
    web.down = 403
    with pytest.raises(SourceError, match=r"status 403.*credentials"):
        find_file(url)
    assert len(web.requests) == 1


def test_a_reply_that_is_compressed_in_transit_is_not_taken_for_the_file(web, url):
    web.faults.append("gzip")
    with pytest.raises(SourceError, match="CompressedInTransit"):
        find_file(url)


def test_neighbours_share_a_request_and_the_rest_go_at_once(web, url):
    file = find_file(url)
    web.delay, web.sent, web.requests = 0.1, 0, []
    file.read_ranges(np.array([100, 500_000, 0, 200_000]), np.full(4, 100))
    assert (len(web.requests), web.sent) == (3, 400)
    assert web.most_at_once > 1


def test_a_server_that_ignores_ranges_sends_each_file_once(web, url, monkeypatch):
    web.ranges = False
    file, cache = find_file(url), Cache(0)
    for start in (500_000, 7, 300_000):
        assert file.read(start, start + 9, cache) == DATA[start : start + 9]
        assert len(web.requests) == 2
    assert file.read(400_000, 400_009) == DATA[400_000:400_009]
    monkeypatch.setattr(remote_listing, "MOST_WHOLE_BYTES", 1000)
    with pytest.raises(jb.DataError, match=r"only whole files.*600,000 bytes.*Download it"):
        find_file(url)


def test_a_server_that_starts_to_ignore_ranges(web, url):
    file = find_file(url)
    web.ranges = False
    assert file.read(400_000, 400_009, Cache()) == DATA[400_000:400_009]


@pytest.mark.parametrize("versions", [True, False])
def test_a_later_run_never_gets_an_old_object_from_the_folder(web, url, versions):
    web.versions = versions
    assert find_file(url).read(cache=Cache()) == DATA
    write_files(web.folder, {"a.x": DATA[::-1]})
    assert find_file(url).read(cache=Cache()) == DATA[::-1]


def test_the_wait_for_a_store_with_one_connection_can_be_ended(tmp_path):
    store, seen = remote.Store(f"local://{tmp_path}", None), []

    def second():
        try:
            store.call("b", lambda system: seen.append("ran"))
        except Cancelled:
            seen.append("cancelled")

    def first(system):
        thread = CancellableThread(target=second)
        thread.cancelled = True
        thread.start()
        thread.join(5)
        return [*seen]

    assert store.call("a", first) == ["cancelled"]


def test_an_empty_object(web):
    write_files(web.folder, {"empty": b""})
    assert find_file(f"{web.url}/empty").read(cache=Cache()) == b""


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("https://me:p@ss@host/a?mail=x@y&sig=1#z", "https://host/a"),
        ("https://token@host:8080/a@b", "https://host:8080/a@b"),
        ("s3://key:se/cr+et@bucket/a?.tar", "s3://bucket/a?.tar"),
        ("az://box/a?sv=1&sig=2", "az://box/a"),
        ("hf://datasets/me/name@main/a", "hf://datasets/me/name@main/a"),
        ("zip://a::ftp://me:pass@host/b.zip", "zip://a::ftp://host/b.zip"),
        ("data/me:a@b?c=d", "data/me:a@b?c=d"),
    ],
)
def test_how_urls_are_shown(given, expected):
    assert shown(given) == expected


@pytest.mark.parametrize("in_url", [True, False])
def test_secrets_reach_the_server_and_nothing_else(web, url, in_url):
    secret = "hunter" + "2"  # or the traceback would quote this line
    url = (url.replace("://", f"://me:{secret}@") if in_url else url) + f"?sig={secret}"
    options = None if in_url else {"headers": {"Authorization": secret}}
    source = jb.FileBlocks(url, storage_options=options)
    read_all(pickle.loads(pickle.dumps(source)))
    path, headers = web.requests[-1]
    basic = "Basic " + base64.b64encode(f"me:{secret}".encode()).decode()
    assert (path, headers["Authorization"]) == (f"/a.x?sig={secret}", basic if in_url else secret)
    file = find_file(url, options)
    texts = [repr([source, vars(source), file]), json.dumps(jb.Loader(source, 2).state_dict())]
    for entry in web.folder.parent.glob("cache/*/*"):
        texts += [entry.name, entry.read_bytes().decode("latin-1")]

    def fails(call):
        with pytest.raises((ValueError, TypeError)) as caught:
            call()
        texts.extend(traceback.format_exception(caught.value))
        texts.append(repr(caught.value.__context__))

    for web.down in (403, 404, 503):
        fails(file.read)
    for wrong in (Path(url), [[url]], [url, "."], f"simplecache::{url}", "no" + url):
        fails(lambda wrong=wrong: jb.Files(wrong))
    fails(lambda: jb.Files(url, storage_options=secret))
    fails(lambda: jb.Files(url, cache_dir=url))
    assert not [text for text in texts if secret in text]


def test_without_fsspec_the_error_names_the_extra(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match="extra 'remote'"):
        find_file(url)


def test_the_hub_is_read_at_one_commit_with_a_request_for_each_range(web, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    commit, api = "0123456789" * 4, "api/datasets/me/set"
    about = json.dumps({"id": "me/set", "sha": commit}).encode()
    tree = json.dumps([{"type": "file", "path": "a.x", "size": len(DATA), "oid": "1"}]).encode()
    files = {f"{api}/revision/{revision}": about for revision in ("main", commit)}
    files |= {f"{api}/tree/{commit}": tree, f"datasets/me/set/resolve/{commit}/a.x": DATA}
    write_files(web.folder, files)
    options = {"endpoint": web.url, "token": False}
    (file,) = find_files("hf://datasets/me/set@main/*.x", options)
    assert file == find_file("hf://datasets/me/set@main/a.x", options)
    assert file.path == "hf://datasets/me/set@main/a.x"
    web.sent, web.requests = 0, []
    assert file.read(9, 99) + file.read(-5) == DATA[9:99] + DATA[-5:]
    assert (len(web.requests), web.sent) == (2, 95)


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """The `storage_options` of a running S3 server, and a client of it."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "JAXBATCH_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    yield options, s3fs.S3FileSystem(**options, skip_instance_cache=True)
    server.stop()


def test_an_s3_bucket(s3, tmp_path):
    options, client = s3
    files = {"a/big.x": DATA, "a/deep/é #1.x": b"1", "c/2.x": b"22"}
    client.mkdir("bucket")
    client.pipe({f"bucket/train/{name}": content for name, content in files.items()})
    client.call_s3("put_object", Bucket="bucket", Key="train/b/", Body=b"")
    (write_files(tmp_path / "train", files) / "b").mkdir()
    for kind in (jb.Files, jb.FileBlocks):
        local = kind(tmp_path / "train", label="folder")
        remote = kind("s3://bucket/train", label="folder", storage_options=options)
        np.testing.assert_equal(read_all(pickle.loads(pickle.dumps(remote))), read_all(local))
        assert (remote.classes, remote.fingerprint()) == (("a", "b", "c"), local.fingerprint())

    big, small = find_files("s3://bucket/train/*/*.x", options)
    assert big.read(300_000, 300_009) == DATA[300_000:300_009]
    client.pipe("bucket/train/a/big.x", DATA[::-1])
    with pytest.raises(SourceError, match=r"s3://bucket/train/a/big\.x' was changed"):
        big.read(0, 9)
    assert find_file(big.path, options).read(cache=Cache()) == DATA[::-1]
    client.rm("bucket/train/c/2.x")
    with pytest.raises(SourceError, match=r"2\.x' does not exist"):
        small.read()
    with pytest.raises(jb.DataError, match="does not exist"):
        jb.Files("s3://nowhere/train", storage_options=options)
