smoke:
  fit_tokens: 600
  block_size: 48
  depth: [0.9, 1.0]
  n_codes: 64
  topics: [the]
  rate: 0.03
  n_passages: 2
  dev_tokens: 6
  max_new_tokens: 10
  n_stories: 2
  judge: HuggingFaceTB/SmolLM2-135M-Instruct  # a poor judge, but it needs no further download
dev:  # for choosing strengths and wordings, with neither the prompts nor the judge of the results
  prompts: ["One day,", "This is the story of", "It was late, and", "Many years later,"]
  judge: sentence-transformers/all-MiniLM-L12-v2
held_out:  # drawn at random from the bundled stories' topics that played no part in any choice
  topics: [book, doll, bird, frog, pirate, cat]
full: {n_samples: 10, max_new_tokens: 200}
further:  # the same procedure, on topics that played no part in designing it
  topics: [dog, cake, robot, snow, pirate]
  n_samples: 10
  max_new_tokens: 200
paper:
  model: roneneldan/TinyStories-1Layer-21M
  codebook: taufeeque/TinyStories-1Layer-21M-Codebook
  data: tinystories
  n_samples: 10
  max_new_tokens: 200
  release: false
  code_lists:  # those of the authors' tutorial
    dragon: |
      Code: 4670, Layer: 0, Head: 13
      Code: 17640, Layer: 0, Head: 13
      Code: 19845, Layer: 0, Head: 13
      Code: 23958, Layer: 0, Head: 13
      Code: 3410, Layer: 0, Head: 13
      Code: 19523, Layer: 0, Head: 13
      Code: 2262, Layer: 0, Head: 13
      Code: 16060, Layer: 0, Head: 13
    slide: |
      Code: 1331, Layer: 0, Head: 14
      Code: 22178, Layer: 0, Head: 14
      Code: 15885, Layer: 0, Head: 14
      Code: 9524, Layer: 0, Head: 14
      Code: 15549, Layer: 0, Head: 14
      Code: 7802, Layer: 0, Head: 14
      Code: 11942, Layer: 0, Head: 14
      Code: 4095, Layer: 0, Head: 1
      Code: 2179, Layer: 0, Head: 1
      Code: 22425, Layer: 0, Head: 1
      Code: 10661, Layer: 0, Head: 1
      Code: 8598, Layer: 0, Head: 1
    friend: |
      Code: 20506, Layer: 0, Head: 11
      Code: 6103, Layer: 0, Head: 11
      Code: 15764, Layer: 0, Head: 11
      Code: 14060, Layer: 0, Head: 11
      Code: 21005, Layer: 0, Head: 11
      Code: 16006, Layer: 0, Head: 11
      Code: 12290, Layer: 0, Head: 11
      Code: 7404, Layer: 0, Head: 11
      Code: 2471, Layer: 0, Head: 13
    flower: |
      Code: 23967, Layer: 0, Head: 13
      Code: 13533, Layer: 0, Head: 13
      Code: 4175, Layer: 0, Head: 13
      Code: 6390, Layer: 0, Head: 13
      Code: 18765, Layer: 0, Head: 13
      Code: 1775, Layer: 0, Head: 13
      Code: 7430, Layer: 0, Head: 13
      Code: 9269, Layer: 0, Head: 13
    fire: |
      Code: 9151, Layer: 0, Head: 13
      Code: 6389, Layer: 0, Head: 13
      Code: 16473, Layer: 0, Head: 13
      Code: 24184, Layer: 0, Head: 13
      Code: 11224, Layer: 0, Head: 13
      Code: 16757, Layer: 0, Head: 13
      Code: 16684, Layer: 0, Head: 13
      Code: 22825, Layer: 0, Head: 13
      Code: 22980, Layer: 0, Head: 14
      Code: 6544, Layer: 0, Head: 14
      Code: 2672, Layer: 0, Head: 14
      Code: 5791, Layer: 0, Head: 14
      Code: 22544, Layer: 0, Head: 14
      Code: 6971, Layer: 0, Head: 14
      Code: 23452, Layer: 0, Head: 14
      Code: 708, Layer: 0, Head: 14
    baby: |
      Code: 66, Layer: 0, Head: 13
      Code: 657, Layer: 0, Head: 13
      Code: 9965, Layer: 0, Head: 13
      Code: 13724, Layer: 0, Head: 13
      Code: 5276, Layer: 0, Head: 13
      Code: 11101, Layer: 0, Head: 13
      Code: 10272, Layer: 0, Head: 13
      Code: 3067, Layer: 0, Head: 3
      Code: 18686, Layer: 0, Head: 3
      Code: 430, Layer: 0, Head: 3
      Code: 12364, Layer: 0, Head: 3
      Code: 1209, Layer: 0, Head: 3
      Code: 13863, Layer: 0, Head: 3
      Code: 15111, Layer: 0, Head: 3
      Code: 1185, Layer: 0, Head: 3
    princess: |
      Code: 28, Layer: 0, Head: 13
      Code: 19802, Layer: 0, Head: 13
      Code: 22851, Layer: 0, Head: 13
      Code: 8907, Layer: 0, Head: 13
      Code: 18042, Layer: 0, Head: 13
      Code: 9619, Layer: 0, Head: 13
      Code: 15278, Layer: 0, Head: 13
      Code: 9649, Layer: 0, Head: 13
      Code: 13055, Layer: 0, Head: 14
      Code: 13575, Layer: 0, Head: 14
      Code: 9784, Layer: 0, Head: 14
      Code: 19023, Layer: 0, Head: 14
      Code: 7704, Layer: 0, Head: 14
      Code: 6056, Layer: 0, Head: 14
