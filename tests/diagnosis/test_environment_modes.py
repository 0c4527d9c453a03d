"""Modes that come from what is installed, with their near misses.

The logs are made up, in the wording of the loader, of Python and of public reports.
"""

import pytest

from pytest_torchcrash.diagnosis import diagnose
from pytest_torchcrash.logs import reading
from pytest_torchcrash.report import terminal

from support import died, record_of

SITE = "/env/lib/python3.11/site-packages"
TORCH = f"{SITE}/torch/__init__.py"
OWN = f"{SITE}/torch/lib"
TRITON, FLOW = f"{SITE}/triton/_C/libtriton.so", f"{SITE}/tensorflow/libtensorflow_framework.so.2"
LOADER = ["call_init () from /lib64/ld-linux-x86-64.so.2", "dlopen () from /lib64/libc.so.6"]
NUMPY_WARNING = (
    "A module that was compiled using NumPy 1.x cannot be run in\nNumPy 2.1.0 as it may\n"
)
CUDNN = (
    "Could not load library libcudnn_ops.so.8. Error: /opt/cuda/lib64/libcudnn_ops.so.8:"
    " undefined symbol: _ZN5cudnn3ops3runEv, version libcudnn_graph.so.8\n"
)
ALLOCATOR = ["_PyObject_Malloc", "PyBytes_FromStringAndSize"]


def raised(error, file=None, source="import other"):
    inner = f'  File "{file}", line 9, in <module>\n    {source}\n' if file else ""
    outer = '  File "/work/train.py", line 1, in <module>\n    import torch\n'
    return f"Traceback (most recent call last):\n{outer}{inner}{error}\n"


def gdb(signal, *frames):
    lines = (f"#{at}  0x00007f0000001000 in {frame}\n" for at, frame in enumerate(frames))
    return f"Program received signal {signal}, Stopped.\n" + "".join(lines)


def lacks(module, path):
    return f"ImportError: cannot import name 'Gone' from '{module}' ({path})"


def found(record):
    return [f"{each.mode.id} {each.confidence}" for each in diagnose(record).candidates]


def read(text):
    return reading.read([text.encode()])


