"""An OpenAI-compatible server on loopback that says what it is told to, and fails in the ways that real ones do."""

import json
import select
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# In a script: say nothing until the client hangs up; send only pings until then; break the connection.
WAIT, PING, DROP = object(), object(), object()


class FakeServer(ThreadingHTTPServer):
    request_queue_size = 64  # A batch connects several times at once.

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script = [{"content": "A "}, {"content": "cat."}]  # deltas
        self.refusal = self.prompt_tokens = None  # a status with its message; the count to report
        self.models, self.owner = ["served"], "vllm"
        self.details = {}  # further fields of a model's entry in the list, by its name
        self.pages = {}  # JSON to give in place of the list of models, by its path
        self.pause_s = 0  # before each delta
        self.replies = []  # to give first, as they are: a status, headers and a body
        self.gate = threading.Barrier(1)  # which each request must pass
        self.scripts = []  # to follow first, one for each request
        self.write_reply = None  # If set, it turns a request's body into the text to give in place of the script.
        self.bodies, self.keys, self.hung_up = [], [], threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def entry(self, model, **others):
        return {"name": "far", "id": model, "url": self.url, "served_as": "served"} | others

    def close(self):
        self.gate.abort()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        server = self.server
        models = [{"id": name, "owned_by": server.owner} | server.details.get(name, {}) for name in server.models]
        body = json.dumps(server.pages.get(self.path) or {"object": "list", "data": models}).encode()
        self._head(200, {"Content-Type": "application/json", "Content-Length": len(body)})
        self.wfile.write(body)

    def do_POST(self):
        server, self.close_connection = self.server, True
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.bodies.append(self.body)
        server.keys.append(self.headers["Authorization"])
        server.gate.wait(60)
        try:
            if server.replies:
                self._reply(*server.replies.pop(0))
            elif server.refusal:
                self._reply(server.refusal[0], {"Retry-After": 7}, {"error": {"message": server.refusal[1]}})
            elif server.bodies[-1].get("stream"):
                self._stream(server)
            else:
                self._reply(200, {}, {"choices": [{"index": 0, "message": {"content": "A cat."}}]})
        except ConnectionError:  # The client has hung up while the reply was still being written.
            server.hung_up.set()

    def _reply(self, status, headers, body):
        body = (body if isinstance(body, str) else json.dumps(body)).encode()
        # Unless it is told of the closing, a client that retries at once may send on the connection that is closing.
        self._head(
            status, {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"} | headers
        )
        self.wfile.write(body)

    def _stream(self, server):
        self._head(200, {"Content-Type": "text/event-stream", "Connection": "close", "Transfer-Encoding": "chunked"})
        script = [{"content": server.write_reply(self.body)}] if server.write_reply else server.script
        for step in server.scripts.pop(0) if server.scripts else script:
            time.sleep(server.pause_s)
            if step is WAIT and select.select([self.connection], [], [], 60)[0]:
                server.hung_up.set()
            while step is PING and not select.select([self.connection], [], [], 0.2)[0]:
                self._event(json.dumps({"choices": [{"index": 0, "delta": {"content": ""}}]}))
            if step in (WAIT, PING, DROP):
                return
            self._event(json.dumps(step if "error" in step else {"choices": [{"index": 0, "delta": step}]}))
        self._event(json.dumps({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}))
        if server.prompt_tokens:
            usage = {"prompt_tokens": server.prompt_tokens, "completion_tokens": 5}
            self._event(json.dumps({"choices": [], "usage": usage}))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _event(self, data):
        line = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))

    def log_message(self, *args):
        pass
