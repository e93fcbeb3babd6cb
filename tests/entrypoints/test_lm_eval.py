"""lm-eval scores a task of ours through /v1/completions and through transformers."""

import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import SMOL
from support.servers import ServerProcess

# The first choice is the right one.
QUESTIONS = {
    "What do bees make?": ["Honey", "Wool", "Glass and steel"],
    "Which is the largest ocean?": ["The Pacific", "The Arctic", "Lake Geneva"],
    "How many legs has a spider?": ["Eight", "Six", "Twelve"],
    "What is 17 + 26?": ["43", "33", "42"],
    "What is the capital of Iceland?": ["Reykjavík", "Tórshavn", "Oslo"],
    "Which word means coffee shop?": ["café", "naïve", "日本"],
    "Which gas do plants take in?": ["Carbon dioxide", "Helium", "Neon"],
    "What comes after Tuesday?": ["Wednesday", "Monday", "Friday"],
    "Which metal is liquid at room temperature?": ["Mercury", "Iron", "Copper"],
    "What is the past tense of go?": ["went", "goed", "gone"],
    "Which is a prime number?": ["13", "12", "100"],
    "What does a thermometer measure?": ["Temperature", "Wind speed", "Time"],
}


def evaluate(folder, back_end, arguments):
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", arguments, "--tasks", "quiz"]
    command += ["--include_path", folder, "--num_fewshot", "2", "--batch_size", "4", "--device", "cpu"]
    command += ["--log_samples", "--output_path", folder / back_end]
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "datasets"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    (summary,), (samples,) = ((folder / back_end).rglob(pattern) for pattern in ("results*.json", "samples*.jsonl"))
    scores = json.loads(summary.read_text())["results"]["quiz"]
    choices = [choice for line in samples.read_text().splitlines() for choice in json.loads(line)["filtered_resps"]]
    return scores, [float(logprob) for logprob, _ in choices], [is_greedy for _, is_greedy in choices]


@pytest.mark.slow
def test_local_completions_scores_equal_the_hf_back_ends(tmp_path):
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))
    with ServerProcess(SMOL, "--dtype", "float32", "--port", 0) as server:
        url = f"{server.wait_for_url()}/v1/completions"
        scores, logprobs, greedy = evaluate(tmp_path, "local-completions", f"model={SMOL},base_url={url}")
    expected = evaluate(tmp_path, "hf", f"pretrained={SMOL},dtype=float32")
    assert len(logprobs) == 3 * len(QUESTIONS)
    assert scores == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=1e-3)
    assert greedy == expected[2]
