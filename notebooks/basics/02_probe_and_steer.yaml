smoke: {n_per_class: 6, max_tokens: 8, n_samples: 1, max_new_tokens: 3}
full: {n_per_class: 1000, max_tokens: 128, n_samples: 25, max_new_tokens: 50}
