from tbps.settings.options import AttributeOptions, CmpmOptions, CrossEncoderOptions, IrraOptions, NafsOptions, NamOptions, RdeOptions, StudentOptions  # noqa: F401  MOVED
