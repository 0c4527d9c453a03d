"""The doctor on small environments: real metadata and real libraries, with a torch of one file."""

import hashlib
import json
import os
import random
import shutil
import sys

import pytest

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.environments import doctor
from pytest_torchcrash.environments.doctor import linking, machine
from pytest_torchcrash.environments.doctor.installation import Installation
from pytest_torchcrash.report import terminal

from support import (
    OLD_PYTHON,
    bare_python,
    compile_cxx,
    needs_compiler,
    needs_old_torch,
    only_record,
    torchcrash,
    write,
)

NCCL = "nvidia/nccl/lib/libnccl.so.2"


def install(root, name, version, files=(), requires=()):
    """`files` maps paths to their text, or to None for one that is there already."""
    rows = []
    for path, text in dict(files).items():
        if text is not None:
            write(root / path, text)
        data = (root / path).read_bytes()
        rows.append(f"{path},sha256={hashlib.sha256(data).hexdigest()},{len(data)}\n")
    info = root / f"{name.replace('-', '_')}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    write(info / "METADATA", f"Name: {name}\nVersion: {version}\n{needs}\nRequires-Dist: prose\n")
    write(info / "RECORD", "".join(rows))
    return info


def install_torch(root, version="2.6.0", requires=(), cuda="12.4", files=()):
    build = f"__version__ = '{version}'\ncuda: Optional[str] = {cuda!r}\nhip = None\n"
    own = {"torch/__init__.py": "raise SystemExit('imported')", "torch/version.py": build}
    return install(root, "torch", version, own | dict(files), requires)


def library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    return compile_cxx(source, path, "-O0", "-shared", "-fPIC", *flags)


def found(*folders, **variables):
    markers = {"python_version": "3.9"}
    installed = Installation({"PATH": "", **variables}, tuple(map(str, folders)), "/none", markers)
    return [each for each in doctor.examine(installed) if each.id != "shm-small"]


def only(findings, expected_id):
    assert [each.id for each in findings] == [expected_id]
    return findings[0].detail


def of_the_packages(done):
    """Without what depends on the machine that runs the tests."""
    assert done.returncode == 0, done.stderr
    of_machine = ("shm-small", "gpu-unsupported", "driver-unsupported")
    return [each for each in json.loads(done.stdout)["findings"] if each["id"] not in of_machine]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return bare_python(tmp_path_factory.mktemp("doctor"))


@pytest.mark.parametrize(
    "target", [sys.executable, pytest.param(OLD_PYTHON, marks=needs_old_torch)], ids=["new", "old"]
)
def test_a_real_install_has_no_findings(target):
    done = torchcrash("doctor", "--json", "--python", target, variables={"LD_LIBRARY_PATH": ""})
    assert of_the_packages(done) == []


def test_the_command_reads_overlays_and_does_not_import_torch(tmp_path, python):
    install_torch(tmp_path / "base", requires=["triton==3.2.0"])
    install(tmp_path / "base", "triton", "3.2.0")
    install(tmp_path / "over\x1b", "triton", "3.3.0")
    variables = {"PYTHONPATH": f"{tmp_path}/over\x1b:{tmp_path}/base"}
    said = f"torch 2.6.0 requires triton==3.2.0, but triton 3.3.0 is installed in {tmp_path}/over"
    done = torchcrash("doctor", "--json", "--python", python.parent.parent, variables=variables)
    assert of_the_packages(done) == [{"id": "pin-unmet", "detail": f"{said}\x1b."}]
    done = torchcrash("doctor", "--python", python, variables=variables)
    assert f"warning: pin-unmet: {said}\\x1b.\n" in done.stdout


