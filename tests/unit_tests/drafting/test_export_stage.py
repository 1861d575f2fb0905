"""`export` on the first release's stored run, with a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from megatron_ext import api
from megatron_ext.evaluation.acceptance import tally_prompts
from megatron_ext.files import digest, read_json, write_json
from megatron_ext.run.drafts import draft_digest
from tests.support.runs import ROOT


class Hub(BaseHTTPRequestHandler):
    """The one repository me/draft."""

    def do_GET(self):
        hub = self.server
        if "/resolve/" in self.path:
            self.wfile.write(self.do_HEAD())
            return
        files = [{"rfilename": name} for name in hub.files]
        for file in files:
            if file["rfilename"].endswith(".safetensors"):
                sha256 = hashlib.sha256(hub.files[file["rfilename"]]).hexdigest()
                file["lfs"] = {"size": 1, "sha256": sha256, "pointerSize": 1}
        found = {"id": "me/draft", "private": hub.private, "siblings": files, "sha": "0" * 40}
        self.reply(found, 404 if hub.private is None else 200)

    def do_HEAD(self):
        content = self.server.files[self.path.rpartition("/")[2]]
        self.send_response(200)
        headers = {"X-Repo-Commit": "0" * 40, "ETag": hashlib.sha256(content).hexdigest()}
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != "Bearer writes":
            self.reply({"error": "This token may not write."}, 403)
        elif self.path == "/api/repos/create":
            asked, exists = json.loads(body), hub.private is not None
            if not exists:
                hub.private = asked.get("private") or asked.get("visibility") == "private"
            self.reply({"url": f"{hub.url}/me/draft"}, 409 if exists else 200)
        elif self.path.endswith("/preupload/main"):
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            self.reply({"files": [{"path": file["path"], **inline} for file in json.loads(body)["files"]]})
        elif self.path.endswith("/commit/main"):
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            hub.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply({"commitUrl": f"{hub.url}/me/draft/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            self.reply({}, 200 if self.path == "/api/validate-yaml" else 404)

    def reply(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.private, server.files = f"http://127.0.0.1:{server.server_port}", None, {}
        # The library reads HF_ENDPOINT and the like into these when it is imported.
        settings = {"ENDPOINT": server.url, "HF_TOKEN_PATH": str(tmp_path / "no token"), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "writes")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "v1") / "run"


def export(run, *settings):
    return api.export(api.load_config([f"output_dir={run}", *settings]))


def test_target_name_gives_an_old_checkpoint_its_family(run, log):
    assert "unchecked" in (export(run) / "README.md").read_text()
    card = (export(run, f"target.name={run.parent / 'target'}") / "README.md").read_text()
    assert ("unchecked" in card, str(run.parent) in card, "trtllm-serve" in card) == (False, False, True)
    assert f"vllm serve {run.parent / 'target'} " in log.text


def test_an_export_keeps_and_quotes_its_own_evaluation_and_sets_another_drafts_aside(run):
    parts = {"by_group": {}, "by_context": {}, "by_chain_length": [], "recommended": [], "baseline": None}
    write_json(run / "eval.json", tally_prompts([[1, 2]], 3) | parts | {"draft_digest": draft_digest(run / "draft")})
    write_json(run / "speedup.json", {"draft_digest": "another's"})
    assert "Acceptance length 2.500" in (export(run) / "README.md").read_text()
    assert [path.name for path in run.glob("*.json")] == ["eval.json"]
    assert [read_json(path) for path in run.glob("earlier/speedup-*.json")] == [{"draft_digest": "another's"}]


def test_an_evaluation_that_names_no_draft_is_kept_aside_and_not_quoted(run):
    (run / "report.html").write_text("9.999 acceptance length")
    write_json(run / "eval.json", {"acceptance_length": 9.999})
    export(run)
    assert not (run / "eval.json").exists()
    assert [read_json(path) for path in run.glob("earlier/eval-*")] == [{"acceptance_length": 9.999}]
    assert "9.999" not in (run / "report.html").read_text()


@pytest.mark.parametrize(("kind", "cause"), [("skipped", "as not finite"), ("idle", "a gradient of zero")])
def test_a_checkpoint_with_no_useful_step_is_not_exported(run, kind, cause):
    shutil.rmtree(run / "draft")
    path = run / "checkpoints" / "step-00000001" / "manifest.json"
    manifest = read_json(path)
    del manifest["checksum"]
    manifest["position"][kind] = 1
    write_json(path, manifest | {"checksum": digest(manifest)})
    with pytest.raises(api.UserError, match=rf"{cause}, so its draft is untrained.*ower optimizer\.lr"):
        export(run)
    assert not (run / "draft").exists()


def test_a_push_makes_a_private_repository_with_the_very_files(hub, run):
    (run / "draft" / "notes.txt").write_text("private")
    for folder in (run, run.with_name("next week")):
        step = f"checkpoint.path={run / 'checkpoints' / 'step-00000001'}"
        draft = export(folder, step, "export.push_to=me/draft")
        assert hub.private is True
        assert hub.files == {path.name: path.read_bytes() for path in draft.iterdir() if path.name != "notes.txt"}
    assert b'"model": "me/draft"' in hub.files["README.md"]


@pytest.mark.parametrize("name", ["README.md", "config.json", "model.safetensors"])
def test_a_draft_that_was_changed_on_the_hub_is_not_replaced(hub, run, name):
    hub.files["LICENSE"], hub.private = b"mine", True
    export(run, "export.push_to=me/draft")
    hub.files[name] = b" " + hub.files[name]
    before = dict(hub.files)
    with pytest.raises(api.UserError, match="has been changed since it was pushed"):
        export(run, "export.push_to=me/draft")
    assert (hub.files, before["LICENSE"]) == (before, b"mine")


def test_a_public_repository_must_be_asked_for(hub, run):
    export(run, "export.push_to=me/draft", "export.private=false")
    assert hub.private is False
    hub.files.clear()
    with pytest.raises(api.UserError, match=r"is public\. Set export\.private=false"):
        export(run, "export.push_to=me/draft")
    assert not hub.files


@pytest.mark.parametrize(
    ("token", "files", "cause"),
    [
        ("", {}, "needs a token"),
        ("reads", {}, "draft is whole in .* may not write"),
        ("writes", {"tokenizer.json": b"", "config.json": b""}, "holds another model"),
        ("writes", {"model.safetensors": b"a", "config.json": b"b", "README.md": b"c"}, "holds another model"),
        ("writes", {"README.md": b"mine"}, "holds another model"),
    ],
)
def test_a_push_that_cannot_work_says_why_and_changes_nothing(hub, run, monkeypatch, token, files, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.files, hub.private = dict(files), True if files else None
    with pytest.raises(api.UserError, match=cause):
        export(run, "export.push_to=me/draft")
    assert hub.files == files
