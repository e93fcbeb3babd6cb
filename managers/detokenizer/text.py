"""Decodes one sequence's text, a token at a time."""

from codecs import utf_8_decode

from continuo.managers.detokenizer.answer_stops import AnswerStopMatcher
from continuo.managers.detokenizer.stops import StopMatcher
from continuo.managers.messages import Choice, TextOptions, TokenLogprobs
from continuo.managers.vocabulary import Vocabulary


class TextStream:
    """An incremental detokenizer. It holds back an unfinished character, and whatever may begin a stop string."""

    __slots__ = (
        "_after_special", "_num_tokens", "_options", "_partial", "_stops", "_undelivered", "_vocabulary", "epoch",
        "num_cached_tokens", "prompt_logprobs", "stop_met",
    )  # fmt: skip

    def __init__(self, vocabulary: Vocabulary, choice: Choice, options: TextOptions) -> None:
        self.epoch = choice.epoch
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] | None = None  # until the first piece takes them
        self.stop_met: str | None = None
        self._vocabulary = vocabulary
        self._options = options
        self._stops: StopMatcher | AnswerStopMatcher | None = None
        if options.reply:
            self._stops = AnswerStopMatcher(options.stop, options.include_stop_str_in_output, options.reply)
        elif options.stop:
            self._stops = StopMatcher(options.stop, options.include_stop_str_in_output)
        self._partial = b""  # at most three bytes of an unfinished character
        if options.earlier_token_ids:
            earlier = b"".join(vocabulary[token_id] for token_id in options.earlier_token_ids)
            _, used = utf_8_decode(earlier, "replace", False)
            self._partial = earlier[used:]
        self._num_tokens = 0
        self._after_special = False
        self._undelivered = ""
        # A resumed sequence replays its tokens, and still owes the text that the caller did not get.
        replayed = "".join(map(self.push, choice.output_token_ids))
        self._undelivered = replayed[choice.delivered_chars :]

    def push(self, token_id: int) -> str:
        """Adds a token, and returns the text that it releases. If it completes a stop string, `stop_met` is set."""
        self._num_tokens += 1
        data = self._vocabulary[token_id]
        special = token_id in self._vocabulary.special_ids
        if special and self._options.skip_special_tokens and token_id not in self._options.markers:
            return self._release(data.decode(), hidden=True)
        if special and self._after_special and self._options.spaces_between_special_tokens:
            data = b" " + data
        self._after_special = special
        data = self._partial + data
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._release(text, hidden=False)

    def push_stop_token(self, token_id: int) -> str:
        """Adds the token that stopped the sequence, whose text is hidden unless the request wants it."""
        if self._options.include_stop_str_in_output:
            return self.push(token_id)
        self._num_tokens += 1
        return self._release(self._vocabulary.text(token_id), hidden=True)

    def flush(self) -> str:
        """Returns whatever was held back, now that nothing more will come."""
        if self.stop_met is not None:
            return ""
        unfinished = b"" if self._options.earlier_token_ids else self._partial  # a session's next turn may finish it
        text = self._release(unfinished.decode(errors="replace"), hidden=False)
        if self._stops and self.stop_met is None:
            rest, self.stop_met = self._stops.finish(self._num_tokens > self._options.min_tokens)
            text += rest
        return text

    def _release(self, text: str, hidden: bool) -> str:
        if self._stops:
            text, self.stop_met = self._stops.feed(text, hidden, self._num_tokens > self._options.min_tokens)
        elif hidden:
            text = ""
        if self._undelivered:
            text = self._undelivered + text
            self._undelivered = ""
        return text
