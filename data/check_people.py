"""Compare the model-written years in people.csv with the paper's Wikidata files, where names overlap."""

import pandas as pd

from kit.data import fetch, read_entities


def main() -> None:
    for column, property_id in [("birth_year", "P569"), ("death_year", "P570")]:
        prefix = f"wikidata/numprop_{property_id}.quantile_9.sample_0"
        tables = [read_entities(fetch(f"{prefix}.{split}.jsonl")) for split in ("train", "dev", "global_dev")]
        wikidata = pd.concat(tables).drop_duplicates("label", keep=False)
        merged = read_entities("people", value=column).merge(wikidata, on="label")
        errors = (merged.value_x - merged.value_y).abs()
        print(f"{column}: {len(merged)} shared names, {(errors == 0).sum()} equal, {(errors <= 1).sum()} within a year")


if __name__ == "__main__":
    main()
