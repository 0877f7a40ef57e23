"""A Hugging Face model's own tokenizer and chat template."""

import datetime
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from flaxformer_lite.errors import UserError, import_extra
from flaxformer_lite.text.tokenizers import Tokenizer


class HuggingFaceTokenizer(Tokenizer):
    """Without a tokenizer.json the model still loads, for use on token ids; text is then an error."""

    kind = "huggingface"

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files, special = files, json.loads(files["special_ids.json"])
        self._options = json.loads(files.get("tokenizer_config.json", b"{}"))
        self._compiled = (
            compile_tokenizer(files["tokenizer.json"].decode()) if "tokenizer.json" in files else None
        )
        self.size = self._compiled.get_vocab_size() if self._compiled else special["vocab_size"]
        ends = special["eos"] if isinstance(special["eos"], list) else [special["eos"]]
        if self._compiled and (named := self._named("eos_token")):
            ends = [*ends, self._compiled.token_to_id(named)] if ends == [None] else ends
        self.end_ids = tuple(token for token in ends if token is not None)
        starts = [special["decoder_start"], special["bos"], special["pad"], *self.end_ids, 0]
        self.start_id = next(token for token in starts if token is not None)
        pad = special["pad"]
        # Some models pad with an ordinary token, which they must still be able to write.
        is_text = pad is not None and self._compiled and 0 <= pad < self.size and self._decode([pad])
        self.unused_ids = () if is_text or pad in (None, *self.end_ids) else (pad,)
        self.prefix = ()
        if self._compiled and (bare := self._encode("a")):
            marked = list(self._compiled.encode("a").ids)
            self.prefix = tuple(marked[: marked.index(bare[0])])

    def _encode(self, text: str) -> list[int]:
        return list(self._ready().encode(text, add_special_tokens=False).ids)

    def _decode(self, ids: list[int]) -> str:
        return self._ready().decode(ids, skip_special_tokens=True)

    def chat_ids(self, message: str) -> list[int]:
        template = self._options.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            return super().chat_ids(message)
        # A template is a program from a stranger.
        sandbox = import_extra("jinja2.sandbox", "pretrained").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # This tag of transformers' marks the assistant's words, and prints nothing.
        template = re.sub(
            r"(\{%-?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), template
        )
        try:
            text = sandbox.from_string(template).render(
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
                **{name: self._named(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")},
            )
        except Exception as error:
            raise UserError(f"The model's chat template failed: {error}") from error
        return self.encode(text)

    def _named(self, name: str) -> str:
        token = self._options.get(name) or ""
        return token["content"] if isinstance(token, dict) else token

    def _ready(self) -> Any:
        if self._compiled is None:
            raise UserError("This model came without a tokenizer.json, so it cannot read or write text.")
        return self._compiled


def compile_tokenizer(description: str) -> Any:
    tokenizers = import_extra("tokenizers", "pretrained")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(
            json.dumps(json.loads(description) | {"padding": None, "truncation": None})
        )
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0.
    except Exception as error:
        raise UserError(f"tokenizer.json cannot be read: {error}") from error


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
