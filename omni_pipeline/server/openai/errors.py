"""Errors as OpenAI gives them. Its clients decide by the `code` whether to go on, and show the `param`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from omni_pipeline import ContextError, OmniError
from omni_pipeline.server.errors import RequestError, error_body, status_of
from omni_pipeline.server.wire import FieldError, Json

_CODES = {  # by pydantic's name for the fault
    "missing": "missing_required_parameter",
    "json_invalid": "invalid_json",
    "too_short": "empty_array",
    "too_long": "array_above_max_length",
    "string_too_short": "empty_string",
    "string_too_long": "string_above_max_length",
}


class ApiError(RequestError):
    def __init__(self, message: str, code: str | None, param: str | None = None, status: int = 400) -> None:
        super().__init__(status, message)
        self.code = code
        self.param = param


def error_object(error: Exception, context_param: str | None = None) -> Json:
    """`context_param` is the field to blame when the context is full."""
    code = param = None
    if isinstance(error, ApiError):
        code, param = error.code, error.param
    elif isinstance(error, FieldError):
        code, param = _code_of(error), _param_of(error.path)
    elif isinstance(error, ContextError):
        code, param = "context_length_exceeded", context_param
    return {**error_body(error), "code": code, "param": param}


@contextmanager
def blaming(path: str, code: str = "invalid_value") -> Iterator[None]:
    """Lay a refusal that names no field yet to the one at this dotted path."""
    try:
        yield
    except OmniError as error:
        if isinstance(error, ApiError | FieldError | ContextError):
            raise
        raise ApiError(str(error), code, _param_of(path.split(".")), status_of(error)) from None


def missing(path: str) -> ApiError:
    return ApiError(f"{path} is required", "missing_required_parameter", _param_of(path.split(".")))


def _param_of(path: Sequence[str]) -> str | None:
    return "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in path).lstrip(".") or None


def _code_of(error: FieldError) -> str:
    if error.kind.startswith(("greater_than", "less_than")):
        number = "decimal" if isinstance(error.limit, float) else "integer"
        return f"{number}_{'below_min' if error.kind.startswith('greater') else 'above_max'}_value"
    if error.kind.endswith("_type"):
        return "invalid_type"
    return _CODES.get(error.kind, "invalid_value")
