"""The errors that grace_dl raises."""


class GraceError(Exception):
    """The base class of every error that grace_dl raises. Catch it to catch them all."""

    #: Keeps the class when it is raised while TensorFlow traces a function.
    ag_pass_through = True


class SettingsError(GraceError, ValueError):
    """A setting, or a combination of settings, cannot work. It is also a `ValueError`."""


class DisagreementError(GraceError):
    """The ranks differ in a setting, a tensor, the step count or the version of grace_dl.

    Every rank raises it, and the message names the difference. No residual has changed, so you can repeat the step once
    the ranks agree.
    """


class TransportError(GraceError):
    """A collective operation, such as an all-reduce, failed, timed out or delivered damaged data.

    The usual cause is that another rank has died or is stuck. Look for the first error in the other ranks' logs.
    """


class CheckpointError(GraceError, ValueError):
    """A saved state is damaged, or was saved with another method or model. It is also a `ValueError`."""
