"""Batching never changes an answer: many kinds of model in one farm, each held against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from support import save_onnx

from farm import BadInput, Farm, ModelError
from farm.config import load_config
from farm.errors import SetupError
from farm.samples import difference
from farm.supervisor.oneshot import load_once
from farm.supervisor.sources import snapshot
from farm.worker import probe
from farm.worker.onnx_cpu import OnnxRunner

ROWS = "(float[n, 4] x) => (float[n, 4] y)"
OPEN = "(float[n, 4] x) => (float[a, b] y)"
LENGTHS = "(float[n, t] x) => (float[n, t] y)"
MEAN = "m = ReduceMean<axes=[0]>(x)"
MIXED, NO_AXIS, UNKNOWN, INDEPENDENT = "influence each other", "no batch axis", "told nothing", "independent"
CONSTANTS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "first": [0],
    "second": [1],
    "far": [40],
    "lead": [168, 0, 0, 0],
    "week": [-168],
    "back": [-1],
    "end": [-(1 << 40)],
    "sixteen": [-1, 16],
    "two": np.int64(2),
    "tiny": np.float32(1e-6),
    "fifty": np.float32(50),
    "huge": np.float32(1e12),
    "skew": np.float32([1e9, 1, 1, 1]),
    "last": np.float32([0, 0, 0, 1]),
    "window": np.float32([[1], [2], [2], [1]]),
    "weights": np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32),
    "table": np.arange(6, dtype=np.float32).reshape(3, 2),
}
# The graph, and what the check should say of it.
MODELS = {
    "centred": (f"{ROWS} {{ {MEAN} y = Sub(x, m) }}", MIXED),
    "softmax_over_rows": (f"{ROWS} {{ y = Softmax<axis=0>(x) }}", MIXED),
    "scaled_by_the_maximum": (f"{ROWS} {{ m = ReduceMax(x) y = Div(x, m) }}", MIXED),
    "running_total": (f"{ROWS} {{ y = CumSum(x, zero) }}", MIXED),
    "reversed": (f"{ROWS} {{ y = Slice(x, back, end, first, back) }}", MIXED),
    "attention": (f"{ROWS} {{ t = Transpose(x) s = MatMul(x, t) y = MatMul(s, x) }}", MIXED),
    "pairwise": (f"{OPEN} {{ t = Transpose(x) y = MatMul(x, t) }}", MIXED),
    "quantized": (f"{ROWS} {{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }}", MIXED),
    "faint": (f"{ROWS} {{ {MEAN} f = Mul(m, tiny) y = Add(x, f) }}", MIXED),
    "beside_large_values": (f"{ROWS} {{ {MEAN} t = Tanh(m) f = Mul(t, last) s = Mul(x, skew) y = Add(s, f) }}", MIXED),
    "only_if_negative": (f"{ROWS} {{ {MEAN} n = Neg(x) r = Relu(n) f = Mul(r, m) y = Add(x, f) }}", MIXED),
    "rescaled_if_large": (
        f"{ROWS} {{ m = ReduceMax(x) c = Greater(m, fifty) d = Div(x, m) y = Where(c, d, x) }}",
        MIXED,
    ),
    "rescaled_if_huge": (f"{ROWS} {{ m = ReduceMax(x) c = Greater(m, huge) d = Div(x, m) y = Where(c, d, x) }}", MIXED),
    "by_batch_size": (f"{ROWS} {{ s = Size(x) f = Cast<to=1>(s) y = Div(x, f) }}", MIXED),
    "beyond_row_40": (
        f"{ROWS} {{ s = Slice(x, far, back, first) m = ReduceSum(s, first) y = Add(x, m) }}",
        MIXED,
    ),
    "lagged_by_168": (f"{ROWS} {{ p = Pad(x, lead) lag = Slice(p, first, week, first) y = Sub(x, lag) }}", MIXED),
    "quantized_label": (
        """(float[n, 4] x) => (int64[n, 1] y) {
            q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) y = ArgMax<axis=1>(d) }""",
        "DynamicQuantizeLinear takes one scale",
    ),
    "cut_to_the_longest_row": (
        """(float[n, t] x) => (float[n, 1] y) {
            b = Cast<to=9>(x) a = Cast<to=7>(b) lengths = ReduceSum(a, second)
            stop = ReduceMax<axes=[0], keepdims=0>(lengths)
            kept = Slice(x, first, stop, second) y = ReduceMean<axes=[1]>(kept) }""",
        MIXED,
    ),
    "by_place": ("(float[4, 4] x) => (float[4, 4] y) { y = Mul(x, window) }", MIXED),
    "fixed_and_centred": (f"(float[4, 4] x) => (float[4, 4] y) {{ {MEAN} y = Sub(x, m) }}", MIXED),
    "integers": ("(int64[n, 4] x) => (int64[n, 4] y) { m = ReduceMax(x) y = Sub(x, m) }", MIXED),
    "behind_argmax": (f"(float[n, 4] x) => (int64[n, 1] y) {{ {MEAN} c = Sub(x, m) y = ArgMax<axis=1>(c) }}", MIXED),
    "second_output": (
        f"(float[n, 4] x) => (float[n, 4] z, float[n, 4] y) {{ z = Neg(x) {MEAN} y = Sub(x, m) }}",
        MIXED,
    ),
    "transposed": ("(float[n, 3] x) => (float[3, n] y) { y = Transpose(x) }", NO_AXIS),
    "total": ("(float[n, 4] x) => (float[n, 4] z, float y) { z = Neg(x) y = ReduceSum<keepdims=0>(x) }", NO_AXIS),
    "hits": ("(float[n, 4] x) => (int64[2, k] y) { r = Round(x) y = NonZero(r) }", NO_AXIS),
    "reshaped": ("(float[n, t] x) => (float[k, 16] y) { y = Reshape(x, sixteen) }", NO_AXIS),
    "scalar": ("(float[n, 4] x, float s) => (float[n, 4] y) { y = Mul(x, s) }", NO_AXIS),
    "shared_input": ("(float[n, 4] x, float[4] b) => (float[n, 4] y) { y = Add(x, b) }", "share a batch axis"),
    "two_towers": (
        "(float[n, 4] x, float[m, 4] b) => (float[n, 4] y, float[m, 4] z) { y = Neg(x) z = Neg(b) }",
        "share a batch axis",
    ),
    "made_up_axis_names": (
        "(float[n, 4] x, float[m, 4] b) => (float[k, 4] y, float[n, 4] z) { y = Add(x, b) z = Neg(x) }",
        INDEPENDENT,
    ),
    "constant": (f"{ROWS} {{ s = Shape(x) y = ConstantOfShape(s) }}", UNKNOWN),
    "not_a_number": (f"{ROWS} {{ n = Neg(x) y = Sqrt(n) }}", UNKNOWN),
    "one_detection": (
        "(float[1, 4] x) => (int64[k, 2] y) { m = ReduceMax(x) e = Equal(x, m) z = NonZero(e) y = Transpose(z) }",
        UNKNOWN,
    ),
    "unknown_rank": ("(float[] x) => (float[] y) { y = Neg(x) }", UNKNOWN),
    "dense": (f"{ROWS} {{ m = MatMul(x, weights) y = Softmax(m) }}", INDEPENDENT),
    "unnamed_axes": ("(float[?, ?] x) => (float[?, ?] y) { y = Softmax(x) }", INDEPENDENT),
    "vector": ("(float[n] x) => (float[n] y) { y = Neg(x) }", INDEPENDENT),
    "fixed": ("(float[4, 4] x) => (float[4, 4] y) { y = MatMul(x, weights) }", INDEPENDENT),
    "one_row": ("(float[1, 4] x) => (float[1, 4] y) { y = MatMul(x, weights) }", "one at a time"),
    "half": ("(float16[n, 4] x) => (float16[n, 4] y) { y = Tanh(x) }", INDEPENDENT),
    "flags": (
        "(bool[n, 4] x, uint8[n, 4] b) => (bool[n, 4] y, int32[n, 4] z) { y = Not(x) z = Cast<to=6>(b) }",
        INDEPENDENT,
    ),
    "lookup": ("(int64[n, t] x) => (float[n, t, 2] y) { y = Gather(table, x) }", INDEPENDENT),
    "text": ("(string[n, 2] x) => (string[n, 2] y) { y = Identity(x) }", INDEPENDENT),
}
RANDOM = f"{ROWS} {{ r = RandomUniformLike(x) f = Mul(r, tiny) y = Add(x, f) }}"
FUSSY = "(int64[n, 4] x) => (float[n, 4, 2] y) { f = Cast<to=7>(fifty) i = Sub(x, f) y = Gather(table, i) }"
MASKED = """(float[n, t] x, int64[n, t] mask) => (float[n, t] y, float[n, 1] total, float[n, t, t] pairs) {
    m = Cast<to=1>(mask) k = Mul(x, m) total = ReduceSum(k, second) y = Add(x, total)
    a = Unsqueeze(x, second) b = Unsqueeze(x, back) pairs = Mul(a, b) }"""
RULE = {"fill": {"x": 7, "mask": 0}, "buckets": [8, 32]}


def write(folder, name, graph):
    return save_onnx(folder / f"{name}.onnx", graph, **{k: v for k, v in CONSTANTS.items() if k in graph})


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    graphs = {**{name: graph for name, (graph, _) in MODELS.items()}, "random": RANDOM, "fussy": FUSSY}
    models = {name: {"path": write(folder, name, graph)} for name, graph in graphs.items()}
    np.save(folder / "fussy.npy", np.int64([[50, 51, 52, 50], [52, 52, 51, 50]]))
    np.save(folder / "rank.npy", np.float32([[1, 2], [3, 4]]))
    models |= {
        "fussy_with_sample": {**models["fussy"], "sample": folder / "fussy.npy"},
        "rank_with_sample": {**models["unknown_rank"], "sample": folder / "rank.npy"},
        "random_on": {**models["random"], "batching": "on"},
        "lookup": {**models["lookup"], "retries": 0},
        "dense_off": {**models["dense"], "batching": "off"},
        "unnamed_off": {**models["unnamed_axes"], "batching": "off"},
        "one_row_by_one": {**models["one_row"], "max_batch": 1},
        "fixed_by_two": {**models["fixed"], "max_batch": 2},
        "dense_by_two": {**models["dense"], "max_batch": 2},
        "centred_by_one": {**models["centred"], "max_batch": 1},
        "padded": {"path": write(folder, "padded", MASKED), "padding": RULE},
    }
    with Farm(models=models, gpus="none") as farm, farm.client() as client:
        client.infos = {info["name"]: info for info in client.status()["models"]}
        client.paths = {name: model["path"] for name, model in models.items()}
        yield client


def session_of(zoo, name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(zoo.paths[name], options)


def request(info, rng):
    rows, length = rng.integers(1, 6), rng.choice([16, 32])
    inputs = {}
    for spec in info["inputs"]:
        declared = [-1, 3] if spec["shape"] is None else spec["shape"]
        shape = [n if n >= 0 else length if axis else rows for axis, n in enumerate(declared)]
        if spec["dtype"] == "str":
            inputs[spec["name"]] = rng.choice(["a", "é", "", "long one"], shape).astype(object)
        else:
            values = rng.normal(0, 30, shape) if "float" in spec["dtype"] else rng.integers(0, 3, shape)
            inputs[spec["name"]] = np.asarray(values, spec["dtype"])
    return inputs


def assert_served_as_alone(zoo, name, requests):
    session = session_of(zoo, name)
    names = [output.name for output in session.get_outputs()]
    futures = [zoo.submit(inputs, name, named=True) for inputs in requests]
    for inputs, future in zip(requests, futures):
        for output, expected in zip(names, session.run(names, inputs)):
            got = future.result()[output]
            if expected.dtype == object:
                assert got == expected.tolist()
            else:
                np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)
    return futures


@pytest.mark.parametrize("name", MODELS)
def test_concurrent_requests_get_the_answer_that_each_would_alone(zoo, name):
    info, said = zoo.infos[name], MODELS[name][1]
    assert said in info["batching_reason"]
    assert info["batching"] == (said in (INDEPENDENT, "one at a time"))
    rng = np.random.default_rng(0)
    assert_served_as_alone(zoo, name, [request(info, rng) for _ in range(40)])


@pytest.mark.parametrize(("name", "cause"), [("random", "differs from run to run"), ("fussy", "fails on its test")])
def test_a_check_that_tells_nothing_says_how_to_settle_it(zoo, name, cause):
    info = zoo.infos[name]
    assert not info["batching"]
    assert all(words in info["batching_reason"] for words in (cause, "sample =", 'batching = "on"'))


def test_a_sample_or_the_setting_settles_it(zoo):
    settled = {"fussy_with_sample": True, "rank_with_sample": True, "random_on": True, "dense_off": False}
    assert {name: zoo.infos[name]["batching"] for name in settled} == settled


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("g = Equal(x, c) y = Cast<to=1>(g)", INDEPENDENT),
        ("g = Equal(x, c) f = Cast<to=1>(g) m = ReduceMax(f) s = Cast<to=1>(x) y = Add(s, m)", MIXED),
    ],
)
def test_the_check_reads_past_the_first_rows_of_a_sample(tmp_path, body, said):
    path = save_onnx("m.onnx", f"(int64[n, 1] x) => (float[n, 1] y) {{ {body} }}", c=np.int64(77))
    np.save("sample.npy", np.arange(50, 90)[:, None])
    (report,) = load_once(load_config([path], None, {"gpus": "none", "sample": "sample.npy"}), print)
    assert said in report["models"][0]["batching_reason"]


def test_a_lone_sample_comes_back_alike_with_batching_on_and_off(zoo):
    assert zoo.infer(np.ones(5), "unnamed_axes").shape == zoo.infer(np.ones(5), "unnamed_off").shape == (5,)


def test_max_batch_does_not_misstate_a_fixed_batch(zoo):
    assert zoo.infos["one_row_by_one"]["batching"] and zoo.infos["fixed_by_two"]["max_batch"] == 4


def test_a_tied_vote_of_trees_falls_the_same_way_in_any_batch(serve):
    trees, rng = 100, np.random.default_rng(0)
    cuts, each = rng.permutation(trees) + 0.5, np.repeat(np.arange(trees), 3).tolist()
    attributes = {
        "nodes_treeids": each,
        "nodes_nodeids": [0, 1, 2] * trees,
        "nodes_featureids": [tree * (at % 3 == 0) for at, tree in enumerate(each)],
        "nodes_values": np.repeat(cuts, 3).tolist(),
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"] * trees,
        "nodes_truenodeids": [1, 0, 0] * trees,
        "nodes_falsenodeids": [2, 0, 0] * trees,
        "class_treeids": list(range(trees)),
        "class_nodeids": [2] * trees,
        "class_ids": [0] * trees,
        "class_weights": [0.01] * trees,
        "classlabels_int64s": [0, 1],
    }
    path = save_onnx("forest.onnx", f"(float[n, {trees}] x) => (int64[n] label, float[n, 2] p) {{ p = Neg(x) }}")
    model = onnx.load(path)
    node = onnx.helper.make_node("TreeEnsembleClassifier", ["x"], ["label", "p"], domain="ai.onnx.ml", **attributes)
    model.graph.node[0].CopyFrom(node)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    onnx.save(model, path)
    ties = rng.permuted(np.tile(np.float32([-1, 200]), (100, trees // 2)), axis=1)
    client = serve(path, batching="on").client()
    alone = [client.infer(row)["label"] for row in ties]
    for parts in (1, 10):
        assert [label for part in np.split(ties, parts) for label in client.infer(part)["label"]] == alone


@pytest.mark.parametrize(("cell", "gates", "shape"), [("GRU", 3, (1, 0, 4)), ("LSTM", 4, (0, 5, 4))])
def test_an_empty_input_that_would_abort_onnx_runtime_is_refused(serve, cell, gates, shape):
    graph = f"""(float[n, t, 4] x) => (float[t, 1, n, 2] y) {{
        s = Transpose<perm=[1, 0, 2]>(x) y = {cell}<hidden_size=2>(s, w, r) }}"""
    path = save_onnx("m.onnx", graph, w=np.ones((1, 2 * gates, 4), "f"), r=np.ones((1, 2 * gates, 2), "f"))
    with pytest.raises(BadInput, match="no empty axis"):
        serve(path).client().infer(np.zeros(shape, np.float32))


def test_an_empty_axis_is_not_blamed_for_another_that_is_out_of_range(serve):
    path = save_onnx("m.onnx", "(float[n, a, b] x) => (float[n, a, b] y) { y = Relu(x) }")
    client = serve(path, shapes={"x": {"min": [1, 1, 1], "max": [4, 8, 8]}}).client()
    with pytest.raises(BadInput, match=r"takes x \[1..4, 1..8, 1..8\]"):
        client.infer(np.zeros((1, 0, 9), np.float32))


def test_max_batch_splits_only_independent_rows(zoo):
    inputs = {"x": np.random.default_rng(0).normal(size=(501, 4)).astype(np.float32)}
    assert assert_served_as_alone(zoo, "dense_by_two", [inputs])[0].timing.batch_size == 2
    assert_served_as_alone(zoo, "centred_by_one", [inputs])


@pytest.mark.parametrize("name", ["fixed", "one_row"])
@pytest.mark.parametrize("shape", [(4,), (1, 4), (3, 4), (11, 4)])
def test_a_fixed_batch_is_padded_split_and_trimmed(zoo, name, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_allclose(zoo.infer(x, name), x @ CONSTANTS["weights"], atol=1e-5, strict=True)


def test_a_fixed_batch_of_dependent_rows_is_never_padded(zoo):
    with pytest.raises(BadInput, match="never split or padded.*influence"):
        zoo.infer(np.ones((3, 4), np.float32), "fixed_and_centred")


def test_a_value_that_fails_at_run_time_fails_only_its_request(zoo):
    futures = [zoo.submit(np.int64([[99 if index == 20 else index % 3]]), "lookup") for index in range(40)]
    assert isinstance(futures.pop(20).exception(), ModelError)
    assert [future.result()[0, 0, 0] for future in futures] == [2 * (i % 3) for i in range(40) if i != 20]


def test_only_the_outputs_asked_for_come_back(zoo):
    inputs = {"x": [[True] * 4], "b": np.uint8([[1, 2, 3, 4]])}
    wishes = [["y"], ["z"], None, ["z", "y"]] * 10
    futures = [zoo.submit(inputs, "flags", outputs=wanted, named=True) for wanted in wishes]
    assert [list(future.result()) for future in futures] == [wanted or ["y", "z"] for wanted in wishes]


def test_padded_requests_share_batches_and_are_trimmed_back(zoo):
    rng = np.random.default_rng(0)
    shapes = [(1, length) for length in rng.permutation(np.arange(1, 41))]  # each its own, some beyond every bucket
    requests = [{"x": rng.normal(size=s).astype(np.float32), "mask": rng.integers(0, 2, s)} for s in shapes]
    assert any(
        future.timing.batch_size > 1 for _ in range(50) for future in assert_served_as_alone(zoo, "padded", requests)
    )
    assert zoo.infer({"x": [1.0, 2.0], "mask": [1, 1]}, "padded", outputs=["y"]).tolist() == [4, 5]


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        (MASKED, {"padding": {**RULE, "fill": {"x": 7, "mask": 1}}}, "refused: padding length .* changes output"),
        (MASKED, {"padding": {**RULE, "fill": {"x": 0}}}, r"refused: the model fails .*\['x', 'mask'\]"),
        (MASKED, {"padding": {**RULE, "fill": {"ids": 0}}}, "inputs that vary on axis 1 are"),
        (f"{LENGTHS} {{ y = Softmax(x) }}", {"padding": {"fill": {"x": 0}, "buckets": [2]}}, "changes output 'y'"),
        (
            "(float[n, t] x) => (float[n, 1] y) { y = ReduceMax<axes=[1]>(x) }",
            {"padding": {"fill": {"x": 0}, "buckets": [8]}},
            "changes output 'y'",
        ),
        (f"{LENGTHS} {{ {MEAN} y = Sub(x, m) }}", {"padding": {"fill": {"x": 0}, "buckets": [8]}}, "needs batching"),
        (
            """(float[n, t] x) => (float[n, t, 2] y) {
                s = Softmax(x) a = Unsqueeze(s, back) b = Sub(a, huge) y = Concat<axis=2>(a, b) }""",
            {"padding": {"fill": {"x": 0}, "buckets": [8]}},
            "changes output 'y'",
        ),
        (
            "(int64[n, t] ids) => (int64[n, 1] y) { low = ReduceMin<axes=[1]>(ids) y = Div(low, two) }",
            {"padding": {"fill": {"ids": 0}, "buckets": [8]}},
            "changes output 'y'",
        ),
        (MODELS["total"][0], {"batching": "on"}, "cannot work, because output 'y' has no batch axis"),
    ],
    ids=["mask", "unfilled", "unknown input", "softmax", "maximum", "mixed rows", "masked scores", "labels", "forced"],
)
def test_a_setting_that_would_change_answers_is_refused(tmp_path, graph, settings, message):
    with pytest.raises(SetupError, match=message):
        list(load_once(load_config([write(tmp_path, "m", graph)], None, {"gpus": "none", **settings}), print))


def test_a_rule_that_pads_with_the_token_1_is_accepted_for_a_model_that_masks_it(tmp_path):
    graph = """(int64[n, t] ids) => (float[n, 1] y, bool[n, 1] label) {
        pad = Equal(ids, one) real = Not(pad) mask = Cast<to=1>(real) f = Cast<to=1>(ids) kept = Mul(f, mask)
        sum = ReduceSum(kept, second) count = ReduceSum(mask, second) y = Div(sum, count) label = Less(y, fifty) }"""
    settings = {"gpus": "none", "batching": "on", "padding": {"fill": {"ids": 1}, "buckets": [4, 16]}}
    (report,) = load_once(load_config([write(tmp_path, "m", graph)], None, settings), print)
    assert report["models"][0]["padding"]["fill"] == {"ids": 1}


def test_a_slow_model_merges_no_more_rows_than_were_checked_unless_told_to(tmp_path, monkeypatch):
    monkeypatch.setattr(probe, "_SLOW_SECONDS", 0)
    for settings, expected in (({}, 8), ({"max_batch": 100}, 100)):
        config = load_config([write(tmp_path, "m", MODELS["dense"][0])], None, settings).models["m"]
        runner = OnnxRunner(snapshot("m", config, tmp_path), 1)
        runner.info.adopt(probe.check(runner, config))
        assert runner.info.batching and runner.info.max_batch == expected


def test_a_masked_score_hides_no_error_beside_it():
    assert difference(np.float32([-1e9, 2, 1]), np.float32([-1e9, 2, 1.5])) == 0.25
    assert difference(np.float32([-1e9, -5e8, 0]), np.float32([-1e9, -4e8, 0])) == pytest.approx(0.1)
    assert difference(np.float32([-2e4, 1e4]), np.float32([-2e4, 1.1e4])) == pytest.approx(0.05)
