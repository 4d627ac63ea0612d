smoke: {depth: 0.1, n_people: 2, n_questions: 2}
full: {n_people: 30}
