"""An OpenAI-compatible server on loopback. A prompt that names a fault gets that fault, the first time it is asked."""

import json
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-never-log-this"
FAULTS = ["500", "429", "hang up", "not json", "no choices", "too slow", "drips"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        said = request["messages"][-1]["content"] if self.path == "/v1/chat/completions" else f"seed {request['seed']}"
        with server.lock:
            server.asked[said] += 1
            server.requests.append(request)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        time.sleep(0.02)
        if said in server.held:
            server.release.wait(300)
        with server.lock:
            server.active -= 1
        fault = said if server.asked[said] == 1 or server.always else None
        choice = {
            "message": {"content": f"re: {said}"},
            "text": said,
            "finish_reason": "length" if said == "long" else "stop",
        }
        answer = {"choices": [] if fault == "no choices" else [choice]}
        server.amend(request, answer)
        status, body = 200, json.dumps(answer)
        if self.headers.get("Authorization", f"Bearer {KEY}") != f"Bearer {server.key}":  # Its first key is optional.
            status, body = 401, f"Wrong key: {self.headers['Authorization']}"
        elif said == "too long" or said in server.refused:
            status, body = 400, "This exceeds the context."
        elif said == "no tool flags":
            status, body = 400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        elif fault in ("500", "429"):
            status, body = int(fault), f"Busy, {KEY}"
        elif fault in ("hang up", "too slow"):
            server.release.wait(4 if fault == "too slow" else 0)
            return
        elif fault == "drips":
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
                while not server.release.wait(0.2):
                    self.wfile.write(b"a")
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"<html>" if fault == "not json" else body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def faulty_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(lock=threading.Lock(), asked=Counter(), active=0, most_active=0, always=False, key=KEY)
        vars(server).update(
            held=set(), release=threading.Event(), setting=f"generate.server=http://127.0.0.1:{server.server_port}"
        )
        vars(server).update(refused=set(), requests=[], amend=lambda request, answer: None)
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.release.set()
            server.shutdown()