LOGS = {
    "shadowed-library likely": [
        raised(f"ImportError: {SITE}/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommSplit"),
        raised(f"ImportError: {OWN}/libtorch_cpu.so: undefined symbol: FLAGS_caffe2_log_level"),
        raised(f"ImportError: {OWN}/libshm.so: undefined symbol: _ZN6google10LogMessageD1Ev"),
        raised("ImportError: /env/libtorch_hip.so: undefined symbol: _ZN3c103hip9SetDeviceEa"),
        raised("ImportError: /env/libtorch_cpu.so: undefined symbol: cblas_gemm_f16f16f32"),
        raised("ImportError: /env/libtorch_python.so: undefined symbol: _ZN5torch3jit4loadEv"),
        raised(
            "ImportError: /env/libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1,"
            " version libnvJitLink.so.12"
        ),
        raised(
            "OSError: /env/libcublas.so.11: symbol cublasLtGetStatusString version"
            " libcublasLt.so.11 not defined in file libcublasLt.so.11 with link time reference"
        ),
        raised("RuntimeError: cuDNN version incompatibility: PyTorch was compiled against (9, 1)"),
        CUDNN
        + raised("RuntimeError: GET was unable to find an engine to execute this computation"),
        CUDNN + "Aborted (core dumped)\n",
    ],
    "extension-abi-mismatch certain": [
        raised(f"ImportError: {SITE}/ops/_C.so: undefined symbol: {symbol}")
        for symbol in (
            "FLAGS_caffe2_log_level",
            "aoti_torch_abi_version",
            "_ZNR5torch7Library4_defEON3c1014FunctionSchemaE",
            "_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb",
        )
    ],
    "python-recursion-overflow likely": [
        raised(
            "RecursionError: maximum recursion depth exceeded", f"{SITE}/torch/serialization.py"
        ).replace("line 9, in <module>", "line 9, in _save")
    ],
    "libstdcxx-clash likely": [
        raised(f"ImportError: /lib64/libstdc++.so.6: version `CXXABI_1.3.15' not found ({FLOW})"),
        raised(
            "ImportError: /lib/x86_64-linux-gnu/libstdc++.so.6: version `GLIBCXX_3.4.29' not found"
            " (required by /opt/conda/lib/python3.9/site-packages/scipy/_lib.so)"
        ),
    ],
    "import-order-clash likely": [
        gdb("SIGSEGV", f"llvm::cl::add () from {FLOW}", f"init () from {TRITON}", *LOADER),
        ": CommandLine Error: Option 'debug-counter' registered more than once!\nAborted\n",
        raised("ImportError: /env/libgomp.so.1: cannot allocate memory in static TLS block"),
    ],
    "import-order-clash suspected": [
        gdb("SIGSEGV", f"llvm::grow () from {TRITON}", f"init () from {TRITON}", *LOADER),
    ],
    "numpy-abi-mismatch certain": [
        NUMPY_WARNING + raised("RuntimeError: Numpy is not available"),
        NUMPY_WARNING + raised("ImportError: numpy.core.multiarray failed to import"),
        raised("ValueError: numpy.dtype size changed, may indicate binary incompatibility."),
    ],
    "incompatible-package-version likely": [
        raised(lacks("triton.compiler", f"{SITE}/triton/compiler.py"), TORCH),
        raised(
            "torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\n"
            + lacks("triton.compiler", f"{SITE}/triton/compiler.py"),
            TORCH,
        ),
        raised("ImportError: /env/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent"),
    ],
    "incompatible-package-version suspected": [
        raised("AttributeError: module 'numpy' has no attribute 'bool8'", TORCH, "np.bool8"),
        raised(
            "ModuleNotFoundError: No module named 'torch._six'",
            f"{SITE}/old/a.py",
            "import torch._six",
        ),
    ],
    "memory-corruption suspected": [
        gdb("SIGSEGV", "_PyObject_Malloc ()", "PyLong_FromLong ()", "_PyEval_EvalFrameDefault ()"),
    ],
}
NEAR_MISSES = {
    "a torch for another Python": raised(
        f"ImportError: {OWN}/libtorch_python.so: undefined symbol: PyObject_GET_WEAKREFS_LISTPTR"
    ),
    "a function that an extension's own source lacks": raised(
        f"ImportError: {SITE}/ops/_C.so: undefined symbol: _ZN3ops7forwardEN2at6TensorE"
    ),
    "a library whose name only starts like NVIDIA's": raised(
        "ImportError: /env/libcurl.so.4: undefined symbol: nghttp2_option_new"
    ),
    "a name that the script itself wants": raised(lacks("torch", TORCH)),
    "a name that a package wants of itself": raised(lacks("torch.a", f"{SITE}/torch/a.py"), TORCH),
    "a module beside the script": raised(lacks("triton", "/work/triton/__init__.py"), TORCH),
    "a folder that is no package": raised(lacks("triton", "unknown location"), TORCH),
    "the user's import, passed on": raised(
        f"RayTaskError: task failed {lacks('torch', TORCH)}", f"{SITE}/ray/worker.py"
    ),
    "a name from a configuration": raised(
        "AttributeError: module 'torch.optim' has no attribute 'Adan'",
        f"{SITE}/timm/optim.py",
        "getattr(torch.optim, name)",
    ),
    "a package that is not installed": raised("ModuleNotFoundError: No module named 'a'", TORCH),
    "a part of a namespace": raised(
        "ModuleNotFoundError: No module named 'google.protobuf'", TORCH, "import google.protobuf"
    ),
    "NumPy's warning beside another error": NUMPY_WARNING + raised("KeyError: 'x'"),
    "no NumPy at all": raised("RuntimeError: Numpy is not available"),
    "cuDNN's complaint beside another error": CUDNN + raised("KeyError: 'x'"),
    "a library that is missing": raised("ImportError: libcudnn.so.9: cannot open shared object"),
    "a system that is too old": raised(
        f"ImportError: /lib64/libc.so.6: version `GLIBC_2.28' not found (required by {FLOW})"
    ),
    "an initializer that calls torch": gdb(
        "SIGSEGV",
        f"c10::Dispatcher::registerDef () from {SITE}/torch/lib/libtorch_cpu.so",
        f"init () from {SITE}/ops/_C.so",
        *LOADER,
    ),
    "LLVM long after it was loaded": gdb(
        "SIGSEGV", f"llvm::cl::add () from {FLOW}", f"compile () from {TRITON}"
    ),
    "a binding that allocates without the GIL": gdb(
        "SIGSEGV", *(f"{name} ()" for name in ALLOCATOR), "pybind11::cpp_function::dispatcher ()"
    ),
}


@pytest.mark.parametrize(
    ("expected", "text"),
    [
        pytest.param(expected, text, id=f"{expected} {at}")
        for expected, texts in LOGS.items()
        for at, text in enumerate(texts)
    ],
)
def test_a_log_is_read_as_its_mode_and_no_other(expected, text):
    assert found(read(text)) == [expected]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_unknown(name):
    assert found(read(NEAR_MISSES[name])) == []


@pytest.mark.parametrize(
    ("address", "code", "expected"),
    [
        (0x10, "SEGV_MAPERR", []),
        (0x4141414141, "SEGV_MAPERR", ["memory-corruption suspected"]),
        (0, "SI_KERNEL", ["memory-corruption suspected"]),
    ],
)
def test_a_null_pointer_in_pythons_allocator_is_not_corruption(address, code, expected):
    death = {"address": address, "code": code}
    assert found(record_of(died(1, "SIGSEGV", native=ALLOCATOR, death=death))) == expected


def test_nested_imports_do_not_fold_away_the_libraries_that_clashed():
    inner = [("free", "/lib/libc.so.6"), ("llvm::add", FLOW), ("init", TRITON), ("call_init", "ld")]
    imports = [(name, "python") for name in ("_PyEval_EvalFrameDefault", "builtin_exec")]
    stack = [*inner, imports[0], ("import_find_and_load", "python"), *imports * 20]
    diagnosis = diagnose(record_of(died(1, "SIGSEGV", native=stack)))
    assert diagnosis.failure.native.cycle
    shown = [line.split()[-1] for line in terminal.backtrace(diagnosis)]
    assert shown == ["libc.so.6", "libtensorflow_framework.so.2", "libtriton.so", "ld"]
    assert diagnosis.candidates[0].details == (
        "while libtriton.so was being loaded, it called llvm::add in libtensorflow_framework.so.2,"
        " of another package",
    )
