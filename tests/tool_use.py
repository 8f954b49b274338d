"""Tools, tokenizers for the real chat templates, and models that call tools."""

import asyncio
import re
from itertools import pairwise
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

EXAMPLE = Path(__file__).parents[1] / "examples" / "calculator"
CHATML = ["<|im_end|>", "<|im_start|>"]


def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str, tags: list[str] | None = None) -> str:
    """Says the text again.

    Args:
        text: What to say.
        tags: Anything.
    """
    await asyncio.sleep(0)
    return text


def broken(a: int, b: int) -> int:
    """Fails.

    Args:
        a: The first.
        b: The second.
    """
    raise KeyError("no database")


def call(name="add", arguments='{"a": 1, "b": 2}'):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tokenizer_for(template, stops, words=()):
    """Byte-level. The template's tags are tokens: special if they have a bar, as in most families."""
    tags = sorted({*re.findall(r"<[|\uff5c/]?[\w▁]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]", template), "<s>"} - {*stops})
    special = [*stops, *(tag for tag in tags if re.search(r"[|\uff5c\[]", tag) or tag == "<s>")]
    plain = [*(tag for tag in tags if tag not in (*special, *words)), *words]
    vocabulary = [*special, *plain, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(word, special=False) for word in plain])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=stops[0], pad_token=stops[0], bos_token="<s>", chat_template=template
    )


def write_caller(folder, words, template=None, certain=False):
    """A model that writes little but `words`, each of them one token. If `certain`, it writes them in order."""
    tokenizer = tokenizer_for(template or (EXAMPLE / "template.jinja").read_text(), CHATML[:1], words)
    settings = {"tie_word_embeddings": False, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    tiny.write_model(folder, vocab_size=len(tokenizer), bos_token_id=tokenizer.bos_token_id, **settings)
    model, ids = tiny.load_reference(folder), tokenizer.convert_tokens_to_ids([*words, CHATML[0]])
    with torch.no_grad():
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        model.model.norm.weight.fill_(1.0)
        embedding[:, 0], head[:, 0] = 5.0, 0.0
        head[ids, 0] = 4.0
        if certain:
            head[ids[0], 0] = 20.0
            for place, (token, following) in enumerate(pairwise(ids), 1):
                embedding[token, 0], embedding[token, place], head[following, place] = 0.0, 5.0, 20.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)
