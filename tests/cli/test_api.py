"""tbps as a library."""

import ast
import json
import logging
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import tbps
from tbps.settings import Settings
from tests import tiny
from tests.helpers import ROOT, assert_same_run, metrics, run_python


@pytest.fixture
def command(request):
    """The `tbps` fixture, under a name that does not hide the package."""
    return request.getfixturevalue("tbps")


def test_train_gives_the_commands_run_and_calls_back(trained, models, data):
    steps, epochs = [], []
    run = tbps.train(**tiny.flags_for("cmpm", models, data), on_step=steps.append, on_epoch=epochs.append)
    assert run.folder == Path("runs/demo") and run.history == epochs == metrics(run.folder)
    assert_same_run(trained("cmpm"), run.folder)
    assert [line["step"] for line in steps] == list(range(1, 9)) and all(line["gradient_norm"] > 0 for line in steps)
    assert np.mean([line["loss"]["total"] for line in steps[:4]]) == pytest.approx(epochs[0]["loss"]["total"])


def test_a_run_finds_its_own_data_from_another_folder(command, demo, data, monkeypatch):
    Path("set").symlink_to(data)
    folder = tbps.train(**demo | {"image_dir": "set", "log_dir": "logs"}).folder.resolve()
    monkeypatch.chdir("logs")
    run = tbps.Run(folder)
    command("test", model_path=folder, image_dir=data, json="result.json", save_scores="scores.npy")
    assert run.test() == json.loads(Path("result.json").read_text()) == tbps.test(folder, image_dir=data)
    assert run.test(split="val")["t2i"] == run.history[0]["val"]["t2i"] and run.settings.batch_size == 8
    assert run.model().fingerprint() == tbps.load_model(folder).fingerprint()
    found = tbps.evaluate_scores(np.load("scores.npy"), list("aaaabbbb"), list("aabb"))
    assert all(found[key] == pytest.approx(run.test()[key]) for key in ("t2i", "i2t", "captions", "images"))


def test_errors_are_exceptions(demo, data):
    for call, message in (
        (lambda: tbps.train(**demo, batchsize=3), "Did you mean batch_size"),
        (lambda: tbps.train(**demo, lr=-1), "--lr -1"),
        (lambda: tbps.load_model("nowhere", lr=1), "load_model does not take lr"),
        (lambda: tbps.test("nowhere", image_dir=data, seed=1), "test does not take seed"),
        (lambda: tbps.crop("nowhere", "out", devise="cpu"), "Did you mean device"),
        (lambda: tbps.Run("nowhere"), "not a run"),
        (lambda: tbps.test("nowhere", image_dir=data, split="train"), "val or test"),
        (lambda: tbps.evaluate_scores([[1.0]], [1, 2], [1]), "do not fit"),
    ):
        with pytest.raises(tbps.UserError, match=message):
            call()


def test_the_hosts_logging_and_warnings_are_left_alone(demo, caplog, capsys):
    def state():
        loggers = [logging.getLogger(name) for name in ("", "tbps")]
        return [(log.level, log.propagate, list(log.handlers)) for log in loggers], list(warnings.filters)

    tbps.train(**demo | {"checkpoint_dir": "first"})  # libraries add filters of their own when they are imported
    caplog.set_level(logging.WARNING)
    caplog.handler.setLevel(logging.NOTSET)
    caplog.clear()
    before = state()
    tbps.train(**demo, lambda_cont=1).test(log_dir="run")
    assert state() == before and capsys.readouterr() == ("", "")
    assert [record.levelname for record in caplog.records] == ["WARNING"] and "no effect" in caplog.text
    assert "Epoch 0" in Path("run/train.log").read_text()


def test_a_hosts_own_process_group_is_neither_used_nor_ended(demo, tmp_path, monkeypatch):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda *_: 2)  # as if another process were in it
    try:
        assert tbps.train(**demo).history[0]["step"] == 4 and torch.distributed.is_initialized()
    finally:
        torch.distributed.destroy_process_group()


