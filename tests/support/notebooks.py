"""A notebook that is open in the test editor."""

from itertools import count

_numbers = count()


class Notebook:
    def __init__(self, editor, path, texts):
        self.editor, self.uri, self.version = editor, path.as_uri(), 1
        self.cells = [self._new_uri() for _ in texts]
        editor.notify(
            "notebookDocument/didOpen",
            notebookDocument={
                "uri": self.uri,
                "notebookType": "jupyter-notebook",
                "version": 1,
                "cells": _listed(self.cells),
            },
            cellTextDocuments=[editor.item(uri, text) for uri, text in zip(self.cells, texts, strict=True)],
        )

    def insert(self, index, text):
        uri = self._new_uri()
        self._splice(index, 0, [uri], didOpen=[self.editor.item(uri, text)])

    def delete(self, index):
        self._splice(index, 1, [], didClose=[{"uri": self.cells[index]}])

    def move(self, index, to):
        uri = self.cells[index]
        self._splice(index, 1, [])
        self._splice(to, 0, [uri])

    def retype(self, index, text):
        uri = self.cells[index]
        document, changes = self.editor.edit(uri, 0, len(self.editor.texts[uri]), text)
        self._change(textContent=[{"document": document, "changes": changes}])

    def findings(self):
        """From the quick fixes, since a request is answered after all earlier changes."""
        listed = ((uri, self.editor.actions(uri)) for uri in self.cells)
        return [sorted((each["title"], str(each["diagnostics"][0]["range"])) for each in found) for _, found in listed]

    def _splice(self, start, removed, added, **texts):
        self.cells[start : start + removed] = added
        self._change(structure={"array": {"start": start, "deleteCount": removed, "cells": _listed(added)}, **texts})

    def _change(self, **cells):
        self.version += 1
        document = {"uri": self.uri, "version": self.version}
        self.editor.notify("notebookDocument/didChange", notebookDocument=document, change={"cells": cells})

    def _new_uri(self):
        return f"{self.uri.replace('file:', 'vscode-notebook-cell:')}#W{next(_numbers)}"


def _listed(uris):
    return [{"kind": 2, "document": uri} for uri in uris]
