"""Speak phoneme ids into a WAV file with a Piper voice, straight from its ONNX file.

    python examples/piper.py [ID ...] [--output speech.wav] [--voice other.onnx --rate 16000]

Needs the extras `examples` and `onnx`. The first run downloads the voice (60 MB). The ids are those of the
`phoneme_id_map` in a voice's JSON file; Piper itself gets the phonemes of a text from eSpeak NG.
"""

import argparse
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import fastnorm.onnx

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE = 22050
NOISE, SLOWNESS, NOISE_OF_DURATIONS = 0.667, 1.0, 0.8
PAUSE, START, END = 0, 1, 2
_PHONEMES = [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 4]  # "Hello world!"
HELLO_WORLD = [*(each for phoneme in (START, *_PHONEMES) for each in (phoneme, PAUSE)), END]


def speak(voice: fastnorm.onnx.InferenceSession, ids: Sequence[int]) -> np.ndarray:
    """Return the samples, whose number the voice decides."""
    feed = {"input": [list(ids)], "input_lengths": [len(ids)], "scales": [NOISE, SLOWNESS, NOISE_OF_DURATIONS]}
    return voice.run(None, feed)[0].ravel()


def write_wav(path: Path, samples: np.ndarray, rate: int = RATE) -> None:
    """Store samples between -1 and 1 in 16 bits."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes(np.rint(samples.clip(-1, 1) * 32767).astype(np.int16).tobytes())


def main() -> None:
    """Write the file, and say how long it is."""
    from huggingface_hub import hf_hub_download

    parser = argparse.ArgumentParser(description="Speak phoneme ids into a WAV file, with a Piper voice.")
    parser.add_argument("ids", nargs="*", type=int, default=HELLO_WORLD)
    parser.add_argument("--output", type=Path, default=Path("speech.wav"))
    parser.add_argument("--voice", help="another voice's ONNX file, of one speaker")
    parser.add_argument("--rate", type=int, default=RATE, help="that voice's samples per second")
    args = parser.parse_args()

    samples = speak(fastnorm.onnx.InferenceSession(args.voice or hf_hub_download(*VOICE)), args.ids)
    write_wav(args.output, samples, args.rate)
    print(f"{args.output}: {len(samples) / args.rate:.2f} s")


if __name__ == "__main__":
    main()
