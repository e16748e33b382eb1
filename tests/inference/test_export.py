"""Handing a model on, and searching without PyTorch."""

import json
import os
import re
import shutil
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx_ir
import pytest
import torch

from tbps import Index, export_model, load_model, train
from tbps import test as score
from tbps.cli import HEAVY_PACKAGES
from tbps.inference import exporter
from tbps.inference.onnx import OnnxEncoder
from tbps.methods.phrases import PhraseModel
from tbps.models.export_format import ExportInfo
from tbps.models.inputs import Inputs
from tbps.utils.errors import EXTRAS
from tests import tiny
from tests.disk import full_disk
from tests.footage.test_detectors import write_detector
from tests.helpers import ROOT, run_python
from tests.videos import write_video

TEXTS = ["A person in a RED jacket; no bag!", "blue", "a  shirt (green)", "white " * 150, "skirt.", "dark hair", "a"]


def scores_of(model, data, texts=TEXTS):
    return np.asarray(model.score(model.encode_texts(texts), model.encode_images(sorted(data.rglob("*.png"))[:7])))


def assert_nothing_private(folder, *secrets):
    for file in Path(folder).iterdir():
        content = file.read_bytes()
        found = [
            text
            for text in (*map(str, secrets), str(ROOT), "site-packages", "camera_1", "wears a")
            if text.encode() in content
        ]
        assert not found, file


@pytest.mark.parametrize("method", tiny.METHODS)
def test_a_bundle_scores_as_its_checkpoint_and_holds_nothing_private(method, tbps, trained, models, data):
    tbps("export", trained(method), out="bundle")
    assert np.array_equal(scores_of(load_model("bundle"), data), scores_of(load_model(trained(method)), data))
    assert_nothing_private("bundle", models, data, trained(method))
    ours, theirs = (score(place, image_dir=tiny.data_for(method, data)) for place in ("bundle", trained(method)))
    assert all(ours[key] == theirs[key] for key in ("t2i", "trained_on", "selected_on", "seen_in_training"))
    assert 2 * Path("bundle/model.safetensors").stat().st_size < (trained(method) / "last.pth.tar").stat().st_size

    # An ONNX export has the same description, and opens its graphs only to encode.
    options = {"attributes": {"cosine_weight": 15}, "best": {"phrase_weight": 0.025}}.get(method, {})
    described = OnnxEncoder(Path("bundle"), ExportInfo.read(Path("bundle")), options, {})
    assert described.scored_with() == load_model("bundle", precision="fp32").scored_with()
    assert options.items() <= described.record().settings.items() and "local_score" not in described.record().settings


def test_a_bundle_starts_a_run_and_its_card_has_the_scores(demo, data):
    result = train(**demo).test(json="run/test.json")
    export_model("run", "bundle")
    card = Path("bundle/README.md").read_text()
    assert f"| people test | {result['t2i']['rank1']:.2f} |" in card and "| people val |" in card
    assert "selected on val" in card and "Limits of use" in card
    child = train(init_from="bundle", image_dir=data, num_epoches=1, lr=1e-12, checkpoint_dir="child")
    torch.testing.assert_close(child.model().encode_texts(TEXTS), load_model("run").encode_texts(TEXTS))
    assert child.test()["seen_in_training"] == {"images": 0, "identities": 0}


@pytest.fixture(scope="module")
def onnx(trained, models, data, tmp_path_factory):
    """The checkpoint and the export of a recipe. Exporting is slow, so each is made once."""
    folder = tmp_path_factory.mktemp("onnx")

    def export(name):
        if torch.__version__ < "2.14":
            pytest.skip("exporting to ONNX needs PyTorch 2.14")
        own = {"light": {}, "demo": {"max_length": 12}}  # the exporter traces an LSTM word by word
        source = folder / f"{name} run" if name in own else trained(name)
        if name == "best":  # only its last checkpoint has a fitted phrase head
            source = source / "last.pth.tar"
        if not (folder / name).exists():
            if name in own:
                train(**tiny.recipe_flags(name, models, data, checkpoint_dir=source, precision="fp32", **own[name]))
            export_model(source, folder / name, format="onnx")
        return source, folder / name

    return export


@pytest.mark.slow
@pytest.mark.parametrize("name", ["demo", "light", "tbps_clip", "best", "rde"])
def test_onnx_gives_the_checkpoints_scores_at_any_batch_size(name, onnx, models, data):
    source, folder = onnx(name)
    for size in (1, 7):
        np.testing.assert_allclose(
            scores_of(load_model(folder, batch_size=size), data), scores_of(load_model(source), data), atol=1e-4
        )
    assert_nothing_private(folder, models, data, source)


