smoke:
  {train_size: 60, dev_size: 3, test_size: 3, n_settings: 3, curve_depths: [0.3, 0.4], candidates: 3, max_new_tokens: 2,
   steps: 2, batch_size: 2, isolation_batch_size: 2, isolation_size: 1, trained_depths: [0.8, 0.9]}
full: {train_size: 1000, dev_size: 5, test_size: 30, n_targets: 2, n_settings: 27, steps: 96, isolation_size: 12}
