"""Runs a test that has the `distributed` marker on local ranks. tshard_pytest.py calls it.

Pytest collects the test and makes its fixtures as usual. Only the call moves to the ranks, which
import the test's module themselves and receive its arguments by value.
"""

import ast
import contextlib
import functools
import importlib.machinery
import importlib.util
import inspect
import itertools
import pickle
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import CodeType, ModuleType

import pytest
import torch.distributed as dist
from _pytest.assertion.rewrite import rewrite_asserts
from torch.distributed.device_mesh import DeviceMesh

from tshard.tools import ranks, shipping
from tshard.tools.simulate import check_mesh, run_on_mesh

# A copy of one of these would see nothing that happens on a rank.
_RECORDERS = {"capfd", "capfdbinary", "caplog", "capsys", "capsysbinary", "recwarn"}


@dataclass(frozen=True)
class _Run:
    """One run of a test. It stands in for `mesh` until the call reaches the ranks."""

    shape: tuple[int, ...]
    names: tuple[str, ...] | None
    env: Mapping[str, str]
    timeout: float

    def __repr__(self) -> str:
        variables = (f"{name}={value}" for name, value in self.env.items())
        return "-".join(["mesh" + "x".join(map(str, self.shape)), *variables])


def parametrize(metafunc: pytest.Metafunc, usage: str) -> None:
    """One run for each mesh shape that the test's markers name."""
    runs: list[_Run] = []
    for marker in metafunc.definition.iter_markers("distributed"):
        try:
            runs += [run for run in _runs(*marker.args, **marker.kwargs) if run not in runs]
        except (TypeError, ValueError) as error:
            message = f"{metafunc.definition.nodeid}: {error} The marker is {usage}."
            raise pytest.fail.Exception(message, pytrace=False) from None
    if runs:
        metafunc.config.add_cleanup(ranks.shut_down)
        if "mesh" not in metafunc.fixturenames:
            metafunc.fixturenames.append("mesh")
        metafunc.parametrize("mesh", runs, ids=repr)


def _runs(
    *shapes: int | Sequence[int],
    names: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    timeout: float = 180.0,
    **unknown: object,
) -> list[_Run]:
    if unknown:
        raise TypeError(f"Unknown options {sorted(unknown)}.")
    if not shapes:
        raise TypeError("Give at least one mesh shape, such as 2 or (2, 2).")
    if not timeout > 0:
        raise ValueError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    env = dict(env or {})
    if not all(isinstance(text, str) for item in env.items() for text in item):
        raise TypeError(f"env must map strings to strings, not {env!r}.")
    return [_Run(*check_mesh(shape, names), env, timeout) for shape in shapes]


def _run_of(item: pytest.Item) -> _Run | None:
    run = item.callspec.params.get("mesh") if hasattr(item, "callspec") else None
    return run if isinstance(run, _Run) else None


def require_function(item: pytest.Item) -> None:
    # Pytest runs unittest cases by another route, which would pass them on a single process.
    if isinstance(item, pytest.Function) and _run_of(item) is None:
        pytest.fail("The distributed marker goes on pytest functions and classes.", pytrace=False)


