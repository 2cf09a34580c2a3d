"""How a fault reaches a client."""

from __future__ import annotations

import logging

from starlette.responses import JSONResponse

from omni_pipeline.errors import BusyError, OmniError, StageError, TemplateError
from omni_pipeline.text import one_line

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found", 409: "conflict"}
_LONGEST_MESSAGE = 500
_log = logging.getLogger(__name__)


class RequestError(OmniError):
    """A refusal with an HTTP status of its own. Any other `OmniError` is a 400, and a `StageError` a 500."""

    def __init__(self, status: int, message: str, *, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason  # for `session.closed`, where the status does not say enough


def status_of(error: Exception) -> int:
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, BusyError):
        return 409
    if isinstance(error, StageError):
        return 400 if isinstance(error.__cause__, TemplateError) else 500
    return 400 if isinstance(error, OmniError) else 500


def message_of(error: Exception) -> str:
    if isinstance(error, StageError) and isinstance(error.__cause__, TemplateError):
        error = error.__cause__
    text = str(error) if isinstance(error, OmniError) else f"{type(error).__name__}: {error}"
    return one_line(text)[:_LONGEST_MESSAGE]


def error_body(error: Exception) -> dict[str, str]:
    status = status_of(error)
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"message": message_of(error), "type": kind}


def error_response(error: Exception) -> JSONResponse:
    status = status_of(error)
    code = {"code": "invalid_api_key", "param": None} if status == 401 else {}  # as OpenAI's clients know it
    return JSONResponse({"error": error_body(error) | code}, status)


def log_refusal(route: str, error: Exception) -> None:
    """One line for the client's fault, and a traceback for ours."""
    _log.warning("%s: %s", route, message_of(error), exc_info=not isinstance(error, OmniError))
