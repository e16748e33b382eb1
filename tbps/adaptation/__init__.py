"""From crops that nobody has labelled to a model that is better on their cameras."""
