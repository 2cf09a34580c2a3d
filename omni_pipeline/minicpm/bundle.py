"""The files of the official GGUF release: finding them, and checking them before anything loads."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path

from omni_pipeline.errors import OmniError
from omni_pipeline.minicpm.voice_file import check_voice, voice_steps
from omni_pipeline.weights.gguf_file import GgufFile

LLM_FILE = "MiniCPM-o-4_5-F16.gguf"
FILES = {
    "audio": "audio/MiniCPM-o-4_5-audio-F16.gguf",
    "vision": "vision/MiniCPM-o-4_5-vision-F16.gguf",
    "tts": "tts/MiniCPM-o-4_5-tts-F16.gguf",
    "projector": "tts/MiniCPM-o-4_5-projector-F16.gguf",
    "encoder": "token2wav-gguf/encoder.gguf",
    "flow_matching": "token2wav-gguf/flow_matching.gguf",
    "flow_extra": "token2wav-gguf/flow_extra.gguf",
    "hifigan2": "token2wav-gguf/hifigan2.gguf",
    "prompt_cache": "token2wav-gguf/prompt_cache.gguf",
}
TOKENIZER_CONFIG = "tokenizer_config.json"
REFERENCE_VOICE = "assets/HT_ref_audio.wav"  # the makers' default, from their PyTorch release
WEIGHTS_KEY = "omni_pipeline.weights"  # a label that `synth` puts in its files, and reports repeat

MEL_BINS = 80
END_CODE = 6561  # speech codes lie below it
AUDIO_BOS = 151687  # a row of the TTS's emb_text, unrelated to the LLM's token of that number


class Bundle:
    """A file is opened, and checked to be whole, when it is first asked for."""

    def __init__(self, model: Path, voice: Path | None = None) -> None:
        """`voice` is a prompt cache to use in place of the bundle's own."""
        self.llm_path = _find_llm(model) if model.is_dir() else model
        self.folder = self.llm_path.parent
        self._paths = {part: self.folder / name for part, name in FILES.items()}
        if voice:
            self._paths["prompt_cache"] = voice
        self._files: dict[str, GgufFile] = {}

    @cached_property
    def llm(self) -> GgufFile:
        return GgufFile(self.llm_path)

    @cached_property
    def text_only(self) -> bool:
        """Whether the LLM is some other language model, which lacks the tokens of duplex."""
        if "tokenizer.ggml.tokens" not in self.llm.meta or "emb_code.0.weight" in self.llm.tensors:  # the TTS has both
            return False
        return "<|listen|>" not in self.llm.key("tokenizer.ggml.tokens")

    def __getitem__(self, part: str) -> GgufFile:
        if part not in self._files:
            self._files[part] = GgufFile(self._paths[part])
        return self._files[part]

    @property
    def ode_steps(self) -> int:
        return voice_steps(self, self["prompt_cache"])

    def check(self, *, vision: bool, speech: bool, ode_steps: int | None = None) -> None:
        """Refuse a missing, damaged or mismatched file now, not after 16 GB of others have loaded."""
        architecture = self.llm.meta.get("general.architecture")
        if architecture != "qwen3":
            raise self.llm.error(f"not MiniCPM-o 4.5's LLM: its architecture is {architecture}, not qwen3")
        tokens, width = self.llm.expect("token_embd.weight", -1, -1)
        self["audio"].expect("audio_projector.linear2.weight", width, -1)
        if vision:
            self["vision"].expect("resampler.proj.weight", width, -1)
        if speech:
            self._check_tts(tokens, width)
            self.check_flow()
            self["hifigan2"].expect("conv_pre.weight", -1, MEL_BINS, -1)
            check_voice(self, self["prompt_cache"], ode_steps)

    def _check_tts(self, tokens: int, llm_width: int) -> None:
        tts = self["tts"]
        _, width = tts.expect("emb_code.0.weight", END_CODE + 1, -1)
        tts.expect("head_code.0.weight", width, END_CODE + 1)
        if tts.expect("emb_text.weight", -1, width)[0] < max(tokens, AUDIO_BOS + 1):
            raise tts.error("does not match the other model files: emb_text.weight has too few rows")
        self["projector"].expect("linear1.weight", -1, llm_width)
        self["projector"].expect("linear2.weight", width, -1)

    def check_flow(self) -> None:
        _, width = self["flow_extra"].expect("input_embedding.weight", END_CODE, -1)
        self["encoder"].expect("embed.out.0.weight", width, width)
        self["flow_matching"].expect("estimator.in_proj.weight", -1, 4 * MEL_BINS)
        self["flow_matching"].shape("estimator.blocks.0.attn.to_q.weight")


def _find_llm(folder: Path) -> Path:
    found = sorted(folder.glob("*.gguf"))
    if folder / LLM_FILE in found or not found:
        return folder / LLM_FILE
    if len(found) > 1:
        raise OmniError(f"{folder} holds several models ({', '.join(path.name for path in found)}): name one with -m")
    return found[0]