@pytest.mark.slow
def test_an_onnx_export_is_tested_and_searches_its_checkpoints_index(onnx, tbps, refused, trained, data):
    source, folder = onnx("best")
    ours, theirs = (score(place, image_dir=data, reranking=True) for place in (folder, source))
    assert all(ours[key] == theirs[key] for key in ("t2i", "t2i_reranked", "scored_with", "seen_in_training"))
    expected = Index.build(data / "imgs", "index", load_model(source)).search("red jacket", 24)
    found = Index("index", folder).search("red jacket", 24)
    assert {m.path: m.score for m in found} == pytest.approx({m.path: m.score for m in expected}, abs=1e-4)
    assert "different model" in refused("search", "index", "red", model_path=onnx("demo")[1])
    assert "--image_size is fixed" in refused("test", model_path=folder, image_dir=data, image_size=32)
    assert "can only score and search" in refused("train", init_from=folder, image_dir=data)
    assert "more than one vector" in refused("export", trained("nafs"), format="onnx", out="nafs")
    assert not list(Path().glob("*nafs*"))


@pytest.mark.slow
def test_int8_is_close_smaller_and_has_its_own_index(onnx, refused, data, monkeypatch):
    source, whole = onnx("best")
    traced = (SimpleNamespace(model=onnx_ir.load(whole / name)) for name in ("text.onnx", "image.onnx"))
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: next(traced))  # it would take long to give the same
    export_model(source, "int8", format="onnx", int8=True)
    found, expected = scores_of(load_model("int8"), data), scores_of(load_model(whole), data)
    assert 0 < np.abs(found - expected).max() < 0.02
    np.testing.assert_allclose(scores_of(load_model("int8", batch_size=1), data), found, atol=1e-3)
    assert sum(file.stat().st_size for file in Path("int8").glob("*.data")) < sum(
        file.stat().st_size for file in whole.glob("*.data")
    )
    Index.build(data / "imgs", "index", load_model(whole))
    assert "different model" in refused("search", "index", "red", model_path="int8")


@pytest.mark.slow
def test_index_search_and_serve_need_only_the_search_packages(onnx, data, tmp_path):
    video, detector = write_video("a.mp4", np.arange(30) / 10), write_detector("people.onnx", "yolox")
    code = f"""
import sys
sys.modules.update(dict.fromkeys({[*HEAVY_PACKAGES, "onnx", "sklearn"]}))
import tbps
from fastapi.testclient import TestClient
from tbps.cli import main
from tbps.search.server.app import create_app
for name, model in {[(name, str(onnx(name)[1])) for name in ("demo", "tbps_clip")]!r}:
    index = {str(tmp_path)!r} + "/" + name
    assert main(["index", {str(data / "imgs")!r}, "--model_path", model, "--out", index]) == 0
    assert main(["search", index, "--json", "a red jacket"]) == 0
client = TestClient(create_app(tbps.Index(index)), "http://127.0.0.1")
assert client.get(client.get("/api/search?q=red").json()["results"][0]["url"]).status_code == 200
assert main(["train", "--recipe", "demo", "--checkpoint_dir", index + "/run"]) == 2
video, detector = {str(video.resolve())!r}, {str(Path(detector).resolve())!r}
assert main(["index", video, "--detect", "--detector", detector, "--model_path", model, "--out", index + "2"]) == 0
assert main(["clip", index + "2", "0", "--out", index + ".mp4"]) == 0
"""
    done = run_python("-c", code)
    assert done.returncode == 0 and done.stdout.count("24 images encoded") == 2, done.stderr
    assert "This needs torch" in done.stderr


