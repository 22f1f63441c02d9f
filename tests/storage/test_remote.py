import base64
import email.utils
import json
import os
import pickle
import sys
import time
import traceback
import urllib.parse
from pathlib import Path

import numpy as np
import pytest

import jaxbatch as jb
from jaxbatch.errors import SourceError
from jaxbatch.storage import remote, remote_listing
from jaxbatch.storage.cache import Cache
from jaxbatch.storage.listing import find_file
from jaxbatch.storage.urls import shown
from jaxbatch.threads import CancellableThread, Cancelled
from tests.helpers import read_all, write_files
from tests.servers import Reply, WebServer

DATA = np.random.default_rng(0).bytes(600_000)


@pytest.fixture
def url(web):
    os.utime(write_files(web.folder, {"a.x": DATA}) / "a.x", (0, 0))
    return f"{web.url}/a.x"


def uncached(url, options=None):
    return jb.Files(url, label=None, cache_bytes=0, cache_dir=False, storage_options=options)


def contents(url, options=None):
    return read_all(uncached(url, options))["data"].tolist()


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "cut", "short", "shifted"])
def test_passing_faults_are_retried(web, url, fault):
    web.faults.append(fault)
    file = find_file(url)
    web.faults.extend([fault, None, fault] if fault == "short" else [fault] * 2)
    assert file.read(10, 9000) == DATA[10:9000]
    assert not web.faults


def test_a_server_that_hangs_is_retried(web, url):
    aiohttp = pytest.importorskip("aiohttp")
    source = uncached(url, {"timeout": aiohttp.ClientTimeout(sock_read=0.2)})
    web.delay, asked = 1, len(web.requests)
    with pytest.raises(SourceError, match=r"tries \(\w*Timeout"):
        source.read([0])
    assert len(web.requests) > asked + 1


def test_a_page_of_links_that_fails_is_not_taken_for_empty(web):
    write_files(web.folder, {"a/1.x": b"1", "b/2.x": b"2"})
    web.faults.extend([None, 503])
    assert len(uncached(web.url + "/")) == 2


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
        source = uncached(f"{server.url}/a.x")
    with pytest.raises(SourceError, match=r"tries \(\w*Connect"):
        source.read([0])


def test_a_refusal_is_not_retried(web, url):
    web.down = 403
    with pytest.raises(SourceError, match=r"status 403.*credentials"):
        uncached(url)
    assert len(web.requests) == 1


def test_a_reply_that_is_compressed_in_transit_is_not_taken_for_the_file(web, url):
    web.faults.append("gzip")
    with pytest.raises(SourceError, match="CompressedInTransit"):
        uncached(url)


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
        uncached(url)


def test_a_server_that_starts_to_ignore_ranges(web, url):
    file = find_file(url)
    web.ranges = False
    assert file.read(400_000, 400_009, Cache()) == DATA[400_000:400_009]


@pytest.mark.parametrize("versions", [True, False])
def test_a_later_run_never_gets_an_old_object_from_the_folder(web, url, versions):
    web.versions = versions
    assert jb.Files(url, label=None)[0]["data"] == DATA
    write_files(web.folder, {"a.x": DATA[::-1]})
    assert jb.Files(url, label=None)[0]["data"] == DATA[::-1]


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
        uncached(url)


@pytest.mark.parametrize("versions", [True, False])
@pytest.mark.parametrize(
    ("page", "message"),
    [
        (Reply(200, {"Content-Type": "text/html"}, b"<html>" * 999, False), "a web page.*Renew"),
        (Reply(200, {"Content-Type": "text/html"}, b"<" * 100), "a web page.*Renew"),
        (Reply(200, {}, b'{"error": "log in"}' * 99, False), "was changed"),
    ],
    ids=["without a length", "of the same length", "of no type"],
)
def test_a_login_page_is_neither_data_nor_cached(web, versions, page, message):
    web.versions, url = versions, f"{web.url}/a.x"
    write_files(web.folder, {"a.x": DATA[:100]})
    source = jb.FileBlocks(url, block_size=100)
    web.answer = lambda request: page if request.path == "/in" else Reply(302, {"Location": "/in"})
    with pytest.raises(SourceError, match=rf"a\.x' .*{message}"):
        list(jb.Loader(source, 1, on_error="mask"))
    assert not list(web.folder.parent.glob("cache/*/*"))
    web.answer = lambda request: None
    assert read_all(jb.FileBlocks(url, block_size=100))["block"].tobytes() == DATA[:100]


def test_a_link_that_has_already_expired(web, url):
    page = Reply(200, {"Content-Type": "text/html"}, b"<html>Log in</html>", False)
    web.answer = lambda request: None if request.path == "/" else page
    with pytest.raises(jb.DataError, match="has not expired"):
        jb.FileBlocks(url)
    with pytest.raises(SourceError, match=r"a\.x' leads to a web page"):
        read_all(jb.FileBlocks(web.url + "/"))


@pytest.mark.parametrize(("name", "kind"), [("a.x", "text/plain"), ("a.HTML", "text/html")])
def test_a_file_that_comes_without_a_length_is_still_read(web, name, kind):
    web.answer = lambda request: Reply(200, {"Content-Type": kind}, DATA, False)
    assert find_file(f"{web.url}/{name}").read(5, 50) == DATA[5:50]


