"""The load-time proof that a padding rule leaves answers unchanged."""

import itertools
import re
import time
from collections.abc import Iterator

import numpy as np

from farm.config import Padding
from farm.errors import SetupError
from farm.samples import Arrays, difference
from farm.worker.padding import pad_axis, trim_axes
from farm.worker.trials import Trials, pick

_LABEL_ROWS, _LABEL_SECONDS = 32, 2.0  # at each length, since one label may come out right by luck


def check_padding(trials: Trials, rule: Padding) -> dict[str, tuple[int, ...]]:
    """Returns the axes of each output that grow with padding. Raises if the rule changes an answer."""
    info = trials.info
    free = [spec.name for spec in info.inputs if (spec.shape or ())[rule.axis : rule.axis + 1] == (-1,)]
    if any(name not in free for name in rule.fill):
        raise SetupError(
            f"the padding rule fills {list(rule.fill)}, but the inputs that vary on axis {rule.axis} are {free}"
        )
    ranges = [profile[next(iter(rule.fill))] for profile in info.profiles]
    least, most = max(1, ranges[0][0][rule.axis]), max(high[rule.axis] for _, high in ranges)
    if max(rule.buckets) > most:
        raise SetupError(f"the padding bucket {max(rule.buckets)} is longer than the model's limit of {most}")
    comparison = _Comparison(trials, rule, free)
    labels = any(not str(spec.dtype).startswith("float") for spec in info.outputs)
    for length, bucket in _lengths(sorted(rule.buckets), least):
        until = time.monotonic() + _LABEL_SECONDS
        for rows in itertools.islice(_rows(trials, length), _LABEL_ROWS if labels else 1):
            for case in _variants(trials, rule, free, length, rows):
                comparison.add(case, length, bucket)
            if time.monotonic() > until:
                break
    return comparison.conclude()


class _Comparison:
    def __init__(self, trials: Trials, rule: Padding, free: list[str]) -> None:
        self._trials, self._rule, self._free = trials, rule, free
        self._axes: dict[str, tuple[int, ...]] = {}
        self._flips: dict[str, list[tuple[float, int, int]]] = {}  # the share of labels that changed, and the lengths
        self._failure = "no bucket is longer than the shortest input"

    def add(self, rows: Arrays, length: int, bucket: int) -> None:
        trials, axis, fill = self._trials, self._rule.axis, self._rule.fill
        if all((rows[name] == value).all() for name, value in fill.items()):
            return  # nothing but padding, which a model may rightly make nothing of
        try:
            plain = trials.run(rows)
        except Exception as error:
            self._failure = f"the model fails on its test inputs ({str(error)[:300]})"
            return
        try:
            longer = trials.run({k: pad_axis(v, axis, bucket, fill[k]) if k in fill else v for k, v in rows.items()})
        except Exception as error:
            raise SetupError(
                f"the padding rule is refused: the model fails when length {length} is padded to {bucket} "
                f"({str(error)[:300]}). Give each of {self._free} a fill value that it takes, or shorter buckets"
            ) from None
        for output, short in plain.items():
            sizes = enumerate(zip(short.shape, longer[output].shape))
            grown = self._axes.setdefault(output, tuple(axis for axis, pair in sizes if pair == (length, bucket)))
            trimmed = trim_axes(longer[output], grown, length)
            if short.dtype.kind != "f" and short.shape == trimmed.shape and short.size:
                self._flips.setdefault(output, []).append((float(np.mean(short != trimmed)), length, bucket))
            elif (off := difference(short, trimmed)) > trials.tolerance:
                raise _refusal(output, length, bucket, f" (by {off:.2g} of its largest value)" if off < np.inf else "")

    def conclude(self) -> dict[str, tuple[int, ...]]:
        if not self._axes:
            raise SetupError(
                f"the padding rule cannot be checked: {self._failure}. Give a `sample`, or remove the rule"
            )
        for output, flips in self._flips.items():
            if np.mean([share for share, *_ in flips]) > self._trials.tolerance:  # rounding may tip a rare near tie
                raise _refusal(output, *max(flips)[1:], "")
        return self._axes


def _refusal(output: str, length: int, bucket: int, amount: str) -> SetupError:
    return SetupError(
        f"the padding rule is refused: padding length {length} to {bucket} changes output {output!r}{amount}. "
        "Check the fills (a mask's is 0), give real inputs as `sample`, or remove the rule"
    )


def _lengths(buckets: list[int], least: int) -> list[tuple[int, int]]:
    """Much padding on a short input shows most effects clearly. The first and last buckets are tried as used, too."""
    pairs = {(min(3, buckets[-1] - 1), buckets[-1]), (buckets[0] - 1, buckets[0])}
    pairs |= {(bucket // 2 + 1, bucket) for bucket in (buckets[0], buckets[-1])}
    return sorted({(max(length, least), bucket) for length, bucket in pairs if max(length, least) < bucket})


def _rows(trials: Trials, length: int) -> Iterator[Arrays]:
    if trials.sample:
        return (pick(trials.sample, [index]) for index in range(min(map(len, trials.sample.values()))))
    return (pick(trials.rows(1, length), [0]) for _ in itertools.count())


def _variants(trials: Trials, rule: Padding, free: list[str], length: int, rows: Arrays) -> Iterator[Arrays]:
    rows = {k: v.take(np.arange(length), rule.axis, mode="wrap") if k in free else v for k, v in rows.items()}
    yield rows
    values = {name: rows[name].dtype.kind for name in rule.fill if "mask" not in name.lower()}
    # A fill of 0 hides from a maximum over positive values, and only over those.
    if floats := [name for name, kind in values.items() if kind == "f"]:
        yield {**rows, **{name: -abs(rows[name]) for name in floats}}
    # Made-up integers are 0 and 1, either of which may be just what the rule pads with.
    for name, kind in values.items() if not trials.sample else ():
        if kind in "iu" and (len(rule.fill) == 1 or re.search("ids|tokens", name)):
            yield {**rows, name: trials.rng.integers(2, 32, rows[name].shape).astype(rows[name].dtype)}
