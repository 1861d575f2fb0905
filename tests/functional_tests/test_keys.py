"""A key goes only to the server that it was given for, and into no error."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatron_ext import api
from megatron_ext.serving.http import RequestFailed, Server
from tests.support.runs import train

KEY = "sk-for-one-server"


class Handler(BaseHTTPRequestHandler):
    """Refuses every request, and quotes its key."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.keys.add(self.headers["Authorization"])
        self.send_response(307 if self.server.redirect else 401)
        self.send_header("Location", self.server.redirect)
        self.end_headers()
        self.wfile.write(f"Wrong key: {self.headers['Authorization']}".encode())

    def log_message(self, *_):
        pass


@contextmanager
def refusing(host="127.0.0.1"):
    with ThreadingHTTPServer((host, 0), Handler) as server:
        vars(server).update(keys=set(), redirect="", url=f"http://{host}:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    monkeypatch.setenv("MINE", KEY)
    with refusing() as server:
        yield server


@pytest.fixture(params=["generate", "features"])
def section(request):
    return request.param


@pytest.fixture
def refusal(section, server, tiny_run):
    def ask(*overrides):
        config = api.load_config([*tiny_run, f"{section}.server={server.url}", *overrides])
        with pytest.raises(api.UserError) as refused:
            (api.generate if section == "generate" else api.train)(config)
        return str(refused.value)

    return ask


def test_no_key_is_sent_unless_one_is_named(refusal, server, section):
    assert f"Set {section}.api_key_env" in refusal()
    assert server.keys == {None}


def test_a_named_key_is_sent_and_is_in_no_error(refusal, server, section):
    assert "Wrong key: Bearer [key]. Check the key in $MINE" in refusal(f"{section}.api_key_env=MINE")
    assert server.keys == {f"Bearer {KEY}"}


def test_a_named_variable_that_is_empty_is_refused_and_not_quoted(refusal, server, section):
    error = refusal(f"{section}.api_key_env={KEY}")
    assert f"{section}.api_key_env names a variable that is empty" in error
    assert KEY not in error
    assert not server.keys


def test_a_redirect_is_not_followed(refusal, server, section):
    with refusing() as other:
        server.redirect = other.url
        assert "HTTP 307" in refusal(f"{section}.api_key_env=MINE")
    assert not other.keys


@pytest.mark.parametrize("generates_elsewhere", [True, False])
def test_generate_servers_key_does_not_go_to_features_server(server, tiny_run, generates_elsewhere):
    settings = [*tiny_run, f"features.server={server.url}", "generate.api_key_env=MINE"]
    with refusing() as other, pytest.raises(api.UserError, match="HTTP 401"):
        train(*settings, *[f"generate.server={other.url}"] * generates_elsewhere)
    assert server.keys == {None}


@pytest.mark.parametrize(("key_env", "seen"), [(None, {None}), ("MINE", set())])
def test_a_proxy_sees_no_key(server, monkeypatch, key_env, seen):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    with refusing("127.0.0.2") as behind, pytest.raises(RequestFailed):
        Server(behind.url, 60, key_env, proxied=True).post("/", {})
    assert server.keys == seen


def test_openais_variable_is_for_its_own_address_over_tls(server):
    """Nothing is sent."""
    others = ["http://api.openai.com", "https://api.openai.com:8443", "https://api.openai.com.example"]
    hidden = [Server(f"{url}/v1", 1).without_key("sk-for-openai") for url in ["https://api.openai.com", *others]]
    assert hidden == ["[key]", *["sk-for-openai"] * 3]
