from tests.cuda.double import card, cuda  # noqa: F401
