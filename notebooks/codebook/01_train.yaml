smoke: {fit_tokens: 600, dev_tokens: 100, test_tokens: 100, block_size: 48, depth: [0.9, 1.0], n_codes: 64, k_values: [1, 8], steps: 2}
full: {test_tokens: 10000, dev_tokens: 3000, steps: 60, batch_size: 3}
every_block:  # the paper's number of codes and k in every head, with a model and steps for two CPU cores
  model: EleutherAI/pythia-14m
  data: tinystories
  depth: [0, 1]
  n_codes: 25000
  fit_tokens: 150000
  test_tokens: 15000
  k_values: [1, 4, 8]
  steps: 200
  batch_size: 4
  learning_rate: 1.0e-4
paper:
  model: roneneldan/TinyStories-1Layer-21M
  data: tinystories
  fit_tokens: 2500000
  test_tokens: 200000
  dev_tokens: 100000
  block_size: 512
  depth: [0, 1]
  n_codes: 25000
  steps: 250  # two epochs; the paper's 100,000 steps are for the whole data set, and would memorise this part
  batch_size: 96
  learning_rate: 5.0e-4
