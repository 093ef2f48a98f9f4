"""Where each method's `overnight` run spends its time, without making that run.

The whole stream goes through two random blocks of ViT-B's width with one patch. That counts the
passes, and times all else. A pass of the real ViT-B/16 is timed apart.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from measuring import timed, write_backbone

import hidekit
from hidekit.backbone.bank import Bank
from hidekit.data.division import load_stream
from hidekit.runs.config import configure

METHODS = ["lda", "ranpac-frozen", "linear", "l2p", "dualprompt", "sprompt++", "coda", "hide"]
METHODS += ["ranpac"]
SHALLOW = {"prompt_blocks": 2, "epochs": 1, "crop": 1, "flip": False}

if __name__ == "__main__":
    bank = Bank(config := configure("overnight"))
    images = load_stream(config).test.images[:16]
    each = timed(lambda: bank.passing(images, lambda x, _: bank.backbone(x)), 2) / len(images)
    print(f"A pass takes {each:.3f} s in {bank.precision}.", flush=True)
    for method in METHODS:
        with TemporaryDirectory() as name:
            own = write_backbone(Path(name), embed_dim=768, depth=2, num_heads=12, mlp_ratio=0.25)
            read = configure(method=method).method_class.declared_settings()
            own |= {key: value for key, value in SHALLOW.items() if key in read}
            record = hidekit.run("overnight", method=method, out=name, **own).record
        passes, rest = record["passes"], record["seconds"]["total"]
        share = rest / (rest + passes * each)
        print(f"{method}: {passes} passes, and {rest:.0f} s ({share:.1%}) for all else", flush=True)
