"""Start Python processes as forks of one that has imported torch and run nothing. Each start saves seconds.

Write `warm.PYTHON` in a command where `sys.executable` would stand. The process is a real child of its starter, with
its own streams, folder, variables and path. Its xdist workers, fork servers and the ref's pytest start warm too.

Keep `sys.executable` to test what a start imports, or what differs between interpreters, such as the hashes of strings.
A command whose variables or path a fork cannot honour starts cold by itself, and so does every one outside Linux.
"""

import atexit
import ctypes
import gc
import inspect
import io
import os
import pickle
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

_PRELOADED = ("pytest", "numpy.random", "psutil", "torch", "torch._dynamo")
_READ_AT_START = (
    *("PYTHON", "LD_", "LANG", "LC_", "COV", "MALLOC_", "TORCH", "PYTORCH", "CUDA", "ATEN_", "CXX"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "DNNL_", "ONEDNN_"),
)
_READ_LATER = ("PYTHONPATH", "TORCHINDUCTOR_CACHE_DIR")
_SET_CHILD_SUBREAPER = 36
_LONGEST_MESSAGE = 1 << 20

_start_cold = getattr(subprocess.Popen, "_execute_child", None)


class _Python(str):
    """The path of this interpreter, as a wish for a warm start."""


PYTHON = _Python(sys.executable)


class Launch(NamedTuple):
    arguments: list
    folder: str
    variables: dict
    cores: set
    new_session: bool
    starter: int
    starts_others: bool


class Template:
    """A starter's end of the process that is forked. That one ends when this end closes."""

    def __init__(self, connection=None, defaults=None):
        self._connection = connection
        self._defaults = defaults
        # The outer run's xdist workers get templates of their own.
        self._launchers = ("pytest_alma.", "execnet.") if connection else ("pytest_alma.",)
        self._variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._owner = os.getpid()
        self._lock = threading.Lock()
        self._process = None

    def install(self):
        def execute_child(popen, *arguments):
            given = types.SimpleNamespace(**inspect.signature(_start_cold).bind(popen, *arguments).arguments)
            caller = sys._getframe(2).f_globals.get("__name__", "")
            if not (self._is_for_us(given, caller) and self._start(popen, given, caller)):
                _start_cold(popen, *arguments)

        # The gate would take this frame for the project's, which starts a subprocess, and call no item identical.
        execute_child.__code__ = execute_child.__code__.replace(co_filename="<warm>")
        if sys.platform == "linux":
            subprocess.Popen._execute_child = execute_child

    def close(self):
        self._owner = None
        if self._process:
            self._connection.close()
            self._process.kill()
            self._process.wait()

    def _is_for_us(self, given, caller):
        if os.getpid() != self._owner or not isinstance(given.args, list | tuple) or given.args[0] != sys.executable:
            return False
        is_plain = not (given.shell or given.executable or given.preexec_fn or given.pass_fds)
        return is_plain and (isinstance(given.args[0], _Python) or caller.startswith(self._launchers))

    def _start(self, popen, given, caller):
        launch = Launch(
            [str(os.fspath(word)) for word in given.args[1 + (given.args[1] == "-u") :]],
            os.path.abspath(given.cwd or "."),
            {name: os.fspath(value) for name, value in (os.environ if given.env is None else given.env).items()},
            os.sched_getaffinity(0),
            given.start_new_session,
            self._owner,
            not caller.startswith("pytest_alma."),
        )
        ends = (given.p2cread, given.c2pwrite, given.errwrite)
        streams = [standard if end == -1 else end for standard, end in enumerate(ends)]
        with self._lock:
            connection = self._connection or self._connect()
            # The fork is orphaned at once, and so becomes a child of this process.
            _adopt_orphans(True)
            try:
                socket.send_fds(connection, [pickle.dumps(tuple(launch))], streams)
                pid = int(connection.recv(64))
            finally:
                _adopt_orphans(False)
        if pid:
            popen.pid, popen._child_created = pid, True
            popen._close_pipe_fds(
                given.p2cread, given.p2cwrite, given.c2pread, given.c2pwrite, given.errread, given.errwrite
            )
        return bool(pid)

    def _connect(self):
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, __file__, str(theirs.fileno()), *self._defaults],
                env=self._defaults | self._variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        return self._connection


