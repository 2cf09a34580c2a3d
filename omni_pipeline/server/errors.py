"""How a fault reaches a client."""

from __future__ import annotations

import re
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from starlette.responses import JSONResponse

from omni_pipeline.errors import ContextError, OmniError, StageError
from omni_pipeline.text import one_line

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found", 409: "conflict"}
_LONGEST_MESSAGE = 500
_SURROGATE = re.compile("[\ud800-\udfff]")


class RequestError(OmniError):
    """A refusal with an HTTP status of its own. Any other `OmniError` is a 400, and a `StageError` a 500."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, StageError):
        return 400 if isinstance(error.__cause__, ContextError) else 500
    return 400 if isinstance(error, OmniError) else 500


def error_body(error: Exception) -> dict[str, str]:
    status = status_of(error)
    text = str(error) if isinstance(error, OmniError) else f"{type(error).__name__}: {error}"
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"message": one_line(text)[:_LONGEST_MESSAGE], "type": kind}


def error_response(error: Exception) -> JSONResponse:
    return JSONResponse({"error": error_body(error)}, status_of(error))


class Wire(BaseModel):
    """A JSON object from a client. Types are exact; unknown and null fields are ignored."""

    model_config = ConfigDict(strict=True, extra="ignore", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _clean(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        for key, value in data.items():
            if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
                raise ValueError(f"{key} holds half of a surrogate pair, which is not text")
        return {key: value for key, value in data.items() if value is not None}


W = TypeVar("W", bound=Wire)


def parse(model: type[W], data: object) -> W:
    """Check JSON text, or what was read from it. A refusal names the field."""
    try:
        return model.model_validate_json(data or b"{}") if isinstance(data, bytes) else model.model_validate(data)
    except ValidationError as error:
        raise OmniError(first_problem(error)) from None


def first_problem(error: ValidationError) -> str:
    # Of a union's failures, the deepest is the one that the sender meant.
    problem = max(error.errors(), key=lambda each: len(each["loc"]))
    where = ".".join(str(part) for part in problem["loc"] if "[" not in str(part))
    if problem["type"] == "missing":
        return f"{where} is required"
    if problem["type"] == "model_type":
        return f"{where or 'the body'} should be a JSON object"
    return f"{where or 'the body'}: {problem['msg'].removeprefix('Value error, ')}"
