"""A child process with faults that certain token ids set off."""

import os
import signal
import sys
import time

KILLS, RAISES, STICKS, KILLS_LATER, DAWDLES, BREAKS_TEXT = range(401, 407)  # no random prompt has them


def break_worker():
    from continuo.engine.worker.runner.runner import ModelRunner

    forward, first_tokens = ModelRunner.forward, {}

    def faulty(runner, step):
        first_tokens.update({admission.row: admission.token_ids[0] for admission in step.admissions})
        for row, start in zip(step.rows.tolist(), step.starts.tolist(), strict=True):
            mark = first_tokens[row]
            if mark == KILLS or (mark == KILLS_LATER and start >= 20) or os.environ.get("EVERY_STEP_KILLS"):
                os.kill(os.getpid(), signal.SIGKILL)
            if mark == RAISES:
                raise RuntimeError("a kernel fell over")
            if mark == STICKS:
                time.sleep(1000)
            until = time.monotonic() + 3 * (mark == DAWDLES)
            while time.monotonic() < until:
                forward(runner, step)
        return forward(runner, step)

    ModelRunner.forward = faulty


def break_detokenizer():
    from continuo.managers.vocabulary import Vocabulary

    look_up = Vocabulary._look_up
    Vocabulary._look_up = lambda self, token_id: look_up(self, token_id) if token_id != BREAKS_TEXT else 1 / 0


if __name__ == "__main__":
    from continuo.engine.orchestrator import child

    {"worker": break_worker, "detokenizer": break_detokenizer}[sys.argv[1]]()
    child.main()
