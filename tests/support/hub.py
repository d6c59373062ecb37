"""Folders served on loopback, as Hugging Face's hub and as an S3 bucket serve theirs."""

import hashlib
import json
import re
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants
from vllm.transformers_utils import repo_utils

_COMMIT = "c0ffee" + "0" * 34
_LOOPBACK = "127.0.0.1"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__((_LOOPBACK, 0), _Handler)
        self.url = f"http://{_LOOPBACK}:{self.server_port}"
        self.repos: dict[str, Path] = {}
        self.requests = 0
        self.downloads: Counter[str] = Counter()  # of whole files
        self.faults: dict[str, list[int]] = {}  # the statuses with which a file's next reads fail

    def publish(self, folder) -> str:
        """Its name, which is new to every cache."""
        name = f"tests/{hashlib.sha1(str(folder).encode()).hexdigest()[:12]}"
        self.repos[name] = Path(folder)
        return name

    def stop(self):
        self.shutdown()
        self.server_close()
        repo_utils.list_repo_files.cache_clear()  # as for a new process


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        url = urlsplit(self.path)
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        found = re.fullmatch(r"(/api/models)?/(tests/\w+)/?(.*)", unquote(url.path))
        repo = found[2] if found else f"tests/{prefix.strip('/')}"
        if (folder := self.server.repos.get(repo)) is None:
            return self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
        if not found:  # a bucket's listing
            rows = (
                f"<Contents><Key>{prefix.strip('/')}/{name}</Key><Size>{path.stat().st_size}</Size></Contents>"
                for name, path in files.items()
            )
            return self._send(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())
        if not found[1]:
            return self._send_file(name := re.sub(r"^resolve/\w+/", "", found[3]), files.get(name))
        answer = dict(id=repo, sha=_COMMIT, siblings=[dict(rfilename=name) for name in files])
        if found[3].startswith("tree/"):
            answer = [dict(type="file", path=n, size=p.stat().st_size, oid=_tag(p)) for n, p in files.items()]
        return self._send(200, json.dumps(answer).encode())

    do_HEAD = do_GET

    def _send_file(self, name, path):
        headers = {"X-Repo-Commit": _COMMIT}
        if path is None:
            return self._send(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET" and self.server.faults.get(name):
            return self._send(self.server.faults[name].pop(0))
        data, headers = path.read_bytes(), headers | {"ETag": f'"{_tag(path)}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self._send(206, data[start:stop], headers)
        self.server.downloads[name] += self.command == "GET"
        return self._send(200, data, headers)

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _tag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@contextmanager
def serving(cache):
    """A `Hub` that this process takes for the real one, with an empty cache. No other host can be reached."""
    hub, resolve = Hub(), socket.getaddrinfo

    def only_loopback(host, *arguments, **named):
        if host != _LOOPBACK:
            pytest.fail(f"{host} was asked for")
        return resolve(host, *arguments, **named)

    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        settings = dict(ENDPOINT=hub.url, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=False)
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | dict(HF_HUB_DISABLE_IMPLICIT_TOKEN=True)).items():
            patch.setattr(constants, name, value)
        for client in huggingface_hub.hf_api.api, repo_utils.hf_api():
            patch.setattr(client, "endpoint", hub.url)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        for name in ("no_proxy", "NO_PROXY"):
            patch.setenv(name, _LOOPBACK)
        bucket = dict(
            ENDPOINT_URL=hub.url, ACCESS_KEY_ID="test", SECRET_ACCESS_KEY="test", REGION="us-east-1"
        )
        for name, value in (bucket | dict(EC2_METADATA_DISABLED="true")).items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING", "0")
        try:
            yield hub
        finally:
            hub.stop()
            huggingface_hub.HfFileSystem.clear_instance_cache()
