"""A pytest plugin for the tests that need a GPU.

With `-m gpu`, a file of tests that needs a missing optional package skips, so that the others can run on a bare
machine. With --require-backends, a GPU test may skip only if it does not apply to the hardware.
"""

import pytest

NOT_APPLICABLE = "not applicable: "  # the reason for such a skip starts with this

# By the names that they are imported by.
OPTIONAL_PACKAGES = (
    *("av", "PIL", "fastapi", "starlette", "uvicorn", "prometheus_client", "requests"),
    *("diffusers", "transformers", "accelerate", "huggingface_hub", "hypothesis"),
    *("onnxruntime", "polygraphy", "tensorrt", "tensorrt_rtx"),
)


def pytest_addoption(parser):
    parser.addoption("--require-backends", action="store_true", help="fail the GPU tests that should run, but skip")


class _ModuleThatMayLackAPackage(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            cause = error.__cause__
            if isinstance(cause, ModuleNotFoundError) and cause.name.partition(".")[0] in OPTIONAL_PACKAGES:
                pytest.skip(f"needs {cause.name}")
            raise


def pytest_pycollect_makemodule(module_path, parent):
    if parent.config.getoption("markexpr").split()[:1] == ["gpu"]:
        return _ModuleThatMayLackAPackage.from_parent(parent, path=module_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if item.get_closest_marker("gpu") and not hasattr(report, "wasxfail"):
        _refuse_a_skip(item.config, report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A file that skips as a whole may hold GPU tests."""
    report = yield
    _refuse_a_skip(collector.config, report)
    return report


def _refuse_a_skip(config, report):
    if not report.skipped or not config.getoption("require_backends"):
        return
    _, _, reason = report.longrepr
    if NOT_APPLICABLE not in reason:
        report.outcome, report.longrepr = "failed", f"--require-backends: this should run here. {reason}"