@pytest.mark.slow
def test_the_transformers_folder_gives_the_same_scores_without_tbps(trained, models, data, refused, tmp_path):
    sources = {name: {"model_path": trained(name)} for name in ("tbps_clip", "best")}
    sources["any_size"] = {"model_path": None, "backbone": str(models / "siglip2"), "image_size": "64x32"}
    for kind in ("clip", "siglip2"):
        sources[kind] = sources["any_size"] | {"backbone": str(models / kind), "image_positions": "selected"}
    # The tiny CLIP, unlike a real one, has no tokens for these signs, and would read them as the caption's end.
    texts = dict.fromkeys(sources, TEXTS) | {"clip": [re.sub("[;!()]", "", text) for text in TEXTS]}
    script = ["import sys, numpy, pathlib, PIL.Image", "sys.modules['tbps'] = None"]
    for name, source in sources.items():
        export_model(**source, out=name, format="transformers")
        assert_nothing_private(name, models, data)
        script += re.findall(r"```python\n(.*?)```", Path(name, "README.md").read_text(), re.DOTALL)
        images = f"map(PIL.Image.open, {[str(path) for path in sorted(data.rglob('*.png'))[:7]]})"
        script.append(f"numpy.save('{name}.npy', score('{name}', {texts[name]}, {images}))")
    done = run_python("-c", "\n".join(script), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for name, source in sources.items():
        towers = load_model(**source, precision="fp32", **{"phrase_weight": 0} if name == "best" else {})
        np.testing.assert_allclose(np.load(f"{name}.npy"), scores_of(towers, data, texts[name]), atol=1e-5)
    assert "No scores were recorded" in Path("best/README.md").read_text()  # the run's are with its phrase head
    assert "cosine alone" in refused("export", trained("rde"), format="transformers", out="rde")
    assert "already holds" in refused("export", trained("best"), out="best")


@pytest.mark.slow
def test_an_export_opens_by_hub_id(onnx, tbps, refused, data, tmp_path, monkeypatch):
    assert "Check the path, or the hub id" in refused("test", model_path="nobody/nothing", image_dir=data)
    snapshot, asked = shutil.copytree(onnx("demo")[1], tmp_path / "snapshots/abc123", copy_function=os.symlink), set()

    def download(repository, file, revision):
        asked.add((repository, revision))
        return snapshot / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    tbps("index", data / "imgs", model_path="maker/people", out="index")
    asked.clear()
    assert len(Index("index").search("red")) == 10 and asked == {("maker/people", "abc123")}


@pytest.mark.parametrize("form", ["bundle", "transformers"])
def test_an_export_on_a_full_disk_or_after_a_kill_leaves_no_weights_behind(form, tbps, refused, trained):
    model = trained("best")
    with full_disk(20_000):
        assert "Cannot write out" in refused("export", model, format=form, out="out")
    assert not list(Path().iterdir())
    Path("out/unfinished/files").mkdir(parents=True)
    Path("out/unfinished/model.safetensors").write_text("as a kill left it in an earlier release")
    Path("out/unfinished/files/image.onnx").write_text("as a kill leaves it")
    tbps("export", model, format=form, out="out")
    assert not Path("out/unfinished").exists() and list(Path().iterdir()) == [Path("out")]
    assert not Path("out/image.onnx").exists()


def test_a_second_export_to_one_folder_is_refused_and_spoils_nothing(refused, trained, monkeypatch):
    def model_card(*arguments):  # the weights are written by now
        monkeypatch.setattr(exporter, "model_card", original)
        assert "Another process is writing" in refused("export", trained("cmpm"), out="out")
        return original(*arguments)

    original = exporter.model_card
    expected = load_model(trained("best")).fingerprint()
    monkeypatch.setattr(exporter, "model_card", model_card)
    assert load_model(export_model(trained("best"), "out")).fingerprint() == expected
    with pytest.raises(ValueError, match="just filled"):  # the folder was still empty when this one began
        exporter.write_export(trained("best"), Path("out"), "onnx", False, {})
    assert not list(Path("out").glob("*.onnx")) and load_model("out").fingerprint() == expected


def test_towers_that_a_plugin_has_changed_are_not_exported_for_transformers(refused, trained, monkeypatch):
    def open_model(*arguments, **options):
        encoder = original(*arguments, **options)
        block = encoder.model.image_model.layers[0]
        block.mlp = torch.nn.Sequential(block.mlp)
        return encoder

    original = exporter.open_model
    monkeypatch.setattr(exporter, "open_model", open_model)
    assert "changes the layers" in refused("export", trained("best"), format="transformers", out="out")


def test_a_plugin_that_rewrites_captions_is_not_exported_for_transformers(refused, trained, monkeypatch):
    class Prompted(Inputs):
        def text(self, caption):
            return super().text(f"a photo of {caption}")

    model = trained("best")
    monkeypatch.setattr(PhraseModel, "inputs_class", Prompted)
    assert "prepares captions in its own way" in refused("export", model, format="transformers", out="out")


def test_a_missing_extra_is_named(refused, monkeypatch):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert EXTRAS.keys() == extras.keys() - {"all", "dev"}
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in refused("serve", "index")


def changed(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tbps.json", changed(format_version=99), "newer tbps"),
        ("tbps.json", changed(files={"../secret": 1}), "not in its own folder"),
        ("tbps.json", changed(parts={}), "Copy the whole export again"),
        ("tbps.json", lambda _: b'{"model": "other"}', "does not describe an export"),
        ("tbps.json", lambda content: content[:99], "not valid JSON"),
        ("tokenizer.json", lambda content: content[:99], "Copy the whole export again"),
        ("text.onnx model.safetensors", lambda content: content[:-9], "missing or damaged"),
        ("text.onnx model.safetensors", lambda content: bytes(len(content)), "again"),
        ("training_digests.npz", lambda content: bytes(len(content)), "is damaged"),
    ],
)
def test_a_damaged_foreign_or_newer_export_gets_one_message(file, change, message, onnx, refused, data):
    source, folder = onnx("best")
    for copy in (export_model(source, "bundle"), shutil.copytree(folder, Path("onnx"))):
        (path,) = [copy / name for name in file.split() if (copy / name).exists()]
        path.write_bytes(change(path.read_bytes()))
        assert message in refused("test", model_path=copy, image_dir=data)


def test_the_search_installation_asks_for_the_same_versions_as_the_whole():
    whole, search = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "packaging/search")
    )
    extras = whole["project"]["optional-dependencies"]
    assert set(search["project"]["dependencies"]) <= {
        *whole["project"]["dependencies"],
        *extras["serve"],
    }
    assert search["project"]["version"] == whole["project"]["version"]
