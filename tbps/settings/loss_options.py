from tbps.settings.options import ImageContrastOptions, SoftmaxOptions, TripletOptions  # noqa: F401  MOVED
