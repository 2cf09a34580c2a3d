"""The flags that stand for settings, shared by the commands that load a model."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from omni_pipeline.settings import Settings
from omni_pipeline.settings.loading import Choice, load_settings


class _Choose(argparse.Action):
    """Notes which flag set which setting, so that a refusal can name both. `const` holds the settings' names."""

    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, flag: str | None = None) -> None:
        names = self.const
        if self.nargs == 0:  # a --no-... flag
            value = False
        elif not names:  # --set
            name, equals, value = value.partition("=")
            if not equals:
                parser.error(f"{flag} takes NAME=VALUE, not {name!r}")
            names = [name.strip()]
        args.choices = [*args.choices, *(Choice(name, value, str(flag)) for name in names)]


def add_settings(
    parser: argparse.ArgumentParser, *, conversation: bool = True, seats: bool = False, voice: bool = False
) -> None:
    group = parser.add_argument_group("settings (a flag over a variable, over the file, over the default)")
    parser.set_defaults(choices=[])

    def flag(flags: str, names: str, metavar: str | None, text: str) -> None:
        shape: dict[str, Any] = {"metavar": metavar} if metavar else {"nargs": 0}
        group.add_argument(*flags.split(), action=_Choose, const=names.split(), dest="choices", help=text, **shape)

    group.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    flag(
        "-m --model",
        "model",
        "LLM.gguf",
        "MiniCPM-o's LLM file or folder, or a text model's GGUF or Hugging Face folder",
    )
    flag("--backend", "backend", "NAME", "builtin (default); torch, with no llama.cpp; or omni, your llama.cpp-omni")
    flag("--omni-root", "omni_root", "DIR", "the llama.cpp-omni tree (default: third_party/llama.cpp-omni)")
    flag("--omni-build", "omni_build", "DIR", "its build folder (default: build, in that tree)")
    flag("--device", "device", "DEVICE", "auto (default), cpu, cuda[:N], npu[:N] or gpu[:N]")
    flag("-t --threads", "threads", "N", "CPU threads of each stage (default: the CPUs available, 16 at most)")
    flag("--t2w-threads", "stages.flow.threads stages.vocoder.threads", "N", "CPU threads of flow and vocoder")
    flag("--numa-node", "numa_node", "N|auto|off", "the node to run on (default: auto)")
    flag("-c --ctx-size", "context", "N", "the LLM's context (default: 4096; 0: the model's own)")
    flag("-ngl --n-gpu-layers", "gpu_layers", "N", "LLM layers on the device (default: all)")
    flag("--llm-quant", "llm_quant", "int8|int4", "quantise an F16 LLM as it loads")
    flag("--tensor-parallel", "tensor_parallel", "N", "split the LLM over N cards or NUMA nodes (torch backend)")
    flag("--voice-models", "voice_models", "DIR", "the two ONNX models that turn a clip into a voice")
    if seats:
        flag("--conversations", "conversations", "N", "how many may be open at once, on one copy of the weights")
    if conversation or voice:
        flag("--voice", "voice", "FILE", "the voice that is heard: a prompt cache from `omni-pipeline voice`")
    if conversation:
        flag("--tts-queue", "stages.tts.queue", "N", "depth of the queue from LLM to TTS (default: 16; 1 is lockstep)")
        flag("--ref-audio", "ref_audio", "FILE", "the reference voice in the system prompt")
        flag("--seed", "seed", "N", "seed of all sampling and noise (default: 42)")
        flag("--stall-timeout", "stall_timeout", "S", "when a stage is stuck (default: 10 s asleep, 300 s computing)")
        flag("--no-tts", "speech", None, "text only")
        flag("--no-vision", "vision", None, "sound only")
    flag("--set", "", "NAME=VALUE", "any setting by its dotted name, such as stages.flow.queue=2")


def read_settings(args: argparse.Namespace) -> Settings:
    return load_settings(args.config, args.choices)


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"should be a whole number, not {text!r}")
    return int(text)
