"""Crashes a supervised kernel in real JupyterLab, in Chromium, and saves screenshots.

    python scripts/try_jupyterlab.py FOLDER_FOR_SCREENSHOTS

It needs jupyterlab, playwright, torch and Chromium. The server listens on 127.0.0.1 alone, and
all that it and the kernel write goes into a temporary folder.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 90  # seconds
BIN = Path(sys.executable).parent
CELLS = (
    "import time\nprint('asleep', flush=True)\ntime.sleep(1000)",
    "import ctypes, torch\n\nclass Rows(torch.utils.data.Dataset):\n"
    "    def __len__(self):\n        return 8\n"
    "    def __getitem__(self, index):\n        return ctypes.string_at(index)\n\n"
    "next(iter(torch.utils.data.DataLoader(Rows(), num_workers=2)))",
    "import numpy\nnumpy.save('features.npy', numpy.ones((4, 4)))\n"
    "rows = torch.from_numpy(numpy.load('features.npy', mmap_mode='r'))\nrows -= rows.mean()",
    "print('the next cell')",
)
OFFLINE = (
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


def wait_for(find):
    give_up = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < give_up
        time.sleep(0.1)
    return found


@contextlib.contextmanager
def server(home):
    """Yields the notebook's address."""
    folders = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR", "XDG_CACHE_HOME", "TMPDIR")
    variables = {**os.environ, "JUPYTER_TOKEN": secrets.token_hex()}
    for name in (*folders, "work"):
        (home / name).mkdir()
    variables |= {name: str(home / name) for name in folders}
    subprocess.run([BIN / "torchcrash", "jupyter", "install"], env=variables, check=True)
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "torchcrash", "display_name": "torchcrash"}
    nbformat.write(notebook, home / "work/train.ipynb")
    command = [BIN / "jupyter-lab", "--ip=127.0.0.1", "--no-browser", "--allow-root", *OFFLINE]
    with subprocess.Popen(command, cwd=home / "work", env=variables) as process:
        try:
            (file,) = wait_for(lambda: list(home.glob("JUPYTER_DATA_DIR/runtime/jpserver-*.html")))
            url = json.loads(file.with_name(f"jpserver-{process.pid}.json").read_text())["url"]
            yield f"{url}lab/tree/train.ipynb?token={variables['JUPYTER_TOKEN']}"
        finally:
            process.terminate()


def use(page, results, screenshots):
    def run(number, has_died=False):
        # After a death, JupyterLab says "Starting" of any kernel until a cell is run.
        ready = re.compile(r"torchcrash\) \| (Idle|Starting)" if has_died else r"\) \| Idle")
        expect(page.locator("#jp-main-statusbar")).to_contain_text(ready)
        cell = page.locator(".jp-CodeCell").nth(number)
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        return cell.locator(".jp-OutputArea")

    output = run(0)
    expect(output).to_contain_text("asleep")
    page.locator("jp-button[data-command='notebook:interrupt-kernel']").click()
    expect(output).to_contain_text("KeyboardInterrupt")
    page.locator("jp-button[data-command='notebook:restart-kernel']").click()
    with page.expect_response("**/restart*"):
        page.locator(".jp-Dialog-button.jp-mod-accept").click()
    expect(run(3)).to_have_text("the next cell")
    assert not results.exists()

    output = run(1)
    expect(output).to_contain_text("DataLoader worker")
    expect(output).to_contain_text("Cell 2, line 7 in __getitem__")
    output.get_by_text("Cell 2, line 7").first.scroll_into_view_if_needed()
    page.screenshot(path=screenshots / "1-worker.png")

    output = run(2)
    expect(output).to_contain_text("Cell 3, line 4 in <module>")
    expect(page.locator(".jp-Dialog")).to_contain_text("appears to have died")
    page.screenshot(path=screenshots / "2-died.png")
    page.locator(".jp-Dialog-button").click()

    output = run(3, has_died=True)
    expect(output).to_contain_text("readonly-memory-write")
    expect(output).to_contain_text("the next cell")
    output.scroll_into_view_if_needed()
    page.screenshot(path=screenshots / "3-next-cell.png")


def main(screenshots):
    expect.set_options(timeout=PATIENCE * 1000)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        home = Path(name)
        results = home / "work/torchcrash-results"
        with server(home) as address:
            chromium = shutil.which("chromium") or shutil.which("chromium-browser")
            browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
            page = browser.new_page(viewport={"width": 1300, "height": 1300})
            page.set_default_timeout(PATIENCE * 1000)
            page.goto(address)
            try:
                use(page, results, screenshots)
            finally:
                page.screenshot(path=screenshots / "last.png")
                browser.close()
        wait_for(lambda: not list(home.glob("TMPDIR/torchcrash*")))
        assert len(list(results.glob("*/"))) == 1
    print(f"All is as it should be. The screenshots are in {screenshots}.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
