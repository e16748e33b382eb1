import gc

gc.set_threshold(100_000)  # importing PyTorch would spend a quarter of its time on searching for garbage
