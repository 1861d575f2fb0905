"""A server of hidden states on loopback, which can be made to fail. test_engine.py has the real vLLM."""

import fcntl
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


class Handler(BaseHTTPRequestHandler):
    """Gives a model's true states until `server.left` runs out, and then shows `server.fault`."""

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.left -= 1
            fault = server.fault if server.left < 0 else None
            tokens, last = list(request["prompt"]), []
            with server.model.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0])):
                for _ in range(request["max_tokens"]):
                    output = server.model(torch.tensor([tokens]), output_hidden_states=True)
                    tokens.append(int(output.logits[0, -1].argmax()))
        if fault == "dies":
            return
        path = server.folder / ("notes.txt" if fault == "other file" else f"{request['request_id']}.safetensors")
        states = torch.stack([*output.hidden_states[2:5], last[-1]], 2)[0]
        if fault != "other file":
            save_file(
                {"hidden_states": states, "token_ids": torch.tensor(tokens[:-1]) + (fault == "other tokens")}, path
            )
            lock = path.with_name(f"{path.name}.lock").open("w")
            if fault == "hangs":
                fcntl.flock(lock, fcntl.LOCK_EX)
                server.held.append(lock)
        answer = {"token_ids": tokens[len(request["prompt"]) :]}
        self.send_response(200)
        self.end_headers()
        reply = {"choices": [answer], "kv_transfer_params": {"hidden_states_path": str(path)}}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def stand_in_python(folder, serve):
    """For `engine.python`. It claims a vLLM that can do the job, and serves by running the shell's `serve`."""
    abilities = json.dumps({"version": "0.32.0", "gives_states": True, "context": 100_000})
    (path := folder / "python").write_text(
        f"#!/bin/sh\nif [ $2 = describe ]; then echo 'described {abilities}'; exit; fi\n{serve}\n"
    )
    path.chmod(0o755)
    return path


@contextmanager
def failing_server(target, folder, fault, after):
    folder.mkdir(exist_ok=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        model = AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
        vars(server).update(model=model, folder=folder, fault=fault, left=after, lock=threading.Lock(), held=[])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