def test_a_notebook_shows_progress(demo, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    tbps.train(**demo)
    assert "Epoch 0: 100%" in capsys.readouterr().err


def test_resolved_settings_are_never_changed(trained, models, data, monkeypatch):
    source, original = trained("best"), Settings.__setattr__

    def guard(self, name, value):
        assert name.startswith("_"), name
        original(self, name, value)

    monkeypatch.setattr(Settings, "__setattr__", guard)
    tbps.train("demo", num_epoches=1, batch_size=64).test()
    for epochs in (1, 2):
        run = tbps.train(init_from=source, image_dir=data, num_epoches=epochs, resume=True, image_size="native")
    assert run.settings.select_metric == "mAP"


def test_init_from_holds_out_the_same_people(demo, data):
    tbps.train(**demo, split_seed=7, holdout=0.2)
    for name, recipe in (("plain", None), ("with_recipe", "demo")):
        child = tbps.train(recipe, init_from="run", image_dir=data, num_epoches=1, nsave=name).settings
        assert (child.split_seed, child.holdout) == (7, 0.2)


@pytest.mark.parametrize("method", ["student", "tracks"])
def test_a_method_that_reads_no_captions_survives_a_flag_for_them(method, models, data, caplog):
    tbps.train(**tiny.flags_for(method, models, data, num_epoches=1, constraints_text=True))
    assert "have no effect: --constraints_text" in caplog.text


def test_an_index_says_that_settings_do_not_reach_a_loaded_model(trained, data, caplog):
    model = tbps.load_model(trained("cmpm"))
    tbps.Index.build(data / "imgs", "index", model)
    assert "no effect" not in caplog.text
    tbps.Index("index", model, look_alikes=True)
    assert "`look_alikes` has no effect" in caplog.text


def test_the_evaluator_and_search_share_a_shortlist(trained, data):
    records = [record | {"split": "test"} for record in json.loads((data / "reid_raw.json").read_text())]
    Path("all.json").write_text(json.dumps(records).replace("no bag", "a bag"))  # a search would honour the "no"
    records = json.loads(Path("all.json").read_text())
    for name, size in (("short", 5), ("long", 99), ("whole", 0)):
        tbps.test(trained("nafs"), image_dir=data, anno_dir="all.json", shortlist=size, save_scores=f"{name}.npy")
    np.testing.assert_allclose(np.load("long.npy"), np.load("whole.npy"), atol=1e-5)
    index = tbps.Index.build(data / "imgs", "index", tbps.load_model(trained("nafs"), shortlist=5))
    for record, scores in zip(records, np.load("short.npy")[::2], strict=True):
        found = [match.score for match in index.search(record["captions"][0], 5)]
        assert found == pytest.approx(np.sort(scores)[:-6:-1], abs=1e-5)


def test_the_store_and_ranking_import_no_pytorch():
    modules = "tbps.search.index, tbps.search.indexing.forgetting, tbps.search.server.app, tbps.training.api"
    assert run_python("-c", f"import sys, {modules}; print('torch' in sys.modules)").stdout.strip() == "False"


def test_everything_public_has_a_docstring():
    """An override takes the docstring of the method that it overrides, and a command has its --help."""
    trees = {path: ast.parse(path.read_text()) for path in (ROOT / "tbps").rglob("*.py")}
    missing = []
    for path, tree in trees.items():
        for node in tree.body:
            plain_class = isinstance(node, ast.ClassDef) and not node.bases and not node.name.startswith("_")
            for item in (node, *(node.body if plain_class else [])):
                public = isinstance(item, ast.ClassDef | ast.FunctionDef) and not item.name.startswith("_")
                if not public or ast.get_docstring(item):
                    continue
                if not re.search(r"overload|command\(", ast.unparse(item.decorator_list)):
                    missing.append(f"{path.relative_to(ROOT)}:{item.name}")
    assert missing == []


def test_a_runs_result_is_saved_beside_its_metrics(demo):
    result = tbps.train(**demo | {"log_dir": "logs"}).test()
    (row,) = tbps.compare("logs", split="test")
    assert row["scores"]["mAP"]["mean"] == pytest.approx(result["t2i"]["mAP"])
