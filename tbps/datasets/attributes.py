from tbps.datasets.sentences import fixed_sentence, invented_sentence, training_sentence  # noqa: F401  MOVED
from tbps.datasets.words import ATTRIBUTES, OTHER, THINGS, UNSTATED, Person, numbered  # noqa: F401  MOVED