def call_on_ranks(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    run = _run_of(pyfuncitem)
    if run is None:
        return None
    with tempfile.TemporaryDirectory(prefix="tshard-") as scratch:
        try:
            outcomes = run_on_mesh(
                _describe_call(pyfuncitem, scratch),
                run.shape,
                run.names,
                timeout=run.timeout,
                device_type=pyfuncitem.config.getoption("tshard_device"),
                share_gpu=pyfuncitem.config.getoption("tshard_share_gpu"),
                env=run.env,
            )
        except Exception as error:
            raise error.with_traceback(None) from error.__cause__  # The pool's frames are noise.
    for warning in dict.fromkeys(each for outcome in outcomes for each in outcome.warnings):
        warnings.showwarning(*warning)
    for outcome in outcomes:
        if outcome.xfail is not None:
            pytest.xfail(outcome.xfail)
        if outcome.skip is not None:
            raise pytest.skip.Exception(outcome.skip, _use_item_location=True)
    return True


def _describe_call(item: pytest.Function, scratch: str) -> "_Call":
    if inspect.iscoroutinefunction(item.obj):
        pytest.fail("A distributed test cannot be async: call asyncio.run in it.", pytrace=False)
    wanted = inspect.signature(item.obj).parameters
    arguments = {name: value for name, value in item.funcargs.items() if name in wanted}
    if recorders := sorted(arguments.keys() & _RECORDERS):
        advice = "Use pytest.warns or contextlib.redirect_stdout inside the test."
        pytest.fail(f"The fixtures {recorders} cannot watch the ranks. {advice}", pytrace=False)
    arguments.update(dict.fromkeys(arguments.keys() & {"mesh", "monkeypatch"}))  # Made on the rank.
    for name, value in arguments.items():
        shipping.dumps(value, f"the argument {name!r}")  # Only to name the one at fault.
    conftests = [
        plugin
        for _, plugin in item.config.pluginmanager.list_name_plugin()
        if isinstance(plugin, ModuleType)
        and (file := Path(plugin.__file__ or "")).name == "conftest.py"
        and file.parent in item.path.parents
    ]
    modules = [_Source.of(module) for module in [*conftests, item.module]]
    packages = [
        _Source.of(sys.modules[name])
        for module in modules
        for name in itertools.accumulate(module.name.split(".")[:-1], "{}.{}".format)
        if name in sys.modules
    ]
    pickled = shipping.dumps(
        (item.instance or item.module, arguments, warnings.filters), "the test"
    )
    return _Call([*packages, *modules], item.originalname, pickled, scratch)


# The rest runs in the ranks.


@dataclass(frozen=True)
class _Source:
    """Where a module comes from. Pytest can import test files that `import` does not find."""

    name: str
    file: str | None
    search_path: tuple[str, ...] | None

    @staticmethod
    def of(module: ModuleType) -> "_Source":
        path = getattr(module, "__path__", None)
        file = getattr(module, "__file__", None)
        return _Source(module.__name__, file, None if path is None else tuple(path))

    def load(self) -> None:
        if self.name in sys.modules and _Source.of(sys.modules[self.name]).file == self.file:
            return
        loader = _RewritingLoader(self.name, self.file) if self.file else None
        spec = importlib.machinery.ModuleSpec(self.name, loader, origin=self.file)
        spec.has_location = loader is not None
        if self.search_path is not None:
            spec.submodule_search_locations = list(self.search_path)
        module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
        try:
            if loader:
                loader.exec_module(module)
        except BaseException:
            del sys.modules[self.name]
            raise
        parent, _, child = self.name.rpartition(".")
        if parent in sys.modules:
            setattr(sys.modules[parent], child, module)


class _RewritingLoader(importlib.machinery.SourceFileLoader):
    """Makes failed asserts show their operands, as pytest does."""

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)


@dataclass
class _Outcome:
    """What a rank has to say about a test that did not fail."""

    warnings: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)
    skip: str | None = None
    xfail: str | None = None


@dataclass
class _Call:
    """A test call on its way to the ranks."""

    sources: list[_Source]
    test_name: str
    pickled: bytes  # Opened only after `sources` are loaded, since it may refer to them.
    scratch: str

    def __call__(self, mesh: DeviceMesh) -> _Outcome:
        for source in self.sources:
            source.load()
        owner, arguments, filters = pickle.loads(self.pickled)
        patch = pytest.MonkeyPatch()
        own = {"mesh": mesh, "monkeypatch": patch}
        arguments = {name: own.get(name, value) for name, value in arguments.items()}
        test, outcome = getattr(owner, self.test_name), _Outcome()
        with warnings.catch_warnings(record=True) as caught, _in_step(test, self.scratch):
            warnings.filters[:] = filters  # type: ignore[index]
            try:
                test(**arguments)
            except pytest.skip.Exception as skip:
                outcome.skip = str(skip)
            except pytest.xfail.Exception as xfail:
                outcome.xfail = str(xfail)
            finally:
                patch.undo()
        outcome.warnings = [(str(w.message), w.category, w.filename, w.lineno) for w in caught]
        return outcome


class _RanksDisagree(BaseException):
    """Ends a property test at once. Hypothesis would catch an Exception and carry on."""


@contextlib.contextmanager
def _in_step(test: object, scratch: str) -> Iterator[None]:
    """Let Hypothesis shrink a failing example only if it failed on every rank.

    Otherwise the ranks would go on with different examples, and their mismatched collectives would
    bury the real failure under a hang or a crash.
    """
    if not hasattr(test, "hypothesis"):
        yield
        return
    from hypothesis.errors import UnsatisfiedAssumption

    body: Callable[..., object] = test.hypothesis.inner_test
    examples = itertools.count()

    @functools.wraps(body)
    def run_example(*args: object, **kwargs: object) -> object:
        example = next(examples)
        try:
            return body(*args, **kwargs)
        except (UnsatisfiedAssumption, pytest.xfail.Exception):
            raise
        except (Exception, pytest.fail.Exception) as error:
            store = dist.FileStore(f"{scratch}/failures", -1)  # type: ignore[attr-defined]
            store.set(f"{example}/{dist.get_rank()}", "failed")
            keys = [f"{example}/{rank}" for rank in range(dist.get_world_size())]
            try:
                store.wait(keys, timedelta(seconds=ranks.GRACE_SECONDS))
            except RuntimeError:
                raise _RanksDisagree(f"Only some ranks failed on the example {kwargs}") from error
            raise

    test.hypothesis.inner_test = run_example
    try:
        yield
    finally:
        test.hypothesis.inner_test = body
