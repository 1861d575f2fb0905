"""About the asked share is held out of any traffic, and a conversation's calls are on one side."""

import random

import pytest

from megatron_ext.data.corpus.split import MOST_ALIKE, Split, beginnings_of
from megatron_ext.data.reading.messages import Conversation
from megatron_ext.files import digest

SHARE = 0.2


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def opening(is_low):
    """Gives a question whose own hash would hold it out, or one whose hash would not."""
    return next(text for n in range(99) if (int(digest(text := f"example {n}"), 16) / 2**64 < SHARE) == is_low)


def calls_of(messages, since):
    """Gives a call for each answer from the message `since` on. Each has its own time in its system prompt."""
    ends = [end for end in range(since + 1, len(messages) + 1) if messages[end - 1]["role"] == "assistant"]
    return [Conversation([said("system", f"It is {random.random()}."), *messages[:end]]) for end in ends]


def turns(number):
    pairs = ((said("user", f"q{number}.{turn}"), said("assistant", f"a{number}.{turn}")) for turn in range(3))
    return [message for pair in pairs for message in pair]


def plain(number, _):
    return calls_of(turns(number), 0)


def few_shot(number, first):
    return calls_of([said("user", first), said("assistant", "so"), *turns(number)], 2)


def shuffled_examples(number, first):
    examples = random.Random(number).sample("abcde", 4)
    shots = [message for name in examples for message in (said("user", name), said("assistant", name))]
    return calls_of([said("user", first), said("assistant", "so"), *shots, *turns(number)], 10)


def agent_with_a_preamble(number, first):
    return calls_of([said("user", first), *turns(number)], 0)


def agent_with_a_fixed_task(number, first):
    def step(n):
        call = {"id": str(random.random()), "function": {"name": "open", "arguments": {"ticket": number, "page": n}}}
        return [said("assistant", None, tool_calls=[call]), said("tool", f"page {n}")]

    return calls_of([said("user", first), *step(0), *step(1), said("assistant", "done")], 0)


def data_in_the_system_prompt(number, first):
    return [Conversation([said("system", f"review {number}"), said("user", first), said("assistant", "good")])]


def rendered(number, first):
    texts = [f"<|{message['role']}|>{message['content']}<|end|>" for message in [said("system", first), *turns(number)]]
    prompts = ("".join(texts[:end]) + "<|assistant|>" for end in (2, 4, 6))
    return [Conversation([said("user", text), said("assistant", "a")], templated=False) for text in prompts]


def plain_text(number, first):
    return [Conversation(text=f"{first * 60} text {number}")]


KINDS = [few_shot, shuffled_examples, agent_with_a_preamble, agent_with_a_fixed_task]
KINDS += [data_in_the_system_prompt, rendered, plain_text]


def sides_of(chats, share=SHARE):
    """Gives the set of sides that each chat's calls are on."""
    hashed = [list(map(beginnings_of, chat)) for chat in chats]
    calls, split = [call for chat in hashed for call in chat], Split(share)
    random.shuffle(calls)
    split.survey(calls)
    return [set(map(split.holds_out, chat)) for chat in hashed]


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


@pytest.mark.parametrize("is_low", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_each_part_gives_its_share_and_no_conversation_is_divided_or_moves_as_the_logs_grow(kind, is_low):
    alike, others = [kind(n, opening(is_low)) for n in range(700)], [plain(n, None) for n in range(700, 1000)]
    sides = sides_of([*alike, *others])
    assert all(len(side) == 1 for side in sides)
    for part in (sides[:700], sides[700:]):
        assert part.count({True}) / len(part) == pytest.approx(SHARE, abs=0.07)
    if kind is not shuffled_examples:  # Its openings become common one by one. A home remembers the sides through that.
        assert sides_of([*alike[:50], *others[:50]]) == [*sides[:50], *sides[700:750]]


def test_many_applications_each_give_their_share():
    sides = sides_of([few_shot(n, f"application {n % 10}") for n in range(1000)])
    assert all(8 <= sides[application::10].count({True}) <= 35 for application in range(10))


@pytest.mark.parametrize("share", [0.05, 0.3])
def test_a_conversation_with_an_opening_of_its_own_is_drawn_by_its_first_message_as_stored_runs_were(share):
    sides = sides_of([plain(n, None) for n in range(2000)], share)
    assert sides == [{int(digest(f"q{n}.0"), 16) / 2**64 < share} for n in range(2000)]
    assert sides.count({True}) / 2000 == pytest.approx(share, abs=0.02)


def test_many_answers_to_one_prompt_stay_together():
    chats = [[Conversation([said("user", f"q{n}"), said("assistant", f"a{k}")]) for k in range(16)] for n in range(100)]
    sides = sides_of(chats)
    assert (all(len(side) == 1 for side in sides), 10 < sides.count({True}) < 30) == (True, True)


def test_an_agent_that_prunes_its_history_is_one_conversation():
    def run(number):
        for step in range(1, 40):
            results = [f"{number}.{n}" if n > step - 3 * MOST_ALIKE else "(pruned)" for n in range(step)]
            history = [message for result in results for message in (said("assistant", "ls"), said("tool", result))]
            yield Conversation([said("user", f"task {number}"), *history, said("assistant", "ls")])

    sides = sides_of([list(run(number)) for number in range(20)])
    assert (all(len(side) == 1 for side in sides), {True} in sides) == (True, True)


def test_a_request_that_is_most_of_the_traffic_is_trained_on():
    jokes = [[Conversation([said("user", opening(True)), said("assistant", f"joke {n}")])] for n in range(700)]
    sides = sides_of([*jokes, *(plain(n, None) for n in range(300))])
    assert ({True} in sides[:700], 40 < sides.count({True}) < 80) == (False, True)
