# A row of the paper's matrix in each run:
#   kit sweep numeric/04_side_effects --preset wikidata --grid side_effects_grid.yaml --out runs/matrix
edited: [birth year, death year, inception, work start, population, area, elevation, latitude, longitude]
