"""A plain LRU cache to hold the readers against, and a small tokenizer. Neither uses any of kvgauge's code."""

import functools
import json
import random
from collections import OrderedDict
from itertools import chain

from kvgauge.forecast.curve import hit_curve
from kvgauge.forecast.traces.formats import read_requests
from kvgauge.forecast.traces.shared.context import TraceContext

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System comes first.') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)


def plain_lru(prompts, size, capacity, partial):
    """Hit tokens for prompts given token by token. A block is known by every token up to its end."""
    cache, hits = OrderedDict(), 0
    for prompt in prompts:
        ends = range(size, len(prompt) + (size if partial else 1), size)
        blocks = [tuple(prompt[:end]) for end in ends]
        for block in blocks:
            if block not in cache:
                break
            hits += (len(block) - 1) % size + 1
        for block in reversed(blocks):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return hits


def write(folder, records, name="trace.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / name


def replay(*paths, **settings):
    context = TraceContext(**settings)
    requests = list(read_requests(paths, context))
    return hit_curve(requests, context.block_tokens), context


def assert_same_as_plain_lru(curve, prompts, size, partial):
    assert (curve.requests, curve.tokens) == (len(prompts), sum(map(len, prompts)))
    capacities = [*range(0, curve.distinct_blocks, 1 + curve.distinct_blocks // 40), 10**9]
    expected = [plain_lru(prompts, size, capacity, partial) for capacity in capacities]
    assert [curve.at(capacity)[1] for capacity in capacities] == expected
    assert len(set(expected)) > 3, "the workload must tell sizes apart"


def workload(seed, count=60):
    """Prompts that continue or cut earlier ones. With two tokens, the same block often follows different prefixes."""
    rng, prompts = random.Random(seed), [""]
    for _ in range(count):
        earlier = rng.choice(prompts)
        kept = rng.choice([len(earlier), rng.randint(0, len(earlier))])
        prompts.append(earlier[:kept] + "".join(rng.choices("ab", k=rng.choice([0, 1, 7, 20]) if kept else 9)))
    return prompts[1:]


def ids_of(prompt, size, numbers, chained=True, partial=True):
    """Block ids, numbered in the order of their first use."""
    starts = range(0, len(prompt) if partial else len(prompt) - size + 1, size)
    return [numbers.setdefault(prompt[0 if chained else start : start + size], len(numbers)) for start in starts]


@functools.cache
def letter_tokenizer():
    """One token for each character of ASCII, and ``^`` at the start of a plain prompt."""
    import tokenizers
    import transformers

    letters = {letter: number for number, letter in enumerate(chain(map(chr, range(128)), ["<unk>"]))}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="<unk>"))
    core.post_processor = tokenizers.processors.TemplateProcessing("^ $A", special_tokens=[("^", ord("^"))])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="^", chat_template=TEMPLATE)