@pytest.mark.parametrize(
    "options_for",
    [
        lambda who: {"params": {"key": who}},
        lambda who: {"headers": {"Authorization": who}},
        lambda who: {"client_kwargs": {"headers": {"Authorization": who}}},
    ],
    ids=["params", "headers", "the client's headers"],
)
def test_objects_that_differ_only_in_their_options_are_cached_apart(web, options_for):
    def answer(request):
        who = request.headers.get("Authorization") or request.path.partition("=")[2]
        return Reply(200, {"ETag": '"1"'}, who.encode()[::-1])

    web.answer = answer
    for requests in (2, 1):  # The second time, only the listing asks.
        for who in ("hunter2", "hunter3"):
            web.requests = []
            source = jb.FileBlocks(f"{web.url}/a.x", block_size=7, storage_options=options_for(who))
            assert read_all(source)["block"].tobytes() == who.encode()[::-1]
            assert len(web.requests) == requests
    kept = [e.name.encode() + e.read_bytes() for e in web.folder.parent.glob("cache/*/*")]
    assert [b"hunter" in entry for entry in kept] == [False, False]


def test_a_copy_shares_the_cache_whatever_its_options_are(web, url):
    file = find_file(url, {"trace_request_ctx": object()})
    assert pickle.loads(pickle.dumps(file)).key == file.key


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/k%3Dv%2A.x?sig=a%2Ab%3D%2f%7E&to=[*]", "/k%3Dv%2A.x?sig=a%2Ab%3D%2f%7E&to=[*]"),
        ("/b/../k%3Dv 100%.x?sig=%2A%2541", "/k%3Dv%20100%25.x?sig=%2A%2541"),
    ],
)
def test_a_signed_url_is_sent_as_it_is_spelled(web, redirected, given, sent):
    def answer(request):
        if request.path == "/a.x":
            return Reply(302, {"Location": web.url + given})
        return None if request.path == sent else Reply(403, {})

    web.answer = answer
    write_files(web.folder, {urllib.parse.unquote(sent[1:].partition("?")[0]): DATA})
    assert contents(web.url + ("/a.x" if redirected else given)) == [DATA]


@pytest.mark.parametrize("folder", ["é t=1", "%C3%A9%20t%3D1"])
def test_a_folder_may_be_spelled_with_escapes_or_without(web, folder):
    write_files(web.folder, {"é t=1/ü 1.x": b"1"})
    for ending in ("/", "/*.x", "/ü 1.x"):
        assert contents(f"{web.url}/{folder}{ending}") == [b"1"]


def test_the_proxy_of_the_environment_is_used(web, url, monkeypatch):
    with WebServer(web.folder) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        monkeypatch.delenv("no_proxy")
        assert find_file(url).read(5, 50) == DATA[5:50]
        assert ([path for path, _ in proxy.requests], web.requests) == ([url, url], [])
        proxy.down = 407
        with pytest.raises(SourceError, match="status 407"):
            find_file(url.replace("http:", "https:"))
        assert proxy.requests[-1][0] == web.url.removeprefix("http://")  # for a tunnel
        assert find_file(url, {"client_kwargs": {"trust_env": False}}).size == len(DATA)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert find_file(url).size == len(DATA)


def test_netrc_does_not_clash_with_a_header(web, url, tmp_path):
    (tmp_path / "NETRC").write_text("machine 127.0.0.1 login me password other")
    assert contents(url, {"headers": {"Authorization": "Bearer 1"}}) == [DATA]


def test_a_client_of_the_users_own_is_left_alone(web, url):
    async def get_client(**options):
        return pytest.importorskip("aiohttp").ClientSession(trust_env=False, **options)

    assert contents(url, {"get_client": get_client}) == [DATA]


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_wait_that_the_server_asks_for_is_kept(web, url, clock, form):
    def answer(request):
        date = email.utils.formatdate(time.time() + 201, usegmt=True)
        if clock.now < 200:
            return Reply(429, {"Retry-After": 200 if form == "seconds" else date})
        return None

    web.answer = answer
    web.faults.extend([None, 503])  # which still has its own time to pass
    assert find_file(url).size == len(DATA)
    assert len(web.requests) == 3
    assert 200 <= clock.now < 202


def test_a_wait_that_is_too_long_stops_the_run_at_once(web, url, clock, monkeypatch):
    web.answer = lambda request: Reply(503, {"Retry-After": 3600}) if clock.now < 3600 else None
    with pytest.raises(SourceError, match=r"wait of 3,600 seconds.*JAXBATCH_RETRY_SECONDS"):
        uncached(url)
    assert clock.now == 0
    monkeypatch.setenv("JAXBATCH_RETRY_SECONDS", "3600")
    assert find_file(url).size == len(DATA)


@pytest.mark.parametrize(("after", "longest"), [("50", 600), ("soon", 60)])
def test_a_server_cannot_ask_for_waits_for_ever(web, url, clock, after, longest):
    web.answer = lambda request: Reply(429, {"Retry-After": after})
    with pytest.raises(SourceError, match="status 429"):
        uncached(url)
    assert longest / 2 < clock.now <= longest + 1e-6
