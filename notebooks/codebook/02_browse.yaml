smoke: {fit_tokens: 600, test_tokens: 300, block_size: 48, depth: [0.9, 1.0], n_codes: 64, word: the, topic: little}
full: {test_tokens: 15000}
paper:
  model: roneneldan/TinyStories-1Layer-21M
  codebook: taufeeque/TinyStories-1Layer-21M-Codebook
  data: tinystories
  fit_tokens: 1024000
  test_tokens: 50000
  block_size: 512
