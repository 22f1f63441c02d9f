"""Records librosa's spectrograms, since it compiles for many seconds when it is first imported.

Run it as `python -m tests.ops.record_log_mel`.
"""

import numpy as np

from tests.helpers import DATA
from tests.sounds import sweep

PATH = DATA / "librosa_mel.npz"
CASES = {
    "speech": {"rate": 16_000},
    "odd": {"rate": 22_050, "mels": 20, "window": 255, "hop": 100, "low": 1500, "high": 9000},
    "gaps": {"rate": 8000, "mels": 8, "window": 64, "hop": 150, "high": 900},
}


def record():
    import librosa

    audio, powers = sweep(1500)[:, 0], {}
    for name, case in CASES.items():
        powers[name] = librosa.feature.melspectrogram(
            y=audio,
            sr=case["rate"],
            n_fft=case.get("window", 400),
            hop_length=case.get("hop", 160),
            n_mels=case.get("mels", 80),
            fmin=case.get("low", 0),
            fmax=case.get("high"),
        ).T
    np.savez_compressed(PATH, audio=audio, version=librosa.__version__, **powers)


if __name__ == "__main__":
    record()
