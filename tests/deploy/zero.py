"""ZeroGPU's scheduler on loopback. Run as a program, this starts ./app.py with the real `spaces` package, whose
workers find the pretend GPU."""

import json
import math
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit


class Scheduler(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls, self.idle, self.spent = [], True, False
        self.runs_left, self.expired_tokens = math.inf, set()
        self.before_release = lambda: None
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def environment(self, folder):
        (folder / "cgroup").write_text("1:devices:/test\n")
        return {
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": f"http://127.0.0.1:{self.server_port}",
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(folder / "cgroup"),
            "ZEROGPU_OFFLOAD_DIR": str(folder / "offload"),
            "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": str(folder / "nothing"),  # or it deletes downloaded weights
        }

    def asked(self, route):
        return [arguments for path, arguments in self.calls if path == route]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        address, status, headers = urlsplit(self.path), 200, {}
        arguments = dict(parse_qsl(address.query))
        self.server.calls.append((address.path, arguments))
        reply = {"idle": self.server.idle, "nvidiaIndex": 0, "nvidiaUUID": "GPU-0", "allowToken": "token"}
        if address.path == "/release":
            self.server.before_release()
        elif address.path == "/schedule":
            if arguments.get("token") in self.server.expired_tokens:
                status = 401
            elif self.server.spent or not self.server.runs_left:
                wait_s = 600 if self.server.spent else 0  # By the 0, `spaces` knows that it is the limit on runs.
                status, reply, headers = 429, {"left": 3, "wait": wait_s}, {"X-Approve-Result": "quota-exceeded"}
            else:
                self.server.runs_left -= 1
        body = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def start_app():
    sys.path[0] = str(Path.cwd())
    from spaces.zero import torch as imitation

    from vlmdemo.engine.zerogpu import call, worker

    init, pack = imitation.init, imitation.pack

    def init_on_the_pretend_gpu(uuid):
        from tests.engine.pretend_gpu import cuda

        cuda.install()
        init(uuid)

    def pack_and_tell():
        Path("packed").write_text(str(size := pack()))
        return size

    imitation.init, imitation.pack = init_on_the_pretend_gpu, pack_and_tell
    worker._MARGIN_S = -600  # however busy this machine is, no answer runs out of time
    call._QUICK_ANSWER_S = 10  # so that four cells of a batch fill a call
    runpy.run_path("app.py", run_name="__main__")


if __name__ == "__main__":
    start_app()
