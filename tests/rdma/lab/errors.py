"""The lab's own failure, as distinct from the failure of a command that runs in it."""


class LabError(RuntimeError):
    """The lab could not be built, or a guest did not boot or has died."""
