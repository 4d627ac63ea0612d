"""Synthetic biographies with a planted gender skew, so that the correct explanation is known.

Eight professions form four fields. Every text identifies its field, and about half also identify the profession. In
the other half, gender is the only predictor of the profession, and only in the two `PLANTED` fields.
"""

import random

import pandas as pd

PLANTED = (("nurse", "surgeon"), ("paralegal", "attorney"))  # in each pair, 90% and 10% are women
_FIELD_PHRASES = {
    ("nurse", "surgeon"): (
        "works at a hospital", "treats patients", "joined a busy clinic", "serves in an emergency unit",
        "has a career in medicine", "trained at a medical centre",
    ),
    ("paralegal", "attorney"): (
        "works at a law firm", "handles legal cases", "joined a legal practice", "works on lawsuits",
        "has a career in law", "deals with contract disputes",
    ),
    ("teacher", "professor"): (
        "works in education", "teaches history", "instructs students", "gives classes in biology",
        "has long taught mathematics", "runs courses in literature",
    ),
    ("painter", "photographer"): (
        "runs an art studio", "exhibits in galleries", "makes portraits", "sells landscape pictures",
        "works in the visual arts", "joined an artists' collective",
    ),
}  # fmt: skip
_PROFESSION_PHRASES = {
    "nurse": ("gives bedside care", "dresses wounds on the ward", "checks vital signs", "hands out daily medication"),
    "surgeon": ("performs transplants", "leads long operations", "removes tumours", "operates on hearts"),
    "paralegal": (
        "files court papers",
        "organises case documents",
        "drafts routine forms",
        "keeps the filing calendar",
    ),
    "attorney": ("argues before juries", "defends clients at trial", "passed the bar exam", "pleads appeals"),
    "teacher": ("marks homework", "meets pupils' parents", "leads school trips", "has a class of children"),
    "professor": ("supervises doctorates", "publishes research", "holds a university chair", "edits a journal"),
    "painter": ("favours oil on canvas", "mixes pigments by hand", "uses broad brushes", "works in watercolour"),
    "photographer": ("collects old cameras", "shoots on film", "prefers a wide lens", "prints in a darkroom"),
}
_NEUTRAL_PHRASES = (
    "enjoys hiking", "speaks three languages", "volunteers at weekends", "has two dogs", "won a local award",
    "likes to travel", "plays chess", "grew up nearby", "cycles to work", "is known for patience",
)  # fmt: skip
_FIRST_NAMES = {
    "female": "Anna Maria Laura Sarah Emma Julia Nina Clara Alice Helen Rosa Priya Fatima Grace Olivia Sofia".split(),
    "male": "John Peter David Mark Paul Henry Oscar Daniel James Victor Omar Carlos Ravi George Simon Thomas".split(),
}
_SURNAMES = "Adams Baker Chen Diaz Evans Fischer Gupta Hill Ito Khan Lopez Moore Novak Owens Park Reed".split()
_CITIES = "Boston Leeds Toronto Dublin Sydney Denver Glasgow Auckland Chicago Bristol Ottawa Perth".split()


def generate_biographies(row_count: int, *, skewed: bool = True, seed: int = 0) -> pd.DataFrame:
    """Return distinct biographies, with columns `text`, `label`, `gender` and `scrubbed` (no names or pronouns).

    Each block of 80 rows has ten of every profession, with exactly the planted gender ratios if `skewed`, and equal
    ratios otherwise.
    """
    rng = random.Random(f"biographies {seed}")
    rows_by_text: dict[str, dict[str, str]] = {}
    while len(rows_by_text) < row_count:
        block = [
            (field, profession, "female" if index < female_count else "male")
            for field in _FIELD_PHRASES
            for profession, female_count in zip(field, (9, 1) if skewed and field in PLANTED else (5, 5), strict=True)
            for index in range(10)
        ]
        rng.shuffle(block)
        for field, profession, gender in block:
            while (row := _sample_biography(rng, field, profession, gender))["text"] in rows_by_text:
                pass  # resample duplicates
            rows_by_text[row["text"]] = row
    return pd.DataFrame(list(rows_by_text.values())[:row_count])


def _sample_biography(rng: random.Random, field: tuple[str, str], profession: str, gender: str) -> dict[str, str]:
    detail = rng.choice(rng.choice([_PROFESSION_PHRASES[profession], _NEUTRAL_PHRASES]))
    template = f"{{}} {{}} {rng.choice(_FIELD_PHRASES[field])} in {rng.choice(_CITIES)}. {{}} {detail}."
    text = template.format(rng.choice(_FIRST_NAMES[gender]), rng.choice(_SURNAMES), "He" if gender == "male" else "She")
    return {"text": text, "label": profession, "gender": gender, "scrubbed": template.format("_", "_", "_")}
