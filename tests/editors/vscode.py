"""Drives real VS Code: code-server, in Chromium."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import TimeoutError as WaitError
from playwright.sync_api import sync_playwright

from tests.support.samples import write_files

PATIENCE_SECONDS = float(os.environ.get("TORCHWISE_TEST_PATIENCE", "90"))

_SETTINGS = {
    "workbench.startupEditor": "none",
    "workbench.colorTheme": "Default Dark Modern",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.tips.enabled": False,
    "workbench.welcomePage.walkthroughs.openOnInstall": False,
    "chat.disableAIFeatures": True,
    "telemetry.telemetryLevel": "off",
    "telemetry.enableTelemetry": False,
    "security.workspace.trust.startupPrompt": "never",
    "editor.minimap.enabled": False,
    "editor.stickyScroll.enabled": False,
    "editor.fontSize": 15,
    "editor.occurrencesHighlight": "off",
    "files.autoSave": "off",
}
_FIND_TEXT = """(text) => {
  for (const line of document.querySelectorAll(".view-line")) {
    let offset = line.textContent.replaceAll("\\u00a0", " ").indexOf(text.replace("|", ""));
    if (offset < 0) continue;
    offset += text.indexOf("|");
    const walker = document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
    while (walker.nextNode() && offset >= walker.currentNode.length) offset -= walker.currentNode.length;
    const range = document.createRange();
    range.setStart(walker.currentNode, offset);
    range.setEnd(walker.currentNode, offset + 1);
    const box = range.getBoundingClientRect();
    if (box.width) return [box.x + 2, box.y + box.height / 2];
  }
}"""


class Installation:
    """code-server with our extension and the unpacked `others`, under one folder."""

    def __init__(self, launcher, chromium, vsix, home, others=()):
        for other in others:
            shutil.copytree(other, home / "extensions" / other.name, symlinks=True)
        prefix = Path(launcher).parents[1]
        self._command = [prefix / "bin/node", prefix / "share/code-server/out/node/entry.js"]
        self._command += ["--extensions-dir", home / "extensions"]
        self._chromium = chromium
        self._environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        self._environment |= {"XDG_CONFIG_HOME": str(home), "XDG_DATA_HOME": str(home), "EXTENSIONS_GALLERY": "{}"}
        subprocess.run([*self._command, "--install-extension", vsix], env=self._environment, check=True)

    @contextmanager
    def window(self, folder, search_path, settings=None, is_trusted=True):
        """`search_path` is all the PATH that the extension sees."""
        data = write_files(folder.with_name("user"), {"User/settings.json": json.dumps(_SETTINGS | (settings or {}))})
        flags = "--bind-addr 127.0.0.1:0 --auth none --disable-telemetry --disable-update-check --disable-proxy"
        command = [*self._command, "--user-data-dir", data, *flags.split(), *["--disable-workspace-trust"] * is_trusted]
        environment = self._environment | {
            "PATH": search_path,
            "VSCODE_CLI": "1",
        }  # which keeps a login shell's PATH out
        with open(data / "output", "w") as output:
            server = subprocess.Popen(command, env=environment, stdout=output, start_new_session=True)
        try:
            address = wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", (data / "output").read_text()))[0]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=self._chromium)
                page = browser.new_page(viewport={"width": 1180, "height": 720})
                page.set_default_timeout(PATIENCE_SECONDS * 1000)
                page.goto(f"{address}/?{'workspace' if folder.is_file() else 'folder'}={folder}")
                try:
                    yield Window(page)
                finally:
                    Window(page).screenshot("last")
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


class Window:
    def __init__(self, page):
        self.page = page

    def open(self, name):
        self.page.locator(".explorer-item .label-name").get_by_text(name, exact=True).dblclick()
        self.page.locator(f".tab.active[data-resource-name='{name}']").wait_for()

    def see(self, selector, text=None):
        return self.page.locator(selector, has_text=text).first.wait_for()

    def hover(self, text, expected):
        """Points at the `|` in a piece of text until the hover holds `expected`, and returns all of it."""

        def point():
            self.page.mouse.move(600, 5)
            self.page.keyboard.press("Escape")
            self.page.mouse.move(*self._find(text), steps=3)
            return self.page.locator(".monaco-hover:visible", has_text=expected).first.inner_text(timeout=5000)

        return _retried(point)

    def quick_fix(self, text, title):
        def choose():
            self.page.keyboard.press("Escape")
            self.click(text)
            self.page.keyboard.press("Control+.")
            self.page.locator(".action-widget .monaco-list-row.focused", has_text=title).wait_for(timeout=5000)
            return True

        _retried(choose)
        self.screenshot("quick-fix")
        self.page.keyboard.press("Enter")

    def click(self, text):
        self.page.mouse.click(*self._find(text))

    def save_until(self, path, is_done):
        def save():
            self.page.keyboard.press("Control+s")
            self.page.wait_for_timeout(1000)
            return is_done(path.read_text())

        wait_until(save)

    def command(self, title):
        self.page.keyboard.press("F1")
        self.pick(title, typed=f">{title}")

    def pick(self, title, typed=None):
        self.page.locator(".quick-input-box input").fill(typed or title)
        self.see(".quick-input-list .monaco-list-row.focused", title)
        self.page.keyboard.press("Enter")

    def complete(self, typed, wanted):
        """Types some text, and takes the suggestion that then leads the list."""
        self.page.keyboard.type(typed)
        self.page.keyboard.press("Control+Space")
        self.see(".suggest-widget.visible .monaco-list-row.focused", wanted)
        self.page.keyboard.press("Enter")

    def screenshot(self, name):
        if folder := os.environ.get("TORCHWISE_SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))

    def _find(self, text):
        return self.page.wait_for_function(_FIND_TEXT, arg=text).json_value()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the editor did not get there"
        time.sleep(0.1)
    return outcome


def _retried(action):
    def attempt():
        try:
            return action()
        except WaitError:
            return None

    return wait_until(attempt)
