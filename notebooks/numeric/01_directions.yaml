smoke: {train_size: 40, dev_size: 15, test_size: 15, depths: [0.0, 0.1], n_components: 4}
full:
  depths: [0.0, 0.1, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8, 0.9, 1.0]
paper: {model: meta-llama/Llama-2-13b-hf, data: wikidata/P569, depth: 0.3, pooling: last, dev_fold_count: 1, dev_size: 100}
