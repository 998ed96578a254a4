"""The phases and rates that follow from the method's settings."""

import pytest

from wsseg.config.method import MethodSettings
from wsseg.config.presets import METHODS
from wsseg.method.schedule import Schedule

PHASES = {"mask_start": 0.2, "switch_start": 0.4, "switch_rounds": 2, "teach_start": 0.8, "teach_rounds": 1}


def plan(max_steps, has_teacher=False, **changes):
    return Schedule.plan(
        MethodSettings.from_dict({**METHODS["resnet"], **PHASES, **changes}), max_steps, has_teacher
    )


@pytest.mark.parametrize("factor", [1, 3])
def test_a_longer_run_has_longer_phases_and_no_more_rounds(factor):
    schedule = plan(100 * factor, freeze_backbone=True)

    starts = schedule.masks, schedule.switch, schedule.teach, schedule.backbone
    assert starts == (20 * factor, 40 * factor, 80 * factor, 80 * factor)
    assert schedule.snapshots == {40 * factor, 60 * factor, 80 * factor}


def test_phases_that_never_come_take_no_snapshot():
    schedule = plan(100, switch_start=None, teach_start=None, freeze_backbone=True)

    assert (schedule.switch, schedule.teach, schedule.backbone, schedule.snapshots) == (100, 100, 100, set())


def test_a_teacher_labels_from_the_first_step():
    assert plan(100, has_teacher=True) == Schedule(0, 0, 0, 100, 0, 0, 100, frozenset(), None)


def test_a_rate_warms_up_from_its_own_start_and_decays_to_zero():
    rates = [plan(1000).rate(step, start=500) for step in (500, 549, 750, 1000)]

    assert rates == pytest.approx([1 / 50, (1 - 49 / 500) ** 0.9, 0.5**0.9, 0])


def test_a_switch_after_the_students_start_is_to_its_average():
    schedule = plan(100, teach_start=0.6, switch_start=0.75)

    assert (schedule.switch, schedule.average, schedule.snapshots) == (60, 75, {60})


def test_the_heads_rates_reach_zero_before_the_student_and_start_again():
    rates = [plan(1000, teach_start=0.5, restart_lr=0.25).rate(step, start=0) for step in (250, 499, 750)]

    assert rates == pytest.approx([0.5**0.9, 0.002**0.9, 0.25 * 0.5**0.9])
