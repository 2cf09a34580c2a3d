"""Every setting, with its default and its range."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from omni_pipeline.runtime.placement import parse_cpus

CONFIG_VERSION = 1


def _device(name: str) -> str:
    name = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|(gpu|cuda|npu)(:[0-9]+)?", name):
        raise ValueError("should be auto, cpu, gpu[:N], cuda[:N] or npu[:N]")
    return name


def _cpu_list(text: str) -> str:
    parse_cpus(text)
    return text


def _numa_node(value: object) -> object:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|off|[0-9]+", text):
        raise ValueError("should be a node's number, auto or off")
    return int(text) if text.isdigit() else text


def _not_a_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


Int = Annotated[int, BeforeValidator(_not_a_truth_value)]
Float = Annotated[float, BeforeValidator(_not_a_truth_value)]
Device = Annotated[str, AfterValidator(_device)]
BackendName = Literal["builtin", "torch", "omni"]
File = Annotated[Path, AfterValidator(Path.expanduser)]


class _Group(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class StageSettings(_Group):
    """A stage's input queue and its placement. What is left unset follows the top-level setting."""

    queue: Int = Field(default=4, ge=1, le=4096)
    backend: BackendName | None = None
    device: Device | None = None
    threads: Int | None = Field(default=None, ge=1, le=1024)
    cpus: Annotated[str, AfterValidator(_cpu_list)] | None = None
    numa_node: Int | None = Field(default=None, ge=0)

    @model_validator(mode="after")
    def _one_way_to_pin(self) -> StageSettings:
        if self.cpus is not None and self.numa_node is not None:
            raise ValueError("should have cpus or numa_node, not both")
        return self


class _TtsStageSettings(StageSettings):
    queue: Int = Field(default=16, ge=1, le=4096)


class Stages(_Group):
    vad: StageSettings = StageSettings()
    vpm: StageSettings = StageSettings()
    apm: StageSettings = StageSettings()
    llm: StageSettings = StageSettings()
    tts: _TtsStageSettings = _TtsStageSettings()
    flow: StageSettings = StageSettings()
    vocoder: StageSettings = StageSettings()


class Sampling(_Group):
    """How tokens and speech codes are drawn. The defaults are the makers' for duplex. A temperature of 0 is greedy."""

    temperature: Float = Field(default=0.7, ge=0, le=10)
    top_k: Int = Field(default=20, ge=1)
    top_p: Float = Field(default=0.8, gt=0, le=1)
    repetition_penalty: Float = Field(default=1.05, gt=0, le=10)
    repetition_window: Int = Field(default=512, ge=0, le=1_000_000)
    frequency_penalty: Float = Field(default=0, ge=-2, le=2)  # in chat: off a token's logit, for each use in the reply
    presence_penalty: Float = Field(default=0, ge=-2, le=2)  # the same, but once
    length_penalty: Float = Field(default=1.1, gt=0, le=10)  # above 1, turns are longer
    listen_prob_scale: Float = Field(default=1.0, gt=0)  # multiplies the odds of listening
    max_unit_tokens: Int = Field(default=20, ge=3, le=256)  # decoded for one frame, the closing one included
    max_unit_chars: Int = Field(default=28, ge=0, le=100_000)  # a frame's text stays shorter; 0: no such cap
    tts_temperature: Float = Field(default=0.8, ge=0, le=10)
    tts_repetition_penalty: Float = Field(default=1.05, gt=0, le=10)
    spare_code: bool = False  # draw a second's 26th speech code, which is thrown away


class Settings(_Group):
    """All the settings of an engine. docs/settings.md describes each one."""

    version: Literal[1] = 1

    model: File | None = None
    backend: BackendName = "builtin"
    omni_root: File | None = None
    omni_build: File | None = None
    vision: bool = True
    speech: bool = True
    conversations: Int = Field(default=1, ge=1, le=256)  # open at once; the limit is llama.cpp's

    device: Device = "auto"
    threads: Int | None = Field(default=None, ge=1, le=1024)
    numa_node: Annotated[int | Literal["auto", "off"], BeforeValidator(_numa_node)] = "auto"
    gpu_layers: Int = Field(default=-1, ge=-1, le=100_000)  # -1: all
    tts_gpu_layers: Int = Field(default=-1, ge=-1, le=100_000)
    flash_attention: bool = False
    micro_batch: Int = Field(default=256, ge=1, le=256)  # rows that a decoder computes at once
    kv_cache: Literal["f16", "q8_0", "q4_0"] = "f16"  # the LLM's
    llm_quant: Literal["int8", "int4"] | None = None
    tensor_parallel: Int = Field(default=1, ge=1, le=64)  # processes that share the LLM
    sparse_attention: bool | None = None  # None: if the model's config asks for it
    precision: Literal["float32", "float16", "bfloat16"] | None = None  # None: float16 on a device
    fixed_shapes: bool | None = None  # None: on a device
    graph_capture: bool | None = None  # None: for the stages of the torch backend
    stages: Stages = Stages()
    event_queue: Int = Field(default=256, ge=1, le=65536)
    max_lag: Float = Field(default=5, ge=0, le=60)  # seconds of live input in the engine; 0: never drop any
    stall_timeout: Float | None = Field(default=None, ge=1)  # None: the limits of runtime/watchdog.py

    context: Int = Field(default=4096, ge=0, le=1_000_000)  # 0: the model's own
    seed: Int = Field(default=42, ge=0, lt=2**64)
    system_prompt: str | None = None
    assistant_prompt: str = ""
    ref_audio: File | None = None
    voice: File | None = None
    voice_models: File | None = None
    force_listen_count: Int = Field(default=3, ge=0)
    max_slices: Int = Field(default=1, ge=1, le=9)
    step_size: Int = Field(default=10, ge=1, le=256)
    prompt_chunk: Int = Field(default=256, ge=1, le=65536)
    media_cache_mb: Int = Field(default=512, ge=0, le=1_000_000)  # for the embeddings of chats' pictures and clips
    ode_steps: Int | None = Field(default=None, ge=1, le=100)
    sampling: Sampling = Sampling()

    t2w_profile: bool = False

    @model_validator(mode="after")
    def _capture_needs_fixed_shapes(self) -> Settings:
        if self.graph_capture and self.fixed_shapes is False:
            raise ValueError("graph_capture needs fixed_shapes")
        return self

    def stage(self, name: str) -> StageSettings:
        stage: StageSettings = getattr(self.stages, name)
        return stage

    def changed(self, values: dict[str, Any]) -> Settings:
        """A copy with other values, by dotted name, such as `{"stages.tts.queue": 1}`."""
        tree = self.model_dump(exclude_unset=True)
        for name, value in values.items():
            *groups, key = name.split(".")
            branch = tree
            for group in groups:
                if not isinstance(branch.get(group), dict):
                    branch[group] = {}
                branch = branch[group]
            branch[key] = value
        return Settings.model_validate(tree)
