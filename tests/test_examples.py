"""The files in configs/ and examples/ run as documented. The examples download their models."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, reference, run_farm

from farm import BadInput, FarmClient
from farm.config import DEMO_MODEL

IMAGES = np.load(DEMO_MODEL.with_name("held_out.npz"))["image"][:5]


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_every_model_of_a_shipped_config_answers(serve, config):
    client = serve(config=config).client()
    expected = reference(DEMO_MODEL, {"image": IMAGES})["probabilities"]
    for model in client.status()["models"]:
        if model["backend"] == "python":
            assert client.infer(np.hstack(IMAGES), model["name"]) == "".join(map(str, expected.argmax(1)))
        else:
            np.testing.assert_allclose(client.infer(IMAGES, model["name"]), expected, atol=1e-5)


@pytest.fixture
def example(up, tmp_path):
    for module in ("huggingface_hub", "PIL", "safetensors"):
        pytest.importorskip(module, reason="needs the `examples` extra")

    def start(name):
        folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
        subprocess.run([sys.executable, folder / "download.py"], check=True)
        return up("--config", folder / "farm.toml", "--gpus", "none").ready()

    return start


def test_jpeg_bytes_to_labels(example, tmp_path):
    example("imagenet")
    from matplotlib import cbook
    from PIL import Image

    photo = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)  # a U.S. Navy portrait, in the public domain
    turned, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 3  # upside down, as a phone may store it
    Image.open(photo).rotate(180).save(turned, "JPEG", exif=exif)
    grey, deep = Image.open(photo).convert("L"), tmp_path / "deep.png"
    grey.save(tmp_path / "grey.png")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save(deep)
    with FarmClient() as client:
        expected = client.infer((tmp_path / "grey.png").read_bytes(), "classify")["labels"]
        assert client.infer(deep.read_bytes(), "classify")["labels"] == expected
        with pytest.raises(BadInput, match="not a JPEG, PNG or WebP file"):
            client.infer(b"", "classify")
        assert client.infer(turned.getvalue(), "classify")["labels"][0] == "military uniform"
        with pytest.raises(BadInput, match="not a whole JPEG"):
            client.infer(turned.getvalue()[:2000], "classify")
    assert "labels: ['military uniform'" in run_farm("infer", photo, "--model", "classify").stdout


def test_text_to_embeddings(example, tmp_path):
    tokenizers = pytest.importorskip("tokenizers", reason="needs the `examples` extra and Python 3.11")
    assert "changes no answer" in example("embeddings").output
    folder = tmp_path / "embeddings"
    assert run_farm("verify", "--gpus", "none", cwd=folder).returncode == 0
    texts = ["A cat sleeps on the sofa.", "The kitten naps on a couch.", "Rates rose again. " * 9, "", "word " * 999]
    with FarmClient() as client:
        vectors = client.infer(texts, "embed")
        np.testing.assert_allclose(list(client.map(texts, "embed")), vectors, atol=1e-5)
    assert vectors[0] @ vectors[1] > 0.5 > 0.2 > vectors[0] @ vectors[2]
    tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json")
    tokenizer.padding = None
    for text, vector in zip(texts[:4], vectors):
        ids = np.array([tokenizer.compile().encode(text).ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = reference(folder / "model.onnx", inputs)["last_hidden_state"][0].mean(0)
        np.testing.assert_allclose(vector, mean / np.linalg.norm(mean), atol=1e-5)
