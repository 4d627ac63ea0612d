smoke: {n_states: 12, n_edges: 3, width: 16, n_codes: 16, plain_steps: 5, steps: 5, revive_every: 2, n_walks: 20, n_pairs: 16}
full: {}
paper_size:  # the paper's graph and model, with walks, codes and steps for two CPU cores
  n_states: 100
  n_edges: 10
  n_layers: 4
  n_codes: 1024
  plain_steps: 3400
  steps: 1200
  max_walks: 70000
  n_walks: 1000
  n_pairs: 500
paper:
  n_states: 100
  n_edges: 10
  length: 63
  n_layers: 4
  n_codes: 10000
  batch_size: 1024
  plain_steps: 2000
  steps: 20000
  learning_rate: 1.0e-3
  revive_every: 0
  n_walks: 2000
  n_pairs: 500
