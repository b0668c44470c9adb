"""The load-time check: may this model's requests be merged, split and padded without changing an answer?

One row is held fixed while its neighbours vary. At one batch size the same kernels run, so an independent row must not
change at all. Across batch sizes and places in the batch it may change by rounding, and no more.
"""

import contextlib
import time

import numpy as np

from farm import samples
from farm.config import ModelConfig
from farm.errors import BadInput, SetupError
from farm.samples import Arrays, difference
from farm.spec import UNBOUNDED, Verdict
from farm.worker.probe_padding import check_padding
from farm.worker.runner import Outputs, Runner, run_now
from farm.worker.trials import Trials, count_rows, pick, shortened

_QUICK_SECONDS, _SLOW_SECONDS = 0.005, 0.05
_LARGEST_ROWS, _LARGEST_BYTES = 2048, 16 << 20
_SAMPLE_ROWS, _SAMPLE_SECONDS = 256, 2.0
_Limits = dict[str, float]  # the `difference` allowed, by output


class _Dependent(Exception):
    """Rows cannot be merged, for the reason given."""


class _Unknown(_Dependent):
    """The check tells nothing."""


def check(runner: Runner, config: ModelConfig) -> Verdict:
    trials = Trials(runner, config.sample)
    probe = _Probe(trials, config)
    try:
        verdict = Verdict(True, probe.decide(), most_rows=probe.most_rows)
    except _Unknown as reason:
        verdict = Verdict(True, 'batching = "on"') if config.batching == "on" else Verdict.unknown(str(reason))
    except _Dependent as reason:
        if config.batching == "on":
            raise SetupError(f'batching = "on" cannot work, because {reason}. Remove that setting') from None
        verdict = Verdict(False, str(reason))
    verdict.per_row = [spec.name for spec in runner.info.outputs] if verdict.batching else probe.per_row
    if config.padding:
        if not verdict.batching:
            raise SetupError(f"the padding rule needs batching, which is off because {verdict.reason}")
        verdict.length_axes = check_padding(trials, config.padding)
    return verdict


