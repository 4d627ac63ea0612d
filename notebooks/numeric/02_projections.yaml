smoke: {train_size: 40, test_size: 20, depth: 0.1}
full: {}
paper: {model: meta-llama/Llama-2-13b-hf, data: wikidata/P569}
