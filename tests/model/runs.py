"""Runs a machine's histories, the same ones for the same seed."""

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.model.world import simulation

STEPS = 15


def check(machine, histories, number=0, *, shrink=True):
    """Raises with the shortest failing history that it can find."""
    chosen = settings(
        max_examples=histories,
        stateful_step_count=STEPS,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    with simulation():
        run_state_machine_as_test(seed(number)(lambda: machine()), settings=chosen)
