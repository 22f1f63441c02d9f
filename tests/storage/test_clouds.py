"""Each store's own client, against moto's S3 server or a mock of the store."""

import base64
import json
import logging
import pickle
import re
import threading
import urllib.parse
from types import SimpleNamespace

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.storage import hub as hub_module
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.finding import find_files
from jaxbatch.storage.listing import find_file, subfolders
from jaxbatch.threads import MAX_THREADS, thread_map
from tests.helpers import read_all, write_files
from tests.servers import Reply, WebServer

DATA = np.random.default_rng(0).bytes(600_000)
DATE = "Sat, 01 Jan 2000 00:00:00 GMT"
COMMIT = "0123456789" * 4
SHARDS = {f"{number:04}.x": bytes([number]) * 9 for number in range(64)}


def parts_of(request):
    url = urllib.parse.urlsplit(request.path)
    return urllib.parse.unquote(url.path), dict(urllib.parse.parse_qsl(url.query))


def ranged(content, wanted, headers):
    start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", wanted).groups())
    body = content[start : last + 1]
    given = f"bytes {start}-{start + len(body) - 1}/{len(content)}"
    return Reply(206, headers | {"Content-Range": given}, body)


@pytest.fixture
def hub(web, monkeypatch):
    """The `storage_options` of a Hub that has the data set `me/set`."""
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub_module, "_REMEMBERED_SECONDS", 10**9)
    api, contents = "api/datasets/me/set", {"a.x": DATA} | SHARDS
    about = json.dumps({"id": "me/set", "sha": COMMIT}).encode()
    tree = [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in contents.items()]
    files = {f"{api}/revision/{revision}": about for revision in ("main", COMMIT)}
    files |= {f"datasets/me/set/resolve/{COMMIT}/{n}": c for n, c in contents.items()}
    write_files(web.folder, files | {f"{api}/tree/{COMMIT}": json.dumps(tree).encode()})
    return {"endpoint": web.url, "token": False}


def test_the_hub_is_read_at_one_commit_with_a_request_for_each_range(web, hub):
    (file,) = find_files("hf://datasets/me/set@main/a*.x", hub).files
    assert file == find_file("hf://datasets/me/set@main/a.x", hub)
    assert file.path == "hf://datasets/me/set@main/a.x"
    web.sent, web.requests = 0, []
    assert file.read(9, 99) + file.read(-5) == DATA[9:99] + DATA[-5:]
    assert (len(web.requests), web.sent) == (2, 95)


@pytest.mark.parametrize("pattern", ["{0000..0063}.x", "00*.x"])
def test_many_shards_cost_the_hub_few_calls(web, hub, pattern):
    def api_calls():
        return sum(path.startswith("/api/") for path, _ in web.requests)

    web.delay = 0.02  # so that threads do ask at the same time
    files = find_files(f"hf://datasets/me/set@main/{pattern}", hub).files
    assert api_calls() <= 4
    hub_module._systems.clear()  # as in a new worker process
    pytest.importorskip("huggingface_hub").HfFileSystem.clear_instance_cache()
    web.requests, web.most_at_once = [], 0
    assert thread_map(lambda file: file.read(), pickle.loads(pickle.dumps(files))) == [
        *SHARDS.values()
    ]
    assert api_calls() <= 2
    assert web.most_at_once > 1


def test_the_hubs_window_of_five_minutes_is_waited_out(web, hub, clock):
    used_up = Reply(429, {"RateLimit": '"api";r=0;t=300'})
    web.answer = lambda request: used_up if clock.now < 300 else None
    assert find_file("hf://datasets/me/set@main/a.x", hub).size == len(DATA)
    assert 300 <= clock.now < 301
    assert len(web.requests) == 5


@pytest.fixture
def s3(monkeypatch, tmp_path):
    """The `storage_options` of a running S3 server, and a client of it."""
    monkeypatch.setenv("JAXBATCH_CACHE_DIR", str(tmp_path / "cache"))
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    monkeypatch.setattr(logging.getLogger("werkzeug"), "disabled", True)
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    yield options, s3fs.S3FileSystem(**options, skip_instance_cache=True)
    server.stop()


