"""The Bethesda category of a slide's diagnosis, as a lab types it.

Every clause of a text must match a known wording in full. Nothing is inferred from a fragment.
"""

import re
import unicodedata

from cervscan.model import bethesda

ABNORMAL = "abnormal"  # of no stated grade
_NO_CATEGORY = ""  # a clause that is compatible with every category

_SIL = "(squamous)?(intraepithelial)?lesions?"
_HSIL = f"(hg?sil|highgrade(sil|{_SIL}))"
_GLANDULAR = "(atypical(glandular|endocervical|endometrial)cells?|agc|agus|aec)"
_SITE = "(endocervical|endometrial|extrauterine)?"
# Each is matched against a clause in lower case, with all but letters and digits removed.
_WORDINGS = {
    bethesda.NORMAL: "nilm|normal|0|no|false|wnl|withinnormallimits|neg(ative)?"
    f"|(neg(ative)?for|no(evidenceof)?)({_SIL}((or|and)?malignancy)?|malignancy|malignantcells)",
    ABNORMAL: "1|yes|true|pos(itive)?|abnormal|epithelialcellabnormality",
    "ASC-US": "ascus|atypicalsquamouscells?(of)?(undetermined|unknown)(significance)?",
    "ASC-H": f"asch|atypicalsquamouscells?cannot(exclude|ruleout)(an?)?{_HSIL}",
    "LSIL": f"lg?sil|lowgrade(sil|{_SIL})|cin(1|i)|milddysplasia",
    "HSIL": f"{_HSIL}(withfeaturessuspiciousforinvasion)?"
    "|cin(2|3|23|ii|iii|iiiii)|(moderate|severe)dysplasia|cis|(squamous(cell)?)?carcinomainsitu",
    "SCC": "(invasive)?((non)?keratini[sz]ing)?(scc|squamous(cell)?ca(rcinoma|ncer)?)",
    "AGC": _GLANDULAR,
    "AGC-FN": f"{_GLANDULAR}(fn|favou?r(ing)?neoplas(tic|ia))",
    "AIS": "(endocervical)?(ais|adenocarcinomainsitu)",
    "Adenocarcinoma": f"(invasive)?{_SITE}adenoca(rcinoma)?{_SITE}|adc|eac",
    "Other malignancy": "othermalignan(cy|tneoplasms?)|sarcoma|melanoma|lymphoma",
    _NO_CATEGORY: "satisfactory(forevaluation)?|atrophy|inflammation|reactive((cellular)?changes)?"
    "|candida|trichomonas(vaginalis)?|bacterialvaginosis|actinomyces|herpes|cmv|",
}
_PATTERNS = {
    category: re.compile(f"(?:{wording})(?:nos|nototherwisespecified)?")
    for category, wording in _WORDINGS.items()
}
_CLAUSE_SEPARATORS = re.compile(r"[;:,()\[\]/+&\n]|\.\s|\s[-–]\s|\b(?:and|with)\b")
_SEVERITY = (bethesda.NORMAL, ABNORMAL, *bethesda.CLASSES[1:])
_SQUAMOUS_NEGATIVE = re.compile(f"neg(ative)?forsquamous{_SIL}")
_GLANDULAR_CATEGORIES = {"AGC", "AGC-FN", "AIS", "Adenocarcinoma"}
_MAX_CLAUSES = 16


def parse_diagnosis(text: str) -> str | None:
    """Return a Bethesda category or `ABNORMAL`, or None if the text is unknown or contradictory.

    Of several abnormal categories, the most severe counts.
    """
    fragments = _CLAUSE_SEPARATORS.split(unicodedata.normalize("NFKC", text).casefold())
    fragments = [key for fragment in fragments if (key := re.sub(r"[\W_]", "", fragment))]
    if len(fragments) > _MAX_CLAUSES or (clauses := _match_clauses(fragments)) is None:
        return None
    categories = set(clauses.values()) - {_NO_CATEGORY}
    if bethesda.NORMAL in categories and len(categories) > 1:
        negatives = (clause for clause, name in clauses.items() if name == bethesda.NORMAL)
        is_glandular = categories - {bethesda.NORMAL} <= _GLANDULAR_CATEGORIES
        if not (is_glandular and all(map(_SQUAMOUS_NEGATIVE.fullmatch, negatives))):
            return None
    return max(categories, key=_SEVERITY.index, default=None)


def _match_clauses(fragments: list[str]) -> dict[str, str] | None:
    """Take the longest wording first, as one such as "AGC, favor neoplastic" spans a separator."""
    if not fragments:
        return {}
    for end in range(len(fragments), 0, -1):
        for clause in (joiner.join(fragments[:end]) for joiner in ("", "with")):
            name = next((c for c, pattern in _PATTERNS.items() if pattern.fullmatch(clause)), None)
            if name is not None:
                rest = _match_clauses(fragments[end:])
                return None if rest is None else {clause: name} | rest
    return None
