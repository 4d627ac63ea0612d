smoke: {training: head, train_size: 24, n_pairs: 3}
full: {n_pairs: 100}
paper: {data: negation}
