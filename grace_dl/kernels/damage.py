"""What the CPU's and the GPU's kernels both say of a payload that cannot be decoded."""

_CAUSE_AND_CURE = "it was damaged on the way. Check the network, and restart the job."
UNEQUAL_FIELDS = f"A payload holds more or fewer values than positions: {_CAUSE_AND_CURE}"
MISSING_CLASSES = f"A payload lacks the classes of some values: {_CAUSE_AND_CURE}"
