"""The one exception that stands for a user's mistake, and errors put into words."""


class BeseError(ValueError):
    """Bad input. The message names the file or setting, the cause and the fix."""


def cause_of(error: BeseError | OSError) -> str:
    """The single message for a mistake or a failed file operation."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def describe_error(error: BeseError | OSError) -> str:
    return f"error: {cause_of(error)}"


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
