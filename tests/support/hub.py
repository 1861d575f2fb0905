"""A mirror of the hub on loopback, which serves folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        parts = path.removeprefix("/api/models").strip("/").split("/")
        folder = hub.repositories.get("/".join(parts[:2]))
        if folder is None:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        files = {file.name: file.read_bytes() for file in sorted(folder.iterdir()) if file.is_file()}
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        commit = hashlib.sha1(str(hashes).encode()).hexdigest()
        if path.startswith("/api/"):
            listing = [{"type": "file", "path": n, "size": len(files[n]), "oid": oid} for n, oid in hashes.items()]
            found = listing if "tree" in parts else {"id": "/".join(parts[:2]), "sha": commit}
            return self.reply(200, {}, json.dumps(found).encode()) if hub.kind == "whole" else self.reply(404, {})
        name = "/".join(parts[4:])
        if name in hub.failing:
            return self.reply(hub.failing[name], {})
        if name not in files:
            return self.reply(
                404, {} if hub.kind == "bare" else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashes[name]}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def mirror(cache, kind="whole"):
    """An `unlisted` one answers 404 for listings, and a `bare` one doesn't say why it has no such file either."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        vars(hub).update(kind=kind, repositories={}, failing={}, asked=[])
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {  # The library reads HF_ENDPOINT and the like into these when it is imported.
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "AGENT_HARNESSES_PATH": str(cache / "harnesses"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            with patch.multiple(constants, **settings):
                yield hub
        finally:
            hub.shutdown()
