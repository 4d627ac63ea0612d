smoke: {n_questions: 4}
full: {n_questions: 1000}
