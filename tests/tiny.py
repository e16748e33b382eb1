"""Real architectures at a tiny size, and the flags that train each method on them."""

import string

import tokenizers
import torch
import transformers

from tbps.config import data_config, network_config
from tbps.settings import resolve
from tbps.training.step import Stepper
from tests.market import write_market

WORDS = (  # noqa: SIM905
    "a an and with in person someone has have hair wears carries no bag backpack handbag jacket shirt trousers shorts "
    "skirt red orange yellow green blue purple pink white black dark blond , . -"
).split()
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
RELEASED_METHODS = ("nafs", "cmpm", "clip", "irra", "rde", "tbps_clip", "best")
METHODS = (*RELEASED_METHODS, "nam", "attributes", "cross_encoder", "tracks", "student")


def write_bert(folder, kind="bert", **options):
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(vocabulary), pad_token_id=0, **SIZES, **options)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def write_backbone(folder, kind, words=WORDS, positions=32):
    if kind == "clip":  # its own byte-pair tokenizer, with single letters for a vocabulary
        letters = string.ascii_lowercase + ",.-&"
        names = ["!", *letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = transformers.CLIPTokenizer({name: i for i, name in enumerate(names)}, [])
        text = {"max_position_embeddings": 77, "bos_token_id": len(names) - 2, "eos_token_id": len(names) - 1}
    else:  # like SigLIP 2's, it keeps letter case and adds only an end token
        names = ["<pad>", "<eos>", "<unk>", *words]
        backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({n: i for i, n in enumerate(names)}, "<unk>"))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        backend.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
        special = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
        text = {"max_position_embeddings": positions, "bos_token_id": None, "eos_token_id": 1}
    tokenizer.save_pretrained(folder)
    vision = {"patch_size": 16} | ({"num_patches": 4} if kind == "siglip2" else {"image_size": 32})
    config = transformers.AutoConfig.for_model(
        kind, text_config=SIZES | text | {"vocab_size": len(names)}, vision_config=SIZES | vision, projection_dim=24
    )
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def data_for(method, data):
    """The data set, or for the method that needs attributes a folder beside it in Market-1501's layout."""
    if method != "attributes":
        return data
    if not (folder := data.with_name("market")).exists():
        write_market(folder, train=11, test=4)  # 32 pairs are left to train on, as in the other
    return folder


def flags_for(method, models, data, **changes):
    nafs = {"image_model": "resnet_tiny", "language_model": models / "bert", "feature_size": 32, "max_length": 30}
    own = {
        "nafs": nafs,
        "cmpm": {"recipe": "demo"},
        "clip": {"backbone": models / "clip"},
        "irra": {"backbone": models / "clip"},
        "rde": {"backbone": models / "siglip", "caption_noise": 0.2},
        "tbps_clip": {"backbone": models / "clip"},
        "best": {"backbone": models / "siglip", "frozen_layers": 1, "frozen_text_layers": 1, "ema_decay": 0.9},
        "nam": {"backbone": models / "siglip", "frozen_layers": 0},
        "cross_encoder": {
            "recipe": "rerank",
            "backbone": models / "clip",
            "matcher_width": 32,
            "shortlist": 3,
            "train_towers": True,
        },
        "tracks": {"recipe": "adapt", "backbone": models / "siglip", "frozen_layers": 1},
        "student": {"recipe": "small", "backbone": models / "siglip", "student_layers": 1, "select_on": "val"},
        "attributes": {"recipe": "market", "backbone": models / "siglip", "frozen_layers": 1, "holdout": 0.25},
    }[method]
    common = {"image_dir": data_for(method, data), "image_size": "64x32", "batch_size": 8, "num_epoches": 2}
    common |= {"precision": "fp32"} | ({"select_on": "val"} if method == "attributes" else {})
    return {"recipe": method} | common | own | changes


