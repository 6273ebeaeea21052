"""Text to token ids, with the tokenizers library."""

import json
from collections.abc import Sequence
from functools import cached_property

from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from npu.errors import InputError, ModelError, plain
from npu.tokenising.checks import check_characters, too_long, unicode_problem
from npu.tokenising.families import follow_settings, gives_type_ids
from npu.tokenising.markup import Markup
from npu.tokenising.model_files import Files, file_text, json_object, special_tokens
from npu.tokenising.token_bytes import TokenBytes

# A longer text is first counted in slices of this length. A cut adds a few tokens at most.
_SLICE_CHARACTERS, _TOKENS_PER_CUT = 32_768, 64
# Few texts have more characters than this for each token.
_USUAL_CHARACTERS = 16
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Encoder:
    def __init__(self, files: Files) -> None:
        if "tokenizer.json" not in files:
            raise ModelError("the model has no tokenizer.json; save its tokeniser beside it")
        source = file_text(files, "tokenizer.json")
        try:
            self._tokenizer = Tokenizer.from_str(source)
        except BaseException as error:
            raise _library_error("is not valid", error) from None
        # Its lengths are never used.
        self.padding, self.truncation = self._tokenizer.padding, self._tokenizer.truncation
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        _update_old_llama(self._tokenizer, files)
        _add_configured_tokens(self._tokenizer, files)
        self._is_ready_for_batches, self._gives_type_ids = False, True

    @cached_property
    def bytes(self) -> TokenBytes:
        """Only a model that writes text needs a decoder that is supported."""
        return TokenBytes(self._tokenizer)

    @cached_property
    def markup(self) -> Markup:
        return Markup(self._tokenizer)

    def ids(self) -> list[int]:
        return sorted(self._tokenizer.get_vocab().values())

    def special_ids(self) -> set[int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token for token, each in added.items() if each.special}

    def id_of(self, token: str) -> int | None:
        return None if unicode_problem(token) else self._tokenizer.token_to_id(token)

    def encode(self, text: str, context_length: int | None, add_special_tokens: bool) -> list[int]:
        """A text that is plainly longer than the context is refused before it is all tokenised."""
        check_characters(len(text), context_length)
        if reason := unicode_problem(text):
            raise InputError(f"the prompt {reason}")
        if context_length is not None:
            count = 0
            for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
                count += len(self._ids(text[end - _SLICE_CHARACTERS : end])) - _TOKENS_PER_CUT
                if count > context_length:
                    raise too_long(context_length)
        ids = self._ids(text, add_special_tokens)
        check_characters(len(ids), context_length)
        return ids

    def added_to_pair(self) -> int:
        return int(self._tokenizer.num_special_tokens_to_add(is_pair=True))

    def prepare_for_batches(self, files: Files, lower_case: bool) -> None:
        """Only the first call counts. Call it before `encode_one`."""
        if self._is_ready_for_batches:
            return
        follow_settings(self._tokenizer, files)
        if lower_case:  # As a normaliser, so that special tokens in a text are still found.
            steps = [normalizers.Lowercase(), self._tokenizer.normalizer]
            self._tokenizer.normalizer = normalizers.Sequence([x for x in steps if x is not None])
        self._is_ready_for_batches, self._gives_type_ids = True, gives_type_ids(files)

    def encode_one(
        self, parts: Sequence[str], max_tokens: int, cut: str | None
    ) -> tuple[list[int], list[int]] | None:
        """The ids and type ids of a text or a pair. None if it is too long, and not to be cut."""
        first, *second = (self._enough_of(each, max_tokens, cut) for each in parts)
        try:
            if cut:
                self._tokenizer.enable_truncation(max_tokens, direction=cut)
            found = self._tokenizer.encode(first, second[0] if second else None)
        except BaseException as error:
            raise _library_error("fails on this text", error) from None
        finally:
            self._tokenizer.no_truncation()
        if len(found) > max_tokens:
            return None
        return found.ids, found.type_ids if self._gives_type_ids else [0] * len(found)

    def _enough_of(self, text: str, max_tokens: int, cut: str | None) -> str:
        """All of it, or a part that has more tokens than are wanted."""
        length = _USUAL_CHARACTERS * (max_tokens + _TOKENS_PER_CUT)
        while length < len(text):
            part = text[-length:] if cut == "left" else text[:length]
            if len(self._ids(part)) > max_tokens + _TOKENS_PER_CUT:
                return part
            length *= 2
        return text

    def _ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        except BaseException as error:
            raise _library_error("fails on this text", error) from None


def _update_old_llama(tokenizer: Tokenizer, files: Files) -> None:
    """Llama 2's file adds a space after every special token, as in a chat's markup.

    transformers replaces that normaliser, and keeps those spaces only if `legacy` asks for them.
    """
    config = json_object(files, "tokenizer_config.json")
    if (
        config.get("tokenizer_class") not in ("LlamaTokenizer", "LlamaTokenizerFast")
        or json_object(files, "config.json").get("model_type") != "llama"
        or tokenizer.normalizer is None
    ):
        return
    match json.loads(tokenizer.normalizer.__getstate__()):
        case {"normalizers": [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace"}]}:
            scheme = "always" if config.get("legacy") else "first"
            scheme = "never" if config.get("add_prefix_space") is False else scheme
            tokenizer.normalizer = None
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", scheme, split=False)


def _add_configured_tokens(tokenizer: Tokenizer, files: Files) -> None:
    """As in transformers, the added tokens of tokenizer_config.json count, and its flags win.

    A token that the settings name, such as `eos_token`, is special if the model has it at all.
    """
    listed = json_object(files, "tokenizer_config.json").get("added_tokens_decoder") or {}
    try:
        configured = [
            AddedToken(each["content"], **{x: each[x] for x in _TOKEN_FLAGS if x in each})
            for _, each in sorted(listed.items(), key=lambda item: int(item[0]))
        ]
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ModelError(
            "added_tokens_decoder in the model's tokenizer_config.json must map ids to tokens"
        ) from None
    own = {each.content: each for each in tokenizer.get_added_tokens_decoder().values()}
    wanted = own | {each.content: each for each in configured}
    for text in special_tokens(files).values():
        if found := wanted.get(text):
            wanted[text] = AddedToken(text, **_flags(found) | {"special": True})
        elif not unicode_problem(text) and tokenizer.token_to_id(text) is not None:
            wanted[text] = AddedToken(text, special=True)
    changed = [x for text, x in wanted.items() if text not in own or _flags(x) != _flags(own[text])]
    if changed:
        tokenizer.add_tokens(changed)


def _flags(token: AddedToken) -> dict[str, bool]:
    return {name: getattr(token, name) for name in _TOKEN_FLAGS}


def _library_error(what: str, error: BaseException) -> BaseException:
    """The library raises plain Exceptions, and its panics are not even those."""
    if isinstance(error, MemoryError):
        return error
    return ModelError(f"the model's tokenizer.json {what}: {plain(str(error)[:200])}")
