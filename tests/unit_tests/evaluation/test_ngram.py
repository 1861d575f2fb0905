import random

import pytest

from megatron_ext.evaluation.ngram import LONGEST, SHORTEST, lookup_rounds


def proposal(tokens, count):
    """What followed the earliest place of the longest ending that stood before."""
    for size in range(LONGEST, SHORTEST - 1, -1):
        for start in range(len(tokens) - size):
            if tokens[start : start + size] == tokens[-size:]:
                return tokens[start + size :][:count]
    return []


@pytest.mark.parametrize("seed", range(30))
def test_lookup_equals_a_plain_search(seed):
    generator = random.Random(seed)
    prompt, answer = (generator.choices(range(3), k=generator.randint(1, 40)) for _ in range(2))
    count, expected, known = generator.randint(1, 5), [], 1
    while known < len(answer):
        standing = 0
        for guess, token in zip(proposal(prompt + answer[:known], count), answer[known:], strict=False):
            if guess != token:
                break
            standing += 1
        expected.append(standing)
        known += standing + 1
    assert lookup_rounds(prompt, answer, count) == expected
