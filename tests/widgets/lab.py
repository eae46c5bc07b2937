"""A real JupyterLab in Chromium, on this machine only."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
needs_chromium = pytest.mark.skipif(CHROMIUM is None and not os.environ.get("CI"), reason="needs Chromium on PATH")
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
NARROW_WIDTH = 584  # the page width that leaves an output 480 pixels
FIND_OVERFLOWING_NODES = """() => [...document.querySelectorAll(".wb *:not(svg *, .wb-tree-frame *, option)")]
  .filter((node) => node.getBoundingClientRect().right > node.closest(".wb").getBoundingClientRect().right)
  .map((node) => node.outerHTML.slice(0, 120))"""


@contextmanager
def run_server(directory):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port, token = probe.getsockname()[1], secrets.token_hex()
    flags = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root", f"--IdentityProvider.token={token}"]
    flags += ["--LabApp.news_url=", "--LabApp.extension_manager=readonly", "--LabApp.expose_app_in_browser=True"]
    flags += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    directory_variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    env = os.environ | {name: str(directory / f".{name}") for name in directory_variables}
    settings = directory / ".JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')  # its prompt covers outputs
    with (directory / "server.log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=directory, env=env, stderr=log)
    try:
        deadline = time.monotonic() + 60
        while f"127.0.0.1:{port}" not in (log := (directory / "server.log").read_text()):
            assert process.poll() is None and time.monotonic() < deadline, log
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}", token
    finally:
        process.terminate()
        process.wait(30)


class Lab:
    def __init__(self, page, path):
        self.page, self.path, self.errors, self.outside_requests = page, path, [], []

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run(self, index):
        """Start a cell, and return its output area."""
        self.page.evaluate("i => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index)
        self.command("notebook:run-cell")
        return self.page.locator(".jp-Cell").nth(index).locator(".jp-OutputArea")

    def wait_for_kernel(self, statuses=("idle",)):
        self.page.wait_for_function(f"statuses => statuses.includes({KERNEL}?.status)", arg=list(statuses))

    def save_notebook(self):
        """Returns the cells of the saved file."""
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, as_version=4).cells

    def restart_kernel(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def reopen_without_kernel(self):
        """Shuts the kernel down and reloads the page, which starts a new one."""
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.reload()
        self.wait_for_kernel()

    def assert_page_is_valid(self):
        """Check that every widget fits a narrow page, without script errors or requests to other hosts."""
        self.page.set_viewport_size({"width": NARROW_WIDTH, "height": self.page.viewport_size["height"]})
        self.page.wait_for_function("document.querySelector('.wb').offsetWidth < 500")
        assert (self.page.evaluate(FIND_OVERFLOWING_NODES), self.errors, self.outside_requests) == ([], [], [])

    def drag(self, slider, fraction):
        """Drag `slider` to `fraction` of its length with the mouse."""
        slider.scroll_into_view_if_needed()
        box, mouse = slider.bounding_box(), self.page.mouse
        mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        mouse.down()
        mouse.move(box["x"] + box["width"] * fraction, box["y"] + box["height"] / 2, steps=4)
        mouse.up()


@contextmanager
def open_notebook(directory, cells, height=2400):
    """Opens a notebook with these code cells, once its kernel is ready."""
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    content = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, cells)), metadata={"kernelspec": kernel}
    )
    nbformat.write(content, directory / "test.ipynb")
    expect.set_options(timeout=60_000)
    with run_server(directory) as (address, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)
        lab = Lab(browser.new_page(viewport={"width": 1200, "height": height}), directory / "test.ipynb")
        lab.page.set_default_timeout(90_000)
        lab.page.on("pageerror", lambda error: lab.errors.append(error.stack or error.message))
        lab.page.route(
            lambda url: not url.startswith(address),
            lambda route: (lab.outside_requests.append(route.request.url), route.abort()),
        )
        lab.page.goto(f"{address}/doc/tree/test.ipynb?token={token}")
        lab.wait_for_kernel()
        yield lab
        browser.close()
