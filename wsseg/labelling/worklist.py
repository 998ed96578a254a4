"""Which images the page asks for, and in what order."""

import dataclasses
import itertools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from wsseg.data import Record
from wsseg.evaluation.ranking import DoubtfulTag, doubtful_tags, images_to_label
from wsseg.evaluation.survey import Sketch, survey
from wsseg.labelling.items import Item
from wsseg.labelling.runs import Model, Run, Runs
from wsseg.labelling.store import Entry, LabelFolder
from wsseg.metrics.intervals import ENOUGH_IMAGES

AHEAD = 3  # images at the head of a list that are prepared, and so keep their places
_SHOWN, _MOST_SHOWN = 24, 200  # of a queue; of any other list
_SURVEYED = 2000  # images, at most: a larger set has a sample stand for it
_FIRST_RANKING, _TRUSTED_RANKING = 16, 256  # surveyed images
_RANKED = 100
_SCORING_EVERY = 3
_SCORING_WANTED = 2 * ENOUGH_IMAGES  # masks of each class


class Ranking:
    """The training images by the worth of their masks, and by the doubt in their tags.

    A CPU takes minutes to survey a set. So the order starts with the classes in turn, and is renewed each
    time the number of surveyed images has doubled.
    """

    def __init__(self, items: Sequence[Item], folder: LabelFolder, runs: Runs) -> None:
        self._folder, self._runs = folder, runs
        self._in_turn = _classes_in_turn(items)
        self.best = sorted(self._in_turn, key=lambda item: not item.record.tags)
        self.doubts: dict[Item, DoubtfulTag] = {}
        self.compared = 0  # how many images those two rest on
        self._run: Run | None = None
        self._steps: Iterator[bool] | None = None

    def has_work(self, run: Run) -> bool:
        return run != self._run or self._steps is not None

    def step(self, run: Run) -> None:
        """Survey one more image with this model."""
        if run != self._run:
            self._run, self._steps = run, self._pass(run)
        if self._steps and not next(self._steps, False):
            self._steps = None

    def _pass(self, run: Run) -> Iterator[bool]:
        taught = list(filter(self._is_taught, self._in_turn))[: _SURVEYED // 2]
        items = list(dict.fromkeys(taught + self._in_turn))[:_SURVEYED]
        due = max(_FIRST_RANKING, min(self.compared, _TRUSTED_RANKING))
        sketches = {}
        for item, sketch in self._surveyed(self._runs.model(run), items):
            sketches[item] = sketch
            if len(sketches) >= due:
                self._rank(list(sketches), list(sketches.values()))
                due *= 2
            yield True
        if len(sketches) > 1:
            self._rank(list(sketches), list(sketches.values()))

    def _surveyed(self, model: Model, items: Sequence[Item]) -> Iterator[tuple[Item, Sketch]]:
        sketches = survey(model.predictor, list(map(self._corrected, items)), side=model.crop_size)
        for done, item in enumerate(items):
            try:
                with self._runs.lock:
                    sketch = next(sketches)
            except (ValueError, OSError):  # Images are read ahead, so halving finds the unreadable one.
                if half := len(rest := items[done:]) // 2:
                    yield from self._surveyed(model, rest[:half])
                    yield from self._surveyed(model, rest[half:])
                return
            yield item, sketch

    def _rank(self, items: Sequence[Item], sketches: Sequence[Sketch]) -> None:
        chosen = images_to_label(sketches, list(map(self._is_taught, items)), _RANKED)
        self.best = list(dict.fromkeys([*(items[index] for index, gain in chosen if gain > 0), *self.best]))
        found = doubtful_tags(list(map(self._corrected, items)), sketches, len(self._folder.classes))
        self.doubts, self.compared = {items[doubt.image]: doubt for doubt in found}, len(items)

    def _is_taught(self, item: Item) -> bool:
        return item.record.has_labels or self._folder.entry(item).status == "done"

    def _corrected(self, item: Item) -> Record:
        tags = tuple(map(self._folder.classes.index, self._folder.tags(item) or ()))
        return dataclasses.replace(item.record, tags=tags)


class Worklist:
    """The page's lists. `items` come in a random order, so any first few val images are a fair sample."""

    def __init__(self, items: Sequence[Item], folder: LabelFolder, runs: Runs) -> None:
        self._folder, self._by_key = folder, {item.key: item for item in items}
        self._train, held_out, self._joined = (
            [item for item in items if item.kind == kind] for kind in ("train", "scoring", "joined")
        )
        self.ranking = Ranking(self._train, folder, runs)
        self._unscored = [item for item in held_out if not item.record.has_mask]
        self._own_masks = _count_tags(item for item in held_out if item.record.has_mask)
        self._scorable = _count_tags(held_out)
        self._promised: list[Item] = []
        self._lock = threading.Lock()

    def named(self, name: str, search: str = "") -> list[Item]:
        """The head of one list."""
        touched = [self._by_key[key] for key in reversed(self._folder.entries()) if key in self._by_key]
        entry = self._folder.entry
        items: Iterable[Item]
        match name:
            case "next":
                return self._next(touched)
            case "scoring":
                return list(itertools.islice(filter(self._is_open, self._unscored), _SHOWN))
            case "untagged":
                items = (item for item in self._joined if self._folder.tags(item) is None)
                return list(itertools.islice(filter(self._is_open, items), _SHOWN))
            case "doubtful":
                items = (item for item in self.ranking.doubts if entry(item).tags is None)
                return list(itertools.islice((one for one in items if entry(one).status != "done"), _SHOWN))
            case "done":
                items = (item for item in touched if entry(item) != Entry(tags=entry(item).tags))
            case "checked":
                items = (item for item in touched if entry(item).tags is not None)
            case "search":  # Val images are left out: one that the user picks is no random draw.
                words = search.casefold()
                items = (item for item in self._train + self._joined if words in item.name.casefold())
            case _:
                raise ValueError(f"There is no list {name!r}.")
        return list(itertools.islice(items, _MOST_SHOWN))

    def _next(self, touched: Sequence[Item]) -> list[Item]:
        """Unfinished masks, then the best training images with a random val image after every second."""
        started = [item for item in touched if self._folder.entry(item).drawn is not None]
        closed = [item for item in touched if not self._is_open(item)]
        scored = self._own_masks + _count_tags(
            item for item in closed if item.kind == "scoring" and self._folder.entry(item).status == "done"
        )
        lacking = any(scored[tag] < min(_SCORING_WANTED, most) for tag, most in self._scorable.items())
        with self._lock:
            queue = list(filter(self._is_open, dict.fromkeys(self._promised + started)))

            def fresh(items: Iterable[Item]) -> Iterator[Item]:
                return (item for item in items if self._is_open(item) and item not in queue)

            to_train = fresh(item for item in self.ranking.best if not item.record.has_labels)
            to_score = fresh(self._unscored if lacking else ())
            while len(queue) < _SHOWN:
                kinds = [item.kind for item in closed + queue]
                is_due = (kinds.count("scoring") + 1) * _SCORING_EVERY <= len(kinds) + 1
                turn = (to_score, to_train) if is_due else (to_train, to_score)
                if (item := next(itertools.chain(*turn), None)) is None:
                    break
                queue.append(item)
            self._promised = queue[:AHEAD]
        return queue

    def _is_open(self, item: Item) -> bool:
        return self._folder.entry(item).status == "open"


def _classes_in_turn(items: Sequence[Item]) -> list[Item]:
    """Every class's first image, then every class's second, and so on. Untagged images count as a class."""
    seen: Counter[int] = Counter()
    turns = {}
    for item in items:
        tags = item.record.tags or (-1,)
        turns[item] = min(seen[tag] for tag in tags)
        seen.update(tags)
    return sorted(items, key=turns.__getitem__)


def _count_tags(items: Iterable[Item]) -> Counter[int]:
    return Counter(tag for item in items for tag in item.record.tags)
