"""A made-up secret, and where it ends up."""

import os
from pathlib import Path

import numpy as np

K = "q7Zr2Lm9Xw4Tb8Nc5Vd1Hs6Jf"
HIDDEN = "*" * len(K)
"""This replaces `K` in console text that was stored before it became known, so that no offset moves."""


def holding(secret, folder="runs"):
    """Returns the names of the files that hold the secret, in their path or their contents."""
    found = []
    for root, _, names in os.walk(folder):
        for path in (Path(root, name) for name in names):
            try:
                if secret in str(path.relative_to(folder)) or secret.encode() in path.read_bytes():
                    found.append(path.name)
            except FileNotFoundError:  # A live run replaces its files.
                pass
    return sorted(found)


def set_briefly(secret):
    """Makes the secret known to ranktrack, by a variable that exists only for an instant."""
    os.environ["BRIEF_API_KEY"] = secret
    del os.environ["BRIEF_API_KEY"]


def log_everywhere(tracker):
    """Puts `K` into every kind of record, where nothing shows that it is a secret."""
    Path("folder", K).mkdir(parents=True, exist_ok=True)
    for path in Path("folder", K, "page.txt"), Path(f"page-{K}.txt"), Path("page.html"):
        path.write_text(f"key {K}\n")
    print("é", K, "é")
    tracker.log_metrics({"loss": 1})
    tracker.log_params({"url": f"x/{K}", K: [K, 1.5]})
    tracker.log_text(f"of {K}", f"é {K}")
    tracker.log_table("t", [{K: {"content": K}}])
    tracker.log_image("picture", np.zeros((2, 2)), caption=K)
    tracker.log_media("page", "page.html", caption=K)
    tracker.log_artifact(f"page-{K}.txt")
    tracker.log_artifact("folder")
    tracker.log_artifact(f"s3://bucket/{K}", "data", copy=False)
    tracker.annotate(tags=[K], notes=f"see {K}", summary={"best": K})
