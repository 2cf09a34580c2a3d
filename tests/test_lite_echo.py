"""How loud a voice must be to stop one of `lite`'s replies."""

import numpy as np
import pytest

from omni_pipeline.lite.echo import EchoGuard
from omni_pipeline.lite.turns import STEP


@pytest.mark.parametrize("silent_steps", [0, 20, 300])
@pytest.mark.parametrize("knock", [[], [0.9], [0.9, 0.9, 0.8, 0.7, 0.6, 0.5]])
@pytest.mark.parametrize(("share", "admitted"), [(0.23, False), (0.27, True)])
def test_the_floor_is_12_db_under_the_users_voice_whatever_they_paused_or_knocked(silent_steps, knock, share, admitted):
    guard = EchoGuard()
    guard.learn(np.repeat([0.2] * 7 + knock + [0.1] * 20 + [0.001] * silent_steps, STEP).astype(np.float32))
    verdicts = [guard.admits(np.full(STEP, 0.2 * share, np.float32), playing=True) for _ in range(7)]
    assert verdicts[-1] is admitted


def test_a_turn_of_one_short_word_is_no_knock():
    guard = EchoGuard()
    guard.learn(np.repeat([0.001] * 10 + [0.2] * 5 + [0.02] * 2 + [0.001] * 6, STEP).astype(np.float32))
    assert not any(guard.admits(np.full(STEP, 0.2 * 0.23, np.float32), playing=True) for _ in range(7))