class _Probe:
    def __init__(self, trials: Trials, config: ModelConfig) -> None:
        self._trials, self._info = trials, trials.info
        self._config = config
        self._rounding = {spec.name: trials.tolerance for spec in self._info.outputs}
        self._varies = not trials.sample and any(-1 in (spec.shape or ())[1:] for spec in self._info.inputs)
        self.per_row = [spec.name for spec in self._info.outputs if spec.per_row]
        self.most_rows = UNBOUNDED

    def decide(self) -> str:
        """Why rows may be merged. Raises if they may not."""
        obstacle, off = self._obstacle(), self._config.batching == "off"
        if obstacle or off:
            # Only to warm the model, which is not worth the risk of made-up integers: they may be sizes or divisors.
            if self._trials.sample or all(str(spec.dtype).startswith("float") for spec in self._info.inputs):
                with contextlib.suppress(_Dependent):
                    size, _, _ = self._first_run(1)
                    if not obstacle and not all(spec.first_axis for spec in self._info.outputs):
                        self._run(self._trials.rows(3, size), "")  # shows which unnamed first axes are the batch
            raise _Dependent('batching = "off"' if off else obstacle)
        size, rows, base = self._first_run(3)
        count = count_rows(rows)
        self._require_batch_axis(base, count)
        if self._config.batching == "on":
            return 'batching = "on"'
        exact = self._measure_noise(rows, base)
        if count == 1:
            self._require_one_row(rows, base, exact)
            return "the model takes one row, so rows run one at a time"
        if mixing := self._trials.runner.mixing:  # an output such as a label shows that too rarely to rely on
            raise _Dependent(f"its rows influence each other: {mixing}")
        self._require_shared_axis(rows)
        for index in (0, count - 1):
            self._require_same_in(rows, base, [index], "when it runs alone")
        self._require_same_in(rows, base, [*range(1, count), 0], "with its place in the batch")
        varied = self._vary_neighbours(rows, base, exact)
        varied |= self._try_other_rows({k: self._trials.signed(v) for k, v in rows.items()}, exact)
        self._try_short_rows(rows, exact)
        varied |= self._try_whole_sample(base, count, exact)
        if self._varies:
            self._try_other_size(size)
        _require_varied(base, varied)
        self._try_large_batches(rows, base)
        return "its rows are independent"

    def _obstacle(self) -> str:
        if self._trials.runner.unbatchable or not self._info.inputs:
            return self._trials.runner.unbatchable or "it has no inputs"
        first_axes = {spec.name: spec.shape[:1] for spec in self._info.inputs if spec.shape is not None}
        first_axes |= {name: () for name, array in (self._trials.sample or {}).items() if not array.ndim}
        if lacking := [name for name, axis in first_axes.items() if axis in ((), (0,))]:
            return f"input {lacking[0]!r} has no batch axis"
        if len(set(first_axes.values())) > 1:
            return f"its inputs do not share a batch axis ({', '.join(map(str, self._info.inputs))})"
        for spec in self._info.outputs:
            if spec.shape and any(0 < rows != spec.shape[0] >= 0 for (rows,) in first_axes.values()):
                return f"output {spec.name!r} has no batch axis"
        return ""

    def _first_run(self, count: int) -> tuple[int, Arrays, Outputs]:
        failure: Exception | None = None
        for size in samples.SIZES if self._varies else samples.SIZES[:1]:
            try:
                rows = self._trials.rows(count, size)
                return size, rows, run_now(self._trials.runner, rows)
            except BadInput as error:
                raise _Unknown(error.message) from None
            except Exception as error:
                failure = failure or error
        raise _Unknown(f"the model fails on its test inputs ({str(failure)[:300]})")

    def _run(self, rows: Arrays, what: str) -> Outputs:
        try:
            outputs = self._trials.run(rows)
        except Exception as error:
            raise _Unknown(f"the model fails on {what} ({str(error)[:300]})") from None
        self._require_batch_axis(outputs, count_rows(rows))
        return outputs

    def _attempt(self, rows: Arrays) -> Outputs | None:
        """None if the model refuses these values, as it may an index out of range."""
        with contextlib.suppress(_Unknown):
            return self._run(rows, "")
        return None

    def _measure_noise(self, rows: Arrays, base: Outputs) -> _Limits:
        """How far a row may change while its neighbours do. Some GPU kernels add in no fixed order."""
        again = self._run(rows, "a second run")
        noise = {name: difference(base[name], again[name]) for name in base}
        on_gpu = self._info.backend == "tensorrt"
        for name, array in base.items():
            if noise[name] > (self._trials.tolerance / 10 if on_gpu else 0):
                raise _Unknown(f"output {name!r} differs from run to run")
            if array.dtype.kind == "f" and np.isnan(array).any():
                raise _Unknown(f"output {name!r} is NaN on its test inputs")
        return {name: 4 * value + 1e-7 * on_gpu for name, value in noise.items()}

    def _require_one_row(self, rows: Arrays, base: Outputs, exact: _Limits) -> None:
        """Nothing can be merged, so this decides only whether several rows may be split."""
        # An engine that was built for one row looks fixed, whatever its ONNX file takes.
        narrowed = self._info.backend == "tensorrt" and (self._config.max_batch == 1 or self._config.shapes)
        if narrowed or any((spec.shape or ())[:1] != (1,) for spec in self._info.inputs):
            raise _Unknown("its shape range allows only one row")
        if unsure := [spec.name for spec in self._info.outputs if (spec.shape or ())[:1] != (1,)]:
            raise _Unknown(f"the first axis of output {unsure[0]!r} may be something other than the batch")
        varied: set[str] = set()
        for extreme in self._trials.extremes(rows):
            if len(varied) < len(base) and (outputs := self._attempt(extreme)):
                varied |= _changed(base, outputs, exact)
        _require_varied(base, varied)

    def _require_shared_axis(self, rows: Arrays) -> None:
        """Two towers may each take their own number of rows. Names alone do not tell: exporters make them up."""
        axes = {spec.name: spec.first_axis for spec in self._info.inputs}
        distinct = sorted(set(axes.values()))
        for axis in distinct if len(distinct) > 1 else ():
            uneven = {name: array[:-1] if axes[name] == axis else array for name, array in rows.items()}
            try:
                outputs = run_now(self._trials.runner, uneven)
            except Exception:
                continue
            if len({array.shape[:1] for array in outputs.values()}) > 1:
                raise _Dependent(f"its inputs do not share a batch axis: they have the first axes {distinct}")

    def _vary_neighbours(self, rows: Arrays, base: Outputs, exact: _Limits) -> set[str]:
        """Returns the outputs that were seen to depend on their own row."""
        count = count_rows(rows)
        varied: set[str] = set()
        for held in [1] if count > 2 else [0, 1]:
            for extreme in self._trials.extremes(rows):
                # All inputs at once; if the model refuses that, one at a time.
                for names in [list(rows), *([name] for name in rows if len(rows) > 1)]:
                    changed = {name: extreme[name].copy() if name in names else rows[name] for name in rows}
                    for name in names:
                        changed[name][held] = rows[name][held]
                    if outputs := self._attempt(changed):
                        _require_same(pick(base, [held]), pick(outputs, [held]), exact, "when its neighbours do")
                        varied |= _changed(base, outputs, exact)
                        if len(names) == len(rows):
                            break
        return varied

    def _try_other_rows(self, rows: Arrays, exact: _Limits) -> set[str]:
        floats = any(array.dtype.kind == "f" for array in rows.values())
        return self._vary_neighbours(rows, base, exact) if floats and (base := self._attempt(rows)) else set()

    def _try_short_rows(self, rows: Arrays, exact: _Limits) -> None:
        """A model may cut a zero-padded batch down to its longest row."""
        short = {name: shortened(array) for name, array in rows.items()}
        mixed = {name: np.concatenate([short[name][:1], array[1:]]) for name, array in rows.items()}
        if (among_short := self._attempt(short)) and (among_long := self._attempt(mixed)):
            _require_same(pick(among_short, [0]), pick(among_long, [0]), exact, "beside longer rows")

    def _try_whole_sample(self, base: Outputs, count: int, exact: _Limits) -> set[str]:
        """Its rows among each other, and each among copies of itself. Returns the outputs that were seen to change."""
        if not (sample := self._trials.sample):
            return set()
        until = time.monotonic() + _SAMPLE_SECONDS
        varied: set[str] = set()
        order = self._trials.rng.permutation(min(map(len, sample.values()))).tolist()
        for start in range(0, min(len(order), _SAMPLE_ROWS), count):
            group = [order[(start + place) % len(order)] for place in range(count)]
            if together := self._attempt(pick(sample, group)):
                varied |= _changed(base, together, exact)
                for place, row in enumerate(group[:3]):
                    if apart := self._attempt(pick(sample, [row] * count)):
                        _require_same(pick(together, [place]), pick(apart, [place]), exact, "when its neighbours do")
            if time.monotonic() > until:
                break
        return varied

    def _try_other_size(self, size: int) -> None:
        """An axis may look like the batch at one size alone."""
        rows = self._trials.rows(3, 2 * size)
        if base := self._attempt(rows):
            self._require_same_in(rows, base, [count_rows(rows) - 1], "when it runs alone")

    def _try_large_batches(self, rows: Arrays, base: Outputs) -> None:
        """Up to the largest that will be merged, and for a quick model on to sizes that would be split."""
        info, seconds = self._info, 0.0
        size = count = count_rows(rows)
        bytes_in, bytes_out = (sum(array.nbytes for array in arrays.values()) // count + 1 for arrays in (rows, base))
        most = self._trials.most_rows(rows)
        merged = min(most, info.max_batch, info.batch_bytes // bytes_in)
        while size < merged:
            if seconds > _SLOW_SECONDS and info.backend != "tensorrt" and not self._config.max_batch:
                self.most_rows = size
                return
            size = min(merged, 4 * size if size >= 8 else 8)
            seconds = self._require_same_among(rows, base, size)
        split = min(most, _LARGEST_ROWS, _LARGEST_BYTES // (bytes_in + bytes_out))
        with contextlib.suppress(_Unknown):  # the model need not take these
            while size < split and seconds < _QUICK_SECONDS:
                size = min(split, 4 * size)
                seconds = self._require_same_among(rows, base, size)

    def _require_same_among(self, rows: Arrays, base: Outputs, size: int) -> float:
        """Returns the run's CPU time, which unlike the clock's is the same on a busy host."""
        count = count_rows(rows)
        order = self._trials.rng.permutation(size) % count
        batch = pick(rows, order.tolist())
        start = time.thread_time()
        outputs = self._run(batch, f"{size} rows")
        seconds = time.thread_time() - start
        # Each row's copies lie between these two, which take far less memory to compare than all would.
        for bound in (np.min, np.max):
            bounds = {
                name: np.concatenate([bound(array[order == row], 0, keepdims=True) for row in range(count)])
                for name, array in outputs.items()
            }
            _require_same(base, bounds, self._rounding, f"among {size}")
        return seconds

    def _require_same_in(self, rows: Arrays, base: Outputs, order: list[int], when: str) -> None:
        outputs = self._run(pick(rows, order), "one row alone" if len(order) == 1 else f"{len(order)} rows")
        _require_same(pick(base, order), outputs, self._rounding, when)

    def _require_batch_axis(self, outputs: Outputs, count: int) -> None:
        following = [name for name, array in outputs.items() if array.shape[:1] == (count,)]
        self.per_row = following if count > 1 else [name for name in self.per_row if name in following]
        if others := [name for name in outputs if name not in following]:
            raise _Dependent(f"output {others[0]!r} has no batch axis")


def _changed(before: Outputs, after: Outputs, limits: _Limits) -> set[str]:
    return {name for name in before if difference(before[name], after[name]) > limits[name]}


def _require_same(expected: Outputs, got: Outputs, limits: _Limits, when: str) -> None:
    if changed := _changed(expected, got, limits):
        raise _Dependent(f"its rows influence each other: a row of output {min(changed)!r} changes {when}")


def _require_varied(outputs: Outputs, varied: set[str]) -> None:
    if constant := [name for name in outputs if name not in varied]:
        raise _Unknown(f"output {constant[0]!r} never changed")
