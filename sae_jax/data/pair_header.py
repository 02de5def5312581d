"""Tells a header that names two languages from a first pair of short sentences."""

import locale
import re
from collections.abc import Sequence

from sae_jax.errors import UserError

_LANGUAGE_NAMES = frozenset(
    re.findall(
        r"\S+",
        """afrikaans albanian amharic arabic armenian azerbaijani basque belarusian bengali berber bosnian
        bulgarian burmese cantonese catalan chinese croatian czech danish dutch english esperanto estonian
        farsi filipino finnish french galician georgian german greek gujarati hausa hebrew hindi hungarian
        icelandic igbo indonesian irish italian japanese javanese kabyle kannada kazakh khmer korean kurdish
        lao latin latvian lithuanian macedonian malay malayalam maltese mandarin maori marathi mongolian
        nepali norwegian pashto persian polish portuguese punjabi romanian russian sanskrit serbian sinhala
        slovak slovene slovenian somali spanish swahili swedish tagalog tamil telugu thai tibetan turkish
        ukrainian urdu uzbek vietnamese welsh xhosa yiddish yoruba zulu deutsch englisch français francais
        anglais español espanol inglés italiano português nederlands polski svenska русский 日本語 英語 中文
        한국어""",
    )
)
_LANGUAGE_CODES = frozenset(
    re.findall(r"\b([a-z]{2,3})_[A-Z]", " ".join(locale.locale_alias.values()))
) | set(
    re.findall(
        r"\S+",
        "ara ces chi cmn cn deu dut ell eng fin fra fre ger heb hin ita jp jpn kor nld pol por rus spa swe "
        "tur ukr vie zho",
    )
)
_COLUMN_WORDS = frozenset(
    re.findall(
        r"\S+",
        "source target src tgt trg text sentence sentences word words phrase translation original lang "
        "language first second front back input output col column",
    )
)
_SHORT_NAME = re.compile(r"[A-Za-z]{2,30}([-_ ]?[A-Za-z0-9]{1,30})?")


def is_language_header(cells: Sequence[str]) -> bool:
    """Whether two lower-case cells are known names of columns, and the others could be names too."""
    known_count = len({cell for cell in cells if _is_known_name(cell)})
    return known_count >= 2 and all(len(cell.split()) <= 3 for cell in cells)


def is_unlisted_header(location: str, names: Sequence[str], pairs: Sequence[Sequence[str]]) -> bool:
    """Classify a first row that `is_language_header` rejects, by comparing it with later `pairs`."""
    if names[0].lower() == names[1].lower() or not all(map(_SHORT_NAME.fullmatch, names)):
        return False
    if any(name.lower() in _LANGUAGE_NAMES or re.search(r"_|[a-z]\d", name) for name in names):
        return True
    if any(" " in name for name in names):
        return False
    texts = [text for pair in pairs for text in pair if text]
    sentence_count = sum(text[0].isupper() or not text[-1].isalnum() for text in texts)
    if not any(name.istitle() for name in names) and 2 * sentence_count > len(texts):
        return True
    if 4 * sum(bool(_SHORT_NAME.fullmatch(text)) for text in texts) >= len(texts):
        return False
    raise UserError(
        f"{location}, has {names[0]!r} and {names[1]!r}, which may be a header or a pair: "
        "start the file with a header of language codes, such as en and de"
    )


def _is_known_name(cell: str) -> bool:
    if code := re.fullmatch(r"([a-z]{2,3})([-_][a-z]{2,4})?", cell):
        return code[1] in _LANGUAGE_CODES or code[1] in _COLUMN_WORDS or code[1] in _LANGUAGE_NAMES
    if not re.fullmatch(r"[\w ()/-]{1,60}", cell):
        return False
    words = set(re.findall(r"[^\W\d_]+", re.sub(r"\(.*\)$", "", cell)))
    return bool(words & (_LANGUAGE_NAMES | _COLUMN_WORDS)) and all(
        word in _LANGUAGE_NAMES or word in _COLUMN_WORDS or word in _LANGUAGE_CODES for word in words
    )
