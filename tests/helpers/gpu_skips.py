"""A pytest plugin. With --require-backends, a GPU test may skip only if it does not apply to the hardware."""

import pytest

NOT_APPLICABLE = "not applicable: "  # the reason for such a skip starts with this


def pytest_addoption(parser):
    parser.addoption("--require-backends", action="store_true", help="fail the GPU tests that should run, but skip")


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
