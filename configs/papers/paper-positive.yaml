# The PPO-MCTS paper's scale, steering positive. It needs a GPU.
#   valuetree train   --config paper-positive --prompts neutral_prompts.jsonl  --output_dir RUN
#   valuetree compare --config paper-positive --prompts negative_prompts.jsonl --checkpoint RUN --output_dir RUN/results
# The settings are those of the September 2023 preprint. A GUESS is ours, where the paper gives none.
reward: sentiment:positive
prompts: "{prompts}"

train:
  model: openai-community/gpt2-large
  max_new_tokens: 20
  steps: 100
  kl_coef: 0.15
  ban_eos: true               # GUESS
  lora: true                  # GUESS, as are the default rank and critic's learning rates
  episodes_per_step: 128      # GUESS
  learning_rate: 5e-5         # GUESS: aim for a policy that is positive about half the time
  calibration_episodes: 1024  # GUESS
  batch_size: 32

compare:
  format: text
  samples: 25
  fluency_model: openai-community/gpt2-xl
  judge: nli:positive
  baseline: PPO
  top_p: 0.9
  candidates: 50
  simulations: 50
  branching: 50
  kl_term: true
  c_puct: 8                   # GUESS: the authors' program has it
  methods:
    - {name: base model, method: sample, untrained: true}
    - {name: PPO, method: sample}
    - {name: PPO + best-of-n, method: best-of-n}
    - {name: best-of-n by reward, method: best-of-n, guide: reward}
    - {name: PPO + stepwise-value, method: stepwise-value, branching: 10, anneal: true}
    - {name: "PPO-MCTS[R]", method: mcts, guide: reward}
    - {name: PPO-MCTS, method: mcts}
