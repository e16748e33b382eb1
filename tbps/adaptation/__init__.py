"""From crops that nobody has labelled to captions, and to a model that is better on their cameras."""

DEFAULT_CAPTIONER = "Qwen/Qwen3-VL-4B-Instruct"
CAPTIONS_EACH = 4
