# The PPO-MCTS paper's scale, steering positive. It needs a GPU, and has not been run.
#   valuetree train   --config paper-positive --prompts neutral_prompts.jsonl  --output_dir RUN
#   valuetree compare --config paper-positive --prompts negative_prompts.jsonl --checkpoint RUN --output_dir RUN/results
# From the paper: the models, 20 new tokens and 25 samples a prompt. A GUESS is ours.
reward: sentiment:positive
prompts: "{prompts}"

train:
  model: openai-community/gpt2-large
  max_new_tokens: 20
  ban_eos: true               # GUESS
  lora: true                  # GUESS, as are the default rank and critic's learning rates
  steps: 100                  # GUESS: aim for a policy that is positive about half the time
  episodes_per_step: 128      # GUESS
  learning_rate: 5e-5         # GUESS
  kl_coef: 0.15               # GUESS
  calibration_episodes: 1024  # GUESS
  batch_size: 32

compare:
  samples: 25
  fluency_model: openai-community/gpt2-xl
  judge: nli:positive
  baseline: PPO
  top_p: 0.5                  # GUESS
  candidates: 50              # GUESS
  simulations: 50             # GUESS: recalled from the authors' runs, not confirmed
  branching: 50               # GUESS, likewise, and so are the default temperatures of 2
  methods:
    - {name: base model, method: sample, untrained: true}
    - {name: PPO, method: sample}
    - {name: PPO + best-of-n, method: best-of-n}
    - {name: best-of-n by reward, method: best-of-n, guide: reward}
    - {name: PPO + stepwise-value, method: stepwise-value}
    - {name: "PPO-MCTS[R]", method: mcts, guide: reward}
    - {name: PPO-MCTS, method: mcts}
