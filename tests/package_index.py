"""A package index on the loopback interface, with small wheels that are built on the spot."""

import base64
import hashlib
import io
import json
import os
import re
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TORCH = "from torch import version\n__version__ = version.__version__\n"
_FAILING_BACKEND = "def build_wheel(*_, **__):\n    raise SystemExit('no Fortran here')\n"
_OWN_BACKEND = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
_COPYING_BACKEND = """
import shutil

def build_wheel(folder, *_, **__):
    shutil.copy({file!r}, folder)
    return {file!r}

build_editable = build_wheel
"""


def _metadata(name, version, needs=(), python=None):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Python: {python}"] * bool(python)
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in needs), ""])


def wheel(name, version, source="", needs=(), tag="py3-none-any", python=None):
    """A file's name and bytes. One called torch has as much of torch as we ask it about."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    members = {
        f"{module}/__init__.py": TORCH * (name == "torch") + source,
        f"{module}/version.py": f"__version__ = {version!r}\ncuda = None\n",
        f"{info}/METADATA": _metadata(name, version, needs, python),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, text in members.items():
            archive.writestr(path, text)
    return f"{module}-{version}-{tag}.whl", data.getvalue()


def unbuildable(name, version):
    """A source distribution that resolves, and then fails to build."""
    members = {"PKG-INFO": _metadata(name, version), "pyproject.toml": _OWN_BACKEND}
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for path, text in (members | {"backend.py": _FAILING_BACKEND}).items():
            member = tarfile.TarInfo(f"{name}-{version}/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"{name}-{version}.tar.gz", data.getvalue()


def local_project(folder, name, needs=(), more=""):
    """A folder that builds with no other package. Its module is `name`, with WHERE = "local"."""
    folder.mkdir(parents=True)
    file, data = wheel(name, "1", 'WHERE = "local"\n', needs)
    (folder / file).write_bytes(data)
    (folder / "backend.py").write_text(_COPYING_BACKEND.format(file=file))
    (folder / "pyproject.toml").write_text(
        f'{_OWN_BACKEND}[project]\nname = "{name}"\nversion = "1"\n'
        f"dependencies = {json.dumps(needs)}\n{more}"
    )


class PackageIndex(ThreadingHTTPServer):
    """`downloads` lists the wheels asked for. Each waits until `gate` is set.

    `missing` is the status for a name that it lacks.
    """

    def __init__(self, login=None, missing=404):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.login, self.files, self.sizes, self.downloads = login, {}, {}, []
        self.missing = missing
        self.gate, self.gated = threading.Event(), ""
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, *arguments, **options):
        name, data = wheel(*arguments, **options)
        self.files[name] = data
        return name

    def close(self):
        self.gate.set()
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.close()

    def handle_error(self, request, client_address):
        """A client that was killed is no fault of the index."""

    def page(self, package):
        entries = [
            {
                "filename": name,
                "url": f"/files/{name}",
                "hashes": {"sha256": hashlib.sha256(data).hexdigest()},
                "size": self.sizes.get(name, len(data)),
                "core-metadata": name.endswith(".whl"),
                "requires-python": _requires_python(name, data),
            }
            for name, data in self.files.items()
            if name.partition("-")[0].replace("_", "-") == package
        ]
        page = {"meta": {"api-version": "1.1"}, "name": package, "files": entries}
        return json.dumps(page).encode() if entries else None

    def file(self, name):
        if name.endswith(".metadata"):
            return _wheel_metadata(self.files[name.removesuffix(".metadata")])
        self.downloads.append(name)
        if self.gated and name.startswith(self.gated):
            self.gate.wait()
        return self.files.get(name)


def _wheel_metadata(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA")))


def _requires_python(name, data):
    found = name.endswith(".whl") and re.search(b"Requires-Python: (.*)", _wheel_metadata(data))
    return found[1].decode() if found else None


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index, (_, kind, name, *_) = self.server, [*self.path.split("/"), ""]
        wanted = index.login and f"Basic {base64.b64encode(index.login.encode()).decode()}"
        if wanted and self.headers["Authorization"] != wanted:
            return self.send_error(401)
        body = {"simple": index.page, "files": index.file}.get(kind, lambda _: None)(name)
        if body is None:
            return self.send_error(index.missing)
        self.send_response(200)
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return self.wfile.write(body)

    def log_message(self, *_):
        """Nothing is logged."""


def isolate(monkeypatch, folder, url):
    """Caches in `folder`, none of the machine's settings, and no index but `url`."""
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    variables = {
        "XDG_CACHE_HOME": folder / "cache",
        "XDG_CONFIG_HOME": folder / "config",
        "PYENV_ROOT": folder / "pyenv",
        "PIP_CONFIG_FILE": os.devnull,
        "UV_NO_CONFIG": "1",
        "UV_DEFAULT_INDEX": url,
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_HTTP_RETRIES": "0",
        # Looking at every interpreter and shim on the machine is slow.
        "UV_PYTHON_SEARCH_PATH": folder / "pyenv",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def cached(folder):
    """The names in the cache that `isolate` has put into `folder`, whole or not."""
    return sorted(path.name for path in folder.glob("cache/pytest-torchcrash/environments/[!.]*"))


def default_index(tmp_path, monkeypatch):
    """For a fixture: an empty index, as the default one. The working directory is `tmp_path`."""
    with PackageIndex() as served:
        isolate(monkeypatch, tmp_path, served.url)
        monkeypatch.chdir(tmp_path)
        yield served
