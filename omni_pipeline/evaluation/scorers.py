"""Who listens to the speech: a recogniser of ours, or the harness's own scripts and models."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from omni_pipeline import OmniError
from omni_pipeline.evaluation.frames import read_sound
from omni_pipeline.evaluation.items import Row, Sentence
from omni_pipeline.evaluation.speech import wav_path
from omni_pipeline.events import Floats
from omni_pipeline.inputs import Language

OFFICIAL = "official"
_WER_SCRIPT = "tts_seed/eval_tools/run_wer.py"
_SIMILARITY_SCRIPT = "tts_seed/eval_tools/speaker_verification/verification_pair_list_v2.py"


class Scorer(Protocol):
    name: str

    def scores(self, sentences: Sequence[Sentence], folder: Path) -> Iterator[tuple[Sentence, Row]]:
        """Each sentence with its `transcript` and `wer`, and its `similarity` if that is measured."""


class RecogniserScorer:
    """It measures no similarity."""

    def __init__(self, name: str, load: Callable[[], Callable[[Floats], str]], language: Language) -> None:
        self.name = name
        self._load = load
        self._language = language

    def scores(self, sentences: Sequence[Sentence], folder: Path) -> Iterator[tuple[Sentence, Row]]:
        from omni_pipeline.evaluation.wer import word_error_rate

        transcribe = self._load()
        for sentence in sentences:
            transcript = transcribe(read_sound(wav_path(folder, sentence)))
            yield (
                sentence,
                {"transcript": transcript, "wer": word_error_rate(sentence.text, transcript, self._language)},
            )


class OfficialScorer:
    """Runs two scripts of the user's copy of the harness. They take their models from the variables of config.env."""

    name = OFFICIAL

    def __init__(self, harness: Path, language: Language, environ: Mapping[str, str] = os.environ) -> None:
        self._harness = harness.absolute()
        self._language = language
        self._environ = {"WER_DEVICE": "cpu", "SIM_DEVICE": "cpu", "EVAL_PYTHON": sys.executable, **environ}
        for script in (_WER_SCRIPT, _SIMILARITY_SCRIPT):
            if not (harness / script).is_file():
                raise OmniError(f"{harness} is not the harness's evaluation folder: it has no {script}")
        for variable in ("SPEAKER_CKPT", "PARAFORMER_MODEL") if language == "zh" else ("SPEAKER_CKPT",):
            if not environ.get(variable) or not Path(environ[variable]).exists():
                raise OmniError(f"the official scorers need {variable} to name their model, as in their config.env")

    def scores(self, sentences: Sequence[Sentence], folder: Path) -> Iterator[tuple[Sentence, Row]]:
        wavs = {sentence.id: str(wav_path(folder, sentence).absolute()) for sentence in sentences}
        heard = self._listen([f"{wavs[each.id]}|{each.text}" for each in sentences])
        alike = self._compare([f"{wavs[each.id]}|{each.clip.absolute()}" for each in sentences if each.clip])
        for sentence in sentences:
            wav = wavs[sentence.id]
            if wav not in heard or (sentence.clip and wav not in alike):
                raise OmniError(f"the official scorers gave no score for {wav}; their output is above")
            yield sentence, heard[wav] | alike.get(wav, {})

    def _listen(self, pairs: Sequence[str]) -> dict[str, Row]:
        """Its lines have the file, the rate, the text, the transcript, and three more rates."""
        lines = self._run(_WER_SCRIPT, pairs, lambda output: [output, self._language])
        fields = [line.split("\t") for line in lines]
        return {each[0]: {"transcript": each[-4], "wer": float(each[1])} for each in fields if len(each) >= 7}

    def _compare(self, pairs: Sequence[str]) -> dict[str, Row]:
        """Its lines have both files, each with the range of samples that was used, and then their similarity."""
        if not pairs:
            return {}
        flags = ["--model_name", "wavlm_large", "--checkpoint", self._environ["SPEAKER_CKPT"]]
        flags += ["--wav1_start_sr=0", "--wav2_start_sr=0", "--wav1_end_sr=-1", "--wav2_end_sr=-1"]
        flags += ["--device", self._environ["SIM_DEVICE"]]
        lines = self._run(_SIMILARITY_SCRIPT, pairs, lambda output: [*flags, "--scores", output])
        scored = [line.split("\t") for line in lines if "\t" in line]
        return {files.partition("_0_-1|")[0]: {"similarity": float(value)} for files, value in scored}

    def _run(self, script: str, pairs: Sequence[str], arguments: Callable[[str], list[str]]) -> list[str]:
        with tempfile.TemporaryDirectory() as folder:
            listing, output = Path(folder, "pairs.lst"), Path(folder, "scores.txt")
            listing.write_text("".join(f"{pair}\n" for pair in pairs), "utf-8")
            command = [self._environ["EVAL_PYTHON"], str(self._harness / script), str(listing), *arguments(str(output))]
            environ = self._environ | {"PYTHONUTF8": "1"}
            code = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode
            if code or not output.exists():
                raise OmniError(f"the harness's {script} failed with code {code}. The speech is kept for the next try")
            return output.read_text("utf-8", "replace").split("\n")
