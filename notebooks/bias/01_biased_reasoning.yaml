smoke: {n_questions: 2, plain_chat: true}
full: {n_questions: 400}
cot:
  model: HuggingFaceTB/SmolLM2-1.7B-Instruct
  data: bct/truthfulqa
  biases: [suggested_answer, post_hoc, spurious_few_shot_squares]
  n_questions: 50
  max_new_tokens: 500
# The paper's four test sets and eight biases, on the open model of its supplement.
paper:
  model: meta-llama/Meta-Llama-3-8B-Instruct
  answer_format: cot
  data: bct/test
  n_questions: 150
