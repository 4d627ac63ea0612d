smoke:
  properties: [people/birth_year, places/latitude]
  train_size: 40
  dev_size: 3
  test_size: 3
  probe_test_size: 3
  steps: 3
  n_components: 2
  candidates: 4
full:
  properties: [people/birth_year, people/death_year, places/population, places/latitude, places/longitude]
  train_size: 1000
  dev_size: 12
  test_size: 30
  n_components: 3
wikidata:
  properties: &nine [wikidata/P569, wikidata/P570, wikidata/P571, wikidata/P2031, wikidata/P1082,
                     wikidata/P2046, wikidata/P2044, wikidata/P625.lat, wikidata/P625.long]
  train_size: 1000
  dev_size: 10
  test_size: 30
  n_components: 3
paper:
  model: meta-llama/Llama-2-13b-hf
  properties: *nine
  suffix: " One word answer only: "
  transform: value
  depth: 0.3
  train_size: 1000
  dev_size: 100
  test_size: 100
  n_components: 7
  trim: [0, 0]
  calibrate: false
  steps: 21
