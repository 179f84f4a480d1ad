"""Loads a tokenizer and its chat template.

Most of AutoTokenizer's classes rebuild the rules of tokenizer.json in their own way. The command
says when that gives other ids and loses no text. Otherwise the generic class will do.
"""

import json
import os
from contextlib import ExitStack, suppress
from typing import Any

import jinja2  # noqa: F401 (transformers would miss it only at the first rendering)
import transformers
from transformers import AddedToken, PreTrainedTokenizerFast

from shardline._errors import InputError
from shardline._helper.fields import check_unicode

TOKENIZER_FILE = "tokenizer.json"


def alias(path: str, stack: ExitStack) -> str:
    """Another name for `path`, since the tokenizers library takes only names that are UTF-8."""
    descriptor = os.open(path, os.O_PATH)
    stack.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"


def name_defaults(tokenizer: Any, folder: str) -> None:
    """GPT-2's files, for one, leave it to their tokenizer's class to name the end token."""
    source = str(tokenizer.chat_template)
    names = [name for name in ("bos_token", "eos_token") if name in source]
    if unnamed := [name for name in names if getattr(tokenizer, name) is None]:
        with suppress(Exception):  # the folder names no class, or one with code of its own
            usual = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            for name in unnamed:
                if (token := getattr(usual, name)) in tokenizer.get_vocab():
                    tokenizer.add_special_tokens({name: token})


def processor_template(folder: str) -> Any:
    """A multimodal model may keep its template only in the file that AutoProcessor reads."""
    path = os.path.join(folder, "chat_template.json")
    if not os.path.exists(path):
        return None
    with open(path, encoding="utf-8") as file:
        return json.load(file).get("chat_template")


def open_tokenizer(path: str, template: str | None, by_class: bool) -> Any:
    file = os.path.join(path, TOKENIZER_FILE) if os.path.isdir(path) else path
    folder, name = os.path.split(os.path.abspath(file))
    with ExitStack() as stack:
        file, folder = alias(file, stack), alias(folder, stack)
        if name != TOKENIZER_FILE and os.path.exists(os.path.join(folder, TOKENIZER_FILE)):
            # The files beside it are another tokenizer's.
            return PreTrainedTokenizerFast(tokenizer_file=file, chat_template=template)
        if by_class:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        else:
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, tokenizer_file=file)
        tokenizer.chat_template = template or tokenizer.chat_template or processor_template(folder)
        name_defaults(tokenizer, folder)
        return tokenizer


def load_tokenizer(path: str, template: str | None, added: list[str], by_class: bool) -> Any:
    if template is not None:
        check_unicode(template, "the file of --chat-template")
        if not template.strip():
            raise InputError("the file of --chat-template is empty")
    try:
        tokenizer = open_tokenizer(path, template, by_class)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"transformers cannot load the tokenizer {path}: {reason}") from None
    if not tokenizer.chat_template:
        raise InputError(
            "the tokenizer has no chat template, as is usual for a base model; give "
            "--chat-template FILE, or --tokenizer with the model's instruction-tuned variant"
        )
    for token in added:
        if tokenizer.backend_tokenizer.token_to_id(token) is None:
            special = token.startswith("<|") and token.endswith("|>")
            tokenizer.add_tokens([AddedToken(token, normalized=False, special=special)])
    return tokenizer
