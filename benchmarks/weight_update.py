"""Times an update of all of a model's weights against loading it. Each is timed up to the next token."""

import argparse
import statistics
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from servers import MODEL

from continuo import Engine


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quantization")
    parser.add_argument("--staging-dir")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    folder = Path(
        args.model
        if Path(args.model).is_dir()
        else snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])
    )
    tensors = {
        name: tensor.clone() for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()
    }
    seconds = {}

    def timed(name, work, engine=None):
        began = time.perf_counter()
        made = work()
        (engine or made).generate([100], {"max_tokens": 1})
        seconds.setdefault(name, []).append(time.perf_counter() - began)
        return made

    settings = {"quantization": args.quantization, "staging_dir": args.staging_dir, "log_level": "error"}
    for _ in range(args.rounds):
        with timed("load", lambda: Engine(folder, **settings)) as engine:
            timed("update_weights", lambda: engine.update_weights(tensors), engine)
            timed("update_weights_from_disk", lambda: engine.update_weights_from_disk(folder), engine)
            engine.sleep()
            timed("wake", engine.wake, engine)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s, {median / medians['load']:.2f} of a load")
    return 1 if max(medians.values()) > medians["load"] else 0


if __name__ == "__main__":
    sys.exit(main())
