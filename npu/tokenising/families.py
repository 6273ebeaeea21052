"""What transformers' classes for encoders make of tokenizer_config.json.

They build their own normaliser and pre-tokeniser, so those in tokenizer.json may be out of date.
"""

import msgspec
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from npu.tokenising.model_files import Files, parsed

_CONFIG = "tokenizer_config.json"
# By the class's name, or else by the model_type, in lower case.
_WORD_PIECES = (
    *("bert", "convbert", "distilbert", "electra", "ernie", "megatron-bert", "mobilebert"),
    *("mpnet", "nomic_bert", "squeezebert"),
)
_BYTE_PAIRS = ("bart", "data2vec-text", "deberta", "gpt2", "longformer", "roberta")
_SENTENCE_PIECES = ("albert", "camembert", "xlm-roberta", "xlmroberta", "xmod")
_GENERIC = "tokenizersbackend"


class _Model(msgspec.Struct):
    model_type: str | None = None
    tokenizer_class: str | None = None


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None
    split_special_tokens: bool = False
    model_input_names: list[str] | None = None


def follow_settings(tokenizer: Tokenizer, files: Files) -> None:
    """With no tokenizer_config.json, or a class that is not known here, tokenizer.json decides."""
    settings, family = parsed(files, _CONFIG, _Settings), _family(files)
    tokenizer.encode_special_tokens = settings.split_special_tokens
    if family in _WORD_PIECES and isinstance(tokenizer.model, models.WordPiece):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.tokenize_chinese_chars,
            strip_accents=settings.strip_accents,
            lowercase=settings.do_lower_case,
        )
    elif family in _BYTE_PAIRS and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        tokenizer.pre_tokenizer.add_prefix_space = bool(settings.add_prefix_space)
    elif family in _SENTENCE_PIECES and isinstance(tokenizer.model, models.Unigram):
        scheme = "never" if settings.add_prefix_space is False else "always"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace("▁", scheme)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def gives_type_ids(files: Files) -> bool:
    """If not, the model was trained with zeros for both texts of a pair."""
    names = parsed(files, _CONFIG, _Settings).model_input_names
    return _family(files) != _GENERIC if names is None else "token_type_ids" in names


def _family(files: Files) -> str:
    if _CONFIG not in files:
        return ""
    model = parsed(files, "config.json", _Model)
    name = parsed(files, _CONFIG, _Settings).tokenizer_class or model.tokenizer_class
    return (name or model.model_type or "").removesuffix("Fast").removesuffix("Tokenizer").lower()
