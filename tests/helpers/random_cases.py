"""Settings for hypothesis, under which every run draws the same cases."""

from hypothesis import HealthCheck, settings


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
