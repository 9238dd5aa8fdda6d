"""A hub on loopback that serves local folders, and fails in the ways the real one does."""

import hashlib
import json
import re
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "a" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders, self.gated, self.broken, self.fetched = {}, set(), set(), []
        self.weights_delay_s, self.revisions = 0, set()  # the latter as asked for, with their models
        self.stalls, self.hung_up = False, threading.Event()  # whether weights stop coming halfway
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        api, model, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        if model not in hub.folders:
            return self._reply(404, headers={"X-Error-Code": "RepoNotFound"})
        hub.revisions.add((model, [*rest.split("/")[2:3], "main"][0]))
        files = {file.name: file for file in Path(hub.folders[model]).iterdir() if file.is_file()}
        if api and rest.startswith("/tree"):
            tree = [{"type": "file", "path": name, "size": files[name].stat().st_size, "oid": COMMIT} for name in files]
            return self._reply(200, json.dumps(tree).encode())
        if api:
            return self._reply(200, json.dumps({"id": model, "sha": COMMIT}).encode())
        if model in hub.gated:
            return self._reply(403, headers={"X-Error-Code": "GatedRepo"})
        name = rest.rpartition("/")[2]
        if name not in files:
            return self._reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if self.command == "GET":
            hub.fetched.append(name)
            if name.endswith(".safetensors"):
                time.sleep(hub.weights_delay_s)
                if model in hub.broken:
                    return self._reply(410)
        body = files[name].read_bytes()
        return self._reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()})

    do_HEAD = do_GET

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "GET":
            return
        if self.server.stalls and self.path.endswith(".safetensors"):
            self.wfile.write(body[: len(body) // 2])
            if select.select([self.connection], [], [], 120)[0]:
                self.server.hung_up.set()
        else:
            self.wfile.write(body)

    def log_message(self, *args):
        pass
