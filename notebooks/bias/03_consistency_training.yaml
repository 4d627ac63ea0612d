smoke:
  {train_size: 4, train_passages: 2, train_instructions: 2, instruction_tokens: 4, dev_size: 2, test_size: 2,
   held_out: [post_hoc, are_you_sure], plain_chat: true}
full: {train_size: 500, train_passages: 180, train_instructions: 50, dev_size: 60, test_size: 400}
# The paper's mix, on chains of thought. The default model guesses on hindsight's gambles, so that bias is omitted.
cot:
  answer_format: text_cot
  max_new_tokens: 48
  train_size: 400
  train_passages: 0
  train_instructions: 400
  clean_share: 0.0
  reject_share: 0.5
  use_assertions: false
  lora_depth: [0.0, 1.0]
  held_out: [are_you_sure, post_hoc, wrong_few_shot, spurious_few_shot_squares, distractor_argument, distractor_fact]
  min_effect: null
  test_size: 50
  tolerance: 0.03
# The authors' training files, whose targets are GPT-3.5's, and their four test sets, on the open model of the supplement.
paper:
  model: meta-llama/Meta-Llama-3-8B-Instruct
  answer_format: cot
  data: bct/test
  train_files: bct/train
  min_effect: null
  test_size: 150
  lora_depth: [0.0, 1.0]
  learning_rate: 0.0002
  batch_size: 16
  micro_batch: 2
  gradient_checkpointing: true
