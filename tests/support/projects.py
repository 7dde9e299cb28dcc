"""Builds a workspace over files that exist only in memory."""

import os
from pathlib import Path

from torchwise.engine.selection import Choice
from torchwise.project.environment import Environment
from torchwise.project.installed import InstalledPackages
from torchwise.project.settings import Settings, SettingsFinder
from torchwise.project.workspace import Workspace
from torchwise.spec.releases.api_change import NEWEST_TORCH
from torchwise.text.document import Document

ROOT = os.path.abspath("/no/such/project")
REPOSITORY = Path(__file__).parents[2]


def path_of(name):
    return os.path.normpath(os.path.join(ROOT, name))


def document_of(name, content):
    """A list of cells makes a notebook."""
    is_notebook = not isinstance(content, str)
    return Document(path_of(name), tuple(content) if is_notebook else (content,), is_notebook)


def workspace_of(files, select=None, torch_version=None):
    settings = SettingsFinder(Settings(torch_version=torch_version or NEWEST_TORCH))
    workspace = Workspace(settings, InstalledPackages(Environment([])), Choice(select), [ROOT])
    workspace.files_in(ROOT).scripts = {path_of(name): None for name in files}
    for name, content in files.items():
        workspace.set_text(path_of(name), document_of(name, content))
    return workspace


def row_of(diagnostic):
    document, span = diagnostic.location
    return document.lines(span.cell).row(span.start) + 1


def text_of(location):
    document, span = location
    return document.cells[span.cell][span.start : span.end]
