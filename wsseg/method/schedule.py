"""The run's phases and learning rates, as functions of the step alone."""

from dataclasses import dataclass

from wsseg.config.method import MethodSettings

_WARM_UP_STEPS = 50


@dataclass(frozen=True)
class Schedule:
    """The first step of each phase. A phase that never comes starts at `end`."""

    masks: int  # the mask head learns from seeds
    switch: int  # seeds switch to a frozen copy's maps, until `teach`
    teach: int  # a teacher or a frozen copy labels the images
    average: int  # those labels switch to the moving average's maps
    backbone: int  # the backbone learns
    labels: int  # the user's labels have a loss of their own
    end: int
    snapshots: frozenset[int]  # the steps that begin by freezing a copy of the network
    restart: float | None  # the share of their rates at which the heads start again at `teach`

    @classmethod
    def plan(cls, method: MethodSettings, end: int, has_teacher: bool) -> "Schedule":
        def step_at(fraction: object) -> int:
            return int(fraction * end) if isinstance(fraction, float) else end

        masks = 0 if has_teacher else step_at(method.mask_start)
        teach = 0 if has_teacher else max(masks, step_at(method.teach_start))
        switch, average = min(teach, max(masks, step_at(method.switch_start))), end
        first, second = method.teach_start, method.switch_start
        if not has_teacher and isinstance(first, float) and isinstance(second, float) and first <= second:
            average = max(teach, step_at(second))
        unfrozen = 0 if not method.freeze_backbone else end if has_teacher else teach
        backbone = unfrozen if method.backbone_lr and method.frozen_share < 1 else end
        labels = step_at(method.label_start) if method.label_weight else end
        snapshots = _rounds(switch, teach, method.switch_rounds)
        snapshots |= _rounds(teach, end, 0 if has_teacher else method.teach_rounds)
        return cls(masks, switch, teach, average, backbone, labels, end, snapshots, method.restart_lr)

    @property
    def changes(self) -> frozenset[int]:
        """The steps that do other work than the one before."""
        return self.snapshots | {
            self.masks,
            self.switch,
            self.teach,
            self.average,
            self.backbone,
            self.labels,
        }

    def rate(self, step: int, start: int) -> float:
        """The factor on the rate of weights that train from `start`."""
        if self.restart is None or not start < self.teach < self.end:
            return _warm_up_and_decay(step, start, self.end)
        if step < self.teach:
            return _warm_up_and_decay(step, start, self.teach)
        return self.restart * _warm_up_and_decay(step, self.teach, self.end)


def _warm_up_and_decay(step: int, start: int, end: int) -> float:
    done, length = max(0, step - start), max(1, end - start)
    warm_up = min(1.0, (done + 1) / max(1, min(_WARM_UP_STEPS, length // 10)))
    return warm_up * max(0.0, 1 - done / length) ** 0.9


def _rounds(start: int, end: int, count: int) -> frozenset[int]:
    return frozenset(start + (end - start) * number // count for number in range(count) if start < end)
