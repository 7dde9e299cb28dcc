"""A small editor: it runs a language server as a process, and talks to it over stdio."""

import json
import os
import re
import subprocess
import sys
import threading
from itertools import count
from pathlib import Path
from queue import Queue

SOURCE = Path(__file__).parents[2] / "server"
SERVER = [sys.executable, "-m", "torchwise", "server"]
PATIENCE_SECONDS = float(os.environ.get("TORCHWISE_TEST_PATIENCE", "120"))
CAPABILITIES = {
    "window": {"workDoneProgress": True},
    "workspace": {"workspaceEdit": {"documentChanges": True}},
    "textDocument": {
        "hover": {"contentFormat": ["markdown", "plaintext"]},
        "publishDiagnostics": {"relatedInformation": True},
        "codeAction": {"codeActionLiteralSupport": {"codeActionKind": {"valueSet": ["quickfix", "source"]}}},
    },
}
_UNITS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


def source_environment():
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))}


class Editor:
    def __init__(self, *folders, encoding="utf-16", options=None, command=SERVER, env=None, capabilities=None, **extra):
        self.encoding = encoding
        self.texts, self.versions, self.published, self.notifications = {}, {}, {}, []
        self._ids, self._inbox = count(1), Queue()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, env=env or source_environment(), **pipes, **extra)
        threading.Thread(target=self._read, daemon=True).start()
        #: The server's requests that are answered with an error.
        self.refused = set()
        self.initialization = {
            "processId": os.getpid(),
            "rootUri": folders[0].as_uri() if folders else None,
            "workspaceFolders": [{"uri": folder.as_uri(), "name": folder.name} for folder in folders] or None,
            "initializationOptions": options,
            "capabilities": {
                "general": {"positionEncodings": [encoding]},
                **(CAPABILITIES if capabilities is None else capabilities),
            },
        }
        self.initialize()

    def initialize(self):
        self.server = self.request("initialize", **self.initialization)
        self.notify("initialized")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def send(self, **message):
        self.send_raw(json.dumps({"jsonrpc": "2.0", **message}).encode())

    def send_raw(self, body):
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def notify(self, method, **params):
        self.send(method=method, params=params)

    def respond_to(self, method, **params):
        number = next(self._ids)
        self.send(id=number, method=method, params=params or None)
        return self.wait_for(lambda message: message.get("id") == number and "method" not in message)

    def request(self, method, **params):
        response = self.respond_to(method, **params)
        assert "error" not in response, response["error"]
        return response["result"]

    def wait_for(self, is_wanted):
        while message := self._inbox.get(timeout=PATIENCE_SECONDS):
            method = message.get("method")
            if method == "textDocument/publishDiagnostics":
                self.published[message["params"]["uri"]] = message["params"]
            elif method:
                self.notifications.append(message)
            if method in self.refused:
                self.send(id=message["id"], error={"code": -32603, "message": "refused"})
            elif method and "id" in message:
                wanted = message.get("params", {}).get("items") if method == "workspace/configuration" else None
                self.send(id=message["id"], result=wanted and [{} for _ in wanted])
            if is_wanted(message):
                return message
        raise EOFError("the server has ended")

    def diagnostics(self, uri, until=lambda found: True):
        """Waits for those of the text's current version that satisfy `until`."""

        def are_ready(_=None):
            last = self.published.get(uri)
            return last and last.get("version") == self.versions.get(uri) and until(last["diagnostics"])

        if not are_ready():
            self.wait_for(are_ready)
        return self.published[uri]["diagnostics"]

    def codes(self, uri, expected):
        """Waits until exactly these rules are reported."""
        return self.diagnostics(uri, lambda found: [each["code"] for each in found] == expected)

    def item(self, uri, text):
        self.texts[uri], self.versions[uri] = text, self.versions.get(uri, 0) + 1
        return {"uri": uri, "languageId": "python", "version": self.versions[uri], "text": text}

    def open(self, path, text=None):
        uri = path if isinstance(path, str) else path.as_uri()
        self.notify("textDocument/didOpen", textDocument=self.item(uri, path.read_text() if text is None else text))
        return uri

    def close(self, uri):
        self.notify("textDocument/didClose", textDocument={"uri": uri})
        del self.versions[uri]

    def edit(self, uri, start, end, text):
        """Replaces code points in our own copy, and returns the change as the protocol spells it."""
        change = {"range": {"start": self.position(uri, start), "end": self.position(uri, end)}, "text": text}
        self.texts[uri] = self.texts[uri][:start] + text + self.texts[uri][end:]
        self.versions[uri] += 1
        return {"uri": uri, "version": self.versions[uri]}, [change]

    def change(self, uri, start, end, text):
        document, changes = self.edit(uri, start, end, text)
        self.notify("textDocument/didChange", textDocument=document, contentChanges=changes)

    def replace(self, uri, old, new):
        start = self.texts[uri].index(old)
        self.change(uri, start, start + len(old), new)

    def position(self, uri, offset):
        *rows, last = re.split(r"\r\n|\r|\n", self.texts[uri][:offset])
        codec, size = _UNITS[self.encoding]
        return {"line": len(rows), "character": len(last.encode(codec)) // size}

    def offset(self, uri, position):
        text, (codec, size) = self.texts[uri], _UNITS[self.encoding]
        start = [0, *(match.end() for match in re.finditer(r"\r\n|\r|\n", text))][position["line"]]
        return start + len(text[start:].encode(codec)[: position["character"] * size].decode(codec))

    def text_in(self, uri, where):
        return self.texts[uri][self.offset(uri, where["start"]) : self.offset(uri, where["end"])]

    def hover(self, uri, before):
        """The hover's text at the `|` in a piece of the document."""
        offset = self.texts[uri].index(before.replace("|", "")) + before.index("|")
        found = self.request("textDocument/hover", textDocument={"uri": uri}, position=self.position(uri, offset))
        return found and found["contents"]["value"]

    def whole(self, uri):
        return {"start": self.position(uri, 0), "end": self.position(uri, len(self.texts[uri]))}

    def actions(self, uri, where=None, only=None, diagnostics=()):
        context = {"diagnostics": list(diagnostics), **({"only": only} if only else {})}
        return self.request(
            "textDocument/codeAction", textDocument={"uri": uri}, range=where or self.whole(uri), context=context
        )

    def edited(self, action):
        """The texts that an action would leave, by URI."""
        results = {}
        for change in action["edit"]["documentChanges"]:
            uri = change["textDocument"]["uri"]
            assert change["textDocument"]["version"] == self.versions[uri], "the edit is for another version"
            text = self.texts[uri]
            edits = [
                (self.offset(uri, each["range"]["start"]), self.offset(uri, each["range"]["end"]), each["newText"])
                for each in change["edits"]
            ]
            for start, end, new in reversed(sorted(edits, key=lambda edit: edit[:2])):  # noqa: C413 (ties keep their order)
                text = text[:start] + new + text[end:]
            results[uri] = text
        return results

    def apply(self, action):
        for uri, text in self.edited(action).items():
            self.change(uri, 0, len(self.texts[uri]), text)

    def _read(self):
        stream = self.process.stdout
        while line := stream.readline():
            if line.lower().startswith(b"content-length:"):
                while stream.readline().strip():
                    pass
                self._inbox.put(json.loads(stream.read(int(line.split(b":")[1]))))
        self._inbox.put(None)
