"""A stand-in for W&B's server on loopback, with just enough for `wandb.init`, logging and `wandb sync`."""

import dataclasses
import gzip
import http.server
import json
import threading


@dataclasses.dataclass
class StoredRun:
    lines: list = dataclasses.field(default_factory=list)
    endings: list = dataclasses.field(default_factory=list)
    """In order: "preempting" for each such mark, and the exit code of each attempt that has sent one."""

    @property
    def rows(self):
        return [json.loads(line) for line in self.lines]

    def values(self, key):
        return [row[key] for row in self.rows if key in row]


class WandbServer(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.takes_rows = True
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def run(self):
        """The one run that the job has made."""
        (run,) = self.runs.values()
        return run

    def answer_query(self, query, variables):
        project = {"name": "project", "entity": {"name": "team"}}
        if "upsertBucket" in query:
            name = variables.get("name") or variables["id"]
            run = self.runs.setdefault(name, StoredRun())
            bucket = {"id": name, "name": name, "displayName": name, "project": project}
            return {"upsertBucket": {"bucket": bucket | {"historyLineCount": len(run.lines)}}}
        if "RunResumeStatus" in query:
            return {"model": project | {"bucket": self._resume_status(variables["name"])}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "user", "entity": "team", "username": "user", "flags": "{}"}}
        return {}

    def _resume_status(self, name):
        if name not in self.runs:
            return None
        lines = self.runs[name].lines
        counts = {"historyLineCount": len(lines), "eventsLineCount": 0, "logLineCount": 0}
        texts = {"historyTail": json.dumps(lines[-1:]), "eventsTail": "[]", "wandbConfig": '{"t": 1}'}
        return {"id": name, "name": name, "config": "{}", "summaryMetrics": "{}", **counts, **texts}

    def take_stream(self, name, message):
        """Lines are written at the offset that the client names, over any that are there."""
        run = self.runs[name]
        history = (message.get("files") or {}).get("wandb-history.jsonl")
        if history:
            run.lines[history["offset"] : history["offset"] + len(history["content"])] = history["content"]
        if message.get("preempting"):
            run.endings.append("preempting")
        if message.get("complete"):
            run.endings.append(message["exitcode"])


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._reply({})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        message = json.loads(body)
        answer = {}
        if self.path.endswith("/file_stream"):
            if not self.server.takes_rows:
                return self.send_error(503)
            self.server.take_stream(self.path.split("/")[-2], message)
        else:
            answer["data"] = self.server.answer_query(message["query"], message.get("variables"))
        return self._reply(answer)

    def _reply(self, answer):
        text = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *_):
        pass
