"""How a run reads its text. The rules improve, but a run keeps those under which it began, or it couldn't resume.

A stored vocabulary names its edition, which becomes `Rules` as the file is opened. Nothing else looks at the number.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Rules:
    edition: int
    markers: str = "any"  # which of `<s>` and `</s>` around a row are dropped: any, only a pair, or none
    cleans: bool = True  # mends stray line ends, marks and escapes, reads tables, and takes `<UNK>` as `<unk>`
    sniffs: bool = True  # knows a format by its content, and reads a dataset's CSV cells as they are written
    parts_files: bool = True  # leaves repeated and held-out files out of training, and holds out each file's end
    measures_text: bool = True  # sizes the held-out part in words or characters of text, and never in pieces


TODAY = Rules(3)
_SECOND = replace(TODAY, edition=2, markers="pair", sniffs=False, parts_files=False)
_FIRST = replace(_SECOND, edition=1, markers="none", cleans=False, measures_text=False)
EDITIONS = {rules.edition: rules for rules in (_FIRST, _SECOND, TODAY)}