@pytest.mark.slow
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

    big, small = find_files("s3://bucket/train/*/*.x", options).files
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


@pytest.fixture
def plain_s3(web):
    """The `storage_options` under which `web` stands for S3, with `s3://bucket/a.x`."""
    pytest.importorskip("s3fs")
    write_files(web.folder, {"bucket/a.x": DATA})
    return {"key": "dummy", "secret": "dummy", "endpoint_url": web.url}


def test_new_credentials_keep_the_cache_and_another_endpoint_does_not(web, plain_s3):
    assert find_file("s3://bucket/a.x", plain_s3).read(cache=Cache()) == DATA
    web.sent = 0
    rotated = plain_s3 | {"key": "other", "secret": "other", "token": "other"}
    assert (find_file("s3://bucket/a.x", rotated).read(cache=Cache()), web.sent) == (DATA, 0)
    with WebServer(web.folder) as other:
        find_file("s3://bucket/a.x", plain_s3 | {"endpoint_url": other.url}).read(cache=Cache())
    assert other.sent == len(DATA)


def test_s3_gets_all_of_a_reads_requests_at_once(web, plain_s3):
    file, together = find_file("s3://bucket/a.x", plain_s3), threading.Barrier(MAX_THREADS)

    def answer(request):
        if request.command == "GET" and not together.broken:
            together.wait(20)

    web.answer, offsets = answer, np.arange(MAX_THREADS) * 10_000
    assert list(file.read_ranges(offsets, np.ones_like(offsets))) == [DATA[at] for at in offsets]
    assert not together.broken


def test_the_users_settings_are_kept_wherever_fsspec_takes_them(web, plain_s3, monkeypatch):
    find_file("s3://bucket/a.x", {"s3": plain_s3 | {"config_kwargs": {"user_agent": "nested"}}})
    assert web.requests[-1][1]["User-Agent"].startswith("nested")
    settings = {"config_kwargs": {"user_agent": "configured"}}
    monkeypatch.setitem(pytest.importorskip("fsspec.config").conf, "s3", settings)
    find_file("s3://bucket/a.x", plain_s3)
    assert web.requests[-1][1]["User-Agent"].startswith("configured")


def test_a_wait_that_s3_asks_for_is_kept(web, plain_s3, clock):
    web.answer = lambda request: Reply(429, {"Retry-After": 100}) if clock.now < 100 else None
    once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}  # botocore's own pauses
    assert find_file("s3://bucket/a.x", plain_s3 | once).size == len(DATA)
    assert len(web.requests) == 2


@pytest.fixture
def gcs(web):
    """A bucket that keeps only each object's newest generation, as buckets do by default."""
    pytest.importorskip("gcsfs", "2026.12")  # older ones may look the bucket up by gRPC
    options = {"token": "anon", "project": "dummy", "endpoint_url": web.url}
    bucket = SimpleNamespace(options=options, objects={}, generation=1, metageneration=1)

    def about(name):
        numbers = {"generation": str(bucket.generation), "size": str(len(bucket.objects[name]))}
        return {"name": name, "etag": f"{bucket.generation}.{bucket.metageneration}", **numbers}

    def answer(request):
        path, query = parts_of(request)
        name = path.partition("/b/bucket/o/")[2]
        if not name:
            items = [about(n) for n in bucket.objects if n.startswith(query.get("prefix", ""))]
            return Reply(200, {}, json.dumps({"kind": "storage#objects", "items": items}).encode())
        wanted = int(query.get("generation", bucket.generation))
        if name not in bucket.objects or wanted != bucket.generation:
            return Reply(404, {})
        if query.get("alt") == "media":
            return ranged(bucket.objects[name], request.headers["Range"], {})
        return Reply(200, {}, json.dumps(about(name)).encode())

    web.answer = answer
    return bucket


