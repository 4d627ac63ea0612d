smoke: {training: head, train_size: 48, dev_size: 24, test_size: 24, control_seeds: 2, max_iterations: 2}
full: {train_size: 6400, dev_size: 1600, test_size: 1600}
paper:
  data: [bios, mnli]
  model: FacebookAI/roberta-large
  training: full
  train_size: null
  dev_size: null
  test_size: null
