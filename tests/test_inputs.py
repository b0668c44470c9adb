"""Input as people really pass it."""

import array

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import save_onnx

from farm import BadInput, Farm, wire

TYPES = {"float32": "float", "float16": "float16", "int32": "int32", "int64": "int64", "uint8": "uint8", "bool": "bool"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    graphs = {name: f"({kind}[n, w] x) => ({kind}[n, w] y) {{ y = Identity(x) }}" for name, kind in TYPES.items()}
    graphs["image"] = "(float[n, 3, 8, 8] pixels) => (float[n, 3, 8, 8] y) { y = Neg(pixels) }"
    graphs["pair"] = "(float[n, 2] left, float[n, 2] right) => (float[n, 2] sum) { sum = Add(left, right) }"
    folder = tmp_path_factory.mktemp("models")
    (folder / "echo.py").write_text("def model(**inputs):\n    return inputs")
    models = {name: save_onnx(folder / f"{name}.onnx", graph) for name, graph in graphs.items()}
    with Farm(models, f"{folder}/echo.py:model", gpus="none") as farm:
        yield farm.client()


class Offers:
    """Another library's tensor, which has just one of numpy's protocols."""

    def __init__(self, x, *names):
        self._x = x
        for name in names:
            setattr(self, name, getattr(x, name))


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


LAYOUTS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "big-endian": lambda x: x.astype(">f4"),
    "misaligned and read-only": misaligned,
    "a record's field": lambda x: np.rec.fromarrays([x.astype("u1"), x]).f1,
    "masked, with nothing masked": np.ma.array,
    "list": lambda x: x.tolist(),
    "list of arrays": list,
    "memoryview": memoryview,
    "__array__": lambda x: Offers(x.T, "__array__"),
    "__array_interface__": lambda x: Offers(x.T, "__array_interface__"),
    "__dlpack__": lambda x: Offers(x.T, "__dlpack__", "__dlpack_device__"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_answer_of_a_clean_array(client, layout):
    for shape in ((4, 6), (300, 400)):  # in the header; in shared memory and split
        given = LAYOUTS[layout](np.random.default_rng(0).random(shape, np.float32) * 100)
        expected = given._x if isinstance(given, Offers) else np.array(given, np.float32)
        assert_array_equal(client.infer(given, "float32"), expected, strict=True)


@pytest.mark.parametrize("value", [3, 2.5, True, np.float16(2), array.array("i", [1, 2]), "é\0", [b"\xff\0", b""]])
def test_scalars_and_text_arrive_as_they_were(client, value):
    answer = client.infer({"x": value}, "echo")
    assert np.array(answer, object).tolist() == np.array(value, object).tolist()


def test_a_bytearray_is_bytes_wherever_it_stands(client):
    ab, cd = bytearray(b"ab"), bytearray(b"cd")
    assert client.infer({"x": ab}, "echo") == b"ab"
    for value in ([ab, cd], [b"ab", cd], (ab, bytearray()), [[ab], [cd]]):
        assert client.infer({"x": value}, "echo") == list(value)
    with pytest.raises(BadInput, match="bytes, int"):
        client.infer({"x": [ab, 1]}, "echo")


@pytest.mark.parametrize("width", [1, 50_000])
@pytest.mark.parametrize(
    "value, target",
    [
        (0.1, "float32"),
        (np.float32(0.1), "float16"),
        (np.inf, "float16"),
        (np.nan, "float32"),
        (7, "uint8"),
        (3.0, "int32"),
        (2**62 + 1, "int64"),
        (np.uint8(255), "float32"),
        (1, "bool"),
        (True, "float32"),
    ],
)
def test_a_cast_that_loses_at_most_precision_is_made(client, value, target, width):
    x = np.full((1, width), value)
    assert_array_equal(client.infer(x, target), x.astype(target), strict=True)


@pytest.mark.parametrize("width", [1, 50_000])
@pytest.mark.parametrize(
    "value, target",
    [
        (2**31, "int32"),
        (-1, "uint8"),
        (np.uint64(2**63), "int64"),
        (2.0**63, "int64"),
        (0.5, "int32"),
        (np.nan, "int64"),
        (1e39, "float32"),
        (np.float32(7e4), "float16"),
        (70_000, "float16"),
        (2, "bool"),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(client, value, target, width):
    x = np.full((1, width), value)
    with pytest.raises(BadInput, match=f"got {x.dtype}, the model takes {target}"):
        client.infer(x, target)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    "inputs, model, message",
    [
        (zeros(1, 8, 8, 3), "image", r"got shape \[1, 8, 8, 3\].*\[\?, 3, 8, 8\].*channels-last"),
        (zeros(8, 8, 3), "image", "channels-last"),
        (zeros(1, 3, 9, 9), "image", "Resize"),
        (zeros(1, 1, 3, 8, 8), "image", "extra axis"),
        (zeros(0, 3, 8, 8), "image", "zero rows"),
        ({"pixel": zeros(1, 3, 8, 8)}, "image", "Did you mean 'pixels'"),
        (zeros(1, 3, 8, 8), "imag", "Did you mean 'image'"),
        (zeros(1, 3, 8, 8), None, "several models"),
        ("cat.jpg", "image", "got str, the model takes float32"),
        (zeros(1, 2), "pair", "Pass a dict"),
        ({"left": zeros(1, 2)}, "pair", "Add right"),
        ({"left": zeros(1, 2), "right": zeros(3, 2)}, "pair", "same number of rows"),
        ({}, "pair", "Add left, right"),
        ({1: zeros(1, 2)}, "pair", "named tensors"),
        ([[1, 2], [3]], "float32", "cannot make an array of this list"),
        ([[1, "2"]], "float32", "object array of int, str"),
        (None, "float32", "NoneType"),
        (np.zeros((1, 2), complex), "float32", "complex128"),
        (np.ma.masked_equal([[1.0, 2.0]], 2), "float32", "masked"),
        ([np.ones(2), np.ma.masked_equal([1.0, 2.0], 2)], "float32", "masked"),
        ([1, b"a"], "echo", "object array of bytes, int"),
        (np.broadcast_to(zeros(1), (1 << 20, 1 << 20)), "float32", "Send it in parts"),
        ({f"x{n}": 0 for n in range(wire.MAX_TENSORS + 1)}, "echo", "may hold 1024"),
        ("\ud800", "echo", "not valid Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_mistake_is_explained_and_never_reaches_a_worker(client, inputs, model, message):
    def batches():
        return sum(sum(entry["batch_rows"]["counts"]) for entry in client.status()["stats"]["models"].values())

    before = batches()
    with pytest.raises(BadInput, match=message):
        client.infer(inputs, model)
    assert batches() == before


def test_a_lone_sample_needs_no_batch_axis(client):
    assert_array_equal(client.infer(zeros(3, 8, 8) + 1, "image"), zeros(3, 8, 8) - 1, strict=True)


def test_outputs_are_chosen_by_name(client):
    assert client.infer({"a": 1, "b": 2, "c": 3}, "echo", outputs=["c", "a"]) == {"c": 3, "a": 1}
    with pytest.raises(BadInput, match="Did you mean 'sum'"):
        client.infer({"left": zeros(1, 2), "right": zeros(1, 2)}, "pair", outputs=["summ"])


def test_a_request_at_the_limits_works(client):
    inputs = {f"x{n}": np.full([1] * wire.MAX_DIMENSIONS, n) for n in range(wire.MAX_TENSORS)}
    np.testing.assert_equal(client.infer(inputs, "echo"), inputs)


def test_whole_numbers_on_both_sides_of_int64s_end_stay_exact(client):
    numbers = [2**63 + 12345, 2**60 + 1]
    assert client.infer(numbers, "echo").tolist() == numbers
    with pytest.raises(BadInput, match="-1"):
        client.infer([2**63, -1], "echo")
