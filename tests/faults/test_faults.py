"""Each role is killed, restarted, frozen or replaced at each phase of a transfer."""

import pytest


@pytest.mark.timeout(180)
def test_the_guarantees_hold(case, plays, delays):
    noticed, failure = plays[case].result()
    if noticed:
        delays.append(max(noticed))
    if failure:
        pytest.fail(failure, pytrace=False)
