"""As much of the Hugging Face Hub as reading a dataset or a tokenizer needs."""

import hashlib
import json
import posixpath
import re
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

from tests.corpus.serving import Handler, Server

TOKEN = "hf_hunter2hunter2"
COMMIT = "0" * 40


class HubHandler(Handler):
    """Like the Hub, it answers its API itself, and sends the reader of a file on to another server."""

    def do_GET(self):
        url = urlsplit(self.path)
        route = r"(/api)?(?:/datasets)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        is_api, repo, action, revision, path = re.fullmatch(route, url.path).groups("")
        revision, path = unquote(revision) or "main", unquote(path)
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.is_limited():
            self.reply(429, {"RateLimit": '"api";r=0;t=200', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'})
        elif repo not in self.server.repositories or ("private" in repo and not is_known):
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif (files := self.server.repositories[repo].get(revision)) is None:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            self.tree(files, path, "recursive=true" in url.query.lower())
        elif is_api:
            self.reply(200, body=json.dumps({"id": repo, "sha": COMMIT}).encode())
        elif "gated" in repo and not is_known:
            self.reply(403, {"X-Error-Code": "GatedRepo"})
        elif path not in files:
            self.reply(404)  # as from a mirror, which leaves out the Hub's error code
        else:
            name = hashlib.sha256(files[path]).hexdigest()
            self.server.storage.files[f"/{name}"] = files[path]
            facts = {"X-Repo-Commit": COMMIT, "X-Linked-Etag": name, "X-Linked-Size": str(len(files[path]))}
            self.reply(302, {"Location": f"{self.server.storage.url}/{name}", **facts})

    def do_HEAD(self):
        self.do_GET()

    def is_limited(self):
        self.server.served += 1
        self.server.limited |= self.server.served == self.server.limit
        return self.server.limited

    def tree(self, files, folder, recursive):
        found = {path: {"type": "file", "size": len(content)} for path, content in files.items()}
        for path in files:
            while path := posixpath.dirname(path):
                found[path] = {"type": "directory"}
        listing = [
            {"path": path, "oid": COMMIT, **facts}
            for path, facts in found.items()
            if posixpath.dirname(path) == folder or (recursive and path.startswith(posixpath.join(folder, "")))
        ]
        if listing:
            self.reply(200, body=json.dumps(listing).encode())
        else:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})


@contextmanager
def mock_hub(repositories):
    """Serve `{repository: {revision: {path: content}}}`. A name with "private" or "gated" in it needs `TOKEN`."""
    with Server(HubHandler) as hub, Server() as storage:
        hub.repositories, hub.storage = repositories, storage
        hub.served, hub.limit, hub.limited = 0, None, False  # from request number `limit` on, until `limited` is reset
        storage.ranges, storage.version_header = True, "ETag"
        yield hub
