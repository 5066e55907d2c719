"""What a router does with a user's own cases. `tercel.evals.learn` makes the file."""

from tercel.learning._file import Example, LearnedFile, Parts, fingerprint
from tercel.learning._fitting import NO_CALL, Classifier, Guess, Worked, values_in, vocabulary
from tercel.learning._learned import NO_ADVICE, Advice, Adviser, Learned, advice_from

__all__ = [
    "NO_ADVICE",
    "NO_CALL",
    "Advice",
    "Adviser",
    "Classifier",
    "Example",
    "Guess",
    "Learned",
    "LearnedFile",
    "Parts",
    "Worked",
    "advice_from",
    "fingerprint",
    "values_in",
    "vocabulary",
]
