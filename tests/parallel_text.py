"""A stand-in for the FLORES folder, in its layout, cut from the packaged sample."""

from steer_eval.data.flores import CODES
from steer_eval.data.parallel import SAMPLE_FOLDER

DEV_ROWS, DEVTEST_ROWS = 20, 10


def write_flores_layout(folder):
    """Languages that the sample lacks get its English lines."""
    for language, code in CODES.items():
        path = SAMPLE_FOLDER / f"{language}.txt"
        lines = (path if path.exists() else SAMPLE_FOLDER / "en.txt").read_text("utf-8").splitlines(True)
        for part, rows in ("dev", lines[:DEV_ROWS]), ("devtest", lines[-DEVTEST_ROWS:]):
            (folder / "flores200" / part).mkdir(parents=True, exist_ok=True)
            (folder / "flores200" / part / f"{code}.txt").write_text("".join(rows), "utf-8")
    return folder
