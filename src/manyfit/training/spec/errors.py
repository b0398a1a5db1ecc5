"""The exceptions by which a trial tells the caller more than that it has failed."""


class SetupError(ValueError):
    """A mistake in the call that only a built model shows. It may end the whole run."""


class SkipTrial(Exception):
    """Raise this in a builder to leave out a point that is not valid. That is no failure."""
