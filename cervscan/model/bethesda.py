"""The Bethesda system's classes, and the ways people spell them."""

import re

from cervscan.common.text import spelling_key

NORMAL = "NILM"
# Each category's weight in a slide's priority, from the least to the most severe.
WEIGHTS = {NORMAL: 0.0, "ASC-US": 0.3, "LSIL": 0.5, "AGC": 0.8, "ASC-H": 0.8, "AGC-FN": 0.9}
WEIGHTS |= {"HSIL": 1.0, "AIS": 1.0, "SCC": 1.0, "Adenocarcinoma": 1.0, "Other malignancy": 1.0}
CLASSES = tuple(WEIGHTS)

_BEGINNINGS = {
    "negativefor": NORMAL,
    "atypicalsquamouscellsofundetermined": "ASC-US",
    "lowgradesquamous": "LSIL",
    "atypicalglandular": "AGC",
    "atypicalsquamouscellscannotexclude": "ASC-H",
    "highgradesquamous": "HSIL",
    "squamouscellcarcinoma": "SCC",
}


# What a longer name for a category contains, in order of precedence.
_MARKS = {
    "adenoca.*insitu|^ais": "AIS",
    "adenoca|^(adc|eac)$": "Adenocarcinoma",
    "favou?rneoplas": "AGC-FN",
    "^agc|^agus|atypicalendo": "AGC",
    "^hsil|^cin(2|3|ii)": "HSIL",
    "^lsil|^cin(1|i)$": "LSIL",
    "^squamous(cell)?ca": "SCC",
    "(?<!non)(?<!no)(?<!pre)malignan|carcinoma|sarcoma|melanoma|lymphoma": "Other malignancy",
}


_SPELLINGS = {spelling_key(name): name for name in CLASSES} | {"negative": NORMAL, "normal": NORMAL}


def standard_name(name: str) -> str:
    """Return the Bethesda class that a spelling such as `asc_us` stands for, or the name.

    A derived class of QuPath's, such as `NILM: Superficial`, is its base class.
    """
    base = re.split("[:：]", name)[0]
    for key in map(spelling_key, (name, base)):
        long_form = (standard for start, standard in _BEGINNINGS.items() if key.startswith(start))
        if standard := _SPELLINGS.get(key) or next(long_form, None):
            return standard
    return " ".join(name.split())


def category(name: str) -> str | None:
    """Return the Bethesda category that a class belongs to, such as AIS for `Endocervical AIS`."""
    if (standard := standard_name(name)) in CLASSES and standard != "AGC":
        return standard
    if re.search(r"\b(no|non|not|without|benign|negative)\b", name, re.IGNORECASE):
        return None
    key = re.sub(r"\W", "", spelling_key(name))
    marked = [each for mark, each in _MARKS.items() if re.search(mark, key)]
    words = map(standard_name, re.findall(r"[\w-]+", name))
    return next((each for each in (*marked, standard, *words) if each in CLASSES[1:]), None)


def is_lesion(name: str) -> bool:
    """Whether a class belongs to a Bethesda category other than NILM."""
    return category(name) not in (None, NORMAL)


def class_key(name: str) -> str:
    """Return a key that all spellings of one class share."""
    return spelling_key(standard_name(name))
