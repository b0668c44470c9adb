"""The load-time proof that a padding rule leaves answers unchanged."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from farm.config import Padding
from farm.errors import SetupError
from farm.samples import Arrays, difference
from farm.tensors import Array
from farm.worker.padding import pad_axis, trim_axes
from farm.worker.trials import Trials

_ROWS_FOR_LABELS = 32  # one label may come out right by luck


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
    axes: dict[str, tuple[int, ...]] = {}
    failure = "no bucket is longer than the shortest input"
    for length, bucket in _lengths(sorted(rule.buckets), least):
        try:
            cases = [(rows, trials.run(rows)) for rows in _inputs(trials, rule, free, length)]
        except Exception as error:
            failure = f"the model fails on its test inputs ({str(error)[:300]})"
            continue
        for rows, plain in cases:
            try:
                longer = trials.run(
                    {k: pad_axis(v, rule.axis, bucket, rule.fill[k]) if k in rule.fill else v for k, v in rows.items()}
                )
            except Exception as error:
                raise SetupError(
                    f"the padding rule is refused: the model fails when length {length} is padded to {bucket} "
                    f"({str(error)[:300]}). Give each of {free} a fill value that it takes, or shorter buckets"
                ) from None
            for output, short in plain.items():
                sizes = enumerate(zip(short.shape, longer[output].shape))
                found = axes.setdefault(output, tuple(axis for axis, pair in sizes if pair == (length, bucket)))
                if (off := _change(short, trim_axes(longer[output], found, length))) > trials.tolerance:
                    amount = f" (by {off:.2g} of its largest value)" if short.dtype.kind == "f" and off < np.inf else ""
                    raise SetupError(
                        f"the padding rule is refused: padding length {length} to {bucket} changes output "
                        f"{output!r}{amount}. Check the fills (a mask's is 0), or remove the rule"
                    )
    if not axes:
        raise SetupError(f"the padding rule cannot be checked: {failure}. Give a `sample`, or remove the rule")
    return axes


def _change(plain: Array, padded: Array) -> float:
    """For labels, the share that differ: among so many, rounding may tip a near tie."""
    if plain.dtype.kind == "f" or plain.shape != padded.shape or not plain.size:
        return difference(plain, padded)
    return float(np.mean(plain != padded))


def _lengths(buckets: list[int], least: int) -> list[tuple[int, int]]:
    """Much padding on a short input shows most effects clearly. The first and last buckets are tried as used, too."""
    pairs = {(min(3, buckets[-1] - 1), buckets[-1]), (buckets[0] - 1, buckets[0])}
    pairs |= {(bucket // 2 + 1, bucket) for bucket in (buckets[0], buckets[-1])}
    return sorted({(max(length, least), bucket) for length, bucket in pairs if max(length, least) < bucket})


def _inputs(trials: Trials, rule: Padding, free: list[str], length: int) -> Iterator[Arrays]:
    labels = any(not str(spec.dtype).startswith("float") for spec in trials.info.outputs)
    rows = trials.rows(min(_ROWS_FOR_LABELS, trials.info.max_batch) if labels else 1, length)
    rows = {k: v.take(np.arange(length), rule.axis, mode="wrap") if k in free else v for k, v in rows.items()}
    yield rows
    # A fill of 0 hides from a maximum over positive values, and only over those. A mask has no negative values.
    if floats := [name for name in rule.fill if rows[name].dtype.kind == "f" and "mask" not in name.lower()]:
        yield {**rows, **{name: -abs(rows[name]) for name in floats}}
    # Made-up integers are 0 and 1, and a 0 may be just what the rule pads with.
    integers = [name for name in rule.fill if rows[name].dtype.kind in "iu"]
    for name in integers:
        if not trials.sample and "mask" not in name.lower() and (len(integers) == 1 or re.search("ids|tokens", name)):
            words = {**rows, name: trials.rng.integers(1, 32, rows[name].shape).astype(rows[name].dtype)}
            with contextlib.suppress(Exception):  # its vocabulary may be smaller
                trials.run(words)
                yield words
