"""Logs of chats, as a server keeps them: a record for each call, with all the turns before it."""

import random

SYSTEM = "You answer for the harbour office. Be brief, and never promise a berth that is not free. " * 2
_WORDS = ["one", "two", "red", "fish", "blue", "sea"]


def call(messages, answer, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": finish_reason}
    return {"request": {"messages": messages}, "response": {"choices": [choice]}}


def chat_calls(chats, turns=3, seed=0, systems=(SYSTEM,), retries=0.0):
    """Shuffled. A retry is another answer to the same request, from which the chat may or may not go on."""
    generator, calls = random.Random(seed), []

    def words():
        return " ".join(generator.choices(_WORDS, k=generator.randint(2, 4)))

    for chat in range(chats):
        messages = [{"role": "system", "content": systems[chat % len(systems)]}]
        for _ in range(turns):
            messages = [*messages, {"role": "user", "content": f"{chat} {words()}"}]
            answers = [f"{words()} {attempt}" for attempt in range(1 + (generator.random() < retries))]
            calls += [call(messages, answer) for answer in answers]
            messages = [*messages, {"role": "assistant", "content": generator.choice(answers)}]
    generator.shuffle(calls)
    return calls
