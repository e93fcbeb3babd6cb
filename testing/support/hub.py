"""A Hub on loopback, for the real client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class Hub:
    def __init__(self):
        self.commits = {}
        self.refs = {}
        self.downloads = []
        self.silent = r"$^"  # a pattern of the paths that get no answer
        self.broken = r"$^"  # and of those that get a 503
        self.is_closing = threading.Event()

    def publish(self, repo, folder, revision="main", extras=()):
        """Adds a commit with the files in `folder`. `extras` names further files, which hold junk."""
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files | dict.fromkeys(extras, b"junk")
        self.refs[repo, revision] = self.refs[repo, commit] = commit
        return commit

    def answer(self, method, path):
        """Returns the status, the headers and the body."""
        if re.search(self.silent, path):
            self.is_closing.wait()
        if re.search(self.broken, path):
            return 503, {}, b""
        about = re.fullmatch(r"/api/models/(.+)/revision/(.+)", path)
        repo, revision, *name = (about or re.fullmatch(r"/(.+?)/resolve/([^/]+)/(.+)", path)).groups()
        if not (commit := self.refs.get((repo, revision))):
            return 404, {"X-Error-Code": "RevisionNotFound" if (repo, "main") in self.refs else "RepoNotFound"}, b""
        files = self.commits[commit]
        if about:
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
        if (content := files.get(name[0])) is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if method == "GET":
            self.downloads += name
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}, content


@contextlib.contextmanager
def local_hub(cache, monkeypatch):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(self.command, unquote(urlsplit(self.path).path))
            with contextlib.suppress(OSError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.is_closing.set()
            server.shutdown()
