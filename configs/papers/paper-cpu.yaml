# `paper` at a size for a CPU: gpt2, 128 prompts with 4 samples each, and smaller searches.
#   valuetree run --config paper-cpu --prompts DIR --output_dir OUT
extends: paper

train:
  model: openai-community/gpt2
  steps: 12
  episodes_per_step: 64
  learning_rate: 5e-4
  critic_learning_rate: 9e-4
  kl_coef: 0.1
  calibration_episodes: 128
  batch_size: 16

run:
  trainings:
    positive: {reward: "sentiment:positive"}
    negative: {reward: "sentiment:negative"}
    positive-4x: {continues: positive, steps: 60}
    negative-4x: {continues: negative, steps: 60}

compare:
  limit: 128
  samples: 4
  judge_samples: 1
  fluency_model: openai-community/gpt2
  candidates: 10
  simulations: 20
  branching: 20
