"""The names that programs written for NAFS use."""

import json
import logging
import pickle
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torchvision
from torchvision.transforms.functional import to_tensor

import config
from datasets.pedes import CuhkPedes
from models.model import Model
from tbps.datasets.vocabulary import split_words
from utils import directory, metric


@pytest.fixture
def args(models):
    return Namespace(image_model="resnet18", language_model=str(models / "bert"), feature_size=16, pretrained=False)


def test_only_training_shuffles_and_drops_the_short_batch(data):
    training = config.data_config(data, data, 5, "train", 100, to_tensor, cap_transform=str.upper)
    images, captions, labels = next(iter(training))
    assert images.shape == (5, 3, 384, 128) and captions[0].isupper() and len(training) == 6
    assert set(training.dataset.labels) == set(range(8)) and labels.tolist() != training.dataset.labels[:5].tolist()
    batches = [batch[2].tolist() for batch in config.data_config(data / "imgs", "", 5, "val", 100, to_tensor)]
    assert batches == [[9, 9, 9, 9, 10], [10, 10, 10]]
    assert config.get_image_unique(data, data, 5, "test", 100, None) == [1, 0] * 4
    with pytest.raises(ValueError, match="--batch_size 33 is larger than the training split's 32 pairs"):
        config.data_config(data, data, 33, "train", 100, to_tensor)


def test_the_image_is_resized_before_the_transform(data):
    size, _, label = CuhkPedes(data, data, "train", 100, lambda image: image.size, lambda label: label + 7)[0]
    assert (size, label) == ((128, 384), 7)


def test_the_vocabulary_comes_from_the_training_split(data):
    records = json.loads((data / "reid_raw.json").read_text())
    records[0]["captions"], records[-1]["captions"] = ["Rare, twice twice"], ["unseen"]
    Path("a.json").write_text(json.dumps(records))
    words = CuhkPedes(data, "a.json", "test", 100).vocabulary
    assert "rare" in words and "unseen" not in words
    words = CuhkPedes(data, "a.json", "train", 100, min_word_count=2).vocabulary
    assert "twice" in words and "rare" not in words


def test_words_and_punctuation_are_split_in_lower_case():
    assert split_words("A WOMAN's T-shirt,  size 12... caf\xe9") == [
        "a",
        "woman",
        "'",
        "s",
        "t",
        "-",
        "shirt",
        ",",
        "size",
        "12",
        "...",
        "café",
    ]


def test_a_vocabulary_file_is_read_without_running_code(data):
    Path("v.json").write_text('{"red": 0, "blue": 5}')
    Path("v.pkl").write_bytes(pickle.dumps({"red": 0, "blue": 5}))
    for name in ("v.json", "v.pkl"):
        assert Model(Namespace(recipe="demo", vocab_path=name)).inputs.tokenizer.encode("Blue red hat") == [7, 2, 1]
    Path("bad.pkl").write_bytes(pickle.dumps(print))
    with pytest.raises(ValueError, match=r"builtins\.print"):
        _ = CuhkPedes(data, data, "train", 100, vocab_path="bad.pkl").vocabulary


def test_the_text_models_learning_rate_can_be_lowered_alone(args):
    args.text_lr_factor = 0.2
    groups = config.network_config(args, "train")[1].param_groups
    assert [group["lr"] for group in groups] == pytest.approx([2e-4, 2e-5, 4e-6])


def test_network_config_makes_nafs_three_groups(args, caplog):
    caplog.set_level(logging.INFO)
    extra, more = torch.nn.Parameter(torch.ones(2)), torch.nn.Linear(1, 1)
    network, optimizer = config.network_config(args, "train", [extra], param2=more.parameters())
    assert isinstance(network, torch.nn.DataParallel) and isinstance(network.module, Model) and args.start_epoch == 0
    groups = optimizer.param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(2e-4, 0), (2e-5, 4e-5), (2e-5, 0)]
    assert groups[0]["params"][-3] is extra and groups[0]["params"][-1] is more.bias
    for group, branch in zip(groups[1:], (network.module.image_model, network.module.language_model), strict=True):
        assert list(map(id, group["params"])) == list(map(id, branch.parameters()))
    assert "parameters" in caplog.text and config.network_config(args, "test")[1] is None


@pytest.mark.parametrize("prefix", ["", "module."])
def test_pretrained_weights_fill_all_three_branches(prefix, args, caplog):
    caplog.set_level(logging.INFO)
    weights = torchvision.models.resnet18().state_dict()
    torch.save({prefix + key: tensor for key, tensor in weights.items()}, "resnet.pth")
    own = config.network_config(args, model_path="resnet.pth")[0].module.image_model.state_dict()
    for key, tensor in own.items():
        assert torch.equal(tensor, weights[key.removeprefix("branch2_").removeprefix("branch3_")])
    assert f"Filled {len(own)} of" in caplog.text and "fc.weight" not in caplog.text and "random" not in caplog.text
    del weights["layer1.0.conv1.weight"]
    torch.save(weights, "part.pth")
    config.network_config(args, model_path="part.pth")
    assert "lacks layer1.0.conv1.weight (1 tensors in all), which stay random" in caplog.text


def test_weights_that_do_not_fit_are_refused(args):
    torch.save({"other": torch.ones(1)}, "other.pth")
    torch.save({"conv1.weight": torch.ones(1)}, "narrow.pth")
    for name, message in (("other.pth", "fills no tensor"), ("narrow.pth", "conv1.weight has another shape")):
        with pytest.raises(ValueError, match=message):
            config.network_config(args, model_path=name)


def test_resume_restores_the_network_the_optimizer_and_the_epoch(trained):
    args, path = Namespace(), trained("nafs") / "last.pth.tar"
    network, optimizer = config.network_config(args, "train", None, True, path)
    saved = torch.load(path, weights_only=True)
    assert args.start_epoch == 2
    torch.testing.assert_close(network.module.state_dict(), saved["network"])
    torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"])


def test_a_second_log_config_doubles_no_line(capsys):
    for _ in range(2):
        config.log_config(Namespace(log_dir="logs", lr=0.125), "train")
    logging.info("once")
    text = Path("logs/train.log").read_text()
    assert "lr=0.125" in text.splitlines()[0] and text.count("once") == capsys.readouterr().out.count("once") == 1


def test_dir_config_names_the_missing_folder_and_makes_the_others(data):
    for flag in ("image_dir", "anno_dir"):
        with pytest.raises(ValueError, match=flag):
            config.dir_config(Namespace(**{"image_dir": data, flag: "nowhere"}))
    config.dir_config(Namespace(image_dir=data, log_dir="a", checkpoint_dir="b"))
    assert Path("a").is_dir() and Path("b/model_best").is_dir()


def test_utils():
    directory.makedir("a/b")
    directory.write_json({"x": 1}, "a/b")
    assert json.loads(Path("a/b/data.json").read_text()) == {"x": 1}
    assert directory.check_exists("a") and not directory.check_exists("z")
    with pytest.raises(RuntimeError, match="model_file"):
        directory.check_file("z", "model_file")
    assert metric.retrieval_metrics([[5, 4, 3, 2, 1]], [1], [0, 1, 0, 0, 1])["mAP"] == pytest.approx(45)