@pytest.mark.parametrize("name", ["a.x", "t:1/é #1?.x"])
def test_on_gcs_only_new_contents_are_a_change(gcs, name):
    gcs.objects[f"train/{name}"] = DATA
    (file,) = find_files("gs://bucket/train", gcs.options).files
    gcs.metageneration += 1
    assert file.read(5, 50) == DATA[5:50]
    assert find_files("gs://bucket/train", gcs.options).files[0].key == file.key
    gcs.objects[f"train/{name}"], gcs.generation = DATA[::-1], 2
    with pytest.raises(SourceError, match="was changed"):
        file.read(5, 50)
    gcs.objects.clear()
    with pytest.raises(SourceError, match="was removed"):
        file.read(5, 50)


@pytest.mark.parametrize("options", [{}, {"version_aware": False}])
def test_on_gcs_a_name_may_look_like_a_generation(gcs, options):
    gcs.objects["train/take#7"] = DATA
    (file,) = find_files("gs://bucket/train", gcs.options | options).files
    assert file.read(5, 50) == DATA[5:50]
    gcs.generation = 2
    with pytest.raises(SourceError, match="removed"):
        file.read(5, 50)


def test_a_read_from_gcs_is_one_request(web, gcs):
    gcs.objects["a.x"] = DATA
    (file,) = find_files("gs://bucket/*.x", gcs.options).files
    web.requests = []
    assert pickle.loads(pickle.dumps(file)).read(5, 50) == DATA[5:50]
    assert [path.partition("?")[2] for path, _ in web.requests] == ["alt=media&generation=1"]


def test_gcs_is_reached_through_the_proxy(web, gcs, monkeypatch):
    gcs.objects["a.x"] = DATA
    with WebServer(web.folder) as proxy:
        proxy.answer = web.answer
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.delenv("no_proxy")
        assert find_file("gs://bucket/a.x", gcs.options).read(5, 50) == DATA[5:50]
    assert not web.requests


def test_an_azure_blob_that_is_overwritten_after_its_folder_was_listed(web):
    pytest.importorskip("adlfs")
    blob = SimpleNamespace(name="train/a.x", content=DATA, etag="0x1")

    def answer(request):
        path, query = parts_of(request)
        if query.get("comp") == "list":
            prefix = query.get("prefix", "")
            found = (
                f"<Blob><Name>{blob.name}</Name><Properties><Etag>{blob.etag}</Etag>"
                "<BlobType>BlockBlob</BlobType>"
                f"<Content-Length>{len(blob.content)}</Content-Length></Properties></Blob>"
            )
            if "delimiter" in query and "/" in blob.name.removeprefix(prefix):
                found = "<BlobPrefix><Name>train/</Name></BlobPrefix>"
            found = found if blob.name.startswith(prefix) else ""
            page = f'<EnumerationResults ContainerName="box"><Blobs>{found}</Blobs>'
            page += "</EnumerationResults>"
            return Reply(200, {"Content-Type": "application/xml"}, page.encode())
        if path != f"/me/box/{blob.name}":
            return Reply(404, {"x-ms-error-code": "BlobNotFound"})
        headers = {"ETag": f'"{blob.etag}"', "Last-Modified": DATE, "x-ms-blob-type": "BlockBlob"}
        if request.command == "HEAD":
            return Reply(200, headers, blob.content)
        return ranged(blob.content, request.headers["x-ms-range"], headers)

    web.answer, key = answer, base64.b64encode(b"dummy").decode()
    options = {"connection_string": f"AccountName=me;AccountKey={key};BlobEndpoint={web.url}/me"}
    (file,) = find_files("az://box/train", options).files
    assert file.read(5, 50) == DATA[5:50]
    assert subfolders("az://box/train", options) == {}  # as a source looks for classes
    blob.content, blob.etag = DATA[::-1], "0x2"
    with pytest.raises(SourceError, match=r"a\.x' was changed"):
        file.read(5, 50)
    assert find_file("az://box/train/a.x", options).read(5, 50) == DATA[::-1][5:50]
