"""Random requests of chosen lengths."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Token = TypeVar("Token", int, str)
Span = tuple[int, int]  # the least and the most

TOKEN_IDS = range(1000, 20000)  # ordinary tokens in any real vocabulary
# Each is one token in most vocabularies, so a prompt's length is known without its tokenizer.
_SENTENCE = """the old man and his wife went down to a small town by sea where they could find good work for all of
their children but no one there had much money or time so every day was long hard year after life would change when
new people came with water light food music books from other cities over many high green hills"""
WORDS = _SENTENCE.split()


@dataclass(frozen=True)
class Job(Generic[Token]):
    prompt: list[Token]
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    requests: int
    input_lengths: Span
    output_lengths: Span
    prefix_length: int = 0  # of a beginning that all prompts share

    def jobs(self, vocabulary: Sequence[Token], seed: int, warm_ups: int) -> tuple[list[Job[Token]], list[Job[Token]]]:
        """Returns short warm-up jobs, which also show the server the shared prefix, and the timed jobs."""
        rng = random.Random(seed)
        prefix = rng.choices(vocabulary, k=self.prefix_length)

        def job(inputs: Span, outputs: Span) -> Job[Token]:
            return Job(prefix + rng.choices(vocabulary, k=rng.randint(*inputs)), rng.randint(*outputs))

        timed = [job(self.input_lengths, self.output_lengths) for _ in range(self.requests)]
        inputs = min(8, self.input_lengths[0])
        outputs = min(8, self.output_lengths[0])
        return [job((inputs, inputs), (outputs, outputs)) for _ in range(warm_ups)], timed