def recipe_flags(recipe, models, data, **changes):
    """A built-in recipe as it is, but on tiny networks."""
    settings = resolve({"recipe": recipe})
    if settings.backbone:
        networks = {"backbone": models / ("siglip" if "siglip" in settings.backbone else "clip")}
        networks |= {"frozen_layers": 1} if settings.frozen_layers else {}
    else:
        text = {"lstm_size": 8} if settings.language_model == "bilstm" else {"language_model": models / "bert"}
        networks = {"image_model": "resnet_tiny", "feature_size": 32, "max_length": 30, **text}
    data = data_for(settings.method, data)
    common = {"image_dir": data, "image_size": "64x32", "batch_size": 16, "num_epoches": 1, "num_workers": 0}
    return {"recipe": recipe} | common | networks | changes


def build(flags):
    """A stepper, and the first training batch."""
    settings = resolve({name: value if isinstance(value, int | float) else str(value) for name, value in flags.items()})
    if settings.method == "student":  # it has a target for each identity
        settings = settings.replace(num_classes=20)
    torch.manual_seed(0)
    stepper = Stepper(*network_config(settings), settings)
    if settings.method == "student":
        stepper.model.objective.teacher_features.normal_(0, stepper.model.width**-0.5)
    place = (settings.image_dir, None, settings.batch_size, "train", 100, None)
    batch = next(iter(data_config(*place, seed=0, views=stepper.model.inputs)))
    return stepper, batch | {"weight": (batch["index"] % 5 > 0).float()}


def gradients(flags):
    """Of one step, with dropout and batch statistics off. NAFS still shuffles its stripes."""
    stepper, batch = build(flags)
    stepper.model.eval().image_model.training = True
    losses = stepper.gradients(batch, 3, 0.5, stepper.settings)
    return losses, {name: p.grad for name, p in stepper.model.named_parameters() if p.requires_grad}


def every_loss(models, data, **changes):
    """Flags for batches of 16 that, between them, use every loss."""
    more = {
        "nam": {"masked_share": 0},  # its draws, like dropout's, depend on how a batch is divided
        "attributes": {"patch_dropout": 0},  # likewise
        "best": {"patch_dropout": 0, "losses": "identity_nce,r_itc,binding:0.5"},
        "tracks": {"patch_dropout": 0, "hub_weight": 0.5, "losses": "centre_nce,keeping,identity_nce"},
        "cross_encoder": {"losses": "matching,infonce"},
        "nafs": {"constraints_images": True, "constraints_text": True, "focal_type": "equal"},
        "clip": {"losses": "infonce,tal,cmpm,cmpc"},
    }
    small = {"batch_size": 16, "num_classes": 20}
    return {method: flags_for(method, models, data, **small | more.get(method, {}) | changes) for method in METHODS}


def write_captioner(folder, kind):
    """A chat model, or BLIP, which takes no prompt. With random weights, each strings together words for clothes."""
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<image>", *WORDS[:-3]]
    tokenizer = transformers.BertTokenizer(
        {name: i for i, name in enumerate(names)}, extra_special_tokens={"image_token": "<image>"}
    )
    text = SIZES | {"vocab_size": len(names), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    vision, square = SIZES | {"image_size": 32, "patch_size": 16}, {"height": 32, "width": 32}
    if kind == "llava":
        chat = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
        images = transformers.CLIPImageProcessor(size=square, do_center_crop=False)
        processor = transformers.LlavaProcessor(images, tokenizer, 16, "default", chat, num_additional_image_tokens=1)
        config = transformers.LlavaConfig(
            vision_config=vision | {"model_type": "clip_vision_model"},
            text_config=text | {"model_type": "llama", "initializer_range": 0.05},
            image_token_index=5,
        )
    elif kind == "qwen":  # the default's architecture
        tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>", "<|video_pad|>"], special_tokens=True)
        chat = "{% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}"
        images = transformers.Qwen2VLImageProcessor(patch_size=16, size={"shortest_edge": 1024, "longest_edge": 2048})
        processor = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor(), chat)
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
        text |= {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "head_dim": 16, "rope_parameters": rope}
        vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
        config = transformers.Qwen3VLConfig(
            text_config=text,
            vision_config=vision | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
            image_token_id=5,
        )
    else:
        processor = transformers.BlipProcessor(transformers.BlipImageProcessor(size=square), tokenizer)
        config = transformers.BlipConfig(text_config=text | {"sep_token_id": 3}, vision_config=vision)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
