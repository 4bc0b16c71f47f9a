import gc
import logging
import os

# Before torch loads. A thread that spins while it waits would take its core from another worker.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from filelock import FileLock
from harness import TARGETS, Target, cache, is_present
from harness.target import why_not_emulated


def pytest_addoption(parser):
    parser.addoption("--targets", default=",".join(TARGETS), help="the back ends to test, such as cpu,cuda")
    parser.addoption("--quick", action="store_true", help="the tests of `make test`, with cheaper builds")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "targets(*names): the only values of `target` or `device` for this test"
    )
    config.addinivalue_line("markers", "full: run by `make test-all`, but not by `make test`")
    config.addinivalue_line("markers", "quick(*names): the values of `target` that `make test` takes")
    # pytest adds a handler to each logger that does not propagate, and torch then prints every graph for this one.
    logging.getLogger("torch.__trace").propagate = True
    cache.QUICK = config.getoption("quick")
    if cache.QUICK and "PYTEST_XDIST_WORKER" in os.environ:
        # The workers take the cores, so the fewest calls of the C++ compiler are the quickest.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    if unknown := set(config.getoption("targets").split(",")) - set(TARGETS):
        raise pytest.UsageError(f"--targets takes {', '.join(TARGETS)}, not {', '.join(sorted(unknown))}")


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("targets")
    names = marker.args if marker else TARGETS
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", names, indirect=True)
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", [name for name in names if is_present(name)], indirect=True)


def is_quick(item, target):
    if item.get_closest_marker("full"):
        return False
    if target is None or (target != "cpu" and is_present(target)):
        return True
    if marker := item.get_closest_marker("quick"):
        return target in marker.args
    # XPU gets the Triton code of CUDA.
    marker = item.get_closest_marker("targets")
    return target != "xpu" or bool(marker and "cuda" not in marker.args)


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("targets").split(",")

    def is_chosen(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if cache.QUICK and not is_quick(item, parameters.get("target")):
            return False
        return all(parameters[name] in chosen for name in ("target", "device") if name in parameters)

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


def pytest_collection_finish():
    """Compiling makes many objects, and each full collection would walk all of torch again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def pytest_terminal_summary(terminalreporter, config):
    """A green run must not pass for one on hardware that was not there."""
    chosen = config.getoption("targets").split(",")
    kinds = {}
    for name in TARGETS:
        if name in chosen and is_present(name):
            kinds.setdefault("on a real device", []).append(name)
        else:
            is_emulated = name in chosen and not why_not_emulated(name)
            kinds.setdefault("in emulation" if is_emulated else "not run", []).append(name)
    terminalreporter.write_line("; ".join(f"{kind}: {', '.join(names)}" for kind, names in kinds.items()))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not is_present("cuda"):
        pytest.skip("needs a real CUDA device")


@pytest.fixture
def target(request):
    """Each back end: the real device where one is present, and an emulation elsewhere."""
    torch._dynamo.reset()
    return Target(request.param)


@pytest.fixture
def device(request):
    """Each real device, for eager tests."""
    return torch.device(request.param)


@pytest.fixture
def whole_gpu():
    """For tests that take tens of gigabytes: one worker at a time, which then hands the memory back."""
    with FileLock(cache.ROOT / "whole_gpu.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
