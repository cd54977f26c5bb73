"""Just enough of the Hugging Face Hub, on loopback, for the real client to upload and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from huggingface_hub import constants

TOKEN, READ_ONLY_TOKEN = "hf_test", "hf_read"


def read_all(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextmanager
def serving(home):
    """A fake Hub, to which this process's client turns, with an empty cache."""
    with FakeHub() as hub:
        settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": str(home), "HF_HUB_OFFLINE": False}
        settings |= {"HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}"}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        with mock.patch.multiple(constants, HF_HUB_DISABLE_TELEMETRY=True, **settings):
            yield hub
        hub.shutdown()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id -> {"private", "gated", "refs": name -> commit}
        self.commits = {}  # commit -> {path: content}
        self.blobs = {}
        self.refuses_commits = False
        self.outage = None  # a status for every request, or "cut" for downloads that end early
        self.is_mirror = False  # which leaves out the headers that tell one 404 from another
        self.refusal = None  # a status and headers for every request
        self.rejected = []  # lines of a card that its validator does not take
        self.requests = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add(self, repo, files, **settings):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.repos[repo] = {"private": False, "refs": {"main": commit}} | settings
        return commit

    def downloads(self):
        return {path.split("/", 5)[5] for path in self.requests if "/resolve/" in path}

    def files(self, repo, revision="main"):
        return self.commits[self.repos[repo]["refs"][revision]]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, content, status=200, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if self.server.outage == "cut" else content)

    def refuse(self, status, code):
        if self.server.is_mirror:
            return self.reply(b"Not found", status)
        return self.reply({"error": code}, status, X_Error_Code=code)

    @property
    def has_token(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        self.server.requests.append(self.path)
        if refusal := self.server.refusal:
            return self.reply(b"No", refusal[0], **refusal[1])
        if isinstance(self.server.outage, int):
            return self.reply(b"down", self.server.outage)
        if self.path.endswith("/auth-check/write"):
            return self.reply({}) if self.has_token else self.refuse(403, "Forbidden")
        if info := re.fullmatch(r"/api/models/([^/]+/[^/?]+)(?:/revision/([^?]+))?(?:\?.*)?", self.path):
            return self.describe(info[1], info[2] or "main")
        if "/tree/" in self.path:  # transformers looks for optional folders
            return self.refuse(404, "EntryNotFound")
        hub, route = self.server, re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)
        repo = route and hub.repos.get(route[1])
        if not repo or (repo["private"] and not self.has_token):
            return self.refuse(404, "RepoNotFound")
        if repo.get("gated"):
            return self.refuse(403, "GatedRepo")
        commit = repo["refs"].get(route[2], route[2])
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        if (content := hub.commits[commit].get(route[3])) is None:
            return self.refuse(404, "EntryNotFound")
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(content[int(part[1]) : int(part[2]) + 1], 206)
        return self.reply(content, X_Repo_Commit=commit, ETag=f'"{hashlib.sha256(content).hexdigest()}"')

    do_HEAD = do_GET

    def describe(self, name, revision):
        if not (repo := self.server.repos.get(name)):
            return self.refuse(404, "RepoNotFound")
        if not (commit := repo["refs"].get(revision)):
            return self.refuse(404, "RevisionNotFound")
        files = [{"rfilename": path} for path in self.server.commits[commit]]
        return self.reply({"id": name, "sha": commit, "private": repo["private"], "siblings": files})

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.body()
        self.reply({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.path == "/api/validate-yaml":
            errors = [{"message": f"{line} is not allowed"} for line in hub.rejected if line.encode() in body]
            return self.reply({"errors": errors}, 400 if errors else 200)
        if not self.has_token:
            return self.refuse(
                403 if READ_ONLY_TOKEN in self.headers.get("Authorization", "") else 401, "Unauthorized"
            )
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            private = request.get("private") or request.get("visibility") == "private"
            if name not in hub.repos:
                hub.add(name, {".gitattributes": b""}, private=bool(private))
            return self.reply({"url": f"{hub.url}/{name}"})
        if self.path.endswith("/objects/batch"):
            blobs = json.loads(body)["objects"]
            return self.reply(
                {"objects": [b | {"actions": {"upload": {"href": f"{hub.url}/blobs/{b['oid']}"}}} for b in blobs]}
            )
        name, action, revision = re.match(r"/api/models/(.+)/(branch|preupload|commit)/([^?]+)", self.path).groups()
        refs = hub.repos[name]["refs"]
        if action == "branch":
            refs.setdefault(revision, refs["main"])
            return self.reply({})
        if action == "preupload":
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
            return self.reply(
                {
                    "files": [
                        {"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(paths, modes, strict=True)
                    ]
                }
            )
        if hub.refuses_commits:
            return self.refuse(403, "QuotaExceeded")
        entries = [json.loads(line)["value"] for line in body.splitlines()[1:]]
        commit = hashlib.sha1(body).hexdigest()
        hub.commits[commit] = hub.commits[refs[revision]] | {
            e["path"]: hub.blobs[e["oid"]] if "oid" in e else base64.b64decode(e["content"]) for e in entries
        }
        refs[revision] = commit
        return self.reply({"commitUrl": f"{hub.url}/{name}/commit/{commit}", "commitOid": commit})
