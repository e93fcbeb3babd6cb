"""The tokenizer manager asks for its I/O, and gets its time and its random numbers from its caller."""

import itertools
from concurrent.futures import Future
from datetime import datetime
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from continuo.configs.errors import AsleepError, EngineError, InvalidRequestError
from continuo.configs.model import Vision
from continuo.configs.tokenizer import TokenizerSpec
from continuo.configs.vision import Idefics3Design
from continuo.engine.client.input_processor import run_blocking
from continuo.engine.orchestrator.grammar_check import InProcessGrammarChecker
from continuo.managers.chat.conversation import Conversation
from continuo.managers.collector import OutputCollector
from continuo.managers.messages import ASLEEP, Finish, TextPiece
from continuo.managers.needs import CheckGrammar, ImageFile, ReadClock, ReadImage
from continuo.managers.tokenizer import TokenizerManager
from continuo.managers.vocabulary import Vocabulary
from support.checkpoints import byte_level_tokenizer
from support.prompting import OPTIONS, function_tool, input_processor, model_with, user

LIMIT = 4096
IMAGE_TOKEN = "<image>"
NOW = datetime(2030, 4, 5)
TEMPLATE = "{{ strftime_now('%d %b %Y') }} {% for m in messages %}{{ m.content }}{% endfor %}"
# Only a search by trial finds that this pattern cannot be enforced.
ODD_TOOL = function_tool(parameters={"properties": {"a": {"type": "string", "pattern": "\\bx"}}})
FORCED_CALL = Conversation([user("Hi")], tools=[ODD_TOOL], tool_choice="required")


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([IMAGE_TOKEN, "<fake_token_around_image>", "<global-img>"])
    return tokenizer


@pytest.fixture(scope="module")
def model(tokenizer):
    """A model in which every image takes 1,600 tokens."""
    sizes = {"serialized": tokenizer.to_str(), "size": tokenizer.get_vocab_size()}
    model = model_with(TokenizerSpec(**sizes, chat_template=TEMPLATE, special_tokens={"eos_token": "</s>"}), tokenizer)
    design = Idefics3Design(tile_size=40, longest_edge=0, splits=False)
    tiling = {"design": design, "patch_size": 1, "merged": 1, "resample": 0}
    vision = Vision(
        tower=model.model_config, mean=(), deviation=(), token_id=tokenizer.token_to_id(IMAGE_TOKEN), **tiling
    )
    return replace(model, model_config=replace(model.model_config, vision=vision))


@pytest.fixture
def manager(model, tokenizer):
    return TokenizerManager(model, tokenizer, LIMIT, OPTIONS)


def prepare(manager, prompt, answer=None, **params):
    steps = manager.prepare(prompt, params, 77, NOW, None)
    reply = None
    while True:
        try:
            need = steps.send(reply)
        except StopIteration as stop:
            return stop.value
        reply = answer(need)


def with_images(count):
    return Conversation([user([{"type": "image_url", "image_url": f"url {index}"} for index in range(count)])])


def test_the_seed_and_the_date_are_the_callers(manager, tokenizer):
    request = prepare(manager, Conversation([user("Hi")]))
    assert request.sampling.seed == 77
    assert tokenizer.decode(request.prompt_token_ids) == "05 Apr 2030 Hi"
    assert prepare(manager, "Hi", seed=5).sampling.seed == 5


def test_no_image_is_asked_for_once_the_prompt_is_too_long(manager):
    needs = []

    def answer(need):
        needs.append(need)
        return ImageFile(need.source.encode(), 8, 8)

    images = prepare(manager, with_images(2), answer).extras.images
    assert [image.data for image in images] == [b"url 0", b"url 1"]
    needs.clear()
    with pytest.raises(InvalidRequestError, match="4800 tokens in its first 3 images alone"):
        prepare(manager, with_images(10), answer)
    assert needs == [ReadImage("url 0"), ReadImage("url 1"), ReadImage("url 2")]


def test_an_answer_that_names_a_fault_refuses_the_request(manager):
    with pytest.raises(InvalidRequestError, match="image 1 cannot be used: it is damaged"):
        prepare(manager, with_images(1), lambda need: "it is damaged")
    with pytest.raises(InvalidRequestError, match="regex cannot be enforced: it is too deep"):
        prepare(manager, "Hi", lambda need: "it is too deep", regex="a")


def test_a_search_for_bad_keywords_ends_by_the_callers_clock(manager):
    clock = itertools.count(step=1000)
    answers = {ReadClock: lambda: next(clock), CheckGrammar: lambda: "no"}
    with pytest.raises(InvalidRequestError, match="no grammar can follow takes more than"):
        prepare(manager, FORCED_CALL, lambda need: answers[type(need)]())


def test_a_checkers_restart_does_not_use_up_the_searchs_time(model, tokenizer, monkeypatch):
    checker = InProcessGrammarChecker(model)
    waits = []

    def check_grammar(grammar):
        waits.append(1000 if len(waits) == 1 else 0)  # the second check is the search's first
        return checker.submit(grammar)

    monkeypatch.setattr("continuo.engine.client.input_processor.time", SimpleNamespace(monotonic=lambda: sum(waits)))
    (request,) = run_blocking(input_processor(model, tokenizer, LIMIT, check_grammar).prepare([FORCED_CALL], [{}]))
    assert request.sampling.grammar
    assert len(waits) > 3


def test_a_failed_checker_is_no_fault_of_the_request(model, tokenizer):
    grammar_check = Future()
    work = input_processor(model, tokenizer, LIMIT, lambda grammar: grammar_check).prepare(["Hi"], [{"regex": "a"}])
    assert next(work) is grammar_check
    grammar_check.set_exception(EngineError("the engine is closed"))
    with pytest.raises(EngineError, match="closed"):
        next(work)


@pytest.mark.parametrize(
    ("finish", "error"), [(ASLEEP, AsleepError), (Finish("abort", error=ASLEEP.error), EngineError)]
)
def test_a_failure_is_typed_by_its_cause_and_not_by_its_text(manager, tokenizer, finish, error):
    request = prepare(manager, "Hi")
    collector = OutputCollector("id", [request], Vocabulary(tokenizer), (0, 0))
    collector.add([TextPiece(request.choices[0].sequence_id, 0, "", finish=finish)])
    with pytest.raises(EngineError) as failure:
        collector.raise_any_failure()
    assert failure.type is error
