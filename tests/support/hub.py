"""A stand-in for the Hugging Face hub on loopback: enough to push a repository and download it."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlparse


class Hub(BaseHTTPRequestHandler):
    """Its server has one repository: `server.files`, `server.created` and `server.commits`."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        path = urlparse(self.path).path
        if path.endswith("/create"):
            self.server.created = request = json.loads(body)
            name = f"{request['organization']}/{request['name']}"
            self.reply({"url": f"http://{self.headers['Host']}/{name}"})
        elif "/preupload/" in path:
            files = [
                {"path": each["path"], "uploadMode": "regular", "shouldIgnore": False}
                for each in json.loads(body)["files"]
            ]
            self.reply({"files": files})
        elif "/commit/" in path:
            for entry in map(json.loads, body.splitlines()):
                if entry["key"] == "file":
                    self.server.files[entry["value"]["path"]] = base64.b64decode(
                        entry["value"]["content"]
                    )
                elif entry["key"] == "deletedFile":
                    del self.server.files[entry["value"]["path"]]
            self.server.commits += 1
            url = f"http://{self.headers['Host']}/team/model/commit/{self.commit}"
            self.reply({"commitUrl": url, "commitOid": self.commit})
        else:
            self.reply({})

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        files = self.server.files
        wanted = re.search("/resolve/[^/]+/(.*)", path)
        if wanted:
            self.reply(files.get(wanted[1], b""), 200 if wanted[1] in files else 404)
        elif "/tree/" in path:
            self.reply(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                    for name, data in files.items()
                ]
            )
        else:
            self.reply(
                {
                    "id": "team/model",
                    "sha": self.commit,
                    "siblings": [{"rfilename": name} for name in files],
                }
            )

    do_HEAD = do_GET

    @property
    def commit(self):
        return f"{self.server.commits:040d}"

    def reply(self, content, status=200):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(data), "ETag": digest(data), "X-Repo-Commit": self.commit}
        if status == 404:
            headers["X-Error-Code"] = "EntryNotFound"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()
