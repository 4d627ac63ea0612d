smoke: {n_pairs: 3, plain_chat: true}
full: {n_pairs: 160}
# The paper's pairs, on the open model of its supplement.
paper: {model: meta-llama/Meta-Llama-3-8B-Instruct, answer_format: cot, data: bct/alpaca, n_pairs: 600}
