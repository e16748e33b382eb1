"""From pictures and videos to the people in them. This package needs no PyTorch: it takes any `Detector`."""
