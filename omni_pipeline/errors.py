"""The errors that a user is meant to read."""


class OmniError(Exception):
    """A fault whose message names its cause in one line. Commands print it without a traceback."""


class ContextError(OmniError):
    """A request and its reply do not fit the LLM's context."""


class TemplateError(OmniError):
    """The model's chat template refuses the messages. The engine is as well as it was."""


class BusyError(OmniError):
    """Every seat of the engine is taken. The same call can succeed once a conversation has ended."""


class StageError(OmniError):
    """A stage failed, which ended the conversation. The original exception is the `__cause__`."""

    def __init__(self, stage: str, frame: int, cause: BaseException) -> None:
        detail = str(cause) if isinstance(cause, OmniError) else f"{type(cause).__name__}: {cause}"
        where = f" at frame {frame}" if frame else ""
        super().__init__(f"the {stage} stage failed{where}: {detail}")
        self.stage = stage
        self.frame = frame
        self.__cause__ = cause


class StalledError(StageError):
    """A stage is stuck in code that cannot be stopped. The engine is of no use unless that code returns."""
