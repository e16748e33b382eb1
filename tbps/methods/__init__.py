"""The methods. Each module is one value of `--method`, and names its `Model` subclass `METHOD`."""
