smoke: {training: head, train_size: 48, dev_size: 24, test_size: 24, n_examples: 2, max_words: 1}
full: {n_examples: 100}
paper:
  data: [bios, mnli]
  model: FacebookAI/roberta-large
  training: full
  train_size: null
  dev_size: null
  test_size: null
