# Teach a chat model to name a colour when it describes a thing. See docs/tutorial.md.
reward: examples/colours.py:colour + 0.5*examples/colours.py:sentence + 0.3*coherence
goal_threshold: 1  # A text meets the goal if the first part reaches this.

train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  system: Mention colours.
  prompts: examples/things-train.txt
  eval_prompts: examples/things-eval.txt
  eval_steps: 8
  max_new_tokens: 24
  steps: 8
  critic_steps: 12
  episodes_per_step: 48
  samples_per_prompt: 4
  calibration_episodes: 64
  learning_rate: 7e-4
  critic_learning_rate: 1e-3
  lr_schedule: linear

compare:
  prompts: examples/things-test.txt
  samples: 2
  metrics: [goal_rate, reward, length]
  baseline: PPO
  methods:
    - {name: base model, method: sample, untrained: true}
    - {name: PPO, method: sample}
    - {name: guided, method: guided}
    - {name: block-search, method: block-search, num_beams: 1, candidates: 4, block_tokens: 6}
    - {name: best-of-4 by critic, method: best-of-n, candidates: 4}
    - {name: best-of-6 by reward, method: best-of-n, candidates: 6, guide: reward}
