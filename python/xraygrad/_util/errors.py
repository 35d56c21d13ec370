"""The exceptions that xraygrad raises."""


class XraygradError(Exception):
    """The base of every error that xraygrad raises. See :doc:`/workspaces`."""


class ContractError(XraygradError, ValueError):
    """An argument breaks a rule; nothing was written. See :doc:`/workspaces`."""


class TransmissionError(ContractError):
    """The :class:`ContractError` of the transmission operators. See :doc:`/transmission`."""


class NumericalError(XraygradError, ArithmeticError):
    """A reduced value is infinite or NaN. See :doc:`/workspaces`."""


class GradientRangeError(NumericalError):
    """A gradient is infinite or NaN. See :doc:`/workspaces`."""


class DeviceMemoryError(XraygradError, MemoryError, RuntimeError):
    """The device has no room for an array. See :doc:`/workspaces`."""


def one_line(failure: Exception) -> str:
    """A library's complaint, fit for the end of ours."""
    return " ".join(str(failure).split())
