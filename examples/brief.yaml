# Teach a chat model to answer in one short sentence. See docs/your-own-task.md.
reward: examples/brief.py:brief
prompts: examples/questions.jsonl

train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  limit: 48
  max_new_tokens: 24
  steps: 8
  episodes_per_step: 32
  calibration_episodes: 32
  learning_rate: 8e-4

compare:
  offset: 48  # The 16 topics that training did not see.
  samples: 2
  metrics: [reward, length, dist_2, degenerate]
  methods:
    - {name: base model, method: sample, top_p: 0.9, untrained: true}
    - {name: PPO, method: sample, top_p: 0.9}
    - {name: best-of-4 by reward, method: best-of-n, top_p: 0.9, guide: reward, candidates: 4}
    - {name: PPO-MCTS, method: mcts, simulations: 10, branching: 10, terminal_reward: true}
