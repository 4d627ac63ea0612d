smoke: {pair_count: 2}
full: {pair_count: 100}
