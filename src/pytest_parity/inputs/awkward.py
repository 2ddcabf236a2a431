"""Texts and chats on which tokenizers tend to part."""

TEXTS = (
    "",
    "Hello, world.",
    "hello World HELLO camelCase snake_case",
    # Spaces and line ends
    " ",
    " leading",
    "trailing ",
    "two  spaces,   three,    four and         nine",
    "tab\there\t\tagain",
    "one\ntwo\n\nthree\r\nfour\n",
    "no\u00a0break, thin\u2009space, wide\u3000space, zero\u200bwidth, soft\u00adhyphen",
    # Punctuation
    "don't, it's, I'LL, we\u2019ve, 'quoted' \"twice\" \u201ccurly\u201d",
    "Wait... what?! (a) [b] {c} a - b -- c \u2014 d , e . f ' g",
    "https://example.com/a_b?c=1&d=%20#e name@example.com C:\\dir\\file",
    "def f(x):\n    return x**2 >= 0  # <b>&amp;</b>",
    "##ing @@ </w> \u2581word \u0120word",
    # Digits
    "0 7 42 123 2024 12345 1234567890",
    "3.14159 1,000,000 -5e-3 12:30 $9.99 50% 1st x2",
    "\u00bd \u00b2 \u2167 \u0663\u0664 \uff11\uff12\uff13",
    # Accents, composed and not, and what normalising changes
    "caf\u00e9 na\u00efve \u00c5ngstr\u00f6m se\u00f1or Vi\u1ec7t",
    "cafe\u0301 A\u030a",
    "Stra\u00dfe \u0130stanbul \u0131 \ufb01ne \uff21\uff42 \u2122 \u2026",
    # Other scripts
    "\u041f\u0440\u0438\u0432\u0435\u0442, \u043c\u0438\u0440",
    "\u039f\u0394\u039f\u03a3 \u03ba\u03cc\u03c3\u03bc\u03bf\u03c2",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002abc\u4e2d\u6587",
    "\u3053\u3093\u306b\u3061\u306f \u30ac\u30a4\u30c9 \uff76\uff9e",
    "\uc548\ub155\ud558\uc138\uc694",
    "\u0645\u0631\u062d\u0628\u0627 \u05e9\u05dc\u05d5\u05dd",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35",
    # Emoji, and characters that no vocabulary has
    "\U0001f600 ok\U0001f44d\U0001f3fd \u2764\ufe0f \U0001f469\u200d\U0001f4bb",
    "\U00020bb7 \ufffd \ue000",
    "\x00 \x07 \x7f \ufeffmark",
    # Length
    "a" * 150,
    "=" * 40,
    "a few words more, " * 40,
)
# A decoder strips so many spaces from the ends. Recordings have `TEXTS` alone, so these are apart.
AT_THE_ENDS = ("    indented, and ending in spaces    ", "\n\n\tafter blank lines\n\n")

_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": " Hello \n"}
_ANSWER = {"role": "assistant", "content": "Hi."}
CHATS = ([_USER], [_SYSTEM, _USER], [_USER, _ANSWER], [_USER, _ANSWER, _USER])