def _adopt_orphans(on):
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, ctypes.c_ulong(on), 0, 0, 0)


def _start_up_state(variables):
    return {name: variables[name] for name in variables if name.startswith(_READ_AT_START) and name not in _READ_LATER}


def _search_path(launch):
    entries = filter(None, launch.variables.get("PYTHONPATH", "").split(os.pathsep))
    return [os.path.normpath(os.path.join(launch.folder, entry)) for entry in entries]


def _can_fork(launch, state, defaults):
    """Not if the interpreter would have read other options or variables, or found other modules."""
    found = {module.name for module in pkgutil.iter_modules(_search_path(launch))}
    is_shadowed = "sitecustomize" in found or (found & sys.modules.keys()) - {"__main__"}
    has_options = launch.arguments[0].startswith("-") and launch.arguments[0] not in ("-c", "-m")
    return not (is_shadowed or has_options) and _start_up_state(defaults | launch.variables) == state


def _serve(connection, state, defaults):
    """Returns only in a fork, with what that is to run."""
    while True:
        message, streams, *_ = socket.recv_fds(connection, _LONGEST_MESSAGE, 3)
        if not message:
            os._exit(0)
        launch = Launch(*pickle.loads(message))
        if not _can_fork(launch, state, defaults):
            connection.send(b"0")
        elif between := os.fork():
            os.waitpid(between, 0)
        elif os.fork():
            os._exit(0)
        else:
            while os.getppid() != launch.starter:
                time.sleep(0.001)
            if launch.starts_others:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                if not os.fork():
                    for descriptor in (connection.detach(), ours.detach(), *streams):
                        os.close(descriptor)
                    return _serve(theirs, state, defaults)
                theirs.close()
                Template(ours).install()
            _take_on(launch, streams)
            with connection:
                connection.send(str(os.getpid()).encode())
            return launch
        for descriptor in streams:
            os.close(descriptor)


def _take_on(launch, streams):
    if launch.new_session:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.sched_setaffinity(0, launch.cores)
    os.environ.clear()
    os.environ.update(launch.variables)
    tempfile.tempdir = None
    for number, (name, descriptor) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(descriptor, number)
        os.close(descriptor)
        file = open(number, "wb" if number else "rb", buffering=0 if number else -1, closefd=False)  # noqa: SIM115
        stream = io.TextIOWrapper(file, errors=getattr(sys, name).errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    # As in a new interpreter, an unseeded model has other weights.
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy.random"].seed()


def _run(launch):
    os.chdir(launch.folder)
    first, *rest = launch.arguments
    own = {"-c": "", "-m": launch.folder}.get(first, str(Path(first).resolve().parent))
    sys.path[:1] = [own, *_search_path(launch)]
    sys.path_importer_cache.clear()
    if first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv[:] = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv[:] = [first, *rest]
        runpy.run_path(first, run_name="__main__")


def _main(descriptor, *optional):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    state, defaults = _start_up_state(os.environ), {name: os.environ[name] for name in optional}
    # The last handler to run. Taking torch's modules apart after it would cost half a second.
    codes = []
    atexit.register(lambda: codes and isinstance(codes[0], int) and os._exit(codes[0]))
    gc.disable()
    for module in _PRELOADED:
        import_module(module)
    gc.freeze()
    gc.enable()
    launch = _serve(socket.socket(fileno=int(descriptor)), state, defaults)
    try:
        _run(launch)
    except SystemExit as ending:
        codes.append(ending.code or 0)
        raise
    codes.append(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
