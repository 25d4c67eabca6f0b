"""A real MLflow server on loopback, and a proxy in front of it that a job can make slow or break."""

import contextlib
import http.client
import http.server
import json
import os
import threading
import time
import urllib.parse
from pathlib import Path

from tests.support.processes import wait_for

API = "/api/2.0/mlflow/"


def serve(port):
    """With a file store, which keeps a point twice if it is sent twice. A database would hide that."""
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = f"file:{Path.cwd() / 'store'}"
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = str(Path.cwd() / "artifacts")
    from mlflow.server import app

    app.run("127.0.0.1", port, threaded=False)


def set_network(state):
    """For a job, in its folder: "up", "down" (error 503), "silent", "slow", or "loses answers"."""
    Path("network.new").write_text(state)
    Path("network.new").replace("network")


class MlflowProxy(http.server.ThreadingHTTPServer):
    def __init__(self, server_port, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._upstream_port, self.folder = server_port, folder
        self.run_ids = []
        """The runs that were created through this proxy."""
        self.is_closing = False
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.is_closing = True
        self.shutdown()
        self.server_close()

    @property
    def network(self):
        path = self.folder / "network"
        return path.read_text() if path.exists() else "up"

    def forward(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._upstream_port, 60)) as server:
            server.request(method, path, body, {"Content-Type": "application/json"})
            response = server.getresponse()
            return response.status, response.read()

    def _get(self, endpoint, **query):
        (run_id,) = self.run_ids
        query = urllib.parse.urlencode({"run_id": run_id, **query})
        return json.loads(self.forward("GET", f"{API}{endpoint}?{query}")[1])

    def run(self):
        """The one run that the job has made."""
        return self._get("runs/get")["run"]

    def status(self):
        return self.run()["info"]["status"]

    def points(self, key):
        history = self._get("metrics/get-history", metric_key=key).get("metrics", [])
        return [(each.get("step", 0), each["value"]) for each in history]

    def steps(self, key):
        return [step for step, _ in self.points(key)]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, network = self.server, self.server.network
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = 503, b"down"
        if network == "silent":
            wait_for(lambda: proxy.network != "silent" or proxy.is_closing, timeout=300)
        elif network != "down":
            time.sleep(1.2 if network == "slow" else 0)
            status, answer = proxy.forward(self.command, self.path, body)
        if status == 200 and self.path.endswith("runs/create"):
            proxy.run_ids.append(json.loads(answer)["run"]["info"]["run_id"])
        if network == "loses answers" and self.path.endswith("log-batch"):
            status, answer = 504, b"the answer is lost"
        if status >= 500:
            (proxy.folder / "failed").touch()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

    do_POST = do_GET

    def log_message(self, *_):
        pass
