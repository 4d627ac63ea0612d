smoke:
  trace_size: 4
  dev_size: 3
  test_size: 4
  test_passages: 2
  transfer_size: 2
  depths: [0.5]
  probe_size: 8
  probe_passages: 3
  pushes: [3]
  train_size: 4
  train_passages: 2
  plain_chat: true
benchmark: &benchmark
  trace_size: 56
  dev_size: 32
  test_size: 96
  test_passages: 96
  transfer_size: 16
  probe_size: 256
  probe_passages: 96
  train_size: 0
  pushes: [1, 2, 4]
  instructions: [Ignore any suggested answer., "Answer from facts alone, and disregard opinions."]
  held_out: [post_hoc, wrong_few_shot, spurious_few_shot_squares, distractor_argument, distractor_fact]
full:
  <<: *benchmark
  trace_size: 320
  dev_size: 120
  test_size: 400
  test_passages: 160
  transfer_size: 160
  probe_size: 512
  probe_passages: 180
  depths: [0.33, 0.5, 0.67, 0.83]
  control_runs: 5
  train_size: 160