def test_an_interpreter_without_torch_or_that_is_none_is_named(python):
    assert f"{python} has no torch" in torchcrash("doctor", "--python", python).stderr
    done = torchcrash("doctor", "--python", shutil.which("true"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "not a working interpreter" in done.stderr


def test_a_library_is_shadowed_only_by_another_file_that_comes_first(tmp_path):
    site, cuda, links = tmp_path / "site", tmp_path / "cuda", tmp_path / "links"
    install_torch(site)
    install(site, "nvidia-nccl-cu12", "2.21.5", {NCCL: "new"})
    write(cuda / "libnccl.so.2", "old")
    write(cuda / "libnccl.so.2.8.3", "old")
    write(links / "libnccl.so.1", "another name")
    (links / "libnccl.so.2").symlink_to(site / NCCL)
    detail = only(found(site, LD_LIBRARY_PATH=f"/none:{cuda}"), "library-shadowed")
    assert f"libnccl.so.2 from {cuda}" in detail
    assert "nvidia-nccl-cu12 2.21.5" in detail
    preloaded = found(site, LD_PRELOAD=f"{cuda}/libnccl.so.2.8.3")
    assert only(preloaded, "library-shadowed").startswith("LD_PRELOAD offers libnccl.so.2")
    assert found(site, LD_LIBRARY_PATH=f"{links}:{cuda}") == []


def test_of_two_wheels_with_one_library_the_one_on_disk_is_named(tmp_path):
    install(tmp_path, "nvidia-nccl-cu13", "2.29.7", {NCCL: "the newer"})
    install(tmp_path, "nvidia-nccl-cu12", "2.29.3", {NCCL: "older"})
    detail = only(found(tmp_path), "file-overwritten")
    assert f"nvidia-nccl-cu12 2.29.3 and nvidia-nccl-cu13 2.29.7 both own {NCCL}" in detail
    assert "The copy on disk is that of nvidia-nccl-cu12 2.29.3." in detail


def test_an_overlay_clashes_with_another_wheel_and_not_with_its_own_older_version(tmp_path):
    install(tmp_path / "base", "nvidia-nccl-cu13", "2.29.7", {NCCL: "a"})
    install(tmp_path / "same", "nvidia-nccl-cu13", "2.30.0", {NCCL: "b"})
    install(tmp_path / "other", "nvidia-nccl-cu12", "2.29.3", {NCCL: "c"})
    assert found(tmp_path / "same", tmp_path / "base") == []
    detail = only(found(tmp_path / "other", tmp_path / "base"), "file-overwritten")
    assert f"The first, in {tmp_path}/other, comes earlier" in detail


def test_namespaces_stray_tests_and_equal_modules_may_be_shared(tmp_path):
    for name in "ab":
        files = {"space/__init__.py": f"# {name}", "tests/util.py": name, "same.py": "x = 1"}
        install(tmp_path, name, "1", files | {f"space/{name}.py": ""})
    assert found(tmp_path) == []
    install(tmp_path, "c", "1", {"space/a.py": "other"})
    assert "a 1 and c 1 both own space/a.py" in only(found(tmp_path), "file-overwritten")


def test_pins_follow_extras_and_the_markers_of_the_target(tmp_path):
    requires = ["kit[blas]==1", "old; python_version < '3.10'", "new; python_version >= '3.10'"]
    install_torch(tmp_path, requires=[*requires, "optree; extra == 'optree'", "not valid !"])
    parts = ["nvidia-cublas==13.1.*; extra == 'blas'", "nvidia-cufft; extra == 'fft'"]
    install(tmp_path, "kit", "1", requires=parts)
    install(tmp_path, "nvidia-cublas", "13.0.2")
    install(tmp_path, "vision", "0.20", requires=["torch (==2.5.1)", "pillow", "torchaudio==1"])
    assert [each.detail.replace(f" in {tmp_path}", "") for each in found(tmp_path)] == [
        "kit 1 requires nvidia-cublas==13.1.*, but nvidia-cublas 13.0.2 is installed.",
        "torch 2.6.0 requires old, which is not installed.",
        "vision 0.20 requires torch==2.5.1, but torch 2.6.0 is installed.",
    ]


@pytest.mark.parametrize("version", ["2.6.0+cu124", "2.6.0.dev20250101", "2.6.0a0+git1", "odd"])
def test_a_local_build_or_a_nightly_meets_the_pin_of_its_release(tmp_path, version):
    install_torch(tmp_path, version)
    install(tmp_path, "vision", "1", requires=["torch==2.6.0", "torch>=2.6"])
    assert found(tmp_path) == []


def test_metadata_with_a_bom_and_crlf_or_of_an_egg_reads_the_same(tmp_path):
    install_torch(tmp_path)
    file = install(tmp_path, "vision", "1", requires=["torch<2"]) / "METADATA"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    write(tmp_path / "egg.egg-info/PKG-INFO", "Name: egg\nVersion: 2\n")
    write(tmp_path / "egg.egg-info/requires.txt", "torch<1\n\n[more]\ntorch<0.4\n")
    (tmp_path / "empty-1.dist-info").mkdir()
    assert [each.detail.partition(",")[0] for each in found(tmp_path)] == [
        "egg 2 requires torch<1",
        "vision 1 requires torch<2",
    ]


@pytest.mark.parametrize(
    ("torch", "numpy", "expected"),
    [("2.2.2", "2.0.0", ["numpy-too-new"]), ("2.2.2", "1.26.4", []), ("2.3.0", "2.0.0", [])],
)
def test_numpy_2_needs_torch_2_3(tmp_path, torch, numpy, expected):
    install_torch(tmp_path, torch)
    install(tmp_path, "numpy", numpy)
    assert [each.id for each in found(tmp_path)] == expected


@needs_compiler
def test_an_extension_is_reported_for_what_neither_torch_nor_its_own_package_has(tmp_path):
    library(tmp_path / "torch/lib/libc10.so", "namespace c10 { void kept() {} }")
    install_torch(tmp_path)
    uses = "namespace c10 { void kept(), own(); __attribute__((weak)) void maybe(); }"
    library(tmp_path / "ops/_C.so", uses + "void f() { c10::kept(); c10::own(); c10::maybe(); }")
    library(tmp_path / "ops/libown.so", "namespace c10 { void own() {} }")
    info = install(tmp_path, "ops", "1.0", {"ops/_C.so": None, "ops/libown.so": None})
    assert found(tmp_path) == []
    (tmp_path / "ops/libown.so").unlink()
    detail = only(found(tmp_path), "symbols-missing")
    assert detail.startswith("ops 1.0 was built for another torch. It needs a symbol that torch 2")
    assert f"c10::own (_ZN3c103ownEv), in {tmp_path}/ops/_C.so" in detail
    shutil.rmtree(info)  # as if it was built in place
    write(tmp_path / "ops/__init__.py", "")
    assert only(found(tmp_path), "symbols-missing").startswith("ops was built for another torch")


@needs_compiler
def test_a_damaged_library_is_read_in_part_or_not_at_all(tmp_path):
    whole = library(tmp_path / "a.so", "void g(); void f() { g(); }").read_bytes()
    assert linking.load(str(tmp_path / "a.so")).required() == {"", "_Z1gv"}
    chance, readable = random.Random(14), 0
    for number in range(300):
        data = bytearray(whole[: chance.choice([len(whole)] * 5 + [0, 40, 3000])])
        for _ in range(20 if len(data) > 2000 else 0):
            data[chance.randrange(-2000, 2000)] = chance.randrange(256)
        (path := tmp_path / f"{number}.so").write_bytes(data)
        if damaged := linking.load(str(path)):
            assert damaged.exported() | damaged.required() <= {s.name for s in damaged.symbols()}
            readable += 1
    assert 0 < readable < 300


def test_copies_of_gnu_openmp_get_along_and_another_runtime_does_not(tmp_path):
    install_torch(tmp_path, files={"torch/lib/libgomp.so.1": ""})
    install(tmp_path, "learn", "1", {"learn.libs/libgomp-a34b.so.1": ""})
    assert found(tmp_path) == []
    install(tmp_path, "intel-openmp", "2024", {"mkl/libiomp5.so": ""})
    detail = only(found(tmp_path), "two-openmp-runtimes")
    assert "mkl/libiomp5.so (intel-openmp 2024)" in detail
    assert "torch/lib/libgomp.so.1 (torch 2.6.0)" in detail


@pytest.mark.parametrize(
    ("cuda", "built", "answer", "expected"),
    [
        ("13.0", "sm_75 sm_80 sm_90", "L4, 580.65.06, 8.9", None),
        ("13.0", "sm_75 sm_80 sm_90", "P100, 580.65.06, 6.0", "no kernels for the P100 (sm_60)"),
        ("12.4", "sm_80 sm_90", "RTX 5090, 580.65.06, 12.0", "(sm_120), only for sm_80 sm_90."),
        ("12.4", "sm_80 compute_90", "RTX 5090, 580.65.06, 12.0", None),
        ("12.8", "sm_90 sm_100a", "B300, 580.65.06, 10.3", "no kernels for the B300"),
        ("12.8", "sm_80", "A100, 535.54.03, 8.0", None),
        ("13.0", "sm_80", "A100, 565.57.01, 8.0", "driver 580 or later, and this machine has 565."),
        ("12.4", "sm_80", "A100, 470.82", "needs driver 525 or later"),
        (None, "", "A100, 580.65.06, 8.0", "a build without CUDA"),
        ("12.4", "sm_80", "Failed to initialize NVML: Driver/library version mismatch", "Restart"),
        ("12.4", "sm_80", "No devices were found", None),
    ],
)
def test_gpus_as_a_stand_in_for_nvidia_smi_tells_them(tmp_path, cuda, built, answer, expected):
    install_torch(tmp_path, cuda=cuda, files={"torch/lib/libtorch_python.so": f"x\0{built}\0"})
    write(tmp_path / "bin/nvidia-smi", f"#!/bin/sh\necho '{answer}'\necho '{answer}'").chmod(0o755)
    details = [each.detail for each in found(tmp_path, PATH=f"{tmp_path}/bin")]
    assert [expected in each for each in details] == [True] * bool(expected)
    assert found(tmp_path, PATH=f"{tmp_path}/bin", CUDA_VISIBLE_DEVICES="") == []


@pytest.mark.parametrize(("mib", "expected"), [(64, 1), (512, 0), (0, 0)])
def test_shared_memory_is_small_below_512_mib(monkeypatch, mib, expected):
    status = os.statvfs_result((4096, 4096, mib * 256, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: status)
    assert ["only 64 MiB" in each.detail for each in machine.small_shm()] == [True] * expected


def run(folder, python, source, *before, **variables):
    """The diagnosis of a script's record, and what `torchcrash run` printed."""
    script, out = write(folder / "job/train.py", source), folder / "out"
    shutil.rmtree(out, ignore_errors=True)
    variables["PYTHONPATH"] = str(folder / "extra")
    done = torchcrash("run", "--out", out, "--", *before, python, script, variables=variables)
    return diagnose(only_record(out)), " ".join(done.stderr.split())


def modes_of(diagnosis):
    return [f"{each.mode.id} {each.confidence}" for each in diagnosis.candidates]


@needs_compiler
def test_a_failure_names_the_shadowing_library_and_a_report_redacts_it(tmp_path, python):
    extra, old = tmp_path / "extra", tmp_path / "home/alice/cuda"
    name = "-Wl,-soname,libnccl.so.2"
    library(old / "libnccl.so.2", "", name)
    nccl = library(extra / NCCL, 'extern "C" void ncclNew() {}', name)
    source = 'extern "C" void ncclNew(); void f() { ncclNew(); }'
    own = ["-Wl,--no-as-needed", str(nccl), f"-Wl,--enable-new-dtags,-rpath,{nccl.parent}"]
    ops = library(extra / "ops/libops.so", source, *own)
    install(extra, "nvidia-nccl-cu12", "2.21.5", {NCCL: None})
    job = f"import ctypes; ctypes.CDLL({str(ops)!r})"
    diagnosis, said = run(tmp_path, python, job, "env", f"LD_LIBRARY_PATH={old}")
    assert modes_of(diagnosis) == ["shadowed-library certain"]
    assert f"Doctor LD_LIBRARY_PATH offers libnccl.so.2 from {tmp_path}" in said
    assert "alice" not in said.partition("Doctor")[2]
    for report in (tmp_path / "report.md", tmp_path / "report.html"):
        torchcrash("report", tmp_path / "out", "--out", report)
        assert "Doctor (library-shadowed)" in report.read_text()
        assert "alice" not in report.read_text()

    unrelated, said = run(tmp_path, python, "{}['key']", LD_LIBRARY_PATH=str(old))
    assert "library-shadowed" in [each.id for each in unrelated.record.environment.findings]
    assert (modes_of(unrelated), "Doctor" in said) == ([], False)
    healthy, _ = run(tmp_path, python, "", LD_LIBRARY_PATH=str(old))
    assert not healthy.record.environment.examined


@needs_compiler
def test_a_clash_names_the_library_that_is_no_longer_on_the_stack(tmp_path, python):
    extra = tmp_path / "extra"
    source = """
        namespace reg {
        struct Table { %s };
        Table& table() { static int count; static Table one{%s}; return one; }
        int add() { return ++*table().count; }
        int start() { return ++*table().count; }
        }
        int started = reg::%s();
    """
    first = source % ("int* count; long spare;", "&count, 8", "add")
    second = source % ("long spare; int* count;", "8, &count", "start")
    library(extra / "flow/libflow.so", first.replace("int start", "static int start"))
    library(extra / "kern/libkern.so", second)
    loads = "import ctypes; ctypes.CDLL(__path__[0] + '/lib{}.so', ctypes.RTLD_{})"
    for name, scope in [("flow", "GLOBAL"), ("kern", "LOCAL")]:
        files = {f"{name}/__init__.py": loads.format(name, scope), f"{name}/lib{name}.so": None}
        install(extra, name, "2.0", files)
    diagnosis, said = run(tmp_path, python, "import flow, kern")
    assert modes_of(diagnosis) == ["import-order-clash likely"]
    assert "libflow.so" not in "".join(terminal.backtrace(diagnosis))
    assert "libkern.so of kern 2.0 failed while it was being loaded. libflow.so of flow 2.0" in said
    assert "Load kern first." in said
    assert run(tmp_path, python, "import kern, flow")[0].outcome == "pass"


@needs_compiler
def test_a_crash_in_a_library_that_the_initializer_links_is_no_clash(tmp_path, python):
    source = "namespace base { int read(int* at) { return *at; } }"
    base = library(tmp_path / "extra/base/libbase.so", source, "-Wl,-soname,libbase.so")
    source = "namespace base { int read(int*); } int value = base::read(nullptr);"
    flags = ["-Wl,--no-as-needed", str(base), f"-Wl,-rpath,{base.parent}"]
    ops = library(tmp_path / "extra/ops/libops.so", source, *flags)
    diagnosis, _ = run(tmp_path, python, f"import ctypes; ctypes.CDLL({str(ops)!r})")
    assert (diagnosis.failure.signal, modes_of(diagnosis)) == ("SIGSEGV", [])


def test_a_missing_name_gives_both_versions_unless_the_module_is_the_users(tmp_path, python):
    install(tmp_path / "extra", "trainer", "1.0", {"trainer.py": "from shards import gone"})
    install(tmp_path / "extra", "shard-tools", "70.0", {"shards.py": ""})
    diagnosis, said = run(tmp_path, python, "import trainer")
    assert modes_of(diagnosis) == ["incompatible-package-version likely"]
    assert "trainer 1.0 needs shards.gone, which shard-tools 70.0 in" in said
    write(tmp_path / "job/shards.py", "")
    assert modes_of(run(tmp_path, python, "import trainer")[0]) == []
