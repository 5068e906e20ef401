"""Downloads, from a stand-in for the Hugging Face Hub on loopback."""

import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest

from vidllm.artifacts import hub
from vidllm.errors import VidllmError

COMMIT = "a" * 40
SHARDS = {"language_model.a": "model-1.safetensors", "vision_tower.a": "model-2.safetensors"}
FILES = {
    **dict.fromkeys(("config.json", "tokenizer.json", "vocab.txt", "onnx/config.json", "trainer_state.json"), b"{}"),
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}).encode(),
    **{name: name.encode() for name in [*SHARDS.values(), "pytorch_model.bin"]},
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        status, headers, body = 200, {}, b""
        if "/nowhere" in path or ("/gated/resolve" in path):
            status, headers = (
                (404, {"X-Error-Code": "RepoNotFound"}) if "/nowhere" in path else (403, {"X-Error-Code": "GatedRepo"})
            )
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                for n, b in FILES.items()
            ]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            body = json.dumps(
                {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            ).encode()
        else:
            body = FILES[path.partition(f"{COMMIT}/")[2]]
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def requests(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        server.requests, url = [], f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_XET": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server.requests
        server.shutdown()


def present(folder):
    return {name for name in FILES if (folder / name).exists()}


def test_only_what_is_read_is_downloaded_and_only_once(requests):
    base, small = (
        hub.find("org/model", "model.llm"),
        {"config.json", "tokenizer.json", "vocab.txt", "model.safetensors.index.json"},
    )
    assert base.revision == COMMIT and present(base.files(weights=False)) == small
    assert present(base.files(part=[r"vision_tower\."])) == small | {"model-2.safetensors"}
    assert present(base.files()) == small | {*SHARDS.values()}


@pytest.mark.parametrize(
    ("others", "weights"),
    [([], "model.safetensors"), ([], "pytorch_model.bin"), (["open_clip_config.json"], "open_clip_model.safetensors")],
)
def test_weights_are_found_in_any_format_beside_an_index_that_is_out_of_date(requests, monkeypatch, others, weights):
    for shard in SHARDS.values():
        monkeypatch.delitem(FILES, shard)
    for name in [*others, weights]:
        monkeypatch.setitem(FILES, name, name.encode())
    found = present(hub.find("org/model", "model.llm").files())
    assert {name for name in found if name.endswith((".safetensors", ".bin"))} == {weights}


def test_a_cached_commit_needs_no_call_of_the_hub(requests, monkeypatch):
    folder = (base := hub.find("org/model", "model.llm")).files()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert base.files() == base.files(weights=False) == folder


def test_offline_a_cache_that_lacks_an_unread_file_serves_and_one_that_lacks_weights_says_so(requests, monkeypatch):
    folder = huggingface_hub.snapshot_download("org/model", ignore_patterns=["vocab.txt", "model-1*", "*.bin"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    base = hub.find("org/model", "model.llm")
    assert str(base.files(part=["vision_tower"])) == folder
    with pytest.raises(VidllmError, match=r"HF_HUB_OFFLINE is set, and the cache lacks model-1\.safetensors"):
        base.files()


@pytest.mark.parametrize(("name", "cause"), [("org/gated", "it is gated"), ("org/nowhere", "no such model")])
def test_the_hubs_refusal_is_named(requests, name, cause):
    with pytest.raises(VidllmError, match=f"model.llm: .*{cause}"):
        hub.find(name, "model.llm")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device. Make room, or set HF_HOME"),
        (type("ReadError", (Exception,), {})("peer closed connection"), "ReadError: peer closed connection"),
    ],
)
def test_a_failed_download_is_named(requests, monkeypatch, error, cause):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(VidllmError, match=cause):
        hub.find("org/model", "model.llm")
