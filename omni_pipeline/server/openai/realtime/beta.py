"""The events of the protocol's beta, which many telephone bridges still ask for."""

from __future__ import annotations

from starlette.websockets import WebSocket

from omni_pipeline.server.wire import Json

FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}
_OLD_FORMATS = {new: old for old, new in FORMATS.items()}


def wants_beta(socket: WebSocket) -> bool:
    in_header = "realtime=v1" in socket.headers.get("openai-beta", "")
    return in_header or "openai-beta.realtime-v1" in socket.scope.get("subprotocols", ())


def in_beta_terms(event: Json) -> Json | None:
    """None for an event that the beta does not have."""
    kind = event["type"]
    if kind == "conversation.item.done":
        return None
    kind = kind.replace("conversation.item.added", "conversation.item.created")
    old = event | {"type": kind.replace("output_audio", "audio").replace("output_text", "text")}
    if "session" in event:
        old["session"] = _session(event["session"])
    if "item" in event:
        old["item"] = _item(event["item"])
    if response := event.get("response"):
        old["response"] = response | {"output": list(map(_item, response["output"])), **_modalities(response)}
    return old


def _session(session: Json) -> Json:
    heard, said = session["audio"]["input"], session["audio"]["output"]
    kept = {name: session[name] for name in ("object", "id", "model", "instructions", "tools", "tool_choice")}
    return kept | {
        **_modalities(session),
        "voice": said["voice"],
        "speed": said["speed"],
        "input_audio_format": _OLD_FORMATS[heard["format"]["type"]],
        "output_audio_format": _OLD_FORMATS[said["format"]["type"]],
        "input_audio_transcription": heard["transcription"],
        "turn_detection": heard["turn_detection"],
        "max_response_output_tokens": session["max_output_tokens"],
    }


def _modalities(described: Json) -> Json:
    return {"modalities": ["text", "audio"] if "audio" in described["output_modalities"] else ["text"]}


def _item(item: Json) -> Json:
    if "content" not in item:
        return item
    return item | {"content": [part | {"type": part["type"].removeprefix("output_")} for part in item["content"]]}
